import math

import numpy as np
import pytest
from scipy import stats

from rankpool.studies.statistics import compare, holm


def one(arm, baseline, **options):
    return compare({"arm": (dict(enumerate(arm)), dict(enumerate(baseline)))}, **options)["arm"]


def test_pairs_by_seed_and_agrees_with_scipy():
    arm, baseline = {3: 0.95, 0: 0.91, 1: 0.94, 7: 0.1}, {0: 0.9, 1: 0.92, 2: 0.5, 3: 0.91}
    test = compare({"arm": (arm, baseline)})["arm"]
    expected = stats.ttest_rel([0.91, 0.94, 0.95], [0.9, 0.92, 0.91])
    assert test.p_holm == pytest.approx(expected.pvalue)
    assert (test.low, test.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_holm_on_values_worked_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([0.7, 0.8]) == [1, 1]


def test_the_verdict_follows_the_direction_of_the_measure():
    high, low = [0.95, 0.96, 0.951], [0.9, 0.912, 0.9]
    assert one(high, low).verdict == "better"
    assert one(low, high).verdict == "worse"
    assert one(high, low, higher_is_better=False).verdict == "worse"


def test_one_seed_gives_a_difference_and_no_verdict():
    test = one([0.99], [0.5])
    assert (test.diff, test.verdict) == (pytest.approx(0.49), "")
    assert math.isnan(test.low)


def test_a_difference_without_spread_is_not_certain():
    test = one([351 / 359, 355 / 359], [350 / 359, 354 / 359])
    assert (test.p, test.verdict, test.seeds_needed) == (0.5, "inconclusive", 6)
    assert one([0.6] * 6, [0.5] * 6).verdict == "better"
    assert one([0.5] * 6, [0.5] * 6).verdict == "inconclusive"


@pytest.mark.parametrize(("effect", "seeds"), [(1.0, 10), (0.5, 34), (0.2, 199), (0.01, math.inf)])
def test_seeds_needed_are_those_of_power_tables(effect, seeds):
    assert one([effect - 1, effect, effect + 1], [0, 0, 0]).seeds_needed == seeds


@pytest.mark.parametrize(("seeds", "arms", "images"), [(5, 3, 10_000), (3, 4, 359), (2, 1, 359)])
def test_equal_arms_are_called_different_at_most_five_times_in_a_hundred(
    seeds, arms, images, monkeypatch
):
    monkeypatch.setattr("rankpool.studies.statistics._seeds_needed", lambda *_: 0)  # for speed
    rng, studies, alarms = np.random.default_rng(0), 4000, 0
    for _ in range(studies):
        skill = rng.normal(0.98, 0.002, seeds)  # what a seed gives to every arm
        accuracies = rng.binomial(images, skill, (arms + 1, seeds)) / images
        baseline, *others = (dict(enumerate(row)) for row in accuracies)
        tests = compare({str(i): (other, baseline) for i, other in enumerate(others)})
        alarms += any(test.verdict != "inconclusive" for test in tests.values())
    print(f"{alarms / studies:.2%} of {studies} studies")
    assert 0 < alarms / studies <= 0.05
