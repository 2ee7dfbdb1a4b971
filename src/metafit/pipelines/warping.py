"""How `TryOn` dresses with the networks that warp a garment's photo onto the person."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metafit.errors import InputError
from metafit.images.decode import Pixels
from metafit.pipelines.composite import NEEDED, composite
from metafit.pipelines.pose import PoseFinder
from metafit.pipelines.preparing import Preparer, within
from metafit.pipelines.settings import Mode, Settings
from metafit.runtime.backend import Tensors
from metafit.runtime.photos import Pair, Photo
from metafit.runtime.session import Session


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


class Warping:
    traced = ("tryon", "flow", "warped_garment", "warped_mask", "blend_mask", "picture")

    def __init__(self, settings: Settings, session: Session, *pose: Session) -> None:
        finder = PoseFinder(*pose) if pose else None
        self.preparer = Preparer(session.signature, settings.fit, finder, settings.max_side)
        self.max_side, self.keeps_photos = settings.max_side, settings.fit == "auto"
        self._corners, self._size = session.network.corners, session.signature.size

    def prepare(self, role: str, source: Any, mask: Any, mode: Mode) -> Photo:
        return self.preparer(role, source, mask)

    def item(self, pair: Pair, sides: Pair) -> Pair:
        if pair[0].original and not pair[1].original:
            raise InputError("this garment was prepared with another fit than the person")
        return sides

    def wanted(self, pairs: Sequence[Pair], on_device: bool) -> tuple[str, ...]:
        at_full_size = any(person.original for person, _ in pairs)
        if at_full_size and on_device:
            raise InputError('a picture at its photo\'s size is made on the host; use fit="pad"')
        return NEEDED if at_full_size else ("picture",)

    def finish(self, pair: Pair, made: Tensors) -> Any:
        scene, cloth = (side.original for side in pair)
        if scene is None:
            return made["picture"]
        picture = composite(scene, cloth, made, self._corners)
        return within(picture, picture.shape[:2], self.max_side)

    def trace(self, pair: Pair, item: Pair, made: Tensors) -> Trace:
        scene = pair[0].original
        frame = scene.frame if scene else (0, 0, *self._size[::-1])
        shrinking = min(1, self.max_side / max(scene.photo.shape)) if scene else 1
        left, top, width, height = (round(n * shrinking) for n in frame)
        return Trace(
            **{**made, "picture": self.finish(pair, made)}, frame=(left, top, width, height)
        )

    def before(self, photo: Photo) -> Pixels:
        """A person's photo as a result will show it."""
        if photo.original is None:
            return np.asarray(photo.tensors["person_pixels"])
        return within(photo.original.photo, photo.original.photo.shape[:2], self.max_side)

    def forget(self, photo: Photo) -> None:
        """It remembers nothing."""
