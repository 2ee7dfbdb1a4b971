"""Loading the networks that a build's options name."""

import logging
from dataclasses import replace
from pathlib import Path

from metafit.backends import Precision
from metafit.building.options import BuildOptions
from metafit.bundle.manifest import PROBE_FILE, BundledNetwork
from metafit.bundle.measures import PSNR, measure_of
from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.models.checkpoint import DOWNLOADED_JOBS, Checkpoint, load_for_export, pose_checkpoints
from metafit.models.network import Network

log = logging.getLogger(__name__)


def load_network(
    options: BuildOptions, precision: Precision, max_batch: int
) -> tuple[Network, BundledNetwork]:
    """Load and describe the main network. Raises InputError if the options do not suit it."""
    checkpoint, size = load_for_export(
        options.checkpoint,
        options.corners,
        options.size,
        allow_changed_source=options.allow_changed_source,
        network=options.network,
    )
    network, described = checkpoint.network, describe(checkpoint, size, precision, max_batch)
    if precision not in network.precisions:
        raise InputError(
            f"{network.architecture} is not offered in {precision}; "
            f"use --precision {' or '.join(network.precisions)}"
        )
    if options.min_psnr and measure_of(described.signature.result) is not PSNR:
        raise InputError(f"--min-psnr is for pictures; {network.architecture} gives labels")
    return network, replace(described, probe_floor=options.min_psnr or described.probe_floor)


def describe(
    checkpoint: Checkpoint, size: Size, precision: Precision, max_batch: int
) -> BundledNetwork:
    """Describe a network as a manifest will, with its precision's floor and no stages yet."""
    network = checkpoint.network
    signature = network.signature(size)
    return BundledNetwork(
        architecture=network.architecture,
        checkpoint_sha256=checkpoint.sha256,
        corners=network.corners,
        precision=precision,
        max_batch=max_batch,
        signature=signature,
        stages=(),
        probe=PROBE_FILE,
        probe_floor=measure_of(signature.result).floors[precision],
        old_clothes=checkpoint.old_clothes,
    )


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
