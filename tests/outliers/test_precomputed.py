"""Tests of precomputed distance matrices and sparse neighbor graphs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import KNeighborsTransformer, NearestNeighbors, kneighbors_graph
from sklearn.pipeline import make_pipeline

from skdtm import DTMOutlierScorer, DTMTransformer


@pytest.mark.parametrize("m", [0.03, "local", [0.01, 0.03]])
@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_graph_matches_dense_scores(m, weighted, rng):
    X, X_test = rng.random((2, 600, 3))  # no background noise, which a graph cannot reveal
    X[:3] += 1
    weights = rng.uniform(0.7, 1.3, 600) if weighted else None
    dense_scorer = DTMOutlierScorer(m).fit(X, sample_weight=weights)
    knn = KNeighborsTransformer(n_neighbors=30).fit(X)
    for graph in (knn.transform(X), kneighbors_graph(X, 30, mode="distance")):
        scorer = DTMOutlierScorer(m, metric="precomputed").fit(graph, sample_weight=weights)
        assert_allclose(scorer.training_scores_, dense_scorer.training_scores_)
        assert np.mean(scorer.predict(knn.transform(X)) != dense_scorer.predict(X)) < 0.01
        for queries in (X, X_test):
            assert_allclose(
                scorer.transform(knn.transform(queries)), dense_scorer.transform(queries)
            )


@pytest.mark.parametrize(("k", "expected_n_neighbors"), [(2, [2]), (5, [5]), (16, [6, 12, 16])])
def test_auto_masses_are_capped_by_graph_degree(k, expected_n_neighbors, rng):
    X = rng.normal(size=(300, 2))
    model = make_pipeline(
        KNeighborsTransformer(n_neighbors=k), DTMOutlierScorer(metric="precomputed")
    )
    assert_array_equal(model.fit(X).predict([[0, 0], [30, 30]]), [1, -1])
    assert_allclose(model[-1].masses_ * 299, expected_n_neighbors)


def test_graph_with_too_few_neighbors_reports_required_count(rng):
    graph = KNeighborsTransformer(n_neighbors=5).fit_transform(rng.normal(size=(201, 2)))
    with pytest.raises(ValueError, match="needs about 20 neighbors"):
        DTMOutlierScorer(0.1, metric="precomputed").fit(graph)


def test_explicit_zeros_in_graph_are_neighbors():
    graph = KNeighborsTransformer(n_neighbors=2).fit_transform([[0], [0], [1], [5]])
    assert_allclose(DTMOutlierScorer(1 / 3, metric="precomputed").fit(graph).dtm_, [0, 0, 1, 4])


def test_infinite_distances_between_components_are_accepted(rng):
    X = rng.normal(size=(100, 2)) + 1e3 * (np.arange(100) % 2)[:, None]
    distances = np.where(cdist(X, X) < 100, cdist(X, X), np.inf)
    for estimator in (DTMTransformer(0.2), DTMOutlierScorer(0.2), DTMOutlierScorer()):
        expected = estimator.fit_transform(X)
        assert_allclose(
            estimator.set_params(metric="precomputed").fit_transform(distances), expected
        )
    with pytest.raises(ValueError, match="finite distance"):
        DTMTransformer(0.6, metric="precomputed").fit_transform(distances)


def test_predict_matches_training_samples_at_float32_precision(rng):
    X = (rng.standard_t(4, (400, 12)) + 3).astype(np.float32)
    pca = PCA(5, svd_solver="full").set_output(transform="polars")
    model = make_pipeline(pca, DTMOutlierScorer(0.01, contamination=0.02))
    assert_array_equal(model.fit_predict(X), model.predict(X))
    scorer = DTMOutlierScorer(0.01, contamination=0.02, metric="precomputed")
    labels = scorer.fit_predict(pairwise_distances(X, metric="cosine"))
    assert_array_equal(scorer.predict(pairwise_distances(X.copy(), X, metric="cosine")), labels)


def test_float32_matrix_with_rounded_diagonal_matches_training_scores(rng):
    X = rng.normal(size=(100, 3))
    matrix = (cdist(X, X) + 2e-5 * np.eye(100)).astype(np.float32)
    scorer = DTMOutlierScorer(0.05, metric="precomputed").fit(matrix)
    assert_allclose(scorer.score_samples(matrix), scorer.training_scores_)


def test_graph_without_diagonal_predicts_new_samples(rng):
    X = rng.normal(size=(300, 2))
    knn = NearestNeighbors(n_neighbors=16).fit(X)
    scorer = DTMOutlierScorer(metric="precomputed").fit(knn.kneighbors_graph(mode="distance"))
    assert_array_equal(
        scorer.predict(knn.kneighbors_graph([[0, 0], [9, 9]], mode="distance")), [1, -1]
    )
