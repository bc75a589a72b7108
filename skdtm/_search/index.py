"""An index of weighted points under a norm, which dispatches queries to a search algorithm."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, spatial

from skdtm._search.brute_force import (
    BlockSearch,
    EuclideanBlockSearch,
    NormDistances,
    compute_product_chunk_size,
)
from skdtm._search.cost_model import (
    MAX_TREE_FEATURES,
    compute_task_size,
    estimate_algorithm_costs,
    select_algorithm,
)
from skdtm._search.kd_tree import KDTree, KDTreeSearch, SciPyTreeSearch
from skdtm._search.query_tree import QueryTreeSearch
from skdtm._search.reduction import (
    KNEIGHBORS_POWER,
    MassSpec,
    NormalizedWeights,
    compute_initial_k,
    compute_squared_arcs,
)
from skdtm._search.self_join import SelfJoinSearch, is_self_join_faster
from skdtm._search.tiled import TASK_QUERIES, TiledSearch, TileIndex
from skdtm._utils.arrays import (
    Array,
    Matrix,
    generate_slices,
    partition_spatially,
    take_matrix_rows,
    to_dense,
)
from skdtm._utils.pairwise import (
    SquaredDistances,
    can_square_safely,
    compute_safe_scale,
    rescale_to_safe_range,
)
from skdtm._utils.parallel import Workers, run_chunks, verbosity_context

_BLAS_FEATURES = 64  # above this, the matrix product dominates and may use BLAS threads


class RowTasks:
    """One task per group of row indices. `arrays` are sliced lazily, as each task is dispatched."""

    def __init__(self, groups: list, *arrays: Matrix) -> None:
        self.groups = groups
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[tuple]:
        return (
            tuple(take_matrix_rows(array, group) for array in self.arrays) for group in self.groups
        )

    def merge_results(self, results: list[Array]) -> Array:
        """Merge the per-task `results` into one array, in the original row order."""
        if len(results) == 1 and isinstance(self.groups[0], slice):
            return results[0]
        values = np.empty((self.arrays[0].shape[0], results[0].shape[1]), results[0].dtype)
        run_chunks(lambda pair: values.__setitem__(*pair), zip(self.groups, results, strict=True))
        return values


def call_search(search: Callable[..., Array], *arguments: Array) -> Array:
    return search(*arguments)


def _call_kneighbors(shared: tuple[Any, int], queries: Matrix) -> tuple[Array, Array]:
    search, k = shared
    return search.kneighbors(queries, k)


class _ScaledInputs(NamedTuple):
    points: Matrix
    queries: Matrix
    scale: float  # the divisor applied to both
    can_square: bool


class _SearchPlan(NamedTuple):
    search: Any
    queries: Matrix  # scaled and converted for `search`
    groups: list  # the query indices of each task
    scale: float
    is_squared: bool  # whether `search` returns squared distances

    def to_distances(self, values: Array) -> Array:
        """Convert the `values` returned by `search` to distances, in place."""
        if self.is_squared:
            np.sqrt(values, out=values)
        values *= self.scale
        return values


class NeighborIndex:
    """Exact neighbor search. Each algorithm's data structure is built on first use and cached.

    With `on_sphere=True` the points are unit vectors, and distances are arc lengths.
    """

    def __init__(
        self, points: Matrix, weights: Array, norm: float, on_sphere: bool = False
    ) -> None:
        self.points = points
        self.weights = NormalizedWeights.from_weights(weights)
        self.norm = norm
        self.on_sphere = on_sphere
        self.is_blas_bound = points.shape[1] > _BLAS_FEATURES
        self.scale = compute_safe_scale(points)
        self.scaled_points = points if self.scale == 1 else points / self.scale
        self.is_in_safe_range = can_square_safely(points, self.scale)

    @cached_property
    def _kd_tree(self) -> KDTree:
        return KDTree.build(self.scaled_points)

    @cached_property
    def _scipy_tree(self) -> spatial.KDTree:
        return spatial.KDTree(self.scaled_points, leafsize=16, balanced_tree=False)

    @cached_property
    def _tile_index(self) -> TileIndex:
        return TileIndex.build(self.scaled_points)

    @cached_property
    def _squared_distances(self) -> SquaredDistances:
        return SquaredDistances(self.scaled_points)

    @cached_property
    def _shuffled_columns(self) -> Array:
        order = np.random.default_rng(0).permutation(
            np.arange(len(self.scaled_points), dtype=np.uint32)
        )
        columns = np.empty((self.scaled_points.shape[1] + 1, len(order)))
        for row, column in zip(columns, (*self.scaled_points.T, self.weights.values), strict=True):
            row[:] = column[order]
        return columns

    def _scale_inputs(self, queries: Matrix) -> _ScaledInputs:
        """Rescale the points and `queries`, if possible, so that squares stay in float64 range."""
        if queries is self.points:
            is_in_range = self.is_in_safe_range
            if is_in_range:
                queries = self.scaled_points
        else:
            if sparse.issparse(self.points):
                queries = sparse.csr_array(queries)
            elif self.points.shape[1] <= MAX_TREE_FEATURES:
                queries = to_dense(queries)
            is_in_range = self.is_in_safe_range and can_square_safely(queries, self.scale)
            if is_in_range and self.scale != 1:
                queries = queries / self.scale

        # On the sphere, rescaling cannot recover a square that underflows.
        if is_in_range or self.on_sphere:
            return _ScaledInputs(self.scaled_points, queries, self.scale, can_square=True)
        points, queries, scale, _ = rescale_to_safe_range(self.points, queries)
        return _ScaledInputs(points, queries, scale, can_square=False)

    def _make_plan(
        self, queries: Matrix, masses: Array, power: float, allow_kneighbors: bool = True
    ) -> _SearchPlan:
        points, queries, scale, can_square = self._scale_inputs(queries)
        n_queries = queries.shape[0]
        is_squared = can_square and self.norm == 2
        if is_squared:
            power /= 2
        spec = MassSpec(self.weights, masses, power, self.on_sphere)

        costs = estimate_algorithm_costs(points, queries, spec, self.norm if can_square else None)
        if not allow_kneighbors:
            costs.pop("kd_tree", None)
            costs.pop("scipy_tree", None)
            costs.pop("tiled", None)
        algorithm = select_algorithm(costs)
        task_size = compute_task_size(n_queries, costs[algorithm])

        search: Any
        groups: list = list(generate_slices(n_queries, task_size))
        if algorithm == "kd_tree":
            search = KDTreeSearch(self._kd_tree, self.norm, spec)
            if n_queries > 64:  # nearby queries have similar radii and visit the same nodes
                query_kd_tree = self._kd_tree if queries is points else KDTree.build(queries)
                groups = [query_kd_tree.order[group] for group in groups]
        elif algorithm == "scipy_tree":
            search = SciPyTreeSearch(self._scipy_tree, self.norm, spec)
        elif algorithm == "tiled":
            search = TiledSearch(self._tile_index, spec)
            groups = self._tile_index.partition_queries(queries, min(TASK_QUERIES, 16 * task_size))
        elif algorithm == "query_tree":
            search = QueryTreeSearch(self._shuffled_columns, self.norm, spec)
            # Every task starts from all points, so it needs enough queries to amortize that.
            min_task_size = len(points) // 256
            rows = np.arange(n_queries, dtype=np.uint32)
            groups = partition_spatially(queries, rows, max(task_size, min_task_size))
        elif is_squared:
            search = EuclideanBlockSearch(
                self._squared_distances, spec, compiled=algorithm == "brute_force_jit"
            )
            min_task_size = min(compute_product_chunk_size(points), n_queries // 4)
            groups = list(generate_slices(n_queries, max(task_size, min_task_size)))
        else:
            distances = NormDistances(points, self.norm)
            search = BlockSearch(distances, spec, compiled=algorithm == "brute_force_jit")
        return _SearchPlan(search, queries, groups, scale, is_squared)

    def _run_tasks(
        self, function: Callable, shared: Any, tasks: RowTasks, workers: Workers
    ) -> list:
        # For one query, limiting the BLAS threads would take as long as the search.
        blas_bound = self.is_blas_bound or tasks.arrays[0].shape[0] == 1
        return workers.map(function, shared, tasks, "DTM", blas_bound=blas_bound)

    def _apply_self_join(self, plan: _SearchPlan, k: int, workers: Workers) -> _SearchPlan:
        """Return a faster `plan` with the same results, if its queries are the points."""
        points = self.scaled_points
        if not isinstance(plan.search, TiledSearch) or not workers.shares_memory:
            return plan
        if not np.array_equal(plan.queries, points) or not is_self_join_faster(
            plan.search.tiles, k
        ):
            return plan
        search = SelfJoinSearch.build(plan.search, k, workers, self.is_blas_bound)
        return plan._replace(search=search, queries=np.arange(len(points)))

    def _execute_plan(self, plan: _SearchPlan, excluded_weight: Array, workers: Workers) -> Array:
        tasks = RowTasks(plan.groups, plan.queries, excluded_weight)
        results = self._run_tasks(call_search, plan.search, tasks, workers)
        return plan.to_distances(tasks.merge_results(results))

    def compute_power_means(
        self, queries: Matrix, excluded_weight: Array, masses: Array, power: float, workers: Workers
    ) -> Array:
        """Return the DTM for ascending `masses`, without `excluded_weight` at distance 0."""
        with verbosity_context(workers.verbose):  # building a tree may trigger compilation
            plan = self._make_plan(queries, masses, power)
        if isinstance(plan.search, TiledSearch):
            spec = plan.search.spec
            k = compute_initial_k(spec.compute_target_mass(excluded_weight), spec)
            plan = self._apply_self_join(plan, math.ceil(k), workers)
        values = self._execute_plan(plan, excluded_weight, workers)
        incomplete_rows = np.flatnonzero(np.isnan(values[:, -1]))  # see `KNeighborsSearch`
        if len(incomplete_rows):
            plan = self._make_plan(queries[incomplete_rows], masses, power, allow_kneighbors=False)
            values[incomplete_rows] = self._execute_plan(
                plan, excluded_weight[incomplete_rows], workers
            )
        return values

    def kneighbors(self, queries: Matrix, k: int, workers: Workers) -> tuple[Array, Array]:
        """Return the distances and indices of the `k` nearest points, ignoring their weights."""
        masses = np.array([k / len(self.weights.values)])
        with verbosity_context(workers.verbose):
            plan = self._make_plan(queries, masses, KNEIGHBORS_POWER)
        plan = self._apply_self_join(plan, k, workers)
        tasks = RowTasks(plan.groups, plan.queries)
        results = self._run_tasks(_call_kneighbors, (plan.search, k), tasks, workers)
        values = tasks.merge_results([values for values, _ in results])
        indices = tasks.merge_results([indices for _, indices in results])
        if self.on_sphere:
            values = compute_squared_arcs(values)
        return plan.to_distances(values), indices
