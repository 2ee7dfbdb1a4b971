"""Failures that a user can act on. Each message names the cause and, if there is one, the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class MetafitError(Exception):
    """Base of every error that metafit raises on purpose."""


class InputError(MetafitError, ValueError):
    """A photo, mask, pairs file or option cannot be used."""

    def __init__(self, message: str, code: str = "bad_input", photo: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """A stable name for the cause, for programs; the message may change."""
        self.photo = photo
        """The input at fault: "person", "garment" or "mask", or None if it is no photo."""


class CheckpointError(MetafitError):
    """A checkpoint is missing, damaged or of a network that metafit does not run."""


class UnknownTrainingError(CheckpointError):
    """A checkpoint does not record the corners or size it was trained with, and none was given."""

    def __init__(self, message: str, released: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.released = released
        """The missing options as the authors' release has them; none if those given rule it out."""


class BundleError(MetafitError):
    """A bundle is damaged, or was built for another back end, GPU or task."""


class BackendError(MetafitError):
    """A library, driver or device is missing or failed."""


class BuildError(MetafitError):
    """A graph or an engine could not be built."""


class AccuracyError(MetafitError):
    """A result differs from PyTorch's by more than its precision allows, or is plainly wrong."""

    def __init__(self, message: str, code: str = "inaccurate") -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put `subject` in front of the message of an InputError or AccuracyError from the block."""
    try:
        yield
    except (InputError, AccuracyError) as error:
        error.args = (f"{subject}: {error}",)
        raise
