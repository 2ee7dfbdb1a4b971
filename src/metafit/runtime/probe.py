"""A bundle's check of itself against the answer that PyTorch gave when it was built."""

import numpy as np

from metafit.bundle import PROBE_FILE, Bundle
from metafit.errors import AccuracyError
from metafit.quality import psnr
from metafit.runtime.backend import Backend, Tensors


def read_probe(bundle: Bundle) -> tuple[Tensors, Tensors]:
    """The probe's inputs, and PyTorch's outputs for them."""
    made = {spec.name for stage in bundle.manifest.stages for spec in stage.outputs}
    with np.load(bundle.folder / PROBE_FILE) as probe:
        inputs = {name: probe[name] for name in probe if name not in made}
        return inputs, {name: probe[name] for name in probe if name in made}


def check_probe(bundle: Bundle, backend: Backend) -> float:
    """The lowest PSNR among the probe's outputs; an error if it is below the bundle's floor."""
    inputs, expected = read_probe(bundle)
    results = backend.run([inputs], list(expected))
    if bundle.manifest.gpu and bundle.manifest.max_batch > 1:  # engines run batches another way
        results += backend.run([inputs, inputs], list(expected))
    score, name = min(
        (psnr(result[name], expected[name]), name) for result in results for name in expected
    )
    floor = bundle.manifest.probe_floor_db
    if score < floor:
        reason = f"on this machine its {name} is {score:.1f} dB from PyTorch's, under {floor:g} dB"
        raise AccuracyError(str(bundle.unusable(reason)))
    return score
