import numpy as np
import pytest
from helpers.data import rng_strategy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import multivariate_normal, norm, qmc

from skdtm._energy.kernels import KERNEL_NAMES, Kernel
from skdtm._energy.targets import GaussianTarget, RowTarget
from skdtm.compression._objective import compute_objective_and_gradients, evaluate_solution

kernels = st.builds(Kernel, st.sampled_from(KERNEL_NAMES), st.floats(0.1, 0.9), st.floats(0.2, 3))


def make_row_target(rng):
    return RowTarget.from_points(rng.normal(size=(30, 2)), rng.dirichlet(np.ones(30)))


def make_gaussian_target(rng):
    factors = rng.normal(size=(2, 2, 2))
    return GaussianTarget(np.array([0.3, 0.7]), rng.normal(size=(2, 2)), factors @ factors.mT)


@given(
    rng_strategy, kernels, st.sampled_from([make_row_target, make_gaussian_target]), st.booleans()
)
def test_gradient_matches_finite_differences(rng, kernel, make_target, optimize_weights):
    target, (centers, direction) = make_target(rng), rng.normal(size=(2, 4, 2))
    fixed_weights = None if optimize_weights else rng.dirichlet(np.ones(4))
    value, gradients, weights = compute_objective_and_gradients(
        target, kernel, centers, fixed_weights
    )
    backward, central, forward = (
        evaluate_solution(target, kernel, centers + step * direction, fixed_weights).objective
        for step in (-1e-5, 0, 1e-5)
    )
    assert value == pytest.approx(central)
    slope = np.vdot(gradients * weights[:, None], direction)
    assert slope == pytest.approx((forward - backward) / 2e-5, abs=1e-5)


@given(rng_strategy, kernels)
def test_optimal_weights_solve_quadratic_program_on_simplex(rng, kernel):
    target, centers = make_row_target(rng), 2 * rng.normal(size=(6, 2))
    best = evaluate_solution(target, kernel, centers, None)
    expected = minimize(
        lambda w: evaluate_solution(target, kernel, centers, w).objective,
        np.full(6, 1 / 6),
        bounds=[(0, 1)] * 6,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
    )
    assert best.weights.min() >= 0
    assert best.weights.sum() == pytest.approx(1)
    assert best.objective <= expected.fun + 1e-7


def test_gaussian_potential_in_1d_equals_mean_absolute_deviation():
    x = np.linspace(-5, 5, 21)
    target = GaussianTarget(np.ones(1), np.zeros((1, 1)), np.ones((1, 1, 1)))
    expected = 2 * norm.pdf(x) + x * (2 * norm.cdf(x) - 1)
    assert_allclose(
        target.compute_potentials(x[:, None], Kernel("energy", 0.5, 0)), expected, rtol=1e-6
    )


@pytest.mark.parametrize("kernel_name", KERNEL_NAMES)
@pytest.mark.parametrize("covariance", [[[2, 0.9], [0.9, 0.5]], [[1, 1], [1, 1]]])
def test_gaussian_potential_matches_quadrature(kernel_name, covariance, rng):
    dist = multivariate_normal([1, -2], covariance, allow_singular=True)
    nodes = qmc.MultivariateNormalQMC(dist.mean, dist.cov, seed=0).random(2**16)
    kernel, points = Kernel(kernel_name, 0.3, 0.7), rng.normal(size=(5, 2))
    exact = GaussianTarget(np.ones(1), dist.mean[None], dist.cov[None]).compute_potentials(
        points, kernel
    )
    assert_allclose(
        exact,
        RowTarget.from_points(nodes, np.full(2**16, 2**-16)).compute_potentials(points, kernel),
        1e-3,
    )
