"""Exchangeable units of a permutation test: user groups, contiguous blocks or duplicates.

**Groups** are exchangeable only if their sizes are similar, since a small group is noisier. Where
the groups of X or of Y are larger, they are subsampled at random to the sizes of the other side.

**Samples in time order** are often autocorrelated, and permuting them individually underestimates
the null variance. Runs of 1, 2, 4, ... samples are summed to find the longest run that is still
correlated with the next. Contiguous blocks several times that long are nearly independent. Where
both X and Y are long enough, both must be autocorrelated: in only one of them, autocorrelation is
itself drift, such as a fault that starts midway. Independent rows that are only sorted by a column
are permuted individually (see `_sort_key`).

**Duplicates** of a row, such as those that a join creates, are one observation. Independent rows
that happen to be equal are not, and these occur between X and Y as well as within each.
"""

import math
import warnings
from typing import Any

import numpy as np
from scipy.special import ndtri

from skdtm._tabular.column import encode_categories, is_missing_value
from skdtm._utils.arrays import Array
from skdtm.drift._permutation import PermutationBlocks, compute_min_pvalue
from skdtm.drift._sort_key import is_monotone, is_sorted_sample, remove_trend

_AUTOCORRELATION_ALPHA = 1e-4  # false positive rate for independent samples, at one run length
_MIN_RUNS = 10  # to detect autocorrelation
_MIN_UNIQUE_ROWS = 32  # in X and in Y. Fewer are treated as discrete values, whatever their counts.
# Bounds two ratios: of equal pairs to those expected under independence, and of the multiplicity
# of a row to what a join explains.
_EXCESS_RATIO = 4
# Larger values control the level better and lose power: see `bench_autocorrelation`.
_RUNS_PER_BLOCK = 8


def check_groups(groups: Any, n_samples: int) -> Array:
    """Validate `groups` and return the group index of each sample."""
    labels = np.fromiter(groups, object) if isinstance(groups, list | tuple) else np.asarray(groups)
    if labels.shape != (n_samples,):
        raise ValueError(
            f"groups must have shape ({n_samples},), with a label for each row of X followed by "
            f"one for each row of Y; got shape {labels.shape}."
        )
    unique_labels, codes = encode_categories(labels)
    if any(map(is_missing_value, unique_labels)):
        raise ValueError("groups has missing labels. Assign a unique label to each of those rows.")
    return codes


def _balance_group_sizes(groups: Array, n_x: int, rng: np.random.Generator) -> Array:
    """Return `groups` with -1 for the samples dropped to match the group sizes of X and Y.

    Unpaired groups are matched by the rank of their size, and a paired group with itself.
    """
    # A stratum is the part of a group in X or in Y. It may be empty.
    strata = 2 * groups + (np.arange(len(groups)) >= n_x)
    sizes = np.bincount(strata, minlength=2 * groups.max() + 2).reshape(-1, 2)

    # Both strata of a paired group are limited to the size of the smaller one.
    is_paired = sizes.all(axis=1, keepdims=True)
    max_sizes = np.where(is_paired, sizes.min(axis=1, keepdims=True), sizes)

    # An unpaired group is limited to the size at the same quantile on the other side.
    for side in (0, 1):
        side_sizes = sizes[:, side]
        other_sizes = sizes[:, 1 - side]
        unpaired = np.flatnonzero(other_sizes == 0)
        target_sizes = np.sort(other_sizes[side_sizes == 0])
        if len(unpaired) and len(target_sizes):
            sorted_groups = unpaired[side_sizes[unpaired].argsort(kind="stable")]
            ranks = (2 * np.arange(len(unpaired)) + 1) * len(target_sizes) // (2 * len(unpaired))
            max_sizes[sorted_groups, side] = target_sizes[ranks]

    # Shuffle each stratum, and drop the samples beyond its maximum size.
    order = np.lexsort((rng.random(len(groups)), strata))
    sorted_strata = strata[order]
    index_in_stratum = np.arange(len(sorted_strata)) - np.searchsorted(sorted_strata, sorted_strata)
    is_dropped = index_in_stratum >= max_sizes.ravel()[sorted_strata]
    balanced_groups = groups.copy()
    balanced_groups[order[is_dropped]] = -1
    return balanced_groups


def _estimate_autocorrelation(runs: Array) -> Array:
    """Return the lag-1 autocorrelation of each column, scaled so that no one pair can dominate."""
    # Subtract a row first, or round-off in the mean of a constant column appears as correlation.
    previous = runs[:-1] - runs[0]
    current = runs[1:] - runs[1]
    products = (previous - previous.mean(axis=0)) * (current - current.mean(axis=0))
    scale = np.sqrt(len(products) * np.einsum("ij,ij->j", products, products))
    return products.sum(axis=0) / np.where(scale > 0, scale, 1)


def estimate_correlation_length(x: Array, y: Array) -> int:
    """Return the maximum run length with significant autocorrelation in any column, or 0."""
    run_length = 1
    correlation_length = 0
    critical_value = -ndtri(_AUTOCORRELATION_ALPHA / x.shape[1])
    while series := [runs for runs in (x, y) if len(runs) >= _MIN_RUNS]:
        if len(series) == 1 and correlation_length != run_length // 2:
            break
        autocorrelation = np.min(list(map(_estimate_autocorrelation, series)), axis=0).max()
        if autocorrelation * np.sqrt(sum(map(len, series))) > critical_value:
            correlation_length = run_length
        x = x[:-1:2] + x[1::2]
        y = y[:-1:2] + y[1::2]
        run_length = 2 * run_length
    return correlation_length


def _is_only_sorted(features: Array, keys: list[Array], n_x: int) -> bool:
    """Return whether sorting by the monotone columns `keys` explains all autocorrelation."""
    if not keys or not all(is_sorted_sample(key, n_x) for key in keys):
        return False
    x, y = np.split(features * ~is_monotone(features, n_x), [n_x])
    return estimate_correlation_length(remove_trend(x), remove_trend(y)) == 0


def _make_contiguous_groups(correlation_length: int, n_x: int, n_y: int, alpha: float) -> Array:
    """Return each sample's contiguous block index. Warn if `correlation_length` is positive."""
    if correlation_length == 0:
        return np.arange(n_x + n_y)
    n_smaller, n_larger = sorted([n_x, n_y])
    n_blocks = math.ceil(n_smaller / (_RUNS_PER_BLOCK * correlation_length))
    # The minimum p-value must be well below alpha: five blocks per side at 0.05.
    while (
        n_blocks < n_smaller
        and compute_min_pvalue(n_blocks, n_larger * n_blocks // n_smaller) > alpha / 2
    ):
        n_blocks += 1
    warnings.warn(
        "Consecutive rows are autocorrelated, as in a time series, so the test permutes blocks of "
        f"{n_smaller // n_blocks:,} rows. If the rows are independent and only sorted, shuffle "
        "them: the test will have much more power. If they come from days, subjects or batches, "
        "pass those as groups.",
        stacklevel=2,
    )
    n_x_blocks = n_x * n_blocks // n_smaller
    n_y_blocks = n_y * n_blocks // n_smaller
    x_blocks = np.arange(n_x) * n_x_blocks // n_x
    y_blocks = np.arange(n_y) * n_y_blocks // n_y
    return np.concatenate([x_blocks, n_x_blocks + y_blocks])


def _find_first_duplicates(hashes: Array, n_x: int, n_columns: int) -> Array:
    """Return, for each row, the index of the first row that it duplicates, or else its index."""
    indices = np.arange(len(hashes))
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    x_counts = np.bincount(inverse[:n_x], minlength=len(first_indices))
    y_counts = np.bincount(inverse[n_x:], minlength=len(first_indices))
    if min(np.count_nonzero(x_counts), np.count_nonzero(y_counts)) < _MIN_UNIQUE_ROWS:
        return indices
    if n_columns == 1 and len(first_indices) < len(indices) / 2:  # any discrete value repeats
        return indices
    n_y = len(hashes) - n_x
    # The fractions of equal pairs of rows, within X or Y and between them.
    within_fraction = (x_counts @ (x_counts - 1) + y_counts @ (y_counts - 1)) / (
        n_x * (n_x - 1) + n_y * (n_y - 1)
    )
    between_fraction = x_counts @ y_counts / (n_x * n_y)
    if within_fraction <= _EXCESS_RATIO * between_fraction:
        return indices
    # A row whose count far exceeds every count on the other side is itself drift.
    is_drift = (x_counts > _EXCESS_RATIO * y_counts.max()) | (
        y_counts > _EXCESS_RATIO * x_counts.max()
    )
    is_on_one_side = (x_counts == 0) | (y_counts == 0)
    is_duplicate = is_on_one_side & ~is_drift
    return np.where(is_duplicate[inverse], first_indices[inverse], indices)


def make_permutation_blocks(
    groups: Array | None,
    features: Array,
    keys: list[Array],
    hashes: Array,
    n_x: int,
    alpha: float,
    max_blocks: int,
    rng: np.random.Generator,
) -> PermutationBlocks:
    """Build the blocks from validated `groups`, or infer the groups if it is None.

    The `features` of the pooled samples are tested for autocorrelation, and must have no extreme
    values. `keys` are the columns that are monotone in X and in Y. `hashes` identify duplicates.
    """
    if groups is None:
        n_nonconstant = int(np.count_nonzero(np.ptp(features, axis=0)))
        first_indices, inverse = np.unique(
            _find_first_duplicates(hashes, n_x, n_nonconstant), return_inverse=True
        )
        x, y = np.split(features[first_indices], [np.searchsorted(first_indices, n_x)])
        correlation_length = estimate_correlation_length(x, y)
        keys = [key[first_indices] for key in keys]
        if correlation_length > 0 and _is_only_sorted(features[first_indices], keys, len(x)):
            correlation_length = 0
        contiguous_groups = _make_contiguous_groups(correlation_length, len(x), len(y), alpha)
        return PermutationBlocks.from_groups(contiguous_groups[inverse], n_x, max_blocks, rng)
    blocks = PermutationBlocks.from_groups(
        _balance_group_sizes(groups, n_x, rng), n_x, max_blocks, rng
    )
    if (min_pvalue := compute_min_pvalue(blocks.n_x, blocks.n_y, blocks.n_pairs)) > alpha:
        raise ValueError(
            f"There are too few groups to reject at alpha={alpha}: with {blocks.n_x} in X only, "
            f"{blocks.n_y} in Y only and {blocks.n_pairs} in both, the minimum p-value is "
            f"{min_pvalue:.2g}. Use more groups or smaller ones."
        )
    return blocks
