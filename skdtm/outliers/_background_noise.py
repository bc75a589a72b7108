"""Detection of background noise: samples that are uniform in the bounding box.

A noise sample's leave-one-out DTM is distributed as the DTM of a uniform point in the box, in any
dimension (the Slivnyak-Mecke theorem). Let u be the fraction of uniform points whose DTM exceeds a
sample's: the fraction of the box with a lower density than at the sample. Noise has a uniform u,
and the samples of clusters have a u near 1.

The density of the samples over u is therefore their density over the box, in ascending order. Near
u = 0 it is the fraction of noise, or 0 if the box has empty regions. A sample is flagged where the
density is below both

    `_NOISE_DENSITY_FACTOR` * the density near u = 0,
    the density of the denser half of the samples / `_MIN_DENSITY_CONTRAST`.

Noise surrounds the clusters. Sparse samples that do not are part of the distribution: a uniform
cluster beside a dense one, the middle of a U-shaped density, or the upper range of a log-uniform
one.
"""

from collections.abc import Callable

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array
from skdtm._utils.stats import compute_upper_quantile
from skdtm.outliers._noise_box import NoiseBox
from skdtm.outliers._robust_stats import (
    MIN_CLUSTER_MASS,
    MIN_NEIGHBORS,
    compute_sqrt_weights,
)

# The fraction of the box, of lowest density, in which the noise is estimated. A larger value
# detects fainter noise, and mistakes more tails for noise.
_LOW_DENSITY_VOLUME = 0.3
# A sample is kept if its density is this multiple of the noise density. A larger value flags more
# noise, and more of the clusters' boundaries.
_NOISE_DENSITY_FACTOR = 2.3
# Minimum ratio of the bulk density to a flagged sample's. A smaller value flags clean data.
_MIN_DENSITY_CONTRAST = 5.5
# The contrast doubles at this sample size, where the tails of one cluster can look uniform.
_SMALL_SAMPLE_SIZE = 100
_N_PILOT_SAMPLES = 64


def _estimate_noise_density(u: Array, normalized_weights: Array, is_on_edge: Array) -> float:
    """Return the density of the samples near u = 0. Uniform noise has that density at every u."""
    # Some samples define the box, so up to `MIN_NEIGHBORS` on its edge are no evidence of noise.
    discount = MIN_NEIGHBORS / max(is_on_edge.sum(), MIN_NEIGHBORS)
    discounted_weights = normalized_weights * (1 - discount * is_on_edge)
    # Integrates to 1.
    triangular_kernel = (1 - u / _LOW_DENSITY_VOLUME).clip(0) * 2 / _LOW_DENSITY_VOLUME
    return float(discounted_weights @ triangular_kernel)


def _estimate_bulk_density(u: Array, normalized_weights: Array) -> float:
    """Return the density of the denser half of the samples, which spans the median `u` to 1."""
    median_u = compute_upper_quantile(u, normalized_weights, 0.5)
    return 0.5 / max(1 - median_u, 1e-300)


def _compute_fraction_below_density(density: float, u: Array, normalized_weights: Array) -> float:
    """Return the fraction of the samples whose density is below `density`. `u` is ascending.

    Up to u, that density would hold ``density * u`` of the samples. The deficit grows while their
    density is lower and shrinks once it is higher, so it peaks at the crossing.
    """
    cumulative_fraction = np.cumsum(normalized_weights) - normalized_weights
    deficit = density * u - cumulative_fraction
    return float(cumulative_fraction[deficit.argmax()])


def compute_noise_threshold(
    measure: EmpiricalMeasure,
    training_dtm: Array,
    is_gross_error: Array,
    bounds: Array | None,
    compute_query_dtm: Callable[[Array], Array],
) -> float:
    """Return the DTM above which a point is background noise, or inf if there is no such noise.

    `training_dtm` is the leave-one-out DTM, and `compute_query_dtm` uses the same mass. Points
    where `is_gross_error` are ignored.
    """
    if bounds is None:
        return np.inf
    box = NoiseBox.from_bounds(measure, bounds)
    uniform_samples = box.uniform_samples
    rows = box.find_points_without_frequent_values()
    rows = rows[~is_gross_error[rows]]
    if len(rows) == 0:
        return np.inf

    # In high dimensions the box is mostly empty, which a pilot sample suffices to show.
    if training_dtm[rows].max() < np.median(compute_query_dtm(uniform_samples[:_N_PILOT_SAMPLES])):
        return np.inf

    # A sample with a larger DTM than every uniform point is not noise from this box.
    uniform_dtm = np.sort(compute_query_dtm(uniform_samples))
    rows = rows[training_dtm[rows] <= uniform_dtm[-1]]
    if len(rows) == 0:
        return np.inf

    # Sort the samples by ascending density.
    rows = rows[np.argsort(-training_dtm[rows])]
    row_dtm = training_dtm[rows]
    u = 1 - np.searchsorted(uniform_dtm, row_dtm) / len(uniform_samples)
    normalized_weights = compute_sqrt_weights(measure)[rows]
    normalized_weights /= normalized_weights.sum()

    # Only the low-density region contributes to the noise density.
    is_low_density = u < _LOW_DENSITY_VOLUME
    is_on_edge = np.zeros(len(rows), dtype=bool)
    is_on_edge[is_low_density] = box.is_on_edge(rows[is_low_density])

    # Without `bulk_limit`, clean data that fills its box would all be noise.
    noise_limit = _NOISE_DENSITY_FACTOR * _estimate_noise_density(u, normalized_weights, is_on_edge)
    min_contrast = _MIN_DENSITY_CONTRAST * (1 + _SMALL_SAMPLE_SIZE / len(rows))
    bulk_limit = _estimate_bulk_density(u, normalized_weights) / min_contrast
    noise_fraction = _compute_fraction_below_density(
        min(noise_limit, bulk_limit), u, normalized_weights
    )
    if noise_fraction <= 0:
        return np.inf

    threshold = compute_upper_quantile(row_dtm, normalized_weights, noise_fraction)
    if threshold == 0:  # all but the duplicates are noise, so put the threshold in between
        threshold = row_dtm.min(where=row_dtm > 0, initial=np.inf) / 2

    # A few sparse samples are as likely the tails of a cluster, and are left to the other rules.
    is_noise = row_dtm > threshold
    if is_noise.sum() <= MIN_NEIGHBORS:
        return np.inf
    # Fainter noise than this does not span its box, and costs little if it is a mistake.
    is_abundant = noise_fraction > 2 * MIN_CLUSTER_MASS
    if is_abundant and not box.surrounds_inliers(rows[is_noise], rows[~is_noise]):
        return np.inf
    # A rare combination of discrete values is sparse too, but is no evidence of noise.
    if not box.has_inlier_categories(rows[is_noise], rows[~is_noise]):
        return np.inf
    return float(threshold)
