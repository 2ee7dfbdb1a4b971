"""An endless supply of training examples: composites, drawings and photos."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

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
    mask: Array | None  # uint8 coverage
    kind: Kind


class _Pool(Generic[T]):
    """Drawings that are slow to make, each of which is used several times."""

    def __init__(self, rng: Generator, draw: Callable[[], T], uses: int) -> None:
        self._rng, self._draw, self._uses = rng, draw, uses
        self._items: list[T] = []

    def take(self) -> T:
        if len(self._items) < 5 or self._rng.random() < 1 / self._uses:
            self._items = [*self._items[-400:], self._draw()]
            return self._items[-1]
        return self._items[self._rng.integers(len(self._items))]


def _floats(pixels: Array) -> Array:
    return pixels * np.float32(1 / 255)


def _pasted(picture: Array, pixels: Array, box: ArrayLike, hidden: Array | float = 0) -> Array:
    """Lay RGBA `pixels` over a picture, stretched to a box of left, top, width and height."""
    corner, extent = np.reshape(box, (2, 2))
    matrix = np.c_[np.diag(extent / pixels.shape[1::-1]), corner]
    layer = _floats(cv2.warpAffine(pixels, matrix, SIZE))
    return mix(picture, layer[..., :3].copy(), layer[..., 3] * (1 - hidden))


def _backdrop_patches(photo: Photo) -> list[Array]:
    """The strips of a labelled photo that lie beside its garment."""
    assert photo.mask is not None
    x, y, width, height = cv2.boundingRect(cv2.dilate(photo.mask, np.ones((13, 13), np.uint8)))
    pixels = photo.pixels
    strips = pixels[:y], pixels[y + height :], pixels[:, :x], pixels[:, x + width :]
    return [strip for strip in strips if min(strip.shape[:2]) >= 36]


@dataclass(frozen=True)
class Material:
    """What is taken from the photos once, for every process that draws."""

    photos: dict[Kind, list[Photo]]
    labelled: list[Photo]
    cutouts: dict[Kind, list[Cutout]]
    patches: list[Array]

    @classmethod
    def of(cls, photos: list[Photo]) -> "Material":
        labelled = [photo for photo in photos if photo.mask is not None]
        with ThreadPoolExecutor() as pool:
            cut = list(pool.map(lambda x: cutouts.cut_out(x.pixels, x.mask, x.kind, 2), labelled))
        return cls(
            {kind: [each for each in photos if each.kind == kind] for kind in Kind},
            # The labels leave thin straps out, and it is dresses that have them.
            [photo for photo in labelled if photo.kind != Kind.DRESS],
            {kind: [each for each in cut if each.kind == kind] for kind in Kind},
            [patch for photo in labelled for patch in _backdrop_patches(photo)],
        )


class Examples:
    def __init__(self, material: Material, rng: Generator) -> None:
        self._rng = rng
        self._photos, self._labelled = material.photos, material.labelled
        self._cutouts, self._patches = material.cutouts, material.patches
        self._drawn = _Pool(rng, lambda: self._draw_top(Kind.TOP), uses=3)
        self._figures = _Pool(rng, self._draw_figure, uses=5)

    def draw(self) -> Example:
        shares = {
            lambda: self._composite(self._garment()): 0.59,
            lambda: self._reframed(self._pick(self._labelled)): 0.13,
            # These teach the kind alone.
            self._photo: 0.11,
            self._worn: 0.07,
            self._turned: 0.035,
            self._several: 0.025,
            self._nothing: 0.04,
        }
        maker = list(shares)[self._rng.choice(len(shares), p=list(shares.values()))]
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

    def _draw_figure(self) -> tuple[Array, Array, Array]:
        """A drawn person, the mask of their head and forearms, and where the neck meets the top."""
        rng = self._rng
        garment = Garment(rng, random_cut(rng, random_sleeve(rng)))
        if self._chance(0.65):
            garment.cloth = self._real_cloth()
        worn = Figure(rng).wearing(garment)
        picture, (x, y, width, height) = worn.picture, cv2.boundingRect(to_bytes(worn.worn))
        left, _, chest, _ = cv2.boundingRect(to_bytes(worn.torso))
        # Real clothes on a drawn person, lest real folds and seams come to mean "not worn".
        boxes = {
            Kind.BOTTOM: (left - 4, y + 0.9 * height, chest + 16, rng.uniform(0.6, 1.6) * height),
            Kind.TOP: (x, y, width, height),
        }
        for kind, box in boxes.items():
            if self._chance(0.4):
                pixels = self._pick(self._cutouts[kind]).pixels
                picture = _pasted(picture, pixels, box, worn.uncovered)
        return to_bytes(picture), to_bytes(worn.uncovered), np.array([left + chest / 2, y])

    def _paper_doll(self, figure: Array, neck: Array) -> Array:
        """Real clothes under the head of an RGBA figure, at full length and on any backdrop."""
        rng, picture = self._rng, self._backdrop(studio=self._chance(0.25))
        unit = rng.uniform(55, 115)  # the top's length
        x, y = rng.normal(WIDTH / 2, 15), rng.uniform(0.45 * unit, 75)
        hips, shoulders = rng.uniform([0.5, 0.7], [0.7, 1]) * unit
        for kind, box in {
            Kind.BOTTOM: (x - hips / 2, y + 0.85 * unit, hips, rng.uniform(1.1, 1.6) * unit),
            Kind.TOP: (x - shoulders / 2, y, shoulders, unit),
        }.items():
            picture = _pasted(picture, self._pick(self._cutouts[kind]).pixels, box)
        zoom = unit / rng.uniform(130, 170)
        return to_bytes(_pasted(picture, figure, [[x, y] - zoom * neck, zoom * FRAME]))

    def _top(self) -> Cutout:
        rng, choice = self._rng, self._rng.random()
        if choice < 0.43:
            return self._drawn.take()
        if choice < 0.5:
            return cutouts.clip_art(rng, Kind.TOP)
        top = self._pick(self._cutouts[Kind.TOP])
        if choice < 0.6:
            dress = self._pick(self._cutouts[Kind.DRESS]).pixels
            top = Cutout(dress[: int(len(dress) * rng.uniform(0.45, 0.65))], Kind.TOP)
        if self._chance(0.5):
            top = cutouts.stretched(top, rng.uniform([0.95, 0.85, 0.7, 0.8], [1, 1, 0.95, 1]))
        return top

    def _garment(self) -> Cutout:
        kind = Kind(self._rng.choice(4, p=[0.84, 0.06, 0.07, 0.03]))
        if kind == Kind.TOP:
            return self._top()
        if kind == Kind.DRESS and self._chance(0.2):
            waist = self._rng.uniform(0.45, 1)
            return cutouts.stretched(self._draw_top(kind), [waist, waist, (1 + waist) / 2, 1])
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
        # Shops fill the frame from side to side.
        if cutout.kind != Kind.DRESS and self._chance(0.4):
            scale[0] = np.clip(room[0] / extent[0] * extent[1] / room[1], 0.8, 1.35)
        scale *= (room / (extent * scale)).min()
        centre = centre + (room - extent * scale) * rng.uniform(-0.5, 0.5, 2) * rng.random()
        linear = canvas.rotation(rng.normal(0, tilt)) * scale
        matrix = np.c_[linear, centre - linear @ extent / 2]
        colours, alpha = cv2.cvtColor(cutout.pixels, cv2.COLOR_RGBA2RGB), cutout.pixels[..., 3]
        cloth = cv2.warpAffine(colours, matrix, SIZE, borderMode=cv2.BORDER_REPLICATE)
        return _floats(cloth), _floats(cv2.warpAffine(alpha, matrix, SIZE))

    def _decorated(self, cloth: Array, alpha: Array, backdrop: Array) -> Array:
        """Add prints, letters, bands and sleeves of other colours, some of them the backdrop's."""
        rng = self._rng
        x, y, width, height = cv2.boundingRect(to_bytes(alpha))
        chest = np.array([x + width / 2, y + height * rng.uniform(0.3, 0.5)])
        half = rng.uniform(0.07, 0.24, 2) * [width, height]
        ink = flat(cloth_colour(rng) if self._chance(0.7) else backdrop * rng.uniform(0.95, 1))
        if self._chance(0.15):
            ink = flat(backdrop * rng.uniform(0.93, 1)) if self._chance(0.5) else ink
            return mix(cloth, ink, scenery.stripes(rng))
        choice = rng.random()
        if choice < 0.25:
            return mix(cloth, ink, scenery.lettering(rng, chest - [width / 4, 0], width / 220))
        if choice < 0.45:
            box = scenery.rectangle(*chest - half, *chest + half)
            return mix(cloth, ink, fill(box if self._chance(0.5) else canvas.oval(chest, *half)))
        if choice < 0.7:
            face = self._figures.take()[0][: rng.integers(70, 200), 35:-35]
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

    def _recoloured(self, cloth: Array, alpha: Array, backdrop: Array, studio: bool) -> Array:
        rng = self._rng
        if self._chance(0.4):
            tint = np.eye(3)[rng.permutation(3)] * rng.uniform(0.6, 1.25)
            cloth = cv2.transform(cloth, np.c_[tint, np.full(3, rng.uniform(0, 0.15))])
        if self._chance(0.36 if studio and backdrop.min() > 0.8 else 0.06):
            return scenery.faded(rng, cloth, alpha, backdrop if studio else backdrop * 0.9)
        if self._chance(0.12):  # much like the backdrop, but with its own folds and pattern
            mean = np.array(cv2.mean(cloth, (alpha > 0.5).view(np.uint8))[:3])
            gain = rng.uniform(0.4, 1)
            offset = backdrop + rng.normal(0, 0.07) + rng.normal(0, 0.03, 3) - gain * mean
            return cv2.transform(cloth, np.c_[gain * np.eye(3), offset])
        return cloth

    def _trimmed(self, cloth: Array, alpha: Array, backdrop: Array, studio: bool) -> Array:
        """Give a top prints, a pale layer under its hem, and a label or a collar."""
        rng = self._rng
        x, y, width, height = cv2.boundingRect(to_bytes(alpha))
        while self._chance(0.3):
            cloth = self._decorated(cloth, alpha, backdrop)
        if studio and self._chance(0.1):
            hem = scenery.rectangle(0, y + height * rng.uniform(0.75, 0.92), WIDTH, HEIGHT)
            pale = scenery.faded(rng, cloth, alpha, backdrop * rng.uniform(0.88, 1))
            cloth = mix(cloth, pale, fill(hem))
        if self._chance(0.2):
            half = rng.uniform([0.03, 0.01], [0.17, 0.04]) * width
            neck = np.array([x + width / 2, y + rng.uniform(0, 0.12) * width])
            label = fill(scenery.rectangle(*neck - half, *neck + half))
            cloth = mix(cloth, flat(cloth_colour(rng)), label)
        return cloth

    def _staged(self, picture: Array, alpha: Array, studio: bool) -> Array:
        """Add what lies behind a garment: a hanger, a shadow, a caption."""
        rng = self._rng
        x, y, width, _ = cv2.boundingRect(to_bytes(alpha))
        if self._chance(0.22 if studio else 0.45):
            shoulders = np.flatnonzero(alpha[min(y + 6, HEIGHT - 1)] > 0.1)
            middle = (shoulders[0] + shoulders[-1]) / 2 if len(shoulders) else x + width / 2
            picture = scenery.hang(rng, picture, np.array([middle, y + 2.0]), min(width, 150))
        if self._chance(0.35 if studio else 0.75):
            shift = np.c_[np.eye(2), rng.normal([0, 3], 4.5)]
            radius = int(rng.integers(1, 9))
            shadow = blur(
                blur(cv2.warpAffine(alpha, shift, SIZE), radius), rng.integers(radius) + 1
            )
            picture = canvas.shaded(picture, 1 - rng.uniform(0.03, 0.55) * shadow)
        if self._chance(0.06):
            corner = rng.integers(2, size=2) * [130, 236] + [2, 14]
            picture = mix(picture, flat(cloth_colour(rng)), scenery.lettering(rng, corner, 0.4))
        return picture

    def _composite(self, cutout: Cutout) -> Example:
        rng, studio = self._rng, self._chance(0.66)
        picture = self._backdrop(studio)
        if studio and cutout.kind == Kind.DRESS:
            # Shops' fitted tops look like short dresses, so here the proportions decide.
            kind = Kind.DRESS if self._chance(0.65) else Kind.TOP
            length = rng.uniform(1.9, 2.8) if kind == Kind.DRESS else rng.uniform(1.1, 1.55)
            cutout = Cutout(cv2.resize(cutout.pixels, (round(280 / length), 280)), kind)
        shape = FRAME if self._chance(0.7) else FRAME * self._pick([(1, 0.75), (1, 0.6), (0.8, 1)])
        share = rng.triangular(0.8, 0.97, 1.01) if self._chance(0.7) else rng.uniform(0.3, 1.08)
        tilt = 0.01 if studio and self._chance(0.85) else 0.08
        centre = FRAME / 2 + shape * (1 - share) * rng.uniform(-0.6, 0.6, 2) * self._chance(0.7)
        cloth, alpha = self._placed(cutout, shape * share, centre, tilt)
        colour = picture[HEIGHT // 2, WIDTH // 2].astype(float)
        cloth = self._recoloured(cloth, alpha, colour, studio)
        if cutout.kind == Kind.TOP:
            cloth = self._trimmed(cloth, alpha, colour, studio)
        thin = cv2.morphologyEx(alpha, cv2.MORPH_TOPHAT, np.ones((3, 3), np.uint8))
        if studio and colour.min() < 0.9 and self._chance(0.25):  # badly cut out of a white photo
            rim = np.clip((0.95 - blur(alpha, 1)) * rng.uniform(1, 4), 0, 1)
            cloth = mix(cloth, flat([rng.uniform(0.85, 1)] * 3), rim)
        picture = mix(self._staged(picture, alpha, studio), cloth, alpha)
        if share < 0.9 and self._chance(0.12):  # a margin, or the corners that straightening leaves
            half = np.maximum(shape * rng.uniform(0.42, 0.52, 2), shape * share / 2)
            inner = scenery.rectangle(*-half, *half) @ canvas.rotation(rng.choice([0, 0.1, -0.06]))
            inside = np.maximum(fill(inner + FRAME / 2), alpha)
            picture = mix(flat([rng.choice([1, 1, 0, rng.random()])] * 3), picture, inside)
        left, top = ((FRAME - shape) / 2).astype(int)
        crop = np.s_[top : HEIGHT - top, left : WIDTH - left]
        # A strap may cover less than half of each pixel, and must be kept all the same.
        return Example(to_bytes(picture[crop]), to_bytes((alpha + 3 * thin)[crop]), cutout.kind)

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
        linear = canvas.rotation(rng.normal(0, 0.06)) * scale * rng.normal(1, 0.04, 2)
        matrix = np.c_[linear, size / 2 - linear @ centre]
        pixels = cv2.warpAffine(
            photo.pixels, matrix, size.tolist(), borderMode=cv2.BORDER_REPLICATE
        )
        swapped = photo.kind != Kind.WORN and self._chance(0.4)  # skin keeps its colour
        tint = np.eye(3)[rng.permutation(3) if swapped else ...] * rng.normal(1, 0.05, 3)
        tint += (1 / 3 - tint) * rng.uniform(-0.2, 0.5)
        pixels = cv2.transform(
            pixels, np.c_[tint * rng.uniform(0.7, 1.25), [rng.normal(0, 10)] * 3]
        )
        mask = None if photo.mask is None else cv2.warpAffine(photo.mask, matrix, size.tolist())
        return Example(pixels, mask, photo.kind)

    def _photo(self) -> Example:
        kind = Kind(self._rng.choice(4, p=[0.42, 0.16, 0.25, 0.17]))
        return self._reframed(self._pick(self._photos[kind]))

    def _worn(self) -> Example:
        rng = self._rng
        if self._chance(0.1):
            return Example(
                to_bytes(scenery.stick_figure(rng, scenery.studio(rng))), None, Kind.WORN
            )
        pixels, head, neck = self._figures.take()
        choice = rng.random()
        if choice < 0.35:  # shops often cut off the face
            top = np.clip(neck[1] - rng.uniform(6, 35), 0, 100)
            pixels = pixels[int(top) : HEIGHT - rng.integers(0, 50)]
        elif choice < 0.6:  # a phone or a sticker hides it
            middle, half = neck + rng.normal([0, -28], 4), rng.uniform([10, 18], [24, 32])
            box, disc = (
                scenery.rectangle(*middle - half, *middle + half),
                canvas.oval(middle, *half),
            )
            colour = flat([rng.random()] * 3 if self._chance(0.7) else rng.random(3))
            pixels = to_bytes(mix(_floats(pixels), colour, fill(self._pick([box, box, disc]))))
        if choice >= 0.35 and self._chance(0.4):
            pixels = self._paper_doll(np.dstack([pixels, head]), neck)
        if self._chance(0.15):
            margins = rng.integers(0, [50, 1, 90, 90]).tolist()
            pixels = cv2.copyMakeBorder(pixels, *margins, cv2.BORDER_REPLICATE)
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
        if choice < 0.15:
            return Example(to_bytes(scenery.rail_of_panels(rng, picture)), None, Kind.SEVERAL)
        if choice < 0.6:
            picture = scenery.plain_shapes(rng, picture, self._real_cloth())
        elif choice < 0.68:  # too blurred to outline
            picture = mix(picture, *self._placed(self._top(), 0.9 * FRAME, FRAME / 2, 0.04))
            picture = cv2.GaussianBlur(picture, (0, 0), rng.uniform(5, 14))
        elif choice < 0.76:
            picture = scenery.hang(rng, picture, rng.normal([WIDTH / 2, 80], 15), 220)
        return Example(to_bytes(picture), None, Kind.NOTHING)

    def _photographed(self, example: Example) -> Example:
        """Mirror half, and add a camera's softness and noise, and JPEG's."""
        rng, pixels, mask = self._rng, example.pixels, example.mask
        if self._chance(0.5):
            pixels, mask = cv2.flip(pixels, 1), None if mask is None else cv2.flip(mask, 1)
        if self._chance(0.25):
            pixels = cv2.GaussianBlur(pixels, (3, 3), rng.uniform(0.3, 0.8))
        if self._chance(0.22):
            grain = rng.standard_normal((*pixels.shape[:2], self._pick([1, 3])), np.float32)
            pixels = to_bytes((pixels + grain * rng.uniform(0.5, 3.5)) / 255)
        if self._chance(0.55):
            quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(65, 98))]
            file = cv2.imencode(".jpg", pixels, quality)[1]
            pixels = np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR))
        return Example(pixels, mask, example.kind)
