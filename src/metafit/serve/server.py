"""Listening, and stopping cleanly."""

import logging
import signal
import socket

import uvicorn
from fastapi import FastAPI

from metafit.errors import InputError

log = logging.getLogger(__name__)


def serve(app: FastAPI, host: str, port: int) -> None:
    """Serve until SIGTERM or Ctrl-C, then answer what was accepted and return."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}") from error
    # No access log: who tried what on is nobody's business, and /metrics has the counts.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False))
    # The form parser would log a line for every bad upload, with bytes out of it.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # uvicorn raises the signal again once it has drained, which by default would kill us.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # Accepted sockets inherit this; without it, a response's body can wait 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = f"[{host}]" if family == socket.AF_INET6 else host
    log.info("serving on http://%s:%d", shown, listener.getsockname()[1])
    with listener:
        server.run([listener])
