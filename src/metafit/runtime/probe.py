"""Running a bundle's probe, and comparing the results with PyTorch's stored answer."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from metafit.bundle import Bundle
from metafit.bundle.comparison import compare
from metafit.bundle.measures import Arrays, scored_outputs
from metafit.errors import AccuracyError
from metafit.runtime.backend import Backend

RunBatch = Callable[[Sequence[Arrays], Sequence[str]], Sequence[Arrays]]


def read_probe(bundle: Bundle) -> tuple[Arrays, Arrays]:
    """Read the probe's inputs and PyTorch's outputs. Formats 1 and 2 stored no masks or maps."""
    signature = bundle.network.signature
    with np.load(bundle.folder / bundle.network.probe) as probe:
        inputs = {x.pixels: probe[x.pixels] for x in signature.inputs}
        outputs = (x.name for x in signature.outputs if x.name in probe)
        return inputs, {name: probe[name] for name in outputs}


def check_probe(bundle: Bundle, backend: Backend, batch: int = 2) -> float:
    """Run the probe alone and, if the bundle takes batches, in each place of a batch.

    Checks every output and returns the lowest score, as `check_results` does.
    """
    network, (pixels, _) = bundle.network, read_probe(bundle)
    wanted, batch = network.signature.results, min(batch, network.max_batch)
    return check_results(bundle, in_each_place(backend.run, pixels, wanted, batch))


def check_results(bundle: Bundle, results: Iterable[Arrays]) -> float:
    """Raise AccuracyError unless each of `results` is right for the probe; return the lowest score.

    The score leaves out masks and maps, which have a lower floor.
    """
    network, (pixels, answer), scores = bundle.network, read_probe(bundle), []
    for made in results:
        try:
            scores += compare(network, pixels, made, answer)
            for score in (score for score in scores if not score.passed):
                raise AccuracyError(str(score))
        except AccuracyError as error:
            raise AccuracyError(str(bundle.unusable(f"on this machine its {error}"))) from None
    return min(score.value for score in scores if score.tensor in scored_outputs(network.signature))


def in_each_place(
    run: RunBatch, pixels: Arrays, wanted: Sequence[str], batch: int
) -> Iterator[Arrays]:
    """Yield the results for `pixels` alone, and then from each place in a batch of that size.

    Its neighbours there are another item, so a result that goes to the wrong place shows.
    """
    yield from run([pixels], wanted)
    upside_down = {name: array[::-1, ::-1].copy() for name, array in pixels.items()}
    for first in range(2 if batch > 1 else 0):
        items = [pixels if place % 2 == first else upside_down for place in range(batch)]
        yield from run(items, wanted)[first::2]
