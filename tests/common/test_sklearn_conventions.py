"""Automatic metadata requests, callbacks and validation data, as scikit-learn defines them."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pytest
from helpers.estimators import make_compressed
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import norm
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.callback import AutoPropagatedCallbackMixin, FitCallback, ScoringMonitor
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import check_callback_support

import skdtm
from skdtm import MeasureCompressor, OutlierFilter

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 2))
X[:3] += 50 * np.eye(3, 2, -1) - 20
y = (X[:, 0] > 0).astype(int)
X_VAL = rng.normal(size=X.shape)
Y_VAL = (X_VAL[:, 0] > 0).astype(int)
WEIGHTS = rng.integers(1, 4, len(X)).astype(float)
WRAPPERS = [OutlierFilter, lambda estimator: make_compressed(estimator, 20)]


class Recorder(AutoPropagatedCallbackMixin, FitCallback):
    """Records each task, and requests a stop after `max_iterations` iterations."""

    max_propagation_depth = None

    def __init__(self, max_iterations=np.inf):
        self.max_iterations = max_iterations
        self.begun = []
        self.ended = []
        self.fitted_estimators = []

    def on_fit_task_begin(self, estimator, context):
        self.begun.append((context.estimator_name, context.task_name))

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.ended.append((context.estimator_name, context.task_name))
        self.fitted_estimators.append(fitted_estimator)
        return self.ended.count(("MeasureCompressor", "iteration")) >= self.max_iterations


class ParameterRecorder(RegressorMixin, BaseEstimator):
    def __init__(self, metric="euclidean"):
        self.metric = metric

    def fit(self, X, y, sample_weight=None, X_val=None, y_val=None, groups=None):
        self.params_ = {"X_val": X_val, "y_val": y_val, "groups": groups}
        return self

    def predict(self, X):
        return np.zeros(len(X))

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (MeasureCompressor(3, random_state=0), "transform"),
        (skdtm.DTMTransformer(), "transform"),
        (skdtm.DTMOutlierScorer(), "decision_function"),
        (skdtm.DTMClassifier(), "predict_proba"),
        (skdtm.DTMDensity(), "score_samples"),
        (skdtm.KPDTM(3, random_state=0), "transform"),
        (skdtm.DTMOffset(resolution=12), "decision_function"),
        (OutlierFilter(KMeans(2, random_state=0)), "transform"),
        (make_compressed(LogisticRegression(), 20), "predict_proba"),
    ],
)
def test_pipeline_routes_sample_weight_without_request(estimator, method):
    with config_context(enable_metadata_routing=True):
        model = make_pipeline(StandardScaler(), clone(estimator)).fit(X, y, sample_weight=WEIGHTS)
    scaled = model[0].transform(X)
    expected = clone(estimator).fit(scaled, y, sample_weight=WEIGHTS)
    assert_allclose(getattr(model, method)(X), getattr(expected, method)(scaled))


class AnnotatedRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X: ArrayLike, y: ArrayLike):
        self.mean_ = np.mean(y)
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


class AnnotatedWeightedRegressor(AnnotatedRegressor):
    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None):
        return super().fit(X, y)


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("estimator", "weights"),
    [(AnnotatedRegressor(), None), (AnnotatedWeightedRegressor(), WEIGHTS)],
)
def test_wrappers_accept_annotations_with_undefined_names(wrap, estimator, weights):
    model = wrap(estimator).fit(X, np.full(len(X), 2.0), sample_weight=weights)
    assert_array_equal(model.predict(X[:2]), [2, 2])


def test_filter_rejects_weights_for_annotated_estimator_without_them():
    with pytest.raises(TypeError, match="AnnotatedRegressor takes no sample_weight"):
        OutlierFilter(AnnotatedRegressor()).fit(X, y, sample_weight=WEIGHTS)


@pytest.mark.parametrize(
    "estimator",
    [
        MeasureCompressor(3),
        MeasureCompressor(3, solver="adam"),
        MeasureCompressor(3, n_init=2, support="rows"),
        OutlierFilter(LogisticRegression()),
        OutlierFilter(KMeans(2)),
        make_compressed(LogisticRegression(), 9),
        make_compressed(KMeans(2), 9),
    ],
)
def test_estimator_supports_callbacks(estimator):
    check_callback_support(type(estimator).__name__, estimator)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_pipeline_callbacks_propagate_to_inner_fit(wrap):
    recorder = Recorder()
    model = make_pipeline(StandardScaler(), wrap(LogisticRegression())).set_callbacks(recorder)
    model.fit(X, y)
    assert ("LogisticRegression", "lbfgs-iter") in recorder.ended
    assert sorted(recorder.begun) == sorted(recorder.ended)
    unmonitored = make_pipeline(StandardScaler(), wrap(LogisticRegression())).fit(X, y)
    assert_array_equal(model.predict_proba(X), unmonitored.predict_proba(X))


def test_filter_fit_transform_reports_one_fit():
    recorder = Recorder()
    OutlierFilter(StandardScaler()).set_callbacks(recorder).fit_transform(X)
    expected = [
        ("OutlierFilter", "fit-detector"),
        ("StandardScaler", "fit"),
        ("OutlierFilter", "fit"),
    ]
    assert recorder.ended == expected


@pytest.mark.parametrize(
    ("params", "fit", "task_name"),
    [
        ({}, lambda model: model.fit(X), "fit"),
        ({"solver": "adam"}, lambda model: model.partial_fit(X), "fit"),
        ({"n_init": 2, "n_jobs": 2}, lambda model: model.fit(X), "restart"),
        ({"n_clusters": 260}, lambda model: model.fit(np.vstack([X, X_VAL])), "partition"),
        ({}, lambda model: model.fit_distribution(norm()), "restart"),
    ],
)
def test_compressor_reports_iterations_without_changing_the_result(params, fit, task_name):
    recorder = Recorder()
    unmonitored = MeasureCompressor(4, random_state=0).set_params(**params)
    model = fit(clone(unmonitored).set_callbacks(recorder))
    assert ("MeasureCompressor", task_name) in recorder.ended
    assert recorder.ended.count(("MeasureCompressor", "iteration")) >= model.n_iter_
    assert sorted(recorder.begun) == sorted(recorder.ended)
    assert_array_equal(model.cluster_centers_, fit(unmonitored).cluster_centers_)


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_callback_stops_the_compressor(solver):
    recorder = Recorder(max_iterations=2)
    model = MeasureCompressor(10, solver=solver, weights="uniform", random_state=0)
    model.set_callbacks(recorder).fit(X)
    assert recorder.ended.count(("MeasureCompressor", "iteration")) == 2
    assert model.n_iter_ == 2
    assert_allclose(model.cluster_centers_, recorder.fitted_estimators[1].cluster_centers_)


def test_scoring_monitor_scores_the_compressor_on_validation_data():
    monitor = ScoringMonitor(scoring_val=lambda model, X, y: model.score(X))
    model = MeasureCompressor(10, random_state=0).set_callbacks(monitor)
    with config_context(enable_metadata_routing=True):
        model.fit(X, X_val=X_VAL)
    scores = [record["score"] for record in monitor.get_logs().val_scores]
    assert len(scores) > model.n_iter_
    assert model.score(X_VAL) in scores


def test_compressor_rejects_unrequested_metadata():
    with pytest.raises(TypeError, match=r"unexpected arguments \['X_val'\]"):
        MeasureCompressor().fit(X, X_val=X_VAL)
    with config_context(enable_metadata_routing=True), pytest.raises(TypeError, match="X_val"):
        MeasureCompressor().fit(X, X_val=X_VAL)


@pytest.mark.parametrize("estimator", [MeasureCompressor(3), OutlierFilter(KMeans(2))])
def test_failing_callback_leaves_the_model_unchanged(estimator):
    class FailingCallback(FitCallback):
        def on_fit_task_end(self, estimator, context):
            if context.parent is None:
                raise RuntimeError("callback failure")

    model = clone(estimator).fit(X)
    expected = model.transform(X)
    with pytest.raises(RuntimeError, match="callback failure"):
        model.set_callbacks(FailingCallback()).fit(X_VAL)
    assert_array_equal(model.transform(X), expected)


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("prefix", ["", "parameterrecorder__"])
def test_validation_data_is_passed_unchanged(wrap, prefix):
    estimator = make_pipeline(ParameterRecorder()) if prefix else ParameterRecorder()
    model = wrap(estimator).fit(X, y, **{f"{prefix}X_val": X_VAL, f"{prefix}y_val": Y_VAL})
    params = (model.estimator_[-1] if prefix else model.estimator_).params_
    assert_array_equal(params["X_val"], X_VAL)
    assert_array_equal(params["y_val"], Y_VAL)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_routed_validation_data_is_used_for_early_stopping(wrap):
    booster = HistGradientBoostingRegressor(early_stopping=True, max_iter=3, min_samples_leaf=2)
    with config_context(enable_metadata_routing=True):
        booster.set_fit_request(X_val=True, y_val=True)
        model = make_pipeline(StandardScaler(), wrap(make_pipeline(StandardScaler(), booster)))
        model.fit(X, X[:, 0], X_val=X_VAL, y_val=X_VAL[:, 0])
    loss = np.mean((model.predict(X_VAL) - X_VAL[:, 0]) ** 2) / 2
    assert_allclose(-model[-1].estimator_[-1].validation_score_[-1], loss)


def test_filter_drops_outlier_columns_of_pairwise_validation_data():
    model = OutlierFilter(ParameterRecorder("precomputed"))
    model.fit(cdist(X, X), y, X_val=cdist(X_VAL, X))
    assert not model.inlier_mask_.all()
    assert_array_equal(model.estimator_.params_["X_val"], cdist(X_VAL, X[model.inlier_mask_]))


def test_per_sample_parameters_are_filtered_or_rejected():
    groups = np.arange(len(X))
    model = OutlierFilter(ParameterRecorder()).fit(X, y, groups=groups)
    assert_array_equal(model.estimator_.params_["groups"], groups[model.inlier_mask_])
    with pytest.raises(ValueError, match=r"\['groups'\] have an entry for each of the 300"):
        make_compressed(ParameterRecorder(), 20).fit(X, y, groups=groups)


def test_filter_fit_transform_keeps_arrow_tables():
    table = pa.table({"a": X[:, 0], "b": X[:, 1]})
    model = OutlierFilter(FunctionTransformer())
    assert model.fit_transform(table).equals(table)
    assert not model.inlier_mask_.all()


def test_compressor_warning_points_at_the_caller():
    with warnings.catch_warnings(record=True, action="always") as caught:
        MeasureCompressor(3).fit([[0], [0], [1]])
    assert [warning.filename for warning in caught] == [__file__]
