"""Finding a garment's silhouette against a plain backdrop, or refusing with the reason."""

import math

import numpy as np
from PIL import Image

from metafit.bundle.signature import Size
from metafit.errors import InputError
from metafit.images import cloth, planes, shapes
from metafit.images.backdrop import Contrast
from metafit.images.framing import Box
from metafit.images.planes import Floats, Region

_WORKING_PIXELS = 256 * 192
_FRINGE = 17  # the band along an outline in which JPEG's ripples make edges
_NO_BACKDROP = "there is no plain backdrop around the garment"
_SEVERAL = "several things stand out from the backdrop, not one garment"
_NO_GARMENT = "no garment stands out from the backdrop"


def find_silhouette(photo: Image.Image, size: Size) -> Image.Image:
    """Return the garment as an "L" image no larger than `photo`, whose true size is `size`."""
    pixels = _working_copy(photo, size)
    contrast, inner = _against_the_backdrop(pixels)
    near = _surroundings(contrast, inner, pixels.shape)
    close = math.prod(near.size(size)) < 0.6 * math.prod(size)
    if close:  # wide margins would leave the garment few pixels
        left, top, right, bottom = (round(edge) for edge in near.within(photo))
        close_up = photo.crop((left, top, right, bottom))
        pixels = _working_copy(close_up, near.size(size))
        contrast, inner = _against_the_backdrop(pixels)

    garment = np.zeros(pixels.shape[:2], np.bool_)
    garment[inner] = _garment(contrast)
    in_frame, silhouette = garment, Image.fromarray(garment).convert("L")
    if close:
        part = silhouette.resize(close_up.size, Image.Resampling.BILINEAR)
        silhouette = Image.new("L", photo.size)
        silhouette.paste(part, (left, top))
        in_frame = np.asarray(silhouette) >= 128

    if shapes.is_a_panel(in_frame):
        raise _refusal(_NO_BACKDROP)
    small = shapes.is_small(in_frame)
    if small and (not shapes.is_a_top(garment) or shapes.is_see_through(pixels, garment)):
        raise _refusal("what stands out is small and not shaped like a top, so may be only a print")
    if shapes.is_a_person(pixels, garment):
        raise _refusal("it seems to show a person, not a garment alone")
    return silhouette


def _working_copy(photo: Image.Image, size: tuple[float, float]) -> Floats:
    height, width = size
    largest = math.sqrt(_WORKING_PIXELS / (height * width))
    scale = min(largest, photo.height / height, photo.width / width)
    working = round(width * scale), round(height * scale)
    if min(working) < 16:
        raise _refusal("the picture, or what stands out in it, is too small or narrow")
    return np.asarray(photo.resize(working, Image.Resampling.BOX), np.float32)


def _against_the_backdrop(pixels: Floats) -> tuple[Contrast, tuple[slice, slice]]:
    """Compare the photo, less any strips along its frame, with its backdrop; give that part too."""
    inner = _inside_strips(pixels), _inside_strips(pixels.swapaxes(0, 1))
    contrast = Contrast(np.ascontiguousarray(pixels[inner]))
    if contrast.noise > 8:
        raise _refusal(_NO_BACKDROP)
    return contrast, inner


def _surroundings(contrast: Contrast, inner: tuple[slice, slice], shape: tuple[int, ...]) -> Box:
    """Bound all that might be the garment, with some backdrop around it."""
    marks = contrast.total > 20 + 3 * contrast.noise
    if marks.mean() > 0.3:
        return Box()
    labels, areas = planes.pieces(planes.closed(marks | cloth.faint_edges(contrast, marks), 5, 5))
    found = np.zeros(shape[:2], np.bool_)
    found[inner] = (areas > 0.05 * areas.max()).take(labels)
    return Box.around(Image.fromarray(found).convert("L"), margin=0.12)


def _inside_strips(pixels: Floats) -> slice:
    """The rows that are left without thin, flat strips along the top and the bottom."""
    depths = []
    for rows in (pixels[: len(pixels) // 24 + 1], pixels[: -len(pixels) // 24 - 1 : -1]):
        unlike = (planes.length(rows - rows[0, 0]) > 3).mean(axis=1)
        depth = int((unlike > 0.02).argmax())
        depths.append(depth + 1 if depth and unlike[depth : depth + 2].max() > 0.9 else 0)
    return slice(depths[0], len(pixels) - depths[1])


def _garment(contrast: Contrast) -> Region:
    """Find the garment by colour, or by faint edges if those enclose much more."""
    region, shadowed = cloth.cloth_by_colour(contrast)
    if shapes.is_a_rail(region):
        raise _refusal(_SEVERAL)
    if shapes.runs_off_the_frame(region):
        raise _refusal(_NO_BACKDROP)
    edges = cloth.faint_edges(contrast, region)

    # Around much bold cloth, faint edges are the backdrop's own.
    pale = (region & (contrast.total > 25)).mean() < 0.25
    beyond = edges & ~planes.grown(region, _FRINGE, _FRINGE)
    if pale and not shadowed and (beyond.sum() > 0.1 * edges.sum() or _edged(region, edges) < 0.85):
        whole = cloth.within_edges(region, edges)
        if (whole & ~planes.grown(region, 9, 9)).sum() > 0.03 * region.sum():
            garment = _main_pieces(whole, contrast.total)
            trusted = _edged(garment, edges) > 0.55 and shapes.symmetry(garment) > 0.8
            if trusted and not shapes.runs_off_the_frame(garment):
                return garment
            if whole.sum() > 1.25 * region.sum():
                raise _refusal("part of the garment cannot be told from the backdrop")

    garment = _main_pieces(region, contrast.total)
    if _edged(garment, edges) < 0.3:
        raise _refusal(_NO_GARMENT)
    if not shadowed:
        garment = planes.filled(garment | cloth.pale_shoulders(contrast, garment))
    return garment & ~cloth.sleeve_gaps(contrast, garment, shadowed)


def _main_pieces(region: Region, contrast: Floats) -> Region:
    """Drop specks, logos, tags and patches of light from the region."""
    labels, areas = planes.pieces(region)
    if areas.max() < 0.01 * region.size:
        raise _refusal(_NO_GARMENT)
    if areas.max() < 0.4 * areas.sum():
        raise _refusal(_SEVERAL)
    weights = np.bincount(labels[region], contrast[region])
    main = areas.argmax()
    kept: Region = ((areas > 0.05 * areas[main]) & (weights >= 0.05 * weights[main])).take(labels)
    return kept


def _edged(garment: Region, edges: Region) -> float:
    """The share of the garment's outline that follows an edge."""
    outline = planes.outline(garment)
    return float((outline & planes.grown(edges, 5, 5)).sum() / max(1, outline.sum()))


def _refusal(cause: str) -> InputError:
    advice = "give a mask with it (--mask), or a photo on a plain backdrop"
    return InputError(f"{cause}; {advice}", "no_garment")
