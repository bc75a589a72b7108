"""Resampling of a weighted sample: stratified subsamples and replicas of high-weight rows.

For a subsample, rows are ordered so that consecutive ones are close, and split into strata. One row
of each stratum receives its total mass. That adds about mass^2 * width to D^2, so strata have less
mass where rows are far apart, and the jump to a distant cluster is always a boundary. This
preserves distant clusters of low weight.

With fixed center weights, a row that weighs more than one center needs several centers, so it is
replicated.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from skdtm._energy.weighted_sample import Scaling, WeightedSample
from skdtm._utils.arrays import (
    Array,
    compute_squared_norms,
    group_indices_by_label,
    hash_features,
    to_float,
)
from skdtm._utils.deduplication import find_unique_rows
from skdtm._utils.parallel import map_chunks
from skdtm._utils.stats import sample_systematic

_MAX_TREE_FEATURES = 32


def _compute_consecutive_squared_distances(sample: WeightedSample, scaling: Scaling) -> Array:
    """Return the squared distance from each row of `sample` to the next."""

    def compute_chunk(chunk: slice) -> Array:
        rows = to_float(sample.X[sample.index[chunk.start : chunk.stop + 1]])
        differences = rows[1:] - rows[:-1]
        differences /= scaling.scale
        return compute_squared_norms(differences)

    chunks = sample.generate_chunks(len(sample) - 1)
    return np.concatenate([np.empty(0), *map_chunks(compute_chunk, chunks)])


class Strata:
    """A partition of `sample` into at most `max_strata` ranges of consecutive rows."""

    def __init__(self, sample: WeightedSample, scaling: Scaling, max_strata: int) -> None:
        weights = sample.weights
        # A large jump needs a boundary even between low-weight rows: high-weight ones may follow.
        pair_masses = np.maximum(weights[1:] + weights[:-1], 0.1 / len(weights))
        boundary_weights = (
            pair_masses * (_compute_consecutive_squared_distances(sample, scaling) + 1e-20) ** 0.25
        )
        n_boundaries = max_strata - 1
        boundaries, _ = sample_systematic(boundary_weights, max(1, n_boundaries))
        self.first_indices = np.append(0, boundaries[:n_boundaries] + 1)
        self.last_indices = np.append(self.first_indices[1:], len(weights)) - 1
        self.sample = sample
        self.cumulative_weights = np.cumsum(weights)
        self.masses = np.add.reduceat(weights, self.first_indices)

    def draw_sample(self, rng: np.random.Generator) -> WeightedSample:
        """Draw one row from each stratum, with probability proportional to its weight."""
        mass_positions = (
            self.cumulative_weights[self.last_indices] - rng.random(len(self.masses)) * self.masses
        )
        indices = np.searchsorted(self.cumulative_weights, mass_positions).clip(
            self.first_indices, self.last_indices
        )
        return self.sample.take(indices, self.masses)


def draw_stratified_subsample(
    sample: WeightedSample,
    scaling: Scaling,
    max_size: int,
    rng: np.random.Generator,
    oversampling: int = 8,
) -> WeightedSample:
    """Return a weighted subsample of at most `max_size` rows.

    A k-d tree orders `oversampling` rows for each one kept. A larger value is slower and gives a
    more uniform subsample.
    """
    max_tree_size = max(max_size, sample.limit_sample_size(oversampling * max_size))
    if len(sample) > max_tree_size:
        sample = Strata(sample, scaling, max_tree_size).draw_sample(rng)
    if len(sample) <= max_size:
        return sample
    # Midpoint splits, unlike median splits, do not divide distant clusters.
    points = map_chunks(
        lambda chunk: hash_features(sample.transform_rows(chunk, scaling), _MAX_TREE_FEATURES),
        sample.generate_chunks(len(sample)),
    )
    order = KDTree(np.vstack(list(points)), leafsize=2, balanced_tree=False).indices
    return Strata(sample.take(order, sample.weights[order]), scaling, max_size).draw_sample(rng)


def _count_required_centers(sample: WeightedSample, n_centers: int) -> Array:
    # The tolerance keeps a rounding error from adding a center.
    return np.ceil(sample.weights * n_centers * (1 - 1e-9)).astype(np.intp)


def _repeat_rows(sample: WeightedSample, counts: Array) -> WeightedSample:
    return WeightedSample(
        sample.X, sample.index.repeat(counts), (sample.weights / counts).repeat(counts)
    )


def replicate_high_weight_rows(sample: WeightedSample, n_centers: int) -> WeightedSample:
    """Repeat each row once per center that it requires, so that it can span partitions."""
    return _repeat_rows(sample, _count_required_centers(sample, n_centers))


def restore_duplicates(
    sample: WeightedSample, sample_weight: Array, n_centers: int
) -> WeightedSample:
    """Replicate high-weight rows using their duplicates in X: no index may be selected twice."""
    n_required = _count_required_centers(sample, n_centers)
    high_weight_indices = np.flatnonzero(n_required > 1)
    if len(high_weight_indices) == 0:
        return sample
    _, inverse = find_unique_rows(sample.X)
    nonzero_indices = np.flatnonzero(sample_weight)
    duplicate_groups = group_indices_by_label(
        inverse[nonzero_indices], inverse[sample.index[high_weight_indices]]
    )
    counts = np.ones(len(sample), dtype=np.intp)
    counts[high_weight_indices] = np.minimum(
        n_required[high_weight_indices], [len(group) for group in duplicate_groups]
    )

    replicated = _repeat_rows(sample, counts)
    index = replicated.index.copy()
    starts = np.cumsum(counts) - counts
    for start, count, group in zip(
        starts[high_weight_indices], counts[high_weight_indices], duplicate_groups, strict=True
    ):
        index[start : start + count] = nonzero_indices[group[:count]]
    return replace(replicated, index=index)


def replace_repeated_indices(indices: Array, sample_weight: Array) -> Array:
    """Replace repeats in `indices` with unused rows of nonzero `sample_weight`, if available."""
    _, first_positions = np.unique(indices, return_index=True)
    repeat_positions = np.setdiff1d(np.arange(len(indices)), first_positions)
    unused_indices = np.setdiff1d(np.flatnonzero(sample_weight), indices)[: len(repeat_positions)]
    indices = indices.copy()
    indices[repeat_positions[: len(unused_indices)]] = unused_indices
    return indices
