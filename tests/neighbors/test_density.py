import math

import numpy as np
import pytest
from helpers.data import apply_random_isometry
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.model_selection import GridSearchCV

from skdtm import DTMDensity
from skdtm.datasets import make_circle


@pytest.mark.parametrize("k", [1, 7, 100])
@pytest.mark.parametrize(
    ("n_features", "q", "dim"), [(1, None, None), (5, None, None), (3, 1, 2), (2, 7, 2)]
)
def test_density_matches_gudhi(k, n_features, q, dim, rng):
    from gudhi.point_cloud.dtm import DTMDensity as GudhiDensity

    X, queries = rng.normal(size=(2, 100, n_features))
    expected = GudhiDensity(k, q=q, dim=dim, normalize=True).fit(X).transform(queries)
    actual = DTMDensity(k / 100, q=q, dim=dim).fit(X).score_samples(queries)
    assert_allclose(np.exp(actual), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("m", "q", "density"),
    [(0.375, 1, 2 / (4 * 2 * 2.5)), (0.1, 1, 1 / (4 * 2 * 1)), (0.375, np.inf, 2 / (4 * 2 * 3))],
)
def test_density_supports_fractional_neighbor_count(m, q, density):
    # 1.5 neighbors: the rank sum 1 + 2 / 2, over n V times the distance sum 1 + 3 / 2.
    model = DTMDensity(m, q=q).fit([[1], [3], [8], [9]])
    assert np.exp(model.score_samples([[0]])) == pytest.approx(density)


def test_integer_weights_equal_repeated_samples(rng):
    X, queries, weights = *rng.normal(size=(2, 60, 2)), rng.choice([0, 2, 5], 60)
    weighted = DTMDensity(0.13).fit(X, sample_weight=weights)
    repeated = DTMDensity(0.13).fit(X.repeat(weights, axis=0))
    assert_allclose(weighted.score_samples(queries), repeated.score_samples(queries))
    assert weighted.score(queries, sample_weight=weights) == pytest.approx(
        repeated.score(queries.repeat(weights, axis=0))
    )


@pytest.mark.parametrize("weight_scale", [1e-200, 1e-3, 1, 1e200])
def test_weighted_density_is_correct_at_any_weight_scale(weight_scale, rng):
    X = rng.random((5000, 1))
    model = DTMDensity(0.1).fit(X, sample_weight=weight_scale * X[:, 0])
    assert_allclose(np.exp(model.score_samples([[0.5], [0.8]])), [1, 1.6], rtol=0.15)


def test_high_dimensional_density_matches_integer_arithmetic(rng):
    X, query = rng.integers(100, size=(40, 600)), rng.integers(100, size=600)
    powers = sorted(int(square) ** 300 for square in np.square(X - query).sum(axis=1))
    log_ball_volume = 300 * math.log(math.pi) - math.log(math.factorial(300))
    expected = math.log(1 + 2 + 3 + 4) - math.log(40 * sum(powers[:4])) - log_ball_volume
    assert DTMDensity(0.1).fit(X).score_samples([query]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_density_is_equivariant_to_scaling(scale, rng):
    X = rng.normal(size=(200, 3))
    Y, shift = apply_random_isometry(X, rng) * scale, 3 * np.log(scale)
    baseline, scaled = DTMDensity().fit(X[:150]), DTMDensity().fit(Y[:150])
    assert_allclose(scaled.score_samples(Y) + shift, baseline.score_samples(X), atol=1e-8)
    assert scaled.score(Y[150:]) + 50 * shift == pytest.approx(baseline.score(X[150:]))


def test_dim_1_gives_density_along_curve():
    X = make_circle(4000, noise=0, random_state=0)
    log_densities = DTMDensity(dim=1).fit(X).score_samples(X[:300])
    assert np.exp(log_densities).mean() == pytest.approx(1 / (2 * np.pi), rel=0.05)


@pytest.mark.parametrize("n_features", [1, 2, 10, 300])
def test_grid_search_selects_interior_mass(n_features, rng):
    X = rng.normal(size=(600, n_features))
    X[::2] = X[::2] / 5 + 3
    search = GridSearchCV(DTMDensity(), {"m": [0.002, 0.01, 0.04, 0.15, 0.6, 1]}, cv=3).fit(X)
    assert 0.01 <= search.best_params_["m"] <= 0.15


def test_score_approximates_true_log_likelihood(rng):
    X, held_out = rng.normal(size=(2, 3000, 2))
    expected = multivariate_normal([0, 0]).logpdf(held_out).mean()
    assert DTMDensity().fit(X).score(held_out) / 3000 == pytest.approx(expected, abs=0.1)


def test_atom_has_infinite_density_and_negative_infinite_score():
    model = DTMDensity(0.5).fit([[0], [0], [0], [1]])
    assert model.score_samples([[0]]) == np.inf
    assert model.score([[0], [2]]) == -np.inf


@pytest.mark.parametrize("params", [{"m": 0}, {"q": 0.5}, {"dim": 0}, {"dim": np.inf}])
def test_invalid_parameters_raise(params):
    with pytest.raises(ValueError, match=f"^{next(iter(params))} "):
        DTMDensity(**params).fit([[0], [1]])


def test_score_raises_for_one_unique_sample():
    with pytest.raises(ValueError, match="2 distinct"):
        DTMDensity().fit([[0], [1]]).score([[3], [3]])
