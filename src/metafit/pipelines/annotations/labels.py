"""Graphonomy's pipeline: a photo in, a label for each pixel out."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from metafit.bundle.signature import Signature
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.images.inputs import padded
from metafit.images.placement import Placement
from metafit.pipelines.protocol import Helper, Pipeline, Prepared
from metafit.pipelines.settings import Mode
from metafit.runtime.backend import Tensors

# fmt: off
LABEL_COLOURS = {
    "background": (0, 0, 0), "hat": (128, 0, 0), "hair": (255, 0, 0), "glove": (0, 85, 0),
    "sunglasses": (170, 0, 51), "upper clothes": (255, 85, 0), "dress": (0, 0, 85),
    "coat": (0, 119, 221), "socks": (85, 85, 0), "trousers": (0, 85, 85), "neck": (85, 51, 0),
    "scarf": (52, 86, 128), "skirt": (0, 128, 0), "face": (0, 0, 255), "left arm": (51, 170, 221),
    "right arm": (0, 255, 255), "left leg": (85, 255, 170), "right leg": (170, 255, 85),
    "left shoe": (255, 255, 0), "right shoe": (255, 170, 0),
}
"""Each label's name and colour, in the order of their numbers."""
# fmt: on

_SMOOTH_SIDE = 2048  # Beyond it, a label's outline is enlarged by repeating pixels.
_BACKDROP = 240


class LabelPipeline(Pipeline[Placement]):
    """Pads a photo for Graphonomy, and carries its labels back to the photo's size."""

    endings = (".png", "_color.png")
    served_as = ("labels", (-1, -1))

    def prepare(
        self, role: str, source: ImageSource, mask: None, mode: Mode
    ) -> Prepared[Placement]:
        framed, placement = padded(source, self.signature.size, _BACKDROP)
        return Prepared(network_inputs(self.signature, framed), role, placement)

    def wanted(self, photos: Sequence[Prepared[Placement]]) -> Sequence[str]:
        return ["labels" if photos[0].record.photo == self.signature.size else "scores"]

    def finish(self, photos: Sequence[Prepared[Placement]], made: Tensors) -> Pixels:
        placement = photos[0].record
        if placement.photo == placement.frame:
            return np.asarray(made["labels"][..., 0])
        rows, columns = placement.covered
        scores = made["scores"][:, rows, columns]
        shrinking = min(1, _SMOOTH_SIDE / max(placement.photo))
        size = np.ceil(np.multiply(placement.photo, shrinking)).astype(int).tolist()
        best, labels = np.full(size, -np.inf, np.float32), np.zeros(size, np.uint8)
        for label in np.unique(scores.argmax(0)):
            score = cv2.resize(scores[label], size[::-1])
            labels[score > best] = label
            np.maximum(best, score, out=best)
        whole = Image.fromarray(labels).resize(placement.photo[::-1], Image.Resampling.NEAREST)
        return np.array(whole)

    def file(self, ending: str, photo: ImageSource, result: Pixels) -> Image.Image:
        return Image.fromarray(result) if ending == ".png" else coloured(result)


def find_labels(graphonomy: Helper, framed: Pixels) -> Pixels:
    """Label a picture that already has the size of the network's frame."""
    made = graphonomy.run(network_inputs(graphonomy.signature, framed), ["labels"])
    return np.asarray(made["labels"][..., 0])


def network_inputs(signature: Signature, framed: Pixels) -> Tensors:
    """Scale a picture of the frame's size to each of the network's inputs."""
    image, bilinear = Image.fromarray(framed), Image.Resampling.BILINEAR
    return {x.pixels: np.array(image.resize(x.size[::-1], bilinear)) for x in signature.inputs}


def coloured(labels: Pixels) -> Image.Image:
    picture = Image.fromarray(labels)
    picture.putpalette([level for colour in LABEL_COLOURS.values() for level in colour])
    return picture.convert("RGB")
