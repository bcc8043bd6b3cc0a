"""Paired comparisons over seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000

# One figure of an arm, such as its test accuracy, by seed.
Scores = Mapping[int, float]


@dataclass(frozen=True)
class Comparison:
    """An arm minus its baseline, over the seeds that both have. What is unknown is NaN.

    Attributes:
        low, high: The 95% t interval of `diff`, not corrected for the number of comparisons.
        verdict: "better", "worse" or "inconclusive", by `p_holm`. Empty below two seeds.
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

    @property
    def has_no_spread(self) -> bool:
        # The tolerance is for accuracies, whose equal differences differ in the last bit.
        return len(self.differences) > 1 and bool(np.ptp(self.differences) < 1e-12)


def mean_and_sd(values: Sequence[float]) -> tuple[float, float]:
    mean = float(np.mean(values)) if len(values) else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def compare(
    pairs: Mapping[str, tuple[Scores, Scores]], higher_is_better: bool = True
) -> dict[str, Comparison]:
    """Test each (arm, baseline) pair, with Holm's correction over those that can be tested."""
    comparisons = {name: _paired_test(*pair) for name, pair in pairs.items()}
    tested = {name: test for name, test in comparisons.items() if not math.isnan(test.p)}
    for name, p_holm in zip(tested, holm([test.p for test in tested.values()]), strict=True):
        test = replace(tested[name], p_holm=p_holm)
        if p_holm < ALPHA:
            verdict = "better" if (test.diff > 0) == higher_is_better else "worse"
            comparisons[name] = replace(test, verdict=verdict)
        else:
            needed = _seeds_needed(test, ALPHA / len(tested))
            comparisons[name] = replace(test, verdict="inconclusive", seeds_needed=needed)
    return comparisons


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
    error = sd / math.sqrt(count)
    margin = float(stats.t.ppf(1 - ALPHA / 2, count - 1)) * error
    p = 2 * float(stats.t.sf(abs(diff) / error, count - 1))
    return replace(test, low=diff - margin, high=diff + margin, p=p)


def _seeds_needed(test: Comparison, alpha: float) -> float:
    """The fewest seeds with `POWER`, if the true difference and spread are the observed ones."""
    diff, sd = mean_and_sd(test.differences)
    least = len(test.differences) + 1
    if test.has_no_spread:
        return max(least, math.floor(1 - math.log2(alpha)) + 1) if diff else math.inf
    effect = abs(diff) / sd
    # The normal approximation asks for slightly too few, so the search starts there.
    normal = (stats.norm.isf(alpha / 2) + stats.norm.ppf(POWER)) / max(effect, 1e-6)
    for count in range(max(least, math.floor(normal**2)), MOST_SEEDS + 1):
        critical = stats.t.isf(alpha / 2, count - 1)
        if stats.nct.sf(critical, count - 1, effect * math.sqrt(count)) >= POWER:
            return count
    return math.inf
