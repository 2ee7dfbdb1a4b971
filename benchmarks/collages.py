"""Who is dressed when a photo shows more than the customer, in seeded collages of real people.

    python -m benchmarks.collages BUNDLE REFERENCE_DATA [--seed N] [--count N]

A clear scene should be served. In a doubtful one a refusal is right, and of a pair nobody may be
dressed. The thresholds were chosen on seeds 0 and 2.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageOps

from metafit import TryOn
from metafit.errors import InputError

HEIGHT, FACE = 900, 13
CLEAR = ("alone", "far away", "printed face", "small poster", "beside a top")
DOUBTFUL = ("large poster", "huge poster", "pair", "far pair", "close pair")


class Person(NamedTuple):
    photo: Image.Image
    face: tuple | None
    """Its box; None in the shop photos, most of which are cut off at the chin as they are."""

    def shown(self, how, rng):
        """Give the photo whole, cut off at the chin, or with a phone in front of the face."""
        if how == "whole" or not self.face:
            return self.photo
        photo, (left, top, right, bottom) = self.photo.copy(), self.face
        if how == "cut":
            return photo.crop((0, round(0.05 * top + 0.95 * bottom), *photo.size))
        shift, colour = rng.uniform(-0.1, 0.1) * (right - left), int(rng.choice([25, 70, 200]))
        phone = left + shift, top - 0.1 * (bottom - top), right + shift, bottom + 4
        ImageDraw.Draw(photo).rounded_rectangle(phone, 4, (colour,) * 3)
        return photo


class Collage(NamedTuple):
    kind: str
    how: str
    photo: Image.Image
    customer: tuple | None
    """The box that the chest of whoever is dressed must lie in."""


def people_of(data):
    """List those with labelled faces, and then the shop photos."""
    labelled = []
    for photos, labels in [("viton/test_img", "viton/test_parse"), ("pasta/demo/image", "")]:
        for file in sorted((data / photos).iterdir()):
            parsing = Image.open(data / (labels or "pasta/demo/parsing") / f"{file.stem}.png")
            if face := Image.fromarray(np.asarray(parsing) == FACE).getbbox():
                # Copies make up for there being few full-length people.
                labelled += [Person(Image.open(file).convert("RGB"), face)] * (1 if labels else 10)
    files = sorted(data.glob("photos/people/*"))
    return labelled, [Person(Image.open(file).convert("RGB"), None) for file in files]


def at_height(photo, share):
    height = round(share * HEIGHT)
    return photo.resize((round(photo.width * height / photo.height), height))


def with_print(person, other):
    """Print another's face on the chest."""
    photo, (left, top, right, bottom) = at_height(person.photo, 1), person.face
    zoom, (x0, y0, x1, y1) = photo.height / person.photo.height, other.face
    side, margin = round(1.5 * zoom * (bottom - top)), 0.3 * (y1 - y0)
    head = other.photo.crop((x0 - margin, max(0, y0 - margin), x1 + margin, y1 + margin))
    corner = round(zoom * (left + right) / 2 - 0.4 * side), round(zoom * bottom + 0.6 * side)
    photo.paste(head.resize((round(0.8 * side), side)), corner)
    return Person(photo, tuple(zoom * np.array(person.face)))


def collage(kind, how, people, tops, rng):
    labelled, shop = people
    one, other = (labelled[at] for at in rng.integers(len(labelled), size=2))
    far = kind.startswith("far") or kind in ("large poster", "huge poster")
    how = "whole" if far and how == "cut" else how
    if kind == "printed face":
        one = with_print(one, other)
    elif how == "cut" and rng.random() < 0.3:
        one = shop[rng.integers(len(shop))]
    size = rng.uniform(0.35, 0.65) if far else 1 if how == "cut" else rng.uniform(0.8, 1)
    size *= 0.7 if kind == "huge poster" else 1
    customer = at_height(one.shown(how, rng), size)

    beside, hung = Image.new("RGB", (0, 0)), rng.uniform(0, 0.5)
    if kind.endswith("poster"):
        share = min(0.9, size * rng.uniform(1, 2)) if far else size * rng.uniform(0.2, 0.42)
        if kind == "huge poster":  # two to four times the customer's height, and down to the floor
            share, hung = rng.uniform(0.9, 0.98), rng.uniform(0, 1)
        beside = ImageOps.expand(at_height(other.photo, share), 8, "black")
    elif kind.endswith("pair"):
        shown = other.shown("cut" if how == "cut" else rng.choice(["whole", "hidden"]), rng)
        beside, hung = at_height(shown, 1 if how == "cut" else size * rng.uniform(0.85, 1)), 1
    elif kind == "beside a top":
        beside = at_height(Image.open(tops[rng.integers(len(tops))]), size * rng.uniform(0.3, 0.45))

    margins = rng.integers(0, 350 if far else 120, 3) * [1, 0.3, 1]
    if kind == "close pair":
        margins[1] = -0.45 * min(customer.width, beside.width)
    width = round(customer.width + beside.width + margins.sum())
    photo = Image.new("RGB", (width, HEIGHT), customer.getpixel((1, 1)))
    lefts = [margins[0], margins[:2].sum() + customer.width]
    if rng.random() < 0.5:
        lefts = [margins[:2].sum() + beside.width, margins[0]]
    left, top = round(lefts[0]), HEIGHT - customer.height
    photo.paste(customer, (left, top))
    layer = Image.new("RGB", photo.size, "white") if kind == "close pair" else photo
    layer.paste(beside, (round(lefts[1]), round(hung * (HEIGHT - beside.height))))
    photo = ImageChops.darker(photo, layer)
    box = left, top, left + customer.width, HEIGHT
    return Collage(kind, how, photo, None if kind.endswith("pair") else box)


def collages(data, seed, count):
    people, tops = people_of(data), sorted(data.glob("viton/test_clothes/*"))
    kinds = CLEAR + DOUBTFUL
    for at in range(count):
        how = ("whole", "cut", "hidden")[at // len(kinds) % 3]
        yield collage(kinds[at % len(kinds)], how, people, tops, np.random.default_rng([seed, at]))


def verdict(model, scene):
    """Return "served", "wrong" or the code of the refusal."""
    try:
        framed = model.prepare_person(scene.photo).record
    except InputError as error:
        return error.code
    x, y = framed.to_photo(np.array(model.size[::-1]) / 2)
    left, top, right, bottom = scene.customer or (0, 0, 0, 0)
    return "served" if left < x < right and top < y < bottom else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=240)
    args = parser.parse_args()
    counts = {kind: Counter() for kind in CLEAR + DOUBTFUL}
    with TryOn.load(args.bundle, threads=1) as model:
        for scene in collages(args.data, args.seed, args.count):
            counts[scene.kind][verdict(model, scene)] += 1
    for kind, counted in counts.items():
        print(f"{kind:<14}", ", ".join(f"{n} {what}" for what, n in counted.most_common()))
    clear, every = (sum(map(counts.get, kinds), Counter()) for kinds in (CLEAR, counts))
    print(f"{clear['served']} of {clear.total()} clear scenes served; {every['wrong']} wrong")


if __name__ == "__main__":
    main()
