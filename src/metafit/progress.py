"""Progress for long work. It shows only where the `metafit` logger is set to INFO."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` behind a progress bar on standard error."""
    yield from tqdm(
        items,
        desc=label,
        total=total,
        delay=1,
        leave=False,
        mininterval=0.2 if sys.stderr.isatty() else 15,  # a log file keeps every redraw
        disable=not logging.getLogger("metafit").isEnabledFor(logging.INFO),
    )
