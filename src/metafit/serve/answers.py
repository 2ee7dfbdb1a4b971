"""The JSON that the routes give. The docstrings are what `/docs` shows."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from metafit.pipelines.settings import Mode


class _Described(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Error(_Described):
    detail: str | list[dict[str, Any]]
    """The cause in words, which may change; for bad query parameters, a list of them."""
    code: str
    """The cause as a name that stays the same between releases, such as `no_person`."""
    photo: str | None
    """The photo at fault, if any: `person`, `garment` or `mask`."""


class Traced(_Described):
    picture: str
    """The result, as a data URL."""
    stages: dict[str, str]
    """A picture of each stage, by its name, as a data URL."""
    frame: tuple[int, int, int, int]
    """The left, top, width and height of the network's view, in `picture`."""
    network_ms: float
    """Milliseconds in the network."""


class KeptPerson(_Described):
    id: str
    """The value for `person_id`. Whoever has it can see the photo."""
    seconds: int | float
    """The longest that the photo is kept."""


class Garment(_Described):
    id: str
    """The value for `garment_id`."""
    picture: str
    """The URL of a small picture, relative to the server's root."""
    version: str
    """Changes whenever the garment's photo or mask does."""


class Garments(_Described):
    total: int
    """How many garments on offer match, on all pages."""
    garments: list[Garment]
    """This page of them, by name."""
    more: bool
    """Whether to ask again, with the last id as `after`."""
    checking: int
    """How many more match, but are yet to be checked."""


class Health(_Described):
    status: str
    """Always `ok`."""
    model: str
    """The bundle in service, as in the header `Metafit-Model`."""
    architecture: str
    """The network's architecture, such as `pfafn`."""
    precision: str
    """The network's precision, such as `fp16`."""
    size: tuple[int, int]
    """The height and width at which the network works."""
    max_side: int
    """No result is longer than this, in pixels."""
    max_batch: int
    """The most requests that run together."""
    modes: tuple[Mode, ...]
    """The parts of an outfit that this bundle can change."""
    mode: Mode | None
    """The part that is changed unless a request names one."""
    max_upload_bytes: int
    """The limit for a whole request."""
    people_seconds: int | float
    """The longest that `/people` keeps a photo."""
    mirrors: int
    """How many WebSockets `/mirror` takes at once; 0 if this bundle cannot dress a video."""
