import numpy as np
from drawn_photos import shirt, shirt_mask

from metafit.images.garment_reader import NETWORK_SIZE, Kind, network_input
from tools.garment_reader.dataset import KINDS, Photo
from tools.garment_reader.examples import Examples, Material


def test_examples_of_every_kind_fit_the_network():
    pixels, mask = np.asarray(shirt(scale=2)), np.asarray(shirt_mask(2))
    photos = [Photo(pixels, mask, kind) for kind in sorted(set(KINDS.values()))]
    examples = Examples(Material.of(photos), np.random.default_rng(0))
    unseen = set(Kind)
    for count in range(2000):
        example = examples.draw()
        assert example.mask is None or example.mask.shape == example.pixels.shape[:2]
        assert network_input(example.pixels)[0].shape == (*NETWORK_SIZE, 3)
        unseen.discard(example.kind)
        if count > 50 and not unseen:
            break
    assert not unseen
