"""How close a bundle's pictures are to FP32's, pair by pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from metafit.batch.pairs import Pair
from metafit.quality import flow_error, mask_iou, psnr, ssim
from metafit.runtime.backend import Tensors

COMPARED = ("tryon", "flow", "warped_mask")


@dataclass(frozen=True)
class Figures:
    psnr_db: float
    ssim: float
    flow_error_px: float
    warped_mask_iou: float

    @classmethod
    def of(cls, result: Tensors, expected: Tensors) -> Self:
        return cls(
            psnr(result["tryon"], expected["tryon"]),
            ssim(result["tryon"], expected["tryon"]),
            flow_error(result["flow"], expected["flow"]),
            mask_iou(result["warped_mask"], expected["warped_mask"]),
        )


@dataclass(frozen=True)
class PairFigures:
    person: str
    garment: str
    figures: Figures

    @classmethod
    def of(cls, pair: Pair, result: Tensors, expected: Tensors) -> Self:
        return cls(pair.person.name, pair.garment.name, Figures.of(result, expected))


@dataclass(frozen=True)
class Fidelity:
    mean: Figures
    worst: Figures
    """Each figure's own worst, which may be of different pairs."""
    pairs: tuple[PairFigures, ...]
    """The lowest PSNR first."""

    @classmethod
    def of(cls, pairs: Sequence[PairFigures]) -> Self:
        table = np.array([list(vars(pair.figures).values()) for pair in pairs])
        lowest, highest = Figures(*table.min(0).tolist()), Figures(*table.max(0).tolist())
        return cls(
            Figures(*table.mean(0).tolist()),
            Figures(lowest.psnr_db, lowest.ssim, highest.flow_error_px, lowest.warped_mask_iou),
            tuple(sorted(pairs, key=lambda pair: pair.figures.psnr_db)),
        )
