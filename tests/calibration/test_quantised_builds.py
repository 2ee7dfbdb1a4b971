"""`metafit-export build --precision int8|fp8` and `verify`, as a user runs them."""

import importlib.util
import json
import shutil
import sys
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
from calibration_support import write_dataroot
from networks import SIZE, narrow_network, remembering_traces, save_checkpoint
from PIL import Image
from support import edit_manifest, lacking

import metafit
from metafit import TryOn
from metafit.bundle import Bundle
from metafit.bundle.measures import mask_iou, ssim
from metafit.calibration.division import divide_photos
from metafit.calibration.report import Sidecars, compare_speed
from metafit.cli.export import main
from metafit.datasets.pairs import Pair, dataroot_pairs
from metafit.errors import AccuracyError
from metafit.evaluation.samples import Photos
from metafit.files import sha256
from metafit.graphs.nodes import nodes_of
from metafit.pipelines.table import PaddingPipeline

FLOOR = 64  # quantising every layer of the narrow network gives about 60 dB


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_dataroot(tmp_path_factory.mktemp("photos"), range(20))


@pytest.fixture(scope="module")
def export(photos, checkpoint_of):
    def export(output, checkpoint=None, **options):
        defaults = {"backend": "openvino", "precision": "int8", "size": "{}x{}".format(*SIZE)}
        options = {k: v for k, v in (defaults | photos | options).items() if v is not None}
        weights = checkpoint or checkpoint_of("pfafn")
        with remembering_traces():
            return main(["build", str(weights), "-o", str(output), *flags(options)])

    return export


@pytest.fixture(scope="module")
def built(export, tmp_path_factory):
    output = tmp_path_factory.mktemp("quantised") / "shop"
    assert export(output, **{"min-psnr": FLOOR}) == 0
    return output


def report_of(bundle):
    return json.loads(Sidecars.beside(bundle).report.read_text())


def test_layers_go_back_to_float_until_the_floor_holds(built):
    report = report_of(built)
    assert FLOOR <= report["assured_psnr_db"] < report["held_out"]["mean"]["psnr_db"] < FLOOR + 5
    assert 0.2 < report["quantised_work_share"] < 0.95
    assert sum(layer["damage_share"] for layer in report["float_layers"]) > 0.5
    assert report["bundle_fingerprint"] == Bundle.open(built).fingerprint
    assert report["speed"]["float_ms"] > 0
    assert not report["emulated"]


def test_photos_stay_out_of_the_bundle(built):
    beside = ["shop", "shop.ranges.json", "shop.report.json", "shop.sheet.png"]
    assert sorted(path.name for path in built.parent.iterdir()) == beside
    assert {path.name for path in built.iterdir()} == {
        *Bundle.open(built).manifest.files,
        "manifest.json",
    }
    with Image.open(Sidecars.beside(built).sheet) as sheet:
        assert (sheet.height // SIZE[0], sheet.width // SIZE[1]) == (4, 5)
    Sidecars.beside(built).check_replaceable()


def test_nothing_that_a_build_writes_holds_a_path_of_this_machine(built, tmp_path_factory):
    roots = [tmp_path_factory.getbasetemp(), Path(metafit.__file__).parent, Path(sys.prefix)]
    for file in filter(Path.is_file, built.parent.rglob("*")):
        assert not any(bytes(root) in file.read_bytes() for root in roots), file
    assert "--pairs pairs.txt" in Bundle.open(built).manifest.rebuild_command


def test_the_floor_holds_on_other_photos(built, checkpoint_of, tmp_path, capsys):
    others = write_dataroot(tmp_path, range(100, 110))
    command = ["verify", str(built), "--checkpoint", str(checkpoint_of("pfafn")), *flags(others)]
    assert main([*command, "--min-psnr", str(FLOOR)]) == 0
    assert "10 pairs" in capsys.readouterr().out


def test_verify_gives_the_reports_figures(built, photos, checkpoint_of, tmp_path, capsys):
    held_out = report_of(built)["held_out"]
    lines = (f"{pair['person']} {pair['garment']}\n" for pair in held_out["pairs"])
    (tmp_path / "pairs.txt").write_text("".join(lines))
    options = photos | {"pairs": tmp_path / "pairs.txt", "checkpoint": checkpoint_of("pfafn")}
    assert main(["verify", str(built), *flags(options), "--min-psnr", "90"]) == 1
    printed = capsys.readouterr()
    assert "under --min-psnr 90" in printed.err
    for row in ("mean", "worst"):
        [words] = [line.split() for line in printed.out.splitlines() if line.startswith(row)]
        figures = [float(word) for word in words[1:] if word not in ("dB", "px")]
        assert figures == pytest.approx(list(held_out[row].values()), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("recorded", "held", "status"), [(FLOOR, FLOOR, 0), (90, 90, 1), (None, 40, 0)]
)
def test_verify_holds_the_bundles_own_floor(
    recorded, held, status, built, checkpoint_of, tmp_path, capsys
):
    assert Bundle.open(built).network.mean_floor == FLOOR
    copy = shutil.copytree(built, tmp_path / "copy")
    edit_manifest(copy, lambda manifest: manifest["networks"]["tryon"].update(mean_floor=recorded))
    others = write_dataroot(tmp_path, range(100, 110)) | {"checkpoint": checkpoint_of("pfafn")}
    assert main(["verify", str(copy), *flags(others), "--json", "-"]) == status
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["passed"], verdict["mean_floor"]) == (status == 0, held)
    assert (len(verdict["stages"]), len(verdict["photos"]["pairs"])) == (4, 10)
    assert status == 0 or "under this bundle's floor of 90 dB" in verdict["error"]


def test_a_verdict_that_passed_does_not_outlive_its_bundle(built, tmp_path):
    file = tmp_path / "verdict.json"
    for bundle, status in ((built, 0), (tmp_path / "gone", 1)):
        assert main(["verify", str(bundle), "--json", str(file), "--threads=1"]) == status
        assert json.loads(file.read_text())["passed"] == (status == 0)


def test_the_probe_passes_other_kernels_and_catches_a_wrong_scale(built, tmp_path):
    with TryOn.load(built, backend="onnxruntime") as model:
        assert model.session.probe_score > model.bundle.network.probe_floor + 3

    broken = shutil.copytree(built, tmp_path / "broken")
    stage = broken / "generate.onnx"
    graph = ir.load(stage)
    for node in nodes_of(graph.graph, "QuantizeLinear"):
        scale = node.inputs[1]
        scale.const_value = ir.Tensor(np.array(scale.const_value.numpy() * 2), name=scale.name)
    ir.save(graph, stage)
    edit_manifest(broken)
    with pytest.raises(AccuracyError, match="tryon is"):
        TryOn.load(broken)


@pytest.mark.parametrize(
    ("backend", "precision", "architecture", "floor"),
    [
        ("onnxruntime", "int8", "pfafn-lite", 35),
        ("tensorrt-rtx", "int8", "pfafn", 50),
        ("tensorrt-rtx", "fp8", "pfafn", 45),
    ],
)
@pytest.mark.slow
def test_other_targets(
    export, built, checkpoint_of, tmp_path, capsys, backend, precision, architecture, floor
):
    on_gpu = backend == "tensorrt-rtx"
    if on_gpu and not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    options = {"backend": backend, "precision": precision, "min-psnr": floor}
    if on_gpu:
        options |= {"ranges": Sidecars.beside(built).ranges, "gpu": "sm_89"}
    else:
        options |= {"max-batch": 2, "range-method": "max"}
    assert export(tmp_path / "bundle", checkpoint_of(architecture), **options) == 0
    report = report_of(tmp_path / "bundle")
    assert floor <= report["assured_psnr_db"] < floor + 15  # far above, nothing was rounded
    assert report["quantised_work_share"] > 0.1
    assert report["emulated"] == (report["speed"] is None)
    assert ("using the ranges" in capsys.readouterr().err) == on_gpu
    if on_gpu:
        engine = (tmp_path / "bundle" / "warp.engine").read_bytes()
        assert all(op in engine for op in (b"Correlation", b"Warp", b"ComposeFlow"))


def test_a_floor_out_of_reach_says_how_close_it_came_and_changes_nothing(export, built, capsys):
    before = {path: sha256(path) for path in built.parent.rglob("*") if path.is_file()}
    assert export(built, **{"min-psnr": 180}) == 1
    assert "int8 cannot hold 180 dB; the closest was" in capsys.readouterr().err
    assert {path: sha256(path) for path in built.parent.rglob("*") if path.is_file()} == before


def test_a_float_build_takes_away_the_report_of_the_bundle_it_replaces(export, built, tmp_path):
    folder = shutil.copytree(built.parent, tmp_path / "copy")
    (folder / "shop.sheet.png").write_text("mine now")
    assert export(folder / "shop", precision="fp32", dataroot=None, pairs=None) == 0
    assert not (folder / "shop.report.json").exists()
    assert (folder / "shop.sheet.png").read_text() == "mine now"


class TestBeforeAnyLongWork:
    @pytest.fixture
    def refusal(self, export, tmp_path, capsys):
        def refusal(*arguments, **options):
            with mock.patch(
                "metafit.building.build.optimised", side_effect=AssertionError("began")
            ):
                assert export(tmp_path / "shop", *arguments, **options) == 1
            assert not (tmp_path / "shop").exists()
            return capsys.readouterr().err

        return refusal

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"dataroot": None, "pairs": None}, "as --dataroot DIR and --pairs FILE"),
            ({"precision": "fp8"}, "has no fp8 convolutions; use --precision fp32"),
            ({"backend": "onnxruntime-cuda"}, "onnxruntime-cuda has no int8"),
            ({"precision": "fp32", "range-method": "max"}, "go with --precision int8 or fp8"),
        ],
    )
    def test_options(self, refusal, options, message):
        assert message in refusal(**options)

    def test_fp8_on_an_older_gpu(self, refusal):
        if not importlib.util.find_spec("tensorrt_rtx"):
            lacking("tensorrt-rtx")
        assert "sm_89 or newer" in refusal(backend="tensorrt-rtx", precision="fp8", gpu="sm_86")

    def test_too_few_photos_however_often_they_are_listed(self, refusal, tmp_path):
        few = write_dataroot(tmp_path / "few", range(7))
        few["pairs"].write_text(
            "".join(f"{a}.png {b}.png\n" for a, b in product(range(7), range(7)))
        )
        assert "at least 8 pairs with no photo in common, and found 7" in refusal(**few)

    def test_folders_serve_as_well_as_a_data_set(self, refusal, photos):
        kinds = {"person": "img", "garment": "clothes", "mask": "edge"}
        folders = {option: photos["dataroot"] / f"test_{kind}" for option, kind in kinds.items()}
        assert "of 20 pairs, 10 calibrate" in refusal(dataroot=None, pairs=None, **folders)

    def test_unusable_photos_are_left_out_while_enough_remain(self, refusal, tmp_path):
        some = write_dataroot(tmp_path / "some", range(10))
        (tmp_path / "some" / "test_img" / "9.png").unlink()
        (tmp_path / "some" / "test_clothes" / "3.png").write_text("not a photo")
        printed = refusal(**some)
        assert all(words in printed for words in ("9.png", "3.png", "4 calibrate", "began"))
        (tmp_path / "some" / "test_edge" / "5.png").write_bytes(b"")
        assert "at least 8 pairs" in refusal(**some)
        for photo in (tmp_path / "some" / "test_img").iterdir():
            photo.write_text(photo.name)
        assert "none of the 10 pairs tried can be used" in refusal(**some)

    @pytest.mark.parametrize("suffix", ["ranges.json", "report.json", "sheet.png"])
    def test_somebody_elses_file_beside_the_bundle(self, refusal, tmp_path, suffix):
        (tmp_path / f"shop.{suffix}").write_text("{}")
        assert "is not an earlier" in refusal()
        assert (tmp_path / f"shop.{suffix}").read_text() == "{}"

    def test_ranges_that_are_not_ours_or_inside_the_bundle(self, refusal, photos, tmp_path):
        assert "is not an earlier" in refusal(ranges=photos["pairs"])
        assert "must be outside" in refusal(ranges=tmp_path / "shop" / "ranges.json")

    def test_stale_ranges(self, refusal, built, tmp_path):
        other = save_checkpoint(narrow_network(seed=1), tmp_path / "other")
        assert "another checkpoint" in refusal(other, ranges=Sidecars.beside(built).ranges)

    def test_edited_ranges_with_a_typo_are_not_written_over(self, refusal, built, tmp_path):
        edited = Sidecars.beside(built).ranges.read_text().replace("]", ",]", 1)
        (tmp_path / "shop.ranges.json").write_text(edited)
        assert "mend the file" in refusal()
        assert (tmp_path / "shop.ranges.json").read_text() == edited

    def test_stale_ranges_that_nobody_named_are_no_obstacle(self, refusal, built, tmp_path):
        shutil.copy(Sidecars.beside(built).ranges, tmp_path)
        printed = refusal(**write_dataroot(tmp_path / "others", range(30, 38)))
        assert "come from other photos; collecting them again" in printed
        assert "began" in printed


def test_held_out_pairs_share_no_photo_with_calibration(tmp_path):
    listed = dataroot_pairs(
        *[write_dataroot(tmp_path, range(12))[k] for k in ("dataroot", "pairs")]
    )
    shutil.copy(listed[0].person, listed[1].person)
    crossed = [Pair(a.person, b.garment, b.mask) for a, b in product(listed, listed)]
    prepare = PaddingPipeline(narrow_network().signature(SIZE), "aligned", None, {})
    photos = divide_photos(Photos(crossed, prepare), "int8")
    assert (len(photos.calibrating), len(photos.held_out)) == (5, 6)
    for name in ("person_pixels", "garment_pixels"):
        assert (
            len({p[name].tobytes() for p in [*photos.calibrating, *photos.held_out.values()]}) == 11
        )
    assert (
        divide_photos(Photos(crossed[::-1], prepare), "int8").held_out.keys()
        == photos.held_out.keys()
    )


@pytest.mark.parametrize(("seconds", "faster"), [(0.05, True), (0.099, False), (0.2, False)])
def test_a_bundle_that_is_no_faster_is_called_so(seconds, faster):
    def taking(time):
        return mock.Mock(timer=lambda *_: lambda: time, describe=lambda: {"device": "any"})

    speed = compare_speed(taking(seconds), taking(0.1), "fp32", {}, "picture")
    assert (speed.speedup, speed.faster) == (pytest.approx(0.1 / seconds), faster)


def test_ssim_and_iou():
    y, x = np.indices((32, 24))
    picture = np.stack([np.sin(x / 3), np.cos(y / 2), x * y / 400 - 1])
    assert ssim(picture, picture) == pytest.approx(1)
    # From scikit-image, with Gaussian weights and population covariances.
    assert ssim(picture, np.round(picture * 2) / 2) == pytest.approx(0.7531058, abs=1e-6)
    assert mask_iou([0.9, 0.6, 0.4, 0], [1, 0, 1, 0]) == pytest.approx(1 / 3)
    assert mask_iou([0], [0]) == 1
