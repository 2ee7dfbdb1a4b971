"""`TryOn`, the pipeline of every network that dresses a person: photos in, picture out."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, islice
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.errors import InputError
from metafit.images import Fit, ImageSource
from metafit.pipelines.outfits.annotations import Annotated
from metafit.pipelines.outfits.method import Outfits
from metafit.pipelines.settings import (
    DEFAULT_MAX_SIDE,
    OUTFIT,
    WARPING,
    Mode,
    Settings,
    checked_mode,
    modes_of,
)
from metafit.pipelines.warping import Warping
from metafit.runtime.backend import CudaArray, on_gpu
from metafit.runtime.photos import Encoding, Pair, Photo, Prepared
from metafit.runtime.session import Session, naming_pair

log = logging.getLogger(__name__)

Source = ImageSource | CudaArray | Annotated
Side = Source | Prepared
"""A person or a garment, at any point on its way into the network."""


class TryOn:
    """A loaded bundle. It may be called from several threads at once."""

    def __init__(
        self, session: Session, settings: Settings | None = None, helpers: Sequence[Session] = ()
    ) -> None:
        """`helpers` are the sessions of `settings.helpers`."""
        self.session, self.bundle = session, session.bundle
        self.settings = settings = (settings or Settings()).in_effect(self.bundle)
        self.fit, self.size, self.modes = (
            settings.fit,
            session.signature.size,
            modes_of(self.bundle),
        )
        self.max_batch = session.network.max_batch
        self.concurrency = session.backend.concurrency
        self._sessions = [session, *helpers]
        self.method: Outfits | Warping = (
            Outfits(settings, *helpers)
            if self.bundle.job == OUTFIT
            else Warping(settings, session, *helpers)
        )
        """The steps on the host, which differ between the two kinds of network."""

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
        mode: Mode | None = None,
        annotations: str | PathLike[str] | None = None,
    ) -> Self:
        """Open a bundle and run its probes, which both prove it here and warm it up."""
        opened, folder = Bundle.open(bundle), None if annotations is None else Path(annotations)
        settings = Settings(fit, max_side, mode, folder).in_effect(opened)
        with ExitStack() as stack:
            sessions = []
            for job in (OUTFIT if opened.job == OUTFIT else WARPING, *settings.helpers(opened)):
                session = Session.open(opened.for_job(job), backend, device=device, threads=threads)
                sessions.append(stack.enter_context(closing(session)))
            stack.pop_all()
        if not opened.manifest.executed_at_build:
            score = sessions[0].probe_score
            log.info("built where it could not run; here its probe gives %.1f dB", score)
        return cls(sessions[0], settings, sessions[1:])

    def __call__(
        self, person: Side, garment: Side, mask: Source | None = None, *, mode: Mode | None = None
    ) -> Image.Image:
        [finish] = self.dress([self._prepared(person, garment, mask, mode)])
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

    def trace(
        self, person: Side, garment: Side, mask: Source | None = None, *, mode: Mode | None = None
    ) -> Any:
        """Every stage's result: a `Trace` or, from PASTA-GAN++, an `OutfitTrace`."""
        return self.traced(self._prepared(person, garment, mask, mode))

    def dress(
        self, pairs: Sequence[Pair], sides: Sequence[Pair] | None = None, **options: Any
    ) -> list[Callable[[], Any]]:
        """Run the network. Each function that it gives finishes one picture, on any thread.

        `sides` stand in for `pairs` in the network. The options are those of `Session.run`.
        """
        wanted, first = (
            self.method.wanted(pairs, options.get("on_device", False)),
            options.get("first"),
        )
        items = []
        for at, (pair, standing_in) in enumerate(zip(pairs, sides or pairs, strict=True)):
            with naming_pair(None if first is None else first + at):
                items.append(self.method.item(pair, standing_in))
        results = self.session.run(items, wanted, **options)
        return [partial(self.method.finish, *each) for each in zip(pairs, results, strict=True)]

    def traced(self, pair: Pair, sides: Pair | None = None, **options: Any) -> Any:
        """Like `dress`, for one pair's trace."""
        item = self.method.item(pair, sides or pair)
        return self.method.trace(
            pair, item, self.session.run([item], self.method.traced, **options)[0]
        )

    def prepare_person(self, person: Source) -> Photo:
        """Decode and fit a photo; the try-on network is not involved."""
        if self.bundle.job != OUTFIT and self._usable_in_place(person):
            return Photo("person", {"person_pixels": person})
        return self._photo("person", person)

    def prepare_garment(
        self, garment: Source, mask: Source | None = None, *, mode: Mode | None = None
    ) -> Photo:
        """Likewise, with its mask. A prepared garment keeps the mode that it was prepared for."""
        return self._photo("garment", garment, mask, mode)

    def encode_person(self, person: Source) -> Encoding:
        return self.encode([self.prepare_person(person)])[0]

    def encode_garment(
        self, garment: Source, mask: Source | None = None, *, mode: Mode | None = None
    ) -> Encoding:
        return self.encode([self.prepare_garment(garment, mask, mode=mode)])[0]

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

    def _photo(
        self, role: str, source: Source, mask: Source | None = None, mode: Mode | None = None
    ) -> Photo:
        mode = checked_mode(self.bundle, mode or self.settings.mode)
        return self.method.prepare(role, self._on_host(source), self._on_host(mask), mode)

    def _prepared_pair(self, pair: Any, number: int) -> Pair:
        with naming_pair(number):
            listed = isinstance(pair, Iterable) and not isinstance(pair, str | bytes)
            parts = tuple(pair) if listed else ()
            if len(parts) not in (2, 3):
                raise InputError("expected (person, garment) or (person, garment, mask)")
            return self._prepared(*parts)

    def _prepared(
        self, person: Side, garment: Side, mask: Source | None = None, mode: Mode | None = None
    ) -> Pair:
        if not isinstance(person, Prepared):
            person = self.prepare_person(person)
        if not isinstance(garment, Prepared):
            garment = self.prepare_garment(garment, mask, mode=mode)
        elif extra := "mode" if mode else "mask" if mask is not None else None:
            raise InputError(
                f"this garment already has its {extra}; give the {extra} with the photo"
            )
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

    def _on_host(self, source: Source | None) -> Any:
        return self.session.backend.to_host(source) if on_gpu(source) else source


def with_originals(encodings: Iterable[Encoding], photos: Iterable[Photo]) -> list[Encoding]:
    """A cache keeps encodings bare, since two photos can have the same frame."""
    return [
        dataclasses.replace(encoding, original=photo.original) if photo.original else encoding
        for encoding, photo in zip(encodings, photos, strict=True)
    ]
