"""What many runs make of one folder. The network is a stand-in whose pictures show their photos."""

import os
import random
import shutil
import time
from collections import defaultdict
from contextlib import nullcontext
from itertools import count, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from shop import inodes, pictures

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.cli.run import main
from metafit.pipelines.settings import Settings
from metafit.runtime.photos import Photo

FIRST_BUNDLE = Path(__file__).parents[1] / "runtime/format_1"
FIRST_RELEASE = Path(__file__).parent / "first_release"  # commit f0d09bf wrote out/, with that
OUT = Path("out")


def paint(path, shade):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(path, "PNG")


def shade(file):
    return Image.open(file).convert("L").getpixel((0, 0))


def shown():
    """The shades of the person and the garment in each result."""
    return {path.stem: Image.open(path).getpixel((0, 0))[:2] for path in OUT.glob("*.png")}


@pytest.fixture
def model():
    return SimpleNamespace(
        bundle=Bundle.open(FIRST_BUNDLE),
        settings=Settings("pad", mode="upper"),
        method=SimpleNamespace(keeps_photos=False),
        max_batch=2,
        concurrency=1,
        prepare_person=lambda file: Photo("person", {"shade": shade(file)}),
        prepare_garment=lambda file, mask=None: Photo("garment", {"shade": shade(file)}),
    )


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    def batch(pairs):
        colours = ([p.tensors["shade"], g.tensors["shade"], 0] for p, g in pairs)
        return [np.full((8, 8, 3), colour, np.uint8) for colour in colours]

    def run(person, garment, *options):
        return main(
            ["--engine", "x", "--person", person, "--garment", garment, "-o", "out/", *options]
        )

    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("metafit.cli.run.load_model", lambda _: nullcontext(model))
    cache = SimpleNamespace(dress=lambda pairs: [picture.copy for picture in batch(pairs)])
    monkeypatch.setattr("metafit.batch.run.EncodingCache", lambda *_: cache)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return run


def move_project():
    os.chdir(Path.cwd().rename(f"{Path.cwd()}+"))


@pytest.mark.parametrize("seed", [*range(6), 18, 130, 143, 144])
def test_no_history_loses_a_picture_or_leaves_one_of_the_wrong_photos(run, seed):
    draw, shades = random.Random(seed), count(1)
    people, garments = ["june", "july"], ["tops", "sale"]
    names = ["a.png", "a.jpg", "A.png", "b.png", "c.png", "a__b.png", "b__c.png"]

    def photos(*folders):
        return sorted(path for folder in folders for path in Path(folder).iterdir())

    for folder in people + garments:
        for name in draw.sample(names, 2):
            paint(f"{folder}/{name}", next(shades))
    intact = set()  # pairs of shades that were rendered, and whose photos nobody has touched since
    was = defaultdict(set)
    for step in range(40):
        for path in photos(*people, *garments):
            was[shade(path)].add(path)
        side = draw.choice([people, garments])
        photo = draw.choice(photos(*side))
        other, touched = photo.with_name(draw.choice(names)), set()
        action = draw.choice(["run", "run", "run", "edit", "add", "rename", "move", "refile"])
        if action in ("edit", "add"):
            target = photo if action == "edit" else other
            touched = {shade(target)} if target.exists() else set()
            paint(target, next(shades))
        elif action == "rename":  # or swap
            touched = {shade(path) for path in (photo, other) if path.exists()}
            held = photo.rename("held")
            if other.exists():
                other.rename(photo)
            held.rename(other)
        elif action == "move":
            move_project()
        elif action == "refile":  # a whole folder, straight before it is run again
            side[0] = str(Path(side[0]).rename(f"folder{step}"))
            for person in people:
                for garment in garments:
                    assert run(person, garment) == 0
        else:
            chosen = [
                draw.choice([*sorted(each), str(photos(*each)[0])]) for each in (people, garments)
            ]
            assert run(*chosen) == 0
            ps, gs = (photos(at) if Path(at).is_dir() else [Path(at)] for at in chosen)
            intact |= {(shade(person), shade(garment)) for person in ps for garment in gs}
            results = shown()
            assert intact <= set(results.values())
            assert len(set(results.values())) == len(results)
            stems = {shade(path): path.stem for path in photos(*people, *garments)}
            for name, both in results.items():
                # A photo that is gone goes by a name that it had, if no other has taken that.
                known_as = [
                    [stems[each]]
                    if each in stems
                    else [p.stem for p in was[each] if not p.exists()]
                    for each in both
                ]
                assert name.partition("-")[0] in map("__".join, product(*known_as))
            before = inodes(OUT)
            assert run(*chosen) == 0
            assert sorted(inodes(OUT).values()) == sorted(before.values())
        intact = {pair for pair in intact if not touched & set(pair)}


def test_photos_of_one_name_keep_a_result_each(run, capsys):
    paint("june/IMG.png", 1), paint("july/IMG.png", 2), paint("tops/tee.png", 3)
    run("june", "tops")
    run("july", "tops")
    assert "results tagged, as other photos' have their names: 1" in capsys.readouterr().err
    [tagged] = set(shown()) - {"IMG__tee"}
    assert shown() == {"IMG__tee": (1, 3), tagged: (2, 3)}
    before = inodes(OUT)
    move_project()
    run("july", "tops")
    assert inodes(OUT) == before
    shutil.rmtree("june")  # a photo that is merely gone leaves its picture true
    paint("july/IMG.png", 4)
    run("july", "tops")
    assert shown() == {"IMG__tee": (1, 3), tagged: (4, 3)}
    assert all(b"july" not in path.read_bytes() for path in OUT.glob("*.png"))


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


def test_a_name_is_tagged_only_while_it_is_shared(run):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    run("june", "tops")
    paint("june/a.jpg", 2)
    run("june", "tops")
    run("june/a.png", "tops")
    assert [name[:7] for name in shown()] == ["a__tee-"] * 2
    Path("june/a.jpg").rename("june/b.jpg")
    run("june", "tops")
    assert shown() == {"a__tee": (1, 3), "b__tee": (2, 3)}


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
    assert inodes(OUT).keys() == before.keys()
    assert len(before.items() & inodes(OUT).items()) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_stamp_is_of_the_bytes_that_were_decoded(run, model, when):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    run("june", "tops")
    prepare, edits = model.prepare_person, []

    def edited_meanwhile(file):
        photo = prepare(file) if when == "after" else None
        if edits:
            paint("june/a.png", edits.pop())
        return photo or prepare(file)

    model.prepare_person = edited_meanwhile
    for afterwards in (1, 200):
        paint("june/a.png", 1)
        edits.append(200)
        assert run("june", "tops", "--force") == 0
        assert shown() == {"a__tee": (200, 3)}
        paint("june/a.png", afterwards)
        run("june", "tops")
        assert shown() == {"a__tee": (afterwards, 3)}


def test_a_name_that_another_run_takes_meanwhile_is_left_to_it(run, model):
    paint("june/a.png", 1), paint("july/a.png", 2), paint("tops/tee.png", 3)
    run("june", "tops")
    theirs, prepare = (OUT / "a__tee.png").rename("held"), model.prepare_person
    model.prepare_person = lambda file: theirs.rename(OUT / "a__tee.png") and prepare(file)
    assert run("july", "tops") == 1
    assert shown() == {"a__tee": (1, 3)}
    model.prepare_person = prepare
    assert run("july", "tops") == 0
    assert sorted(shown().values()) == [(1, 3), (2, 3)]


def test_old_sheets_do_not_pass_for_new_ones(run):
    def sheets():
        return {path.name for path in OUT.glob("sheet*")}

    for number in range(25):
        paint(f"june/{number}.png", number)
    paint("tops/tee.png", 99)
    run("june", "tops", "--sheet")
    run("june", "tops")
    assert sheets() == {"sheet.png", "sheet-2.png"}
    Path("june/0.png").unlink()
    run("june", "tops", "--sheet")
    assert sheets() == {"sheet.png", "sheet-2.png.stale"}
    paint("june/1.png", 98)
    run("june", "tops")
    assert sheets() == {"sheet.png.stale", "sheet-2.png.stale"}


def test_a_file_in_the_way_is_never_destroyed(run):
    paint("june/a.png", 1), paint("tops/tee.png", 3)
    for retouched in (7, 8):
        paint("out/a__tee.png", retouched)
        run("june", "tops")
    assert shown() == {"a__tee": (1, 3)}
    assert sorted(map(shade, OUT.glob("*.stale"))) == [7, 8]


@pytest.mark.parametrize("since", ["nothing", "an edit", "older namesakes", "newer namesakes"])
def test_the_first_releases_results_are_not_lost(tmp_path, monkeypatch, since):
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE, tmp_path / "project"))
    old, people = pictures(OUT), "july" if "namesakes" in since else "june"
    if since != "nothing":
        paint(f"{people}/anna.jpg", 50)
    if since == "older namesakes":
        for path in OUT.iterdir():
            os.utime(path, (time.time() + 60,) * 2)
    options = ["--engine", str(FIRST_BUNDLE), "--person", people, "--garment", "shirts"]
    assert main([*options, "--threads", "1", "-o", "out"]) == 0

    with TryOn.load(FIRST_BUNDLE, threads=1) as model:
        anna = model(f"{people}/anna.jpg", "shirts/tee.jpg", "shirts/tee_mask.png").tobytes()
    now = pictures(OUT)
    if since == "nothing":
        assert now == old
    elif since == "older namesakes":
        assert now.items() > old.items()
        assert anna in now.values()
    else:
        assert now == old | {"anna__tee.png": anna}
        assert Image.open("out/anna__tee.png.stale").tobytes() == old["anna__tee.png"]
