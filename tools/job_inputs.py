"""Write the GPU report's inputs: `checkpoint FOLDER` or `photos FOLDER`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from metafit.models.generator import ResidualGenerator
from metafit.models.pfafn import Pfafn
from tools.drawing import poster
from tools.gpu_report import CHECKOUT, KIT

IN_KIT = KIT / "reference"
_PHOTOS = {"people": ("01008_00", "01861_00", "049205_0"), "garments": ("00055_00", "00126_00")}
REFERENCE_FILES = [
    *(f"pfafn/{name}" for name in ("seeded_checkpoint.py", "warp_keys.tsv", "gen_keys.tsv")),
    *(f"photos/{kind}/{name}.jpg" for kind, names in _PHOTOS.items() for name in names),
]
_LAYERS = {"warp": Pfafn.warp_names, "gen": ResidualGenerator.names}


def reference_data() -> Path | None:
    """Find the folder with the seeded checkpoint's script and the shop photos."""
    if named := os.environ.get("METAFIT_REFERENCE_DATA"):
        return Path(named)
    nearby = CHECKOUT / "shared", CHECKOUT.parent / "shared", IN_KIT
    return next((folder for folder in nearby if (folder / REFERENCE_FILES[0]).is_file()), None)


def write_photos(folder: Path) -> None:
    """Write people/1.jpg, garments/1.jpg and so on: shop photos, or else drawn ones."""
    data = reference_data()
    for kind, names in _PHOTOS.items():
        (folder / kind).mkdir(parents=True)
        if data:
            for number, name in enumerate(names, 1):
                shutil.copyfile(data / f"photos/{kind}/{name}.jpg", folder / f"{kind}/{number}.jpg")
        else:
            drawn = [poster.person()] if kind == "people" else poster.tops()
            for number, picture in enumerate(drawn, 1):
                picture.save(folder / f"{kind}/{number}.jpg", quality=95)
    print("shop photos" if data else "drawn photos")


def randomise(network: Pfafn) -> Pfafn:
    """Draw weights under which every layer shows in the picture, and none amplifies rounding."""
    torch.manual_seed(0)
    for name, layer in network.eval().requires_grad_(False).named_modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=_gain(name) / layer.weight[0].numel() ** 0.5)
    return network


def _gain(name: str) -> float:
    if name.endswith("match.hidden.0"):
        return 8.0
    if name.endswith(("offset", "conv2", "second.conv", "output")):
        return 0.4
    return 0.7 if "lateral" in name or "smooth" in name else 1.35


def write_checkpoint(folder: Path) -> None:
    """Write a full-size PF-AFN with random weights, as the authors' two files."""
    if data := reference_data():
        subprocess.run([sys.executable, data / REFERENCE_FILES[0], folder], check=True)
        print("the seeded reference checkpoint")
        return
    network = randomise(Pfafn())
    folder.mkdir(parents=True, exist_ok=True)
    for half, layers in _LAYERS.items():
        state = {
            f"{theirs}.{name}": tensor
            for theirs, ours in layers()
            for name, tensor in network.get_submodule(ours).state_dict().items()
        }
        torch.save(state, folder / f"{half}_model_final.pth", _use_new_zipfile_serialization=False)
    print("random weights")


if __name__ == "__main__":
    {"checkpoint": write_checkpoint, "photos": write_photos}[sys.argv[1]](Path(sys.argv[2]))
