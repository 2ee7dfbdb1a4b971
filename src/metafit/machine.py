"""Facts about this machine, for defaults and reports."""

import ctypes
import math
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_M_ARENA_MAX = -8
_THREAD_BYTES = 100_000_000  # for one photo on its way in and one result on its way out


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def usable_cores() -> int:
    """Count the logical cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for v1, group in _own_cgroups("cpu"):
        files = [
            group / x for x in (("cpu.cfs_quota_us", "cpu.cfs_period_us") if v1 else ("cpu.max",))
        ]
        limit = " ".join(file.read_text() for file in files if os.access(file, os.R_OK))
        if quota := re.match(r"(\d+)\s+(\d+)", limit):  # With no limit, it is "max" or -1.
            cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return cores


def pool_threads() -> int:
    """Count the threads for the host's work on photos: one a core, as far as memory allows."""
    spare = min(spare_memory_bytes(), spare_container_bytes())
    return int(max(1, min(usable_cores(), spare / _THREAD_BYTES)))


def wall_clock(work: Callable[[], object]) -> Callable[[], float]:
    """Wrap `work` in a function that does it once, and returns the seconds that it took."""

    def measure() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return measure


def peak_memory_bytes() -> int | None:
    """This process's highest resident set so far; None on Windows."""
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        return _status_bytes("VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_free_memory() -> None:
    """Return freed memory to the system: glibc otherwise keeps it for the thread that freed it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reuse_large_blocks() -> None:
    """Have glibc keep freed pictures' memory for the next ones, which saves their page faults.

    It does so for blocks up to the largest that it has seen freed, if that was under 32 MiB.
    """
    if platform.libc_ver()[0] == "glibc":
        bytes(31 * 2**20)  # Its pages are never touched.


def spare_memory_bytes() -> float:
    """Return what `ulimit -v` and `ulimit -d` still let this process allocate, on Linux."""
    if sys.platform != "linux":
        return math.inf
    import resource

    caps = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    limits = {use: resource.getrlimit(cap)[0] for use, cap in caps.items()}
    spare = [limit - _status_bytes(use) for use, limit in limits.items() if limit >= 0]
    return min(spare, default=math.inf)


def spare_container_bytes() -> float:
    """Return what the memory limits of this process's cgroups leave, v2 or v1."""
    spare = math.inf
    for v1, group in _own_cgroups("memory"):
        file = group / ("memory.limit_in_bytes" if v1 else "memory.max")
        if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
            # Not the group's usage, which includes cached files that the kernel would drop.
            fields = "total_rss|total_shmem" if v1 else "anon|shmem"
            stat = file.with_name("memory.stat").read_text()
            used = re.findall(rf"^(?:{fields}) (\d+)", stat, re.MULTILINE)
            spare = min(spare, int(limit) - sum(map(int, used)))
    return spare


def _own_cgroups(controller: str) -> Iterator[tuple[bool, Path]]:
    """Yield the folder of each cgroup that may limit this process, after whether it is v1."""
    own = _OWN_CGROUPS.read_text() if _OWN_CGROUPS.exists() else ""
    for v1, path in re.findall(r"^\d+:([^:]*):/(.*)", own, re.MULTILINE):
        if not v1 or controller in v1.split(","):
            # A parent's limit counts too, and a container may see its own group as the root.
            for group in (Path(path), *Path(path).parents):
                yield bool(v1), _CGROUPS / (v1 and controller) / group


def limit_heaps(count: int) -> None:
    """Limit glibc's per-thread heaps, each of which reserves 64 MB of address space."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, count)


def _status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
