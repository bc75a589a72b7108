"""Removal of repeated rows, which the resampling would treat as independent observations.

A duplicate row is either a *repeat* of one observation, as after a join or in the vertex list of a
mesh, or an independent draw from a discrete distribution. Repeats are removed. In discrete data the
counts are the distribution, so they are kept. That decision applies to both samples or to neither,
since it changes their signatures.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.near_duplicates import merge_near_duplicates
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks
from skdtm._utils.parallel import SERIAL
from skdtm.signature._resampling import SignatureConfig
from skdtm.signature._signature import select_samples

_MIN_DUPLICATED_ROWS = 6  # fewer are atoms of the distribution, such as a row of zeros
_MAX_COUNT_RATIO = 10  # a count this many times the expected one is not explained by repeats
_MIN_SIZE_RATIO = 1.5  # below this, collision probabilities cannot distinguish the two cases


class DeduplicatedSample(NamedTuple):
    X: Matrix
    multiplicities: Array  # the number of input rows that each row represents


def _find_first_duplicates(distances: Array) -> Array:
    """Return, for each row of a distance matrix, the first index at distance 0 up to round-off."""
    atol = 1e-6 * np.quantile(distances[:, :: len(distances) // 64 + 1], 0.25, 1, method="lower")
    atol[np.isinf(atol)] = 0
    chunks = generate_row_chunks(*distances.shape)
    is_zero_by_chunk = (distances[rows] <= atol[rows, None] for rows in chunks)
    first_indices = np.concatenate(
        [
            np.where(mask.any(axis=1), mask.argmax(axis=1), len(distances))
            for mask in is_zero_by_chunk
        ]
    )
    return np.minimum(first_indices, np.arange(len(distances)))


def _count_unique_rows(X: Matrix, config: SignatureConfig) -> tuple[Array, Array]:
    """Return the first index and the count of each point of `X`, with near duplicates merged."""
    if config.metric == "precomputed":
        labels = _find_first_duplicates(X)
    else:
        measure, inverse = EmpiricalMeasure.from_samples(
            X, np.ones(X.shape[0]), config.metric, config.params
        )
        _, merge_inverse = merge_near_duplicates(measure, SERIAL)
        labels = merge_inverse[inverse]
    _, first_indices, counts = np.unique(labels, return_index=True, return_counts=True)
    input_order = np.argsort(first_indices)  # the resampling depends on the order of the rows
    return first_indices[input_order], counts[input_order]


def _has_repeats(counts: Array) -> bool:
    return bool(np.count_nonzero(counts > 1) >= _MIN_DUPLICATED_ROWS)


def _is_discrete(X: Matrix, indices: Array, counts: Array, config: SignatureConfig) -> bool:
    """Return whether the rows `indices` have large, irregular `counts`, or lie on a lattice."""
    if not _has_repeats(counts):
        return False
    is_duplicated = counts > 1
    if np.median(counts[is_duplicated]) > _MAX_COUNT_RATIO * np.gcd.reduce(counts[is_duplicated]):
        return True

    # Where draws from a lattice coincide, they also occupy adjacent sites.
    nearest_config = replace(config, masses=np.array([1 / len(indices)]))
    distances = nearest_config.compute_signature(select_samples(X, indices, config.metric))[:, 0]
    lattice_spacing = distances[distances > 0].min(initial=np.inf)
    return bool(np.median(distances[is_duplicated]) <= 1.001 * lattice_spacing)


def _has_common_collision_probability(counts_by_sample: list[Array]) -> bool:
    """Return whether samples of different sizes have the duplicates of one discrete distribution.

    The probability that two rows are equal does not depend on the size n for independent draws, and
    is proportional to 1 / n for repeats.
    """
    smaller, larger = sorted(counts_by_sample, key=np.sum)
    size_ratio = larger.sum() / smaller.sum()
    smaller_probability, larger_probability = (
        (counts / counts.sum()) @ ((counts - 1) / max(1, counts.sum() - 1))
        for counts in (smaller, larger)
    )
    if size_ratio < _MIN_SIZE_RATIO or min(smaller_probability, larger_probability) == 0:
        return False
    return bool(abs(np.log(smaller_probability / larger_probability)) < np.log(size_ratio) / 2)


def _count_observations(counts: Array) -> Array:
    """Return 1 for each repeated row. Atoms keep their fraction of the total count."""
    if not _has_repeats(counts):
        return counts
    is_atom = counts > _MAX_COUNT_RATIO * np.median(counts[counts > 1])
    return np.where(is_atom, np.ceil(counts / counts[~is_atom].mean()), 1).astype(np.intp)


def remove_repeats(samples: list[Matrix], config: SignatureConfig) -> list[DeduplicatedSample]:
    """Return both `samples` with one row for each independent observation."""
    indices, counts = zip(*(_count_unique_rows(X, config) for X in samples), strict=True)

    # A common divisor of all the counts is due to repeats, even in discrete data.
    new_counts = [c // np.gcd.reduce(c) if _has_repeats(c) else c for c in counts]
    is_discrete = _has_common_collision_probability(new_counts) or any(
        _is_discrete(*arguments, config)
        for arguments in zip(samples, indices, new_counts, strict=True)
    )
    if not is_discrete:
        new_counts = [_count_observations(c) for c in new_counts]

    results = []
    for X, first_indices, old, new in zip(samples, indices, counts, new_counts, strict=True):
        if new.sum() < X.shape[0]:
            X = select_samples(X, np.repeat(first_indices, new), config.metric)
        results.append(DeduplicatedSample(X, np.repeat(old / new, new)))
    return results
