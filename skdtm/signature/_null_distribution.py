"""Null distributions of the distance between two signatures.

**Half-samples.** A random half of N samples deviates from them as much as they deviate from their
distribution: halving the size doubles the variance, and sampling without replacement halves it. Two
independently drawn halves therefore differ as two samples of size N would, and the distance between
their signatures needs no rescaling. Complementary halves differ more, by a factor that depends on
the smoothness of the DTM in the measure, and no single divisor preserves both level and power.

**Few neighbors.** That argument holds if the DTM is smooth in the measure. When it averages only a
few neighbors, the neighbors in a half are more distant and more variable than those in the sample,
and halves overstate the noise. Their differences are then scaled down: see `compute_noise_scale`.

All halves share one sorted k-nearest-neighbor search. A large input is first partitioned into
strata of samples with nearly equal DTM, each with one representative. A half is then a count per
stratum, and still has the sampling noise of N samples. Each mass has separate strata and neighbors.

**Subsamples.** The bootstrap of the published test, on values of the full-sample DTM.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse, special

from skdtm._measure.measure import EmpiricalMeasure, PrecomputedMeasure
from skdtm._measure.metric_space import MetricSpace
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks, generate_slices, to_float
from skdtm._utils.deduplication import find_unique_rows
from skdtm._utils.parallel import SERIAL, Workers

_SCAN_CHUNK_ENTRIES = 1 << 17  # with shorter NumPy calls, threads mostly wait for the GIL
_KNEIGHBORS_ENTRIES = 500_000
_MIN_STRATA_PER_DTM = 32
_COUNT_ENTRIES_PER_TASK = 500_000
_MAX_EXCESS_VARIABILITY = 0.25  # a higher value raises both power and level for few neighbors


def compute_wasserstein(a: Array, b: Array) -> Array:
    """Return W1 between the samples `a` and `b`, along the last axis."""
    n_a = a.shape[-1]
    n_b = b.shape[-1]
    if n_a == n_b:
        return (np.abs(np.sort(a) - np.sort(b)) / n_a).sum(axis=-1)

    # Both quantile functions are constant between these levels, in units of 1 / (n_a * n_b).
    levels = np.union1d(np.arange(n_a) * n_b, np.arange(n_b) * n_a)
    widths = np.diff(levels, append=n_a * n_b) / (n_a * n_b)
    return np.abs(np.sort(a)[..., levels // n_b] - np.sort(b)[..., levels // n_a]) @ widths


def compute_quantile_means(values: Array, counts: Array, n_bins: int) -> Array:
    """Return the mean of a quantile function over each of `n_bins` equal intervals.

    Each row of `values`, with multiplicities `counts`, defines one quantile function.
    """
    order = values.argsort(axis=1)
    weights = np.take_along_axis(counts, order, axis=1) / counts[0].sum()
    sorted_values = np.take_along_axis(values, order, axis=1)

    # The integral of a quantile function is linear between these levels, and starts at zero.
    pad_width = (0, 0), (1, 0)
    levels = np.pad(weights.cumsum(axis=1), pad_width)
    integrals = np.pad((weights * sorted_values).cumsum(axis=1), pad_width)
    edges = np.linspace(0, 1, n_bins + 1)
    edge_integrals = [np.interp(edges, *row) for row in zip(levels, integrals, strict=True)]
    return n_bins * np.diff(edge_integrals)


def draw_subsample_null(
    signature: Array, size: int, n_draws: int, rng: np.random.Generator
) -> Array:
    """Return `n_draws` bootstrap statistics. Like `signature`, they have a column per mass."""
    first, second = rng.integers(len(signature), size=(2, n_draws, size))
    values_by_mass = signature.T
    return (
        np.sqrt(size) * compute_wasserstein(values_by_mass[:, first], values_by_mass[:, second]).T
    )


def _compute_rank_weights(n_ranks: int, n_samples: int, m: float) -> Array:
    """Return the weight of each neighbor rank in the DTM of the sample, and its mean in a half."""
    ranks = np.arange(n_ranks)
    weights = np.empty((2, n_ranks))
    weights[0] = np.clip(m * (n_samples - 1) - ranks, 0, 1)

    # The weight of a neighbor in a half depends on the binomial count of nearer ones in that half.
    n_whole, remainder = divmod(m * (n_samples // 2 - 1), 1)
    weights[1] = remainder * special.bdtr(np.minimum(n_whole, ranks), ranks, 0.5)
    if n_whole:
        weights[1] += (1 - remainder) * special.bdtr(np.minimum(n_whole - 1, ranks), ranks, 0.5)
    return weights / weights.sum(axis=1, keepdims=True)


def compute_noise_scale(distances: Array, m: float) -> float:
    """Return the ratio of the sampling noise of a signature to the noise of its half-samples.

    `distances` has shape (n_ranks, n_samples): the sorted distances from each sample to the others.

    Let r be the ratio of the neighbor distance in the sample to its expectation in a half. One
    factor r converts the scale of a half to that of the sample. The relative noise of a half is
    also larger, by a factor that is calibrated by simulation: see `bench_signature_level`. Both
    tend to 1 as the number of neighbors or the dimension grows.
    """
    n_neighbors = max(1, m * (distances.shape[1] - 1))
    expected_rank = 2 * n_neighbors  # bounds that of the last neighbor that a half uses
    distances = distances[: int(expected_rank + 3 * math.sqrt(expected_rank) + 5)]
    if not distances.any():
        return 1.0
    distances = distances / distances.max()
    weights = _compute_rank_weights(len(distances), distances.shape[1], m)

    def compute_ratio(distance_by_rank: Array) -> float:
        sample_distance, half_distance = weights @ distance_by_rank
        return float(sample_distance / half_distance)

    # On a curve, distance is proportional to rank. Faster growth indicates ties or tight clusters,
    # whose halves do not overstate the noise: the correction vanishes from dimension 1 to 3 / 4.
    curve_ratio = compute_ratio(np.arange(1, len(distances) + 1))
    mean_ratio = compute_ratio(distances.mean(axis=1))
    if not 0 < mean_ratio < 1:
        return 1.0
    dimension = math.log(curve_ratio) / math.log(mean_ratio)

    # The root mean square emphasizes the tails, which contribute most of the noise.
    ratio = max(compute_ratio(np.sqrt((distances**2).mean(axis=1))), curve_ratio)
    scale = ratio * max(ratio**2, 1 - _MAX_EXCESS_VARIABILITY / math.sqrt(n_neighbors + 1))
    return float(scale ** np.clip(4 * dimension - 3, 0, 1))


def _stratify_samples(
    X: Matrix, signature: Array, n_strata: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return a random representative of each stratum, and the stratum index of each sample.

    Both the size of a stratum and its range of `signature` are bounded.
    """
    _, inverse = find_unique_rows(X)
    order = np.lexsort((inverse, signature))  # keeps duplicates adjacent
    value_grid = np.linspace(signature.min(), signature.max(), n_strata // 8)
    starts_by_value = np.searchsorted(signature[order], value_grid)
    starts_by_rank = np.arange(n_strata) * len(order) // n_strata
    starts = np.union1d(starts_by_rank, starts_by_value)

    sizes = np.diff(starts, append=len(order))
    stratum_indices = np.empty_like(order)
    stratum_indices[order] = np.repeat(np.arange(len(sizes)), sizes)
    return order[starts + rng.integers(sizes)], stratum_indices


def _find_stratum_neighbors(
    X: Matrix, space: MetricSpace, representatives: Array, sizes: Array, m: float, workers: Workers
) -> tuple[Array, Array]:
    """Return enough neighbors of each of `representatives` to contain mass `m` of any half.

    `sizes` holds the number of samples in each stratum.
    """
    n_samples = X.shape[0]
    n_strata = len(representatives)
    queries = X if n_strata == n_samples else X[representatives]
    measure: EmpiricalMeasure
    if space.metric == "precomputed":
        queries = queries[:, representatives]
        measure = PrecomputedMeasure(np.ones(n_strata), space)
    else:
        measure = EmpiricalMeasure(to_float(queries), np.ones(n_strata), space)

    # Six standard errors above the mean number that a half needs, and more if strata are small.
    n_neighbors = min(n_strata, int(m * n_strata + 6 * math.sqrt(m * n_strata) + 24))
    while True:
        distances, neighbor_indices = measure.kneighbors(queries, n_neighbors, workers)
        min_sample_count = sizes[neighbor_indices].sum(axis=1).min()
        if n_strata in (n_samples, n_neighbors) or min_sample_count >= 1.1 * m * n_samples:
            break
        n_neighbors = min(n_strata, n_neighbors * 5 // 4)

    distances[:, 0] = 0  # the self-distance, regardless of round-off
    # A half can have too few neighbors at a finite distance even if the full sample has enough.
    max_distance = distances[np.isfinite(distances)].max()
    return distances.clip(max=max_distance), neighbor_indices


@dataclass
class HalfSampleDTM:
    """Precomputed neighbors for the leave-one-out signature of any half-sample, at one mass."""

    distances: Array  # (n_neighbors, n_strata), sorted along the first axis
    neighbor_indices: Array
    stratum_indices: Array
    m: float
    q: float
    correction: Array | None = None  # the full-sample DTM minus the DTM of the strata
    noise_scale: float = 1.0

    @classmethod
    def build(
        cls,
        X: Matrix,
        space: MetricSpace,
        signature: Array,
        m: float,
        q: float,
        rng: np.random.Generator,
        workers: Workers = SERIAL,
    ) -> HalfSampleDTM:
        """Search the neighbors in `X`, which holds the samples or their distance matrix."""
        n_samples = len(signature)
        m = max(m, 1 / n_samples)  # any smaller mass also uses only the nearest neighbor
        n_strata = int(max(math.sqrt(_KNEIGHBORS_ENTRIES / m), _MIN_STRATA_PER_DTM / m))
        representatives = stratum_indices = np.arange(n_samples)
        if n_samples > n_strata:
            representatives, stratum_indices = _stratify_samples(X, signature, n_strata, rng)
        sizes = np.bincount(stratum_indices)
        distances, neighbor_indices = _find_stratum_neighbors(
            X, space, representatives, sizes, m, workers
        )
        half_dtm = cls(distances.T.copy(), neighbor_indices.T.copy(), stratum_indices, m, q)
        if len(representatives) < n_samples:
            half_dtm.correction = signature[representatives] - half_dtm.compute_dtm(sizes[None])[0]
        else:  # a stratified sample has so many neighbors that the scale is 1
            half_dtm.noise_scale = compute_noise_scale(half_dtm.distances[1:], m)
        return half_dtm

    def _generate_remaining_mass(self, counts: Array, chunk: slice, mass: float) -> Iterator[Array]:
        """Yield, for each rank from the second, `mass` minus the counts of all nearer neighbors."""
        remaining = np.full(counts[chunk].shape, mass, counts.dtype)
        neighbor_counts = np.empty_like(remaining)
        zeros = np.zeros_like(remaining)
        for rank, neighbor_indices in enumerate(self.neighbor_indices[:-1, chunk]):
            remaining -= counts.take(neighbor_indices, axis=0, out=neighbor_counts, mode="clip")
            np.maximum(remaining, zeros, out=remaining)
            if rank % 8 == 7 and not remaining.any():
                return
            yield remaining

    def _compute_radii(self, counts: Array, chunk: slice, target_mass: float) -> Array:
        """Return the distance to the last neighbor that contributes to `target_mass`."""
        n_neighbors = math.ceil(target_mass * (1 - 1e-12))
        last_rank = np.zeros(counts[chunk].shape, np.intp)
        for remaining in self._generate_remaining_mass(counts, chunk, n_neighbors + 1):
            last_rank += remaining > 0
        return np.take_along_axis(self.distances[:, chunk].T, last_rank, axis=1)

    def _compute_chunk_dtm(self, counts: Array, chunk: slice, target_mass: float) -> Array:
        """Return the DTM at the strata in `chunk`.

        The sum of costs `distance ** q` is computed by parts: the cost increment between
        consecutive ranks is weighted by the remaining mass.
        """
        if self.q == np.inf:
            return self._compute_radii(counts, chunk, target_mass)
        distances = self.distances[:, chunk, None]
        # Add 1 for the sample itself, which has cost 0.
        remaining_by_rank = self._generate_remaining_mass(counts, chunk, target_mass + 1)

        # The float32 error is far below the sampling noise of a half, unless a distant sample or a
        # large q makes the smallest costs underflow.
        scale = np.where(distances[-1] > 0, distances[-1], 1)
        costs = (distances / scale) ** self.q
        if costs[distances > 0].min(initial=1) > 1e-30:
            cost_increments = np.diff(costs, axis=0).astype(np.float32)
            total, buffer = np.zeros((2, *counts[chunk].shape), np.float32)
            for increment, remaining in zip(cost_increments, remaining_by_rank, strict=False):
                total += np.multiply(remaining, increment, out=buffer)
            return scale * (total / target_mass) ** (1 / self.q)

        # In that case, scale the costs of each half by the radius in that half.
        radii = self._compute_radii(counts, chunk, target_mass)
        scale = np.where(radii > 0, radii, 1)
        scaled_costs = (
            (np.minimum(rank_distances, scale) / scale) ** self.q for rank_distances in distances
        )
        total = np.zeros(radii.shape)
        for (previous_cost, cost), remaining in zip(
            itertools.pairwise(scaled_costs), remaining_by_rank, strict=False
        ):
            total += (cost - previous_cost) * remaining
        return radii * (total / target_mass) ** (1 / self.q)

    def compute_dtm(self, counts: Array) -> Array:
        """Return the leave-one-out DTM at every stratum, for each row of `counts`.

        All rows of `counts` must have the same sum.
        """
        target_mass = self.m * (counts[0].sum() - 1)
        counts = np.ascontiguousarray(counts.T, np.float32)
        chunks = generate_slices(len(counts), _SCAN_CHUNK_ENTRIES // counts.shape[1])
        return np.vstack(
            [self._compute_chunk_dtm(counts, chunk, float(target_mass)) for chunk in chunks]
        ).T

    def compute_quantile_differences(self, counts: Array, n_bins: int) -> Array:
        """Return the quantile means for the first half of the rows of `counts` minus the second."""
        values = self.compute_dtm(counts)
        if self.correction is None:  # counts are 0 or 1, so only half the values need sorting
            values = values[counts > 0].reshape(len(counts), -1)
            counts = np.ones(values.shape)
        else:
            values += self.correction
        first, second = np.split(compute_quantile_means(values, counts, n_bins), 2)
        return self.noise_scale * (first - second)


class HalfSampler:
    """Draws half-samples that the `HalfSampleDTM` of all masses share."""

    def __init__(self, half_dtms: list[HalfSampleDTM]) -> None:
        self.half_dtms = half_dtms
        # Samples in the same stratum at every mass form a group. They are interchangeable, so only
        # a count per group is drawn.
        strata = np.column_stack([half_dtm.stratum_indices for half_dtm in half_dtms])
        first_indices, inverse = find_unique_rows(strata)
        self.group_sizes = np.bincount(inverse)
        self.group_strata = strata[first_indices].T

    def compute_batch_size(self, n_draws: int) -> int:
        """Return the draws per task. Several tasks are equal in size and even in number."""
        n_strata = self.group_strata.max() + 1
        max_batch_size = int(np.clip(_COUNT_ENTRIES_PER_TASK // (2 * n_strata), 1, 250))
        if n_draws <= max_batch_size:
            return n_draws
        return math.ceil(n_draws / (2 * math.ceil(n_draws / (2 * max_batch_size))))

    def _draw_counts(self, n_halves: int, rng: np.random.Generator) -> list[Array]:
        """Return, for each mass, the sample counts of shape (n_halves, n_strata)."""
        n_groups = len(self.group_sizes)
        n_samples = self.group_sizes.sum()
        method: Any = "count" if n_samples < 8 * n_groups else "marginals"  # whichever is faster

        # For each mass, a sparse matrix sums the groups of each stratum.
        ones = np.ones(n_groups, np.int32)
        indptr = np.arange(n_groups + 1)
        aggregators = [sparse.csc_array((ones, strata, indptr)) for strata in self.group_strata]
        counts = [np.empty((n_halves, aggregator.shape[0]), np.int32) for aggregator in aggregators]
        for chunk in generate_row_chunks(n_halves, n_groups):
            group_counts = rng.multivariate_hypergeometric(
                self.group_sizes, int(n_samples) // 2, chunk.stop - chunk.start, method=method
            )
            for aggregator, stratum_counts in zip(aggregators, counts, strict=True):
                stratum_counts[chunk] = (aggregator @ group_counts.T).T
        return counts

    def draw_null(
        self, quantile_deviations: Array, scale: float, n_draws: int, rng: np.random.Generator
    ) -> Array:
        """Return W1 for each draw and mass: the norm of a deviation + `scale` * (half - half).

        `quantile_deviations` has shape (n_deviations, n_masses, n_quantiles). The draws cycle
        through its first axis.
        """
        counts = self._draw_counts(2 * n_draws, rng)
        deviation_indices = (rng.integers(len(quantile_deviations)) + np.arange(n_draws)) % len(
            quantile_deviations
        )
        n_bins = quantile_deviations.shape[-1]
        null = np.empty((n_draws, len(counts)))
        for i, half_dtm in enumerate(self.half_dtms):
            differences = quantile_deviations[
                deviation_indices, i
            ] + scale * half_dtm.compute_quantile_differences(counts[i], n_bins)
            null[:, i] = np.abs(differences / n_bins).sum(axis=1)
        return null
