"""Tests of model selection by the unsupervised score of the scorer."""

import numpy as np
import pytest
from helpers import reference
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

from skdtm import DTMOutlierScorer
from skdtm.datasets import make_spiral
from skdtm.outliers._unsupervised_scores import (
    compute_shrinkage_factors,
)


def test_search_selects_small_mass_for_thin_shape(rng):
    order = rng.permutation(2000)
    X = make_spiral(2000, noise=0.01, outliers=0.2, random_state=0)[order]
    search = GridSearchCV(DTMOutlierScorer(), {"m": [0.0005, 0.005, 0.01, 0.1, 0.5]}).fit(X)
    assert search.best_params_["m"] in (0.005, 0.01)
    assert roc_auc_score(order >= 1600, -search.score_samples(X)) > 0.9


def test_search_selects_mass_that_detects_outlier_group(rng):
    X = np.r_[rng.normal(size=(985, 10)), 3 + rng.normal(size=(15, 10)) / 5]
    search = GridSearchCV(DTMOutlierScorer(), {"m": [0.003, 0.01, 0.03, 0.1, 0.3]}, cv=3)
    m = search.fit(rng.permutation(X)).best_params_["m"]
    assert (DTMOutlierScorer(m).fit_predict(X)[-15:] == -1).all()


@pytest.mark.parametrize("q", [1, 2, np.inf])
def test_shrinkage_factors_match_dtm_of_grouped_outlier(q):
    masses, points = np.array([0.01, 0.05, 0.5]), np.repeat([[0.0], [1]], [20, 980], axis=0)
    expected = [reference.compute_dtm(points, points[:1], m, q)[0] for m in masses]
    assert_allclose(compute_shrinkage_factors(2, masses, q), [expected, np.ones(3)])
