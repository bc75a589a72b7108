"""Properties of the training set, other than the weights, on which estimators depend."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers.estimators import make_compressed
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_friedman1, make_moons
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier, VotingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.linear_model import (
    LogisticRegression,
    Perceptron,
    RANSACRegressor,
    RidgeClassifier,
    SGDClassifier,
    SGDRegressor,
)
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score, recall_score
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import CategoricalNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler, scale
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from skdtm import CompressedEstimator, OutlierFilter


@pytest.fixture
def rare_class_data(rng):
    y = np.arange(3000) % 30 == 0
    return rng.normal(size=(3000, 2)) + 1.6 * y[:, None], y


@pytest.fixture(scope="module")
def friedman_data():
    X, y = make_friedman1(3000, 6, noise=1, random_state=0)
    return scale(X), y


@pytest.mark.parametrize(
    "estimator", [SVC(), RidgeClassifier(), DecisionTreeClassifier(max_depth=2, random_state=0)]
)
@pytest.mark.parametrize("make_meta_estimator", [clone, OneVsRestClassifier])
def test_balanced_class_weight_preserves_recall(estimator, make_meta_estimator, rare_class_data):
    X, y = rare_class_data
    estimator = make_meta_estimator(clone(estimator).set_params(class_weight="balanced"))
    actual, expected = (
        recall_score(y, model.fit(X, y).predict(X), average=None)
        for model in (make_compressed(estimator, 128), estimator)
    )
    assert_allclose(actual, expected, atol=0.08)


def test_class_weight_dict_preserves_recall(rare_class_data):
    X, y = rare_class_data
    estimator = SVC(class_weight={False: 1, True: 20})
    actual, expected = (
        recall_score(y, model.fit(X, y).predict(X), average=None)
        for model in (make_compressed(estimator, 128), estimator)
    )
    assert_allclose(actual, expected, atol=0.08)


@pytest.mark.filterwarnings("ignore:.*probability.*:FutureWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        SVC(probability=True, random_state=0),
        SVC(probability=True, class_weight="balanced", random_state=0),
        CalibratedClassifierCV(LinearSVC(class_weight="balanced"), cv=3),
        KNeighborsClassifier(),
        RandomForestClassifier(20, random_state=0),
        DecisionTreeClassifier(class_weight="balanced", random_state=0),
    ],
)
def test_mean_probability_is_near_base_rate(estimator, rare_class_data):
    X, y = rare_class_data
    actual = make_compressed(estimator, 200).fit(X, y).predict_proba(X)[:, 1].mean()
    assert actual == pytest.approx(y.mean(), abs=0.015)


def test_rare_class_gets_enough_points_for_inner_folds(rng):
    y = np.arange(3000) < 15
    X = rng.normal(size=(3000, 2)) + 6 * y[:, None]
    model = make_compressed(CalibratedClassifierCV(LinearSVC()), 100).fit(X, y)
    assert balanced_accuracy_score(y, model.predict(X)) > 0.9


def test_points_preserve_variance_with_distant_class(rng):
    y = np.arange(3000) < 30
    X = rng.normal(size=(3000, 3)) + 30 * y[:, None]
    assert make_compressed(SVC(), 100).fit(X, y).points_.var() == pytest.approx(X.var(), rel=0.05)


def test_weights_are_passed_only_if_they_improve_score(friedman_data):
    X, y = friedman_data
    large_weights = np.full(len(y), 100)
    sgd_model = make_compressed(SGDRegressor(random_state=0), 100).fit(X, y, large_weights)
    assert not sgd_model.weighted_
    assert sgd_model.score(X, y) > SGDRegressor(random_state=0).fit(X, y).score(X, y) - 0.02
    assert make_compressed(SVR(), 100).fit(X, y).weighted_


def test_gaussian_process_intervals_cover_noise(friedman_data):
    X, y = friedman_data
    regressor = GaussianProcessRegressor(
        RBF(np.full(6, 3.0), (0.1, 1e9)) + WhiteKernel(), normalize_y=True
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mean, std = make_compressed(regressor, 150).fit(X, y).predict(X, return_std=True)
    assert np.mean(np.abs(mean - y) < 1.96 * std) > 0.9


@pytest.mark.parametrize(
    ("base_estimator", "make_meta_estimator"),
    [
        (SVR(), TransformedTargetRegressor),
        (SVC(), OneVsRestClassifier),
        (SVC(), lambda inner: VotingClassifier([("only", inner)])),
        (SVC(), lambda inner: make_pipeline("passthrough", OneVsRestClassifier(inner))),
        (SVC(), lambda inner: GridSearchCV(OneVsRestClassifier(inner), {}, cv=2)),
    ],
)
def test_meta_estimator_receives_weights(base_estimator, make_meta_estimator, friedman_data):
    X, y = friedman_data[0][:900], friedman_data[1][:900]
    y = y > 14 if isinstance(base_estimator, SVC) else y
    actual, expected = (
        make_compressed(model, 60).fit(X, y)
        for model in (make_meta_estimator(base_estimator), base_estimator)
    )
    assert actual.weighted_
    assert_allclose(actual.predict(X), expected.predict(X))
    assert not hasattr(base_estimator, "_metadata_request")


@pytest.mark.parametrize(
    "make_meta_estimator", [FixedThresholdClassifier, TunedThresholdClassifierCV]
)
@pytest.mark.parametrize("make_wrapper", [lambda model: make_compressed(model, 60), OutlierFilter])
@pytest.mark.parametrize(
    ("weighted", "use_pipeline"), [(False, False), (True, False), (True, True)]
)
def test_threshold_classifier_receives_weights(
    make_meta_estimator, make_wrapper, weighted, use_pipeline, friedman_data
):
    X, y = friedman_data[0][:900], friedman_data[1][:900] > 14
    params = {"sample_weight": 1 + np.arange(900) % 5} if weighted else {}
    base_estimator = LogisticRegression(alpha=100)
    model = make_meta_estimator(base_estimator)
    if make_meta_estimator is TunedThresholdClassifierCV:
        model.set_params(cv=2, thresholds=5)
    model = make_pipeline(model) if use_pipeline else model
    actual = make_wrapper(model).fit(X, y, **params).estimator_
    actual = actual[-1] if use_pipeline else actual
    assert_allclose(
        actual.estimator_.coef_, make_wrapper(base_estimator).fit(X, y, **params).estimator_.coef_
    )


def test_fit_supports_estimators_that_raise_on_weights(friedman_data):
    X, y = friedman_data[0][:900], friedman_data[1][:900]
    Y = np.column_stack([y, -y])
    assert (
        make_compressed(MultiOutputRegressor(KNeighborsRegressor()), 99).fit(X, Y).score(X, Y) > 0.5
    )
    ransac = RANSACRegressor(KNeighborsRegressor(), min_samples=0.9, max_trials=3, random_state=0)
    assert make_compressed(ransac, 99).fit(X, y).score(X, y) > 0.5


def test_inner_errors_and_warnings_propagate_once(rare_class_data):
    with pytest.raises(ValueError, match="'C' parameter"):
        make_compressed(SVC(C=-1), 20).fit(*rare_class_data)
    with pytest.warns(ConvergenceWarning) as records:
        make_compressed(LogisticRegression(max_iter=1), 20).fit(*rare_class_data)
    assert [record.category for record in records].count(ConvergenceWarning) == 1


@pytest.mark.parametrize(
    "estimator", [make_pipeline(StandardScaler(), SVC()), DecisionTreeClassifier(random_state=0)]
)
def test_predictions_are_invariant_to_feature_scales(estimator, friedman_data):
    X, y, scales = (
        friedman_data[0][:900],
        friedman_data[1][:900] > 14,
        2.0 ** np.array([0, 0, -9, 0, 0, 14]),
    )
    actual, expected = (
        make_compressed(estimator, 60).fit(Z, y).predict(Z) for Z in (X * scales, X)
    )
    assert_array_equal(actual, expected)


def test_low_variance_features_stay_unscaled_for_scale_sensitive_estimator(rng):
    X, y = make_moons(2000, noise=0.15, random_state=0)
    X = np.column_stack([X, 0.01 * rng.normal(size=(2000, 50))])
    assert make_compressed(SVC(), 20).fit(X, y).score(X, y) > 0.97


def test_fit_without_validation_score_is_kept(rare_class_data):
    search = GridSearchCV(SVC(), {"C": [1, 2]}, cv=2, refit=False)
    assert make_compressed(search, 99).fit(*rare_class_data).estimator_.best_score_ > 0.9


def test_clusterer_keeps_feature_scales_unless_pipeline_has_scaler(rng):
    y = np.arange(900) % 3
    X = np.column_stack([y + 0.05 * rng.normal(size=900), 1e4 * rng.normal(size=900)])
    pipeline = make_pipeline(StandardScaler(), KMeans(3, n_init=10, random_state=0))
    assert adjusted_rand_score(y, make_compressed(pipeline, 60).fit_predict(X)) > 0.4
    assert (
        adjusted_rand_score(
            X[:, 1] > 0, make_compressed(KMeans(2, n_init=10, random_state=0), 60).fit_predict(X)
        )
        > 0.8
    )


@pytest.mark.parametrize("estimator", [CategoricalNB(), make_pipeline(OneHotEncoder(), SVC())])
def test_categorical_values_are_preserved(estimator, rng):
    X = rng.integers(4, size=(1500, 6))
    assert make_compressed(estimator, 100).fit(X, X[:, 0] % 2).score(X, X[:, 0] % 2) > 0.99


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_wide_sparse_input_stays_sparse(rng):
    y = rng.integers(2, size=3000)
    token_indices = 50 * rng.zipf(1.3, (3000, 20)).clip(max=3999) + y[:, None] * rng.integers(
        2, size=(3000, 20)
    )
    X = sparse.csr_array(
        (
            np.ones(60_000),
            token_indices.ravel().astype(np.int32),
            np.arange(0, 60_001, 20, np.int32),
        ),
        (3000, 200_000),
    )
    X.sum_duplicates()
    tracemalloc.start()
    model = make_compressed(LinearSVC(), 64).fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6
    subsets = np.arange(640).reshape(10, 64)
    baseline_scores = [LinearSVC().fit(X[indices], y[indices]).score(X, y) for indices in subsets]
    # The tolerance is that of `bench_compressed_estimator_sweep`.
    assert model.score(X, y) >= np.mean(baseline_scores) - 0.02
    # A classifier may select a plain subsample. A transformer has no candidate fits, and gets
    # cluster means of many samples.
    assert X.nnz / 10 < make_compressed(MaxAbsScaler(), 64).fit(X).points_.nnz <= X.nnz


def test_fit_accepts_arrow_table_and_label_frame(rare_class_data):
    X, y = rare_class_data
    expected = make_compressed(SVC(), 40).fit(X, y).predict(X)
    table = pa.table({"a": X[:, 0], "b": X[:, 1]})
    assert_array_equal(make_compressed(SVC(), 40).fit(table, y).predict(table), expected)
    labels = pd.DataFrame(np.where(X > 0, "high", "low"), columns=["a", "b"])
    assert (
        np.mean(make_compressed(KNeighborsClassifier(1), 40).fit(X, labels).predict(X) == labels)
        > 0.9
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("scales", [1, [1, 1000]])
@pytest.mark.parametrize(
    "estimator",
    [
        AdaBoostClassifier(n_estimators=10, random_state=0),
        GaussianNB(),
        OneVsRestClassifier(AdaBoostClassifier(n_estimators=5, random_state=0)),
        KNeighborsClassifier(),
        LogisticRegression(class_weight="balanced"),
        make_pipeline(StandardScaler(), Perceptron()),
        make_pipeline(StandardScaler(), SGDClassifier(random_state=0)),
        SVC(),
    ],
)
def test_scores_are_not_clearly_worse_than_random_subsets(estimator, scales, rare_class_data):
    X, y = rare_class_data[0] * scales, rare_class_data[1]

    def compute_scores(model):
        return model.score(X, y), balanced_accuracy_score(y, model.predict(X))

    subsets = np.split(np.arange(600), 4)
    min_scores = np.min(
        [compute_scores(clone(estimator).fit(X[indices], y[indices])) for indices in subsets],
        axis=0,
    )
    assert (compute_scores(make_compressed(estimator, 150).fit(X, y)) > min_scores - 0.02).all()


class UnweightedClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, class_weight=None):
        self.class_weight = class_weight

    def fit(self, X, y):
        self.svc_ = SVC(class_weight=self.class_weight).fit(X, y)
        self.classes_ = self.svc_.classes_
        return self

    def predict(self, X):
        return self.svc_.predict(X)


def test_class_weight_without_sample_weight_support_gets_balanced_points(rng):
    y = np.arange(600) % 10 == 0
    X = pd.DataFrame({"count": rng.poisson(5 + 2 * y), "size": rng.normal(y)})
    model = CompressedEstimator(UnweightedClassifier(class_weight={False: 1, True: 9}))
    model.set_params(compressor__n_clusters=40).fit(X, y)
    assert not model.weighted_
    assert model.targets_.sum() == 20
    assert model.predict(X)[y].mean() > 0.5
