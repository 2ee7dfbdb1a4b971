"""ICC profiles, and telling which of them are plain colour spaces, which convert much faster."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from metafit.images.spaces import SRGB, Space, converted

_GAMMAS = None, 563 / 256, 1.8  # of sRGB and Display P3, of Adobe RGB, and of ProPhoto
_LONGEST_PLAIN = 20_000  # bytes; a longer profile has tables of colours
_CHART_LEVELS = 0, 3, 8, 16, 32, 56, 88, 128, 168, 200, 232, 255


def through_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an image to sRGB with LittleCMS. Raises PyCMSError if the profile does not fit."""
    standard = ImageCms.createProfile("sRGB")
    return (
        ImageCms.profileToProfile(image, io.BytesIO(profile), standard, outputMode="RGB") or image
    )


def profile_space(profile: bytes) -> Space | None:
    """Find a space that converts RGB as LittleCMS converts it through this profile, if any does."""
    return _matching_space(profile) if len(profile) <= _LONGEST_PLAIN else None


@lru_cache(16)
def _matching_space(profile: bytes) -> Space | None:
    """Try the usual spaces on a chart of colours, and allow one level of difference."""
    cube = np.stack(np.meshgrid(*[_CHART_LEVELS] * 3), axis=-1).reshape(-1, 3)
    greys = np.arange(256).repeat(3).reshape(-1, 3)
    chart = np.concatenate([cube, greys]).astype(np.uint8)[np.newaxis]
    with suppress(ImageCms.PyCMSError, np.linalg.LinAlgError), np.errstate(all="ignore"):
        expected = np.asarray(through_profile(Image.fromarray(chart), profile), int)
        for space in (SRGB, *_candidates(profile)):
            if np.abs(converted(chart, space) - expected).max() <= 1:
                return space
    return None


def _candidates(profile: bytes) -> list[Space]:
    opened = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile
    colorants = opened.red_colorant, opened.green_colorant, opened.blue_colorant
    if len(primaries := [colorant[0] for colorant in colorants if colorant]) < 3:
        return []
    xyz = np.array([np.sum(primaries, axis=0), *primaries])
    points = tuple((xyz[:, :2] / xyz.sum(1, keepdims=True)).ravel())
    return [Space(points, gamma) for gamma in _GAMMAS]
