"""Flow-Style-VTON: its checkpoints, its modulation, and each kind of bundle."""

import pytest
import torch
from networks import SIZE, narrow_network, released_states, save_checkpoint, traced
from published import assert_published_keys, assert_published_pictures
from torch.nn import functional
from whole_builds import BUILDS, assert_it_builds, rewrites_matched

from metafit.cli.export import main
from metafit.errors import CheckpointError, InputError
from metafit.export.pipeline import optimised, stage_graphs
from metafit.graphs.nodes import nodes_of
from metafit.models.checkpoint import load_checkpoint, load_for_export
from metafit.models.flowstyle import FlowStyle, ModulatedConv, Modulation

pytestmark = pytest.mark.usefixtures("quick_traces")


def test_the_release_is_aligned_and_the_weights_fix_the_size(checkpoint_of):
    loaded, size = load_for_export([checkpoint_of("flowstyle")], None, None)
    assert (loaded.network.architecture, loaded.network.corners) == ("flowstyle", "aligned")
    assert size == SIZE
    with pytest.raises(InputError, match="fix the size at 96x64"):
        load_for_export([checkpoint_of("flowstyle")], None, (256, 192))


def test_a_newer_container_is_asked_for_its_corners_alone(tmp_path, capsys, checkpoint_of):
    for half, state in zip(
        ("warp", "gen"), released_states(narrow_network("flowstyle")), strict=True
    ):
        loss_filter = {"aflow_net.weight": torch.ones(4, 1, 3, 3)} if half == "warp" else {}
        torch.save({"epoch": 3, "model": state | loss_filter}, tmp_path / f"pf_{half}_last.pt")
    assert main(["build", str(tmp_path), "--target=cpu", "-o", str(tmp_path / "out")]) == 1
    printed = capsys.readouterr().err
    assert printed.endswith(" --corners aligned\n")
    assert "--size" not in printed
    loaded, _ = load_for_export([tmp_path], "unaligned", None)
    assert loaded.sha256 == load_checkpoint(checkpoint_of("flowstyle")).sha256


def test_the_released_folder_names_both_of_its_pairs(tmp_path):
    for name in ("aug", "non_aug"):
        save_checkpoint(narrow_network("flowstyle"), tmp_path / name)
    with pytest.raises(CheckpointError, match=r"give \S+/aug or \S+/non_aug$"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("loudness", [1e-6, 1, 300])
def test_scaling_the_maps_is_scaling_the_weights(loudness):
    torch.manual_seed(0)
    convs = [ModulatedConv(5, 3, 8).requires_grad_(False) for _ in range(2)]
    x, style = torch.randn(2, 5, 4, 6), torch.randn(2, 8) * loudness
    for conv in convs:
        conv.style.bias *= loudness
    for conv, scales in zip(convs, Modulation()(style, convs), strict=True):
        assert scales.before.abs().max() <= 1
        for item, made in enumerate(conv(x, scales)):
            s = (2 / 8) ** 0.5 * conv.style.weight @ style[item] + conv.style.bias
            weight = (2 / 45) ** 0.5 * conv.weight * s.view(1, 5, 1, 1)
            weight /= (weight.square().sum((1, 2, 3), keepdim=True) + 1e-5).sqrt()
            expected = functional.conv2d(x[item], weight, padding=1)
            torch.testing.assert_close(made, expected, rtol=1e-4, atol=1e-5)


def test_what_the_rewrites_match():
    assert rewrites_matched("flowstyle") == {
        "fold_batch_norm": 93,
        "compose_pyramid": 8,
        "fuse_upsampling": 13,
        "split_by_photo": 5,
        "fuse_warps": 20,
        "fuse_flow_composition": 9,
    }


def test_each_half_of_the_style_is_part_of_an_encoding_and_stays_in_fp32():
    model = optimised(traced(narrow_network("flowstyle")))
    *encoders, warp, _ = stage_graphs(model, "tensorrt", half=True)
    for stage in encoders:
        assert [spec.dtype for spec in stage.outputs if len(spec.shape) == 1] == ["float32"]
    products = nodes_of(warp.model.graph, "Gemm", "MatMul")
    assert [node.outputs[0].dtype.name for node in products] == ["FLOAT"] * 8
    convolutions = nodes_of(warp.model.graph, "Conv")
    assert {node.outputs[0].dtype.name for node in convolutions} == {"FLOAT16"}


@pytest.mark.parametrize(("backend", "precision"), BUILDS)
def test_it_builds(backend, precision, checkpoint_of, tmp_path):
    assert_it_builds(checkpoint_of("flowstyle"), backend, precision, tmp_path)


def test_keys_and_shapes_are_the_published_ones(reference_data):
    with torch.device("meta"):
        assert_published_keys(FlowStyle(), reference_data / "flowstyle")


@pytest.mark.slow
def test_the_published_pictures(reference_data, tmp_path):
    assert_published_pictures(reference_data / "flowstyle", tmp_path)
