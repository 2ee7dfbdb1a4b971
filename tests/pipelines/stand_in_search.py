"""A `Search` that answers from a list of figures, and needs no network."""

from dataclasses import replace

import cv2
import numpy as np

from metafit.images.affine import Affine
from metafit.pipelines.tops.pose import GRID, Body, Joint, PoseNetworks, Search

SIZE = (256, 192)
USUAL = {
    Joint.NOSE: (96, 38, 96, 38),
    Joint.LEFT_EAR: (112, 34, 80, 34),
    Joint.LEFT_MOUTH: (102, 50, 90, 50),
    Joint.LEFT_SHOULDER: (136, 85, 56, 85),
    Joint.LEFT_ELBOW: (150, 145, 42, 145),
    Joint.LEFT_WRIST: (155, 200, 37, 200),
    Joint.LEFT_FINGERS: (157, 218, 35, 218),
    Joint.LEFT_HIP: (118, 204, 72, 204),
    Joint.CROP: (95, 204, 95, 0),
}
NETWORKS = PoseNetworks("detector", "landmarks", "segmenter")


def body(scale=1.0, corner=(0, 0), face=0.95, **moved):
    """As the networks were trained, in a frame of this scale and corner."""
    joints, mask = np.zeros((39, 2), np.float32), np.zeros(SIZE, np.float32)
    for joint, places in USUAL.items():
        joints[joint : joint + 2] = np.reshape(moved.get(joint.name, places), (2, 2))
    mask[70:, 35:157] = mask[10:, 76:116] = 1
    to_photo = Affine.scaling(scale, corner)
    return Body(joints * scale + np.float32(corner), face, 0.99, mask, to_photo, None)


class StandInSearch(Search):
    """The detector finds `bodies` that have a face. `things` are marked boxes with no pose."""

    def __init__(self, photo, bodies, things=(), networks=NETWORKS, headless=None):
        super().__init__(networks, photo)
        self.bodies = [replace(b, region=self._on_grid(b.mask, b.mask_to_photo)) for b in bodies]
        self.things, self.headless, self.hidden, self.looks = things, headless, [], []

    def hide(self, corners):
        self.hidden.append(corners)

    def marked(self, view=None):
        self.looks.append("marked")
        marked = np.any([np.zeros(GRID, bool), *(b.region for b in self.bodies)], axis=0)
        for box in self.things:
            corners = self.grid_to_photo.inverse()(np.reshape(box, (2, 2))).astype(int).tolist()
            cv2.rectangle(marked.view(np.uint8), *corners, 1, cv2.FILLED)
        return marked

    def by_faces(self, view=None):
        self.looks.append("faces")
        return [body for body in self.bodies if body.face]

    def by_torso(self, shoulders, hips):
        self.looks.append("torso")
        if self.hidden and self.headless:
            return iter([self.headless])
        reach = np.hypot(*(shoulders - hips))
        near = [b for b in self.bodies if abs(b.between(Joint.LEFT_HIP) - hips).max() < reach / 2]
        return iter([replace(body, face=0) for body in near[:1]] * 3)
