"""Property-based tests of the theorems on the DTM and its signature."""

import numpy as np
import pytest
from helpers.data import apply_random_isometry, mass_strategy, rng_strategy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment, linprog
from scipy.spatial.distance import cdist, pdist

from skdtm import DTMOutlierScorer, DTMSignatureTransformer, DTMTransformer, signature_distance

orders = st.sampled_from([1, 2, 3, np.inf])


def compute_dtm(X, queries, m, q=2, weights=None):
    return DTMTransformer(m, q=q).fit(X, sample_weight=weights).transform(queries)[:, 0]


def compute_wasserstein(X, Y, p):
    costs = cdist(X, Y) ** p
    return costs[linear_sum_assignment(costs)].mean() ** (1 / p)


@given(rng_strategy, mass_strategy, orders)
def test_dtm_is_1_lipschitz(rng, m, q):
    X, queries = rng.normal(size=(2, 40, 2))
    assert (
        pdist(compute_dtm(X, queries, m, q, rng.random(40))[:, None]) <= pdist(queries) + 1e-9
    ).all()


@given(rng_strategy, orders)
def test_dtm_is_nondecreasing_in_m(rng, q):
    X, queries = rng.normal(size=(2, 40, 3))
    values = DTMTransformer(np.sort(rng.random(6)), q=q).fit(X).transform(queries)
    assert (np.diff(values) >= -1e-9).all()


@given(rng_strategy, mass_strategy, st.floats(0, 1))
def test_squared_dtm_is_semiconcave(rng, m, t):
    X, a, b = rng.normal(size=(3, 40, 2))
    value_at_a, value_at_b, value_between = (
        (Y**2).sum(1) - compute_dtm(X, Y, m) ** 2 for Y in (a, b, t * a + (1 - t) * b)
    )
    assert (value_between <= t * value_at_a + (1 - t) * value_at_b + 1e-9).all()


@given(rng_strategy, mass_strategy)
def test_dtm_equals_transport_cost_to_nearest_submeasure(rng, m):
    X, query, weights = rng.normal(size=(20, 2)), rng.normal(size=(1, 2)), rng.random(20)
    capacities = np.column_stack([np.zeros(20), weights / weights.sum()])
    plan = linprog(cdist(query, X)[0] ** 2, A_eq=np.ones((1, 20)), b_eq=[m], bounds=capacities)
    assert compute_dtm(X, query, m, weights=weights) == pytest.approx(np.sqrt(plan.fun / m))


@given(rng_strategy, mass_strategy)
def test_dtm_is_stable_in_w2(rng, m):
    X, noise, queries = rng.normal(size=(3, 30, 2))
    Y = X + noise * rng.random()
    max_difference = np.abs(compute_dtm(X, queries, m) - compute_dtm(Y, queries, m)).max()
    assert max_difference <= compute_wasserstein(X, Y, 2) / np.sqrt(m) + 1e-9


@given(rng_strategy, orders, st.floats(1e-300, 1 / 30))
def test_dtm_equals_nearest_neighbor_distance_for_small_m(rng, q, m):
    X, queries = rng.normal(size=(2, 30, 2))
    assert_allclose(compute_dtm(X, queries, m, q), cdist(queries, X).min(axis=1))


@given(rng_strategy, mass_strategy, orders)
def test_integer_weights_equal_repeated_samples(rng, m, q):
    X, counts = rng.normal(size=(30, 2)), np.append(rng.integers(4, size=28), [1, 2])
    for model in (DTMTransformer(m, q=q), DTMOutlierScorer(m, q=q)):
        repeated = model.fit(X.repeat(counts, axis=0)).transform(X)
        offset = getattr(model, "offset_", 0)
        assert_allclose(model.fit(X, sample_weight=counts).transform(X), repeated, rtol=1e-9)
        assert getattr(model, "offset_", 0) == pytest.approx(offset)


@given(rng_strategy, mass_strategy, orders)
def test_signature_is_invariant_to_isometry_and_permutation(rng, m, q):
    X = rng.normal(size=(40, 3))
    Y = rng.permutation(apply_random_isometry(X, rng))
    assert signature_distance(X, Y, m=m, q=q) < 1e-9
    assert_allclose(*DTMSignatureTransformer(m, q=q).transform([X, Y]), rtol=1e-9)


@given(rng_strategy, mass_strategy)
def test_signature_distance_satisfies_wasserstein_bounds(rng, m):
    X, noise = rng.normal(size=(2, 25, 2))
    Y = X + noise * rng.random()
    distance = signature_distance(X, Y, m=m, q=1, leave_out=False)
    # Any coupling bounds the Gromov-Wasserstein distance; this one pairs samples by index.
    assert distance <= np.abs(cdist(X, X) - cdist(Y, Y)).mean() / m + 1e-9
    assert distance <= (1 + 1 / m) * compute_wasserstein(X, Y, 1) + 1e-9


@given(rng_strategy, mass_strategy, st.floats(0.1, 10))
def test_signature_distance_under_scaling_is_proportional_to_mean_dtm(rng, m, factor):
    X = rng.normal(size=(25, 2))
    expected = abs(1 - factor) * compute_dtm(X, X, m, 1).mean()
    actual = signature_distance(X, factor * X, m=m, q=1, leave_out=False)
    assert actual == pytest.approx(expected, abs=1e-9)
