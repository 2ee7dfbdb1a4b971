"""Bundles' delivered pictures against real photos of people in their own garments."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from metafit.bundle.measures import mask_iou, psnr, ssim
from metafit.datasets.own_garments import not_their_own, worn_top
from metafit.datasets.pairs import Pair
from metafit.errors import AccuracyError, InputError
from metafit.images import Fit
from metafit.images.affine import Affine
from metafit.images.decode import Pixels
from metafit.images.placement import Placement
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.tops.pipeline import Trace
from metafit.pipelines.tryon import TryOn
from metafit.progress import counted, progress

log = logging.getLogger(__name__)

PAIRS_SHOWN = 8
_HOPELESS = 20  # pairs that the bundles frame differently, before any that they frame alike
_SHORTEST_SIDE = 16  # for SSIM's window and VGG's poolings

Distances = Callable[[Sequence[Pixels], Pixels], Sequence[float]]
"""Takes pictures and a photo, and gives each picture's LPIPS."""


class LeftOut(NamedTuple):
    """Why a pair counts for no bundle."""

    reason: str
    bundles: tuple[str, ...] = ()
    """Those that failed on it, unless all did."""


class Shown(NamedTuple):
    """One pair's real photo, and each bundle's picture."""

    pair: Pair
    photo: Pixels
    pictures: Sequence[Pixels]

    @property
    def likeness(self) -> float:
        """The lowest PSNR of a bundle's picture against the first's, or a lone one's photo."""
        first, *others = self.pictures
        return min(psnr(other, first, 255) for other in others or [self.photo])


@dataclass
class Quality:
    """Several bundles' scores on the same pairs."""

    scores: dict[Pair, dict[str, Sequence[float]]] = field(default_factory=dict)
    """For each pair and measure, a score for each bundle. A pair without labels has no IoU."""
    left_out: dict[Pair, LeftOut] = field(default_factory=dict)
    most_different: list[Shown] = field(default_factory=list)
    """The few pairs on which the bundles differ most, in that order."""


def own_pairs(pairs: Sequence[Pair]) -> tuple[list[Pair], dict[Pair, LeftOut]]:
    """Set apart the pairs that are known to be of other garments. Raises InputError if all are."""
    others = not_their_own(pairs)
    if not (own := [pair for pair in pairs if pair not in others]):
        raise InputError(
            "a result is compared with the person's photo, so list each person with the garment "
            f"that they wear in it: {others[pairs[0]]}",
            "not_their_own",
        )
    return own, {pair: LeftOut(reason) for pair, reason in others.items()}


def measure_quality(
    models: Mapping[str, TryOn], pairs: Sequence[Pair], lpips: Distances | None = None
) -> Quality:
    """Dress each person in their own garment with every model, and compare with their photo.

    A pair that fails in one model is left out for all. Raises InputError if no pair is left.
    """
    quality, likeness, unlike = Quality(), {}, 0
    for pair in progress(pairs, "comparing with the photos", len(pairs)):
        try:
            photo, results = _dress(models, pair)
        except _PairError as error:
            quality.left_out[pair] = LeftOut(*error.args)
            unlike += isinstance(error, _FramedDifferentlyError)
            if unlike == _HOPELESS and not quality.scores:
                break
            continue
        shown = Shown(pair, photo, [picture for picture, _ in results])
        quality.scores[pair] = _scores(shown, lpips) | _overlaps(models, pair, results)
        likeness[pair] = shown.likeness
        ranked = sorted([*quality.most_different, shown], key=lambda each: likeness[each.pair])
        quality.most_different = ranked[:PAIRS_SHOWN]
    if not quality.scores:
        tried, last = counted(len(quality.left_out), "pair"), [*quality.left_out.values()][-1]
        where = f" by {', '.join(last.bundles)}" * bool(last.bundles)
        raise InputError(f"of {tried} tried, none can be used{where}: {last.reason}")
    return quality


class _PairError(Exception):
    """Leaves one pair out. Its arguments are those of `LeftOut`."""


class _FramedDifferentlyError(_PairError):
    pass


_Result = tuple[Pixels, Trace | None]


def _dress(models: Mapping[str, TryOn], pair: Pair) -> tuple[Pixels, list[_Result]]:
    """Give the real photo as results show it, and each model's picture with any trace of it."""
    people: dict[str, Prepared[Any]] = _each(
        models, lambda name: models[name].prepare_person(pair.person)
    )
    (first, photo), *others = ((n, models[n].before(person)) for n, person in people.items())
    for name, other in others:
        if not np.array_equal(other, photo):
            sizes = ["{}x{}".format(*each.shape) for each in (photo, other)]
            raise _FramedDifferentlyError(
                f"{first} and {name} frame {pair.person.name} differently ({' and '.join(sizes)}), "
                "so their scores cannot be compared; with the pose networks and --fit auto, every "
                "bundle gives the photo's own size"
            )
    if min(photo.shape[:2]) < _SHORTEST_SIDE:
        raise _PairError(f"the result for {pair.person.name} is too small to measure")

    def result(name: str) -> _Result:
        model, given = models[name], (people[name], pair.garment, pair.mask)
        if "warped_garment" not in model.pipeline.stage_names:
            return np.asarray(model(*given, mode=pair.mode)), None
        trace = model.trace(*given, mode=pair.mode)
        return trace.picture, trace

    return photo, list(_each(models, result).values())


def _each(models: Mapping[str, TryOn], step: Callable[[str], Any]) -> dict[str, Any]:
    """Take a step with every model, even after a failure, to tell which of them fail."""
    done, errors = {}, {}
    for name in models:
        try:
            done[name] = step(name)
        except (InputError, AccuracyError) as error:
            errors[name] = str(error)
    if errors:
        raise _PairError(next(iter(errors.values())), tuple(errors) if done else ())
    return done


def _scores(shown: Shown, lpips: Distances | None) -> dict[str, Sequence[float]]:
    real, *made = (
        np.moveaxis(x, -1, 0) - np.float32(127.5) for x in (shown.photo, *shown.pictures)
    )
    scores: dict[str, Sequence[float]] = {
        "psnr_db": [psnr(picture, real, 255) for picture in made],
        "ssim": [ssim(picture, real, 255) for picture in made],
    }
    return scores | ({"lpips": lpips(shown.pictures, shown.photo)} if lpips else {})


def _overlaps(
    models: Mapping[str, TryOn], pair: Pair, results: Sequence[_Result]
) -> dict[str, Sequence[float]]:
    """Give the IoU of each warped mask with the labelled top, or nothing if one is missing."""
    traces = [trace for _, trace in results if trace]
    try:
        if len(traces) < len(results) or (worn := worn_top(pair.person)) is None:
            return {}
        fits = (model.settings.fit for model in models.values())
        return {"iou": [_overlap(x, worn, fit) for x, fit in zip(traces, fits, strict=True)]}
    except InputError as error:
        log.warning("no IoU for %s: %s", pair.person.name, error)
        return {}


def _overlap(trace: Trace, worn: Image.Image, fit: Fit) -> float:
    """Carry the warped mask and the labels into the delivered picture, and compare them there."""
    [mask], (left, top, width, height) = trace.warped_mask, trace.frame
    size = trace.picture.shape[0], trace.picture.shape[1]
    to_picture = Affine.scaling((width / mask.shape[1], height / mask.shape[0]), (left, top))
    labels = Placement.fitting(worn.size[::-1], size, fit).mask(worn)[..., 0]
    return mask_iou(to_picture.inverse().sample(mask, size), labels)
