"""Initial centers for the solvers."""

from typing import NamedTuple

import numpy as np
from sklearn.cluster import kmeans_plusplus

from skdtm._energy.kernel_sums import Block
from skdtm._energy.kernels import EUCLIDEAN
from skdtm._energy.targets import GaussianTarget, Target
from skdtm._energy.weighted_sample import WeightedSample
from skdtm._utils.arrays import Array, Matrix, stack_rows, to_dense
from skdtm.compression._local_search import CandidatePool
from skdtm.compression._objective import compute_spacings
from skdtm.compression._problem import Problem
from skdtm.compression._sampling import draw_stratified_subsample

_MIN_POOL_SIZE = 256
_MAX_SWEEPS = 3


class CandidateSample(NamedTuple):
    """A weighted sample of the target, from which centers are chosen."""

    points: Matrix
    block: Block  # of `points`
    weights: Array
    potentials: Array
    indices: Array | None  # row indices in X, or None for a distribution

    @classmethod
    def from_source(
        cls,
        problem: Problem,
        source: WeightedSample | GaussianTarget,
        target: Target,
        rng: np.random.Generator,
    ) -> CandidateSample:
        n_centers = len(problem.weights)
        pool_size = max(_MIN_POOL_SIZE, 4 * n_centers)
        if isinstance(source, GaussianTarget):
            points = source.draw_samples(pool_size, rng)
            indices = None
            weights = np.ones(len(points))
        else:
            subsample = draw_stratified_subsample(
                source, problem.scaling, max(n_centers, source.limit_sample_size(pool_size)), rng
            )
            points = subsample.transform_rows(slice(None), problem.scaling)
            points = points.astype(target.block.dtype, copy=False)
            weights = subsample.weights
            indices = subsample.index
        return cls(
            points,
            target.block(points, weights),
            weights / weights.sum(),
            target.compute_potentials(points, problem.kernel),
            indices,
        )

    def compute_length_scales(self, centers: Array) -> Array:
        """Return the spacing of each center, reduced if it is alone in a compact cluster."""
        n_centers = len(centers)
        distances = self.block.evaluate_kernel(centers, EUCLIDEAN)
        labels = distances.argmin(axis=0)
        masses = np.bincount(labels, self.weights, n_centers) + 1e-300
        # Averaging square roots reduces the influence of outliers. The radius of a cluster with few
        # points is unreliable, hence the term in `counts`.
        radii = (
            np.bincount(labels, self.weights * distances.min(axis=0) ** 0.5, n_centers) / masses
        ) ** 2
        # A stratified sample has few points in a compact cluster, so the mass counts too.
        counts = np.maximum(np.bincount(labels, minlength=n_centers), masses * len(labels)).clip(1)
        spacings = compute_spacings(centers, type(self.block))
        return np.minimum(spacings, 4 * radii + spacings / counts**2)

    def select_kmeans_plusplus(self, n_centers: int, rng: np.random.Generator) -> Array:
        """Return `n_centers` indices of k-means++ seeds, repeated if there are too few points."""
        seed = rng.integers(2**31)
        n_seeds = min(n_centers, len(self.weights))
        seeds_and_indices = kmeans_plusplus(
            self.points, n_seeds, sample_weight=self.weights, random_state=seed
        )
        return np.resize(seeds_and_indices[1], n_centers)


def _select_quantiles(problem: Problem) -> tuple[Array, Array]:
    """Return the quantiles of a 1-D sample, and their row indices.

    They are optimal for the energy kernel. A 1-D sample is stored in monotonic order.
    """
    sample = problem.sample
    weights = problem.weights
    order = np.arange(len(sample))
    if sample.get_rows(order[:1]) > sample.get_rows(order[-1:]):
        order = order[::-1]
    quantile_levels = np.cumsum(weights) - weights / 2
    positions = np.searchsorted(np.cumsum(sample.weights[order]), quantile_levels)
    selected = order[positions.clip(max=len(order) - 1)]
    return problem.scaling.transform(sample.get_rows(selected)), sample.index[selected]


def initialize_centers(
    problem: Problem, pool: CandidateSample, target: Target, rng: np.random.Generator
) -> tuple[Array, Array | None]:
    """Return the initial centers, and their row indices in X if they are samples."""
    init = problem.init
    weights = problem.weights
    kernel = problem.kernel
    if isinstance(init, np.ndarray):
        if problem.optimizes_weights or not problem.warm_start:
            return init, None
        potentials = np.append(target.compute_potentials(init, kernel), pool.potentials)
        candidate_pool = CandidatePool(
            stack_rows([init, pool.points]), potentials, kernel, target.block, False
        )
        solution = candidate_pool.improve_by_swaps(np.arange(len(init)), weights, _MAX_SWEEPS)
        return to_dense(solution.centers), None
    if pool.indices is not None and pool.points.shape[1] == 1:
        return _select_quantiles(problem)
    candidates = CandidatePool(pool.points, pool.potentials, kernel, target.block, False)
    if init == "greedy" or np.count_nonzero(pool.weights) < len(weights):
        selected = candidates.select_greedy(weights, rng.choice(len(pool.weights), p=pool.weights))
    elif init == "random":
        selected = rng.choice(len(pool.weights), len(weights), False, pool.weights)
    else:
        selected = pool.select_kmeans_plusplus(len(weights), rng)
    return candidates.get_points(selected), None if pool.indices is None else pool.indices[selected]
