"""What a library must offer to run stages on the GPU, and which stages can run side by side."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from metafit.manifest import Stage

Enqueue = Callable[[int], None]
"""Runs a stage after what is on the given stream, and before what is put there later."""


class Executor(Protocol):
    """Every call has the device's context current."""

    @property
    def capturable(self) -> bool:
        """Whether an `Enqueue` that has run once can be captured in a CUDA graph."""

    def scratch_bytes(self, stage: Stage) -> int: ...

    def bind(self, stage: Stage, batch: int, addresses: Mapping[str, int], scratch: int) -> Enqueue:
        """The stage for one batch size and one set of buffers, neither of which will change."""

    def describe(self) -> dict[str, str]: ...

    def close(self) -> None: ...


def waves(stages: Sequence[Stage]) -> list[list[Stage]]:
    """The stages in groups, each of which reads only what earlier groups have made."""
    groups: list[list[Stage]] = []
    ready_at: dict[str, int] = {}
    for stage in stages:
        index = max((ready_at.get(spec.name, 0) for spec in stage.inputs), default=0)
        if index == len(groups):
            groups.append([])
        groups[index].append(stage)
        ready_at |= {spec.name: index + 1 for spec in stage.outputs}
    return groups
