"""Inverted-file (IVF) index: each query is compared only with the points of one inverted list.

An inverted list holds the points nearest to one centroid. A training point near the boundary of its
Voronoi cell misses some neighbors, and new queries miss as many. `approximate_neighbors` checks the
results.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skdtm._measure.kneighbors import find_training_kneighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.subsampling import MAX_EXACT_PAIRS
from skdtm._search.scan import can_scan, scan_kneighbors
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_max_abs,
    compute_power_of_two_scale,
    generate_slices,
    group_indices_by_label,
    to_dense,
)
from skdtm._utils.parallel import SERIAL, Workers, run_chunks
from skdtm._utils.serialization import serializable

# Under a norm, the search stays exact up to this many features, where a tree is fast at any size,
# or up to this product of the pairs and the features, which takes about a second.
_MAX_EXACT_FEATURES = 5
_MAX_EXACT_OPERATIONS = 2e9
_POINTS_PER_LIST = 512  # list size in a very large data set. Larger is more accurate, and slower.
_MAX_COARSE_CENTROIDS = 256
# Maximum size of a list relative to the mean. Few lists reach it in low dimension.
_MAX_LIST_SIZE_RATIO = 3
_SHARDS_PER_TASK = 16
_SHARDS_PER_BATCH = 512  # a batch's results are held twice until copied to the output


def _find_kneighbors_among(
    measure: EmpiricalMeasure, point_indices: Array, X: Matrix | None, k: int, workers: Workers
) -> tuple[Array, Array]:
    """Return the distances of the `k` nearest of `point_indices`, and their positions in it.

    With `X=None`, the queries are those points, and none is its own neighbor.
    """
    queries = None if X is None else measure.transform(X)
    index = measure.index if queries is None else measure.select_index(queries)
    if index is not None and can_scan(index, queries):
        norms, positions = scan_kneighbors(index, point_indices, queries, k)
        return measure.space.from_norm(norms), positions
    submeasure, _ = measure.restrict(point_indices, np.ones(len(point_indices)))
    if X is None:
        return find_training_kneighbors(submeasure, k, workers)
    return submeasure.kneighbors(X, k, workers)


def _find_nearest_among(
    measure: EmpiricalMeasure, point_indices: Array, X: Matrix, workers: Workers
) -> Array:
    """Return, for each row of `X`, the position in `point_indices` of its nearest point."""
    return _find_kneighbors_among(measure, point_indices, X, 1, workers)[1][:, 0]


def _assign_lists(
    measure: EmpiricalMeasure,
    centroids: Array,
    coarse_centroids: Array,
    X: Matrix,
    workers: Workers,
) -> Array:
    """Return the position in `centroids` of the centroid nearest to each row of `X`.

    With `coarse_centroids`, only the centroids assigned to the row's nearest coarse centroid are
    searched, which keeps the time linear.
    """
    if len(coarse_centroids) == 0:
        return _find_nearest_among(measure, centroids, X, workers)
    centroid_labels = _find_nearest_among(
        measure, coarse_centroids, measure.rows[centroids], SERIAL
    )
    nonempty, centroid_labels = np.unique(centroid_labels, return_inverse=True)
    coarse_centroids = coarse_centroids[nonempty]
    row_labels = _find_nearest_among(measure, coarse_centroids, X, workers)
    list_labels = np.empty(X.shape[0], np.intp)
    used_labels = np.unique(row_labels)
    for rows, candidates in zip(
        group_indices_by_label(row_labels, used_labels),
        group_indices_by_label(centroid_labels, used_labels),
        strict=True,
    ):
        list_labels[rows] = candidates[
            _find_nearest_among(measure, centroids[candidates], X[rows], SERIAL)
        ]
    return list_labels


def is_exact_search_fast(measure: EmpiricalMeasure) -> bool:
    """Return whether to search exactly. The shape decides, not a cost estimate."""
    if measure.index is None:
        return False
    n_points, n_features = measure.coordinates.shape
    return n_features <= _MAX_EXACT_FEATURES or n_points**2 * n_features <= _MAX_EXACT_OPERATIONS


def _replace_nan(X: Matrix) -> Matrix:
    return X if sparse.issparse(X) else np.nan_to_num(X)


def _draw_direction(measure: EmpiricalMeasure, point_indices: Array) -> Array:
    """Return a random combination of the points, scaled so that no projection on it overflows."""
    rows = _replace_nan(measure.rows[point_indices])
    coefficients = np.random.default_rng(0).standard_normal(len(point_indices))
    direction = (coefficients - coefficients.mean()) @ (
        rows / compute_power_of_two_scale(compute_max_abs(rows))
    )
    return (
        direction
        / compute_power_of_two_scale(np.abs(direction).max())
        / compute_power_of_two_scale(8 * len(direction))
    )


def _project_rows(X: Matrix, direction: Array) -> Array:
    if sparse.issparse(X):
        return X @ direction
    return np.einsum("ij,j->i", _replace_nan(to_dense(X)), direction)  # independent of the batch


def _search_shards(
    context: tuple[EmpiricalMeasure, int], jobs: list[tuple[Array, Matrix | None]]
) -> list[tuple[Array, Array]]:
    measure, k = context
    results = []
    for members, queries in jobs:
        distances, positions = _find_kneighbors_among(measure, members, queries, k, SERIAL)
        results.append((distances, members.take(positions)))
    return results


@serializable
class IVFIndex(NamedTuple):
    """Inverted lists of point indices. With no `centroids`, the search is exact."""

    centroids: Array
    members: list[Array]
    coarse_centroids: Array  # top level of the assignment, if there are very many centroids
    # In high dimension one centroid can be nearest to most points. Its list is then sorted by the
    # projection on `direction`, and split into shards.
    direction: Array
    max_shard_size: int

    @classmethod
    def build(cls, measure: EmpiricalMeasure, k: int, workers: Workers) -> IVFIndex:
        """Build lists of more than `k` points, invariant to the order of samples and features."""
        n_points = len(measure.weights)
        # As `n_points` grows, the lists shrink gradually from the whole data set, and then their
        # number grows in proportion.
        n_lists_for_speed = n_points * n_points / MAX_EXACT_PAIRS
        max_lists = max(math.sqrt(n_points), n_points / _POINTS_PER_LIST)
        n_lists = int(min(n_lists_for_speed, max_lists, n_points / (k + 1)))
        if n_lists < 2 or measure.points is None or is_exact_search_fast(measure):
            return EMPTY_IVF_INDEX

        # The centroids are evenly spaced in `geometric_order`.
        order = measure.geometric_order
        centroids = order[((np.arange(n_lists) + 0.5) * (n_points / n_lists)).astype(np.intp)]
        coarse_centroids = centroids[:0]
        if n_lists > math.sqrt(n_points):
            coarse_centroids = centroids[:: n_lists // _MAX_COARSE_CENTROIDS + 1]
        list_labels = _assign_lists(measure, centroids, coarse_centroids, measure.points, workers)

        # Reassign the points of lists that are too small to supply `k` neighbors.
        is_large = np.bincount(list_labels, minlength=n_lists) > k
        reassigned = np.flatnonzero(~is_large[list_labels])
        centroids = centroids[is_large]
        list_labels = is_large.cumsum()[list_labels] - 1
        if len(reassigned):
            list_labels[reassigned] = _assign_lists(
                measure, centroids, coarse_centroids, measure.points[reassigned], workers
            )

        # Sort the oversized lists, which are split into shards.
        max_shard_size = _MAX_LIST_SIZE_RATIO * n_points // n_lists
        members = [
            order[positions]
            for positions in group_indices_by_label(list_labels[order], np.arange(len(centroids)))
        ]
        direction = _draw_direction(measure, max(members, key=len))
        for list_index, point_indices in enumerate(members):
            if len(point_indices) > max_shard_size:
                projections = _project_rows(measure.points[point_indices], direction)
                members[list_index] = point_indices[np.argsort(projections, kind="stable")]
        return cls(centroids, members, coarse_centroids, direction, max_shard_size)

    def reindex_points(self, new_indices: Array) -> IVFIndex:
        """Return the index for a measure in which point `i` has the index `new_indices[i]`."""
        members = [new_indices[point_indices] for point_indices in self.members]
        return self._replace(
            centroids=new_indices[self.centroids],
            members=members,
            coarse_centroids=new_indices[self.coarse_centroids],
        )

    def _split_into_shards(self, list_index: int) -> list[Array]:
        point_indices = self.members[list_index]
        if len(point_indices) <= self.max_shard_size:
            return [point_indices]
        return np.array_split(point_indices, math.ceil(len(point_indices) / self.max_shard_size))

    def _assign_queries(
        self, measure: EmpiricalMeasure, X: Matrix, workers: Workers
    ) -> Iterator[tuple[Array, Array]]:
        """Yield groups of row indices of `X`, each with the shard that it is compared with."""
        list_labels = _assign_lists(measure, self.centroids, self.coarse_centroids, X, workers)
        used_labels = np.unique(list_labels)
        for list_index, rows in zip(
            used_labels, group_indices_by_label(list_labels, used_labels), strict=True
        ):
            shards = self._split_into_shards(list_index)
            shard_labels = np.zeros(len(rows), np.intp)
            if len(shards) > 1:
                first_points = np.array([shard[0] for shard in shards[1:]])
                lower_bounds = _project_rows(measure.rows[first_points], self.direction)
                shard_labels = np.searchsorted(
                    lower_bounds, _project_rows(X[rows], self.direction), side="right"
                )
            for shard_index in set(shard_labels.tolist()):
                yield rows[shard_labels == shard_index], shards[shard_index]

    def kneighbors(
        self, measure: EmpiricalMeasure, X: Matrix | None, k: int, workers: Workers = SERIAL
    ) -> tuple[Array, Array]:
        """Approximate `EmpiricalMeasure.kneighbors`, or `find_training_kneighbors` for `X=None`."""
        if len(self.centroids) == 0:
            return (
                find_training_kneighbors(measure, k, workers)
                if X is None
                else measure.kneighbors(X, k, workers)
            )

        # A job is a shard and its queries. `output_rows` holds each job's rows in the result.
        output_rows = []
        jobs: list[tuple[Array, Matrix | None]] = []
        if X is None:
            for list_index in range(len(self.members)):
                for shard in self._split_into_shards(list_index):
                    output_rows.append(shard)
                    jobs.append((shard, None))
        else:
            for query_rows, shard in self._assign_queries(measure, X, workers):
                output_rows.append(query_rows)
                jobs.append((shard, X[query_rows]))

        shape = sum(map(len, output_rows)), k
        distances = np.empty(shape)
        indices = np.empty(shape, sparse.get_index_dtype(maxval=len(measure.weights)))

        def store_neighbors(task_rows: list[Array], results: list[tuple[Array, Array]]) -> None:
            for rows, neighbors in zip(task_rows, results, strict=True):
                distances[rows], indices[rows] = neighbors

        # Each batch would send `measure` to remote workers again, in quadratic time overall.
        batch_size = _SHARDS_PER_BATCH if workers.shares_memory else len(jobs)
        for batch in generate_slices(len(jobs), batch_size):
            chunks = list(generate_slices(batch.stop - batch.start, _SHARDS_PER_TASK))
            tasks = [(jobs[batch][chunk],) for chunk in chunks]
            results = workers.map(_search_shards, (measure, k), tasks, "Neighbors")
            task_rows = [output_rows[batch][chunk] for chunk in chunks]
            run_chunks(lambda pair: store_neighbors(*pair), zip(task_rows, results, strict=True))
        return distances, indices


EMPTY_IVF_INDEX = IVFIndex(np.empty(0, np.intp), [], np.empty(0, np.intp), np.empty(0), 0)
