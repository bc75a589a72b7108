"""Free centers stay within the range of each feature."""

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import norm

from skdtm import MeasureCompressor, MeasureFamilyCompressor, energy_distance
from skdtm.compression._solvers import UNBOUNDED, run_lbfgs


def make_proportions(rng, n_samples=400):
    return rng.dirichlet(np.full(30, 0.2), n_samples)


def assert_within_range(centers, X):
    assert (centers >= X.min(axis=0)).all()
    assert (centers <= X.max(axis=0)).all()


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"weights": "uniform"},
        {"solver": "adam"},
        {"kernel": "gaussian"},
        {"n_clusters": 260},
        {"init": np.full((6, 30), -1.0)},
    ],
)
def test_solver_keeps_centers_within_range(params, rng, monkeypatch):
    """The final clip, which removes rounding errors, must have nothing else to remove."""
    monkeypatch.setattr(
        "skdtm.compression._problem.Problem.restore_centers",
        lambda problem, centers: problem.scaling.inverse_transform(centers),
    )
    X = make_proportions(rng)
    centers = MeasureCompressor(6, random_state=0).set_params(**params).fit(X).cluster_centers_
    assert np.abs(centers - centers.clip(X.min(axis=0), X.max(axis=0))).max() < 1e-7


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_range_is_exact_and_ignores_zero_weight_rows(container, rng):
    X = 0.1 + make_proportions(rng)
    padded, weights = np.vstack([X, np.full(30, -5)]), np.append(np.ones(400), 0)
    model = MeasureCompressor(6, random_state=0).fit(container(padded), sample_weight=weights)
    assert_within_range(model.cluster_centers_, X)


def test_partial_fit_keeps_centers_within_range(rng):
    X, model = make_proportions(rng), MeasureCompressor(6, random_state=0)
    for stop in (100, 200, 300):
        assert_within_range(model.partial_fit(X[stop - 100 : stop]).cluster_centers_, X[:stop])


def test_constrained_fit_outperforms_clipped_unconstrained_fit(rng):
    X = make_proportions(rng)
    constrained, unconstrained = (MeasureCompressor(10, random_state=0) for _ in range(2))
    unconstrained._constrains_centers = False
    assert unconstrained.fit(X).cluster_centers_.min() < -0.01
    clipped = unconstrained.cluster_centers_.clip(X.min(axis=0), X.max(axis=0))
    clipped_error = energy_distance(X, clipped, None, unconstrained.weights_, squared=True)
    assert -constrained.fit(X).score(X) < clipped_error


def test_partial_fit_after_fit_distribution_keeps_the_distribution():
    model = MeasureCompressor(4, n_init=1, random_state=0).fit_distribution(norm())
    model.partial_fit([[0.1]], sample_weight=[0.1])
    assert model.cluster_centers_.min() < -1 < 1 < model.cluster_centers_.max()


@pytest.mark.parametrize("n_parameters", [1, 2])
def test_family_stays_within_range(n_parameters, rng):
    samples = [make_proportions(rng, 100) for _ in range(6)]
    u = rng.random((6, n_parameters))
    model = MeasureFamilyCompressor(6, random_state=0).fit(samples, u)
    assert_within_range(model.cluster_centers_, np.vstack(samples))
    interior_u = rng.uniform(u.min(axis=0), u.max(axis=0), (50, n_parameters))
    assert_within_range(model.predict(interior_u), np.vstack(samples))


def test_constrained_family_scores_higher_than_clipped_family(rng, monkeypatch):
    samples = [rng.dirichlet(np.full(30, 0.1), 300) for _ in range(3)]
    u = [0, 1, 2]
    model = MeasureFamilyCompressor(10, random_state=0)
    constrained_score = model.fit(samples, u).score(samples, u)
    monkeypatch.setattr(
        "skdtm.compression._family_solver.run_lbfgs",
        lambda *args: run_lbfgs(*args[:-1], args[-1]._replace(bounds=UNBOUNDED)),
    )
    assert constrained_score > 0.99 * model.fit(samples, u).score(samples, u)


def test_family_extrapolates_beyond_range():
    samples = [np.linspace(shift, shift + 1, 101) for shift in (0, 1)]
    model = MeasureFamilyCompressor(1, random_state=0).fit(samples, [0, 1])
    assert model.predict([-3, 5]).ravel() == pytest.approx([-2.5, 5.5], abs=0.1)
