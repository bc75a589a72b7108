"""Detection of the outliers that the signature test removes from both samples.

An outlier has a DTM above a fence, q90 + 3 (q90 - median). Both samples use the larger of their two
fences. Under the null hypothesis they are then truncated alike, so the sampling noise of the fence
cancels from the statistic, and the null distribution need not reproduce it. If the medians differ
significantly, the common fence is relative to each median instead. A shape and its scaled copy then
lose the same rows, so trimming does not bias the effect size.

The DTM at mass m detects a distant cluster of mass below m. If the mass of a cluster is close to m,
chance decides in which sample it is detected. When the outlier fractions differ by enough to be
such a cluster, the detection is repeated at 2 m, and accepted if it brings them closer.
"""

import math

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import Workers
from skdtm.signature._resampling import SignatureConfig

# Independent of the test's `m`, so that all masses are tested on the same rows. A smaller mass
# detects more isolated rows, but its scores are noisy, which raises the level on heavy tails.
_MASS = 0.05
_MIN_NEIGHBORS = 3
_FENCE_FACTOR = 3  # a larger factor keeps more outliers, and a smaller one trims more of the tails
_MEDIAN_STANDARD_ERRORS = 2.5  # the intervals of two equal medians must almost always overlap
_NOISE_PER_TRIMMED_FRACTION = 4  # calibrated on the heavy tails of `bench_signature_level`

# A much larger sample is measured against a subsample, whose error is below the smaller's noise.
_MIN_REFERENCE_SIZE = 4096
_REFERENCE_SIZE_RATIO = 4


def _compute_outlier_scores(
    X: Matrix,
    mass: float,
    reference_size: int,
    config: SignatureConfig,
    rng: np.random.Generator,
    workers: Workers,
) -> Array:
    """Return the DTM of each row of `X` to at most `reference_size` of them."""
    n_samples = X.shape[0]
    masses = np.array([mass])
    if config.metric == "precomputed" and np.isinf(X.max()):
        # A connected component that suffices for the test's masses can be smaller than `mass`.
        X = np.minimum(X, 1e3 * float(X.max(where=np.isfinite(X), initial=0)))
    measure, inverse = EmpiricalMeasure.from_samples(
        X, np.ones(n_samples), config.metric, config.params
    )
    if n_samples <= reference_size:
        return measure.compute_training_dtm(masses, 2, workers)[inverse, 0]
    reference_indices = rng.choice(inverse, reference_size, replace=False)
    point_indices, counts = np.unique(reference_indices, return_counts=True)
    reference, _ = measure.restrict(point_indices, counts.astype(np.float64))
    return reference.compute_dtm(measure.rows, masses, 2, workers)[inverse, 0]


def _apply_fence(scores_by_sample: list[Array]) -> list[Array]:
    """Return a mask of the scores of each sample that exceed the common fence."""
    n_smaller = min(map(len, scores_by_sample))
    half_width = min(0.5, _MEDIAN_STANDARD_ERRORS * 0.5 / math.sqrt(n_smaller))
    levels = [0.5 - half_width, 0.5, 0.5 + half_width, 0.9]
    lower_bounds, medians, upper_bounds, upper_deciles = np.transpose(
        [np.quantile(scores, levels, method="nearest") for scores in scores_by_sample]
    )
    fences = upper_deciles + _FENCE_FACTOR * (upper_deciles - medians)
    fences *= 1 + 1e-4  # scores that tie up to round-off are not outliers

    scales_differ = lower_bounds.max() > upper_bounds.min() and lower_bounds.min() > 0
    scales = medians if scales_differ else np.ones(2)
    common_fence = (fences / scales).max()
    return [
        scores > common_fence * scale
        for scores, scale in zip(scores_by_sample, scales, strict=True)
    ]


def _compute_imbalance(outlier_masks: list[Array]) -> float:
    x_mask, y_mask = outlier_masks
    return float(abs(x_mask.mean() - y_mask.mean()))


def find_outliers(
    samples: list[Matrix], config: SignatureConfig, rng: np.random.Generator, workers: Workers
) -> list[Array]:
    """Return a mask of the outliers of each of the two `samples`."""
    n_smaller = min(X.shape[0] for X in samples)
    reference_size = max(_MIN_REFERENCE_SIZE, _REFERENCE_SIZE_RATIO * n_smaller)

    def compute_masks(mass: float) -> list[Array]:
        scores = [
            _compute_outlier_scores(X, mass, reference_size, config, rng, workers) for X in samples
        ]
        return _apply_fence(scores)

    mass = max(_MASS, _MIN_NEIGHBORS / n_smaller)
    masks = compute_masks(mass)
    if _compute_imbalance(masks) <= mass / 2:
        return masks
    extended_masks = [a | b for a, b in zip(masks, compute_masks(min(2 * mass, 1)), strict=True)]
    return min(masks, extended_masks, key=_compute_imbalance)


def compute_null_inflation(outlier_masks: list[Array]) -> float:
    """Return the factor by which trimming raises the noise of the statistic.

    If both samples lose rows, the fence usually cuts a tail, where the noise of the scores decides
    which rows remain. Resampling those rows does not reproduce that noise.
    """
    return 1 + _NOISE_PER_TRIMMED_FRACTION * min(float(mask.mean()) for mask in outlier_masks)
