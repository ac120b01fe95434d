"""Checks each interval against SciPy, or by how often it covers a known truth."""

import numpy as np
import pytest
from scipy import stats

from headgauge import intervals


def test_the_interval_of_a_mean_is_that_of_a_t_test():
    values = np.random.default_rng(0).normal(size=7)
    expected = (values.mean(), *stats.ttest_1samp(values, 0).confidence_interval())
    np.testing.assert_allclose(intervals.mean_interval(values), expected)


def test_the_margin_of_a_sum_is_that_of_welchs_test():
    random = np.random.default_rng(0)
    few, many = random.normal(size=5) * 3, random.normal(size=11)
    low, high = stats.ttest_ind(few, many, equal_var=False).confidence_interval()
    margin = intervals.margin_of_sum((stats.sem(few) ** 2, 4), (stats.sem(many) ** 2, 10))
    assert margin == pytest.approx((high - low) / 2)
    assert intervals.margin_of_sum((0.0, 4), (0.0, 10)) == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_the_interval_of_a_ratio_covers_the_truth(sign):
    random = np.random.default_rng(0)
    denominators = sign * random.uniform(1, 9, (2000, 30))
    numerators = 0.7 * denominators + random.normal(size=denominators.shape)
    _, low, high = np.transpose([*map(intervals.ratio_interval, numerators, denominators)])
    assert 0.935 < np.mean((low < 0.7) & (high > 0.7)) < 0.965


def test_what_cannot_be_known_is_nan():
    np.testing.assert_equal(intervals.mean_interval(np.array([2.0])), (2, np.nan, np.nan))
    assert np.isnan(intervals.ratio_interval(np.ones(2), np.array([1.0, -1.0]))).all()


def test_the_interval_of_a_rank_correlation_covers_the_truth():
    samples = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], (1000, 40))
    truth = 6 / np.pi * np.arcsin(0.6 / 2)  # Spearman's correlation of a normal pair.
    correlation, low, high = np.transpose([intervals.rank_correlation(*xy.T) for xy in samples])
    assert correlation[0] == pytest.approx(stats.spearmanr(samples[0]).statistic)
    assert 0.93 < np.mean((low < truth) & (truth < high)) < 0.97
