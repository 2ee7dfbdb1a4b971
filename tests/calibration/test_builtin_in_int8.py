"""Trained weights on real photos. `-s` prints the figures."""

import numpy as np
import pytest

from metafit import TryOn
from metafit.building.build import build_bundle
from metafit.building.options import BuildOptions
from metafit.bundle.measures import mask_iou
from metafit.datasets.own_garments import worn_top
from metafit.datasets.pairs import dataroot_pairs
from metafit.evaluation.parity import compare_on_photos
from metafit.evaluation.samples import Photos
from metafit.models.checkpoint import load_checkpoint


@pytest.mark.slow
def test_the_built_in_model_keeps_its_pictures_and_its_fit(reference_data, tmp_path):
    viton, bundle, given = reference_data / "viton", tmp_path / "bundle", tmp_path / "pairs.txt"
    given.write_text("\n".join((viton / "cross_pairs.txt").read_text().splitlines()[:32]))
    build_bundle(BuildOptions(bundle, target="cpu", precision="int8", dataroot=viton, pairs=given))

    network, overlaps = load_checkpoint().network, []
    with TryOn.load(bundle) as model:
        photos = Photos(dataroot_pairs(viton, viton / "cross_pairs.txt")[32:], model.pipeline)
        _, unseen = compare_on_photos(model.session.backend, model.session.network, network, photos)
        for pair in dataroot_pairs(viton, viton / "same_pairs.txt"):
            pixels = photos.pixels(pair)
            worn = worn_top(pair.person)
            results = network.answer(pixels), *model.session.backend.run([pixels], ["warped_mask"])
            overlaps.append([mask_iou(result["warped_mask"][0], worn) for result in results])
    before, after = np.mean(overlaps, axis=0)
    print(
        f"mean {unseen.mean}\nworst {unseen.worst}\nIoU {before:.4f} in fp32, {after:.4f} in int8"
    )
    assert unseen.mean["psnr_db"] >= 40
    assert before > 0.5
    assert before - after < 0.005
