import csv
import io
import random

import pytest

from metafit.batch.names import folded, result_stems
from metafit.batch.pairs import Pair, crossed_pairs, dataroot_pairs
from metafit.batch.pairs_file import read_names
from metafit.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "pairs").write_bytes(text.encode() if isinstance(text, str) else text)
        return list(read_names(tmp_path / "pairs"))

    return read


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg b.png\nc.jpg d.JPG",
        "a.jpg\tb.png\r\nc.jpg \t d.JPG\r\n",
        "\ufeffa.jpg,b.png\rc.jpg, d.JPG,\r",
        "\n  a.jpg    b.png  \n \n;;\nc.jpg;d.JPG\n",
        "person garment\n'a.jpg' 'b.png'\n\"c.jpg\",\"d.JPG\"",
        "Summer range\n\nfoto,kleid\n# x.jpg y.jpg\na.jpg b.png\n#x.jpg y.jpg\nc.jpg d.JPG",
        "cloth,image\nb.png,a.jpg\nd.JPG,c.jpg",
        "Shirts 2024\na.jpg,b.png\nperson,garment\nc.jpg,d.JPG",
        "# garment person\nb.png a.jpg\nd.JPG c.jpg",
        ",Garment file,note,Person file\n0,b.png,new,a.jpg\n1,d.JPG,,c.jpg",
        ",person,garment\n0,a.jpg,b.png\n1,c.jpg,d.JPG",
        "\tcloth\timage\n0\tb.png\ta.jpg\n1\td.JPG\tc.jpg",
        "\ufeffa.jpg b.png\n\ufeffc.jpg d.JPG",
        "“a.jpg” “b.png”\n“c.jpg”,d.JPG",
        "#,person,garment\n1,a.jpg,b.png\n2,c.jpg,d.JPG",
        "order,person,garment\n#1001,a.jpg,b.png\n# 7,x.jpg,y.jpg\n#note\n#N/A,c.jpg,d.JPG",
        "product_id,garment,model_name,person\n7,b.png,Ann,a.jpg\n8,d.JPG,Cy,c.jpg",
        "Product name;Product image;Model image\nTee;b.png;a.jpg\nTop;d.JPG;c.jpg",
        'person,garment,note\r\na.jpg,b.png,"5"" long\n\nx.jpg,y.jpg"\r\nc.jpg,d.JPG,',
        "a.jpg b.png # the red one\nc.jpg\u00a0d.JPG",
    ],
)
def test_every_spelling_reads_alike(read, text):
    assert read(text) == [("a.jpg", "b.png", None), ("c.jpg", "d.JPG", None)]


def test_whatever_a_csv_writer_writes_is_read_back(read):
    draw = random.Random(0)
    for _ in range(300):
        names = ["".join(["a", *draw.choices("ab é,;'\"#_.", k=5), "z.jpg"]) for _ in range(2)]
        text = io.StringIO()
        quoting = draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(text, delimiter=draw.choice(" ,;\t"), quoting=quoting).writerow(names)
        assert read(text.getvalue()) == [(*names, None)]


def test_a_notes_column_changes_nothing_whatever_it_holds(read):
    draw = random.Random(0)
    for _ in range(300):
        order, text = draw.sample(["person", "garment", "note"], 3), io.StringIO()
        table = csv.DictWriter(text, order, delimiter=draw.choice(",;\t"))
        table.writeheader()
        for _ in range(3):
            note = "".join(["n", *draw.choices('a ,;\t"#\n', k=6)])
            table.writerow({"person": "a.jpg", "garment": "b.jpg", "note": note})
        assert read(text.getvalue()) == [("a.jpg", "b.jpg", None)] * 3


def test_a_mask_column_and_windows_folders(read):
    assert read("person,garment,cloth_mask\nx\\a.jpg,b.jpg,m.png\nc.jpg,d.jpg") == [
        ("x/a.jpg", "b.jpg", "m.png"),
        ("c.jpg", "d.jpg", None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my photo.jpg b.jpg", "line 1: .*\nQuote names"),
        ("a.jpg b.jpg\n\nc.jpg", "line 3"),
        ("a.jpg b.jpg\nc d", "line 2"),
        ("a.jpg b.jpg\nmodel_7 shirt_2", "line 2"),
        ("a.jpg b.jpg c.jpg", "line 1"),
        ("a.jpg,b.jpg\n#N/A,d.jpg", "line 2"),
        ("a.jpg,b.jpg\n#REF!\t#REF!", "line 2"),
        ('note,person,garment\n"x\ny",a.jpg,b.jpg\nz,c.jpg', "line 4"),
        ("Models and products\na.jpg b.jpg", "header in line 1, they are columns 1 and 3 of 3"),
        ("person,garment\n", "lists no pairs"),
        ("a.jpg b.jpg".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_dataroot_resolves_masks_and_drops_repeats(tmp_path):
    touch(tmp_path, "test_img/p.jpg", "x.jpg")
    touch(tmp_path / "test_clothes", "a.jpg", "b.jpg", "c.jpg", "c.png", "sub/a.jpg")
    touch(tmp_path / "test_edge", "a.jpg", "a.png", "b.png", "c.png", "sub/a_mask.png")
    garments = ["a.jpg", "./a.jpg", "b.jpg", "c.jpg", "c.png", "sub/a.jpg", "../x.jpg", "a.jpg"]
    (tmp_path / "pairs").write_text("".join(f"p.jpg {name}\n" for name in garments))
    masks = ["a.jpg", "b.png", None, "c.png", "sub/a_mask.png", None]
    assert [pair.mask for pair in dataroot_pairs(tmp_path, tmp_path / "pairs")] == [
        name and tmp_path / "test_edge" / name for name in masks
    ]
    with pytest.raises(InputError, match=r"no folder .*test_img"):
        dataroot_pairs(tmp_path / "test_img", tmp_path / "pairs")


@pytest.mark.parametrize("masks", [None, "shop"])
def test_folders_are_crossed_without_clutter_or_masks(tmp_path, masks):
    people, shop = tmp_path / "people", tmp_path / "shop"
    touch(people, "a.JPG", "b.heic", "._a.JPG", "Thumbs.db", "old/c.jpg")
    touch(shop, "x.jpg", "x_mask.png", "y_face_mask.jpg")
    assert crossed_pairs(people, shop, masks and shop) == [
        Pair(people / person, shop / garment, mask)
        for person in ("a.JPG", "b.heic")
        for garment, mask in (("x.jpg", shop / "x_mask.png"), ("y_face_mask.jpg", None))
    ]


def test_masks_that_cannot_be_matched_are_refused(tmp_path):
    touch(tmp_path, "p.jpg", "shop/x.jpg", "other/y.png", "twice/x.png", "twice/x.webp")
    for masks, message in [
        ("other", "no mask in"),
        ("twice", "keep one"),
        ("other/y.png", "folder of masks"),
    ]:
        with pytest.raises(InputError, match=message):
            crossed_pairs(tmp_path / "p.jpg", tmp_path / "shop", tmp_path / masks)


def test_names_are_unique_short_and_independent_of_order(tmp_path):
    names = ["a.jpg", "a.png", "A.jpg", "x/a.jpg", "../a.jpg", "a__a.jpg", "é.jpg", "e\u0301.jpg"]
    photos = [tmp_path / name for name in [*names, "é" * 120 + ".jpg", "b.jpg"]]
    pairs = [Pair(person, garment) for person in photos for garment in photos]
    stems = result_stems(pairs)
    assert len({folded(stem) for stem in stems}) == len(pairs)
    assert all(len(stem.encode()) <= 240 and "/" not in stem for stem in stems)
    assert result_stems(pairs[::-1]) == stems[::-1]
    assert stems[-1] == "b__b"
