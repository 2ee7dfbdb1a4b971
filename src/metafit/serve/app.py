"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from metafit import __version__
from metafit.pipelines.settings import Mode
from metafit.pipelines.tryon import TryOn
from metafit.serve.pictures import MEDIA_TYPES, data_url, encode
from metafit.serve.refusals import MODEL_HEADER, Accounting, explain
from metafit.serve.service import (
    GARMENT_FIELDS,
    PERSON_FIELDS,
    Limits,
    Rendering,
    Service,
    mode_for,
)
from metafit.serve.uploads import FIELDS, openapi_body

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
_PRIVATE = {"Cache-Control": "no-store"}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form cannot be read."},
    404: {"description": "There is no such garment, or the person's id has lapsed."},
    408: {"description": "The upload was too slow."},
    413: {"description": "The upload is too large."},
    415: {"description": "The body is not a multipart form."},
    422: {"description": "A field or photo cannot be used; `code` and `detail` say why."},
    500: {"description": "The network's result for this pair is NaN, or plainly wrong."},
    503: {"description": "The queue is full."},
}


def create_app(
    model: TryOn,
    catalog: Path | None = None,
    limits: Limits | None = None,
    *,
    origins: Sequence[str] = (),
    log_requests: bool = False,
) -> FastAPI:
    """Make the ASGI application that serves `model`, and the garments in `catalog`."""
    service = Service(model, catalog, limits or Limits())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.catalog.start()
        yield
        await asyncio.to_thread(service.close)

    # FastAPI's own /docs would load its scripts from a CDN.
    app = FastAPIOffline(title="metafit", version=__version__, redoc_url=None, lifespan=lifespan)
    app.state.service = service
    app.include_router(routes)
    app.mount("/page", StaticFiles(directory=_PAGE))
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, explain)
    app.add_middleware(Accounting, lambda: service.models.current.name, log_requests)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            expose_headers=[MODEL_HEADER, "Retry-After", "Server-Timing"],
        )
    return app


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Serving = Annotated[Service, Depends(_service)]
routes = APIRouter()


@routes.post(
    "/tryon",
    openapi_extra=openapi_body(FIELDS),
    response_class=Response,
    responses={200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}, **_REFUSALS},
)
async def try_on(request: Request, service: Serving) -> Response:
    """The person wearing the garment: PNG, unless `format` or Accept asks for another."""
    async with service.dressing(request) as rendering:
        finish, image_format = rendering.answer.result, rendering.image_format
        body = await service.decoding(lambda: encode(Image.fromarray(finish()), image_format))
    return Response(body, 200, _headers(rendering), MEDIA_TYPES[image_format])


@routes.post("/trace", openapi_extra=openapi_body(FIELDS), responses=_REFUSALS)
async def trace(request: Request, service: Serving) -> JSONResponse:
    """The result and each stage's picture as data URLs, with the network's time."""
    async with service.dressing(request, traced=True) as rendering:
        body = await service.decoding(lambda: _traced(rendering))
    return JSONResponse(body, 200, _headers(rendering))


@routes.post("/people", openapi_extra=openapi_body(PERSON_FIELDS), responses=_REFUSALS)
async def add_person(request: Request, service: Serving) -> JSONResponse:
    """Check a photo and keep it in memory, for `person_id`. Whoever has the id can see it."""
    body = {"id": await service.add_person(request), "seconds": service.limits.people_seconds}
    return JSONResponse(body, 200, _PRIVATE)


@routes.get("/people/{person_id}", response_class=Response)
async def person_picture(person_id: str, service: Serving) -> Response:
    """The photo as results show it, before the change."""
    return Response(await service.person_picture(person_id), 200, _PRIVATE, MEDIA_TYPES["jpeg"])


@routes.delete("/people/{person_id}", status_code=204)
async def delete_person(person_id: str, service: Serving) -> None:
    """Drop the photo and its encoding, if they are still held."""
    service.people.drop(person_id)


@routes.post(
    "/preview",
    openapi_extra=openapi_body(GARMENT_FIELDS),
    response_class=Response,
    responses=_REFUSALS,
)
async def preview(request: Request, service: Serving) -> Response:
    """Check a garment's photo, and give it back small."""
    return Response(await service.preview(request), 200, _PRIVATE, MEDIA_TYPES["jpeg"])


@routes.get("/garments")
async def garments(
    service: Serving,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    after: Annotated[str, Query(description="The last id of the page before.")] = "",
    search: Annotated[str, Query(max_length=100, description="Words of an id.")] = "",
    mode: Mode | None = None,
) -> dict[str, Any]:
    """The garments that work. Each `picture` is a URL relative to the server's root."""
    model = service.models.current.model
    page = await service.browsing(
        lambda: service.catalog.page(mode_for(model, mode), search, after, offset, limit)
    )
    listed = [{"id": name, "picture": f"garments/{quote(name, safe='')}"} for name in page.ids]
    return {"total": page.total, "garments": listed, "more": page.more, "checking": page.checking}


@routes.get("/garments/{garment_id}", response_class=Response)
async def garment_picture(garment_id: str, request: Request, service: Serving) -> Response:
    """A catalogue garment, small."""
    body, tag = await service.garment_picture(garment_id)
    headers = {"ETag": f'"{tag[:32]}"', "Cache-Control": "no-cache"}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(body, 200, headers, MEDIA_TYPES["jpeg"])


@routes.get("/healthz")
async def health(service: Serving) -> dict[str, Any]:
    """Answers once the bundle has loaded and passed its probe."""
    loaded = service.models.current
    model, network = loaded.model, loaded.model.bundle.network
    return {
        "status": "ok",
        "model": loaded.name,
        "architecture": network.architecture,
        "precision": network.precision,
        "size": model.size,
        "max_batch": model.max_batch,
        "modes": model.pipeline.modes,
        "mode": model.settings.mode,
        "max_upload_bytes": service.limits.upload_bytes,
        "people_seconds": service.limits.people_seconds,
    }


@routes.get("/metrics", response_class=Response)
async def metrics(service: Serving) -> Response:
    """In Prometheus's text format."""
    for state, count in service.catalog.counts().items():
        service.metrics.garments.labels(state).set(count)
    body = prometheus_client.generate_latest(service.metrics.registry)
    return Response(body, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@routes.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})


def _headers(rendering: Rendering) -> dict[str, str]:
    timing = f"network;dur={rendering.answer.seconds * 1000:.1f}"
    return _PRIVATE | {"Server-Timing": timing, MODEL_HEADER: rendering.model_name}


def _traced(rendering: Rendering) -> dict[str, Any]:
    trace, image_format = rendering.answer.result, rendering.image_format
    stages = trace.stage_pictures()
    return {
        "picture": data_url(Image.fromarray(trace.picture), image_format),
        "stages": {name: data_url(picture, image_format) for name, picture in stages.items()},
        "frame": trace.frame,
        "network_ms": rendering.answer.seconds * 1000,
    }
