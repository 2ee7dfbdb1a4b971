"""The corners and the size that weights were trained with are known, or asked for."""

import shlex

import numpy as np
import pytest
import safetensors.torch
import torch
from networks import SIZE, narrow_network, released_states
from PIL import Image

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.bundle.measures import psnr
from metafit.calibration.cache import Origin, StaleRangesError, read_ranges, write_ranges
from metafit.cli.export import main
from metafit.errors import CheckpointError, InputError, UnknownTrainingError
from metafit.models.checkpoint import load_checkpoint, load_for_export, network_behind
from metafit.models.drawn_probe import figure_and_shirt

pytestmark = pytest.mark.usefixtures("quick_traces")

SIZE_FLAG = "--size={}x{}".format(*SIZE)


def old_container(state, file):
    torch.save(state, file, _use_new_zipfile_serialization=False)


def saved(folder, *savers):
    folder.mkdir()
    for half, state, save in zip(
        ("warp", "gen"), released_states(narrow_network()), savers, strict=True
    ):
        save(state, folder / f"{half}_model_final.pth")
    return folder


@pytest.fixture
def resaved(tmp_path):
    return saved(tmp_path / "my weights", torch.save, torch.save)


def test_the_old_container_is_aligned_at_the_released_size(checkpoint_of, caplog):
    loaded, size = load_for_export([checkpoint_of("pfafn")], None, None)
    assert (loaded.network.corners, size, caplog.text) == ("aligned", (256, 192), "")
    assert load_checkpoint(checkpoint_of("pfafn"), corners="unaligned").network.corners != "aligned"


@pytest.mark.parametrize(
    "savers",
    [(torch.save,) * 2, (old_container, torch.save), (safetensors.torch.save_file, old_container)],
)
def test_any_other_container_has_to_be_explained(savers, tmp_path):
    folder = saved(tmp_path / "weights", *savers)
    with pytest.raises(UnknownTrainingError, match='corners="unaligned"'):
        load_checkpoint(folder)
    for corners, size in (("aligned", None), (None, SIZE)):
        with pytest.raises(UnknownTrainingError, match=r"--size.*--corners"):
            load_for_export([folder], corners, size)
    with pytest.raises(InputError, match="aligned or unaligned"):
        load_checkpoint(folder, corners=True)


@pytest.mark.parametrize("command", ["build", "onnx"])
@pytest.mark.parametrize("given", [[], ["--corners=unaligned"], ["--size=64x64"]])
def test_the_refusal_has_the_line_to_paste(command, given, resaved, tmp_path, capsys, monkeypatch):
    assert main([command, str(resaved), *given, "-o", str(tmp_path / "out")]) == 1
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


def test_another_size_than_the_trained_one_is_said_aloud(checkpoint_of, caplog):
    for paths in ([checkpoint_of("pfafn")], []):
        caplog.clear()
        assert load_for_export(paths, None, (512, 384))[1] == (512, 384)
        assert "trained at 256x192. At --size 512x384" in caplog.text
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
