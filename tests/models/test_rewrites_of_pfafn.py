"""A rewrite that stops matching costs speed and no accuracy, so only its count shows it."""

from networks import narrow_network, traced
from whole_builds import rewrites_matched

from metafit.export.pipeline import matches, optimised, stage_graphs


def test_pfafn():
    assert rewrites_matched("pfafn") == {
        "fold_batch_norm": 93,
        "compose_pyramid": 8,
        "fuse_upsampling": 13,
        "split_by_photo": 5,
        "fuse_leaky_relu": 5,
        "fuse_warps": 20,
        "fuse_flow_composition": 9,
    }


def test_pfafn_lite():
    assert rewrites_matched("pfafn-lite") == {
        "fold_batch_norm": 38,
        "fuse_upsampling": 5,
        "split_by_photo": 5,
        "fuse_warps": 6,
    }


def test_the_warp_stage_on_each_kind_of_back_end():
    model = optimised(traced(narrow_network()))
    warp = {
        b: matches(stage_graphs(model, b, half=False)[2].model) for b in ("openvino", "tensorrt")
    }
    assert warp["tensorrt"] == {"fuse_composed_warps": 9}
    assert warp["openvino"]["band_warps"] == 11
