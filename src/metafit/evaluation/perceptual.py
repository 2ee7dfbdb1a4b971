"""LPIPS (Zhang et al., CVPR 2018), version 0.1 on VGG-16, as TorchMetrics computes it."""

import logging
from collections.abc import Sequence
from unittest import mock

import huggingface_hub
import huggingface_hub.constants
import numpy as np
import torch
from safetensors import safe_open
from torch import nn
from torchmetrics.functional.image import lpips

from metafit.images.decode import Pixels
from metafit.images.resizing import within

log = logging.getLogger(__name__)

_REPOSITORY, _FILE = "timm/vgg16.tv_in1k", "model.safetensors"
_BLOCKS = (2, 2, 3, 3, 3)  # convolutions between one pooling and the next
_LONGEST_SIDE = 1024
_PIXELS_AT_ONCE = 2**19  # Each takes about 1.5 kB of features.


class Lpips:
    """Measures how unlike a photo some pictures look. The first use downloads VGG-16."""

    def __init__(self, device: int = 0) -> None:
        """It runs on that GPU if PyTorch has CUDA."""
        self._device = f"cuda:{device}" if torch.cuda.is_available() else "cpu"
        # TorchMetrics 1.9 can only take VGG from torchvision, which would download it again.
        with mock.patch.object(lpips, "_get_tv_model_features", return_value=_vgg_features()):
            self._network = lpips._NoTrainLpips(net="vgg").to(self._device)

    @torch.inference_mode()
    def __call__(self, pictures: Sequence[Pixels], photo: Pixels) -> list[float]:
        """Give each picture's distance from the photo. Over 1,024 pixels, both are shrunk."""
        real, scores = self._batch([photo]), list[float]()
        step = max(1, _PIXELS_AT_ONCE // real[0, 0].numel())
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for at in range(0, len(pictures), step):
                # The photo's features are broadcast, and so computed once for the batch.
                scores += (
                    self._network(self._batch(pictures[at : at + step]), real).ravel().tolist()
                )
        return scores

    def _batch(self, pictures: Sequence[Pixels]) -> torch.Tensor:
        pixels = np.stack([within(picture, _LONGEST_SIDE) for picture in pictures])
        return torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2) / 127.5 - 1


def _vgg_features() -> nn.Sequential:
    """Load VGG-16's convolutions, in layers that are numbered as torchvision's are."""
    layers: list[nn.Module] = []
    with safe_open(_weights_file(), "pt") as file:
        for convolutions in _BLOCKS:
            for _ in range(convolutions):
                prefix = f"features.{len(layers)}"
                state = {name: file.get_tensor(f"{prefix}.{name}") for name in ("weight", "bias")}
                outputs, inputs, side, _ = state["weight"].shape
                convolution = nn.Conv2d(inputs, outputs, side, padding=1, device="meta")
                convolution.load_state_dict(state, assign=True)
                layers += [convolution, nn.ReLU(inplace=True)]
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)


def _weights_file() -> str:
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(_REPOSITORY, _FILE), str):
        return cached
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        log.warning(
            "downloading %s (553 MB, once) from Hugging Face, for LPIPS; --no-lpips skips it",
            _REPOSITORY,
        )
    return huggingface_hub.hf_hub_download(_REPOSITORY, _FILE)
