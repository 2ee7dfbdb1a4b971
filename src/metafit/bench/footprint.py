"""The memory that one bundle takes. A peak cannot be shared out, so a fresh process measures it."""

import logging
import pickle
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from metafit.backends import BackendName
from metafit.bench.benchmark import Workload
from metafit.bench.timing import WARM_UPS
from metafit.bundle import Bundle
from metafit.machine import peak_memory_bytes
from metafit.runtime.session import Session

log = logging.getLogger(__name__)

# multiprocessing would run the user's script again, or fork a process with CUDA.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer; answer()"


class RunOptions(NamedTuple):
    """Where and how a bundle is run, by the names of `metafit-bench`'s options."""

    backend: BackendName | None = None
    device: int = 0
    threads: int | None = None
    batch: int = 1
    reuse: str = "none"

    def open(self, bundle: Bundle) -> Session:
        return Session.open(bundle, self.backend, device=self.device, threads=self.threads)


def peak_bytes(folder: Path, options: RunOptions) -> tuple[int | None, int | None]:
    """Give the peak host and GPU memory of a process that loads all of a bundle and runs it."""
    command = [sys.executable, "-P", "-c", _PROGRAM, *sys.path]
    child = subprocess.run(command, input=pickle.dumps((folder, options)), capture_output=True)
    if child.returncode:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        log.warning("the memory of %s is unknown: %s", folder, last_line or "its process was ended")
        return None, None
    # A library may have printed before it.
    host, device = (int(word) or None for word in child.stdout.split()[-2:])
    return host, device


def answer() -> None:
    """Run the child: read a bundle and its options, and print its two peaks."""
    folder, options = pickle.load(sys.stdin.buffer)
    bundle = Bundle.described(folder)
    with ExitStack() as stack:
        main, *_helpers = (
            stack.enter_context(closing(options.open(bundle.for_job(job))))
            for job in bundle.manifest.networks
        )
        work = Workload.of(main, options.batch, options.reuse)
        for _ in range(WARM_UPS):
            work()
        peaks = peak_memory_bytes(), main.backend.peak_device_bytes()
    print("", *(peak or 0 for peak in peaks))
