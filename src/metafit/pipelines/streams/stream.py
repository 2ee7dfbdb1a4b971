"""`Stream`: frames in, and the same frames out with one person dressed."""

import math
import threading
from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any, Self

import cv2
import numpy as np

from metafit.bundle import Bundle
from metafit.errors import BackendError, BundleError, InputError
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.model import Model
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.settings import Settings
from metafit.pipelines.streams.following import CROWDED, Expected, Follower, held_frame
from metafit.pipelines.streams.keyframe import Carried, Keyframe
from metafit.pipelines.table import pipeline_for
from metafit.pipelines.tops.composite import composite
from metafit.pipelines.tops.garment import Cloth
from metafit.pipelines.tops.layers import NEEDED, Layers
from metafit.pipelines.tops.person import frame_person, framed, usual_frame
from metafit.pipelines.tops.pipeline import TopPipeline
from metafit.runtime.backend import on_gpu
from metafit.runtime.encodings import Feed

# All in seconds.
_USUAL_STEP = 1 / 30  # for a frame whose time is no later than the last one's
_SOONEST_KEYFRAME, _LATEST_KEYFRAME = 0.05, 0.5
_PATIENCE, _FADE = 0.3, 0.25

_MOST_STALENESS = 0.008  # the share of the person that has changed, times the keyframe's age
_MOST_MISSED = 0.05  # of the torso; past this, a hand would vanish until the next keyframe


def require_streamable(bundle: Bundle, settings: Settings) -> None:
    """Raise BundleError unless a model of this bundle, with these settings, can dress a video."""
    if not issubclass(pipeline_for(bundle), TopPipeline):
        name = bundle.network.architecture
        raise BundleError(f"{bundle.folder} holds {name}, which takes photos and no video")
    if not TopPipeline.helpers_used(Settings(), bundle):
        raise BundleError(
            f"video needs the pose networks, and {bundle.folder} has none; build it with them"
        )
    if settings.fit != "auto":
        raise BundleError(f"video needs the fit auto, not {settings.fit}")


class _Uncached(Feed):
    """A video's frame does not come again, so it must not push encodings out of the cache."""

    @property
    def key(self) -> Hashable:
        return self


class Stream:
    """Dresses one person from frame to frame. Make one with `TryOn.stream`, and call it.

    The networks run on some frames only, more often the more the person moves. Between those, their
    answer is carried along with the person.
    """

    problem: InputError | None
    """Why the last frame was left plain or is fading out, or None."""
    opacity: float
    """How far the last frame was dressed, from 0 to 1."""

    def __init__(self, model: Model, encode: Callable[[Any, Any], Prepared[Any]]) -> None:
        """`encode` takes a garment and its mask. The first garment, too, comes through `change`."""
        pipeline = model.pipeline
        if not (isinstance(pipeline, TopPipeline) and pipeline.finder):
            require_streamable(model.bundle, model.settings)
            raise BundleError("video needs the pose networks, and this model was made without")
        self.problem, self.opacity = None, 0.0
        self._model, self._encode, self._follower = model, encode, Follower(pipeline.finder)
        self._pipeline = pipeline
        self._lock, self._is_closed = threading.Lock(), False
        self._keyframe: Keyframe | None = None
        self._to_photo, self._height = Affine.scaling(1), 1
        self._clock, self._last_seconds = 0.0, math.inf
        self._doubt: InputError | None = None
        self._doubted_since, self._strength = -math.inf, 1.0

    def __call__(self, frame: Any, seconds: float) -> Pixels:
        """Dress a frame, H × W × 3 uint8 RGB, whose time is `seconds`. Returns a new array.

        A frame in which nobody can be dressed is no error: see `problem` and `opacity`.
        """
        with self._lock:
            pixels, step = self._checked(frame), self._step(seconds)
            carried = self._carried(pixels)
            layers = carried.layers if carried else None
            if self._follower.watch(pixels) or self._is_due(carried):
                try:
                    layers, self._doubt = self._run_networks(pixels, carried), None
                except InputError as error:
                    self._doubt = error.with_traceback(None)  # which would keep the frame
            self._fade(step, layers is not None)
            if layers is None or not self.opacity:
                return pixels.copy()
            dressed = composite(pixels, self._to_photo, self._cloth, layers)
            if self.opacity < 1:
                cv2.addWeighted(dressed, self.opacity, pixels, 1 - self.opacity, 0, dressed)
            return dressed

    def change(self, garment: Any, mask: Any = None) -> None:
        """Wear another garment from the next frame on. If it is refused, the old one stays."""
        encoded = self._encode(garment, mask)
        if not isinstance(encoded.record, Cloth):
            raise InputError(
                f"this {encoded.role} was not prepared as a garment, with the fit auto"
            )
        with self._lock:
            self._require_open()
            self._garment, self._cloth, self._has_changed = encoded, encoded.record, True

    def close(self) -> None:
        """Forget the person and the garment. The model stays open."""
        with self._lock:
            if not self._is_closed:
                self._is_closed, self._keyframe = True, None
                del self._garment, self._cloth, self._follower

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise BackendError("this stream is closed")

    def _checked(self, frame: Any) -> Pixels:
        self._require_open()
        backend = self._model.session.backend  # A closed model raises here.
        pixels = np.asarray(backend.to_host(frame) if on_gpu(frame) else frame)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            found = f"{pixels.dtype} of the shape {pixels.shape}"
            raise InputError(f"a frame is H × W × 3 uint8 RGB, not {found}", photo="person")
        return np.ascontiguousarray(pixels)

    def _step(self, seconds: float) -> float:
        """Advance the stream's own clock, which never stands still or goes back."""
        if not isinstance(seconds, Real) or not math.isfinite(seconds):
            raise InputError(f"a frame's time is a number of seconds, not {seconds!r}")
        step, self._last_seconds = float(seconds) - self._last_seconds, float(seconds)
        step = min(step, 10) if step > 0 else _USUAL_STEP
        self._clock += step
        return step

    def _carried(self, frame: Pixels) -> Carried | None:
        """Move the network's frame and the layers after the person, if they can be followed."""
        self._to_photo = self._to_photo.then(Affine.scaling(len(frame) / self._height))
        self._height, size = len(frame), self._model.size
        if self._keyframe is None:
            return None
        found = self._keyframe.reference.found_in(framed(frame, self._to_photo, size))
        if found is None:
            return None
        moved, turn = found
        self._to_photo = moved.then(self._to_photo)
        return self._keyframe.carried_to(framed(frame, self._to_photo, size), turn, self._clock)

    def _is_due(self, carried: Carried | None) -> bool:
        if not (self._keyframe and carried) or self._has_changed or self._doubt:
            return True
        if carried.missed > _MOST_MISSED:
            return True
        age = self._clock - self._keyframe.seconds
        is_stale = age * self._keyframe.changed_share(carried.changes) > _MOST_STALENESS
        return age > (_SOONEST_KEYFRAME if is_stale else _LATEST_KEYFRAME)

    def _run_networks(self, frame: Pixels, carried: Carried | None) -> Layers:
        """Make this frame the keyframe and give its layers, or raise InputError."""
        session, size = self._model.session, self._model.size
        expected = None
        if self._keyframe and carried:
            joints = self._to_photo(self._keyframe.joints)
            expected = Expected(joints, framed(frame, self._to_photo, size))
        body = self._follower.find(frame, self._clock, expected)
        to_photo = usual_frame(body, size)
        if carried:
            to_photo = held_frame(self._to_photo, to_photo, size)
            if to_photo is not self._to_photo:
                carried = carried.reframed(to_photo.then(self._to_photo.inverse()))
        scene = frame_person(frame, body, size, to_photo)
        [person] = session.signature.photos["person"]
        [made] = session.run([[_Uncached({person.pixels: scene.framed}), self._garment]], NEEDED)
        layers = self._pipeline.layers(scene, self._cloth, session.require_finite(made))
        before = None if self._has_changed else carried
        self._keyframe = Keyframe(scene, body, layers, self._clock, before)
        self._to_photo, self._has_changed = to_photo, False
        return self._keyframe.first

    def _fade(self, step: float, is_placed: bool) -> None:
        """Set `opacity` and `problem`. A short doubt shows in neither."""
        if self._doubt is None:
            self._doubted_since = math.inf
            self._strength = min(1, self._strength + step / _FADE)
        else:
            self._doubted_since = min(self._doubted_since, self._clock)
            # The top must not linger on someone who has stepped in front.
            is_hidden = self._doubt.code in CROWDED
            overdue = self._clock - self._doubted_since - (0 if is_hidden else _PATIENCE)
            unseen = self._strength - (0 if is_placed else step / _FADE)  # so that it fades back in
            self._strength = max(0, min(unseen, 1 - overdue / _FADE))
        if not self._strength:
            self._keyframe = None
        self.opacity = float(self._strength if is_placed else 0)
        self.problem = self._doubt if self.opacity < 1 else None
