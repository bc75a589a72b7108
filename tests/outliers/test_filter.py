import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers.data import make_noisy_blobs
from helpers.mocks import spy_on
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, cityblock
from sklearn import config_context
from sklearn.base import BaseEstimator, ClusterMixin, clone
from sklearn.cluster import (
    DBSCAN,
    HDBSCAN,
    AgglomerativeClustering,
    FeatureAgglomeration,
    KMeans,
    SpectralClustering,
)
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.covariance import EllipticEnvelope
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
from sklearn.frozen import FrozenEstimator
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import BayesianRidge, LinearRegression, LogisticRegression
from sklearn.manifold import SpectralEmbedding
from sklearn.metrics import adjusted_rand_score, pairwise_kernels
from sklearn.metrics.pairwise import manhattan_distances
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import (
    KNeighborsClassifier,
    LocalOutlierFactor,
    radius_neighbors_graph,
    sort_graph_by_row_values,
)
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    KBinsDiscretizer,
    Normalizer,
    OneHotEncoder,
    StandardScaler,
    TargetEncoder,
)
from sklearn.svm import SVC, OneClassSVM
from sklearn.utils import get_tags

from skdtm import (
    CompressedEstimator,
    DTMOutlierScorer,
    MeasureCompressor,
    OutlierFilter,
    TableAuditor,
)
from skdtm.outliers import _inlier_detection


@pytest.mark.parametrize(
    "clusterer",
    [
        KMeans(3, random_state=0),
        AgglomerativeClustering(3),
        SpectralClustering(3, gamma=0.02, random_state=0),
        DBSCAN(2.5),
        GaussianMixture(3, random_state=0),
        MeasureCompressor(3, random_state=0),
    ],
)
def test_filter_labels_every_sample_with_any_clusterer(clusterer, rng):
    (X, y), (X_test, y_test) = (make_noisy_blobs(rng, d=3, noise=0.2) for _ in range(2))
    model = OutlierFilter(clusterer)
    assert adjusted_rand_score(y, model.fit_predict(X)) > 0.95
    assert_array_equal(model.predict(X), model.labels_)
    assert adjusted_rand_score(y_test, model.predict(X_test)) > 0.95


@pytest.mark.parametrize(
    "detector",
    [
        IsolationForest(contamination=0.05, random_state=0),
        LocalOutlierFactor(contamination=0.05),
        LocalOutlierFactor(contamination=0.05, novelty=True),
        EllipticEnvelope(contamination=0.05, random_state=0),
        OneClassSVM(nu=0.1, gamma=0.01),
        make_pipeline(StandardScaler(), DTMOutlierScorer()),
    ],
)
def test_filter_accepts_any_detector(detector, rng):
    X = np.vstack([rng.normal(size=(200, 2)), [[30, 30]]])
    model = OutlierFilter(KMeans(1), detector=detector).fit(X)
    assert model.labels_[-1] == -1
    assert_array_equal(model.predict([[0, 0], [-40, 40]]), [0, -1])


@pytest.mark.parametrize("routing", [False, True])
def test_grid_search_finds_number_of_clusters(routing, rng):
    X, _ = make_noisy_blobs(rng, k=4)
    grid = {"detector__m": [0.02, 0.05], "estimator__n_clusters": [2, 3, 4, 5, 7]}
    with config_context(enable_metadata_routing=routing):
        search = GridSearchCV(OutlierFilter(KMeans(random_state=0)), grid, cv=3).fit(X)
    assert search.best_params_["estimator__n_clusters"] == 4


@pytest.mark.parametrize("routing", [False, True])
def test_filter_works_as_last_pipeline_step(routing, rng):
    X, y = make_noisy_blobs(rng, d=3)
    model = make_pipeline(StandardScaler(), OutlierFilter(KMeans(3, random_state=0)))
    with config_context(enable_metadata_routing=routing):
        assert adjusted_rand_score(y, model.fit_predict(X)) > 0.95
        assert model.score(X) > model.score(X + 3)


@pytest.fixture
def regression_data(rng):
    X = np.vstack([rng.random((99, 1)), [[500]]])
    return X, np.append(2 * X[:99, 0] + rng.normal(size=99), 0), rng.integers(1, 4, 100)


@pytest.mark.parametrize("routing", [False, True])
def test_filter_drops_samples_targets_and_weights_together(routing, regression_data):
    X, y, weights = regression_data
    with config_context(enable_metadata_routing=routing):
        inner = (
            LinearRegression().set_fit_request(sample_weight=True)
            if routing
            else LinearRegression()
        )
        model = OutlierFilter(inner).fit(
            X, pd.Series(y, np.arange(100)[::-1]), sample_weight=weights
        )
    inlier_mask = model.inlier_mask_
    assert not inlier_mask[-1]
    assert model.detector_.weights_.sum() == weights.sum()
    assert_allclose(
        model.predict(X),
        LinearRegression().fit(X[inlier_mask], y[inlier_mask], weights[inlier_mask]).predict(X),
    )


def test_unsupported_sample_weight_raises(regression_data):
    X, y, weights = regression_data
    with pytest.raises(TypeError, match="AgglomerativeClustering takes no sample_weight"):
        OutlierFilter(AgglomerativeClustering()).fit(X, sample_weight=weights)
    with pytest.raises(TypeError, match="LocalOutlierFactor takes no sample_weight"):
        OutlierFilter(KMeans(), detector=LocalOutlierFactor()).fit(X, sample_weight=weights)
    explicit_routing = config_context(
        enable_metadata_routing=True, enable_metadata_auto_requests=False
    )
    with explicit_routing, pytest.raises(UnsetMetadataPassedError):
        OutlierFilter(LinearRegression()).fit(X, y, sample_weight=weights)


def test_class_of_outliers_is_kept(rng):
    X, y = np.vstack([rng.normal(size=(100, 2)), [[50, 50], [60, 50]]]), ["a"] * 100 + ["b"] * 2
    model = OutlierFilter(LogisticRegression()).fit(X, y)
    assert list(model.classes_) == ["a", "b"]
    assert model.predict_proba(X).shape == (102, 2)


def test_filter_exposes_only_inner_estimator_methods(rng):
    assert not hasattr(OutlierFilter(LinearRegression()), "predict_proba")
    assert not hasattr(OutlierFilter(LogisticRegression()), "fit_predict")
    X = pd.DataFrame(rng.normal(size=(50, 3)), columns=list("abc"))
    frame = OutlierFilter(PCA(2)).set_output(transform="pandas").fit_transform(X)
    assert (list(frame.columns), len(frame)) == (["pca0", "pca1"], 50)


def test_filter_accepts_precomputed_distances(rng):
    X, y = make_noisy_blobs(rng, d=4)
    distances = cdist(X, X)
    clusterer = OutlierFilter(AgglomerativeClustering(3, metric="precomputed", linkage="average"))
    assert adjusted_rand_score(y, clusterer.fit(distances).predict(distances)) > 0.95
    classifier = OutlierFilter(KNeighborsClassifier(metric="precomputed"))
    assert cross_val_score(classifier, distances, X[:, 0] > 0).mean() > 0.9


def test_default_detectors_are_not_shared():
    first, second = OutlierFilter(KMeans()), OutlierFilter(KMeans())
    assert first.set_params(detector__m=0.2).detector.m == 0.2
    assert second.detector is None


def test_score_routes_weights_to_regressor(regression_data):
    X, y, weights = regression_data
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(
            OutlierFilter(LinearRegression().set_score_request(sample_weight=True))
        )
        weighted_score = model.fit(X, y).score(X, y, sample_weight=weights)
        assert model.score(X, y) != weighted_score
    assert weighted_score == model[0].estimator_.score(X, y, weights)


def test_get_params_includes_default_detector():
    model = OutlierFilter(KMeans())
    assert model.get_params()["detector__m"] == "local"
    assert model.set_params(**model.get_params()).detector is None
    assert clone(model.set_params(detector__q=1)).get_params()["detector__q"] == 1


@pytest.mark.parametrize("output", ["default", "pandas", "polars"])
def test_fit_transform_does_not_leak_target_through_encoder(output, rng):
    X = pd.DataFrame({"code": rng.integers(300, size=600)}, range(7, 607))
    X.iloc[5], y = 10**6, rng.normal(size=600)
    model = OutlierFilter(TargetEncoder()).set_output(transform=output)
    encoded = model.fit_transform(X, y)
    assert abs(np.corrcoef(np.ravel(encoded), y)[0, 1]) < 0.2
    assert np.ravel(encoded)[5] == pytest.approx(y[model.inlier_mask_].mean())
    assert output != "pandas" or encoded.index.equals(X.index)


def test_fit_transform_preserves_sample_order(regression_data):
    X = regression_data[0][::-1]
    for inner in (StandardScaler(), KBinsDiscretizer(strategy="uniform")):
        model = OutlierFilter(inner)
        assert abs(model.fit_transform(X) - model.transform(X)).max() < 1e-9
    embedded = OutlierFilter(SpectralEmbedding(1, affinity="rbf")).fit_transform(X)
    assert np.isnan(embedded[0, 0])
    assert np.isnan(embedded).sum() < 5


def test_filter_accepts_frozen_sub_estimators(rng):
    (X, _), (X_test, y_test) = (make_noisy_blobs(rng, d=3) for _ in range(2))
    fitted = OutlierFilter(KMeans(3, random_state=0)).fit(X)
    model = OutlierFilter(
        FrozenEstimator(fitted.estimator_), detector=FrozenEstimator(fitted.detector_)
    )
    assert_array_equal(
        model.fit_predict(X_test, sample_weight=np.ones(600)), fitted.predict(X_test)
    )
    classifier = OutlierFilter(LogisticRegression(), detector=model.detector).fit(
        X_test, y_test > 0
    )
    assert_array_equal(classifier.inlier_mask_, model.inlier_mask_)
    with pytest.raises(TypeError, match="frozen DBSCAN has no predict"):
        OutlierFilter(FrozenEstimator(DBSCAN().fit(X))).fit(X_test)


def test_stateless_transformer_still_requires_fit():
    with pytest.raises(NotFittedError):
        OutlierFilter(Normalizer()).transform([[1, 2]])


@pytest.mark.parametrize("novelty", [False, True])
def test_local_outlier_factor_is_consistent_in_both_novelty_modes(novelty, rng):
    X = rng.standard_t(3, (300, 2))
    model = OutlierFilter(KMeans(2), detector=LocalOutlierFactor(novelty=novelty)).fit(X)
    assert_array_equal(model.inlier_mask_, LocalOutlierFactor().fit_predict(X) == 1)
    assert_array_equal(model.predict(X), model.labels_)


def test_filter_accepts_grid_search_as_estimator(rng):
    (X, y), (X_test, y_test) = (make_noisy_blobs(rng, d=3) for _ in range(2))
    linkage = GridSearchCV(
        AgglomerativeClustering(),
        {"n_clusters": [2, 3]},
        cv=2,
        scoring=lambda model, X: model.n_clusters,
    )
    for search in (linkage, GridSearchCV(KMeans(), {"n_clusters": [2, 3]})):
        model = OutlierFilter(search)
        assert adjusted_rand_score(y, model.fit_predict(X)) > 0.95
        assert adjusted_rand_score(y_test, model.predict(X_test)) > 0.95


def test_predict_is_unavailable_for_unknown_clusterer_metric(rng):
    class AlternatingClusterer(ClusterMixin, BaseEstimator):
        metric = "cosine"

        def fit(self, X, y=None):
            self.labels_ = np.arange(len(X)) % 2
            return self

    model, X = OutlierFilter(AlternatingClusterer()), rng.normal(size=(30, 2))
    assert not hasattr(model, "predict")
    assert not hasattr(model.fit(X), "predict")
    with pytest.raises(ValueError, match="requires `predict`"):
        model.score(X)


def test_weights_are_passed_to_pipeline_steps(regression_data):
    X, y, weights = regression_data
    model = OutlierFilter(make_pipeline(StandardScaler(), LinearRegression())).fit(
        X, y, sample_weight=weights
    )
    inlier_mask = model.inlier_mask_
    assert model.estimator_[0].mean_ == pytest.approx(
        np.average(X[inlier_mask, 0], weights=weights[inlier_mask])
    )
    assert_allclose(
        model.predict(X),
        LinearRegression().fit(X[inlier_mask], y[inlier_mask], weights[inlier_mask]).predict(X),
    )


@pytest.mark.parametrize(
    "container", [pd.DataFrame, pl.DataFrame, lambda X: pd.DataFrame(X).to_numpy()]
)
def test_text_input_error_suggests_working_detector(container, regression_data):
    X, y = (
        container({"size": regression_data[0][:, 0], "city": ["Oslo", "Rome"] * 50}),
        regression_data[1],
    )
    encoder = make_column_transformer((OneHotEncoder(), [1]), remainder="passthrough")
    model = OutlierFilter(make_pipeline(encoder, LinearRegression()))
    with pytest.raises(ValueError, match=r"detector=TableAuditor\(\)"):
        model.fit(X, y)
    model.set_params(detector=TableAuditor())
    assert not model.fit(X, y).inlier_mask_[-1]
    assert model.predict(X).shape == (100,)


def test_missing_values_are_accepted_if_estimator_accepts_them(rng):
    X, y = make_noisy_blobs(rng, d=6)
    X[:, 2:][rng.random((600, 4)) < 0.1] = np.nan
    model = OutlierFilter(make_pipeline(SimpleImputer(), AgglomerativeClustering(3)))
    assert get_tags(model).input_tags.allow_nan
    assert adjusted_rand_score(y, model.fit(X).predict(X + 1e-3)) > 0.95
    with pytest.raises(ValueError, match="nan_euclidean"):
        OutlierFilter(KMeans()).fit(X)


def test_small_class_is_kept_entirely(rng):
    X, y = (
        np.vstack([rng.normal(size=(100, 1)), [[5], [5.1], [5.2], [5.3], [9]]]),
        np.arange(105) > 99,
    )
    assert OutlierFilter(LogisticRegression()).fit(X, y).inlier_mask_[y].all()


def test_refit_removes_previous_attributes(regression_data):
    model = OutlierFilter(KMeans(2)).fit(regression_data[0])
    assert not hasattr(
        model.set_params(estimator=LinearRegression()).fit(*regression_data[:2]), "labels_"
    )


@pytest.fixture
def data_with_outliers(rng):
    return np.vstack([rng.normal(size=(300, 2)), [[20, 20], [-20, 15], [0, -30]]])


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_precomputed_kernel_is_converted_to_distances(kernel, data_with_outliers):
    matrix = pairwise_kernels(data_with_outliers, metric=kernel, filter_params=True, gamma=0.05)
    inlier_mask = (
        OutlierFilter(SVC(kernel="precomputed"))
        .fit(matrix, data_with_outliers[:, 1] > 0)
        .inlier_mask_
    )
    assert not inlier_mask[-3:].any()
    assert inlier_mask.mean() > 0.9


def test_radius_graph_may_have_isolated_samples(data_with_outliers):
    graph = radius_neighbors_graph(data_with_outliers, 1, mode="distance")
    model = OutlierFilter(DBSCAN(1, metric="precomputed")).fit(
        sort_graph_by_row_values(graph, warn_when_not_sorted=False)
    )
    assert (model.labels_[-3:] == -1).all()
    assert model.inlier_mask_.mean() > 0.9


@pytest.mark.parametrize(
    "inner",
    [HDBSCAN(copy=True), make_pipeline(make_union(SimpleImputer(), MissingIndicator()), KMeans(2))],
)
def test_missing_values_are_passed_to_feature_union_and_hdbscan(inner, data_with_outliers):
    data_with_outliers[5, 0] = np.nan
    model = OutlierFilter(inner).fit(data_with_outliers)
    assert_array_equal(model.predict(data_with_outliers), model.labels_)
    assert np.mean(model.predict(data_with_outliers + 1e-6) == model.labels_) > 0.99


def test_class_of_one_high_weight_sample_is_kept(rng):
    X, y = np.vstack([rng.normal(size=(100, 2)), [[5, 5]]]), np.arange(101) == 100
    assert OutlierFilter(LogisticRegression()).fit(X, y, sample_weight=1 + 19 * y).inlier_mask_[-1]


def test_weights_are_passed_to_estimator_with_var_keywords(regression_data):
    X, y, weights = regression_data
    model = OutlierFilter(TransformedTargetRegressor(LinearRegression())).fit(
        X, y, sample_weight=weights
    )
    inlier_mask = model.inlier_mask_
    assert_allclose(
        model.predict(X),
        LinearRegression().fit(X[inlier_mask], y[inlier_mask], weights[inlier_mask]).predict(X),
    )


@pytest.mark.parametrize("meta_estimator_class", [OutlierFilter, CompressedEstimator])
def test_predict_params_are_routed(meta_estimator_class, regression_data):
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(
            meta_estimator_class(BayesianRidge().set_predict_request(return_std=True))
        )
        assert np.shape(
            model.fit(*regression_data[:2]).predict(regression_data[0], return_std=True)
        ) == (2, 100)


def compute_minkowski_distance(x, y, p):
    return np.sum(np.abs(x - y) ** p) ** (1 / p)


@pytest.mark.parametrize("meta_estimator_class", [OutlierFilter, CompressedEstimator])
@pytest.mark.parametrize(
    "clusterer",
    [
        AgglomerativeClustering(4, metric=manhattan_distances, linkage="average"),
        AgglomerativeClustering(
            4, metric=cityblock, linkage="average", connectivity=lambda X: np.ones((len(X),) * 2)
        ),
        DBSCAN(0.4, min_samples=1, metric=compute_minkowski_distance, metric_params={"p": 1}),
    ],
)
def test_callable_metric_is_called_as_in_clusterer(meta_estimator_class, clusterer, rng):
    X, X_test = rng.random((40, 3)), rng.random((90, 3))
    model = meta_estimator_class(clusterer).fit(X)
    is_clustered = model.labels_ >= 0
    labels, nearest = (
        model.predict(X_test),
        cdist(X_test, X[is_clustered], "cityblock").argmin(axis=1),
    )
    assert np.mean(labels >= 0) > 0.9
    assert_array_equal(labels[labels >= 0], model.labels_[is_clustered][nearest][labels >= 0])


def test_feature_agglomeration_has_no_predict(data_with_outliers):
    model = OutlierFilter(FeatureAgglomeration(1))
    assert not hasattr(model, "predict")
    assert not hasattr(model.fit(data_with_outliers), "predict")
    assert_allclose(model.transform(data_with_outliers)[:, 0], data_with_outliers.mean(axis=1))


@pytest.mark.parametrize("estimator", [KMeans(n_init=1, random_state=0), LogisticRegression()])
def test_memory_fits_detector_once_per_mass_and_fold(estimator, tmp_path, rng):
    X, y = make_noisy_blobs(rng, n=150)
    y = (X[:, 0] > 0) * 1
    grid = {"detector__m": [0.03, 0.1], "estimator__tol": [1e-4, 1e-3, 1e-2]}
    searches, n_fits = [], []
    for memory in (None, str(tmp_path)):
        search = GridSearchCV(OutlierFilter(estimator, memory=memory), grid, cv=2)
        with spy_on(_inlier_detection, "fit_detector") as fit_spy:
            searches.append(search.fit(X, y))
        n_fits.append(fit_spy.call_count)
    assert n_fits[1] / n_fits[0] == (2 * 2 + 1) / (2 * 3 * 2 + 1)
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in searches))
    assert_array_equal(*(search.predict(X) for search in searches))


def test_memory_distinguishes_samples_and_weights(tmp_path, rng):
    X = np.vstack([rng.normal(size=(99, 2)), [[30, 30]]])
    model = OutlierFilter(KMeans(1), memory=str(tmp_path))
    assert not model.fit(X).inlier_mask_[-1]
    assert not model.fit(X[::-1]).inlier_mask_[0]
    assert model.fit(X, sample_weight=np.append(np.ones(99), 50)).inlier_mask_[-1]
