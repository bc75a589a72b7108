"""Tests of model selection by the unsupervised score of the filter."""

import numpy as np
import pytest
from helpers.data import make_noisy_blobs
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN, HDBSCAN, AgglomerativeClustering, KMeans
from sklearn.datasets import load_digits, load_wine, make_moons
from sklearn.metrics import adjusted_rand_score, rand_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import DTMClustering, DTMOutlierScorer, OutlierFilter
from skdtm.outliers._cluster_agreement import compute_agreement, compute_reference_labels

KMEANS = KMeans(n_init=3, random_state=0)


def search_best_param(model, name, values, X):
    search = GridSearchCV(model, {name: values}, cv=3, refit=False, error_score="raise")
    return search.fit(X).best_params_[name]


def search_n_clusters(X, values):
    return search_best_param(OutlierFilter(KMEANS), "estimator__n_clusters", values, X)


def test_agreement_matches_rand_indices(rng):
    """The indices draw pairs without replacement, which makes no difference at this size."""
    labels = rng.integers(-1, 4, size=200)
    coarse, fine = (np.where(rng.random(200) < 0.8, labels // size, 0) for size in (2, 1))
    counts = 1000 * rng.integers(1, 4, size=200)
    expected = adjusted_rand_score(labels.repeat(counts), fine.repeat(counts))
    assert compute_agreement(labels, np.array([coarse, fine]), counts) == pytest.approx(
        expected, abs=1e-4
    )
    single = np.zeros((1, 200), int)
    expected = rand_score(labels.repeat(counts), single[0].repeat(counts)) - 1
    assert compute_agreement(labels, single, counts) == pytest.approx(expected, abs=1e-4)


def test_reference_is_default_clustering(rng):
    X = make_noisy_blobs(rng)[0]
    reference_labels = compute_reference_labels(X, np.ones(len(X)), "euclidean", {})
    assert_array_equal(reference_labels[0], DTMClustering().fit_predict(X))


def test_true_curved_clusters_outscore_convex_ones():
    X, _ = make_moons(1200, noise=0.06, random_state=0)
    clusterers = [DBSCAN(0.15), *(KMeans(k, random_state=0) for k in (1, 2, 4, 10))]
    curved_score, *convex_scores = (
        OutlierFilter(clusterer).fit(X[::2]).score(X[1::2]) for clusterer in clusterers
    )
    assert curved_score > 0.95
    assert max(convex_scores) < 0.6


def test_sorted_data_selects_same_n_clusters_as_shuffled(rng):
    X_blobs, y = make_noisy_blobs(rng, k=5, noise=0)
    wine = StandardScaler().fit_transform(load_wine().data)
    for X, n_clusters in (X_blobs[np.argsort(y)], 5), (wine, 3):
        grid = {"estimator__n_clusters": range(1, 8)}
        for cv in 3, KFold(3, shuffle=True, random_state=0):
            search = GridSearchCV(OutlierFilter(KMEANS), grid, cv=cv, refit=False).fit(X)
            assert search.best_params_["estimator__n_clusters"] == n_clusters
            assert search.best_score_ > 0.5


@pytest.mark.parametrize("shape", [(600, 1), (600, 2), (300, 8), (600, 50)])
def test_search_selects_one_cluster_for_gaussian(shape, rng):
    assert search_n_clusters(rng.normal(size=shape) * np.linspace(3, 1, shape[1]), range(1, 7)) == 1


def test_search_selects_about_ten_clusters_for_digits(rng):
    assert search_n_clusters(rng.permutation(load_digits().data), [1, 2, 5, 9, 12, 20, 30]) in (
        9,
        12,
    )


def test_search_finds_clusters_with_one_hot_features(rng):
    X, y = make_noisy_blobs(rng, noise=0, n=900)
    X = np.c_[X / 4, np.eye(3)[y], np.eye(4)[rng.integers(4, size=900)], y == 0]
    assert search_n_clusters(X, [2, 3, 4, 12, 16]) in (3, 12)


@pytest.mark.parametrize(("noise", "k"), [(0, 1), (0, 2), (0.1, 1), (0.1, 2)])
def test_search_selects_true_contamination(noise, k, rng):
    X = rng.normal(size=(1500, 3))
    X[::2, 0] += 3 * (k - 1)  # overlapping clusters, which flagging would separate further
    X[: round(1500 * noise)] = rng.uniform(-20, 20, (round(1500 * noise), 3))
    model = OutlierFilter(KMeans(k, random_state=0)).set_params(detector__m=0.05)
    best_contamination = search_best_param(
        model, "detector__contamination", [0.002, 0.1, 0.2, 0.4], rng.permutation(X)
    )
    assert best_contamination == max(noise, 0.002)


def test_search_finds_curved_clusters():
    X, y = make_moons(900, noise=0.06, random_state=0)
    eps = search_best_param(
        OutlierFilter(DBSCAN()), "estimator__eps", [0.001, 0.04, 0.06, 0.15, 0.6], X
    )
    assert adjusted_rand_score(y, OutlierFilter(DBSCAN(eps)).fit_predict(X)) > 0.95


def test_score_uses_clusterer_preprocessing_and_metric(rng):
    X = make_noisy_blobs(rng, d=3, noise=0, n=300)[0]

    def compute_score(clusterer, data):
        detector = make_pipeline(StandardScaler(with_mean=False), DTMOutlierScorer("local"))
        return OutlierFilter(clusterer, detector=detector).fit(data[::2]).score(data[1::2])

    kmeans = KMeans(3, n_init=3, random_state=0)
    scaled = make_pipeline(StandardScaler(), kmeans)
    assert compute_score(scaled, X * [1, 1e4, 1e-3]) == pytest.approx(compute_score(scaled, X))
    assert compute_score(kmeans, sparse.csr_array(X)) == pytest.approx(compute_score(kmeans, X))
    rays = np.eye(3)[np.arange(300) % 3] + rng.normal(size=(300, 3)) / 30
    cosine_clusterer = AgglomerativeClustering(3, metric="cosine", linkage="average")
    assert compute_score(cosine_clusterer, rays * rng.uniform(0.01, 1, (300, 1))) > 0.9
    X[::7, 0] = np.nan
    assert OutlierFilter(HDBSCAN(copy=True)).fit(X[::2]).score(X[1::2]) > 0.5


def test_filter_score_treats_weights_as_counts_in_any_order(rng):
    X = make_noisy_blobs(rng, n=200)[0]
    model, counts = OutlierFilter(KMeans(5, random_state=0)).fit(X), rng.integers(3, size=200)
    expected = model.score(rng.permutation(X.repeat(counts, axis=0)))
    assert model.score(X, sample_weight=counts) == pytest.approx(expected)
    assert all(0 < model.score(X[:n]) < 1 for n in (1, 2, 3))


def test_search_on_distances_selects_as_on_coordinates():
    X, _ = make_moons(600, noise=0.06, random_state=0)
    sizes = [2, 20, 190]
    name = "estimator__min_cluster_size"
    model = OutlierFilter(HDBSCAN(metric="precomputed", copy=True))
    assert search_best_param(model, name, sizes, cdist(X, X)) == 20
    assert search_best_param(OutlierFilter(HDBSCAN(copy=True)), name, sizes, X) == 20


def test_sorted_fold_refits_clusterer_that_labeled_all_training_samples_noise(rng):
    X = rng.normal(size=(600, 2)) + np.repeat([0, 20], [400, 200])[:, None]
    model = OutlierFilter(HDBSCAN(150, min_samples=190, copy=True)).fit(X[:480])
    assert model.labels_.max() == -1
    assert model.score(X[480:]) > 0.8


def test_nan_error_names_imputer(rng):
    with pytest.raises(ValueError, match=r"(?s)contains NaN.*SimpleImputer"):
        OutlierFilter(KMEANS).fit(np.where(np.eye(20), np.nan, 1))


TIED_DATA_FACTORIES = {
    "rounded": lambda rng: rng.normal(size=(600, 2)).round(),
    "one column": lambda rng: (2 * rng.normal(size=(600, 1))).round(),
    "binary": lambda rng: 1.0 * rng.integers(2, size=(600, 3)),
    "counts": lambda rng: 1.0 * rng.poisson(0.5, (600, 1)),
    "mostly zero": lambda rng: rng.normal(size=(600, 2)) * (rng.random((600, 1)) < 0.4),
}


@pytest.mark.parametrize("kind", TIED_DATA_FACTORIES)
def test_tied_values_give_no_spurious_clusters_or_outliers(kind, rng):
    X = TIED_DATA_FACTORIES[kind](rng)
    # Its zeros are a cluster.
    assert search_n_clusters(X, [1, 2, 3, 4]) == 1 or kind == "mostly zero"
    model = OutlierFilter(KMeans(1)).set_params(detector__m=0.05)
    assert search_best_param(model, "detector__contamination", [0.001, 0.2, 0.45], X) == 0.001


def test_search_finds_clusters_in_rounded_data(rng):
    assert (
        search_n_clusters(
            (make_noisy_blobs(rng, noise=0, n=600)[0] / 2.5).round(), [1, 2, 3, 6, 10]
        )
        == 3
    )
