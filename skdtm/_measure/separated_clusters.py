"""Clusters that gaps separate, found from a sample of a measure's points.

Link each sampled point to its nearest neighbors in the sample. A *core* is a strongly connected
component of that graph that no link leaves. Outliers link to the cores, but not the reverse, so
they join no two cores. The definition needs no distance threshold, and holds under any metric.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers

ISOLATED = -1  # the label of a point that is far from every core
# Neighbors per point, itself included, and so the minimum size of a core. Fewer split a cluster.
_N_NEIGHBORS = 9
_ISOLATION_RATIO = 2  # of the distance to a core point, to that point's longest link


def _find_kneighbors_among(
    measure: EmpiricalMeasure, point_indices: Array, queries: Array, k: int, workers: Workers
) -> tuple[Array, Array]:
    """Return the distances of the `k` nearest of `point_indices`, and their positions in it."""
    submeasure, support_indices = measure.restrict(point_indices, np.ones(len(point_indices)))
    distances, indices = submeasure.kneighbors(queries, k, workers)
    positions = np.empty(len(measure.weights), np.intp)
    positions[point_indices] = np.arange(len(point_indices))
    return distances, positions[support_indices][indices]


def _find_cores(neighbors: Array) -> tuple[Array, Array]:
    """Return the nodes in the cores of the graph `neighbors`, and the core of each, from 0."""
    n_nodes, k = neighbors.shape
    links = np.arange(n_nodes).repeat(k), neighbors.ravel()
    graph = sparse.csr_array((np.ones(neighbors.size), links), shape=(n_nodes, n_nodes))
    _, components = connected_components(graph, connection="strong")
    has_outgoing_link = (components[neighbors] != components[:, None]).any(axis=1)
    core_nodes = np.flatnonzero(~np.isin(components, components[has_outgoing_link]))
    return core_nodes, np.unique(components[core_nodes], return_inverse=True)[1]


def label_separated_clusters(
    measure: EmpiricalMeasure, sample_indices: Array, max_isolated: int, workers: Workers
) -> Array | None:
    """Return the nearest core to each point, or None if `sample_indices` has only one core.

    Up to `max_isolated` points with positive weight, the farthest, are labeled `ISOLATED`.
    """
    if len(sample_indices) < 2 * _N_NEIGHBORS:
        return None
    link_lengths, neighbors = _find_kneighbors_among(
        measure, sample_indices, measure.rows[sample_indices], _N_NEIGHBORS, workers
    )
    # A sparse graph may store too few distances within the sample.
    if np.isinf(link_lengths).any():
        return None
    core_nodes, core_labels = _find_cores(neighbors)
    if not core_labels.any():
        return None

    core_indices = sample_indices[core_nodes]
    neighbor_arrays = _find_kneighbors_among(measure, core_indices, measure.rows, 1, workers)
    distances, nearest = (array[:, 0] for array in neighbor_arrays)
    labels = core_labels[nearest]
    is_isolated = distances / _ISOLATION_RATIO > link_lengths[core_nodes[nearest], -1]
    is_isolated &= measure.weights > 0
    isolated = measure.geometric_order[is_isolated[measure.geometric_order]]
    labels[isolated[np.argsort(-distances[isolated], kind="stable")[:max_isolated]]] = ISOLATED
    labels[core_indices] = core_labels  # under some metrics a point is not its own nearest
    return labels
