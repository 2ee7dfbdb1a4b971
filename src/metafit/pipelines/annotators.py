"""The pipelines that take one photo: OpenPose's joints, and Graphonomy's labels."""

from os import PathLike
from typing import ClassVar, Self

import cv2
import numpy as np
from PIL import Image

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.bundle.signature import Signature
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.images.inputs import read_photo
from metafit.images.placement import Placement
from metafit.images.sources import blaming
from metafit.pipelines.skeletons import Joints, decode
from metafit.runtime.backend import Tensors
from metafit.runtime.session import Session

# fmt: off
LABEL_COLOURS = {
    "background": (0, 0, 0), "hat": (128, 0, 0), "hair": (255, 0, 0), "glove": (0, 85, 0),
    "sunglasses": (170, 0, 51), "upper clothes": (255, 85, 0), "dress": (0, 0, 85),
    "coat": (0, 119, 221), "socks": (85, 85, 0), "trousers": (0, 85, 85), "neck": (85, 51, 0),
    "scarf": (52, 86, 128), "skirt": (0, 128, 0), "face": (0, 0, 255), "left arm": (51, 170, 221),
    "right arm": (0, 255, 255), "left leg": (85, 255, 170), "right leg": (170, 255, 85),
    "left shoe": (255, 255, 0), "right shoe": (255, 170, 0),
}
"""In the order of the labels' numbers."""
# fmt: on

_SMOOTH_SIDE = 2048  # Beyond it, a label's outline is enlarged by repeating pixels.


class Annotator:
    """A loaded network. It may be called from several threads at once."""

    job: ClassVar[str]
    backdrop: ClassVar[int]

    def __init__(self, session: Session) -> None:
        self.session, self.bundle, self.size = session, session.bundle, session.signature.size

    @classmethod
    def load(
        cls,
        bundle: str | PathLike[str],
        *,
        backend: BackendName | None = None,
        device: int = 0,
        threads: int | None = None,
    ) -> Self:
        """Open its network, in a bundle of its own or in PASTA-GAN++'s, and run the probe."""
        own = Bundle.open(bundle).for_job(cls.job)
        return cls(Session.open(own, backend, device=device, threads=threads))

    @classmethod
    def framed(cls, signature: Signature, photo: ImageSource) -> tuple[Pixels, Placement]:
        with blaming("photo", photo):
            read = read_photo(photo, 2 * max(signature.size))
        placement = Placement.fitting(read.size[::-1], signature.size)
        return placement.picture(read.image, cls.backdrop), placement

    @staticmethod
    def inputs(signature: Signature, framed: Pixels) -> Tensors:
        raise NotImplementedError

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, framed: Pixels, *wanted: str) -> Tensors:
        photos = self.session.photos(self.inputs(self.session.signature, framed))
        return self.session.run([photos], wanted)[0]


class JointFinder(Annotator):
    job, backdrop = "joints", 128

    def __call__(self, photo: ImageSource) -> Joints:
        """People × 18 × (x, y, confidence), in the upright photo's pixels; the surest first."""
        framed, placement = self.framed(self.session.signature, photo)
        people = placement.inverse().joints(self.in_frame(framed))
        people[..., :2] = people[..., :2].clip(0, placement.photo - 1)
        return people

    def in_frame(self, framed: Pixels) -> Joints:
        made = self._run(framed, "heatmaps", "fields")
        return decode(made["heatmaps"], made["fields"], self.size)

    @staticmethod
    def inputs(signature: Signature, framed: Pixels) -> Tensors:
        [x] = signature.inputs
        zoom = x.size[0] / len(framed)
        small = cv2.resize(framed, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        padding = (0, 0), (0, x.size[1] - small.shape[1]), (0, 0)
        return {x.pixels: np.pad(small, padding, constant_values=128)}


class BodyParser(Annotator):
    job, backdrop = "labels", 240

    def __call__(self, photo: ImageSource) -> Pixels:
        """A label for each pixel of the upright photo, H × W; `LABEL_COLOURS` names them."""
        framed, placement = self.framed(self.session.signature, photo)
        if (placement.photo == placement.frame).all():
            return self.in_frame(framed)
        rows, columns = placement.covered
        scores = self._run(framed, "scores")["scores"][:, rows, columns]
        extent = np.ceil(placement.photo * min(1, _SMOOTH_SIDE / placement.photo.max())).astype(int)
        best, labels = np.full(extent[::-1], -np.inf, np.float32), np.zeros(extent[::-1], np.uint8)
        for label in np.unique(scores.argmax(0)):
            score = cv2.resize(scores[label], extent.tolist())
            labels[score > best] = label
            np.maximum(best, score, out=best)
        whole = Image.fromarray(labels).resize(placement.photo.tolist(), Image.Resampling.NEAREST)
        return np.array(whole)

    def in_frame(self, framed: Pixels) -> Pixels:
        return np.asarray(self._run(framed, "labels")["labels"][..., 0])

    @staticmethod
    def inputs(signature: Signature, framed: Pixels) -> Tensors:
        image, bilinear = Image.fromarray(framed), Image.Resampling.BILINEAR
        return {x.pixels: np.array(image.resize(x.size[::-1], bilinear)) for x in signature.inputs}


ANNOTATORS: dict[str, type[Annotator]] = {kind.job: kind for kind in (JointFinder, BodyParser)}


def coloured(labels: Pixels) -> Image.Image:
    picture = Image.fromarray(labels)
    picture.putpalette([level for colour in LABEL_COLOURS.values() for level in colour])
    return picture.convert("RGB")
