"""A grid of cubic cells around the region where the DTM of a measure is low.

Projecting a point onto a box that contains the samples reduces its distance to all of them. So
clipping a sublevel set to the box does not change its topology, and the margin is only needed for
the mesh.

Each axis crosses a long interval without samples (a gap) in a few steps, so that distant clusters
do not coarsen the grid.
"""

import math
from typing import NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import draw_canonical_sample

MAX_NODES = 1 << 22
_DEFAULT_NODES = {2: 1 << 16, 3: 1 << 18}
_MAX_REFINED_NODES = 1 << 20  # for thin shapes; more would take over 10 s and 500 MB
_GAP_FRACTION = 1 / 8  # the ratio of nodes in gaps to nodes near samples, per axis


class Grid(NamedTuple):
    axes: list[Array]
    spacing: float  # the distance between adjacent nodes, except in gaps


def draw_pilot_sample(measure: EmpiricalMeasure, m: float, workers: Workers) -> tuple[Array, Array]:
    """Return a subsample of `measure`, with several points per cluster of mass `m`, and its DTM."""
    points = np.asarray(measure.points)
    weights = measure.weights
    n_samples = int(min(max(4096, 16 / m), max(4096, 4 * len(points))))
    samples = points[draw_canonical_sample(points, weights, n_samples)]
    mass = min(1, max(m, 2 / len(points)))  # with a single neighbor, a sample's DTM would be 0
    return samples, measure.compute_dtm(samples, np.array([mass]), 2, workers)[:, 0]


def select_core_samples(samples: Array, dtm_values: Array, level: float) -> Array:
    """Return the `samples` whose DTM is at most `2 * level` or the median.

    The set {DTM <= level} lies within distance `level` of them.
    """
    return samples[dtm_values <= max(2 * level, np.median(dtm_values))]


def compute_extent(samples: Array, max_step: float) -> float:
    """Return the longest side of the bounding box of `samples`, without gaps above `max_step`."""
    steps = np.diff(np.sort(samples, axis=0), axis=0)
    return float(np.sum(steps, axis=0, where=steps <= max_step).max())


def _compress_empty_intervals(samples: Array, margin: float) -> list[tuple[Array, Array]]:
    """Return, per axis, the endpoints of the intervals within `margin` of `samples`.

    Each item is a pair: the original endpoints, and the endpoints after the gaps are shortened.
    """
    side = compute_extent(samples, 2 * margin) + 2 * margin
    axis_maps = []
    for column in np.sort(samples, axis=0).T:
        gap_indices = np.flatnonzero(np.diff(column) > 2 * margin)
        starts = np.append(column[0], column[gap_indices + 1]) - margin
        stops = np.append(column[gap_indices], column[-1]) + margin
        knots = np.column_stack([starts, stops]).ravel()

        # Occupied intervals and gaps alternate.
        lengths = np.diff(knots)
        max_gap = max(margin, _GAP_FRACTION * side / max(1, len(gap_indices)))
        lengths[1::2] = lengths[1::2].clip(0, max_gap)
        axis_maps.append((knots, np.append(0, np.cumsum(lengths))))
    return axis_maps


def build_grid(samples: Array, level: float, resolution: int | None, target_spacing: float) -> Grid:
    """Return a grid that covers every point within distance `level` of `samples`.

    It has `resolution` nodes along its longest side. With `resolution=None` it has about
    `_DEFAULT_NODES` nodes in total, or up to `_MAX_REFINED_NODES` if `target_spacing` requires
    them.
    """
    # A margin below the floating-point spacing of the coordinates would have no effect.
    axis_maps = _compress_empty_intervals(
        samples, max(1.1 * level, 4 * np.spacing(np.abs(samples).max()))
    )
    sides = np.array([compressed_knots[-1] for _, compressed_knots in axis_maps])

    def compute_shape(resolution: int) -> list[int]:
        relative_sides = sides / sides.max()
        return [
            max(3, math.ceil(relative_side * (resolution - 1) - 1e-9) + 1)
            for relative_side in relative_sides
        ]

    def is_too_fine(resolution: int) -> bool:
        needs_refinement = sides.max() / resolution > target_spacing
        max_nodes = _MAX_REFINED_NODES if needs_refinement else _DEFAULT_NODES[len(sides)]
        return math.prod(compute_shape(resolution)) > max_nodes

    if resolution is None:
        resolution = 8192
        while is_too_fine(resolution):
            resolution = resolution * 63 // 64
    if math.prod(compute_shape(resolution)) > MAX_NODES:
        raise ValueError(
            f"resolution={resolution} gives a grid of "
            f"{' x '.join(map(str, compute_shape(resolution)))} nodes, past the limit of "
            f"{MAX_NODES:,}. Decrease resolution, or set resolution='auto'."
        )
    spacing = sides.max() / (resolution - 1)
    axes = []
    for (knots, compressed_knots), n_nodes in zip(
        axis_maps, compute_shape(resolution), strict=True
    ):
        # The nodes are equally spaced on the compressed axis, then mapped back to the original.
        steps_from_middle = np.arange(n_nodes) - (n_nodes - 1) / 2
        positions = compressed_knots[-1] / 2 + spacing * steps_from_middle
        axes.append(positions + np.interp(positions, compressed_knots, knots - compressed_knots))
    return Grid(axes, spacing)


def compute_grid_dtm(
    measure: EmpiricalMeasure, axes: list[Array], m: float, workers: Workers
) -> Array:
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    values = measure.compute_dtm(nodes.reshape(-1, len(axes)), np.array([m]), 2, workers)
    return values.reshape(nodes.shape[:-1])


def compute_border_minimum(grid: Grid, values: Array) -> float:
    """Return the minimum of `values` at the ends of the axes and next to their gaps."""
    min_value = np.inf
    for axis, nodes in enumerate(grid.axes):
        gap_indices = np.flatnonzero(np.diff(nodes) > 2 * grid.spacing)
        min_value = min(
            min_value, values.take(np.r_[0, -1, gap_indices, gap_indices + 1], axis).min()
        )
    return min_value
