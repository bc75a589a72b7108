"""Kernel sums compared with their definition, and compiled fits compared with NumPy fits."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from skdtm import MeasureCompressor
from skdtm._energy import kernel_sums
from skdtm._energy.kernels import Kernel


@pytest.mark.parametrize("block_type", [kernel_sums.ProductBlock, kernel_sums.CompiledBlock])
def test_blocks_match_definition(block_type):
    rng, kernel = np.random.default_rng(0), Kernel("energy", 0.5, 0.1)
    for n_rows, n_features in ((1, 1), (7, 2), (1024, 3), (65, 4), (1100, 9)):
        rows, weights = 1e6 + rng.normal(size=(n_rows, n_features)), rng.random(n_rows)
        points, block = (
            np.r_[rows[:1], 1e6 + rng.normal(size=(4, n_features))],
            block_type(rows, weights),
        )
        smoothed_distances = np.hypot(cdist(points, rows), 0.1)
        gradients = np.einsum("kn,knd->kd", weights / smoothed_distances, points[:, None] - rows)
        comparisons = [
            (block.evaluate_kernel(points, kernel), smoothed_distances - 0.1),
            (block.compute_potentials(points, kernel), (smoothed_distances - 0.1) @ weights),
            (
                block.compute_self_potentials(kernel),
                (np.hypot(cdist(rows, rows), 0.1) - 0.1) @ weights,
            ),
            *zip(
                block.compute_potential_and_gradient(points, kernel),
                [(smoothed_distances - 0.1) @ weights, gradients],
                strict=True,
            ),
        ]
        for actual, expected in comparisons:
            assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("offset", "rtol"), [(0, 1e-5), (1e6, 1e-12)])
def test_compiled_gradient_uses_float32_only_near_origin(offset, rtol, rng):
    rows, weights, kernel = rng.normal(size=(3000, 5)), np.ones(3000), Kernel("energy", 0.5, 0.1)
    points = rng.normal(size=(9, 5)) + offset * np.eye(9, 5)
    actual = kernel_sums.CompiledBlock(rows, weights).compute_potential_and_gradient(
        points, kernel
    )[0]
    expected = (np.hypot(cdist(points, rows), 0.1) - 0.1) @ weights
    assert_allclose(actual, expected, rtol=rtol)
    assert (np.abs(actual / expected - 1).max() > 1e-12) == (offset == 0)


def test_compiled_kernels_pass_bounds_checks(tmp_path):
    program = (
        "from test_kernel_sums import *; test_blocks_match_definition(kernel_sums.CompiledBlock)"
    )
    # Numba's cache would return code compiled without the checks.
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program]
    subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)


@pytest.mark.parametrize("params", [{}, {"support": "rows"}, {"solver": "adam"}])
def test_compiled_fit_matches_score_of_numpy_fit(params, rng, monkeypatch):
    X = rng.normal(size=(600, 3)).astype(np.float32)
    X.flags.writeable = False
    model = MeasureCompressor(12, random_state=0, **params)
    expected_score = model.fit(X).score(X)
    monkeypatch.setattr(kernel_sums, "_MIN_COMPILED_PAIRS", 0)
    monkeypatch.setattr(kernel_sums.ProductBlock, "compute_potential_and_gradient", None)
    assert model.fit(X).score(X) == pytest.approx(expected_score, rel=0.03)
