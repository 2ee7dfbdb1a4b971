"""Colour spaces that a file names by numbers, in place of an ICC profile."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from metafit.errors import InputError

# The x and y of white, red, green and blue. Keys are the code points of ITU-T H.273.
_D65 = 0.3127, 0.329
_SRGB = *_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06
_ADOBE_RGB = *_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06
PRIMARIES = {
    4: (0.31, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # BT.470 M
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),  # BT.601, PAL
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # BT.601, NTSC
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # Browsers show video's other curves as sRGB's.
_HDR = {16: "PQ", 18: "HLG"}
# A camera marks Adobe RGB with "R03" and this value of EXIF's ColorSpace, in either byte order.
_UNCALIBRATED = b"(\1\xa0\3\0\1\0\0\0|\xa0\1\0\3\0\0\0\1)\xff\xff"
_STRIP = 128  # rows that are converted at a time, so that their 16-bit copies stay in the cache
_BRADFORD = [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]


class Space(NamedTuple):
    """An RGB colour space."""

    points: tuple[float, ...]
    """The x and y of white, red, green and blue."""
    gamma: float | None
    """None for sRGB's curve."""


SRGB = Space(_SRGB, None)


def note_code_points(image: ImageFile) -> None:
    """Add an unloaded PNG's or AVIF's primaries and curve to its `info`, as Pillow does not."""
    if image.tile and (file := image.fp) and not file.closed:
        file.seek(0)
        if image.format == "AVIF":
            codes = _primary_nclx(file.read())
        else:
            codes = file.read(image.tile[0].offset).partition(b"\0\0\0\4cICP")[2][:2]
        if len(codes) == 2:
            image.info["cicp"] = tuple(codes)


def named_space(image: Image.Image) -> Space | None:
    """Return the colour space that a loaded photo names.

    Returns None if the photo is sRGB or its ICC profile decides. Raises InputError if it is HDR.
    """
    info = {key: x for key, x in image.info.items() if not isinstance(x, str)}  # not a PNG's text
    profile, nclx = info.get("icc_profile") or b"", info.get("nclx_profile", {})
    codes = nclx.get("color_primaries"), nclx.get("transfer_characteristics")
    primaries, curve = info.get("cicp", codes)
    in_profile = re.search(b"cicp\0{4}[\1-\x16](.)", profile)
    if hdr := _HDR.get(curve) or (in_profile and _HDR.get(ord(in_profile[1]))):
        raise InputError(f"it is an HDR photo ({hdr}); export it as an ordinary (SDR) JPEG or PNG")
    if profile and not (image.format == "PNG" and curve):  # PNG ranks its cICP chunk first
        return None
    if curve:
        points, gamma = PRIMARIES.get(primaries, _SRGB), GAMMAS.get(curve)
        return Space(points, gamma) if primaries in PRIMARIES or gamma else None
    if b"R03\0" in (exif := info.get("exif") or b"") and re.search(_UNCALIBRATED, exif):
        return Space(_ADOBE_RGB, 2.2)
    if "srgb" in info or not info.keys() & {"chromaticity", "gamma"}:
        return None
    points, gamma = info.get("chromaticity", _SRGB)[:8], info.get("gamma") and 1 / info["gamma"]
    white, *corners = np.resize(points, (4, 2)).astype(np.float32)
    is_broken = cv2.pointPolygonTest(np.array(corners), white.tolist(), False) <= 0
    if is_broken or np.allclose(points, _SRGB, atol=0.002):
        # Many programs write a gamma of 2.2 into a PNG to mean sRGB.
        return Space(_SRGB, gamma) if gamma and abs(gamma - 2.2) > 0.05 else None
    return Space(points, gamma)


def converted(pixels: NDArray[np.uint8], space: Space) -> NDArray[np.uint8]:
    """Convert RGB pixels to sRGB, clipping the colours that lie outside it."""
    if space == SRGB:
        return pixels
    matrix = to_srgb_matrix(space.points)
    levels = np.linspace(0, 1, 256)
    light = np.rint(65535 * (levels**space.gamma if space.gamma else srgb_to_linear(levels)))
    to_light, result = light.astype(np.uint16), np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), _STRIP):
        mixed = cv2.transform(cv2.LUT(pixels[top : top + _STRIP], to_light), matrix)
        cv2.LUT(mixed, _levels_by_light(), result[top : top + _STRIP])
    return result


@cache
def _levels_by_light() -> NDArray[np.uint8]:
    steps = 65535 * srgb_to_linear((np.arange(1, 256) - 0.5) / 255)
    return steps.searchsorted(np.arange(65536)).astype(np.uint8)


def to_srgb_matrix(points: Sequence[float]) -> NDArray[np.float64]:
    """Make the matrix from linear RGB with this white and these primaries to linear sRGB."""
    return np.asarray(np.linalg.solve(_to_cones(_SRGB), _to_cones(points)), np.float64)


def srgb_to_linear(levels: NDArray[np.float64]) -> NDArray[np.float64]:
    """Undo sRGB's curve, for levels from 0 to 1."""
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


def _to_cones(points: Sequence[float]) -> NDArray[np.float64]:
    """Make the matrix from linear RGB to the eye's responses, relative to those for its white."""
    x, y = np.resize(points, (4, 2)).T
    cones = np.dot(_BRADFORD, [x, y, 1 - x - y])
    return np.asarray(cones[:, 1:] * np.linalg.solve(cones[:, 1:], cones[:, 0]) / cones[:, :1])


def _primary_nclx(file: bytes) -> bytes:
    """Find the code points of an AVIF's main picture; a gain map or thumbnail has its own."""
    meta = dict(_boxes(next((body for kind, body in _boxes(file) if kind == b"meta"), b"")[4:]))
    inner = dict(_boxes(meta.get(b"iprp", b"")))
    properties, links = [*_boxes(inner.get(b"ipco", b""))], io.BytesIO(inner.get(b"ipma", b""))
    head = links.read(8)
    while item := links.read(4 if head[:1] == b"\1" else 2):
        width = 1 + head[3] % 2
        numbers = [int.from_bytes(links.read(width)) for _ in range(int.from_bytes(links.read(1)))]
        if int.from_bytes(item) == int.from_bytes(meta.get(b"pitm", b"")[4:]):
            own = {number % 2 ** (8 * width - 1) for number in numbers}  # the top bit is a flag
            for number, (kind, body) in enumerate(properties, 1):
                if number in own and kind + body[:4] == b"colrnclx":
                    return body[5:8:2]
    return b""


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while (size := int.from_bytes(data[at : at + 4])) >= 8:
        yield data[at + 4 : at + 8], data[at + 8 : at + size]
        at += size
