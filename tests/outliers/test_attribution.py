"""Tests of `explain` and `barycenters`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from skdtm import DTMOutlierScorer


@pytest.mark.parametrize(("metric", "p"), [("euclidean", 2), ("cityblock", 1), ("minkowski", 3)])
@pytest.mark.parametrize("q", [1, 2, np.inf])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_explain_matches_definition(metric, p, q, container, rng):
    X, weights = rng.normal(size=(80, 40)), rng.integers(3, size=80)
    queries = np.vstack([X[:9], rng.normal(size=(9, 40))])
    scorer = DTMOutlierScorer(0.13, q=q, metric=metric, metric_params={"p": 3} if p == 3 else None)
    actual = scorer.fit(container(X), sample_weight=weights).explain(container(queries))
    for query, contributions in zip(queries, actual, strict=True):
        terms = np.abs(X - query) ** p
        distances = terms.sum(axis=1) ** (1 / p)
        neighbor_masses = reference.compute_mass_fractions(distances, weights, 0.13, leave_out=True)
        costs = (
            neighbor_masses * (distances / distances[neighbor_masses > 0].max()).clip(max=1) ** q
        )
        feature_costs = costs @ (terms / terms.sum(axis=1, keepdims=True).clip(1e-300))
        assert_allclose(contributions, feature_costs / feature_costs.sum())


def test_explain_uses_mass_that_sets_score(rng):
    X = np.vstack([rng.normal(size=(300, 2)), [30, 0] + rng.normal(size=(20, 2)) * [0.01, 1]])
    assert DTMOutlierScorer().fit(X).explain(X[-20:])[:, 0].min() > 0.9
    assert DTMOutlierScorer("local").fit(X).explain(X[-20:])[:, 1].min() > 0.9


def test_explain_is_uniform_for_ties_and_zero_distance():
    scorer = DTMOutlierScorer(0.001).fit(np.vstack([np.eye(30), np.eye(30)]))
    assert_allclose(scorer.explain([np.zeros(30), np.eye(30)[0]]), 1 / 30)


def test_explain_identifies_shifted_feature(rng):
    X = rng.permutation(scale(load_breast_cancer().data))
    X_shifted, columns = X[300:].copy(), rng.integers(30, size=269)
    X_shifted[np.arange(269), columns] += 3 * np.sign(X_shifted[np.arange(269), columns])
    assert (
        np.mean(DTMOutlierScorer().fit(X[:300]).explain(X_shifted).argmax(axis=1) == columns)
        >= 0.95
    )


@pytest.mark.parametrize(
    ("library", "frame_type"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)]
)
def test_explain_follows_set_output(library, frame_type, rng):
    X = pd.DataFrame(rng.normal(size=(40, 2)), range(5, 45), ["a", "b"])
    scorer = DTMOutlierScorer().fit(X)
    array, frame = scorer.explain(X), scorer.set_output(transform=library).explain(X)
    assert (type(array), type(frame), list(frame.columns)) == (np.ndarray, frame_type, ["a", "b"])
    assert_array_equal(frame, array)
    assert library == "polars" or frame.index.equals(X.index)


@pytest.mark.parametrize(
    "metric", ["cosine", "chebyshev", "mahalanobis", "haversine", "precomputed", "braycurtis"]
)
def test_explain_rejects_non_additive_metrics(metric, rng):
    X = rng.random((9, 9 if metric == "precomputed" else 2))
    with pytest.raises(ValueError, match="sum over features"):
        DTMOutlierScorer(metric=metric).fit(X).explain(X)


def test_barycenters_are_neighbor_means(rng):
    X = rng.normal(size=(41, 3))
    scorer = DTMOutlierScorer(0.1).fit(X)
    neighbor_indices = np.argsort(cdist(X, X))[:, 1:5]  # a tenth of the 40 other samples
    assert_allclose(scorer.barycenters(X), X[neighbor_indices].mean(axis=1))


@pytest.mark.parametrize("m", ["auto", "local", 0.1])
@pytest.mark.parametrize("query_container", [np.asarray, sparse.csr_array])
def test_wide_sparse_attribution_matches_dense(m, query_container, rng):
    X = rng.random((90, 3000)) * (rng.random((90, 3000)) < 0.01)
    X[:8] = 0
    scorer = DTMOutlierScorer(m).fit(sparse.csr_array(X[:70]))
    dense_scorer = DTMOutlierScorer(m).fit(X[:70])
    assert sparse.issparse(scorer._measure_.coordinates)
    for queries in X, X[:1]:
        for method in "explain", "barycenters":
            actual = getattr(scorer, method)(query_container(queries))
            assert_allclose(actual, getattr(dense_scorer, method)(queries), atol=1e-12)
