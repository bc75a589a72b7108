"""Reduction of neighbor distances and weights to the DTM.

A query accumulates its target mass from its neighbors in order of distance, t_i from point i. Its
`radius` is the largest distance with t_i > 0, and its normalized `power_sum` is the sum of t_i (d_i
/ radius)^power. The transport cost is power_sum x radius^power, stored as two factors so that no
power overflows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from skdtm._search.incremental import query_until_covered
from skdtm._utils.arrays import CHUNK_ENTRIES, Array

# The `power` that denotes a k-nearest-neighbor query, in which k does not depend on the weights.
KNEIGHBORS_POWER = 0.0
# Targets are reduced by this fraction so that round-off does not add a neighbor: 0.07 x 100 exceeds
# 7 in floating point.
MASS_RTOL = 1e-12
_MAX_RMS_REPEATS = 3  # sorting values alone is about this much faster than with weights


def _compute_repeat_indices(weights: Array) -> Array | None:
    """Return the point indices, each repeated `weights / weights.min()` times.

    Return None if these ratios are not integers, or are too large.
    """
    min_weight = weights.min()
    # Use the root mean square: one long run of repeats slows a selection more than many pairs do.
    rms_weight = weights.max() * np.sqrt(np.mean((weights / weights.max()) ** 2))
    if rms_weight > _MAX_RMS_REPEATS * min_weight or (weights % min_weight).any():
        return None
    return np.arange(len(weights)).repeat(np.rint(weights / min_weight).astype(np.intp))


@dataclass(frozen=True)
class NormalizedWeights:
    """Weights scaled to a mean of one."""

    values: Array
    total: float
    scale: float  # the input weight that is scaled to 1
    is_uniform: bool
    # Point indices, repeated to emulate the weights; None if that is not possible with few repeats.
    repeat_indices: Array | None

    @classmethod
    def from_weights(cls, weights: Array) -> NormalizedWeights:
        is_uniform = weights.min() == weights.max()
        scale = weights[0] if is_uniform else weights.mean()
        values = weights if scale == 1 else weights / scale
        repeat_indices = np.empty(0) if is_uniform else _compute_repeat_indices(weights)
        return cls(values, values.sum(), scale, is_uniform, repeat_indices)

    @cached_property
    def min_value(self) -> float:
        return self.values.min()

    @cached_property
    def _sorted_weights(self) -> tuple[Array, Array]:
        """The sorted weights, and their exclusive cumulative sum."""
        values = np.sort(self.values)
        return values, np.append(0, np.cumsum(values))

    def estimate_neighbor_counts(self, targets: Array) -> Array:
        """Return the approximate number of neighbors needed to reach each of `targets`.

        No point contributes more than the target, so weights are clipped to it.
        """
        if self.is_uniform:
            return targets
        values, cumulative_weights = self._sorted_weights
        n_smaller = np.searchsorted(values, targets)
        clipped_total = cumulative_weights[n_smaller] + (len(values) - n_smaller) * targets
        return targets / (clipped_total / len(values))


@dataclass(frozen=True)
class MassSpec:
    """The ascending `masses` of a DTM, and the `power` applied to the distances of a search."""

    weights: NormalizedWeights
    masses: Array
    power: float
    on_sphere: bool = False  # whether squared chords are first converted to squared arcs

    @cached_property
    def neighbor_counts(self) -> Array:
        """The approximate number of neighbors for each mass."""
        targets = self.masses * self.weights.total
        if self.power == KNEIGHBORS_POWER:
            return targets + 1
        return self.weights.estimate_neighbor_counts(targets) + 1

    def _compute_net_mass(self, excluded_weight: Array) -> Array:
        excluded_mass = excluded_weight[:, None] / self.weights.scale
        remaining_mass = self.weights.total - excluded_mass
        # The lower bound keeps a very small mass from being absorbed in its sum with
        # `excluded_mass`.
        return np.maximum(
            self.masses * remaining_mass, 1e-6 * np.minimum(excluded_mass, remaining_mass)
        )

    def compute_target_mass(self, excluded_weight: Array) -> Array:
        """Return the mass to accumulate, of shape (n_queries, n_masses).

        It is `excluded_weight`, which lies at distance 0 and has no cost, plus the fractions
        `masses` of the remaining weight.
        """
        excluded_mass = excluded_weight[:, None] / self.weights.scale
        return excluded_mass + self._compute_net_mass(excluded_weight) * (1 - MASS_RTOL)

    def compute_power_mean(self, power_sum: Array, radius: Array, excluded_weight: Array) -> Array:
        """Return the power mean of the distances, from `power_sum` and `radius`."""
        if self.power == np.inf:
            return radius
        mean = np.maximum(power_sum, 0) / self._compute_net_mass(excluded_weight) + MASS_RTOL
        return radius * mean ** (1 / self.power)


KEY_OFFSET = 0x61C88  # keeps round numbers away from the ends of their key's range
_MIN_NEIGHBOR_LIMIT = 512  # up to this k, a k-NN query is rarely slower than brute force


def compute_key_mask(n_points: int) -> int:
    """Return the mask of the low bits of a sort key, which hold the point index.

    The other bits are those of the distance.
    """
    return (1 << max(20, n_points.bit_length())) - 1


def compute_squared_arcs(squared_chords: Array) -> Array:
    return (2 * np.arcsin(np.minimum(1, np.sqrt(squared_chords) / 2))) ** 2


def find_last_contributors(
    weights: Array | None, targets: Array, n_neighbors: int
) -> tuple[Array, Array]:
    """Return the rank of the last neighbor contributing to each target, and the mass before it."""
    if weights is None:
        before = (np.ceil(targets) - 1).clip(0, n_neighbors - 1)
        return before.astype(np.intp), before
    cumulative_weights = np.cumsum(weights, axis=1)
    last_ranks = np.empty(targets.shape, np.intp)
    for j, target in enumerate(targets.T):
        last_ranks[:, j] = (cumulative_weights[:, :-1] < target[:, None]).sum(axis=1)
    rows = np.arange(len(weights))[:, None]
    return last_ranks, np.where(last_ranks > 0, cumulative_weights[rows, last_ranks - 1], 0)


def reduce_sorted_neighbors(
    distances: Array, weights: Array | None, targets: Array, spec: MassSpec
) -> tuple[Array, Array]:
    """Return `power_sum` and `radius`, shaped like `targets`, from ascending rows of `distances`.

    `weights=None` gives each neighbor a weight of 1.
    """
    if weights is None and _can_reduce_uniformly(distances, targets, spec):
        return _reduce_uniformly(distances, targets)
    distances = np.abs(distances)
    if spec.on_sphere:
        distances = compute_squared_arcs(distances)

    rows = np.arange(len(distances))[:, None]
    last_ranks, mass_before = find_last_contributors(weights, targets, distances.shape[1])
    radius = distances[rows, last_ranks]
    power_sum = targets - mass_before  # the mass accumulated at the radius
    if spec.power == np.inf:
        return power_sum, radius

    # One cumulative sum, scaled by the largest radius, serves every mass whose terms do not
    # underflow in it. The smaller masses are handled by the next iteration.
    n_pending = targets.shape[1]
    while n_pending:
        scale = radius[:, n_pending - 1, None]
        scale = np.where((scale > 0) & (scale < np.inf), scale, 1)
        n_columns = last_ranks[:, n_pending - 1].max() + 1
        terms = (np.minimum(distances[:, :n_columns], scale) / scale) ** spec.power
        weighted_terms = terms if weights is None else terms * weights[:, :n_columns]
        running_sums = np.cumsum(weighted_terms, axis=1)

        pending_ranks = last_ranks[:, :n_pending]
        radius_terms = terms[rows, pending_ranks]
        sums_before = running_sums[rows, pending_ranks - 1] * (pending_ranks > 0)
        inner_power_sum = sums_before / radius_terms.clip(1e-200)

        underflows = (radius_terms < 1e-200) & (radius[:, :n_pending] > 0)
        n_underflowed = np.flatnonzero(underflows.any(axis=0)).max(initial=-1) + 1
        power_sum[:, n_underflowed:n_pending] += inner_power_sum[:, n_underflowed:]
        n_pending = n_underflowed
    return power_sum, radius


def compute_dtm_from_neighbors(
    distances: Array, weights: Array, excluded_weight: Array, spec: MassSpec, fill_distance: float
) -> Array:
    """Return the DTM from ascending rows of `distances`, padded with inf.

    Missing mass is assigned the last distance of its row or, in a padded row, `fill_distance` if
    that is larger.
    """
    is_present = distances < np.inf
    if not is_present.all():
        distances = np.maximum.accumulate(np.where(is_present, distances, fill_distance), axis=1)
    weights = weights * is_present
    nonuniform_weights = None if (weights == 1).all() else weights
    power_sum, radius = reduce_sorted_neighbors(
        distances, nonuniform_weights, spec.compute_target_mass(excluded_weight), spec
    )
    return spec.compute_power_mean(power_sum, radius, excluded_weight)


def _can_reduce_uniformly(distances: Array, targets: Array, spec: MassSpec) -> bool:
    """Return whether all rows reduce to the same weighted sum, and that sum cannot overflow."""
    if spec.power != 1 or spec.on_sphere:
        return False
    return bool((targets == targets[0]).all() and distances[:, -1].max() < 1e290)


def _reduce_uniformly(distances: Array, targets: Array) -> tuple[Array, Array]:
    """Compute `reduce_sorted_neighbors` with one matrix product."""
    mass_by_rank = np.maximum(targets[0] - np.arange(distances.shape[1])[:, None], 0)
    mass_by_rank[:-1] = np.minimum(mass_by_rank[:-1], 1)  # missing mass gets the last distance
    radius = np.abs(distances.take((mass_by_rank > 0).sum(axis=0) - 1, axis=1))
    power_sum = np.divide(distances @ mass_by_rank, radius, out=targets.copy(), where=radius > 0)
    return power_sum, radius


def split_tied_mass(inner_weights: Array, tied_weights: Array, target: Array | float) -> Array:
    """Return `inner_weights`, plus the remainder of `target` split in proportion to `tied_weights`.

    These are the weights of the points strictly within the radius, and exactly at it. The split
    makes the result independent of the order of the points.
    """
    remaining_mass = (target - inner_weights.sum(axis=1, keepdims=True)).clip(0)
    return (
        inner_weights
        + tied_weights / tied_weights.sum(axis=1, keepdims=True).clip(1e-300) * remaining_mass
    )


def select_k_smallest(block: Array, k: int) -> tuple[Array, Array]:
    """Return the `k` smallest values of each row of `block`, ascending, and their column indices.

    `partition` is much faster than `argpartition`, so each value is packed with its index into one
    integer key. Values that differ only by round-off tie, and the lowest index comes first.
    """
    if k == 1:
        indices = block.argmin(axis=1)[:, None]
    else:
        mask = compute_key_mask(block.shape[1])
        keys = block.view(np.int64) + KEY_OFFSET
        keys &= ~mask
        keys |= np.arange(block.shape[1])
        keys.partition(k - 1, axis=1)
        indices = np.sort(keys[:, :k], axis=1) & mask
    row_starts = np.arange(0, block.size, block.shape[1])[:, None]
    return block.take(row_starts + indices), indices


def compute_initial_k(targets: Array, spec: MassSpec) -> float:
    """Return a number of neighbors with which most queries reach their `targets`."""
    with np.errstate(divide="ignore", over="ignore"):
        sufficient_k = targets[:, -1].max() / spec.weights.min_value
    # The target of a high-weight point includes its excluded weight, which one neighbor supplies.
    likely_k = spec.neighbor_counts[-1] + 3 * spec.neighbor_counts[-1] ** 0.5
    return min(sufficient_k, likely_k)


def reduce_growing_neighbors(
    query_neighbors: Callable[[Array, int], tuple[Array, Array]],
    targets: Array,
    spec: MassSpec,
    max_neighbors: float = np.inf,
) -> tuple[Array, Array]:
    """Return `power_sum` and `radius`, increasing k until each query reaches its `targets`.

    `query_neighbors(rows, k)` returns ascending distances and indices. The radius is NaN for a
    query that needs more than `max_neighbors` neighbors.
    """
    power_sum = np.empty(targets.shape)
    radius = np.full(targets.shape, np.nan)
    max_targets = targets[:, -1]
    k = compute_initial_k(targets, spec)

    def reduce_rows(rows: Array, k: int) -> tuple[tuple[Array, Array], Array]:
        distances, indices = query_neighbors(rows, k)
        weights = None if spec.weights.is_uniform else spec.weights.values[indices]
        neighbor_weight = k if weights is None else weights.sum(axis=1)
        reduction = reduce_sorted_neighbors(distances, weights, targets[rows], spec)
        return reduction, neighbor_weight >= max_targets[rows]

    n_points = len(spec.weights.values)
    for rows, (row_power_sum, row_radius), is_covered in query_until_covered(
        reduce_rows, len(targets), k, n_points, max_k=max_neighbors, chunk_entries=CHUNK_ENTRIES
    ):
        power_sum[rows] = row_power_sum
        radius[rows] = np.where(is_covered[:, None], row_radius, np.nan)
    return power_sum, radius


class KNeighborsSearch:
    """Base class of the algorithms that compute the DTM from k-NN queries, in time quadratic in k.

    The DTM is NaN for a query whose neighbors have such low weights that it needs a much larger k
    than estimated.
    """

    spec: MassSpec

    def kneighbors(self, queries: Array, k: int) -> tuple[Array, Array]:
        raise NotImplementedError

    def __call__(self, queries: Array, excluded_weight: Array) -> Array:
        def query_neighbors(rows: Array, k: int) -> tuple[Array, Array]:
            is_all = len(rows) == queries.shape[0]
            return self.kneighbors(queries if is_all else queries[rows], k)

        targets = self.spec.compute_target_mass(excluded_weight)
        max_neighbors = max(_MIN_NEIGHBOR_LIMIT, 4 * self.spec.neighbor_counts[-1])
        power_sum, radius = reduce_growing_neighbors(
            query_neighbors, targets, self.spec, max_neighbors
        )
        return self.spec.compute_power_mean(power_sum, radius, excluded_weight)


def reduce_distance_block(
    block: Array, targets: Array, spec: MassSpec, compiled: bool
) -> tuple[Array, Array]:
    """Return `power_sum` and `radius` from a `block` of distances to all points.

    `block` may be permuted in place. With `compiled=False` the smallest distances are sorted by
    NumPy, so that a small job does not wait for JIT compilation.
    """
    if compiled:
        from skdtm._search.reduction_jit import SelectionBuffers, reduce_rows

        power_sum, radius = np.empty((2, *targets.shape))
        block = np.ascontiguousarray(block)
        weights = np.require(spec.weights.values, None, "W")
        buffers = SelectionBuffers.allocate(block.shape[1], targets.shape[1])
        reduce_rows(block, weights, targets, spec.power, spec.on_sphere, power_sum, radius, buffers)
        return power_sum, radius
    if spec.weights.repeat_indices is None:
        return reduce_growing_neighbors(
            lambda rows, k: select_k_smallest(block[rows], k), targets, spec
        )

    # Small multiples of the minimum weight become repeated columns, so only values are sorted.
    min_weight = spec.weights.min_value
    if not spec.weights.is_uniform:
        block = block.take(spec.weights.repeat_indices, axis=1)
    targets = targets / min_weight
    k = min(int(np.ceil(targets.max())), block.shape[1])
    block.partition(k - 1, axis=1)
    block = block[:, :k]
    block.sort(axis=1)
    power_sum, radius = reduce_sorted_neighbors(block, None, targets, spec)
    return power_sum * min_weight, radius
