"""The real pose networks. These tests download them once, as a build does."""

import importlib.util
import json
import zipfile
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import lacking

from metafit import TryOn
from metafit.bundle import Bundle
from metafit.cli.export import main
from metafit.errors import CheckpointError, InputError
from metafit.models import blazepose
from metafit.pipelines.settings import Settings
from metafit.pipelines.tops.customer import find_customer
from metafit.pipelines.tops.pose import Search

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_traces")]


@pytest.fixture(scope="module")
def files():
    try:
        return blazepose.pose_files()
    except CheckpointError:
        lacking("a package index with mediapipe")


def wheel_of(files, path):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return path


@pytest.fixture(scope="module")
def model(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("posed")
    wheel = wheel_of(files, folder / "a.whl")
    assert main(["build", "--target=cpu", f"--pose={wheel}", f"-o{folder / 'bundle'}"]) == 0
    with TryOn.load(folder / "bundle") as model:
        yield model


def test_they_compute_what_their_own_interpreter_does(files):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    for network in blazepose.load_pose_networks():
        [square] = network.inputs(network.probe((network.side,) * 2)).values()
        # Its fast kernels differ from these by a thousandth of the body mask's largest logit.
        # Only they have the segmenter's transposed convolution.
        kernels = OpResolverType.AUTO if network.job == "segmenter" else OpResolverType.BUILTIN_REF
        theirs = Interpreter(
            model_content=files[network.member], experimental_op_resolver_type=kernels
        )
        theirs.allocate_tensors()
        theirs.set_tensor(
            theirs.get_input_details()[0]["index"], square.permute(0, 2, 3, 1).numpy()
        )
        theirs.invoke()
        exact = network.network.double()(square.double())  # Our FP32 sums vary with the processor.
        for ours, output in zip(exact, theirs.get_output_details(), strict=True):
            expected = theirs.get_tensor(output["index"])
            made = ours.permute(0, 2, 3, 1) if ours.ndim == 4 else ours
            assert np.abs(made.numpy() - expected).max() <= 5e-4 * max(1, np.abs(expected).max())


def test_they_are_downloaded_once_and_held_to_their_hashes(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert blazepose.pose_files() == files
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(CheckpointError, match=r"could not download.*\nGive --pose FILE"):
        blazepose.pose_files()
    changed = files | {blazepose.PoseDetector.member: b"another"}
    with pytest.raises(CheckpointError, match="its hash differs"):
        blazepose.pose_files(wheel_of(changed, tmp_path / "a.whl"))
    with pytest.raises(CheckpointError, match="not a whole wheel"):
        blazepose.pose_files(wheel_of({}, tmp_path / "a.whl"))


def test_the_bundle_carries_googles_notice(model):
    assert "Apache License" in (model.bundle.folder / "detector_NOTICE.txt").read_text()
    assert main(["verify", str(model.bundle.folder)]) == 0


def test_their_engines_build(files, checkpoint_of, tmp_path, monkeypatch):
    if not importlib.util.find_spec("tensorrt_rtx"):
        lacking("tensorrt-rtx")
    monkeypatch.delenv("METAFIT_POSE")
    options = ["--backend=tensorrt-rtx", "--gpu=sm_89", "--max-batch=2", "--size=64x64"]
    assert main(["build", str(checkpoint_of("pfafn-lite")), *options, f"-o{tmp_path / 'b'}"]) == 0
    assert (
        Bundle.open(tmp_path / "b").for_job("landmarks").network.stages[0].file.endswith(".engine")
    )


def test_shoulders_and_hips_are_near_mediapipes(model, reference_data):
    errors = []
    for name, joints in json.loads((reference_data / "pose/expected.json").read_text()).items():
        photo = np.asarray(Image.open(reference_data / "viton/test_img" / name))
        [body] = Search(model.pipeline.finder, photo).by_faces()
        apart = body.joints[[11, 12, 23, 24]] - np.array(joints)[[11, 12, 23, 24], :2]
        errors += [*np.hypot(*apart.T) / body.torso]
    assert np.median(errors) < 0.03
    assert np.percentile(errors, 90) < 0.07


def people(reference_data):
    found = [*reference_data.glob("photos/people/*"), *reference_data.glob("pasta/demo/image/*")]
    assert len(found) == 14
    return [Image.open(file).convert("RGB") for file in sorted(found)]


def off_centre_in_16_by_9(photo):
    wide = Image.new("RGB", (photo.height * 16 // 9, photo.height), photo.getpixel((2, 2)))
    wide.paste(photo, (photo.width // 5, 0))
    return wide


def enlarged(photo):
    return photo.resize((photo.width * 2, photo.height * 2))


@pytest.mark.parametrize("shown", [Image.Image.copy, enlarged, off_centre_in_16_by_9])
def test_real_people_come_back_as_they_were_but_for_the_top(shown, model, reference_data):
    top = model.encode_garment(reference_data / "photos/garments/00126_00.jpg")
    for photo in map(shown, people(reference_data)):
        me = model.prepare_person(photo)
        trace, face = model.trace(me, top), me.record.face
        changed = (trace.picture != np.asarray(photo)).any(2)
        left, upper, width, height = trace.frame
        in_frame = Image.fromarray(changed).crop((left, upper, left + width, upper + height))
        assert np.count_nonzero(in_frame) == changed.sum()
        small = np.asarray(in_frame.resize((192, 256)))
        assert small[95:150, 70:120].mean() > 0.95
        assert not small[:40][face[:40] > 0].any()
        assert trace.warped_mask[0, 88:100, [62, 130]].mean() > 0.7  # the shoulders


def test_real_photos_the_wrong_way_round_are_refused(model, reference_data):
    for photo in people(reference_data):
        with pytest.raises(InputError, match="it shows a person"):
            model.prepare_garment(photo)
    for file in reference_data.glob("photos/garments/*"):
        with pytest.raises(InputError, match="person photo"):
            model.prepare_person(file)
    one, other = people(reference_data)[:2]
    with pytest.raises(InputError, match="more than one person"):
        model.prepare_person(np.hstack([one, other]))


def test_people_in_larger_frames_are_dressed_as_well_as_in_their_own(model, reference_data):
    from benchmarks.framing import overlaps

    own, pasted, cut = overlaps(model, reference_data / "viton", 24).T
    assert np.nanmean(cut) > own.mean() - 0.03
    assert pasted.mean() > own.mean() - 0.03


def test_people_cut_off_at_the_chin_are_found_and_are_no_garments(model, reference_data):
    from benchmarks.framing import cut_at_the_chin

    finder, errors, as_garments, faceless = model.pipeline.finder, [], [], 0
    for file in sorted(reference_data.glob("viton/test_img/*"))[:24]:
        labels = Image.open(reference_data / f"viton/test_parse/{file.stem}.png")
        photo = np.asarray(enlarged(Image.open(file).convert("RGB")))
        cut, _ = cut_at_the_chin(photo, np.asarray(enlarged(labels)))
        faceless += not Search(finder, cut).by_faces()
        with suppress(InputError):
            as_garments.append(model.prepare_garment(cut))
        with suppress(InputError):
            [whole] = Search(finder, photo).by_faces()
            if body := find_customer(Search(finder, cut)):
                apart = body.joints + np.array([0, len(photo) - len(cut)]) - whole.joints
                errors.append(np.abs(apart[[11, 12, 23, 24]]).mean() / whole.torso)
    assert faceless >= 4  # so many need the segmenter
    assert len(errors) >= 22
    assert len(as_garments) <= 1
    assert np.percentile(errors, 90) < 0.1


@pytest.fixture(scope="module")
def stored(model):
    """The same bundle as it was built before the segmenter was added."""
    networks = {job: n for job, n in model.bundle.manifest.networks.items() if job != "segmenter"}
    manifest = replace(model.bundle.manifest, networks=networks)
    with TryOn.open(replace(model.bundle, manifest=manifest), Settings()) as stored:
        yield stored


def test_a_bundle_without_the_segmenter_frames_people_alike(model, stored, reference_data):
    assert (stored.settings.fit, stored.pipeline.finder.segmenter) == ("auto", None)
    for photo in people(reference_data):
        assert np.array_equal(*(m.prepare_person(photo).record.framed for m in (model, stored)))


def test_the_customer_is_dressed_or_nobody(model, reference_data):
    cases = reference_data / "cases"
    for name in ("selfie_and_poster", "chin_cut_and_poster"):  # The poster is on the right.
        scene = model.prepare_person(cases / f"people/{name}.jpg").record
        assert scene.to_photo([96, 128])[0] < scene.photo.shape[1] / 2
    for name in ("large_poster", "two_people", "from_behind", "handbag"):
        with pytest.raises(InputError):
            model.prepare_person(cases / f"people/{name}.jpg")
    model.prepare_garment(cases / "garments/printed_face.jpg")


def test_the_wrong_one_is_never_dressed_in_collages(model, reference_data):
    from benchmarks.collages import CLEAR, collages, verdict

    verdicts = [(each.kind, verdict(model, each)) for each in collages(reference_data, 1, 30)]
    assert "wrong" not in {what for _, what in verdicts}
    assert np.mean([what == "served" for kind, what in verdicts if kind in CLEAR]) >= 0.85


def test_at_the_networks_size_people_pass_and_garments_do_not(model, reference_data):
    for folder in ("test_img", "test_clothes"):
        for file in sorted(reference_data.glob(f"viton/{folder}/*"))[:6]:
            refusal = pytest.raises(InputError, match="nobody")
            with nullcontext() if folder == "test_img" else refusal:
                assert np.array_equal(
                    model.prepare_person(file).tensors["person_pixels"], Image.open(file)
                )
