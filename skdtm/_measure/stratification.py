"""Stratified sampling: one point from each of many compact strata of equal weight.

Every region is then represented in proportion to its weight, which simple random sampling achieves
only approximately. The strata come from recursive median splits, each along the principal axis of
the partition that it splits.

The sample depends only on the geometry of the points: not on the order of the samples or features,
nor on a common factor in the values or the weights. Only sparse input, whose features are hashed,
depends on the order of the features.
"""

import numpy as np
from scipy import sparse

from skdtm._measure.nan_euclidean import has_nan
from skdtm._search.pca_bounds import INITIAL_COMPONENTS, fit_pca_projector
from skdtm._utils.arrays import (
    Array,
    Matrix,
    argsort_labels,
    argsort_stably,
    compute_bounding_box,
    compute_squared_norms,
    generate_row_chunks,
    hash_features,
)
from skdtm._utils.pairwise import compute_safe_scale
from skdtm._utils.parallel import concatenate_chunks, map_chunks
from skdtm._utils.stats import sample_systematic

# Candidates per stratum. More take longer, and lower the error in low dimension.
_SAMPLES_PER_STRATUM = 32
# Iterations that refine each split axis. With none, the error in high dimension is 10% larger.
_AXIS_ITERATIONS = 2
_PCA_SAMPLE_SIZE = 1024
_N_HASHED_FEATURES = 128  # for wide sparse input


def _quantize_values(values: Array) -> Array:
    """Round `values` so that those differing only by rounding error tie in a stable sort."""
    magnitudes = np.abs(values[values != 0])
    if len(magnitudes) == 0:
        return values
    step = np.median(magnitudes) * 2.0**-32
    with np.errstate(over="ignore"):
        return np.rint(values / step).clip(-1e100, 1e100)


class _CenteredRows:
    """Returns rows as dense offsets from the mean, with zero for a missing value."""

    def __init__(self, points: Matrix) -> None:
        self.points = (
            hash_features(points, _N_HASHED_FEATURES) if sparse.issparse(points) else points
        )
        self.has_nan = has_nan(self.points)
        self.scale = compute_safe_scale(compute_bounding_box(self.points))
        self.mean = np.zeros(self.points.shape[1])
        chunks = generate_row_chunks(*self.points.shape)
        totals = sum(map_chunks(lambda rows: np.einsum("ij->j", self(rows)), chunks))
        self.mean = self.mean + totals / len(self.points)

    def __call__(self, rows: slice) -> Array:
        offsets = self.points[rows] / self.scale
        offsets -= self.mean
        return np.nan_to_num(offsets, copy=False) if self.has_nan else offsets


def compute_radial_order(points: Matrix, order: Array) -> Array:
    """Return the indices of `points` by distance from their mean, with ties broken by `order`."""
    centered = _CenteredRows(points)
    chunks = generate_row_chunks(*centered.points.shape)
    squared_norms = concatenate_chunks(lambda rows: compute_squared_norms(centered(rows)), chunks)
    return order[argsort_stably(_quantize_values(squared_norms)[order])]


def _compute_split_coordinates(points: Matrix) -> Array:
    """Return the PCA coordinates of `points`, in which the strata are split."""
    centered = _CenteredRows(points)
    subsample = centered(slice(None, None, points.shape[0] // _PCA_SAMPLE_SIZE + 1))
    projector = fit_pca_projector(subsample, min(INITIAL_COMPONENTS, *subsample.shape))
    chunks = generate_row_chunks(*centered.points.shape)
    coordinates = np.concatenate([projector(centered(rows)) for rows in chunks])
    if projector.axes.shape[1] == subsample.shape[1]:
        coordinates = coordinates[:, :-1]  # the residual norm is zero
    coordinates = _quantize_values(coordinates)
    # The sign of an axis is arbitrary, so choose the one with nonnegative skewness.
    skews = np.einsum("ij,ij,ij->j", coordinates, coordinates, coordinates)
    return coordinates * np.where(skews < 0, -1, 1)


def _project_on_principal_axes(coordinates: Array, sizes: Array) -> Array:
    """Project each row of `coordinates` on the principal axis of its partition.

    The partitions are consecutive runs of rows, of lengths `sizes`.
    """
    rows = np.arange(len(coordinates))
    normalized_weights = (1 / sizes).repeat(sizes)
    membership = sparse.csr_array((normalized_weights, rows, np.append(0, np.cumsum(sizes))))

    def sum_by_partition(values: Array, factors: Array) -> Array:
        membership.data = factors
        return membership @ values

    offsets = coordinates - sum_by_partition(coordinates, normalized_weights).repeat(sizes, axis=0)
    widest_features = sum_by_partition(np.abs(offsets), normalized_weights).argmax(axis=1)
    projections = offsets[rows, widest_features.repeat(sizes)]
    # Align each axis with the line between the means of its two sides, which is robust to outliers.
    for _ in range(_AXIS_ITERATIONS):
        axes = sum_by_partition(offsets, np.sign(projections))
        projections = np.einsum("ij,ij->i", offsets, axes.repeat(sizes, axis=0))
    return projections


def _argsort_within_labels(values: Array, labels: Array) -> Array:
    """Compute ``np.lexsort((values, labels))``, several times faster."""
    order = argsort_stably(values)
    return order[argsort_labels(labels[order])]


def _assign_strata(coordinates: Array, weights: Array, n_strata: int) -> tuple[Array, Array]:
    """Return the row indices sorted by stratum, and the stratum of each in that order."""
    order = np.arange(len(coordinates))
    weights = weights * (n_strata / weights.sum())
    # Each partition covers the strata between two consecutive boundaries. Each iteration bisects
    # all the partitions.
    boundaries = np.array([0, n_strata])
    while True:
        weight_midpoints = np.cumsum(weights[order]) - weights[order] / 2
        # The offset keeps rounding errors from breaking ties.
        labels = np.searchsorted(boundaries[1:-1], weight_midpoints + 1e-7)
        if len(boundaries) > n_strata:
            return order, labels
        sizes = np.bincount(labels)
        projections = _project_on_principal_axes(coordinates.take(order, axis=0), sizes[sizes > 0])
        order = order[_argsort_within_labels(projections, labels)]
        new_boundaries = (boundaries[:-1] + boundaries[1:]) // 2
        boundaries = np.union1d(boundaries, new_boundaries)


def _select_best_sample(
    coordinates: Array, weights: Array, samples: list[tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Return the one of `samples`, each indices and weights, whose DTM at m = 1 is most accurate.

    For centered points x, the squared DTM at y is |y|^2 - 2 y . mean(x) + mean(|x|^2). Its error is
    averaged over the points y, whose principal `coordinates` are uncorrelated.
    """
    if len(samples) == 1:
        return samples[0]
    offsets = coordinates / max(np.abs(coordinates).max(), 1)
    offsets -= np.average(offsets, axis=0, weights=weights)
    deviations = np.sqrt(np.average(offsets**2, axis=0, weights=weights))
    moments = np.column_stack([2 * deviations * offsets, compute_squared_norms(offsets)])
    moments -= np.average(moments, axis=0, weights=weights)
    return min(
        samples, key=lambda sample: np.square(sample[1] / weights.sum() @ moments[sample[0]]).sum()
    )


def draw_stratified_sample(
    points: Matrix,
    weights: Array,
    order: Array,
    size: int,
    random_state: np.random.RandomState,
    n_trials: int = 1,
) -> tuple[Array, Array]:
    """Return `size` of the unique indices in `order`, and the weight that each represents.

    Points with more weight than a stratum are all kept, with their weights unchanged. `order` comes
    from `compute_radial_order`. Of `n_trials` samples, the one that best preserves the mean and the
    variance is returned.
    """
    selected, candidate_weights = sample_systematic(
        weights[order], _SAMPLES_PER_STRATUM * size, random_state.uniform()
    )
    candidates = order[selected]

    coordinates = _compute_split_coordinates(points[candidates])
    stratum_weight = sample_systematic(candidate_weights, size)[1].min()
    stratum_order, strata = _assign_strata(
        coordinates, np.minimum(candidate_weights, stratum_weight), size
    )

    samples = []
    for _ in range(n_trials):
        random_keys = random_state.uniform(size=len(candidates))
        shuffled = stratum_order[_argsort_within_labels(random_keys, strata)]
        selected, sample_weights = sample_systematic(
            candidate_weights[shuffled], size, random_state.uniform()
        )
        samples.append((shuffled[selected], sample_weights))
    selected, sample_weights = _select_best_sample(coordinates, candidate_weights, samples)
    return candidates[selected], sample_weights
