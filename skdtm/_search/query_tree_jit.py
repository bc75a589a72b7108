"""Compiled mass accumulation for a box of nearby queries at once.

For a query y = c + s in a box with center c and half-widths h, and any pivot g,

    |y - p|^2 = |p - c|^2 - 2 s.(p - g) + s.(s + 2 c - 2 g).

The last term is the same for every point p, so the first two, the *score* of p, determine its rank.
For every query in the box, the score lies within |p - c|^2 +- 2 h.|p - g|. Other norms get such
intervals from the triangle inequality.

Weighted quantiles of the interval ends give a *lower bound*, below which a point contributes to
every query of the box, and an *upper bound*, above which it contributes to none. *Pruning* discards
the latter points and *aggregates* the former: for q = 2 their mass, mean and scatter give their
cost exactly, and for q = inf only their mass matters. Other powers aggregate nothing. The box is
then bisected, and both halves inherit the remaining *candidates*. A leaf box searches its
candidates once per query.

With g the mean of the points near the radius, their score is nearly constant within a small box,
although the intervals cannot prove it. *Speculative* bounds assume so, which saves a third of the
time. Each query then verifies that its radius lies between the aggregated and the discarded points.
Otherwise it is marked `FAILED`, and `query_tree.QueryTreeSearch` repeats it with exact bounds only.
"""

import math
from typing import NamedTuple

import numpy as np

from skdtm._search.reduction_jit import (
    SelectionBuffers,
    compute_sum,
    estimate_radius_range,
    reduce_row,
    select_radii,
)
from skdtm._utils.arrays import Array
from skdtm._utils.jit import jit_inline, jit_kernel, jit_subroutine

FAILED = -1.0  # the sentinel radius of a query that violates its speculative bounds
_RTOL = 1e-12

# Row indices of `moments`, which represents the aggregated points. The mean is relative to the
# anchor, one of the points, so that a large offset does not cost it precision. The last entry of
# the anchor row is the mass.
_ANCHOR = 0
_MEAN = 1
_SCATTER = 2

# These trade longer searches for fewer pruning steps or retries. They are tuned on
# `bench_dtm_vs_gudhi`, whose times change by under 10% when one is halved or doubled.
_PRUNING_COST = 5.0  # relative to one search of the same candidates
_MAX_DIAGONAL_RATIO = 0.7  # prune again at this ratio to the diagonal at the last pruning
_MARGIN_FRACTION = 0.04  # the assumed variation of the score, as a fraction of its exact bound
_MARGIN_STD_ERRORS = 1.3  # the additional margin, in standard errors
# At uniform density, the score at the radius decreases by |s|^2. The speculative lower and upper
# bounds allow for these multiples of its maximum.
_LOWER_CURVATURE_FACTOR = 1.3
_UPPER_CURVATURE_FACTOR = 0.4
_MIN_PRUNABLE_FRACTION = 0.25  # the minimum estimate of the fraction of candidates pruned
_MIN_SPECULATION_POINTS = 16  # speculation requires more points than this near the radius


class QueryTreeOptions(NamedTuple):
    norm: float
    power: float  # applied to reduced distances: q / 2 for the Euclidean norm, which is squared
    on_sphere: bool
    can_aggregate: bool  # whether points below the lower bound can be replaced by their moments
    speculate: bool  # whether speculative bounds may be used, and verified later


class QueryTreeBuffers(NamedTuple):
    """The initial state of the traversal, and work arrays for one box."""

    order: Array  # a permutation of the queries; each box is a slice of it
    empty_moments: Array  # the moments of the empty set
    # Per query, the range of squared radii in which its speculative bounds hold.
    lower_bounds: Array
    upper_bounds: Array
    # The score interval of each candidate. Both arrays are reused for other per-candidate values,
    # under local names, because more arrays would not fit in the CPU cache.
    min_scores: Array
    max_scores: Array
    center: Array
    half_widths: Array
    pivot: Array
    remaining_targets: Array  # the targets of a query, minus the aggregated mass
    single_target: Array

    @classmethod
    def allocate(
        cls, n_points: int, n_features: int, n_queries: int, n_targets: int
    ) -> QueryTreeBuffers:
        return cls(
            order=np.arange(n_queries),
            empty_moments=np.zeros((3, n_features + 1)),
            lower_bounds=np.zeros(n_queries),
            upper_bounds=np.full(n_queries, np.inf),
            min_scores=np.empty(n_points),
            max_scores=np.empty(n_points),
            center=np.empty(n_features),
            half_widths=np.empty(n_features),
            pivot=np.empty(n_features),
            remaining_targets=np.empty(n_targets),
            single_target=np.empty(1),
        )


@jit_subroutine
def _compute_offset(coordinate: float, anchor: float, mean: float) -> float:
    # The call to `min` keeps the compiler from adding the mean to the anchor first.
    return min(coordinate - anchor, 1e300) - mean


@jit_subroutine
def _compute_distances(candidates: Array, origin: Array, norm: float, out: Array) -> None:
    """Fill `out` with the distances from `origin` to `candidates`, squared if `norm` is 2."""
    size = candidates.shape[1]
    n_features = len(origin)

    # Processing two features per pass halves the memory traffic to `out`.
    n_paired = 0
    if norm == 2:
        n_paired = n_features - n_features % 2
    if n_paired == 0:
        for i in range(size):
            out[i] = 0
    for j in range(0, n_paired, 2):
        x = candidates[j]
        y = candidates[j + 1]
        x_origin = origin[j]
        y_origin = origin[j + 1]
        if j == 0:
            for i in range(size):
                out[i] = (x[i] - x_origin) ** 2 + (y[i] - y_origin) ** 2
        else:
            for i in range(size):
                out[i] += (x[i] - x_origin) ** 2 + (y[i] - y_origin) ** 2

    for j in range(n_paired, n_features):
        x = candidates[j]
        x_origin = origin[j]
        if norm == 2:
            for i in range(size):
                out[i] += (x[i] - x_origin) ** 2
        elif norm == 1:
            for i in range(size):
                out[i] += abs(x[i] - x_origin)
        else:
            for i in range(size):
                out[i] = max(out[i], abs(x[i] - x_origin))


@jit_subroutine
def _compute_bounding_box(
    queries: Array, rows: Array, norm: float, center: Array, half_widths: Array
) -> tuple[float, int]:
    """Fill `center` and `half_widths` for `rows`; return the half diagonal and the widest axis."""
    half_diagonal = 0.0
    widest_axis = 0
    for j in range(len(center)):
        low = np.inf
        high = -np.inf
        for i in range(len(rows)):
            coordinate = queries[rows[i], j]
            low = min(low, coordinate)
            high = max(high, coordinate)
        center[j] = (low + high) / 2
        half_width = max(high - center[j], center[j] - low)
        half_widths[j] = half_width
        if half_width > half_widths[widest_axis]:
            widest_axis = j

        if norm == 1:
            half_diagonal += half_width
        elif norm == 2:
            half_diagonal += half_width * half_width
        else:
            half_diagonal = max(half_diagonal, half_width)
    if norm == 2:
        half_diagonal = math.sqrt(half_diagonal)
    return half_diagonal, widest_axis


@jit_subroutine
def _compute_target_range(targets: Array, rows: Array) -> tuple[float, float]:
    """Return the minimum and maximum of `targets[rows]`.

    They are computed per box, so that the large target of a high-weight point does not slow down
    other boxes.
    """
    min_target = np.inf
    max_target = 0.0
    for i in range(len(rows)):
        min_target = min(min_target, targets[rows[i], 0])
        max_target = max(max_target, targets[rows[i], -1])
    # The margins keep the point at the radius among the candidates, for any summation order.
    return min_target * (1 - 1e-9), max_target * (1 + 1e-9)


@jit_subroutine
def _partition_queries(queries: Array, rows: Array, axis: int, split_value: float) -> int:
    """Move the `rows` below `split_value` on `axis` to the front, and return their count."""
    n_below = 0
    for i in range(len(rows)):
        row = rows[i]
        rows[i] = rows[n_below]
        rows[n_below] = row
        n_below += queries[row, axis] < split_value
    return n_below


@jit_subroutine
def _compute_slacks(
    candidates: Array, squared_distances: Array, low: float, high: float, center: Array,
    half_widths: Array, half_diagonal: float, pivot: Array, slack: Array,
) -> tuple[float, float]:  # fmt: skip
    """Fill `pivot` and `slack`, the maximum variation of each candidate's score within the box.

    The pivot is the mean of the points whose `squared_distances` are roughly in [`low`, `high`].
    Return their mean slack and their effective sample size.
    """
    size = candidates.shape[1]
    weights = candidates[-1]

    # Weight the points by a triangular kernel centered on that range.
    middle = (low + high) / 2
    half_base = half_diagonal * math.sqrt(high) + (high - low) / 2 + 1e-300
    inverse_half_base = 1 / min(half_base, 1e300)
    pivot_weights = slack  # reuse this buffer until the pivot is known
    total = 1e-300
    total_of_squares = 1e-300
    for i in range(size):
        pivot_weight = weights[i] * max(
            0.0, 1 - abs(squared_distances[i] - middle) * inverse_half_base
        )
        pivot_weights[i] = pivot_weight
        total += pivot_weight
        total_of_squares += pivot_weight * pivot_weight

    total_slack = 0.0
    for j in range(len(center)):
        column = candidates[j]
        origin = center[j]
        width = 2 * half_widths[j]
        moment = 0.0
        for i in range(size):
            moment += pivot_weights[i] * (column[i] - origin)
        mean = origin + moment / total
        pivot[j] = mean
        for i in range(size):
            total_slack += pivot_weights[i] * width * abs(column[i] - mean)

    for j in range(len(center)):
        column = candidates[j]
        mean = pivot[j]
        width = 2 * half_widths[j]
        if j == 0:
            for i in range(size):
                slack[i] = width * abs(column[i] - mean)
        else:
            for i in range(size):
                slack[i] += width * abs(column[i] - mean)
    return total_slack / total, total * total / total_of_squares


@jit_subroutine
def _record_speculative_bounds(
    queries: Array, rows: Array, center: Array, pivot: Array, lower_bound: float,
    upper_bound: float, lower_bounds: Array, upper_bounds: Array,
) -> None:  # fmt: skip
    """Convert speculative bounds on the score to bounds on the squared radius of each query."""
    for i in range(len(rows)):
        row = rows[i]
        shift = 0.0  # s.(s + 2 c - 2 g)
        magnitude = 0.0  # the sum of its absolute terms, which bounds its round-off error
        for j in range(len(center)):
            displacement = _compute_offset(queries[row, j], center[j], 0.0)
            term = displacement * (displacement + 2 * _compute_offset(center[j], pivot[j], 0.0))
            shift += term
            magnitude += abs(term) + displacement * displacement
        if lower_bound > 0:
            query_lower_bound = lower_bound + shift + _RTOL * (lower_bound + magnitude)
            lower_bounds[row] = max(lower_bounds[row], query_lower_bound)
        query_upper_bound = upper_bound * (1 - _RTOL) + shift - _RTOL * magnitude
        upper_bounds[row] = min(upper_bounds[row], query_upper_bound)


@jit_inline
def _compute_bounds(
    queries: Array, rows: Array, candidates: Array, min_target: float, max_target: float,
    half_diagonal: float, options: QueryTreeOptions, buffers: SelectionBuffers,
    box_buffers: QueryTreeBuffers,
) -> tuple[float, float]:  # fmt: skip
    """Return the lower and upper bounds for targets in [`min_target`, `max_target`].

    Also fill `box_buffers.min_scores` and `box_buffers.max_scores`.
    """
    size = candidates.shape[1]
    weights = candidates[-1]
    total = compute_sum(weights, size)
    lower_bound = 0.0
    upper_bound = np.inf
    is_speculative = False

    # The intervals are computed in place, from each point's distance to the center and its slack.
    distances = box_buffers.min_scores
    slacks = box_buffers.max_scores
    _compute_distances(candidates, box_buffers.center, options.norm, distances)
    if options.norm == 2 and size > 0:
        # Estimate the radius of a query at the center.
        low, high = estimate_radius_range(distances, weights, size, total, max_target)
        if options.can_aggregate and max_target - min_target > 0.01 * total:
            low, _ = estimate_radius_range(distances, weights, size, total, min_target)
        if high == np.inf:
            high = low
        mean_slack, n_effective = _compute_slacks(
            candidates,
            distances,
            low,
            high,
            box_buffers.center,
            box_buffers.half_widths,
            half_diagonal,
            box_buffers.pivot,
            slacks,
        )

        is_small = half_diagonal**2 < mean_slack / 2
        is_speculative = options.speculate and is_small and n_effective > _MIN_SPECULATION_POINTS
        if is_speculative:
            margin = mean_slack * (_MARGIN_FRACTION + _MARGIN_STD_ERRORS / math.sqrt(n_effective))
            if options.can_aggregate:
                lower_bound = low - margin - _LOWER_CURVATURE_FACTOR * half_diagonal**2
            upper_bound = high + margin + _UPPER_CURVATURE_FACTOR * half_diagonal**2
            _record_speculative_bounds(
                queries,
                rows,
                box_buffers.center,
                box_buffers.pivot,
                lower_bound,
                upper_bound,
                box_buffers.lower_bounds,
                box_buffers.upper_bounds,
            )

    min_scores = box_buffers.min_scores
    max_scores = box_buffers.max_scores
    for i in range(size):
        distance = distances[i]
        slack = slacks[i] if options.norm == 2 else half_diagonal
        slack += _RTOL * (distance + slack)
        min_scores[i] = max(distance - slack, 0.0)
        max_scores[i] = distance + slack
    if is_speculative:
        return lower_bound, upper_bound

    # Every query's radius lies between the weighted quantiles of `min_scores` and of `max_scores`.
    box_buffers.single_target[0] = max_target
    select_radii(max_scores, weights, size, total, box_buffers.single_target, buffers)
    upper_bound = buffers.results[0, 0]
    if options.can_aggregate:
        box_buffers.single_target[0] = min_target
        select_radii(min_scores, weights, size, total, box_buffers.single_target, buffers)
        lower_bound = buffers.results[0, 0]
    return lower_bound, upper_bound


@jit_subroutine
def _aggregate_points(candidates: Array, added_weights: Array, moments: Array) -> Array:
    """Return `moments` merged with those of `candidates`, weighted by `added_weights`."""
    size = candidates.shape[1]
    added_mass = compute_sum(added_weights, size)
    if added_mass == 0:
        return moments
    old_mass = moments[_ANCHOR, -1]
    new_mass = old_mass + added_mass
    first_index = 0
    while added_weights[first_index] == 0:
        first_index += 1

    merged = np.empty(moments.shape)
    merged[_ANCHOR, -1] = new_mass
    for j in range(len(candidates) - 1):
        column = candidates[j]
        anchor = moments[_ANCHOR, j] if old_mass > 0 else column[first_index]
        mean = 0.0
        for i in range(size):
            mean += added_weights[i] * (column[i] - anchor)
        mean /= added_mass
        scatter = 0.0
        for i in range(size):
            scatter += added_weights[i] * _compute_offset(column[i], anchor, mean) ** 2

        # The total scatter is the within-group scatter plus the between-group scatter.
        mean_difference = mean - moments[_MEAN, j]
        merged[_ANCHOR, j] = anchor
        merged[_MEAN, j] = moments[_MEAN, j] + mean_difference * (added_mass / new_mass)
        merged[_SCATTER, j] = (
            moments[_SCATTER, j] + scatter + mean_difference**2 * (old_mass * added_mass / new_mass)
        )
    return merged


@jit_subroutine
def _prune_candidates(
    candidates: Array, moments: Array, lower_bound: float, upper_bound: float, min_scores: Array,
    max_scores: Array, kept_indices: Array,
) -> tuple[Array, Array]:  # fmt: skip
    """Aggregate the candidates entirely below `lower_bound`; discard those above `upper_bound`."""
    size = candidates.shape[1]
    n_kept = 0
    for i in range(size):
        kept_indices[np.uint64(n_kept)] = i
        n_kept += (min_scores[i] <= upper_bound) & (max_scores[i] >= lower_bound)
    if n_kept == size:
        return candidates, moments

    pruned = np.empty((len(candidates), n_kept))
    for j in range(len(candidates)):
        source = candidates[j]
        destination = pruned[j]
        for i in range(n_kept):
            destination[i] = source[kept_indices[i]]

    if lower_bound > 0:
        weights = candidates[-1]
        added_weights = max_scores  # reuse this buffer: the intervals are no longer needed
        for i in range(size):
            added_weights[i] = weights[i] * (max_scores[i] < lower_bound)
        moments = _aggregate_points(candidates, added_weights, moments)
    return pruned, moments


@jit_inline
def _search_candidates(
    queries: Array, targets: Array, rows: Array, candidates: Array, moments: Array,
    options: QueryTreeOptions, power_sum: Array, radius: Array, buffers: SelectionBuffers,
    box_buffers: QueryTreeBuffers,
) -> None:  # fmt: skip
    """Fill `power_sum` and `radius` for each query in `rows`."""
    size = candidates.shape[1]
    weights = candidates[-1]
    total = compute_sum(weights, size)
    aggregated_mass = moments[_ANCHOR, -1]
    has_aggregated_cost = aggregated_mass > 0 and options.power < np.inf
    remaining_targets = box_buffers.remaining_targets
    distances = box_buffers.min_scores

    for row in rows:
        query = queries[row]
        for j in range(len(remaining_targets)):
            remaining_targets[j] = targets[row, j] - aggregated_mass
        is_bracketed = remaining_targets[0] > 0 and remaining_targets[-1] <= total
        if size == 0 or (options.speculate and not is_bracketed):
            radius[row, 0] = FAILED
            continue

        _compute_distances(candidates, query, options.norm, distances)
        reduce_row(
            distances, weights, size, total, remaining_targets, options.power, options.on_sphere,
            power_sum[row], radius[row], buffers,
        )  # fmt: skip

        aggregated_cost = 0.0
        if has_aggregated_cost:
            for j in range(len(query)):
                deviation = _compute_offset(query[j], moments[_ANCHOR, j], moments[_MEAN, j])
                aggregated_cost += aggregated_mass * deviation**2 + moments[_SCATTER, j]
        if aggregated_cost > 0:
            for j in range(len(remaining_targets)):
                power_sum[row, j] += aggregated_cost / radius[row, j]

        min_radius = buffers.results[0, 0]
        max_radius = buffers.results[-1, 0]
        if min_radius < box_buffers.lower_bounds[row] or max_radius > box_buffers.upper_bounds[row]:
            radius[row, 0] = FAILED


@jit_kernel
def traverse_query_tree(
    columns: Array, queries: Array, targets: Array, options: QueryTreeOptions, power_sum: Array,
    radius: Array, buffers: SelectionBuffers, box_buffers: QueryTreeBuffers,
) -> None:  # fmt: skip
    """Fill `power_sum` and `radius`. A query whose speculation fails gets the radius `FAILED`.

    `columns`, like every array of candidates, has one row per feature, then a row of weights.
    """
    # Each entry is a box: query indices, half diagonal at the last pruning, candidates, moments.
    stack = [(box_buffers.order, np.inf, columns, box_buffers.empty_moments)]
    while stack:
        rows, last_half_diagonal, candidates, moments = stack.pop()
        half_diagonal, widest_axis = _compute_bounding_box(
            queries, rows, options.norm, box_buffers.center, box_buffers.half_widths
        )
        min_target, max_target = _compute_target_range(targets, rows)

        # `gain` is the number of searches of these candidates that pruning would save if the box
        # shrank to a point. The weights have mean 1, so a mass approximates a point count.
        retained_mass = max_target - min_target if options.can_aggregate else max_target
        prunable_fraction = max(_MIN_PRUNABLE_FRACTION, 1 - retained_mass / candidates.shape[1])
        gain = len(rows) * prunable_fraction

        # Prune the candidates if the box has shrunk enough to amortize the cost.
        diagonal_ratio = half_diagonal / last_half_diagonal
        if diagonal_ratio <= _MAX_DIAGONAL_RATIO and gain * (1 - diagonal_ratio) > _PRUNING_COST:
            mass = moments[_ANCHOR, -1]
            lower_bound, upper_bound = _compute_bounds(
                queries,
                rows,
                candidates,
                min_target - mass,
                max_target - mass,
                half_diagonal,
                options,
                buffers,
                box_buffers,
            )
            candidates, moments = _prune_candidates(
                candidates,
                moments,
                lower_bound,
                upper_bound,
                box_buffers.min_scores,
                box_buffers.max_scores,
                buffers.indices,
            )
            last_half_diagonal = half_diagonal

        # Bisect the box if each half can amortize a pruning step. Otherwise search its queries.
        n_below = 0
        if gain > 2 * _PRUNING_COST:
            n_below = _partition_queries(
                queries, rows, widest_axis, box_buffers.center[widest_axis]
            )
        if n_below > 0:
            stack.append((rows[:n_below], last_half_diagonal, candidates, moments))
            stack.append((rows[n_below:], last_half_diagonal, candidates, moments))
        else:
            _search_candidates(
                queries,
                targets,
                rows,
                candidates,
                moments,
                options,
                power_sum,
                radius,
                buffers,
                box_buffers,
            )
