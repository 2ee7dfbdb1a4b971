import cv2
import numpy as np
import pytest

from metafit.images.resizing import resized


@pytest.mark.parametrize("factor", [1.4, 1.9, 2])
def test_a_large_picture_shrinks_without_aliasing(factor):
    noise = np.random.default_rng(0).integers(0, 256, (round(1000 * factor), round(500 * factor)))
    noise = noise.astype(np.uint8)
    shrunk, averaged = (
        resized(noise, (1000, 500)),
        cv2.resize(noise, (500, 1000), interpolation=cv2.INTER_AREA),
    )
    assert shrunk.shape == (1000, 500)
    assert shrunk.std() == pytest.approx(averaged.std(), rel=0.15)
