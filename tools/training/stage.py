"""What the recipe asks of a stage of training."""

from typing import ClassVar

from numpy.random import Generator
from torch import Tensor, nn

from metafit.models.lite import PfafnLite


class Stage:
    rate: ClassVar[float]
    end_rate: ClassVar[float]  # for the layers whose scale no norm takes care of

    def __init__(self, network: PfafnLite, seed: int, steps: int, batch: int) -> None:
        self.network, self.seed, self.steps, self.batch = network, seed, steps, batch

    def trained(self) -> list[nn.Module]:
        raise NotImplementedError

    def initialise(self) -> None:
        """Set the weights that the stage starts from. Not called on resuming."""
        raise NotImplementedError

    def losses(self, rng: Generator, step: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def adjust_gradients(self) -> None:
        """Called between the backward pass and the update."""
