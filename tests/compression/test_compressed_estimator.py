import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers.data import make_noisy_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.cluster import AgglomerativeClustering, KMeans, SpectralClustering
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skdtm import CompressedEstimator, OutlierFilter
from skdtm.selection import smallest_within


def make_compressed_estimator(n_clusters, estimator):
    return CompressedEstimator(estimator).set_params(compressor__n_clusters=n_clusters)


@pytest.fixture
def imbalanced_data(rng):
    y = np.repeat(["common", "uncommon", "rare", "one_sample"], [700, 280, 19, 1])
    return rng.normal(size=(1000, 2)) + 5 * np.unique(y, return_inverse=True)[1][:, None], y


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("use_pipeline", [False, True])
def test_fit_covers_every_class_and_preserves_priors(routing, use_pipeline, imbalanced_data):
    X, y = imbalanced_data
    with config_context(enable_metadata_routing=routing):
        model = make_compressed_estimator(
            40, make_pipeline(StandardScaler(), GaussianNB()) if use_pipeline else GaussianNB()
        ).fit(X, y)
    assert 36 <= len(model.points_) <= 40
    assert np.sum(model.targets_ == "rare") >= 5
    assert model.weights_.sum() == pytest.approx(1000)
    priors = (model.estimator_[-1] if use_pipeline else model.estimator_).class_prior_
    assert_allclose(priors, np.unique(y, return_counts=True)[1] / 1000)
    assert model.score(X, y) > 0.99


def test_unweighted_estimator_gets_uniform_points_in_class_proportion(imbalanced_data):
    model = make_compressed_estimator(50, KNeighborsClassifier(1)).fit(*imbalanced_data)
    assert_array_equal(np.unique(model.targets_, return_counts=True)[1], [34, 1, 1, 14])
    assert np.ptp(model.weights_[model.targets_ == "common"]) < 1e-9
    assert model.score(*imbalanced_data) > 0.99


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_fit_is_invariant_to_target_scale(shape, rng):
    X = rng.uniform(-3, 3, (600, 2))
    y = (np.sin(X) if shape == (2,) else np.sin(X[:, 0]).reshape(-1, *shape)) + 0.0
    first, second = (
        make_compressed_estimator(60, KernelRidge(0.1, kernel="rbf")).fit(X, t)
        for t in (y, 2.0**20 * y)
    )
    assert first.targets_.shape[1:] == shape
    assert_allclose(first.points_, second.points_)
    assert_allclose(2.0**20 * first.predict(X), second.predict(X), rtol=1e-6)
    assert first.score(X, y) > 0.95


def test_integer_weights_equal_repeated_samples(rng):
    X, counts = rng.normal(size=(80, 2)), rng.integers(3, size=80)
    for estimator, y in ((GaussianNB(), X[:, 0] > 0), (LinearRegression(), X[:, 0] ** 2)):
        weighted = make_compressed_estimator(10, estimator).fit(X, y, counts)
        repeated = make_compressed_estimator(10, estimator).fit(
            X.repeat(counts, axis=0), y.repeat(counts)
        )
        assert_allclose(weighted.points_, repeated.points_, atol=1e-9)
        assert_allclose(weighted.weights_, repeated.weights_)


@pytest.mark.parametrize(
    "clusterer",
    [
        KMeans(3, random_state=0),
        AgglomerativeClustering(3),
        SpectralClustering(3, gamma=0.02, random_state=0),
    ],
)
def test_clusterer_labels_all_samples_also_inside_outlier_filter(clusterer, rng):
    X, y = make_noisy_blobs(rng, d=3)
    assert (
        adjusted_rand_score(
            y[y >= 0], make_compressed_estimator(30, clusterer).fit_predict(X[y >= 0])
        )
        == 1
    )
    model = OutlierFilter(make_compressed_estimator(30, clusterer)).fit(
        X, sample_weight=rng.uniform(1, 2, 600)
    )
    assert adjusted_rand_score(y, model.predict(X + 0.01)) > 0.95


@pytest.mark.parametrize("container", [sparse.csr_matrix, np.float32, np.int64, pd.DataFrame])
def test_fit_is_independent_of_container_type(container, imbalanced_data):
    X, y = (10 * imbalanced_data[0]).round(), imbalanced_data[1]
    model, expected = (
        make_compressed_estimator(20, SVC()).fit(container(X), y),
        make_compressed_estimator(20, SVC()).fit(X, y),
    )
    assert_allclose(model.points_, expected.points_)
    assert_array_equal(model.predict(container(X)), expected.predict(X))


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_estimator_receives_column_names(make_frame, imbalanced_data):
    X = make_frame(dict(zip("ab", imbalanced_data[0].T, strict=True)))
    inner = make_pipeline(make_column_transformer((StandardScaler(), ["b"])), SVC())
    assert (
        make_compressed_estimator(20, inner).fit(X, imbalanced_data[1]).score(X, imbalanced_data[1])
        > 0.95
    )


def test_points_stay_within_feature_ranges(rng):
    X = rng.poisson(0.3, (400, 12))
    assert make_compressed_estimator(10, MultinomialNB()).fit(X, X[:, 0] > 0).points_.min() >= 0


def test_predict_params_and_fit_transform_are_delegated(rng):
    X = rng.normal(size=(200, 3))
    mean, std = (
        make_compressed_estimator(20, GaussianProcessRegressor(optimizer=None))
        .fit(X, X[:, 0])
        .predict(X, return_std=True)
    )
    assert mean.shape == std.shape == (200,)
    assert make_compressed_estimator(20, PCA(2)).fit_transform(X, X[:, 0]).shape == (200, 2)


def test_grid_search_selects_small_n_clusters(rng):
    X = rng.uniform(-1, 1, (400, 2))
    grid = {"compressor__n_clusters": [2, 40, 60]}
    search = GridSearchCV(CompressedEstimator(SVC()), grid, refit=smallest_within(0.2), cv=2)
    assert search.fit(X, np.hypot(*X.T) < 0.8).best_params_ == {"compressor__n_clusters": 40}


def test_fit_rejects_invalid_parameters(imbalanced_data):
    with pytest.raises(ValueError, match=r"4 classes.*n_clusters is 3"):
        make_compressed_estimator(3, SVC()).fit(*imbalanced_data)
    with pytest.raises(ValueError, match="not a precomputed matrix"):
        make_compressed_estimator(3, SVC(kernel="precomputed")).fit(np.eye(4), [0, 0, 1, 1])
    with pytest.raises(TypeError, match="must be a MeasureCompressor"):
        CompressedEstimator(SVC(), compressor=KMeans()).fit(*imbalanced_data)


@pytest.mark.parametrize(
    "container", [sparse.csr_matrix, lambda X: pd.DataFrame(X, columns=["a", "b"])]
)
def test_float32_is_preserved_for_dtype_sensitive_estimator(container, imbalanced_data):
    assert make_compressed_estimator(20, KMeans(3)).fit_predict(
        container(np.float32(imbalanced_data[0]))
    ).shape == (1000,)


def test_feature_selector_receives_targets(rng):
    X = rng.normal(size=(300, 3))
    assert (
        make_compressed_estimator(40, SelectKBest(k=1))
        .fit(X, X[:, 2] > 0)
        .estimator_.get_support()[2]
    )


def test_n_points_is_capped_at_n_samples(imbalanced_data):
    assert (
        len(
            make_compressed_estimator(5000, KNeighborsClassifier())
            .fit(*imbalanced_data, np.ones(1000))
            .points_
        )
        == 1000
    )
