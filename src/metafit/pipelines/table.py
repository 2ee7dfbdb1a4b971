"""Which pipeline runs each job's network."""

from typing import Any

from metafit.bundle import Bundle
from metafit.errors import BundleError
from metafit.images import ImageSource, photo_pixels
from metafit.pipelines.annotations.joints import JointPipeline
from metafit.pipelines.annotations.labels import LabelPipeline
from metafit.pipelines.outfits.pipeline import OutfitPipeline
from metafit.pipelines.protocol import Pipeline, Prepared
from metafit.pipelines.settings import Mode
from metafit.pipelines.tops.pipeline import TopPipeline


class PaddingPipeline(Pipeline[None]):
    """Pads each photo to the network's size. A build uses it for a job that has no pipeline."""

    def prepare(
        self, role: str, source: ImageSource, mask: ImageSource | None, mode: Mode
    ) -> Prepared[None]:
        return Prepared(photo_pixels(self.signature.photos[role], source, mask), role, None)


PIPELINES: dict[str, type[Pipeline[Any]]] = {
    "tryon": TopPipeline,
    "outfit": OutfitPipeline,
    "joints": JointPipeline,
    "labels": LabelPipeline,
}


def pipeline_for(bundle: Bundle) -> type[Pipeline[Any]]:
    """Find the pipeline that runs a bundle, or raise BundleError."""
    if bundle.job not in PIPELINES:
        raise BundleError(f"metafit has no pipeline for {bundle.job}, the job of {bundle.folder}")
    return PIPELINES[bundle.job]


def pipeline_for_build(job: str) -> type[Pipeline[Any]]:
    """Find the pipeline that prepares photos for calibrating or verifying this job's network."""
    return PIPELINES.get(job, PaddingPipeline)


def dresses(bundle: Bundle) -> bool:
    """Tell whether the bundle takes a person and a garment, rather than a single photo."""
    return len(bundle.network.signature.photos) > 1
