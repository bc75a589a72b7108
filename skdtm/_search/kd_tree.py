"""k-d tree search, for small k. Large jobs use `kd_tree_jit`, and small ones SciPy's tree."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import spatial

from skdtm._search.incremental import query_until_covered
from skdtm._search.reduction import KEY_OFFSET, KNeighborsSearch, MassSpec, compute_key_mask
from skdtm._utils.arrays import Array, generate_slices
from skdtm._utils.parallel import run_chunks

_CHUNK_QUERIES = 256  # minimum per chunk; threads share a job too short for several tasks


class KDTree(NamedTuple):
    order: Array
    columns: Array
    children: Array
    boxes: Array

    @classmethod
    def build(cls, points: Array) -> KDTree:
        from skdtm._search.kd_tree_jit import build_tree

        return cls(*build_tree(points))


@dataclass
class KDTreeSearch(KNeighborsSearch):
    """k-NN search that returns reduced distances: squared if `norm` is 2."""

    tree: KDTree
    norm: float
    spec: MassSpec

    def kneighbors(self, queries: Array, k: int) -> tuple[Array, Array]:
        from skdtm._search.kd_tree_jit import KDTreeBuffers, query_kneighbors

        # Numba would recompile for each memory layout, and for read-only arrays.
        arrays = *self.tree, queries
        *tree, queries = [array if array.flags.carray else array.copy() for array in arrays]
        rdists = np.empty((len(queries), k))
        indices = np.empty((len(queries), k), np.intp)
        key_format = KEY_OFFSET, compute_key_mask(len(self.tree.order))

        def query_chunk(rows: slice) -> None:
            buffers = KDTreeBuffers.allocate(k, len(self.tree.children))
            outputs = rdists[rows], indices[rows]
            query_kneighbors(*tree, queries[rows], float(self.norm), *key_format, *outputs, buffers)

        chunk_size = max(_CHUNK_QUERIES, len(queries) // 8 + 1)
        run_chunks(query_chunk, generate_slices(len(queries), chunk_size))
        return rdists, indices


@dataclass
class SciPyTreeSearch(KNeighborsSearch):
    """`KDTreeSearch` without Numba. It is slower, and breaks ties identically."""

    tree: spatial.KDTree
    norm: float
    spec: MassSpec

    def kneighbors(self, queries: Array, k: int) -> tuple[Array, Array]:
        mask = compute_key_mask(self.tree.n)

        def query_neighbors(rows: Array, n_neighbors: int) -> tuple[tuple[Array, Array], Array]:
            neighbors = self.tree.query(queries.take(rows, axis=0), n_neighbors, p=self.norm)
            distances, indices = (array.reshape(len(rows), -1) for array in neighbors)
            rdists = distances**2 if self.norm == 2 else distances
            keys = (rdists.view(np.int64) + KEY_OFFSET) & ~mask
            # SciPy orders tied points arbitrarily, so the search must go past the last tie.
            is_covered = keys[:, -1] > keys[:, k - 1]
            tied = np.flatnonzero((keys[:, 1:] == keys[:, :-1]).any(axis=1))
            order = tied[:, None], np.argsort(keys[tied] | indices[tied], axis=1)
            rdists[tied] = rdists[order]
            indices[tied] = indices[order]
            return (rdists[:, :k], indices[:, :k]), is_covered

        rdists = np.empty((len(queries), k))
        indices = np.empty((len(queries), k), np.intp)
        for rows, neighbors, _ in query_until_covered(
            query_neighbors, len(queries), k + 1, self.tree.n
        ):
            rdists[rows], indices[rows] = neighbors
        return rdists, indices
