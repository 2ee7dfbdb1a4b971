"""Pictures for people to look at: side-by-side sheets and a try-on's stages."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from metafit.progress import printable

Picture = Image.Image | NDArray[np.uint8]

_GAP = 4
_TITLE_HEIGHT = 22
_FONT_SIZE = 14
# Pillow's own font has little more than ASCII. It looks for these in the system's folders.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc"),  # Linux
    "Arial Unicode.ttf",  # macOS
    *("arial.ttf", "msyh.ttc", "malgun.ttf"),  # Windows
)


def sheet(rows: Sequence[Sequence[Picture | str]], titles: Sequence[str] = ()) -> Image.Image:
    """Lay pictures, or words in their place, out in a grid, with `titles` above the columns."""
    sizes = [image_of(cell).size for row in rows for cell in row if not isinstance(cell, str)]
    across, down = (_GAP + max(sides) for sides in zip((1, 1), *sizes, strict=True))
    top = _TITLE_HEIGHT if titles else _GAP
    size = _GAP + across * max(map(len, rows)), top + down * len(rows)
    page = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(page)

    def write(words: str, column: int, y: float) -> None:
        text, font = lettering(words)
        while font.getlength(text) > across - _GAP and len(text) > 1:
            text = "…" + text[2:]  # Files' names tend to differ at the end.
        draw.text(((column + 0.5) * across + _GAP / 2, y), text, "black", font, "mm")

    for column, title in enumerate(titles):
        write(title, column, top / 2)
    for line, row in enumerate(rows):
        for column, cell in enumerate(row):
            if isinstance(cell, str):
                write(cell, column, top + (line + 0.5) * down)
            else:
                page.paste(image_of(cell), (_GAP + column * across, top + line * down))
    return page


def lettering(text: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """Find a font with all of `text`'s letters, and return both.

    If none has them all, the rest lose their accents or are spelled as in `\\u886c`.
    """
    text = unicodedata.normalize("NFC", printable(text))
    fonts = _fonts() if not text.isascii() else [_own_font()]
    font = max(fonts, key=lambda font: sum(_has(font, letter) for letter in text))

    def legible(letter: str) -> str:
        bare = unicodedata.normalize("NFD", letter)[0]
        return next((x for x in (letter, bare) if _has(font, x)), ascii(letter)[1:-1])

    return "".join(map(legible, text)), font


def _has(font: ImageFont.FreeTypeFont, letter: str) -> bool:
    """Tell whether a font draws `letter` as anything but its box for a missing one."""
    return letter.isascii() or bytes(font.getmask(letter)) != bytes(font.getmask("\U0010ffff"))


@cache
def _fonts() -> list[ImageFont.FreeTypeFont]:
    fonts = [_own_font()]
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, _FONT_SIZE))
    return fonts


@cache
def _own_font() -> ImageFont.FreeTypeFont:
    return cast(ImageFont.FreeTypeFont, ImageFont.load_default(_FONT_SIZE))


def tensor_picture(tensor: NDArray[np.float32], kind: str = "picture") -> Image.Image:
    """Show a 3×H×W picture in [−1, 1] or a 1×H×W mask in [0, 1]; labels and heatmaps as greys."""
    if kind in ("labels", "heatmap"):
        tensor = (tensor.argmax(0) / len(tensor) if kind == "labels" else tensor.max(0))[None]
    levels = tensor * 255 if len(tensor) == 1 else (tensor + 1) * 127.5
    return image_of(np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def flow_picture(flow: NDArray[np.float32]) -> Image.Image:
    """Show where each pixel is fetched from, given a 2×H×W absolute grid in [−1, 1].

    White is no movement. Hue is the direction: red from the right, yellow-green from below, cyan
    from the left, violet from above. Colour is full at a quarter of the height, so that pictures
    of different flows compare.
    """
    _, height, width = flow.shape
    rows, columns = np.indices((height, width))
    x, y = np.nan_to_num(flow, posinf=1, neginf=-1)
    right, down = (x + 1) / 2 * (width - 1) - columns, (y + 1) / 2 * (height - 1) - rows
    hue = np.arctan2(down, right) / (2 * np.pi) % 1
    saturation = np.minimum(np.hypot(right, down) / (height / 4), 1)
    hsv = np.dstack([hue, saturation, np.ones_like(hue)]) * 255
    return Image.frombytes("HSV", (width, height), hsv.round().astype(np.uint8).tobytes()).convert(
        "RGB"
    )


def image_of(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    return Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
