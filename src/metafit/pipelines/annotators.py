"""The models that take one photo: `JointFinder` and `BodyParser`."""

from os import PathLike
from typing import ClassVar, Generic, Self, TypeVar, cast

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.pipelines.annotations.labels import LABEL_COLOURS
from metafit.pipelines.annotations.skeletons import Joints
from metafit.pipelines.model import Model
from metafit.pipelines.settings import Settings

__all__ = ["LABEL_COLOURS", "Annotator", "BodyParser", "JointFinder"]


Result = TypeVar("Result")


class Annotator(Model, Generic[Result]):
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

    def __call__(self, photo: ImageSource) -> Result:
        """Run the network on a photo, and return the result that this class describes."""
        [role] = self.session.signature.photos
        [finish] = self.start([[self.prepare(role, photo)]])
        return cast(Result, finish())


class JointFinder(Annotator[Joints]):
    """Finds people's joints with OpenPose. Make one with `JointFinder.load`, and call it.

    A photo gives people × 18 × (x, y, confidence), in its upright pixels, the surest first.
    """

    job = "joints"


class BodyParser(Annotator[Pixels]):
    """Labels clothes and body parts with Graphonomy. Make one with `BodyParser.load`, and call it.

    A photo gives H × W labels, which `LABEL_COLOURS` names.
    """

    job = "labels"
