"""Tests of the merge tree against the components of every sublevel set."""

import numpy as np
import pytest
from helpers.data import rng_strategy
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components

from skdtm._measure.merge_tree import Edges, MergeTree, build_merge_tree
from skdtm._measure.mode_seeking import list_plausible_cuts, select_n_clusters


def build_tree(levels, adjacency, min_cluster_weight=0):
    """Link each node to its lowest neighbor, and give each edge the higher level of its ends."""
    sources, targets = np.nonzero(adjacency)
    edges = Edges(sources, targets, np.maximum(levels[sources], levels[targets]))
    parents = np.where(adjacency | np.eye(len(levels), dtype=bool), levels, np.inf).argmin(axis=1)
    return build_merge_tree(levels, np.ones(len(levels)), parents, edges, min_cluster_weight)


def compute_persistence(node, levels, adjacency):
    """Return how far the level must rise until a path joins `node` to a lower node."""
    for level in np.sort(levels[levels >= levels[node]]):
        is_present = levels <= level
        components = connected_components(adjacency & is_present & is_present[:, None])[1]
        if levels[components == components[node]].min() < levels[node]:
            return level - levels[node]
    return np.inf


@given(rng_strategy)
def test_persistences_and_cuts_match_definition(rng):
    levels = rng.normal(size=20)
    adjacency = np.triu(rng.random((20, 20)) < 0.12, 1)
    adjacency |= adjacency.T
    tree = build_tree(levels, adjacency)
    expected = [compute_persistence(node, levels, adjacency) for node in tree.nodes]
    assert_allclose(tree.persistences, expected)
    assert_allclose(tree.persistences, sorted(expected, reverse=True))
    for n_clusters in range(tree.n_roots, 21, 3):
        labels = tree.cut(n_clusters)
        assert_array_equal(labels[tree.nodes[:n_clusters]], range(n_clusters))
        assert connected_components(adjacency & (labels == labels[:, None]))[0] == n_clusters


def test_small_component_has_no_persistence():
    levels = np.array([3.0, 2, 3, 9, 7, 8, 5, 4, 6])
    path = np.eye(9, k=1, dtype=bool) | np.eye(9, k=-1, dtype=bool)
    assert_allclose(build_tree(levels, path).persistences[:3], [np.inf, 5, 1])
    assert_allclose(build_tree(levels, path, 3).persistences[:3], [np.inf, 5, 0])


@pytest.mark.parametrize(
    ("persistences", "expected"),
    [
        ([], range(1, 2)),
        ([2.5, 2, 1.5, 1], range(1, 2)),
        ([50, 4.5, 1.9, 1.9, 0.2], range(3, 7)),
        ([50, 12, 1.5, 1], range(3, 6)),
        ([900, 10, 9, 1], range(4, 6)),
        ([9, 2.6, 2.2, 1.8, 1.2, 0.8], range(2, 5)),
    ],
)
def test_selected_cut_separates_significant_modes_from_noise(persistences, expected):
    nodes = np.arange(len(persistences) + 1)
    tree = MergeTree(nodes, nodes, nodes, np.array([np.inf, *persistences]))
    assert select_n_clusters(tree) == expected.start
    assert list_plausible_cuts(tree) == expected
