import numpy as np
import pytest
from PIL import Image

from metafit.datasets.own_garments import not_their_own, worn_top
from metafit.datasets.pairs import Pair
from metafit.errors import InputError


@pytest.mark.parametrize(
    ("rows", "unlisted", "others"),
    [
        (["p/000038_0 g/000038_1", "p/00006_00 g/00006_00", "p/Anna g/anna"], "", []),
        (["p/000038_0 g/000129_1", "p/00006_00 g/00008_00"], "", [0, 1]),
        (["p/anna g/tee"], "g/anna", [0]),
        (["p/anna g/tee", "p/ben g/tee", "p/IMG_1 g/IMG_2", "p/1_0 g/2_0"], "", []),
        (["all/anna all/tee"], "", []),
        (["all/a_0 all/b_1"], "all/a_1", [0]),
        (["p/anna g/tee", "p/anna g/polo", "p/ben g/tee"], "", [0, 1]),
        (["p/anna g/tee", "p/anna g/anna"], "", [0]),
    ],
)
def test_names_tell_who_wears_something_else(tmp_path, rows, unlisted, others):
    for name in " ".join([*rows, unlisted]).split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jpg").touch()
    pairs = [Pair(*(tmp_path / f"{name}.jpg" for name in row.split())) for row in rows]
    assert list(not_their_own(pairs)) == [pairs[at] for at in others]


@pytest.mark.parametrize(
    ("person", "labels", "top"),
    [
        ("test_img/1_0.jpg", "test_parse/1_0.png", [5, 6, 7]),
        ("train_img/1_0.jpg", "train_label/1_0.png", [4]),
        ("image/1_00.jpg", "image-parse-v3/1_00.png", [5, 6, 7]),
        ("images/1_0.jpg", "label_maps/1_4.png", [4]),
    ],
)
def test_each_data_set_numbers_the_top_in_its_own_way(tmp_path, person, labels, top):
    assert worn_top(tmp_path / person) is None
    (file := tmp_path / labels).parent.mkdir()
    (tmp_path / person).parent.mkdir()
    Image.new("RGB", (40, 50)).save(tmp_path / person)
    numbers = Image.fromarray(np.arange(20, dtype=np.uint8).reshape(5, 4))
    numbers.putpalette(range(60, 0, -1))
    numbers.save(file)
    assert np.flatnonzero(worn_top(tmp_path / person)).tolist() == top
    for cause, wrong in {"colours": numbers.convert("RGB"), "5x5": numbers.resize((5, 5))}.items():
        wrong.save(file)
        with pytest.raises(InputError, match=cause):
            worn_top(tmp_path / person)
