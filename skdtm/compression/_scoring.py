"""D^2 between a data set and weighted centers, in time linear in the number of samples.

Write h(a, b) for the mean of h between two measures, mu for the samples and C for the centers:

    D^2 = 2 h(mu, C) - h(C, C) - h(mu, mu).

Only the last term is quadratic, and it does not depend on the centers. Take two independent
subsamples S and T whose expectation is mu, with errors s = mu - S and t = mu - T. Then

    h(mu, mu) = h(mu, S) + h(mu, T) - h(S, T) + h(s, t).

The last term has zero mean. On measures of zero total mass, -h is an inner product, so the
component of that term in the span of some landmarks can also be computed. The remainder is omitted.

For a kernel with a cusp, the remainder is a sum of many small terms that cancel. For a smooth
kernel it may be as large as the components of s and t outside the span, while D^2 may be very
small, so the estimate is checked against that error.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve

from skdtm._energy.distance import compute_energy_distance
from skdtm._energy.kernel_sums import ProductBlock, select_block_type
from skdtm._energy.kernels import Kernel
from skdtm._energy.targets import RowTarget
from skdtm._energy.weighted_sample import WeightedSample, is_wide
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_max_abs,
    compute_power_of_two_scale,
    to_dense,
)
from skdtm._utils.parallel import Workers, limit_blas_threads
from skdtm.compression._objective import compute_gram_cholesky
from skdtm.compression._sampling import Strata, draw_stratified_subsample

_MAX_EXACT_SAMPLES = 20_000  # under a second, unless there are many features
# The error relative to D^2 grows with the number of centers. These values keep it within about 1%.
_MIN_LANDMARKS = 128
_MAX_LANDMARKS = 1024
_LANDMARKS_PER_CENTER = 16
_SAMPLES_PER_CENTER = 2  # in a subsample, which also has at least as many rows as the landmarks
_OVERSAMPLING = 32  # rows ordered per row of a subsample
_MIN_ESTIMATE_TO_ERROR_RATIO = 10  # required for a smooth kernel
_RTOL = 1e-13


@dataclass(frozen=True)
class _KernelMeanEvaluator:
    """Computes means of h on rows divided by `scale`. `kernel` is already rescaled."""

    kernel: Kernel
    scale: float
    workers: Workers

    def get_scaled_rows(self, sample: WeightedSample, chunk: slice = slice(None)) -> Matrix:
        rows = sample.X[sample.index[chunk]]
        return (rows if is_wide(rows) else to_dense(rows)) / self.scale

    def compute_potentials(
        self, sample: WeightedSample, *subsamples: WeightedSample
    ) -> list[Array]:
        """Return the potentials of `sample` at the rows of each of `subsamples`, in one pass."""
        point_sets = [self.get_scaled_rows(subsample) for subsample in subsamples]
        tasks = [(chunk,) for chunk in sample.generate_chunks(len(sample))]
        shared = self, sample, point_sets
        chunk_potentials = self.workers.map(_compute_chunk_potentials, shared, tasks, "Distance")
        return [np.sum(potentials, axis=0) for potentials in zip(*chunk_potentials, strict=True)]

    def compute_mean(self, sample: WeightedSample, small_sample: WeightedSample) -> float:
        return float(small_sample.weights @ self.compute_potentials(sample, small_sample)[0])


def _compute_chunk_potentials(
    shared: tuple[_KernelMeanEvaluator, WeightedSample, list[Matrix]], chunk: slice
) -> list[Array]:
    evaluator, sample, point_sets = shared
    n_points = sum(points.shape[0] for points in point_sets)
    block_type = select_block_type(len(sample), sample.X.shape[1], n_points, evaluator.kernel)
    target = RowTarget.from_points(
        evaluator.get_scaled_rows(sample, chunk), sample.weights[chunk], block_type
    )
    return [target.compute_potentials(points, evaluator.kernel) for points in point_sets]


def _compute_error_inner_products(
    evaluator: _KernelMeanEvaluator,
    first: WeightedSample,
    second: WeightedSample,
    landmarks: WeightedSample,
    exact_potentials: Array,
) -> Array:
    """Return the Gram matrix of s and t projected on the span of differences of `landmarks`."""
    points = evaluator.get_scaled_rows(landmarks)
    base_index = landmarks.weights.argmax()
    other_indices = np.delete(np.arange(len(landmarks)), base_index)
    block = ProductBlock(points[other_indices], np.ones(len(other_indices)))
    base_kernel_values = block.evaluate_kernel(points[[base_index]], evaluator.kernel)[0]
    factor = compute_gram_cholesky(
        points[other_indices], base_kernel_values, evaluator.kernel, ProductBlock
    )

    errors = np.column_stack(
        [
            exact_potentials - evaluator.compute_potentials(subsample, landmarks)[0]
            for subsample in (first, second)
        ]
    )
    differences = errors[other_indices] - errors[base_index]
    return differences.T @ cho_solve((factor, False), differences)


def _select_sample_sizes(n_centers: int, kernel: Kernel) -> tuple[int, int]:
    """Return the number of landmarks, and the size of each subsample."""
    n_landmarks = _MAX_LANDMARKS
    if kernel.has_cusp:  # similar numbers of centers share a power of two, and so an error
        rounded_size = _LANDMARKS_PER_CENTER << (n_centers - 1).bit_length()
        n_landmarks = min(max(rounded_size, _MIN_LANDMARKS), _MAX_LANDMARKS)
    return n_landmarks, max(n_landmarks, _SAMPLES_PER_CENTER * n_centers)


def _estimate_squared_distance(
    evaluator: _KernelMeanEvaluator, sample: WeightedSample, centers: WeightedSample
) -> tuple[float, float]:
    """Return the estimate of D^2, and the magnitude of s and t outside the span.

    The seed is fixed, so all sets of as many centers scored on `sample` have the same error.
    """
    n_landmarks, subsample_size = _select_sample_sizes(len(centers), evaluator.kernel)
    rng = np.random.default_rng(0)
    scaling = sample.fit_scaling()
    strata = Strata(sample, scaling, _OVERSAMPLING * subsample_size)
    first, second, landmarks = (
        draw_stratified_subsample(strata.draw_sample(rng), scaling, size, rng, _OVERSAMPLING)
        for size in (subsample_size, subsample_size, n_landmarks)
    )
    at_centers, at_first, at_second, at_landmarks = evaluator.compute_potentials(
        sample, centers, first, second, landmarks
    )
    products = _compute_error_inner_products(evaluator, first, second, landmarks, at_landmarks)
    cross_term = evaluator.compute_mean(first, second)
    self_term = first.weights @ at_first + second.weights @ at_second - cross_term - products[0, 1]
    estimate = (
        2 * centers.weights @ at_centers - evaluator.compute_mean(centers, centers) - self_term
    )

    squared_difference = (
        2 * cross_term
        - evaluator.compute_mean(first, first)
        - evaluator.compute_mean(second, second)
    )
    squared_difference_in_span = products[0, 0] - 2 * products[0, 1] + products[1, 1]
    return estimate, abs(squared_difference - squared_difference_in_span) / 2 + _RTOL * cross_term


def _estimate_distance(
    sample: WeightedSample,
    points: WeightedSample,
    kernel: Kernel,
    workers: Workers,
) -> float | None:
    """Return an estimate of D, or None if D^2 cannot be distinguished from its error."""
    scale = compute_power_of_two_scale(compute_max_abs(sample.X, points.X))
    evaluator = _KernelMeanEvaluator(kernel.rescale(scale), scale, workers)
    with limit_blas_threads():
        squared_distance, error_bound = _estimate_squared_distance(evaluator, sample, points)
    is_smooth = kernel.bandwidth > 0
    if squared_distance <= _MIN_ESTIMATE_TO_ERROR_RATIO * error_bound * is_smooth:
        return None
    return float(np.sqrt(squared_distance) * scale ** (kernel.degree / 2))


def compute_squared_distance(
    X: Matrix,
    sample_weight: Array,
    centers: Array,
    weights: Array,
    kernel: Kernel,
    workers: Workers,
) -> float:
    """Return D^2 between `X` and `centers`: exact if that is cheap or the estimate unreliable."""
    sample = WeightedSample.from_samples(X, sample_weight)
    _, subsample_size = _select_sample_sizes(len(centers), kernel)
    distance = None
    if len(sample) > max(_MAX_EXACT_SAMPLES, 4 * subsample_size):
        points = WeightedSample(centers, np.arange(len(centers)), weights)
        distance = _estimate_distance(sample, points, kernel, workers)
    if distance is None:
        distance = compute_energy_distance(X, centers, sample_weight, weights, kernel, workers)
    return distance * distance
