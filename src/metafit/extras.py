"""Turns a missing optional library into the name of the extra that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from metafit.errors import BackendError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of a module that needs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BackendError(
            f"{error.name} is not installed; install metafit's {extra} extra "
            f"(in its checkout: pip install '.[{extra}]')"
        ) from error
