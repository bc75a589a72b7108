"""Barycenters and gradients: weighted sums of y - x over the neighbors x of each query y."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._search.reduction import split_tied_mass
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_squared_norms,
    generate_row_chunks,
    generate_slices,
    partition_spatially,
    to_dense,
)
from skdtm._utils.pairwise import SquaredDistances, rescale_to_safe_range
from skdtm._utils.parallel import Workers

_TIE_RTOL = 2e-10  # above the relative error of a squared distance
_MAX_GROUP_SIZE = 64
_TASK_QUERIES = 4096


@dataclass
class _OffsetSums:
    points: Matrix
    weights: Array
    q: float | None  # None for the barycenter

    def _generate_query_groups(
        self, queries: Array, radius: Array, rows: Array, candidates: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield compact groups of `rows`, each with the `candidates` possibly within `radius`."""
        center = queries[rows[0]]
        offsets = queries[rows] - center
        offset_norms = np.sqrt(compute_squared_norms(offsets))
        squared_distances = SquaredDistances(self.points[candidates], origin=center)(center[None])[
            0
        ]
        candidates = candidates[
            squared_distances <= (offset_norms + radius[rows]).max() ** 2 * (1 + 1e-6)
        ]
        # The sums are centered on a member of the group, so its extent must not be much larger than
        # any radius.
        if len(rows) <= _MAX_GROUP_SIZE and offset_norms.max() <= 1e4 * radius[rows].min():
            yield rows, candidates
            return
        rows = rows[np.argsort(offsets @ offsets[offset_norms.argmax()])]
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            yield from self._generate_query_groups(queries, radius, half, candidates)

    def _compute_coefficients(self, ratios: Array, mass_fractions: Array) -> Array:
        """Return the coefficient of each offset y - x, multiplied by the radius for a gradient.

        `ratios` are the squared distances divided by the squared radius.
        """
        tied_mass = (np.abs(ratios - 1) <= _TIE_RTOL) * mass_fractions
        if self.q == np.inf:
            return tied_mass / tied_mass.sum(axis=1, keepdims=True)
        neighbor_mass = split_tied_mass((ratios < 1 - _TIE_RTOL) * mass_fractions, tied_mass, 1)
        if self.q is None:
            return neighbor_mass
        ratios = np.minimum(ratios, 1)
        power_sum = np.vecdot(neighbor_mass, ratios ** (self.q / 2))[:, None]
        # A point at distance zero has no direction, and contributes nothing.
        slopes = np.power(ratios, self.q / 2 - 1, out=np.zeros_like(ratios), where=ratios > 0)
        return neighbor_mass * slopes / power_sum ** (1 - 1 / self.q)

    def __call__(self, queries: Array, radius: Array, target_weights: Array) -> Array:
        sums = np.zeros_like(queries)
        nonzero_rows = np.flatnonzero(radius > 0)
        if len(nonzero_rows) == 0:
            return sums
        all_points = np.arange(len(self.weights))
        for group, candidates in self._generate_query_groups(
            queries, radius, nonzero_rows, all_points
        ):
            # sum(c (y - x)) = sum(c) (y - center) - sum(c (x - center)).
            center = queries[group[0]]
            distances = SquaredDistances(self.points[candidates], origin=center)
            for chunk in generate_slices(len(group), (1 << 20) // len(candidates)):
                rows = group[chunk]
                ratios = distances(queries[rows]) / radius[rows, None] ** 2
                is_contributor = ratios.min(axis=0) <= 1 + 2 * _TIE_RTOL
                contributors = candidates[is_contributor]
                mass_fractions = self.weights[contributors] / target_weights[rows, None]
                coefficients = self._compute_coefficients(
                    ratios.compress(is_contributor, axis=1), mass_fractions
                )
                sums[rows] = coefficients.sum(axis=1)[:, None] * (queries[rows] - center)
                for point_chunk in generate_row_chunks(len(contributors), queries.shape[1]):
                    offsets = to_dense(self.points[contributors[point_chunk]]) - center
                    sums[rows] -= coefficients[:, point_chunk] @ offsets
        if self.q is not None:
            sums[nonzero_rows] /= radius[nonzero_rows, None]
        return sums


def _compute_radii(
    measure: EmpiricalMeasure, queries: Array, matches: Array, m: float, workers: Workers
) -> Array:
    """Return each query's distance to its last neighbor, leave-one-out where it has `matches`."""
    masses = np.array([m])
    radius = np.empty((len(queries), 1))
    if len(rows := np.flatnonzero(matches >= 0)):
        radius[rows] = measure.compute_training_dtm(masses, np.inf, workers, matches[rows])
    if len(rows := np.flatnonzero(matches < 0)):
        radius[rows] = measure.compute_dtm(queries[rows], masses, np.inf, workers)
    return radius[:, 0]


def compute_mean_offsets(
    measure: EmpiricalMeasure,
    queries: Array,
    m: float,
    q: float | None,
    workers: Workers,
    training_dtm: Array | None = None,
) -> Array:
    """Return the gradient of the Euclidean DTM, or query minus barycenter if `q` is None.

    With `training_dtm`, the leave-one-out DTM of the points, the result is leave-one-out too.
    """
    matches = np.full(len(queries), -1)
    if training_dtm is not None:
        matches = measure.match_points(queries, training_dtm[:, 0])
    is_matched = matches >= 0
    anchors = queries
    if is_matched.any():  # rounding would break the tie of the last neighbor with the radius
        anchors = np.where(is_matched[:, None], to_dense(measure.points[matches]), queries)
    radius = _compute_radii(measure, queries, matches, m, workers)

    # The excluded weight is at distance zero, so it is accumulated and then divided out.
    excluded_weights = np.minimum(measure.excluded_weights, measure.weights)[matches] * is_matched
    net_weights = m * (measure.weights.sum() - excluded_weights)
    target_weights = net_weights + excluded_weights
    points, scaled_queries, scale, is_safe = rescale_to_safe_range(measure.coordinates, anchors)
    if not is_safe:
        raise ValueError(
            "The values of X span over 120 orders of magnitude, too many for barycenters and "
            "gradients. Remove samples with sentinel values for infinity, and round tiny "
            "values to 0."
        )
    offset_sums = _OffsetSums(points, measure.weights, q)
    groups = partition_spatially(to_dense(scaled_queries), np.arange(len(queries)), _TASK_QUERIES)
    tasks = [
        (to_dense(scaled_queries[group]), radius[group] / scale, target_weights[group])
        for group in groups
    ]
    sums = np.empty_like(queries)
    sums[np.concatenate(groups)] = np.vstack(
        workers.map(_OffsetSums.__call__, offset_sums, tasks, "Means")
    )
    weight_ratios = (target_weights / net_weights)[:, None]
    if q is None:
        return sums * weight_ratios * scale + (queries - anchors)
    return sums * weight_ratios ** (1 / q)
