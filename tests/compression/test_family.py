import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.model_selection import GridSearchCV, KFold

from skdtm import MeasureCompressor, MeasureFamilyCompressor
from skdtm.compression import _family_solver

NORMAL_QUANTILES = norm.ppf((np.arange(1000) + 0.5) / 1000)


def make_family_compressor(n_clusters, **params):
    return MeasureFamilyCompressor(n_clusters, random_state=0, **params)


def test_points_follow_mean_of_normal_distribution(rng):
    u, quantiles = rng.permutation(np.linspace(-2, 2, 9)), norm.ppf([0.125, 0.375, 0.625, 0.875])
    model = make_family_compressor(4).fit([NORMAL_QUANTILES + shift for shift in u], u)
    assert_allclose(model.cluster_centers_[..., 0], u[:, None] + quantiles, atol=0.02)
    assert_allclose(model.predict(u), model.cluster_centers_, atol=1e-9)
    assert_allclose(model.predict([0.2, 3])[..., 0], np.c_[[0.2, 3]] + quantiles, atol=0.03)


@pytest.mark.parametrize("kernel", ["energy", "rational", "gaussian"])
def test_paths_are_continuous_and_nearly_optimal(kernel, rng):
    u = np.linspace(0, 2, 11)
    samples = [rng.normal(size=(400 + i, 2)) + shift for i, shift in enumerate(u)]
    model = make_family_compressor(5, kernel=kernel).fit(samples, u)
    assert (
        np.linalg.norm(np.diff(model.cluster_centers_ - u[:, None, None], axis=0), axis=2).max()
        < 0.7
    )
    independent = MeasureCompressor(
        5, weights="uniform", kernel=kernel, bandwidth=model.bandwidth_ or None, random_state=0
    )
    assert model.score(samples, u) > 1.25 * np.mean([independent.fit(X).score(X) for X in samples])


def test_smoothness_shortens_paths_and_grid_search_rejects_large_value(rng):
    u = np.linspace(0, 3, 8)
    samples = [rng.normal(size=(200, 2)) + shift for shift in u]
    paths = [
        make_family_compressor(4, smoothness=smoothness).fit(samples, u).cluster_centers_
        for smoothness in (0, 1e-2, 100)
    ]
    rough, smooth, constant = (np.sum(np.diff(centers, axis=0) ** 2) for centers in paths)
    assert rough > smooth > 100 * constant
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(make_family_compressor(4), {"smoothness": [1e-4, 10]}, cv=folds).fit(
        samples, u
    )
    assert search.best_params_ == {"smoothness": 1e-4}


@pytest.mark.parametrize(
    "u", [[[0, 0], [1, 0], [0, 9], [1, 9], [0.5, 3]], [[0, 1], [1, 3], [2, 5]]]
)
def test_predict_interpolates_multiple_parameters(u):
    model = make_family_compressor(1).fit([NORMAL_QUANTILES + a + b / 9 for a, b in u], u)
    assert model.predict([[0.5, 2]]) == pytest.approx(0.5 + 2 / 9, abs=0.02)


def test_single_weighted_measure_gives_constant_prediction():
    model = make_family_compressor(1).fit([[0, 1, 5]], [7], sample_weight=[[1, 1, 9]])
    assert_allclose(model.predict([0, 7]), 5, atol=0.02)


def test_result_is_independent_of_n_jobs(rng, monkeypatch):
    monkeypatch.setattr(_family_solver, "_PAIRS_PER_TASK", 1)
    samples, u = [rng.normal(shift, size=(60, 2)) for shift in range(3)], range(3)
    serial, parallel = (
        make_family_compressor(2, n_jobs=n_jobs).fit(samples, u) for n_jobs in (1, 2)
    )
    assert_array_equal(serial.cluster_centers_, parallel.cluster_centers_)
    assert serial.score(samples, u) == parallel.score(samples, u)
