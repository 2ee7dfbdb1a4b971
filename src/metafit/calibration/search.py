"""How many of the ranked layers have to go back to floating point."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

CONFIDENCE = 0.975

NEGLIGIBLE_WORK = 0.005
"""A share of the multiplications that no timing would show."""

_WORTH_A_TRIAL = 0.015  # of the multiplications
_ENOUGH_TRIALS = 7


def assured_mean(scores: Sequence[float]) -> float:
    """Compute the lower confidence bound of the mean score, at `CONFIDENCE`."""
    if not np.isfinite(scores).all():
        return -np.inf
    margin = stats.t.ppf(CONFIDENCE, len(scores) - 1) * stats.sem(scores)
    return float(np.mean(scores) - margin)


def fewest_in_float(
    shares: Sequence[float], damages: Sequence[float], trial: Callable[[int], float], floor: float
) -> int | None:
    """Find how few of the first ranked layers must stay in float for `floor` dB.

    None if even one quantised layer is too many. A trial means a whole build, so the damages
    predict where the floor lies, and each trial corrects the prediction.
    """
    spent = np.cumsum([0, *shares[:-1]])
    predicted = -10 * np.log10(np.cumsum(damages[::-1])[::-1] / 4 + 1e-20)
    scores: dict[int, float] = {}

    def passes(count: int) -> bool:
        scores[count] = trial(count)
        return scores[count] >= floor

    def reaching(decibels: float) -> int:
        return min(int(np.searchsorted(predicted, decibels)), len(shares) - 1)

    # The worst offenders are tiny layers: they go back whatever the floor, for a better picture.
    failed = int(np.searchsorted(spent, NEGLIGIBLE_WORK, "right")) - 2
    count = max(reaching(floor), failed + 1)
    while not passes(count):
        if count == len(shares) - 1:
            return None
        # Each failure aims higher, in case the errors do not shrink as predicted.
        shortfall = floor - scores[count] + 0.1 * 3 ** len(scores)
        failed, count = count, max(reaching(predicted[count] + shortfall), count + 1)

    passed = count
    while len(scores) < _ENOUGH_TRIALS and spent[passed] - spent[failed + 1] > _WORTH_A_TRIAL:
        count = reaching(predicted[passed] - (scores[passed] - floor))
        if failed in scores:  # stay well inside what is known, however wrong the prediction
            third = (passed - failed) // 3
            count = min(max(count, failed + third), passed - third)
        count = min(max(count, failed + 1), passed - 1)
        failed, passed = (failed, count) if passes(count) else (count, passed)
    return passed
