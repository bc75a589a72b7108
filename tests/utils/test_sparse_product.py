"""Tests of the product of sparse matrices with a dense result."""

import numpy as np
import pytest
from helpers.mocks import spy_on
from numpy.testing import assert_array_equal
from scipy import sparse

from skdtm._utils import sparse_product
from skdtm._utils.sparse_product import SparseProduct

FREQUENCIES = {
    "Zipf": 1 / np.arange(1, 301),
    "rare": np.full(300, 0.02),
    "frequent": np.full(300, 0.9),
    "empty": np.zeros(300),
}


def make_counts(kind, n_rows, rng):
    """Return small integers, whose products are exact, with an all-zero last row."""
    X = rng.integers(-9, 9, (n_rows, 300)) * (rng.random((n_rows, 300)) < FREQUENCIES[kind])
    X[-1] = 0
    return X.astype(float)


@pytest.mark.parametrize("point_kind", FREQUENCIES)
@pytest.mark.parametrize("query_kind", FREQUENCIES)
@pytest.mark.parametrize("container", [sparse.csr_array, np.asarray])
def test_product_equals_dense_product(point_kind, query_kind, container, rng, monkeypatch):
    monkeypatch.setattr(sparse_product, "_CHUNK_ENTRIES", 1000)
    points = make_counts(point_kind, 90, rng)
    queries = make_counts(query_kind, 40, rng)
    sparse_points = sparse.csr_array(points)
    product = SparseProduct(sparse_points)
    out = np.full((40, 90), np.nan)
    assert product(container(queries), out) is out
    assert_array_equal(out, queries @ points.T)
    assert_array_equal(product(container(queries[:1])), queries[:1] @ points.T)
    assert_array_equal(sparse_points.toarray(), points)


@pytest.mark.parametrize(("query_kind", "expected"), [("Zipf", True), ("frequent", False)])
def test_only_sparse_queries_sum_terms(query_kind, expected, rng):
    product = SparseProduct(sparse.csr_array(make_counts("Zipf", 90, rng)))
    with spy_on(SparseProduct, "_sum_sparse_terms") as sum_terms:
        product(sparse.csr_array(make_counts(query_kind, 40, rng)))
    assert sum_terms.called == expected
