import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import binom
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from skdtm import DTMOutlierScorer, OutlierFilter, TableAuditor
from skdtm.audit import _neighbor_detector
from skdtm.plotting import AuditDisplay

COUNTRIES = {
    "Oslo": "Norway",
    "Bergen": "Norway",
    "Rome": "Italy",
    "Milan": "Italy",
    "Lima": "Peru",
}
PRICE_PER_AREA = {"Norway": 5000, "Italy": 3000, "Peru": 1000}


def make_houses(n_rows, rng):
    town = pd.Series(rng.choice(list(COUNTRIES), n_rows))
    area, country = rng.lognormal(4.5, 0.4, n_rows), town.map(COUNTRIES)
    return pd.DataFrame(
        {
            "town": town,
            "country": country,
            "area": area,
            "rooms": (area / 25 + rng.normal(0, 0.4, n_rows)).round().clip(1),
            "price": area * country.map(PRICE_PER_AREA) * rng.lognormal(0, 0.08, n_rows),
            "built": rng.integers(1900, 2020, n_rows).astype(float),
            "pool": np.where(rng.random(n_rows) < 0.02, rng.uniform(20, 60, n_rows), 0),
            "lift": rng.random(n_rows) < 0.01,
        }
    )


@pytest.fixture
def table(rng):
    return make_houses(1000, rng)


def fit_and_report(table):
    return TableAuditor().fit(table).report(table)


def get_flagged_cells(report):
    return list(zip(report["row"], report["column"], strict=True))


def find_inlier_row(table):
    return table.query("town == 'Oslo' and 80 < area < 100").index[0]


@pytest.mark.parametrize("is_training_table", [True, False])
@pytest.mark.parametrize(
    ("column", "corrupt"),
    [
        ("area", lambda value: 10 * value),
        ("area", lambda value: 0.0),
        ("area", lambda value: np.inf),
        ("price", lambda value: value / 4),  # a common price in Lima
        ("rooms", lambda value: 9.0),
        ("built", lambda value: 2207.0),
        ("pool", lambda value: -999.0),
        ("country", lambda value: "Peru"),
        ("country", lambda value: "Nroway"),
        ("town", lambda value: " oslo"),
        ("country", lambda value: "???"),
    ],
)
def test_report_has_one_record_for_one_corrupted_cell(
    column, corrupt, is_training_table, table, rng
):
    table.index = [f"house {i}" for i in table.index]
    row = find_inlier_row(table)
    true_value = table.loc[row, column]
    table.loc[row, column] = corrupt(true_value)
    report = (
        TableAuditor().fit(table if is_training_table else make_houses(1000, rng)).report(table)
    )
    (record,) = report[report["row"] == row].itertuples()
    assert (record.column, record.value) == (column, corrupt(true_value))
    assert record.Index <= 2
    assert len(report) <= 10
    if isinstance(true_value, str):
        assert record.expected == true_value
    else:
        assert record.low <= true_value <= record.high
        assert record.low <= record.expected <= record.high
        assert not record.low <= record.value <= record.high
        assert column not in ("area", "price") or record.expected == pytest.approx(
            true_value, rel=0.25
        )


def test_report_has_two_records_for_two_corrupted_cells(table):
    row = find_inlier_row(table)
    table.loc[row, ["price", "built"]] = 5e7, 19
    assert sorted(get_flagged_cells(fit_and_report(table).query("row == @row"))) == [
        (row, "built"),
        (row, "price"),
    ]


@pytest.mark.parametrize("n_rows", [400, 2000])
@pytest.mark.parametrize(
    ("column", "corrupt"),
    [
        ("area", lambda values: -999.0),
        ("area", lambda values: 0.0),  # close to the area of a small house
        ("price", lambda values: 1000 * values),
        ("built", lambda values: 9999.0),
        ("country", lambda values: values.str.upper()),
    ],
)
def test_report_lists_error_repeated_in_twenty_rows(column, corrupt, n_rows, rng):
    table = make_houses(n_rows, rng)
    table.loc[:19, column] = corrupt(table.loc[:19, column])
    assert sorted(get_flagged_cells(fit_and_report(table).query("row < 20"))) == [
        (row, column) for row in range(20)
    ]


def test_fit_predict_accepts_rare_valid_rows(rng):
    table = make_houses(3000, rng)
    mansions = make_houses(15, rng).assign(
        town="Capri", country="Italy", area=rng.normal(900, 40, 15)
    )
    mansions = mansions.assign(price=9000 * mansions["area"], rooms=(mansions["area"] / 25).round())
    table = pd.concat([table, mansions], ignore_index=True)
    is_flagged = TableAuditor().fit_predict(table) == -1
    assert is_flagged.mean() < 0.005
    assert is_flagged[(table["pool"] > 0) | table["lift"] | (table["town"] == "Capri")].sum() <= 1


@pytest.mark.parametrize("shape", [(2000, 1), (5000, 3), (6000, 6)])
@pytest.mark.parametrize("distribution", ["normal", "lognormal", "uniform"])
def test_fit_predict_flags_few_rows_of_clean_low_dimensional_data(distribution, shape, rng):
    assert np.mean(TableAuditor().fit_predict(getattr(rng, distribution)(size=shape)) == -1) < 0.012


def test_report_lists_sentinel_in_binary_column(table, rng):
    table["sold"] = np.r_[[999] * 20, rng.integers(2, size=980)]
    records = fit_and_report(table).query("column == 'sold'")
    assert sorted(records["row"]) == list(range(20))
    assert records["expected"].isin([0, 1]).all()


def test_report_ranks_extreme_error_first_in_small_sample(table):
    table["tax"] = table["price"][:15]
    table.loc[1, "tax"] *= 100
    assert get_flagged_cells(fit_and_report(table))[0] == (1, "tax")
    assert get_flagged_cells(fit_and_report(table.loc[:7, ["area", "rooms", "tax"]]))[0] == (
        1,
        "tax",
    )


def test_cell_scores_are_invariant_to_query_dtypes(table, rng):
    table = table.assign(rate=rng.choice([0.1, 0.2], 1000), floor=rng.choice([*"123"], 1000))
    auditor = TableAuditor().fit(table)
    converted = table.astype({"rate": np.float32, "floor": int, "lift": float})
    assert_array_equal(auditor.cell_scores(converted), auditor.cell_scores(table))
    assert auditor.report(table[:1].assign(area="n/a"))["reason"].tolist() == ["not a number"]


def test_missing_values_score_zero_and_do_not_mask_errors(table, rng):
    row = find_inlier_row(table)
    incomplete = table.mask(rng.random(table.shape) < 0.15)
    incomplete.loc[row] = table.loc[row]
    incomplete.loc[row, ["price", "area", "town"]] = table.loc[row, "price"] * 10, np.nan, None
    auditor = TableAuditor().fit(incomplete)
    assert get_flagged_cells(auditor.report(incomplete))[0] == (row, "price")
    assert np.mean(auditor.predict(incomplete) == -1) < 0.01
    assert not auditor.cell_scores(incomplete)[incomplete.isna()].any()
    assert auditor.score_samples(incomplete.mask(np.ones(table.shape, bool))[:2]).tolist() == [0, 0]


def test_skipped_columns_do_not_affect_scores(table, rng):
    skipped_columns = {
        "number": ("identifier", rng.permutation(1000)),
        "user_id": ("ignored", rng.choice(10**9, 1000)),
        "note": (
            "too many categories",
            ["".join(rng.choice([*"ab c"], 30)) for _ in table.index],
        ),
        "sold": ("time stamp", pd.date_range("2030", periods=1000)),
        "unit": ("constant", "m2"),
        "tax": ("nearly empty", [1.0, 5e9] + [np.nan] * 998),
        "void": ("nearly empty", None),
    }
    extended = table.assign(**{name: values for name, (_, values) in skipped_columns.items()})
    auditor = TableAuditor(ignore=["user_id"]).fit(extended)
    assert auditor.skipped_ == {name: reason for name, (reason, _) in skipped_columns.items()}
    expected = np.pad(
        TableAuditor().fit(table).cell_scores(table), [(0, 0), (0, len(skipped_columns))]
    )
    assert_array_equal(auditor.cell_scores(extended.drop(columns="user_id")), expected)


@pytest.mark.parametrize("is_subsampled", [False, True])
def test_cell_scores_are_invariant_to_units_and_permutations(
    is_subsampled, table, rng, monkeypatch
):
    monkeypatch.setattr(_neighbor_detector, "_MAX_REFERENCE_ROWS", 400 if is_subsampled else 4000)
    table = table.round().mask(rng.random(table.shape) < 0.03)
    expected = TableAuditor().set_output(transform="pandas").fit(table).cell_scores(table)
    transformed = table.assign(
        area=table["area"] * 10.764, built=table["built"] - 2000, price=table["price"] / 1e6
    )
    transformed = transformed.sample(frac=1, random_state=0)[table.columns[::-1]]
    scores = TableAuditor().set_output(transform="pandas").fit(transformed).cell_scores(transformed)
    assert_allclose(scores.loc[expected.index, expected.columns], expected, atol=1e-4)


def test_score_samples_is_independent_of_batch(table):
    table = table[["town", "country", "rooms", "lift"]]  # nearly all rows tie
    auditor = TableAuditor().fit(table)
    single_row_scores = [auditor.score_samples(table[i : i + 1])[0] for i in range(0, 1000, 50)]
    assert_allclose(
        single_row_scores, auditor.score_samples(table[table.columns[::-1]])[::50], atol=1e-6
    )


def test_report_corrects_error_in_all_categorical_table(table):
    table = table[["town", "country"]].assign(code=table["town"].str[:2])
    table.loc[row := table.index[table["town"] == "Lima"][0], "country"] = "Italy"
    assert fit_and_report(table)[["row", "column", "expected"]].to_numpy().tolist() == [
        [row, "country", "Peru"]
    ]


@pytest.mark.parametrize("category", ["Type B", "type C", "Room 13", "A-", "Iraq"])
def test_codes_and_grades_are_not_flagged_as_typos(category, table):
    table["kind"] = np.resize(["Type A", "Room 12", "A+", "Iran"], 1000)
    table.loc[:9, "kind"] = category
    assert "kind" not in fit_and_report(table)["column"].tolist()


@pytest.mark.parametrize("is_subsampled", [False, True])
def test_p_values_are_calibrated_on_new_rows(is_subsampled, rng, monkeypatch):
    monkeypatch.setattr(_neighbor_detector, "_MAX_REFERENCE_ROWS", 150 if is_subsampled else 4000)

    def compute_p_values():
        table = make_houses(400, rng).assign(make=pd.Categorical(rng.zipf(2, 400)))
        return TableAuditor().fit(table[:300]).p_values(table[300:])

    p_values = np.concatenate([compute_p_values() for _ in range(25)])
    for alpha in (0.02, 0.1, 0.5):
        assert alpha / 3 < np.mean(p_values <= alpha) <= 1.15 * binom.ppf(0.99, 2500, alpha) / 2500


def test_contamination_sets_flagged_fraction_and_reported_rows(table):
    auditor = TableAuditor(contamination=0.05).fit(table)
    flagged_rows = table.index[auditor.predict(table) == -1]
    assert len(flagged_rows) == 50
    assert set(auditor.report(table)["row"]) == set(flagged_rows)


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, pd.DataFrame.convert_dtypes]
)
def test_report_is_consistent_across_dataframe_libraries(convert, table):
    table.loc[3, "area"], table.loc[5, "town"], table.loc[8, "price"] = 9999, "Olso", None
    expected, frame = fit_and_report(table), convert(table)
    auditor = TableAuditor().fit(frame)
    report = auditor.report(frame)
    assert type(report) is type(frame)
    report = report if isinstance(report, pd.DataFrame) else report.to_pandas()
    assert get_flagged_cells(report) == get_flagged_cells(expected)
    assert list(map(str, report["value"])) == list(map(str, expected["value"]))
    assert_allclose(report[["low", "high", "score"]], expected[["low", "high", "score"]])
    assert len(auditor.report(convert(table[10:12]))) == 0


def test_report_is_consistent_across_array_types(table):
    X = table[["area", "rooms", "price", "pool"]].to_numpy().round()
    X[4, 0] = 9999
    expected = fit_and_report(X)
    assert get_flagged_cells(expected)[0] == (4, "x0")
    for convert in (np.int64, np.float32, np.ndarray.tolist, sparse.csr_array):
        pd.testing.assert_frame_equal(fit_and_report(convert(X)), expected)


def test_numeric_text_warns_and_is_audited_as_numbers(table):
    table.loc[3, "area"] = 9999
    with pytest.warns(UserWarning, match="'area' holds numbers as text"):
        report = fit_and_report(table.astype({"area": str}))
    pd.testing.assert_frame_equal(report, fit_and_report(table))


def test_outlier_filter_removes_rows_flagged_by_auditor(table):
    X, y = table.drop(columns="price"), table["price"]
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), ("passthrough", ["area"]))
    pipeline = make_pipeline(encoder, LinearRegression())
    X_corrupted = X.assign(area=X["area"].mask(X.index < 10, 99_999))
    filtered = OutlierFilter(pipeline, detector=TableAuditor()).fit(X_corrupted, y)
    assert not filtered.inlier_mask_[:10].any()
    assert filtered.score(X, y) > 0.85 > 0.7 > pipeline.fit(X_corrupted, y).score(X, y)
    pipeline.steps[-1] = "model", LogisticRegression(max_iter=1000)
    classifier = OutlierFilter(pipeline, detector=TableAuditor()).fit(X_corrupted, y > y.median())
    assert not classifier.inlier_mask_[:10].any()


def test_text_input_errors_suggest_table_auditor(table):
    for estimator in (DTMOutlierScorer(), OutlierFilter(LinearRegression())):
        with pytest.raises(ValueError, match="TableAuditor"):
            estimator.fit(table, table["price"])


def test_cell_scores_are_invariant_to_n_jobs_and_pickling(table, monkeypatch):
    monkeypatch.setattr(_neighbor_detector, "_MAX_CELLS_PER_TASK", 2000)
    pickled = pickle.dumps(TableAuditor(n_jobs=2).fit(table))
    assert_array_equal(
        pickle.loads(pickled).cell_scores(table), TableAuditor().fit_transform(table)
    )


def test_row_report_matches_cell_scores_and_report(table):
    row = find_inlier_row(table)
    table.loc[row, "area"] = 9999
    auditor = TableAuditor().fit(table)
    row_records = auditor.row_report(table, row)
    scores = auditor.cell_scores(table.loc[[row]])[0]
    for cell in row_records:
        assert cell["score"] == pytest.approx(scores[table.columns.get_loc(cell["column"])])
    (record,) = auditor.report(table.loc[[row]]).to_dict("records")
    del record["row"]
    assert {key: row_records[0][key] for key in record} == record
    assert len(row_records) > 1
    assert set(row_records[0]["similar"]) != {9999}


def test_audit_display_plots_neighbor_values_with_literal_labels(table):
    table = table.rename(columns={"area": "$a_$"})
    table.loc[
        row := find_inlier_row(table.rename(columns={"$a_$": "area"})), ["$a_$", "country"]
    ] = (
        9999,
        "$b^$",
    )
    ax, table = Figure().add_subplot(), table[::-1]
    display = AuditDisplay.from_estimator(
        TableAuditor().fit(table), table, row=row, n_features=2, ax=ax
    )
    ax.figure.draw_without_rendering()
    numeric_ax, categorical_ax = display.axes_
    assert numeric_ax.get_title().startswith("$a_$: 9999, expected")
    assert np.median(numeric_ax.collections[0].get_offsets().data[:, 0]) == pytest.approx(
        90, rel=0.3
    )
    assert [label.get_text() for label in categorical_ax.get_yticklabels()][:2] == [
        "$b^$",
        "Norway",
    ]


def test_invalid_input_raises_and_preserves_fitted_state(table):
    auditor = TableAuditor().fit(table)
    invalid_calls = {
        r"X is missing the column\(s\) \['area'\]": lambda: auditor.report(
            table.drop(columns="area")
        ),
        r"'area' was numeric during fit": lambda: auditor.report(table.assign(area="large")),
        r"No column .* can be audited.*constant": lambda: auditor.fit(np.ones((30, 2))),
        r"columns=1001 is past the limit": lambda: auditor.fit(np.eye(1001)),
        r"contamination == 0.7": lambda: TableAuditor(contamination=0.7).fit(table),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert auditor.n_features_in_ == 8


def test_report_lists_zeros_in_weakly_predictable_column():
    patients = load_diabetes(as_frame=True, scaled=False).data
    patients.loc[:9, "bp"] = 0
    assert sorted(fit_and_report(patients).query("column == 'bp'")["row"]) == list(range(10))
