"""The order of the graph passes, and which of them each back end gets."""

from collections.abc import Callable

import onnx_ir as ir

from metafit.export.functions import attach_functions, inline_functions
from metafit.export.graph import keep_outputs
from metafit.export.pixels import use_pixels
from metafit.export.precision import convert_to_half, emulate_half
from metafit.export.rewrites.banded_nodes import band_correlations, band_warps
from metafit.export.rewrites.batch_norm import fold_batch_norm
from metafit.export.rewrites.channels_last import cancel_transposes
from metafit.export.rewrites.concatenation import split_concatenations
from metafit.export.rewrites.custom_nodes import (
    fuse_composed_warps,
    fuse_flow_composition,
    fuse_leaky_relu,
    fuse_warps,
)
from metafit.export.rewrites.pyramid import compose_coarsest_level, compose_pyramid
from metafit.export.rewrites.split_conv import split_by_photo
from metafit.export.rewrites.upsampled_conv import fuse_upsampling, widen_narrow_upsampling
from metafit.export.rewrites.winograd import use_winograd
from metafit.export.stages import StageGraph, cut_into_stages, with_dynamic_batch
from metafit.manifest import BackendName

Rewrite = Callable[[ir.Model], None]

REWRITES: tuple[Rewrite, ...] = (
    fold_batch_norm,
    compose_pyramid,
    fuse_upsampling,
    split_by_photo,
    fuse_leaky_relu,
    fuse_warps,
    fuse_flow_composition,
)
"""benchmarks/rewrites.py measures what each one is worth to each back end."""

_CONVOLUTIONS = (use_winograd, widen_narrow_upsampling)

STAGE_REWRITES: dict[BackendName, tuple[Rewrite, ...]] = {
    "onnxruntime": _CONVOLUTIONS,
    "openvino": (*_CONVOLUTIONS, band_correlations, band_warps, cancel_transposes),
    "tensorrt": (fuse_composed_warps,),
    "tensorrt-rtx": (compose_coarsest_level, fuse_composed_warps, split_concatenations),
}
"""They come after calibration, which needs to see convolutions as such."""

CPU_BACKENDS = ("onnxruntime", "openvino")


def optimised(traced: ir.Model) -> ir.Model:
    """A copy that computes the same in FP32 with less work."""
    model = traced.clone()
    for rewrite in REWRITES:
        rewrite(model)
    return model


def stage_graphs(
    model: ir.Model, backend: BackendName, *, half: bool, dynamic_batch: bool = False
) -> list[StageGraph]:
    """The stages, from pixels to pixels, as `backend` takes them. `model` stays as it is."""
    model = model.clone()
    emulated = half and backend in CPU_BACKENDS
    if half:
        convert_to_half(model)
    if emulated:
        emulate_half(model)
    use_pixels(model, transpose_last=backend == "tensorrt-rtx")
    stages = cut_into_stages(model, channels_last=True)
    for stage in stages:
        for rewrite in () if emulated else STAGE_REWRITES.get(backend, ()):
            rewrite(stage.model)
        if dynamic_batch:
            with_dynamic_batch(stage.model)
        if backend == "openvino":  # it does not run functions
            inline_functions(stage.model)
        else:
            attach_functions(stage.model)
    return stages


def single_graph(
    model: ir.Model, *, half: bool, portable: bool, dynamic_batch: bool = False
) -> ir.Model:
    """The whole pipeline as one graph, from float `person`, `garment` and `mask` to `tryon`."""
    model = model.clone()
    keep_outputs(model, ["tryon"])
    if half:
        convert_to_half(model)
    if dynamic_batch:
        with_dynamic_batch(model)
    if portable:
        inline_functions(model)
    else:
        attach_functions(model)
    return model
