"""The compression objective, its gradient, and the weights that minimize it."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular
from scipy.optimize import nnls

from skdtm._energy.kernel_sums import Block, ProductBlock
from skdtm._energy.kernels import EUCLIDEAN, Kernel
from skdtm._energy.targets import Target
from skdtm._utils.arrays import Array, generate_row_chunks
from skdtm._utils.stats import compute_weighted_quantile

# The dual problem is faster up to this fraction of zero-weight centers.
_MAX_INACTIVE_FRACTION = 0.1


class Solution(NamedTuple):
    objective: float
    centers: Array
    weights: Array
    indices: Array | None = None  # row indices of the centers, if they are samples

    @property
    def has_many_inactive(self) -> bool:
        return bool(np.mean(self.weights == 0) > _MAX_INACTIVE_FRACTION)

    def select_better(self, other: Solution) -> Solution:
        return other if other.objective < self.objective else self


def compute_gram_cholesky(
    centers: Array, potentials: Array, kernel: Kernel, block_type: type[Block]
) -> Array:
    """Return the upper Cholesky factor of G_kl = b_k + b_l - h(x_k - x_l), b = `potentials`."""
    kernel_values = block_type(centers, np.ones(len(potentials))).evaluate_kernel(centers, kernel)
    gram = potentials - kernel_values
    gram += potentials[:, None]
    diagonal = gram.diagonal() + 1e-200  # a center may coincide with a one-point target
    for ridge in (1e-13, 1e-10, 1e-7, 1e-4):  # for close centers and rounding errors in G
        np.fill_diagonal(gram, diagonal * (1 + ridge))
        factor, info = lapack.dpotrf(gram.T)  # Fortran order avoids two copies
        if not info:
            return factor
    raise np.linalg.LinAlgError("The Gram matrix of the centers is not positive definite.")


def _solve_nonnegative_qp(factor: Array) -> Array:
    """Return the u >= 0 that minimizes u'Gu - 2 sum(u), where G = R'R and R = `factor`.

    It solves Gu = 1 + p, where p >= 0 minimizes |R^-T (1 + p)|. An entry of p is zero unless that
    of u would be negative, which is usually rare. Restricting p to the entries where u has been
    negative therefore keeps this dual problem small.
    """
    n_centers = len(factor)
    rhs, _ = lapack.dtrtrs(factor, np.ones(n_centers), trans=1)
    u, _ = lapack.dtrtrs(factor, rhs)
    is_constrained = np.zeros(n_centers, dtype=bool)
    dual_matrix = np.empty((n_centers, 0))
    while (violated := np.flatnonzero((u < 0) & ~is_constrained)).size:
        is_constrained[violated] = True
        if is_constrained.mean() > _MAX_INACTIVE_FRACTION:
            return nnls(factor, rhs, maxiter=50 * n_centers)[0]
        unit_vectors = (np.arange(n_centers)[:, None] == violated).astype(np.float64)
        new_columns = solve_triangular(factor, unit_vectors, trans="T", check_finite=False)
        dual_matrix = np.hstack([dual_matrix, new_columns])
        p, _ = nnls(dual_matrix, -rhs, maxiter=50 * n_centers)
        u = solve_triangular(factor, rhs + dual_matrix @ p, check_finite=False)
    # Entries constrained to 0 carry rounding errors.
    return np.where(u > 1e-12 * u.max(), u, 0)


def compute_optimal_weights(
    centers: Array, potentials: Array, kernel: Kernel, block_type: type[Block]
) -> Array:
    """Return the weights of `centers` that minimize D^2 on the simplex.

    On the simplex the objective is w'Gw, with G_kl = b_k + b_l - h(x_k - x_l), which is positive
    semi-definite. Its minimizer is proportional to that of u'Gu - 2 sum(u) over u >= 0.
    """
    if potentials.min() <= 0:  # the target is one point, and some centers coincide with it
        return (potentials <= 0) / np.count_nonzero(potentials <= 0)
    factor = compute_gram_cholesky(centers, potentials, kernel, block_type)
    factor /= np.sqrt(potentials.mean())
    weights = _solve_nonnegative_qp(factor)
    return weights / weights.sum()


def evaluate_solution(
    target: Target,
    kernel: Kernel,
    centers: Array,
    weights: Array | None,
    indices: Array | None = None,
) -> Solution:
    """Evaluate the objective at `centers`, with optimal weights if `weights` is None."""
    potentials = target.compute_potentials(centers, kernel)
    if weights is None:
        weights = compute_optimal_weights(centers, potentials, kernel, target.block)
    self_potentials = target.block(centers, weights).compute_potentials(centers, kernel)
    return Solution(float(weights @ (2 * potentials - self_potentials)), centers, weights, indices)


def compute_objective_and_gradients(
    target: Target, kernel: Kernel, centers: Array, weights: Array | None
) -> tuple[float, Array, Array]:
    """Return the objective, its gradient in each center per unit weight, and the weights.

    Optimal weights are stationary, so their dependence on `centers` adds nothing to the gradient.
    """
    potentials, attraction = target.compute_potential_and_gradient(centers, kernel)
    if weights is None:
        weights = compute_optimal_weights(centers, potentials, kernel, target.block)
    self_potentials, repulsion = target.block(centers, weights).compute_potential_and_gradient(
        centers, kernel
    )
    attraction -= repulsion
    attraction *= 2
    return float(weights @ (2 * potentials - self_potentials)), attraction, weights


def compute_spacings(centers: Array, block_type: type[Block] = ProductBlock) -> Array:
    """Return the distance from each center to its second nearest neighbor: its step scale."""
    block = block_type(centers, np.ones(len(centers)))
    rank = min(2, len(centers) - 1)
    slices = generate_row_chunks(len(centers), len(centers))
    chunks = (block.evaluate_kernel(centers[rows], EUCLIDEAN) for rows in slices)
    spacings = np.concatenate([np.partition(chunk, rank)[:, rank] for chunk in chunks], dtype=float)
    median_spacing = np.median(spacings[spacings > 0]) if spacings.any() else 1.0
    return np.where(spacings > 0, spacings, median_spacing).clip(
        median_spacing / 1000, median_spacing * 1000
    )


def compute_median_spacing(spacings: Array, weights: Array) -> float:
    """Return the median of `spacings`, weighted by `weights**2` like the terms of D^2."""
    return float(compute_weighted_quantile(spacings, weights**2, 0.5))


def estimate_error_scale(spacings: Array, weights: Array, kernel: Kernel) -> float:
    """Return the order of magnitude of D^2, to which tolerances are relative.

    It assumes that the weight of each center is displaced by its spacing.
    """
    # Clip the spacings of isolated centers. The weighted median alone is near 0 if one duplicated
    # row holds much of the mass.
    lower_quartile = np.sort(spacings)[(len(spacings) - 1) // 4]
    typical_spacing = max(compute_median_spacing(spacings, weights), lower_quartile)
    clipped = np.minimum(spacings, 10 * typical_spacing)
    return float(weights**2 @ kernel.evaluate(clipped**2)) / 4
