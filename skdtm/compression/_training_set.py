"""Small training sets that preserve the statistics of a random sample, but fit better.

Estimators compute many quantities that ignore `sample_weight`: class counts, variances, noise
levels and inner cross-validation folds. Each class therefore gets points in proportion to its size,
and a regressor gets original samples, whose targets keep their noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from skdtm._energy.weighted_sample import WeightedSample, is_wide
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_bounding_box,
    compute_power_of_two_scale,
    generate_row_chunks,
    group_indices_by_label,
    hash_features,
    to_dense,
)
from skdtm._utils.stats import draw_systematic_indices
from skdtm.compression._assignment import find_nearest_centers

_MIN_POINTS_PER_CLASS = 5  # enough for a variance and for the default number of inner folds
_N_HASHED_FEATURES = 128  # dimension in which wide sparse samples are compared

# Maps (X, sample weights, n_points) to (points, normalized weights, row indices or None).
type CompressFunction = Callable[[Matrix, Array, int], tuple[Array, Array, Array | None]]


class TrainingSet(NamedTuple):
    points: Matrix
    weights: Array
    source_indices: Array  # for each point, a row of X with the same target
    is_subset: bool  # whether the points equal those rows


def apportion_counts(weights: Array, total: int, min_count: Any = 1) -> Array:
    """Return integers of at least `min_count`, proportional to `weights`, that sum to `total`."""
    counts = np.full(len(weights), min_count)
    for _ in range(total - counts.sum()):
        counts[np.argmax(weights / (counts + 0.5))] += 1
    return counts


def _compute_weighted_stds(X: Matrix, weights: Array) -> Array:
    normalized_weights = weights / weights.sum()
    origin = to_dense(X[[weights.argmax()]])
    chunks = list(generate_row_chunks(*X.shape))
    mean = np.zeros(X.shape[1])
    max_offset = 0.0
    for chunk in chunks:
        offsets = to_dense(X[chunk]) - origin
        mean += normalized_weights[chunk] @ offsets
        max_offset = max(max_offset, np.abs(offsets).max())

    scale = compute_power_of_two_scale(max_offset)  # avoids overflow and underflow in the squares
    variances = np.zeros(X.shape[1])
    for chunk in chunks:
        centered = to_dense(X[chunk]) - origin - mean
        variances += normalized_weights[chunk] @ (centered / scale) ** 2
    return np.sqrt(variances) * scale


def compute_feature_scales(X: Matrix, weights: Array) -> Array:
    """Return the weighted standard deviation of each feature of `X`, with 0 replaced by 1.

    For wide sparse `X`, where that would inflate rare features, use the maximum absolute value.
    """
    scales = (
        np.abs(compute_bounding_box(X)).max(axis=0)
        if is_wide(X)
        else _compute_weighted_stds(X, weights)
    )
    return np.where(scales > 0, scales, 1)


def scale_features(X: Matrix, scales: Array) -> Matrix:
    return X @ sparse.diags_array(1 / scales) if sparse.issparse(X) else X / scales


def embed_samples(X: Matrix, scales: Array, targets: Array | None, weights: Array) -> Matrix:
    """Return the coordinates in which the samples of `X` are compared.

    `targets` are appended as columns, scaled to the same total variance as the features.
    """
    embedding = scale_features(X, scales)
    embedding = hash_features(embedding, _N_HASHED_FEATURES) if is_wide(X) else embedding
    if targets is None:
        return embedding
    target_columns = to_dense(targets).reshape(len(targets), -1)
    total_std = np.hypot.reduce(_compute_weighted_stds(embedding, weights), initial=0) or 1.0
    target_columns = (
        target_columns
        / compute_feature_scales(target_columns, weights)
        * (total_std / np.sqrt(target_columns.shape[1]))
    )
    if sparse.issparse(embedding):
        return sparse.hstack([embedding, target_columns], "csr")
    return np.hstack([embedding, target_columns])


@dataclass(frozen=True)
class ClassSamples:
    """The samples grouped by class. Without class labels, there is a single group."""

    X: Matrix
    scales: Array
    samples: list[WeightedSample]  # in the coordinates of `embed_samples`
    masses: Array

    @classmethod
    def from_samples(
        cls, X: Matrix, scales: Array, embedding: Matrix, labels: Array, weights: Array
    ) -> ClassSamples:
        samples = []
        masses = []
        for indices in group_indices_by_label(labels, np.unique(labels[weights > 0])):
            class_sample = WeightedSample.from_samples(
                embedding if len(indices) == len(labels) else embedding[indices], weights[indices]
            )
            samples.append(
                WeightedSample(embedding, indices[class_sample.index], class_sample.weights)
            )
            masses.append(weights[indices].sum())
        return cls(X, scales, samples, np.array(masses))

    def _concatenate_classes(self, class_sets: list[TrainingSet]) -> TrainingSet:
        points, class_weights, source_indices, is_subset = zip(*class_sets, strict=True)
        weights = np.concatenate(
            [
                point_weights * mass
                for point_weights, mass in zip(class_weights, self.masses, strict=True)
            ]
        )
        stacked = sparse.vstack(points, "csr") if is_wide(self.X) else np.vstack(points)
        return TrainingSet(stacked, weights, np.concatenate(source_indices), all(is_subset))

    def _take_rows(self, indices: Array, weights: Array) -> TrainingSet:
        points = self.X[indices]
        return TrainingSet(points if is_wide(points) else to_dense(points), weights, indices, True)

    def balance_masses(self) -> ClassSamples:
        return replace(self, masses=np.full(len(self.masses), self.masses.mean()))

    def sample_systematically(self, n_points: int, power: float = 1) -> TrainingSet:
        """Draw a systematic sample, possibly with repeats, allocated by `masses**power`."""
        counts = apportion_counts(self.masses**power, n_points)
        class_sets = []
        for sample, count in zip(self.samples, counts, strict=True):
            indices = sample.index[draw_systematic_indices(sample.weights, count)]
            class_sets.append(self._take_rows(indices, np.full(count, 1 / count)))
        return self._concatenate_classes(class_sets)

    def propose_allocations(self, n_points: int, power: float = 1) -> list[Array]:
        """Return candidate numbers of points per class.

        The first allocation is proportional to `masses`. If it leaves a class with few points, a
        second one is proportional to `masses**power`, with a minimum per class.
        """
        proportional = apportion_counts(self.masses, n_points)
        class_sizes = np.array(list(map(len, self.samples)))
        max_reserved = max(1, n_points // (2 * len(class_sizes)))
        min_counts = np.minimum(class_sizes, min(_MIN_POINTS_PER_CLASS, max_reserved))
        adjusted = apportion_counts(self.masses**power, n_points, min_counts)

        is_small = proportional < np.minimum(2 * _MIN_POINTS_PER_CLASS, class_sizes)
        would_increase = adjusted > proportional + 1
        is_below_min = proportional < min_counts
        if (is_below_min | (is_small & would_increase)).any():
            return [proportional, adjusted]
        return [proportional]

    def compress_classes(self, compress: CompressFunction, counts: Array) -> TrainingSet:
        pairs = zip(self.samples, counts, strict=True)
        return self._concatenate_classes(
            [self._compress_class(compress, sample, int(count)) for sample, count in pairs]
        )

    def _compress_class(
        self, compress: CompressFunction, sample: WeightedSample, count: int
    ) -> TrainingSet:
        if len(sample) <= count:  # repeats keep the class counts proportional
            n_repeats = apportion_counts(sample.weights, count)
            return self._take_rows(
                sample.index.repeat(n_repeats), (sample.weights / n_repeats).repeat(n_repeats)
            )
        embedding = sample.X[sample.index]
        centers, weights, indices = compress(embedding, sample.weights, count)
        if indices is not None:
            return self._take_rows(sample.index[indices], weights)
        if is_wide(self.X):
            _, labels = find_nearest_centers(embedding, centers)
            points, weights = self._compute_cluster_means(sample, labels)
        else:
            # Clip to the feature ranges: estimators of counts or fractions reject negative values.
            points = (centers * self.scales).clip(*compute_bounding_box(self.X[sample.index]))
        return TrainingSet(points, weights, sample.index[:1].repeat(len(weights)), False)

    def _compute_cluster_means(self, sample: WeightedSample, labels: Array) -> tuple[Matrix, Array]:
        """Return the mean and the weight of each cluster in `labels`.

        Free centers would be dense, whereas the means have no more nonzeros than the samples.
        """
        labels = np.unique(labels, return_inverse=True)[1]
        weights = np.bincount(labels, sample.weights)
        entries = sample.weights / weights[labels], (labels, sample.index)
        means = sparse.csr_array(entries, shape=(len(weights), self.X.shape[0])) @ self.X
        means.indices, means.indptr = sparse.safely_cast_index_arrays(means)  # libsvm needs int32
        return means, weights
