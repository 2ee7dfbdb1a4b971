"""How many of the ranked layers have to go back to floating point."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

CONFIDENCE = 0.975

NEGLIGIBLE_WORK = 0.005
"""A share of the multiplications that no timing would show."""

_ENOUGH_TRIALS = 5


def assured_mean(scores: Sequence[float]) -> float:
    """What the mean over all photos like these is at least, with `CONFIDENCE`."""
    if not np.isfinite(scores).all():
        return -np.inf
    margin = stats.t.ppf(CONFIDENCE, len(scores) - 1) * stats.sem(scores)
    return float(np.mean(scores) - margin)


def fewest_in_float(
    shares: Sequence[float], damages: Sequence[float], trial: Callable[[int], float], floor: float
) -> int | None:
    """The length of the shortest start of the ranking whose `trial` reaches `floor` dB.

    None if even one quantised layer is too many. A trial means a whole build, so the damages
    predict where the floor lies, and each trial corrects the prediction.
    """
    spent = np.cumsum([0, *shares[:-1]])
    predicted = -10 * np.log10(np.cumsum(damages[::-1])[::-1] / 4 + 1e-20)
    # The worst offenders are tiny layers: they go back whatever the floor, for a better picture.
    lowest = int(np.searchsorted(spent, NEGLIGIBLE_WORK, "right")) - 1
    passed, correction, failures, trials = None, 0.0, 0, 0
    while lowest < (end := len(shares) if passed is None else passed):
        # Each failure aims higher, in case the errors do not shrink as predicted.
        caution = 0.1 * 3**failures if passed is None else 0
        guess = int(np.searchsorted(predicted + correction, floor + caution))
        count = min(max(guess, lowest), end - 1)
        if passed is not None and (
            trials >= _ENOUGH_TRIALS or spent[passed] - spent[count] < NEGLIGIBLE_WORK
        ):
            break
        score = trial(count)
        correction, trials = score - predicted[count], trials + 1
        if score >= floor:
            passed = count
        else:
            lowest, failures = count + 1, failures + 1
    return passed
