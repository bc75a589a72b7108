"""Solvers for free centers within bounds: L-BFGS on one target, or Adam on mini-batches.

Both scale the steps by the distance from each center to its neighbors, so no step size needs
tuning. Both stop when the improvement falls below `tol` times the order of magnitude of D^2, which
cannot be read from the objective. Every iterate is within the bounds.
"""

from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from skdtm._energy.kernels import EUCLIDEAN, Kernel
from skdtm._energy.targets import Target
from skdtm._utils.arrays import Array, compute_squared_norms
from skdtm.compression._monitor import IterationMonitor
from skdtm.compression._objective import (
    compute_median_spacing,
    compute_objective_and_gradients,
    compute_spacings,
    estimate_error_scale,
    evaluate_solution,
)

UNBOUNDED = np.array([[-np.inf], [np.inf]])
_MAX_BACKTRACKS = 10
_MAX_HISTORY_ENTRIES = 1 << 18  # with many variables, a longer history costs more than it saves
_MAX_COUPLED_CENTERS = 256  # above this, inverting a K x K matrix costs more than it saves
_STEPS_PER_ITERATION = 40
_INITIAL_LEARNING_RATE = 0.2
_MIN_LEARNING_RATE = 0.01


class SolverOptions(NamedTuple):
    max_iter: int
    tol: float
    window: int = 5  # the number of L-BFGS steps whose total gain is compared with `tol`
    monitor: IterationMonitor | None = None
    bounds: Array = UNBOUNDED  # the minimum and the maximum of each coordinate


class DescentResult(NamedTuple):
    centers: Array
    n_iter: int
    converged: bool


def _apply_inverse_hessian(
    gradient: Array, history: Sequence[tuple], precondition: Callable[[Array], Array], factor: float
) -> Array:
    """Run the two-loop recursion of L-BFGS, from the inverse Hessian `factor * precondition`."""
    coefficients = []
    for step, gradient_change, curvature in reversed(history):
        coefficients.append(np.vdot(step, gradient) / curvature)
        gradient = gradient - coefficients[-1] * gradient_change
    direction = factor * precondition(gradient)
    for step, gradient_change, curvature in history:
        direction += (coefficients.pop() - np.vdot(gradient_change, direction) / curvature) * step
    return direction


def run_lbfgs(
    compute_objective: Callable[[Array], tuple[float, Array]],
    start: Array,
    precondition: Callable[[Array], Array],
    scale: float,
    options: SolverOptions,
) -> DescentResult:
    """Minimize an objective of magnitude `scale` by projected L-BFGS, in the dtype of `start`.

    `precondition` approximates the product with the inverse Hessian. A coordinate is held fixed
    while the gradient points out of its bounds. SciPy's L-BFGS-B takes no preconditioner, and its
    overhead exceeds the cost of this objective.
    """
    monitor = options.monitor or IterationMonitor()
    if monitor.is_stopped:
        return DescentResult(start, n_iter=0, converged=True)
    lower, upper = options.bounds.astype(start.dtype)
    x = start.clip(lower, upper)
    value, gradient = compute_objective(x)
    gains = []
    history: deque[tuple] = deque(maxlen=min(10, 1 + _MAX_HISTORY_ENTRIES // x.size))
    factor: Any = 1.0
    for n_iter in range(1, options.max_iter + 1):
        monitor.begin_iteration()
        is_free = ((x > lower) | (gradient < 0)) & ((x < upper) | (gradient > 0))
        step = _apply_inverse_hessian(gradient * is_free, history, precondition, factor)
        step *= is_free
        for _ in range(_MAX_BACKTRACKS):
            trial = (x - step).clip(lower, upper)
            trial_value, trial_gradient = compute_objective(trial)
            if trial_value < value:
                break
            step /= 4
        else:  # the objective has reached its precision
            monitor.end_iteration(x)
            return DescentResult(x, n_iter, converged=True)

        step = trial - x
        gradient_change = (trial_gradient - gradient) * is_free
        curvature = np.vdot(step, gradient_change)
        if curvature > 0:
            history.append((step, gradient_change, curvature))
            factor = curvature / np.vdot(gradient_change, precondition(gradient_change))
        else:  # the objective is concave along the step
            history.clear()
            factor *= 2
        gains.append(value - trial_value)
        x, value, gradient = trial, trial_value, trial_gradient
        monitor.end_iteration(x)
        # The first steps can be too short, so the descent continues while the gains are growing.
        recent_gains = gains[-options.window :]
        is_slowing = n_iter >= options.window and gains[-1] <= fmean(recent_gains)
        has_stalled = is_slowing and sum(recent_gains) < options.tol * scale
        if has_stalled or monitor.is_stopped:
            return DescentResult(x, n_iter, converged=True)
    return DescentResult(x, options.max_iter, converged=False)


def _make_preconditioner(
    target: Target, centers: Array, weights: Array, length_scales: Array, scale: float
) -> Callable[[Array], Array]:
    """Return an approximate product with the inverse Hessian of the objective.

    For h = r, block (k, l) of the Hessian is about 2 w_k w_l / r_kl times the identity: centers
    resist moving together much more than moving apart. Smoothing r over a quarter of
    `length_scales` defines the diagonal, and keeps the matrix positive definite.
    """
    weights = weights.clip(0.2 / len(weights))
    # The first factor is 1 / 2 for h = r, and adapts the steps to other kernels.
    factors = np.sqrt(weights**2 @ length_scales / (8 * scale)) / weights[:, None]
    widths = length_scales[:, None] / 4
    if len(centers) > _MAX_COUPLED_CENTERS:
        return (factors**2 * widths).astype(centers.dtype).__mul__
    distances = target.block(centers, weights).evaluate_kernel(centers, EUCLIDEAN)
    hessian = (distances**2 + (widths**2 + widths.T**2) / 2) ** -0.5
    hessian[np.diag_indices_from(hessian)] *= 1.001  # centers may coincide
    return (factors * np.linalg.inv(hessian) * factors.T).astype(centers.dtype).__matmul__


def solve_lbfgs(
    target: Target,
    kernel: Kernel,
    centers: Array,
    weights: Array | None,
    options: SolverOptions,
    compute_length_scales: Callable[[Array], Array] = compute_spacings,
) -> DescentResult:
    """Optimize `centers` with L-BFGS. `weights=None` keeps the weights optimal at every step."""
    centers = centers.astype(target.block.dtype, copy=False)
    length_scales = compute_length_scales(centers)
    initial_weights = (
        evaluate_solution(target, kernel, centers, None).weights if weights is None else weights
    )
    median_spacing = compute_median_spacing(length_scales, initial_weights)
    scale = estimate_error_scale(length_scales, initial_weights, kernel)
    smoothed_kernel = kernel.smooth(target.smoothing * median_spacing)

    def compute_objective(points: Array) -> tuple[float, Array]:
        value, gradients, current_weights = compute_objective_and_gradients(
            target, smoothed_kernel, points, weights
        )
        gradients *= current_weights.astype(points.dtype)[:, None]
        return value, gradients

    precondition = _make_preconditioner(target, centers, initial_weights, length_scales, scale)
    return run_lbfgs(compute_objective, centers, precondition, scale, options)


def solve_adam(
    draw_batch: Callable[[], Target],
    validation_target: Target,
    kernel: Kernel,
    centers: Array,
    weights: Array | None,
    options: SolverOptions,
    compute_length_scales: Callable[[Array], Array],
) -> DescentResult:
    """Optimize `centers` with Adam on mini-batches from `draw_batch`.

    The learning rate is halved when the objective on `validation_target` stops improving. An
    iteration averages `_STEPS_PER_ITERATION` steps. Each center has one second moment for all its
    coordinates, so the update is isotropic.
    """
    monitor = options.monitor or IterationMonitor()
    if monitor.is_stopped:
        return DescentResult(centers, n_iter=0, converged=True)
    best = evaluate_solution(validation_target, kernel, centers, weights)
    momentum = np.zeros_like(centers)
    second_moment = np.zeros(len(centers))
    learning_rate = _INITIAL_LEARNING_RATE
    n_steps = 0
    for n_iter in range(1, options.max_iter + 1):
        monitor.begin_iteration()
        length_scales = compute_length_scales(best.centers)
        smoothed_kernel = kernel.smooth(
            validation_target.smoothing * compute_median_spacing(length_scales, best.weights)
        )
        mean_centers = np.zeros_like(centers)
        for _ in range(_STEPS_PER_ITERATION):
            n_steps += 1
            gradients = compute_objective_and_gradients(
                draw_batch(), smoothed_kernel, centers, best.weights
            )[1]
            momentum += 0.3 * (gradients - momentum)
            second_moment += max(0.05, 1 / n_steps) * (
                compute_squared_norms(gradients) - second_moment
            )
            step_sizes = learning_rate * length_scales / np.sqrt(second_moment + 1e-300)
            centers = (centers - step_sizes[:, None] * momentum).clip(*options.bounds)
            mean_centers += centers / _STEPS_PER_ITERATION
        solution = evaluate_solution(validation_target, kernel, mean_centers, weights)
        monitor.end_iteration(mean_centers)
        if best.objective - solution.objective < options.tol * estimate_error_scale(
            length_scales, best.weights, kernel
        ):
            learning_rate /= 2
        best = solution
        if learning_rate < _MIN_LEARNING_RATE or monitor.is_stopped:
            return DescentResult(mean_centers, n_iter, True)
    return DescentResult(best.centers, options.max_iter, False)
