"""What every back end offers."""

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
"""`Backend.run`, given the items, what is wanted on the host, and what is to stay on the device."""


class Backend(Protocol):
    """Runs a bundle's stages on named tensors. Every method may be called from any thread."""

    @property
    def concurrency(self) -> int:
        """How many calling threads keep the device busy."""

    def run(
        self, items: Sequence[Tensors], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        """Run whichever stages lead from the items' tensors to `wanted`.

        There are at most `max_batch` items, all with the same names. The results are complete,
        belong to the caller, and are NumPy arrays unless `on_device` leaves them on a GPU.
        """

    def turn(self, reading: Sequence[Tensors]) -> AbstractContextManager[Run]:
        """For several runs that share one wait for the device, and will read these tensors.

        What stays on the device may go into a later run at once, but elsewhere only afterwards.
        """

    def warm_up(self) -> None:
        """Set up now whatever the first batch of each size otherwise would."""

    def timer(self, items: Sequence[Tensors], wanted: Sequence[str]) -> Callable[[], float]:
        """A function that does `run`'s computing, without its transfers, and returns seconds."""

    def to_host(self, array: CudaArray) -> NDArray[Any]:
        """A copy of a caller's device array."""

    def describe(self) -> dict[str, str]:
        """The device and the libraries' versions."""

    def peak_device_bytes(self) -> int | None:
        """None where the device is the CPU."""

    def close(self) -> None: ...
