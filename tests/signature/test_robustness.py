"""Outliers, repeated rows, labels and effect sizes in the signature test."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.data import apply_random_isometry
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import binom, wasserstein_distance
from sklearn.exceptions import NotFittedError
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import DTMSignatureTest, signature_distance


def run_test(X, Y, **params):
    return DTMSignatureTest(**{"n_resamples": 39, "random_state": 0} | params).fit(X, Y)


def assert_same_result(actual, expected):
    assert actual.statistic_ == pytest.approx(expected.statistic_)
    assert_allclose(actual.null_distribution_, expected.null_distribution_, rtol=1e-4)


@pytest.mark.parametrize("dispersion", [0, 1e-3, 100])
@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_distant_outliers_do_not_change_result(dispersion, metric, rng):
    X, Y = rng.random((2, 200, 2))
    samples = [X, np.vstack([Y, 50 + dispersion * rng.normal(size=(4, 2))])]
    if metric == "precomputed":
        samples = [cdist(Z, Z) for Z in samples]
    test = run_test(*samples, metric=metric)
    assert test.n_outliers_ == (0, 4)
    assert_same_result(test, run_test(X, Y))


def test_trim_false_keeps_outliers(rng):
    X, Y = rng.random((2, 200, 2))
    X[0] = 100
    trimmed, untrimmed = (run_test(X, 1.25 * Y, trim=trim) for trim in (True, False))
    assert (trimmed.reject_, trimmed.n_outliers_) == (True, (1, 0))
    assert trimmed.statistic_ == pytest.approx(wasserstein_distance(*trimmed.signatures_))
    assert trimmed.statistic_ == pytest.approx(signature_distance(X[1:], 1.25 * Y))
    assert (untrimmed.reject_, untrimmed.n_outliers_) == (False, (0, 0))
    assert untrimmed.statistic_ == pytest.approx(signature_distance(X, 1.25 * Y))
    with pytest.raises(TypeError, match="trim must be"):
        run_test(X, Y, trim="no")


def test_subsample_method_removes_no_rows(rng):
    X = np.repeat(rng.random((100, 2)), 2, axis=0)
    X[:2] = 100
    test = run_test(X, X, method="subsample")
    assert (test.n_outliers_, test.n_duplicates_, len(test.signatures_[0])) == ((0, 0), (0, 0), 200)


def test_null_is_wider_if_both_samples_are_trimmed(rng):
    X, Y = rng.random((2, 196, 2))
    test = run_test(*(np.vstack([Z, np.full((4, 2), 50)]) for Z in (X, Y)))
    expected = run_test(X, Y)
    assert test.statistic_ == pytest.approx(expected.statistic_)
    assert_allclose(test.null_distribution_, (1 + 4 * 4 / 200) * expected.null_distribution_)


def test_samples_of_different_scales_are_trimmed_alike(rng):
    X = rng.standard_t(3, (500, 2))
    test = run_test(X, 3 * X, n_resamples=19)
    assert test.n_outliers_[0] == test.n_outliers_[1] > 0
    low, high = test.confidence_interval()
    assert low < 2 * (3 - 1) / (3 + 1) < high


def test_outliers_of_much_larger_sample_are_counted(rng):
    X = rng.random((5000, 2))
    X[:100] = 100 + 100 * X[:100]
    assert run_test(X, rng.random((40, 2)), n_resamples=9).n_outliers_ == (100, 0)


def test_cluster_near_detection_mass_is_trimmed_from_both_samples(rng):
    X, Y = rng.random((2, 400, 2))
    X[:16] = 50 + 0.01 * X[:16]
    Y[:24] = 50 + 0.01 * Y[:24]
    assert run_test(X, Y).n_outliers_ == (16, 24)


def test_small_connected_component_is_trimmed(rng):
    X, Y = (cdist(Z, Z) for Z in rng.random((2, 200, 2)))
    X[:4, 4:] = X[4:, :4] = np.inf
    assert run_test(X, Y, m=0.01, metric="precomputed").n_outliers_ == (4, 0)


def test_ties_up_to_round_off_are_not_outliers(rng):
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    polygon = apply_random_isometry(np.c_[np.cos(angles), np.sin(angles)], rng)
    assert run_test(polygon, polygon).n_outliers_ == (0, 0)


@pytest.mark.parametrize("counts", [[2], [3], [25], [1, 2, 3, 4, 5], [1, 1, 1, 3]])
@pytest.mark.parametrize("n_y", [60, 120])
def test_repeated_rows_count_once(counts, n_y, rng):
    X, Y = rng.random((60, 2)), rng.random((n_y, 2))
    repeated_x, repeated_y = (np.repeat(Z, np.resize(counts, len(Z)), axis=0) for Z in (X, Y))
    expected = run_test(X, Y, n_resamples=9)
    test = run_test(repeated_x, repeated_y, n_resamples=9)
    assert test.n_duplicates_ == (len(repeated_x) - 60, len(repeated_y) - n_y)
    assert_same_result(test, expected)
    assert_same_result(run_test(repeated_x, Y, n_resamples=9), expected)


@pytest.mark.parametrize("n_features", [2, 10])
def test_repeats_that_differ_by_float32_rounding_count_once(n_features, rng):
    X, Y = rng.random((2, 60, n_features))
    test = run_test(np.vstack([X, X.astype(np.float32)]), Y)
    assert test.n_duplicates_ == (60, 0)
    assert_same_result(test, run_test(X, Y))


def test_repeats_are_found_in_sparse_and_precomputed_input(rng):
    X, Y = rng.random((2, 60, 3))
    repeated = np.tile(np.vstack([X, [[30, 30, 30]]]), (3, 1))
    for test in (
        run_test(sparse.csr_array(repeated), Y),
        run_test(pairwise_distances(repeated), cdist(Y, Y), metric="precomputed"),
    ):
        assert (test.n_outliers_, test.n_duplicates_) == ((3, 0), (120, 0))
        assert_same_result(test, run_test(X, Y))


DISCRETE_DISTRIBUTIONS = {
    "rounded": (lambda n, rng: rng.normal(size=(n, 2)).round(1), 300),
    "zero-inflated": (lambda n, rng: rng.random((n, 2)) * (rng.random((n, 1)) < 0.5), 300),
    "few atoms": (lambda n, rng: np.sin(rng.integers(12, size=(n, 1)) * [1, 2]), 300),
    "many atoms": (lambda n, rng: np.sqrt(rng.integers(200, size=(n, 1))), 900),
}


@pytest.mark.parametrize("name", DISCRETE_DISTRIBUTIONS)
def test_duplicates_of_discrete_data_are_kept(name, rng):
    draw_sample, n_y = DISCRETE_DISTRIBUTIONS[name]
    X, Y = draw_sample(300, rng), apply_random_isometry(draw_sample(n_y, rng), rng)
    assert run_test(X, Y, n_resamples=1).n_duplicates_ == (0, 0)


def test_repeated_discrete_rows_count_once(rng):
    X, Y = rng.integers(5, size=(2, 100, 2))
    test = run_test(np.tile(X, (3, 1)), Y)
    assert test.n_duplicates_ == (200, 0)
    assert test.statistic_ == pytest.approx(run_test(X, Y).statistic_)


@pytest.mark.parametrize("method", ["split", "subsample"])
def test_labels_define_both_samples(method, rng):
    X = rng.normal(size=(90, 2))
    mask = rng.random(90) < 0.5
    expected = run_test(X[~mask], X[mask], method=method)
    names = np.where(mask, "b", "a")
    ordered = pd.Series(pd.Categorical(np.where(mask, "a", "b"), ["b", "a"], ordered=True))
    for labels in (mask, mask + 0.5, list(names), ordered, pd.DataFrame({"label": names})):
        assert_same_result(run_test(X, labels, method=method), expected)
    assert_same_result(run_test(cdist(X, X), mask, method=method, metric="precomputed"), expected)

    pipeline = make_pipeline(StandardScaler(), DTMSignatureTest(method=method, random_state=0))
    scaled = StandardScaler().fit_transform(X)
    expected = run_test(scaled[~mask], scaled[mask], method=method, n_resamples=999)
    assert_same_result(pipeline.fit(X, mask)[-1], expected)


def test_invalid_labels_raise(rng):
    X = rng.normal(size=(60, 2))
    with pytest.raises(ValueError, match="60 values of 3 class"):
        run_test(X, np.arange(60) % 3)
    with pytest.raises(ValueError, match="59 values of 2 class"):
        run_test(X, np.arange(59) % 2)
    with pytest.raises(ValueError, match="second class of Y has 2 sample"):
        run_test(X, np.arange(60) < 2)
    assert_same_result(run_test(X, X[:, 0]), run_test(X, X[:, :1]))


def test_small_samples_have_power_and_keep_level(rng):
    def count_rejections(scale):
        pairs = rng.normal(size=(100, 2, 30, 2))
        return sum(run_test(X, scale * Y, random_state=i).reject_ for i, (X, Y) in enumerate(pairs))

    assert count_rejections(1) <= binom.ppf(0.99, 100, 0.05)
    assert count_rejections(1.3) >= binom.ppf(0.01, 100, 0.2)


@pytest.mark.parametrize("method", ["split", "subsample"])
def test_results_by_mass_follow_order_of_m(method, rng):
    X, Y = rng.random((2, 100, 2))
    masses = [0.25, 0.02, 0.1, 0.25]
    test = run_test(X, 1.1 * Y, m=masses, method=method, n_resamples=199)
    singles = [run_test(X, 1.1 * Y, m=m, method=method, n_resamples=199) for m in masses]
    assert_array_equal(test.masses_, masses)
    assert test.pvalue_ == test.pvalues_.min() == test.pvalues_[masses.index(test.mass_)]
    assert test.statistic_ == test.statistics_[masses.index(test.mass_)]
    if method == "split":  # whose resamples do not depend on the masses
        assert_allclose(test.statistics_, [single.statistic_ for single in singles])
        unadjusted = np.array([single.pvalue_ for single in singles])
        assert (test.pvalues_ >= unadjusted).all()
        assert (test.pvalues_ > unadjusted).any()


@pytest.mark.parametrize("scale", [1, 1.5])
def test_effect_size_estimates_relative_scale_difference(scale, rng):
    pairs = rng.random((30, 2, 100, 2))
    tests = [run_test(X, scale * Y, random_state=i) for i, (X, Y) in enumerate(pairs)]
    expected = 2 * (scale - 1) / (scale + 1)
    assert np.mean([test.effect_size_ for test in tests]) == pytest.approx(expected, abs=0.025)

    lows, highs = np.transpose([test.confidence_interval() for test in tests])
    assert np.sum((lows > expected) | (highs < expected)) <= binom.ppf(0.99, 30, 0.05)
    assert np.mean(highs - lows) < 0.4
    assert_array_equal(lows > 0, [test.reject_ for test in tests])


@pytest.mark.parametrize("method", ["split", "subsample"])
def test_effect_size_is_independent_of_units(method, rng):
    X, Y = rng.random((2, 200, 2))
    test = run_test(X, 3 * Y, method=method)
    assert test.effect_size_ == pytest.approx(1, abs=0.25)
    for unit in (1e-170, 1e160):
        scaled = run_test(unit * X, unit * 3 * Y, method=method)
        assert scaled.effect_size_ == pytest.approx(test.effect_size_)
        assert_allclose(scaled.confidence_interval(), test.confidence_interval(), rtol=1e-4)


def test_confidence_interval_handles_edge_cases(rng):
    X, Y = rng.random((2, 50, 2))
    test = run_test(X, 2 * Y, n_resamples=9)
    assert test.confidence_interval() == (0, 2)
    assert 0 < test.confidence_interval(0.9)[0] < test.confidence_interval(0.5)[0]
    constant = run_test(np.ones((20, 2)), np.ones((20, 2)))
    assert (constant.effect_size_, constant.confidence_interval()) == (0, (0, 0))
    with pytest.raises(ValueError, match="confidence_level == 95"):
        test.confidence_interval(95)
    with pytest.raises(NotFittedError):
        DTMSignatureTest().confidence_interval()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(("method", "factor"), [("split", 1), ("subsample", None)])
def test_model_of_format_4_has_effect_size(method, factor):
    with zipfile.ZipFile(Path(__file__).parents[1] / "serialization/data/format_4.zip") as archive:
        test = pickle.loads(pickle.loads(archive.read(f"test, {method}"))[0])
    factor = factor or np.sqrt(int(len(test.signatures_[0]) ** 0.4))
    upper_bound = (test.statistic_ + test.null_distribution_.max()) / np.mean(test.signatures_)
    assert test.confidence_interval()[1] == pytest.approx(min(2, upper_bound / factor))
    assert (test.n_outliers_, list(test.pvalues_)) == ((0, 0), [test.pvalue_])
