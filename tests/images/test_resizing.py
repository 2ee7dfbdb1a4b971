import cv2
import numpy as np
import pytest
from drawn_photos import encoded
from PIL import Image

from metafit.images.inputs import read_photo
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


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(600, 400), (216, 384), (253, 117), (806, 605), (3000, 7)])
def test_a_photo_of_any_shape_keeps_the_detail_asked_for(size, kind):
    read = read_photo(encoded(Image.new("RGB", size[::-1]), kind), 195)
    zoom = max(read.pixels.shape) / max(size)
    assert 195 <= max(read.pixels.shape) < 2 * 195
    assert read.pixels.shape[:2] == pytest.approx(np.multiply(size, zoom), abs=1)
