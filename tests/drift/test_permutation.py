"""Permutation of groups and autocorrelated rows, and the max-T adjustment."""

import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.signal import lfilter
from scipy.stats import binom

from skdtm import DriftTest, EnergyTest
from skdtm.drift import _permutation
from skdtm.drift._exchangeability import estimate_correlation_length
from skdtm.drift._permutation import MaxTTest, PermutationBlocks

parametrize_tests = pytest.mark.parametrize("estimator_class", [EnergyTest, DriftTest])


def run_test(estimator_class, X, Y, groups=None, **params):
    return estimator_class(**{"n_resamples": 99, "random_state": 0} | params).fit(X, Y, groups)


def make_ar1_series(n, correlation, rng):
    return lfilter([1], [1, -correlation], rng.normal(size=(n + 100, 2)), axis=0)[100:]


@pytest.mark.parametrize("max_blocks", [64, 1024])
def test_permutations_keep_groups_intact_and_swap_pairs(max_blocks, rng):
    groups = np.r_[rng.integers(0, 200, 900), rng.integers(180, 290, 500)]
    blocks = PermutationBlocks.from_groups(groups, 900, max_blocks, rng)
    weights = np.vstack([blocks.contrast_weights, blocks.draw_contrast_weights(200, rng)])
    weights = weights[:, blocks.block_indices[np.argsort(blocks.order)]]
    assert_array_equal(weights[0] > 0, np.arange(1400) >= 900)
    assert_allclose(np.where(weights > 0, weights, 0).sum(axis=1), 1)
    assert_allclose(weights.sum(axis=1), 0, atol=1e-12)
    is_swapped = (weights > 0) != (weights[0] > 0)
    assert is_swapped[:, (groups >= 180) & (groups < 200)].any()
    for group in np.unique(groups):
        assert (is_swapped[:, groups == group].T[0] == is_swapped[:, groups == group].T).all()


def test_pvalue_matches_exhaustive_group_permutations(rng):
    groups = np.repeat(np.arange(8), [1, 4, 2, 3, 4, 1, 3, 2])
    Z = rng.normal(size=(20, 2))
    splits = (np.isin(groups, x_groups) for x_groups in itertools.combinations(range(8), 4))
    null = np.array([reference.compute_squared_energy(Z[x_mask], Z[~x_mask]) for x_mask in splits])
    test = run_test(EnergyTest, Z[:10], Z[10:], groups, n_resamples=9999)
    assert test.pvalue_ == pytest.approx(np.mean(null >= null[0] - 1e-12), abs=0.015)
    assert_array_equal(np.unique(test.null_distribution_.round(9)), np.unique(null.round(9)))


@parametrize_tests
@pytest.mark.parametrize("paired", [False, True])
def test_level_holds_with_subject_groups(estimator_class, paired, rng):
    def is_rejected(seed):
        visits = np.arange(40).repeat(rng.integers(1, 12, 40))
        subjects = visits % 20 if paired else visits
        rows = rng.normal(size=(2, 40, 2))
        rows = rows[0, subjects] + rows[1, visits] + rng.normal(size=(len(visits), 2))
        X, Y = rows[visits < 20], rows[visits >= 20]
        return run_test(
            estimator_class, X, Y, subjects, n_resamples=19, alpha=0.2, random_state=seed
        ).reject_

    low, high = binom.interval(0.998, 120, 0.2)
    assert low <= sum(map(is_rejected, range(120))) <= high


@parametrize_tests
@pytest.mark.parametrize(
    "groups",
    [
        (np.arange(30).repeat(20), np.arange(30, 38).repeat(3)),
        (np.arange(30).repeat(2), np.arange(30, 38).repeat(np.arange(10, 18))),
        (np.arange(30).repeat(5), np.arange(30)),
    ],
)
def test_level_holds_with_unbalanced_group_sizes(estimator_class, groups, rng):
    def is_rejected(seed):
        X, Y = (rng.normal(size=(len(labels), 2)) for labels in groups)
        return run_test(
            estimator_class, X, Y, np.r_[groups], n_resamples=19, alpha=0.2, random_state=seed
        ).reject_

    low, high = binom.interval(0.998, 60, 0.2)
    assert low <= sum(map(is_rejected, range(60))) <= high


@parametrize_tests
@pytest.mark.parametrize("size", [9, 30])
def test_level_holds_for_short_autocorrelated_batch(estimator_class, size, rng):
    with warnings.catch_warnings(action="ignore"):
        n_rejections = sum(
            run_test(estimator_class, *np.split(make_ar1_series(2000, 0.9, rng), [-size])).reject_
            for _ in range(30)
        )
    assert n_rejections <= binom.ppf(0.99, 30, 0.1)


@parametrize_tests
def test_paired_groups_detect_within_subject_change(estimator_class, rng):
    X = rng.normal(size=(100, 2))
    Y = X + [0.15, 0] + 0.05 * rng.normal(size=X.shape)
    assert not run_test(estimator_class, X, Y).reject_
    assert run_test(estimator_class, X, Y, np.tile(np.arange(100), 2)).reject_


@parametrize_tests
def test_pvalue_is_independent_of_group_label_type(estimator_class, rng):
    X, Y = rng.normal(size=(2, 60, 2))
    days = np.arange(120) // 6
    dates = np.datetime64("2030-01-01") + days
    expected = run_test(estimator_class, X, Y, days).pvalue_
    for labels in (
        days.tolist(),
        days / 2,
        days.astype(str),
        dates,
        pd.Series(dates),
        list(zip(days, days, strict=True)),
    ):
        assert run_test(estimator_class, X, Y, labels).pvalue_ == expected


def test_groups_are_reordered_with_label_split(rng):
    Z, days = rng.normal(size=(120, 2)), np.arange(120) // 6
    y_mask = days % 2 == 1
    expected = run_test(EnergyTest, Z[~y_mask], Z[y_mask], np.r_[days[~y_mask], days[y_mask]])
    actual = run_test(EnergyTest, Z, y_mask, days, n_resamples=999)
    assert actual.statistic_ == pytest.approx(expected.statistic_)
    assert actual.pvalue_ == pytest.approx(expected.pvalue_, abs=0.15)
    with pytest.raises(ValueError, match="3 in X only, 3 in Y only and 0 in both"):
        run_test(EnergyTest, Z, y_mask, days % 6)


@parametrize_tests
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (np.arange(24) // 4, "too few groups to reject at alpha=0.05.* minimum p-value is 0.1"),
        (np.arange(24) % 4, "4 in both"),
        (np.zeros(24), "too few groups"),
        (np.arange(12), r"shape \(24,\)"),
        ("day", r"shape \(24,\)"),
        ([*range(23), None], "missing labels"),
        (np.r_[np.arange(23), np.nan], "missing labels"),
    ],
)
def test_invalid_groups_raise(estimator_class, groups, message, rng):
    with pytest.raises(ValueError, match=message):
        run_test(estimator_class, *rng.normal(size=(2, 12, 2)), groups)


@parametrize_tests
@pytest.mark.parametrize("correlation", [0.5, 0.9])
def test_autocorrelated_rows_are_permuted_in_blocks(estimator_class, correlation, rng):
    def is_rejected(shift):
        X, Y = np.split(make_ar1_series(1000, correlation, rng), 2)
        with pytest.warns(UserWarning, match="blocks of .* shuffle them"):
            return run_test(estimator_class, X, Y + shift).reject_

    assert sum(is_rejected(0) for _ in range(40)) <= binom.ppf(0.99, 40, 0.1)
    assert is_rejected(6)


@parametrize_tests
def test_block_count_allows_rejection_at_small_alpha(estimator_class, rng):
    X, Y = np.split(make_ar1_series(600, 0.95, rng), 2)
    with pytest.warns(UserWarning, match="blocks"):
        assert run_test(estimator_class, X, Y + 50, alpha=0.002, n_resamples=4999).reject_


def test_autocorrelation_is_detected_in_wide_sparse_input(rng):
    rows = sparse.random_array((60, 5000), density=0.01, rng=rng).tocsr()[np.arange(600) // 10]
    with pytest.warns(UserWarning, match="blocks"):
        run_test(EnergyTest, rows[:300], rows[300:])


@parametrize_tests
def test_singleton_groups_restore_power_for_rows_sorted_by_level(estimator_class, rng):
    X, Y = np.sort(rng.normal(size=(2, 300, 1)) + np.reshape([0, 0.4], (2, 1, 1)), axis=1).round()
    with pytest.warns(UserWarning, match="only sorted"):
        assert not run_test(estimator_class, X, Y).reject_
    assert run_test(estimator_class, X, Y, np.arange(600)).reject_


@parametrize_tests
@pytest.mark.parametrize(
    "transform_key",
    [np.positive, np.negative, np.exp, lambda key: key.round(1)],
    ids=["ascending", "descending", "skewed", "ties"],
)
def test_shift_is_detected_in_sorted_rows(estimator_class, transform_key, rng):
    def draw_sample(shift):
        key = np.sort(rng.normal(shift, size=500))
        return np.c_[transform_key(key), key + rng.normal(size=500), rng.normal(size=500)]

    with warnings.catch_warnings(action="error"):
        assert run_test(estimator_class, draw_sample(0), draw_sample(0.5)).reject_


@parametrize_tests
@pytest.mark.parametrize("kind", ["clock", "arrivals", "subjects", "autocorrelated column"])
def test_monotone_column_of_dependent_rows_keeps_blocks(estimator_class, kind, rng):
    def draw_sample():
        keys = {
            "clock": np.geomspace(1, 1000, 500),
            "arrivals": rng.exponential(size=500).cumsum(),
            "subjects": np.sort(rng.normal(size=100)).repeat(5),
            "autocorrelated column": np.sort(rng.normal(size=500)),
        }
        noise = rng.normal(size=500)
        return np.c_[keys[kind], noise.cumsum() if kind == "autocorrelated column" else noise]

    with pytest.warns(UserWarning, match="permutes blocks"):
        run_test(estimator_class, draw_sample(), draw_sample())


@parametrize_tests
def test_change_point_is_drift_not_autocorrelation(estimator_class, rng):
    X, Y = rng.normal(size=(2, 500, 3))
    Y[-100:, 0] += 3
    with warnings.catch_warnings(action="error"):
        assert run_test(estimator_class, X, Y).pvalue_ == 0.01


def test_autocorrelation_is_rarely_detected_in_independent_rows(rng):
    def draw_sample():
        return np.c_[rng.standard_cauchy((200, 5)), rng.random((200, 50)) < 0.02, np.full(200, 0.1)]

    assert (
        sum(estimate_correlation_length(draw_sample(), draw_sample()) > 0 for _ in range(200)) <= 1
    )


def test_max_t_pvalues_are_monotonic_in_statistic(monkeypatch):
    """Check the Westfall-Young step-down on a worked example: nine resamples, three statistics."""
    null = np.zeros((9, 3))
    null[:4, 0] = 5  # four resamples exceed the largest statistic
    null[4, 1] = 5  # so does a fifth, the only one that counts for the second largest
    null[2:, 2] = 1.5  # seven exceed the smallest
    monkeypatch.setattr(_permutation, "draw_permutation_null", lambda *_: null)
    statistics = [lambda _, value=value: np.array([[value]]) for value in (3.0, 2.0, 1.0)]
    pvalues = MaxTTest(statistics).compute_pvalues(
        SimpleNamespace(contrast_weights=np.ones(2)), 9, None, None
    )
    assert_allclose(pvalues, [0.6, 0.6, 0.8])
