import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from drawn_photos import scene, shirt, shirt_mask
from networks import SIZE, narrow_network
from PIL import Image

from metafit import EncodingCache, TryOn
from metafit.bundle.measures import psnr
from metafit.errors import BackendError, InputError

BUNDLES = {"openvino": {}, "onnxruntime": {"backend": "onnxruntime", "max_batch": 3}}


@pytest.fixture(scope="module", params=BUNDLES)
def model(request, build):
    with TryOn.load(build("pfafn", **BUNDLES[request.param])) as model:
        assert request.param in model.session.backend.describe()
        yield model


@pytest.mark.parametrize("backend", BUNDLES)
def test_trace_is_what_pytorch_gives(build, architecture, backend):
    with TryOn.load(build(architecture, **BUNDLES[backend])) as model:
        person, garment = model.prepare_person(scene()), model.prepare_garment(shirt())
        trace = model.trace(person, garment)
    expected = narrow_network(architecture).answer({**person.tensors, **garment.tensors})
    for name in ("tryon", "flow", "warped_garment", "warped_mask", "blend_mask"):
        assert getattr(trace, name).dtype == np.float32
        assert psnr(getattr(trace, name), expected[name]) > 90, name
    levels = np.round((trace.tryon + 1) * 127.5).clip(0, 255)
    assert np.array_equal(trace.picture, np.moveaxis(levels, 0, -1))


def test_every_way_in_gives_the_same_picture(model, tmp_path):
    person, garment, mask = scene(), shirt(), shirt_mask()
    for name, picture in (("p", person), ("g", garment), ("m", mask)):
        picture.save(tmp_path / f"{name}.png")
    expected = model(person, garment, mask)
    assert isinstance(expected, Image.Image)
    assert expected.size == SIZE[::-1]
    encoded = model.encode_person(person), model.encode_garment(garment, mask=mask)
    model(scene(1), shirt((0, 90, 0)))  # must not disturb the encodings
    assert model(*encoded) == expected
    assert model(encoded[0], garment, mask) == expected
    assert model(person, encoded[1]) == expected
    assert model(*map(np.asarray, (person, garment, mask))) == expected
    assert model(str(tmp_path / "p.png"), tmp_path / "g.png", mask=tmp_path / "m.png") == expected
    assert model(*(torch.tensor(np.asarray(x)) for x in (person, garment, mask))) == expected
    with (tmp_path / "p.png").open("rb") as file:
        assert model(file, io.BytesIO((tmp_path / "g.png").read_bytes()), mask) == expected


def test_a_batch_takes_a_mask_as_a_third_item(model):
    pairs = [(scene(), shirt(), Image.new("L", shirt().size, 255)), [scene(), shirt(), None]]
    masked, plain = model.batch(pairs)
    assert np.array_equal([masked, plain], [model(*pair) for pair in pairs])
    assert not np.array_equal(masked, plain)


def test_a_batchs_error_names_the_pair(model):
    good = person, garment = model.encode_person(scene()), model.encode_garment(shirt())
    for bad, message in [
        ((b"torn", garment), "person photo: "),
        ((person, shirt(), b"torn"), "mask: "),
        ((person, garment, shirt_mask()), "this garment already has its mask"),
        ((garment, person), "a garment was given as the person"),
        *((shape, "expected .person, garment.") for shape in ("ab", person, [person], good * 2)),
    ]:
        with pytest.raises(InputError, match=rf"^pairs\[4\]: {message}"):
            model.batch([good] * 4 + [bad, good])


def test_a_mixed_batch_keeps_its_order(model):
    people, garment = [scene(seed) for seed in range(5)], model.encode_garment(shirt())
    sides = [model.encode_person(p) if index % 2 else p for index, p in enumerate(people)]
    pictures = model.batch((side, garment) for side in sides)
    assert np.array_equal(pictures, [model(person, garment) for person in people])
    assert len({picture.tobytes() for picture in pictures}) == 5


def test_threads_each_get_their_own_picture(model):
    garment = model.prepare_garment(shirt())
    people = [scene(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda person: model(person, garment), people * 4))
    assert together == [model(person, garment) for person in people] * 4


def test_misuse_is_named(model, bundle):
    person, garment = model.encode_person(scene()), model.encode_garment(shirt())
    with pytest.raises(InputError, match="person comes first"):
        model(garment, person)
    with pytest.raises(InputError, match="already has its mask"):
        model(person, garment, shirt_mask())
    with TryOn.load(bundle) as other, pytest.raises(InputError, match="another model"):
        other(person, garment)
    with pytest.raises(BackendError, match="closed"):
        other(scene(), shirt())


@pytest.mark.parametrize("shape", [(*SIZE, 3), (10, 10, 3)])
def test_a_device_array_is_refused_on_the_cpu(model, shape):
    class OnGpu:
        __cuda_array_interface__ = {"shape": shape, "typestr": "|u1"}  # noqa: RUF012

    with pytest.raises(InputError, match="runs on the CPU"):
        model(OnGpu(), shirt())


def counts(model):
    return np.array([model.encodings.hits, model.encodings.misses])


@pytest.fixture
def emptied(model):
    """The shared model, whose cache starts empty and gets its own bound back."""
    bound = model.encodings.max_bytes
    model.encodings.clear()
    model.encodings.hits = model.encodings.misses = 0
    yield model
    model.encodings.max_bytes = bound


def test_a_model_reuses_the_latest_encodings_with_no_wrapper(emptied):
    model = emptied
    first = model(scene(0), shirt())
    model(scene(0), shirt((0, 90, 0)))
    assert counts(model).tolist() == [1, 3]
    for seed in range(1, 2 * model.concurrency + 1):
        model(scene(seed), shirt())
    assert len(model.encodings.values()) <= 2 * model.concurrency  # a pair for each lane
    before = counts(model)
    assert model(scene(0), shirt()) == first
    assert (counts(model) - before).tolist() == [1, 1]  # That person was dropped.


def test_the_cache_keys_by_content_and_drops_the_least_recently_used(emptied):
    def encodings(*seeds):
        return [p.encoding for p in cache.encode([emptied.prepare_person(scene(n)) for n in seeds])]

    size = emptied.bundle.network.encoding_bytes("person")
    cache = EncodingCache(emptied, max_bytes=2 * size)
    first, twin, second = encodings(0, 0, 1)
    assert first is twin
    assert encodings(0, 2)[0] is first
    assert encodings(1)[0] is not second
    assert (*counts(emptied), emptied.encodings.bytes) == (2, 4, 2 * size)


def test_the_cache_takes_all_that_the_model_takes(emptied):
    pairs = [(scene(), shirt(), shirt_mask()), (emptied.encode_person(scene(1)), shirt())]
    expected, cache = emptied.batch(pairs), EncodingCache(emptied)
    assert np.array_equal(cache.batch(iter(pairs)), expected)
    assert np.array_equal(cache.trace(*pairs[0]).picture, expected[0])
    with pytest.raises(InputError, match="prepare_person"):
        cache.encode(iter([scene()]))


def test_a_bad_pair_fails_none_of_its_neighbours(build):
    with TryOn.load(build("pfafn", **BUNDLES["onnxruntime"]), fit="pad") as model:
        pair = model.prepare_person(scene()), model.prepare_garment(shirt())
        first, swapped, last = model.start([pair, pair[::-1], pair])
        with pytest.raises(InputError, match="person comes first"):
            swapped()
        assert np.array_equal([first(), last()], [model(*pair)] * 2)


def test_padding_in_place_of_auto_is_said_and_max_side_holds_for_any_fit(bundle, caplog):
    with TryOn.load(bundle, max_side=64) as model:
        assert caplog.text.count("has no pose networks") == 1
        trace = model.trace(scene(), shirt())
    assert max(SIZE) > 64 == max(trace.picture.shape) == max(trace.frame)


def test_the_cache_encodes_each_photo_once_and_gives_the_models_pictures(emptied, monkeypatch):
    model = emptied
    people = [model.prepare_person(scene(seed)) for seed in (0, 1, 0, 2, 1)]
    pairs = [(person, model.prepare_garment(shirt())) for person in people]
    expected, run, encoded = model.batch(pairs), model.session.backend.run, []
    model.encodings.clear()
    cache, before = EncodingCache(model), counts(model)

    def noting(items, wanted):
        encoded.extend(name for item in items for name in item if name.endswith("_pixels"))
        return run(items, wanted)

    monkeypatch.setattr(model.session.backend, "run", noting)
    assert np.array_equal(cache.batch(pairs), expected)
    assert np.array_equal(cache.trace(*pairs[3]).picture, expected[3])
    assert (encoded.count("person_pixels"), encoded.count("garment_pixels")) == (3, 1)
    assert (counts(model) - before).tolist() == [8, 4]


@pytest.mark.parametrize("fails", [False, True])
def test_the_cache_makes_a_thread_wait_only_for_its_own_photo(emptied, monkeypatch, fails):
    model, backend = emptied, emptied.session.backend
    slow, other = (model.prepare_person(scene(seed)) for seed in range(2))
    cache, garment, run = EncodingCache(model), model.prepare_garment(shirt()), backend.run
    cache.encode([garment])
    reached, release = threading.Event(), threading.Event()

    def held(*arguments, **options):
        if not reached.is_set():
            reached.set()
            assert release.wait(60)
            if fails:
                raise BackendError("no luck")
        return run(*arguments, **options)

    monkeypatch.setattr(backend, "run", held)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(cache.batch, [(slow, garment)])
        assert reached.wait(60)
        second = pool.submit(cache.batch, [(model.prepare_person(scene(0)), garment)])
        cache.batch([(other, garment)])
        assert not second.done()
        release.set()
    assert isinstance(first.exception(), BackendError if fails else type(None))
    assert np.array_equal(second.result(), [model(slow, garment)])
    assert model.encodings.misses == 3


def test_the_cache_tells_masks_apart_and_may_be_too_small_for_anything(emptied):
    model = emptied
    cache = EncodingCache(model, max_bytes=1)
    masks = (shirt_mask(), Image.new("L", (192, 256), 255))
    one, other = cache.encode([model.prepare_garment(shirt(), mask) for mask in masks])
    assert model(scene(), one) != model(scene(), other)
    assert model.encodings.bytes == 0


def test_the_thread_count_is_passed_on(bundle):
    for backend in BUNDLES:
        with TryOn.load(bundle, backend=backend, threads=1) as model:
            assert model.session.backend.describe()["threads"] == "1"


def test_a_back_end_that_is_not_there_is_an_error(bundle, monkeypatch):
    with pytest.raises(BackendError, match="was built for openvino"):
        TryOn.load(bundle, backend="tensorrt")
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "metafit.runtime.openvino_cpu", raising=False)
    with pytest.raises(
        BackendError, match="openvino is not installed; install metafit's cpu extra"
    ):
        TryOn.load(bundle)


def test_running_imports_no_pytorch_and_no_telemetry(bundle, tmp_path):
    program = f"""
import sys
from metafit import TryOn
for backend in ("openvino", "onnxruntime"):
    TryOn.load({str(bundle)!r}, backend=backend).close()
print(*sorted({{"torch", "onnx", "openvino_telemetry"}} & set(sys.modules)))
"""
    # Either library, left to itself, stores an identifier under the home folder.
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == []
    assert [*tmp_path.glob("*"), *tmp_path.glob("*/*")] == [
        tmp_path / ".cache",
        tmp_path / ".cache/metafit",
    ]
