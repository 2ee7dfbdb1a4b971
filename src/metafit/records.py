"""Frozen dataclasses to JSON and back, with every field's type checked on the way in."""

import dataclasses
import json
import math
import types
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")


def to_json(record: Any) -> bytes:
    """JSON has no NaN or infinity, so they become null."""
    content = json.loads(json.dumps(dataclasses.asdict(record)), parse_constant=lambda _: None)
    return (json.dumps(content, indent=2) + "\n").encode()


def from_json(kind: type[Record], content: object) -> Record:
    """Build `kind` from parsed JSON, or raise ValueError naming the field that does not fit."""
    record: Record = _convert(kind, content, kind.__name__.lower())
    return record


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = get_type_hints(kind)
        for field in dataclasses.fields(kind):
            if field.name not in value and field.default is not dataclasses.MISSING:
                del hints[field.name]
        return kind(**{k: _convert(t, value.get(k), f"{where}.{k}") for k, t in hints.items()})
    if origin is types.UnionType:  # only ever `X | None`
        return None if value is None else _convert(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        if arguments[-1] is Ellipsis or len(arguments) == len(value):
            return tuple(_convert(arguments[0], item, where) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    elif kind is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif (origin is Literal and value in arguments) or type(value) is kind:
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} has a wrong value")
