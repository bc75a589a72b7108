"""Filter-and-refine search, for small k and many features.

The points are partitioned into compact tiles. Each query starts at its nearest tile, and maintains
its k nearest neighbors so far. The last of them defines a radius, and three lower bounds prune the
points beyond it:

1. The distance to the bounding box of a tile's PCA projections prunes the whole tile. See
   `pca_bounds`.
2. A float32 product of projections prunes most pairs, if a few components explain most of the
   variance.
3. Otherwise, or for a query that still has many candidates, a float32 product over all features
   does. See `tiled_jit` for its error analysis.

The remaining pairs are refined: their distances are computed in float64, from coordinate
differences. The bounds only save work: the result equals that of refining every pair.
`self_join` traverses the tiles in pairs, if the queries are the points.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skdtm._search.pca_bounds import INITIAL_COMPONENTS, PCAProjector, select_projector
from skdtm._search.reduction import KEY_OFFSET, KNeighborsSearch, MassSpec, compute_key_mask
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_power_of_two_scale,
    compute_squared_norms,
    generate_row_chunks,
    group_indices_by_label,
    partition_spatially,
    to_dense,
)
from skdtm._utils.pairwise import SquaredDistances

# Tuned on `bench_dtm_vs_faiss`, whose times change by under 10% when one is halved or doubled.
TILE_POINTS = 1024
# Above this, boxes prune little, so larger tiles that amortize filling the factors are faster.
_WIDE_PRODUCT_FEATURES = 128
TASK_QUERIES = 2048  # enough to amortize reading the tiles
_REFINE_COST = 16  # the cost of refining a pair, relative to a pair in a product over all features
_READ_COST = 2  # the cost of reading a point for that product, relative to refining a pair


@dataclass(frozen=True)
class TileIndex:
    points: Array
    projector: PCAProjector
    projections: Array
    use_pca_bounds: bool  # whether the second bound saves more than its product costs
    members: list[Array]
    boxes: Array  # in the first `INITIAL_COMPONENTS` components, like `centers`
    centers: Array
    scale: float  # a power of two that scales the points into the float32 range

    @classmethod
    def build(cls, points: Array) -> TileIndex:
        # Numba would recompile for each memory layout, and for read-only arrays.
        points = np.require(points, None, ["C", "W"])
        projector, use_pca_bounds = select_projector(points)
        projections = projector(points)
        coordinates = projections[:, :INITIAL_COMPONENTS].copy()
        product_width = (projections if use_pca_bounds else points).shape[1]
        tile_size = TILE_POINTS * (2 if product_width > _WIDE_PRODUCT_FEATURES else 1)
        members = partition_spatially(coordinates, np.arange(len(points)), tile_size)
        boxes = np.empty((len(members), 2, coordinates.shape[1]))
        centers = np.empty((len(members), coordinates.shape[1]))
        for tile, rows in enumerate(members):
            columns = coordinates.take(rows, axis=0).T.copy()  # NumPy is slow to reduce short rows
            boxes[tile] = columns.min(axis=1), columns.max(axis=1)
            centers[tile] = columns.mean(axis=1)
        median_norm = np.sqrt(np.median(compute_squared_norms(projections)))
        return cls(
            points=points,
            projector=projector,
            projections=projections,
            use_pca_bounds=use_pca_bounds,
            members=[np.sort(rows) for rows in members],
            boxes=boxes,
            centers=centers,
            scale=1 / compute_power_of_two_scale(median_norm),
        )

    def partition_queries(self, queries: Matrix, max_size: int) -> list[Array]:
        """Return groups of indices of nearby `queries`, which visit the same tiles."""
        rows = np.arange(queries.shape[0])
        if len(rows) <= max_size:
            return [rows]
        if queries is self.points:
            return partition_spatially(self.projections[:, :INITIAL_COMPONENTS], rows, max_size)
        coordinates = self.projector.truncate(INITIAL_COMPONENTS)(queries)[:, :-1]
        return partition_spatially(coordinates, rows, max_size)


class NeighborBuffers(NamedTuple):
    """The nearest neighbors of each query so far, ascending, in the layout of the kernels."""

    squared_distances: Array
    keys: Array  # as in `reduction.select_k_smallest`, so all algorithms break ties identically
    key_offset: int
    key_mask: int

    def unpack(self) -> tuple[Array, Array]:
        """Return the squared distances and the indices."""
        return self.squared_distances, self.keys & self.key_mask


class TileTraversal:
    """The state of a batch of queries during the traversal of the tiles.

    A point within radius r of a query x is at most |x| + r from the origin of the projector. So
    their computed projections are at most r + relative_error (2 |x| + r) apart: `radius_factor`
    times r, plus a slack.
    """

    def __init__(self, tiles: TileIndex, queries: Array, k: int) -> None:
        self.tiles = tiles
        self.queries = np.require(queries, None, ["C", "W"])
        self.projections = (
            tiles.projections if queries is tiles.points else tiles.projector(self.queries)
        )
        self.coordinates = self.projections[:, :INITIAL_COMPONENTS].copy()

        mask = compute_key_mask(len(tiles.points))
        squared_distances = np.full((len(queries), k), np.inf)
        keys = np.full((len(queries), k), np.iinfo(np.int64).max)
        self.neighbors = NeighborBuffers(squared_distances, keys, KEY_OFFSET, mask)

        relative_error = tiles.projector.relative_error
        self.slacks = 3 * relative_error * np.sqrt(compute_squared_norms(self.projections))
        self.zero_slacks = np.zeros(len(queries))
        # The other terms cover the rounding of a radius to float32, and tied points.
        self.radius_factor = 1 + relative_error + 1e-6 + mask * 2.0**-51

    def _compute_lower_bounds(
        self, queries: Array, rows: Array, points: Array, members: Array
    ) -> Array:
        """Return lower bounds on the scaled squared distances between `rows` and `members`."""
        from skdtm._search.tiled_jit import fill_factor

        # The round-off margin grows with the distance from the origin, so use one origin per tile.
        origin = points[members[len(members) // 2]]
        left = np.empty((len(rows), len(origin) + 2), np.float32)
        right = np.empty((len(members), len(origin) + 2), np.float32)
        fill_factor(queries, rows, origin, self.tiles.scale, True, left)
        fill_factor(points, members, origin, self.tiles.scale, False, right)
        return left @ right.T

    def _refine_candidates(
        self,
        bounds: Array,
        rows: Array,
        members: Array,
        slacks: Array,
        max_candidates: int,
        is_mutual: bool,
    ) -> Array:
        """Compute exact distances to the candidates of each query, up to `max_candidates`.

        Return the number of candidates deferred by each query that exceeds it, and 0 for the
        others.
        """
        from skdtm._search.tiled_jit import refine_candidates

        n_deferred = np.zeros(len(rows), np.intp)
        pairs = self.queries, rows, self.tiles.points, members
        margins = slacks, self.radius_factor, self.tiles.scale
        refine_candidates(
            bounds, *pairs, *margins, max_candidates, is_mutual, self.neighbors, n_deferred
        )
        return n_deferred

    def _visit_with_pca_bounds(self, rows: Array, members: Array, is_mutual: bool) -> Array:
        """Visit a tile, and return the `rows` for which a product over all features is cheaper."""
        size = len(members)
        bounds = self._compute_lower_bounds(self.projections, rows, self.tiles.projections, members)
        n_deferred = self._refine_candidates(
            bounds, rows, members, self.slacks, size // _REFINE_COST, is_mutual
        )
        deferred = np.flatnonzero(n_deferred)
        product_cost = size * (_READ_COST + len(deferred) / _REFINE_COST)
        if n_deferred.sum() > product_cost:
            return rows[deferred]
        self._refine_candidates(
            bounds[deferred], rows[deferred], members, self.slacks, size, is_mutual
        )
        return rows[:0]

    def visit_points(self, rows: Array, members: Array, is_mutual: bool = False) -> None:
        """Update the neighbors of `rows` with `members`, and also the reverse if `is_mutual`."""
        if self.tiles.use_pca_bounds and len(rows):
            rows = self._visit_with_pca_bounds(rows, members, is_mutual)
        if len(rows) == 0:
            return
        if len(rows) > _READ_COST:
            bounds = self._compute_lower_bounds(self.queries, rows, self.tiles.points, members)
        else:
            # Refining every pair is faster.
            bounds = np.zeros((len(rows), len(members)), np.float32)
        self._refine_candidates(bounds, rows, members, self.zero_slacks, len(members), is_mutual)

    def find_in_range(self, rows: Array, tile: int) -> Array:
        """Return the mask of the `rows` that may have a neighbor in `tile`."""
        from skdtm._search.tiled_jit import mark_queries_in_range

        is_in_range = np.empty(len(rows), dtype=bool)
        margins = self.slacks, self.radius_factor
        box = self.tiles.boxes[tile]
        mark_queries_in_range(box, self.coordinates, rows, *margins, self.neighbors, is_in_range)
        return is_in_range

    def _find_nearest_tiles(self) -> Array:
        center_distances = SquaredDistances(self.tiles.centers)
        nearest = np.empty(len(self.coordinates), np.intp)
        for rows in generate_row_chunks(len(nearest), len(self.tiles.centers)):
            squared_distances, _ = center_distances.compute_product_form(self.coordinates[rows])
            nearest[rows] = squared_distances.argmin(axis=1)
        return nearest

    def find_neighbors(self) -> NeighborBuffers:
        nearest_tiles = self._find_nearest_tiles()
        start_tiles = np.unique(nearest_tiles)
        for tile, rows in zip(
            start_tiles, group_indices_by_label(nearest_tiles, start_tiles), strict=True
        ):
            self.visit_points(rows, self.tiles.members[tile])

        # Visit the nearer tiles first: they shrink the radii for the others.
        tile_distances = compute_squared_norms(self.tiles.centers - self.coordinates.mean(axis=0))
        for tile in np.argsort(tile_distances):
            rows = np.flatnonzero(nearest_tiles != tile)
            self.visit_points(rows[self.find_in_range(rows, tile)], self.tiles.members[tile])
        return self.neighbors


@dataclass
class TiledSearch(KNeighborsSearch):
    """k-NN search that returns squared Euclidean distances."""

    tiles: TileIndex
    spec: MassSpec

    def kneighbors(self, queries: Matrix, k: int) -> tuple[Array, Array]:
        return TileTraversal(self.tiles, to_dense(queries), k).find_neighbors().unpack()
