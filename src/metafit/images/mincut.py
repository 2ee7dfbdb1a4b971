"""The region of a picture that best trades the evidence inside it against the cost of its edge."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from metafit.images.backdrop import Floats, Region

_STEPS = 200  # the solver takes whole numbers


def best_region(evidence: Floats, below: Floats, beside: Floats) -> Region:
    """Maximise the sum of `evidence` (H×W) inside, less the cost of every link that is cut.

    `below` ((H−1)×W) and `beside` (H×(W−1)) price the links to each pixel's next neighbours.
    """
    pixel = np.arange(evidence.size).reshape(evidence.shape)
    inside, outside = evidence.size, evidence.size + 1
    positive = evidence > 0
    links = [
        (pixel[:-1], pixel[1:], below),
        (pixel[1:], pixel[:-1], below),
        (pixel[:, :-1], pixel[:, 1:], beside),
        (pixel[:, 1:], pixel[:, :-1], beside),
        (np.where(positive, inside, pixel), np.where(positive, pixel, outside), abs(evidence)),
    ]
    starts, ends, costs = (np.concatenate(part, axis=None) for part in zip(*links, strict=True))
    graph = sparse.csr_array(
        (
            (costs * _STEPS).round().astype(np.int32),
            (starts.astype(np.int32), ends.astype(np.int32)),
        ),
        shape=(outside + 1, outside + 1),
    )
    spare = graph - csgraph.maximum_flow(graph, inside, outside).flow
    reached = csgraph.breadth_first_order(spare > 0, inside, return_predecessors=False)
    return np.isin(pixel, reached)
