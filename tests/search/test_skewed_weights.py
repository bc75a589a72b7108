"""Tests that many duplicates, or one large weight, do not increase the cost of other queries."""

import numpy as np
import pytest
from helpers import reference
from helpers.mocks import force_algorithm, spy_on
from numpy.testing import assert_allclose

from skdtm import DTMOutlierScorer, DTMTransformer
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._search import index, kd_tree, query_tree_jit, reduction
from skdtm._search.reduction import NormalizedWeights
from skdtm._search.tiled import TiledSearch
from skdtm._utils.parallel import SERIAL

N_POINTS = 4000


@pytest.fixture
def skewed_measure(rng):
    """Return a measure whose excluded weight is 400 at the first point and 1 at the others."""
    weights = np.r_[400.0, np.ones(N_POINTS - 1)]
    return EmpiricalMeasure(rng.normal(size=(N_POINTS, 2)), weights, excluded_weights=weights)


def assert_dtm_matches_reference(measure, actual, m):
    X, weights = measure.points, measure.weights
    assert_allclose(actual[0], reference.compute_dtm(X, X[:1], m, 2, weights, leave_out=400), 1e-9)
    assert_allclose(
        actual[1:30, 0], reference.compute_dtm(X, X[1:30], m, 2, weights, leave_out=1), 1e-9
    )


@pytest.mark.parametrize(
    ("algorithm", "owner", "name"),
    [
        ("kd_tree", kd_tree.KDTreeSearch, "kneighbors"),
        ("brute_force", reduction, "select_k_smallest"),
    ],
)
def test_neighbor_count_is_not_inflated_by_high_weight_point(
    algorithm, owner, name, skewed_measure
):
    with force_algorithm(algorithm), spy_on(owner, name) as search:
        actual = skewed_measure.compute_training_dtm(np.array([6 / N_POINTS]), 2)
    n_neighbors_queried = sum(len(call.args[-2]) * call.args[-1] for call in search.call_args_list)
    assert 0 < n_neighbors_queried < 25 * N_POINTS
    assert_dtm_matches_reference(skewed_measure, actual, 6 / N_POINTS)


def test_high_weight_point_loosens_only_nearby_query_tree_bounds(skewed_measure):
    with force_algorithm("query_tree"), spy_on(query_tree_jit, "traverse_query_tree") as kernel:
        actual = skewed_measure.compute_training_dtm(np.array([0.05]), 2)
    assert_dtm_matches_reference(skewed_measure, actual, 0.05)
    # The upper bound of a query is the squared radius beyond which its box discarded points.
    queries, box_buffers = kernel.call_args_list[0].args[1], kernel.call_args_list[0].args[-1]
    squared_radii = skewed_measure.compute_dtm(queries, np.array([0.05]), np.inf)[:, 0] ** 2
    assert np.median(box_buffers.upper_bounds / squared_radii) < 1.5


def test_neighbor_count_estimate_clips_weights_to_target():
    weights = NormalizedWeights.from_weights(np.r_[1e9, np.ones(999)])
    targets = np.array([100 / weights.scale])
    assert weights.estimate_neighbor_counts(targets) == pytest.approx(100 / 1.099)


def test_mass_of_many_low_weight_points_does_not_select_kd_tree(rng):
    X, weights = rng.normal(size=(9000, 2)), np.r_[1e7, np.ones(8999)]
    with spy_on(index, "call_search") as call:
        DTMTransformer(0.0005).fit(X, sample_weight=weights).transform(X[:200])
    assert not isinstance(call.call_args.args[0], kd_tree.KDTreeSearch)


def test_kneighbors_algorithm_is_independent_of_weights(rng):
    X, weights = rng.normal(size=(9000, 2)), np.r_[1e9, np.ones(8999)]
    with spy_on(index, "_call_kneighbors") as call:
        index.NeighborIndex(X, weights, 2).kneighbors(X, 5, SERIAL)
    assert isinstance(call.call_args.args[0][0], kd_tree.KDTreeSearch)


def test_default_scorer_uses_small_k_with_many_duplicates(rng):
    X = rng.normal(size=(20_000, 3))
    X[:2000] = 0
    with spy_on(kd_tree.KDTreeSearch, "kneighbors") as search:
        DTMOutlierScorer().fit(X)
    assert max(call.args[2] for call in search.call_args_list) < 100


@pytest.mark.parametrize(
    ("algorithm", "search_class"), [("kd_tree", kd_tree.KDTreeSearch), ("tiled", TiledSearch)]
)
def test_queries_among_low_weight_points_fall_back_from_kneighbors(algorithm, search_class, rng):
    X = rng.normal(size=(2000, 2)) + 50 * (np.arange(2000) % 2)[:, None]
    weights = np.where(np.arange(2000) % 2, 1e-9, 1)
    with force_algorithm(algorithm), spy_on(search_class, "kneighbors") as kneighbors_spy:
        actual = DTMTransformer(0.005).fit(X, sample_weight=weights).transform(X[:20])
    assert max(call.args[2] for call in kneighbors_spy.call_args_list) <= 512
    assert_allclose(actual[:, 0], reference.compute_dtm(X, X[:20], 0.005, 2, weights), 1e-9)
