"""A batch with `fit="auto"`, here and on Ray: full-size photos, and the real pose networks."""

import csv
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from drawn_photos import shirt
from PIL import Image, ImageOps
from shop import pictures
from support import lacking

from metafit import TryOn
from metafit.cli.run import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("where", [[], ["--ray", "--workers=1"]], ids=["here", "on Ray"])
def test_customers_come_back_dressed_at_full_size(
    posed_bundle, customer, where, tmp_path, monkeypatch, capsys
):
    if where and not find_spec("ray"):
        lacking("the ray extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the worker
    monkeypatch.setenv("RAY_raylet_start_wait_time_s", "600")
    Path("people").mkdir()
    shutil.copy(customer, "people/anna.jpg")
    ImageOps.mirror(photo := Image.open(customer)).save("people/ben.jpg", quality=95)
    Image.new("RGB", photo.size, "grey").save("people/wall.jpg")
    shirt().save("tee.jpg")
    options = [f"--engine={posed_bundle}", "--person=people", "--garment=tee.jpg", "--threads=1"]
    assert main([*options, "-oout", *where]) == 1

    with TryOn.load(posed_bundle, threads=1) as model:
        wanted = {f"{n}__tee.png": model(f"people/{n}.jpg", "tee.jpg") for n in ("anna", "ben")}
    assert pictures(Path("out")) == {name: each.tobytes() for name, each in wanted.items()}
    assert wanted["anna__tee.png"].size == photo.size
    assert wanted["anna__tee.png"].tobytes() != photo.tobytes()
    [failure] = csv.DictReader(Path("out/metafit-failures.csv").read_text().splitlines())
    assert failure["error"].startswith("person photo wall.jpg: nobody was found")

    Path("people/wall.jpg").unlink()
    assert main([*options, "-oout", *where]) == 0
    assert "wrote 0 pictures to out, kept 2" in capsys.readouterr().out
