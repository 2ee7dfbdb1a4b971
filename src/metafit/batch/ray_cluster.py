"""Joining a Ray cluster, or starting one that stays on this machine."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from metafit.errors import BackendError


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
        stack.callback(ray.shutdown)
        try:
            ray.init(
                address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
            )
        except (ConnectionError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise BackendError(f"cannot use the Ray cluster at {address}: {cause}") from error
        machines = ray.nodes()
        yield [machine["Resources"] for machine in machines if machine["Alive"]]


def _check_address(address: str) -> None:
    """Ray itself would keep trying a wrong address for many minutes."""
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
    """Ray has no public switch for these. If it renames one, the patch fails and nothing starts."""
    environment = {
        # With this off, on any system, Ray listens on loopback alone, and does not look for its
        # address by way of a public DNS server's.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        # Loopback is open to the machine's other users, and a Ray port runs any code.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard this server does only usage reporting, and with that off it still
        # queries three clouds' metadata addresses.
        patch.object(node.Node, "start_api_server"),
    ):
        yield
