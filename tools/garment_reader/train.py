"""Train the garment reader on one CPU core, for a set time. A run resumes from its checkpoint."""

import argparse
import io
import time
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from metafit.images.garment_reader import NETWORK_SIZE, network_input
from tools.garment_reader.dataset import training_photos
from tools.garment_reader.examples import Example, Examples
from tools.garment_reader.network import ENCODER, Reader

SMALL_SIZE = (160, 128)  # for the first steps, at under half the cost
SMALL_SHARE = 0.3
WITH_MASK, WITHOUT_MASK = 8, 4
WARM_UP_STEPS = 40
DECAY_SHARE = 0.6


class _FrozenStages:
    """The encoder's untrained stages on ONNX Runtime, which takes half as long as PyTorch."""

    def __init__(self, reader: Reader) -> None:
        file = io.BytesIO()
        torch.onnx.export(
            reader.early.eval(),
            (torch.zeros(1, 3, *NETWORK_SIZE),),
            file,  # type: ignore[arg-type]
            input_names=["photo"],
            dynamic_axes={"photo": [2, 3]},
            dynamo=False,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file.getvalue(), options)

    def __call__(self, photos: Tensor) -> list[Tensor]:
        each = [self._session.run(None, {"photo": x[None].contiguous().numpy()}) for x in photos]
        levels = [np.concatenate(level[:WITH_MASK]) for level in zip(*each, strict=True)]
        levels[-1] = np.concatenate([features[-1] for features in each])
        return [torch.from_numpy(x).contiguous(memory_format=torch.channels_last) for x in levels]


class _Optimiser:
    """Muon for the decoder's 3 × 3 convolutions, and AdamW for the rest."""

    def __init__(self, reader: Reader) -> None:
        self._parameters = [each for each in reader.parameters() if each.requires_grad]
        decoder = list(reader.decoder.parameters())
        self._kernels = [each for each in decoder if each.shape[2:] == (3, 3)]
        self._momenta = [torch.zeros_like(kernel) for kernel in self._kernels]
        groups = [
            {"params": [each for each in decoder if each.shape[2:] != (3, 3)], "peak": 5e-3},
            {"params": list(reader.kind.parameters()), "peak": 3e-3},
            {"params": list(reader.late.parameters()), "peak": 7e-4},
        ]
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.01, fused=True)

    @torch.no_grad()
    def step(self, share: float) -> None:
        nn.utils.clip_grad_norm_(self._parameters, 2.0, error_if_nonfinite=True)
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * share
        self.adam.step()
        # PyTorch's own Muon computes in BF16, which is slow on a CPU.
        for kernel, momentum in zip(self._kernels, self._momenta, strict=True):
            assert kernel.grad is not None
            update = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.07), 0.93).flatten(1)
            update /= update.norm() + 1e-9
            for _ in range(5):
                gram = update @ update.T
                update = 3.4445 * update + (-4.775 * gram + 2.0315 * gram @ gram) @ update
            kernel.mul_(1 - 4e-4 * share).sub_(update.view(kernel.shape), alpha=0.02 * share)
        for parameter in self._parameters:
            parameter.grad = None


def _batch(examples: list[Example], size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    photos, masks = [], []
    for example in examples:
        photo = network_input(example.pixels)
        photos.append(cv2.resize(photo, size[::-1]))
        if len(masks) < WITH_MASK:
            assert example.mask is not None
            spare = np.subtract(NETWORK_SIZE, example.mask.shape)
            mask = np.pad(example.mask, np.c_[spare // 2, spare - spare // 2])
            masks.append(cv2.resize(mask, size[::-1]))
    return (
        torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2),
        torch.from_numpy(np.stack(masks))[:, None],
        torch.tensor([int(example.kind) for example in examples]),
    )


def _mask_loss(logits: Tensor, coarse: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy, heavier near edges and most on thin parts, and one minus the soft IoU."""
    nearby = torch.from_numpy(np.stack([cv2.blur(mask, (7, 7)) for mask in masks[:, 0].numpy()]))
    weight = 1 + 8 * (masks - nearby[:, None]).abs()
    entropy = functional.binary_cross_entropy_with_logits
    found = logits.sigmoid()
    both = (found * masks).sum((1, 2, 3))
    overlap = both / ((found + masks).sum((1, 2, 3)) - both + 1)
    guess = entropy(coarse, functional.avg_pool2d(masks, 4))
    return 2 * entropy(logits, masks, weight) + 1 - overlap.mean() + 0.5 * guess


def pretrained_reader() -> Reader:
    reader = Reader(load_file(hf_hub_download(ENCODER, "model.safetensors")))
    return reader.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def train(data: Path, checkpoint: Path, minutes: float) -> None:
    end = time.monotonic() + 60 * minutes
    torch.manual_seed(0)
    reader = pretrained_reader()
    optimiser, frozen = _Optimiser(reader), _FrozenStages(reader)
    step, progress = 0, 0.0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        reader.load_state_dict(state["reader"])
        optimiser.adam.load_state_dict(state["adam"])
        step, progress = state["step"], state["progress"]
    examples = Examples(training_photos(data), np.random.default_rng(step))
    pace = (1 - progress) / (end - time.monotonic())
    losses = []
    while progress < 1:
        step += 1
        batch = [examples.with_mask() for _ in range(WITH_MASK)]
        batch += [examples.without_mask() for _ in range(WITHOUT_MASK)]
        photos, masks, kinds = _batch(batch, SMALL_SIZE if progress < SMALL_SHARE else NETWORK_SIZE)
        features = reader.encode(frozen(photos))
        logits, coarse = reader.decoder(photos[:WITH_MASK], [x[:WITH_MASK] for x in features])
        mask_loss = _mask_loss(logits, coarse, masks)
        scores = reader.kind(features[-1]).flatten(1)
        kind_loss = functional.cross_entropy(scores, kinds, label_smoothing=0.02)
        (mask_loss + 0.25 * kind_loss).backward()  # type: ignore[no-untyped-call]
        optimiser.step(min(step / WARM_UP_STEPS, 1, 0.01 + (1 - progress) / DECAY_SHARE))
        losses.append((mask_loss.item(), kind_loss.item()))
        progress = 1 - pace * (end - time.monotonic())
        if step % 50 == 0 or progress >= 1:
            means = np.mean(losses[-50:], axis=0)
            print(
                f"step {step}, {progress:.0%}: mask {means[0]:.3f}, kind {means[1]:.3f}", flush=True
            )
            state = {"reader": reader.state_dict(), "adam": optimiser.adam.state_dict()}
            partial = checkpoint.with_suffix(".partial")
            torch.save({**state, "step": step, "progress": progress}, partial)
            partial.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds train/ and labels/")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--minutes", type=float, default=70, help="how long from now to end")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    train(**vars(parser.parse_args()))
