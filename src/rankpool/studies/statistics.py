"""Paired comparisons over seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

ALPHA = 0.05
FIRST_LEVEL = 0.04  # the rest of ALPHA is kept for seeds that are added later
POWER = 0.8
MOST_SEEDS = 1000

# One figure of an arm, such as its test accuracy, by seed.
Scores = Mapping[int, float]
# For each arm of a pair, the ascending seed counts that it was brought to. The last is its plan.
Looks = Sequence[Sequence[int]]
Name = TypeVar("Name")


@dataclass(frozen=True)
class Comparison:
    """An arm minus its baseline, over the seeds that both have. What is unknown is NaN.

    Attributes:
        low, high: The 95% t interval of `diff`, with no correction.
        p_holm: `p` corrected for the arms that could be tested.
        p_adjusted: `p` corrected for all arms, and for this being look number `look`.
        bound_low, bound_high: Differences outside are ruled out, with 95% confidence for all
            arms and looks at once.
        verdict: "better", "worse" or "inconclusive", by `p_adjusted`. Empty below two seeds.
        seeds_needed: For an inconclusive verdict, the seeds in all that would probably settle
            it. Infinite when `MOST_SEEDS` would not.
    """

    differences: tuple[float, ...]
    diff: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    p_holm: float = math.nan
    verdict: str = ""
    seeds_needed: float = math.nan
    look: float = math.nan
    p_adjusted: float = math.nan
    bound_low: float = math.nan
    bound_high: float = math.nan

    @property
    def caveat(self) -> str:
        """Why the verdict is inconclusive, where the interval or p suggests otherwise."""
        if self.verdict != "inconclusive":
            return ""
        if self.p_adjusted < ALPHA:
            return "divergence"
        return "correction" if self.low > 0 or self.high < 0 else ""

    @property
    def has_no_spread(self) -> bool:
        # The tolerance is for accuracies, whose equal differences differ in the last bit.
        return len(self.differences) > 1 and bool(np.ptp(self.differences) < 1e-12)


def mean_and_sd(values: Sequence[float]) -> tuple[float, float]:
    mean = float(np.mean(values)) if len(values) else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def mean_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% t interval."""
    mean, sd = mean_and_sd(values)
    return mean, _critical(len(values), ALPHA) * sd / math.sqrt(len(values) or 1)


def compare(
    pairs: Mapping[Name, tuple[Scores, Scores]],
    higher_is_better: bool = True,
    looks: Mapping[Name, Looks] | None = None,
) -> dict[Name, Comparison]:
    """Test each (arm, baseline) pair, so that any verdict at any look is false in at most `ALPHA`.

    Without `looks`, no seed can ever be added, and the one look has all of `ALPHA`.
    """
    comparisons = {name: _paired_test(*pair) for name, pair in pairs.items()}
    tested = {name: test for name, test in comparisons.items() if not math.isnan(test.p)}
    own_looks = {name: looks[name] if looks else () for name in tested}
    levels = {name: float(level(own)) for name, own in own_looks.items()}
    # Arms with no p yet count too, or an unfinished study would be judged more leniently.
    waiting = [1.0] * (len(pairs) - len(tested))
    adjusted = holm([test.p * ALPHA / levels[name] for name, test in tested.items()] + waiting)
    by_arms = holm([test.p for test in tested.values()])
    for (name, test), p_holm, p_adjusted in zip(tested.items(), by_arms, adjusted, strict=False):
        verdict, needed = "better" if (test.diff > 0) == higher_is_better else "worse", math.nan
        if p_adjusted >= ALPHA:
            verdict, needed = "inconclusive", _seeds_needed(test, own_looks[name], len(pairs))
        margin = _margin(test, levels[name] / len(pairs))
        comparisons[name] = replace(
            test,
            p_holm=p_holm,
            verdict=verdict,
            seeds_needed=needed,
            look=int(_look(own_looks[name])),
            p_adjusted=p_adjusted,
            bound_low=test.diff - margin,
            bound_high=test.diff + margin,
        )
    return comparisons


def level(looks: Looks, seeds: ArrayLike = 0) -> np.ndarray:
    """The share of `ALPHA` that a pair has now, or would have with more seeds.

    However many looks follow, their shares add up to less than `ALPHA`.
    """
    look = _look(looks, seeds)
    later = (ALPHA - FIRST_LEVEL) / np.maximum(look * (look - 1), 1)
    return np.where(look > 1, later, FIRST_LEVEL if looks else ALPHA)


def _look(looks: Looks, seeds: ArrayLike = 0) -> np.ndarray:
    # The plan counts, not the runs that finished. One seed gave no verdict, so it spent nothing.
    planned = min((counts[-1] for counts in looks), default=0)
    seen = sorted({count for counts in looks for count in counts if count > 1})
    return 1 + np.searchsorted(seen, np.maximum(seeds, planned))


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [0.0] * len(p_values), 0.0
    for place, index in enumerate(np.argsort(p_values)):
        highest = max(highest, (len(p_values) - place) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted


def _paired_test(arm: Scores, baseline: Scores) -> Comparison:
    differences = tuple(arm[seed] - baseline[seed] for seed in sorted(arm.keys() & baseline.keys()))
    count = len(differences)
    diff, sd = mean_and_sd(differences)
    test = Comparison(differences, diff)
    if count < 2:
        return test
    if test.has_no_spread:
        # On a small test set, two seeds often differ by the same number of images. The t-test
        # would call that certain, so the sign test stands in.
        if diff:
            return replace(test, p=2.0 ** (1 - count))
        return replace(test, low=0.0, high=0.0, p=1.0)
    p = 2 * float(special.stdtr(count - 1, -abs(diff) / sd * math.sqrt(count)))
    margin = _margin(test, ALPHA)
    return replace(test, low=diff - margin, high=diff + margin, p=p)


def _margin(test: Comparison, alpha: float) -> float:
    """Half the width of the t interval that misses the true difference with chance `alpha`."""
    if test.has_no_spread:
        return math.nan
    count = len(test.differences)
    return _critical(count, alpha) * mean_and_sd(test.differences)[1] / math.sqrt(count)


def _critical(count: int, alpha: float) -> float:
    return -float(special.stdtrit(count - 1, alpha / 2))


def _seeds_needed(test: Comparison, looks: Looks, arms: int) -> float:
    """The fewest seeds with `POWER`, if the true difference and spread are the observed ones."""
    diff, sd = mean_and_sd(test.differences)
    counts = np.arange(len(test.differences) + 1, MOST_SEEDS + 1)
    alphas = level(looks, counts) / arms
    if test.has_no_spread:
        enough = counts[2.0 ** (1 - counts) < alphas]
        return int(enough[0]) if diff and len(enough) else math.inf
    shifts = abs(diff) / sd * np.sqrt(counts)
    # The normal approximation asks for slightly too few, so the search starts there.
    for i in np.flatnonzero(shifts + special.ndtri(alphas / 2) >= special.ndtri(POWER)):
        if stats.nct.sf(_critical(counts[i], alphas[i]), counts[i] - 1, shifts[i]) >= POWER:
            return int(counts[i])
    return math.inf
