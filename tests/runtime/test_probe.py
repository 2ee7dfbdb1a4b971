"""Faults that only the probe stands in the way of. tests/gpu has the one for batches."""

import numpy as np
import pytest

from metafit.bundle import Bundle
from metafit.errors import AccuracyError
from metafit.runtime.session import Session, open_backend


@pytest.mark.parametrize("name", ["flow", "tryon"])
def test_a_result_that_is_wrong_on_this_machine_stops_the_load(bundle, monkeypatch, name):
    """A generator may paint over a wrong flow, so a right picture does not vouch for it."""
    opened = Bundle.open(bundle)
    backend = open_backend(opened)
    run = backend.run

    def shifted(items, wanted):
        return [
            {key: np.roll(array, int(key == name), -1) for key, array in result.items()}
            for result in run(items, wanted)
        ]

    monkeypatch.setattr(backend, "run", shifted)
    with pytest.raises(AccuracyError, match=f"on this machine its {name} is "):
        Session(opened, backend)
