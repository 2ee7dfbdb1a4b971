import numpy as np
import pytest
import torch

from metafit.bundle.measures import mask_iou
from metafit.datasets.own_garments import worn_top
from metafit.datasets.pairs import dataroot_pairs
from metafit.images import garment_pixels, person_pixels
from metafit.models.checkpoint import load_checkpoint
from metafit.models.lite import BUILT_IN
from tools.drawing.sample import draw_sample
from tools.training import data


@pytest.fixture(scope="module")
def network():
    return load_checkpoint(BUILT_IN).network


def test_the_weights_fit_in_five_megabytes():
    assert BUILT_IN.stat().st_size <= 5_000_000


def test_folding_its_norms_leaves_nothing_for_fp16_to_round(network):
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    scales = torch.cat([norm.weight / norm.running_var.sqrt() for norm in norms])
    assert (scales == 1).all()


@torch.no_grad()
def test_it_dresses_figures_that_it_has_not_seen(network):
    samples = [draw_sample(0, 8, number) for number in range(8)]
    person, garment, target = (
        data.pictures([getattr(sample, name) for sample in samples])
        for name in ("person", "garment", "target")
    )
    tryon = network(person, garment, data.masks([sample.mask for sample in samples]))["tryon"]
    error, to_change = (tryon - target).abs().mean(1), (person - target).abs().mean(1)
    assert error[to_change > 0.2].mean() < to_change[to_change > 0.2].mean() / 2
    assert error[to_change == 0].mean() * 127.5 < 4


def test_the_warped_mask_overlaps_real_worn_tops(network, reference_data):
    viton, size, overlaps = reference_data / "viton", (256, 192), []
    for pair in dataroot_pairs(viton, viton / "same_pairs.txt")[:24]:
        garment, mask = garment_pixels(pair.garment, pair.mask, size)
        pixels = {"garment_pixels": garment, "mask_pixels": mask}
        made = network.answer(pixels | {"person_pixels": person_pixels(pair.person, size)})
        overlaps.append(mask_iou(made["warped_mask"][0], worn_top(pair.person)))
    assert np.mean(overlaps) >= 0.75
