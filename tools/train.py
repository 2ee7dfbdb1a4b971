"""Train the built-in model: python -m tools.train RUN_DIR. Run it again to continue."""

import argparse
import logging
from pathlib import Path

import cv2
import torch

from metafit.models.lite import PfafnLite
from tools.training.blend import BlendStage, PolishStage, SecondBlendStage, SecondPolishStage
from tools.training.recipe import save_weights, train
from tools.training.warp import SecondWarpStage, WarpStage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="gets checkpoint.pt and builtin.safetensors")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    # The order of floating-point sums, and so the result, depends on the thread count.
    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    torch.manual_seed(arguments.seed)
    network = PfafnLite(
        encoder_widths=(16, 32, 48, 64, 96),
        head_widths=(80, 64, 48, 32, 16),
        generator_widths=(32, 32, 48, 64, 64),
    )
    stages = [
        WarpStage(network, arguments.seed, steps=4200, batch=8),
        BlendStage(network, arguments.seed, steps=3900, batch=4, carry_steps=12000),
        PolishStage(network, arguments.seed, steps=1200, batch=4),
        SecondBlendStage(network, arguments.seed, steps=6400, batch=4),
        SecondWarpStage(network, arguments.seed, steps=7200, batch=8),
        SecondPolishStage(network, arguments.seed, steps=1200, batch=4),
    ]
    train(network, stages, arguments.run / "checkpoint.pt")
    save_weights(network, arguments.run / "builtin.safetensors")


if __name__ == "__main__":
    main()
