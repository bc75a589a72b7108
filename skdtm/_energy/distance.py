"""The exact energy distance between two weighted samples."""

import numpy as np
from scipy import sparse

from skdtm._energy.kernel_sums import STRIP_WIDTH, Block, ProductBlock, select_block_type
from skdtm._energy.kernels import EUCLIDEAN, Kernel
from skdtm._energy.weighted_sample import WeightedSample
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_max_abs,
    compute_power_of_two_scale,
    generate_slices,
    stack_rows,
    to_dense,
    to_float,
)
from skdtm._utils.deduplication import find_unique_rows
from skdtm._utils.parallel import SERIAL, Workers


def _compute_strip_total(shared: tuple[type[Block], Matrix, Array, Kernel], rows: slice) -> float:
    """Return the weighted kernel sum over pairs within `rows` and, twice, with preceding rows."""
    block_type, points, weights, kernel = shared
    block = block_type(points[rows], weights[rows])
    total = block.compute_self_potentials(kernel) @ weights[rows]
    for preceding_rows in generate_slices(rows.start, 64 * STRIP_WIDTH):
        total += (
            2 * block.compute_potentials(points[preceding_rows], kernel) @ weights[preceding_rows]
        )
    return float(total)


def _compute_signed_measure(
    X: Matrix, Y: Matrix, x_weights: Array, y_weights: Array
) -> tuple[Matrix, Array]:
    """Return the support and weights of mu - nu. Rows with equal mass in `X` and `Y` cancel."""
    points = stack_rows([to_float(X), to_float(Y)])
    unique_indices, inverse = find_unique_rows(points)
    n_x = X.shape[0]
    mu = np.bincount(inverse[:n_x], x_weights, len(unique_indices)) / x_weights.sum()
    nu = np.bincount(inverse[n_x:], y_weights, len(unique_indices)) / y_weights.sum()
    differs = np.abs(mu - nu) > 1e-14 * mu
    return points[unique_indices[differs]], (mu - nu)[differs]


def _compute_squared_distance_1d(values: Array, signed_weights: Array) -> float:
    """Return D^2 = 2 int (F - G)^2 for h = r, where F and G are the two CDFs."""
    order = np.argsort(values)
    cdf_differences = np.cumsum(signed_weights[order])[:-1]
    return 2 * cdf_differences**2 @ np.diff(values[order])


def _compute_squared_distance_pairwise(
    points: Matrix, signed_weights: Array, kernel: Kernel, workers: Workers
) -> float:
    n_points, n_features = points.shape
    block_type: type[Block] = ProductBlock
    if not sparse.issparse(points):
        # Compiling saves as much time here as in a compression to n_points / 128 centers.
        block_type = select_block_type(n_points, n_features, n_points // 128, kernel)
    tasks = [(rows,) for rows in generate_slices(n_points, STRIP_WIDTH)]
    return -sum(
        workers.map(
            _compute_strip_total, (block_type, points, signed_weights, kernel), tasks, "Distance"
        )
    )


def compute_energy_distance(
    X: Matrix,
    Y: Matrix,
    x_weights: Array,
    y_weights: Array,
    kernel: Kernel,
    workers: Workers = SERIAL,
) -> float:
    """Return the energy distance D, which is representable even where D^2 is not.

    D^2 is minus the sum of s_i s_j h_ij for the signed measure s = mu - nu. Rows common to `X`
    and `Y` cancel first, so equal measures give exactly zero.
    """
    support, signed_weights = _compute_signed_measure(X, Y, x_weights, y_weights)
    if len(signed_weights) == 0:
        return 0.0
    if sparse.issparse(support) and support.nnz > 0.05 * np.prod(support.shape):
        support = to_dense(support)
    scale = compute_power_of_two_scale(compute_max_abs(support))
    points = support / scale
    kernel = kernel.rescale(scale)

    if points.shape[1] == 1 and kernel == EUCLIDEAN:
        squared_distance = _compute_squared_distance_1d(to_dense(points)[:, 0], signed_weights)
    else:
        squared_distance = _compute_squared_distance_pairwise(
            points, signed_weights, kernel, workers
        )
        if squared_distance < 1e-13 * kernel.evaluate(np.ones(1))[0]:
            # D^2 is below the rounding error of the largest terms. That is a valid result, unless
            # a few distant rows produced those terms, in which case `check_range` raises.
            WeightedSample.from_samples(support, np.abs(signed_weights)).fit_scaling()
    return float(np.sqrt(max(squared_distance, 0)) * scale ** (kernel.degree / 2))
