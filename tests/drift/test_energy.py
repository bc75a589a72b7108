import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import reference
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import binom
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from skdtm import EnergyTest, energy_distance
from skdtm.drift import _energy, _energy_statistic, _permutation
from skdtm.plotting import NullDistributionDisplay

KERNELS = ["energy", "rational", "gaussian"]


def run_test(X, Y, **params):
    return EnergyTest(**{"n_resamples": 99, "random_state": 0} | params).fit(X, Y)


def collect_outputs(test, Z):
    return np.concatenate([[test.statistic_], test.null_distribution_, test.witness(Z)])


@pytest.fixture(params=["exact", "nystroem"])
def approximation(request, monkeypatch):
    """Select the statistic, with limits low enough that small samples use blocks and landmarks."""
    monkeypatch.setattr(_energy, "MAX_BLOCKS", 64)
    monkeypatch.setattr(_permutation, "_MIN_BLOCKS", 8)
    if request.param == "nystroem":
        monkeypatch.setattr(_energy, "MAX_EXACT_SAMPLES", 0)
        monkeypatch.setattr(_energy, "N_LANDMARKS", 48)
        monkeypatch.setattr(_energy_statistic, "_ROWS_PER_TASK", 101)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("sizes", [(1, 2), (30, 41), (700, 601), (1300, 7)])
def test_statistic_equals_squared_energy_distance(kernel, sizes, rng):
    X, Y = (5 * rng.normal(size=(n, 3)) for n in sizes)
    params = {"kernel": kernel, "exponent": 0.3, "bandwidth": 4}
    assert run_test(X, Y, **params).statistic_ == pytest.approx(
        reference.compute_squared_energy(X, Y, **params)
    )


def test_default_bandwidth_matches_energy_distance(rng):
    X, Y = rng.normal(size=(2, 40, 3))
    expected = energy_distance(X, Y, kernel="gaussian", squared=True)
    assert run_test(X, Y, kernel="gaussian").statistic_ == pytest.approx(expected)


def test_pvalue_matches_exhaustive_permutations_with_ties():
    Z = np.c_[[0, 0.1, 0.1, 0.3, 0.2, 0.3, 0.3, 0.7]]
    null = np.array(
        [
            reference.compute_squared_energy(Z[list(rows)], np.delete(Z, rows, axis=0))
            for rows in itertools.combinations(range(8), 4)
        ]
    )
    test = run_test(Z[:4], Z[4:], n_resamples=9999)
    assert test.pvalue_ == pytest.approx(np.mean(null >= null[0] - 1e-12), abs=0.012)
    assert_array_equal(np.unique(test.null_distribution_.round(9)), np.unique(null.round(9)))


def test_block_permutation_null_matches_row_permutation_null(monkeypatch, rng):
    X, Y = rng.normal(size=(500, 5)), rng.normal(size=(301, 5))
    unblocked = run_test(X, Y, n_resamples=999).null_distribution_
    monkeypatch.setattr(_energy, "MAX_BLOCKS", 256)
    blocked = run_test(X, Y, n_resamples=999).null_distribution_
    assert_allclose(*np.quantile([blocked, unblocked], [0.5, 0.95], axis=1).T, rtol=0.1)


@pytest.mark.parametrize("kernel", KERNELS)
def test_nystroem_is_exact_for_few_unique_rows(kernel, rng):
    X, Y = rng.integers(4, size=(2, 6000, 3))
    expected = energy_distance(X, Y, kernel=kernel, squared=True)
    assert run_test(X, Y, kernel=kernel).statistic_ == pytest.approx(expected)


def test_nystroem_approximates_statistic_of_shift(rng):
    X, Y = rng.normal(size=(6000, 5)), rng.normal(0.1, size=(4500, 5))
    assert 0.95 < run_test(X, Y).statistic_ / energy_distance(X, Y, squared=True) < 1


@pytest.mark.parametrize("seed", range(3))
def test_nystroem_detects_small_distant_cluster(seed):
    X, Y = np.random.default_rng(seed).normal(size=(2, 5001, 3))
    Y[:8, 0] = -9999
    test = run_test(X, Y, random_state=seed)
    assert test.reject_
    assert test.statistic_ == pytest.approx(energy_distance(X, Y, squared=True), rel=0.02)


def test_effect_size_removes_null_bias(rng):
    unchanged = [run_test(*rng.normal(size=(2, 50, 5))) for _ in range(20)]
    shifted = run_test(rng.normal(size=(2000, 5)), rng.normal([0.5, 0, 0, 0, 0], size=(2000, 5)))
    assert np.mean([test.statistic_ for test in unchanged]) > shifted.statistic_
    assert np.mean([test.size_ for test in unchanged]) < shifted.size_ / 3
    assert shifted.size_ == pytest.approx(shifted.statistic_, rel=0.1)


@pytest.mark.parametrize("sizes", [(70, 61), (5, 150)])
def test_rejection_rate_matches_alpha(sizes, approximation, rng):
    def draw_sample(n):
        return np.c_[rng.standard_t(2, n), rng.integers(2, size=n), np.ones(n)]

    tests = (
        run_test(*map(draw_sample, sizes), n_resamples=19, alpha=0.2, random_state=i)
        for i in range(150)
    )
    low, high = binom.interval(0.998, 150, 0.2)
    assert low <= sum(test.reject_ for test in tests) <= high


@pytest.mark.parametrize("kernel", KERNELS)
def test_pvalue_is_one_for_equal_and_minimal_for_different_samples(kernel, approximation, rng):
    X = rng.normal(size=(150, 2))
    for sample in (X, X.round(), np.ones((9, 2)), np.zeros((9, 2))):
        test = run_test(sample, rng.permutation(sample), kernel=kernel)
        assert (test.statistic_, test.pvalue_, test.reject_) == (0, 1, False)
        assert_allclose(test.witness(X), 0, atol=1e-7)
    for other in (X + 1, 2 * X):
        test = run_test(X, other, kernel=kernel)
        assert (test.pvalue_, test.reject_) == (0.01, True)
        assert test.critical_value_ == pytest.approx(np.sort(test.null_distribution_)[-5])


def test_witness_equals_difference_of_mean_distances(rng):
    X, Y, Z = (rng.normal(size=(n, 2)) for n in (400, 300, 20))
    expected = cdist(Z, X).mean(axis=1) - cdist(Z, Y).mean(axis=1)
    assert np.ptp(run_test(X, Y).witness(Z) - expected) < 1e-12


@pytest.mark.parametrize("kernel", KERNELS)
def test_witness_is_positive_where_y_is_denser(kernel, approximation, rng):
    X, Y = rng.normal(size=(2, 400, 2))
    assert_array_equal(
        run_test(X, 2 * Y, kernel=kernel).witness([[0, 0], [4, 4]]) > 0, [False, True]
    )
    assert_array_equal(
        run_test(2 * Y, X, kernel=kernel).witness([[0, 0], [4, 4]]) > 0, [True, False]
    )
    Y[:60] += 9
    scores = run_test(X, Y, kernel=kernel).witness(Y)
    assert scores[:60].min() > max(0, scores[60:].max())
    assert np.mean(scores[60:] > 0) < 0.02


@pytest.mark.parametrize(
    "container",
    [
        np.ndarray.tolist,
        np.uint8,
        np.float32,
        sparse.csr_matrix,
        sparse.coo_array,
        pd.DataFrame,
        pl.DataFrame,
        lambda X: np.broadcast_to(X, X.shape),  # read-only
    ],
)
def test_results_are_independent_of_container(container, approximation, rng):
    X, Y = rng.integers(250, size=(2, 70, 40)) * (rng.random((2, 70, 40)) < 0.04)
    expected = collect_outputs(run_test(1.0 * X, 1.0 * Y), Y)
    assert_allclose(
        collect_outputs(run_test(container(X), container(Y)), container(Y)), expected, atol=1e-8
    )
    assert_allclose(collect_outputs(run_test(X, container(Y)), Y), expected, atol=1e-8)


@pytest.mark.parametrize("factor", [1e-170, 1e160])
def test_results_are_scale_equivariant_and_translation_invariant(factor, approximation, rng):
    X, Y = rng.normal(size=(2, 70, 3))
    expected = collect_outputs(run_test(X, Y), Y)
    assert_allclose(
        collect_outputs(run_test(X * factor, Y * factor), Y * factor) / factor, expected, atol=1e-9
    )
    assert_allclose(collect_outputs(run_test(X + 1.7e9, Y + 1.7e9), Y + 1.7e9), expected, atol=1e-5)
    assert (
        run_test(X * factor, Y * factor, exponent=0.99).pvalue_
        == run_test(X, Y, exponent=0.99).pvalue_
    )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("outlier_value", [1e6, 1e10, 1e14, 1e20, 1e300])
def test_extreme_outlier_does_not_mask_shift(outlier_value, kernel, approximation, rng):
    X, Y = rng.normal(size=(2, 100, 2))
    X[0, 0] = outlier_value
    try:
        outcome = run_test(X, Y + 1, kernel=kernel).pvalue_
    except ValueError as error:
        outcome = "raised" if outlier_value > 1e6 and "sentinel" in str(error) else error
    assert outcome in (0.01, "raised")


def test_pipeline_scales_both_samples_given_labels(rng):
    Z, month = rng.normal(size=(60, 2)) * [1, 99], np.tile(["2030-02", "2030-01"], 30)
    pipeline = make_pipeline(StandardScaler(), EnergyTest(n_resamples=99, random_state=0))
    expected = run_test(scale(Z)[1::2], scale(Z)[::2])
    assert_allclose(collect_outputs(pipeline.fit(Z, month)[-1], Z), collect_outputs(expected, Z))


def test_results_are_unchanged_by_n_jobs_pickling_and_mutation(approximation, rng):
    X, Y = rng.normal(size=(2, 300, 2))
    Z, test = Y.copy(), run_test(X, Y, n_resamples=600, kernel="gaussian")
    expected = collect_outputs(test, Z)
    assert_array_equal(collect_outputs(clone(test).set_params(n_jobs=2).fit(X, Y), Z), expected)
    X[:] = Y[:] = 0
    with pytest.raises(ValueError, match="columns"):
        test.set_params(kernel="energy").fit(np.eye(3), Y)
    serialized = pickle.dumps(test)
    assert b"skdtm._" not in serialized
    assert_array_equal(collect_outputs(pickle.loads(serialized), Z), expected)


def test_display_marks_statistic(rng):
    test = run_test(*rng.normal(size=(2, 30, 2)))
    ax = NullDistributionDisplay.from_estimator(test, ax=Figure().add_subplot()).ax_
    assert ax.lines[-1].get_xdata()[0] == test.statistic_


FRAME = pd.DataFrame({"a": [0.0, 1, 2], "b": [5.0, 3, 4]})
INVALID_CALLS = {
    r"same order. Use Y\[X.columns\]": lambda: run_test(FRAME, FRAME[["b", "a"]]),
    r"Only one of them has \['b', 'c'\]": lambda: run_test(
        FRAME, pl.DataFrame({"a": [1], "c": [2]})
    ),
    r"same order as they were in fit": lambda: run_test(FRAME, FRAME).witness(FRAME[["b", "a"]]),
    r"X has 2 columns and Y has 3": lambda: run_test(FRAME, np.eye(3)),
    r"Y contains NaN": lambda: run_test(FRAME, FRAME.shift()),
    r"Column 'b' of Y": lambda: run_test(FRAME, FRAME.assign(b="Oslo")),
    r"3 values of 3 class": lambda: run_test(FRAME, [1, 2, 3]),
    r"2 values of 2 class": lambda: run_test(FRAME, [1, 2]),
    r"none missing": lambda: run_test(FRAME, [1, 1, np.nan]),
    r"each of its 3 sample": lambda: run_test(FRAME, ["a", "a", None]),
    r"second sample or labels": lambda: run_test(FRAME[["a"]], [0, 1, 1]),
    r"range of Z exceeds float64": lambda: run_test(FRAME, FRAME).witness(1e200 * FRAME),
    r"past the limit": lambda: run_test(FRAME, FRAME, n_resamples=10**10),
    r"alpha == 1": lambda: run_test(FRAME, FRAME, alpha=1),
    r"kernel must be one of": lambda: run_test(FRAME, FRAME, kernel="rbf"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


def test_witness_raises_before_fit():
    with pytest.raises(NotFittedError):
        EnergyTest().witness(FRAME)


@pytest.mark.parametrize("container", [np.asarray, list, pd.Series])
def test_1d_input_is_one_feature(container, rng):
    for x, y in (rng.normal(size=(2, 40)), rng.integers(2, size=(2, 40))):
        actual = EnergyTest(random_state=0).fit(container(x), container(y))
        expected = EnergyTest(random_state=0).fit(x[:, None], y[:, None])
        assert (actual.pvalue_, actual.statistic_) == (expected.pvalue_, expected.statistic_)
        assert_allclose(actual.witness(container(y)), expected.witness(y[:, None]))
