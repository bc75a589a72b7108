import numpy as np
import pytest
from helpers import reference
from helpers.data import CLOUD_KINDS, make_cloud, rng_strategy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.spatial.distance import cdist, pdist

from skdtm import energy_distance, pairwise_signature_distances, signature_distance

kernel_params = st.fixed_dictionaries(
    {
        "kernel": st.sampled_from(["energy", "rational", "gaussian"]),
        "exponent": st.floats(0.05, 0.95),
        "bandwidth": st.floats(0.1, 5),
    }
)


@given(rng_strategy, kernel_params)
def test_energy_distance_matches_reference(rng, kernel):
    X, Y, x_weight, y_weight = (
        rng.normal(size=(30, 3)),
        rng.normal(size=(20, 3)),
        rng.random(30),
        rng.random(20),
    )
    expected = reference.compute_squared_energy(X, Y, x_weight, y_weight, **kernel)
    assert energy_distance(X, Y, x_weight, y_weight, squared=True, **kernel) == pytest.approx(
        expected, rel=1e-8
    )


@given(rng_strategy, kernel_params, st.sampled_from(CLOUD_KINDS))
def test_energy_distance_is_zero_only_for_equal_measures(rng, kernel, kind):
    X, counts = make_cloud(kind, 20, 2, rng), rng.integers(1, 4, 20)
    repeated = rng.permutation(X.repeat(counts, axis=0))
    assert energy_distance(X, repeated, counts, **kernel) == 0
    counts[np.abs(X).max(axis=1).argmin()] += 1
    if np.abs(X).max() < 1e3:  # otherwise the change is below the rounding error
        assert energy_distance(X, repeated, counts, **kernel) > 0
    assert energy_distance(X[:1], X[:1] + 1, **kernel) > 0


def test_energy_distance_matches_reference_on_multi_tile_sparse_input(rng):
    X, Y = rng.normal(size=(2, 1300, 40)) * (rng.random((2, 1300, 40)) < 0.03)
    actual = energy_distance(sparse.csr_array(X), Y, squared=True)
    assert actual == pytest.approx(reference.compute_squared_energy(X, Y), rel=1e-8)


def test_energy_distance_matches_scipy_in_one_dimension(rng):
    x, y, x_weight, y_weight = rng.random((4, 50))
    assert energy_distance(x, y, x_weight, y_weight) == pytest.approx(
        stats.energy_distance(x, y, x_weight, y_weight)
    )


def test_default_bandwidth_equals_median_distance(rng):
    X, Y = rng.normal(size=(2, 21, 2))
    expected = reference.compute_squared_energy(
        X, Y, kernel="gaussian", bandwidth=np.median(pdist([*X, *Y]))
    )
    assert energy_distance(X, Y, kernel="gaussian", squared=True) == pytest.approx(expected)


@pytest.mark.parametrize("leave_out", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_signature_distance_matches_reference(leave_out, weighted, rng):
    clouds = rng.normal(size=(40, 2)), rng.normal(size=(70, 3))
    weights = [rng.random(len(Z)) * (rng.random(len(Z)) < 0.8) for Z in clouds]
    weights = weights if weighted else [None, None]
    signatures = (
        reference.compute_dtm(Z, Z, 0.11, 2, w, leave_out)
        for Z, w in zip(clouds, weights, strict=True)
    )
    expected = pytest.approx(stats.wasserstein_distance(*signatures, *weights))
    params = {"m": 0.11, "leave_out": leave_out}
    assert signature_distance(*clouds, *weights, **params) == expected
    matrices = (cdist(Z, Z) for Z in clouds)
    assert signature_distance(*matrices, *weights, metric="precomputed", **params) == expected


def test_signature_distance_treats_integer_weights_as_duplicates(rng):
    X, counts = rng.normal(size=(50, 2)), rng.integers(4, size=50)
    assert signature_distance(X, X.repeat(counts, axis=0), counts) < 1e-12


def test_leave_out_removes_sample_size_bias(rng):
    X, Y = rng.normal(size=(2000, 50)), rng.normal(size=(60, 50))
    assert signature_distance(X, Y) < 0.3
    assert signature_distance(X, Y, leave_out=False) > 1.3


def test_signature_with_single_sample_mass_equals_nearest_neighbor_distance(rng):
    X = rng.normal(size=(20, 2))
    nearest_distances = np.sort(cdist(X, X))[:, 1]
    assert signature_distance(X, 100 * X) == pytest.approx(99 * nearest_distances.mean())


def test_pairwise_signature_distances_match_signature_distance(rng):
    clouds = [rng.normal(size=(n, 1 + n % 3)) for n in (20, 31, 20, 9, 31, 20)]
    weights = [None, None, rng.random(20), None, None, None]
    samples = list(zip(clouds, weights, strict=True))
    expected = [
        [signature_distance(X, Y, x_weight, y_weight, m=0.2) for Y, y_weight in samples]
        for X, x_weight in samples
    ]
    actual = pairwise_signature_distances(clouds, weights, m=0.2)
    assert_allclose(actual, expected)
    assert_array_equal(actual, actual.T)
    assert_array_equal(pairwise_signature_distances(clouds[:1]), [[0]])


CLOUD_PAIR = [np.eye(2), np.eye(2)]
INVALID_CALLS = {
    r"Y has 1 point": lambda: signature_distance(*CLOUD_PAIR, None, [0, 1]),
    r"x_weight must not be negative": lambda: signature_distance(*CLOUD_PAIR, [-1, 1]),
    r"leave_out must be an instance": lambda: signature_distance(*CLOUD_PAIR, leave_out="no"),
    r"pass \[cloud\]": lambda: pairwise_signature_distances(np.eye(3)),
    r"each of the 2 clouds": lambda: pairwise_signature_distances(CLOUD_PAIR, [None]),
    r"weights\[1\] must have shape": lambda: pairwise_signature_distances(CLOUD_PAIR, [None, [1]]),
    r"past the limit": lambda: pairwise_signature_distances(CLOUD_PAIR * 20_000),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_signature_distances_reject_invalid_input(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(
    ("large_value", "params"), [(1e20, {}), (1e200, {"kernel": "gaussian", "bandwidth": 1})]
)
def test_energy_distance_with_extreme_values_is_accurate_or_raises(large_value, params, rng):
    X, Y = rng.normal(size=(2, 100, 2))
    distances = [energy_distance([*X, [x, 0]], [*Y, [x, 0]], **params) for x in (large_value, 100)]
    assert distances[0] == pytest.approx(distances[1])
    with pytest.raises(ValueError, match="sentinel"):
        energy_distance([*X, [large_value, 0]], [*Y, [large_value, 1]], **params)


def test_default_bandwidth_is_invariant_to_duplicates_and_weight_scale(rng):
    X, Y, counts = rng.normal(size=(50, 2)), 3 * rng.normal(size=(20, 2)), np.arange(1, 21)
    expected = energy_distance(X, Y.repeat(counts, axis=0), kernel="gaussian")
    for factor in (1 / 200, 1, 200):
        actual = energy_distance(X, Y, y_weight=factor * counts, kernel="gaussian")
        assert actual == pytest.approx(expected)
