"""OpenPose's and Graphonomy's checkpoints, and their builds with narrow random weights."""

import importlib.util

import numpy as np
import pytest
import safetensors.torch
import torch
from calibration_support import write_dataroot
from networks import traced
from outfit_networks import narrow_pasta, published_state, random_weights, snapshot
from support import lacking

from metafit.bundle import Bundle
from metafit.bundle.measures import psnr
from metafit.cli import bench
from metafit.cli.export import main
from metafit.errors import CheckpointError
from metafit.export.pipeline import matches, optimised, stage_graphs
from metafit.graphs.nodes import serialise
from metafit.models.checkpoint import load_checkpoint
from metafit.models.graphonomy.network import Graphonomy
from metafit.models.openpose import OpenPose
from metafit.runtime.openvino_cpu import CompiledGraph

POSE = published_state(random_weights(OpenPose(8)))
PARSER = published_state(random_weights(Graphonomy(4, 16, 5)))


def saved(state, folder):
    torch.save(state, folder / "a.pth", _use_new_zipfile_serialization=False)
    return folder / "a.pth"


def as_upstreams_module(key):
    stage = key[12] if key.startswith("M") else "1"
    return f"model{stage}_{key.split('.')[0][-1]}.{key}" if "_L" in key else f"model0.{key}"


def without(state, word):
    return {key: x for key, x in state.items() if word not in key}


@pytest.mark.parametrize(
    ("state", "again"),
    [
        (POSE, dict(reversed(POSE.items()))),
        (POSE, {as_upstreams_module(key): x for key, x in POSE.items()}),
        (POSE, {"state_dict": {f"module.{key}": x for key, x in POSE.items()}}),
        (PARSER, {"model": without(PARSER, "num_batches_tracked")}),
        (PARSER, PARSER | {key: torch.full((2,), torch.nan) for key in Graphonomy.unused_keys}),
    ],
)
def test_every_kind_gives_the_same_weights(state, again, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    expected = load_checkpoint(tmp_path / "a.safetensors").sha256
    assert load_checkpoint(saved(again, tmp_path)).sha256 == expected


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"conv1_1.weight": ONE, "Mconv7_stage6.weight": ONE}, "hands.*body_pose_model.pth"),
        ({"model0.0.weight": ONE}, "another port.*body_pose_model.pth"),
        ({"conv1_1.weight": ONE, "Mconv1_stage0_L2_0.weight": ONE}, "another port or model"),
        (without(POSE, "Mconv3_stage4_L1.bias"), "Mconv3_stage4_L1.bias is missing"),
        (without(PARSER, "fc_graph") | {"middle_semantic.weight": ONE}, "universal model"),
        (PARSER | {"semantic.weight": torch.ones(7, 32, 1, 1)}, "PASCAL model"),
        (without(PARSER, "graph"), "plain DeepLab"),
        (without(PARSER, "fc_graph"), ": fc_graph.weight is missing"),
        (without(PARSER, "block4."), "block5.* does not belong"),
        (PARSER | {"fc_graph.weight": ONE / 0}, "NaN or infinite"),
    ],
)
def test_others_are_refused_by_name(state, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        load_checkpoint(saved(state, tmp_path))


def test_caffes_file_is_told_which_is_wanted(tmp_path):
    (path := tmp_path / "pose_iter_440000.caffemodel").write_bytes(b"\n\x00\xa2\x06")
    with pytest.raises(CheckpointError, match=r"give body_pose_model\.pth"):
        load_checkpoint(path)


def test_a_graph_of_zeros_gives_no_nan(tmp_path):
    april = {key: 0 * x if "graph" in key else x for key, x in PARSER.items()}
    network = load_checkpoint(saved(april, tmp_path)).network
    assert np.isfinite(network.answer(network.probe((67, 65)))["scores"]).all()


def test_graphonomy_is_refused_in_8_bits(tmp_path, capsys):
    options = ["--target=cpu", "--precision=int8", f"-o{tmp_path / 'bundle'}"]
    assert main(["build", str(saved(PARSER, tmp_path)), *options]) == 1
    assert "graphonomy is not offered in int8" in capsys.readouterr().err


@pytest.mark.slow
def test_openpose_in_8_bits_and_beside_its_peers(tmp_path, capsys):
    photos = [f"--{name}={path}" for name, path in write_dataroot(tmp_path, range(8)).items()]
    weights, bundle = str(saved(POSE, tmp_path)), str(tmp_path / "bundle")
    options = ["--target=cpu", "--precision=int8", "--min-psnr=30", "--size=99x65", *photos]
    assert main(["build", weights, *options, "-o", bundle]) == 0
    assert main(["verify", bundle, "--checkpoint", weights, *photos]) == 0
    assert bench.main(["--engine", bundle, "--compare", weights, "--runs=1"]) == 0
    assert "not run" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.pth", "a.pkl"])
def test_their_files_take_a_batch(name, tmp_path):
    saved(PARSER, tmp_path)
    (tmp_path / "a.pkl").write_bytes(snapshot())
    size = ["--size=67x65"] * (name == "a.pth")
    with narrow_pasta():
        assert (
            main(["onnx", str(tmp_path / name), *size, "--dynamic-batch", f"-o{tmp_path}/a.onnx"])
            == 0
        )


@pytest.mark.slow
def test_graphonomys_engine_takes_a_batch(tmp_path):
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    options = ["--backend=tensorrt-rtx", "--gpu=sm_89", "--max-batch=2", "--size=67x65"]
    assert main(["build", str(saved(PARSER, tmp_path)), *options, f"-o{tmp_path / 'b'}"]) == 0
    assert Bundle.open(tmp_path / "b").network.max_batch == 2


def test_openposes_wide_kernels_are_transformed_without_changing_them():
    network = random_weights(OpenPose(20))
    [stage] = stage_graphs(optimised(traced(network, (128, 64))), "openvino", half=False)
    assert matches(stage.model)["use_fourier"] == 5 * 2 * 5
    pixels = network.probe((128, 64))
    made = CompiledGraph(serialise(stage.model), 1)({name: x[None] for name, x in pixels.items()})
    assert psnr(made["fields"][0], network.answer(pixels)["fields"]) > 110
