"""A bundle's sessions joined to their pipeline: the one way from photos to a result."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

import numpy as np

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.errors import AccuracyError, InputError
from metafit.machine import reuse_large_blocks
from metafit.pipelines.protocol import Helper, Prepared
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import pipeline_for
from metafit.runtime.backend import Tensors, on_gpu
from metafit.runtime.encodings import Feed
from metafit.runtime.session import Session

log = logging.getLogger(__name__)

Item = Sequence[Prepared[Any]]
"""One prepared photo for each role, in the signature's order."""


class Model:
    """A loaded bundle of any kind. Threads may share it. Close it, or use it in a `with` block."""

    def __init__(
        self, session: Session, settings: Settings | None = None, helpers: Sequence[Session] = ()
    ) -> None:
        self.session, self.bundle, self.size = session, session.bundle, session.signature.size
        self.max_batch, self.concurrency = session.network.max_batch, session.backend.concurrency
        self.encodings = session.encodings
        self._sessions = [session, *helpers]
        reuse_large_blocks()
        kind = pipeline_for(self.bundle)
        self.settings = kind.settled(settings or Settings(), self.bundle)
        by_job = {helper.bundle.job: Helper(helper.signature, helper) for helper in helpers}
        self.pipeline = kind(session.signature, session.network.corners, self.settings, by_job)

    @classmethod
    def open(
        cls,
        bundle: Bundle,
        settings: Settings,
        backend: BackendName | None = None,
        device: int = 0,
        threads: int | None = None,
    ) -> Self:
        """Load the bundle's network and the helpers that these settings need, and probe each."""
        cls.check_kind(bundle)
        pipeline = pipeline_for(bundle)
        settings = pipeline.settled(settings, bundle)
        with ExitStack() as stack:
            sessions = []
            for job in (bundle.job, *pipeline.helpers_used(settings, bundle)):
                session = Session.open(bundle.for_job(job), backend, device=device, threads=threads)
                sessions.append(stack.enter_context(closing(session)))
            model = cls(sessions[0], settings, sessions[1:])
            stack.pop_all()
        if not bundle.manifest.executed_at_build:
            score = model.session.probe_score
            log.info("built where it could not run; here its probe gives %.1f dB", score)
        return model

    @classmethod
    def check_kind(cls, bundle: Bundle) -> None:
        """Raise BundleError if this class is not for such a bundle."""

    def prepare(
        self, role: str, source: Any, mask: Any = None, *, mode: str | None = None
    ) -> Prepared[Any]:
        """Decode the photo for one of the network's roles, and fit it to the network."""
        if self._usable_in_place(role, source):
            [x] = self.session.signature.photos[role]
            return Prepared({x.pixels: source}, role, None)
        checked = self.pipeline.checked_mode(mode or self.settings.mode)
        return self.pipeline.prepare(role, self._on_host(source), self._on_host(mask), checked)

    def start(self, items: Sequence[Item], *, on_device: bool = False) -> list[Callable[[], Any]]:
        """Run the network on up to `max_batch` items, reusing cached encodings.

        Each function returned finishes one item's result, on any thread, or raises that item's
        error. So one bad item fails no other.
        """
        finishers: dict[int, Callable[[], Any]] = {}
        feeds, wanted = {}, dict[str, None]()
        for at, photos in enumerate(items):
            try:
                feeds[at] = self._feeds(photos)
                wanted |= dict.fromkeys(self.pipeline.wanted(photos))
            except InputError as error:
                # Made anew each time, since a stored traceback would keep the photos in a cycle.
                finishers[at] = partial(_refuse, str(error), error.code, error.photo)
        if on_device and wanted.keys() - {self.session.signature.delivered}:
            raise InputError('a picture at its photo\'s size is made on the host; use fit="pad"')
        if feeds:
            results = self.session.run([*feeds.values()], [*wanted], on_device=on_device)
            for at, made in zip(feeds, results, strict=True):
                finishers[at] = partial(self._finish, items[at], made)
        return [finishers[at] for at in range(len(items))]

    def forget(self, photo: Prepared[Any]) -> None:
        """Drop all that the model has cached of a prepared photo."""
        self.pipeline.forget(photo)
        self.encodings.drop(photo.key)

    def warm_up(self) -> None:
        """Set up every batch size and every core, which their first use would otherwise do."""
        for session in self._sessions:
            session.backend.warm_up()

    def close(self) -> None:
        """Free the model's memory, on the host and on the device."""
        for session in self._sessions:
            session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _feeds(self, photos: Item) -> Sequence[Feed]:
        for photo, role in zip(photos, self.session.signature.photos, strict=True):
            self._check(photo, role)
        return self.pipeline.feeds(photos)

    def _check(self, photo: Prepared[Any], role: str) -> None:
        roles = self.session.signature.photos
        if photo.role != role:
            first = next(iter(roles))
            raise InputError(f"a {photo.role} was given as the {role}; the {first} comes first")
        if photo.encoding and photo.encoding.owner is not self.encodings:
            raise InputError(f"this {role} was encoded by another model")
        sizes = {x.pixels: x.size for x in roles[role]}
        if any(_shape(x)[:2] != sizes.get(name) for name, x in photo.tensors.items()):
            raise InputError(f"this {role} was prepared for a model of another kind or size")

    def _finish(self, photos: Item, made: Tensors) -> Any:
        try:
            self.session.require_finite(made)
        except AccuracyError:
            for photo in photos:  # The NaN may be in an encoding.
                self.encodings.drop(photo.key)
            raise
        self.pipeline.check(photos, lambda: self._on_host(made[self.session.signature.delivered]))
        return self.pipeline.finish(photos, made)

    def _usable_in_place(self, role: str, source: Any) -> bool:
        """Tell whether `source` is a device array that can be the network's input as it is."""
        is_unchanged = role in self.pipeline.unchanged_roles and self.settings.old_clothes != "keep"
        if not (is_unchanged and on_gpu(source)):
            return False
        interface, (height, width) = source.__cuda_array_interface__, self.size
        return (
            np.dtype(interface["typestr"]) == np.uint8
            and _shape(source) == (height, width, 3)
            and interface.get("strides") in (None, (width * 3, 3, 1))
        )

    def _on_host(self, source: Any) -> Any:
        return self.session.backend.to_host(source) if on_gpu(source) else source


def processes_on_a_gpu(bundle: Bundle) -> int:
    """Count the processes that share a GPU by default. Each holds its own copy of the model.

    One process cannot keep a GPU busy with tops, whose time goes to the photos on the host.
    """
    return 1 if pipeline_for(bundle).is_heavy else 4


def _refuse(message: str, code: str, photo: str | None) -> None:
    raise InputError(message, code, photo)


def _shape(array: Any) -> tuple[int, ...]:
    return tuple(array.__cuda_array_interface__["shape"] if on_gpu(array) else array.shape)
