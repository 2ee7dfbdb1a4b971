"""Train the built-in model: python -m tools.train RUN_DIR. Run it again to continue."""

import argparse
import logging
from pathlib import Path

import cv2
import safetensors.torch
import torch

from metafit.models.lite import PfafnLite
from tools.training import blend, data, warp
from tools.training.recipe import save_weights, train, unfold_norms
from tools.training.stage import Stage


def on_models(network: PfafnLite, seed: int) -> list[Stage]:
    return [
        warp.WarpStage(network, seed, steps=4200, batch=8),
        blend.BlendStage(network, seed, steps=3900, batch=4, carry_steps=12000),
        blend.PolishStage(network, seed, steps=1200, batch=4),
        blend.SecondBlendStage(network, seed, steps=6400, batch=4),
        warp.SecondWarpStage(network, seed, steps=7200, batch=8),
        blend.SecondPolishStage(network, seed, steps=1200, batch=4),
    ]


def on_customers(network: PfafnLite, seed: int) -> list[Stage]:
    return [
        warp.CustomerWarpStage(network, seed, steps=3000, batch=8),
        blend.CustomerBlendStage(network, seed, steps=7000, batch=4),
    ]


def resume_from(weights: Path, network: PfafnLite, seed: int) -> None:
    network.load_state_dict(safetensors.torch.load_file(weights))
    drawn = [data.drawing(seed, data.CUSTOMERS_FROM, number) for number in range(48)]
    people, garments = ([getattr(d, name) for d in drawn] for name in ("person", "garment"))
    masks = data.masks([d.mask for d in drawn])
    unfold_norms(network, data.pictures(people), data.pictures(garments), masks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="gets checkpoints and builtin.safetensors")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", type=Path, help="start from these, at the second round")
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
    run, seed, weights = arguments.run, arguments.seed, arguments.weights
    if weights is None:
        train(network, on_models(network, seed), run / "models.pt")
        save_weights(network, weights := run / "models.safetensors")
    resume_from(weights, network, seed)
    train(network, on_customers(network, seed), run / "customers.pt")
    save_weights(network, run / "builtin.safetensors")


if __name__ == "__main__":
    main()
