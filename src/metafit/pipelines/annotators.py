"""The models that take one photo: `JointFinder` and `BodyParser`."""

from os import PathLike
from typing import Any, ClassVar, Self

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.pipelines.annotations.labels import LABEL_COLOURS
from metafit.pipelines.annotations.skeletons import Joints
from metafit.pipelines.model import Model
from metafit.pipelines.settings import Settings

__all__ = ["LABEL_COLOURS", "Annotator", "BodyParser", "JointFinder"]


class Annotator(Model):
    """A loaded network that takes one photo."""

    job: ClassVar[str]

    @classmethod
    def load(
        cls,
        bundle: str | PathLike[str],
        *,
        backend: BackendName | None = None,
        device: int = 0,
        threads: int | None = None,
    ) -> Self:
        """Open the network, in a bundle of its own or in PASTA-GAN++'s, and check it here."""
        return cls.open(Bundle.open(bundle).for_job(cls.job), Settings(), backend, device, threads)

    def __call__(self, photo: ImageSource) -> Any:
        """Run the network on a photo, and return its pipeline's result."""
        [role] = self.session.signature.photos
        [finish] = self.start([[self.prepare(role, photo)]])
        return finish()


class JointFinder(Annotator):
    """Finds people's joints with OpenPose. Make one with `JointFinder.load`."""

    job = "joints"

    def __call__(self, photo: ImageSource) -> Joints:
        """Return people × 18 × (x, y, confidence), in the upright photo's pixels; surest first."""
        joints: Joints = super().__call__(photo)
        return joints


class BodyParser(Annotator):
    """Labels clothes and body parts with Graphonomy. Make one with `BodyParser.load`."""

    job = "labels"

    def __call__(self, photo: ImageSource) -> Pixels:
        """Return a label for each pixel of the upright photo, H × W; `LABEL_COLOURS` names them."""
        labels: Pixels = super().__call__(photo)
        return labels
