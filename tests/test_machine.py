import subprocess
import sys

import numpy as np

from metafit.machine import peak_memory_bytes

CHILD = "from metafit.machine import peak_memory_bytes; print(peak_memory_bytes())"


def test_peak_memory_is_not_inherited_from_the_parent():
    held = np.ones(300_000_000, np.uint8)
    assert peak_memory_bytes() > held.nbytes
    assert 1e6 < int(subprocess.check_output([sys.executable, "-c", CHILD])) < held.nbytes
