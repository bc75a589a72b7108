import numpy as np
import pytest
from helpers.data import make_noisy_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score

from skdtm import DTMOutlierScorer, DTMTransformer


@pytest.mark.parametrize("m", ["auto", "local", 0.05])
@pytest.mark.parametrize("noise", [0.03, 0.15, 0.3])
@pytest.mark.parametrize("d", [2, 5, 50])
def test_auto_threshold_flags_noise(m, noise, d, rng):
    X, y = make_noisy_blobs(rng, d=d, noise=noise, n=1000)
    is_flagged = DTMOutlierScorer(m).fit_predict(X) < 0
    assert is_flagged[y < 0].mean() > 0.8
    assert is_flagged[y >= 0].mean() < (0.01 if m == "local" or noise > 0.05 else 0.03)


def test_auto_threshold_handles_unequal_densities(rng):
    blobs = [
        center + std * rng.normal(size=(500, 2)) for center, std in ((-15, 0.2), (0, 1), (14, 2))
    ]
    X = np.vstack([*blobs, rng.uniform(-25, 25, (500, 2))])
    assert f1_score(np.arange(2000) >= 1500, DTMOutlierScorer().fit_predict(X) < 0) > 0.85


@pytest.mark.parametrize(("m", "noise"), [("auto", 0.05), ("local", 0.02), ("local", 0.08)])
def test_auto_threshold_flags_noise_with_precomputed_metric(m, noise, rng):
    X, y = make_noisy_blobs(rng, d=5, noise=noise)
    is_flagged = DTMOutlierScorer(m, metric="precomputed").fit_predict(cdist(X, X)) < 0
    assert is_flagged[y < 0].all()
    assert is_flagged.mean() <= max(0.05, np.mean(y < 0))


@pytest.mark.parametrize("n", [40, 200, 1500])
@pytest.mark.parametrize("d", [2, 3, 20])
def test_auto_threshold_flags_few_samples_of_clean_data(n, d, rng):
    for X in (
        rng.normal(size=(n, d)),
        rng.random((n, d)),
        make_noisy_blobs(rng, 4, d, 0, n)[0],
    ):
        assert np.mean(DTMOutlierScorer().fit_predict(X) < 0) <= 0.06


def test_auto_threshold_keeps_low_density_cluster(rng):
    X = np.vstack([0.05 * rng.normal(size=(700, 40)), 20 + rng.normal(size=(300, 40))])
    assert np.mean(DTMOutlierScorer().fit_predict(X) < 0) <= 0.06


@pytest.mark.parametrize("n", [4, 7, 30])
def test_auto_threshold_flags_single_outlier_in_small_dataset(n):
    assert_array_equal(DTMOutlierScorer().fit_predict(np.c_[np.r_[:n, 1000]]), [1] * n + [-1])


@pytest.mark.parametrize("k", [3, 100])
def test_contamination_applies_to_new_inliers(k, rng):
    X_train, X_test = rng.normal(size=(2, 3000, 3))
    scorer = DTMOutlierScorer(k / 2999, contamination=0.1)
    assert np.sum(scorer.fit_predict(X_train) < 0) == 300
    assert 0.07 <= np.mean(scorer.predict(X_test) < 0) <= 0.13


@pytest.mark.parametrize("max_samples", [300, 0.15])
def test_max_samples_limits_stored_points(max_samples, rng):
    X, y = make_noisy_blobs(rng, n=2000)
    scorer = DTMOutlierScorer(max_samples=max_samples, random_state=0)
    labels = scorer.fit_predict(X)
    assert len(scorer.points_) == 300
    assert_array_equal(labels, scorer.predict(X))
    assert f1_score(y < 0, labels < 0) > 0.85


def test_score_treats_weights_as_counts(rng):
    X, counts = rng.normal(size=(50, 2)), rng.integers(3, size=50)
    scorer = DTMOutlierScorer().fit(X)
    assert_allclose(scorer.score(X, sample_weight=counts), scorer.score(X.repeat(counts, axis=0)))


def test_score_simulates_binary_outliers_for_binary_metric(rng):
    X = (rng.random((3, 30)) < 0.5).repeat(40, axis=0) ^ (rng.random((120, 30)) < 0.05)
    assert DTMOutlierScorer(metric="jaccard").fit(X[::2]).score(X[1::2]) > 0.99


@pytest.mark.parametrize("m", [0.02, "auto", "local"])
def test_predict_matches_fit_predict_with_nonzero_self_distance(m):
    X, scorer = (
        load_digits().data[:300] > 7,
        DTMOutlierScorer(m, metric="russellrao", contamination=0.05),
    )
    assert_array_equal(scorer.fit_predict(X), scorer.predict(X))


def test_set_params_after_fit_does_not_change_scores(rng):
    X, X_test = rng.normal(size=(2, 50, 2))
    scorer = DTMOutlierScorer(0.1).fit(X)
    expected = scorer.transform([*X, *X_test])
    assert_array_equal(
        scorer.set_params(m=0.5, q=1, metric="cosine").transform([*X, *X_test]), expected
    )


def test_effective_metric_params_are_in_input_units(rng):
    X = rng.normal(size=(50, 2)) * [1e3, 1e-2]
    (V,), (VI,) = (
        DTMTransformer(metric=name).fit(X).effective_metric_params_.values()
        for name in ("seuclidean", "mahalanobis")
    )
    assert_allclose(V, X.var(axis=0, ddof=1))
    assert_allclose(VI, np.linalg.inv(np.cov(X.T)))


def test_noise_scores_match_uniform_points_in_bounds(rng):
    scorer = DTMOutlierScorer(0.05).fit(rng.normal(size=(300, 2)))
    uniform_scores = scorer.score_samples(rng.uniform(*scorer.bounds_, (20_000, 2)))
    quantile_levels = [0.1, 0.5, 0.9]
    assert_allclose(
        np.quantile(scorer.noise_scores(), quantile_levels),
        np.quantile(uniform_scores, quantile_levels),
        0.1,
    )
