"""How a try-on bundle is used: all that decides a picture, besides the bundle and the photos."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, get_args

from metafit.bundle import Bundle
from metafit.errors import BundleError, InputError
from metafit.images import Fit
from metafit.pipelines.annotators import ANNOTATORS
from metafit.pipelines.pose import JOBS as POSE_JOBS

WARPING, OUTFIT = "tryon", "outfit"
"""The jobs of the networks that dress a person."""

Mode = Literal["full", "upper", "lower"]

DEFAULT_MAX_SIDE = 2048


@dataclass(frozen=True)
class Settings:
    fit: Fit = "auto"
    max_side: int = DEFAULT_MAX_SIDE
    mode: Mode | None = None
    annotations: Path | None = None

    def in_effect(self, bundle: Bundle) -> Self:
        """With the bundle's defaults filled in; an error if they do not suit it."""
        if self.fit not in get_args(Fit):
            raise InputError(f"fit must be one of {', '.join(get_args(Fit))}, not {self.fit!r}")
        if not 64 <= self.max_side <= 8192:
            raise InputError(
                f"the longest side must be from 64 to 8192 pixels, not {self.max_side}"
            )
        if bundle.job in ANNOTATORS:
            raise BundleError(
                f"{bundle.folder} holds {bundle.network.architecture}, which dresses nobody; give "
                f"metafit-run just --person, or load it with {ANNOTATORS[bundle.job].__name__}"
            )
        settled = replace(self, mode=checked_mode(bundle, self.mode))
        if bundle.job != OUTFIT:
            if self.annotations:
                raise InputError("annotations are for PASTA-GAN++, and this bundle needs none")
            return (
                replace(settled, fit="pad")
                if self.fit == "auto" and not self.helpers(bundle)
                else settled
            )
        if self.annotations and not self.annotations.is_dir():
            raise InputError(f"the annotations {self.annotations} are not a folder")
        return settled

    def helpers(self, bundle: Bundle) -> tuple[str, ...]:
        """The jobs of the further networks that will run."""
        if bundle.job == OUTFIT:
            jobs = () if self.annotations else tuple(ANNOTATORS)
        else:
            jobs = POSE_JOBS if self.fit == "auto" else ()
        return jobs if set(jobs) <= bundle.manifest.networks.keys() else ()


def modes_of(bundle: Bundle) -> tuple[Mode, ...]:
    """What it can change. The first is its default."""
    return get_args(Mode) if bundle.job == OUTFIT else ("upper",)


def checked_mode(bundle: Bundle, mode: Mode | None) -> Mode:
    modes = modes_of(bundle)
    if mode not in (None, *modes):
        architecture = bundle.network.architecture
        raise InputError(f"the mode of {architecture} is {' or '.join(modes)}", "bad_mode")
    return mode or modes[0]
