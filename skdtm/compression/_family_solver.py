"""Compression of a family of measures to points that vary smoothly with a parameter.

The paths C(u) minimize

    mean_i D^2(C_i, mu_i) + stiffness * mean_k int |dC_k / du|^2.

The translation common to all points has a weight of 0.1 in the penalty: the data determines it
well, and penalizing it only makes the points lag. The integral is a sum over the edges of a graph
that joins neighboring parameter values. Each measure is initialized from the result of its
neighbor, which fixes the correspondence between points. All measures are then optimized jointly.
Every step keeps the points within the range of each feature over all measures.
"""

import itertools
from functools import partial

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.sparse.csgraph import breadth_first_order, laplacian, minimum_spanning_tree
from scipy.spatial.distance import cdist

from skdtm._energy.kernel_sums import select_block_type
from skdtm._energy.kernels import Kernel
from skdtm._energy.targets import RowTarget
from skdtm._energy.weighted_sample import Scaling, WeightedSample
from skdtm._utils.arrays import (
    Array,
    compute_squared_norms,
    generate_slices,
)
from skdtm._utils.callbacks import UNREPORTED_TASK
from skdtm._utils.parallel import SERIAL, Workers
from skdtm.compression._objective import (
    compute_objective_and_gradients,
    compute_spacings,
    estimate_error_scale,
)
from skdtm.compression._optimize import solve_problem
from skdtm.compression._problem import Problem
from skdtm.compression._solvers import DescentResult, SolverOptions, run_lbfgs, solve_lbfgs

_TRANSLATION_WEIGHT = 0.1
# Number of sample-center pairs. Smaller tasks take less time than the joblib overhead.
_PAIRS_PER_TASK = 1 << 22


def _normalize_parameters(u_fit: Array, u: Array) -> Array:
    """Return the coordinates of `u` in the span of `u_fit`, with columns scaled to unit range."""
    ranges = np.where(np.ptp(u_fit, axis=0) > 0, np.ptp(u_fit, axis=0), np.inf)
    _, singular_values, axes = np.linalg.svd((u_fit - u_fit[0]) / ranges, full_matrices=False)
    return (u - u_fit[0]) / ranges @ axes[singular_values > 1e-9].T


def compute_parameter_distances(u: Array) -> Array:
    coordinates = _normalize_parameters(u, u)
    return cdist(coordinates, coordinates)


def interpolate_centers(u_fit: Array, centers: Array, u: Array) -> Array:
    """Interpolate `centers` from `u_fit` to `u`: piecewise linear in 1-D, else a linear RBF."""
    if len(u_fit) == 1:
        return np.repeat(centers, len(u), axis=0)
    spline = RBFInterpolator(
        _normalize_parameters(u_fit, u_fit), centers - centers[0], kernel="linear", degree=1
    )
    return centers[0] + spline(_normalize_parameters(u_fit, u))


def _compute_roughness_matrix(distances: Array, tree: Array, n_parameters: int) -> Array:
    """Return the matrix L for which C'LC is the mean squared speed along the graph edges."""
    edges = tree > 0
    if n_parameters > 1:
        rank = min(2 * n_parameters, len(distances) - 1)
        radii = np.sort(distances, axis=1)[:, rank, None]
        edges |= distances <= radii * (1 + 1e-9)
    edges = (edges | edges.T) & (distances > 0)
    conductances = np.zeros(edges.shape)
    conductances[edges] = 2 / (distances[edges] * distances[edges].sum())
    return laplacian(conductances)


def _compute_mean_and_dispersion(sample: WeightedSample, scaling: Scaling) -> tuple[Array, float]:
    points, weights = sample.select_subsample(4096)
    points = scaling.transform(points)
    mean = weights @ points
    return mean, float(weights @ np.sqrt(compute_squared_norms(points - mean)))


def _compress_sequentially(
    samples: list[WeightedSample],
    targets: list[RowTarget],
    root_problem: Problem,
    order: Array,
    parents: Array,
    seed: int,
) -> Array:
    """Compress the measures in `order`, each from its parent's centers, shifted and rescaled."""
    rng = np.random.default_rng(seed)
    means, dispersions = zip(
        *(_compute_mean_and_dispersion(sample, root_problem.scaling) for sample in samples),
        strict=True,
    )
    root_centers = root_problem.scaling.transform(
        solve_problem(root_problem, np.array([seed]), SERIAL, UNREPORTED_TASK).centers
    )
    centers = np.repeat(root_centers[None], len(samples), axis=0)
    for i in order[1:]:
        parent = parents[i]
        start = (centers[parent] - means[parent]) * (dispersions[i] / (dispersions[parent] or 1))
        # Coincident centers have equal gradients and would never separate.
        start += means[i] + 1e-3 * dispersions[i] * rng.standard_normal(start.shape)
        centers[i] = solve_lbfgs(
            targets[i], root_problem.kernel, start, root_problem.weights, root_problem.options
        ).centers
        if start.shape[1] == 1:
            centers[i] = np.sort(centers[i], axis=0)
    return centers


def _compute_objectives(
    targets: list[RowTarget], chunk: slice, kernels: list[Kernel], centers: Array
) -> list[tuple[float, Array, Array]]:
    weights = np.full(centers.shape[1], 1 / centers.shape[1])
    arguments = zip(targets[chunk], kernels, centers, strict=True)
    return [
        compute_objective_and_gradients(*measure_arguments, weights)
        for measure_arguments in arguments
    ]


def _compute_penalty_and_gradient(centers: Array, penalty: Array) -> tuple[float, Array]:
    """Return the penalty and its gradient for `centers` (n_measures, n_centers, n_features)."""
    displacements = centers - centers[0]
    translation = displacements.mean(axis=1, keepdims=True)
    penalized = displacements - (1 - _TRANSLATION_WEIGHT) * translation
    gradient = 2 / centers.shape[1] * np.tensordot(penalty, penalized, 1)
    return np.vdot(gradient, displacements) / 2, gradient


def _optimize_jointly(
    targets: list[RowTarget],
    kernel: Kernel,
    start: Array,
    penalty: Array,
    options: SolverOptions,
    n_jobs: int | None,
) -> DescentResult:
    n_measures, n_centers, _ = start.shape
    weights = np.full(n_centers, 1 / n_centers)
    spacings = np.array([compute_spacings(centers) for centers in start])
    kernels = [kernel.smooth(RowTarget.smoothing * np.median(row)) for row in spacings]

    # The scales of the objective and of a displacement.
    scale = float(np.mean([estimate_error_scale(row, weights, kernel) for row in spacings]))
    step_size = np.median(spacings)

    # The preconditioner includes the penalty, so that a stiff one does not slow convergence.
    curvature = 16 * scale / (step_size**2 * n_centers * n_measures)
    preconditioner = np.linalg.inv(curvature * np.eye(n_measures) + 2 / n_centers * penalty)

    n_pairs = n_centers * sum(len(target.weights) for target in targets)
    chunks = list(generate_slices(n_measures, n_measures * _PAIRS_PER_TASK // n_pairs))

    def compute_objective(centers: Array) -> tuple[float, Array]:
        value, gradient = _compute_penalty_and_gradient(centers, penalty)
        tasks = [(chunk, kernels[chunk], centers[chunk]) for chunk in chunks]
        results = Workers(n_jobs).map(_compute_objectives, targets, tasks, "Measures")
        for i, (objective, gradients, _) in enumerate(itertools.chain(*results)):
            value += objective / n_measures
            gradient[i] += gradients / (n_centers * n_measures)
        return value, gradient

    precondition = partial(np.tensordot, preconditioner, axes=1)
    return run_lbfgs(compute_objective, start, precondition, scale, options)


def compress_family(
    samples: list[WeightedSample],
    u: Array,
    scaling: Scaling,
    bounds: Array,
    kernel: Kernel,
    n_centers: int,
    stiffness: float,
    options: SolverOptions,
    seed: int,
    n_jobs: int | None,
) -> DescentResult:
    """Return the optimized paths, in `scaling` coordinates like `kernel` and `stiffness`.

    `bounds` is the range of each feature, in the original coordinates.
    """
    options = options._replace(bounds=scaling.transform(bounds))
    distances = compute_parameter_distances(u)
    # SciPy reads entries near zero as missing edges, and a constant does not change the tree.
    tree = minimum_spanning_tree(distances + 1).toarray()
    order, parents = breadth_first_order(tree, distances.sum(axis=1).argmin(), directed=False)
    for sample in samples:
        sample.check_range(scaling)
    block_type = select_block_type(sum(map(len, samples)), len(scaling.origin), n_centers, kernel)
    targets = [sample.make_target(scaling, block_type) for sample in samples]
    weights = np.full(n_centers, 1 / n_centers)
    root_problem = Problem(
        samples[order[0]], scaling, kernel, weights, False, False, "greedy", options, bounds=bounds
    )
    start = _compress_sequentially(samples, targets, root_problem, order, parents, seed)
    penalty = stiffness * _compute_roughness_matrix(
        distances, tree, _normalize_parameters(u, u).shape[1]
    )
    return _optimize_jointly(targets, kernel, start, penalty, options, n_jobs)
