"""Weighted sampling, weighted quantiles and Monte Carlo p-values."""

from typing import Any, NamedTuple

import numpy as np

from skdtm._utils.arrays import Array, Matrix, generate_slices
from skdtm._utils.deduplication import compute_canonical_order
from skdtm._utils.validation import check_count, check_number

_MAX_RESAMPLES = 10_000_000


def draw_systematic_indices(weights: Array, size: int, offset: float = 0.5) -> Array:
    """Return the indices at `size` evenly spaced positions along the cumulative `weights`."""
    cumulative_weights = np.cumsum(weights)
    positions = (np.arange(size) + offset) * (cumulative_weights[-1] / size)
    return np.minimum(np.searchsorted(cumulative_weights, positions), len(weights) - 1)


def sample_systematic(weights: Array, size: int, offset: float = 0.5) -> tuple[Array, Array]:
    """Return the indices and weights of a systematic sample of `size` rows, without replacement.

    The total weight is preserved. Rows whose weight exceeds the weight per draw are always
    selected, and keep their weight.
    """
    if len(weights) <= size:
        return np.arange(len(weights)), weights

    # If the i highest weights are always selected, each other draw has `weight_per_draw[i]`.
    sorted_weights = np.sort(weights)[::-1]
    tail_weights = np.cumsum(sorted_weights[::-1])[::-1]
    weight_per_draw = tail_weights[:size] / np.arange(size, 0, -1)
    n_high_weight = int(np.argmax(sorted_weights[:size] <= weight_per_draw))

    # Tied weights are all high or all low, except through rounding: then the first ones are high.
    max_low_weight = sorted_weights[n_high_weight]
    is_high = weights > max_low_weight
    is_high[np.flatnonzero(weights == max_low_weight)[: n_high_weight - is_high.sum()]] = True
    low_weight_indices = np.flatnonzero(~is_high)
    drawn_indices = low_weight_indices[
        draw_systematic_indices(weights[low_weight_indices], size - n_high_weight, offset)
    ]
    is_selected = is_high.copy()
    is_selected[drawn_indices] = True
    indices = np.flatnonzero(is_selected)
    return indices, np.maximum(weights[indices], weight_per_draw[n_high_weight])


def draw_canonical_sample(X: Matrix, weights: Array, size: int, offset: float = 0.5) -> Array:
    """Return `size` indices of the unique rows `X`, drawn in proportion to `weights`.

    The selected rows do not depend on the row order of `X`.
    """
    order = compute_canonical_order(X, np.arange(len(weights)))
    return order[draw_systematic_indices(weights[order], size, offset)]


def _invert_weighted_cdf(values: Array, weights: Array, quantile_levels: Array) -> Any:
    """Compute `np.quantile` with ``method="inverted_cdf"``, which takes 1.5 to 6 times as long."""
    quantile_levels = quantile_levels.clip(1e-300, 1)
    if weights.min() == weights.max():
        ranks = np.ceil(quantile_levels * len(values)).astype(np.intp) - 1
        return np.partition(values, ranks)[ranks]
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    ranks = np.searchsorted(cumulative_weights, quantile_levels * cumulative_weights[-1])
    return values[order[ranks]]


def compute_weighted_quantile(values: Array, weights: Array, quantile_levels: Any) -> Any:
    """Return quantiles of `values` with frequency `weights`.

    A quantile level that falls between two consecutive values gives their mean.
    """
    level_bounds = np.multiply.outer([1 - 1e-12, 1 + 1e-12], quantile_levels)
    bounds = _invert_weighted_cdf(values, weights, level_bounds.ravel())
    lower, upper = bounds.reshape(level_bounds.shape)
    return lower / 2 + upper / 2


def compute_upper_quantile(values: Array, weights: Array, tail_fraction: Any) -> Any:
    """Return the smallest value with at most `tail_fraction` of the weight above it.

    For example, `tail_fraction=0.25` gives the third quartile.
    """
    return _invert_weighted_cdf(values, weights, 1 - np.asarray(tail_fraction) - 1e-10)


def compute_column_quantiles(X: Array, quantile_levels: list[float]) -> Array:
    """Return the nearest order statistics of each column, ignoring NaN, with a row for each level.

    Unlike `np.nanquantile`, this does not loop over the columns, or warn of an empty one.
    """
    sorted_values = np.sort(X, axis=0)  # NaN is last
    last_indices = (~np.isnan(sorted_values)).sum(axis=0) - 1
    indices = np.outer(quantile_levels, last_indices).round().astype(np.intp)
    return np.take_along_axis(sorted_values, indices, axis=0)


class PermutationResult(NamedTuple):
    pvalue: float
    critical_value: float

    @classmethod
    def from_null_distribution(
        cls, statistic: float, null_distribution: Array, alpha: float, atol: float
    ) -> PermutationResult:
        """Compute the result. Null values within `atol` of `statistic` count as ties."""
        pvalues = np.arange(1, len(null_distribution) + 2) / (1 + len(null_distribution))
        n_significant = np.count_nonzero(pvalues <= alpha)
        critical_value = (
            np.sort(null_distribution)[-n_significant] + atol if n_significant else np.inf
        )
        return cls(
            float(pvalues[np.count_nonzero(null_distribution + atol >= statistic)]),
            float(critical_value),
        )


def make_resampling_tasks(n_draws: int, batch_size: int, rng: np.random.Generator) -> list[tuple]:
    """Split `n_draws` into tasks of at most `batch_size`, each a tuple (draw count, seed)."""
    return [
        (batch.stop - batch.start, rng.integers(2**63))
        for batch in generate_slices(n_draws, batch_size)
    ]


def check_test_params(estimator: Any, Y: Any) -> None:
    check_count(estimator.n_resamples, "n_resamples", limit=_MAX_RESAMPLES)
    check_number(estimator.alpha, "alpha", 0, 1, include_boundaries="neither")
    if Y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None: "
            "pass the second sample as Y."
        )
