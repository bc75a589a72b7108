"""Compression of data whose clusters differ in size, dispersion and distance."""

import numpy as np
import pytest
from helpers import reference
from helpers.data import make_imbalanced_mixture
from helpers.estimators import compute_kmeans_error
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from skdtm import MeasureCompressor, energy_distance
from skdtm._energy.weighted_sample import WeightedSample
from skdtm.compression._sampling import Strata, draw_stratified_subsample


def make_compressor(n_clusters, **params):
    return MeasureCompressor(n_clusters, random_state=0, **params)


@pytest.mark.parametrize("n_batches", [1, 3])
@pytest.mark.parametrize("seed", range(12))
def test_error_does_not_exceed_weighted_kmeans(seed, n_batches):
    rng = np.random.default_rng(seed)
    X, n_clusters = make_imbalanced_mixture(rng, 400), int(rng.choice([2, 3, 5, 8, 20]))
    model = make_compressor(n_clusters)
    for batch in np.array_split(X[np.argsort(np.abs(X).sum(axis=1))], n_batches):
        (model.fit if n_batches == 1 else model.partial_fit)(batch)
    assert -model.score(X) <= compute_kmeans_error(X, n_clusters)
    assert model.weights_.all()


@pytest.mark.parametrize("params", [{}, {"support": "rows"}, {"solver": "adam"}])
def test_small_distant_clusters_keep_their_mass(params, rng):
    X = rng.normal(size=(20_000, 3))
    X[:200] += 1000
    X[200:202] -= 1e7  # omitting these would add 0.35 to a D^2 of 0.17
    model = make_compressor(6, **params).fit(X)
    first_coordinates = model.cluster_centers_[:, 0]
    actual = [
        model.weights_[first_coordinates > 500].sum(),
        model.weights_[first_coordinates < -500].sum(),
    ]
    assert_allclose(actual, [1e-2, 1e-4], rtol=0.05)


def test_fit_distribution_keeps_low_weight_distant_component():
    dist = GaussianMixture(2, covariance_type="spherical")
    dist.weights_, dist.means_ = np.array([0.99, 0.01]), np.array([[0, 0], [1000, 0]])
    dist.covariances_ = np.ones(2)
    model = make_compressor(4, n_init=1).fit_distribution(dist)
    assert model.weights_ @ model.cluster_centers_[:, 0] == pytest.approx(10, rel=0.05)


def test_center_of_compact_cluster_is_accurate_at_cluster_scale(rng):
    X = np.r_[1e-3 * rng.normal(size=(300, 1)), 100 + rng.normal(size=(100, 1))]
    centers = np.sort(make_compressor(2).fit(X).cluster_centers_[:, 0])
    assert centers[0] == pytest.approx(np.median(X[:300]), abs=1e-4)


@pytest.mark.parametrize("weights", ["optimal", "uniform"])
@pytest.mark.parametrize("seed", range(4))
def test_result_is_never_worse_than_init(seed, weights):
    X = make_imbalanced_mixture(np.random.default_rng(seed), 300)
    kmeans = KMeans(6, random_state=0).fit(X)
    counts = np.bincount(kmeans.labels_) if weights == "optimal" else None
    model = make_compressor(6, weights=weights, init=kmeans.cluster_centers_).fit(X)
    assert -model.score(X) <= reference.compute_squared_energy(
        X, kmeans.cluster_centers_, None, counts
    )


def test_adam_converges_with_highly_skewed_weights(rng):
    X, weights = rng.normal(size=(6000, 5)), rng.lognormal(0, 5, 6000)
    model = make_compressor(20, solver="adam", max_iter=300).fit(X, sample_weight=weights)
    top_indices = np.argsort(weights)[-20:]
    baseline = energy_distance(X, X[top_indices], weights, weights[top_indices], squared=True)
    assert -model.score(X, sample_weight=weights) < baseline


@pytest.mark.parametrize("subsample_size", [64, 1000])
def test_subsample_preserves_mass_of_each_distant_cluster(subsample_size, rng):
    labels = np.repeat(range(4), [2500, 2496, 3, 1])
    X = rng.normal(size=(5000, 3)) + 1e6 * np.c_[[-1, 1, 0, 50]][labels]
    sample = WeightedSample.from_samples(X, rng.lognormal(0, 1, 5000))
    subsample = draw_stratified_subsample(sample, sample.fit_scaling(), subsample_size, rng)
    assert len(set(subsample.index)) == subsample_size
    masses = [
        np.bincount(labels[measure.index], measure.weights) for measure in (subsample, sample)
    ]
    assert_allclose(*masses)


def test_stratified_batches_are_unbiased(rng):
    sample = WeightedSample.from_samples(rng.normal(size=(20, 2)), rng.lognormal(0, 1, 20))
    strata, totals = Strata(sample, sample.fit_scaling(), 5), np.zeros(20)
    for _ in range(4000):
        batch = strata.draw_sample(rng)
        totals[batch.index] += batch.weights / 4000
    assert_allclose(totals[sample.index], sample.weights, atol=0.008)


def test_partial_fit_keeps_distant_samples_from_any_batch(rng):
    X, model = rng.normal(size=(12_000, 2)), make_compressor(5)
    X[0], X[-2:] = -1e7, X[-2:] + 1e6
    for batch in np.split(X, [4000, 8000, 11_998]):
        model.partial_fit(batch)
    assert model.weights_ @ model.cluster_centers_ == pytest.approx(X.mean(axis=0), rel=0.01)


@pytest.mark.parametrize("n_sentinels", [1, 5000])
def test_partial_fit_resumes_after_rejected_batch(n_sentinels, rng):
    first_batch, second_batch = rng.normal(size=(2, 400, 3))
    model, expected = (
        make_compressor(3).partial_fit(first_batch),
        make_compressor(3).partial_fit(first_batch),
    )
    with pytest.raises(ValueError, match="float64"):
        model.partial_fit(np.tile([1e20, 0, 0], (n_sentinels, 1)))
    for stream in (model, expected):
        stream.partial_fit(second_batch)
    assert_array_equal(model.cluster_centers_, expected.cluster_centers_)


def test_wide_input_with_dense_column_stays_sparse(rng):
    X = rng.random((60, 1100)) * (rng.random((60, 1100)) < 0.02)
    X[:, 7] = 5 + rng.random(60)
    sample = WeightedSample.from_samples(sparse.csr_array(X), np.ones(60))
    scaling = sample.fit_scaling()
    rows = sample.transform_rows(slice(None), scaling)
    assert rows.nnz <= np.count_nonzero(X)
    assert_array_equal(rows.toarray(), scaling.transform(X[sample.index]))
