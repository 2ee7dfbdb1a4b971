"""The interface of a back end."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import NDArray

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


def on_gpu(array: object) -> "TypeIs[CudaArray]":
    return hasattr(array, "__cuda_array_interface__")


Tensors = Mapping[str, Any]
"""One item's tensors by name, without a batch axis: NumPy arrays or, on a GPU, `CudaArray`s."""

Run = Callable[[Sequence[Tensors], Sequence[str], Sequence[str]], list[Tensors]]
"""Runs items, given the names of the results to copy to the host and to leave on the device."""


class Backend(Protocol):
    """Runs a bundle's stages on named tensors. Every method may be called from any thread."""

    @property
    def concurrency(self) -> int:
        """The number of calling threads that keeps the device busy."""

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        """Run whichever stages lead from the items' tensors to `wanted`.

        There are at most `max_batch` items, all with the same names. The results are complete,
        belong to the caller, and are NumPy arrays unless `on_device` leaves them on a GPU.
        """

    def turn(self, reading: Sequence[Tensors]) -> AbstractContextManager[Run]:
        """Reserve the device for several runs that share one wait, and whose inputs are `reading`.

        A result left on the device can feed a later run at once, and other uses after the block.
        """

    def warm_up(self) -> None:
        """Prepare every batch size and lane now, so that no later call is slow."""

    def timer(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], float]:
        """Return a function that times `run` without its transfers, in seconds."""

    def to_host(self, array: CudaArray) -> NDArray[Any]:
        """Copy a device array to the host."""

    def describe(self) -> dict[str, str]:
        """Name the device and the libraries' versions."""

    def peak_device_bytes(self) -> int | None:
        """Return the GPU memory that the model has taken, or None on a CPU."""

    def close(self) -> None: ...
