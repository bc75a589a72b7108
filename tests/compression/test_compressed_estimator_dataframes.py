"""The inner estimator receives the original columns, their dtypes, and the targets."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.estimators import make_compressed
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler

from skdtm._utils.dataframe import to_frame


@pytest.fixture
def columns_and_target(rng):
    """Return columns (weak float predictors of different scales, and y itself) and y."""
    X = rng.normal(size=(600, 2))
    y = (X[:, 0] + 2 * rng.normal(size=600) > 0).astype(np.int64)
    return {"a": X[:, 0], "b": 100 * X[:, 1], "outcome": y}, y


def make_float_pipeline(*final_steps):
    float_selector = make_column_selector(dtype_include="float")
    return make_pipeline(make_column_transformer((StandardScaler(), float_selector)), *final_steps)


@pytest.mark.parametrize("final_step", [LogisticRegression(), KMeans(2, random_state=0), PCA(1)])
def test_column_excluded_by_dtype_is_not_used_in_fit(final_step, columns_and_target):
    columns, y = columns_and_target
    model = make_compressed(make_float_pipeline(final_step), 40).fit(pd.DataFrame(columns), y)
    assert model.estimator_[0].transformers_[0][2] == ["a", "b"]
    assert np.isin(model.points_[:, 0], columns["a"]).all()


def get_dtypes(frame):
    return list(frame.schema.types if isinstance(frame, pa.Table) else frame.dtypes)


FRAME_FACTORIES = {
    "integers": pd.DataFrame,
    "float32 and int64": lambda columns: pd.DataFrame(columns).astype(
        {"a": "float32", "b": "float32"}
    ),
    "two floats": lambda columns: pd.DataFrame(columns).astype(
        {"a": "float32", "outcome": "float64"}
    ),
    "booleans": lambda columns: pd.DataFrame(columns).astype({"outcome": bool}),
    "nullable": lambda columns: pd.DataFrame(columns).astype(
        {"a": "Float64", "outcome": "float64"}
    ),
    "all nullable": lambda columns: pd.DataFrame(columns).astype("Float32"),
    "all float32": lambda columns: pd.DataFrame(columns, index=[7] * 600).astype("float32"),
    "polars": lambda columns: pl.DataFrame(columns).cast({"a": pl.Float32}),
    "all float32 in polars": lambda columns: pl.DataFrame(columns).cast(pl.Float32),
    "numbered": lambda columns: pd.DataFrame(columns).set_axis([5, 3, 4], axis=1),
    "arrow": pa.table,
}


@pytest.mark.parametrize("frame_type", FRAME_FACTORIES)
def test_every_candidate_fit_receives_original_dtypes(frame_type, columns_and_target):
    frame, fit_inputs = FRAME_FACTORIES[frame_type](columns_and_target[0]), []

    class RecordingClassifier(ClassifierMixin, BaseEstimator):
        def fit(self, X, y):
            fit_inputs.append(X)
            return self

    model = make_compressed(RecordingClassifier(), 40).fit(frame, columns_and_target[1])
    assert len(fit_inputs) >= 3
    for X in fit_inputs:
        assert get_dtypes(X) == get_dtypes(frame)
        assert to_frame(X).columns == to_frame(frame).columns
    assert_array_equal(np.unique(model.points_[:, 2]), [0, 1])


@pytest.mark.parametrize("n_columns", [30, 1100])
def test_sparse_frame_matches_sparse_matrix(n_columns, rng):
    y = np.arange(300) % 2
    X = (rng.random((300, n_columns)) < 0.02) * 1.0
    X[:, 0] = 3 * y
    frame = pd.DataFrame(X).astype(pd.SparseDtype(float, 0))
    actual = make_compressed(LogisticRegression(), 20).fit(frame, y)
    expected = make_compressed(LogisticRegression(), 20).fit(sparse.csr_array(X), y)
    assert_allclose(actual.estimator_.coef_, expected.estimator_.coef_)
    assert actual.score(frame, y) == 1


class BestColumnSelector(TransformerMixin, BaseEstimator):
    """A custom supervised transformer without estimator tags."""

    def fit(self, X, y):
        self.column_ = np.abs(X[y == 1].mean(axis=0) - X[y == 0].mean(axis=0)).argmax()
        return self

    def transform(self, X):
        return X[:, [self.column_]]


@pytest.mark.parametrize(
    "estimator",
    [
        make_union(PCA(2), SelectKBest(k=1)),
        make_union(PCA(2), make_pipeline(StandardScaler(), LinearDiscriminantAnalysis())),
        make_column_transformer((PCA(1), [0, 1]), (SelectKBest(k=1), [0, 1, 2])),
        make_union(PCA(2), BestColumnSelector()),
    ],
)
def test_nested_supervised_transformer_receives_targets(estimator, rng):
    X = rng.normal(size=(300, 3))
    features = make_compressed(estimator, 40).fit_transform(X, X[:, 2] > 0)
    assert abs(np.corrcoef(features[:, -1], X[:, 2])[0, 1]) > 0.95
