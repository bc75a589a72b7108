"""The merge tree of a function on a graph, and the clusters that it defines.

As the level rises, each local minimum (a *mode*) starts a component of the sublevel set. Where two
components meet, the one with the higher mode ends. Its *persistence* is the level of that edge
minus the level of its mode. Removing the edges at which the most persistent modes end leaves one
connected component around each.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from skdtm._utils.arrays import Array
from skdtm._utils.serialization import serializable


class Edges(NamedTuple):
    sources: Array
    targets: Array
    levels: Array  # at which each edge enters the sublevel set


def label_components(n_nodes: int, sources: Array, targets: Array) -> Array:
    entries = np.ones(len(sources), bool), (sources, targets)
    return connected_components(sparse.coo_array(entries, (n_nodes, n_nodes)), directed=False)[1]


def find_basins(parents: Array) -> tuple[Array, Array]:
    """Return the roots of the forest `parents`, and each node's index among them."""
    roots = parents
    while (roots != roots[roots]).any():
        roots = roots[roots]
    return np.unique(roots, return_inverse=True)


@serializable
class MergeTree(NamedTuple):
    """A spanning forest, with an entry for each node, in the order in which nodes become modes.

    The entry of a node is the edge at which its component ends. A root has an edge to itself.
    """

    nodes: Array
    sources: Array
    targets: Array
    persistences: Array  # descending; inf for a root, and 0 for a small component or a non-mode

    @property
    def n_roots(self) -> int:
        return int(np.count_nonzero(self.persistences == np.inf))

    def cut(self, n_clusters: int) -> Array:
        """Return the label of each node: the index in `nodes` of its cluster's mode.

        `n_clusters` must be between `n_roots` and the number of nodes.
        """
        n_nodes = len(self.nodes)
        components = label_components(n_nodes, self.sources[n_clusters:], self.targets[n_clusters:])
        return np.argsort(components[self.nodes[:n_clusters]])[components]


def _select_lowest_edges(edges: Edges, basins: Array, n_basins: int) -> Edges:
    """Return the lowest of the `edges` between each pair of basins, by ascending level."""
    source_basins = basins[edges.sources].astype(np.int64)
    target_basins = basins[edges.targets].astype(np.int64)
    pair_ids = np.minimum(source_basins, target_basins) * n_basins
    pair_ids += np.maximum(source_basins, target_basins)
    order = np.argsort(edges.levels, kind="stable")
    _, first_positions = np.unique(pair_ids[order], return_index=True)
    selected = order[np.sort(first_positions)]
    return Edges(edges.sources[selected], edges.targets[selected], edges.levels[selected])


def build_merge_tree(
    levels: Array, weights: Array, parents: Array, edges: Edges, min_cluster_weight: float
) -> MergeTree:
    """Merge the basins of `parents` along `edges`.

    `parents` links each node to a neighbor of lower level, or to itself at a mode. A component that
    weighs less than `min_cluster_weight` ends with no persistence, and never absorbs a larger one.
    """
    modes, basins = find_basins(parents)
    edges = _select_lowest_edges(edges, basins, len(modes))
    births = levels[modes].tolist()
    component_weights = np.bincount(basins, weights).tolist()
    representatives = list(range(len(modes)))

    def find_component(basin: int) -> int:
        while representatives[basin] != basin:
            representatives[basin] = representatives[representatives[basin]]
            basin = representatives[basin]
        return basin

    def get_merge_priority(component: int) -> tuple:
        return component_weights[component] < min_cluster_weight, births[component], component

    sources = np.arange(len(levels))
    targets = parents.copy()
    persistences = np.zeros(len(levels))
    persistences[modes] = np.inf
    # Where persistences tie at 0, small components rank first, and then the sparsest nodes.
    tie_breakers = levels - levels.max()
    for source, target, level in zip(*(array.tolist() for array in edges), strict=True):
        components = find_component(basins[source]), find_component(basins[target])
        elder, younger = sorted(components, key=get_merge_priority)
        if elder == younger:
            continue
        mode = modes[younger]
        sources[mode] = source
        targets[mode] = target
        is_large = component_weights[younger] >= min_cluster_weight
        persistences[mode] = is_large * (level - births[younger])
        tie_breakers[mode] = 1 + level - births[younger]
        representatives[younger] = elder
        component_weights[elder] += component_weights[younger]

    nodes = np.lexsort((-tie_breakers, -persistences))
    return MergeTree(nodes, sources[nodes], targets[nodes], persistences[nodes])
