"""What the full-size tests of OpenPose, Graphonomy and PASTA-GAN++ share."""

import subprocess
import sys

import numpy as np
from PIL import Image

from metafit.bundle.measures import psnr


def snr(made, expected):
    return psnr(made, expected, peak=np.sqrt(np.mean(np.square(expected, dtype=float))))


def photo(data, case):
    name = {"odd": "015794_0", "tall": "016962_0", "zero_graph": "000066_0"}.get(case, case)
    pixels = np.array(Image.open(data / f"pfafn/demo/test_img/{name}.jpg"))
    tall = pixels.repeat(2, 0).repeat(2, 1)[:, 32:352]
    return {"odd": pixels[:251, :187], "tall": tall}.get(case, pixels).copy()


def write_seeded(data, folder):
    for name, output in {"openpose": "", "graphonomy": "", "pasta": "snapshot.pkl"}.items():
        subprocess.run(
            [sys.executable, data / name / "seeded_checkpoint.py", folder / output], check=True
        )
    return folder
