"""Cell error detection by TableAuditor, on injected and real errors, and its speed."""

import warnings

import numpy as np
import pandas as pd
from _harness import (
    list_rdatasets,
    load_rdataset,
    print_table,
    profile_in_subprocess,
    select_continuous_columns,
    time_call,
    time_interleaved,
)
from joblib import Parallel, delayed
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.metrics import average_precision_score, f1_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skdtm import TableAuditor

N_ERRORS = 20


def make_numeric_corruptor(corrupt, one_column=False):
    """Return an error generator that keeps the changes larger than the interquartile range."""

    def generate_errors(frame, rng):
        names = select_continuous_columns(frame)
        names = [rng.choice(names)] if one_column and names else names
        for row_index in rng.permutation(len(frame)) if names else ():
            values = frame[name := rng.choice(names)]
            corrupted = corrupt(values[row_index], values, rng)
            if abs(corrupted - values[row_index]) > values.quantile(0.75) - values.quantile(0.25):
                yield row_index, {name: corrupted}

    return generate_errors


def generate_swap_errors(frame, rng):
    names = select_continuous_columns(frame)
    for row_index in rng.permutation(len(frame)) if len(names) > 1 else ():
        a, b = rng.choice(names, 2, replace=False)
        if abs(frame.loc[row_index, a] - frame.loc[row_index, b]) > max(
            frame[a].std(), frame[b].std()
        ):
            yield row_index, {a: frame.loc[row_index, b], b: frame.loc[row_index, a]}


def make_category_corruptor(corrupt):
    def generate_errors(frame, rng):
        names = [
            name
            for name in frame.select_dtypes(exclude=["number", "bool"])
            if frame[name].nunique() < 30
        ]
        for row_index in rng.permutation(len(frame)) if names else ():
            categories = frame[name := rng.choice(names)]
            if (
                isinstance(category := categories[row_index], str)
                and (corrupted := corrupt(category, categories, rng)) != category
            ):
                yield row_index, {name: corrupted}

    return generate_errors


CORRUPTORS = {
    "Misplaced decimal point": make_numeric_corruptor(
        lambda value, _, rng: value * rng.choice([0.1, 10])
    ),
    "Wrong unit (factor 2.54)": make_numeric_corruptor(
        lambda value, _, rng: 2.54 * value, one_column=True
    ),
    "Sentinel value -999 in one column": make_numeric_corruptor(lambda *_: -999.0, one_column=True),
    "Number from another row": make_numeric_corruptor(lambda _, values, rng: rng.choice(values)),
    "Two numbers swapped": generate_swap_errors,
    "Category from another row": make_category_corruptor(
        lambda _, categories, rng: rng.choice(categories.dropna())
    ),
    "Typo (doubled letter)": make_category_corruptor(
        lambda category, *_: category[:2] + category[1:]
    ),
}


def detect_with_auditor(frame):
    auditor = TableAuditor().fit(frame)
    scores = auditor.cell_scores(frame)
    return (
        scores.max(axis=1),
        scores.max(axis=1) > -auditor.offset_,
        frame.columns[scores.argmax(axis=1)],
    )


def encode_frame(frame):
    return make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(max_categories=30, sparse_output=False),
    ).fit_transform(frame)


def detect_with_lof(frame):
    flags = (model := LocalOutlierFactor()).fit_predict(encode_frame(frame))
    return -model.negative_outlier_factor_, flags < 0, None


def detect_with_isolation_forest(frame):
    scores = -IsolationForest(random_state=0).fit(X := encode_frame(frame)).decision_function(X)
    return scores, scores > 0, None


def detect_with_outlier_tree(frame):
    from outliertree import OutlierTree

    supported_columns = [
        name for name in frame if frame[name].dtype.kind in "iuf" or frame[name].nunique() < 30
    ]
    report = OutlierTree(nthreads=1).fit(
        frame[supported_columns], outliers_print=None, return_outliers=True
    )
    probabilities = report["outlier_score"].astype(float)
    names = [value.get("column") for value in report["suspicious_value"]]
    return -probabilities.fillna(2).to_numpy(), probabilities.notna().to_numpy(), names


METHODS = {
    "TableAuditor": detect_with_auditor,
    "LocalOutlierFactor": detect_with_lof,
    "IsolationForest": detect_with_isolation_forest,
    "OutlierTree": detect_with_outlier_tree,
}


def evaluate_detectors(name, error, rng):
    """Return each method's average precision, F1, column accuracy and false positive rate."""
    frame = load_rdataset(name, 1500, rng).replace([np.inf, -np.inf], np.nan)
    frame = frame.astype(dict.fromkeys(select_continuous_columns(frame), float))
    errors = [
        cells
        for cells, _ in zip(CORRUPTORS[error](frame.copy(), rng), range(N_ERRORS), strict=False)
    ]
    if len(errors) < N_ERRORS:
        return []
    for row_index, cells in errors:
        frame.loc[row_index, list(cells)] = list(cells.values())
    has_error = frame.index.isin([row_index for row_index, _ in errors])

    def compute_metrics(scores, flags, names):
        column_accuracy = (
            np.nan
            if names is None
            else np.mean([names[row_index] in cells for row_index, cells in errors])
        )
        return (
            average_precision_score(has_error, scores),
            f1_score(has_error, flags),
            column_accuracy,
            flags[~has_error].mean(),
        )

    with warnings.catch_warnings(action="ignore"):
        return [[compute_metrics(*method(frame)) for method in METHODS.values()]]


def bench_audit_quality(data_directory):
    names = list_rdatasets(data_directory)[1::2]  # the constants were tuned on the other half
    rngs, results = np.random.default_rng(0).spawn(len(names)), {}

    def compute_row(error):
        runs = Parallel(-1)(
            delayed(evaluate_detectors)(name, error, rng)
            for name, rng in zip(names, rngs, strict=True)
        )
        runs = [run for dataset_runs in runs for run in dataset_runs]
        results[error] = np.mean(runs, axis=0)
        return (
            error,
            len(runs),
            *(f"{precision:.2f} ({f1:.2f})" for precision, f1, *_ in results[error]),
        )

    def generate_summary_rows():
        *_, column_accuracies, false_positive_rates = np.mean(list(results.values()), axis=0).T
        yield (
            "Column accuracy",
            "",
            *("" if np.isnan(fraction) else f"{fraction:.0%}" for fraction in column_accuracies),
        )
        yield (
            "False positive rate",
            "",
            *(f"{fraction:.1%}" for fraction in false_positive_rates),
        )

    print_table(
        f"Average precision (and F1) with {N_ERRORS} errors in 1,500 rows",
        ["Error", "Tables", *METHODS],
        (row for rows in (map(compute_row, CORRUPTORS), generate_summary_rows()) for row in rows),
    )


def make_audit_frame(n):
    """Return 16 skewed numeric (1% missing) and 4 categorical columns from 5 latent factors."""
    rng = np.random.default_rng(0)
    log_values = rng.normal(size=(n, 5)) @ rng.normal(size=(5, 20)) + rng.normal(size=(n, 20)) / 2
    numeric = pd.DataFrame(np.exp(log_values[:, :16] / 3)).mask(rng.random((n, 16)) < 0.01)
    categorical = pd.DataFrame(
        np.array(list("abcd"), object)[np.digitize(log_values[:, 16:], [-2, 0, 2])]
    )
    return numeric.add_prefix("number").join(categorical.add_prefix("word"))


def prepare_audit_task(n):
    frame = make_audit_frame(n)
    TableAuditor().fit(frame[:20_000])  # load the compiled search
    return lambda: TableAuditor().fit(frame).report(frame)


def bench_audit_speed(data_directory):
    def compute_row(n):
        seconds, peak_mb, _ = profile_in_subprocess(prepare_audit_task, n)
        max_sizes = {
            detect_with_lof: 20_000,
            detect_with_isolation_forest: np.inf,
            detect_with_outlier_tree: 20_000,
        }
        frame = make_audit_frame(n)
        with warnings.catch_warnings(action="ignore"):
            baseline_seconds = [
                time_call(baseline, frame)[0] if n <= max_size else ""
                for baseline, max_size in max_sizes.items()
            ]
        return n, seconds, *baseline_seconds, peak_mb

    print_table(
        "Seconds to fit and report on 20 columns",
        ["Rows", *METHODS, "Peak MB of TableAuditor"],
        map(compute_row, (20_000, 200_000, 1_000_000)),
    )


def is_same_value(value, text):
    """Return whether `value` equals the CSV field `text`, as a string or as a number."""
    if str(value) == text:
        return True
    first, second = pd.to_numeric([str(value), text], errors="coerce")
    return bool(np.isclose(first, second, rtol=1e-6, atol=0))


def evaluate_dirty_table(directory):
    """Return the cell precision, recall and F1, and the numbers of correct and all corrections.

    Missing values are excluded, as are columns with an error in every row.
    """
    frame = pd.read_csv(directory / "dirty.csv.gz", low_memory=False)
    text_options = {"dtype": str, "keep_default_na": False}
    dirty = pd.read_csv(directory / "dirty.csv.gz", **text_options).to_numpy()
    clean = pd.read_csv(directory / "clean.csv.gz", **text_options).to_numpy()
    is_error = ~np.vectorize(is_same_value)(dirty, clean)
    is_scored = frame.notna().to_numpy() & ~is_error.all(axis=0)

    with warnings.catch_warnings(action="ignore"):
        report = TableAuditor().fit(frame).report(frame)
    cells = report["row"].to_numpy(), frame.columns.get_indexer(report["column"])
    n_reported, n_errors = is_scored[cells].sum(), np.sum(is_error & is_scored)
    n_true_positives = np.sum((is_error & is_scored)[cells])
    has_correction = (
        report["reason"].str.startswith(("a slip", "contradicts")).to_numpy() & is_scored[cells]
    )
    n_correct = sum(
        map(
            is_same_value,
            report["expected"][has_correction],
            clean[cells][has_correction],
            strict=False,
        )
    )
    f1 = 2 * n_true_positives / (n_reported + n_errors)
    return (
        n_true_positives / max(1, n_reported),
        n_true_positives / n_errors,
        f1,
        n_correct,
        has_correction.sum(),
    )


def bench_audit_dirty_tables(data_directory):
    def compute_row(family):
        directories = sorted(family.iterdir())
        directories = directories[1::2] or directories  # the rules were tuned on the others
        results = np.array(list(map(evaluate_dirty_table, directories)))
        correction_accuracy = float(results[:, 3].sum() / results[:, 4].sum())
        return (
            family.name,
            len(directories),
            *results[:, :3].mean(axis=0).tolist(),
            correction_accuracy,
        )

    families = sorted(data_directory.glob("dirty/*")) if data_directory else []
    header = ["Family", "Tables", "Precision", "Recall", "F1", "Correction accuracy"]
    print_table("Cell error detection on dirty tables", header, map(compute_row, families))


def make_high_cardinality_frame(n_rows, exponent):
    """Return a frame with `n_rows // 4` names, whose frequencies decay as rank ** -exponent."""
    rng = np.random.default_rng(0)
    syllables = [a + b for a in "bcdfghklmnprstvz" for b in "aeiou"]
    names = ["".join(parts) for parts in rng.choice(syllables, (n_rows // 4, 5))]
    weights = 1 / np.arange(1, len(names) + 1) ** exponent
    repeats = rng.choice(names, n_rows - len(names), p=weights / weights.sum())
    frame = pd.DataFrame(rng.normal(size=(n_rows, 6)) @ rng.normal(size=(6, 6)))
    return frame.add_prefix("x").assign(
        color=rng.choice(["red", "green", "blue"], n_rows),
        name=rng.permutation(np.append(names, repeats)),
    )


def bench_audit_high_cardinality(data_directory):
    def make_task(frame):
        return lambda: TableAuditor().fit(frame).report(frame)

    def compute_row(kind, exponent):
        frame = make_high_cardinality_frame(200_000, exponent)
        frames = frame, frame.drop(columns="name"), make_high_cardinality_frame(20_000, exponent)
        seconds, seconds_without_names, small_seconds = time_interleaved(
            *map(make_task, frames), timeout=20
        )
        return kind, seconds, seconds / seconds_without_names, seconds / small_seconds

    header = [
        "Names",
        "Seconds",
        "Time ratio to the table without names",
        "Time ratio to 20,000 rows",
    ]
    title = "Fit and report of 200,000 rows, with 50,000 names"
    print_table(
        title, header, [compute_row("Uniform frequencies", 0), compute_row("Zipf frequencies", 1)]
    )
