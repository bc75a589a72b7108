"""Typos, formats, sentinel values and functional dependencies."""

import pickle
import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom

from skdtm import TableAuditor


def make_words(count, rng, length=8):
    return np.array(["".join(rng.choice([*"abcdefghijklmnop"], length)) for _ in range(count)])


def make_addresses(rng, n_postcodes=100, n_rows=3000):
    postcode = rng.permutation(np.arange(n_rows) % n_postcodes)
    return pd.DataFrame(
        {
            "postcode": pd.Series(postcode).map("Z{:03d}".format),
            "town": make_words(n_postcodes, rng)[postcode // 2],
            "county": make_words(n_postcodes, rng)[postcode // 10],
            "amount": rng.normal(size=n_rows),
        }
    )


def compute_report_records(training, table=None, columns=("row", "column", "expected", "reason")):
    auditor = pickle.loads(pickle.dumps(TableAuditor().fit(training)))
    report = auditor.report(training if table is None else table)
    report = report[report["column"] != "amount"]
    return sorted(report[list(columns)].itertuples(index=False, name=None))


def sample_from_other_counties(table, column, rng):
    """Return, for each of the first 20 rows, a value of `column` from a different county."""
    return [rng.choice(table[column][table["county"] != county]) for county in table["county"][:20]]


@pytest.mark.parametrize("is_training_table", [True, False])
@pytest.mark.parametrize("n_postcodes", [30, 300])
@pytest.mark.parametrize("is_numeric", [False, True])
def test_dependency_violation_is_reported_with_correction(
    is_numeric, n_postcodes, is_training_table, rng
):
    clean = make_addresses(rng, n_postcodes)
    if is_numeric:
        clean["postcode"] = clean["postcode"].str[1:].astype(int) + 10_000
    table = clean.copy()
    table.loc[:19, "town"] = sample_from_other_counties(clean, "town", rng)
    clean, table = (frame.drop(columns="county") for frame in (clean, table))
    expected = [(row, "town", clean["town"][row], "contradicts postcode") for row in range(20)]
    assert compute_report_records(table if is_training_table else clean, table) == expected


@pytest.mark.parametrize("column", ["postcode", "town", "county"])
def test_dependency_violations_are_localized_to_one_cell(column, rng):
    table = make_addresses(rng)
    table.loc[:19, column] = sample_from_other_counties(table, column, rng)
    assert compute_report_records(table, columns=["row", "column"]) == [
        (row, column) for row in range(20)
    ]


def test_soft_association_is_not_a_dependency(rng):
    table = make_addresses(rng)
    second_town = table["town"].str[::-1]
    table["town"] = table["town"].where(rng.random(3000) < 0.8, second_town)
    assert compute_report_records(table) == []


def test_weak_dependency_flags_minority_values(rng):
    train = np.arange(1200) % 60
    table = pd.DataFrame({"train": pd.Series(train).map("IC-{}".format)})
    corrupted_cells = []
    for column, error_rate in (("planned", 0.1), ("actual", 0.3)):
        is_corrupted = rng.permuted(
            np.arange(1200).reshape(20, 60) < 1200 * error_rate, axis=0
        ).ravel()
        minutes = rng.choice(1440, 60, replace=False)[(train + is_corrupted) % 60]
        table[column] = [f"{minute // 60}:{minute % 60:02d}" for minute in minutes]
        corrupted_cells += [(row, column) for row in np.flatnonzero(is_corrupted)]
    assert compute_report_records(table, columns=["row", "column"]) == sorted(corrupted_cells)


@pytest.mark.parametrize("n_rows", [10, 60])
@pytest.mark.parametrize(
    "typo", ["São\u00a0Paulo", "São Paulo\u200b", unicodedata.normalize("NFD", "São Paulo")]
)
def test_unicode_variants_are_corrected(typo, n_rows, rng):
    table = pd.DataFrame({"town": np.resize(["São Paulo", "Lima", "Quito"], 1200)})
    table.loc[: 3 * n_rows - 1 : 3, "town"] = typo
    assert (
        compute_report_records(table, columns=["value", "expected"])
        == [(typo, "São Paulo")] * n_rows
    )


def test_typos_are_corrected_in_high_cardinality_column(rng):
    names = make_words(600, rng)
    clean = pd.DataFrame({"name": names.repeat(5), "amount": rng.normal(size=3000)})
    table = clean.copy()
    table.loc[:99:5, "name"] = [name[:3] + name[4:] for name in names[:20]]
    expected = [(5 * i, "name", names[i], "a slip of a commoner value") for i in range(20)]
    assert compute_report_records(table) == compute_report_records(clean, table) == expected


def test_category_associated_with_other_column_is_not_a_typo(rng):
    table = pd.DataFrame({"name": np.resize(["Marion", "other"], 1000)})
    table["amount"] = rng.normal(size=1000)
    table.loc[:19, "name"] = "Maron"
    assert compute_report_records(table, columns=["expected"]) == [("Marion",)] * 20
    table.loc[:19, "amount"] = rng.normal(1.8, 0.1, 20)
    assert compute_report_records(table) == []


@pytest.mark.parametrize(
    ("frequent_value", "rare_value", "n_rows"),
    [
        ("Julia", "Julian", 25),
        ("Julian", "Julia", 25),
        ("increased", "decreased", 25),
        ("Stage II", "Stage III", 25),
        ("MW", "mW", 200),
        ("AA", "AAA", 25),
    ],
)
def test_similar_valid_categories_are_not_flagged(frequent_value, rare_value, n_rows):
    assert (
        compute_report_records(
            pd.DataFrame({"name": [frequent_value] * 900 + [rare_value] * n_rows})
        )
        == []
    )


def test_clean_spelling_is_expected_even_if_less_frequent():
    table = pd.DataFrame({"town": ["New\u00a0York"] * 60 + ["New York"] * 14 + ["Lima"] * 99})
    assert compute_report_records(table, columns=["expected"]) == [("New York",)] * 60


@pytest.mark.parametrize("n_towns", [2, 5])
def test_dependency_violation_is_reported_in_low_cardinality_column(n_towns, rng):
    table = make_addresses(rng, 300)[["postcode", "amount"]]
    towns = table["postcode"].str[1:].astype(int)
    table["town"] = make_words(n_towns, rng)[(towns + (table.index < 20)) % n_towns]
    assert compute_report_records(table, columns=["row", "column"]) == [
        (row, "town") for row in range(20)
    ]


def test_counter_with_extra_digit_is_not_flagged(rng):
    table = pd.DataFrame({"order": [f"ORDER-{i}" for i in range(1, 12_000, 6)]})
    table["amount"] = rng.normal(size=len(table))
    assert compute_report_records(table[:1600], table[1600:]) == []


def test_report_omits_inlier_cells_of_clean_low_dimensional_data(rng):
    report = TableAuditor().fit(X := rng.normal(size=(3000, 1))).report(X)
    assert report["value"].abs().min() > 2
    table = pd.DataFrame({"size": rng.choice([*"SMLX"], 1000), "amount": X[:1000, 0]})
    assert len(compute_report_records(table)) <= 1


def test_short_codes_are_not_typos_of_each_other(rng):
    codes = np.array([a + b for a in "ABCDEFGHIJKL" for b in "ABCDEFGHIJKL"])
    frequencies = 1 / np.arange(1, 145)
    table = pd.DataFrame(
        {"code": rng.choice(rng.permutation(codes), 800, p=frequencies / frequencies.sum())}
    )
    assert "a slip of a commoner value" not in {
        reason for *_, reason in compute_report_records(table)
    }


@pytest.mark.parametrize("malformed_code", ["AB_123456", "AB-12x456", "unknown"])
def test_rare_format_is_reported_in_identifier_column(malformed_code, rng):
    codes = pd.Series(rng.choice(900_000, 300, replace=False) + 100_000).map("AB-{}".format)
    table = pd.DataFrame({"code": codes, "amount": rng.normal(size=300)})
    table.loc[7, "code"] = malformed_code
    assert compute_report_records(table, columns=["row", "reason"]) == [(7, "a rare format")]


@pytest.mark.parametrize(
    ("make_data", "value", "n_rows"),
    [
        (lambda rng: rng.gamma(2, 50, 2000), -999, 240),
        (lambda rng: rng.gamma(2, 50, 2000), -1, 20),
        (lambda rng: rng.gamma(2, 50, 2000), 9999, 400),
        (lambda rng: rng.integers(1, 500, 2000), -1, 20),
        (lambda rng: rng.geometric(0.2, 2000) - 1, -1, 20),
        (lambda rng: rng.integers(1, 6, 2000), -999, 240),
        (lambda rng: rng.normal(200, 2000, 2000), -999, 240),
        (lambda rng: rng.normal(10, 8, 2000).astype(np.float32), np.float32(-999.9), 240),
    ],
)
def test_sentinel_values_are_reported(make_data, value, n_rows, rng):
    table = pd.DataFrame({"distance": make_data(rng), "amount": rng.random(2000)})
    table.loc[: n_rows - 1, "distance"] = value
    flagged_rows = [
        row for row, _, _, reason in compute_report_records(table) if reason == "a placeholder"
    ]
    assert flagged_rows == list(range(n_rows))


def test_valid_extreme_values_are_not_sentinels(rng):
    table = pd.DataFrame({"step": rng.poisson(4, 1000) - 1, "percent": rng.uniform(5, 30, 1000)})
    table.loc[:199, "percent"] = 100
    table["price"] = rng.choice([*range(19, 200, 10), 999], 1000)
    assert "a placeholder" not in {reason for *_, reason in compute_report_records(table)}


def test_rule_scores_are_invariant_to_row_and_column_order(rng):
    table = make_addresses(rng, n_rows=1000)
    table.loc[:19, "postcode"] = sample_from_other_counties(table, "postcode", rng)
    table.loc[20:40, "town"] += "x"
    permuted = table.sample(frac=1, random_state=0)[table.columns[::-1]]
    expected, scores = (
        TableAuditor().set_output(transform="pandas").fit_transform(frame)
        for frame in (table, permuted)
    )
    assert_allclose(scores.loc[table.index, table.columns], expected, atol=1e-4)


def make_corrupted_split(rng):
    table = make_addresses(rng, 50, 1400)
    for column in ("postcode", "town"):
        rows = rng.random(1400) < 0.02
        table.loc[rows, column] = rng.choice(table[column], rows.sum())
    table.loc[rng.random(1400) < 0.02, "county"] += "x"
    return table[:600], table[600:]


@pytest.mark.parametrize(
    "make_data", [make_corrupted_split, lambda rng: np.split(rng.normal(size=(400, 60)), [100])]
)
def test_p_values_are_valid_on_corrupted_and_high_dimensional_data(make_data, rng):
    splits = [make_data(rng) for _ in range(8)]
    p_values = np.concatenate([TableAuditor().fit(train).p_values(test) for train, test in splits])
    # The sampling error of these fractions is set by the training size, not the larger test size.
    n_rows = 8 * len(splits[0][0])
    for alpha in (0.01, 0.05):
        assert np.mean(p_values <= alpha) <= binom.ppf(0.995, n_rows, alpha) / n_rows


@pytest.mark.parametrize("has_high_typo_rate", [False, True])
def test_free_text_is_audited_only_at_high_typo_rate(has_high_typo_rate, rng):
    tokens = make_words(30, rng)
    notes = [" ".join(rng.choice(tokens, 4)) for _ in range(300)]
    table = pd.DataFrame({"kind": np.resize(["hospital", "clinic"], 300), "note": notes})
    table.loc[299, "note"] = notes[299][1:]
    if has_high_typo_rate:
        table.loc[:20:2, "kind"] = ["hospital" + letter for letter in "abcdefghijk"]
    records = [record for record in compute_report_records(table) if record[1] == "note"]
    assert records == [(299, "note", notes[299], "a slip of a commoner value")] * has_high_typo_rate
    assert ("note" in TableAuditor().fit(table).skipped_) != has_high_typo_rate


@pytest.mark.parametrize(("canonical", "typo"), [("no", "noo"), ("Norway", "Nroway")])
def test_recurring_common_typo_is_corrected(canonical, typo):
    table = pd.DataFrame({"name": [canonical] * 500 + ["other"] * 400 + [typo] * 20})
    assert compute_report_records(table, columns=["expected"]) == [(canonical,)] * 20
