"""The main job's full-size checkpoint and six pairs. It writes the checkpoint to the folder given.

A GPU machine may have little besides PyTorch and NumPy, so nothing here needs more.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from metafit.models.generator import ResidualGenerator
from metafit.models.pfafn import Pfafn

CHECKOUT = Path(__file__).resolve().parents[1]
SIZE = (256, 192)
_LAYERS = {"warp": Pfafn.warp_names, "gen": ResidualGenerator.names}

Pixels = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A person and a garment, H × W × 3, and the garment's mask, H × W, of 0 and 255."""


def reference_data() -> Path | None:
    """The folder with the seeded checkpoint's script and the demo photos, if they can be read."""
    if not importlib.util.find_spec("PIL"):
        return None
    if named := os.environ.get("METAFIT_REFERENCE_DATA"):
        return Path(named, "pfafn")
    nearby = (folder / "shared/pfafn" for folder in (CHECKOUT, CHECKOUT.parent))
    return next(filter(Path.is_dir, nearby), None)


def demo_pairs(demo: Path) -> dict[str, Pixels]:
    from PIL import Image

    def read(folder: str, name: str, mode: str) -> np.ndarray:
        return np.array(Image.open(demo / folder / name).convert(mode))

    return {
        f"{Path(person).stem}__{Path(garment).stem}": (
            read("test_img", person, "RGB"),
            read("test_clothes", garment, "RGB"),
            (read("test_edge", garment, "L") >= 128) * np.uint8(255),
        )
        for person, garment in map(str.split, (demo / "demo.txt").read_text().splitlines())
    }


def drawn_pairs(size: tuple[int, int] = SIZE) -> dict[str, Pixels]:
    """Six figures made of ovals, and six striped shirts."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    pairs = {}
    for seed in range(6):
        rng = np.random.default_rng(seed)
        skin, top, cloth, stripe = rng.integers(30, 220, (4, 3))
        build, spacing = rng.uniform(0.35, 0.5), rng.uniform(12, 40)
        person, garment = (np.full((*size, 3), level, np.uint8) for level in (225, 255))
        person[np.hypot(x / (build + 0.1), (y - 0.35) / 0.8) < 1] = top
        person[np.hypot(x / 0.24, (y + 0.68) / 0.24) < 1] = skin
        shirt = (abs(y) < 0.75) & (abs(x) < np.where(y < -0.3, 0.85, build))
        garment[shirt] = cloth
        garment[shirt & (np.sin(spacing * y) > 0.3)] = stripe
        pairs[f"drawn_{seed}"] = (person, garment, shirt * np.uint8(255))
    return pairs


def randomise(network: Pfafn) -> Pfafn:
    """Weights under which every layer shows in the picture, and none amplifies rounding."""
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


def write_checkpoint(network: Pfafn, folder: Path) -> None:
    """As the authors' two files, whose old container says that corners are aligned."""
    folder.mkdir(parents=True, exist_ok=True)
    for half, layers in _LAYERS.items():
        state = {
            f"{theirs}.{name}": tensor
            for theirs, ours in layers()
            for name, tensor in network.get_submodule(ours).state_dict().items()
        }
        torch.save(state, folder / f"{half}_model_final.pth", _use_new_zipfile_serialization=False)


def read_checkpoint(folder: Path) -> Pfafn:
    """For those two files alone. `load_checkpoint`, which reads all others, needs safetensors."""
    state = {}
    for half, layers in _LAYERS.items():
        ours = dict(layers())
        for key, tensor in torch.load(folder / f"{half}_model_final.pth").items():
            layer, _, name = key.rpartition(".")
            if layer in ours:
                state[f"{ours[layer]}.{name}"] = tensor
    network = Pfafn.shaped_like(state)
    network.load_state_dict(state)
    return network.eval().requires_grad_(False)


if __name__ == "__main__":
    if data := reference_data():
        subprocess.run([sys.executable, data / "seeded_checkpoint.py", sys.argv[1]], check=True)
    else:
        write_checkpoint(randomise(Pfafn()), Path(sys.argv[1]))
    print("the seeded reference checkpoint" if data else "random weights")
