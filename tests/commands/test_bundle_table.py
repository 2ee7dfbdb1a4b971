"""`metafit-bench` on several bundles, and against real photos."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
from drawn_photos import scene, shirt, shirt_mask
from overflowing import FLAT, overflowing
from PIL import Image
from support import lacking

from metafit import TryOn
from metafit.bench import table
from metafit.bench.footprint import RunOptions, peak_bytes
from metafit.bench.table import Estimate, row_names
from metafit.bundle.measures import mask_iou, ssim
from metafit.cli.bench import main
from metafit.evaluation.quality import _overlap
from metafit.machine import peak_memory_bytes

STORED = Path(__file__).parents[1] / "runtime"
FP32, INT8 = STORED / "format_2/bundle", STORED / "format_2_int8/bundle"
SIZE = (64, 64)
WORN = np.asarray(shirt_mask().resize(SIZE)) > 127


def write_pairs(folder, photos):
    """Lay out people, garments, masks and labels as VITON does; return the command's options."""
    for number, pictures in enumerate(photos):
        for kind, end, picture in zip(
            ("img", "clothes", "edge", "parse"), "0110", pictures, strict=True
        ):
            (folder / f"test_{kind}").mkdir(parents=True, exist_ok=True)
            picture.save(folder / f"test_{kind}/{number}_{end}.png")
    (folder / "pairs.txt").write_text("".join(f"{n}_0.png {n}_1.png\n" for n in range(len(photos))))
    return [f"--dataroot={folder}", f"--pairs={folder / 'pairs.txt'}"]


@pytest.fixture
def photos(tmp_path):
    rest = shirt().resize(SIZE), Image.fromarray(WORN), Image.fromarray(WORN * np.uint8(5))
    return write_pairs(tmp_path, [(scene(seed, SIZE), *rest) for seed in range(10)])


@pytest.fixture
def bench(capsys, monkeypatch):
    """Run the command without its child processes, and give its report."""
    monkeypatch.setattr(table, "peak_bytes", lambda *_: (10**8, None))

    def bench(*arguments, status=0):
        assert main([*map(str, arguments), "--runs=2", "--threads=1", "--json=-"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return bench


def test_the_delivered_pictures_are_scored_pair_by_pair(bench, photos, tmp_path):
    report = bench("--engine", FP32, "--engine", INT8, *photos, "--no-lpips")
    expected = []
    for bundle in (FP32, INT8):
        with TryOn.load(bundle, threads=1) as model:
            for number in range(10):
                names = f"img/{number}_0", f"clothes/{number}_1", f"edge/{number}_1"
                files = [tmp_path / f"test_{name}.png" for name in names]
                made, real = (np.asarray(x) / 255 for x in (model(*files), Image.open(files[0])))
                psnr = -10 * np.log10(np.mean((made - real) ** 2))
                likeness = ssim(*(x.transpose(2, 0, 1) * 2 - 1 for x in (made, real)))
                expected.append(
                    (psnr, likeness, mask_iou(model.trace(*files).warped_mask[0], WORN))
                )
    by_measure = np.reshape(expected, (2, 10, 3)).transpose(2, 0, 1)
    first, second = report["rows"]
    for key, (ours, theirs) in zip(("psnr_db", "ssim", "iou"), by_measure, strict=True):
        assert first["quality"][key] == pytest.approx(ours.mean())
        assert [pair[key][1] for pair in report["pairs"]] == pytest.approx(theirs)
        interval = scipy.stats.ttest_rel(theirs, ours).confidence_interval()
        _, *ends = second["difference"][key].values()
        assert ends == pytest.approx(list(interval), abs=1e-6)
    assert [row["setting"]["precision"] for row in report["rows"]] == ["fp32", "int8"]
    assert first["size_bytes"] == sum(f.stat().st_size for f in FP32.glob("*.[on][np]*"))
    assert report["notes"] == report["left_out"] == []


def test_a_pair_that_fails_anywhere_is_left_out_everywhere(bench, photos, tmp_path):
    faulty = overflowing(FP32, tmp_path / "faulty", "person", 0)
    FLAT.resize(SIZE).save(tmp_path / "test_img/0_0.png")
    (tmp_path / "test_clothes/1_1.png").write_text("damaged")
    (tmp_path / "test_img/2_0.png").unlink()
    (tmp_path / "test_parse/3_0.png").write_text("damaged")
    with (tmp_path / "pairs.txt").open("a") as pairs:
        pairs.write("4_0.png 5_1.png\n")
    report = bench("--engine", FP32, faulty, *photos, "--no-lpips")
    left_out = {Path(pair["person"]).name[0]: pair["bundles"] for pair in report["left_out"]}
    assert left_out == {"0": ["faulty"], "1": [], "2": [], "4": []}
    assert ["iou" in pair for pair in report["pairs"]] == [False, *[True] * 6]
    first, second = report["rows"]
    assert first["quality"] == pytest.approx(second["quality"], abs=1e-3)
    assert (first["failed_pairs"], second["failed_pairs"]) == (0, 1)
    assert report["notes"] == [
        "IoU is over the 6 pairs with usable labels.",
        "faulty failed on 1 pair that another could do.",
    ]


def test_other_peoples_garments_are_not_scored_in_silence(bench, photos, tmp_path):
    (pairs := tmp_path / "pairs.txt").write_text("0_0.png 1_1.png\n1_0.png 0_1.png\n")
    assert "0_0.png does not wear 1_1.png" in bench("--engine", FP32, *photos, status=1)
    (tmp_path / "test_img/0_0.png").rename(tmp_path / "test_img/anna.png")
    pairs.write_text("anna.png 1_1.png\n")
    folders = {"person": "img", "garment": "clothes", "mask": "edge"}
    options = [f"--{option}={tmp_path}/test_{kind}" for option, kind in folders.items()]
    report = bench("--engine", FP32, FP32, *options, photos[1], "--no-lpips")
    assert "do not show whether the person wears" in report["notes"][0]
    assert report["rows"][1]["difference"]["ssim"] == {"mean": 0, "low": None, "high": None}


def test_bundles_of_other_sizes_are_timed_together_but_not_scored(bench, photos, build):
    bundle = build("pfafn", backend="onnxruntime", max_batch=3)
    rows = bench("--engine", FP32, bundle)["rows"]
    assert [row["setting"]["size"] for row in rows] == ["64x64", "96x64"]
    assert [row["latency"]["runs"] for row in rows] == [2, 2]
    refusal = bench("--engine", FP32, bundle, *photos, "--no-lpips", status=1)
    assert "differently (64x64 and 96x64)" in refusal


@pytest.mark.parametrize("missing", ["library", pytest.param("weights", marks=pytest.mark.slow)])
def test_the_other_columns_come_without_lpips(bench, photos, missing, monkeypatch):
    if missing == "library":
        monkeypatch.setitem(sys.modules, "metafit.evaluation.perceptual", None)
    else:
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_download", mock.Mock(side_effect=OSError("no hub"))
        )
    report = bench("--engine", FP32, *photos)
    assert list(report["rows"][0]["quality"]) == ["psnr_db", "ssim", "iou"]
    [note] = report["notes"]
    assert ("bench extra" if missing == "library" else "no hub") in note


@pytest.mark.slow
def test_names_stay_text_in_every_output(photos, tmp_path, capsys):
    name = "$\\x$ <b>--> é衬\x1b"
    odd = shutil.copytree(INT8, tmp_path / name)
    endings = {"json": "json", "chart": "svg", "sheet": "png"}
    files = {kind: tmp_path / f"{kind}.{end}" for kind, end in endings.items()}
    outputs = [f"--{kind}={file}" for kind, file in files.items()]
    command = [f"--engine={FP32}", f"--engine={odd}", *photos, "--runs=2", "--no-lpips", *outputs]
    assert main(command) == 0
    heading, first, second, differences = capsys.readouterr().out.splitlines()[2:6]
    assert heading.split()[:2] + first.split()[:2] == ["bundle", "precision", "bundle", "fp32"]
    assert second.startswith(name.replace("\x1b", "\\x1b"))
    assert differences.count("±") == 4
    assert json.loads(files["json"].read_text())["rows"][1]["name"] == name
    assert not [x for x in ElementTree.parse(files["chart"]).iter() if x.tag.endswith("}b")]
    assert Image.open(files["sheet"]).size == (4 + 6 * 68, 22 + 8 * 68)

    assert main([*command, f"--sheet={tmp_path}/test_img/0_0.png"]) == 1
    assert "is not an earlier sheet" in capsys.readouterr().err


def test_a_bundles_memory_is_not_this_processs():
    ballast = np.ones(4 * 10**8, np.uint8)
    host, device = peak_bytes(FP32, RunOptions(threads=1))
    assert 10**7 < host < ballast.nbytes < peak_memory_bytes()
    assert device is None


def test_rows_have_short_and_distinct_names():
    def names(*paths):
        return row_names([*map(Path, paths)])

    assert names("out/a", "b/") == ["a", "b"]
    assert names("x/may/b", "x/june/b", "x/may/b") == ["may/b", "june/b", "may/b (2)"]
    assert names("a", "a (2)", "a") == ["a", "a (2)", "a (3)"]


def test_ratios_have_a_geometric_mean():
    assert Estimate.of([0.5, 2], logarithms=True).mean == pytest.approx(1)


def test_the_warped_mask_is_carried_to_where_the_frame_lies_in_the_photo():
    mask, worn = np.zeros((1, 40, 30), np.float32), np.zeros((200, 100), np.uint8)
    mask[:, 10:30, 10:20], worn[70:110, 10:30] = 1, 255
    trace = SimpleNamespace(warped_mask=mask, frame=(-10, 50, 60, 80), picture=worn)
    assert _overlap(trace, Image.fromarray(worn).resize((50, 100), 0), "auto") > 0.99


@pytest.fixture(scope="module")
def lpips():
    from metafit.evaluation.perceptual import Lpips

    try:
        return Lpips()
    except OSError:
        lacking("VGG's weights from Hugging Face")


@pytest.mark.slow
def test_lpips_is_the_published_measure(lpips):
    y, x = np.indices((64, 48))
    photo = np.dstack([x * 5, y * 4, x * y % 256]).astype(np.uint8)
    pictures = [photo, photo // 32 * 32, np.roll(photo, 3, 1), 255 - photo]
    # From TorchMetrics' public function and the authors' lpips 0.1.4, both on torchvision's VGG.
    expected = pytest.approx([0, 0.083535, 0.271483, 0.695908], abs=1e-4)
    assert lpips(pictures, photo) == expected
    assert [lpips([picture], photo)[0] for picture in pictures] == expected


@pytest.mark.slow
def test_a_planted_fault_ranks_last_on_every_measure(bench, lpips, tmp_path):
    import safetensors.torch

    from metafit.building.build import build_bundle
    from metafit.building.options import BuildOptions
    from metafit.models.lite import BUILT_IN
    from tools.drawing.sample import draw_sample

    weights = safetensors.torch.load_file(BUILT_IN)
    weights["heads.4.offset.bias"] += 4  # The garment lands 8 pixels up and to the left.
    safetensors.torch.save_file(weights, planted := tmp_path / "planted.safetensors")
    for name, checkpoint in (("sound", ()), ("faulty", (planted,))):
        options = {"backend": "onnxruntime", "size": (256, 192), "corners": "aligned"}
        build_bundle(BuildOptions(tmp_path / name, checkpoint, **options))
    samples = (draw_sample(0, 8, number) for number in range(6))
    drawn = [(x.target, x.garment, x.mask, (x.worn > 127) * np.uint8(5)) for x in samples]
    photos = write_pairs(tmp_path, [[*map(Image.fromarray, each)] for each in drawn])

    sound, faulty = bench("--engine", tmp_path / "sound", tmp_path / "faulty", *photos)["rows"]
    assert sound["quality"]["iou"] > 0.8
    assert faulty["difference"].pop("lpips")["low"] > 0
    assert [key for key, x in faulty["difference"].items() if x["high"] < 0] == [
        "psnr_db",
        "ssim",
        "iou",
    ]
