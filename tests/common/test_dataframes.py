"""Values, column names and dtypes are handled identically for every data frame library."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.estimators import ESTIMATORS, TABULAR_CASES, compute_outputs
from numpy.testing import assert_allclose

from skdtm import DriftTest, DTMTransformer, EnergyTest, energy_distance

X = np.random.default_rng(0).normal(size=(40, 2))
COLUMNS = {"a": X[:, 0], "b": X[:, 1]}
LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]
DATE = datetime.date(2020, 1, 1)


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name not in TABULAR_CASES])
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_arrow_table_matches_array(name):
    assert_allclose(compute_outputs(name, pa.table(COLUMNS)), compute_outputs(name, X))


@pytest.mark.parametrize("make_x", [*LIBRARIES, pa.record_batch])
@pytest.mark.parametrize("make_y", [*LIBRARIES, pa.record_batch])
def test_two_sample_functions_check_column_names_across_libraries(make_x, make_y):
    shifted = {name: values + 1 for name, values in COLUMNS.items()}
    expected = energy_distance(X, X + 1)
    assert energy_distance(make_x(COLUMNS), make_y(shifted)) == pytest.approx(expected)
    assert EnergyTest(n_resamples=99).fit(make_x(COLUMNS), make_y(shifted)).reject_
    with pytest.raises(ValueError, match="same order"):
        energy_distance(make_x(COLUMNS), make_y(dict(reversed(shifted.items()))))


NON_NUMERIC_COLUMNS = [
    pa.array([datetime.datetime(2020, 1, 1)] * 40),
    pa.array([DATE] * 40),
    pa.array([datetime.timedelta(1)] * 40),
    pa.array([datetime.time(1)] * 40),
    pa.array([7] * 40).dictionary_encode(),
    pa.array(["7"] * 40),
    pl.Series([DATE] * 40),
    pl.Series(["7"] * 40, dtype=pl.Categorical),
    pd.Categorical([7] * 40),
    pd.date_range("2020", periods=40),
    pd.period_range("2020", periods=40),
    pd.interval_range(0, 40),
    pd.Series([DATE] * 40),
    pd.Series([1] * 39 + ["7"]),
]


@pytest.mark.parametrize("column", NON_NUMERIC_COLUMNS, ids=lambda column: type(column).__name__)
def test_non_numeric_column_raises_with_its_name(column):
    library = type(column).__module__.partition(".")[0]
    make_frame = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}[library]
    with pytest.raises(ValueError, match="Column 'c' of X has type"):
        DTMTransformer().fit(make_frame(COLUMNS | {"c": column}))
    with pytest.raises(ValueError, match=r"^Y has type"):
        energy_distance(X[:, 0], column)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, 0.0, Decimal(1)], dtype=object),
        pd.Series([True, False, np.True_], dtype=object),
        pd.Series([1, 0, 1], dtype="Int8"),
        pd.Series([1, 0, 1], dtype=np.float16),
        pd.Series([1, 0, 1], dtype=pd.SparseDtype(float, 0)),
    ],
)
def test_numeric_dtypes_are_accepted(column):
    model = DTMTransformer(1, q=1).fit(column.to_frame())
    assert model.transform(pd.DataFrame([[0]])) == pytest.approx(2 / 3)


def test_none_column_is_treated_as_missing():
    model = DTMTransformer(1, metric="nan_euclidean").fit(pd.DataFrame(COLUMNS))
    actual = model.transform(pd.DataFrame({"a": [1.0], "b": [None]}))
    assert actual == model.transform(pd.DataFrame({"a": [1.0], "b": [np.nan]}))


LABELS = ["old"] * 20 + ["new"] * 20
ORDERED = pd.Categorical(LABELS, ["older", "old", "new"], ordered=True)


@pytest.mark.parametrize(
    "labels",
    [
        ORDERED,
        pd.Series(ORDERED),
        pd.CategoricalIndex(ORDERED),
        pl.Series(LABELS, dtype=pl.Enum(["old", "new"])),
        pa.array(ORDERED),
        pa.chunked_array([pa.array(ORDERED)]),
    ],
)
def test_last_ordered_category_selects_second_sample(labels):
    rows = X + 9 * (np.arange(40) >= 20)[:, None]
    actual = DriftTest(n_resamples=99, random_state=0).fit(rows, labels).report()
    assert actual.equals(
        DriftTest(n_resamples=99, random_state=0).fit(rows[:20], rows[20:]).report()
    )
    assert (EnergyTest(n_resamples=99).fit(rows, labels).witness(rows[20:]) > 0).all()


def test_unordered_labels_are_sorted():
    rows = X + 9 * (np.arange(40) >= 20)[:, None]
    labels = pd.Categorical(LABELS, ["old", "new"])
    assert (EnergyTest(n_resamples=99).fit(rows, labels).witness(rows[:20]) > 0).all()
