"""Running a bundle's probe, and holding the results to PyTorch's stored answer."""

import numpy as np

from metafit.bundle import Bundle
from metafit.bundle.measures import lowest_score, measure_of
from metafit.errors import AccuracyError
from metafit.runtime.backend import Backend, Tensors


def read_probe(bundle: Bundle) -> tuple[Tensors, Tensors]:
    """The probe's inputs, and PyTorch's outputs for them."""
    signature = bundle.network.signature
    with np.load(bundle.folder / bundle.network.probe) as probe:
        inputs = {x.pixels: probe[x.pixels] for x in signature.inputs}
        return inputs, {x.name: probe[x.name] for x in signature.outputs if x.probed}


def check_probe(bundle: Bundle, backend: Backend) -> float:
    """The lowest score among the probe's outputs; an error if it is below the network's floor."""
    network, (inputs, expected) = bundle.network, read_probe(bundle)
    results = backend.run([inputs], list(expected))
    if bundle.manifest.gpu and network.max_batch > 1:  # engines run batches another way
        results += backend.run([inputs, inputs], list(expected))
    for output in (x for x in network.signature.outputs if x.name in expected):
        measure = measure_of(output)
        is_own = measure is measure_of(network.signature.result)
        floor = network.probe_floor if is_own else measure.floors[network.precision]
        score = min(measure.score(made[output.name], expected[output.name]) for made in results)
        if score < floor:
            found = f"{measure.show(score)} from PyTorch's, under {measure.show(floor)}"
            raise AccuracyError(
                str(bundle.unusable(f"on this machine its {output.name} is {found}"))
            )
    return min(lowest_score(network.signature, made, expected)[0] for made in results)
