"""`TryOn`: photos in, picture out."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from os import PathLike
from typing import Any, Self, get_args

import numpy as np
from PIL import Image

from metafit.bundle import Bundle
from metafit.errors import AccuracyError, BackendError, InputError
from metafit.images import Fit, ImageSource, garment_pixels, person_pixels
from metafit.machine import release_free_memory
from metafit.manifest import BackendName
from metafit.runtime.backend import Backend, CudaArray, Run, Tensors, on_gpu, open_backend
from metafit.runtime.probe import check_probe
from metafit.runtime.values import TRACED, Encoding, Photo, Role, Trace

log = logging.getLogger(__name__)

Source = ImageSource | CudaArray
Side = Source | Photo | Encoding
"""A person or a garment, at any point on its way into the network."""
Prepared = Photo | Encoding

_ROLES: tuple[Role, ...] = get_args(Role)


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
        self._encoded = {
            role: [spec.name for spec in bundle.manifest.stage(role).outputs] for role in _ROLES
        }
        # What shows a NaN. Bundles of the first release have no checksum.
        self._watched = ["checksum"] if "checksum" in bundle.manifest.tensors else ["tryon", "flow"]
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
        [result] = self.run([self._prepared(person, garment, mask)], ["picture"])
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
            results = self.run(chunk, ["picture"], on_device=on_device, first=len(pictures))
            pictures += [result["picture"] for result in results]
        return pictures

    def trace(self, person: Side, garment: Side, mask: Source | None = None) -> Trace:
        [result] = self.run([self._prepared(person, garment, mask)], TRACED)
        return Trace(**result)

    def run(
        self,
        pairs: Sequence[tuple[Prepared, Prepared]],
        wanted: Sequence[str],
        *,
        on_device: bool = False,
        encodings: dict[Photo, Encoding] | None = None,
        first: int | None = None,
    ) -> list[Tensors]:
        """The `wanted` tensors of up to `max_batch` pairs, with one wait for the device.

        `encodings` receives each photo's. Errors count the pairs from `first`, if it is given.
        """
        numbers = [None if first is None else first + at for at in range(len(pairs))]
        for number, pair in zip(numbers, pairs, strict=True):
            with _naming(number):
                for side, role in zip(pair, _ROLES, strict=True):
                    self._check(side, role)
        read = list(dict.fromkeys([*(() if on_device else wanted), *self._watched]))
        kept = list(wanted) if on_device else []
        made: dict[Any, Encoding] = {} if encodings is None else encodings
        on_the_way: dict[Role, list[Photo]] = {}

        with self.backend.turn([side.tensors for pair in pairs for side in pair]) as run:
            for role, sides in zip(_ROLES, zip(*pairs, strict=True), strict=True):
                photos = [side for side in sides if isinstance(side, Photo)]
                distinct = list(dict.fromkeys(photos))
                if encodings is not None and len(distinct) == len(pairs):
                    on_the_way[role] = photos
                    kept += self._encoded[role]
                elif photos and (encodings is not None or len(photos) < len(pairs)):
                    # A batch enters the network at one point, so these catch up with the rest.
                    made |= self._encode(run, role, distinct)
            items = [{**made.get(p, p).tensors, **made.get(g, g).tensors} for p, g in pairs]
            results = run(items, read, kept)

        for role, photos in on_the_way.items():
            made |= self._encodings(role, photos, results)
        for number, result in zip(numbers, results, strict=True):
            with _naming(number):
                self._require_finite(result[name] for name in read)
        return [{name: result[name] for name in wanted} for result in results]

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
        encodings: dict[Photo, Encoding] = {}
        for photo in photos:
            self._check(photo, photo.role)
        for role in _ROLES:
            waiting = list(dict.fromkeys(photo for photo in photos if photo.role == role))
            for at in range(0, len(waiting), self.max_batch):
                with self.backend.turn([]) as run:
                    encodings |= self._encode(run, role, waiting[at : at + self.max_batch])
        return [encodings[photo] for photo in photos]

    def encoding_bytes(self, role: Role) -> int:
        """What one encoding takes of the device's memory."""
        return self.bundle.manifest.output_bytes(role)

    def warm_up(self) -> None:
        """Set a GPU up for batches of every size, which the first of each would otherwise do."""
        self.backend.warm_up()

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode(self, run: Run, role: Role, photos: Sequence[Photo]) -> dict[Photo, Encoding]:
        results = run([photo.tensors for photo in photos], [], self._encoded[role])
        return self._encodings(role, photos, results)

    def _encodings(
        self, role: Role, photos: Sequence[Photo], results: Sequence[Tensors]
    ) -> dict[Photo, Encoding]:
        return {
            photo: Encoding(role, {n: result[n] for n in self._encoded[role]}, self._identity)
            for photo, result in zip(photos, results, strict=True)
        }

    def _require_finite(self, arrays: Iterable[Any]) -> None:
        if not all(array.dtype.kind != "f" or np.isfinite(array).all() for array in arrays):
            precision = self.bundle.manifest.precision
            advice = "" if precision == "fp32" else "; a bundle built with --precision fp32 may not"
            raise AccuracyError(
                f"this {precision} bundle gives NaN or infinity for this person and garment{advice}"
            )

    def _prepared_pair(self, pair: Any, number: int) -> tuple[Prepared, Prepared]:
        with _naming(number):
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

    def _check(self, side: Prepared, role: Role) -> None:
        if side.role != role:
            raise InputError(f"a {side.role} was given as the {role}; the person comes first")
        if isinstance(side, Encoding) and side.owner is not self._identity:
            raise InputError(f"this {role} was encoded by another model")
        if isinstance(side, Photo) and any(
            tuple(_shape(array)[:2]) != self.size for array in side.tensors.values()
        ):
            raise InputError(f"this {role} was prepared for a model of another size")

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


@contextmanager
def _naming(number: int | None) -> Iterator[None]:
    """Put a pair's place in the caller's list in front of any complaint about it."""
    try:
        yield
    except (InputError, AccuracyError) as error:
        if number is not None:
            error.args = (f"pairs[{number}]: {error}",)
        raise


def _shape(array: Any) -> Any:
    return array.__cuda_array_interface__["shape"] if on_gpu(array) else array.shape
