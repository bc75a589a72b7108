"""Tests of the tiled search: its bounds are valid, its pruning is used, and its result is exact."""

from unittest import mock

import joblib
import numpy as np
import pytest
from helpers import reference
from helpers.data import CLOUD_KINDS, make_cloud
from helpers.mocks import force_algorithm, spy_on
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from skdtm import DTMTransformer
from skdtm._search import index, pca_bounds, self_join, tiled, tiled_jit
from skdtm._utils.parallel import SERIAL, Workers


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(self_join, "_MAX_SQUARE_ROWS", 30)
    monkeypatch.setattr(self_join, "_MIN_TERMS_PER_PAIR", -1)
    monkeypatch.setattr(tiled, "TILE_POINTS", 100)


def make_embedding(n, d, rng):
    """Return `n` samples whose variance decays along randomly rotated axes."""
    axes = np.linalg.qr(rng.normal(size=(d, d)))[0]
    return rng.normal(size=(n, d)) / np.arange(1, d + 1) @ axes


def make_edge_case(kind, X, rng):
    n = len(X)
    factories = {
        "unmodified": lambda: X,
        "near duplicates": lambda: X[rng.integers(9, size=n)] + 1e-7 * X,
        "duplicates": lambda: X[rng.integers(n // 4, size=n)],
        "offset": lambda: X + 1e8,
        "distant clusters": lambda: X + 1e6 * rng.integers(5, size=(n, 1)),
        "one extreme outlier": lambda: np.where(np.arange(n)[:, None] == 7, 1e60, X),
        "mixed scales": lambda: X * 10.0 ** rng.integers(-40, 40, (n, 1)),
        "one-hot": lambda: 1.0 * (rng.random(X.shape) < 0.03),
        "constant": lambda: 0 * X,
    }
    return factories[kind]()


EDGE_CASES = [
    *("unmodified", "near duplicates", "duplicates", "offset", "distant clusters"),
    *("one extreme outlier", "mixed scales", "one-hot", "constant"),
]


def query_kneighbors(algorithm, points, queries, k, workers=SERIAL):
    with mock.patch.object(index, "estimate_algorithm_costs", return_value={algorithm: 0}):
        return index.NeighborIndex(points, np.ones(len(points)), 2).kneighbors(queries, k, workers)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("n_components", [None, 16])
def test_tiled_neighbors_are_exact(kind, n_components, rng, monkeypatch):
    monkeypatch.setattr(pca_bounds, "_select_n_components", lambda *_: n_components)
    X = make_edge_case(kind, make_embedding(900, 70, rng), rng)
    points, queries = X[:800], np.vstack([X[700:], 1e30 * X[:3]])
    expected = np.sort(cdist(queries, points))
    for k in (1, 10, 150):
        distances, indices = query_kneighbors("tiled", points, queries, k)
        assert_allclose(distances, expected[:, :k], rtol=1e-9)
        if kind in ("duplicates", "one-hot", "constant"):  # ties are broken as in brute force
            assert_array_equal(
                indices[:200], query_kneighbors("brute_force", points, X[700:], k)[1]
            )


@pytest.mark.parametrize("kind", CLOUD_KINDS)
@pytest.mark.parametrize("d", [1, 3, 40, 3000])
def test_float32_bound_never_exceeds_distance(kind, d, rng):
    points = make_cloud(kind, 60, d, rng)
    queries = np.vstack([points, points * (1 + 1e-7), points * 1e-30, points * 1e30])
    factors = []
    for matrix in (queries, points):
        factor = np.empty((len(matrix), d + 2), np.float32)
        rows = np.arange(len(matrix))
        tiled_jit.fill_factor(matrix, rows, points[0], 1.0, matrix is queries, factor)
        factors.append(factor)
    bounds = (factors[0] @ factors[1].T).astype(float)
    squared_distances = cdist(queries, points, "sqeuclidean")
    assert (bounds <= squared_distances + tiled_jit._UNDERFLOW_ATOL).all()
    if kind == "gaussian" and d > 3:  # the bound is also tight
        assert_allclose(bounds[0, 1:], squared_distances[0, 1:], rtol=1e-3)


def test_projection_is_within_error_bound(rng):
    """Samples near the span of the axes are the worst case: their residuals suffer cancellation."""
    X = 1e6 * rng.normal(size=(50, 3)) @ rng.normal(size=(3, 30)) + make_embedding(50, 30, rng)
    projector = pca_bounds.fit_pca_projector(X, 3)
    centered = X - projector.origin
    residuals = centered - centered @ projector.axes @ projector.axes.T
    errors = np.abs(projector(X)[:, -1] - np.linalg.norm(residuals, axis=1))
    assert errors.max() > 0
    assert (errors <= projector.relative_error * np.linalg.norm(centered, axis=1)).all()


def compute_compared_fractions(X, queries):
    """Return the fractions of pairs compared by products over projections and over all features."""
    model = DTMTransformer(10 / len(X)).fit(X)
    with spy_on(tiled.TileTraversal, "_compute_lower_bounds") as bounds:
        actual = model.transform(queries)
    assert_allclose(actual[:20, 0], reference.compute_dtm(X, queries[:20], 10 / len(X)), rtol=1e-9)
    totals = np.zeros(2)
    for call in bounds.call_args_list:
        _, matrix, rows, _, members = call.args
        totals[int(matrix.shape[1] == X.shape[1])] += len(rows) * len(members)
    return totals / len(X) / len(queries)


def test_pca_bounds_prune_majority_of_embedding_pairs(rng):
    X = make_embedding(8500, 160, rng).astype(np.float32)
    projected_fraction, full_fraction = compute_compared_fractions(X[500:], X[:500])
    assert projected_fraction > 0.1
    assert full_fraction < 0.05


def test_flat_spectrum_disables_pca_bounds(rng):
    X = rng.normal(size=(8500, 160))
    assert_array_equal(compute_compared_fractions(X[500:], X[:500]), [0, 1])


def test_queries_with_loose_pca_bounds_use_all_features(rng):
    X = make_embedding(8000, 160, rng)
    assert compute_compared_fractions(X, rng.normal(size=(500, 160)))[1] > 0.5


def test_distant_tiles_are_skipped(rng):
    X = rng.normal(size=(8500, 160)) + 100 * rng.integers(8, size=(8500, 1))
    assert compute_compared_fractions(X[500:], X[:500]).sum() < 0.4


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("container", [np.float32, np.asfortranarray, sparse.csr_array])
def test_tiled_search_matches_reference_across_metrics_and_containers(
    metric, container, rng, monkeypatch
):
    monkeypatch.setattr(index, "TASK_QUERIES", 30)
    X = make_embedding(700, 140, rng).astype(np.float32).astype(float)
    points, queries, weights = X[:600], X[600:], rng.lognormal(size=600)
    with force_algorithm("tiled"):
        model = DTMTransformer([0.02, 0.005], metric=metric).fit(points, sample_weight=weights)
        actual = model.transform(container(queries))
    distances = cdist(queries, points, metric)
    for column, m in zip(actual.T, (0.02, 0.005), strict=True):
        assert_allclose(
            column, reference.compute_dtm(points, None, m, 2, weights, distances=distances), 1e-9
        )


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("n_components", [None, 16])
def test_self_join_is_exact(kind, n_components, rng, monkeypatch):
    monkeypatch.setattr(pca_bounds, "_select_n_components", lambda *_: n_components)
    X = make_edge_case(kind, make_embedding(403, 70, rng), rng)  # 7 tiles of unequal sizes
    expected = np.sort(cdist(X, X))
    for k, n_jobs in ((1, 1), (10, 2), (70, 1)):
        with spy_on(self_join._SelfJoin, "visit_tiles") as visit_tiles:
            distances, indices = query_kneighbors("tiled", X, X, k, Workers(n_jobs))
        assert visit_tiles.called
        assert_allclose(distances, expected[:, :k], rtol=1e-9)
        assert_array_equal(indices[1:], query_kneighbors("tiled", X, X[1:], k)[1])


@pytest.mark.parametrize(
    ("n_features", "n_clusters", "expected"), [(100, 1, True), (100, 16, False), (10, 1, False)]
)
def test_self_join_is_selected_only_for_costly_products(n_features, n_clusters, expected, rng):
    X = (
        rng.normal(size=(16_000, n_features))
        + 100 * rng.permutation(np.arange(16_000) % n_clusters)[:, None]
    )
    assert self_join.is_self_join_faster(tiled.TileIndex.build(X), 10) == expected


def test_self_join_halves_products(rng):
    X = rng.normal(size=(6000, 160))
    assert 0.5 < compute_compared_fractions(X, X).sum() < 0.55


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_self_join_equals_search_without_shared_memory(leave_one_out, rng):
    X = make_embedding(600, 140, rng)[rng.integers(600, size=700)]
    weights = rng.lognormal(sigma=2, size=700)  # some samples need more than the initial k
    model = DTMTransformer(0.01, leave_one_out=leave_one_out)
    with force_algorithm("tiled"), spy_on(self_join._SelfJoin, "visit_tiles") as visit_tiles:
        with joblib.parallel_config(backend="loky"):
            expected = model.fit(X, sample_weight=weights).transform(X)
        assert not visit_tiles.called
        assert_array_equal(model.fit_transform(X, sample_weight=weights), expected)
        assert visit_tiles.called
