"""The corners and the size that weights were trained with are known, or asked for."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from networks import SIZE, narrow_network, released_states
from PIL import Image

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.bundle.measures import psnr
from metafit.calibration.ranges_file import Origin, StaleRangesError, read_ranges, write_ranges
from metafit.cli.export import main
from metafit.errors import CheckpointError, InputError, UnknownTrainingError
from metafit.models.checkpoint import load_checkpoint, load_for_export, network_behind
from metafit.models.dmvton import DmVton
from metafit.models.drawn_probe import figure_and_shirt
from metafit.models.network import WeightFile
from metafit.models.pfafn import Pfafn

pytestmark = pytest.mark.usefixtures("quick_traces")

SIZE_FLAG = "--size={}x{}".format(*SIZE)


def old_container(state, file):
    torch.save(state, file, _use_new_zipfile_serialization=False)


def saved(folder, savers, name="{}_model_final.pth", architecture="pfafn"):
    folder.mkdir()
    states = released_states(narrow_network(architecture))
    for half, state, save in zip(("warp", "gen"), states, savers, strict=True):
        save(state, folder / name.format(half))
    return folder


@pytest.fixture
def resaved(tmp_path):
    return saved(tmp_path / "my weights", ZIP)


ZIP, OLD = (torch.save,) * 2, (old_container,) * 2
RELEASES = [
    ("pfafn", "{}_model_final.pth", OLD),
    ("flowstyle", "PFAFN_{}_epoch_101.pth", OLD),
    ("dmvton", "dmvton_pf_{}.pt", ZIP),
]


@pytest.mark.parametrize(("architecture", "name", "savers"), RELEASES)
def test_a_release_is_assumed_aligned_and_a_line_says_so(
    architecture, name, savers, tmp_path, caplog
):
    folder = saved(tmp_path / "weights", savers, name, architecture)
    loaded, size = load_for_export([folder], None, None)
    assert loaded.network.corners == "aligned"
    assert size == (SIZE if architecture == "flowstyle" else (256, 192))
    [line] = caplog.messages
    assert line.startswith("assuming --corners aligned")
    assert load_for_export([folder], "unaligned", size)[0].network.corners == "unaligned"
    assert caplog.messages == [line]


@pytest.mark.parametrize(
    ("architecture", "name", "savers"),
    [
        ("pfafn", "{}_model_final.pth", ZIP),
        ("pfafn", "{}_model_final.pth", (old_container, torch.save)),
        ("pfafn", "{}_model_final.pth", (safetensors.torch.save_file, old_container)),
        ("pfafn", "PFAFN_{}_epoch_101.pth", OLD),  # as PyTorch 1.3 to 1.5 train it
        ("flowstyle", "PFAFN_{}_epoch_201.pth", OLD),
        ("dmvton", "pf_{}_best.pt", ZIP),
        ("dmvton", "dmvton_pf_{}.pt", OLD),
    ],
)
def test_other_names_or_containers_have_to_be_explained(architecture, name, savers, tmp_path):
    folder = saved(tmp_path / "weights", savers, name, architecture)
    with pytest.raises(UnknownTrainingError, match='corners="unaligned"'):
        load_checkpoint(folder)
    with pytest.raises(UnknownTrainingError, match="Give --corners"):
        load_for_export([folder], None, SIZE)
    with pytest.raises(InputError, match="aligned or unaligned"):
        load_checkpoint(folder, corners=True)


@pytest.mark.parametrize(
    ("corners", "size", "asked", "suggested"),
    [
        (None, None, ["--corners", "--size"], "--corners aligned --size 256x192"),
        ("aligned", None, ["--size"], "--size 256x192"),
        (None, (256, 192), ["--corners"], "--corners aligned"),
        ("unaligned", None, ["--size"], ""),
        (None, (512, 384), ["--corners"], ""),
    ],
)
def test_only_what_is_missing_is_asked_for(corners, size, asked, suggested, resaved):
    with pytest.raises(UnknownTrainingError) as caught:
        load_for_export([resaved], corners, size)
    assert re.findall(r"Give (\S+)", str(caught.value)) == asked
    assert " ".join(caught.value.released) == suggested


@pytest.mark.parametrize("command", ["build", "onnx"])
def test_the_refusal_has_the_line_to_paste(command, resaved, tmp_path, capsys, monkeypatch):
    assert main([command, str(resaved), "-o", str(tmp_path / "out")]) == 1
    assert not (tmp_path / "out").exists()
    program, *arguments = shlex.split(capsys.readouterr().err.rpartition("saved again: ")[2])
    monkeypatch.setattr("metafit.cli.export.run_command", lambda _, args: args)
    args = main(arguments)
    assert (program, args.checkpoint) == ("metafit-export", resaved)
    assert (args.corners, args.size) == ("aligned", (256, 192))


@pytest.mark.slow
def test_an_unaligned_bundle_remembers_it(resaved, tmp_path, capsys):
    bundle = str(tmp_path / "bundle")
    assert main(["build", str(resaved), "--corners=unaligned", SIZE_FLAG, "-o", bundle]) == 0
    assert "trained at" not in capsys.readouterr().err
    assert "--corners unaligned" in Bundle.open(bundle).manifest.rebuild_command
    pixels = figure_and_shirt(SIZE)
    with TryOn.load(bundle) as model:
        made = model.trace(*pixels.values()).tryon
    assert psnr(made, narrow_network(corners="unaligned").answer(pixels)["tryon"]) > 100
    assert psnr(made, narrow_network().answer(pixels)["tryon"]) < 50

    assert main(["verify", bundle, "--checkpoint", str(resaved)]) == 0
    assert main(["verify", bundle, "--corners=aligned"]) == 1
    assert "again with --corners aligned" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match="give that one with --checkpoint"):
        network_behind(Bundle.open(bundle), [], "--checkpoint")


@pytest.mark.parametrize("kind", [Pfafn, DmVton])
def test_the_size_of_a_release_is_known_at_its_widths(kind):
    files = [WeightFile(Path(name), {}, kind.released_container) for name in kind.released_names]
    with torch.device("meta"):
        assert kind().trained_as(files).size_is == "known"
    assert narrow_network(kind.architecture).trained_as(files).size_is == "usual"


def test_a_size_that_is_known_to_be_wrong_is_refused():
    assert load_for_export([], None, (256, 192))[1] == (256, 192)
    with pytest.raises(InputError, match="trained at 256x192, and at --size 512x384"):
        load_for_export([], None, (512, 384))
    with pytest.raises(InputError, match="trained with aligned corners"):
        load_checkpoint(corners="unaligned")


def test_ranges_are_tied_to_the_corners(tmp_path):
    write_ranges(tmp_path / "ranges", Origin("a", SIZE, "b"), {})
    with pytest.raises(StaleRangesError, match="--corners aligned"):
        read_ranges(tmp_path / "ranges", Origin("a", SIZE, "b", "unaligned"))


@pytest.mark.slow
def test_weights_trained_unaligned_give_their_picture(reference_data, tmp_path):
    case, bundle = reference_data / "cases/checkpoints/unaligned_corners", str(tmp_path / "bundle")
    assert main(["build", str(case), "--corners=unaligned", "--size=256x192", "-o", bundle]) == 0
    with TryOn.load(bundle) as model:
        made = model(*(case / f"{name}.png" for name in ("person", "shirt", "shirt_mask")))
    assert np.abs(np.int16(made) - np.int16(Image.open(case / "expected.png"))).max() <= 1
