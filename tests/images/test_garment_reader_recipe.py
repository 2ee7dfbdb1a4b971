import numpy as np
import pytest
import torch
from drawn_photos import shirt, shirt_mask
from torch.nn import functional

from metafit.images.garment_reader import NETWORK_SIZE, Kind, network_input
from tools.garment_reader.dataset import KINDS, Photo
from tools.garment_reader.depthwise import Depthwise
from tools.garment_reader.examples import Examples


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 1), (5, 2)])
def test_the_quick_depthwise_gradients_are_pytorchs(size, stride):
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape).requires_grad_() for shape in [(2, 12, 8, 5), (12, 1, size, size), 12]
    ]
    quick = Depthwise.apply(*inputs, stride)
    plain = functional.conv2d(*inputs, stride, size // 2, groups=12)
    grad = torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (quick, plain)))


def test_examples_of_every_kind_fit_the_network():
    pixels, mask = np.asarray(shirt(scale=2)), np.asarray(shirt_mask(2))
    photos = [Photo(pixels, mask, kind) for kind in sorted(set(KINDS.values()))]
    examples = Examples(photos, np.random.default_rng(0))
    made = [make() for make in (examples.with_mask, examples.without_mask) * 50]
    assert {example.kind for example in made} == set(Kind)
    assert all(example.mask.shape == example.pixels.shape[:2] for example in made[::2])
    assert all(network_input(example.pixels).shape == (*NETWORK_SIZE, 3) for example in made)
