"""Compiled passes for the default kernel, h = sqrt(a^2 + r^2) - a.

Rows are stored in feature-major order, padded to an even number of features, and are read in tiles
that fit in the L1 cache. Distances are computed from differences, so unlike those of a matrix
product they never need to be recomputed.
"""

import math

from skdtm._utils.arrays import Array
from skdtm._utils.jit import jit_kernel, jit_subroutine


@jit_subroutine
def _fill_squared_distances(tile: Array, point: Array, a2: float, out: Array) -> None:
    """Fill `out` with `a2` plus the squared distances from `point` to the rows of `tile`.

    Processing two features at a time halves the loads and stores of `out`.
    """
    for i in range(len(out)):
        out[i] = a2 + (point[0] - tile[0, i]) ** 2 + (point[1] - tile[1, i]) ** 2
    for j in range(2, len(point), 2):
        x = point[j]
        y = point[j + 1]
        xs = tile[j]
        ys = tile[j + 1]
        for i in range(len(out)):
            out[i] += (x - xs[i]) ** 2 + (y - ys[i]) ** 2


@jit_kernel
def add_potentials(
    tiles: Array, weights: Array, points: Array, a2: float, buffer: Array, sums: Array
) -> None:
    """Add to `sums` each point's weighted sum of h + a."""
    for t in range(len(tiles)):
        tile_weights = weights[t]
        for k in range(len(points)):
            _fill_squared_distances(tiles[t], points[k], a2, buffer)
            total = 0.0
            for i in range(len(buffer)):
                total += tile_weights[i] * math.sqrt(buffer[i])
            sums[k] += total


@jit_kernel
def add_potentials_and_gradients(
    tiles: Array,
    weights: Array,
    points: Array,
    a2: float,
    buffer: Array,
    sums: Array,
    gradients: Array,
) -> None:
    """Add the potentials to `sums`, as `add_potentials` does, and their gradients to `gradients`.

    `a2` must be positive. Only `sums` and `gradients` must be float64. Two points, p and q, share
    each pass, which makes it a third faster, so `len(points)` must be even.
    """
    zero = a2 - a2
    n_rows = tiles.shape[2]
    p_buffer = buffer[0]
    q_buffer = buffer[1]
    for t in range(len(tiles)):
        for p in range(0, len(points), 2):
            q = p + 1

            # The squared distances.
            for i in range(n_rows):
                p_buffer[i] = a2
                q_buffer[i] = a2
            for j in range(0, points.shape[1], 2):
                px = points[p, j]
                py = points[p, j + 1]
                qx = points[q, j]
                qy = points[q, j + 1]
                for i in range(n_rows):
                    x = tiles[t, j, i]
                    y = tiles[t, j + 1, i]
                    p_buffer[i] += (px - x) ** 2 + (py - y) ** 2
                    q_buffer[i] += (qx - x) ** 2 + (qy - y) ** 2

            # The sums. Each squared distance is overwritten with weight / distance.
            p_total = q_total = zero
            for i in range(n_rows):
                p_ratio = weights[t, i] / math.sqrt(p_buffer[i])
                q_ratio = weights[t, i] / math.sqrt(q_buffer[i])
                p_total += p_ratio * p_buffer[i]
                q_total += q_ratio * q_buffer[i]
                p_buffer[i] = p_ratio
                q_buffer[i] = q_ratio
            sums[p] += p_total
            sums[q] += q_total

            # The gradients.
            for j in range(0, points.shape[1], 2):
                px = points[p, j]
                py = points[p, j + 1]
                qx = points[q, j]
                qy = points[q, j + 1]
                px_gradient = py_gradient = qx_gradient = qy_gradient = zero
                for i in range(n_rows):
                    x = tiles[t, j, i]
                    y = tiles[t, j + 1, i]
                    px_gradient += p_buffer[i] * (px - x)
                    py_gradient += p_buffer[i] * (py - y)
                    qx_gradient += q_buffer[i] * (qx - x)
                    qy_gradient += q_buffer[i] * (qy - y)
                gradients[p, j] += px_gradient
                gradients[p, j + 1] += py_gradient
                gradients[q, j] += qx_gradient
                gradients[q, j + 1] += qy_gradient


@jit_kernel
def fill_values(tiles: Array, points: Array, a: float, out: Array) -> None:
    """Fill `out` with h between each of `points` and each row of `tiles`."""
    for t in range(len(tiles)):
        for k in range(len(points)):
            values = out[k, t]
            _fill_squared_distances(tiles[t], points[k], a * a, values)
            for i in range(len(values)):
                values[i] = math.sqrt(values[i]) - a


@jit_kernel
def add_self_potentials(
    tiles: Array, weights: Array, points: Array, a2: float, buffer: Array, sums: Array
) -> None:
    """Apply `add_potentials` to the rows themselves, once per pair. `sums` is also tiled."""
    for t in range(len(tiles)):
        tile_weights = weights[t]
        tile_sums = sums[t]
        for other_tile in range(t + 1):
            for k in range(len(buffer)):
                _fill_squared_distances(tiles[t], points[other_tile, k], a2, buffer)
                total = 0.0
                point_weight = weights[other_tile, k] * (other_tile < t)
                for i in range(len(buffer)):
                    value = math.sqrt(buffer[i])
                    total += tile_weights[i] * value
                    tile_sums[i] += point_weight * value
                sums[other_tile, k] += total
