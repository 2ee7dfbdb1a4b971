"""What every pipeline offers: the host's steps before and after one kind of network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from PIL import Image

from metafit.bundle import Bundle
from metafit.bundle.signature import Corners, Signature
from metafit.errors import InputError
from metafit.images import ImageSource
from metafit.images.decode import Pixels
from metafit.pipelines.settings import Mode, Settings
from metafit.runtime.backend import Tensors
from metafit.runtime.encodings import Feed

Record = TypeVar("Record")


@dataclass(eq=False)
class Prepared(Feed, Generic[Record]):
    """A photo that has been decoded and fitted to a network."""

    role: str
    """Which of the signature's photos it is, such as "person"."""
    record: Record = field(repr=False)
    """What the pipeline keeps of the photo, to finish a result with."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in (*self.tensors.values(), self.record))


class Helper(NamedTuple):
    """A network that a pipeline runs while it prepares a photo."""

    signature: Signature
    run: Callable[..., Tensors]
    """Takes its inputs and, optionally, the names of the outputs that are wanted."""


class Traced(Protocol):
    """A picture with the intermediate results that led to it."""

    @property
    def picture(self) -> Pixels: ...

    @property
    def frame(self) -> tuple[int, int, int, int]: ...

    def stage_pictures(self) -> dict[str, Image.Image]:
        """Draw each of the pipeline's `stage_names`."""


class Pipeline(Protocol[Record]):
    """Turns photos into a network's inputs, and its outputs into a result.

    Subclass it, write `prepare`, override whatever else differs, and add it to `PIPELINES`. A
    network with a "person" and a "garment" photo gives a picture through `TryOn`. One with a single
    photo gives files through `Annotator`. Methods are called from several threads at once.
    """

    helper_jobs: ClassVar[tuple[str, ...]] = ()
    """The jobs of the further networks that it can use."""
    modes: ClassVar[tuple[Mode, ...]] = ("upper",)
    """Which clothes it can change. The first is the default."""
    stage_names: ClassVar[tuple[str, ...]] = ()
    endings: ClassVar[tuple[str, ...]] = (".png",)
    """For a single photo: what each of its files adds to the photo's stem."""
    skeleton_ending: ClassVar[str | None] = None
    """The ending of the extra file that `--skeleton` asks for, if there is one."""
    served_as: ClassVar[tuple[str, tuple[int, ...]]] = ("picture", (-1, -1, 3))
    """The name and the shape of the uint8 tensor that Triton answers with."""
    unchanged_roles: ClassVar[tuple[str, ...]] = ()
    """The photos that go in as they are if of the network's size, so device arrays stay there."""
    is_heavy: ClassVar[bool] = False
    """Whether each network takes seconds on a CPU; then the helpers share the main precision."""

    signature: Signature
    corners: Corners
    settings: Settings
    helpers: Mapping[str, Helper]

    def __init__(
        self,
        signature: Signature,
        corners: Corners,
        settings: Settings,
        helpers: Mapping[str, Helper],
    ) -> None:
        self.signature, self.corners = signature, corners
        self.settings, self.helpers = settings, helpers

    @classmethod
    def settled(cls, settings: Settings, bundle: Bundle) -> Settings:
        """Fill in the defaults for this bundle, or raise InputError if a setting doesn't suit."""
        if settings.annotations:
            raise InputError("annotations are for PASTA-GAN++, and this bundle needs none")
        return replace(settings, mode=cls.checked_mode(settings.mode))

    @classmethod
    def checked_mode(cls, mode: str | None) -> Mode:
        for known in cls.modes:
            if mode in (None, known):
                return known
        raise InputError(f"this bundle's mode is {' or '.join(cls.modes)}", "bad_mode")

    @classmethod
    def helpers_used(cls, settings: Settings, bundle: Bundle) -> tuple[str, ...]:
        """List the jobs of the further networks that will run with these settings."""
        return cls.helper_jobs if set(cls.helper_jobs) <= bundle.manifest.networks.keys() else ()

    @classmethod
    def require_file_support(cls, settings: Settings, bundle: Bundle) -> None:
        """Raise InputError if photos' files alone, as commands and servers get, are not enough."""
        return

    @classmethod
    def side_files(cls, settings: Settings, photo: Path) -> tuple[Path, ...]:
        """List the files that are read along with this photo."""
        return ()

    def prepare(self, role: str, source: Any, mask: Any, mode: Mode) -> Prepared[Record]:
        """Decode one photo and fit it to the network, or raise InputError with the reason."""

    def feeds(self, photos: Sequence[Prepared[Record]]) -> Sequence[Feed]:
        """Give the network's inputs for one item, with any that depend on several photos."""
        return photos

    def wanted(self, photos: Sequence[Prepared[Record]]) -> Sequence[str]:
        """Name the network's outputs that `finish` reads."""
        return [self.signature.delivered]

    def check(self, photos: Sequence[Prepared[Record]], picture: Callable[[], Pixels]) -> None:
        """Raise AccuracyError if the network's picture is plainly wrong."""
        return

    def finish(self, photos: Sequence[Prepared[Record]], made: Tensors) -> Any:
        """Make the result from the network's outputs."""
        return made[self.signature.delivered]

    def trace(self, photos: Sequence[Prepared[Record]], made: Tensors, picture: Pixels) -> Traced:
        """Gather the intermediate results. `made` has the network's inputs and all its outputs."""
        raise InputError("this bundle has no stages to show")

    def before(self, person: Prepared[Record]) -> Pixels:
        """Give the person's photo as a result shows it, with nothing changed."""
        return np.asarray(next(iter(person.tensors.values())))

    def file(self, ending: str, photo: ImageSource, result: Any) -> Image.Image | bytes:
        """Make the content of the file with this ending, for a single photo's result."""
        return Image.fromarray(result.squeeze())

    def served(self, result: Any) -> Pixels:
        """Turn a result into the tensor that `served_as` describes."""
        return np.array(result, order="C")

    def forget(self, photo: Prepared[Record]) -> None:
        """Drop whatever the pipeline itself remembers of this photo."""
        return
