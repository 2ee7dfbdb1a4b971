"""The table's rows. All options are the defaults, unless a row names one."""

from typing import NamedTuple


class Row(NamedTuple):
    way: str
    """The way in. A replay is Python with the networks' answers repeated: the host's work."""
    feature: str
    person: str = "12 MP"
    garment: str = "shop"
    """This and `person` are kinds in photos.py."""
    format: str = "png"
    known: bool = False
    """Whether the photos have been seen before."""
    threads: int = 1
    """How many requests are made at once; 0 is one for each core, and at least four."""
    folders: tuple[int, int] = (1, 1)
    target: float = 0
    """How many times as fast as commit 11b38e8 it must be."""

    @property
    def name(self) -> str:
        photos = self.person if self.garment == "shop" else f"{self.person} + {self.garment}"
        return f"{self.way}: {self.feature}, {photos}, {self.format}"


ONE_THREAD = Row("replay", "new pair", format="jpeg", target=1.8)
TWO_THREADS = Row("replay", "new pairs, 2 threads", format="jpeg", threads=2)
TWO_THREADS_TARGET = 1.7

ROWS = [
    ONE_THREAD,
    TWO_THREADS,
    Row("replay", "new pairs at once", threads=0),
    Row("replay", "new pair"),
    Row("replay", "known pair", format="jpeg", known=True, target=2),
    Row("replay", "known pair", known=True, target=2.3),
    Row("replay", "known pair", format="webp", known=True),
    *(
        Row("replay", "new pair", kind)
        for kind in ("phone", "24 MP", "48 MP", "screenshot", "HEIC")
    ),
    *(Row("replay", "new pair", "small", kind) for kind in ("small", "12 MP", "cut-out", "masked")),
    Row("python", "new pair", "small", "small"),
    Row("python", "new pair", "phone"),
    Row("python", "known pair", "phone", known=True),
    Row("python", "new pairs at once", "phone", threads=0),
    Row("python", "batch", "shop", folders=(2, 3)),
    Row("python", "trace", "phone"),
    Row("python", "refusal", "nobody"),
    Row("python", "frame of a stream", "small"),
    Row("run", "one pair", "small", "small"),
    Row("run", "one pair", "phone", "12 MP"),
    Row("run", "folders", "shop", folders=(8, 6), target=1.8),
    Row("run", "folders", "phone", folders=(8, 6), target=1.8),
    Row("run", "resume", "shop", folders=(8, 6)),
    Row("run", "sheet and stages", "shop", folders=(2, 2)),
    Row("run", "frame of a clip", "clip", format="mp4"),
    Row("server", "new pair", "small", "small"),
    Row("server", "new pair", "phone"),
    Row("server", "known pair", "phone", known=True),
    Row("server", "known pair", "phone", format="jpeg", known=True),
    Row("server", "new pairs at once", "phone", threads=0),
    Row("server", "known pairs at once", "phone", known=True, threads=0),
    Row("server", "trace", "phone"),
    Row("triton", "new pair", "small", "small", "pixels"),
    Row("triton", "new pair", "phone", format="pixels"),
    Row("triton", "known pair", "phone", format="pixels", known=True),
    Row("triton", "known pair", "phone", format="jpeg", known=True),
    Row("triton", "new pairs at once", "phone", format="pixels", threads=0),
]
