"""An endless supply of training examples: composites, drawings and photos."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import cv2
import numpy as np
from numpy.random import Generator

from metafit.images.garment_reader import Kind
from tools.drawing import canvas
from tools.drawing.canvas import HEIGHT, SIZE, WIDTH, Array, blur, fill, flat, mix, to_bytes
from tools.drawing.cut import random_cut, random_sleeve
from tools.drawing.fabric import cloth_colour
from tools.drawing.figure import Figure
from tools.drawing.garment import Garment
from tools.garment_reader import cutouts, scenery
from tools.garment_reader.cutouts import Cutout
from tools.garment_reader.dataset import Photo

T = TypeVar("T")
FRAME = np.array(SIZE, float)


@dataclass(frozen=True)
class Example:
    pixels: Array  # uint8 RGB, no larger than the network's frame
    mask: Array | None  # float32 coverage
    kind: Kind


class _Pool(Generic[T]):
    """Drawings that are slow to make, each of which is used several times."""

    def __init__(self, rng: Generator, draw: Callable[[], T], uses: int) -> None:
        self._rng, self._draw, self._uses = rng, draw, uses
        self._items: list[T] = []

    def take(self) -> T:
        if len(self._items) < 20 or self._rng.random() < 1 / self._uses:
            self._items = [*self._items[-400:], self._draw()]
            return self._items[-1]
        return self._items[self._rng.integers(len(self._items))]


def _floats(pixels: Array) -> Array:
    return pixels * np.float32(1 / 255)


def _backdrop_patches(photo: Photo) -> list[Array]:
    """The strips of a labelled photo that lie beside its garment."""
    assert photo.mask is not None
    x, y, width, height = cv2.boundingRect(cv2.dilate(photo.mask, np.ones((13, 13), np.uint8)))
    pixels = photo.pixels
    strips = pixels[:y], pixels[y + height :], pixels[:, :x], pixels[:, x + width :]
    return [strip for strip in strips if min(strip.shape[:2]) >= 36]


class Examples:
    def __init__(self, photos: list[Photo], rng: Generator) -> None:
        self._rng = rng
        self._photos = {kind: [each for each in photos if each.kind == kind] for kind in Kind}
        self._labelled = [photo for photo in photos if photo.mask is not None]
        self._patches = [patch for photo in self._labelled for patch in _backdrop_patches(photo)]
        self._cutouts: dict[Kind, list[Cutout]] = {kind: [] for kind in Kind}
        for photo in self._labelled:
            assert photo.mask is not None
            self._cutouts[photo.kind].append(
                cutouts.cut_out(photo.pixels, photo.mask, photo.kind, 2)
            )
        # The labels leave thin straps out, and it is dresses that have them.
        self._labelled = [photo for photo in self._labelled if photo.kind != Kind.DRESS]
        self._drawn = _Pool(rng, lambda: self._draw_top(Kind.TOP), uses=2)
        self._figures = _Pool(rng, self._draw_figure, uses=4)

    def with_mask(self) -> Example:
        if self._chance(0.24):
            return self._photographed(self._reframed(self._pick(self._labelled)))
        return self._photographed(self._composite(self._garment()))

    def without_mask(self) -> Example:
        """An example that teaches the kind alone, and so costs less."""
        makers = [self._photo, self._worn, self._turned, self._several, self._nothing]
        maker = makers[self._rng.choice(5, p=[0.56, 0.15, 0.12, 0.08, 0.09])]
        return self._photographed(maker())

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability

    def _pick(self, items: list[T]) -> T:
        return items[self._rng.integers(len(items))]

    def _real_cloth(self) -> Array:
        return cutouts.cloth_of(
            self._pick(self._cutouts[self._pick([Kind.TOP] * 3 + [Kind.DRESS])])
        )

    def _draw_top(self, kind: Kind) -> Cutout:
        return cutouts.drawn_top(
            self._rng, kind, self._real_cloth() if self._chance(0.55) else None
        )

    def _draw_figure(self) -> Array:
        rng = self._rng
        garment = Garment(rng, random_cut(rng, random_sleeve(rng)))
        if self._chance(0.65):
            garment.cloth = self._real_cloth()
        worn = Figure(rng).wearing(garment)
        if self._chance(0.6):
            return to_bytes(worn.picture)
        # A real top on a drawn person, lest real folds and seams come to mean "not worn".
        x, y, width, height = cv2.boundingRect(to_bytes(worn.worn))
        top = cv2.resize(self._pick(self._cutouts[Kind.TOP]).pixels, (width, height))
        top = _floats(cv2.warpAffine(top, np.array([[1.0, 0, x], [0, 1, y]]), SIZE))
        return to_bytes(mix(worn.picture, top[..., :3].copy(), top[..., 3] * (1 - worn.uncovered)))

    def _top(self) -> Cutout:
        rng, choice = self._rng, self._rng.random()
        if choice < 0.5:
            return self._drawn.take()
        if choice < 0.55:
            return cutouts.clip_art(rng, Kind.TOP)
        top = self._pick(self._cutouts[Kind.TOP])
        if choice < 0.68:
            dress = self._pick(self._cutouts[Kind.DRESS]).pixels
            top = Cutout(dress[: int(len(dress) * rng.uniform(0.5, 0.7))], Kind.TOP)
        if self._chance(0.5):
            top = cutouts.stretched(top, rng.uniform([0.95, 0.85, 0.7, 0.8], [1, 1, 0.95, 1]))
        return top

    def _garment(self) -> Cutout:
        kind = Kind(self._rng.choice(4, p=[0.85, 0.05, 0.08, 0.02]))
        if kind == Kind.TOP:
            return self._top()
        if kind == Kind.DRESS and self._chance(0.2):
            return self._draw_top(kind)
        if kind == Kind.BOTTOM and self._chance(0.25):
            return cutouts.clip_art(self._rng, kind)
        return self._pick(self._cutouts[kind])

    def _backdrop(self, studio: bool) -> Array:
        rng = self._rng
        if studio:
            return scenery.studio(rng)
        picture = scenery.surface(rng, self._pick(self._patches))
        while self._chance(0.3):
            other = scenery.surface(rng, self._pick(self._patches))
            picture = mix(picture, other, scenery.half_plane(rng))
        return picture

    def _placed(
        self, cutout: Cutout, room: Array, centre: Array, tilt: float
    ) -> tuple[Array, Array]:
        """A garment's colours and coverage, as large as fits in `room`."""
        rng = self._rng
        extent = np.array(cutout.pixels.shape[1::-1], float)
        scale = np.array([rng.uniform(0.85, 1.06), 1])
        if cutout.kind != Kind.DRESS and self._chance(
            0.4
        ):  # shops fill the frame from side to side
            scale[0] = np.clip(room[0] / extent[0] * extent[1] / room[1], 0.8, 1.35)
        scale *= (room / (extent * scale)).min()
        centre = centre + (room - extent * scale) * rng.uniform(-0.5, 0.5, 2) * rng.random()
        linear = canvas.rotation(rng.normal(0, tilt)) * scale
        matrix = np.c_[linear, centre - linear @ extent / 2]
        colours, alpha = cutout.pixels[..., :3], cutout.pixels[..., 3]
        cloth = cv2.warpAffine(colours, matrix, SIZE, borderMode=cv2.BORDER_REPLICATE)
        return _floats(cloth), _floats(cv2.warpAffine(alpha, matrix, SIZE))

    def _decorated(self, cloth: Array, alpha: Array, backdrop: Array) -> Array:
        """Add prints, letters, bands and sleeves of other colours, some of them the backdrop's."""
        rng = self._rng
        x, y, width, height = cv2.boundingRect(to_bytes(alpha))
        chest = np.array([x + width / 2, y + height * rng.uniform(0.3, 0.5)])
        half = rng.uniform(0.07, 0.24, 2) * [width, height]
        ink = flat(cloth_colour(rng) if self._chance(0.7) else backdrop * rng.uniform(0.95, 0.99))
        choice = rng.random()
        if choice < 0.25:
            return mix(cloth, ink, scenery.lettering(rng, chest - [width / 4, 0], width / 220))
        if choice < 0.45:
            box = scenery.rectangle(*chest - half, *chest + half)
            return mix(cloth, ink, fill(box if self._chance(0.5) else canvas.oval(chest, *half)))
        if choice < 0.7:
            face = self._figures.take()[: rng.integers(70, 200), 35:-35]
            art = face if self._chance(0.5) else self._pick(self._photos[Kind.OTHER]).pixels
            matrix = np.c_[np.diag(2 * half / art.shape[1::-1]), chest - half]
            box = scenery.rectangle(*chest - half + 1, *chest + half - 2)
            return mix(cloth, _floats(cv2.warpAffine(art, matrix, SIZE)), fill(box))
        if choice < 0.9:
            top = y + height * rng.uniform(-0.15, 0.9)
            band = scenery.rectangle(0, top, WIDTH, top + height * rng.uniform(0.05, 0.4))
            return mix(cloth, ink, fill(band))
        body = canvas.points(np.array([-0.1, 0.1, 0.3, 0.3, -0.3, -0.3]), [0, 0, 0.3, 1, 1, 0.3])
        return mix(ink, cloth, fill(body * [width, height] + [chest[0], y]))

    def _composite(self, cutout: Cutout) -> Example:
        rng, studio = self._rng, self._chance(0.66)
        picture = self._backdrop(studio)
        if studio and cutout.kind == Kind.DRESS:
            # Shops' fitted tops look like short dresses, so here the proportions decide.
            kind = Kind.DRESS if self._chance(0.5) else Kind.TOP
            length = rng.uniform(2.1, 2.9) if kind == Kind.DRESS else rng.uniform(1.1, 1.7)
            cutout = Cutout(cv2.resize(cutout.pixels, (round(280 / length), 280)), kind)
        shape = FRAME if self._chance(0.7) else FRAME * self._pick([(1, 0.75), (1, 0.6), (0.8, 1)])
        share = rng.triangular(0.82, 0.97, 1.01) if self._chance(0.72) else rng.uniform(0.3, 1.08)
        tilt = 0.01 if studio and self._chance(0.85) else 0.08
        centre = FRAME / 2 + shape * (1 - share) * rng.uniform(-0.6, 0.6, 2) * self._chance(0.7)
        cloth, alpha = self._placed(cutout, shape * share, centre, tilt)
        colour = picture[HEIGHT // 2, WIDTH // 2].astype(float)
        if self._chance(0.4):
            tint = np.eye(3)[rng.permutation(3)] * rng.uniform(0.6, 1.25)
            cloth = cv2.transform(cloth, np.c_[tint, np.full(3, rng.uniform(0, 0.15))])
        if self._chance(0.42 if studio else 0.07):
            cloth = scenery.faded(rng, cloth, alpha, colour if studio else colour * 0.9)
        while cutout.kind == Kind.TOP and self._chance(0.3):
            cloth = self._decorated(cloth, alpha, colour)
        x, y, width, height = cv2.boundingRect(to_bytes(alpha))
        if studio and cutout.kind == Kind.TOP and self._chance(0.14):  # a pale layer underneath
            hem = scenery.rectangle(0, y + height * rng.uniform(0.75, 0.92), WIDTH, HEIGHT)
            cloth = mix(
                cloth, scenery.faded(rng, cloth, alpha, colour * rng.uniform(0.88, 1)), fill(hem)
            )
        if self._chance(0.14 if studio else 0.45):
            shoulders = np.flatnonzero(alpha[min(y + 6, HEIGHT - 1)] > 0.1)
            middle = (shoulders[0] + shoulders[-1]) / 2 if len(shoulders) else x + width / 2
            picture = scenery.hang(rng, picture, np.array([middle, y + 2.0]), min(width, 150))
        if self._chance(0.2 if studio else 0.75):
            shadow = np.roll(alpha, rng.normal([2, 0], 4).astype(int), (0, 1))
            shadow = blur(blur(shadow, int(rng.integers(1, 8))), 1)
            picture = canvas.shaded(
                picture, 1 - rng.uniform(0.03, 0.25 if studio else 0.6) * shadow
            )
        if self._chance(0.2):  # a label, or a collar of another colour
            half = rng.uniform([0.03, 0.01], [0.17, 0.04]) * width
            neck = np.array([x + width / 2, y + rng.uniform(0, 0.12) * width])
            label = fill(scenery.rectangle(*neck - half, *neck + half))
            cloth = mix(cloth, flat(cloth_colour(rng)), label)
        if self._chance(0.06):
            caption = scenery.lettering(
                rng, rng.uniform(0, 1, 2).round() * [130, 236] + [2, 14], 0.4
            )
            picture = mix(picture, flat(cloth_colour(rng)), caption)
        picture = mix(picture, cloth, alpha)
        if share < 0.9 and self._chance(0.12):  # a margin, or the corners that straightening leaves
            half = np.maximum(shape * rng.uniform(0.42, 0.52, 2), shape * share / 2)
            inner = scenery.rectangle(*-half, *half) @ canvas.rotation(rng.choice([0, 0.1, -0.06]))
            inside = np.maximum(fill(inner + FRAME / 2), alpha)
            picture = mix(flat([rng.choice([1, 1, 0, rng.random()])] * 3), picture, inside)
        # A strap may cover less than half of each pixel, and must be kept all the same.
        thin = cv2.morphologyEx(alpha, cv2.MORPH_TOPHAT, np.ones((3, 3), np.uint8))
        alpha = np.minimum(alpha + 1.5 * thin, 1)
        left, top = ((FRAME - shape) / 2).astype(int)
        crop = np.s_[top : HEIGHT - top, left : WIDTH - left]
        return Example(to_bytes(picture[crop]), alpha[crop], cutout.kind)

    def _reframed(self, photo: Photo) -> Example:
        """A photo turned a little, and either nearly whole or closed in on its garment."""
        rng = self._rng
        extent = np.array(photo.pixels.shape[1::-1], float)
        centre, view = extent * rng.normal(0.5, 0.015, 2), extent * rng.uniform(0.86, 1.02, 2)
        if photo.mask is not None and self._chance(0.5):
            box = np.array(cv2.boundingRect(photo.mask), float)
            centre, view = box[:2] + box[2:] / 2, box[2:] * rng.uniform(1.02, 1.3)
            view = np.minimum(FRAME * (view / FRAME).max(), extent)
        scale = (FRAME / view).min()
        size = np.rint(view * scale).astype(int)
        linear = canvas.rotation(rng.normal(0, 0.06)) * scale
        matrix = np.c_[linear, size / 2 - linear @ centre]
        pixels = cv2.warpAffine(
            photo.pixels, matrix, size.tolist(), borderMode=cv2.BORDER_REPLICATE
        )
        tint = np.eye(3)[rng.permutation(3) if self._chance(0.3) else ...] * rng.normal(1, 0.05, 3)
        pixels = cv2.transform(
            pixels, np.c_[tint * rng.uniform(0.7, 1.25), [rng.normal(0, 10)] * 3]
        )
        if photo.mask is None:
            return Example(pixels, None, photo.kind)
        return Example(
            pixels, _floats(cv2.warpAffine(photo.mask, matrix, size.tolist())), photo.kind
        )

    def _photo(self) -> Example:
        kind = Kind(self._rng.choice(4, p=[0.4, 0.13, 0.29, 0.18]))
        return self._reframed(self._pick(self._photos[kind]))

    def _worn(self) -> Example:
        rng = self._rng
        if self._chance(0.1):
            return Example(
                to_bytes(scenery.stick_figure(rng, scenery.studio(rng))), None, Kind.WORN
            )
        pixels = self._figures.take()
        if self._chance(0.35):  # shops often cut off the face
            pixels = pixels[rng.integers(15, 50) : HEIGHT - rng.integers(0, 40)]
        return self._reframed(Photo(pixels, None, Kind.WORN))

    def _turned(self) -> Example:
        turns = int(self._rng.integers(1, 4))
        if self._chance(0.5):
            pixels = np.rot90(self._pick(self._photos[Kind.TOP]).pixels, turns).copy()
            return self._reframed(Photo(pixels, None, Kind.TURNED))
        return self._composite(Cutout(np.rot90(self._top().pixels, turns).copy(), Kind.TURNED))

    def _several(self) -> Example:
        rng = self._rng
        picture = self._backdrop(studio=self._chance(0.7))
        grid = np.array(self._pick([(2, 1)] * 5 + [(1, 2), (1, 2), (3, 1), (2, 2)]))
        shape = FRAME * (1, 1 if grid[1] > 1 else rng.uniform(0.45, 1))
        garment = self._top()
        for cell in np.ndindex(*grid):
            room, centre = shape / grid * rng.uniform(0.8, 1.12), shape / grid * np.add(cell, 0.5)
            picture = mix(picture, *self._placed(garment, room, centre, 0.04))
            garment = garment if self._chance(0.35) else self._garment()
        return Example(to_bytes(picture[: int(shape[1])]), None, Kind.SEVERAL)

    def _nothing(self) -> Example:
        rng, choice = self._rng, self._rng.random()
        picture = self._backdrop(studio=self._chance(0.55))
        if choice < 0.2:
            return Example(to_bytes(scenery.rail_of_panels(rng, picture)), None, Kind.SEVERAL)
        if choice < 0.5:
            picture = scenery.plain_shapes(rng, picture)
        elif choice < 0.62:
            picture = scenery.hang(rng, picture, rng.normal([WIDTH / 2, 80], 15), 220)
        return Example(to_bytes(picture), None, Kind.NOTHING)

    def _photographed(self, example: Example) -> Example:
        """Mirror half, and add a camera's softness and noise, and JPEG's."""
        rng, pixels, mask = self._rng, example.pixels, example.mask
        if self._chance(0.5):
            pixels, mask = cv2.flip(pixels, 1), None if mask is None else cv2.flip(mask, 1)
        if self._chance(0.25):
            pixels = cv2.GaussianBlur(pixels, (3, 3), rng.uniform(0.3, 0.8))
        if self._chance(0.15):
            grain = rng.standard_normal(pixels.shape[:2], np.float32) * rng.uniform(0.5, 3)
            pixels = cv2.add(pixels, cv2.merge([grain] * 3), dtype=cv2.CV_8U)
        if self._chance(0.55):
            quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(65, 98))]
            file = cv2.imencode(".jpg", pixels, quality)[1]
            pixels = np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR))
        return Example(pixels, mask, example.kind)
