"""Tests of `metric="nan_euclidean"`."""

import numpy as np
import pandas as pd
import pytest
from helpers import reference
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics import nan_euclidean_distances

from skdtm import DTMOutlierScorer, DTMTransformer


@pytest.fixture
def data_with_missing_values(rng):
    X = rng.normal(size=(2, 150, 6))
    X[:, :, 1:][rng.random((2, 150, 5)) < 0.2] = np.nan
    return X


@pytest.mark.parametrize("offset", [0, 1e7])
@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_nan_euclidean_dtm_matches_scikit_learn_distances(
    offset, container, data_with_missing_values
):
    X, queries = data_with_missing_values
    X_complete = np.nan_to_num(X)
    for X_train, X_test in ((X, queries), (X, X), (X_complete, queries), (X, X_complete + 1)):
        distances = nan_euclidean_distances(X_test, X_train)
        model = DTMTransformer(0.1, metric="nan_euclidean").fit(container(X_train + offset))
        expected = reference.compute_dtm(X_train, None, 0.1, distances=distances)
        assert_allclose(model.transform(container(X_test + offset))[:, 0], expected, 1e-6)


def test_leave_one_out_dtm_excludes_sample_with_missing_values(data_with_missing_values):
    X = data_with_missing_values[0]
    distances = nan_euclidean_distances(X)
    scorer = DTMOutlierScorer(0.1, metric="nan_euclidean").fit(X)
    expected = reference.compute_dtm(X, None, 0.1, leave_out=True, distances=distances)
    assert_allclose(-scorer.training_scores_, expected)
    assert_allclose(scorer.transform(np.where(np.isnan(X), -np.nan, X))[:, 0], expected)
    contributions = scorer.explain(X)
    assert_allclose(contributions.sum(axis=1), 1)
    assert not contributions[np.isnan(X)].any()


def test_samples_without_common_features_get_rms_distance(rng):
    X = rng.normal(size=(50, 2)) * [1, 3]
    model = DTMOutlierScorer(0.1, metric="nan_euclidean").fit(X)
    assert model.transform([[np.nan] * 2]) == pytest.approx(np.sqrt(np.mean(cdist(X, X) ** 2)))
    assert_allclose(model.explain([[np.nan] * 2])[0], X.var(axis=0) / X.var(axis=0).sum())


def test_zero_distance_due_to_missing_values_counts_as_neighbor():
    X, weights = [[0, np.nan], [0, 5], [9, 9]], [0.5, 2.5, 1]
    scorer = DTMOutlierScorer(1, q=1, metric="nan_euclidean").fit(X, sample_weight=weights)
    assert scorer.dtm_[0] == pytest.approx(9 * np.sqrt(2) / 3.5)
