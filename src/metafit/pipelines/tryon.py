"""`TryOn`, the pipeline of the networks that warp a garment: photos in, picture out."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import count, islice
from os import PathLike
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.errors import InputError
from metafit.images import Fit, ImageSource, photo_pixels
from metafit.runtime.backend import CudaArray, on_gpu
from metafit.runtime.photos import Encoding, Photo, Prepared
from metafit.runtime.session import Session, naming_pair

log = logging.getLogger(__name__)

JOB = "tryon"

Source = ImageSource | CudaArray
Side = Source | Prepared
"""A person or a garment, at any point on its way into the network."""


@dataclass(frozen=True, eq=False)
class Trace:
    """Every stage's result: float32, C × H × W, pictures in [-1, 1] and masks in [0, 1]."""

    tryon: NDArray[np.float32]
    flow: NDArray[np.float32]
    """Where each pixel reads the garment: x, then y, in the network's convention of corners."""
    warped_garment: NDArray[np.float32]
    warped_mask: NDArray[np.float32]
    blend_mask: NDArray[np.float32]
    picture: NDArray[np.uint8]
    """`tryon` as H × W × 3 pixels."""


TRACED = tuple(result.name for result in fields(Trace))


class TryOn:
    """A loaded bundle. It may be called from several threads at once."""

    def __init__(self, session: Session, fit: Fit = "pad") -> None:
        self.session, self.bundle, self.fit = session, session.bundle, fit
        self.size = session.signature.size
        self.max_batch = session.network.max_batch
        self.concurrency = session.backend.concurrency

    @classmethod
    def load(
        cls,
        bundle: str | PathLike[str],
        *,
        backend: BackendName | None = None,
        device: int = 0,
        threads: int | None = None,
        fit: Fit = "pad",
    ) -> Self:
        """Open a bundle and run its probe, which both proves it here and warms it up."""
        if fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {fit!r}")
        opened = Bundle.open(bundle).for_job(JOB)
        session = Session.open(opened, backend, device=device, threads=threads)
        if not opened.manifest.executed_at_build:
            log.info(
                "built where it could not run; here its probe gives %.1f dB", session.probe_score
            )
        return cls(session, fit)

    def __call__(self, person: Side, garment: Side, mask: Source | None = None) -> Image.Image:
        [result] = self.session.run([self._prepared(person, garment, mask)], ["picture"])
        return Image.fromarray(result["picture"])

    def batch(
        self,
        pairs: Iterable[tuple[Side, Side] | tuple[Side, Side, Source | None]],
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """Each pair's H × W × 3 uint8 pixels: NumPy arrays, or with `on_device` the GPU's own.

        A third item is the garment's mask.
        """
        prepared = map(self._prepared_pair, pairs, count())
        pictures: list[Any] = []
        while chunk := list(islice(prepared, self.max_batch)):
            results = self.session.run(chunk, ["picture"], on_device=on_device, first=len(pictures))
            pictures += [result["picture"] for result in results]
        return pictures

    def trace(self, person: Side, garment: Side, mask: Source | None = None) -> Trace:
        [result] = self.session.run([self._prepared(person, garment, mask)], TRACED)
        return Trace(**result)

    def prepare_person(self, person: Source) -> Photo:
        """Decode and fit a photo; the network is not involved."""
        if self._usable_in_place(person):
            return Photo("person", {"person_pixels": person})
        return self._photo("person", person)

    def prepare_garment(self, garment: Source, mask: Source | None = None) -> Photo:
        """Decode and fit a photo, and read or find its mask; the network is not involved."""
        return self._photo("garment", garment, mask)

    def encode_person(self, person: Source) -> Encoding:
        return self.encode([self.prepare_person(person)])[0]

    def encode_garment(self, garment: Source, mask: Source | None = None) -> Encoding:
        return self.encode([self.prepare_garment(garment, mask)])[0]

    def encode(self, photos: Sequence[Photo]) -> list[Encoding]:
        """Run each photo's encoder, in batches."""
        return self.session.encode(photos)

    def warm_up(self) -> None:
        """Set a GPU up for batches of every size, which the first of each would otherwise do."""
        self.session.backend.warm_up()

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _photo(self, role: str, source: Source, mask: Source | None = None) -> Photo:
        inputs = self.session.signature.photos[role]
        host_mask = None if mask is None else self._on_host(mask)
        return Photo(role, photo_pixels(inputs, self._on_host(source), host_mask, self.fit))

    def _prepared_pair(self, pair: Any, number: int) -> tuple[Prepared, Prepared]:
        with naming_pair(number):
            listed = isinstance(pair, Iterable) and not isinstance(pair, str | bytes)
            parts = tuple(pair) if listed else ()
            if len(parts) not in (2, 3):
                raise InputError("expected (person, garment) or (person, garment, mask)")
            return self._prepared(*parts)

    def _prepared(
        self, person: Side, garment: Side, mask: Source | None = None
    ) -> tuple[Prepared, Prepared]:
        if not isinstance(person, Prepared):
            person = self.prepare_person(person)
        if not isinstance(garment, Prepared):
            garment = self.prepare_garment(garment, mask)
        elif mask is not None:
            raise InputError("this garment already has its mask; give the mask with the photo")
        return person, garment

    def _usable_in_place(self, source: Source) -> bool:
        if not on_gpu(source):
            return False
        height, width = self.size
        interface = source.__cuda_array_interface__
        return (
            np.dtype(interface["typestr"]) == np.uint8
            and tuple(interface["shape"]) == (height, width, 3)
            and interface.get("strides") in (None, (width * 3, 3, 1))
        )

    def _on_host(self, source: Source) -> ImageSource:
        return self.session.backend.to_host(source) if on_gpu(source) else source
