"""Optimization of centers that are restricted to rows of X (`support="rows"`)."""

import math
from collections import Counter

import numpy as np

from skdtm._energy.weighted_sample import WeightedSample
from skdtm._utils.arrays import Array, to_dense
from skdtm.compression._local_search import CandidatePool, anneal_selection, exchange_centers
from skdtm.compression._objective import (
    Solution,
    compute_spacings,
    estimate_error_scale,
    evaluate_solution,
)
from skdtm.compression._problem import Problem
from skdtm.compression._sampling import draw_stratified_subsample

_MAX_SWEEPS = 12


def _draw_candidate_rows(
    problem: Problem, required_indices: Array, rng: np.random.Generator
) -> WeightedSample:
    """Return a subsample, extended with zero weight by the rows `required_indices` of X.

    A row occurs at least as many times as in `required_indices`.
    """
    sample = problem.sample
    # The potentials of this many candidates take 1 to 2 seconds.
    n_candidates = int(math.sqrt(4e10 / (sample.X.shape[1] + 60)))
    n_candidates = max(4 * len(problem.weights), sample.limit_sample_size(n_candidates))
    subsample = draw_stratified_subsample(sample, problem.scaling, n_candidates, rng)
    missing_indices = np.fromiter(
        (Counter(required_indices.tolist()) - Counter(subsample.index.tolist())).elements(), np.intp
    )
    return WeightedSample(
        sample.X,
        np.append(subsample.index, missing_indices),
        np.pad(subsample.weights, (0, len(missing_indices))),
    )


def _make_candidate_pool(problem: Problem, subsample: WeightedSample) -> CandidatePool:
    points = problem.scaling.transform(subsample.get_rows(slice(None)))
    potentials = problem.block_type(points, subsample.weights).compute_self_potentials(
        problem.kernel
    )
    return CandidatePool(points, potentials, problem.kernel, problem.block_type, distinct=True)


def _exchange_to_tolerance(problem: Problem, candidates: CandidatePool, best: Solution) -> Array:
    scale = estimate_error_scale(compute_spacings(best.centers), best.weights, problem.kernel)
    return exchange_centers(candidates, best, problem.options.tol * scale)


def _evaluate_on_full_sample(problem: Problem, indices: Array) -> Solution:
    centers = problem.scaling.transform(to_dense(problem.sample.X[indices]))
    target = problem.make_target(problem.sample)
    return evaluate_solution(target, problem.kernel, centers, problem.fixed_weights, indices)


def select_rows(problem: Problem, free_solution: Solution, rng: np.random.Generator) -> Solution:
    """Select the rows nearest to the centers of `free_solution`, and improve them by swaps."""
    sample = problem.sample
    # A subsample keeps one of the duplicates of a row, although each may need a center.
    high_weight_indices = sample.index[sample.weights * len(problem.weights) >= 0.5]
    subsample = _draw_candidate_rows(problem, high_weight_indices, rng)
    candidates = _make_candidate_pool(problem, subsample)
    best = candidates.improve_by_swaps(
        candidates.select_nearest(free_solution.centers), problem.fixed_weights, _MAX_SWEEPS
    )
    if problem.optimizes_weights:
        selected = _exchange_to_tolerance(problem, candidates, best)
        best = anneal_selection(
            candidates, candidates.improve_by_swaps(selected, None, _MAX_SWEEPS), rng
        )
    return _evaluate_on_full_sample(problem, subsample.index[best.indices])


def refine_rows(problem: Problem, indices: Array, rng: np.random.Generator) -> Solution:
    """Improve by swaps the rows `indices` of X, which separate partitions selected."""
    initial = _evaluate_on_full_sample(problem, indices)
    if problem.is_at_precision_limit(initial):
        return initial
    subsample = _draw_candidate_rows(problem, indices, rng)
    candidates = _make_candidate_pool(problem, subsample)
    order = np.argsort(subsample.index)
    positions = order[np.searchsorted(subsample.index, indices, sorter=order)]
    if problem.optimizes_weights:
        selected = _exchange_to_tolerance(
            problem, candidates, candidates.evaluate_selection(positions, None)
        )
    else:
        selected = np.asarray(
            candidates.improve_by_swaps(positions, problem.weights, _MAX_SWEEPS).indices
        )
    return _evaluate_on_full_sample(problem, subsample.index[selected])
