import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import reference
from helpers.data import rng_strategy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal, norm
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from skdtm import MeasureCompressor, energy_distance

KERNELS = ["energy", "rational", "gaussian"]


def make_compressor(n_clusters, **params):
    return MeasureCompressor(n_clusters, **{"random_state": 0} | params)


@pytest.mark.parametrize("n_clusters", [1, 2, 3, 10, 40])
def test_uniform_points_in_1d_are_quantiles(n_clusters, rng):
    model, quantile_levels = (
        make_compressor(n_clusters, weights="uniform"),
        (np.arange(n_clusters) + 0.5) / n_clusters,
    )
    assert_allclose(
        np.sort(model.fit_distribution(norm()).cluster_centers_.T)[0],
        norm.ppf(quantile_levels),
        atol=1e-3,
    )
    sample = rng.exponential(size=(20_000, 1))
    actual = np.sort(model.fit(sample).cluster_centers_.T)[0]
    assert_allclose(np.mean(sample <= actual, axis=0), quantile_levels, atol=1e-3)


def test_17_points_form_three_rings():
    model = make_compressor(17, weights="uniform").fit_distribution(multivariate_normal([0, 0]))
    radii = np.linalg.norm(model.cluster_centers_, axis=1)
    assert np.histogram(radii, [0, 0.6, 1.4, 3])[0].tolist() in ([2, 7, 8], [3, 7, 7])


@pytest.mark.parametrize("seed", range(10))
def test_48_points_split_equally_between_16_gaussians(seed):
    means = np.indices((4, 4)).reshape(2, 16).T
    X = means.repeat(100, axis=0) + np.random.default_rng(seed).normal(0, 0.1, (1600, 2))
    centers = make_compressor(48, weights="uniform", random_state=seed).fit(X).cluster_centers_
    assert_array_equal(np.bincount(cdist(centers, means).argmin(axis=1)), [3] * 16)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_fit_distribution_matches_fit_on_mixture_sample(covariance, rng):
    X = rng.normal(size=(300, 2)) @ [[1, 1], [0, 2]] + 6 * (rng.random((300, 1)) < 0.3)
    mixture = GaussianMixture(2, covariance_type=covariance, random_state=0).fit(X)
    sample = mixture.sample(4000)[0]
    exact, sampled = make_compressor(6).fit_distribution(mixture), make_compressor(6).fit(sample)
    assert exact.score(sample) == pytest.approx(sampled.score(sample), rel=0.08)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("support", ["free", "rows"])
def test_energy_distance_is_below_kmeans_in_10_dimensions(kernel, support, rng):
    X = rng.normal(size=(600, 10))
    model, kmeans = (
        make_compressor(24, kernel=kernel, support=support).fit(X),
        KMeans(24, random_state=0).fit(X),
    )
    kernel_params = {"kernel": kernel, "bandwidth": model.bandwidth_}
    squared_distance = reference.compute_squared_energy(
        X, model.cluster_centers_, None, model.weights_, **kernel_params
    )
    assert model.score(X) == pytest.approx(-squared_distance)
    assert squared_distance < reference.compute_squared_energy(
        X, kmeans.cluster_centers_, None, np.bincount(kmeans.labels_), **kernel_params
    )


@settings(max_examples=20)
@given(rng_strategy, st.sampled_from(KERNELS), st.sampled_from(["free", "rows"]), st.integers(1, 9))
def test_weights_are_optimal_for_fitted_points(rng, kernel, support, n_clusters):
    X = rng.standard_t(3, (60, 2))
    model = make_compressor(n_clusters, kernel=kernel, support=support).fit(X)
    assert model.weights_.min() >= 0
    assert model.weights_.sum() == pytest.approx(1)

    def compute_loss(weights):
        kernel_params = {"kernel": kernel, "bandwidth": model.bandwidth_}
        return reference.compute_squared_energy(
            X, model.cluster_centers_, None, weights, **kernel_params
        )

    # The loss is convex, so it suffices that no step towards one of the points lowers it.
    for vertex in np.eye(n_clusters):
        assert (
            compute_loss(0.99 * model.weights_ + 0.01 * vertex)
            >= compute_loss(model.weights_) - 1e-7
        )


@pytest.mark.parametrize("support", ["free", "rows"])
def test_optimal_weights_outperform_uniform_on_average(support, rng):
    """Both fits end in local minima, so the ratio can exceed 1 on a single sample."""
    ratios = []
    for X in rng.standard_t(3, (8, 60, 2)):
        optimal = make_compressor(5, support=support).fit(X)
        uniform = make_compressor(5, support=support, weights="uniform").fit(X)
        ratios.append(optimal.score(X) / uniform.score(X))
    assert np.mean(ratios) < 1
    assert max(ratios) < 1.1


@settings(max_examples=15)
@given(rng_strategy, st.sampled_from(KERNELS), st.sampled_from(["lbfgs", "adam"]))
def test_integer_weights_equal_repeated_samples(rng, kernel, solver):
    X, counts = rng.normal(size=(40, 2)), rng.integers(4, size=40)
    weighted = make_compressor(3, kernel=kernel, solver=solver).fit(X, sample_weight=counts)
    repeated = make_compressor(3, kernel=kernel, solver=solver).fit(
        rng.permutation(X.repeat(counts, 0))
    )
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_)
    assert weighted.total_mass_ == repeated.total_mass_ == counts.sum()


def test_fixed_weights_are_matched_to_cluster_masses(rng):
    X = 0.1 * rng.normal(size=(400, 2)) + 10 * (np.arange(400) < 100)[:, None]
    model = make_compressor(2, weights=[6, 2]).fit(X)
    assert_allclose(model.weights_, [0.75, 0.25])
    assert_allclose(model.cluster_centers_, [[0, 0], [10, 10]], atol=0.1)


def test_row_support_selects_distinct_rows_with_nonzero_weight(rng):
    X, weights = rng.normal(size=(100, 3)).repeat(2, axis=0), rng.integers(2, size=200)
    model = make_compressor(30, support="rows").fit(X, sample_weight=weights)
    assert_array_equal(X[model.support_indices_], model.cluster_centers_)
    assert len(np.unique(model.cluster_centers_, axis=0)) == 30
    assert weights[model.support_indices_].all()


@pytest.mark.parametrize("params", [{"solver": "adam"}, {"init": "random"}, {"init": "k-means++"}])
def test_other_solvers_and_inits_score_close_to_default(params, rng):
    X = rng.normal(size=(3000, 4)) ** 3
    assert make_compressor(20, **params).fit(X).score(X) > 1.15 * make_compressor(20).fit(X).score(
        X
    )


def test_init_array_determines_center_order(rng):
    X = rng.normal(size=(200, 2)) + 20 * (np.arange(200) % 2)[:, None]
    for init in (X[:2], X[1::-1]):
        assert_array_equal(make_compressor(2, init=init).fit(X).predict(init), [0, 1])


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_fit_warns_without_convergence(solver, rng):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        make_compressor(10, solver=solver, max_iter=2).fit(rng.normal(size=(300, 2)))


@pytest.mark.parametrize("support", ["free", "rows"])
def test_partial_fit_on_sorted_stream_matches_fit(support, rng):
    X = rng.normal(size=(8000, 2))
    X, stream = X[np.argsort(X[:, 0])], make_compressor(10, support=support)
    for batch in np.array_split(X, [3, *range(1000, 8000, 1000)]):
        stream.partial_fit(batch)
    assert stream.total_mass_ == 8000
    assert len(stream._coreset_.points) < 6000
    assert stream.score(X) > 1.1 * make_compressor(10, support=support).fit(X).score(X)
    if support == "rows":
        assert_array_equal(X[stream.support_indices_], stream.cluster_centers_)


@pytest.mark.parametrize("support", ["free", "rows"])
def test_partial_fit_keeps_wide_rows_sparse(support, rng):
    X = sparse.random_array((630, 10_000), density=0.002, format="csr", rng=rng)
    stream = make_compressor(4, support=support)
    for batch in (X[:300], X[300:600], X[600:]):  # the second subsamples the coreset
        stream.partial_fit(batch)
    assert stream._coreset_.points.size <= X.nnz
    assert stream.score(X) == pytest.approx(
        make_compressor(4, support=support).fit(X).score(X), rel=0.05
    )
    if support == "rows":
        assert_array_equal(X[stream.support_indices_].toarray(), stream.cluster_centers_)
    restored = pickle.loads(pickle.dumps(stream))
    assert restored.partial_fit(X[:50].toarray()).total_mass_ == 680


def test_partial_fit_resumes_from_fit(rng):
    X = rng.normal(size=(600, 2)) + 10 * (np.arange(600) >= 450)[:, None]
    model = make_compressor(8).fit(X[:450])
    coreset_points, counts = (
        np.vstack([model.cluster_centers_, X[450:]]),
        np.r_[450 * model.weights_, [1] * 150],
    )
    model.partial_fit(X[450:])
    assert model.total_mass_ == 600
    assert model.weights_[model.cluster_centers_[:, 0] > 5].sum() == pytest.approx(0.25, abs=0.02)
    refitted = make_compressor(8).fit(coreset_points, sample_weight=counts)
    assert model.score(X) == pytest.approx(refitted.score(X), rel=0.15)


def test_memory_map_is_read_in_chunks(tmp_path, rng):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.uint8, (100_000, 400))
    X[:] = rng.integers(256, size=X.shape, dtype=np.uint8)
    tracemalloc.start()
    model = make_compressor(4, tol=0.5).fit(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.size * 8 / 2
    assert -model.score(X[:500]) < energy_distance(X[:500], X[-4:], squared=True)


@pytest.mark.parametrize("sentinel", [1e6, 1e9, 1e12])
def test_distant_sample_does_not_degrade_other_centers(sentinel, rng):
    X = rng.normal(size=(500, 2))
    model = make_compressor(8).fit(np.vstack([X, [[sentinel, 0]]]))
    is_near = np.abs(model.cluster_centers_[:, 0]) < 1e3
    actual = energy_distance(
        X, model.cluster_centers_[is_near], None, model.weights_[is_near], squared=True
    )
    assert actual < -1.15 * make_compressor(7).fit(X).score(X)


@pytest.mark.parametrize("sentinel", [1e20, 1e308])
@pytest.mark.parametrize("n_sentinels", [1, 20])
def test_fit_rejects_range_beyond_float64_precision(sentinel, n_sentinels, rng):
    X = np.vstack([rng.normal(size=(200, 2)), [[sentinel, i] for i in range(n_sentinels)]])
    with pytest.raises(ValueError, match="float64"):
        make_compressor(8).fit(X)


@pytest.mark.parametrize("params", [{}, {"solver": "adam"}, {"support": "rows"}])
def test_wide_sparse_input_matches_dense(params, rng):
    X = rng.random((150, 1100)) * (rng.random((150, 1100)) < 0.02)
    model, expected = (make_compressor(4, **params).fit(data) for data in (sparse.csr_array(X), X))
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-6)
    assert_allclose(model.transform(sparse.csr_array(X)), expected.transform(X), atol=1e-6)
    assert model.score(sparse.csr_array(X)) == pytest.approx(expected.score(X))


def test_large_constant_feature_does_not_change_score(rng):
    X = rng.normal(size=(200, 2))
    X_extended = np.column_stack([X, np.full(200, 1.7e18)])
    # The feature changes the order of the rows, and so the local minimum of each restart.
    actual, expected = (
        make_compressor(6, n_init=5).fit(data).score(data) for data in (X_extended, X)
    )
    assert actual == pytest.approx(expected, 0.03)


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_fit_distribution_supports_extreme_scales(scale):
    centers = make_compressor(2).fit_distribution(norm(3 * scale, scale)).cluster_centers_
    assert_allclose(np.sort(centers.T)[0] / scale, norm.ppf([0.25, 0.75], 3), atol=1e-3)


def test_fit_distribution_respects_explicit_tol():
    dist = multivariate_normal([0, 0])
    auto, explicit, loose = (
        make_compressor(9, weights="uniform", n_init=1, tol=tol).fit_distribution(dist)
        for tol in ("auto", 1e-7, 0.005)
    )
    assert_array_equal(auto.cluster_centers_, explicit.cluster_centers_)
    assert loose.n_iter_ < auto.n_iter_


def test_partial_fit_applies_new_kernel_on_next_batch(rng):
    X = rng.normal(size=(500, 2))
    model = MeasureCompressor(4, random_state=0).partial_fit(X)
    assert model.set_params(kernel="gaussian").partial_fit(X[:1]).bandwidth_ > 0
