"""Teaching the encoders and flow heads from the known flow and the worn top's outline."""

from functools import lru_cache

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from metafit.models.sampling import sample
from metafit.models.warping import LEVELS
from metafit.plugins.torch_ops import offset_to_flow
from tools.drawing.canvas import WIDTH, Array
from tools.drawing.sample import draw_sample
from tools.training import data, fast
from tools.training.stage import Stage

# The finest level doubles a step's cost and moves the flow least, so it joins for the last part.
FINEST_LEVEL_FROM = 0.92
MAX_DEPTH = 6.0


def _halved(array: Array) -> Array:
    return cv2.resize(array, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


@lru_cache(2 * data.WINDOW)
def _example(seed: int, stream: int, number: int) -> tuple[Array, ...]:
    """Person and garment, then at half size the answers and the garment's silhouette."""
    drawn = draw_sample(seed, stream, number)
    mask = _halved(drawn.mask)
    inside, outside = (
        cv2.distanceTransform(side.view(np.uint8), cv2.DIST_L2, 3)
        for side in (mask > 127, mask <= 127)
    )
    depth = np.maximum(inside - outside + MAX_DEPTH, 0)
    regions = [_halved(region) / np.float32(255) for region in (drawn.worn, drawn.torso)]
    answers = np.dstack([_halved(drawn.flow), *regions])
    return (
        drawn.person,
        drawn.garment,
        drawn.mask,
        answers,
        np.dstack([mask / np.float32(255), depth]),
    )


def _varied(rng: Generator, example: tuple[Array, ...]) -> tuple[Array, ...]:
    mirror = rng.random() < 0.5
    person, garment, mask, answers, shape = (cv2.flip(x, 1) if mirror else x for x in example)
    shift = rng.integers(-3, 4, 2)

    def moved(array: Array, by: Array) -> Array:
        padded = cv2.copyMakeBorder(array, 6, 6, 6, 6, cv2.BORDER_REPLICATE)
        return padded[6 - by[1] :, 6 - by[0] :][: array.shape[0], : array.shape[1]]

    person, answers = moved(person, 2 * shift), moved(answers, shift)
    answers[..., 0] = (-1 if mirror else 1) * answers[..., 0] - 2 * shift[0]
    answers[..., 1] -= 2 * shift[1]
    if rng.random() < 0.3:
        garment = 255 - garment
    return data.regrade(rng, person), data.regrade(rng, garment), mask, answers, shape


def _resized(x: Tensor, width: int) -> Tensor:
    return x if x.shape[3] == width else functional.avg_pool2d(x, x.shape[3] // width)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    totals = (values * weights).sum((1, 2, 3)) / (weights.sum((1, 2, 3)) + 1)
    return totals.mean()


def _bending(flow: Tensor, weights: Tensor) -> Tensor:
    across = _mean(flow.diff(n=2, dim=3).abs(), weights[..., 1:-1])
    return across + _mean(flow.diff(n=2, dim=2).abs(), weights[:, :, 1:-1])


def _outline_loss(displacement: Tensor, shape: Tensor, worn: Tensor) -> Tensor:
    """One minus IoU, plus a pull by distance that reaches pixels far from any edge."""
    mask, depth = sample(shape, offset_to_flow(displacement), padding="zeros").split(1, 1)
    overlap = (mask * worn).sum((1, 2, 3))
    iou = overlap / ((mask + worn).sum((1, 2, 3)) - overlap + 1)
    astray = torch.relu((depth - MAX_DEPTH) * (1 - 2 * worn) + 1)
    return 1 - iou.mean() + 0.1 * astray.sum() / worn.sum()


class WarpStage(Stage):
    rate = 3e-3
    end_rate = rate / 10
    stream = 0

    def trained(self) -> list[nn.Module]:
        return [self.network.person_encoder, self.network.garment_encoder, self.network.heads]

    def initialise(self) -> None:
        for name, parameter in self.network.heads.named_parameters():
            if ".offset." in name:
                nn.init.zeros_(parameter)

    def losses(self, rng: Generator, step: int) -> dict[str, Tensor]:
        numbers = data.drawing_numbers(rng, step, self.batch)
        examples = [_varied(rng, _example(self.seed, self.stream, number)) for number in numbers]
        people, garments, masks, answers, shapes = zip(*examples, strict=True)
        levels = LEVELS if step >= FINEST_LEVEL_FROM * self.steps else LEVELS - 1
        with torch.autocast("cpu", torch.bfloat16):
            displacements = self.network.displacements(
                self.network.person_encoder(data.pictures(people), levels),
                self.network.garment_encoder(data.pictures(garments) * data.masks(masks), levels),
                fast.correlation,
            )
        # From here on, flows are in the picture's pixels and at most half its size.
        flows = [
            _resized(level.contiguous(), min(level.shape[3], WIDTH // 2)) * (WIDTH / level.shape[3])
            for level in displacements
        ]
        truth, worn, torso = data.stacked(answers).contiguous().split([2, 1, 1], 1)
        # Off the top the true flow only continues the torso's, which keeps the field calm.
        trust = 0.02 + 0.4 * worn + 0.6 * torso
        errors = []
        for flow in flows:
            weights = _resized(trust, flow.shape[3])
            wanted = _resized(truth * trust, flow.shape[3]) / weights
            errors.append(_mean((flow - wanted).abs(), weights))
        core = (functional.avg_pool2d(_resized(torso, WIDTH // 4), 5, 1, 2) > 0.95).float()
        coarse = _resized(flows[-1], WIDTH // 4)
        return {
            "flow": 0.025 * errors[-1],
            "coarse flows": 0.008 * torch.stack(errors[:-1]).sum(),
            "outline": _outline_loss(flows[-1] / 2, data.stacked(shapes).contiguous(), worn),
            "bending": 0.12 * _bending(coarse, core) + 0.01 * _bending(coarse, 1 - core),
        }


class SecondWarpStage(WarpStage):
    rate = 2e-3
    end_rate = rate / 10
    stream = 6

    def initialise(self) -> None:
        """Go on from the first round's weights."""
