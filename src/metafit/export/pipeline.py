"""The order of the graph passes, and which of them each back end gets."""

import json
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from metafit.backends import BACKENDS, BackendName
from metafit.export.functions import attach_functions, inline_functions
from metafit.export.pixels import add_checksums, use_pixels
from metafit.export.precision import convert_to_half, emulate_half
from metafit.export.rewrites.banded_nodes import band_warps
from metafit.export.rewrites.batch_norm import fold_batch_norm
from metafit.export.rewrites.channels_last import cancel_transposes
from metafit.export.rewrites.concatenation import split_by_photo, split_concatenations
from metafit.export.rewrites.custom_nodes import (
    fuse_composed_warps,
    fuse_flow_composition,
    fuse_leaky_relu,
    fuse_warps,
)
from metafit.export.rewrites.fourier import use_fourier
from metafit.export.rewrites.instance_norm import expand_instance_norms
from metafit.export.rewrites.narrow_upsampling import widen_narrow_upsampling
from metafit.export.rewrites.pyramid import compose_coarsest_level, compose_pyramid
from metafit.export.rewrites.upsampled_conv import (
    fuse_upsampling,
    transpose_upsampling,
)
from metafit.export.rewrites.winograd import use_winograd
from metafit.export.stages import StageGraph, cut_into_stages, with_dynamic_batch
from metafit.graphs.nodes import keep_outputs, signature_of

Rewrite = Callable[[ir.Model], int]

REWRITES: tuple[Rewrite, ...] = (
    fold_batch_norm,
    compose_pyramid,
    fuse_upsampling,
    split_by_photo,
    fuse_leaky_relu,
    fuse_warps,
    fuse_flow_composition,
)
"""The rewrites that every back end gets. benchmarks/rewrites.py measures each one's gain."""

_CONVOLUTIONS = (use_winograd, transpose_upsampling)

STAGE_REWRITES: dict[BackendName, tuple[Rewrite, ...]] = {
    "onnxruntime": _CONVOLUTIONS,
    "openvino": (
        expand_instance_norms,
        widen_narrow_upsampling,
        *_CONVOLUTIONS,
        use_fourier,
        band_warps,
        cancel_transposes,
    ),
    "pytorch": (transpose_upsampling,),
    "pytorch-cuda": (fuse_composed_warps,),
    "tensorrt": (fuse_composed_warps,),
    "tensorrt-rtx": (compose_coarsest_level, fuse_composed_warps, split_concatenations),
}
"""Each back end's own rewrites. They follow calibration, which needs plain convolutions."""

_MATCHES_KEY = "metafit.rewrites"


def optimised(traced: ir.Model) -> ir.Model:
    """Return a copy that computes the same in FP32 with less work."""
    model = traced.clone()
    _rewrite(model, REWRITES)
    return model


def matches(model: ir.Model) -> dict[str, int]:
    """How often each rewrite has matched in this model or stage."""
    return dict(json.loads(model.metadata_props.get(_MATCHES_KEY, "{}")))


def stage_forms(backend: BackendName) -> list[Sequence[Rewrite]]:
    """The back end's sets of stage rewrites, from the fastest to the one that rounds least."""
    fastest = STAGE_REWRITES.get(backend, ())
    direct = [rewrite for rewrite in fastest if rewrite not in (use_winograd, use_fourier)]
    if use_winograd not in fastest:
        return [fastest]
    forms = (fastest, (expand_instance_norms, *fastest), (expand_instance_norms, *direct))
    return list(dict.fromkeys(tuple(dict.fromkeys(form)) for form in forms))  # each step once


def stage_graphs(
    model: ir.Model, backend: BackendName, *, half: bool, dynamic_batch: bool = False, form: int = 0
) -> list[StageGraph]:
    """Cut a copy of `model` into stages from pixels to pixels, in one of `stage_forms`."""
    model, traits = model.clone(), BACKENDS[backend]
    emulated = half and not traits.on_gpu
    if half or traits.on_gpu:  # First, so that its taps are summed before rounding.
        transpose_upsampling(model)
    if half:
        convert_to_half(model)
    if emulated:
        emulate_half(model)
    use_pixels(model, transpose_last=backend == "tensorrt-rtx")
    add_checksums(model)
    stages = cut_into_stages(model, channels_last=True)
    for stage in stages:
        _rewrite(stage.model, () if emulated else stage_forms(backend)[form])
        _finish(stage.model, dynamic_batch=dynamic_batch, functions=traits.runs_functions)
    return stages


def single_graph(
    model: ir.Model,
    *,
    half: bool,
    portable: bool,
    dynamic_batch: bool = False,
    emulated: bool = False,
    outputs: Sequence[str] = (),
) -> ir.Model:
    """The whole network as one graph, from its float inputs to its result, or to `outputs`."""
    model = model.clone()
    keep_outputs(model, outputs or [signature_of(model.graph).result.name])
    _rewrite(model, [transpose_upsampling])
    if half:
        convert_to_half(model)
    if half and emulated:
        emulate_half(model)
    _finish(model, dynamic_batch=dynamic_batch, functions=not portable)
    return model


def _rewrite(model: ir.Model, rewrites: Iterable[Rewrite]) -> None:
    counts = {rewrite.__name__: rewrite(model) for rewrite in rewrites}
    model.metadata_props[_MATCHES_KEY] = json.dumps(matches(model) | counts)


def _finish(model: ir.Model, *, dynamic_batch: bool, functions: bool) -> None:
    if dynamic_batch:
        with_dynamic_batch(model)
    (attach_functions if functions else inline_functions)(model)
    _describe_inputs(model)


def _describe_inputs(model: ir.Model) -> None:
    """Record each input's scaling and layout in its description and the model's metadata."""
    meanings = {}
    for x in signature_of(model.graph).inputs:
        is_mask, photo = x.kind == "mask", f"of the {x.photo} photo"
        kind = "RGB" if x.kind == "picture" else x.kind
        meanings[x.pixels] = f"{'mask, set from 128 up,' if is_mask else kind} {photo}; NHWC"
        values = "mask, 0 or 1," if is_mask else f"{kind}, as level / {x.divisor:g} {x.offset:+g},"
        meanings[x.name] = f"{values} {photo}; NCHW"
    for value in model.graph.inputs:
        if value.name in meanings:
            value.doc_string = model.metadata_props[f"input.{value.name}"] = meanings[value.name]
