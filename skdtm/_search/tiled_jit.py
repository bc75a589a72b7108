"""Compiled kernels of the filter-and-refine search. See `tiled`.

**Bounds in float32.** Let a and b be two rows of w features, relative to a common origin, scaled,
clipped and rounded to float32, whose unit roundoff is u = 2^-24. One product over w + 2 columns
gives

    B = (1 - M) |a|^2 + (1 - M) |b|^2 - 2 a.b.

With S = |a|^2 + |b|^2, and g = (w + 2) u / (1 - (w + 2) u) for a sum in any order,

- clipping does not increase any distance;
- rounding the rows adds less than 5 u S to their squared distance;
- the error of the two squared norms is at most (g + 2 u) S;
- the error of the product is at most g times the sum of its absolute terms, which is under 2 S.

The total is at most (3 g + 7 u) S, which is under M S for M = 4 (w + 4) u and w < 2^21. Underflow
adds less than `_UNDERFLOW_ATOL`, so B never exceeds the exact squared distance by more than that.
"""

import math
from typing import Any

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.jit import jit_kernel, jit_subroutine

_MAX_COORDINATE = 2.0**50  # so that no sum of squares overflows
# An error of 2^-126 in each of 2^21 values, times twice `_MAX_COORDINATE`, with a safety margin.
_UNDERFLOW_ATOL = 2.0**-70


@jit_kernel
def fill_factor(
    X: Array, rows: Array, origin: Array, scale: float, is_query_factor: bool, factor: Array
) -> None:
    """Fill one of the two float32 factors whose product is B."""
    n_features = X.shape[1]
    discount = 1 - 4 * (n_features + 4) * 2.0**-24
    multiplier = np.float32(-2 if is_query_factor else 1)
    max_offset = _MAX_COORDINATE / scale
    for i in range(len(rows)):
        source = X[rows[i]]
        out = factor[i]
        squared_norm = np.float32(0)
        for j in range(n_features):
            # Clipping before the scaling also keeps the compiler from scaling before subtracting.
            clipped = min(max(source[j] - origin[j], -max_offset), max_offset)
            value = np.float32(clipped * scale)
            squared_norm += value * value
            out[j] = multiplier * value
        if is_query_factor:
            out[n_features] = discount * squared_norm
            out[n_features + 1] = 1
        else:
            out[n_features] = 1
            out[n_features + 1] = discount * squared_norm


@jit_subroutine
def _compute_search_radius(squared_radius: float, slack: float, radius_factor: float) -> float:
    """Return the computed squared distance beyond which no point can be a neighbor."""
    return (math.sqrt(squared_radius) * radius_factor + slack) ** 2


@jit_subroutine
def _compute_threshold(
    squared_radius: float, slack: float, radius_factor: float, scale: float
) -> np.float32:
    """Return the result of `_compute_search_radius` as a threshold on B."""
    return np.float32(
        _compute_search_radius(squared_radius, slack, radius_factor) * scale * scale
        + _UNDERFLOW_ATOL
    )


@jit_kernel
def mark_queries_in_range(
    box: Array,
    coordinates: Array,
    rows: Array,
    slacks: Array,
    radius_factor: float,
    neighbors: Any,
    is_in_range: Array,
) -> None:
    """Set `is_in_range` for the `rows` that may have a neighbor in the `box` of projections."""
    for i, row in enumerate(rows):
        squared_box_distance = 0.0
        for j in range(box.shape[1]):
            value = coordinates[row, j]
            squared_box_distance += max(box[0, j] - value, value - box[1, j], 0.0) ** 2
        is_in_range[i] = squared_box_distance <= _compute_search_radius(
            neighbors.squared_distances[row, -1], slacks[row], radius_factor
        )


@jit_subroutine
def _count_candidates(bounds: Array, threshold: np.float32) -> int:
    count = np.int32(0)
    for i in range(len(bounds)):
        count = np.int32(count + np.int32(bounds[i] <= threshold))
    return int(count)


@jit_subroutine
def _find_threshold(bounds: Array, target_count: int) -> np.float32:
    """Return a threshold that about `target_count` of `bounds` meet, by bisection on its bits."""
    low = 0
    high = 0x7F800000  # infinity
    while high - low > 1:
        middle = (low + high) // 2
        count = _count_candidates(bounds, np.int32(middle).view(np.float32))
        if count < target_count:
            low = middle
        else:
            high = middle
        if target_count <= count <= target_count + target_count // 4:
            break
    return np.int32(high).view(np.float32)


@jit_subroutine
def _compute_squared_distance(query: Array, point: Array) -> float:
    total = 0.0
    for j in range(len(query)):
        total += (query[j] - point[j]) ** 2
    return total


@jit_subroutine
def _insert_neighbor(point: int, squared_distance: float, row: int, neighbors: Any) -> None:
    """Insert `point` into the neighbors of query `row`, unless it is too far or already present."""
    key = (
        np.float64(squared_distance).view(np.int64) + neighbors.key_offset
    ) & ~neighbors.key_mask | point
    if key >= neighbors.keys[row, -1]:
        return
    keys = neighbors.keys[row]
    squared_distances = neighbors.squared_distances[row]
    rank = 0
    for i in range(len(keys)):
        rank += keys[i] < key
    if keys[rank] == key:
        return
    for i in range(len(keys) - 1, rank, -1):
        keys[i] = keys[i - 1]
        squared_distances[i] = squared_distances[i - 1]
    keys[rank] = key
    squared_distances[rank] = squared_distance


@jit_subroutine
def _mark_candidates(
    bounds: Array, threshold: np.float32, member_thresholds: Array, is_candidate: Array
) -> int:
    """Set `is_candidate` where `bounds` meet the query's or the member's threshold, and count."""
    count = np.int32(0)
    for i in range(len(bounds)):
        is_met = (bounds[i] <= threshold) | (bounds[i] <= member_thresholds[i])
        is_candidate[i] = is_met
        count = np.int32(count + np.int32(is_met))
    return int(count)


@jit_kernel
def refine_candidates(
    bounds: Array, queries: Array, rows: Array, points: Array, members: Array, slacks: Array,
    radius_factor: float, scale: float, max_candidates: int, is_mutual: bool, neighbors: Any,
    n_deferred: Array,
) -> None:  # fmt: skip
    """Compute exact distances for the pairs of `rows` and `members` that `bounds` do not prune.

    The smallest bounds come first, in batches of growing size, since they shrink the radius for the
    others. A query with more than `max_candidates` candidates after its first batch skips them, and
    records their count in `n_deferred`. The bounds of refined pairs are set to NaN.

    With `is_mutual=True` the queries are the points, and each pair also updates the neighbors of
    its member. The radii are then expected to be small already, so there is a single batch.
    """
    radii = neighbors.squared_distances[:, -1]
    member_thresholds = np.empty(len(members), np.float32)
    for j, member in enumerate(members):
        member_thresholds[j] = np.nan
        if is_mutual:
            member_thresholds[j] = _compute_threshold(
                radii[member], slacks[member], radius_factor, scale
            )

    # Most pairs are pruned, so the mask is scanned eight entries at a time.
    words = np.zeros(len(members) // 8 + 1, np.uint64)
    is_candidate = words.view(np.uint8)
    for i, row in enumerate(rows):
        row_bounds = bounds[i]
        batch_size = len(members) if is_mutual else neighbors.keys.shape[1]
        can_defer = is_mutual
        is_last = False
        while not is_last:
            threshold = _compute_threshold(radii[row], slacks[row], radius_factor, scale)
            count = _mark_candidates(row_bounds, threshold, member_thresholds, is_candidate)
            if count == 0:
                break
            if count > max_candidates and can_defer:
                n_deferred[i] = count
                break
            is_last = count <= batch_size + batch_size // 2
            if not is_last:
                threshold = _find_threshold(row_bounds, batch_size)
                _mark_candidates(row_bounds, threshold, member_thresholds, is_candidate)
            batch_size *= 2
            can_defer = True

            for word_index in range(len(words)):
                if words[word_index] == 0:
                    continue
                for j in range(8 * word_index, 8 * word_index + 8):
                    if not is_candidate[j]:
                        continue
                    row_bounds[j] = np.nan
                    member = members[j]
                    squared_distance = _compute_squared_distance(queries[row], points[member])
                    _insert_neighbor(member, squared_distance, row, neighbors)
                    if is_mutual:
                        _insert_neighbor(row, squared_distance, member, neighbors)
                        member_thresholds[j] = _compute_threshold(
                            radii[member], slacks[member], radius_factor, scale
                        )
