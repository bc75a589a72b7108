"""The normal-score transform of numeric columns."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import norm

from skdtm.audit._encoding import NormalScoreTransform


def test_normal_score_transform_is_invertible_and_separates_outliers(rng):
    values = rng.normal(size=20_000)
    assert_allclose(
        NormalScoreTransform.fit(values).transform(np.array([-2, 0, 1.0])), [-2, 0, 1], atol=0.1
    )
    skewed = NormalScoreTransform.fit(np.exp(values / 2))
    quantiles = np.exp(norm.ppf([0.001, 0.1, 0.5, 0.999]) / 2)
    assert_allclose(skewed.inverse_transform(skewed.transform(quantiles)), quantiles, rtol=1e-5)
    values[:1000] = 30
    assert NormalScoreTransform.fit(values).transform(np.array([30.0])) > 6
