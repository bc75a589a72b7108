"""Optimization of centers that are not restricted to rows (`support="free"`).

Most of the descent uses a small subsample, and the final stage a large one. Gradient descent cannot
move a center between separated clusters, nor move a zero-weight center. With optimal weights, an
exchange step therefore relocates the least useful centers to where the residual is largest. It
overestimates the loss from removing a center, since the neighbors do not move. For small K, single
relocations are therefore also tried with a descent.
"""

import math

import numpy as np

from skdtm._energy.targets import RowTarget, Target
from skdtm._energy.weighted_sample import WeightedSample
from skdtm._utils.arrays import Array, stack_rows
from skdtm.compression._initialization import CandidateSample, initialize_centers
from skdtm.compression._local_search import CandidatePool, exchange_centers, force_swap
from skdtm.compression._monitor import IterationMonitor
from skdtm.compression._objective import Solution, estimate_error_scale, evaluate_solution
from skdtm.compression._problem import Problem, SolverResult
from skdtm.compression._sampling import Strata, draw_stratified_subsample
from skdtm.compression._solvers import SolverOptions, solve_adam, solve_lbfgs

# Subsample sizes of the coarse and the final stage. A smaller coarse one leaves more work to the
# final stage, whose subsample adds about 1% to D^2. Tuned with `bench_compression_quality`.
_COARSE_SAMPLES_PER_CENTER = 16
_MIN_COARSE_SAMPLES = 512
_FINAL_SAMPLES_PER_CENTER = 128
_MIN_FINAL_SAMPLES = 4096
_MIN_SMOOTH_FINAL_SAMPLES = 65536  # without a cusp, D^2 is small beside the sampling error
_COARSE_TOL_FACTOR = 8  # multiplies `tol`
# Up to this K, one center more or fewer in a cluster changes D^2 substantially.
_MAX_CENTERS_FOR_SWAPS = 32


class FreeSupportOptimizer:
    """Two-stage optimization of free centers, on `coarse_target` and then on `final_target`.

    `validation_target` gives the result its weights and objective. It has all the samples if the
    kernel has no cusp, or if the result competes with other restarts or the user's `init`.
    """

    def __init__(
        self, problem: Problem, rng: np.random.Generator, monitor: IterationMonitor
    ) -> None:
        self.problem = problem
        self.kernel = problem.kernel
        self.rng = rng
        self.options = problem.options._replace(monitor=monitor, bounds=problem.scaled_bounds)
        self.n_iter = 1
        self.converged = True
        n_centers = len(problem.weights)
        source = problem.source
        min_size = _MIN_FINAL_SAMPLES if self.kernel.has_cusp else _MIN_SMOOTH_FINAL_SAMPLES
        if problem.solver != "lbfgs":
            size = max(min_size, _FINAL_SAMPLES_PER_CENTER * n_centers)
            source = self._draw_subsample(source, size)
        self.final_target = self.coarse_target = problem.make_target(source)
        self.validation_target = self.final_target
        is_compared = problem.n_init > 1 or problem.has_init_array
        if source is not problem.source and (is_compared or not self.kernel.has_cusp):
            self.validation_target = problem.make_target(problem.source)
        coarse_size = max(_MIN_COARSE_SAMPLES, _COARSE_SAMPLES_PER_CENTER * n_centers)
        subsample = self._draw_subsample(source, coarse_size)
        if subsample is not source:
            self.coarse_target = problem.make_target(subsample)
        self.pool = CandidateSample.from_source(problem, subsample, self.coarse_target, rng)

    def _draw_subsample[T](self, source: T, size: int) -> T | WeightedSample:
        """Return `size` rows of `source`, or `source` itself if that would save little."""
        if isinstance(source, WeightedSample) and len(source) > 2 * size:
            scaling = self.problem.scaling
            return draw_stratified_subsample(source, scaling, size, self.rng, oversampling=4)
        return source

    def _add_jitter(self, centers: Array) -> Array:
        """Perturb `centers`: coincident ones have equal gradients and would never separate."""
        noise = self.rng.standard_normal(centers.shape, centers.dtype)
        noise *= 0.01 / math.sqrt(centers.shape[1])
        noise *= self.pool.compute_length_scales(centers)[:, None]
        return centers + noise

    def _run_lbfgs(
        self, target: Target, centers: Array, weights: Array | None, options: SolverOptions
    ) -> Array:
        centers, n_iter, self.converged = solve_lbfgs(
            target, self.kernel, centers, weights, options, self.pool.compute_length_scales
        )
        self.n_iter = max(self.n_iter, n_iter)
        return centers

    def _run_adam(self, centers: Array) -> Array:
        problem = self.problem
        strata = Strata(problem.sample, problem.scaling, problem.batch_size)

        def draw_batch() -> Target:
            batch = strata.draw_sample(self.rng)
            rows = batch.transform_rows(slice(None), problem.scaling)
            return RowTarget.from_points(rows, batch.weights, problem.block_type)

        centers, n_iter, self.converged = solve_adam(
            draw_batch,
            self.final_target,
            self.kernel,
            centers,
            problem.fixed_weights,
            self.options,
            self.pool.compute_length_scales,
        )
        self.n_iter = max(self.n_iter, n_iter)
        return centers

    def _make_candidate_pool(self, centers: Array) -> tuple[CandidatePool, Solution, float]:
        """Return a pool that starts with `centers`, their solution, and the tolerance on D^2."""
        potentials = self.coarse_target.compute_potentials(centers, self.kernel)
        candidates = CandidatePool(
            stack_rows([centers, self.pool.points]),
            np.append(potentials, self.pool.potentials),
            self.kernel,
            self.problem.block_type,
            distinct=True,
        )
        solution = candidates.evaluate_selection(np.arange(len(centers)), None)
        length_scales = self.pool.compute_length_scales(centers)
        scale = estimate_error_scale(length_scales, solution.weights, self.kernel)
        return candidates, solution, self.options.tol * scale

    def _exchange_centers(self, centers: Array) -> Array:
        """Redistribute `centers` between the regions of the data."""
        candidates, solution, min_gain = self._make_candidate_pool(centers)
        return candidates.get_points(exchange_centers(candidates, solution, min_gain))

    def _propose_swap(self, centers: Array) -> tuple[Array, float]:
        """Return `centers` with the least useful one relocated, and the objective to improve on."""
        candidates, solution, min_gain = self._make_candidate_pool(centers)
        selected = force_swap(candidates, np.arange(len(centers)))
        return candidates.get_points(selected), solution.objective - min_gain

    def _run_coarse_stage(self, centers: Array) -> Array:
        weights = self.problem.fixed_weights
        options = self.options._replace(tol=_COARSE_TOL_FACTOR * self.options.tol, window=3)
        return self._run_lbfgs(self.coarse_target, centers, weights, options)

    def _search_swaps(self, centers: Array) -> Array:
        """Descend, then relocate one center at a time while that improves the optimized result."""
        centers = self._run_coarse_stage(centers)
        for _ in range(len(centers)):
            proposal, threshold = self._propose_swap(centers)
            proposal = self._run_coarse_stage(proposal)
            solution = evaluate_solution(self.coarse_target, self.kernel, proposal, None)
            if not solution.objective < threshold:
                break
            centers = proposal
        return centers

    def _evaluate(self, centers: Array, indices: Array | None = None) -> Solution:
        weights = self.problem.fixed_weights
        return evaluate_solution(self.validation_target, self.kernel, centers, weights, indices)

    def run(self) -> SolverResult:
        problem = self.problem
        centers, indices = initialize_centers(problem, self.pool, self.coarse_target, self.rng)
        initial = self._evaluate(centers, indices)
        if problem.has_row_support and problem.n_partitions > 1:
            # Swaps in the partition and in its region will undo any finer steps. They correct less
            # without the exchange step, which needs optimal weights.
            tol_factor = _COARSE_TOL_FACTOR if problem.optimizes_weights else _COARSE_TOL_FACTOR / 4
            centers = self._add_jitter(centers)
            options = self.options._replace(tol=tol_factor * self.options.tol)
            centers = self._run_lbfgs(self.coarse_target, centers, problem.weights, options)
            return SolverResult(self._evaluate(centers), self.n_iter, self.converged)
        if problem.optimizes_weights:
            centers = self._exchange_centers(centers)
        centers = self._add_jitter(centers)
        can_swap = problem.optimizes_weights and not problem.has_init_array
        if can_swap and 1 < len(centers) <= _MAX_CENTERS_FOR_SWAPS:
            centers = self._search_swaps(centers)
        elif self.coarse_target is not self.final_target:
            centers = self._run_coarse_stage(centers)
        solution = initial.select_better(self._run_final_stage(centers))
        return SolverResult(solution, self.n_iter, self.converged)

    def _run_final_stage(self, centers: Array) -> Solution:
        problem = self.problem
        if problem.solver == "adam" and isinstance(problem.source, WeightedSample):
            return self._evaluate(self._run_adam(centers))
        weights = problem.fixed_weights
        return self._evaluate(self._run_lbfgs(self.final_target, centers, weights, self.options))

    def refine(self, centers: Array) -> Solution:
        """Run only the final stage. The result is no worse than `centers` or a given `init`."""
        best = self._evaluate(centers)
        if isinstance(self.problem.init, np.ndarray):
            best = best.select_better(self._evaluate(self.problem.init))
        if self.problem.is_at_precision_limit(best):
            return best
        return best.select_better(self._run_final_stage(best.centers))
