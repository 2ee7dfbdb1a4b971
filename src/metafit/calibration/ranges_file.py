"""The file that keeps a checkpoint's ranges, for every method and every target."""

import json
import math
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from metafit.bundle.signature import Corners
from metafit.calibration.ranges import Range
from metafit.errors import InputError
from metafit.files import from_json, write_atomically

FORMAT = "metafit-ranges"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """The checkpoint, size, photos and corners that a set of ranges was collected with."""

    checkpoint_sha256: str
    size: tuple[int, int]
    photos_sha256: str
    corners: Corners = "aligned"


@dataclass(frozen=True)
class _Content:
    origin: Origin
    tensors: dict[str, Range]


class StaleRangesError(InputError):
    """A ranges file is readable, but was collected with another `Origin`."""


def read_ranges(path: Path, origin: Origin) -> dict[str, Range]:
    """Read a ranges file. Raises InputError if it is damaged or has another origin."""

    def stale(reason: str) -> StaleRangesError:
        return StaleRangesError(f"the ranges in {path} {reason}")

    try:
        parsed = json.loads(path.read_bytes())
        if not isinstance(parsed, dict) or parsed.get("format") != FORMAT:
            raise ValueError("metafit did not write this file")
        if (version := parsed.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format is {version}, and this metafit reads {FORMAT_VERSION}")
        content = from_json(_Content, parsed)
        for name, found in content.tensors.items():
            _check(name, found)
    except ValueError as error:
        raise InputError(
            f"the ranges in {path} cannot be read ({error}); mend the file, or delete it"
        ) from error
    if content.origin.checkpoint_sha256 != origin.checkpoint_sha256:
        raise stale("are those of another checkpoint")
    if content.origin.size != origin.size:
        raise stale("are for --size {}x{}".format(*content.origin.size))
    if content.origin.corners != origin.corners:
        raise stale(f"are for --corners {content.origin.corners}")
    if content.origin.photos_sha256 != origin.photos_sha256:
        raise stale("come from other photos")
    return content.tensors


def write_ranges(path: Path, origin: Origin, ranges: dict[str, Range]) -> None:
    """Write a ranges file: JSON with one line for each tensor."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "origin": vars(origin)}
    fields = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    rows = [f"    {json.dumps(name)}: {json.dumps(vars(found))}" for name, found in ranges.items()]
    lines = ["{", *fields, '  "tensors": {', ",\n".join(rows), "  }", "}\n"]
    write_atomically(path, "\n".join(lines).encode())


def _check(name: str, found: Range) -> None:
    spans = (found.max, found.percentile, found.mse)
    if not all(low <= 0 <= high for low, high in spans):
        raise ValueError(f"each range of {name} must include zero")
    if not all(map(math.isfinite, chain(*spans, found.channel_means))):
        raise ValueError(f"{name} has a value that is no number")
