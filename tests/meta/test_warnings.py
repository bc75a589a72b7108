"""Tests that candidate fits leave warnings as they are without the meta-estimator."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.estimators import make_compressed
from joblib import parallel_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from skdtm._meta.candidate_fits import suppress_warnings

X = np.random.default_rng(0).normal(size=(300, 2))
y = X[:, 0] > 0


def test_warning_filter_by_module_applies_to_inner_fit():
    model = make_compressed(LogisticRegression(max_iter=1), 20)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(X, y)
        assert [warning.category for warning in caught].count(ConvergenceWarning) == 1
        caught.clear()
        warnings.filterwarnings("ignore", module="sklearn")
        model.fit(X, y)
    assert caught == []


def test_warning_filter_with_error_action_raises_from_fit():
    with (
        warnings.catch_warnings(action="error", category=ConvergenceWarning),
        pytest.raises(ConvergenceWarning),
    ):
        make_compressed(LogisticRegression(max_iter=1), 20).fit(X, y)


class WarningClassifier(LogisticRegression):
    def fit(self, X, y, sample_weight=None):
        warnings.warn("inner warning", stacklevel=1)
        return super().fit(X, y, sample_weight)


@pytest.mark.parametrize("backend", ["threading", "sequential"])
def test_parallel_candidate_fits_emit_only_the_final_warnings(backend):
    labels = np.digitize(X[:, 0], [-0.5, 0.5])
    model = make_compressed(OneVsRestClassifier(WarningClassifier(), n_jobs=2), 30)
    with parallel_config(backend), warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(X, labels)
    assert [str(warning.message) for warning in caught] == ["inner warning"] * 3


def test_suppress_warnings_does_not_affect_other_threads():
    with warnings.catch_warnings(record=True, action="always") as caught:
        original_filters = list(warnings.filters)
        with suppress_warnings() as suppressed_categories:
            warnings.warn("main thread", FutureWarning, stacklevel=1)
            other_thread = threading.Thread(target=warnings.warn, args=["other thread"])
            other_thread.start()
            other_thread.join()
        assert warnings.filters == original_filters
    assert suppressed_categories == [FutureWarning]
    assert [str(warning.message) for warning in caught] == ["other thread"]


def test_concurrent_fits_do_not_suppress_later_warnings():
    barrier = threading.Barrier(8, timeout=60)

    class BarrierClassifier(ClassifierMixin, BaseEstimator):
        def fit(self, X, y):
            barrier.wait()
            return self

    with warnings.catch_warnings(record=True, action="always") as caught:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: make_compressed(BarrierClassifier(), 6).fit(X, y), range(8)))
        warnings.warn("later", stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["later"]
