"""Rendering on Ray Data: one long-lived model for each group of cores. They may share a GPU."""

import logging
import math
import os
import pickle
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
import ray.data
from ray._private import node, ray_constants
from ray.data.exceptions import ExecutionTimeoutError

from metafit.backends import BACKENDS, BackendName
from metafit.batch.names import Task
from metafit.batch.render import Outcome, Outcomes, render
from metafit.batch.results import Results
from metafit.batch.run import Renderer
from metafit.bundle import Bundle
from metafit.errors import BackendError, MetafitError
from metafit.pipelines.model import processes_on_a_gpu
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import pipeline_for
from metafit.pipelines.tryon import TryOn

log = logging.getLogger(__name__)

_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process, however many clusters that starts.
_CORES = 4
# Pairs in a shard, which is what Ray renders again when a worker is lost. One must end well
# within the half hour after which Ray Data takes a run for stuck.
_GPU_SHARD, _CPU_SHARD, _HEAVY_CPU_SHARD = 1024, 128, 8
# Ray Data wants its input listed, so a long run goes in rounds. Each loads the model again; the
# first is short so that pictures come soon.
_FIRST_ROUND, _SHARDS_A_WORKER = 10_000, 128


class Pool(NamedTuple):
    """How many workers there are, and what each reserves."""

    workers: int
    cores: int
    gpus: float = 0


def ray_renderer(
    bundle: Bundle,
    settings: Settings,
    address: str = "local",
    *,
    backend: BackendName | None = None,
    threads: int | None = None,
    workers: int | None = None,
) -> Renderer:
    """Render on a cluster, whose machines must all see the files at the same absolute paths."""
    on_gpu = BACKENDS[backend or bundle.manifest.backend].on_gpu
    folder, fingerprint = bundle.folder.absolute(), bundle.fingerprint

    def load(cores: int) -> TryOn:
        model = TryOn.load(folder, backend=backend, threads=cores, **vars(settings))
        if model.bundle.fingerprint != fingerprint:
            raise BackendError(f"the bundle at {folder} differs between a worker and this machine")
        return model

    def render_there(tasks: Iterator[Task], results: Results, cache_bytes: int) -> Outcomes:
        if not (first := list(islice(tasks, _FIRST_ROUND))):
            return
        with ray_cluster(address) as machines:
            pool = size_pool(machines, processes_on_a_gpu(bundle) * on_gpu, workers, threads)
            count, arguments = pool.workers, (load, pool.cores, results, cache_bytes)
            on_cpu = _HEAVY_CPU_SHARD if pipeline_for(bundle).is_heavy else _CPU_SHARD
            size = _GPU_SHARD if on_gpu else on_cpu
            log.info("rendering on %d Ray workers", min(count, len(first)))
            # Four shards a worker let all finish at about the same time.
            shards = list(_shards(iter(first), min(size, math.ceil(len(first) / (4 * count)))))
            while shards:
                yield from _render(shards, arguments, pool)
                shards = list(islice(_shards(tasks, size), _SHARDS_A_WORKER * count))

    return Renderer(bundle, settings, render_there, threads or _CORES)


def size_pool(
    machines: list[dict[str, float]], on_a_gpu: int, workers: int | None, threads: int | None
) -> Pool:
    """Divide the machines' cores among workers, none of which spans machines.

    Up to `on_a_gpu` workers share a GPU, or more if `workers` needs that; with 0 they take none.
    """
    cores, gpus = ([int(machine.get(kind, 0)) for machine in machines] for kind in ("CPU", "GPU"))
    if on_a_gpu:
        usable = [(cpu, gpu) for cpu, gpu in zip(cores, gpus, strict=True) if gpu]
        beside_a_gpu = min((cpu // gpu for cpu, gpu in usable), default=0)
        sharing = max(1, min(on_a_gpu, beside_a_gpu // (threads or _CORES)))
        sharing = math.ceil(workers / max(1, sum(gpus))) if workers else sharing
        threads = threads or max(1, beside_a_gpu // sharing)
        room = sum(min(gpu * sharing, cpu // threads) for cpu, gpu in usable)
        share = 10_000 // sharing / 10_000  # Ray counts in ten-thousandths.
    else:
        sizes = range(max(cores) if workers else _CORES, 0, -1)
        fitting = (size for size in sizes if sum(n // size for n in cores) >= (workers or 1))
        threads = threads or next(fitting, 1)
        room, share = sum(count // threads for count in cores), 0
    if room < (workers or 1):
        raise BackendError(
            f"the Ray cluster has room for {room} workers of {threads} cores each"
            f"{' beside its GPUs' * bool(on_a_gpu)}, not for {workers or 1}"
        )
    return Pool(workers or room, threads, share)


def _shards(tasks: Iterator[Task], size: int) -> Iterator[bytes]:
    """Split the tasks into runs of consecutive pairs, which share photos."""
    while shard := list(islice(tasks, size)):
        yield pickle.dumps(shard)


def _render(shards: list[bytes], arguments: tuple[object, ...], pool: Pool) -> Outcomes:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    rows = [{"tasks": shard} for shard in shards]
    results = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        _Worker,
        fn_constructor_args=arguments,
        compute=ray.data.ActorPoolStrategy(
            size=min(pool.workers, len(rows)), max_tasks_in_flight_per_actor=2
        ),
        num_cpus=pool.cores,
        num_gpus=pool.gpus,
    )
    try:
        for result in results.iter_rows():
            yield from _checked(pickle.loads(result["outcomes"]))
    except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise BackendError(f"Ray gave up: {cause}\nRun again to resume.") from error


def _checked(outcomes: list[Outcome] | Exception) -> list[Outcome]:
    if isinstance(outcomes, Exception):
        raise outcomes
    for _, picture in outcomes:
        if isinstance(picture, Path) and not picture.exists():
            raise BackendError(
                f"a worker wrote {picture}, but it is not here; "
                "the output folder must be on storage that all machines share"
            )
    return outcomes


class _Worker:
    def __init__(
        self, load: Callable[[int], TryOn], cores: int, results: Results, cache_bytes: int
    ) -> None:
        # It loads on first use, so that the user sees an error's message and not a dead actor.
        self._load, self._settings = cache(partial(load, cores)), (results, cache_bytes, cores)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        outcomes: list[Outcome] | Exception
        try:
            tasks = pickle.loads(row["tasks"])
            outcomes = list(render(self._load(), tasks, *self._settings))
        except (MetafitError, OSError) as error:
            outcomes = error
        return {"outcomes": pickle.dumps(outcomes)}


@contextmanager
def ray_cluster(address: str) -> Iterator[list[dict[str, float]]]:
    """Connect for the length of the block, and yield each machine's resources.

    The address "local" starts a private cluster.
    """
    if address not in ("local", "auto"):
        _check_address(address)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        # Ray Data's own actors set off an error line in Ray's core on every healthy run.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        if address == "local":
            stack.enter_context(_private())
        # Ray puts the working folder on its workers' import path, so give it an empty one.
        empty = stack.enter_context(TemporaryDirectory())
        stack.callback(ray.shutdown)
        try:
            with chdir(empty):
                ray.init(
                    address,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
        except (ConnectionError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise BackendError(f"cannot use the Ray cluster at {address}: {cause}") from error
        machines = ray.nodes()
        yield [machine["Resources"] for machine in machines if machine["Alive"]]


def _check_address(address: str) -> None:
    """Refuse a wrong address now, since Ray would keep trying it for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise BackendError(
            f"--ray takes `auto` or the head's HOST:PORT, not {address}; run this on one of the "
            "cluster's machines, or submit it there with `ray job submit`"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise BackendError(f"no Ray cluster answers at {address}: {error}") from error


@contextmanager
def _private() -> Iterator[None]:
    """Keep a new cluster on loopback, behind a token, and off the network.

    Ray has no public switches for this. If it renames one, the patch fails and nothing starts.
    """
    environment = {
        # With this off, on any system, Ray listens on loopback alone, and does not look for its
        # address by way of a public DNS server's.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        # Loopback is open to the machine's other users, and a Ray port runs any code.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard this server does only usage reporting, and with that off it still
        # queries three clouds' metadata addresses.
        patch.object(node.Node, "start_api_server"),
    ):
        yield
