import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lihr_utils.study.correlation import kendall
from lihr_utils.study.intervals import PERCENT, over_seeds, positive_over_seeds, saving, steps_saved

BUDGET = 1000
SHARE = st.floats(-1, 1).map(lambda x: round(x, 3))
SHARES = st.lists(SHARE, min_size=2, max_size=10, unique=True)
STEP_PAIRS = st.tuples(st.integers(1, 2 * BUDGET), st.integers(1, 2 * BUDGET))


def saved(pairs, budget=BUDGET):
    def bounds(steps):
        return (steps, steps) if steps <= budget else (budget, math.inf)

    return steps_saved([[(bounds(a), bounds(b))] for a, b in pairs])


def run(seed, steps, status="censored"):
    return SimpleNamespace(
        steps_to=lambda *_: steps,
        status=status,
        settings={"max_steps": BUDGET, "seed": seed},
        record={"outcome": {"steps": 50 if status == "diverged" else steps or BUDGET}},
    )


@given(SHARES)
def test_the_interval_is_scipys(values):
    found, expected = over_seeds(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert found.least == found.most == pytest.approx(np.mean(values))


def test_a_saving_has_the_paired_interval_and_not_the_pooled_one():
    fast, slow = np.array([100, 410, 790]), np.array([200, 800, 1600])
    found = saved(zip(fast, slow, strict=True), budget=2000)
    paired = stats.ttest_rel(np.log(fast), np.log(slow)).confidence_interval()
    assert (found.high, found.low) == pytest.approx(tuple(1 - np.exp(paired)))
    assert found.low > 0.4
    assert stats.ttest_ind(np.log(fast), np.log(slow)).pvalue > 0.4


@given(SHARES, st.floats(0.01, 2))
def test_equivalence_is_two_one_sided_tests(values, margin):
    above = stats.ttest_1samp(values, -margin, alternative="greater").pvalue
    below = stats.ttest_1samp(values, margin, alternative="less").pvalue
    assert over_seeds(values).within(-margin, margin) == (max(above, below) < 0.05)


@pytest.mark.parametrize(
    ("pairs", "text"),
    [
        ([(400, 800)], "50% (1 seed)"),
        ([(400, 800), (200, 400)], "50% (50% to 50%; 2 seeds)"),
        ([(400, 9999)] * 3, "at least 60% (3 seeds)"),
        ([(400, 800), (400, 800), (9999, 250)], "at most 0% (3 seeds)"),
        ([(9999, 600)] * 3, "at most −67% (3 seeds)"),
        ([(9999, 300)] * 3, "none: it takes over 3 times the steps (3 seeds)"),
        ([(900, 300)], "−200% (1 seed)"),
        ([(9999, 9999), (400, 800)], "undetermined (2 seeds)"),
        ([(400, 9999)] * 5, "at least 60% (5 seeds)"),
        ([(400, 9999)] * 6, "at least 60% (60% to 100%; 6 seeds)"),
    ],
)
def test_a_censored_run_gives_a_bound_and_no_students_interval(pairs, text):
    assert saved(pairs).text(PERCENT) == text


@given(st.lists(SHARE, min_size=6, max_size=20, unique=True))
def test_with_a_bound_among_them_the_interval_is_the_sign_tests(values):
    *others, largest = sorted(values)
    found = over_seeds([*others, (largest, largest + 1)])
    low, high = stats.quantile_test(values).confidence_interval()
    assert (found.low, found.high) == (low, high + (high == largest))


@given(st.lists(STEP_PAIRS, min_size=1, max_size=4))
def test_censoring_never_excludes_the_saving_that_a_longer_budget_would_show(pairs):
    found = saved(pairs)
    assert found.least - 1e-9 <= 1 - stats.gmean([a / b for a, b in pairs]) <= found.most + 1e-9


def test_runs_are_paired_by_seed_in_any_order():
    fast, slow = [run(0, 100), run(1, 400)], [run(1, 800), run(0, 200)]
    assert saving([(fast, slow)]).text(PERCENT) == "50% (50% to 50%; 2 seeds)"
    with pytest.raises(ValueError, match=r"seeds \[1, 1\] cannot meet seeds \[0, 1\]"):
        saving([(fast, [slow[0]] * 2)])


def test_noise_favours_neither_arm_and_a_diverged_run_counts_at_its_budget():
    assert saved([(100, 400), (400, 100)]).least == pytest.approx(0)
    found = saving([([run(0, 400)], [run(0, None, "diverged")])])
    assert found.text(PERCENT) == "at least 60% (1 seed)"


@given(SHARES)
def test_a_positive_quantity_has_the_interval_of_its_logarithms(logs):
    found = positive_over_seeds(list(np.exp(logs)))
    expected = stats.ttest_1samp(logs, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(np.exp(expected)))
    assert found.least == pytest.approx(stats.gmean(np.exp(logs)))


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf])
def test_a_value_without_a_logarithm_decides_nothing(value):
    assert positive_over_seeds([1, 2, value]).text(PERCENT) == "undetermined (3 seeds)"


def test_a_difference_of_taus_resamples_both_measures_together():
    random = np.random.default_rng(0)
    y = random.normal(size=40)
    good, poor = y + 0.3 * random.normal(size=40), y + 2 * random.normal(size=40)

    def difference(a, b, c):
        return stats.kendalltau(a, c).statistic - stats.kendalltau(b, c).statistic

    settings = {"paired": True, "method": "percentile", "n_resamples": 1000, "rng": 0}
    expected = stats.bootstrap((good, poor, y), difference, **settings).confidence_interval
    found = kendall(good, y, less=poor)
    assert found.tau == pytest.approx(difference(good, poor, y))
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.03)
    same = kendall(good, y, less=good)
    assert (same.low, same.high) == (0, 0)
