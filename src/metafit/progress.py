"""What reaches the terminal: progress, where the `metafit` logger is set to INFO, and names."""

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
    """`text` on one line, with whatever a terminal would obey spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` behind a progress bar on standard error."""
    yield from _bar(label, total, items)


@contextmanager
def counting(label: str, total: int) -> Iterator[Callable[[], object]]:
    """A progress bar for work that is not one loop. Call what it yields for each item done."""
    with _bar(label, total) as bar:
        yield bar.update


def _bar(label: str, total: int | None, items: Iterable[Any] | None = None) -> Any:
    return tqdm(
        items,
        desc=printable(label),
        total=total,
        delay=1,
        leave=False,
        miniters=1,  # or a stretch of quick items would silence the slow ones after it
        mininterval=0.2 if sys.stderr.isatty() else 5,  # a log file keeps every redraw
        disable=not logging.getLogger("metafit").isEnabledFor(logging.INFO),
    )
