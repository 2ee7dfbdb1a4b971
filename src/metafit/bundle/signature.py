"""What a network takes and gives, and where it is cut: all that most of metafit knows of it."""

from dataclasses import dataclass
from typing import Literal

Size = tuple[int, int]
"""Height, then width."""
Corners = Literal["aligned", "unaligned"]
"""Whether a flow's -1 and 1 are the centres of the outermost pixels, or their outer edges."""


@dataclass(frozen=True)
class Input:
    """A mask is 1 from level 128 up. Any other kind is scaled as `level / divisor + offset`."""

    name: str
    photo: str
    """Which of the user's photos it comes from."""
    size: Size
    kind: Literal["picture", "mask", "planes"] = "picture"
    """A picture is RGB. Planes are whatever else a pipeline works out from the photos."""
    divisor: float = 127.5
    offset: float = -1.0
    planes: int = 1

    @property
    def channels(self) -> int:
        return 3 if self.kind == "picture" else self.planes

    @property
    def pixels(self) -> str:
        """Its name as a bundle takes it: uint8, H × W × C."""
        return f"{self.name}_pixels"


@dataclass(frozen=True)
class Output:
    """FP32, C × H × W. A picture is in [-1, 1]; of the scores of `labels`, the highest wins."""

    name: str
    kind: Literal["picture", "flow", "heatmap", "labels", "mask", "map"]
    """It picks the measure of error. Masks and maps have hard edges, and so a lower floor."""
    pixels: str | None = None
    """The name under which a bundle also gives a picture or labels as uint8, H × W × C."""

    @property
    def probed(self) -> bool:
        return self.kind not in ("mask", "map")


@dataclass(frozen=True)
class Cut:
    """One stage's share of the nodes that earlier stages left. The last takes all that remain."""

    stage: str
    photo: str | None = None
    """An encoder: all that depends on this photo alone, so that its results can be reused."""
    makes: tuple[str, ...] = ()
    """Any other stage: all that these tensors of `forward`'s need."""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    cuts: tuple[Cut, ...]
    frame: Size | None = None
    """The size that photos are fitted to, where that is not the first input's."""

    @property
    def result(self) -> Output:
        """What the network is for, and is judged by."""
        return self.outputs[0]

    @property
    def delivered(self) -> str:
        """The result's name in the form that users get."""
        return self.result.pixels or self.result.name

    @property
    def size(self) -> Size:
        return self.frame or self.inputs[0].size

    @property
    def photos(self) -> dict[str, list[Input]]:
        """In the order in which a caller gives them."""
        return {x.photo: [y for y in self.inputs if y.photo == x.photo] for x in self.inputs}

    @property
    def results(self) -> list[str]:
        """The names of all outputs, in both forms."""
        return [name for x in self.outputs for name in (x.name, x.pixels) if name]
