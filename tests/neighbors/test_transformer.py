import numpy as np
import pandas as pd
import pytest
from helpers import reference
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skdtm import DTMOutlierScorer, DTMTransformer

METRICS = [
    *((name, {}) for name in ("sqeuclidean", "manhattan", "chebyshev", "cosine", "correlation")),
    *((name, {}) for name in ("canberra", "braycurtis", "hamming", "nan_euclidean")),
    ("minkowski", {"p": 3}),
    ("minkowski", {"p": 1, "w": np.arange(4.0)}),
    ("seuclidean", {"V": np.arange(1.0, 5)}),
    ("mahalanobis", {"VI": np.eye(4) + 0.5}),
    (lambda a, b: np.abs(a - b).max() / 2, {}),
]


@pytest.mark.parametrize(("metric", "params"), METRICS)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_transform_matches_reference_for_each_metric(metric, params, container, rng):
    X, queries, weights = *rng.random((2, 60, 4)), rng.integers(3, size=60)
    model = DTMTransformer(0.13, metric=metric, metric_params=params)
    actual = model.fit(container(X), sample_weight=weights).transform(container(queries))
    distances = pairwise_distances(queries, X, metric=metric, **params)
    assert_allclose(
        actual[:, 0], reference.compute_dtm(X, None, 0.13, 2, weights, distances=distances), 1e-9
    )


@pytest.mark.parametrize(
    ("metric", "preprocess"),
    [
        ("haversine", lambda X: X[:, :2]),
        ("jaccard", lambda X: X < 0.5),
        ("dice", lambda X: X < 0.5),
    ],
)
def test_transform_matches_reference_for_restricted_domain_metrics(metric, preprocess, rng):
    X = preprocess(rng.random((50, 30)))
    expected = reference.compute_dtm(X, None, 0.2, distances=pairwise_distances(X, metric=metric))
    assert_allclose(DTMTransformer(0.2, metric=metric).fit_transform(X)[:, 0], expected)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_metric_params_are_estimated_from_training_samples_only(metric, rng):
    X, queries = rng.normal(size=(2, 50, 3)) * [1, 5, 9]
    params = (
        {"V": X.var(0, ddof=1)} if metric == "seuclidean" else {"VI": np.linalg.inv(np.cov(X.T))}
    )
    expected = reference.compute_dtm(X, None, 0.1, distances=cdist(queries, X, metric, **params))
    assert_allclose(DTMTransformer(0.1, metric=metric).fit(X).transform(queries)[:, 0], expected)


@pytest.mark.parametrize("estimator", [DTMTransformer, DTMOutlierScorer])
def test_precomputed_equals_coordinates(estimator, rng):
    X, weights = rng.normal(size=(500, 2)), rng.integers(3, size=500)
    queries = np.vstack([X, rng.normal(size=(40, 2))])
    precomputed_model = estimator(metric="precomputed").fit(cdist(X, X), sample_weight=weights)
    euclidean_model = estimator().fit(X, sample_weight=weights)
    assert_allclose(
        precomputed_model.transform(cdist(queries, X)), euclidean_model.transform(queries), 1e-9
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "chebyshev"])
@pytest.mark.parametrize("estimator", [DTMTransformer, DTMOutlierScorer])
def test_wide_sparse_equals_dense(estimator, metric, rng):
    X = rng.random((80, 300)) * (rng.random((80, 300)) < 0.1)
    X[70:] = X[:10]
    expected = estimator(metric=metric).fit(X[10:]).transform(X)
    for train_container, test_container in (
        (sparse.csc_array, np.asarray),
        (np.asarray, sparse.coo_matrix),
    ):
        assert_allclose(
            estimator(metric=metric).fit(train_container(X[10:])).transform(test_container(X)),
            expected,
            1e-9,
        )


@pytest.mark.parametrize("n_features", [2, 40])
def test_barycenters_equal_weighted_mean_of_neighbors(n_features, rng):
    X, queries, weights = *rng.normal(size=(2, 300, n_features)), rng.random(300)
    model = DTMTransformer(0.13).fit(X, sample_weight=weights)
    expected = np.array(
        [reference.compute_mass_fractions(row, weights, 0.13) @ X for row in cdist(queries, X)]
    )
    assert_allclose(model.barycenters(queries), expected, atol=1e-9)
    assert_allclose(
        model.gradient(queries), (queries - expected) / model.transform(queries), atol=1e-9
    )


@pytest.mark.parametrize("q", [1, 2, 3.5, np.inf])
def test_gradient_matches_finite_differences(q, rng):
    X, queries = rng.normal(size=(2, 50, 2))
    model = DTMTransformer(0.13, q=q).fit(X)
    differences = [
        model.transform(queries + h) - model.transform(queries - h) for h in 1e-6 * np.eye(2)
    ]
    assert_allclose(model.gradient(queries), np.hstack(differences) / 2e-6, atol=1e-5)


def test_barycenter_averages_ties_and_gradient_vanishes_at_zero_dtm():
    model = DTMTransformer(0.5).fit([[-1], [1]])
    assert model.barycenters([[0]]) == 0
    assert model.gradient([[1]]) == 0


def test_pandas_output_has_feature_names_and_input_index(rng):
    X = pd.DataFrame(rng.normal(size=(20, 2)), range(5, 25), ["a", "b"])
    frame = DTMTransformer([0.1, 0.25]).set_output(transform="pandas").fit_transform(X)
    assert list(frame.columns) == ["dtm_m0.1", "dtm_m0.25"]
    assert frame.index.equals(X.index)


def test_grid_search_selects_m_in_pipeline(rng):
    X = rng.normal(size=(300, 2))
    model = make_pipeline(DTMTransformer(), LogisticRegression())
    search = GridSearchCV(model, {"dtmtransformer__m": [0.001, 0.5]})
    search.fit(X, np.hypot(*X.T) > 1.2)
    assert search.best_params_ == {"dtmtransformer__m": 0.5}
    assert search.best_score_ > 0.9


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "canberra", "precomputed"])
@pytest.mark.parametrize("q", [1, 2, np.inf])
def test_leave_one_out_matches_reference(metric, q, rng):
    X = rng.normal(size=(40, 3))
    X[-3:] = X[:3]
    weights = rng.integers(1, 4, 40) * rng.choice([0.3, 1], 40)
    queries = np.vstack([X, rng.normal(size=(5, 3))])
    distances = cdist(queries, X, "euclidean" if metric == "precomputed" else metric)
    distances[distances < 1e-14] = 0
    if metric == "precomputed":
        X, queries = distances[:40], distances
    model = DTMTransformer([0.2, 0.01], q=q, metric=metric, leave_one_out=True)
    expected = np.column_stack(
        [reference.compute_dtm(X, queries, m, q, weights, True, distances) for m in model.m]
    )
    assert_allclose(model.fit_transform(X, sample_weight=weights), expected[:40], atol=1e-12)
    assert_allclose(model.transform(queries), expected, atol=1e-12)


@pytest.mark.parametrize("q", [1, 2, np.inf])
@pytest.mark.parametrize("method", ["barycenters", "gradient"])
def test_leave_one_out_means_equal_those_of_refit_without_sample(method, q, rng):
    X, weights = rng.normal(size=(30, 3)), rng.choice([0.4, 1, 2], 30)
    queries = np.vstack([X[:8] * (1 + 1e-13), rng.normal(size=(2, 3))])
    model = DTMTransformer(0.2, q=q, leave_one_out=True).fit(X, sample_weight=weights)
    for index, actual in enumerate(getattr(model, method)(queries)):
        is_excluded = (np.arange(30) == index) & (index < 8)
        refit = DTMTransformer(0.2, q=q).fit(X, sample_weight=(weights - is_excluded).clip(0))
        query = X[index] if index < 8 else queries[index]
        assert_allclose(actual, getattr(refit, method)([query])[0], atol=1e-9)


def test_leave_one_out_features_generalize_to_new_samples(rng):
    y = np.arange(1000) % 2
    X = rng.normal(size=(1000, 6)) * np.where(y, 4, 1)[:, None]
    model = make_pipeline(DTMTransformer(0.003), LogisticRegression())
    shifted_accuracy = model.fit(X[:500], y[:500]).score(X[500:], y[500:])
    model.set_params(dtmtransformer__leave_one_out=True)
    assert model.fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.95 > shifted_accuracy


def test_invalid_leave_one_out_raises():
    with pytest.raises(TypeError, match="leave_one_out"):
        DTMTransformer(leave_one_out="no").fit([[0], [1]])
    with pytest.raises(ValueError, match="1 sample"):
        DTMTransformer(leave_one_out=True).fit([[0]])
