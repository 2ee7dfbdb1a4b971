"""What every published network is held to, where the reference data is at hand."""

import subprocess
import sys

import numpy as np
from networks import released_states
from PIL import Image

from metafit import TryOn
from metafit.bundle.measures import flow_error, psnr
from metafit.cli import export, run

FIRST_PAIR = "000066_0__017575_1"


def assert_published_keys(network, data, unused=("aflow_net.weight",)):
    for half, state in zip(("warp", "gen"), released_states(network), strict=True):
        rows = (line.split("\t") for line in (data / f"{half}_keys.tsv").read_text().splitlines())
        shapes = {key: "x".join(map(str, value.shape)) or "scalar" for key, value in state.items()}
        assert shapes == {key: dims for key, dims in rows if key not in unused}


def assert_published_pictures(data, folder):
    """From the full-size seeded checkpoint, by the commands, to the authors' network's pictures."""
    demo, bundle = data.parent / "pfafn/demo", folder / "bundle"
    subprocess.run([sys.executable, data / "seeded_checkpoint.py", folder / "weights"], check=True)
    assert export.main(["build", str(folder / "weights"), "--target=cpu", f"-o{bundle}"]) == 0
    photos = [f"--dataroot={demo}", f"--pairs={demo / 'demo.txt'}"]
    assert run.main([f"--engine={bundle}", *photos, f"-o{folder / 'out'}"]) == 0
    pictures = list(data.glob("expected/*__*.png"))
    assert len(pictures) >= 2
    for file in pictures:
        made = np.int16(Image.open(folder / "out" / file.name))
        assert np.abs(made - np.int16(Image.open(file))).max() <= 1

    person, garment = FIRST_PAIR.split("__")
    names = {"img": person, "clothes": garment, "edge": garment}
    with TryOn.load(bundle) as model:
        trace = model.trace(*(demo / f"test_{kind}/{name}.jpg" for kind, name in names.items()))
    expected = np.load(data / f"expected/{FIRST_PAIR}.npz")
    for name in ("tryon", "warped_garment", "warped_mask", "blend_mask"):
        assert psnr(getattr(trace, name), expected[name][0]) > 100, name
    assert flow_error(trace.flow, expected["flow"][0]) < 1e-3
