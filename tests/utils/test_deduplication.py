"""Row hashing, the canonical row order, and ties between equidistant rows."""

import tracemalloc

import numpy as np
import pytest
from helpers import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering

from skdtm import DTMOutlierScorer, OutlierFilter
from skdtm._search import index
from skdtm._utils import deduplication
from skdtm._utils.stats import draw_canonical_sample
from skdtm.compression._assignment import find_nearest_centers


def test_row_matching_is_exact_under_hash_collisions(monkeypatch, rng):
    X, X_new = rng.normal(size=(2, 30, 2))
    model = OutlierFilter(AgglomerativeClustering(3))
    labels = model.fit(X).predict(X_new)
    monkeypatch.setattr(deduplication, "hash_rows", lambda X: np.zeros(X.shape[0], np.uint64))
    actual = DTMOutlierScorer(0.1).fit(X).transform([*X, *X_new])[:, 0]
    assert_allclose(actual, reference.compute_dtm(X, [*X, *X_new], 0.1, leave_out=True))
    assert_array_equal(model.fit(X).predict(X_new), labels)


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute_force"])
def test_nearest_center_breaks_ties_by_lowest_index(algorithm, monkeypatch, rng):
    centers, X = 2.0 * rng.integers(4, size=(90, 3)), 1.0 * rng.integers(7, size=(300, 3))
    monkeypatch.setattr(index, "estimate_algorithm_costs", lambda *_: {algorithm: 0})
    assert_array_equal(find_nearest_centers(X, centers)[1], cdist(X, centers).argmin(axis=1))


def test_canonical_sample_is_proportional_to_weights_in_any_row_order(rng):
    X, weights, order = rng.normal(size=(50, 3)), rng.random(50), rng.permutation(50)
    indices = draw_canonical_sample(X, weights, 200)
    assert_allclose(np.bincount(indices, minlength=50), 200 * weights / weights.sum(), atol=1)
    assert_array_equal(order[draw_canonical_sample(X[order], weights[order], 200)], indices)


def test_nearest_center_bounds_memory_when_all_distances_tie(monkeypatch, rng):
    monkeypatch.setattr(index, "estimate_algorithm_costs", lambda *_: {"kd_tree": 0})
    tracemalloc.start()
    find_nearest_centers(np.full((200, 2), 1e30), rng.normal(size=(5000, 2)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200 * 5000 * 8 / 2
