"""Loading the networks that a pipeline runs before its main one."""

import logging
from pathlib import Path

from metafit.building.options import BuildOptions
from metafit.errors import InputError
from metafit.models.checkpoint import DOWNLOADED_JOBS, Checkpoint, load_for_export, pose_checkpoints

log = logging.getLogger(__name__)


def load_helpers(jobs: tuple[str, ...], options: BuildOptions) -> list[Checkpoint]:
    """Load the networks for these jobs: BlazePose's by a download, and others from the options."""
    pose, parser = options.pose, options.parser
    if set(jobs) <= DOWNLOADED_JOBS:
        if parser:
            raise InputError("--parser is for PASTA-GAN++")
        return pose_checkpoints(pose) if jobs and pose != "none" else []
    # METAFIT_POSE may name mediapipe's wheel for every build.
    openpose = pose if isinstance(pose, Path) and pose.suffix != ".whl" else None
    if not (openpose or parser):
        log.info("without --pose and --parser, the bundle will need --annotations")
        return []
    if not (openpose and parser):
        raise InputError("give both --pose body_pose_model.pth and --parser inference.pth")
    helpers = [load_for_export([path], None, None)[0] for path in (openpose, parser)]
    for helper, wanted, option in zip(helpers, jobs, ("--pose", "--parser"), strict=True):
        if helper.network.job != wanted:
            raise InputError(
                f"{option} {helper.source} holds {helper.network.architecture}, "
                f"which finds no {wanted}"
            )
    return helpers
