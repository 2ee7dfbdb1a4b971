"""Train the garment reader for a set time, on a GPU if there is one, and write its ONNX file."""

import argparse
import itertools
import os
import random
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from metafit.images.garment_reader import NETWORK_SIZE, WEIGHTS, network_input
from tools.garment_reader.dataset import training_photos
from tools.garment_reader.examples import Examples, Material
from tools.garment_reader.export import export
from tools.garment_reader.network import Reader

PEAK_RATES = {"encoder": 5e-4, "decoder": 5e-3, "kind": 2e-3}
WARM_UP_STEPS = 100
DECAY_SHARE = 0.7
REPLAYED_BATCHES = 500


class _Supply(IterableDataset):
    """Examples as bytes, which are quick to pass on: pixels, their levels, the mask, the kind."""

    def __init__(self, material: Material) -> None:
        self._material = material

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
        cv2.setNumThreads(0)
        examples = Examples(self._material, np.random.default_rng(get_worker_info().id))
        while True:
            example = examples.draw()
            mask = np.zeros(NETWORK_SIZE, np.uint8)  # left empty where it is not known
            if example.mask is not None:
                height, width = example.mask.shape
                top, left = (NETWORK_SIZE[0] - height) // 2, (NETWORK_SIZE[1] - width) // 2
                mask[top : top + height, left : left + width] = example.mask
            yield *network_input(example.pixels), mask, int(example.kind)


def _batches(loader: DataLoader, device: torch.device) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Photos, masks and kinds. Drawing is the slow part, so half are earlier ones, mirrored."""
    earlier: deque[list[Tensor]] = deque(maxlen=REPLAYED_BATCHES)
    for drawn in loader:
        fresh = [part.to(device, non_blocking=True) for part in drawn]
        pixels, levels, masks, kinds = fresh
        earlier.append([pixels.flip(2), levels, masks.flip(2), kinds])
        pixels, levels, masks, kinds = map(
            torch.cat, zip(fresh, random.choice(earlier), strict=True)
        )
        photos = levels[:, 0].gather(1, pixels.flatten(1, 2).long()).view(pixels.shape)
        yield photos.permute(0, 3, 1, 2), masks[:, None] / 255, kinds


def _edges(masks: Tensor) -> Tensor:
    """Up to a half along an outline, and nearly 1 on a thin line."""
    return (masks - functional.avg_pool2d(masks, 7, 1, 3, count_include_pad=False)).abs()


def _mask_loss(logits: Tensor, coarse: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy, heaviest on a lost strap or a kept hook, and one minus the soft IoU."""
    entropy, picture = functional.binary_cross_entropy_with_logits, (1, 2, 3)
    found = logits.sigmoid()
    weight = 1 + 10 * torch.maximum(_edges(masks), _edges(found.detach()))
    fine = entropy(logits, masks, weight, reduction="none").mean(picture)
    guess = entropy(coarse, functional.avg_pool2d(masks, 4), reduction="none").mean(picture)
    both = (found * masks).sum(picture)
    overlap = both / ((found + masks).sum(picture) - both + 1)
    known = masks.amax(picture) > 0
    return ((2 * fine + 0.5 * guess + 1 - overlap) * known).sum() / known.sum().clamp(min=1)


def _fit(reader: Reader, batches: Iterator[tuple[Tensor, Tensor, Tensor]], seconds: float) -> None:
    groups = [{"params": getattr(reader, k).parameters(), "peak": v} for k, v in PEAK_RATES.items()]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.03, fused=True)
    parameters, losses = list(reader.parameters()), []
    start = time.monotonic()
    for step in itertools.count(1):
        elapsed = time.monotonic() - start
        if elapsed >= seconds:
            return
        share = min(step / WARM_UP_STEPS, 1, (1 - elapsed / seconds) / DECAY_SHARE)
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * share
        photos, masks, kinds = next(batches)
        with torch.autocast(photos.device.type, torch.bfloat16, enabled=photos.is_cuda):
            logits, scores, coarse = reader(photos)
        mask_loss = _mask_loss(logits.float(), coarse.float(), masks)
        kind_loss = functional.cross_entropy(scores.float().flatten(1), kinds, label_smoothing=0.02)
        optimiser.zero_grad()
        (mask_loss + 0.2 * kind_loss).backward()
        nn.utils.clip_grad_norm_(parameters, 2.0)
        optimiser.step()
        losses.append(torch.stack([mask_loss, kind_loss]).detach())
        if step % 200 == 0 or step in (1, 10):
            means = "mask {:.3f}, kind {:.3f}".format(*torch.stack(losses).mean(0).tolist())
            rate = step / (time.monotonic() - start)
            print(f"{elapsed:.0f} s, step {step}, {rate:.1f} steps/s: {means}", flush=True)
            losses.clear()


def train(data: Path, encoder: Path, output: Path, seconds: float, batch: int) -> None:
    cv2.setNumThreads(0)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = DataLoader(
        _Supply(Material.of(training_photos(data))),
        batch_size=batch // 2,
        num_workers=max(1, (os.cpu_count() or 1) - 2),
        pin_memory=device.type == "cuda",
    )
    reader = Reader(load_file(encoder)).to(device, memory_format=torch.channels_last)
    _fit(reader, _batches(loader, device), seconds)
    export(reader.cpu(), output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds train/ and labels/")
    parser.add_argument("encoder", type=Path, help="MobileNetV3-Large's model.safetensors")
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--batch", type=int, default=128)
    train(**vars(parser.parse_args()))
