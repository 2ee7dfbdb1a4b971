import csv
import itertools
import logging
import os
import signal
import sys
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
from drawn_photos import scene, shirt_mask
from PIL import Image
from shop import FOLDERS, inodes, pictures, stock

from metafit.batch import render
from metafit.batch.outputs import Outputs
from metafit.batch.run import local_renderer, run_batch
from metafit.datasets.pairs import Pairs, crossed_pairs
from metafit.errors import AccuracyError
from metafit.images import garment_pixels, person_pixels
from metafit.pipelines.tops.pipeline import TopPipeline

ONE = ["--person", "test_img/p0.jpg", "--garment", "test_clothes/g0.jpg"]
OUT = Path("out")


@pytest.fixture
def run(metafit_run, tmp_path):
    stock(tmp_path, people=3, garments=2)
    return metafit_run


def expected(model, person, garment, masked=True):
    mask = f"test_edge/{garment}.png" if masked else None
    return model(f"test_img/{person}.jpg", f"test_clothes/{garment}.jpg", mask).tobytes()


def test_one_pair_with_its_sheet_and_stages(run, model):
    assert run(*ONE, "-o", "new/me.png", "--sheet", "--save-stages", "stages") == 0
    result = Image.open("new/me.png")
    assert result.tobytes() == expected(model, "p0", "g0", masked=False)
    assert set(pictures(Path("stages"))) == {f"{stage}.png" for stage in TopPipeline.stage_names}
    page = np.asarray(Image.open("new/me_sheet.png"))
    assert (page[-4 - result.height : -4, -4 - result.width : -4] == np.asarray(result)).all()
    for sheet in ("new/me_sheet.png", "s.webp", "s.webp", "s.jpg", "s.jpg"):  # replacing its own
        assert run(*ONE, "-o", "me.jpg", "--sheet", sheet, "--save-stages", "stages") == 0
    assert Image.open("me.jpg").format == "JPEG"


def test_folders_and_a_pairs_file_give_the_models_own_pictures(run, model):
    pairs = [(f"p{person}", f"g{garment}") for person in range(3) for garment in range(2)]
    Path("pairs.txt").write_text("".join(f"{p}.jpg {g}.jpg\n" for p, g in pairs * 2))
    assert run(*FOLDERS, "-o", "out") == 0
    assert run("--dataroot", ".", "--pairs", "pairs.txt", "-o", "listed") == 0
    wanted = {f"{p}__{g}.png": expected(model, p, g) for p, g in pairs}
    assert len(set(wanted.values())) == 6
    assert run(*FOLDERS, "--pairs", "pairs.txt", "-o", "both") == 0
    assert pictures(OUT) == pictures(Path("listed")) == pictures(Path("both")) == wanted


def test_a_row_that_is_no_top_fails_alone_even_with_a_mask(run, capsys):
    Path("pairs.txt").write_text("p0.jpg g0.jpg upper\np1.jpg g0.jpg lower\np2.jpg g1.jpg dresses")
    for pairs in ("pairs.txt", "out/metafit-failures.csv"):
        assert run("--dataroot", ".", "--pairs", pairs, "-o", "out") == 1
        assert list(pictures(OUT)) == ["p0__g0.png"]
        assert capsys.readouterr().err.count("not_a_top") == 2


def test_the_sheet_of_folders_is_a_grid_with_masks(run, monkeypatch):
    monkeypatch.setattr("metafit.batch.sheet_pages._GRID_SIDE", 2)
    Path("test_img/p1.jpg").write_bytes(b"")
    assert run(*FOLDERS, "-o", "out", "--sheet") == 1
    width, height = Image.open("out/p0__g0.png").size

    def cell(page, row, column):
        x, y = 4 + column * (width + 4), 22 + row * (height + 4)
        return np.asarray(Image.open(OUT / page).crop((x, y, x + width, y + height)))

    for number in range(2):
        garment = f"test_clothes/g{number}.jpg", f"test_edge/g{number}.png"
        photo, mask = garment_pixels(*garment, (height, width))
        for page, person in (("sheet.png", "p0"), ("sheet-2.png", "p2")):
            made = Image.open(f"out/{person}__g{number}.png")
            for row, wanted in enumerate([photo, mask, np.asarray(made)]):
                assert (cell(page, row, 1 + number) == wanted).all()
            assert (
                cell(page, 2, 0) == person_pixels(f"test_img/{person}.jpg", (height, width))
            ).all()
    assert 240 < cell("sheet.png", 3, 1).mean() < 255  # just the word "failed"


def test_a_bad_photo_costs_only_its_own_pairs(run, capsys):
    Path("test_img/p1.jpg").write_bytes(b"")
    Path("test_img/p3.jpg").write_bytes(b"")
    assert run(*FOLDERS, "-o", "out", "--sheet", "sheet.png") == 1
    assert set(pictures(OUT)) == {f"p{p}__g{g}.png" for p in (0, 2) for g in (0, 1)}
    errors = capsys.readouterr().err
    assert "failed (2 pairs): person photo test_img/p3.jpg: the file is empty" in errors
    listed = list(csv.DictReader((OUT / "metafit-failures.csv").read_text().splitlines()))
    assert [Path(row["person"]).stem for row in listed] == ["p1", "p1", "p3", "p3"]
    assert listed[0]["error"] == "person photo p1.jpg: the file is empty"

    scene(1).save("test_img/p1.jpg")
    Path("test_img/p3.jpg").unlink()
    assert run(*FOLDERS, "-o", "out") == 0
    assert len(list(OUT.glob("[!.]*"))) == 6


def test_resuming_renders_exactly_what_changed(run, build):
    def renewed(*options):
        before = inodes(OUT)
        assert run(*FOLDERS, "-o", "out", *options) == 0
        return {name[:-4] for name, inode in inodes(OUT).items() if before.get(name) != inode}

    everything = renewed()
    assert len(everything) == 6
    os.utime("test_img/p0.jpg")
    assert renewed() == set()
    scene(9).save("test_img/p0.jpg")
    assert renewed() == {"p0__g0", "p0__g1"}
    shirt_mask().rotate(5).save("test_edge/g1.png")
    assert renewed() == {"p0__g1", "p1__g1", "p2__g1"}
    os.truncate(OUT / "p1__g0.png", 500)
    assert renewed() == {"p1__g0"}
    options = []
    for more in (["--fit", "crop"], ["--engine", str(build("pfafn-lite"))], ["--save-stages", "s"]):
        options += more
        assert renewed(*options) == everything
    assert renewed(*options) == set()
    assert renewed(*options, "--force") == everything


def test_a_result_whose_photo_went_bad_is_set_aside(run):
    run(*FOLDERS, "-o", "out")
    Path("test_clothes/g0.jpg").write_text("no photo")
    assert run(*FOLDERS, "-o", "out") == 1
    assert {path.name for path in OUT.glob("p0*")} == {"p0__g0.png.stale", "p0__g1.png"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([*ONE, "-o", "test_img/p0.jpg"], "would overwrite the input"),
        ([*ONE, "-o", "new/../test_img/p0.jpg"], "would overwrite the input"),
        ([*ONE, "-o", "linked/p0.jpg"], "would overwrite the input"),
        ([*ONE, "-o", "soft.jpg"], "would overwrite the input"),
        ([*ONE, "-o", "hard.jpg"], "would overwrite the input"),
        ([*ONE, "-o", "a.png", "--sheet", "test_clothes/g0.jpg"], "would overwrite the input"),
        ([*ONE, "--mask", "mask.png", "-o", "a.png", "--save-stages", "."], "would overwrite"),
        (["--dataroot", ".", "--pairs", "pairs.txt", "-o", "linked"], "would overwrite"),
        ([*FOLDERS, "-o", "out", "--save-stages", "s", "--sheet", "s/p0__g0/flow.png"], "a result"),
        ([*ONE, "-o", "a.png", "--save-stages", "."], "mask.png exists and is not an earlier"),
        ([*ONE, "-o", "a.png", "--sheet", "mask.png"], "is not an earlier sheet"),
        ([*FOLDERS, "-o", "out", "--sheet", "mask.png"], "is not an earlier sheet"),
        ([*ONE, "--pairs", "pairs.txt", "-o", "out"], "--person takes a folder"),
        ([*FOLDERS, "-o", "linked"], "is an input"),
        ([*FOLDERS, "-o", "out", "--sheet", "test_clothes/all.png"], "is an input"),
        ([*ONE, "-o", "a.png", "--sheet", "./A.png"], "share the name"),
        ([*ONE, "-o", "s/flow.png", "--save-stages", "s"], "share the name"),
        ([*FOLDERS, "-o", "out", "--sheet", "out/p0__g0.png"], "a result would"),
        ([*FOLDERS, "-o", "all.png"], "give -o a folder"),
        ([*FOLDERS, "-o", "pairs.txt"], "is a file"),
        ([*ONE, "-o", "a.txt"], "end its name with"),
        ([*ONE, "--mask", "absent.png", "-o", "a.png"], "mask absent.png: No such file"),
        (["--person", "absent", "--garment", "test_clothes", "-o", "out"], "absent"),
    ],
)
def test_refusals_leave_every_file_as_it_was(run, options, message, capsys):
    Path("linked").symlink_to("test_img")
    Path("soft.jpg").symlink_to("test_img/p0.jpg")
    Path("hard.jpg").hardlink_to("test_img/p0.jpg")
    shirt_mask().save("mask.png")
    scene().save("test_img/p0__g0.png")
    Path("pairs.txt").write_text("p0.jpg g0.jpg\np0__g0.png g1.jpg")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = files()
    assert run(*options) == 1
    assert message in capsys.readouterr().err
    assert files() == before


@pytest.fixture
def _ctrl_c_works():
    """A shell's background jobs start with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_ctrl_c_works")
def test_ctrl_c_leaves_whole_pictures_and_the_next_run_finishes(run, monkeypatch):
    for number in range(3, 60):
        scene(number).save(f"test_img/p{number}.jpg")

    with monkeypatch.context() as patch:
        interrupt = nullcontext(lambda: signal.raise_signal(signal.SIGINT))
        patch.setattr("metafit.batch.run.counting", lambda *_: interrupt)
        assert run(*FOLDERS, "-o", "out") == 130
    done = inodes(OUT)
    assert not list(OUT.glob("*.partial"))
    assert 0 < len(done) == len(list(OUT.glob("[!.]*"))) < 120
    assert run(*FOLDERS, "-o", "out", "--sheet", "sheets/all.jpg") == 0
    assert len(inodes(OUT)) == 120
    assert done.items() < inodes(OUT).items()
    assert len(list(Path("sheets").iterdir())) == 8  # 60 people, 8 to a page


def test_each_photo_is_decoded_and_encoded_once_and_few_are_held(tmp_path, model, monkeypatch):
    stock(tmp_path, people=100, garments=2)
    monkeypatch.setattr(render, "_LOOK_AHEAD", 8)
    monkeypatch.setattr(render, "DECODED_PHOTOS", 16)
    run, prepare = model.session.run, model.prepare_person
    decoded, held, alive = [], [], weakref.WeakSet()

    def counting(pairs, outputs, **options):
        results = run(pairs, outputs, **options)
        alive.update([*itertools.chain(*pairs), *model.encodings.values()])
        held.append(len(alive))
        return results

    model.encodings.clear()
    misses = model.encodings.misses
    monkeypatch.setattr(model.session, "run", counting)
    monkeypatch.setattr(model, "prepare_person", lambda path: decoded.append(path) or prepare(path))
    pairs = crossed_pairs(tmp_path / "test_img", tmp_path / "test_clothes")
    report = run_batch(local_renderer(model), pairs, Outputs(tmp_path / "out"))
    assert (report.written, len(decoded), model.encodings.misses - misses) == (200, 100, 102)
    assert max(held) < 30


def test_batches_give_each_pair_its_own_picture_around_a_failure(run, build):
    Path("test_img/p1.jpg").write_bytes(b"")
    run(*FOLDERS, "-o", "out")
    assert run(*FOLDERS, "-o", "four", "--engine", str(build(max_batch=4))) == 1
    alone, batched = pictures(OUT), pictures(Path("four"))
    assert alone.keys() == batched.keys()
    for name in alone:
        a, b = (np.frombuffer(run[name], np.uint8).astype(int) for run in (alone, batched))
        assert abs(a - b).max() <= 1


def test_a_pair_that_the_network_fails_on_fails_alone(run, build, load, monkeypatch):
    engine = build(max_batch=4)
    spoiled = load(engine, "pad").prepare_person("test_img/p1.jpg").key

    def failing(pipeline, photos, picture):
        if photos[0].key == spoiled:
            raise AccuracyError("the result is not a number")

    monkeypatch.setattr(TopPipeline, "check", failing)
    assert run(*FOLDERS, "-o", "out", "--engine", str(engine)) == 1
    assert set(pictures(OUT)) == {f"p{p}__g{g}.png" for p in (0, 2) for g in (0, 1)}
    assert (OUT / "metafit-failures.csv").read_text().count("not a number") == 2


def test_a_cross_product_is_not_listed(tmp_path, model, monkeypatch):
    stock(tmp_path, people=1, garments=1)
    photos = [tmp_path / f"test_img/p{number}.jpg" for number in range(3000)]
    pairs = Pairs(photos, [(photo, None) for photo in photos])
    made, pair = itertools.count(), Pairs.pair

    def counted(*arguments):
        assert next(made) < 1000
        return pair(*arguments)

    monkeypatch.setattr(Pairs, "pair", counted)
    monkeypatch.setattr("metafit.batch.run.counting", lambda *_: nullcontext(sys.exit))
    outputs = Outputs(tmp_path / "out", sheet=tmp_path / "sheet.png")
    outputs.check(pairs)
    with pytest.raises(SystemExit):
        run_batch(local_renderer(model), pairs, outputs)


@pytest.mark.parametrize("name", ["a\x1b[2Jb", "a\nb", "a\rb", "a\x9bb", "a\u202eb", "a\udcffb"])
def test_names_reach_the_terminal_spelled_out(run, name, capsys, monkeypatch):
    # pytest-xdist cannot send on a captured record that is not UTF-8.
    monkeypatch.setattr(logging.getLogger("metafit"), "propagate", False)
    Path(f"test_img/{name}.jpg").write_text("no photo")
    Path("test_clothes").rename(name)
    shirt_mask().save(f"{name}/g0_mask.png")
    for options in (
        ["--person", "test_img", "--garment", name, "-o", f"out{name}"],
        ["--person", f"test_img/{name}.jpg", *ONE[2:3], f"{name}/g0.jpg", "-o", "a.png"],
        ["--dataroot", name, "--pairs", "pairs.txt", "-o", "out"],
        [*FOLDERS, "-o", "out", name],
    ):
        with suppress(SystemExit):
            run(*options)
        shown = "".join(capsys.readouterr())
        assert ascii(name)[1:-1] in shown
        assert name not in shown


@pytest.mark.parametrize(("name", "suffix"), [("jpeg", ".jpg"), ("webp", ".webp")])
def test_a_batch_in_a_lossy_format_resumes(run, name, suffix, capsys):
    def summary():
        assert run(*FOLDERS, "-o", "out", "--format", name) == 0
        return capsys.readouterr().out

    summary()
    first, *others = sorted(Path("out").glob(f"*{suffix}"))
    assert Image.open(first).format == name.upper()
    assert f"wrote 0 pictures to out, kept {1 + len(others)}" in summary()
    whole = first.read_bytes()
    first.write_bytes(whole[:-400] + bytes(100) + whole[-300:])
    assert f"wrote 1 picture to out, kept {len(others)}" in summary()
    assert run(*FOLDERS, "-o", "out") == 0
    assert len(list(Path("out").glob(f"*{suffix}"))) == len(list(Path("out").glob("*.png")))
