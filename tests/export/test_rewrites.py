"""Each rewrite keeps a graph's results, borders included, and leaves alone what it must."""

from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
from graphs import Draft, assert_calibration_agrees, assert_exact, op_counts
from networks import narrow_network, traced

from metafit.errors import BuildError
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
from metafit.export.trace import fold_constants
from metafit.graphs.nodes import DOMAIN, TO_FIRST, TO_LAST, nodes_of, photo_sources

ALWAYS_WINOGRAD = partial(use_winograd, smallest=1, fewest={4: 1, 2: 1})


@pytest.fixture(params=range(8))
def draft(request):
    return Draft(request.param)


def normalised(draft, x):
    gain, offset, mean, variance = draft.normal(4, x.shape[1])
    return draft.add("BatchNormalization", x, gain, offset, mean, variance**2 + np.float32(0.1))


def test_constants_fold(draft):
    x = draft.input("x", 1, *draft.sizes(3))
    table = draft.add("Mul", draft.normal(*x.shape), draft.normal(1))
    assert assert_exact(fold_constants, draft.model(draft.add("Add", x, table))) == {"Add": 1}


@pytest.mark.parametrize("geometry", [{"strides": [2, 2]}, {"dilations": [2, 2], "pads": [2] * 4}])
def test_batch_norm_folds_into_the_convolution_before_it(draft, geometry):
    x = draft.conv(draft.input("x", 1, *draft.sizes(3)), 5, **geometry)
    assert assert_exact(fold_batch_norm, draft.model(normalised(draft, x))) == {"Conv": 1}


def test_batch_norm_stays_where_the_convolution_has_another_reader(draft):
    x = draft.conv(draft.input("x", 1, *draft.sizes(3)), 5)
    model = draft.model(draft.add("Add", x, normalised(draft, x)))
    assert assert_exact(fold_batch_norm, model) == {"Conv": 1, "BatchNormalization": 1, "Add": 1}


def test_upsampling_fuses_with_its_convolution(draft):
    x = draft.doubled(draft.input("x", 2, *draft.sizes(3)))
    assert assert_exact(fuse_upsampling, draft.model(draft.conv(x, 3))) == {"UpsampledConv": 1}


def test_a_fused_upsampling_is_what_calibration_and_a_runtime_take_it_for(draft):
    model = draft.model(draft.conv(draft.doubled(draft.input("x", 2, *draft.sizes(3))), 3))
    assert fuse_upsampling(model) == 1
    assert_calibration_agrees(model)
    assert assert_exact(transpose_upsampling, model) == {"ConvTranspose": 1}


@pytest.mark.parametrize(
    ("mode", "attributes"),
    [
        ("linear", {}),
        ("nearest", {"strides": [2, 2]}),
        ("nearest", {"pads": [0] * 4}),
        ("nearest", {"dilations": [2, 2]}),
    ],
)
def test_other_upsamplings_and_convolutions_stay(mode, attributes):
    draft = Draft(0)
    x = draft.conv(draft.doubled(draft.input("x", 1, 2, 4, 4), mode), 3, **attributes)
    assert assert_exact(fuse_upsampling, draft.model(x)) == {"Resize": 1, "Conv": 1}


@pytest.mark.parametrize(("narrow", "kernels_left"), [(2, [3, 3]), (12, [1, 3])])
def test_a_pyramid_composes_where_that_is_less_work(draft, narrow, kernels_left):
    height, width = draft.sizes(2)
    lateral = draft.conv(draft.input("x", 1, narrow, 2 * height, 2 * width), 12, kernel=1)
    coarser = draft.doubled(draft.input("y", 1, 12, height, width))
    model = draft.model(draft.conv(draft.add("Add", lateral, coarser), 12))
    assert_exact(compose_pyramid, model)
    assert [conv.inputs[1].shape[2] for conv in nodes_of(model.graph, "Conv")] == kernels_left


@pytest.mark.parametrize(
    ("inputs", "stride", "other_reader", "left"),
    [(6, 1, False, 1), (7, 1, False, 2), (6, 2, False, 2), (6, 1, True, 2)],
)
def test_the_coarsest_level_composes_where_that_is_less_work(
    draft, inputs, stride, other_reader, left
):
    lateral = draft.conv(draft.input("x", 2, inputs, *draft.sizes(2)), 6, kernel=1)
    model = draft.model(draft.conv(lateral, 5, strides=[stride] * 2), *[lateral] * other_reader)
    assert assert_exact(compose_coarsest_level, model)["Conv"] == left


@pytest.mark.parametrize("place", range(3))
def test_the_part_that_reads_one_photo_splits_off(draft, place):
    size = draft.sizes(2)
    person, garment = draft.input("person", 1, 6, *size), draft.input("garment", 1, 6, *size)
    parts = [draft.add("Mul", person, garment), draft.conv(garment, 2, kernel=1)]
    parts.insert(place, person)
    model = draft.model(draft.conv(draft.add("Concat", *parts, axis=1), 4))
    assert_exact(split_by_photo, model)
    sources = photo_sources(model.graph)
    photos = sorted(sorted(sources[conv.outputs[0]]) for conv in nodes_of(model.graph, "Conv"))
    assert photos == [["garment"], ["garment", "person"], ["person"]]


@pytest.mark.parametrize(
    ("tile", "scale", "products"), [(4, 1, 36), (4, 2, 25), (2, 1, 16), (2, 2, 9)]
)
def test_winograd(draft, tile, scale, products):
    batch, inputs, outputs, rows = draft.sizes(4, high=6)
    [columns] = draft.sizes(1, low=24, high=48)  # so that a band is two rows of tiles
    x = draft.input("x", batch, inputs, tile // scale * rows, tile // scale * columns)
    model = draft.model(draft.conv(draft.doubled(x) if scale == 2 else x, outputs))
    fuse_upsampling(model)
    in_bands = partial(use_winograd, smallest=1, fewest={tile: 1}, band_numbers=1)
    counts = assert_exact(in_bands, model)
    assert counts["Conv"] == counts["UpsampledConv"] == 0
    assert counts["MatMul"] == 3 * -(-rows // 2)
    assert nodes_of(model.graph, "MatMul")[1].inputs[1].shape[1] == products


@pytest.mark.parametrize(
    ("size", "products"), [((64, 48), [36]), ((66, 48), [16]), ((16, 12), [16]), ((8, 6), [])]
)
def test_winograds_tiles_suit_the_map(size, products):
    draft = Draft(0)
    model = draft.model(draft.conv(draft.input("x", 1, 2, *size), 2))
    assert_exact(partial(use_winograd, smallest=1), model)
    assert [node.inputs[1].shape[1] for node in nodes_of(model.graph, "MatMul")[1:2]] == products


def test_an_upsampled_convolution_with_few_outputs_is_widened(draft):
    x = draft.doubled(draft.input("x", *draft.sizes(4)))
    model = draft.model(draft.conv(x, int(draft.random.integers(1, 5))), draft.conv(x, 5))
    fuse_upsampling(model)
    assert widen_narrow_upsampling(twin := model.clone()) == 1
    assert op_counts(twin)["UpsampledConv"] == 1
    assert_exact(lambda m: widen_narrow_upsampling(m) + transpose_upsampling(m), model)


@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_a_normalised_map_is_padded_channels_last(draft, mode):
    x = draft.input("x", *draft.sizes(4, low=3))
    x = draft.add("InstanceNormalization", x, *draft.normal(2, x.shape[1]))
    padded = draft.add("Pad", x, np.array([0, 0, 1, 2, 0, 0, 0, 1]), mode=mode)
    model = draft.model(draft.add("Transpose", padded, perm=TO_LAST))
    assert assert_exact(expand_instance_norms, model)["InstanceNormalization"] == 0
    assert assert_exact(cancel_transposes, model)["Transpose"] == 1


def test_a_transposed_convolution_of_other_origin_stays():
    draft = Draft(0)
    operands = draft.input("x", 1, 2, 4, 4), draft.normal(2, 2, 4, 4), draft.normal(2)
    geometry = {"kernel_shape": [4, 4], "strides": [2, 2], "pads": [1] * 4}
    model = draft.model(draft.add("ConvTranspose", *operands, **geometry))
    assert assert_exact(ALWAYS_WINOGRAD, model) == {"ConvTranspose": 1}


def test_winograd_leaves_maps_that_its_tiles_do_not_cover():
    draft = Draft(0)
    model = draft.model(draft.conv(draft.input("x", 1, 2, 8, 5), 2))
    assert assert_exact(ALWAYS_WINOGRAD, model) == {"Conv": 1}


def test_fourier(draft):
    batch, inputs, outputs = draft.sizes(3)
    x = draft.input("x", batch, inputs, *draft.sizes(2, high=30))
    model = draft.model(draft.conv(x, outputs, kernel=7))
    counts = assert_exact(partial(use_fourier, fewest_inputs=1), model)
    [conv] = nodes_of(model.graph, "Conv")
    assert (counts["MatMul"], conv.inputs[1].shape) == (2, (17 * outputs, inputs, 1, 7))


@pytest.mark.parametrize(("inputs", "rows", "kernel"), [(3, 8, 7), (40, 64, 7), (40, 8, 5)])
def test_fourier_leaves_narrow_layers_large_maps_and_other_kernels(inputs, rows, kernel):
    draft = Draft(0)
    model = draft.model(draft.conv(draft.input("x", 1, inputs, rows, 4), 2, kernel=kernel))
    assert use_fourier(model) == 0


def test_maps_stay_channels_last_between_winograd_convolutions(draft):
    batch, channels, rows, columns = draft.sizes(4)
    x = draft.conv(draft.input("x", batch, 2, 2 * rows, 2 * columns), channels, kernel=1)
    hidden = draft.conv(draft.add("LeakyRelu", draft.conv(x, 3), alpha=0.3), channels)
    block = draft.add("Relu", normalised(draft, draft.add("Add", x, hidden)))
    shifted = draft.add("Add", block, draft.normal(1, channels, 1, 1))
    model = draft.model(draft.conv(draft.add("Concat", shifted, x, axis=1), 2))
    ALWAYS_WINOGRAD(model)
    assert op_counts(model)["Transpose"] == 6
    assert assert_exact(cancel_transposes, model)["Transpose"] == 3  # in, the constant, and out


def test_cancelled_transposes_leave_inputs_and_outputs_their_names(draft):
    first = draft.add("Transpose", draft.input("x", *draft.sizes(4)), perm=TO_FIRST)
    twins = [draft.add("Transpose", first, perm=TO_LAST) for _ in range(2)]
    assert assert_exact(cancel_transposes, draft.model(*twins)) == {"Identity": 2}


def test_transposes_stay_around_what_is_not_pointwise(draft):
    first = draft.add("Transpose", draft.input("x", 2, 3, 3, 3), perm=TO_FIRST)
    stacked = draft.add("Concat", first, first, axis=2)
    by_column = draft.add("Add", first, draft.normal(3))
    model = draft.model(stacked, by_column)
    assert assert_exact(cancel_transposes, model) == {"Transpose": 1, "Concat": 1, "Add": 1}


@pytest.mark.parametrize(
    ("attributes", "warps"),
    [({"align_corners": 1}, 1), ({"align_corners": 0}, 1), ({}, 1), ({"mode": "nearest"}, 0)],
)
def test_bilinear_sampling_becomes_a_warp(draft, attributes, warps):
    x, flow = draft.input("x", 2, *draft.sizes(3)), draft.input("flow", 2, 2, *draft.sizes(2))
    grid = draft.add("Transpose", flow, perm=[0, 2, 3, 1])
    padding = str(draft.random.choice(["zeros", "border"]))
    sampled = draft.add("GridSample", x, grid, padding_mode=padding, **attributes)
    model = draft.model(sampled)
    assert_calibration_agrees(model)
    assert assert_exact(fuse_warps, model)["Warp"] == warps


@pytest.mark.parametrize("corners", ["aligned", "unaligned"])
@pytest.mark.slow
def test_the_network_gets_every_custom_node(corners):
    model = traced(narrow_network(corners=corners))
    assert op_counts(model)["Correlation"] == 5
    for rewrite in (fuse_leaky_relu, fuse_warps, fuse_flow_composition):
        counts = assert_exact(rewrite, model, tolerance=1e-3)  # on noise, the flow is steep
    wanted = {"Correlation": 5, "Warp": 11, "ComposeFlow": 9, "GridSample": 0, "LeakyRelu": 30}
    assert {op: counts[op] for op in wanted} == wanted
    counts = assert_exact(fuse_composed_warps, model, tolerance=1e-3)
    assert [counts[op] for op in ("ComposeFlowWarp", "ComposeFlow", "Warp")] == [9, 0, 2]


def composed_flow(draft, aligned=1):
    flow, offset = (draft.input(name, 2, 2, 5, 4) for name in ("flow", "offset"))
    attributes = {"domain": DOMAIN, "align_corners": aligned}
    return draft.editor.add_like(flow, "ComposeFlow", flow, offset, **attributes)


def resized(draft, flow, scale=2, **attributes):
    scales = np.array([1, 1, scale, scale], np.float32)
    return draft.add("Resize", flow, None, scales, **{"mode": "linear"} | attributes)


def warped(draft, features, flow, **attributes):
    like = ir.val("like", features.dtype, [*features.shape[:2], *flow.shape[2:]])
    return draft.editor.add_like(like, "Warp", features, flow, domain=DOMAIN, **attributes)


@pytest.mark.parametrize("corners", ["half_pixel", "pytorch_half_pixel", "align_corners"])
def test_calibration_resizes_with_the_nodes_corners(draft, corners):
    x = draft.input("x", 2, *draft.sizes(3))
    smooth = resized(draft, x, coordinate_transformation_mode=corners)
    assert_calibration_agrees(draft.model(smooth, draft.doubled(x)))


def test_calibration_refuses_a_resize_that_it_would_get_wrong():
    draft = Draft(0)
    model = draft.model(draft.doubled(draft.input("x", 1, 2, 3, 4), "linear"))
    with pytest.raises(BuildError, match="linear, asymmetric Resize"):
        assert_calibration_agrees(model)


@pytest.mark.parametrize("doubles", [False, True])
def test_a_composition_fuses_with_the_first_warp_that_follows_it(draft, doubles):
    aligned, zeros = draft.sizes(2, 0, 2)
    flow, features = composed_flow(draft, aligned), draft.input("x", 2, *draft.sizes(3))
    flow = resized(draft, flow) if doubles else flow
    warps = [
        warped(draft, features, flow, align_corners=aligned, zero_padding=padding)
        for padding in (zeros, 1 - zeros)
    ]
    counts = assert_exact(fuse_composed_warps, draft.model(*warps, flow))
    assert counts == {"ComposeFlowWarp": 1, "Warp": 1}


@pytest.mark.parametrize(
    "other",
    [
        {"scale": 3},
        {"scale": 2.1},
        {"mode": "nearest"},
        {"coordinate_transformation_mode": "align_corners"},
    ],
)
def test_no_other_upsampling_of_a_flow_fuses(other):
    draft = Draft(0)
    flow = resized(draft, composed_flow(draft), **other)
    model = draft.model(warped(draft, draft.input("x", 2, 3, 4, 5), flow))
    assert not assert_exact(fuse_composed_warps, model)["ComposeFlowWarp"]


@pytest.mark.parametrize("obstacle", ["corners", "features from the flow", "coarse flow is read"])
def test_a_composition_stays_where_one_launch_cannot_do_both(obstacle):
    draft = Draft(0)
    coarse, features = composed_flow(draft), draft.input("x", 2, 3, 4, 5)
    flow = resized(draft, coarse)
    if obstacle == "features from the flow":
        features = draft.add("Neg", flow)
    result = warped(draft, features, flow, align_corners=int(obstacle != "corners"))
    model = draft.model(result, *[coarse] * (obstacle == "coarse flow is read"))
    assert not assert_exact(fuse_composed_warps, model)["ComposeFlowWarp"]


def residual_blocks(draft, widths, size):
    maps = [draft.input(f"x{at}", 2, width, *size) for at, width in enumerate(widths)]
    return [draft.add("Relu", draft.add("Add", x, draft.conv(x, x.shape[1]))) for x in maps]


@pytest.mark.parametrize("transposed", [False, True])
def test_residual_blocks_are_convolved_without_being_joined(draft, transposed):
    blocks = residual_blocks(draft, draft.sizes(2, 16, 24), draft.sizes(2))
    joined = draft.add("Concat", *blocks, axis=1)
    model = draft.model(draft.conv(draft.doubled(joined) if transposed else joined, 2))
    fuse_upsampling(model)
    transpose_upsampling(model)
    assert not assert_exact(split_concatenations, model)["Concat"]


@pytest.mark.parametrize("obstacle", ["axis", "three", "plain", "reader", "wider", "groups"])
def test_other_concatenations_stay(obstacle):
    draft = Draft(0)
    parts = residual_blocks(draft, [4] * (3 if obstacle == "three" else 2), (3, 3))
    if obstacle == "plain":
        parts[1] = draft.conv(parts[1], 4)
    joined = draft.add("Concat", *parts, axis=2 if obstacle == "axis" else 1)
    if obstacle == "groups":
        result = draft.add("Conv", joined, draft.normal(2, 4, 1, 1), group=2)
    else:
        result = draft.conv(joined, 9 if obstacle == "wider" else 2)
    model = draft.model(result, *[joined] * (obstacle == "reader"))
    assert assert_exact(split_concatenations, model)["Concat"] == 1


def test_the_comparison_notices_a_wrong_border():
    def pad_one_side(model):
        nodes_of(model.graph, "Conv")[0].attributes["pads"] = wrong.producer().attributes["pads"]

    draft = Draft(0)
    x = draft.input("x", 1, 2, 4, 4)
    wrong = draft.conv(x, 2, pads=[0, 0, 2, 2])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_exact(pad_one_side, draft.model(draft.conv(x, 2)))
