"""The commands: argument parsing and printing, nothing else."""

import math

from metafit.machine import limit_heaps, spare_memory_bytes

if spare_memory_bytes() < math.inf:  # `ulimit -v` counts what is only reserved
    limit_heaps(1)
