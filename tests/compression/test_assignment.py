"""Nearest centers, compared with their definition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from skdtm.compression import _assignment
from skdtm.compression._assignment import find_nearest_centers


@pytest.mark.parametrize("container", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("offset", [0, 1e3, 1e7])
@pytest.mark.parametrize("n_features", [3, 70])
def test_nearest_centers_match_definition_with_ties(n_features, offset, container, rng):
    centers = offset + 2.0 * rng.integers(3, size=(12, n_features))
    X = np.vstack([centers, offset + rng.integers(5, size=(300, n_features))])
    expected = cdist(X, centers)
    distances, labels = find_nearest_centers(container(X), centers)
    assert_allclose(distances, expected.min(axis=1), rtol=1e-9)
    assert_array_equal(labels, expected.argmin(axis=1))
    assert_array_equal(
        find_nearest_centers(container(X), centers, needs_distances=False)[1], labels
    )


@pytest.mark.parametrize("scale", [1e-170, 1e-160, 1e153, 1e160])
def test_nearest_centers_support_extreme_scales(scale, rng):
    X, centers = rng.normal(size=(200, 5)), rng.normal(size=(7, 5))
    distances, labels = find_nearest_centers(X * scale, centers * scale)
    assert_allclose(distances / scale, cdist(X, centers).min(axis=1), rtol=1e-9)
    assert_array_equal(labels, cdist(X, centers).argmin(axis=1))


def test_product_decides_generic_rows(rng, monkeypatch):
    monkeypatch.setattr(_assignment, "_search_exactly", None)
    X, centers = rng.normal(size=(50_000, 20)), rng.normal(size=(100, 20))
    assert_array_equal(find_nearest_centers(X, centers)[1], cdist(X, centers).argmin(axis=1))
