"""What the rest of metafit knows of a try-on network."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Self

from torch import Tensor, nn

from metafit.manifest import Corners
from metafit.models.sampling import Sampler
from metafit.plugins.torch_ops import correlation

LEVELS = 5

Correlate = Callable[[Tensor, Tensor], Tensor]


class TryOnNetwork(nn.Module):
    """Maps `person`, `garment` (both in [-1, 1]) and `mask` (0 or 1) to named tensors.

    The result holds `tryon`, `flow`, `warped_garment`, `warped_mask` and `blend_mask`, and the
    encoders' features, so that a bundle can be compared with it stage by stage.
    """

    architecture: ClassVar[str]
    correlate: Correlate = correlation
    """Benchmarks put the plain PyTorch definition here, to time the network without us."""
    sampler: Sampler = Sampler()

    @property
    def corners(self) -> Corners:
        return self.sampler.corners

    @corners.setter
    def corners(self, corners: Corners) -> None:
        self.sampler = Sampler(corners)

    @classmethod
    def shaped_like(cls, state: Mapping[str, Tensor]) -> Self:
        """A network with the widths of `state`, which it has yet to load."""
        raise NotImplementedError

    def forward(self, person: Tensor, garment: Tensor, mask: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError


def named_features(person: Sequence[Tensor], garment: Sequence[Tensor]) -> dict[str, Tensor]:
    """Both pyramids by name; level 0 is the coarsest."""
    return {
        f"{role}_features_{level}": features
        for role, pyramid in (("person", person), ("garment", garment))
        for level, features in enumerate(pyramid)
    }


def output_widths(state: Mapping[str, Tensor], pattern: str, count: int = LEVELS) -> list[int]:
    """The output channels of the convolutions named `pattern.format(0)`, `.format(1)` and so on."""
    return [state[f"{pattern.format(index)}.weight"].shape[0] for index in range(count)]
