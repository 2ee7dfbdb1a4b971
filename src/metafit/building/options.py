"""The options of a build."""

import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from metafit.backends import QUANTISED, BackendName, Precision, TargetName
from metafit.bundle.signature import Corners
from metafit.errors import InputError

if TYPE_CHECKING:
    from metafit.models.checkpoint import OwnClass

LONGEST_SIDE = 2048
LARGEST_BATCH = 256

RangeMethod = Literal["percentile", "mse", "max"]
DEFAULT_RANGE_METHOD: RangeMethod = "percentile"
_CHOICES = {
    "target": TargetName,
    "backend": BackendName,
    "precision": Precision,
    "range_method": RangeMethod,
}


@dataclass(frozen=True)
class BuildOptions:
    """The options of `metafit-export build`, by the same names."""

    output: Path
    checkpoint: tuple[Path, ...] = ()
    """A folder or file, or the warp and generator files; empty for the built-in model."""
    target: TargetName = "auto"
    backend: BackendName | None = None
    precision: Precision | None = None
    size: tuple[int, int] | None = None
    corners: Corners | None = None
    """Like `size`, as the weights were trained; needed where the checkpoint does not tell."""
    max_batch: int = 1
    gpu: str | None = None
    device: int = 0
    threads: int | None = None
    native_plugins: Path | None = None
    dataroot: Path | None = None
    pairs: Path | None = None
    person: Path | None = None
    garment: Path | None = None
    mask: Path | None = None
    min_psnr: float | None = None
    range_method: RangeMethod | None = None
    ranges: Path | None = None
    """Where activation ranges are kept, if not beside the bundle."""
    pose: Path | Literal["none"] | None = "none"
    """Google's wheel with the pose networks, or None to download it; for PASTA-GAN++, OpenPose."""
    parser: Path | None = None
    allow_changed_source: bool = False
    network: "OwnClass | None" = None
    """The user's own class that the checkpoint belongs to, or its name as MODULE:CLASS."""

    def __post_init__(self) -> None:
        for name, kind in _CHOICES.items():
            if (given := getattr(self, name)) not in (None, *get_args(kind)):
                raise InputError(f"{name} must be {' or '.join(get_args(kind))}, not {given!r}")
        if self.size and not all(64 <= side <= LONGEST_SIDE for side in self.size):
            size = "{}x{}".format(*self.size)
            raise InputError(f"--size {size}: height and width must be from 64 to {LONGEST_SIDE}")
        if not 1 <= self.max_batch <= LARGEST_BATCH:
            raise InputError(f"--max-batch must be from 1 to {LARGEST_BATCH}")
        check_floor(self.min_psnr)
        if (self.ranges or self.range_method) and self.precision not in QUANTISED:
            raise InputError("--ranges and --range-method go with --precision int8 or fp8")
        if self.ranges and self.ranges.resolve().is_relative_to(self.output.resolve()):
            raise InputError(f"--ranges must be outside {self.output}, which the build replaces")

    def command(self) -> str:
        """The command that builds this again, for the GPU of the machine that runs it.

        It is shipped with the bundle, so a path outside the working folder keeps only its name.
        """
        words: list[object] = ["metafit-export", "build"]
        if len(self.checkpoint) == 2:
            words += ["--warp", self.checkpoint[0], "--gen", self.checkpoint[1]]
        else:
            words += self.checkpoint
        if self.allow_changed_source:
            words.append("--allow-changed-source")
        flags = {
            "--network": self.network and _shippable_class(self.network),
            "--backend": self.backend,
            "--precision": self.precision,
            "--size": self.size and "x".join(map(str, self.size)),
            "--corners": self.corners,
            "--max-batch": None if self.max_batch == 1 else self.max_batch,
            "--native-plugins": self.native_plugins,
            "--dataroot": self.dataroot,
            "--pairs": self.pairs,
            "--person": self.person,
            "--garment": self.garment,
            "--mask": self.mask,
            "--min-psnr": self.min_psnr,
            "--range-method": self.range_method,
            "--ranges": self.ranges,
            "--pose": self.pose,
            "--parser": self.parser,
            "-o": self.output,
        }
        words += [word for pair in flags.items() if pair[1] is not None for word in pair]
        return shlex.join(str(_shippable(w) if isinstance(w, Path) else w) for w in words)


PATH_OPTIONS = [field.name for field in fields(BuildOptions) if field.type == Path | None]


def _shippable(path: Path) -> Path:
    return Path(path.resolve().name) if path.is_absolute() or ".." in path.parts else path


def _shippable_class(network: "OwnClass") -> str:
    if isinstance(network, str):
        return str(_shippable(Path(network)))
    module = "MODULE" if network.__module__ == "__main__" else network.__module__
    return f"{module}:{network.__qualname__}"


def check_floor(decibels: float | None) -> None:
    if decibels is not None and not 0 < decibels < 200:
        raise InputError("--min-psnr must be between 0 and 200 dB")
