"""Regression from a precision matrix, with missing values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skdtm.audit._regression import estimate_precisions, marginalize_missing


@pytest.mark.parametrize("missing_fraction", [0.02, 0.4])
def test_marginalize_missing_matches_marginal_precision(missing_fraction, rng):
    covariance = np.cov(rng.normal(size=(5, 9)))
    precision, points = np.linalg.inv(covariance), rng.normal(size=(600, 5))
    points[rng.random(points.shape) < missing_fraction] = np.nan
    filled, diagonals = marginalize_missing(points, precision)
    for point, residuals, diagonal in zip(points, filled @ precision, diagonals, strict=True):
        is_observed = ~np.isnan(point)
        marginal = np.linalg.inv(covariance[np.ix_(is_observed, is_observed)])
        assert_allclose(residuals[is_observed], marginal @ point[is_observed], atol=1e-9)
        assert_allclose(diagonal[is_observed], marginal.diagonal())


def test_estimate_precisions_recovers_covariance_with_missing_values(rng):
    covariance = np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    points = rng.multivariate_normal(np.zeros(3), covariance, 20_000)
    points[rng.random(points.shape) < 0.15] = np.nan
    estimated_covariance = np.linalg.inv(estimate_precisions(points, np.ones(len(points)), 5)[-1])
    assert_allclose(estimated_covariance, covariance, atol=0.035)
