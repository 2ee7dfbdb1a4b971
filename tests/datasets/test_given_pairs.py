import pytest

from metafit.datasets.pairs import Pair, given_pairs
from metafit.errors import InputError


def touch(folder, *names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()
    return folder


def test_folders_are_paired_off_so_that_every_photo_is_used(tmp_path):
    people = touch(tmp_path / "people", "a.jpg", "b.jpg", "c.jpg")
    shirts = touch(tmp_path / "shirts", "x.jpg", "x_mask.png", "y.jpg")
    x, y = (shirts / "x.jpg", shirts / "x_mask.png"), (shirts / "y.jpg", None)
    assert given_pairs(person=people, garment=shirts) == [
        Pair(people / "a.jpg", *x),
        Pair(people / "b.jpg", *y),
        Pair(people / "c.jpg", *x),
    ]
    (tmp_path / "pairs.txt").write_text("c.jpg y.jpg\n")
    assert given_pairs(None, tmp_path / "pairs.txt", people, shirts) == [Pair(people / "c.jpg", *y)]


@pytest.mark.parametrize("given", ["d", "p", "h", "g", "m", "hp", "hm", "dph", "dpm", "dhg"])
def test_half_of_the_options_are_refused(tmp_path, given):
    assert given_pairs() == []
    with pytest.raises(InputError, match="give either"):
        given_pairs(*(tmp_path if option in given else None for option in "dphgm"))


def test_a_network_for_tops_gets_no_trousers_or_dresses(tmp_path, caplog):
    for folder in ("image", "cloth"):
        touch(tmp_path / folder, "a.jpg", "b.jpg", "c.jpg")
    rows = ["b.jpg b.jpg lower", "c.jpg c.jpg dresses", "a.jpg a.jpg upper", "a.jpg a.jpg"]
    (pairs := tmp_path / "pairs.txt").write_text("\n".join(rows))
    assert given_pairs(tmp_path, pairs) == [
        Pair(tmp_path / "image/a.jpg", tmp_path / "cloth/a.jpg")
    ]
    assert "leaving out 2 pairs" in caplog.text
    outfits = given_pairs(tmp_path, pairs, modes=("full", "upper", "lower"))
    assert [pair.mode for pair in outfits] == ["lower", "full", "upper", None]
    pairs.write_text("\n".join(rows[:2]))
    with pytest.raises(InputError, match="only tops"):
        given_pairs(tmp_path, pairs)
