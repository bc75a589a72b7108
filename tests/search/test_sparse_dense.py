"""Tests of every pair of fit and query containers, around each feature-count threshold."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import reference
from helpers.mocks import force_algorithm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

from skdtm import DTMOutlierScorer, DTMTransformer


def to_csr_with_int64_indices(X):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


CONTAINERS = [
    np.asarray,
    np.float32,
    sparse.csc_matrix,
    to_csr_with_int64_indices,
    pd.DataFrame,
    pl.DataFrame,
]
pytestmark = pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")


@pytest.mark.parametrize("d", [4, 5, 32, 33, 64, 65, 128, 129])
@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
def test_fit_and_query_containers_match_reference(d, metric, rng):
    X, new_samples = rng.integers(1, 99, (2, 60, d)) * (rng.random((2, 60, d)) < 0.6) * 1.0
    queries = np.vstack([X[:5], new_samples])
    expected = reference.compute_dtm(
        X, None, 0.1, leave_out=True, distances=cdist(queries, X, metric)
    )
    for fit_container in CONTAINERS:
        scorer = DTMOutlierScorer(0.1, metric=metric).fit(fit_container(X))
        for query_container in CONTAINERS:
            assert_allclose(scorer.transform(query_container(queries))[:, 0], expected, 1e-9)


@pytest.mark.parametrize(
    ("algorithm", "d"),
    list(itertools.product(["kd_tree", "tiled", "query_tree", "brute_force_jit"], [33, 128])),
)
def test_compiled_algorithms_accept_sparse_queries(algorithm, d, rng):
    X, queries = rng.random((2, 60, d)) * (rng.random((2, 60, d)) < 0.3)
    with force_algorithm(algorithm):
        actual = DTMTransformer(0.1).fit(X).transform(sparse.csr_array(queries))
    assert_allclose(actual[:, 0], reference.compute_dtm(X, queries, 0.1), 1e-9)
