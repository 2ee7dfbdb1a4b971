"""The options that decide a result, besides the bundle and the photos."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from metafit.bundle.signature import OldClothes
from metafit.errors import InputError
from metafit.images import Fit

Mode = Literal["full", "upper", "lower"]

DEFAULT_MAX_SIDE = 2048


@dataclass(frozen=True)
class Settings:
    """The arguments of `TryOn.load` that bear on the picture."""

    fit: Fit = "auto"
    max_side: int = DEFAULT_MAX_SIDE
    mode: Mode | None = None
    annotations: Path | None = None
    old_clothes: OldClothes | None = None

    def __post_init__(self) -> None:
        if self.fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {self.fit!r}")
        if self.old_clothes not in (None, *get_args(OldClothes)):
            raise InputError(f"old_clothes must be keep or remove, not {self.old_clothes!r}")
        if not 64 <= self.max_side <= 8192:
            raise InputError(
                f"the longest side must be from 64 to 8192 pixels, not {self.max_side}"
            )
