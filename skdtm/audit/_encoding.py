"""Encoding of columns as *codes* for the neighbor search: normal scores and category indices.

Numeric columns get unitless normal scores that preserve gaps and tails. A rank transform alone
would remove skew, but it would also move an outlier to the edge of the valid values. So each step
between knots is the larger of the steps in rank-based normal scores and in a logarithmic scale, and
the transform is extrapolated logarithmically beyond the outer knots.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from skdtm._tabular.column import NUMERIC, Column
from skdtm._utils.arrays import Array
from skdtm._utils.serialization import serializable
from skdtm.audit._vocabulary import find_category_indices, sort_categories_by_count

_KNOT_QUANTILES = ndtr(np.linspace(ndtri(0.02), ndtri(0.98), 33))
_MAX_MODE_FRACTION = 0.2  # caps the weight of one value, so that a mostly-zero column has a shape
_LOG_SLOPE = 2  # normal scores per factor of e; a larger slope flags more values in long tails
# Factors on the widths inside and beyond a decile, which give a slope of 1 for normal data.
_BODY_FACTOR = _LOG_SLOPE / ndtri(0.9)
_TAIL_FACTOR = _LOG_SLOPE / (ndtri(0.98) - ndtri(0.9))
_MAX_DISCRETE_VALUES = 10  # up to this many unique values, a column is not interpolated
_MAX_MAGNITUDE = 1e300

_MIN_CATEGORY_COUNT = 3  # in the reference set, for a category to be encoded
# Limits on the one-hot indicators, per column and in total. Time is quadratic in their number.
_MAX_CATEGORIES_PER_COLUMN = 128
_MAX_TOTAL_CATEGORIES = 1024


def _cap_mode_weight(counts: Array) -> Array:
    """Return `counts` with the mode capped at `_MAX_MODE_FRACTION`, unless they are discrete."""
    weights = counts.astype(np.float64)
    mode = counts.argmax()
    if len(counts) > _MAX_DISCRETE_VALUES:
        n_others = counts.sum() - counts[mode]
        weights[mode] = min(counts[mode], n_others * _MAX_MODE_FRACTION / (1 - _MAX_MODE_FRACTION))
    return weights


def _compute_decile_widths(unique_values: Array, low: float, median: float, high: float) -> Array:
    """Return the distances from `median` to the deciles `low` and `high`, clipped above zero."""
    widths = np.array([median - low, high - median])
    if low < high:
        return widths.clip(widths.max() / 10)
    deviations = np.abs(unique_values - median)[unique_values != median]
    return widths.clip(deviations.min())


@serializable
class NormalScoreTransform(NamedTuple):
    knots: Array
    scores: Array
    tail_scales: Array  # lengths over which the lower and the upper tail become logarithmic
    limits: Array  # minimum and maximum value
    mode: float  # score of a value in more than `_MAX_MODE_FRACTION` of the rows, or NaN
    log_slope: float
    is_discrete: bool  # whether `inverse_transform` rounds to the nearest knot

    @classmethod
    def fit(cls, values: Array) -> NormalScoreTransform:
        finite_values = values[np.isfinite(values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        unique_values, counts = np.unique(finite_values, return_counts=True)
        weights = _cap_mode_weight(counts)
        cdf = weights.cumsum() / weights.sum()
        mid_ranks = cdf - weights / weights.sum() / 2

        # A decile is never the most extreme value, which may be an error.
        decile = np.clip(1.5 / counts.sum(), 0.1, 0.5)
        quantile_levels = np.array([decile, 0.5, 1 - decile]) - 1e-9
        low, median, high = unique_values[cdf.searchsorted(quantile_levels)]
        widths = _compute_decile_widths(unique_values, low, median, high)

        # Each step between knots is the larger of the steps on the two scales.
        knot_indices = np.unique(cdf.searchsorted(_KNOT_QUANTILES * (1 - 1e-9)))
        knots = unique_values[knot_indices]
        rank_scores = ndtri(mid_ranks[knot_indices])
        knot_widths = np.where(knots > median, widths[1], widths[0])
        log_scores = _LOG_SLOPE * np.arcsinh((knots - median) / (_BODY_FACTOR * knot_widths))
        steps = np.maximum(np.diff(rank_scores), np.diff(log_scores))
        scores = np.append(0, steps.cumsum())

        tail_widths = [low - knots[0], knots[-1] - high]
        transform = cls(
            knots=knots,
            scores=scores - np.interp(median, knots, scores),
            tail_scales=_TAIL_FACTOR * np.maximum(tail_widths, widths / 20),
            limits=unique_values[[0, -1]],
            mode=np.nan,
            log_slope=_LOG_SLOPE,
            is_discrete=len(knots) <= _MAX_DISCRETE_VALUES,
        )
        if counts.max() <= _MAX_MODE_FRACTION * counts.sum():
            return transform
        (mode,) = transform.transform(unique_values[[counts.argmax()]])
        return transform._replace(mode=float(mode))

    def transform(self, values: Array) -> Array:
        values = values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        with np.errstate(over="ignore"):
            below = (self.knots[0] - values) / self.tail_scales[0]
            above = (values - self.knots[-1]) / self.tail_scales[1]
        tail = np.log1p(above.clip(0, _MAX_MAGNITUDE)) - np.log1p(below.clip(0, _MAX_MAGNITUDE))
        codes = np.interp(values, self.knots, self.scores) + self.log_slope * tail
        return codes.astype(np.float32)

    def inverse_transform(self, codes: Array) -> Array:
        if self.is_discrete:
            return self.knots[np.abs(codes[:, None] - self.scores).argmin(axis=1)]
        codes = codes.astype(np.float64)
        below = (self.scores[0] - codes).clip(0) / self.log_slope
        above = (codes - self.scores[-1]).clip(0) / self.log_slope
        lower_scale, upper_scale = self.tail_scales
        tail = upper_scale * np.expm1(above) - lower_scale * np.expm1(below)
        return (np.interp(codes, self.scores, self.knots) + tail).clip(*self.limits)


def has_frequent_categories(column: Column) -> bool:
    """Return whether the encodable categories cover half of `column`, which is false for names."""
    counts = np.sort(column.count_categories())
    top_counts = counts[-_MAX_CATEGORIES_PER_COLUMN:]
    return bool(top_counts[top_counts >= _MIN_CATEGORY_COUNT].sum() >= max(1, counts.sum() / 2))


@serializable
class TableEncoder(NamedTuple):
    """The numeric columns come first, then the categorical ones."""

    column_indices: list[int]  # in the table
    transforms: list[NormalScoreTransform]
    categories: list[list]  # the encoded categories of each categorical column, by descending count

    @classmethod
    def fit(
        cls, columns: dict[int, Column], names: list, subsampling_factor: float
    ) -> TableEncoder:
        """Fit on `columns`, of which the reference set keeps one row in `subsampling_factor`."""
        transforms = {}
        categories = {}
        # Columns are sorted by content, so that the result is independent of column order.
        sort_keys: dict[int, tuple] = {}
        for j, column in columns.items():
            if column.kind == NUMERIC:
                if len(np.unique(column.values[np.isfinite(column.values)])) > 1:
                    transform = transforms[j] = NormalScoreTransform.fit(column.values)
                    code_limits = transform.transform(transform.limits).round(4).tolist()
                    sort_keys[j] = 0, code_limits, str(names[j])
            elif has_frequent_categories(column):
                sorted_categories, counts = sort_categories_by_count(column)
                n_encoded = np.count_nonzero(counts >= _MIN_CATEGORY_COUNT * subsampling_factor)
                categories[j] = sorted_categories[:n_encoded]
                sort_keys[j] = 1, counts.tolist(), str(names[j])

        max_categories = _MAX_CATEGORIES_PER_COLUMN
        while (
            sum(min(max_categories, len(values)) for values in categories.values())
            > _MAX_TOTAL_CATEGORIES
            and max_categories > 2
        ):
            max_categories //= 2
        column_indices = sorted(sort_keys, key=sort_keys.__getitem__)
        return cls(
            column_indices,
            [transforms[j] for j in column_indices if j in transforms],
            [categories[j][:max_categories] for j in column_indices if j in categories],
        )

    def decode_column(self, index: int, codes: Array) -> list:
        """Map the `codes` of the encoded column `index` back to numbers or categories."""
        if index < len(self.transforms):
            return self.transforms[index].inverse_transform(codes).tolist()
        categories = self.categories[index - len(self.transforms)]
        return [categories[int(code)] if categories else None for code in codes]

    def encode_columns(self, columns: dict[int, Column]) -> Array:
        """Return the codes of `columns`, with NaN for a category that is not encoded."""
        codes = []
        for j, transform in zip(self.column_indices, self.transforms, strict=False):
            codes.append(transform.transform(columns[j].values))
        for j, categories in zip(
            self.column_indices[len(self.transforms) :], self.categories, strict=True
        ):
            indices = find_category_indices(categories, columns[j].categories)
            codes.append(columns[j].map_categories(np.where(indices >= 0, indices, np.nan)))
        return np.stack(codes, axis=1, dtype=np.float32)
