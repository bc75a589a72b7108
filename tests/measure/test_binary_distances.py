"""Tests of the distances between binary rows, which must equal SciPy's bit for bit."""

import numpy as np
import pytest
from helpers import reference
from helpers.mocks import spy_on
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from skdtm import DTMTransformer
from skdtm._measure import metric_space
from skdtm._measure.binary_distances import BINARY_FORMULAS, BinaryDistances

SCIPY_NAMES = {"matching": "hamming", "sokalmichener": "rogerstanimoto"}
CONTAINERS = [np.asarray, sparse.csr_array]


def compute_distances(metric, queries, points, **params):
    """Return the distances, and whether they came from the bit counts."""
    distances = metric_space.MetricDistances(metric_space.MetricSpace(metric, params), points)
    with spy_on(BinaryDistances, "__call__") as binary_distances:
        return distances(queries), binary_distances.called


@pytest.mark.parametrize("metric", BINARY_FORMULAS)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("n_features", "density", "uses_sparse_product"),
    [(1, 0.5, False), (65, 0.3, False), (256, 0.9, False), (1030, 0.003, True)],
)
def test_binary_distances_equal_scipy(metric, container, n_features, density, uses_sparse_product):
    bits = np.random.default_rng(0).random((600, n_features)) < density
    bits[[0, -1]] = False
    bits[[1, -2]] = True
    distances = BinaryDistances(metric, container(bits[:500]))
    expected = cdist(bits[400:], bits[:500], SCIPY_NAMES.get(metric, metric))
    assert sparse.issparse(distances.transposed) == uses_sparse_product
    assert_array_equal(distances(container(bits[400:])), expected)


@pytest.mark.parametrize("query_container", CONTAINERS)
@pytest.mark.parametrize("point_container", CONTAINERS)
@pytest.mark.parametrize("query_values", [(0, 1), (-1, 1), (-3, 0), (0, 1, 2), (0,), (1,)])
@pytest.mark.parametrize("point_values", [(0, 1), (-1, 1), (-3, 0), (0, 1, 2), (0,), (1,)])
def test_hamming_compares_values(query_container, point_container, query_values, point_values, rng):
    queries = rng.choice(query_values, (5, 70)).astype(float)
    points = rng.choice(point_values, (9, 70)).astype(float)
    actual, _ = compute_distances("hamming", query_container(queries), point_container(points))
    assert_array_equal(actual, cdist(queries, points, "hamming"))


@pytest.mark.parametrize(
    ("metric", "values"), [("hamming", (0, 1)), ("hamming", (-1, 1)), ("jaccard", (0, 1, 2))]
)
def test_binary_rows_use_bit_counts(metric, values, rng):
    X = rng.choice(values, (9, 70)).astype(float)
    assert compute_distances(metric, X, X)[1]


@pytest.mark.parametrize("metric", ["hamming", "jaccard", "matching"])
def test_feature_weights_are_applied(metric, rng):
    X = rng.random((9, 70)) < 0.5
    w = rng.random(70)
    expected = cdist(X, X, SCIPY_NAMES.get(metric, metric), w=w)
    assert_allclose(compute_distances(metric, 1.0 * X, 1.0 * X, w=w)[0], expected)


@pytest.mark.parametrize("metric", ["jaccard", "hamming", "matching"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_dtm_with_all_zero_rows_matches_reference(metric, container, rng):
    X = rng.random((80, 200)) < 0.01
    X[:3] = False
    distances = cdist(X, X, SCIPY_NAMES.get(metric, metric))
    expected = reference.compute_dtm(X, None, 0.1, 2, distances=distances)
    actual = DTMTransformer(0.1, metric=metric).fit_transform(container(X))
    assert_allclose(actual[:, 0], expected)


def test_dice_rejects_all_zero_rows():
    with pytest.raises(ValueError, match=r"metric='dice'.*all-zero samples"):
        DTMTransformer(0.5, metric="dice").fit_transform(np.tri(4, k=-1))
