"""Tests of DTMClustering on data with known clusters."""

from unittest import mock

import numpy as np
import pytest
from helpers.data import CLOUD_KINDS, make_cloud, make_noisy_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsTransformer
from sklearn.preprocessing import normalize

from skdtm import DTMClustering
from skdtm._measure import ivf_index, mode_seeking


def add_uniform_noise(X, y, rng):
    noise = rng.uniform(X.min(axis=0) - 1, X.max(axis=0) + 1, (len(X) // 10, X.shape[1]))
    return np.vstack([X, noise]), np.append(y, np.full(len(noise), -1))


def make_unequal_blobs(rng):
    y = np.repeat([0, 1, 2], [1200, 300, 100])
    return 20 * np.eye(3)[y, :2] + rng.normal(size=(1600, 2)) * np.array([2, 0.3, 1])[y, None], y


SHAPE_FACTORIES = {
    "moons": lambda rng: make_moons(1500, noise=0.06, random_state=0),
    "circles": lambda rng: make_circles(1500, noise=0.04, factor=0.5, random_state=0),
    "unequal blobs": make_unequal_blobs,
    "12 blobs": lambda rng: make_noisy_blobs(rng, k=12, noise=0, n=1500),
    "10 features": lambda rng: make_noisy_blobs(rng, k=5, d=10, noise=0, n=1500),
}


@pytest.mark.parametrize("shape", SHAPE_FACTORIES)
@pytest.mark.parametrize("has_noise", [False, True])
def test_defaults_recover_clusters(shape, has_noise, rng):
    X, y = SHAPE_FACTORIES[shape](rng)
    if has_noise:
        X, y = add_uniform_noise(X, y, rng)
    model = DTMClustering().fit(X)
    assert model.n_clusters_ == y.max() + 1
    assert adjusted_rand_score(y[y >= 0], model.labels_[y >= 0]) > 0.93
    assert not has_noise or np.mean(model.labels_[y < 0] == -1) > 0.5


def test_unimodal_samples_get_one_cluster(rng):
    samples = [
        draw(size=(n_samples, n_features))
        for draw in (rng.normal, rng.uniform, rng.exponential, rng.laplace)
        for n_samples in (100, 1000)
        for n_features in (1, 2, 4, 8, 30)
    ]
    assert np.mean([DTMClustering().fit(X).n_clusters_ == 1 for X in samples]) >= 0.9


def test_digits_are_recovered():
    X, y = load_digits(return_X_y=True)
    assert adjusted_rand_score(y, DTMClustering().fit_predict(normalize(X))) > 0.8


@pytest.mark.parametrize("kind", CLOUD_KINDS)
def test_labels_ignore_row_order_and_match_predict(kind, rng):
    X = make_cloud(kind, 300, 2, rng)
    order = rng.permutation(300)
    model = DTMClustering(3).fit(X)
    assert_array_equal(np.unique(model.labels_[model.labels_ >= 0]), range(3))
    assert_array_equal(model.labels_[model.mode_indices_], range(3))
    assert_array_equal(model.predict(X), model.labels_)
    assert_array_equal(DTMClustering(3).fit_predict(X[order]), model.labels_[order])


@pytest.mark.parametrize("n_clusters", [1, 2, 7, 60, 160])
def test_n_clusters_is_exact_and_get_labels_matches_refit(n_clusters, rng):
    X = make_noisy_blobs(rng, n=200)[0]
    labels = DTMClustering(n_clusters, contamination=0).fit_predict(X)
    assert_array_equal(np.unique(labels), range(n_clusters))
    assert_array_equal(DTMClustering(contamination=0).fit(X).get_labels(n_clusters), labels)


def test_unreachable_n_clusters_warns_with_cause(rng):
    with pytest.warns(UserWarning, match="only 3 distinct inliers") as record:
        model = DTMClustering(5).fit(np.eye(3).repeat(20, axis=0))
    assert (model.n_clusters_, record[0].filename) == (3, __file__)

    X, y = make_noisy_blobs(rng, noise=0)
    graph = KNeighborsTransformer(n_neighbors=30).fit_transform(X)
    model = DTMClustering(2, contamination=0, metric="precomputed")
    with pytest.warns(UserWarning, match="joins the 3 components"):
        assert adjusted_rand_score(y, model.fit_predict(graph)) == 1


def test_disconnected_neighbor_graph_merges_nearest_components_first(rng):
    y = np.arange(400) % 4
    X = rng.normal(size=(400, 2)) + np.array([0, 50, 1000, 1050])[y, None]
    model = DTMClustering(contamination=0).fit(X)
    assert adjusted_rand_score(y, model.labels_) == 1
    assert adjusted_rand_score(y // 2, model.get_labels(2)) == 1


@pytest.mark.parametrize("step", [0.5, 1, 2])
def test_lattice_creates_no_clusters(step, rng):
    X, y = make_noisy_blobs(rng, noise=0, n=3000)
    assert adjusted_rand_score(y, DTMClustering().fit_predict((X / step).round())) > 0.99
    assert DTMClustering().fit((X[y == 0] / step).round()).n_clusters_ == 1


def test_repeating_every_row_changes_nothing(rng):
    X = make_noisy_blobs(rng)[0]
    labels = DTMClustering().fit_predict(X)
    assert_array_equal(DTMClustering().fit_predict(X.repeat(5, axis=0)), labels.repeat(5))


def test_weights_are_repeat_counts(rng):
    X = make_noisy_blobs(rng)[0]
    counts = rng.integers(4, size=len(X))
    weighted = DTMClustering().fit(X, sample_weight=counts)
    repeated = DTMClustering().fit(X.repeat(counts, axis=0))
    assert_array_equal(weighted.labels_.repeat(counts), repeated.labels_)
    assert_allclose(weighted.persistences_, repeated.persistences_)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "canberra"])
def test_precomputed_distances_give_same_clusters(metric, rng):
    X = make_noisy_blobs(rng, noise=0, n=300)[0] + 100
    X[-20:] = X[:20]
    queries = X[:40] + rng.normal(size=(40, 2)) / 5
    expected = DTMClustering(contamination=0, metric=metric).fit(X)
    scipy_metric = metric.replace("manhattan", "cityblock")
    model = DTMClustering(contamination=0, metric="precomputed").fit(cdist(X, X, scipy_metric))
    assert model.n_clusters_ == 3
    assert_array_equal(model.labels_, expected.labels_)
    assert_array_equal(model.predict(cdist(queries, X, scipy_metric)), expected.predict(queries))


def test_sparse_documents_cluster_by_topic(rng):
    y = np.arange(600) % 4
    X = sparse.csr_array(rng.poisson(np.where(np.arange(400) % 4 == y[:, None], 0.4, 0.01)))
    assert adjusted_rand_score(y, DTMClustering(metric="cosine").fit_predict(X)) > 0.95


def test_missing_values_create_no_clusters(rng):
    y = np.arange(900) % 3
    X = rng.normal(size=(900, 6)) + 6 * y[:, None]
    X[rng.random(X.shape) < 0.1] = np.nan
    model = DTMClustering(metric="nan_euclidean").fit(X)
    assert adjusted_rand_score(y, model.labels_) > 0.95
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize("contamination", [0, 0.05, 0.3])
def test_contamination_is_fraction_of_outliers(contamination, rng):
    labels = DTMClustering(contamination=contamination).fit_predict(make_noisy_blobs(rng)[0])
    assert np.mean(labels == -1) == pytest.approx(contamination, abs=0.002)


def test_zero_contamination_assigns_noise_to_default_clusters(rng):
    X, _ = add_uniform_noise(*SHAPE_FACTORIES["moons"](rng), rng)
    default_labels = DTMClustering().fit_predict(X)
    model = DTMClustering(contamination=0).fit(X)
    assert_array_equal(np.unique(model.labels_), [0, 1])
    assert_array_equal(model.labels_[default_labels >= 0], default_labels[default_labels >= 0])
    assert_array_equal(model.predict(X), model.labels_)


def test_gap_that_barely_disconnects_graph_is_not_significant():
    spacings = np.where(np.arange(2000) == 1000, 13, 1)
    assert DTMClustering().fit(spacings.cumsum()[:, None]).n_clusters_ == 1


def test_similarity_matrix_is_rejected(rng):
    X = rng.normal(size=(50, 2))
    with pytest.raises(ValueError, match="similarity matrix"):
        DTMClustering(metric="precomputed").fit(np.exp(-cdist(X, X)))


def test_predict_labels_new_samples_and_outliers(rng):
    X, y = make_noisy_blobs(rng, noise=0, n=1200)
    model = DTMClustering().fit(X[:900])
    assert adjusted_rand_score(y[900:], model.predict(X[900:])) > 0.95
    assert_array_equal(model.predict([[0, 0], [500, 500]]), [-1, -1])


def test_min_cluster_size_merges_smaller_groups(rng):
    X = rng.normal(size=(1060, 2)) + np.repeat([0, 30, 45], [500, 500, 60])[:, None]
    counts = [DTMClustering(min_cluster_size=size).fit(X).n_clusters_ for size in (40, 80)]
    assert counts == [3, 2]


def test_subsampled_graph_keeps_labels_and_invariance(rng):
    X, y = make_noisy_blobs(rng, d=8, noise=0, n=4000)
    order = rng.permutation(4000)
    with (
        mock.patch.multiple(ivf_index, MAX_EXACT_PAIRS=300**2, _MAX_EXACT_OPERATIONS=0),
        mock.patch.object(mode_seeking, "_MIN_GRAPH_SIZE", 500),
    ):
        model = DTMClustering().fit(X)
        shuffled_labels = DTMClustering().fit_predict(X[order])
    assert len(model.weights_) < 1000
    assert adjusted_rand_score(y, model.labels_) > 0.98
    assert_array_equal(model.predict(X), model.labels_)
    assert_array_equal(shuffled_labels, model.labels_[order])


@pytest.mark.parametrize("X", [[[1.0], [2]], np.ones((30, 2))], ids=["two rows", "equal rows"])
def test_degenerate_data_gets_one_cluster(X):
    assert_array_equal(DTMClustering().fit_predict(X), 0)


@pytest.mark.parametrize(
    "params",
    [
        {"n_clusters": 0},
        {"m": "local"},
        {"m": 2},
        {"min_cluster_size": 0.5},
        {"contamination": 0.6},
    ],
)
def test_invalid_parameter_is_named(params, rng):
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(params))}\b"):
        DTMClustering(**params).fit(rng.normal(size=(20, 2)))
