"""The routes."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import prometheus_client
import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from PIL import Image

from metafit import __version__
from metafit.errors import InputError
from metafit.pipelines.tryon import TryOn
from metafit.serve.pictures import MEDIA_TYPES, data_url, encode
from metafit.serve.service import Limits, Rendering, Service
from metafit.serve.uploads import OPENAPI_BODY
from metafit.sheets import stage_pictures

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form cannot be read."},
    404: {"description": "The catalogue has no such garment."},
    408: {"description": "The upload was too slow."},
    413: {"description": "The upload is too large."},
    415: {"description": "The body is not a multipart form."},
    422: {"description": "A field or photo cannot be used; `detail` says why."},
    500: {"description": "The network gave NaN or infinity for this pair."},
    503: {"description": "The queue is full."},
}

log = logging.getLogger(__name__)


def create_app(model: TryOn, catalog: Path | None = None, limits: Limits | None = None) -> FastAPI:
    service = Service(model, catalog, limits or Limits())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    # FastAPI's own /docs would load its scripts from a CDN.
    app = FastAPIOffline(title="metafit", version=__version__, redoc_url=None, lifespan=lifespan)
    app.mount("/page", StaticFiles(directory=_PAGE))

    @app.post(
        "/tryon",
        openapi_extra=OPENAPI_BODY,
        response_class=Response,
        responses={200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}, **_REFUSALS},
    )
    async def try_on(request: Request) -> Response:
        """The person wearing the garment: PNG, unless `format` or Accept asks for another."""
        rendering = await service.dress(request)
        body = await service.decoding(
            lambda: encode(Image.fromarray(rendering.answer.result()), rendering.image_format)
        )
        return Response(body, 200, _headers(rendering), MEDIA_TYPES[rendering.image_format])

    @app.post("/trace", openapi_extra=OPENAPI_BODY, responses=_REFUSALS)
    async def trace(request: Request) -> JSONResponse:
        """The result and each stage's picture as data URLs, with the network's time."""
        rendering = await service.dress(request, traced=True)
        return JSONResponse(await asyncio.to_thread(_traced, rendering), 200, _headers(rendering))

    @app.get("/garments")
    async def garments(
        offset: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1, le=1000)] = 1000
    ) -> dict[str, Any]:
        """The catalogue. Each `picture` is a URL relative to the server's root."""
        ids = service.catalog.ids
        page = ids[offset : offset + limit]
        listed = [{"id": name, "picture": f"garments/{quote(name, safe='')}"} for name in page]
        return {"total": len(ids), "garments": listed}

    @app.get("/garments/{garment_id}", response_class=Response)
    async def garment_picture(garment_id: str) -> Response:
        """A catalogue garment, small."""
        body = await service.decoding(
            partial(service.catalog.thumbnail, service.listed(garment_id))
        )
        return Response(body, media_type=MEDIA_TYPES["jpeg"])

    @app.get("/healthz")
    async def health() -> dict[str, Any]:
        """Answers once the bundle has loaded and passed its probe."""
        facts = {f: getattr(model.bundle.network, f) for f in ("architecture", "precision")}
        return {"status": "ok", **facts, "size": model.size, "max_batch": model.max_batch}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        body = prometheus_client.generate_latest(service.metrics.registry)
        return Response(body, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _headers(rendering: Rendering) -> dict[str, str]:
    milliseconds = rendering.answer.seconds * 1000
    return {"Cache-Control": "no-store", "Server-Timing": f"network;dur={milliseconds:.1f}"}


def _traced(rendering: Rendering) -> dict[str, Any]:
    trace, image_format = rendering.answer.result, rendering.image_format
    stages = stage_pictures(trace, rendering.person, rendering.garment)
    return {
        "picture": data_url(Image.fromarray(trace.picture), image_format),
        "stages": {name: data_url(picture, image_format) for name, picture in stages.items()},
        "frame": trace.frame,
        "network_ms": rendering.answer.seconds * 1000,
    }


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
