"""Tell whether two cores share a cache, by passing a flag to and fro between them.

    python -m benchmarks.placement

A round trip takes about 80 ns on one die of an EPYC, and 300 ns or more between dies. Virtual
cores can move within a minute, so ask beside every timing. Needs Linux and a C compiler.
"""

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median

APART_NS = 200
_TRIPS = 10_000
_SOURCE = """
void pass_on(_Atomic long* flag, long first, long end) {
  for (long turn = first; turn < end; turn += 2) {
    while (*flag != turn) {}
    __atomic_store_n((long*)flag, turn + 1, __ATOMIC_RELEASE);
  }
}
"""


@cache
def _pass_on():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/flag.so"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{folder}/flag.so").pass_on


def round_trip_ns():
    """Time a round trip between the first two cores that this process may use."""
    pass_on, flag = _pass_on(), ctypes.c_long()

    def play(side, core):
        os.sched_setaffinity(0, {core})
        seconds = []
        for start in range(0, 10 * _TRIPS, 2 * _TRIPS):
            began = time.perf_counter()
            pass_on(ctypes.byref(flag), *map(ctypes.c_long, (start + side, start + 2 * _TRIPS)))
            seconds.append(time.perf_counter() - began)
        return median(seconds)

    with ThreadPoolExecutor(2) as pool:
        return min(pool.map(play, (0, 1), sorted(os.sched_getaffinity(0)))) / _TRIPS * 1e9


def placement(nanoseconds):
    return "apart" if nanoseconds >= APART_NS else "together"


if __name__ == "__main__":
    trip = round_trip_ns()
    print(f"{trip:.0f} ns for a round trip: the cores are {placement(trip)}")
