"""Each rewrite keeps a graph's results, borders included, and leaves alone what it must."""

from functools import partial

import numpy as np
import pytest
from graphs import Draft, assert_exact, op_counts
from networks import narrow_network, traced

from metafit.export.graph import nodes_of
from metafit.export.rewrites.batch_norm import fold_batch_norm
from metafit.export.rewrites.constants import fold_constants
from metafit.export.rewrites.custom_nodes import fuse_flow_composition, fuse_leaky_relu, fuse_warps
from metafit.export.rewrites.pyramid import compose_pyramid
from metafit.export.rewrites.split_conv import split_by_photo
from metafit.export.rewrites.upsampled_conv import fuse_upsampling, widen_narrow_upsampling
from metafit.export.rewrites.winograd import use_winograd
from metafit.export.sources import photo_sources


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
    assert assert_exact(fuse_upsampling, draft.model(draft.conv(x, 3))) == {"ConvTranspose": 1}


@pytest.mark.parametrize(("outputs", "left"), [(3, "Conv DepthToSpace"), (5, "ConvTranspose")])
def test_only_a_narrow_upsampling_is_widened(draft, outputs, left):
    model = draft.model(draft.conv(draft.doubled(draft.input("x", 2, *draft.sizes(3))), outputs))
    fuse_upsampling(model)
    assert list(assert_exact(widen_narrow_upsampling, model)) == left.split()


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


@pytest.mark.parametrize("upsampled", [False, True])
def test_winograd(draft, upsampled):
    batch, inputs, outputs, rows, columns = draft.sizes(5, high=6)
    side = 2 if upsampled else 4
    x = draft.input("x", batch, inputs, side * rows, side * columns)
    model = draft.model(draft.conv(draft.doubled(x) if upsampled else x, outputs))
    fuse_upsampling(model)
    in_bands = partial(use_winograd, smallest=1, fewest=1, band_tiles=2 * columns)
    counts = assert_exact(in_bands, model)
    assert counts["Conv"] == counts["ConvTranspose"] == 0
    assert counts["MatMul"] == 3 * -(-rows // 2)
    assert nodes_of(model.graph, "MatMul")[1].inputs[1].shape[1] == (25 if upsampled else 36)


def test_a_transposed_convolution_of_other_origin_stays():
    draft = Draft(0)
    operands = draft.input("x", 1, 2, 4, 4), draft.normal(2, 2, 4, 4), draft.normal(2)
    geometry = {"kernel_shape": [4, 4], "strides": [2, 2], "pads": [1] * 4}
    model = draft.model(draft.add("ConvTranspose", *operands, **geometry))
    for rewrite in (partial(use_winograd, smallest=1, fewest=1), widen_narrow_upsampling):
        assert assert_exact(rewrite, model) == {"ConvTranspose": 1}


def test_winograd_leaves_maps_that_its_tiles_do_not_cover():
    draft = Draft(0)
    model = draft.model(draft.conv(draft.input("x", 1, 2, 8, 6), 2))
    assert assert_exact(partial(use_winograd, smallest=1, fewest=1), model) == {"Conv": 1}


@pytest.mark.parametrize(("align_corners", "warps"), [(1, 1), (0, 0)])
def test_only_aligned_sampling_becomes_a_warp(draft, align_corners, warps):
    x, flow = draft.input("x", 2, *draft.sizes(3)), draft.input("flow", 2, 2, *draft.sizes(2))
    grid = draft.add("Transpose", flow, perm=[0, 2, 3, 1])
    padding = str(draft.random.choice(["zeros", "border"]))
    sampled = draft.add("GridSample", x, grid, align_corners=align_corners, padding_mode=padding)
    assert assert_exact(fuse_warps, draft.model(sampled))["Warp"] == warps


def test_the_network_gets_every_custom_node():
    model = traced(narrow_network())
    assert op_counts(model)["Correlation"] == 5
    for rewrite in (fuse_leaky_relu, fuse_warps, fuse_flow_composition):
        counts = assert_exact(rewrite, model, tolerance=1e-3)  # on noise, the flow is steep
    wanted = {"Correlation": 5, "Warp": 11, "ComposeFlow": 9, "GridSample": 0, "LeakyRelu": 30}
    assert {op: counts[op] for op in wanted} == wanted


def test_the_comparison_notices_a_wrong_border():
    def pad_one_side(model):
        nodes_of(model.graph, "Conv")[0].attributes["pads"] = wrong.producer().attributes["pads"]

    draft = Draft(0)
    x = draft.input("x", 1, 2, 4, 4)
    wrong = draft.conv(x, 2, pads=[0, 0, 2, 2])
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_exact(pad_one_side, draft.model(draft.conv(x, 2)))
