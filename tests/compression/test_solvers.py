"""The projected L-BFGS solver, and the float32 and threaded evaluation of its objective."""

import threading

import numpy as np
import pytest
from helpers.data import rng_strategy
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import lsq_linear
from scipy.spatial.distance import cdist

from skdtm import MeasureCompressor
from skdtm._energy import kernel_sums, targets
from skdtm._energy.kernel_sums import Float32Block
from skdtm._energy.kernels import Kernel
from skdtm.compression._solvers import SolverOptions, run_lbfgs


@settings(max_examples=20)
@given(rng_strategy)
def test_lbfgs_solves_bounded_least_squares(rng):
    A, b = rng.normal(size=(30, 8)), 5 * rng.normal(size=30)

    def compute_objective(x):
        assert np.abs(x).max() <= 0.5
        residuals = A @ x - b
        return residuals @ residuals / 2, A.T @ residuals

    options = SolverOptions(500, tol=1e-12, bounds=np.array([[-0.5], [0.5]]))
    result = run_lbfgs(compute_objective, np.ones(8), np.linalg.inv(A.T @ A).dot, 1, options)
    assert result.converged
    assert_allclose(result.centers, lsq_linear(A, b, (-0.5, 0.5), "bvls").x, atol=1e-4)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_float32_block_matches_definition(container, rng):
    rows, points, weights = rng.normal(size=(90, 40)), rng.normal(size=(5, 40)), rng.random(90)
    distances = np.hypot(cdist(points, rows), 0.1)
    sums, gradients = Float32Block(container(rows), weights).compute_potential_and_gradient(
        points.astype(np.float32), Kernel("energy", 0.5, 0.1)
    )
    assert_allclose(sums, (distances - 0.1) @ weights, rtol=1e-5)
    expected = np.einsum("kn,knd->kd", weights / distances, points[:, None] - rows)
    assert_allclose(gradients, expected, atol=1e-4)


@pytest.mark.parametrize("params", [{}, {"support": "rows"}, {"solver": "adam"}])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_float32_fit_matches_score_of_float64_fit(container, params, rng, monkeypatch):
    X = container(rng.random((150, 1100)) * (rng.random((150, 1100)) < 0.02))
    model = MeasureCompressor(4, random_state=0, **params)
    expected_score = model.fit(X).score(X)
    with monkeypatch.context() as patch:
        patch.setattr(kernel_sums, "_MIN_FLOAT32_OPERATIONS", 0)
        patch.setattr(kernel_sums.ProductBlock, "distances", None)
        model.fit(X)
    assert model.cluster_centers_.dtype == model.weights_.dtype == np.float64
    assert model.score(X) == pytest.approx(expected_score, rel=0.02)


def test_distant_group_in_many_dimensions_gets_its_point(rng, monkeypatch):
    monkeypatch.setattr(kernel_sums, "_MIN_FLOAT32_OPERATIONS", 0)
    X = rng.normal(size=(10_000, 60))
    X[:2, 7] += 1e8
    model = MeasureCompressor(6, random_state=0).fit(X)
    assert model.weights_[model.cluster_centers_[:, 7] > 1e7] == pytest.approx([2e-4], rel=0.01)


def test_single_partition_uses_threads_with_the_same_result(rng, monkeypatch):
    monkeypatch.setattr(targets, "_MAX_BLOCK_ENTRIES", 1 << 13)
    monkeypatch.setattr(kernel_sums, "_MIN_FLOAT32_OPERATIONS", 0)
    X = rng.normal(size=(1500, 30))
    expected = MeasureCompressor(10, random_state=0).fit(X)
    compute, threads = Float32Block.compute_potential_and_gradient, set()

    def record_thread(*args):
        threads.add(threading.current_thread())
        return compute(*args)

    monkeypatch.setattr(Float32Block, "compute_potential_and_gradient", record_thread)
    actual = MeasureCompressor(10, random_state=0, n_jobs=2).fit(X)
    assert threads - {threading.current_thread()}
    assert_array_equal(actual.cluster_centers_, expected.cluster_centers_)
    assert_array_equal(actual.weights_, expected.weights_)
