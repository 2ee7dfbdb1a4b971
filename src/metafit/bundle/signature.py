"""A network's inputs, its outputs and its cut into stages, as plain data."""

from dataclasses import dataclass
from typing import Literal

Size = tuple[int, int]
"""Height, then width."""
Corners = Literal["aligned", "unaligned"]
"""Whether a flow's -1 and 1 are the centres of the outermost pixels, or their outer edges."""
OldClothes = Literal["keep", "remove"]
"""Whether a new top lies over what the person wears, or the network paints that away."""


@dataclass(frozen=True)
class Input:
    """One input of a network, scaled as `level / divisor + offset`; a mask is 1 from 128 up."""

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
        """The name of its uint8, H × W × C form, which a bundle takes."""
        return f"{self.name}_pixels"


@dataclass(frozen=True)
class Output:
    """One output: FP32, C × H × W. A picture is in [-1, 1]; labels are a score for each class."""

    name: str
    kind: Literal["picture", "flow", "heatmap", "labels", "mask", "map"]
    """Chooses the measure of error. Masks and maps have hard edges, and so a lower floor."""
    pixels: str | None = None
    """The name under which a bundle also gives a picture or labels as uint8, H × W × C."""

    @property
    def hard_edged(self) -> bool:
        return self.kind in ("mask", "map")


@dataclass(frozen=True)
class Cut:
    """The rule that picks one stage's nodes. The last stage takes all that remain."""

    stage: str
    photo: str | None = None
    """For an encoder: it takes the nodes that depend on this photo alone."""
    makes: tuple[str, ...] = ()
    """For any other stage: it takes the nodes that these outputs of `forward` need."""


@dataclass(frozen=True)
class Signature:
    """What a network takes and gives, and where it is cut into stages."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    cuts: tuple[Cut, ...]
    frame: Size | None = None
    """The size that photos are fitted to, where that is not the first input's."""

    @property
    def result(self) -> Output:
        """The main output, by which the network is judged."""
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
        """Each photo's inputs, in the order in which a caller gives the photos."""
        return {x.photo: [y for y in self.inputs if y.photo == x.photo] for x in self.inputs}

    @property
    def results(self) -> list[str]:
        """The names of all outputs, with those of their uint8 forms."""
        return [name for x in self.outputs for name in (x.name, x.pixels) if name]
