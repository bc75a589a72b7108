"""Compression to more centers than one partition holds."""

import numpy as np
import pytest
from helpers.data import make_imbalanced_mixture
from helpers.estimators import compute_kmeans_error
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal, norm

from skdtm import MeasureCompressor, MeasureFamilyCompressor, energy_distance
from skdtm._energy.weighted_sample import WeightedSample
from skdtm.compression import _optimize, _partition, _scoring

PARAM_COMBINATIONS = [
    {},
    {"support": "rows"},
    {"weights": "uniform"},
    {"weights": "uniform", "support": "rows"},
]


def make_compressor(n_clusters, **params):
    return MeasureCompressor(n_clusters, random_state=0, **params)


def set_partition_size(monkeypatch, n_centers):
    for module in (_partition, _optimize):
        monkeypatch.setattr(module, "MAX_PARTITION_CENTERS", n_centers)
    monkeypatch.setattr(_partition, "_MAX_REGION_CENTERS", 4 * n_centers)


@pytest.fixture
def small_partitions(monkeypatch):
    """Reduce the partition size, so that 200 centers form two regions of 3 or 4 partitions."""
    set_partition_size(monkeypatch, 33)


@pytest.mark.parametrize(
    "params",
    [
        *PARAM_COMBINATIONS,
        {"weights": np.arange(300) % 7},
        {"weights": np.repeat([0.01, 1], [220, 80])},
        {"weights": np.arange(300) % 7, "support": "rows"},
        {"solver": "adam"},
        {"exponent": 0.25},
    ],
)
def test_partitioned_score_is_close_to_unpartitioned(params, rng, monkeypatch):
    X, weights = rng.standard_t(5, (1500, 4)), rng.lognormal(0, 0.5, 1500)
    partitioned = make_compressor(300, **params).fit(X, sample_weight=weights)
    set_partition_size(monkeypatch, 300)
    unpartitioned = make_compressor(300, **params).fit(X, sample_weight=weights)
    assert not np.array_equal(partitioned.cluster_centers_, unpartitioned.cluster_centers_)
    assert partitioned.score(X, None, weights) > 1.06 * unpartitioned.score(X, None, weights)
    assert partitioned.weights_.sum() == pytest.approx(1)


@pytest.mark.parametrize("kernel", ["rational", "gaussian"])
@pytest.mark.parametrize("support", ["free", "rows"])
def test_smooth_kernel_score_improves_with_n_clusters(kernel, support, rng, small_partitions):
    X = rng.normal(size=(1000, 8))
    small_model, large_model = (
        make_compressor(n_clusters, kernel=kernel, support=support).fit(X)
        for n_clusters in (33, 132)
    )
    assert large_model.score(X) > small_model.score(X) / 4


@pytest.mark.parametrize("seed", range(6))
def test_error_on_imbalanced_data_does_not_exceed_kmeans(seed, small_partitions):
    X = make_imbalanced_mixture(np.random.default_rng(seed), 1200)
    assert -make_compressor(200).fit(X).score(X) <= compute_kmeans_error(X, 200)


@pytest.mark.parametrize("support", ["free", "rows"])
def test_small_distant_clusters_keep_their_mass(support, rng, small_partitions):
    X = rng.normal(size=(3000, 3))
    X[:30] += 1000
    X[30:32] -= 1e7
    model = make_compressor(200, support=support).fit(X)
    first_coordinates = model.cluster_centers_[:, 0]
    actual = [
        model.weights_[first_coordinates > 500].sum(),
        model.weights_[first_coordinates < -500].sum(),
    ]
    assert_allclose(actual, [30 / 3000, 2 / 3000], rtol=0.01)


def test_isolated_samples_are_all_selected_beyond_partition_size(rng, small_partitions):
    X = rng.normal(size=(3000, 2))
    X[:60] = 1e6 * (3 + rng.random((60, 2)))
    model = make_compressor(200, support="rows").fit(X)
    assert set(range(60)) <= set(model.support_indices_)


@pytest.mark.parametrize("params", PARAM_COMBINATIONS)
@pytest.mark.parametrize("n_samples", [200, 201, 260])
def test_fit_supports_n_clusters_close_to_n_samples(n_samples, params, rng, small_partitions):
    X = rng.normal(size=(n_samples, 3))
    model = make_compressor(200, **params).fit(X)
    assert -model.score(X) <= energy_distance(X, X[:200], squared=True) + 1e-6
    if "support" in params:
        assert len(set(model.support_indices_)) == 200
        assert_array_equal(X[model.support_indices_], model.cluster_centers_)


@pytest.mark.parametrize("support", ["free", "rows"])
@pytest.mark.parametrize("n_clusters", [20, 200])
def test_duplicates_get_proportional_number_of_uniform_points(
    n_clusters, support, rng, small_partitions
):
    X = 5 + rng.normal(size=(2000, 2))
    X[-600:] = 0
    model = make_compressor(n_clusters, weights="uniform", support=support).fit(X)
    assert np.mean(model.cluster_centers_[:, 0] < 0.5) == pytest.approx(0.3, abs=0.006)
    if support == "rows":
        assert len(set(model.support_indices_)) == n_clusters


@pytest.mark.filterwarnings("ignore:Number of distinct rows")
def test_row_support_preserves_proportions_of_sorted_categories():
    X = np.eye(4).repeat([1000, 600, 300, 100], axis=0)
    model = make_compressor(400, weights="uniform", support="rows").fit(X)
    assert len(set(model.support_indices_)) == 400
    assert_array_equal(X[model.support_indices_].sum(axis=0), [200, 120, 60, 20])


@pytest.mark.parametrize("params", PARAM_COMBINATIONS[:3])
def test_integer_weights_equal_repeated_samples(params, rng, small_partitions):
    X, counts = rng.normal(size=(500, 2)), rng.integers(4, size=500)
    weighted = make_compressor(140, **params).fit(X, sample_weight=counts)
    repeated = make_compressor(140, **params).fit(rng.permutation(X.repeat(counts, axis=0)))
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_)


@pytest.mark.parametrize("support", ["free", "rows"])
def test_wide_sparse_input_matches_dense(support, rng, small_partitions):
    X = rng.random((250, 1100)) * (rng.random((250, 1100)) < 0.02)
    actual = make_compressor(50, support=support).fit(sparse.csr_array(X))
    expected = make_compressor(50, support=support).fit(X)
    assert actual.score(X) == pytest.approx(expected.score(X), rel=0.02)


def test_init_array_keeps_its_order_and_is_not_degraded(rng, small_partitions):
    X = rng.normal(size=(1000, 2))
    init = rng.permutation(make_compressor(100, weights="uniform").fit(X).cluster_centers_)
    model = make_compressor(100, weights="uniform", init=init).fit(X)
    assert np.mean(model.predict(init) == np.arange(100)) > 0.9
    assert -model.score(X) <= energy_distance(X, init, squared=True) * (1 + 1e-6)


@pytest.mark.parametrize("params", PARAM_COMBINATIONS)
def test_partial_fit_on_sorted_stream_matches_fit(params, rng, small_partitions):
    X = rng.normal(size=(2000, 2))
    X = X[np.argsort(X[:, 0])]
    stream = make_compressor(140, **params)
    for batch in np.split(X, [50, 700, 1400]):
        stream.partial_fit(batch)
    assert stream.score(X) > 1.1 * make_compressor(140, **params).fit(X).score(X)


def test_fit_distribution_supports_large_n_clusters(small_partitions):
    points = (
        make_compressor(100, weights="uniform", n_init=1).fit_distribution(norm()).cluster_centers_
    )
    assert_allclose(np.sort(points[:, 0]), norm.ppf((np.arange(100) + 0.5) / 100), atol=2e-3)
    model = make_compressor(60, n_init=1, tol=1e-4).fit_distribution(multivariate_normal([0, 3]))
    integral = model.weights_ @ np.cos(model.cluster_centers_[:, 0])
    assert integral == pytest.approx(np.exp(-0.5), abs=0.003)


def test_family_compressor_supports_large_n_clusters(rng, small_partitions):
    X = rng.normal(size=(600, 2))
    family = MeasureFamilyCompressor(70, random_state=0).fit([X, X + 1], [0, 1])
    independent = make_compressor(70, weights="uniform").fit(X)
    assert energy_distance(X, family.cluster_centers_[0], squared=True) < -1.1 * independent.score(
        X
    )


def test_inertia_matches_kmeans_definition(rng):
    X, weights = rng.normal(size=(200, 3)), rng.random(200)
    model = make_compressor(5).fit(X, sample_weight=weights)
    squared_distances = cdist(X, model.cluster_centers_, "sqeuclidean").min(axis=1)
    assert model.inertia_ == pytest.approx(weights @ squared_distances)
    model.partial_fit(X[:9])
    squared_distances = cdist(X[:9], model.cluster_centers_, "sqeuclidean").min(axis=1)
    assert model.inertia_ == pytest.approx(squared_distances.sum())


@pytest.mark.parametrize("data_type", ["plain", "heavy tails", "weights", "sparse"])
def test_estimated_score_is_accurate_and_preserves_ranking(data_type, rng, monkeypatch):
    monkeypatch.setattr(_scoring, "_MAX_EXACT_SAMPLES", 0)
    X = rng.standard_t(1 if data_type == "heavy tails" else 30, (2500, 4))
    weights = rng.lognormal(0, 2 * (data_type == "weights"), 2500)
    if data_type == "sparse":
        X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((2500, 1100))], "csr")
    errors = []
    for n_clusters in (5, 8, 9, 16):
        model = make_compressor(n_clusters, tol=0.1).fit(X[:300], sample_weight=weights[:300])
        exact = energy_distance(X, model.cluster_centers_, weights, model.weights_, squared=True)
        errors.append(model.score(X, sample_weight=weights) + exact)
        assert 1e-12 < abs(errors[-1]) < 0.02 * exact
    assert errors[::2] == pytest.approx(errors[1::2], abs=1e-9)


@pytest.mark.parametrize("kernel", ["rational", "gaussian"])
def test_smooth_kernel_score_is_estimated_only_if_reliable(kernel, rng, monkeypatch):
    monkeypatch.setattr(_scoring, "_MAX_EXACT_SAMPLES", 0)
    monkeypatch.setattr(_scoring, "_MAX_LANDMARKS", 128)
    X = rng.normal(size=(2000, 3))
    for n_clusters, is_exact in ((3, False), (64, True)):
        model = make_compressor(n_clusters, kernel=kernel).fit(X)
        kernel_params = {"kernel": kernel, "bandwidth": model.bandwidth_, "squared": True}
        exact = energy_distance(X, model.cluster_centers_, None, model.weights_, **kernel_params)
        assert -model.score(X) == pytest.approx(exact, rel=0.02)
        assert (-model.score(X) == pytest.approx(exact, rel=1e-9, abs=0)) == is_exact


@pytest.mark.filterwarnings("ignore:Number of distinct rows")
@pytest.mark.parametrize("n_clusters", [30, 140])
def test_partial_fit_preserves_duplicate_counts(n_clusters, rng, small_partitions):
    X = rng.poisson(0.5, (3000, 3))
    stream = make_compressor(n_clusters, weights="uniform", support="rows")
    for batch in np.split(X, 4):
        stream.partial_fit(batch)
    assert len(set(stream.support_indices_)) == n_clusters
    assert_array_equal(X[stream.support_indices_], stream.cluster_centers_)
    assert_allclose(stream.cluster_centers_.mean(axis=0), X.mean(axis=0), atol=0.05)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("weight_scale", [1, 1e-6])
@pytest.mark.parametrize("n_clusters", [20, 140])
def test_high_weight_row_is_selected_like_a_repeated_row(
    n_clusters, weight_scale, method, rng, small_partitions
):
    X, counts = rng.normal(size=(600, 3)), np.append(599, np.ones(599, dtype=int))
    params = {"weights": "uniform", "support": "rows"}
    weighted = make_compressor(n_clusters, **params)
    getattr(weighted, method)(X, sample_weight=weight_scale * counts)
    repeated = make_compressor(n_clusters, **params).fit(X.repeat(counts, axis=0))
    assert np.count_nonzero(weighted.support_indices_ == 0) == n_clusters // 2
    assert_array_equal(X[weighted.support_indices_], weighted.cluster_centers_)
    assert weighted.score(X, None, counts) == pytest.approx(repeated.score(X, None, counts), 0.05)


def test_high_weight_row_is_repeated_among_subsampled_candidates(rng, monkeypatch):
    monkeypatch.setattr(WeightedSample, "limit_sample_size", lambda sample, size: min(size, 100))
    X, counts = rng.normal(size=(600, 3)), np.append(599, np.ones(599))
    model = make_compressor(20, weights="uniform", support="rows").fit(X, sample_weight=counts)
    assert np.count_nonzero(model.support_indices_ == 0) == 10


@pytest.mark.filterwarnings("ignore:Number of distinct rows")
def test_counts_allow_more_uniform_points_than_rows():
    model = make_compressor(10, weights="uniform", support="rows")
    model.fit(np.eye(3), sample_weight=[50, 30, 20])
    assert_array_equal(np.bincount(model.support_indices_), [5, 3, 2])
