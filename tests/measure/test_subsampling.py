"""Tests of `max_samples`, which draws one sample from each of many compact strata."""

import numpy as np
import pytest
from helpers import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from skdtm import DTMOutlierScorer, DTMTransformer
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.subsampling import subsample_by_cell, subsample_measure
from skdtm._utils.parallel import SERIAL


def fit_subsampled(X, size=100, weights=None, **params):
    return DTMTransformer(0.2, max_samples=size, **params).fit(X, sample_weight=weights)


def find_sorted_indices(X, points):
    return np.sort(cdist(points, X).argmin(axis=1))


@pytest.mark.parametrize(("size", "expected"), [(1, 1), (77, 77), (0.1, 50), (499, 499)])
def test_transform_equals_exact_dtm_of_subsample(size, expected, rng):
    X = rng.normal(size=(500, 3))
    model = fit_subsampled(X, size)
    assert len(np.unique(model.points_, axis=0)) == expected
    assert np.isin(model.points_, X).all()
    assert model.weights_.sum() == pytest.approx(500)
    assert_allclose(model.transform(X[:9])[:, 0], reference.compute_dtm(model.points_, X[:9], 0.2))


@pytest.mark.parametrize("size", [None, 1.0, 500, 10**6])
def test_transform_is_exact_when_max_samples_covers_all_samples(size, rng):
    X = rng.normal(size=(500, 3))
    assert_allclose(
        fit_subsampled(X, size).transform(X[:9])[:, 0], reference.compute_dtm(X, X[:9], 0.2)
    )


@pytest.mark.parametrize("estimator_class", [DTMTransformer, DTMOutlierScorer])
def test_subsample_has_one_sample_per_stratum(estimator_class, rng):
    corners = np.array([(x, y) for x in range(8) for y in range(2)]) * [100.0, 30]
    X = rng.normal(corners.repeat(16, axis=0))
    model = estimator_class(0.2, max_samples=16, random_state=0).fit(X)
    assert_array_equal(find_sorted_indices(corners, model.points_), np.arange(16))


def test_stratified_error_is_below_half_of_uniform_sampling_error(rng):
    X = rng.normal(size=(6000, 3)) @ rng.normal(size=(3, 12))
    exact = DTMTransformer(0.2).fit(X).transform(X[:200])
    stratified_errors, uniform_errors = [], []
    for seed in range(5):
        stratified_errors.append(
            fit_subsampled(X, 500, random_state=seed).transform(X[:200]) / exact - 1
        )
        uniform_errors.append(
            fit_subsampled(rng.choice(X, 500), None).transform(X[:200]) / exact - 1
        )
    assert np.median(np.abs(stratified_errors)) < 0.5 * np.median(np.abs(uniform_errors))
    assert abs(np.mean(stratified_errors)) < 0.005


def test_subsample_keeps_high_weights_and_skips_zero_weights(rng):
    X, weights = rng.normal(size=(900, 2)), np.r_[1000, 15, np.zeros(98), np.ones(800)]
    model = fit_subsampled(X, 82, weights)
    weight_by_index = dict(zip(cdist(model.points_, X).argmin(axis=1), model.weights_, strict=True))
    assert (weight_by_index.pop(0), weight_by_index.pop(1)) == (1000, 15)
    assert min(weight_by_index) >= 100
    assert_allclose(list(weight_by_index.values()), np.full(80, 10))


@pytest.mark.parametrize("n_features", [2, 8, 40])
@pytest.mark.parametrize("size", [20, 700])
def test_subsample_is_invariant_to_permutation_and_scaling(n_features, size, rng):
    X, counts = rng.normal(size=(1500, n_features)), rng.integers(1, 4, 1500)
    expected = find_sorted_indices(X, fit_subsampled(X, size, counts).points_)
    shuffled = rng.permutation(X.repeat(counts, axis=0))
    assert_array_equal(find_sorted_indices(X, fit_subsampled(shuffled, size).points_), expected)
    assert_array_equal(
        find_sorted_indices(X[:, ::-1], fit_subsampled(X[:, ::-1], size, counts).points_), expected
    )
    assert_array_equal(
        find_sorted_indices(X, fit_subsampled(X * 1e-90, size, counts / 7).points_ * 1e90), expected
    )


def test_random_state_determines_subsample(rng):
    X = rng.normal(size=(500, 3))
    assert_array_equal(fit_subsampled(X).points_, fit_subsampled(X).points_)
    assert not np.array_equal(fit_subsampled(X).points_, fit_subsampled(X, random_state=1).points_)


def test_subsample_approximates_dtm_for_other_inputs_and_metrics(rng):
    X = rng.random((1200, 200)) * (rng.random((1200, 200)) < 0.3)
    low_dimensional = X[:, :6] + 0.1
    cases = [
        (sparse.csr_array(X), "euclidean"),
        (X, "cosine"),
        (low_dimensional, "canberra"),
        (np.where(low_dimensional > 1, np.nan, low_dimensional), "nan_euclidean"),
        (cdist(low_dimensional, low_dimensional), "precomputed"),
        (np.vstack([low_dimensional, np.full(6, 1e200)]), "euclidean"),
    ]
    for data, metric in cases:
        model = fit_subsampled(data, 400, metric=metric)
        assert np.count_nonzero(model.weights_) == 400
        exact = fit_subsampled(data, None, metric=metric).transform(data[:30])
        assert np.median(np.abs(model.transform(data[:30]) / exact - 1)) < 0.05


@pytest.mark.parametrize("size", [0, -1, 1.5, "all"])
def test_invalid_max_samples_raises(size):
    with pytest.raises((ValueError, TypeError), match="max_samples"):
        fit_subsampled(np.eye(3), size)


def make_distant_clusters(rng, n_features, cluster_size=1000, n_outliers=0):
    """Return 5 clusters, which each have the mass 0.2, and outliers between them."""
    centers = 1000 * rng.normal(size=(5, n_features))
    outliers = 1000 * rng.normal(size=(n_outliers, n_features))
    return np.vstack([rng.normal(centers.repeat(cluster_size, axis=0)), outliers])


@pytest.mark.parametrize("n_outliers", [0, 2, 40])
@pytest.mark.parametrize("n_features", [1, 2, 30])
def test_error_is_small_on_distant_clusters_of_mass_m(n_features, n_outliers, rng):
    X = make_distant_clusters(rng, n_features, n_outliers=n_outliers)
    model = fit_subsampled(X, 1024)
    errors = np.abs(model.transform(X[::50])[:, 0] / reference.compute_dtm(X, X[::50], 0.2) - 1)
    assert len(model.points_) == 1024
    assert np.quantile(errors, 0.99) < 0.025


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "canberra", "precomputed"])
def test_each_distant_cluster_keeps_its_weight(metric, rng):
    X = make_distant_clusters(rng, 6, cluster_size=150)
    weights = rng.integers(4, size=750) * rng.uniform(1, 2, 750)
    model = fit_subsampled(
        cdist(X, X) if metric == "precomputed" else X, 203, weights, metric=metric
    )
    indices = np.arange(750) if metric == "precomputed" else cdist(model.points_, X).argmin(axis=1)
    assert np.count_nonzero(model.weights_) == 203
    assert_allclose(np.bincount(indices // 150, model.weights_), weights.reshape(5, -1).sum(axis=1))


def test_subsample_of_distant_clusters_is_invariant_to_row_order(rng):
    X = make_distant_clusters(rng, 3, cluster_size=150, n_outliers=30)
    assert_array_equal(
        fit_subsampled(rng.permutation(X), 203).points_, fit_subsampled(X, 203).points_
    )


def test_leave_one_out_excludes_whole_weight_of_sampled_point(rng):
    X = rng.normal(size=(500, 3))
    model = fit_subsampled(X, leave_one_out=True)
    expected = reference.compute_dtm(model.points_, X, 0.2, leave_out=True)
    assert_allclose(model.transform(X)[:, 0], expected)


def test_subsample_by_cell_keeps_weights_of_equally_distant_clusters(rng):
    centers = 100 * np.r_[np.eye(3), -np.eye(3)]
    X = np.r_[rng.normal(centers.repeat(120, axis=0)), rng.normal(size=(9280, 3))]
    measure = EmpiricalMeasure(X, np.ones(len(X)))
    cells = subsample_measure(measure, 80, np.random.RandomState(0))
    subsample = subsample_by_cell(measure, 2000, cells, SERIAL)
    assert len(subsample.weights) == 2000
    # A draw weighs 5, and the standard deviation of a simple random sample would be 22.
    assert_allclose((cdist(centers, subsample.points) < 10) @ subsample.weights, 120, atol=10)
