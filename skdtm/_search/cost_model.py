"""Selection of a search algorithm, from estimates of its run time in nanoseconds.

The speedup of the k-d tree and the query tree depends on the intrinsic dimension of the data, not
on the number of features. The sorted distances of a few pilot queries reveal it.
`bench_search_algorithms` validates the constants.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skdtm._search.query_tree import LEAF_QUERIES, can_aggregate, group_close_masses
from skdtm._search.reduction import KNEIGHBORS_POWER, MassSpec
from skdtm._search.tiled import TILE_POINTS
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.pairwise import SquaredDistances

# Above this, even well-separated clusters barely amortize the passes that find them.
MAX_TREE_FEATURES = 128
# Above this, the tiled search answers k-NN queries faster, even at low intrinsic dimension.
_MAX_KNEIGHBORS_TREE_FEATURES = 32
# Up to this, a k-d tree serves k-NN queries so well that only many justify building the tiles.
_MAX_FAST_TREE_FEATURES = 16
_MAX_TILED_FEATURES = 1 << 14  # above this, the float32 margin leaves too many pairs to refine
_N_PILOT_QUERIES = 11
_LEAF_NEIGHBORHOOD_SIZE = 128  # the number of points within the width of a k-d tree leaf
_VISITED_FRACTION = 0.4  # the fraction of the points in range of its leaves that a k-d tree visits
_MAX_PILOT_POINTS = 1 << 14
_JIT_OVERHEAD_NS = 1e8  # the time that compiled code must save to justify importing Numba
_TASK_DURATION_NS = 2e8  # short enough for Ctrl-C and the progress bar


def _compute_sorted_distances(points: Array, pilot_queries: Array) -> Array:
    return np.sqrt(np.sort(SquaredDistances(points)(pilot_queries)))


class CandidateCounts(NamedTuple):
    """The mean number of points that each algorithm examines for a query."""

    kd_tree: float  # visited by the k-d tree
    tiled: float  # in the visited tiles
    undecided: float  # between the lower and upper bounds of the query's box
    in_box_range: float  # below the upper bound of the query's box


def _estimate_candidate_counts(points: Array, queries: Array, k: int) -> CandidateCounts:
    # Large inputs are subsampled with a stride, so each sampled point represents `step` points.
    step = len(points) // _MAX_PILOT_POINTS + 1
    query_step = len(queries) // _MAX_PILOT_POINTS + 1
    subsample = points[::step]

    # Multiples of the golden ratio avoid aliasing with the rows of a grid.
    positions = np.arange(1, _N_PILOT_QUERIES + 1) * 0.618034 % 1 * len(queries)
    pilot_queries = queries[positions.astype(int)]
    squared_distances = SquaredDistances(subsample)(pilot_queries)
    point_distances = np.sqrt(np.sort(squared_distances))

    # The width of a query box depends on the density of the queries. That of a leaf or a tile
    # depends on the density of the points, around the nearest neighbor of the pilot query.
    query_distances = point_distances
    local_distances = point_distances
    if queries is not points:
        query_distances = _compute_sorted_distances(queries[::query_step], pilot_queries)
        local_distances = _compute_sorted_distances(
            subsample, subsample[squared_distances.argmin(axis=1)]
        )

    # The bounding box of queries is wider than their ball, especially with correlated features.
    box_inflation = 1.5 * max(1, points.shape[1] / 16) ** 0.25
    counts = []
    for distances, query_row, local_row in zip(
        point_distances, query_distances, local_distances, strict=True
    ):
        radius = distances.take(k // step, mode="clip")
        leaf_width = local_row.take(_LEAF_NEIGHBORHOOD_SIZE // step + 1, mode="clip")
        tile_width = local_row.take(TILE_POINTS // step + 1, mode="clip")
        box_width = box_inflation * query_row.take(LEAF_QUERIES // query_step + 1, mode="clip")
        radii = [radius + leaf_width, radius + tile_width, radius + box_width, radius - box_width]
        n_in_leaf_range, n_in_tile_range, n_outer, n_inner = np.searchsorted(
            distances, radii, side="right"
        )
        candidate_counts = CandidateCounts(
            kd_tree=_VISITED_FRACTION * n_in_leaf_range * step + k,
            tiled=min(len(points), n_in_tile_range * step + TILE_POINTS),
            undecided=(n_outer - n_inner) * step,
            in_box_range=n_outer * step,
        )
        counts.append(candidate_counts)
    return CandidateCounts(*np.mean(counts, axis=0))


def _estimate_selection_cost(n_masses: int) -> float:
    """Return the cost per distance of the compiled weighted selection."""
    return min(1.1 * n_masses, 1.5 + 0.15 * n_masses)


def estimate_brute_force_costs(
    spec: MassSpec, n_queries: int, distance_cost: float
) -> dict[str, float]:
    """Return the times of compiled and NumPy brute force, at `distance_cost` per distance."""
    n = len(spec.weights.values)
    k = float(spec.neighbor_counts[-1])
    n_masses = len(spec.masses)
    selection_cost = 1500 * n_masses + n * _estimate_selection_cost(n_masses)
    sorting_cost = 5 * n + 40 * k
    if spec.power == KNEIGHBORS_POWER:
        selection_cost = sorting_cost = 2.5 * n + 15 * k
    elif spec.weights.repeat_indices is not None:
        sorting_cost = (2 * n + 5 * k) / spec.weights.min_value
    return {
        "brute_force_jit": n_queries * (selection_cost + n * distance_cost) + _JIT_OVERHEAD_NS,
        "brute_force": n_queries * (sorting_cost + n * distance_cost),
    }


def _estimate_jit_overhead(n_points: int, n_queries: int) -> float:
    """Return the cost of importing Numba that is charged to `n_queries` queries.

    A large index amortizes it even for a few queries, since more are likely to follow.
    """
    return _JIT_OVERHEAD_NS * n_queries / max(n_points, n_queries)


def _estimate_kd_tree_cost(
    shape: tuple[int, int], n_queries: int, spec: MassSpec, n_visited: float
) -> float:
    n, d = shape
    k = int(spec.neighbor_counts[-1])
    ranking_cost = k * (20 + 0.15 * k)
    if not spec.weights.is_uniform:
        ranking_cost += 31 * k
    return n_queries * (200 + ranking_cost + (1.2 + 0.8 * d) * n_visited) + _estimate_jit_overhead(
        n, n_queries
    )


def _estimate_scipy_tree_cost(d: int, n_queries: int, spec: MassSpec) -> float:
    k = int(spec.neighbor_counts[-1])
    return n_queries * (600 + 80 * k + 8 * (k + 8) * 2.0**d)


def _estimate_tiled_cost(
    shape: tuple[int, int], n_queries: int, spec: MassSpec, n_visited: float
) -> float:
    """Return the time of the tiled search, assuming that the PCA bounds prune nothing.

    Their effect is unknown until the projections are computed.
    """
    n, d = shape
    k = int(spec.neighbor_counts[-1])
    n_refined = k * (2 + math.log(1 + n_visited / (TILE_POINTS + k)))
    refine_cost = n_refined * (60 + 0.3 * d + 0.3 * k)
    filter_cost = n_visited * (0.2 + 0.02 * d) + n * 0.02
    query_cost = 2000 + 10 * d + refine_cost + filter_cost
    # Few queries do not amortize the per-tile calls. Reading the points is omitted, because it
    # costs brute force the same.
    call_cost = n * 10
    build_cost: float = (n + 40_000) * (300 + 2 * d)
    if d > _MAX_FAST_TREE_FEATURES or spec.power != KNEIGHBORS_POWER:
        build_cost *= n_queries / max(n, n_queries)
    return n_queries * query_cost + call_cost + build_cost + _estimate_jit_overhead(n, n_queries)


def _estimate_query_tree_cost(
    shape: tuple[int, int],
    n_queries: int,
    spec: MassSpec,
    norm: float,
    candidate_counts: CandidateCounts,
) -> float:
    n, d = shape
    k = int(spec.neighbor_counts[-1])
    query_cost = 0.0
    for group in group_close_masses(spec, norm, d):
        counts = spec.neighbor_counts[group]
        if can_aggregate(spec, norm):
            n_candidates = candidate_counts.undecided * (counts[-1] / k) ** 0.5 + np.ptp(counts)
        else:
            n_candidates = candidate_counts.in_box_range + k
        n_candidates = min(n, n_candidates)
        query_cost += (
            3000
            + 1000 * len(counts)
            + n_candidates * (_estimate_selection_cost(len(counts)) + 0.15 * d)
        )
        query_cost += min(n_candidates, n - n_candidates) * (0.5 + 0.15 * d)
    return n_queries * query_cost + n * d * 50 + _JIT_OVERHEAD_NS


def estimate_algorithm_costs(
    points: Matrix, queries: Matrix, spec: MassSpec, norm: float | None
) -> dict[str, float]:
    """Return the estimated time in nanoseconds of each applicable algorithm."""
    n, d = shape = points.shape
    n_queries = queries.shape[0]
    k = int(spec.neighbor_counts[-1])
    costs = estimate_brute_force_costs(
        spec, n_queries, 0.3 + 0.04 * d if norm == 2 else 2 + 0.7 * d
    )
    if norm not in (1, 2, np.inf) or sparse.issparse(points):
        return costs
    can_use_tiles = norm == 2 and d <= _MAX_TILED_FEATURES and n > TILE_POINTS
    if can_use_tiles:
        costs["tiled"] = _estimate_tiled_cost(shape, n_queries, spec, n)
    if d > MAX_TREE_FEATURES or (
        can_use_tiles and spec.power == KNEIGHBORS_POWER and d > _MAX_KNEIGHBORS_TREE_FEATURES
    ):
        return costs

    costs["kd_tree"] = _estimate_kd_tree_cost(shape, n_queries, spec, min(n, (k + 25) * 2.0**d))
    # With Numba loaded, the compiled algorithms are faster, so this only replaces brute force.
    if costs["brute_force"] == min(costs.values()):
        costs["scipy_tree"] = _estimate_scipy_tree_cost(d, n_queries, spec)
    # Too small to justify pilot queries.
    if min(costs.values()) < _JIT_OVERHEAD_NS / 4 or n_queries < 32:
        return costs
    # They would only confirm a k-d tree that wins already, and cost as much as this many queries.
    is_kd_tree_fastest = costs["kd_tree"] == min(costs.values())
    if is_kd_tree_fastest and spec.power == KNEIGHBORS_POWER and n_queries < 1024:
        return costs
    candidate_counts = _estimate_candidate_counts(points, queries, k)
    costs["kd_tree"] = _estimate_kd_tree_cost(shape, n_queries, spec, candidate_counts.kd_tree)
    if can_use_tiles:
        costs["tiled"] = _estimate_tiled_cost(shape, n_queries, spec, candidate_counts.tiled)
    if spec.power != KNEIGHBORS_POWER:
        costs["query_tree"] = _estimate_query_tree_cost(
            shape, n_queries, spec, norm, candidate_counts
        )
    return costs


def select_algorithm(costs: dict[str, float]) -> str:
    """Return the algorithm with the lowest of `costs`, or "brute_force" if JIT is disabled.

    Algorithms differ in round-off, so the choice must depend only on the inputs of the job.
    """
    algorithm = min(costs, key=costs.__getitem__)
    if algorithm in ("brute_force", "scipy_tree"):
        return algorithm
    from skdtm._utils.jit import can_compile

    return algorithm if can_compile() else "brute_force"


def compute_task_size(n_queries: int, cost: float) -> int:
    n_tasks = max(cost / _TASK_DURATION_NS, min(8, cost / 4e7), 1)
    return math.ceil(n_queries / 2 ** math.ceil(math.log2(n_tasks)))
