import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skdtm import datasets


def compute_spiral_residual(X):
    radii = np.hypot(*X.T)
    return np.hypot(X[:, 0] - radii * np.sin(10 * radii), X[:, 1] - radii * np.cos(10 * radii))


def compute_machined_part_residual(X):
    x, y, z = np.abs(X.T)
    outline, hole = np.hypot((x - 1).clip(0), y) - 1, 0.4 - np.hypot(x - 1, y)
    return np.max([outline, hole, z - 0.35], axis=0)


@pytest.mark.parametrize(
    ("make_shape", "compute_residual"),
    [
        (datasets.make_spiral, compute_spiral_residual),
        (datasets.make_circle, lambda X: np.linalg.norm(X, axis=1) - 1),
        (datasets.make_sphere, lambda X: np.linalg.norm(X, axis=1) - 1),
        (datasets.make_torus, lambda X: np.hypot(np.hypot(*X.T[:2]) - 1, X[:, 2]) - 0.4),
        (datasets.make_machined_part, compute_machined_part_residual),
    ],
)
def test_generator_returns_inliers_before_outliers(make_shape, compute_residual):
    X = make_shape(500, noise=0, outliers=0.2, random_state=0)
    assert_array_equal(X, make_shape(500, noise=0, outliers=0.2, random_state=0))
    assert len(X) == 500
    assert_allclose(compute_residual(X[:400]), 0, atol=1e-12)
    assert np.abs(compute_residual(X[400:])).min() > 1e-9
