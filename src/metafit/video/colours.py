"""A video's HDR or wide-gamut pixels, converted to the sRGB that the networks expect."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from metafit.images.decode import Pixels
from metafit.images.spaces import GAMMAS, PRIMARIES, srgb_to_linear, to_srgb_matrix

PQ, HLG = 16, 18  # Curves and primaries go by their code points in ITU-T H.273.
_BT709, _NTSC, _BT2020 = 1, 6, 9
_WHITE_NITS = 203  # of a white shirt in HDR, by ITU-R BT.2408
_KNEE = 0.5  # Light above this share of white is compressed, to leave room for highlights.
_BRIGHTEST = 16  # times white; it fits linear light into a 16-bit table
_LUMINANCE = np.array([[0.2627, 0.678, 0.0593]])

Levels = NDArray[np.float64]


def to_srgb(primaries: int, curve: int) -> Callable[[NDArray[Any]], Pixels] | None:
    """Make a function from 16-bit RGB in this space to 8-bit sRGB, or None if it is sRGB."""
    is_hdr = curve in (PQ, HLG)
    if primaries == _NTSC:  # Chromium, too, takes them for BT.709's.
        primaries = _BT709
    if is_hdr and primaries != _BT709 and primaries not in PRIMARIES:
        primaries = _BT2020
    if not (is_hdr or primaries in PRIMARIES or curve in GAMMAS):
        return None
    levels = np.linspace(0, 1, 65536)
    decode = _light(levels, curve).astype(np.float32)
    shown = _compressed(_BRIGHTEST * levels) if is_hdr else levels
    encode = srgb_to_linear(np.arange(0.5, 255) / 255).searchsorted(shown).astype(np.uint8)
    matrix = to_srgb_matrix(PRIMARIES[primaries]) if primaries in PRIMARIES else np.eye(3)
    matrix = matrix * 65535 / (_BRIGHTEST if is_hdr else 1)

    def convert_strip(signal: NDArray[Any]) -> NDArray[Any]:
        light = cv2.LUT(signal, decode)
        if curve == HLG:  # holds the scene's light; a 1,000-nit screen shows that with gamma 1.2
            gain = cv2.pow(cv2.transform(light, _LUMINANCE), 0.2) * (1000 / _WHITE_NITS)
            light = cv2.multiply(light, cv2.merge([gain] * 3))
        return cv2.LUT(cv2.transform(light, matrix).clip(0, 65535).astype(np.uint16), encode)

    def convert(signal: NDArray[Any]) -> Pixels:
        strips = np.split(signal, range(32, len(signal), 32))  # which stay in the cache
        return np.concatenate([convert_strip(strip) for strip in strips])

    return convert


def _light(signal: Levels, curve: int) -> Levels:
    """Undo a curve. The constants are those of ITU-R BT.2100."""
    if curve == PQ:
        root = signal ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        return np.asarray(10_000 / _WHITE_NITS * ratio ** (8192 / 1305))
    if curve == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    return signal ** GAMMAS[curve] if curve in GAMMAS else srgb_to_linear(signal)


def _compressed(light: Levels) -> Levels:
    """Bend light above the knee smoothly towards 1."""
    over = np.maximum(light - _KNEE, 0)
    return np.asarray(light - over + over / (1 + over / (1 - _KNEE)))
