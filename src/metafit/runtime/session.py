"""One network of a bundle, opened on a back end and proved by its probe."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from metafit.backends import BACKENDS, BackendName, can_load
from metafit.bundle import Bundle
from metafit.bundle.manifest import CHECKSUM
from metafit.bundle.measures import probed
from metafit.errors import AccuracyError, BackendError, InputError
from metafit.extras import needs_extra
from metafit.machine import release_free_memory
from metafit.runtime import forks
from metafit.runtime.backend import Backend, Run, Tensors, on_gpu
from metafit.runtime.photos import Encoding, Photo, Prepared
from metafit.runtime.probe import check_probe


class Session:
    """Named tensors in, named tensors out. It may be called from several threads at once."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self.network, self.signature = bundle, bundle.network, bundle.network.signature
        self._backend: Backend | None = backend
        self._identity = object()
        self._encoded = {
            cut.photo: [spec.name for spec in self.network.stage(cut.stage).outputs]
            for cut in self.signature.cuts
            if cut.photo
        }
        # What shows a NaN. Bundles of format 1 have no checksum.
        self._watched = [CHECKSUM] if CHECKSUM in self.network.tensors else probed(self.signature)
        try:
            self.probe_score = check_probe(bundle, backend)
        except BaseException:
            self.close()
            raise
        release_free_memory()  # compiling and a first run leave 300 MB of it

    @classmethod
    def open(
        cls,
        bundle: Bundle,
        backend: BackendName | None = None,
        *,
        device: int = 0,
        threads: int | None = None,
    ) -> Self:
        return cls(bundle, open_backend(bundle, backend, device=device, threads=threads))

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise BackendError("this model is closed")
        return self._backend

    def photos(self, pixels: Tensors) -> list[Photo]:
        """One item for `run`, from each input's pixels by name."""
        return [
            Photo(role, {x.pixels: pixels[x.pixels] for x in inputs})
            for role, inputs in self.signature.photos.items()
        ]

    def __call__(self, pixels: Tensors) -> Tensors:
        """Every output, for one item."""
        return self.run([self.photos(pixels)], self.signature.results)[0]

    def run(
        self,
        items: Sequence[Sequence[Prepared]],
        wanted: Sequence[str],
        *,
        on_device: bool = False,
        encodings: dict[Photo, Encoding] | None = None,
        first: int | None = None,
    ) -> list[Tensors]:
        """The `wanted` tensors of up to `max_batch` items, with one wait for the device.

        An item has one of each of the signature's photos. `encodings` receives each photo's.
        Errors count the items from `first`, if it is given.
        """
        roles = list(self.signature.photos)
        numbers = [None if first is None else first + at for at in range(len(items))]
        for number, item in zip(numbers, items, strict=True):
            with naming_pair(number):
                for side, role in zip(item, roles, strict=True):
                    self._check(side, role)
        read = list(dict.fromkeys([*(() if on_device else wanted), *self._watched]))
        kept = list(wanted) if on_device else []
        made: dict[Any, Encoding] = {} if encodings is None else encodings
        on_the_way: dict[str, list[Photo]] = {}

        with self.backend.turn([side.tensors for item in items for side in item]) as run:
            for role, encoded in self._encoded.items():
                sides = (item[roles.index(role)] for item in items)
                photos = [side for side in sides if isinstance(side, Photo)]
                distinct = list(dict.fromkeys(photos))
                if encodings is not None and len(distinct) == len(items):
                    on_the_way[role] = photos
                    kept += encoded
                elif photos and (encodings is not None or len(photos) < len(items)):
                    # A batch enters the network at one point, so these catch up with the rest.
                    made |= self._encode(run, role, distinct)
            tensors = [
                {name: x for side in item for name, x in made.get(side, side).tensors.items()}
                for item in items
            ]
            results = run(tensors, read, kept)

        for role, photos in on_the_way.items():
            made |= self._encodings(role, photos, results)
        for number, result in zip(numbers, results, strict=True):
            with naming_pair(number):
                self._require_finite(result[name] for name in read)
        return [{name: result[name] for name in wanted} for result in results]

    def encode(self, photos: Sequence[Photo]) -> list[Encoding]:
        """Run each photo's encoder, in batches. A photo that has none stays as it is."""
        encodings: dict[Photo, Encoding] = {}
        for photo in photos:
            if self.has_encoder(photo.role):
                self._check(photo, photo.role)
            else:
                encodings[photo] = Encoding(photo.role, photo.tensors, self._identity)
        for role in self._encoded:
            waiting = list(dict.fromkeys(photo for photo in photos if photo.role == role))
            for at in range(0, len(waiting), self.network.max_batch):
                with self.backend.turn([]) as run:
                    encodings |= self._encode(run, role, waiting[at : at + self.network.max_batch])
        return [encodings[photo] for photo in photos]

    def has_encoder(self, role: str) -> bool:
        return role in self._encoded

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def _encode(self, run: Run, role: str, photos: Sequence[Photo]) -> dict[Photo, Encoding]:
        results = run([photo.tensors for photo in photos], [], self._encoded[role])
        return self._encodings(role, photos, results)

    def _encodings(
        self, role: str, photos: Sequence[Photo], results: Sequence[Tensors]
    ) -> dict[Photo, Encoding]:
        return {
            photo: Encoding(role, {n: result[n] for n in self._encoded[role]}, self._identity)
            for photo, result in zip(photos, results, strict=True)
        }

    def _require_finite(self, arrays: Iterable[Any]) -> None:
        if not all(array.dtype.kind != "f" or np.isfinite(array).all() for array in arrays):
            precision, photos = self.network.precision, " and ".join(self.signature.photos)
            advice = "" if precision == "fp32" else "; a bundle built with --precision fp32 may not"
            raise AccuracyError(
                f"this {precision} bundle gives NaN or infinity for this {photos}{advice}"
            )

    def _check(self, side: Prepared, role: str) -> None:
        if side.role != role:
            first = next(iter(self.signature.photos))
            raise InputError(f"a {side.role} was given as the {role}; the {first} comes first")
        if isinstance(side, Encoding) and side.owner is not self._identity:
            raise InputError(f"this {role} was encoded by another model")
        if isinstance(side, Photo) and any(
            tuple(_shape(side.tensors[x.pixels])[:2]) != x.size for x in self.signature.photos[role]
        ):
            raise InputError(f"this {role} was prepared for a model of another size")


def open_backend(
    bundle: Bundle, name: BackendName | None = None, *, device: int = 0, threads: int | None = None
) -> Backend:
    """Load `bundle` into the back end that it was built for, or into `name`; never into another."""
    built_for = bundle.manifest.backend
    name = name or built_for
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    if name not in BACKENDS:
        raise InputError(f"there is no back end named {name!r}")
    if not can_load(name, built_for):
        raise BackendError(
            f"{bundle.folder} was built for {built_for}; build it again with --backend {name}"
        )
    # A child that was forked meanwhile would destroy the half of it that was there.
    with forks.postponed, needs_extra(BACKENDS[name].extra):
        module = importlib.import_module(f"metafit.runtime.{BACKENDS[name].module}")
        backend: Backend = module.open_backend(bundle, device if BACKENDS[name].on_gpu else threads)
    return backend


@contextmanager
def naming_pair(number: int | None) -> Iterator[None]:
    """Put an item's place in the caller's list in front of any complaint about it."""
    try:
        yield
    except (InputError, AccuracyError) as error:
        if number is not None:
            error.args = (f"pairs[{number}]: {error}",)
        raise


def _shape(array: Any) -> Any:
    return array.__cuda_array_interface__["shape"] if on_gpu(array) else array.shape
