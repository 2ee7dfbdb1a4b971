"""A path through the generator that hands the person on unchanged.

Every pixel of the result passes a stride-2 convolution, a doubling by repetition and a tanh.
Learning to undo these along with everything else is slow and leaves faces soft. So some of the
outermost level's channels are fitted to that alone, and then held fixed.
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from tools.drawing.canvas import HEIGHT, WIDTH
from tools.drawing.sample import draw_sample
from tools.training import data, fast

CHANNELS = 27
_PATCH = 40
# Where the pieces of the approximate inverse of tanh start, and their slopes, as a first guess.
_BENDS = ((0.5, 0.9), (0.78, 2.2), (0.91, 7.0), (-0.55, -1.1), (-0.82, -3.5))


def _first_guess() -> list[Tensor]:
    stem, stem_bias = torch.zeros(CHANNELS, 3, 3, 3), torch.zeros(CHANNELS)
    output, output_bias = torch.zeros(3, CHANNELS, 3, 3), torch.full((3,), -1.1)
    for colour in range(3):
        for phase in range(4):
            channel = 4 * colour + phase
            stem[channel, colour, 1 + phase // 2, 1 + phase % 2] = stem_bias[channel] = 1
            output[colour, channel, 1, 1] = 1.1 / 4
        for index, (start, slope) in enumerate(_BENDS):
            channel, gain = 12 + 3 * index + colour, abs(slope) ** 0.5
            stem[channel, colour, 1:, 1:] = np.sign(start) * gain / 4
            stem_bias[channel] = -abs(start) * gain
            output[colour, channel, 1, 1] = slope / gain
    return [stem, stem_bias, output, output_bias]


def _patches(rng: Generator, people: Tensor, count: int = 8) -> Tensor:
    corners = rng.integers(0, [len(people), HEIGHT - _PATCH, WIDTH - _PATCH], (count, 3))
    patches = torch.stack([people[n, :, y : y + _PATCH, x : x + _PATCH] for n, y, x in corners])
    return patches.contiguous(memory_format=torch.channels_last)


def fit_carry(seed: int, steps: int) -> list[Tensor]:
    """Weights and biases of the first and last convolution, for the carrying channels."""
    rng = np.random.default_rng([seed, 2])
    people = data.pictures([draw_sample(seed, 2, n).person for n in range(1 + steps // 50)])
    weights = [tensor.requires_grad_() for tensor in _first_guess()]
    adam = torch.optim.Adam(weights, betas=(0.95, 0.99))
    for step in range(steps):
        adam.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 200, 1 - step / steps)
        person = _patches(rng, people)
        hidden = torch.relu(functional.conv2d(person, *weights[:2], stride=2, padding=1))
        carried = torch.tanh(fast.upsampled_conv(hidden, *weights[2:]).contiguous())
        adam.zero_grad()
        torch.autograd.backward(functional.smooth_l1_loss(carried, person.contiguous(), beta=0.015))
        adam.step()
    return [tensor.detach() for tensor in weights]
