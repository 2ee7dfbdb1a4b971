"""`TryOn`: photos in, picture out."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from os import PathLike
from typing import Any, Self, get_args

import numpy as np
from PIL import Image

from metafit.bundle import Bundle
from metafit.errors import BackendError, InputError
from metafit.images import Fit, ImageSource, garment_pixels, person_pixels
from metafit.machine import release_free_memory
from metafit.manifest import BackendName
from metafit.runtime.backend import Backend, CudaArray, Tensors, on_gpu, open_backend
from metafit.runtime.probe import check_probe
from metafit.runtime.values import Encoding, Photo, Role, Trace

log = logging.getLogger(__name__)

Source = ImageSource | CudaArray
Side = Source | Photo | Encoding
"""A person or a garment, at any point on its way into the network."""


class TryOn:
    """A loaded bundle. It may be called from several threads at once."""

    def __init__(self, bundle: Bundle, backend: Backend, fit: Fit = "pad") -> None:
        self.bundle = bundle
        self.fit = fit
        self.size = bundle.manifest.size
        self.max_batch = bundle.manifest.max_batch
        self.concurrency = backend.concurrency
        self._backend: Backend | None = backend
        self._identity = object()
        try:
            self.probe_db = check_probe(bundle, backend)
        except BaseException:
            self.close()
            raise
        release_free_memory()  # compiling and a first run leave 200 MB of it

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
        opened = Bundle.open(bundle)
        model = cls(opened, open_backend(opened, backend, device=device, threads=threads), fit)
        if not opened.manifest.executed_at_build:
            log.info("built where it could not run; here its probe gives %.1f dB", model.probe_db)
        return model

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise BackendError("this model is closed")
        return self._backend

    def __call__(self, person: Side, garment: Side, mask: Source | None = None) -> Image.Image:
        [pixels] = self.batch([(person, self._garment(garment, mask))])
        return Image.fromarray(pixels)

    def batch(self, pairs: Iterable[tuple[Side, Side]], *, on_device: bool = False) -> list[Any]:
        """Each pair's H × W × 3 uint8 pixels: NumPy arrays, or with `on_device` the GPU's own."""
        remaining = iter(pairs)
        chunks = iter(lambda: list(islice(remaining, self.max_batch)), [])
        return [
            result["picture"]
            for chunk in chunks
            for result in self.backend.run(self._items(chunk), ["picture"], on_device=on_device)
        ]

    def trace(self, person: Side, garment: Side, mask: Source | None = None) -> Trace:
        items = self._items([(person, self._garment(garment, mask))])
        [result] = self.backend.run(items, [field.name for field in dataclasses.fields(Trace)])
        return Trace(**result)

    def prepare_person(self, person: Source) -> Photo:
        """Decode and fit a photo; the network is not involved."""
        if self._usable_in_place(person):
            return Photo("person", {"person_pixels": person})
        pixels = person_pixels(self._on_host(person), self.size, self.fit)
        return Photo("person", {"person_pixels": pixels})

    def prepare_garment(self, garment: Source, mask: Source | None = None) -> Photo:
        """Decode and fit a photo, and read or find its mask; the network is not involved."""
        host_mask = None if mask is None else self._on_host(mask)
        pixels, silhouette = garment_pixels(self._on_host(garment), host_mask, self.size, self.fit)
        return Photo("garment", {"garment_pixels": pixels, "mask_pixels": silhouette})

    def encode_person(self, person: Source) -> Encoding:
        return self.encode([self.prepare_person(person)])[0]

    def encode_garment(self, garment: Source, mask: Source | None = None) -> Encoding:
        return self.encode([self.prepare_garment(garment, mask)])[0]

    def encode(self, photos: Sequence[Photo]) -> list[Encoding]:
        """Run each photo's encoder, in batches."""
        encodings = {}
        for role in get_args(Role):
            names = [spec.name for spec in self.bundle.manifest.stage(role).outputs]
            waiting = list(dict.fromkeys(photo for photo in photos if photo.role == role))
            for at in range(0, len(waiting), self.max_batch):
                chunk = waiting[at : at + self.max_batch]
                items = [self._checked(photo, role).tensors for photo in chunk]
                results = self.backend.run(items, names, on_device=True)
                for photo, tensors in zip(chunk, results, strict=True):
                    encodings[photo] = Encoding(role, tensors, self._identity)
        return [encodings[photo] for photo in photos]

    def encoding_bytes(self, role: Role) -> int:
        """What one encoding takes of the device's memory."""
        return self.bundle.manifest.output_bytes(role)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _items(self, pairs: Sequence[tuple[Side, Side]]) -> list[Tensors]:
        people = self._alike([self._person(person) for person, _ in pairs])
        garments = self._alike([self._garment(garment, None) for _, garment in pairs])
        return [{**p.tensors, **g.tensors} for p, g in zip(people, garments, strict=True)]

    def _alike(self, sides: list[Photo | Encoding]) -> list[Photo | Encoding]:
        """A batch enters the network at one point, so photos catch up with encodings."""
        photos = [side for side in sides if isinstance(side, Photo)]
        if len(photos) == len(sides):
            return sides
        encoded = iter(self.encode(photos))
        return [next(encoded) if isinstance(side, Photo) else side for side in sides]

    def _person(self, person: Side) -> Photo | Encoding:
        if isinstance(person, Photo | Encoding):
            return self._checked(person, "person")
        return self.prepare_person(person)

    def _garment(self, garment: Side, mask: Source | None) -> Photo | Encoding:
        if not isinstance(garment, Photo | Encoding):
            return self.prepare_garment(garment, mask)
        if mask is not None:
            raise InputError("this garment already has its mask; give the mask with the photo")
        return self._checked(garment, "garment")

    def _checked(self, side: Photo | Encoding, role: Role) -> Photo | Encoding:
        if side.role != role:
            raise InputError(f"a {side.role} was given as the {role}; the person comes first")
        if isinstance(side, Encoding) and side.owner is not self._identity:
            raise InputError(f"this {role} was encoded by another model")
        if isinstance(side, Photo) and any(
            tuple(_shape(array)[:2]) != self.size for array in side.tensors.values()
        ):
            raise InputError(f"this {role} was prepared for a model of another size")
        return side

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
        return self.backend.to_host(source) if on_gpu(source) else source


def _shape(array: Any) -> Any:
    return array.__cuda_array_interface__["shape"] if on_gpu(array) else array.shape
