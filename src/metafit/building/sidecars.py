"""The files of a quantised build that go beside the bundle, which is shipped, and not into it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from metafit.errors import InputError

log = logging.getLogger(__name__)

_MARK_WITHIN = 128  # bytes from the start


@dataclass(frozen=True)
class Sidecars:
    ranges: Path
    report: Path
    sheet: Path

    @classmethod
    def beside(cls, bundle: Path) -> Self:
        folder = bundle.resolve()
        suffixes = ("ranges.json", "report.json", "sheet.png")
        return cls(*(folder.with_name(f"{folder.name}.{suffix}") for suffix in suffixes))

    def check_replaceable(self) -> None:
        for kind, path in vars(self).items():
            if path.exists() and not _is_ours(path, kind):
                raise InputError(
                    f"{path} is not metafit's {kind} and would be lost; "
                    "move it, or choose another name"
                )

    def remove_report(self) -> None:
        """For when the bundle that it describes has been replaced."""
        for kind, path in (("report", self.report), ("sheet", self.sheet)):
            if _is_ours(path, kind):
                log.info("removing %s, which was of the previous bundle", path)
                path.unlink()


def mark(kind: str) -> str:
    """What each of these files says near its start."""
    return f"metafit-{kind}"


def _is_ours(path: Path, kind: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark(kind).encode() in file.read(_MARK_WITHIN)
