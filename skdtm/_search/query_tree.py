"""Search by recursive bisection of the queries, for large k and few features.

See `query_tree_jit`.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skdtm._search.reduction import MassSpec
from skdtm._utils.arrays import Array

LEAF_QUERIES = 12  # the approximate number of queries in a leaf box


def can_aggregate(spec: MassSpec, norm: float) -> bool:
    """Return whether points that contribute to every query of a box can be replaced by moments."""
    return spec.power == np.inf or (spec.power == 1 and norm == 2 and not spec.on_sphere)


def group_close_masses(spec: MassSpec, norm: float, n_features: int) -> list[slice]:
    """Return slices of the masses whose candidate sets overlap, and can share one traversal."""
    if not can_aggregate(spec, norm):
        return [slice(0, len(spec.neighbor_counts))]
    # The ratio of box width to radius, times the number of points in a shell of that thickness.
    relative_thickness = (LEAF_QUERIES / spec.neighbor_counts) ** (1 / n_features)
    candidate_counts = 2.8 * n_features * spec.neighbor_counts * relative_thickness
    is_separated = np.diff(spec.neighbor_counts) > np.maximum(200, candidate_counts[1:] / 2)
    boundaries = [0, *(np.flatnonzero(is_separated) + 1), len(spec.neighbor_counts)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


@dataclass
class QueryTreeSearch:
    """DTM search on reduced distances: squared if `norm` is 2."""

    columns: Array  # the shuffled points: a row for each feature, then one for the weights
    norm: float
    spec: MassSpec

    def _reduce(self, queries: Array, targets: Array, speculate: bool) -> tuple[Array, Array]:
        from skdtm._search.query_tree_jit import (
            FAILED,
            QueryTreeBuffers,
            QueryTreeOptions,
            traverse_query_tree,
        )
        from skdtm._search.reduction_jit import SelectionBuffers

        n_points = self.columns.shape[1]
        n_queries, n_targets = targets.shape
        options = QueryTreeOptions(
            norm=float(self.norm),
            power=float(self.spec.power),
            on_sphere=self.spec.on_sphere,
            can_aggregate=bool(can_aggregate(self.spec, self.norm)),
            speculate=speculate,
        )
        buffers = SelectionBuffers.allocate(n_points, n_targets)
        box_buffers = QueryTreeBuffers.allocate(n_points, queries.shape[1], n_queries, n_targets)
        power_sum, radius = np.zeros((2, n_queries, n_targets))
        # Numba would recompile for each memory layout, and for read-only arrays.
        arrays = [np.require(array, None, ["C", "W"]) for array in (self.columns, queries, targets)]
        traverse_query_tree(*arrays, options, power_sum, radius, buffers, box_buffers)

        failed_rows = np.flatnonzero(radius[:, 0] == FAILED)
        if len(failed_rows):
            assert speculate, "a query failed with speculate=False, where all bounds are exact"
            power_sum[failed_rows], radius[failed_rows] = self._reduce(
                queries[failed_rows], targets[failed_rows], False
            )
        return power_sum, radius

    def __call__(self, queries: Array, excluded_weight: Array) -> Array:
        targets = self.spec.compute_target_mass(excluded_weight)
        power_sum, radius = np.empty((2, *targets.shape))
        for group in group_close_masses(self.spec, self.norm, queries.shape[1]):
            power_sum[:, group], radius[:, group] = self._reduce(queries, targets[:, group], True)
        return self.spec.compute_power_mean(power_sum, radius, excluded_weight)
