import math
import os

import numpy as np
import pytest
from scipy import stats

from rankpool.studies.statistics import compare, holm, level

STUDIES = int(os.environ.get("SIMULATED_STUDIES", "800"))


def one(arm, baseline, looks=None, **options):
    options["looks"] = looks and {"arm": looks}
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


def test_the_levels_of_any_number_of_looks_add_up_to_five_percent():
    levels = [level([range(2, last + 1)]) for last in range(2, 500)]
    assert levels[:3] == pytest.approx([0.04, 0.005, 0.01 / 6])
    assert 0.0499 < sum(levels) <= 0.05


@pytest.mark.parametrize(
    ("looks", "look"),
    [
        ([[3], [3]], 1),
        ([[1, 3], [1, 3]], 1),  # one seed gave no verdict
        ([[3], [3, 10]], 1),  # only the baseline went on
        ([[3, 10], [3, 10]], 2),  # the added seeds have not finished
        ([[3, 10], [5, 10]], 3),
    ],
)
def test_a_pair_is_judged_at_the_look_of_its_plan(looks, look):
    differences, share = [1, 1.2, 1.1], [0.04, 0.005, 0.01 / 6][look - 1]
    test, expected = one(differences, [0] * 3, looks), stats.ttest_1samp(differences, 0)
    assert (test.look, test.verdict) == (look, "better" if look < 3 else "inconclusive")
    assert (test.p_holm, test.p_adjusted) == pytest.approx([test.p, test.p * 0.05 / share])
    bounds = expected.confidence_interval(1 - share)
    assert (test.bound_low, test.bound_high) == pytest.approx(tuple(bounds))


def test_an_arm_that_has_not_finished_makes_no_other_verdict_easier():
    pairs = {"done": ({0: 1, 1: 2, 2: 1.5}, dict.fromkeys(range(3), 0)), "waiting": ({}, {})}
    test = compare(pairs, looks=dict.fromkeys(pairs, ([3], [3])))["done"]
    assert test.p_holm < 0.04
    assert (test.verdict, test.caveat) == ("inconclusive", "correction")
    assert test.bound_low < 0 < test.low


def test_seeds_without_spread_rule_nothing_out():
    assert math.isnan(one([0.5, 0.6], [0.5, 0.6], [[2]]).bound_high)
    assert one([0.6] * 2, [0.5] * 2, [[2]]).seeds_needed == 9  # 2 / 2**9 is the first below 0.005


def power(effect, seeds, alpha):
    return stats.nct.sf(stats.t.isf(alpha / 2, seeds - 1), seeds - 1, effect * math.sqrt(seeds))


@pytest.mark.parametrize(("counts", "alpha"), [([3], 0.005), ([2, 3], 0.01 / 6), ([12], 0.04)])
def test_seeds_needed_are_for_the_look_that_they_would_make(counts, alpha):
    needed = one([0, 1, 2], [0, 0, 0], [counts]).seeds_needed
    assert power(1, needed - 1, alpha) < 0.8 <= power(1, needed, alpha)


def test_simulated_first_look_loses_little_power():
    rng, found = np.random.default_rng(20), np.zeros(2)
    for differences in rng.normal(1.7, 1, (STUDIES, 5)):
        found += [one(differences, [0] * 5, looks).verdict == "better" for looks in (None, [[5]])]
    print(f"\npower: {found[0] / STUDIES:.1%} at 5%, {found[1] / STUDIES:.1%} at the first look")
    assert 0.9 * found[0] < found[1] < found[0]


def follow_the_advice(accuracies, seeds):
    """The comparisons at each look, adding the seeds they ask for until there is a verdict."""
    counts, most = [seeds], accuracies.shape[1]
    while True:
        baseline, *others = (dict(enumerate(row[: counts[-1]])) for row in accuracies)
        pairs = {str(i): (other, baseline) for i, other in enumerate(others)}
        tests = compare(pairs, looks=dict.fromkeys(pairs, (counts, counts))).values()
        yield from tests
        if counts[-1] == most or any(test.verdict != "inconclusive" for test in tests):
            return
        counts.append(min(most, *(test.seeds_needed for test in tests)))


@pytest.mark.parametrize(
    ("seeds", "arms", "images"), [(3, 1, 10_000), (5, 1, 10_000), (5, 3, 10_000), (2, 1, 359)]
)
def test_simulated_equal_arms_stay_within_five_percent_as_seeds_are_added(seeds, arms, images):
    rng, alarms, misses = np.random.default_rng([seeds, arms, images]), 0, 0
    for _ in range(STUDIES):
        skill = rng.normal(0.98, 0.002, 30)  # what a seed gives to every arm
        tests = list(follow_the_advice(rng.binomial(images, skill, (arms + 1, 30)) / images, seeds))
        alarms += any(test.verdict != "inconclusive" for test in tests)
        misses += any(test.bound_low > 0 or test.bound_high < 0 for test in tests)
    print(f"\n{alarms / STUDIES:.2%} false verdicts, {misses / STUDIES:.2%} false bounds")
    assert 0 < misses <= alarms <= stats.binom.ppf(0.99, STUDIES, 0.05)
