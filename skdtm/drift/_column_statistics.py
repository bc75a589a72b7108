"""Histogram statistics of one column, with bins computed from X and Y pooled.

Every statistic is a function of the bin frequencies in Y minus those in X, so one product with the
permuted contrast weights serves them all. Bins are based on ranks, so the statistics are invariant
to units and robust to extreme values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from skdtm._tabular.column import CATEGORICAL, Column
from skdtm._utils.arrays import Array
from skdtm.drift._permutation import PermutationBlocks

# More bins detect finer changes, and lose a little power against broad ones.
_N_QUANTILE_BINS = 32
_MAX_CATEGORIES = 256
_TAIL_LEVELS = 4.0 ** -np.arange(1, 6) / _N_QUANTILE_BINS
UNPARSED_LABEL = "unreadable text"  # of the bin for unparsable text in a numeric or date column
_QUANTILE_LEVELS = np.r_[
    _TAIL_LEVELS, np.arange(1, _N_QUANTILE_BINS) / _N_QUANTILE_BINS, 1 - _TAIL_LEVELS
]


def _compute_bin_ranges(sorted_values: Array) -> Array:
    """Return the minimum and maximum of each bin. A frequent value gets a separate bin."""
    n_values = len(sorted_values)
    lag = max(4, n_values // (8 * _N_QUANTILE_BINS))
    is_repeated = sorted_values[lag:] == sorted_values[:-lag]
    frequent_values = np.unique(sorted_values[lag:][is_repeated])
    quantiles = sorted_values[(_QUANTILE_LEVELS * n_values).astype(np.intp)]

    # A bin starts at the minimum, at each quantile, and at and after each frequent value.
    left_indices = sorted_values.searchsorted(np.r_[sorted_values[0], quantiles, frequent_values])
    right_indices = sorted_values.searchsorted(frequent_values, side="right")
    first_indices = np.union1d(left_indices, right_indices)
    first_indices = first_indices[first_indices < n_values]
    last_indices = np.append(first_indices[1:], n_values) - 1
    return np.column_stack([sorted_values[first_indices], sorted_values[last_indices]])


def _bin_categorical_column(column: Column) -> tuple[list, Array]:
    """Return the bin labels, by decreasing frequency, and the bin index of each row."""
    counts = column.count_categories()
    order = np.argsort(-counts, kind="stable")
    # Categories with equal counts are all kept or all pooled, so their names have no effect.
    max_pooled_count = counts[order[_MAX_CATEGORIES]] if len(counts) > _MAX_CATEGORIES else 0
    n_kept = np.count_nonzero(counts > max_pooled_count)
    bin_labels = [column.categories[i] for i in order[:n_kept]]
    if max_pooled_count > 0:
        bin_labels.append(None)
    ranks = np.argsort(order)
    return bin_labels, column.map_categories(ranks.clip(max=n_kept))


def _bin_numeric_column(column: Column) -> tuple[list, Array]:
    values = column.values[~column.is_missing]
    ranges = _compute_bin_ranges(np.sort(values) if len(values) else np.zeros(1))
    return ranges.tolist(), ranges[:, 1].searchsorted(column.values)


def _compute_normal_scores(frequencies: Array) -> Array:
    """Return the normal quantile at the mid-rank of each ordered bin, given their `frequencies`."""
    return ndtri((frequencies.cumsum() - frequencies / 2).clip(1e-12, 1 - 1e-12))


@dataclass(frozen=True)
class BinnedColumn:
    kind: str
    bin_labels: list  # the range or category of each bin; None for the pooled rare categories
    bin_indices: Array  # of each row; missing values are in an extra, last bin
    bin_counts: Array

    @classmethod
    def from_column(cls, column: Column) -> BinnedColumn:
        if column.kind == CATEGORICAL:
            bin_labels, value_bins = _bin_categorical_column(column)
        else:
            bin_labels, value_bins = _bin_numeric_column(column)
        is_missing = column.is_missing
        if column.unparsed is not None:
            value_bins = np.where(column.is_unparsed, len(bin_labels), value_bins)
            is_missing = is_missing & ~column.is_unparsed
            bin_labels.append(UNPARSED_LABEL)
        bin_indices = np.where(is_missing, len(bin_labels), value_bins).astype(np.int16)
        return cls(
            column.kind,
            bin_labels,
            bin_indices,
            np.bincount(bin_indices, minlength=len(bin_labels) + 1),
        )

    @property
    def frequencies(self) -> Array:
        """The relative frequency of each bin among the non-missing values."""
        return self.bin_counts[:-1] / max(self.bin_counts[:-1].sum(), 1)

    @property
    def has_unparsed(self) -> bool:
        return self.kind != CATEGORICAL and self.bin_labels[-1] == UNPARSED_LABEL

    @cached_property
    def contrasts(self) -> Array:
        """Orthonormal bin scores for location and dispersion, or zeros where undefined."""
        contrasts = np.zeros((len(self.bin_labels), 2))
        if self.kind != CATEGORICAL and len(self.bin_labels) > 1:
            sqrt_frequencies = np.sqrt(self.frequencies)[:, None]
            scores = _compute_normal_scores(self.frequencies)
            powers = np.vander(scores, 3, increasing=True)
            orthonormal, _ = np.linalg.qr(sqrt_frequencies * powers)
            basis = orthonormal[:, 1:] / sqrt_frequencies  # without the constant term
            contrasts[:, : basis.shape[1]] = basis
        return contrasts

    def compute_row_scores(self) -> Array:
        """Return a bounded score for each row that distinguishes the bins."""
        scores = _compute_normal_scores(self.bin_counts / len(self.bin_indices))
        if self.kind == CATEGORICAL:  # adjacent categories are unrelated
            scores = np.random.default_rng(0).permutation(np.linspace(-2, 2, len(scores)))
        return scores.astype(np.float32)[self.bin_indices]

    def build_contingency_table(self, blocks: PermutationBlocks) -> ContingencyTable:
        n_bins = len(self.bin_counts)
        flat_indices = blocks.block_indices * n_bins + self.bin_indices[blocks.order]
        counts = np.bincount(flat_indices, minlength=len(blocks.sizes) * n_bins).reshape(-1, n_bins)
        return ContingencyTable(
            counts.astype(np.min_scalar_type(counts.max())), self.frequencies, self.contrasts
        )


@dataclass(frozen=True)
class ContingencyTable:
    """The number of rows in each permutation block and histogram bin."""

    counts: Array
    frequencies: Array
    contrasts: Array

    def compute_frequency_differences(self, contrast_weights: Array) -> Array:
        """Return the frequency of each bin in Y minus that in X."""
        return contrast_weights @ self.counts.astype(np.float64)

    def adjust_for_missing(self, differences: Array) -> Array:
        """Remove from `differences` the effect of the change in missing values on every bin."""
        return differences[..., :-1] + differences[..., -1:] * self.frequencies

    def compute_chi_square_terms(self, differences: Array) -> Array:
        return self.adjust_for_missing(differences) ** 2 / np.where(
            self.frequencies > 0, self.frequencies, 1
        )

    def compute_statistics(self, contrast_weights: Array) -> Array:
        """Return six statistics for each row of `contrast_weights`.

        In order: missing fraction, location, dispersion, chi-square, maximum chi-square term, and
        maximum standardized difference of the CDFs.
        """
        differences = self.compute_frequency_differences(contrast_weights)
        missing = differences[:, -1] ** 2
        location_and_dispersion = (differences[:, :-1] @ self.contrasts) ** 2
        chi_square_terms = self.compute_chi_square_terms(differences)

        # The squared difference of the CDFs at each bin edge, divided by its variance.
        cdf = self.frequencies.cumsum()[:-1]
        cdf_differences = self.adjust_for_missing(differences).cumsum(axis=1)[:, :-1]
        cdf_terms = cdf_differences**2 / (cdf * (1 - cdf) + 1e-12)

        chi_square = chi_square_terms.sum(axis=1)
        max_bin_term = chi_square_terms.max(axis=1)
        max_cdf_term = cdf_terms.max(axis=1, initial=0)
        return np.column_stack(
            [missing, location_and_dispersion, chi_square, max_bin_term, max_cdf_term]
        )
