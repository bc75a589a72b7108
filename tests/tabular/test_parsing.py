"""A table serialized in another format gives the same results, or an error naming the column."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes, load_wine

from skdtm import DriftTest, TableAuditor
from skdtm.plotting import AuditDisplay, DriftDisplay

pytestmark = pytest.mark.filterwarnings("ignore:.*(holds numbers as text|looks like dates)")


def fit_drift_test(X, Y):
    return DriftTest(n_resamples=99, random_state=0).fit(X, Y)


def compute_scores_and_pvalues(table):
    auditor = TableAuditor().fit(table)
    return auditor.cell_scores(table), fit_drift_test(table[0::2], table[1::2]).column_pvalues_


def make_mixed_table(load_dataset):
    rng = np.random.default_rng(0)
    table = load_dataset(as_frame=True).data.sample(150, random_state=0, ignore_index=True)
    table = table.iloc[:, -6:].round(3)
    table["kind"] = rng.choice(["Red", "blue", "Green tea"], 150)
    table["sold"] = rng.random(150) < 0.3
    table["day"] = pd.Timestamp("2030-01-01") + pd.to_timedelta(np.arange(150), "D")
    table.iloc[3, 0] *= 1000
    table.iloc[5:9, 1] = np.nan
    return table


@pytest.fixture(scope="module", params=[load_diabetes, load_wine])
def table_and_results(request):
    table = make_mixed_table(request.param)
    return table, compute_scores_and_pvalues(table)


CSV_WRITERS = {
    "plain": lambda table: table.to_csv(index=False, sep=";"),
    "European": lambda table: table.to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%y"
    ),
    "uppercase": lambda table: table.to_csv(index=False, sep=";", date_format="%d%b%Y").upper(),
    "padded": lambda table: table.to_csv(index=False, sep=";", date_format="%B %d %Y").replace(
        ";", " ; "
    ),
}


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("csv_format", CSV_WRITERS)
def test_csv_round_trip_preserves_results(csv_format, library, table_and_results):
    table, (scores, pvalues) = table_and_results
    separator = {"sep" if library is pd else "separator": ";"}
    actual = compute_scores_and_pvalues(
        library.read_csv(io.StringIO(CSV_WRITERS[csv_format](table)), **separator)
    )
    assert_allclose(actual[0], scores, atol=1e-4)
    assert_array_equal(actual[1], pvalues)


def format_european(price):
    return f"{price:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "format_price",
    [
        format_european,
        "{:.2f} EUR".format,
        "R$ {:.2f}".format,
        "{:.6e}".format,
        lambda price: f"{price:,.2f}".replace(",", "'"),
        lambda price: format_european(price).replace(".", "\u202f") + "\u00a0€",
        lambda price: f"(${-price:,.2f})" if price < 0 else f"${price:,.2f}",
        lambda price: f"{price:.2f}".replace("-", "\u2212"),
        lambda price: f"{-price:.2f}-" if price < 0 else f"{price:.2f}",
    ],
)
def test_formatted_prices_match_numeric_prices(format_price, rng):
    X, Y = rng.normal([[1000], [2000]], 900, (2, 100)).round(2)
    expected = fit_drift_test(X, Y).report()
    for reference in (X, list(map(format_price, X))):
        pd.testing.assert_frame_equal(
            fit_drift_test(reference, list(map(format_price, Y))).report(), expected
        )


def test_ambiguous_separator_raises_with_column_name(rng):
    table = pd.DataFrame({"price": rng.integers(500, 9000, 300)}).map("{:,}".format)
    for fit in (TableAuditor().fit, lambda table: fit_drift_test(table, table)):
        with pytest.raises(ValueError, match=r"'price'.*decimal mark or a thousands"):
            fit(table)


def test_inconsistent_locales_raise_with_column_name(rng):
    table = pd.DataFrame({"price": rng.uniform(1000, 9000, 50)})
    with pytest.raises(ValueError, match=r"'price' has inconsistent formats"):
        fit_drift_test(table.map(format_european), table.map("{:,.2f}".format))


def test_predict_uses_number_format_from_fit(rng):
    table = pd.DataFrame({"a": rng.normal(10, 1, 200).round(3)})
    text = table.map(lambda value: str(value).replace(".", ","))
    assert TableAuditor().fit(text).predict(pd.DataFrame({"a": ["10,233"]})) == 1


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%d.%m.%y",
        "%d-%m-%y",
        "%B %d %Y",
        "%d%b%Y",
        "%a, %d %b %Y",
        "%d/%m/%Y %H:%M",
        "%d%b%Y:%H:%M:%S",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%Y-%m-%dT%H:%M:%S.%f+01:00",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_date_strings_are_parsed_as_datetimes(date_format, rng):
    days = pd.date_range("2030-06-01", "2030-07-30").repeat(4).strftime(date_format)
    table = pd.DataFrame({"a": rng.normal(size=240), "when": days})
    june, july = table[:120], table[120:]
    with pytest.warns(UserWarning, match="'when' looks like dates"):
        assert fit_drift_test(june, july).column_pvalues_[1] == 1
    auditor = TableAuditor().fit(june)
    assert auditor.skipped_ == {"when": "time stamp"}
    assert not auditor.cell_scores(july)[:, 1].any()
    invalid = june[:2].assign(when=["soon", days[-1].replace("30", "99")])
    assert auditor.report(invalid)["reason"].tolist() == ["not a date"] * 2
    corrupted = july.assign(when=july["when"].mask(rng.random(120) < 0.4, "#ERR 502"))
    assert fit_drift_test(june, corrupted).report()["change"][0] == "text"


@pytest.mark.parametrize("container", [pd.Categorical, lambda codes: [f"0{c[1:]}" for c in codes]])
def test_postcodes_remain_categorical(container, rng):
    codes = rng.choice([*map(str, range(20_000, 20_040)), "90210"], 800)
    table = pd.DataFrame({"zip": container(codes), "a": rng.normal(size=800)})
    assert "zip" not in TableAuditor().fit(table).report(table)["column"].tolist()
    assert set(fit_drift_test(table[:400], table[400:]).report()["kind"]) == {"category", "number"}


@pytest.mark.parametrize(
    ("x_values", "y_values"),
    [
        ([True, False], ["True", "False"]),
        ([True, False], ["TRUE", "FALSE"]),
        ([True, False, True], pd.Categorical(["true", "false", "true"])),
        ([True, False, "?"], ["TRUE", "FALSE", "?"]),
        ([2134, 90210, 10001], pd.Categorical(["02134", "90210", "10001"])),
        ([True, False, "maybe"], ["True", "False", "maybe"]),
        ([7, "many", "none"], ["7", "many", "none"]),
        (np.arange(10) / 10, np.arange(10) * 0.1),
        (pd.Categorical(np.arange(10) / 10), pd.Categorical(np.arange(10) * 0.1)),
    ],
)
def test_equal_values_match_across_dtypes(x_values, y_values, rng):
    indices = rng.integers(len(x_values), size=300)
    X, Y = (pd.Series(values).iloc[indices].to_frame("a") for values in (x_values, y_values))
    assert fit_drift_test(X, Y).pvalue_ == fit_drift_test(Y, X).pvalue_ == 1
    for X_train, X_test in ((X, Y), (Y, X)):
        auditor = TableAuditor().fit(X_train)
        assert_allclose(auditor.cell_scores(X_test), auditor.cell_scores(X_train), atol=1e-6)


STRINGS = ["a", None, "b", "a", "c"] * 30
NUMBERS = [1, None, 5, 1, 90] * 30


@pytest.mark.parametrize(
    ("table", "values"),
    [
        (pa.table(pl.DataFrame({"v": STRINGS})), STRINGS),
        (pa.table({"v": pa.array(STRINGS).dictionary_encode(null_encoding="encode")}), STRINGS),
        (pl.DataFrame({"v": pl.Series(NUMBERS, dtype=pl.Int128)}), NUMBERS),
    ],
)
def test_uncommon_dtypes_match_pandas_results(table, values):
    expected = pd.DataFrame({"v": values})
    assert fit_drift_test(table, expected).pvalue_ == 1
    auditor = TableAuditor().fit(table)
    assert_array_equal(auditor.cell_scores(table), TableAuditor().fit_transform(expected))
    assert len(auditor.report(table)) == 0


@pytest.mark.parametrize(
    "library", [pd.DataFrame, pl.DataFrame, pa.table, lambda c: pa.table(c).to_pandas()]
)
def test_list_values_are_compared_without_truncation(library):
    def make_columns(last_suffix):
        return {
            "links": [
                ["https://example.org/" + "x" * 90 + suffix] for suffix in ("a", last_suffix) * 30
            ]
        }

    assert fit_drift_test(library(make_columns("b")), library(make_columns("c"))).pvalue_ == 0.01
    assert fit_drift_test(library(make_columns("b")), pd.DataFrame(make_columns("b"))).pvalue_ == 1


def test_unparsable_text_is_distinct_from_missing_values(rng):
    X, Y = rng.normal(size=(2, 300)).astype(object)
    X[:60] = np.nan
    Y[:60] = "#REF!"
    for reference in (X, X[60:]):
        test = fit_drift_test(rng.permutation(reference), rng.permutation(Y))
        record = test.report().iloc[0]
        assert record[["change", "measure"]].tolist() == ["text", "share of unreadable text"]
        assert_allclose([record["before"], record["after"]], [0, 0.2])
    DriftDisplay.from_estimator(test, ax=Figure().add_subplot())


def test_audit_report_lists_unparsable_text(rng):
    invalid = ["3O.1", "22..6", "heavy", "#REF!"]
    table = pd.DataFrame({"a": rng.uniform(20, 40, 200).round(1).astype(str), "b": 1})
    table.loc[:3, "a"] = invalid
    auditor = TableAuditor().fit(table)
    report = auditor.report(table)
    assert report["value"].tolist() == invalid
    assert set(report["reason"]) == {"not a number"}
    assert report["expected"].between(20, 40).all()
    AuditDisplay.from_estimator(auditor, table, row=2, ax=Figure().add_subplot())


@pytest.mark.parametrize("with_text", [False, True])
def test_empty_report_has_same_dtypes_as_nonempty_report(with_text, rng):
    columns = {"a": np.r_[1e9, rng.normal(size=99)]}
    if with_text:
        columns["b"] = ["x", "y"] * 50
    for library in (pd.DataFrame, pl.DataFrame, pa.table):
        table = library(columns)
        auditor = TableAuditor().fit(table)
        nonempty, empty = auditor.report(table), auditor.report(table[1:3])
        assert (len(nonempty), len(empty)) == (1, 0)
        if library is pd.DataFrame:
            pd.testing.assert_series_equal(empty.dtypes, nonempty.dtypes)
        else:
            assert empty.schema == nonempty.schema


def test_auditor_warns_on_feature_name_mismatch(rng):
    table = pd.DataFrame(rng.normal(size=(50, 2)), columns=["a", "b"])
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        TableAuditor().fit(table).predict(table.to_numpy())
    with pytest.warns(UserWarning, match="X has feature names"):
        TableAuditor().fit(table.to_numpy()).predict(table)


def test_padding_is_stripped_from_both_tables(rng):
    X, Y = (
        pd.DataFrame({"side": rng.permutation(["Northeast"] * n + ["East     "] * (500 - n))})
        for n in (245, 255)
    )
    assert fit_drift_test(X, Y).pvalue_ > 0.3
    for X_train, X_test in ((X, Y), (Y, X), (Y, Y[:1])):
        assert len(TableAuditor().fit(X_train).report(X_test)) == 0


@pytest.mark.parametrize(
    "draw_column",
    [
        lambda rng, k: rng.integers(20_000, 40_000, 500) + 20_000 * k,
        lambda rng, k: [f"{x:.1f} m2" for x in rng.uniform(99, 9999, 300) * (1 + k)],
        lambda rng, k: [f"{'$€£'[i % 3]}{rng.uniform(99, 999) * (1 + k):.2f}" for i in range(300)],
        lambda rng, k: rng.choice([["1.2.3", "1.2.4"], ["2.1.10", "3.4.5"]][k], 300),
        lambda rng, k: [f"8944100030000000000{i + 2 * k}" for i in rng.integers(2, size=300)],
    ],
)
def test_drift_is_detected_in_columns_prone_to_misparsing(draw_column, rng):
    assert (
        fit_drift_test(*(pd.DataFrame({"a": draw_column(rng, k)}) for k in (0, 1))).pvalue_ == 0.01
    )
