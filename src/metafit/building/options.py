"""What a build was asked for."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from metafit.errors import InputError
from metafit.manifest import BackendName, Precision, TargetName

DEFAULT_SIZE = (256, 192)
LONGEST_SIDE = 2048
LARGEST_BATCH = 256


@dataclass(frozen=True)
class BuildOptions:
    output: Path
    checkpoint: tuple[Path, ...] = ()
    """A folder or file, or the warp and generator files; empty for the built-in model."""
    target: TargetName = "auto"
    backend: BackendName | None = None
    precision: Precision | None = None
    size: tuple[int, int] = DEFAULT_SIZE
    max_batch: int = 1
    gpu: str | None = None
    device: int = 0
    native_plugins: Path | None = None
    dataroot: Path | None = None
    pairs: Path | None = None
    min_psnr: float | None = None

    def __post_init__(self) -> None:
        check_size(self.size)
        if not 1 <= self.max_batch <= LARGEST_BATCH:
            raise InputError(f"--max-batch must be from 1 to {LARGEST_BATCH}")
        if self.min_psnr is not None and not 0 < self.min_psnr < 200:
            raise InputError("--min-psnr must be between 0 and 200 dB")

    def command(self, backend: BackendName, precision: Precision) -> str:
        """Builds this again from any folder, for the GPU of the machine that runs it."""
        words: list[object] = ["metafit-export", "build"]
        if len(self.checkpoint) == 2:
            words += ["--warp", self.checkpoint[0], "--gen", self.checkpoint[1]]
        else:
            words += self.checkpoint
        flags = {
            "--backend": backend,
            "--precision": precision,
            "--size": None if self.size == DEFAULT_SIZE else "x".join(map(str, self.size)),
            "--max-batch": None if self.max_batch == 1 else self.max_batch,
            "--native-plugins": self.native_plugins,
            "--dataroot": self.dataroot,
            "--pairs": self.pairs,
            "--min-psnr": self.min_psnr,
            "-o": self.output,
        }
        words += [word for pair in flags.items() if pair[1] is not None for word in pair]
        return shlex.join(str(w.absolute() if isinstance(w, Path) else w) for w in words)


def check_size(size: tuple[int, int]) -> None:
    if any(side % 32 or not 64 <= side <= LONGEST_SIDE for side in size):
        raise InputError(
            f"--size {size[0]}x{size[1]}: height and width must be multiples of 32, "
            f"from 64 to {LONGEST_SIDE}"
        )
