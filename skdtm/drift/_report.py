"""Per-column summaries of two tables, and the report records that describe their drift.

A record gives the type of change, its effect size, and a statistic in the units of the column. A
column that is excluded from the comparison because of its values triggers a warning.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np

from skdtm._tabular.column import CATEGORICAL, DATETIME, IDENTIFIER, NUMERIC, Column
from skdtm._tabular.concatenation import concatenate_columns
from skdtm._tabular.frame import Frame
from skdtm._tabular.identifiers import is_identifier, matches_groups
from skdtm._tabular.parsing import parse_if_all_numeric
from skdtm._utils.arrays import Array
from skdtm._utils.deduplication import hash_rows
from skdtm.drift._column_statistics import UNPARSED_LABEL, BinnedColumn, ContingencyTable
from skdtm.drift._permutation import PermutationBlocks, StandardizedStatistic
from skdtm.drift._sort_key import find_sort_key

REPORT_COLUMNS = "column", "kind", "pvalue", "size", "change", "measure", "before", "after"
NUMERIC_REPORT_COLUMNS = "pvalue", "size", "before", "after"
# The second statistic of each pair is the fallback for columns in which most values are equal.
_STATISTICS_BY_CHANGE = {
    "centre": ("median", "mean"),
    "spread": ("interquartile range", "mean deviation"),
}


def _compute_summary_statistics(values: Array) -> list[float]:
    values = values[~np.isnan(values)]
    if len(values) == 0:
        return [np.nan] * 4
    with np.errstate(all="ignore"):  # a column may contain infinities
        q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75])
        mean = values.mean()
        return [median, mean, q3 - q1, np.abs(values - mean).mean()]


class ColumnSummary(NamedTuple):
    """The data retained for one column of X and Y."""

    name: Any
    binned: BinnedColumn
    statistics: dict[str, tuple[float, float]]  # name -> (value in X, value in Y)
    frequencies: Array  # (2, n_bins + 1): in X and in Y, with missing values last
    sort_key: Array | None  # the values of a numeric column that is monotone in X and in Y

    @classmethod
    def from_column(cls, name: Any, column: Column, n_x: int) -> ColumnSummary:
        pairs = zip(*map(_compute_summary_statistics, np.split(column.values, [n_x])), strict=True)
        names = _STATISTICS_BY_CHANGE["centre"] + _STATISTICS_BY_CHANGE["spread"]
        binned = BinnedColumn.from_column(column)
        indices_by_side = np.split(binned.bin_indices, [n_x])
        frequencies = [
            np.bincount(indices, minlength=len(binned.bin_counts)) / len(indices)
            for indices in indices_by_side
        ]
        statistics = dict(zip(names, pairs, strict=True))
        sort_key = find_sort_key(column.values, n_x) if column.kind == NUMERIC else None
        return cls(name, binned, statistics, np.array(frequencies), sort_key)


def _compute_effect_size(
    kind: str,
    table: ContingencyTable,
    is_significant: bool,
    blocks: PermutationBlocks,
    null_weights: Array,
) -> float:
    """Return the maximum frequency change of a category set or interval, minus its null mean."""
    differences = table.compute_frequency_differences(
        np.vstack([blocks.contrast_weights, null_weights])
    )
    cdf_differences = differences.cumsum(axis=1)
    distances = (
        np.abs(differences).sum(axis=1) / 2
        if kind == CATEGORICAL
        else np.ptp(cdf_differences, axis=1)
    )
    effect_size = distances[0] - distances[1:].mean()
    if is_significant:
        # A significant change in a few rows can be smaller than the sampling noise of all others.
        terms = np.abs(
            differences if kind == CATEGORICAL else np.hstack([differences, cdf_differences])
        )
        null_means = terms[1:].mean(axis=0)
        best_index = np.argmax(terms[0] / (null_means + 1e-12))
        effect_size = max(effect_size, terms[0, best_index] - null_means[best_index])
    return round(max(0.0, float(effect_size)), 12)


def _classify_change(
    summary: ColumnSummary,
    table: ContingencyTable,
    standardized: StandardizedStatistic,
    blocks: PermutationBlocks,
) -> str:
    binned = summary.binned
    before, after = summary.frequencies
    differences = after - before
    if (
        binned.has_unparsed
        and table.compute_chi_square_terms(differences).argmax() == len(binned.bin_labels) - 1
    ):
        return "text"
    # Index 0 is the missing fraction: see `ContingencyTable.compute_statistics`.
    is_missing_dominant = standardized(blocks.contrast_weights[None]).argmax() == 0
    if is_missing_dominant or binned.kind not in (NUMERIC, CATEGORICAL):
        return "gaps"
    if binned.kind == CATEGORICAL:
        return "categories"

    x_median, y_median = summary.statistics["median"]
    if abs(x_median - y_median) > max(summary.statistics["interquartile range"]):
        return "centre"

    # A single value, such as a sentinel, may account for most of the change.
    n_ranges = len(binned.bin_labels) - 1 if binned.has_unparsed else len(binned.bin_labels)
    max_gain_bin = differences[:n_ranges].argmax()
    min_value, max_value = binned.bin_labels[max_gain_bin]
    if min_value == max_value and differences[max_gain_bin] > 0.8 * np.ptp(differences.cumsum()):
        return "shape"

    # Otherwise, select the chi-square component with the largest excess over its null mean.
    _, location, dispersion, total, *_ = (
        standardized.statistic(blocks.contrast_weights[None])[0] - standardized.mean
    )
    components = {"centre": location, "spread": dispersion, "shape": total - location - dispersion}
    return max(components, key=components.__getitem__)


def format_bin_label(label: Any) -> str:
    if isinstance(label, list):
        return " to ".join(dict.fromkeys(f"{bound:.10g}" for bound in label))
    return "rare values" if label is None else str(label)


def _select_statistic(
    change: str, summary: ColumnSummary, table: ContingencyTable
) -> tuple[str, Any]:
    """Return the name of a statistic that shows `change`, and its values in X and in Y."""
    _, binned, statistics, frequencies, _ = summary
    if change == "text":
        return f"share of {UNPARSED_LABEL}", frequencies[:, -2]
    if change == "gaps" or binned.kind not in (NUMERIC, CATEGORICAL):
        return "share of gaps", frequencies[:, -1]
    if change == "shape" or binned.kind == CATEGORICAL:
        index = table.compute_chi_square_terms(frequencies[1] - frequencies[0]).argmax()
        return f"share of {format_bin_label(binned.bin_labels[index])}", frequencies[:, index]
    default, fallback = _STATISTICS_BY_CHANGE.get(change, ("median", "median"))
    name = fallback if statistics[default][0] == statistics[default][1] else default
    return name, statistics[name]


def make_report_record(
    summary: ColumnSummary,
    table: ContingencyTable,
    standardized: StandardizedStatistic,
    is_significant: bool,
    blocks: PermutationBlocks,
    null_weights: Array,
) -> dict[str, Any]:
    """Return the record of one column, without its p-value and with the histogram for plotting."""
    kind = summary.binned.kind
    change = _classify_change(summary, table, standardized, blocks) if is_significant else "none"
    statistic_name, (before, after) = _select_statistic(change, summary, table)
    return {
        "column": summary.name,
        "kind": kind,
        "size": _compute_effect_size(kind, table, is_significant, blocks, null_weights),
        "change": change,
        "measure": statistic_name,
        "before": float(before),
        "after": float(after),
        "marks": summary.binned.bin_labels,
        "shares": summary.frequencies,
    }


def _warn_excluded_column(name: Any, description: str, hint: str) -> None:
    warnings.warn(
        f"Column {name!r} looks like {description}, so only its missing values are compared. To "
        f"silence this warning, {hint}pass ignore=[{name!r}].",
        stacklevel=2,
    )


def _is_group_column(x: Column, y: Column, groups: Any) -> bool:
    if np.shape(groups) != (len(x.values) + len(y.values),):
        return False
    labels = np.asarray(groups)
    return matches_groups(x, labels[: len(x.values)]) and matches_groups(y, labels[len(x.values) :])


def _pool_column(x: Column, y: Column, name: Any, groups: Any) -> Column:
    """Concatenate `x` and `y`, reducing an identifier to its mask of missing values."""
    n_x = len(x.values)
    if _is_group_column(x, y, groups):
        return Column(IDENTIFIER, np.zeros(n_x + len(y.values)))
    column = concatenate_columns(x, y, name)
    if column.kind == DATETIME and (x.has_text or y.has_text):
        _warn_excluded_column(name, "dates", "convert it to a datetime dtype, or ")
    if column.kind == CATEGORICAL and is_identifier(column, n_x):
        column = parse_if_all_numeric(column)  # numbers are excluded only if they are serial
    if is_identifier(column, n_x):
        _warn_excluded_column(name, "an identifier", "")
        return column.keep_missing_mask(IDENTIFIER)
    return column


def summarize_columns(x: Frame, y: Frame, groups: Any) -> tuple[list[ColumnSummary], Array]:
    """Return a summary of each column, and a hash of the compared values of each row."""
    summaries = []
    hashes = np.zeros(len(x) + len(y), np.uint64)
    for index, name in enumerate(x.names):
        column = _pool_column(x.read_column(index), y.read_column(index), name, groups)
        summaries.append(ColumnSummary.from_column(name, column, len(x)))
        values = np.nan_to_num(column.values, nan=np.inf)
        hashes += hash_rows(values[:, None], seed=index)
    if all(summary.binned.kind in (IDENTIFIER, DATETIME) for summary in summaries):
        raise ValueError(
            "Every column is an identifier or a timestamp, and such columns always differ between "
            "X and Y. To compare their numeric values anyway, use EnergyTest."
        )
    return summaries, hashes
