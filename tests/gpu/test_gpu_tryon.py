"""`TryOn`, the cache and the server over the fake driver, with stages computed on the CPU."""

import gc
import os
import signal

import numpy as np
import pytest
from drawn_photos import scene, shirt
from overflowing import FLAT, WHOLE, overflowing
from support import changed

from metafit import EncodingCache, TryOn
from metafit.bundle import Bundle
from metafit.errors import AccuracyError, BackendError
from metafit.runtime.session import Session, open_backend

pytest.importorskip("cuda.bindings.driver")

from benchmarks.cache_calls import calls, count
from metafit.pipelines.settings import Settings
from metafit.runtime.gpu.backend import GpuBackend


class HostStages:
    """An executor that runs a CPU back end's stages on the fake driver's memory."""

    capturable = True

    def __init__(self, fake, bundle):
        self.fake, self.cpu = fake, open_backend(bundle, "onnxruntime")
        self.source_of = lambda index: index
        self.close, self.describe = self.cpu.close, self.cpu.describe

    def scratch_bytes(self, stage):
        return 0

    def bind(self, stage, batch, addresses, scratch):
        assert not any(address % 16 for address in addresses.values())

        def view(spec):
            return self.fake.view(addresses[spec.name], (batch, *spec.shape), spec.dtype)

        def compute():
            for index in range(batch):
                item = {spec.name: view(spec)[self.source_of(index)] for spec in stage.inputs}
                [result] = self.cpu.run([item], [spec.name for spec in stage.outputs])
                for spec in stage.outputs:
                    view(spec)[index] = result[spec.name]

        return lambda stream: self.fake.enqueue(stream, compute)


def on_gpu(fake, folder, **changes):
    bundle = Bundle.open(folder)
    stages = HostStages(fake, bundle)
    vars(stages).update(changes)
    bundle = changed(bundle, gpu="sm_89")
    return TryOn(
        Session(bundle, GpuBackend(bundle.network, fake.device, lambda: stages)),
        Settings("stretch"),
    )


@pytest.fixture
def batching(build):
    return build("pfafn", backend="onnxruntime", max_batch=3)


@pytest.fixture
def model(fake, batching):
    with on_gpu(fake, batching) as model:
        yield model


def test_a_call_through_the_cache_is_one_graph_and_one_wait(model):
    tensors = model.bundle.network.tensors
    pixels = {side: tensors[f"{side}_pixels"].nbytes for side in ("person", "garment", "mask")}
    person, garment = (
        model.bundle.network.encoding_bytes("person"),
        model.bundle.network.encoding_bytes("garment"),
    )
    new_person, new_garment = (
        person + pixels["person"],
        garment + pixels["garment"] + pixels["mask"],
    )
    back = tensors["picture"].nbytes + tensors["checksum"].nbytes
    assert tensors["checksum"].nbytes < tensors["picture"].nbytes / 4
    expected = {
        "new pair": (5, new_person + new_garment),
        "new garment, the same person": (3, new_garment),
        "new person, the same garment": (3, new_person),
        "new person, an earlier garment": (4, new_person + garment),
        "both known, from earlier calls": (3, person + garment),
        "both known, the same again": (1, 0),
    }
    padding = 256 * len(tensors)
    assert calls(model, 1) == {
        name: (1, copies, pytest.approx(moved + back, abs=padding), 1)
        for name, (copies, moved) in expected.items()
    }
    batches = calls(model, 3)
    assert {(counts.graphs, counts.waits) for counts in batches.values()} == {(1, 1)}
    assert batches["both known, the same again"].copies == 1


def test_any_sequence_of_calls_gives_each_pair_its_picture_after_one_wait(model, batching):
    rng = np.random.default_rng(0)
    people = [model.prepare_person(scene(seed)) for seed in range(3)]
    shirts = [model.prepare_garment(shirt((80 * n, 40, 90))) for n in range(3)]
    with TryOn.load(batching) as cpu:
        expected = {(p, g): np.asarray(cpu(p, g)) for p in people for g in shirts}
    cache = EncodingCache(
        model, 2 * sum(map(model.bundle.network.encoding_bytes, ("person", "garment")))
    )
    model.warm_up()
    for _ in range(30):
        pairs = [(rng.choice(people), rng.choice(shirts)) for _ in range(rng.choice([1, 1, 2, 3]))]
        call, pictures = rng.choice([cache.batch, cache.batch, cache.batch, model.batch]), []
        assert count(lambda: pictures.extend(call(pairs))).waits == 1  # noqa: B023
        assert np.array_equal(pictures, [expected[pair] for pair in pairs])
    assert min(model.encodings.hits, model.encodings.misses) > 10


def test_a_server_has_set_up_every_batch_before_its_first_request(fake, model):
    from metafit.serve.service import Limits, Service

    Service(model, None, Limits()).close()
    fake.calls.clear()
    cache, garment = EncodingCache(model), model.prepare_garment(shirt())
    pairs = [(model.prepare_person(scene(seed)), garment) for seed in range(6)]

    def request():
        for batch in (pairs[:3], pairs[2:5], pairs[:2], pairs[5:]):
            cache.batch(batch)
        cache.trace(*pairs[0])

    request()
    with model.session.backend.turn([]):  # so that they go to the other lane
        request()
    assert fake.calls["cuStreamBeginCapture"] == fake.calls["cuMemHostAlloc"] == 0


def test_the_probe_refuses_engines_that_are_wrong_only_in_a_batch(fake, batching):
    def wrong_after_the_first(index):
        return (index, slice(None, None, -1)) if index else index

    with pytest.raises(AccuracyError, match="on this machine"):
        on_gpu(fake, batching, source_of=wrong_after_the_first)


@pytest.mark.parametrize("stored", [False, True], ids=["new", "format_1"])
def test_a_nan_is_an_error_after_one_wait_even_for_a_result_left_on_the_device(
    fake, batching, tmp_path, request, stored
):
    bundle = request.path.parents[1] / "runtime" / "format_1" if stored else batching
    with on_gpu(fake, overflowing(bundle, tmp_path / "bundle", "warp", -1)) as model:
        good, bad = (scene(), shirt()), (FLAT, FLAT, WHOLE)
        counts = count(lambda: model.batch([good], on_device=True))
        assert (counts.graphs, counts.waits) == (1, 1)
        for on_device in (False, True):
            with pytest.raises(AccuracyError, match=r"^pairs\[1\]: .* NaN or infinity"):
                model.batch([good, bad, good], on_device=on_device)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_why_and_leaves_the_driver_alone(fake, model):
    pair = [model.encode_person(scene()), model.encode_garment(shirt())]
    before = model(*pair)
    with model.session.backend.turn([]):  # as if another thread were in a call
        if not (child := os.fork()):
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(120)  # only a hang takes so long
                fake.calls.clear()
                for use in (
                    lambda: model(*pair),
                    model.warm_up,
                    lambda: GpuBackend(model.bundle.network, fake.device, None),
                ):
                    with pytest.raises(BackendError, match="CUDA does not survive a fork"):
                        use()
                model.close()
                pair.clear()
                gc.collect()
                status = bool(fake.calls)
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert model(*pair) == before
