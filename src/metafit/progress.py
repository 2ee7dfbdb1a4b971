"""Text for the terminal, and progress bars, which show when the `metafit` logger is at INFO."""

import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

# Controls, marks that break or reverse a line, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Put `text` on one line, and spell out its control characters, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def counted(number: int, thing: str) -> str:
    """Put a number before a noun, as in `1 pair` and `2 pairs`."""
    return f"{number} {thing}{'s' * (number != 1)}"


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` behind a progress bar on standard error."""
    yield from _bar(label, total, items)


@contextmanager
def counting(label: str, total: int) -> Iterator[Callable[[], object]]:
    """Show a progress bar, and yield a function to call for each item that is done."""
    with _bar(label, total) as bar:
        yield bar.update


def _bar(label: str, total: int | None, items: Iterable[Any] | None = None) -> Any:
    return tqdm(
        items,
        desc=printable(label),
        total=total,
        delay=1,
        leave=False,
        miniters=1,  # otherwise tqdm learns from quick items to skip the slow ones after them
        mininterval=0.2 if sys.stderr.isatty() else 5,  # a log file keeps every redraw
        disable=not logging.getLogger("metafit").isEnabledFor(logging.INFO),
    )
