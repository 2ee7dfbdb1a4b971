"""Latency on a GPU is the chain of launches. The engines are built, not executed."""

import pytest
from networks import narrow_network, traced

from metafit.export.pipeline import optimised


@pytest.mark.parametrize("corners", ["aligned", "unaligned"])
def test_pfafns_engines_keep_their_launches_and_bytes(trt, corners):
    """At full width they are 58, 54, 58 and 53: other pyramid levels and joins pay to rewrite."""
    from benchmarks.launches import engine_costs

    costs = engine_costs(optimised(traced(narrow_network(corners=corners))))
    launches = {name: cost.launches for name, cost in costs.items()}
    assert launches == {"person": 58, "garment": 52, "warp": 58, "generate": 55, "chain": 171}
    assert costs["chain"].bytes < 5.92e6
