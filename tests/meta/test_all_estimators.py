"""Tests of the meta-estimators around every kind of scikit-learn estimator."""

import contextlib

import numpy as np
import pytest
from helpers.data import make_noisy_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.base import BaseEstimator, OutlierMixin, clone
from sklearn.cluster import (
    DBSCAN,
    HDBSCAN,
    OPTICS,
    AffinityPropagation,
    AgglomerativeClustering,
    KMeans,
    SpectralClustering,
)
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import all_estimators

from skdtm import CompressedEstimator, OutlierFilter

pytestmark = pytest.mark.filterwarnings("ignore")  # the estimators warn about their defaults
METHODS = [
    "predict",
    "predict_proba",
    "predict_log_proba",
    "predict_joint_log_proba",
    "decision_function",
    "score_samples",
    "transform",
]
SLOW_NAME_PATTERNS = ("CV", "MLP", "Dictionary", "SparsePCA", "TheilSen", "TSNE", "LatentDirichlet")


class AllInliersDetector(OutlierMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def predict(self, X):
        return np.ones(X.shape[0])


def generate_seeded_estimators(estimator_type):
    for name, cls in all_estimators(estimator_type):
        if not any(pattern in name for pattern in SLOW_NAME_PATTERNS):
            with contextlib.suppress(TypeError):  # it requires an inner estimator
                estimator = cls()
                overrides = {"random_state": 0, "n_estimators": 3, "n_clusters": 3, "max_iter": 20}
                params = estimator.get_params(deep=False)
                yield estimator.set_params(**{k: v for k, v in overrides.items() if k in params})


def assert_outputs_equal(actual, expected):
    actual, expected = (v.toarray() if sparse.issparse(v) else v for v in (actual, expected))
    if np.asarray(expected).dtype.kind == "f":
        assert_allclose(actual, expected, atol=1e-9)
    else:
        assert_array_equal(actual, expected)


def assert_same_predictions(wrapped, unwrapped, X, y, X_test):
    wrapped.fit(X, y)
    for name in METHODS:
        try:
            expected = getattr(unwrapped, name)(X_test)
        except AttributeError, ValueError, IndexError:
            continue
        assert_outputs_equal(getattr(wrapped, name)(X_test), expected)
    if hasattr(unwrapped, "fit_predict") and not hasattr(unwrapped, "inverse_transform"):
        labels = clone(unwrapped).fit_predict(X)
        assert_outputs_equal(wrapped.labels_, labels)
        if not hasattr(unwrapped, "predict"):
            assert_outputs_equal(wrapped.predict(X), labels)
    elif hasattr(unwrapped, "score"):
        assert wrapped.score(X, y) == pytest.approx(unwrapped.score(X, y), nan_ok=True)


@pytest.mark.parametrize(
    ("estimator_type", "min_compared"),
    [("cluster", 11), ("classifier", 25), ("regressor", 30), ("transformer", 45)],
)
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_meta_estimator_matches_inner_estimator_without_outliers(
    estimator_type, min_compared, in_pipeline, rng
):
    X, X_test = rng.random((2, 45, 4)) + np.arange(45)[:, None] % 3
    n_compared = 0
    for inner in generate_seeded_estimators(estimator_type):
        estimator = make_pipeline(MinMaxScaler(clip=True), inner) if in_pipeline else inner
        y = np.arange(45) % 3 + (0 if estimator_type in ("classifier", "transformer") else X[:, 0])
        try:
            unwrapped = clone(estimator).fit(X, y)
            transformed = hasattr(unwrapped, "fit_transform") and clone(estimator).fit_transform(
                X, y
            )
        except ValueError, TypeError, AttributeError:  # it requires text, kernels or labels as X
            continue
        wrapped = OutlierFilter(estimator, detector=AllInliersDetector())
        assert_same_predictions(wrapped, unwrapped, X, y, X_test)
        if hasattr(unwrapped, "fit_transform"):
            assert_outputs_equal(clone(wrapped).fit_transform(X, y), transformed)
        if hasattr(unwrapped, "inverse_transform") and hasattr(unwrapped, "transform"):
            with contextlib.suppress(ValueError):
                expected = unwrapped.inverse_transform(unwrapped.transform(X))
                assert_outputs_equal(wrapped.inverse_transform(unwrapped.transform(X)), expected)
        if estimator_type != "transformer":
            assert_same_predictions(CompressedEstimator(estimator), unwrapped, X, y, X_test)
        n_compared += 1
    assert n_compared >= min_compared


COVARIANCE = np.diag([1, 1e3])
METRIC_CASES = {
    "scaled": (
        make_pipeline(StandardScaler(), AgglomerativeClustering(3)),
        {"metric": "seuclidean"},
    ),
    "infinity": (HDBSCAN(metric="infinity"), {"metric": "chebyshev"}),
    "p in metric_params": (OPTICS(metric_params={"p": 1}, xi=0.01), {"metric": "cityblock"}),
    "p": (DBSCAN(0.3, metric="minkowski", p=3), {"metric": "minkowski", "p": 3}),
    "V": (
        DBSCAN(0.1, metric="mahalanobis", metric_params={"V": COVARIANCE}, algorithm="ball_tree"),
        {"metric": "mahalanobis", "VI": np.linalg.inv(COVARIANCE)},
    ),
    "cosine": (SpectralClustering(5, affinity="cosine", random_state=0), {"metric": "cosine"}),
    "laplacian": (
        SpectralClustering(5, affinity="laplacian", random_state=0),
        {"metric": "cityblock"},
    ),
    "linear": (SpectralClustering(5, affinity="linear", random_state=0), {}),
    "graph": (
        make_pipeline(KNeighborsTransformer(n_neighbors=20), DBSCAN(0.3, metric="precomputed")),
        {},
    ),
}


@pytest.mark.parametrize("name", METRIC_CASES)
def test_predict_assigns_nearest_sample_in_clusterer_metric(name, rng):
    clusterer, cdist_params = METRIC_CASES[name]
    X, X_test = rng.random((2, 200, 2)) * [1, 20] + 0.1
    model = OutlierFilter(clusterer, detector=AllInliersDetector()).fit(X)
    cdist_params = cdist_params | ({"V": X.var(axis=0)} if name == "scaled" else {})
    expected = model.labels_[cdist(X_test, X, **cdist_params).argmin(axis=1)]
    assert len(set(expected)) > 2
    assert_array_equal(model.predict(X_test), expected)


def compute_affinities(X, Y):
    return np.exp(-cdist(X, Y, "sqeuclidean") / 50)


def build_knn_graph(X, Y):
    return KNeighborsTransformer(n_neighbors=40).fit(Y).transform(X)


@pytest.mark.parametrize(
    ("clusterer", "make_matrix"),
    [
        (DBSCAN(2.5, metric="precomputed"), cdist),
        (DBSCAN(2.5, metric="precomputed"), build_knn_graph),
        (SpectralClustering(3, affinity="precomputed_nearest_neighbors", random_state=0), cdist),
        (SpectralClustering(3, affinity="precomputed", random_state=0), compute_affinities),
        (
            AffinityPropagation(affinity="precomputed", preference=-5, damping=0.9, random_state=0),
            compute_affinities,
        ),
    ],
)
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_filter_clusters_precomputed_matrices_and_graphs(clusterer, make_matrix, in_pipeline, rng):
    (X, _), (X_test, y_test) = (make_noisy_blobs(rng, d=3, noise=0.03, n=300) for _ in range(2))
    X[1] = X[0]
    model = OutlierFilter(make_pipeline(clusterer) if in_pipeline else clusterer).fit(
        make_matrix(X, X)
    )
    assert_array_equal(model.predict(make_matrix(X, X)), model.labels_)
    assert (
        adjusted_rand_score(y_test[y_test >= 0], model.predict(make_matrix(X_test, X))[y_test >= 0])
        > 0.85
    )


@pytest.mark.parametrize("method", ["fit", "fit_predict", "fit_transform"])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_routed_weights_are_passed_to_detector_and_estimator(method, in_pipeline, rng):
    X, weights = rng.normal(size=(60, 2)), rng.uniform(1, 9, 60)
    with config_context(enable_metadata_routing=True):
        inner = KMeans(1).set_fit_request(sample_weight=True)
        model = OutlierFilter(make_pipeline(inner) if in_pipeline else inner)
        getattr(make_pipeline(model), method)(X, sample_weight=weights)
    inlier_mask, centers = (
        model.inlier_mask_,
        (model.estimator_[0] if in_pipeline else model.estimator_).cluster_centers_,
    )
    assert_allclose(model.detector_.weights_, weights)
    assert_allclose(centers[0], np.average(X[inlier_mask], axis=0, weights=weights[inlier_mask]))
