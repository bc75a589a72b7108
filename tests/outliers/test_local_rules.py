"""The default filter drops extreme errors, and keeps real clusters and clean distributions."""

import pickle

import numpy as np
import pytest
from helpers.mocks import force_approximation
from numpy import c_, r_
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsTransformer
from sklearn.preprocessing import scale

from skdtm import DTMOutlierScorer, OutlierFilter
from skdtm._search import index

N_SAMPLES = 1200


def flag_outliers(X, m="local", sample_weight=None, **params):
    return DTMOutlierScorer(m, **params).fit_predict(X, sample_weight=sample_weight) < 0


def make_case(kind, n_features, rng):
    """Return Gaussian samples whose first rows are of the given kind, and the number of those."""
    X = rng.normal(5, 1, (N_SAMPLES, n_features))
    offset = np.eye(n_features)[0]
    match kind:
        case "wide noise":
            X[:48] = rng.normal(5, 200, (48, n_features))
            return X, 48
        case "sentinel":
            X[:10, 0] = -9999
            return X, 10
        case "wrong units":
            X[:8] *= 1000
            return X, 8
        case "wide cluster":
            X[:48] = 4 * X[:48] + 30 * offset
            return X, 48
        case "uniform cluster":
            X = rng.random(X.shape)
            X[360:] = 0.1 * X[360:] + offset
            return X, 360


def flag_in_format(input_format, X, rng, monkeypatch):
    match input_format:
        case "dense":
            return flag_outliers(X)
        case "weights":
            return flag_outliers(X, sample_weight=rng.integers(1, 5, len(X)))
        case "duplicates":
            return flag_outliers(r_[X, X[::3]])[: len(X)]
        case "sparse":
            return flag_outliers(sparse.csr_array(c_[X, np.zeros((len(X), 40))]))
        case "missing":
            is_missing = rng.random(X.shape) < 0.05
            is_missing[:48] = False  # an error is undetectable if its feature is missing
            return flag_outliers(np.where(is_missing, np.nan, X), metric="nan_euclidean")
        case "matrix":
            return flag_outliers(cdist(X, X), metric="precomputed")
        case "graph":
            graph = KNeighborsTransformer(n_neighbors=30).fit_transform(X)
            return flag_outliers(graph, metric="precomputed")
        case "approximate":
            force_approximation(300, monkeypatch)
            return flag_outliers(X)
        case "new samples":
            scorer = pickle.loads(pickle.dumps(DTMOutlierScorer("local").fit(X)))
            jitter = rng.normal(0, 0.02, X.shape) * (X != -9999)
            return scorer.predict(X + jitter) < 0


FORMATS = [
    *("dense", "weights", "duplicates", "sparse", "missing"),
    *("matrix", "graph", "approximate", "new samples"),
]


@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("n_features", [2, 12])
@pytest.mark.parametrize("kind", ["wide noise", "sentinel", "wrong units"])
def test_extreme_errors_are_flagged(kind, n_features, input_format, rng, monkeypatch):
    X, n_errors = make_case(kind, n_features, rng)
    is_flagged = flag_in_format(input_format, X, rng, monkeypatch)
    assert is_flagged[:n_errors].all()
    assert is_flagged[n_errors:].mean() < 0.05


@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("n_features", [2, 12])
@pytest.mark.parametrize("kind", ["wide cluster", "uniform cluster"])
def test_sparse_clusters_are_kept(kind, n_features, input_format, rng, monkeypatch):
    X, cluster_size = make_case(kind, n_features, rng)
    assert flag_in_format(input_format, X, rng, monkeypatch)[:cluster_size].mean() < 0.15


def test_kmeans_recovers_blobs_among_distant_noise(rng):
    blobs, y = make_blobs(2000, centers=[[-6, 0], [0, -1], [6, 2], [0, 7]], random_state=0)
    X = r_[blobs, rng.normal(0, 300, (100, 2))]
    labels = OutlierFilter(KMeans(4, n_init=3, random_state=0)).fit_predict(X)
    assert adjusted_rand_score(r_[y, np.full(100, -1)], labels) > 0.97


@pytest.mark.parametrize("n_sentinels", [10, 80])
@pytest.mark.parametrize("sentinel", [-9999, 999])
@pytest.mark.parametrize("preprocess", [np.asarray, scale])
def test_sentinel_values_do_not_affect_a_regression(n_sentinels, sentinel, preprocess, rng):
    X = rng.normal(size=(2000, 3))
    y = X @ [1, 2, 3]
    X[:n_sentinels, 0] = sentinel
    X = preprocess(X)
    model = OutlierFilter(LinearRegression()).fit(X, y)
    assert not model.inlier_mask_[:n_sentinels].any()
    assert_allclose(model.predict(X[n_sentinels:]), y[n_sentinels:], atol=1e-6)


def test_rare_category_and_capped_tail_are_not_sentinels(rng):
    X = c_[rng.normal(size=2000), np.arange(2000) < 40, rng.lognormal(0, 1.5, 2000).clip(0, 30)]
    assert flag_outliers(scale(X)).mean() < 0.01


def test_small_groups_above_a_surface_are_flagged(rng):
    ground = rng.uniform(0, 100, (20_000, 2))
    terrain = c_[ground, 3 * np.sin(ground[:, 0] / 15) + rng.normal(0, 0.05, len(ground))]
    centers = rng.uniform([0, 0, 40], [100, 100, 150], (10, 3))
    noise = rng.normal(centers.repeat(5, axis=0), 0.5)
    assert flag_outliers(r_[noise, terrain])[:50].mean() >= 0.9


def test_noise_in_the_dense_part_of_a_scan_is_flagged(rng):
    radii = 2 * 1.2 ** rng.integers(18, size=12_000)
    angles = rng.uniform(0, 2 * np.pi, len(radii))
    scan = c_[radii * np.cos(angles), radii * np.sin(angles), rng.normal(0, 0.01, len(radii))]
    noise = rng.uniform([-6, -6, 1], [6, 6, 4], (60, 3))
    is_flagged = flag_outliers(r_[noise, scan])
    assert is_flagged[:60].mean() >= 0.95
    assert is_flagged[60:].mean() < 0.01


@pytest.mark.parametrize("n_features", [1, 2, 3])
@pytest.mark.parametrize("n_samples", [300, 2000])
def test_bounded_distributions_are_not_background_noise(n_samples, n_features, rng):
    shape = n_samples, n_features
    for X in 10 ** rng.uniform(0, 3, shape), rng.beta(0.3, 0.3, shape):
        assert flag_outliers(X).mean() <= 0.02
        assert flag_outliers(X, "auto").mean() <= 0.05


@pytest.mark.parametrize("n_empty", [0, 6, 200])
def test_empty_documents_do_not_mask_random_ones(n_empty, rng):
    topics = rng.dirichlet(np.full(2000, 0.02), 10)
    counts = rng.multinomial(60, topics[rng.integers(10, size=1000)])
    counts[:10] = rng.multinomial(60, np.full(2000, 1 / 2000), 10)
    X = TfidfTransformer().fit_transform(sparse.csr_array(r_[counts, np.zeros((n_empty, 2000))]))
    is_flagged = flag_outliers(X)
    assert is_flagged[:10].all()
    assert is_flagged[10:].mean() < 0.01


@pytest.mark.parametrize("m", ["auto", "local"])
@pytest.mark.parametrize("n_samples", [12, 30, 100, 196])
def test_single_value_among_constants_is_flagged(m, n_samples):
    X = np.zeros((n_samples, 1))
    X[0] = 1e6
    assert_array_equal(np.flatnonzero(flag_outliers(X, m)), [0])


@pytest.mark.parametrize("m", ["auto", "local"])
def test_at_most_two_of_ten_gaussian_values_are_flagged(m, rng):
    assert max(flag_outliers(rng.normal(size=(10, 1)), m).sum() for _ in range(60)) <= 2


@pytest.mark.parametrize("m", ["auto", "local"])
def test_near_duplicates_are_invariant_to_translation(m, rng):
    X = r_[rng.normal(size=(2000, 3)), rng.normal(8, 1e-5, (80, 3))]
    assert_array_equal(flag_outliers(X - 8, m), flag_outliers(X, m))


def test_cost_estimates_do_not_affect_the_flags(rng, monkeypatch):
    X = rng.normal(size=(7000, 10))
    expected = flag_outliers(X, "auto")
    estimate_costs = index.estimate_algorithm_costs

    def overestimate_costs(*args):
        return {name: 20 * cost for name, cost in estimate_costs(*args).items()}

    monkeypatch.setattr(index, "estimate_algorithm_costs", overestimate_costs)
    assert_array_equal(flag_outliers(X, "auto"), expected)


@pytest.mark.parametrize(("n_sparse", "is_dropped"), [(12, True), (36, False)])
def test_distant_sparse_group_is_noise_unless_large_enough_for_cluster(n_sparse, is_dropped, rng):
    X = rng.normal(size=(N_SAMPLES, 40))
    X[:n_sparse] = rng.uniform(0, 12, (n_sparse, 40))
    assert_array_equal(flag_outliers(X)[:n_sparse], is_dropped)
