"""The clusters of a measure: the persistent components of the sublevel sets of its DTM.

These components recover those of the underlying shape (Chazal, Cohen-Steiner and Mérigot, 2011).
They are computed on a neighbor graph, as in ToMATo (Chazal, Guibas, Oudot and Skraba, 2013):

1. A point's *level* is dim * log(DTM), for the intrinsic dimension dim. This is minus the log
   density, up to a constant, so its sampling noise is about 1 / sqrt(k) for k neighbors.
2. Each point has edges to its nearest few. An edge enters at the higher level of its ends, plus a
   penalty if it is longer than their neighborhoods. That detects gaps narrower than the DTM's
   scale.
3. The modes' persistences (`merge_tree`) are expressed in units of the noise.
4. The number of clusters balances a fixed significance level against the largest gap in them.

The constants were tuned on `bench_clustering_quality`.
"""

import math
from typing import NamedTuple

import numpy as np

from skdtm._measure.ivf_index import is_exact_search_fast
from skdtm._measure.kneighbors import find_training_kneighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.merge_tree import (
    Edges,
    MergeTree,
    build_merge_tree,
    find_basins,
    label_components,
)
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import sample_systematic

# Edges of a point, below and from `_HIGH_DIMENSION`. Fewer split thin shapes; more bridge gaps.
_N_EDGES = 12
_N_HIGH_DIMENSION_EDGES = 15
_HIGH_DIMENSION = 4
_MAX_DIMENSION = 10  # beyond this, the modes of one Gaussian would be significant
_GAP_PENALTY = 1.5
_PILOT_SIZE = 512  # points that estimate the dimension
# Persistences are clipped to this range: below it they are all noise, and above it all certain.
_PERSISTENCE_RANGE = 0.5, 9
_SIGNIFICANT_PERSISTENCE = 4
_SIGNIFICANCE_WEIGHT = 0.2  # against the gap
# Where an exact search is slow, the graph has this many points, or 64 sqrt(n) if that is more. The
# time is then linear in n.
_MIN_GRAPH_SIZE = 16_384


def select_graph_points(measure: EmpiricalMeasure) -> EmpiricalMeasure:
    """Return the measure to cluster: sorted, without duplicates, and subsampled if it is large."""
    if measure.points is None:
        return _merge_precomputed_duplicates(measure)
    size = max(_MIN_GRAPH_SIZE, round(math.sqrt(_MIN_GRAPH_SIZE * len(measure.weights)) / 2))
    if len(measure.weights) > size and not is_exact_search_fast(measure):
        positions, weights = sample_systematic(measure.weights[measure.order], size)
        measure, _ = measure.restrict(measure.order[positions], weights)
    return measure.sort_points()


def _merge_precomputed_duplicates(measure: EmpiricalMeasure) -> EmpiricalMeasure:
    """Move the weight of each group of points at distance 0 to its first point."""
    distances, nearest = measure.kneighbors(measure.rows)
    points = np.arange(len(measure.weights))
    parents = np.where(distances[:, 0] == 0, np.minimum(nearest[:, 0], points), points)
    first_points, groups = find_basins(parents)
    return measure.restrict(first_points, np.bincount(groups, measure.weights))[0]


def _compute_dtm(
    measure: EmpiricalMeasure, points: Array, masses: list[float], workers: Workers
) -> Array:
    """Return the DTM at `points`, in units of the norm."""
    queries = measure.rows if len(points) == len(measure.weights) else measure.rows[points]
    dtm = measure.compute_dtm(queries, np.array(masses), 2 / measure.space.degree, workers)
    return measure.space.to_norm(dtm)


def _estimate_dimension(
    measure: EmpiricalMeasure, points: Array, mass: float, workers: Workers
) -> float:
    """Return the dimension at the scale of `mass`, from the DTM's growth as the mass doubles."""
    pilot_points = points[:: len(points) // _PILOT_SIZE + 1]
    half_dtm, dtm = _compute_dtm(measure, pilot_points, [mass / 2, mass], workers).T
    is_positive = half_dtm > 0
    if not is_positive.any():
        return 1.0
    log_growth = np.log(dtm[is_positive] / half_dtm[is_positive]).mean()
    return float(np.clip(np.log(2) / max(log_growth, 1e-300), 1, _MAX_DIMENSION))


class _Graph(NamedTuple):
    """The points of `measure` that have weight, as nodes."""

    measure: EmpiricalMeasure
    points: Array  # of each node, its index in `measure`
    levels: Array
    radii: Array  # the length of each node's longest edge
    dimension: float

    def compute_penalties(self, sources: Array, targets: Array, lengths: Array) -> Array:
        radii = np.minimum(self.radii[sources], self.radii[targets]) * (1 + 1e-9)
        return _GAP_PENALTY * self.dimension * np.log(np.maximum(lengths / radii, 1))

    def make_edges(self, sources: Array, targets: Array, lengths: Array) -> Edges:
        """Return the edges of finite length."""
        is_finite = lengths < np.inf
        sources = sources[is_finite]
        targets = targets[is_finite]
        levels = np.maximum(self.levels[sources], self.levels[targets])
        levels += self.compute_penalties(sources, targets, lengths[is_finite])
        return Edges(sources, targets, levels)


def _find_parents(graph: _Graph, neighbors: Array, lengths: Array) -> Array:
    """Return each node's nearest neighbor of lower level that no gap separates, or else itself."""
    nodes = np.arange(len(neighbors))
    ranks = np.argsort(np.argsort(graph.levels, kind="stable"))
    parents = nodes.copy()
    for candidates, candidate_lengths in zip(neighbors.T[::-1], lengths.T[::-1], strict=True):
        has_no_gap = graph.compute_penalties(nodes, candidates, candidate_lengths) == 0
        parents = np.where(has_no_gap & (ranks[candidates] < ranks), candidates, parents)
    return parents


def _concatenate_edges(*edge_lists: Edges) -> Edges:
    return Edges(*map(np.concatenate, zip(*edge_lists, strict=True)))


def _find_nearest_in_other_components(
    graph: _Graph, nodes: Array, components: Array, workers: Workers
) -> Edges:
    """Return edges from each of `nodes`, among which is that to the nearest in another component.

    `components` labels every node of `graph`. Two labels differ in some bit, so one search for each
    value of each bit suffices.
    """
    edge_lists = []
    for bit in range(int(components.max()).bit_length()):
        has_bit = (components >> bit) % 2 == 1
        for is_target in has_bit, ~has_bit:
            sources = nodes[~is_target[nodes]]
            targets = np.flatnonzero(is_target)
            if len(sources) == 0:
                continue
            target_measure, _ = graph.measure.restrict(graph.points[targets], np.ones(len(targets)))
            queries = graph.measure.rows[graph.points[sources]]
            distances, nearest = target_measure.kneighbors(queries, 1, workers)
            positions = np.searchsorted(np.flatnonzero(target_measure.weights), nearest[:, 0])
            lengths = graph.measure.space.to_norm(distances[:, 0])
            edge_lists.append(graph.make_edges(sources, targets[positions], lengths))
    return _concatenate_edges(*edge_lists)


def _connect_components(graph: _Graph, parents: Array, edges: Edges, workers: Workers) -> Edges:
    """Return `edges`, with more that connect the graph as far as distances exist.

    A search from the modes finds the boundaries of the other components. A search from those finds
    the width of each gap, without a query for every node.
    """
    modes, basins = find_basins(parents)
    previous_count = len(modes) + 1
    while True:
        components = label_components(len(modes), basins[edges.sources], basins[edges.targets])
        count = components.max() + 1
        if count in (1, previous_count):
            return edges
        previous_count = count
        sources = modes
        for _ in range(2):
            if len(sources):
                bridges = _find_nearest_in_other_components(
                    graph, sources, components[basins], workers
                )
                edges = _concatenate_edges(edges, bridges)
                sources = np.unique(bridges.targets)


def build_dtm_merge_tree(
    measure: EmpiricalMeasure,
    effective_size: float,
    mass: float | None,
    min_cluster_fraction: float | None,
    workers: Workers,
) -> MergeTree:
    """Return the merge tree of a measure from `select_graph_points`, in units of the noise.

    Its nodes are the points that have weight. By default, the `mass` holds sqrt(n) samples for the
    `effective_size` n, and a cluster has half as many.
    """
    points = np.flatnonzero(measure.weights)
    weights = measure.weights[points]
    if len(points) == 1:
        root = np.zeros(1, np.intp)
        return MergeTree(root, root, root, np.array([np.inf]))
    default_mass = 1 / math.sqrt(effective_size)
    max_neighbors = measure.space.imputation.n_graph_neighbors
    mass = min(mass or default_mass, max_neighbors / effective_size)
    n_mass_neighbors = mass * effective_size

    dimension = _estimate_dimension(measure, points, mass, workers)
    n_edges = _N_EDGES if dimension < _HIGH_DIMENSION else _N_HIGH_DIMENSION_EDGES
    n_edges = min(n_edges, math.ceil(math.sqrt(effective_size)), len(points) - 1)
    queried_points = None if len(points) == len(measure.weights) else points
    distances, neighbor_points = find_training_kneighbors(measure, n_edges, workers, queried_points)
    neighbors = np.searchsorted(points, neighbor_points).clip(max=len(points) - 1)
    lengths = measure.space.to_norm(distances)
    radii = lengths.max(axis=1, where=lengths < np.inf, initial=1e-300)

    # A point that holds the whole mass has a DTM of 0. It counts as filling the space around it.
    dtm = _compute_dtm(measure, points, [mass], workers)[:, 0]
    filled_fraction = np.minimum(mass * weights.sum() / weights, 1)
    min_dtm = np.minimum(lengths[:, 0], radii) / 2 * filled_fraction ** (1 / dimension)
    levels = dimension * np.log(np.maximum(dtm, min_dtm).clip(1e-300, 1e300))
    graph = _Graph(measure, points, levels, radii, dimension)

    with np.errstate(over="ignore"):
        parents = _find_parents(graph, neighbors, lengths)
        _, basins = find_basins(parents)
        sources, columns = np.nonzero(basins[neighbors] != basins[:, None])
        edges = graph.make_edges(sources, neighbors[sources, columns], lengths[sources, columns])
        edges = _connect_components(graph, parents, edges, workers)
    min_cluster_weight = (min_cluster_fraction or default_mass / 2) * weights.sum() * (1 - 1e-9)
    tree = build_merge_tree(levels, weights, parents, edges, min_cluster_weight)

    # In few dimensions a component has few paths around a random dip, so noise persists longer.
    noise = (min(dimension, 3) / 2) ** -0.8 / math.sqrt(n_mass_neighbors)
    return tree._replace(persistences=tree.persistences / noise)


def select_n_clusters(tree: MergeTree) -> int:
    """Return the k that maximizes log(p[k] / p[k + 1]) + 0.2 * sum(log(p[i] / 4) for i <= k).

    p holds the clipped persistences. The level 4 is a soft penalty and not a cutoff, so a mode of
    over half that persistence is a cluster if a large gap follows it.
    """
    n_candidates = np.count_nonzero(tree.persistences)
    persistences = np.append(tree.persistences[:n_candidates], 0)
    log_persistences = np.log(persistences.clip(*_PERSISTENCE_RANGE))
    gaps = -np.diff(log_persistences)
    significances = np.cumsum(log_persistences[:-1] - np.log(_SIGNIFICANT_PERSISTENCE))
    objectives = gaps + _SIGNIFICANCE_WEIGHT * significances
    max_clusters = np.count_nonzero(persistences > _SIGNIFICANT_PERSISTENCE / 2)
    return max(int(np.argmax(objectives[:max_clusters])) + 1, tree.n_roots)


def list_plausible_cuts(tree: MergeTree) -> range:
    """Return the numbers of clusters from the selected one to twice that, as far as modes exist.

    A single cluster has no alternative, or a split of unimodal data could score well.
    """
    n_clusters = select_n_clusters(tree)
    if n_clusters == 1:
        return range(1, 2)
    n_modes = int(np.count_nonzero(tree.persistences))
    return range(n_clusters, min(2 * n_clusters, n_modes) + 1)
