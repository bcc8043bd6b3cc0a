"""How each arm fares over all of a study's experiments."""

import math
from collections.abc import Sequence

import pandas as pd

from rankpool.studies.analysis import Analysis, direction
from rankpool.studies.statistics import mean_and_sd


def shown_figure(analysis: Analysis) -> str:
    return f"{'val' if analysis.is_search else 'test'}_{analysis.measure}"


def merits(family: Sequence[Analysis]) -> pd.DataFrame:
    """Arms by experiments: the mean score, negated where less is better.

    It is NaN for an arm with no score to compare. One that diverged on any seed has the lowest
    there is, since the seeds that survive flatter it.
    """

    def merit(analysis: Analysis, arm: str) -> float:
        group = analysis.chosen[arm]
        if group.count("diverged"):
            return -math.inf
        mean = mean_and_sd(group.values(shown_figure(analysis)))[0]
        # Rounded, or equal counts of right answers would differ in the last bit.
        return math.nan if arm in analysis.apart else direction(analysis.measure) * round(mean, 12)

    arms = list(dict.fromkeys([family[0].baseline, *family[0].study.plan.arms]))
    return pd.DataFrame({a.name: {arm: merit(a, arm) for arm in a.chosen} for a in family}, arms)


def ranking(family: Sequence[Analysis]) -> pd.DataFrame:
    """Each arm's `mean_rank` and `worst_shortfall`, among the arms that have every experiment."""
    table = merits(family)
    whole = table.dropna()
    shortfalls = (whole.max() - whole).fillna(math.inf).max(axis=1)
    one_unit = len({direction(analysis.measure) for analysis in family}) == 1
    columns = {
        "mean_rank": whole.rank(ascending=False).mean(axis=1),
        "worst_shortfall": shortfalls if one_unit else math.nan,
    }
    return pd.DataFrame(columns, table.index)
