"""Divide and conquer for large K: partitions of at most a few hundred centers.

The solver's time is at least quadratic in the number of centers. The samples are therefore bisected
recursively along their principal axis, and each partition is compressed independently. The error
measure of a partition has zero mass and nearly zero mean, so the errors of different partitions
barely interact.

The remaining loss is along the partition boundaries. A *region*, the union of a few adjacent
partitions, is refined jointly for a few final steps, which recovers most of it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skdtm._energy.weighted_sample import Scaling, WeightedSample
from skdtm._search.pca_bounds import fit_pca_projector
from skdtm._utils.arrays import Array, generate_slices
from skdtm.compression._problem import Problem
from skdtm.compression._sampling import draw_stratified_subsample

# Partitions of 64 centers take half the time and increase D^2 by 10%.
MAX_PARTITION_CENTERS = 256
# The time of a step, per center, is proportional to this.
_MAX_REGION_CENTERS = 1024
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 have the lowest discrepancy
_PCA_SAMPLE_SIZE = 1024


class Partition(NamedTuple):
    sample_indices: Array  # indices into the sample
    center_indices: Array  # indices among the K centers


def _take_samples(problem: Problem, sample_indices: Array) -> WeightedSample:
    weights = problem.sample.weights[sample_indices]
    return problem.sample.take(sample_indices, weights / weights.sum())


def _get_center_weights(problem: Problem, center_indices: Array) -> Array:
    return problem.weights[center_indices] + 1e-300  # all of them may be zero


def _compute_allocation_weights(problem: Problem, rng: np.random.Generator) -> Array:
    """Return the weight of each sample in the allocation of centers to partitions.

    Fixed center weights must match the mass. Optimal ones need not, so centers go where they reduce
    D^2 most. They follow a stratified subsample, which overrepresents dispersed or distant clusters
    relative to their mass.
    """
    sample = problem.sample
    if not problem.optimizes_weights:
        return sample.weights
    subsample = draw_stratified_subsample(sample, problem.scaling, len(problem.weights), rng)
    return np.isin(sample.index, subsample.index).astype(np.float64)


def _project_on_principal_axis(sample: WeightedSample, scaling: Scaling) -> tuple[Array, Array]:
    """Return the principal axis of `sample`, and the projections of its rows on that axis."""
    subsample = scaling.transform(sample.select_subsample(_PCA_SAMPLE_SIZE)[0])
    axis = fit_pca_projector(subsample, 1).axes[:, 0]
    chunks = generate_slices(len(sample), sample.limit_sample_size(len(sample)))
    projections = [sample.transform_rows(chunk, scaling) @ axis for chunk in chunks]
    return axis, np.concatenate(projections)


def _bisect_partition(
    problem: Problem, partition: Partition, allocation_weights: Array, max_centers: int
) -> tuple[Partition, Partition]:
    axis, projections = _project_on_principal_axis(
        _take_samples(problem, partition.sample_indices), problem.scaling
    )
    sample_indices = partition.sample_indices[np.argsort(projections, kind="stable")]
    center_indices = partition.center_indices
    if isinstance(problem.init, np.ndarray):
        center_indices = center_indices[
            np.argsort(problem.init[center_indices] @ axis, kind="stable")
        ]

    # The first half gets an integer number of partitions, so all have about as many centers.
    n_partitions = math.ceil(len(center_indices) / max_centers)
    n_first = len(center_indices) * (n_partitions // 2) // n_partitions
    weights = _get_center_weights(problem, center_indices)
    first_fraction = weights[:n_first].sum() / weights.sum()

    midpoints = (
        np.cumsum(allocation_weights[sample_indices]) - allocation_weights[sample_indices] / 2
    )
    split_index = np.searchsorted(
        midpoints, first_fraction * allocation_weights[sample_indices].sum()
    )
    # Keep at least one sample per center on each side.
    split_index = np.clip(
        split_index, n_first, len(sample_indices) - (len(center_indices) - n_first)
    )
    # Each partition keeps the order of the sample, in which consecutive rows are close.
    first = Partition(np.sort(sample_indices[:split_index]), center_indices[:n_first])
    second = Partition(np.sort(sample_indices[split_index:]), center_indices[n_first:])
    return first, second


def _split_recursively(
    problem: Problem, partition: Partition, allocation_weights: Array, max_centers: int
) -> list[Partition]:
    if len(partition.center_indices) <= max_centers:
        return [partition]
    first, second = _bisect_partition(problem, partition, allocation_weights, max_centers)
    return _split_recursively(problem, first, allocation_weights, max_centers) + _split_recursively(
        problem, second, allocation_weights, max_centers
    )


def _interleave_by_weight(weights: Array) -> Array:
    """Return a permutation in which every contiguous range has a similar mix of `weights`."""
    order = np.argsort(weights, kind="stable")
    return order[np.argsort(np.arange(len(weights)) * _GOLDEN_RATIO % 1)]


def split_problem(
    problem: Problem, rng: np.random.Generator
) -> tuple[list[Partition], list[Partition]]:
    """Return the regions and all their partitions. The sample must have at least K rows."""
    allocation_weights = _compute_allocation_weights(problem, rng)
    root = Partition(np.arange(len(problem.sample)), _interleave_by_weight(problem.weights))
    regions = _split_recursively(problem, root, allocation_weights, _MAX_REGION_CENTERS)
    partitions = []
    for region in regions:
        partitions += _split_recursively(problem, region, allocation_weights, MAX_PARTITION_CENTERS)
    return regions, partitions


def make_subproblem(parent: Problem, partition: Partition) -> Problem:
    """Return `partition` as a separate problem, recentered to maximize float32 precision."""
    sample = _take_samples(parent, partition.sample_indices)
    origin = np.median(sample.select_subsample(_PCA_SAMPLE_SIZE)[0], axis=0)
    scaling = Scaling(origin, parent.scaling.scale)
    init = parent.init
    if isinstance(init, np.ndarray):
        init = scaling.transform(parent.scaling.inverse_transform(init[partition.center_indices]))
    weights = _get_center_weights(parent, partition.center_indices)
    return replace(
        parent,
        source=sample,
        scaling=scaling,
        weights=weights / weights.sum(),
        init=init,
        n_partitions=math.ceil(len(parent.weights) / len(weights)),
    )
