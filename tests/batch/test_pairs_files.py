import csv
import io
import random
import re
from pathlib import Path

import pytest

from metafit.datasets.layouts import Layout, layouts_in
from metafit.datasets.pairs import (
    Pair,
    crossed_pairs,
    dataroot_pairs,
    garments_with_masks,
    listed_pairs,
)
from metafit.datasets.pairs_file import read_names
from metafit.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "pairs").write_bytes(text.encode() if isinstance(text, str) else text)
        return [row[:3] for row in read_names(tmp_path / "pairs", lambda _: False)]

    return read


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg b.png\nc.jpg d.JPG",
        "a.jpg\t\tb.png\nc.jpg d.JPG",
        "a.jpg\tb.png\r\nc.jpg \t d.JPG\r\n",
        "\ufeffa.jpg,b.png\rc.jpg, d.JPG,\r",
        "\n  a.jpg  ;  b.png  \n \n;;\nc.jpg;d.JPG\n",
        "person garment\n'a.jpg' 'b.png'\nc.jpg 'd.JPG'",
        "person\t\tgarment\na.jpg\tb.png\nc.jpg\td.JPG",
        "Products & models\na.jpg,b.png\nc.jpg,d.JPG",
        "a.jpg b.png upper\nc.jpg d.JPG upper",
        "a.jpg\tb.png\t0\nc.jpg\td.JPG\t2",
        "a.jpg,b.png # red\nc.jpg,d.JPG",
        "garment,person\nb.png a.jpg\nd.JPG c.jpg",
        "person,garment,agnostic_mask\na.jpg,b.png,x.png\nc.jpg,d.JPG,y.png",
        "Summer range\n\nfoto,kleid\n# x.jpg y.jpg\na.jpg b.png\n#x.jpg y.jpg\nc.jpg d.JPG",
        "cloth,image\nb.png,a.jpg\nd.JPG,c.jpg",
        "Shirts 2024\nperson,garment\na.jpg,b.png\nperson,garment\nc.jpg,d.JPG",
        "# garment person\nb.png a.jpg\nd.JPG c.jpg",
        ",Garment file,note,Person file\n0,b.png,new,a.jpg\n1,d.JPG,,c.jpg",
        ",person,garment\n0,a.jpg,b.png\n1,c.jpg,d.JPG",
        "\tcloth\timage\n0\tb.png\ta.jpg\n1\td.JPG\tc.jpg",
        "\ufeffa.jpg b.png\n\ufeffc.jpg d.JPG",
        "“a.jpg” “b.png”\n“c.jpg” d.JPG",
        "#,person,garment\n1,a.jpg,b.png\n2,c.jpg,d.JPG",
        "order,person,garment\n#1001,a.jpg,b.png\n# 7,x.jpg,y.jpg\n#note\n#N/A,c.jpg,d.JPG",
        "product_id,garment,model_name,person\n7,b.png,Ann,a.jpg\n8,d.JPG,Cy,c.jpg",
        "Product name;Product image;Model image\nTee;b.png;a.jpg\nTop;d.JPG;c.jpg",
        'person,garment,note\r\na.jpg,b.png,"5"" long,\n\n# wide"\r\nc.jpg,d.JPG,',
        "a.jpg b.png # the red one\nc.jpg\u00a0d.JPG",
    ],
)
def test_every_spelling_reads_alike(read, text):
    assert read(text) == [("a.jpg", "b.png", ""), ("c.jpg", "d.JPG", "")]


def test_whatever_a_csv_writer_writes_is_read_back(read):
    draw = random.Random(0)
    for _ in range(300):
        names = ["".join(["a", *draw.choices("ab é,;'\"#_.", k=5), "z.jpg"]) for _ in range(2)]
        text = io.StringIO()
        quoting = draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(text, delimiter=draw.choice(" ,;\t"), quoting=quoting).writerow(names)
        assert read(text.getvalue()) == [(*names, "")]


def test_a_notes_column_changes_nothing_whatever_it_holds(read):
    draw = random.Random(0)
    for _ in range(300):
        order, text = draw.sample(["person", "garment", "note"], 3), io.StringIO()
        table = csv.DictWriter(text, order, delimiter=draw.choice(",;\t"))
        table.writeheader()
        for _ in range(3):
            note = "".join(["n", *draw.choices('a ,;\t"#\n', k=6)])
            table.writerow({"person": "a.jpg", "garment": "b.jpg", "note": note})
        assert read(text.getvalue()) == [("a.jpg", "b.jpg", "")] * 3


@pytest.mark.parametrize("heading", ["mask", "cloth_mask", "Garment mask file", "edge"])
def test_a_mask_column(read, heading):
    assert read(f"person,garment,person_mask,{heading}\na.jpg,b.jpg,x.png,m.png\nc.jpg,d.jpg") == [
        ("a.jpg", "b.jpg", "m.png"),
        ("c.jpg", "d.jpg", ""),
    ]


def test_every_row_gives_its_pair_or_an_error_with_its_number(read):
    draw, refused = random.Random(0), 0
    spoilers = ["#N/A", "#REF!", "model_a", "white shirt", "garment", '"', "〃", "-", "0"]
    for _ in range(800):
        separator, ending = draw.choice("\t,;| "), draw.choice(["\n", "\r\n", "\r"])
        headed = draw.random() < 0.7
        order = ["person", "garment", *draw.sample(["note", "person_mask"], draw.randint(0, 2))]
        order = draw.sample(order, len(order)) if headed else order[:2]
        lines = draw.choice([[], ["Autumn"], ['# 5" heels']]) + [separator.join(order)] * headed
        wanted, spoiled, dittos = [], [], []
        for at in range(draw.randint(1, 6)):
            lines += draw.choice([[], [], [""], [separator * 2], ["# x.jpg y.jpg"]])
            row = {"person": f"p{at}.jpg", "garment": f"g{at}.PNG", "person_mask": "m.png"}
            row["note"] = draw.choice(["new", "new", "model", '5"', "#N/A", '"'])
            wanted.append((row["person"], row["garment"], ""))
            if draw.random() < 0.15 and (headed or at):
                for role in draw.sample(["person", "garment"], draw.randint(1, 2)):
                    row[role] = draw.choice(spoilers)
                spoiled.append(len(lines) + 1)
            if row["note"] == '"' and "note" in order:
                dittos.append(len(lines) + 1)
            lines.append(separator.join(row[column] for column in order))
        text = ending.join(lines)
        try:
            names, number = read(text), None
        except InputError as error:
            names, number = None, int(re.search(r", line (\d+):", str(error))[1])
        if number:
            refused += 1
            assert number in spoiled[:1] + dittos, text
        else:
            assert (names, spoiled) == (wanted, []), text
    assert 150 < refused < 500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my photo.jpg b.jpg", "line 1: .*quoted"),
        ("a.jpg b.jpg\n\nc.jpg", "line 3"),
        ("a.jpg b.jpg\nc d", "line 2"),
        ("a.jpg b.jpg\nmodel_7 shirt_2", "line 2"),
        ("a.jpg b.jpg c.jpg", "line 1"),
        ("a.jpg,b.jpg\n#N/A,d.jpg", "line 2"),
        ("a.jpg,b.jpg\n#REF!\t#REF!", "line 2"),
        ('note,person,garment\n"x\ny",a.jpg,b.jpg\nz,c.jpg', "line 4"),
        ("Models and products\na.jpg b.jpg", "line 2: .* under 'Models' and 'products' of line 1"),
        ("#N/A,#N/A\na.jpg,b.jpg", "line 1"),
        ("white shirt,model\na.jpg,b.jpg", "line 1"),
        ("person,garment\na.jpg,b.jpg\ngarment,person\nd.jpg,c.jpg", "line 3"),
        ("person\tgarment\tmask\na.jpg\t\tm.jpg", "line 2"),
        ("person,garment,mask\na.jpg,b.jpg,#N/A", "line 2"),
        (
            'person,garment,note\na.jpg,b.jpg,"\nc.jpg,d.jpg,"',
            "line 2: .* is not closed on this line",
        ),
        (b"PK\3\4\0\xff", "save it as CSV"),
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
    with pytest.raises(InputError, match="is not a data set"):
        dataroot_pairs(tmp_path / "test_img", tmp_path / "pairs")


@pytest.mark.parametrize("masks", [None, "shop"])
def test_folders_are_crossed_without_clutter_or_masks(tmp_path, masks):
    people, shop = tmp_path / "people", tmp_path / "shop"
    touch(people, "a.JPG", "b.mpo", "._a.JPG", "Thumbs.db", "old/c.jpg")
    touch(shop, "x.jpg", "x_mask.png", "y_face_mask.jpg")
    assert list(crossed_pairs(people, shop, masks and shop)) == [
        Pair(people / person, shop / garment, mask)
        for person in ("a.JPG", "b.mpo")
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


@pytest.mark.parametrize(
    "masks",
    [
        {"b.jpg": "b_MASK.JPG", "c.jpg": "c-mask.jpg", "d.png": "D Mask.png"},
        {"Shirt.JPG": "shirt_mask.jpg", "e.jpg": "e.mask.png", "damask.jpg": None, "da.jpg": None},
        {"café.jpg": "cafe\u0301_mask.png", "U\u0308.jpg": "ü_mask.png"},
        {"A.jpg": None, "a.jpg": "a_mask.png", "b.jpg": None, "b.png": None},
    ],
)
def test_masks_are_known_however_they_are_spelled(tmp_path, masks):
    touch(tmp_path, *masks, *filter(None, masks.values()))
    found = garments_with_masks(tmp_path, None)
    assert {garment.name: mask and mask.name for garment, mask in found} == masks


def test_photos_are_found_however_they_are_spelled(tmp_path):
    touch(tmp_path, "test_img/E\u0301te\u0301/zoe\u0308.jpg", "test_img/a.jpg", "test_img/A.jpg")
    touch(tmp_path, "test_clothes/Tee.JPG", "test_edge/tee.png")
    rows = ["Été\\zoë.jpg tee.jpg", "A.jpg Tee.JPG", "A.jpg TEE.jpg", "a.JPG Tee.JPG"]
    (tmp_path / "pairs").write_text("\n".join(rows))
    outfit = tmp_path / "test_clothes/Tee.JPG", tmp_path / "test_edge/tee.png"
    assert dataroot_pairs(tmp_path, tmp_path / "pairs") == [
        Pair(tmp_path / "test_img" / name, *outfit)
        for name in ("E\u0301te\u0301/zoe\u0308.jpg", "A.jpg", "a.JPG")  # the last could be either
    ]


def test_a_first_row_without_endings_is_no_title(tmp_path, caplog):
    touch(tmp_path, "test_img/anna.jpg", "test_clothes/blue.jpg")
    (tmp_path / "pairs").write_text("foto,kleid\nanna.jpg,blue.jpg")
    assert len(dataroot_pairs(tmp_path, tmp_path / "pairs")) == 1
    assert "line 1 names no photo" in caplog.text
    (tmp_path / "pairs").write_text("anna,blue\nanna.jpg,blue.jpg")
    with pytest.raises(InputError, match="line 1"):
        dataroot_pairs(tmp_path, tmp_path / "pairs")


@pytest.mark.parametrize(
    ("root", "pairs", "folders", "others"),
    [
        (".", "test_pairs.txt", "test_img test_color test_edge", "train_img train_color"),
        (".", "pairs.txt", "test_img test_clothes test_edge", "train_img train_color"),
        (".", "train_pairs.txt", "train_img train_color train_edge", "test_img test_color"),
        ("test", "test_pairs.txt", "test/image test/cloth test/cloth-mask", ""),
        (
            ".",
            "train_pairs.txt",
            "train/image train/cloth train/cloth-mask",
            "test/image test/cloth",
        ),
        (".", "test_pairs_paired_1018.txt", "test/image test/cloth test/cloth_mask-bytedance", ""),
        ("dresses", "test_pairs_paired.txt", "dresses/images dresses/images dresses/masks", ""),
    ],
)
def test_data_sets_are_taken_as_distributed(tmp_path, root, pairs, folders, others):
    files = [
        f"{at}/{name}"
        for at, name in zip(folders.split(), ["0.jpg", "1.jpg", "1.png"], strict=True)
    ]
    touch(tmp_path, *files, *(f"{at}/{name}.jpg" for at in others.split() for name in "01"))
    (tmp_path / pairs).write_text("0.jpg 1.jpg upper\n")
    assert dataroot_pairs(tmp_path / root, tmp_path / pairs) == [
        Pair(*(tmp_path / file for file in files), "upper")
    ]


def test_each_row_finds_its_kind_of_garment_unless_two_have_it(tmp_path):
    touch(tmp_path / "upper_body/images", "a_0.jpg", "a_1.jpg")
    touch(tmp_path / "dresses/images", "b_0.jpg", "b_1.jpg")
    (tmp_path / "test_pairs.txt").write_text("a_0.jpg\ta_1.jpg\t0\nb_0.jpg\tb_1.jpg\t2\n")
    pairs = dataroot_pairs(tmp_path, tmp_path / "test_pairs.txt")
    assert [pair.garment.parts[-3] for pair in pairs] == ["upper_body", "dresses"]
    touch(tmp_path / "dresses/images", "a_0.jpg", "a_1.jpg")
    with pytest.raises(InputError, match=r"a_0\.jpg is in both"):
        dataroot_pairs(tmp_path, tmp_path / "test_pairs.txt")


@pytest.mark.parametrize(
    ("text", "modes"),
    [
        ("a.jpg b.jpg upper\na.jpg b.jpg lower # new\na.jpg b.jpg 1", ["upper", "lower", None]),
        ("a.jpg,b.jpg,Lower body\na.jpg,b.jpg,dresses\na.jpg,b.jpg,", ["lower", "full", None]),
        ("Cloth type;garment;person\nupper_body;b.jpg;a.jpg\nDress;b.jpg;a.jpg", ["upper", "full"]),
        ("person,garment\na.jpg,b.jpg,lower", ["lower"]),
        ("person,garment,price\na.jpg,b.jpg,lower", [None]),
    ],
)
def test_a_rows_category_is_its_mode(tmp_path, text, modes):
    (tmp_path / "pairs").write_text(text)
    pairs = listed_pairs([Layout(tmp_path, tmp_path, tmp_path)], tmp_path / "pairs")
    assert list(pairs) == [Pair(tmp_path / "a.jpg", tmp_path / "b.jpg", None, m) for m in modes]


def test_dress_codes_folders_give_the_mode(tmp_path, monkeypatch):
    for number, kind in enumerate(["upper_body", "lower_body", "dresses"]):
        touch(tmp_path / kind / "images", f"{number}_0.jpg", f"{number}_1.jpg")
    (file := tmp_path / "pairs").write_text("".join(f"{n}_0.jpg {n}_1.jpg {n}\n" for n in range(3)))
    modes = [pair.mode for pair in listed_pairs(layouts_in(tmp_path, file), file)]
    assert modes == ["upper", "lower", "full"]
    monkeypatch.chdir(tmp_path / "dresses")
    assert {pair.mode for pair in listed_pairs(layouts_in(Path(), file), file)} == {"full"}


@pytest.mark.parametrize(
    ("is_dataroot", "name", "header", "person", "said"),
    [
        (True, "any.txt", "", "b.png", "garment first;"),
        (True, "test_pairs.txt", "person garment\n", "a.png", ""),
        (False, "test_pairs.txt", "", "b.png", "garment first;"),
        (False, "mine.txt", "", "a.png", "person first;"),
        (False, "mine.txt", "garment person\n", "b.png", ""),
    ],
)
def test_pasta_gans_lists_have_the_garment_first(
    tmp_path, is_dataroot, name, header, person, said, caplog
):
    touch(tmp_path, "image/a.png", "image/b.png", "keypoints/a_keypoints.json", "parsing/a.png")
    (file := tmp_path / name).write_text(f"{header}a.png b.png\n")
    layouts = layouts_in(tmp_path, file) if is_dataroot else [Layout(*[tmp_path / "image"] * 3)]
    [pair] = listed_pairs(layouts, file)
    assert (pair.person.name, pair.mask, layouts[0].annotations) == (person, None, tmp_path)
    assert said in caplog.text if said else not caplog.text
