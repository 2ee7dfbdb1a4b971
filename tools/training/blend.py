"""Teaching the generator to finish what the trained warp gives it."""

from functools import lru_cache

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from metafit.models.lite import PfafnLite
from metafit.models.sampling import sample
from metafit.models.warping import composite
from metafit.plugins.torch_ops import offset_to_flow
from tools.drawing.canvas import Array, blur, noise
from tools.drawing.sample import draw_sample
from tools.training import carry, data, fast
from tools.training.stage import Stage


@lru_cache(2 * data.WINDOW)
@torch.no_grad()
def _example(
    network: PfafnLite, seed: int, stream: int, number: int, flow_noise: float
) -> tuple[Array, ...]:
    """Person, the right picture, the warped garment with its mask, and the right blend mask."""
    drawn = draw_sample(seed, stream, number)
    mask = data.masks([drawn.mask])
    garment = data.pictures([drawn.garment]) * mask
    with torch.autocast("cpu", torch.bfloat16):
        pyramids = (
            network.person_encoder(data.pictures([drawn.person])),
            network.garment_encoder(garment),
        )
        displacement = network.displacements(*pyramids, fast.correlation)[-1]
    rng = np.random.default_rng([seed, 3, number])
    error = np.dstack([noise(rng, 50, 50), noise(rng, 50, 50)]) * rng.uniform(0, flow_noise)
    flow = offset_to_flow(displacement + data.stacked([error]))
    warped = torch.cat([sample(garment, flow), sample(mask, flow, padding="zeros")], 1)
    layers = warped[0].permute(1, 2, 0).contiguous().numpy()
    # The warped garment stays wherever it is about right and nothing lies over it, less the fringe
    # at its edge. Asking for the true warp there would teach the generator to blur the print.
    solid = np.clip(2.2 * blur(cv2.extractChannel(layers, 3), 1) - 1.2, 0, 1)
    near_top = blur(cv2.dilate(drawn.worn, np.ones((11, 11), np.uint8)), 1)
    blend = solid * (near_top / np.float32(255)) * (1 - drawn.uncovered / np.float32(255))
    return drawn.person, drawn.target, np.dstack([layers, blend]).astype(np.float16)


def _edges(error: Tensor) -> Tensor:
    return error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()


class BlendStage(Stage):
    rate = 4e-3
    end_rate = rate / 3
    stream = 1
    flow_noise = 2.5  # in pixels: a worse warp leaves more of the old top to practise on
    outer_blocks_from = 0.5
    hue_weight = 0.0
    paint_weight = 2.5

    def __init__(
        self, network: PfafnLite, seed: int, steps: int, batch: int, carry_steps: int = 0
    ) -> None:
        super().__init__(network, seed, steps, batch)
        self._carry_steps = carry_steps
        self._stem = list(network.generator.down[0].conv.parameters())
        self._output = list(network.generator.output.parameters())

    def trained(self) -> list[nn.Module]:
        return [self.network.generator]

    def initialise(self) -> None:
        """Start as the identity on the person."""
        fitted = carry.fit_carry(self.seed, self._carry_steps)
        (stem, stem_bias), (output, output_bias) = self._stem, self._output
        with torch.no_grad():
            for name, parameter in self.network.generator.named_parameters():
                if ".norm2." in name or name.startswith("output."):
                    parameter.zero_()
            stem[: carry.CHANNELS] = 0
            stem[: carry.CHANNELS, :3], stem_bias[: carry.CHANNELS] = fitted[:2]
            output[:3, : carry.CHANNELS], output_bias[:3] = fitted[2:]
            # Five free channels start as the warped garment, its mask and the mask's complement.
            stem[-5:] = 0
            stem[-5:, 3:, 1:, 1:] = (
                torch.cat([torch.eye(4), -torch.eye(4)[3:]])[..., None, None] / 4
            )
            stem_bias[-5:] = torch.tensor([1, 1, 1, 0, 1])
            tent = torch.tensor([0.25, 0.5, 0.25])
            output[3, len(stem) - 2] = 3 * tent.outer(tent)
            output[3, len(stem) - 1] = -7 * tent.outer(tent)

    def adjust_gradients(self) -> None:
        carrying = slice(carry.CHANNELS)
        fixed = [carrying, carrying, (slice(3), carrying), slice(3)]
        for parameter, part in zip(self._stem + self._output, fixed, strict=True):
            assert parameter.grad is not None
            parameter.grad[part] = 0

    def _varied(self, rng: Generator, number: int) -> tuple[Array, ...]:
        example = _example(self.network, self.seed, self.stream, number, self.flow_noise)
        person, target, layers = (x[:, ::-1] for x in example) if rng.random() < 0.5 else example
        person, target = np.split(data.regrade(rng, np.vstack([person, target])), 2)
        return person, target, layers

    def losses(self, rng: Generator, step: int) -> dict[str, Tensor]:
        numbers = data.drawing_numbers(rng, step, self.batch)
        people, targets, layers = zip(*(self._varied(rng, n) for n in numbers), strict=True)
        warped, wanted_blend = data.stacked(layers).split([4, 1], 1)
        wanted_blend = wanted_blend.contiguous()
        person, target = data.pictures(people), data.pictures(targets)
        inputs = torch.cat([person, warped], 1)
        inputs = inputs.to(torch.bfloat16, memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16):
            outer_blocks = step >= self.outer_blocks_from * self.steps
            logits = fast.generator_logits(self.network.generator, inputs, outer_blocks)
        colour, opacity = logits.split([3, 1], 1)
        garment, mask = warped.contiguous().split([3, 1], 1)
        person, target = person.contiguous(), target.contiguous()
        wanted = composite(garment, target, wanted_blend)
        error = composite(garment, torch.tanh(colour), torch.sigmoid(opacity)) - wanted
        # What the generator must paint itself is a small part of the picture, and the hard part.
        to_paint = (person - target).abs().amax(1, keepdim=True).mul(5).clamp(max=1)
        weights = 1 + self.paint_weight * to_paint * (1 - wanted_blend)
        # Off the warped garment the blend mask is free to help erase the old top.
        blend = functional.binary_cross_entropy_with_logits(opacity, wanted_blend, mask + 0.02)
        losses = {
            "picture": (weights * (10 * error.abs() + 5 * error.square())).mean(),
            "edges": 5 * _edges(error),
            "blend": 3 * blend,
        }
        if self.hue_weight:
            hue_error = error - error.mean(1, keepdim=True)
            losses["hue"] = self.hue_weight * (weights * hue_error.abs()).mean()
        return losses


class PolishStage(BlendStage):
    """Learn to trust the warp's own outline, and to paint without coloured fringes."""

    rate = 1.6e-3
    end_rate = rate / 3
    stream = 4
    flow_noise = 0.0
    outer_blocks_from = 0.0
    hue_weight = 15.0

    def initialise(self) -> None:
        """Go on from the last stage's weights."""


class SecondBlendStage(PolishStage):
    """More practice at what is left: erasing the old top, and painting skin."""

    rate = 2.8e-3
    end_rate = rate / 3
    stream = 5
    flow_noise = 1.0
    paint_weight = 4.0


class SecondPolishStage(PolishStage):
    rate = 8e-4
    end_rate = rate / 3
    stream = 7
    paint_weight = 4.0
