"""Checks the estimator against plain sampling, and against sums that are known."""

import numpy as np
import pytest
from scipy import stats

from headgauge.ablation.budget import spend_budget
from headgauge.ablation.estimator import Estimator, means

EXACT = np.random.default_rng(0).lognormal(size=(3, 23))


def estimator_of(first_order, counts, seed=0, calls=None):
    def measure_changes(items, columns):
        if calls is not None:
            calls.extend((item, column) for item in items for column in columns)
        return EXACT[np.ix_(items, columns)]

    return Estimator(first_order, counts, measure_changes, np.random.default_rng(seed))


def test_with_estimates_of_zero_it_gives_the_mean_of_the_sample():
    estimator = estimator_of(0 * EXACT, np.ones(23))
    estimator.measure_up_to(np.array([2, 7, 22]))
    expected = [EXACT[item, estimator.order[:n]].mean() for item, n in enumerate((2, 7, 22))]
    np.testing.assert_allclose(means(estimator).change, expected)


def test_no_pass_is_made_twice_and_all_of_them_give_the_exact_interval():
    calls = []
    estimator = estimator_of(-(EXACT**2), np.ones(23), calls=calls)
    for n_wanted in ([2, 5, 0], [1, 9, 4], [99, 23, 23]):
        estimator.measure_up_to(np.array(n_wanted))
    assert sorted(calls) == list(np.ndindex(EXACT.shape))
    corrected = means(estimator)
    np.testing.assert_allclose(corrected.change, EXACT.mean(1))
    np.testing.assert_allclose(corrected.margin, stats.t.ppf(0.975, 22) * stats.sem(EXACT, axis=1))


def test_unequal_chances_bias_nothing_and_the_variance_is_that_of_the_draws():
    first_order = np.sqrt(EXACT) * [[1], [-1], [0]]
    corrections = []
    for seed in range(3000):
        estimator = estimator_of(first_order, np.arange(5.0, 28), seed)
        estimator.measure_up_to(6)
        corrections.append(estimator.correction())
    totals = np.array([correction.total for correction in corrections])
    assert (abs(totals.mean(0) - (EXACT - first_order).sum(1)) < 3.5 * stats.sem(totals)).all()
    variances = np.mean([correction.variance for correction in corrections], axis=0)
    assert variances == pytest.approx(totals.var(0), rel=0.2)


def test_intervals_hold_where_the_gradient_is_blind_to_the_few_rows_that_matter():
    random = np.random.default_rng(0)
    first_order = 1e-5 * random.lognormal(size=(12, 200))
    exact = first_order * random.normal(1, 0.3, first_order.shape)
    for head, share in enumerate([0.1, 0.04]):
        fragility = first_order[head] * random.lognormal(size=200)
        exact[head, fragility > np.quantile(fragility, 1 - share)] = 8

    def coverage(scouting):
        draws = [
            spend_budget(
                first_order,
                np.ones(200),
                lambda heads, rows: exact[np.ix_(heads, rows)],
                6,
                np.random.default_rng(seed),
                scouting=scouting,
            )
            for seed in range(40)
        ]
        assert np.mean([draw.n_exact for draw in draws]) < 100
        return np.mean([abs(draw.change - exact.mean(1)) <= draw.margin for draw in draws], 0)

    assert coverage(scouting=False)[:2].min() < 0.7 < 0.93 < coverage(scouting=True).min()


def many_heads(n_examples=2000):
    """Errors are of second order and have long tails, as those of a language model do."""
    random = np.random.default_rng(1)
    first_order = random.lognormal(-2, 0.6, (60, 1)) * random.normal(size=(60, n_examples))
    scales = first_order.var(1, keepdims=True) * random.lognormal(0, 0.5, (60, 1))
    return first_order, first_order + scales * random.lognormal(0, 0.7, first_order.shape)


@pytest.mark.parametrize(("n_examples", "n_exact"), [(8, 1.5), (200, 2), (200, 7)])
def test_among_many_heads_few_exact_examples_give_intervals_that_cover(n_examples, n_exact):
    first_order, exact = many_heads()
    covered = []
    for seed in range(60):
        random = np.random.default_rng(seed)
        sample = random.choice(exact.shape[1], n_examples, replace=False)
        draw = spend_budget(
            first_order[:, sample],
            np.ones(n_examples),
            lambda heads, rows, sample=sample: exact[np.ix_(heads, sample[rows])],
            n_exact,
            random,
        )
        assert draw.n_exact.min() >= 1 and draw.n_exact.mean() <= n_exact
        covered.append(abs(draw.change - exact.mean(1)) <= draw.margin)
    assert 0.93 < np.mean(covered) < 0.995


def test_heads_whose_passes_are_short_get_more_of_them():
    first_order, exact = many_heads(100)
    costs = np.repeat([1.0, 0.2], 30)
    draw = spend_budget(
        first_order,
        np.ones(100),
        lambda heads, rows: exact[np.ix_(heads, rows)],
        6,
        np.random.default_rng(0),
        costs=costs,
    )
    assert draw.n_exact[30:].mean() > 1.5 * draw.n_exact[:30].mean()


def test_a_head_that_has_shown_nothing_borrows_its_interval():
    first_order, exact = many_heads(8)
    first_order[0], exact[0] = 0, [3, 0, 0, 0, 0, 0, 0, 0]
    for seed in range(10):
        draw = spend_budget(
            first_order,
            np.ones(8),
            lambda heads, rows: exact[np.ix_(heads, rows)],
            1.5,
            np.random.default_rng(seed),
        )
        assert draw.margin.min() > 0
