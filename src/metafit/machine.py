"""Facts about this machine, for defaults and reports."""

import ctypes
import math
import os
import platform
import re
import sys
from pathlib import Path

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def usable_cores() -> int:
    """Logical cores, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota = _CPU_QUOTA.exists() and re.match(r"(\d+) (\d+)", _CPU_QUOTA.read_text())
    return min(cores, math.ceil(int(quota[1]) / int(quota[2]))) if quota else cores


def peak_memory_bytes() -> int | None:
    """This process's highest resident set so far; None on Windows."""
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # where getrusage starts from the parent's peak
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread alone, unless told to give it back."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
