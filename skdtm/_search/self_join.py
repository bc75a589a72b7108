"""The tiled search of the points' own neighbors, in which each product serves both of its tiles.

That halves the products. The tasks update one set of neighbor buffers, so they must share memory.
The result is exact, and thus independent of their order.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from skdtm._search.tiled import TiledSearch, TileIndex, TileTraversal
from skdtm._utils.arrays import Array, compute_squared_norms
from skdtm._utils.parallel import Workers

# The mean number of product terms per pair of points, pruned ones included. With fewer, visiting
# the tiles in each query's own order saves more than halving the products does.
_MIN_TERMS_PER_PAIR = 15
_N_PILOT_POINTS = 12
_MAX_SQUARE_ROWS = 512  # up to this, computing each pair twice is faster than halving the rows
_TASK_TILES = 8  # half of them are visited from the other tile of their pair


def _estimate_visited_fraction(tiles: TileIndex, k: int) -> float:
    """Return the fraction of tiles in range of a point, given `k` neighbors in its own tile."""
    lower_corners, upper_corners = tiles.boxes.transpose(1, 0, 2)
    fractions = []
    for position in (np.arange(_N_PILOT_POINTS) + 0.5) / _N_PILOT_POINTS:
        members = tiles.members[int(position * len(tiles.members))]
        point = members[int(position * len(members))]
        squared_distances = compute_squared_norms(tiles.points[members] - tiles.points[point])
        squared_radius = np.sort(squared_distances).take(k - 1, mode="clip")
        coordinates = tiles.projections[point, : lower_corners.shape[1]]
        offsets = coordinates - coordinates.clip(lower_corners, upper_corners)
        fractions.append(np.mean(compute_squared_norms(offsets) <= squared_radius))
    return float(np.mean(fractions))


def is_self_join_faster(tiles: TileIndex, k: int) -> bool:
    if k > min(tiles.points.shape):  # all the neighbors would take more memory than the points
        return False
    product_width = (tiles.projections if tiles.use_pca_bounds else tiles.points).shape[1]
    return product_width * _estimate_visited_fraction(tiles, k) > _MIN_TERMS_PER_PAIR


def _generate_tasks(n_tiles: int) -> Iterator[tuple[range, int]]:
    """Yield (tiles, mask), which pairs each tile with `tile ^ mask`.

    The tiles are numbered by recursive bisection, so ascending masks visit nearby tiles first. The
    pairs of one mask are disjoint, so threads rarely wait for a lock.
    """
    for mask in range(1 << (n_tiles - 1).bit_length()):
        for start in range(0, n_tiles, _TASK_TILES):
            yield range(start, min(start + _TASK_TILES, n_tiles)), mask


class _SelfJoin:
    def __init__(self, tiles: TileIndex, k: int) -> None:
        self.members = tiles.members
        self.traversal = TileTraversal(tiles, tiles.points, k)
        self.locks = [threading.Lock() for _ in tiles.members]

    def _visit_within(self, rows: Array) -> None:
        if len(rows) <= _MAX_SQUARE_ROWS:
            self.traversal.visit_points(rows, rows)
            return
        first_half, second_half = np.array_split(rows, 2)
        self._visit_within(first_half)
        self._visit_within(second_half)
        self.traversal.visit_points(first_half, second_half, is_mutual=True)

    def _visit_pair(self, tile: int, other_tile: int) -> None:
        rows = self.members[tile]
        other_rows = self.members[other_tile]
        is_in_range = self.traversal.find_in_range(rows, other_tile)
        self.traversal.visit_points(rows[is_in_range], other_rows, is_mutual=True)
        if not is_in_range.all():  # the remaining rows may still be neighbors of `other_rows`
            other_rows = other_rows[self.traversal.find_in_range(other_rows, tile)]
            self.traversal.visit_points(other_rows, rows[~is_in_range])

    def visit_tiles(self, tiles: range, mask: int) -> None:
        for tile in tiles:
            other_tile = tile ^ mask
            if tile == other_tile:
                with self.locks[tile]:
                    self._visit_within(self.members[tile])
            elif tile < other_tile < len(self.members):
                with self.locks[tile], self.locks[other_tile]:
                    self._visit_pair(tile, other_tile)


@dataclass
class SelfJoinSearch(TiledSearch):
    """A `TiledSearch` whose queries are point indices, with their nearest neighbors precomputed."""

    squared_distances: Array
    indices: Array

    @classmethod
    def build(
        cls, search: TiledSearch, k: int, workers: Workers, blas_bound: bool
    ) -> SelfJoinSearch:
        join = _SelfJoin(search.tiles, k)
        tasks = list(_generate_tasks(len(search.tiles.members)))
        workers.map(_SelfJoin.visit_tiles, join, tasks, "Neighbors", blas_bound=blas_bound)
        return cls(search.tiles, search.spec, *join.traversal.neighbors.unpack())

    def kneighbors(self, queries: Array, k: int) -> tuple[Array, Array]:
        if k > self.indices.shape[1]:
            return super().kneighbors(self.tiles.points[queries], k)
        return self.squared_distances[queries, :k], self.indices[queries, :k]
