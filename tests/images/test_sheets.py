import numpy as np
import pytest
from drawn_photos import scene

from metafit import sheets
from metafit.sheets import flow_picture, lettering, sheet, tensor_picture


def test_a_sheet_holds_each_picture_in_its_place():
    pictures = [scene(seed, (30, 40)) for seed in range(3)]
    grey = np.full((40, 30, 1), 7, np.uint8)
    page = sheet([[pictures[0], np.asarray(pictures[1])], [pictures[2], grey], [grey]])
    assert page.size == (72, 136)
    for picture, (x, y) in zip(pictures, [(4, 4), (38, 4), (4, 48)], strict=True):
        assert page.crop((x, y, x + 30, y + 40)).tobytes() == picture.tobytes()
    assert page.getpixel((38, 48)) == (7, 7, 7)


def test_titles_are_drawn_above():
    assert np.asarray(sheet([[scene()]], ["person"]))[:22].min() < 100


@pytest.mark.parametrize("letters", ["éñ", "жд", "衬衫", "\u0e01\u0e02"])
def test_no_two_letters_are_the_same_box(letters):
    first, second = (sheet([[scene()]], [letter]).tobytes() for letter in letters)
    assert first != second


def test_without_system_fonts_accents_go_and_other_letters_are_spelled_out(monkeypatch):
    monkeypatch.setattr(sheets, "_fonts", lambda: [sheets._own_font()])
    assert lettering("Zoe\u0308 Dvořák 衬\n")[0] == r"Zoe Dvorak \u886c\n"


def test_flow_colours():
    y, x = np.meshgrid(np.linspace(-1, 1, 64), np.linspace(-1, 1, 48), indexing="ij")

    def colour(right, down):
        return flow_picture(np.stack([x + right, y + down]).astype(np.float32)).getpixel((9, 9))

    assert colour(0, 0) == (255, 255, 255)
    assert colour(1, 0)[0] == 255 > 9 > max(colour(1, 0)[1:])
    assert np.allclose(colour(-1, 0), (0, 255, 255), atol=4)
    assert np.allclose(colour(0, 0.25), (191, 255, 129), atol=4)


def test_pictures_and_masks_have_their_own_ranges():
    assert tensor_picture(np.float32([[[-1]], [[0]], [[2]]])).getpixel((0, 0)) == (0, 128, 255)
    assert tensor_picture(np.float32([[[0, 0.2, 1]]])).tobytes() == bytes([0, 51, 255])
