"""`TryOn`, the pipeline of the networks that warp a garment: photos in, picture out."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from os import PathLike
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.errors import InputError
from metafit.images import Fit, ImageSource
from metafit.pipelines.composite import NEEDED, composite
from metafit.pipelines.pose import JOBS as POSE_JOBS
from metafit.pipelines.pose import PoseFinder
from metafit.pipelines.preparing import DEFAULT_MAX_SIDE, Preparer, check_max_side, within
from metafit.runtime.backend import CudaArray, Tensors, on_gpu
from metafit.runtime.photos import Encoding, Photo, Prepared
from metafit.runtime.session import Session, naming_pair

log = logging.getLogger(__name__)

JOB = "tryon"

Source = ImageSource | CudaArray
Side = Source | Prepared
"""A person or a garment, at any point on its way into the network."""
Pair = tuple[Prepared, Prepared]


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
    """The finished picture, H × W × 3."""
    frame: tuple[int, int, int, int]
    """Left, top, width and height, in `picture`, of what the network saw and the others show."""


TRACED = ("tryon", "flow", "warped_garment", "warped_mask", "blend_mask", "picture")


class TryOn:
    """A loaded bundle. It may be called from several threads at once."""

    def __init__(
        self,
        session: Session,
        fit: Fit = "auto",
        pose: Sequence[Session] = (),
        max_side: int = DEFAULT_MAX_SIDE,
    ) -> None:
        """`pose` has the sessions of the detector and of the landmark network, or is empty."""
        self.session, self.bundle, self.max_side = session, session.bundle, max_side
        self.fit: Fit = "pad" if fit == "auto" and not pose else fit
        self.size = session.signature.size
        self.max_batch = session.network.max_batch
        self.concurrency = session.backend.concurrency
        self._sessions = [session, *pose]
        self.prepare = Preparer(
            session.signature, self.fit, PoseFinder(*pose) if pose else None, max_side
        )

    @classmethod
    def load(
        cls,
        bundle: str | PathLike[str],
        *,
        backend: BackendName | None = None,
        device: int = 0,
        threads: int | None = None,
        fit: Fit = "auto",
        max_side: int = DEFAULT_MAX_SIDE,
    ) -> Self:
        """Open a bundle and run its probes, which both prove it here and warm it up."""
        if fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {fit!r}")
        check_max_side(max_side)
        opened = Bundle.open(bundle)
        with ExitStack() as stack:
            sessions = []
            for job in (JOB, *(POSE_JOBS if fit_in_effect(opened, fit) == "auto" else ())):
                session = Session.open(opened.for_job(job), backend, device=device, threads=threads)
                sessions.append(stack.enter_context(closing(session)))
            stack.pop_all()
        if not opened.manifest.executed_at_build:
            score = sessions[0].probe_score
            log.info("built where it could not run; here its probe gives %.1f dB", score)
        return cls(sessions[0], fit, sessions[1:], max_side)

    def __call__(self, person: Side, garment: Side, mask: Source | None = None) -> Image.Image:
        [finish] = self.dress([self._prepared(person, garment, mask)])
        return Image.fromarray(finish())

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
            pictures += [f() for f in self.dress(chunk, on_device=on_device, first=len(pictures))]
        return pictures

    def trace(self, person: Side, garment: Side, mask: Source | None = None) -> Trace:
        pair = self._prepared(person, garment, mask)
        return self.traced(pair, self.session.run([pair], TRACED)[0])

    def dress(
        self, pairs: Sequence[Pair], sides: Sequence[Pair] | None = None, **options: Any
    ) -> list[Callable[[], Any]]:
        """Run the network. Each function that it gives finishes one picture, on any thread.

        `sides` stand in for `pairs` in the network. The options are those of `Session.run`.
        """
        at_full_size = any(person.original for person, _ in pairs)
        if at_full_size and options.get("on_device"):
            raise InputError('a picture at its photo\'s size is made on the host; use fit="pad"')
        if any(person.original and not garment.original for person, garment in pairs):
            raise InputError("this garment was prepared with another fit than the person")
        results = self.session.run(
            sides or pairs, NEEDED if at_full_size else ["picture"], **options
        )
        return [partial(self._finished, *each) for each in zip(pairs, results, strict=True)]

    def traced(self, pair: Pair, made: Tensors) -> Trace:
        scene = pair[0].original
        frame = scene.frame if scene else (0, 0, *self.size[::-1])
        shrinking = min(1, self.max_side / max(scene.photo.shape)) if scene else 1
        left, top, width, height = (round(n * shrinking) for n in frame)
        return Trace(
            **{**made, "picture": self._finished(pair, made)}, frame=(left, top, width, height)
        )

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
        return with_originals(self.session.encode(photos), photos)

    def warm_up(self) -> None:
        """Set a GPU up for batches of every size, which the first of each would otherwise do."""
        self.session.backend.warm_up()

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _photo(self, role: str, source: Source, mask: Source | None = None) -> Photo:
        return self.prepare(
            role, self._on_host(source), None if mask is None else self._on_host(mask)
        )

    def _finished(self, pair: Pair, made: Tensors) -> Any:
        scene, cloth = (side.original for side in pair)
        if scene is None:
            return made["picture"]
        picture = composite(scene, cloth, made, self.session.network.corners)
        return within(picture, picture.shape[1::-1], self.max_side)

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


def fit_in_effect(bundle: Bundle, fit: Fit) -> Fit:
    can_find_people = set(POSE_JOBS) <= bundle.manifest.networks.keys()
    return "pad" if fit == "auto" and not can_find_people else fit


def with_originals(encodings: Iterable[Encoding], photos: Iterable[Photo]) -> list[Encoding]:
    """A cache keeps encodings bare, since two photos can have the same frame."""
    return [
        dataclasses.replace(encoding, original=photo.original) if photo.original else encoding
        for encoding, photo in zip(encodings, photos, strict=True)
    ]
