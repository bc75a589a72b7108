"""The bounded coreset behind `partial_fit`: weighted rows distributed like the entire stream.

Following the gradient of each batch would forget the earlier batches, which fails on a sorted
stream. Compressing a coreset of all batches does not depend on their order.
"""

from dataclasses import dataclass

import numpy as np

from skdtm._energy.distance import compute_energy_distance
from skdtm._energy.kernels import Kernel
from skdtm._energy.weighted_sample import Scaling, WeightedSample, is_wide
from skdtm._utils.arrays import Array, Matrix, stack_rows, to_dense
from skdtm._utils.deduplication import find_unique_rows
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import sample_systematic
from skdtm.compression._objective import compute_spacings, estimate_error_scale
from skdtm.compression._sampling import draw_stratified_subsample, restore_duplicates

_SAMPLES_PER_CENTER = 64
_MIN_CORESET_SIZE = 4096
# Pending samples trigger a refit if ignoring them would increase D^2 by this fraction.
_MAX_RELATIVE_COST = 0.02
# Otherwise, the centers are refitted when this fraction of the mass is pending.
_MAX_PENDING_FRACTION = 0.01
_N_SCALE_SAMPLES = 64
_MAX_REFERENCE_CENTERS = 1024  # centers to which pending samples are compared


@serializable
@dataclass(frozen=True)
class Coreset:
    """Weighted rows that represent every sample of the stream so far."""

    points: Matrix  # sparse after a wide sparse batch
    weights: Array  # they sum to the total mass of the stream
    indices: Array  # of the points in the stream, or -1 for a point that is not a sample
    n_samples_seen: int
    pending_mass: float = 0.0  # added since the last refit


def _select_scale_samples(points: Matrix, weights: Array) -> Array:
    """Return enough distinct `points` to estimate the scale. Must be fast: it runs per batch."""
    rows = points[sample_systematic(weights, _N_SCALE_SAMPLES)[0]]
    return to_dense(rows[find_unique_rows(rows)[0]] if rows.shape[0] else rows)


def _check_range(coreset: Coreset, points: Matrix, masses: Array) -> None:
    """Raise if `points` are out of range: in the coreset, they would fail every later batch."""
    # Estimate the scale from earlier samples if possible: invalid ones may outweigh them.
    scale_samples = _select_scale_samples(coreset.points, coreset.weights)
    if len(scale_samples) <= _N_SCALE_SAMPLES // 4:
        scale_samples = _select_scale_samples(points, masses)
    sample = WeightedSample(points, np.arange(len(masses)), masses / masses.sum())
    sample.check_range(Scaling.from_points(scale_samples))


def update_coreset(
    coreset: Coreset,
    X: Matrix,
    weights: Array,
    n_centers: int,
    keep_duplicates: bool,
    rng: np.random.Generator,
) -> Coreset:
    """Return a new coreset that includes the batch `X`, whose mass is added to the pending mass.

    `keep_duplicates` retains duplicates of a high-weight row, so that several can be selected.
    """
    batch = WeightedSample.from_samples(X, weights)
    target_size = max(_MIN_CORESET_SIZE, _SAMPLES_PER_CENTER * n_centers)
    max_size = max(4 * n_centers, batch.limit_sample_size(target_size))
    if len(batch) > max_size:
        batch = draw_stratified_subsample(batch, batch.fit_scaling(), max_size, rng)
    if keep_duplicates:
        batch = restore_duplicates(batch, weights, n_centers)

    rows = X[batch.index] if is_wide(X) else batch.get_rows(slice(None))
    points = stack_rows([coreset.points, rows])
    masses = np.append(coreset.weights, batch.weights * weights.sum())
    indices = np.append(coreset.indices, coreset.n_samples_seen + batch.index)
    _check_range(coreset, points, masses)

    # The coreset may grow by 25%, so that small batches do not each trigger subsampling.
    if len(masses) > 1.25 * max_size:
        merged = WeightedSample.from_samples(points, masses)
        kept = draw_stratified_subsample(merged, merged.fit_scaling(), max_size, rng)
        if keep_duplicates:
            kept = restore_duplicates(kept, masses, n_centers)
        points = points[kept.index]
        indices = indices[kept.index]
        masses = kept.weights * masses.sum()

    n_samples_seen = coreset.n_samples_seen + len(weights)
    return Coreset(points, masses, indices, n_samples_seen, coreset.pending_mass + weights.sum())


def is_stale(coreset: Coreset) -> bool:
    return bool(coreset.pending_mass >= _MAX_PENDING_FRACTION * coreset.weights.sum())


def has_changed(coreset: Coreset, centers: Array, weights: Array, kernel: Kernel) -> bool:
    """Return whether the pending samples have enough mass or distance to require a refit."""
    masses = coreset.weights
    pending_fraction = coreset.pending_mass / masses.sum()
    # So much mass requires a refit even if it is distributed like the earlier samples.
    if pending_fraction**2 > _MAX_RELATIVE_COST:
        return True
    newest_first = np.argsort(-coreset.indices)
    n_pending = np.searchsorted(np.cumsum(masses[newest_first]), 0.999 * coreset.pending_mass) + 1
    pending = newest_first[:n_pending]
    pending = pending[masses[pending] > 0]
    if len(pending) == 0:
        return False
    scaling = Scaling.from_points(_select_scale_samples(coreset.points, masses))
    rows = WeightedSample(coreset.points, pending, masses[pending]).transform_rows(
        slice(None), scaling
    )
    kernel = kernel.rescale(scaling.scale)
    # A subsample represents the centers. The D^2 of all centers is proportionally smaller.
    center_indices, reference_weights = sample_systematic(weights, _MAX_REFERENCE_CENTERS)
    reference_centers = scaling.transform(centers[center_indices])
    scale = (
        estimate_error_scale(compute_spacings(reference_centers), reference_weights, kernel)
        * len(center_indices)
        / len(weights)
    )
    cost = (
        pending_fraction
        * compute_energy_distance(
            rows, reference_centers, masses[pending], reference_weights, kernel
        )
    ) ** 2
    return cost > _MAX_RELATIVE_COST * scale
