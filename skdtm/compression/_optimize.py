"""Entry point of the optimization: partition the problem and keep the best restart of each."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from skdtm._energy.targets import GaussianTarget
from skdtm._energy.weighted_sample import Scaling, WeightedSample
from skdtm._utils.arrays import Array, to_dense
from skdtm._utils.callbacks import UNREPORTED_TASK, FitTask
from skdtm._utils.parallel import SERIAL, Workers, limit_blas_threads
from skdtm.compression._free_support import FreeSupportOptimizer
from skdtm.compression._monitor import IterationMonitor
from skdtm.compression._objective import Solution, evaluate_solution
from skdtm.compression._partition import (
    MAX_PARTITION_CENTERS,
    Partition,
    make_subproblem,
    split_problem,
)
from skdtm.compression._problem import DATA_TOL, Problem, SolverResult
from skdtm.compression._row_support import refine_rows, select_rows
from skdtm.compression._sampling import replicate_high_weight_rows
from skdtm.compression._solvers import solve_lbfgs

_MAX_REGION_ITER = 8  # each iteration costs about 10% of the time of the region's partitions
_SAMPLES_PER_CENTER = 16  # drawn from a distribution to initialize the centers


class CompressionResult(NamedTuple):
    centers: Array  # in the original coordinates
    weights: Array
    indices: Array | None  # row indices of the centers in X, for support="rows"
    n_iter: int
    converged: bool

    def take(self, center_indices: Array) -> CompressionResult:
        indices = None if self.indices is None else self.indices[center_indices]
        return self._replace(
            centers=self.centers[center_indices],
            weights=self.weights[center_indices],
            indices=indices,
        )


def _select_all_samples(problem: Problem) -> SolverResult:
    """Select every sample, repeating some, when there are no more samples than centers."""
    sample_weights = problem.sample.weights
    indices = np.arange(len(problem.weights)) % len(sample_weights)
    if problem.optimizes_weights:
        weights = np.pad(sample_weights, (0, len(indices) - len(sample_weights)))
    else:  # match center weights to sample weights by rank
        weights = problem.weights
        center_indices = np.argsort(weights[: len(sample_weights)], kind="stable")
        indices[center_indices] = np.argsort(sample_weights, kind="stable")
    solution = Solution(0.0, np.empty(0), weights, problem.sample.index[indices])
    return SolverResult(solution, n_iter=1, converged=True)


def _solve_large_distribution(
    problem: Problem, target: GaussianTarget, seed: int, monitor: IterationMonitor
) -> SolverResult:
    """Compress a distribution to more centers than one partition holds.

    A distribution cannot be partitioned, so a sample of it is compressed instead. The resulting
    centers are then optimized jointly on `target`.
    """
    start = problem.init
    if isinstance(start, str):
        samples = target.draw_samples(
            _SAMPLES_PER_CENTER * len(problem.weights), np.random.default_rng(seed)
        )
        sample_problem = replace(
            problem,
            source=WeightedSample.from_samples(samples, np.ones(len(samples))),
            scaling=Scaling(np.zeros(samples.shape[1]), 1.0),  # the samples are already scaled
            options=problem.options._replace(tol=DATA_TOL),
        )
        start = solve_problem(sample_problem, np.array([seed]), SERIAL, UNREPORTED_TASK).centers
    options = problem.options._replace(monitor=monitor)
    descent = solve_lbfgs(target, problem.kernel, start, problem.fixed_weights, options)
    solution = evaluate_solution(target, problem.kernel, descent.centers, problem.fixed_weights)
    return SolverResult(solution, descent.n_iter, descent.converged)


def _compute_fitted_attributes(problem: Problem, centers: Array) -> dict[str, Any] | None:
    """Return the attributes of a compressor with these centers, or None for a partition."""
    if problem.n_partitions > 1:
        return None
    target = problem.make_target(problem.source)
    solution = evaluate_solution(target, problem.kernel, centers, problem.fixed_weights)
    return {
        "cluster_centers_": problem.restore_centers(centers),
        "weights_": solution.weights,
    }


def _run_restart(problem: Problem, seed: int, task: FitTask, workers: Workers) -> SolverResult:
    if problem.selects_all_samples:
        return _select_all_samples(problem)
    rng = np.random.default_rng(seed)
    with workers.track_progress("Compressing") as advance:
        monitor = IterationMonitor(advance, task, partial(_compute_fitted_attributes, problem))
        if (
            isinstance(problem.source, GaussianTarget)
            and len(problem.weights) > MAX_PARTITION_CENTERS
        ):
            return _solve_large_distribution(problem, problem.source, seed, monitor)
        result = FreeSupportOptimizer(problem, rng, monitor).run()
        if problem.has_row_support:
            result = result._replace(solution=select_rows(problem, result.solution, rng))
    return result


def _run_reported_restart(problem: Problem, seed: int, task: FitTask) -> SolverResult:
    with task.report():
        return _run_restart(problem, seed, task, SERIAL)


def _make_compression_result(problem: Problem, result: SolverResult) -> CompressionResult:
    _, centers, weights, indices = result.solution
    centers = (
        problem.restore_centers(centers) if indices is None else to_dense(problem.sample.X[indices])
    )
    if not problem.has_row_support:
        indices = None
    return CompressionResult(centers, weights, indices, result.n_iter, result.converged)


def _select_best_restart(
    problem: Problem, seeds: Array, workers: Workers, task: FitTask
) -> CompressionResult:
    """Run one restart for each of `seeds`, and return the result with the lowest objective.

    The progress bar and the subtasks count restarts, or iterations if there is only one seed.
    """
    if len(seeds) == 1:
        with limit_blas_threads():
            results = [_run_restart(problem, seeds[0], task, workers)]
    else:
        restarts = [(seed, task.create_subtask("restart", None)) for seed in seeds]
        results = workers.map(_run_reported_restart, problem, restarts, "Restarts")
    return _make_compression_result(
        problem, min(results, key=lambda result: result.solution.objective)
    )


def _compress_partition(
    parent: Problem, partition: Partition, seeds: Array, task: FitTask
) -> CompressionResult:
    with task.report():
        return _select_best_restart(make_subproblem(parent, partition), seeds, SERIAL, task)


def _refine_region(
    parent: Problem, region: Partition, start: CompressionResult, seed: int, task: FitTask
) -> CompressionResult:
    problem = make_subproblem(parent, region)
    rng = np.random.default_rng(seed)
    with task.report():
        if start.indices is not None:
            solution = refine_rows(problem, start.indices, rng)
        else:
            options = problem.options._replace(
                max_iter=min(problem.options.max_iter, _MAX_REGION_ITER)
            )
            monitor = IterationMonitor(task=task)
            optimizer = FreeSupportOptimizer(replace(problem, options=options), rng, monitor)
            solution = optimizer.refine(problem.scaling.transform(start.centers))
    return _make_compression_result(problem, SolverResult(solution, start.n_iter, start.converged))


def _merge_results(
    problem: Problem, partitions: list[Partition], results: list[CompressionResult]
) -> CompressionResult:
    order = np.argsort(np.concatenate([partition.center_indices for partition in partitions]))
    centers = np.concatenate([result.centers for result in results])[order]
    weights = problem.weights
    if problem.optimizes_weights:
        masses = [
            problem.sample.weights[partition.sample_indices].sum() for partition in partitions
        ]
        scaled_weights = [
            mass * result.weights for mass, result in zip(masses, results, strict=True)
        ]
        weights = np.concatenate(scaled_weights)[order]
    indices = None
    if problem.has_row_support:
        indices = np.concatenate([np.asarray(result.indices) for result in results])[order]
    n_iter = max(result.n_iter for result in results)
    converged = all(result.converged for result in results)
    return CompressionResult(centers, weights, indices, n_iter, converged)


def _compress_in_partitions(
    problem: Problem, seeds: Array, workers: Workers, task: FitTask
) -> CompressionResult:
    if not problem.optimizes_weights and not problem.has_row_support:
        problem = replace(
            problem, source=replicate_high_weight_rows(problem.sample, len(problem.weights))
        )
    with limit_blas_threads():
        regions, partitions = split_problem(problem, np.random.default_rng(seeds[0]))

    partition_tasks = [
        (partition, seeds + offset, task.create_subtask("partition", None))
        for offset, partition in enumerate(partitions)
    ]
    merged = _merge_results(
        problem,
        partitions,
        workers.map(_compress_partition, problem, partition_tasks, "Partitions"),
    )

    region_tasks = [
        (region, merged.take(region.center_indices), seeds[0], task.create_subtask("region", None))
        for region in regions
    ]
    return _merge_results(
        problem, regions, workers.map(_refine_region, problem, region_tasks, "Regions")
    )


def solve_problem(
    problem: Problem, seeds: Array, workers: Workers, task: FitTask
) -> CompressionResult:
    """Solve `problem`, keeping in each partition the best of one restart per seed."""
    can_partition = isinstance(problem.source, WeightedSample) and not problem.selects_all_samples
    if can_partition and len(problem.weights) > MAX_PARTITION_CENTERS:
        return _compress_in_partitions(problem, seeds, workers, task)
    return _select_best_restart(problem, seeds, workers, task)
