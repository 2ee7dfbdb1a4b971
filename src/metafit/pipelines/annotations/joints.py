"""OpenPose's pipeline: a photo in, each person's joints out."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from metafit.bundle.signature import Signature
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.images.inputs import padded, read_photo
from metafit.images.placement import Placement
from metafit.pipelines.annotations import skeletons
from metafit.pipelines.annotations.skeletons import Joints
from metafit.pipelines.protocol import Helper, Pipeline, Prepared
from metafit.pipelines.settings import DEFAULT_MAX_SIDE, Mode
from metafit.runtime.backend import Tensors

_BACKDROP = 128


class JointPipeline(Pipeline[Placement]):
    """Pads a photo for OpenPose, and decodes its heatmaps into people."""

    endings, skeleton_ending = ("_keypoints.json",), "_skeleton.png"
    served_as = ("keypoints", (-1,))

    def prepare(
        self, role: str, source: ImageSource, mask: None, mode: Mode
    ) -> Prepared[Placement]:
        framed, placement = padded(source, self.signature.size, _BACKDROP)
        return Prepared(network_inputs(self.signature, framed), role, placement)

    def wanted(self, photos: Sequence[Prepared[Placement]]) -> Sequence[str]:
        return "heatmaps", "fields"

    def finish(self, photos: Sequence[Prepared[Placement]], made: Tensors) -> Joints:
        placement = photos[0].record
        people = placement.inverse().joints(_people(self.signature, made))
        people[..., :2] = people[..., :2].clip(0, np.subtract(placement.photo[::-1], 1))
        return people

    def served(self, result: Joints) -> Pixels:
        return np.frombuffer(skeletons.keypoints_json(result), np.uint8).copy()

    def file(self, ending: str, photo: ImageSource, result: Joints) -> Image.Image | bytes:
        if ending != self.skeleton_ending:
            return skeletons.keypoints_json(result)
        read = read_photo(photo, DEFAULT_MAX_SIDE)
        canvas = read.pixels.copy()
        stroke = max(2, max(canvas.shape) // 128)
        for joints in result * [*np.divide(canvas.shape[:2], read.size)[::-1], 1]:
            skeletons.draw_limbs(canvas, joints, stroke)
            skeletons.draw_joints(canvas, joints, stroke + 1)
        return Image.fromarray(canvas)


def find_joints(openpose: Helper, framed: Pixels) -> Joints:
    """Find the people in a picture that already has the size of the network's frame."""
    made = openpose.run(network_inputs(openpose.signature, framed), ("heatmaps", "fields"))
    return _people(openpose.signature, made)


def network_inputs(signature: Signature, framed: Pixels) -> Tensors:
    """Scale a picture of the frame's size to each of the network's inputs."""
    [x] = signature.inputs
    zoom = x.size[0] / len(framed)
    small = cv2.resize(framed, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    padding = (0, 0), (0, x.size[1] - small.shape[1]), (0, 0)
    return {x.pixels: np.pad(small, padding, constant_values=_BACKDROP)}


def _people(signature: Signature, made: Tensors) -> Joints:
    return skeletons.decode(made["heatmaps"], made["fields"], signature.size)
