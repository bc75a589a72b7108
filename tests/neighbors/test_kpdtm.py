import numpy as np
import pytest
from helpers import reference
from helpers.data import CLOUD_KINDS, make_cloud
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV

from skdtm import KPDTM, DTMTransformer
from skdtm.datasets import make_circle
from skdtm.selection import smallest_within


@pytest.mark.parametrize("kind", CLOUD_KINDS)
@pytest.mark.parametrize(("n_clusters", "m", "trim"), [(1, 0.3, 0), (7, 0.11, 0.2), (90, 0.01, 0)])
def test_kpdtm_is_upper_bound_on_dtm(kind, n_clusters, m, trim, rng):
    X, weights = make_cloud(kind, 80, 3, rng), rng.exponential(size=80)
    model = KPDTM(n_clusters, m, trim=trim, random_state=0).fit(X, sample_weight=weights)
    queries = np.vstack([X, model.cluster_centers_, make_cloud(kind, 40, 3, rng)])
    atol = 4 * np.spacing(np.abs(queries).max(axis=1))
    exact = reference.compute_dtm(X, queries, m, 2, weights)
    assert (model.transform(queries)[:, 0] >= exact * (1 - 1e-7) - atol).all()


def test_upper_bound_holds_outside_subsample():
    X = make_circle(12_000, noise=0.1, outliers=0.1, random_state=0)
    model = KPDTM(20, random_state=0).fit(X)
    errors = model.transform(X[::10]) - DTMTransformer().fit(X).transform(X[::10])
    assert -1e-9 < errors.min() < 1e-3


def test_outputs_match_centers_and_variances(rng):
    X, queries, weights = *rng.normal(size=(2, 200, 4)), rng.random(200)
    model = KPDTM(random_state=0).fit(X)
    power_distances = cdist(queries, model.cluster_centers_, "sqeuclidean") + model.variances_
    assert_allclose(model.transform(queries)[:, 0] ** 2, power_distances.min(axis=1))
    assert_array_equal(model.predict(queries), power_distances.argmin(axis=1))
    mean = np.average(power_distances.min(axis=1), weights=weights)
    assert model.score(queries, sample_weight=weights) == pytest.approx(-np.sqrt(mean))


def test_fit_is_fixed_point_of_lloyd_iteration(rng):
    X, weights = rng.normal(size=(150, 2)), rng.exponential(size=150)
    model = KPDTM(5, 0.13, tol=0, random_state=0).fit(X, sample_weight=weights)
    for j, (mean, variance) in enumerate(
        zip(model.cluster_centers_, model.variances_, strict=True)
    ):
        center = np.average(X, axis=0, weights=weights * (model.predict(X) == j))
        mass_fractions = reference.compute_mass_fractions(cdist([center], X)[0], weights, 0.13)
        assert_allclose(mean, mass_fractions @ X)
        assert variance == pytest.approx(mass_fractions @ np.square(X - mean).sum(axis=1))


def test_error_decreases_with_n_clusters():
    X = make_circle(2000, noise=0.05, random_state=0)
    exact = DTMTransformer(0.02).fit_transform(X)
    errors = [
        np.mean(KPDTM(k, 0.02, random_state=0).fit_transform(X) - exact) for k in (15, 60, 240)
    ]
    assert errors[0] > 2 * errors[1] > 4 * errors[2] > 0


def test_trim_fits_no_center_to_outliers(rng):
    X = np.vstack([make_circle(900, random_state=0), rng.uniform(3, 30, (100, 2))])
    baseline, trimmed = (KPDTM(20, trim=trim, random_state=0).fit(X) for trim in (0, 0.1))
    assert np.hypot(*baseline.cluster_centers_.T).max() > 3
    assert_allclose(np.hypot(*trimmed.cluster_centers_.T), 1, atol=0.05)
    assert_array_equal(trimmed.predict(X) == -1, np.arange(1000) >= 900)
    assert trimmed.score(X) == pytest.approx(-np.sqrt(np.mean(trimmed.transform(X[:900]) ** 2)))


def test_grid_search_selects_true_n_clusters(rng):
    X = rng.normal(size=(400, 2)) + 40 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 100)
    grid = {"n_clusters": [1, 2, 4, 8, 16]}
    search = GridSearchCV(KPDTM(m=0.2, random_state=0), grid, refit=smallest_within(0.05), cv=2)
    assert search.fit(X).best_params_ == {"n_clusters": 4}


@pytest.mark.parametrize(("scale", "offset"), [(1e-170, 0), (1e160, 0), (1, 1e9)])
def test_kpdtm_is_equivariant_to_scale_and_offset(scale, offset, rng):
    X = rng.normal(size=(200, 2))
    Y = X * scale + offset
    baseline, scaled = KPDTM(random_state=0).fit(X), KPDTM(random_state=0).fit(Y)
    assert_allclose(scaled.transform(Y) / scale, baseline.transform(X), rtol=1e-4)
    assert scaled.score(Y) / scale == pytest.approx(baseline.score(X), rel=1e-4)


def test_component_concentrated_at_origin_gives_zero_distance(rng):
    for X in rng.exponential(size=(5, 300, 2)) * (rng.random((5, 300, 2)) < 0.1):
        model = KPDTM(1, random_state=0).fit(X, sample_weight=rng.random(300))
        assert model.transform([[0, 0]]) < 1e-12


def test_extreme_outlier_uses_at_most_one_center(rng):
    X = rng.normal(size=(1000, 2))
    for seed in range(4):
        contaminated = KPDTM(9, random_state=seed).fit(np.r_[X, [[1e20, 0]]])
        assert contaminated.score(X) > 1.03 * KPDTM(8, random_state=seed).fit(X).score(X)


def test_fit_supports_fewer_samples_than_clusters():
    model = KPDTM(5, random_state=0).fit([[1], [1], [4]])
    assert model.cluster_centers_.shape == (5, 1)
    assert_allclose(model.transform([[1], [4], [6]]), [[0], [0], [2]])


def test_fit_warns_when_max_iter_is_reached(rng):
    with pytest.warns(ConvergenceWarning):
        KPDTM(max_iter=1, random_state=0).fit(rng.normal(size=(200, 2)))


@pytest.mark.parametrize(
    "params", [{"n_clusters": 5001}, {"m": 2}, {"trim": 1}, {"tol": -1}, {"max_iter": 0}]
)
def test_invalid_parameters_raise(params):
    with pytest.raises(ValueError, match=f"^{next(iter(params))}"):
        KPDTM(**params).fit([[0], [1]])


def test_fit_predict_matches_predict(rng):
    X = np.r_[rng.normal(size=(99, 2)), [[50, 50]]]
    model = KPDTM(2, 0.2, trim=0.01, random_state=0)
    labels = model.fit_predict(X)
    assert labels.tolist() == model.predict(X).tolist()
    assert np.flatnonzero(labels < 0).tolist() == [99]
