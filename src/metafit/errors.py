"""Failures that a user can act on. Each message names the cause and, if there is one, the fix."""


class MetafitError(Exception):
    """Base of every error that metafit raises on purpose."""


class InputError(MetafitError, ValueError):
    """A photo, mask, pairs file or option cannot be used."""

    def __init__(self, message: str, code: str = "bad_input", photo: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """Names the cause for programs, which cannot rely on the words."""
        self.photo = photo
        """The one at fault: "person", "garment" or "mask"."""


class CheckpointError(MetafitError):
    """A checkpoint is missing, damaged or of a network that metafit does not run."""


class UnknownTrainingError(CheckpointError):
    """The weights are sound, but only their owner can say how they were trained."""

    def __init__(self, message: str, released: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.released = released
        """The missing options as the authors' release has them; none if those given rule it out."""


class BundleError(MetafitError):
    """A bundle is damaged, or was built for something else."""


class BackendError(MetafitError):
    """A library, driver or device is missing or failed."""


class BuildError(MetafitError):
    """A graph or an engine could not be built."""


class AccuracyError(MetafitError):
    """A result is further from the reference than its precision allows, or is plainly wrong."""

    def __init__(self, message: str, code: str = "inaccurate") -> None:
        super().__init__(message)
        self.code = code
