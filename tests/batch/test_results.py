"""What many runs make of one folder. The network is a stand-in whose pictures show their photos."""

import csv
import os
import random
import shutil
import weakref
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from shop import inodes, pictures

from metafit import TryOn
from metafit.batch.stamps import Stamp, read_stamp, stamped
from metafit.bundle import Bundle
from metafit.cli.run import main
from metafit.errors import InputError
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.settings import Settings

FIRST_BUNDLE = Path(__file__).parents[1] / "runtime/format_1"
RELEASED = Path(__file__).parent / "release_0_2"  # commit 11b38e8 wrote out/, with that bundle
OUT = Path("out")


def paint(path, shade):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(path, "PNG")


def shade(file):
    return Image.open(file).convert("L").getpixel((0, 0))


def shown(pattern="*.png"):
    """The shades of the person and the garment in each result."""
    return {path.stem: Image.open(path).getpixel((0, 0))[:2] for path in OUT.glob(pattern)}


def prepared(role, file):
    if not file.getvalue():
        raise InputError(f"{role} photo {file.name}: the file is empty")
    return Prepared({"shade": np.uint8(shade(file))}, role, None)


@pytest.fixture
def model():
    return SimpleNamespace(
        bundle=Bundle.open(FIRST_BUNDLE),
        settings=Settings("pad", mode="upper"),
        pipeline=SimpleNamespace(is_heavy=False),
        encodings=SimpleNamespace(),
        max_batch=2,
        concurrency=1,
        prepare_person=lambda file: prepared("person", file),
        prepare_garment=lambda file, mask=None, mode=None: prepared("garment", file),
    )


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    def batch(pairs):
        colours = ([p.tensors["shade"], g.tensors["shade"], 0] for p, g in pairs)
        return [np.full((8, 8, 3), colour, np.uint8) for colour in colours]

    def run(person, garment, *options):
        return main(
            [
                f"--engine={FIRST_BUNDLE}",
                "--person",
                person,
                "--garment",
                garment,
                "-o",
                "out/",
                *options,
            ]
        )

    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("metafit.cli.run.load_model", lambda *_: nullcontext(model))
    model.start = lambda pairs: [picture.copy for picture in batch(pairs)]
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return run


def move_project():
    os.chdir(Path.cwd().rename(f"{Path.cwd()}+"))


@pytest.mark.parametrize("seed", range(10))
def test_no_history_loses_a_picture_or_reports_a_wrong_one_as_current(run, seed, monkeypatch):
    draw, shades = random.Random(seed), count(1)
    people, garments = ["june", "july"], ["tops", "sale"]
    names = ["a.png", "a.jpg", "A.png", "b.png", "c.png", "a__b.png", "b__c.png"]
    reported = {}  # the picture that the last run gave for each pair, as it would put it on a sheet
    monkeypatch.setattr(
        "metafit.batch.run.write_sheets",
        lambda pairs, result_of, *_: reported.update(
            (p, result_of(p)) for p in pairs if result_of(p)
        ),
    )

    def photos(*folders):
        return sorted(path for folder in folders for path in Path(folder).iterdir())

    for folder in people + garments:
        for name in draw.sample(names, 2):
            paint(f"{folder}/{name}", next(shades))
    ever_rendered = set()
    for step in range(40):
        side = draw.choice([people, garments])
        photo = draw.choice(photos(*side))
        other = photo.with_name(draw.choice(names))
        action = draw.choice(["run", "run", "run", "edit", "add", "rename", "move", "refile"])
        if action in ("edit", "add"):
            paint(photo if action == "edit" else other, next(shades))
        elif action == "rename":  # or swap
            held = photo.rename("held")
            if other.exists():
                other.rename(photo)
            held.rename(other)
        elif action == "move":
            move_project()
        elif action == "refile":
            side[0] = str(Path(side[0]).rename(f"folder{step}"))
        else:
            chosen = [
                draw.choice([*sorted(each), str(photos(*each)[0])]) for each in (people, garments)
            ]
            ps, gs = (photos(at) if Path(at).is_dir() else [Path(at)] for at in chosen)
            wanted = {(p, g, None, None): (shade(p), shade(g)) for p in ps for g in gs}
            ever_rendered |= set(wanted.values())
            files = []
            for _ in range(2):  # The second run has nothing to do, though the project has moved.
                reported.clear()
                assert run(*chosen, "--sheet") == 0
                results = shown()
                assert {pair: results[path.stem] for pair, path in reported.items()} == wanted
                assert {*results.values(), *shown("*.stale").values()} == ever_rendered
                files.append(inodes(OUT))
                move_project()
            assert files[0] == files[1]


def test_photos_of_one_name_keep_a_result_each(run, capsys):
    paint("june/IMG.png", 1), paint("july/IMG.png", 2), paint("tops/tee.png", 3)
    run("june", "tops")
    run("july", "tops")
    assert "1 result got a suffix, as in IMG__tee-" in capsys.readouterr().err
    [tagged] = set(shown()) - {"IMG__tee"}
    assert shown() == {"IMG__tee": (1, 3), tagged: (2, 3)}
    before = inodes(OUT)
    move_project()
    run("july", "tops")
    assert inodes(OUT) == before
    shutil.rmtree("june")  # a photo that is merely gone leaves its picture true
    paint("july/IMG.png", 4)
    run("july", "tops")
    assert shown()["IMG__tee"] == (1, 3)
    assert sorted(shown().values()) == [(1, 3), (2, 3), (4, 3)]
    for path in OUT.iterdir():
        assert not any(name in path.read_bytes() for name in (b"july", b"june", b"IMG", b"tee"))


def test_an_edited_photos_result_keeps_its_name(run, capsys):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    run("june", "tops")
    paint("june/a.png", 2)
    move_project()
    run("june", "tops")
    assert (shown(), shown("*.stale")) == ({"a__tee": (2, 3)}, {"a__tee.png": (1, 3)})
    assert "1 earlier file, renamed *.stale" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["version", "fit", "max_side"])
def test_another_version_or_option_replaces_the_picture(run, model, monkeypatch, change):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    run("june", "tops")
    before = inodes(OUT)
    if change == "version":
        monkeypatch.setattr("metafit.batch.stamps.__version__", "99")
    else:
        model.settings = replace(model.settings, **{change: "crop" if change == "fit" else 999})
    run("june", "tops")
    assert inodes(OUT) != before
    assert list(OUT.iterdir()) == [OUT / "a__tee.png"]


def test_customers_who_come_through_one_pipe_get_a_picture_each(run, capsys):
    paint("tops/tee.png", 3), paint("tops/vest.png", 4)
    os.close(number := os.open(os.devnull, os.O_RDONLY))
    for customer, written in [(1, 2), (2, 2), (1, 0), (2, 0)]:
        paint("customer.png", customer)
        out, into = os.pipe()
        os.write(into, Path("customer.png").read_bytes())
        os.close(into)
        assert out == number
        assert run(f"/dev/fd/{out}", "tops", "--sheet", "sheet.png") == 0
        os.close(out)
        assert f"wrote {written} pictures" in capsys.readouterr().out
    assert sorted(shown().values()) == [(1, 3), (1, 4), (2, 3), (2, 4)]
    assert shown()[f"{number}__tee"] == (1, 3)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
def test_a_picture_with_any_byte_changed_or_missing_has_no_stamp(tmp_path, suffix):
    stamp, file = Stamp("a" * 32, "b" * 32), tmp_path / "picture"
    whole = stamped(Image.effect_mandelbrot((8, 8), (-2, -1, 1, 1), 9), suffix, stamp)
    file.write_bytes(whole)
    assert read_stamp(file) == stamp
    Image.open(file).verify()  # a PNG's own checksums
    assert Image.open(file).load()
    for at, byte in enumerate(whole):
        for damaged in (whole[:at], whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            assert read_stamp(file) is None


def test_results_that_move_alone_are_kept(run, capsys):
    paint("june/a.png", 1), paint("june/a.jpg", 2), paint("tops/tee.png", 3)
    run("june", "tops")
    before = shown()
    Path("work").mkdir()
    OUT.rename("work/out")
    os.chdir("work")
    run("../june", "../tops")
    assert "wrote 0 pictures" in capsys.readouterr().out
    assert shown() == before


def test_long_and_lookalike_names_get_a_file_each(run):
    names = ["a", "A", "a__a", "é", "e\u0301", "é" * 120, "é" * 121, "\udcff"]
    for number, name in enumerate(names):
        paint(f"all/{name}.png", number)
    assert run("all", "all") == 0
    assert len({name.casefold() for name in shown()}) == len(set(shown().values())) == 64
    before = inodes(OUT)
    assert run("all", "all") == 0
    assert inodes(OUT) == before


def test_masks_that_are_compared_keep_a_result_each(run):
    for number, name in enumerate(["june/a", "tops/tee", "masks/x", "masks/y"]):
        paint(f"{name}.png", number)
    Path("pairs").write_text("person,garment,mask\na.png,tee.png,x.png\na.png,tee.png,y.png")
    run("june", "tops", "--mask", "masks", "--pairs", "pairs")
    before = inodes(OUT)
    paint("masks/y.png", 9)
    move_project()
    run("june", "tops", "--mask", "masks", "--pairs", "pairs")
    assert len(before) == 2
    assert len(inodes(OUT).items() - before.items()) == 1


def test_a_stamp_is_of_the_bytes_that_were_decoded(run, model):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    prepare = model.prepare_person
    model.prepare_person = lambda file: paint("june/a.png", 200) or prepare(file)
    run("june", "tops")
    assert shown() == {"a__tee": (1, 3)}
    run("june", "tops")
    assert shown() == {"a__tee": (200, 3)}


def test_a_name_that_another_run_takes_meanwhile_is_left_to_it(run, model):
    paint("june/a.png", 1), paint("july/a.png", 2), paint("tops/tee.png", 3)
    run("june", "tops")
    theirs, prepare = (OUT / "a__tee.png").rename("held"), model.prepare_person
    model.prepare_person = lambda file: theirs.rename(OUT / "a__tee.png") and prepare(file)
    assert run("july", "tops") == 0
    assert shown()["a__tee"] == (1, 3)
    assert sorted(shown().values()) == [(1, 3), (2, 3)]


def test_old_sheets_do_not_pass_for_new_ones(run):
    def sheets():
        return {path.name for path in OUT.glob("sheet*")}

    for number in range(9):
        paint(f"june/{number}.png", number)
    paint("tops/tee.png", 99)
    run("june", "tops", "--sheet")
    run("june", "tops")
    assert sheets() == {"sheet.png", "sheet-2.png"}
    Path("june/0.png").unlink()
    run("june", "tops", "--sheet")
    assert sheets() == {"sheet.png", "sheet-2.png.stale"}
    paint("june/0.png", 0), paint("out/sheet-2.png", 7)  # the user's own
    assert run("june", "tops", "--sheet") == 1
    assert shade("out/sheet-2.png") == 7


def test_a_file_in_the_way_is_never_destroyed(run):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    for retouched in (7, 8):
        paint("out/a__tee.png", retouched)
        run("june", "tops")
    assert shown() == {"a__tee": (1, 3)}
    assert sorted(map(shade, OUT.glob("*.stale"))) == [7, 8]


def test_each_command_has_a_failure_list_of_its_own(run):
    def lists():
        return {p.name: p.read_text() for p in OUT.glob("metafit-failures*.csv")}

    paint("tops/tee.png", 3), paint("june/a.png", 1), paint("july/a.png", 2), paint("may/a.png", 4)
    Path("june/b.png").touch(), Path("july/b.png").touch()
    run("june", "tops")
    first = lists()
    assert list(first) == ["metafit-failures.csv"]
    run("may", "tops")
    run("july", "tops")
    run("july", "tops")
    assert len(both := lists()) == 2
    assert first.items() < both.items()
    move_project()
    paint("june/b.png", 5)
    run("june", "tops")
    assert lists().items() == both.items() - first.items()


def test_a_failure_list_has_no_folders_or_formulas_and_is_a_pairs_file(run):
    paint("tops/tee.png", 3), paint("june/shoot/b.png", 1)
    Path("june/shoot/b.png").write_bytes(b"")
    names = ["shoot/b.png", "=1+1.png", "@a;-1.png", str(Path("gone.png").absolute())]
    Path("pairs").write_text("".join(f"{name}\ttee.png\n" for name in names))
    folders = [str(Path(folder).absolute()) for folder in ("june", "tops")]
    assert run(*folders, "--pairs", "pairs") == 1
    text = (OUT / "metafit-failures.csv").read_text()
    rows = list(csv.DictReader(text.splitlines()))
    assert [row["person"] for row in rows] == [
        "shoot/b.png",
        "'=1+1.png",
        "'@a;'-1.png",
        "gone.png",
    ]
    assert rows[0]["error"] == "person photo shoot/b.png: the file is empty"
    assert "project" not in text
    paint("june/shoot/b.png", 1)
    run(*folders, "--pairs", "out/metafit-failures.csv")
    assert shown() == {"b__tee": (1, 3)}


def test_large_photos_are_kept_by_their_bytes(run, model):
    for number in range(30):
        paint(f"june/{number}.png", number)
    paint("tops/tee.png", 99)
    prepare, alive, held = model.prepare_person, weakref.WeakSet(), []

    def large(file):
        alive.add(photo := replace(prepare(file), record=SimpleNamespace(nbytes=72 * 10**6)))
        held.append(len(alive))
        return photo

    model.prepare_person, model.settings = large, replace(model.settings, fit="auto", max_side=6000)
    model.max_batch = 1
    assert run("june", "tops") == 0
    assert len(held) == 30
    assert max(held) <= 7


@pytest.mark.parametrize("people", ["june", "july"])
def test_a_run_into_a_folder_of_release_0_2_loses_nothing(tmp_path, monkeypatch, people):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "project"))
    old = {path.read_bytes() for path in OUT.glob("*__*")}
    paint("july/anna.jpg", 50)
    options = ["--engine", str(FIRST_BUNDLE), "--person", people, "--garment", "shirts"]
    assert main([*options, "--threads", "1", "-o", "out", "--sheet"]) == 0
    assert len(old) == 3
    assert old < {path.read_bytes() for path in OUT.iterdir()}
    with TryOn.load(FIRST_BUNDLE, threads=1) as model:
        anna = model(f"{people}/anna.jpg", "shirts/tee.jpg", "shirts/tee_mask.png")
    assert pictures(OUT)["anna__tee.png"] == anna.tobytes()
