import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import binom, chi2_contingency, norm
from sklearn.exceptions import NotFittedError

from skdtm import DriftTest, EnergyTest
from skdtm._tabular.column import Column
from skdtm.drift._column_statistics import BinnedColumn
from skdtm.drift._permutation import PermutationBlocks
from skdtm.plotting import DriftDisplay

# The frames of `make_orders` have two identifier columns.
pytestmark = pytest.mark.filterwarnings("ignore:Column '(number|note)' looks like an identifier")


def run_test(X, Y, groups=None, **params):
    return DriftTest(**{"n_resamples": 199, "random_state": 0} | params).fit(X, Y, groups)


def make_orders(n, rng, start=0):
    weight = rng.lognormal(size=n)
    return pd.DataFrame(
        {
            "number": start + np.arange(n),
            "placed": pd.Timestamp("2030-01-01") + pd.to_timedelta(start + np.arange(n), "h"),
            "weight": weight,
            "price": 1e4 * weight * rng.lognormal(0, 0.3, n),
            "heat": np.where(rng.random(n) < 0.05, np.nan, rng.normal(20, 4, n)),
            "items": rng.poisson(2, n),
            "town": rng.choice(["Oslo", "Rome", "Lima", None], n, p=[0.5, 0.3, 0.15, 0.05]),
            "gift": rng.random(n) < 0.2,
            "wait": pd.to_timedelta(rng.integers(600, size=n), "s"),
            "note": [f"note {start + i}" for i in range(n)],
        }
    )


@pytest.fixture
def frames(rng):
    return make_orders(1000, rng), make_orders(1000, rng, 1000)


@pytest.mark.parametrize("sizes", [(60, 60), (15, 700)])
def test_rejection_rate_matches_alpha(sizes, rng):
    pairs = ((make_orders(sizes[0], rng), make_orders(sizes[1], rng, 5000)) for _ in range(100))
    tests = (
        run_test(*pair, n_resamples=19, alpha=0.2, random_state=i) for i, pair in enumerate(pairs)
    )
    low, high = binom.interval(0.998, 100, 0.2)
    assert low <= sum(test.reject_ for test in tests) <= high


def test_pvalue_matches_exhaustive_permutations():
    # With one binary column, every statistic ranks the splits by the difference of two counts.
    Z = np.array([1, 1, 1, 1, 0, 1, 0, 0, 0, 0])
    counts = [Z[list(rows)].sum() for rows in itertools.combinations(range(10), 5)]
    expected = np.mean(np.abs(np.subtract(counts, 2.5)) >= 1.5)
    assert run_test(Z[:5], Z[5:], n_resamples=9999).pvalue_ == pytest.approx(expected, abs=0.012)


def test_column_statistics_decompose_chi_square(rng):
    values = rng.integers(3, size=90).astype(float)
    blocks = PermutationBlocks.from_groups(np.arange(90), 30, 1024, rng)
    actual = (
        BinnedColumn.from_column(Column.from_values(values))
        .build_contingency_table(blocks)
        .compute_statistics(blocks.contrast_weights[None])[0]
        * 30
        * 60
        / 90
    )
    expected = chi2_contingency(pd.crosstab(values, np.arange(90) < 30)).statistic
    assert_allclose(
        [actual[0], actual[1] + actual[2], actual[3]], [0, expected, expected], atol=1e-9
    )


def replace_head(values, fraction, value):
    return values.mask(np.arange(len(values)) < fraction * len(values), value)


@pytest.mark.parametrize(
    ("column", "perturb", "change", "measure", "before", "after", "size"),
    [
        ("heat", lambda v: v + 4, "centre", "median", 20, 24, 0.33),
        ("price", lambda v: v / 1000, "centre", "median", 1e4, 10, 0.95),
        ("wait", lambda v: v + pd.Timedelta("3min"), "centre", "median", 300, 480, 0.25),
        ("heat", lambda v: 2 * v - 20, "spread", "interquartile range", 5.4, 10.8, 0.27),
        ("heat", lambda v: replace_head(v, 0.1, 21.5), "shape", "share of 21.5", 0, 0.1, 0.07),
        ("heat", lambda v: replace_head(v, 0.2, -999), "shape", "share of -999", 0, 0.2, 0.15),
        ("heat", lambda v: replace_head(v, 0.2, np.nan), "gaps", "share of gaps", 0.05, 0.24, 0.14),
        ("heat", lambda v: v * np.nan, "gaps", "share of gaps", 0.05, 1, 0.9),
        (
            "town",
            lambda v: replace_head(v, 0.03, "Bern"),
            "categories",
            "share of Bern",
            0,
            0.03,
            0.02,
        ),
        ("town", lambda v: v.str[:0] + "?", "categories", "share of ?", 0, 0.95, 0.9),
        ("gift", lambda v: v & False, "categories", "share of True", 0.2, 0, 0.2),
        ("placed", lambda v: replace_head(v, 0.1, pd.NaT), "gaps", "share of gaps", 0, 0.1, 0.09),
        ("note", lambda v: replace_head(v, 0.3, "-"), "categories", "share of -", 0, 0.3, 0.25),
    ],
)
def test_report_describes_change(column, perturb, change, measure, before, after, size, frames):
    old, new = frames
    test = run_test(old, new.assign(**{column: perturb(new[column])}), alpha=0.01)
    record, other_records = test.report().iloc[0], test.report().iloc[1:]
    assert test.pvalue_ == test.column_pvalues_[old.columns.get_loc(column)] == 0.005
    assert record[["column", "change", "measure"]].tolist() == [column, change, measure]
    assert_allclose([record["before"], record["after"]], [before, after], rtol=0.15, atol=0.015)
    assert record["size"] == pytest.approx(size, abs=0.06)
    assert (other_records["change"] == "none").all()
    assert other_records["size"].max() < 0.04


def test_effect_size_is_near_zero_under_null_and_consistent_under_shift(rng):
    def compute_effect_size(n, shift):
        return run_test(rng.normal(size=n), rng.normal(shift, size=n)).report()["size"][0]

    assert np.mean([compute_effect_size(50, 0) for _ in range(20)]) < 0.04
    assert compute_effect_size(20_000, 0.5) == pytest.approx(2 * norm.cdf(0.25) - 1, abs=0.02)


def test_pvalues_are_invariant_to_monotonic_transforms_and_outliers(rng):
    X, Y = rng.normal(size=(2, 500, 5))
    Y[:, 2] += 0.5
    Y[0, 2] = 999
    test = run_test(X, Y)
    assert_array_equal(test.column_pvalues_ <= 0.01, np.arange(5) == 2)
    Y[0, 2] = np.inf
    other = run_test(np.exp(X), np.exp(Y))
    assert_array_equal(other.column_pvalues_, test.column_pvalues_)
    assert other.joint_pvalue_ == test.joint_pvalue_


DEPENDENCES = {
    "linear": lambda a, b, noise: a + noise,
    "quadratic": lambda a, b, noise: a**2 + noise,
    "category": lambda a, b, noise: np.where(a + noise > 0, "high", "low"),
    "three-way": lambda a, b, noise: np.sign(a * b) * np.abs(noise),
}


@pytest.mark.parametrize(
    ("dependence", "n_columns"), [*((dependence, 2) for dependence in DEPENDENCES), ("linear", 100)]
)
def test_joint_pvalue_detects_removed_dependence(dependence, n_columns, rng):
    frame = pd.DataFrame(rng.normal(size=(1000, n_columns))).add_prefix("c")
    frame["dependent"] = DEPENDENCES[dependence](frame["c0"], frame["c1"], rng.normal(size=1000))
    old, new = frame[:500], frame[500:]
    test = run_test(old, new.assign(dependent=rng.permutation(new["dependent"])))
    assert test.pvalue_ == test.joint_pvalue_ == 0.005
    assert test.column_pvalues_.min() > 0.01
    assert dependence == "three-way" or test.joint_columns_ == ["c0", "dependent"]


def test_joint_pvalue_detects_many_small_shifts(rng):
    X, Y = rng.normal(size=(2, 500, 30))
    assert run_test(X, Y + 0.1).joint_pvalue_ == 0.005


def test_equal_frames_have_no_drift_and_changed_constant_is_reported(frames, rng):
    old = frames[0]
    for sample in (old, np.ones((9, 2)), np.full((9, 2), np.nan), np.ones((1, 1))):
        test = run_test(sample, sample)
        assert (test.pvalue_, test.reject_, test.joint_columns_) == (1, False, [])
        assert not test.report()["size"].any()
    changed = run_test(old.assign(rate=1), old.assign(rate=2)).report().iloc[0]
    assert changed[["column", "before", "after"]].tolist() == ["rate", 1, 2]


def make_timestamps(times):
    return pd.Timestamp("2030-01-01") + pd.to_timedelta(times, "min")


IDENTIFIERS = {
    "counter": lambda rows, rng: rows,
    "shuffled counter": lambda rows, rng: rng.permutation(rows),
    "restarted counter": lambda rows, rng: rng.permutation(len(rows)),
    "counter after a join": lambda rows, rng: rows * 3 // 4,
    "sampled numbers": lambda rows, rng: 1000 * rows + rng.integers(1000, size=len(rows)),
    "names": lambda rows, rng: rng.permutation([f"{row:x} and co" for row in 97 * rows]),
    "codes": lambda rows, rng: rng.permutation([f"user {row}" for row in rows]),
    "lists": lambda rows, rng: [[row] for row in rows],
}
TIMESTAMPS = {
    "timestamps": lambda rows, rng: make_timestamps(rng.permutation(rows)).tz_localize("UTC"),
    "dates": lambda rows, rng: make_timestamps(10 * rows).date,
    "periods": lambda rows, rng: make_timestamps(10 * rows).to_period("D"),
}


def make_frames_with_column(name, make_column, rng):
    return [
        pd.DataFrame({"a": rng.normal(size=len(rows)), name: make_column(rows, rng)})
        for rows in np.split(np.arange(800), [500])
    ]


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_identifier_warns_unless_ignored(name, rng):
    X, Y = make_frames_with_column(name, IDENTIFIERS[name], rng)
    with pytest.warns(UserWarning, match=f"'{name}' looks like an identifier"):
        test = run_test(X, Y)
    expected_pvalue = run_test(X[["a"]], Y[["a"]]).pvalue_
    assert test.pvalue_ >= expected_pvalue
    assert test.report()["kind"][1] == "identifier"
    assert run_test(X, Y, ignore=[name]).column_pvalues_.tolist() == [expected_pvalue, 1]


@pytest.mark.parametrize("name", TIMESTAMPS)
def test_datetime_dtype_does_not_warn(name, rng):
    X, Y = make_frames_with_column(name, TIMESTAMPS[name], rng)
    assert run_test(X, Y).report()["kind"].tolist() == ["number", "time stamp"]


@pytest.mark.parametrize("name", ["sales_to_date", "index", "day", "user_id", "created_at"])
def test_column_name_does_not_affect_result(name, rng):
    X, Y = (pd.DataFrame({name: scale * rng.lognormal(size=200)}) for scale in (1, 100))
    assert run_test(X, Y).pvalue_ == 0.005


def test_ignore_excludes_columns(frames):
    old, new = frames[0][:200], frames[1][:200].assign(heat=99)
    expected = run_test(old.drop(columns=["heat", "note"]), new.drop(columns=["heat", "note"]))
    actual = run_test(old, new.drop(columns="note"), ignore=["note", "heat"])
    pd.testing.assert_frame_equal(actual.report(), expected.report())
    assert (
        run_test(np.c_[old["weight"], old["heat"]], new[["weight", "heat"]], ignore="x1").pvalue_
        > 0.01
    )
    with pytest.raises(ValueError, match=r"ignore names \['heta'\]"):
        run_test(old, new, ignore=["heta"])


@pytest.mark.filterwarnings("ignore:Consecutive rows")
@pytest.mark.parametrize("decimals", [0, 2])
def test_sorted_numeric_column_is_not_an_identifier(decimals, rng):
    X, Y = np.sort(rng.uniform(1e5, 2e5, (2, 300)))
    assert run_test(X.round(decimals), (2.2 * Y).round(decimals)).pvalue_ <= 0.02


def test_case_change_in_codes_is_detected(rng):
    codes = pd.Series(rng.integers(100, 200, 800)).map("AB{}".format)
    frame = pd.DataFrame({"code": codes, "amount": rng.normal(size=800)})
    new = frame[400:].assign(code=codes.str.lower())
    assert run_test(frame[:400], new).column_pvalues_[0] == 0.005
    assert run_test(frame["code"][:400], new["code"]).pvalue_ == 0.005


@pytest.mark.parametrize("estimator_class", [DriftTest, EnergyTest])
def test_duplicates_are_permuted_together(estimator_class, rng):
    def draw_with_duplicates():
        rows = rng.normal(size=(100, 3))
        return rng.permutation(rows.repeat(rng.choice([1, 4], 100, p=[0.75, 0.25]), axis=0))

    tests = (estimator_class(n_resamples=19, alpha=0.1, random_state=seed) for seed in range(80))
    assert sum(
        test.fit(draw_with_duplicates(), draw_with_duplicates()).reject_ for test in tests
    ) <= binom.ppf(0.999, 80, 0.1)


def test_highly_repeated_row_is_drift(rng):
    X, Y = rng.normal(size=(2, 400, 3))
    Y[::6] = Y[0]
    assert run_test(X, Y).pvalue_ == 0.005


def test_effect_size_is_positive_for_change_in_few_rows(rng):
    X, Y = "A" + rng.integers(200, size=(2, 2000)).astype(str).astype(object)
    Y[:25] = "new"
    record = run_test(X, rng.permutation(Y)).report().iloc[0]
    assert record["change"] == "categories"
    assert 0.005 < record["size"] < 0.03


def test_group_column_is_an_identifier(rng):
    frame = pd.DataFrame({"a": rng.normal(size=200), "subject": np.arange(200) // 10})
    old, new = (sample.sample(frac=1, random_state=0) for sample in (frame[:100], frame[100:]))
    for dtype in (int, str):
        old, new = (sample.astype({"subject": dtype}) for sample in (old, new))
        kinds = run_test(old, new, np.r_[old["subject"], new["subject"]]).report()["kind"]
        assert kinds[1] == "identifier"


@pytest.mark.parametrize(
    "draw_column",
    [
        lambda rng, k: rng.random(300) + 5 * k,
        lambda rng, k: np.char.add("USD ", rng.integers(10**6 * (1 + k), size=300).astype(str)),
        lambda rng, k: rng.integers(20, 50, 300) + 30 * k,
        lambda rng, k: (100**k * rng.normal(5e6, 5e5, 300)).round(),
        lambda rng, k: rng.integers(10**6 * (1 + k), size=300),
        lambda rng, k: rng.integers(1000 * 100**k, 9000 * 100**k, 300),
        lambda rng, k: np.char.add(rng.choice([*"abcdefghijklmnopqrstuvwxyz"], 300), "xX"[k]),
        lambda rng, k: np.char.add("store ", rng.integers(50 - 30 * k, size=300).astype(str)),
        lambda rng, k: pd.Series(rng.integers(18, 60, 300) + 32 * k, dtype="category"),
        lambda rng, k: pd.Series(rng.permutation(300) * (1 - k) - k, name="user_id"),
        lambda rng, k: pd.Series(rng.integers(1950, 2000, 300) + 9.5 * k, name="year"),
        lambda rng, k: pd.Series(rng.integers(7, size=300) * (1 - k), name="day"),
    ],
)
def test_drifted_columns_are_not_classified_as_identifiers(draw_column, rng):
    assert run_test(draw_column(rng, 0), draw_column(rng, 1)).pvalue_ == 0.005


@pytest.mark.parametrize(
    ("convert", "expected_type"),
    [
        (pl.from_pandas, pl.DataFrame),
        (pa.Table.from_pandas, pa.Table),
        (pa.RecordBatch.from_pandas, pa.Table),
        (pd.DataFrame.convert_dtypes, pd.DataFrame),
        (lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"), pd.DataFrame),
        (lambda frame: frame.astype(object), pd.DataFrame),
        (lambda frame: frame.astype({"town": "category"}), pd.DataFrame),
        (lambda frame: pa.table(frame.astype({"town": "category"})), pa.Table),
    ],
)
def test_report_is_independent_of_dataframe_library(convert, expected_type, frames):
    old, new = frames[0][:200], frames[1][:150].assign(heat=lambda frame: frame["heat"] + 3)
    expected, actual = run_test(old, new), run_test(convert(old), convert(new[new.columns[::-1]]))
    assert isinstance(actual.report(), expected_type)
    assert pa.table(actual.report()).to_pydict() == expected.report().to_dict("list")
    assert_array_equal(run_test(old, convert(new)).column_pvalues_, expected.column_pvalues_)
    assert_array_equal(actual.feature_names_in_, old.columns)


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.uint8, np.float32, sparse.csr_array, sparse.coo_matrix]
)
def test_report_is_independent_of_array_type(convert, rng):
    X, Y = rng.integers(9, size=(2, 80, 4)) * (rng.random((2, 80, 4)) < 0.4)
    expected = run_test(1.0 * X, 1.0 * Y).report()
    pd.testing.assert_frame_equal(run_test(convert(X), convert(Y)).report(), expected)


def test_object_and_masked_arrays_match_frames(frames):
    old, new = (frame[["heat", "town", "gift"]] for frame in frames)
    expected = run_test(old, new).column_pvalues_
    assert_array_equal(run_test(old.to_numpy(), new.to_numpy().tolist()).column_pvalues_, expected)
    masked = np.ma.array(old["heat"].fillna(-1), mask=old["heat"].isna())
    assert (
        run_test(masked, new["heat"].to_numpy()).pvalue_
        == run_test(old["heat"], new["heat"]).pvalue_
    )


def test_booleans_and_categorical_codes_match_floats(frames):
    old, new = (frame[["gift", "items"]].astype({"items": "category"}) for frame in frames)
    assert_array_equal(
        run_test(old, new.astype(float)).column_pvalues_, run_test(old, new).column_pvalues_
    )


def test_numeric_text_is_compared_as_numbers(frames):
    old, new = frames[0][["heat"]], frames[1][["heat"]] + 1
    with pytest.warns(UserWarning, match="'heat' holds numbers as text"):
        actual = run_test(*(frame.map(repr) for frame in (old, new)))
    pd.testing.assert_frame_equal(actual.report(), run_test(old, new).report())


def test_currency_text_is_parsed_and_unparsable_value_is_tolerated(rng):
    prices = rng.normal([[2000], [2500]], 300, (2, 200)).round(2)
    expected = run_test(*prices).report()
    for format_price in ("${:,.2f}".format, lambda price: f"{price} €".replace(".", ",")):
        with pytest.warns(UserWarning, match="numbers as text"):
            actual = run_test(*([format_price(price) for price in sample] for sample in prices))
        pd.testing.assert_frame_equal(actual.report(), expected)
    with pytest.warns(UserWarning, match="numbers as text"):
        assert run_test(prices[0], [*prices[0], "n/a"]).pvalue_ > 0.5


def test_float32_conversion_is_not_drift(rng):
    X = rng.normal(size=(300, 2)).round(1)
    assert run_test(X, np.float32(X)).pvalue_ == 1


def test_shift_of_small_batch_is_location_change_without_joint_columns(rng):
    test = run_test(rng.normal(size=(5000, 4)), rng.normal([5, 0, 0, 0], size=(20, 4)))
    assert (test.report()["change"][0], test.joint_columns_) == ("centre", [])


def test_nested_columns_are_categorical():
    frame = pl.DataFrame({"a": [1.5, 2, 3], "b": [{"k": 1}, None, {"k": 2}], "c": [[1], [1], [2]]})
    assert run_test(frame, frame).report()["kind"].to_list() == ["number", "category", "category"]


def test_binary_labels_split_samples(frames):
    pooled, days = pd.concat(frames[::-1]), np.arange(2000) // 50
    actual = run_test(pooled, np.repeat(["June", "April"], 1000), np.roll(days, 1000))
    pd.testing.assert_frame_equal(actual.report(), run_test(*frames, days).report())


def test_results_are_independent_of_n_jobs(frames):
    serial, parallel = (run_test(*frames, n_resamples=600, n_jobs=n) for n in (1, 2))
    pd.testing.assert_frame_equal(serial.report(), parallel.report())
    assert serial.joint_pvalue_ == parallel.joint_pvalue_


def test_histograms_return_copy_of_frequencies():
    old = pd.DataFrame({"town": ["a"] * 30 + ["b"] * 10}).sample(frac=1, random_state=0)
    new = pd.DataFrame({"town": ["a"] * 10 + ["b"] * 5 + [None] * 5}).sample(frac=1, random_state=0)
    test = run_test(old, new)
    test.histograms()[0]["shares"][:] = 0
    (town,) = test.histograms()
    assert town["marks"] == ["a", "b"]
    assert_allclose(town["shares"], [[0.75, 0.25, 0], [0.5, 0.25, 0.25]])


def test_display_plots_cdfs_and_category_frequencies(frames):
    old, new = (frame.rename(columns={"heat": "$a_$"}) for frame in frames)
    new = new.assign(**{"$a_$": new["$a_$"] + 9, "town": replace_head(new["town"], 0.2, "$b^$")})
    test = run_test(old, new)
    display = DriftDisplay.from_estimator(test, n_features=99, ax=Figure().add_subplot())
    display.figure_.draw_without_rendering()
    curves, bars = display.axes_[:2]
    assert (len(display.axes_), curves.get_title()) == (10, "$a_$: centre, p = 0.005")
    medians = [np.interp(47.5, line.get_ydata(), line.get_xdata()) for line in curves.lines]
    assert_allclose(medians, [20, 29], atol=0.5)
    assert bars.get_yticklabels()[0].get_text() == "$b^$"
    assert [bars.containers[i][0].get_width() for i in (0, 1)] == [0, 20]


FRAME = pd.DataFrame({"a": [0.5, 2, 1], "b": ["x", "y", "x"]})
INVALID_CALLS = {
    r"Y is missing the column\(s\) \['b'\]": lambda: run_test(FRAME, FRAME[["a"]]),
    r"X is missing the column\(s\) \['c'\]": lambda: run_test(
        FRAME, pl.from_pandas(FRAME.assign(c=1))
    ),
    r"Y has 3 features, but X is expecting 2": lambda: run_test(FRAME, np.eye(3)),
    r"'a' is a number in one table and a category": lambda: run_test(FRAME, FRAME.assign(a="none")),
    r"at least one row": lambda: run_test(FRAME, FRAME[:0]),
    r"unique column names": lambda: run_test(FRAME[["a", "a"]], FRAME[["a", "a"]]),
    r"Every column is an identifier": lambda: run_test(np.arange(50), np.arange(50, 99)),
    r"columns=5001 is past the limit": lambda: run_test(np.ones((2, 5001)), np.ones((2, 5001))),
    r"holds records": lambda: run_test(FRAME.to_dict("records"), FRAME),
    r"Collect it first": lambda: run_test(pl.from_pandas(FRAME).lazy(), FRAME),
    r"alpha == 1": lambda: run_test(FRAME, FRAME, alpha=1),
}


@pytest.mark.filterwarnings("ignore:.*looks like an identifier")
@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()


def test_report_raises_before_fit():
    with pytest.raises(NotFittedError):
        DriftTest().report()
