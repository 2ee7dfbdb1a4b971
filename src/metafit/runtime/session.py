"""One network of a bundle, opened on a back end and checked by its probe."""

import importlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from metafit.backends import BACKENDS, BackendName, can_load
from metafit.bundle import Bundle
from metafit.bundle.manifest import CHECKSUM, Stage
from metafit.bundle.measures import scored_outputs
from metafit.errors import AccuracyError, BackendError, InputError
from metafit.extras import needs_extra
from metafit.machine import release_free_memory
from metafit.runtime import forks
from metafit.runtime.backend import Backend, Run, Tensors
from metafit.runtime.encodings import Encoding, Encodings, Feed
from metafit.runtime.probe import check_probe

AnyFeed = TypeVar("AnyFeed", bound=Feed)


class Session:
    """Runs a network on named tensors, and reuses encodings. Threads may share it."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle, self.network, self.signature = bundle, bundle.network, bundle.network.signature
        self._backend: Backend | None = backend
        self._encoders = {
            frozenset(x.pixels for x in self.signature.photos[cut.photo]): stage
            for cut, stage in zip(self.signature.cuts, self.network.stages, strict=True)
            if cut.photo
        }
        item_bytes = sum(x.nbytes for stage in self._encoders.values() for x in stage.outputs)
        self.encodings = Encodings(item_bytes * backend.concurrency)
        """It starts with room for one item for each lane; raise `max_bytes` to keep more."""
        # The outputs that show a NaN. Bundles of format 1 have no checksum.
        self._watched = (
            [CHECKSUM] if CHECKSUM in self.network.tensors else scored_outputs(self.signature)
        )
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

    def __call__(self, inputs: Tensors, wanted: Sequence[str] = ()) -> Tensors:
        """Run one item, and return the `wanted` outputs, or else all of them."""
        [made] = self.run([[Feed(inputs)]], wanted or self.signature.results)
        return self.require_finite(made)

    def run(
        self, items: Sequence[Sequence[Feed]], wanted: Sequence[str], *, on_device: bool = False
    ) -> list[Tensors]:
        """Run up to `max_batch` items with one wait for the device, reusing cached encodings.

        Each result must go through `require_finite`, so that a NaN fails only its own item.
        """
        read = list(dict.fromkeys([*(() if on_device else wanted), *self._watched]))
        kept = list(wanted) if on_device else []
        feeds = [feed for item in items for feed in item]
        with self.encodings.looking_up(self._unencoded(feeds)) as known:

            def tensors_of(feed: Feed) -> Tensors:
                found = feed.encoding or (known.get(feed.key) if self.encoder_of(feed) else None)
                return (found or feed).tensors

            encoded_in_passing = []
            with self.backend.turn([*map(tensors_of, feeds)]) as run:
                for encoder, new in self._new_by_encoder(feeds, known):
                    if len(new) < len(items):
                        # A batch enters the network at one stage, so these catch up with the rest.
                        known |= self._encode(run, encoder, new)
                    elif any(isinstance(feed.key, bytes) for feed in new):
                        encoded_in_passing.append((encoder, new))
                        kept += [spec.name for spec in encoder.outputs]
                inputs = [{n: x for f in item for n, x in tensors_of(f).items()} for item in items]
                results = run(inputs, read, kept)
            for encoder, new in encoded_in_passing:
                known |= self._encodings_in(results, encoder, new)
        return [{name: made[name] for name in (*wanted, *self._watched)} for made in results]

    def require_finite(self, made: Tensors) -> Tensors:
        """Return one of `run`'s results, or raise AccuracyError if it holds a NaN or infinity."""
        on_host = (array for array in made.values() if isinstance(array, np.ndarray))
        if not all(array.dtype.kind != "f" or np.isfinite(array).all() for array in on_host):
            precision, photos = self.network.precision, " and ".join(self.signature.photos)
            advice = "" if precision == "fp32" else "; a bundle built with --precision fp32 may not"
            raise AccuracyError(
                f"this {precision} bundle gives NaN or infinity for this {photos}{advice}",
                "not_finite",
            )
        return made

    def encode(self, feeds: Sequence[AnyFeed]) -> list[AnyFeed]:
        """Return each feed with its encoding attached, or unchanged if no encoder reads it."""
        unencoded, size = self._unencoded(feeds), self.network.max_batch
        with self.encodings.looking_up(unencoded) as known:
            for encoder, new in self._new_by_encoder(feeds, known):
                for at in range(0, len(new), size):
                    with self.backend.turn([]) as run:
                        known |= self._encode(run, encoder, new[at : at + size])
        return [replace(f, encoding=known[f.key]) if f in unencoded else f for f in feeds]

    def encoder_of(self, feed: Feed) -> Stage | None:
        """Find the encoder stage that reads exactly this feed's tensors."""
        return self._encoders.get(frozenset(feed.tensors))

    def close(self) -> None:
        self.encodings.clear()
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()

    def _unencoded(self, feeds: Sequence[Feed]) -> list[Feed]:
        return [feed for feed in feeds if not feed.encoding and self.encoder_of(feed)]

    def _new_by_encoder(
        self, feeds: Sequence[Feed], known: dict[Hashable, Encoding]
    ) -> list[tuple[Stage, list[Feed]]]:
        """List the encoders that have to run, each with one feed for every unknown content."""
        new = {f.key: f for f in self._unencoded(feeds) if f.key not in known}.values()
        groups = ((s, [f for f in new if self.encoder_of(f) is s]) for s in self._encoders.values())
        return [(encoder, its_own) for encoder, its_own in groups if its_own]

    def _encode(self, run: Run, encoder: Stage, feeds: Sequence[Feed]) -> dict[Hashable, Encoding]:
        results = run([feed.tensors for feed in feeds], [], [x.name for x in encoder.outputs])
        return self._encodings_in(results, encoder, feeds)

    def _encodings_in(
        self, results: Sequence[Tensors], encoder: Stage, feeds: Sequence[Feed]
    ) -> dict[Hashable, Encoding]:
        return {
            feed.key: Encoding({x.name: made[x.name] for x in encoder.outputs}, self.encodings)
            for feed, made in zip(feeds, results, strict=True)
        }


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
