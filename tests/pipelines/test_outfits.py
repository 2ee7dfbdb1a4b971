"""A bundle of all three networks, narrow, in Python, through the commands and behind the server."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from drawn_photos import encoded
from fastapi.testclient import TestClient
from outfit_networks import PLACES, annotations_of, narrow_pasta, person, save_pipeline
from PIL import Image
from real_triton import running_triton

from metafit import Annotated, BodyParser, EncodingCache, JointFinder, TryOn
from metafit.bundle.folder import write_manifest
from metafit.cli import bench, export, run
from metafit.errors import AccuracyError, InputError
from metafit.pipelines.outfits import figures
from metafit.pipelines.settings import Settings
from metafit.serve.app import create_app


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def model(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outfit") / "bundle"
    with narrow_pasta():
        assert (
            export.main(["build", *weights, "--backend=onnxruntime", "--threads=1", f"-o{folder}"])
            == 0
        )
    with TryOn.load(folder, threads=1) as model:
        yield model


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["people/me.png", "looks/one.png", "looks/two.png"]):
        Path(name).parent.mkdir(exist_ok=True)
        person(seed).save(name)


def only(model, *jobs):
    """The bundle as if it had been built with these networks alone."""
    manifest = json.loads((model.bundle.folder / "manifest.json").read_text())
    manifest["networks"] = {job: manifest["networks"][job] for job in jobs}
    dropped = {n.probe for job, n in model.bundle.manifest.networks.items() if job not in jobs}
    manifest["files"] = {k: v for k, v in manifest["files"].items() if k not in dropped}
    write_manifest(folder := Path("-".join(jobs)), manifest)
    for name in manifest["files"]:
        (folder / name).symlink_to(model.bundle.folder / name)
    return f"--engine={folder}"


def test_a_picture_with_another_face_is_never_delivered(model, shop, capsys):
    me = person(features=True)
    for call in (model, model, model.trace, lambda *pair: model.batch([pair], on_device=True)):
        with pytest.raises(AccuracyError, match="face is unlike the photo's"):
            call(me, person(1))
    model.pipeline.check([model.prepare_person(me)], lambda: np.asarray(me) // 2 + 9)
    with TestClient(create_app(model)) as client:
        answer = client.post("/tryon", files={"person": encoded(me), "garment": encoded(person(1))})
    assert (answer.status_code, answer.json()["code"]) == (500, "face_changed")


def test_max_side_holds_for_outfits(model, monkeypatch):
    monkeypatch.setattr(model, "settings", Settings(max_side=256))
    assert model(person(0), person(1)).size == (160, 256)


def test_two_photos_go_through_all_three_networks(model):
    trace = model.trace(person(0), person(1))
    assert trace.picture.shape == (512, 320, 3)
    assert trace.upper[200, 160, 0] > 220
    assert trace.lower[..., 2].max() > 220
    chest = np.s_[150:250, 140:180]
    mine, theirs = (np.abs(np.int16(person(n))[chest] - trace.upper[chest]).mean() for n in (0, 1))
    assert theirs < mine / 4
    pictures = [np.array(model(person(0), person(1), mode=mode)) for mode in model.pipeline.modes]
    assert np.array_equal(pictures[0], trace.picture)
    assert len({picture.tobytes() for picture in pictures}) == 3


def test_each_photo_is_annotated_once_and_every_way_in_agrees(model, monkeypatch):
    parsed, plain = [], figures.find_labels
    monkeypatch.setattr(figures, "find_labels", lambda *given: parsed.append(1) or plain(*given))
    me, look, cache = person(10), person(11), EncodingCache(model)
    model.encodings.clear()
    misses = model.encodings.misses
    for mode in ("upper", "lower"):
        expected = np.array(model(me, look, mode=mode))
        pair = model.prepare_person(me), model.prepare_garment(look, mode=mode)
        for made in [*cache.batch([pair]), *model.batch([cache.encode(pair)])]:
            assert np.array_equal(made, expected)
    assert (len(parsed), model.encodings.misses - misses) == (2, 1)
    model.forget(pair[0])
    model.prepare_person(me)
    assert (len(parsed), model.encodings.bytes) == (3, 0)


def test_a_small_figure_in_a_wide_photo_fills_the_frame(model):
    scene = Image.new("RGB", (900, 1100), (150, 150, 150))
    scene.paste(person(features=True).resize((640, 1024)), (230, 50))
    rows, columns = np.nonzero(annotations_of(model.before(model.prepare_person(scene)))[1])
    assert [rows.min(), rows.max(), columns.mean()] == pytest.approx([6, 505, 160], abs=12)


def test_the_six_scales_share_their_weights(model):
    graph = ir.load(model.bundle.folder / "labels_whole.onnx").graph
    weights = [node.inputs[1] for node in graph if node.op_type == "Conv"]
    assert len(weights) == 6 * len(set(weights))


def test_joints_and_labels_are_mapped_back_to_any_photo(model):
    scene = Image.new("RGB", (800, 1030), (150, 150, 150))
    scene.paste(person().resize((640, 1024)), (100, 0))
    with (
        JointFinder.load(model.bundle.folder) as find,
        BodyParser.load(model.bundle.folder) as parse,
    ):
        [joints], labels = find(scene), parse(scene)
    assert np.flatnonzero(joints.any(1)).tolist() == list(PLACES)
    assert np.abs(joints[list(PLACES), :2] - 2 * np.array([*PLACES.values()]) - [100, 0]).max() < 30
    assert labels.shape == (1030, 800)
    assert (labels[:1024:2, 100:740:2] == annotations_of(person())[1]).mean() > 0.97


def test_the_annotators_files_give_the_same_pictures_and_resume_follows_them(model, shop, capsys):
    joints, labels, alone = only(model, "joints"), only(model, "labels"), only(model, "outfit")
    for folder in ("people", "looks"):
        assert run.main([joints, f"--person={folder}", "-onotes/keypoints", "--skeleton"]) == 0
        assert run.main([labels, f"--person={folder}", "-onotes/parsing"]) == 0
    assert Image.open("notes/parsing/me.png").mode == "L"
    assert Image.open("notes/parsing/me_color.png").getpixel((160, 200)) == (255, 85, 0)
    assert Image.open("notes/keypoints/me_skeleton.png").size == (320, 512)

    def written(*options):
        photos = ["--person=people", "--garment=looks", "-oout", "--save-stages=stages", "--sheet"]
        capsys.readouterr()
        assert run.main([alone, *photos, "--annotations=notes", *options]) == 0
        return int(capsys.readouterr().out.split()[1])

    assert [written("--mode=lower"), written("--mode=lower"), written("--mode=upper")] == [2, 0, 2]
    assert np.array_equal(Image.open("out/me__two.png"), model(person(0), person(2), mode="upper"))
    assert Path("stages/me__two/layout.png").exists()
    corrected = Image.open("notes/parsing/two.png").point(lambda label: 7 if label == 5 else label)
    corrected.putpalette([level for level in range(255, -1, -1) for _ in "RGB"])
    corrected.save("notes/parsing/two.png")
    assert written("--mode=upper") == 1

    assert Path("out/me__one.png.stale").exists()  # the other mode's
    assert run.main([labels, "--person=looks", "-onotes/parsing"]) == 1
    assert "0 photos to notes/parsing, kept 1" in capsys.readouterr().out
    assert run.main([labels, "--person=looks", "-onotes/parsing", "--force"]) == 0
    person(5).save("looks/me.png")
    assert (
        run.main([alone, "--person=people", "--garment=looks", "-oout", "--annotations=notes"]) == 1
    )
    assert "would share their annotations" in capsys.readouterr().err
    assert Image.open("notes/parsing/two.png.stale").mode == "P"


def test_the_authors_folder_is_a_dataroot_and_each_row_has_its_mode(model, shop):
    for folder in ("image", "keypoints", "parsing"):
        Path(folder).mkdir()
    given = {}
    for seed, name in enumerate(["me", "look", "other"]):
        joints, labels = annotations_of(photo := person(seed))
        photo.save(f"image/{name}.png"), Image.fromarray(labels).save(f"parsing/{name}.png")
        people = {"people": [{"pose_keypoints_2d": joints.ravel().tolist()}]}
        Path(f"keypoints/{name}_keypoints.json").write_text(json.dumps(people))
        given[name] = Annotated(photo, joints, labels)
    Path("pairs.txt").write_text("look.png me.png\nlook.png other.png lower\n")
    assert run.main([only(model, "outfit"), "--dataroot=.", "--pairs=pairs.txt", "-oout"]) == 0
    for name, mode in (("me", "full"), ("other", "lower")):
        expected = model(given[name], given["look"], mode=mode)
        assert np.array_equal(Image.open(f"out/{name}__look.png"), expected)


@pytest.mark.parametrize(
    ("jobs", "arguments", "cause"),
    [
        (["outfit"], "--person=people --garment=looks -oout", "give --annotations DIR"),
        (
            ["outfit"],
            "--person=people/me.png --garment=looks/one.png --annotations=. -oa.png",
            "me_keypoints.json: No such",
        ),
        (["labels"], "--person=people -opeople", "is an input"),
        (["labels"], "--person=people/me.png -opeople/me.png", "overwrite the input"),
        (["labels"], "--person=people -oa.png", "give a folder"),
        (["joints"], "--person=people/me.png -oa.png", "a .json file"),
        (["joints"], "--person=people --garment=looks -oout", "takes no garment"),
    ],
)
def test_what_cannot_be_done_is_said(model, shop, jobs, arguments, cause, capsys):
    assert run.main([only(model, *jobs), *arguments.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_bad_photo_fails_alone_and_twins_are_refused(model, shop, capsys):
    engine = only(model, "joints")
    Path("looks/torn.jpg").write_bytes(b"no photo")
    assert run.main([engine, "--person=looks", "-oout"]) == 1
    assert sorted(p.name for p in Path("out").iterdir()) == [
        "one_keypoints.json",
        "two_keypoints.json",
    ]
    person().save("looks/one.jpg")
    assert run.main([engine, "--person=looks", "-oout"]) == 1
    assert "would share the name out/one_keypoints.json" in capsys.readouterr().err


def test_photos_that_the_networks_find_lacking_are_refused(model):
    for photo, cause in [
        (Image.new("RGB", (320, 512), "grey"), "nobody"),
        (person(hips=False), "nobody"),
    ]:
        with pytest.raises(InputError, match=f"person photo: {cause}"):
            model.prepare_person(photo)
    with pytest.raises(InputError, match="no trousers or skirt"):
        model.prepare_garment(person(trousers=False), mode="lower")


def test_a_warping_network_has_one_mode(bundle):
    with pytest.raises(InputError, match="this bundle's mode is upper"):
        TryOn.load(bundle, mode="lower")


@pytest.mark.parametrize(("order", "cause"), [((1,), "give both"), ((2, 1), "finds no joints")])
def test_the_build_needs_both_helpers_in_their_places(weights, order, cause, tmp_path, capsys):
    files = [weights[at].partition("=")[2] for at in order]
    options = [f"--{name}={file}" for name, file in zip(("pose", "parser"), files, strict=False)]
    with narrow_pasta():
        assert export.main(["build", weights[0], *options, "--target=cpu", f"-o{tmp_path}/b"]) == 1
    assert cause in capsys.readouterr().err


def test_the_server_takes_the_mode(model, shop):
    with TestClient(create_app(model, Path("looks"))) as client:
        assert client.get("/healthz").json()["modes"] == ["full", "upper", "lower"]
        for mode in ("lower", "upper"):
            data = {"garment_id": "one", "mode": mode}
            answer = client.post("/tryon", files={"person": encoded(person(0))}, data=data)
            assert np.array_equal(
                Image.open(io.BytesIO(answer.content)), model(person(0), person(1), mode=mode)
            )


def test_the_demos_annotations_fed_in_at_each_join(model, reference_data, monkeypatch):
    """What each network would say of these photos, in the form that its session gives."""
    demo, pair = reference_data / "pasta/demo", []
    for role, name in (("person", "a"), ("garment", "c")):
        joints = json.loads((demo / f"keypoints/{name}_keypoints.json").read_text())["people"][0]
        joints = np.reshape(joints["pose_keypoints_2d"], (1, 18, 3))
        labels = np.atleast_3d(Image.open(demo / f"parsing/{name}.png"))[..., :1]
        monkeypatch.setattr(
            "metafit.pipelines.annotations.skeletons.decode", lambda *_, found=joints: found
        )
        monkeypatch.setattr(figures, "find_labels", lambda *_, found=labels: found[..., 0])
        prepare, photo = getattr(model, f"prepare_{role}"), demo / f"image/{name}.jpg"
        pair.append(prepare(photo))
        np.testing.assert_equal(
            prepare(Annotated(photo, joints, labels[..., 0])).tensors, pair[-1].tensors
        )
    me, outfit = model.pipeline.feeds(pair)
    expected = np.load(reference_data / "pasta/expected/full_a_c.npz")
    for name in ("parts", "kept", "skeleton", "upper", "lower"):
        made = (me.tensors | outfit.tensors)[f"{name}_pixels"]
        assert np.array_equal(made.transpose(2, 0, 1), expected[name])


@pytest.mark.slow
def test_on_ray_and_in_the_benchmark(model, weights, shop, capsys):
    engine, photos = f"--engine={model.bundle.folder}", ["--person=people", "--garment=looks"]
    assert (
        run.main([engine, *photos, "--mode=lower", "-oout", "--ray", "--workers=1", "--threads=1"])
        == 0
    )
    assert np.array_equal(Image.open("out/me__two.png"), model(person(0), person(2), mode="lower"))
    assert (
        bench.main(
            [engine, "--runs=1", "--threads=1", "--photos", "people/me.png", "looks/one.png"]
        )
        == 0
    )
    assert (
        bench.main([engine, "--runs=1", "--threads=1", "--compare", weights[1].partition("=")[2]])
        == 0
    )
    assert "architecture: openpose" in capsys.readouterr().out


@pytest.mark.slow
def test_each_pipeline_on_triton(model, shop):
    me, look = encoded(person(0)), encoded(person(1))
    only(model, "joints"), only(model, "labels")
    for name, bundle in {
        "outfit": model.bundle.folder,
        "joints": "joints",
        "labels": "labels",
    }.items():
        assert export.main(["triton", str(bundle), "-oone"]) == 0
        shutil.copytree(f"one/{name}_photos", f"models/{name}_photos")
    with running_triton(Path("models").absolute(), "*") as infer:
        picture = infer("outfit_photos", person=me, garment=look, mode=b"lower")
        people, labels = (infer(f"{name}_photos", person=me) for name in ("joints", "labels"))
    assert np.array_equal(picture, model(me, look, mode="lower"))
    assert len(json.loads(people.tobytes())["people"]) == 1
    assert labels[200, 160] == 5
