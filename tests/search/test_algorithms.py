"""Tests of every search algorithm against the reference implementation of the DTM."""

import numpy as np
import pytest
from helpers import reference
from helpers.data import CLOUD_KINDS, make_cloud, mass_strategy, rng_strategy
from helpers.mocks import ALGORITHMS, force_algorithm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import pairwise_distances

from skdtm import DTMOutlierScorer, DTMTransformer
from skdtm._search.reduction import MassSpec, NormalizedWeights, compute_dtm_from_neighbors


def compute_reference_dtm(X, queries, m, *args):
    """Return the DTM and its tolerance: 1e-9 relative, plus the effect of round-off in `m`.

    The latter matters when the last neighbor has under 1e-7 of the mass and most of the cost.
    """
    value, perturbed = (
        reference.compute_dtm(X, queries, mass, *args) for mass in (m, m * (1 - 1e-15))
    )
    return value, 1e-9 * value + np.abs(value - perturbed)


def assert_algorithms_match_reference(X, queries, m, q, weights, checked_rows=slice(None)):
    expected, tolerance = compute_reference_dtm(X, queries[checked_rows], m, q, weights)
    expected_leave_one_out, leave_one_out_tolerance = compute_reference_dtm(
        X, X[checked_rows], m, q, weights, True
    )
    for algorithm in ALGORITHMS:
        with force_algorithm(algorithm):
            model = DTMTransformer(m, q=q).fit(X, sample_weight=weights)
            # Only in the query tree does the computation for a query depend on the other queries.
            actual = (
                model.transform(queries)[checked_rows]
                if algorithm == "query_tree"
                else model.transform(queries[checked_rows])
            )
            assert (np.abs(actual[:, 0] - expected) <= tolerance).all(), algorithm
            scorer = DTMOutlierScorer(m, q=q, contamination=0.1).fit(X, sample_weight=weights)
            assert (
                np.abs(scorer.transform(X[checked_rows])[:, 0] - expected_leave_one_out)
                <= leave_one_out_tolerance
            ).all(), algorithm


@pytest.mark.parametrize("kind", CLOUD_KINDS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("d", "m", "q"), [(2, 0.2013, 2), (3, 0.05, np.inf), (2, 0.03, 1)])
def test_algorithms_match_reference_on_clouds_that_trigger_pruning(kind, weighted, d, m, q, rng):
    X = make_cloud(kind, 2000, d, rng)
    queries = np.vstack([X[:1500], make_cloud(kind, 500, d, rng)])
    weights = rng.exponential(size=len(X)) if weighted else None
    assert_algorithms_match_reference(X, queries, m, q, weights, slice(None, None, 9))


@settings(max_examples=150)
@given(
    rng_strategy,
    st.sampled_from(CLOUD_KINDS),
    st.integers(3, 600),
    st.sampled_from([1, 2, 3, 40]),
    mass_strategy,
    st.sampled_from([1, 1.5, 2, 3, 200, np.inf]),
    st.sampled_from([0, 1, 6]),
)
def test_algorithms_match_reference_at_extreme_scales_and_weights(rng, kind, n, d, m, q, decades):
    X = make_cloud(kind, n, d, rng) * 10.0 ** rng.integers(-30, 30)
    weights = 10 ** rng.uniform(-decades, decades, n)
    weights[0] += 1 if decades else 0
    assert_algorithms_match_reference(
        X, np.vstack([X[:20], X[:20] * 1.5]), m, q, weights, slice(40)
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("q", [1, 2, 3])
def test_dtm_matches_gudhi_for_integer_neighbor_counts(algorithm, q, rng):
    from gudhi.point_cloud.dtm import DistanceToMeasure

    X, queries = rng.normal(size=(2, 1000, 3))
    with force_algorithm(algorithm):
        actual = DTMTransformer([0.07, 0.001, 0.3], q=q).fit(X).transform(queries)
    for column, k in zip(actual.T, (70, 1, 300), strict=True):
        gudhi_dtm = DistanceToMeasure(k, q=q, implementation="ckdtree").fit(X)
        assert_allclose(column, gudhi_dtm.transform(queries), rtol=1e-9)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", ["gaussian", "heavy tails"])
def test_unsorted_masses_match_reference(algorithm, kind, rng):
    X, m = make_cloud(kind, 6000, 2, rng), [0.2, 0.1, 0.15, 0.6, 0.1, 1e-5]
    with force_algorithm(algorithm):
        actual = DTMTransformer(m).fit(X).transform(X if algorithm == "query_tree" else X[:60])
    assert_allclose(
        actual[:60].T, [reference.compute_dtm(X, X[:60], mass) for mass in m], rtol=1e-9
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_mass_round_off_adds_no_neighbor(algorithm):
    with force_algorithm(algorithm):
        model = DTMTransformer(0.07, q=np.inf).fit(np.c_[:100.0])
        assert model.transform([[0]]) == 6


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("metric", ["cityblock", "chebyshev", "haversine", "cosine"])
@pytest.mark.parametrize("q", [1, 2, np.inf])
def test_non_euclidean_metrics_match_reference(algorithm, metric, q, rng):
    X, weights = rng.uniform(-1.5, 1.5, (2000, 2)) ** [3, 1] / [3, 0.5], rng.random(2000)
    with force_algorithm(algorithm):
        model = DTMTransformer([0.08, 0.9], q=q, metric=metric).fit(X, sample_weight=weights)
        actual = model.transform(X if algorithm == "query_tree" else X[:60])
    distances = pairwise_distances(X[:60], X, metric=metric)
    expected = [
        reference.compute_dtm(X, None, m, q, weights, distances=distances) for m in (0.08, 0.9)
    ]
    assert_allclose(actual[:60].T, expected, rtol=1e-9)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_high_power_does_not_underflow_for_disparate_radii(algorithm):
    X = np.c_[np.r_[1e-8:1.02e-8:3j, 1:2:7j]]
    with force_algorithm(algorithm):
        actual = DTMTransformer([0.3, 1], q=60).fit(X).transform([[0]])
    assert_allclose(actual.T, [reference.compute_dtm(X, [[0]], m, 60) for m in (0.3, 1)], 1e-9)


@pytest.mark.parametrize(("q", "expected"), [(1, 9 / 4), (2, np.sqrt(23 / 4))])
def test_missing_mass_is_assigned_last_neighbor_distance(q, expected):
    spec = MassSpec(NormalizedWeights.from_weights(np.ones(10)), np.array([0.4]), q)
    actual = compute_dtm_from_neighbors(
        np.array([[1.0, 2, 3]]), np.ones((1, 3)), np.zeros(1), spec, 0
    )
    assert actual.item() == pytest.approx(expected)
