"""The network's latest answer, steadied and carried along with the person until the next."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.pipelines.streams.motion import Reference
from metafit.pipelines.tops.filters import grown, halved, stepped
from metafit.pipelines.tops.layers import Layers
from metafit.pipelines.tops.person import USUAL_HEIGHT, Scene, torso_mask
from metafit.pipelines.tops.pose import Body, Floats

_SETTLING = 0.4  # seconds in which the layers go two thirds of the way to a new answer
_MOST_CARRIED = 0.8  # of the person; where more has changed, optical flow only guesses


class Carried(NamedTuple):
    """A keyframe's layers, moved to where the person is in a later frame."""

    layers: Layers
    changes: Floats
    """From 0 where that frame looks like the keyframe, to 1."""
    missed: float
    """The share of the torso whose motion was not found, such as that of a very quick hand."""

    def reframed(self, to_old: Affine) -> "Carried":
        def moved(layer: NDArray[Any]) -> NDArray[Any]:
            return to_old.sample(layer, self.changes.shape, extend=True)

        return Carried(self.layers.each(moved), moved(self.changes), self.missed)


class Keyframe:
    """A frame on which the networks ran. All that it holds is in the network's frame."""

    def __init__(
        self, scene: Scene, body: Body, layers: Layers, seconds: float, before: Carried | None
    ) -> None:
        """Take over from `before`: at once where something has moved, and slowly elsewhere."""
        self.seconds, self.joints = seconds, scene.to_photo.inverse()(body.joints)
        unit = len(scene.framed) / USUAL_HEIGHT
        torso = torso_mask(self.joints, scene.face.shape)
        trunk = grown(torso, 6 * unit) | (scene.face > 0)
        if before and (steady := trunk & (before.changes < 0.5)).sum() > 0.25 * trunk.sum():
            trunk = steady  # The rest may be a hand, or someone who walks by.
        self.reference = Reference(scene.framed, trunk)
        self._torso = halved(torso.astype(np.uint8))
        # A hand that passes before the chest must not drag the print along, nor tear the hem.
        left, top, width, height = cv2.boundingRect(torso.view(np.uint8))
        torso[top + height // 2 :, max(0, left - width // 10) : left + width + width // 10] = True
        self._loose = 1 - cv2.blur(torso.astype(np.float32), (round(15 * unit),) * 2)
        self._figure, self._new = scene.figure > 0, layers
        self.first = layers
        if before:
            mixed = before.layers.each(lambda a, b: a + _times(b - a, before.changes), layers)
            old = before.layers.places
            places = old + _times(layers.places - old, before.changes * self._loose)
            # Cloth closes sooner than it opens, so that no ghost of a hand stays in it.
            shown = np.maximum(mixed.shown, (mixed.shown + layers.shown) / 2)
            self.first = mixed._replace(places=places, shown=shown)

    def carried_to(self, picture: Pixels, turn: float, seconds: float) -> Carried:
        """Move the layers to a later picture, whose frame has followed the trunk but for `turn`."""
        if turn:  # The frame stays upright, so a lean is taken out of the picture and put back.
            middle, cos, sin = np.divide(picture.shape[1::-1], 2), math.cos(turn), math.sin(turn)
            axes = np.array([[cos, -sin], [sin, cos]])
            lean = Affine(axes, middle - axes @ middle)
            upright = lean.sample(picture, self._figure.shape, extend=True)
            return self.carried_to(upright, 0, seconds).reframed(lean.inverse())
        left = math.exp((self.seconds - seconds) / _SETTLING)
        layers = self.first.each(lambda a, b: cv2.addWeighted(a, left, b, 1 - left, 0), self._new)
        changes, missed = self.reference.changes(picture), 0.0
        if changes.max() > 0.1 and self.changed_share(changes) < _MOST_CARRIED:
            steps = _times(self.reference.flow_from(picture), changes)
            places = stepped(layers.places, _times(steps, self._loose))
            layers = layers.each(lambda layer: stepped(layer, steps))._replace(places=places)
            missed = cv2.mean(self.reference.unexplained(picture, steps), self._torso)[0]
        return Carried(layers, changes, missed)

    def changed_share(self, changes: Floats) -> float:
        """Measure how much of the person looks different, from 0 to 1."""
        return cv2.mean(changes, self._figure.view(np.uint8))[0]


def _times(layer: Floats, share: NDArray[Any]) -> Floats:
    return np.asarray(layer * cv2.merge([share] * (layer.size // share.size)), np.float32)
