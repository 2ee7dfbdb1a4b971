"""A bundle proves itself, and a build either finishes or changes nothing."""

import errno
import json
import os
import random
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from drawn_photos import scene
from networks import SIZE
from support import edit_manifest

from metafit import TryOn
from metafit.building.build import build_bundle
from metafit.building.options import BuildOptions
from metafit.bundle import Bundle
from metafit.bundle.measures import psnr
from metafit.cli.export import main
from metafit.errors import AccuracyError, BundleError, InputError
from metafit.export import pipeline
from metafit.files import replacing_folder, sha256, write_atomically
from metafit.graphs.nodes import nodes_of

pytestmark = pytest.mark.usefixtures("quick_traces")


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "my bundle")


def tryon(manifest):
    return manifest["networks"]["tryon"]


def contents(folder):
    return {file.name: sha256(file) for file in folder.iterdir()}


def test_the_person_only_work_is_in_the_person_stage(bundle):
    manifest, network = Bundle.open(bundle).manifest, Bundle.open(bundle).network
    assert [stage.name for stage in network.stages] == ["person", "garment", "warp", "generate"]
    widths = [spec.shape[-1] for spec in network.stage("person").outputs if spec.channels_last]
    assert sorted(widths) == [16] * 5 + [32] * 5  # each level's refinement half, and its features
    assert manifest.executed_at_build


def test_a_damaged_file_names_the_command_that_mends_it(copy, checkpoint_of, monkeypatch):
    monkeypatch.chdir(checkpoint_of("pfafn").parent)
    (copy / "warp.onnx").write_bytes((copy / "warp.onnx").read_bytes()[:-1])
    with pytest.raises(BundleError, match=r"warp\.onnx is damaged") as caught:
        TryOn.load(copy)
    program, *arguments = shlex.split(str(caught.value).partition("Rebuild it with: ")[2])
    assert program == "metafit-export"
    assert main(arguments) == 0
    TryOn.load(copy).close()
    assert [entry.name for entry in copy.parent.iterdir()] == [copy.name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=4, networks="new"), "format is 4.*upgrade metafit"),
        (lambda m: m.update(networks={}), "lists no network"),
        (lambda m: tryon(m).pop("probe_floor"), "missing required field `probe_floor`"),
        (lambda m: tryon(m).update(probe_floor=float("nan")), "got `null`"),
        (lambda m: tryon(m)["signature"]["inputs"][0].update(size=[1]), r"inputs\[0\].size"),
        (lambda m: tryon(m)["signature"]["inputs"][0].update(size=[96, 84]), "makes person_pixels"),
        (lambda m: tryon(m).update(max_batch=0), "max_batch is under 1"),
        (lambda m: tryon(m)["stages"][1].update(name="garmend"), "its stages are not"),
        (lambda m: tryon(m)["stages"][0]["outputs"][0].update(shape=[1]), "nothing makes person_"),
        (lambda m: tryon(m)["stages"][3]["outputs"][-2].update(name="x"), "no stage makes picture"),
        (lambda m: m["files"].pop("warp.onnx"), "damaged at the entry for warp.onnx"),
        (lambda m: m["files"].update({"../secret": ""}), "damaged at the entry for ../secret"),
        (lambda m: m["files"].update({"gone.onnx": ""}), "gone.onnx is missing"),
    ],
)
def test_a_manifest_that_cannot_be_used(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(BundleError, match=f"{message}.*\nRebuild it with: metafit-export build"):
        TryOn.load(copy)


def without_its_hash(manifest):
    del manifest["manifest_sha256"]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: tryon(m).update(corners="unaligned"),
        lambda m: tryon(m).update(probe_floor=1),
        lambda m: tryon(m)["signature"]["inputs"][0].update(divisor=255),
        lambda m: m.update(executed_at_build=False),
        lambda m: m.update(format_version=2),
        lambda m: m["networks"].update(twin=tryon(m)),
        without_its_hash,
    ],
)
def test_an_edited_manifest_fails_verify_and_load(copy, change, capsys):
    manifest = json.loads((copy / "manifest.json").read_text())
    change(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert main(["verify", str(copy)]) == 1
    assert "changed after the build" in capsys.readouterr().err
    with pytest.raises(BundleError, match="changed after the build"):
        TryOn.load(copy)


def test_a_manifest_that_an_editor_only_saved_again_opens(copy):
    file, before = copy / "manifest.json", Bundle.open(copy)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert Bundle.open(copy) == before


def as_format_2(folder, change):
    manifest = json.loads(
        (Path(__file__).with_name("format_2") / "bundle/manifest.json").read_text()
    )
    change(manifest)
    shutil.copytree(Path(__file__).with_name("format_2") / "bundle", folder)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_edited_corners_show_in_a_format_without_that_hash(tmp_path):
    folder = as_format_2(tmp_path / "old", lambda m: tryon(m).update(corners="unaligned"))
    with pytest.raises(AccuracyError, match="does not follow flow with unaligned corners"):
        TryOn.load(folder)


def test_so_does_a_network_whose_files_are_still_listed(tmp_path):
    def list_a_second_probe(manifest):
        manifest["files"]["detector_probe.npz"] = manifest["files"]["probe.npz"]

    folder = as_format_2(tmp_path / "old", list_a_second_probe)
    shutil.copy(folder / "probe.npz", folder / "detector_probe.npz")
    with pytest.raises(BundleError, match=r"network of detector_probe\.npz was removed"):
        TryOn.load(folder)


def test_any_damage_to_the_manifest_is_a_plain_error_or_harmless(copy):
    whole, choices, refused = (copy / "manifest.json").read_bytes(), random.Random(0), 0
    original = Bundle.open(copy)
    for _ in range(200):
        at = choices.randrange(len(whole))
        (copy / "manifest.json").write_bytes(whole[:at] + choices.randbytes(1) + whole[at + 1 :])
        try:
            assert Bundle.open(copy) == original
        except BundleError:
            refused += 1
    assert refused > 150


def test_what_is_not_a_bundle(bundle, tmp_path):
    with pytest.raises(BundleError, match="it is a file, and a bundle is a folder"):
        TryOn.load(bundle / "warp.onnx")
    with pytest.raises(BundleError, match=r"no manifest\.json"):
        TryOn.load(tmp_path)
    with pytest.raises(BundleError, match="no such folder"):
        TryOn.load(tmp_path / "typo")


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_a_bundle_that_misses_its_probe_gives_no_picture(copy, error):
    probe = dict(np.load(copy / "probe.npz"))
    np.savez(copy / "probe.npz", **probe | {"tryon": probe["tryon"] + error})
    edit_manifest(copy)
    with pytest.raises(AccuracyError, match=r"its tryon is (.* under 80 dB|not finite)"):
        TryOn.load(copy)


def test_a_wrong_graph_fails_the_build_and_keeps_the_old_bundle(copy, checkpoint_of, monkeypatch):
    def swap_correlation_inputs(model):
        for node in nodes_of(model.graph, "Correlation"):
            for index, value in enumerate(node.inputs[::-1]):
                node.replace_input_with(index, value)

    before = contents(copy)
    monkeypatch.setattr(pipeline, "REWRITES", (swap_correlation_inputs,))
    with pytest.raises(AccuracyError, match="stage warp"):
        build_bundle(
            BuildOptions(copy, (checkpoint_of("pfafn"),), backend="onnxruntime", size=SIZE)
        )
    assert contents(copy) == before
    assert list(copy.parent.iterdir()) == [copy]


def test_an_interrupted_swap_puts_the_old_folder_back(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    with pytest.raises(FileNotFoundError), replacing_folder(tmp_path / "out") as draft:
        draft.rmdir()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "old"]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "warp.onnx"])
def test_a_build_never_replaces_someone_elses_files(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"holds {name}"):
        build_bundle(BuildOptions(tmp_path, target="cpu"))


def test_nor_files_put_into_a_bundle(copy):
    (copy / "warp_model_final.pth").touch()
    with pytest.raises(InputError, match="would be lost"):
        build_bundle(BuildOptions(copy, target="cpu"))


def test_nor_a_file_that_arrives_during_the_build(copy, checkpoint_of, monkeypatch):
    monkeypatch.setattr(pipeline, "REWRITES", (lambda _: (copy / "notes").touch(),))
    options = BuildOptions(copy, (checkpoint_of("pfafn"),), backend="onnxruntime", size=SIZE)
    with pytest.raises(InputError, match="holds notes"):
        build_bundle(options)
    assert (copy / "notes").exists()


def test_an_fp16_bundle_on_the_cpu_shows_real_rounding(build, architecture):
    with TryOn.load(build(architecture, precision="fp16")) as model:
        assert 60 < model.session.probe_score < 100
        for features in model.encode_person(scene()).tensors.values():
            assert np.array_equal(features, features.astype(np.float16))


def test_psnr():
    assert psnr([0.02], [0]) == pytest.approx(40)
    assert psnr([np.nan], [np.nan]) == psnr([np.inf], [0]) == -np.inf
    with pytest.raises(ValueError, match="shape"):
        psnr([0, 0], [0])


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, b"figures")
    assert os.read(reader, 100) == b"figures"
    os.close(reader)


def test_nor_is_a_stream_that_leads_to_a_file(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as stream:
        stream.write(b"table, ")
        write_atomically(Path(f"/dev/fd/{stream.fileno()}"), b"figures")
    assert (tmp_path / "log").read_bytes() == b"table, figures"


def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    (file := tmp_path / "out.png").write_bytes(b"old")
    full = OSError(errno.ENOSPC, "No space left")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(OSError, match=r"left.*out\.png"):
        write_atomically(file, b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_what_was_private_stays_private(tmp_path):
    file, folder = tmp_path / "me.png", tmp_path / "bundle"
    file.touch(0o600)
    folder.mkdir(0o700)
    write_atomically(file, b"new")
    with replacing_folder(folder):
        pass
    assert [path.stat().st_mode & 0o777 for path in (file, folder)] == [0o600, 0o700]


def test_the_working_folder_is_not_taken_from_under_the_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="the working folder"), replacing_folder(Path()):
        pass
