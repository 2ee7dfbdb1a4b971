"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response, WebSocket
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from metafit import __version__
from metafit.pipelines.settings import Mode
from metafit.pipelines.tryon import TryOn
from metafit.serve.answers import Error, Garment, Garments, Health, KeptPerson, Traced
from metafit.serve.mirrors import Mirrors
from metafit.serve.pictures import MEDIA_TYPES, data_url, encode
from metafit.serve.refusals import MODEL_HEADER, Accounting, explain
from metafit.serve.service import Limits, Rendering, Service, mode_for
from metafit.serve.uploads import GARMENT_FIELDS, PERSON_FIELDS, TRYON_FIELDS, openapi_body

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"
_PRIVATE = {"Cache-Control": "no-store"}
_REVALIDATED = {"Cache-Control": "no-cache"}
_REFUSALS = {
    400: "The form cannot be read.",
    404: "There is no such garment, or the person's id has lapsed.",
    408: "The upload was too slow.",
    409: "The id is in use, or was deleted.",
    413: "The upload is too large.",
    415: "The body is not a multipart form.",
    422: "A field or photo cannot be used; `code` and `detail` say why.",
    500: "The network's result for this pair is NaN, or plainly wrong.",
    503: "The server is busy.",
}
_OF_FORMS = 400, 408, 413, 415, 422, 503


class _PageFiles(StaticFiles):
    """Has browsers ask before reusing a file, so that they never mix two releases' scripts."""

    def file_response(self, *args: Any, **options: Any) -> Response:
        response = super().file_response(*args, **options)
        response.headers.update(_REVALIDATED)
        return response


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
    mirrors = Mirrors(service, origins)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.catalog.start()
        yield
        await asyncio.to_thread(mirrors.threads.shutdown)
        await asyncio.to_thread(service.close)

    # FastAPI's own /docs would load its scripts from a CDN.
    app = FastAPIOffline(title="metafit", version=__version__, redoc_url=None, lifespan=lifespan)
    app.state.service, app.state.mirrors = service, mirrors
    app.include_router(routes)
    app.mount("/page", _PageFiles(directory=_PAGE))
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


def _answers(*refusals: int, pictures: Iterable[str] = ()) -> dict[int | str, dict[str, Any]]:
    """Describe, for `/docs`, a route's refusals and the formats of its picture."""
    described: dict[int | str, dict[str, Any]] = {
        status: {"description": _REFUSALS[status], "model": Error} for status in sorted(refusals)
    }
    binary = {"schema": {"type": "string", "format": "binary"}}
    if content := {MEDIA_TYPES[name]: binary for name in pictures}:
        described[200] = {"description": "The picture.", "content": content}
    return described


Serving = Annotated[Service, Depends(_service)]
routes = APIRouter()


@routes.post(
    "/tryon",
    openapi_extra=openapi_body(TRYON_FIELDS),
    response_class=Response,
    responses=_answers(*_OF_FORMS, 404, 500, pictures=MEDIA_TYPES),
)
async def try_on(request: Request, service: Serving) -> Response:
    """The person wearing the garment: PNG, unless `format` or Accept asks for another."""
    async with service.dressing(request) as rendering:
        finish, image_format = rendering.answer.result, rendering.image_format
        body = await service.decoding(lambda: encode(finish(), image_format))
    return Response(body, 200, _headers(rendering), MEDIA_TYPES[image_format])


@routes.post(
    "/trace", openapi_extra=openapi_body(TRYON_FIELDS), responses=_answers(*_OF_FORMS, 404, 500)
)
async def trace(request: Request, response: Response, service: Serving) -> Traced:
    """The result and each stage's picture as data URLs, with the network's time."""
    async with service.dressing(request, traced=True) as rendering:
        body = await service.decoding(lambda: _traced(rendering))
    response.headers.update(_headers(rendering))
    return body


@routes.post(
    "/people", openapi_extra=openapi_body(PERSON_FIELDS), responses=_answers(*_OF_FORMS, 409)
)
async def add_person(request: Request, response: Response, service: Serving) -> KeptPerson:
    """Check a photo and keep it in memory, for `person_id`. Whoever has the id can see it."""
    response.headers.update(_PRIVATE)
    return KeptPerson(id=await service.add_person(request), seconds=service.limits.people_seconds)


@routes.get(
    "/people/{person_id}", response_class=Response, responses=_answers(404, 422, pictures=["jpeg"])
)
async def person_picture(person_id: str, service: Serving) -> Response:
    """The photo as results show it, before the change."""
    return Response(await service.person_picture(person_id), 200, _PRIVATE, MEDIA_TYPES["jpeg"])


@routes.delete("/people/{person_id}", status_code=204, responses=_answers(422))
async def delete_person(person_id: str, service: Serving) -> None:
    """Drop the photo and its encoding, and refuse any that comes for this id later."""
    service.people.delete(person_id)


@routes.post(
    "/preview",
    openapi_extra=openapi_body(GARMENT_FIELDS),
    response_class=Response,
    responses=_answers(*_OF_FORMS, pictures=["jpeg"]),
)
async def preview(request: Request, service: Serving) -> Response:
    """Check a garment's photo, and give it back small."""
    return Response(await service.preview(request), 200, _PRIVATE, MEDIA_TYPES["jpeg"])


@routes.get("/garments", responses=_answers(422, 503))
async def garments(
    service: Serving,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    after: Annotated[str, Query(description="The last id of the page before.")] = "",
    search: Annotated[str, Query(max_length=100, description="Words of an id.")] = "",
    mode: Mode | None = None,
) -> Garments:
    """The garments on offer, which are those that work."""
    model = service.models.current.model
    page = await service.browsing(
        lambda: service.catalog.page(mode_for(model, mode), search, after, offset, limit)
    )
    listed = [
        Garment(id=name, picture=f"garments/{quote(name, safe='')}", version=version)
        for name, version in page.versions.items()
    ]
    return Garments(total=page.total, garments=listed, more=page.more, checking=page.checking)


@routes.get(
    "/garments/{garment_id}",
    response_class=Response,
    responses=_answers(404, 422, pictures=["jpeg"]),
)
async def garment_picture(garment_id: str, request: Request, service: Serving) -> Response:
    """A small picture of a garment that is on offer."""
    body, tag = await service.garment_picture(garment_id)
    headers = _REVALIDATED | {"ETag": f'"{tag}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(None, 304, headers)
    return Response(body, 200, headers, MEDIA_TYPES["jpeg"])


@routes.websocket("/mirror")
async def mirror(socket: WebSocket) -> None:
    await socket.app.state.mirrors.serve(socket)


@routes.get("/healthz")
async def health(request: Request, service: Serving) -> Health:
    """Answers once the bundle has loaded and passed its probe."""
    loaded = service.models.current
    model, network = loaded.model, loaded.model.bundle.network
    return Health(
        status="ok",
        model=loaded.name,
        architecture=network.architecture,
        precision=network.precision,
        size=model.size,
        max_side=model.settings.max_side,
        max_batch=model.max_batch,
        modes=model.pipeline.modes,
        mode=model.settings.mode,
        max_upload_bytes=service.limits.upload_bytes,
        people_seconds=service.limits.people_seconds,
        mirrors=request.app.state.mirrors.most,
    )


@routes.get("/metrics", response_class=Response)
async def metrics(service: Serving) -> Response:
    """In Prometheus's text format."""
    for state, count in service.catalog.counts().items():
        service.metrics.garments.labels(state).set(count)
    body = prometheus_client.generate_latest(service.metrics.registry)
    return Response(body, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@routes.get("/", include_in_schema=False)
async def page() -> FileResponse:
    headers = _REVALIDATED | {"Content-Security-Policy": _PAGE_POLICY}
    return FileResponse(_PAGE / "index.html", headers=headers)


def _headers(rendering: Rendering) -> dict[str, str]:
    timing = f"network;dur={rendering.answer.seconds * 1000:.1f}"
    return _PRIVATE | {"Server-Timing": timing, MODEL_HEADER: rendering.model_name}


def _traced(rendering: Rendering) -> Traced:
    trace, image_format = rendering.answer.result, rendering.image_format
    stages = trace.stage_pictures()
    return Traced(
        picture=data_url(trace.picture, image_format),
        stages={name: data_url(picture, image_format) for name, picture in stages.items()},
        frame=trace.frame,
        network_ms=rendering.answer.seconds * 1000,
    )
