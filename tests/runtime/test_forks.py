"""A process that is forked after `load`, as under gunicorn's preload."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PROGRAM = """
import os, signal, sys, threading
import numpy as np
from metafit import EncodingCache, TryOn
from metafit.serve.batcher import Batcher

bundle, backend = sys.argv[1:]
model = TryOn.load(bundle, backend=backend, threads=3)
probe = np.load(f"{bundle}/probe.npz")
pair = (
    model.prepare_person(probe["person_pixels"]),
    model.prepare_garment(probe["garment_pixels"], probe["mask_pixels"]),
)
[expected], cache = model.batch([pair]), EncodingCache(model, max_bytes=0)
batcher = Batcher(model, lambda *_: None)

def check():
    assert np.array_equal(cache.batch([pair]), [expected])

def serve():
    assert np.array_equal(batcher.submit(pair).result().result(), expected)

def load_again():
    with TryOn.load(bundle, backend=backend, threads=3) as other:
        assert np.abs(other.batch([pair])[0].astype(int) - expected).max() <= 1

def in_a_child(*steps):
    if not (child := os.fork()):
        signal.alarm(60)  # only a hang takes so long
        for step in steps:
            step()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, steps

def keep_busy():
    while not done.is_set():
        check()

in_a_child()
done, busy = threading.Event(), [threading.Thread(target=keep_busy, daemon=True) for _ in "12"]
for thread in busy:
    thread.start()
in_a_child(check, check, check, model.warm_up, serve, batcher.close, model.close)
done.set()
for thread in busy:
    thread.join()
in_a_child(load_again, check)
check()
model.close()
in_a_child()
print("well")
"""


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_a_child_renders_closes_and_exits_even_while_its_parent_renders(bundle, backend):
    command = [sys.executable, "-c", PROGRAM, bundle, backend]
    assert subprocess.check_output(command, text=True, timeout=600) == "well\n"


def test_ctrl_c_still_arrives_after_a_model_is_closed(bundle):
    program = (
        "import gc, signal, sys; from metafit import TryOn\n"
        "TryOn.load(sys.argv[1]).close(); gc.collect()\n"
        "signal.signal(signal.SIGINT, lambda *_: sys.exit(7)); signal.raise_signal(signal.SIGINT)"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", program, bundle], env=os.environ | paths)
    assert ran.returncode == 7
