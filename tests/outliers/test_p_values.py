"""Tests of conformal p-values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom, false_discovery_control

from skdtm import DTMOutlierScorer
from skdtm._measure import subsampling


def test_p_values_match_definition(rng):
    X, X_test = rng.normal(size=(2, 99, 2))
    scorer = DTMOutlierScorer().fit(X)
    is_as_outlying = (
        scorer.training_scores_ <= scorer.score_samples([*X_test, *X, [99, 99]])[:, None]
    )
    assert_allclose(
        scorer.p_values([*X_test, *X, [99, 99]]), (1 + is_as_outlying.sum(axis=1)) / 100
    )


@pytest.mark.parametrize("case", ["plain", "local", "ties", "counts", "survey", "subset", "large"])
def test_p_values_are_calibrated(case, monkeypatch, rng):
    monkeypatch.setattr(subsampling, "MAX_EXACT_PAIRS", 0 if case == "large" else 1 << 24)
    rates = []
    for _ in range(30):
        X, X_test = np.split(rng.standard_t(4, (1500, 3)).round(0 if case == "ties" else 9), [500])
        weights = rng.uniform(100, 900, 500) if case == "survey" else None
        if case == "counts":
            X_test, (X, weights) = X_test.round(), np.unique(X.round(), axis=0, return_counts=True)
        scorer = DTMOutlierScorer("local" if case == "local" else "auto", random_state=0)
        scorer.set_params(max_samples=100 if case == "subset" else None)
        rates.append(np.mean(scorer.fit(X, sample_weight=weights).p_values(X_test) <= 0.05))
    standard_error = binom.std(30 * 333, 0.05) / (30 * 333)  # 1 / 333 = 1 / 500 + 1 / 1000
    assert np.mean(rates) == pytest.approx(0.05, abs=3 * standard_error)


def test_p_values_control_false_discovery_rate(rng):
    X_train, X_test = rng.normal(size=(2, 2000, 4))
    X_test[:100] *= 8
    is_flagged = false_discovery_control(DTMOutlierScorer().fit(X_train).p_values(X_test)) <= 0.1
    assert is_flagged[:100].mean() > 0.9
    assert is_flagged[100:].sum() < 0.2 * is_flagged.sum()
