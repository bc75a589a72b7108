"""Statistics and null distributions for both methods of the signature test.

**Split.** Let the smaller sample have n rows and the larger N, and f = n / N. The shape of a
signature depends on the sample size, so only signatures of equal size are comparable. The larger
sample is therefore represented by its mean signature: the mean of the sorted signatures of many
subsets of n rows. The statistic is the distance from the sorted signature of the smaller sample to
the mean signature. A null draw substitutes one of the subsets for the smaller sample, against the
same mean signature, so a rare extreme row affects the statistic and the draws equally. For f near 0
and under the null hypothesis, the smaller sample is exchangeable with the subsets, so its rank
among them is uniform for any distribution.

A subset overlaps the rows that it is compared with. If one signature has variance 1, the deviation
from the mean signature has variance 1 - f for a subset and 1 + f for an independent sample. The
difference of two half-samples has variance 2, and supplies the remainder. For equal sizes, only the
half-sample term remains. Sizes that differ too little to affect the signatures count as equal.

As in a permutation test, each sample contributes draws in proportion to its size.

**Several masses.** The observed and resampled distances of each mass are standardized by their mean
and standard deviation, and the test uses the maximum over the masses. A resample has the same rows
for every mass, so redundant masses cost no power. Comparing each mass with that maximum gives
p-values that control the family-wise error rate (the single-step method of Westfall and Young).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import SERIAL, Workers
from skdtm._utils.stats import make_resampling_tasks
from skdtm.signature._null_distribution import (
    HalfSampleDTM,
    HalfSampler,
    compute_quantile_means,
    compute_wasserstein,
    draw_subsample_null,
)
from skdtm.signature._signature import compute_signature, select_samples

# These trade time against the seed variance of the p-value: see `bench_signature_unequal_sizes`.
_MIN_TOTAL_SUBSET_SIZE = 64_000
_SUBSETS_PER_SAMPLE = 8

_MAX_QUANTILES = 2048  # of a signature in a null draw; the relative error of W1 is below 0.001
_DRAWS_PER_SUBSET = 16  # fewer reduce the seed variance of the null, and need more searches


def compute_subset_count(n_samples: int, subset_size: int, n_resamples: int) -> int:
    """Return the number of subsets to draw: at most `n_resamples`, fewer as they overlap more."""
    target_count = max(_SUBSETS_PER_SAMPLE * n_samples, _MIN_TOTAL_SUBSET_SIZE) / subset_size
    return max(1, math.ceil(min(target_count, (1 - subset_size / n_samples) * n_resamples)))


def _is_size_difference_negligible(n_smaller: int, n_larger: int, m: float) -> bool:
    """Return whether the bias from unequal sizes is at most 1 / 8 of the noise of a signature.

    For a relative size difference d and k = m n neighbors, the relative bias is at most about
    d / (2 sqrt(k)), and the relative noise is about 1 / sqrt(n).
    """
    return 1 - n_smaller / n_larger <= math.sqrt(max(m, 1 / n_smaller)) / 4


def draw_balanced_subsets(
    n_samples: int, subset_size: int, n_subsets: int, rng: np.random.Generator
) -> list[Array]:
    """Draw subsets that use all samples equally often, so that most of their noise cancels."""
    subsets = []
    queue = np.arange(0)
    for _ in range(n_subsets):
        if len(queue) < subset_size:
            permutation = rng.permutation(n_samples)
            padding = permutation[~np.isin(permutation, queue)][: subset_size - len(queue)]
            queue = np.concatenate([queue, padding, permutation[~np.isin(permutation, padding)]])
        subsets.append(np.sort(queue[:subset_size]))
        queue = queue[subset_size:]
    return subsets


def combine_mass_statistics(statistics: Array, null: Array, tolerances: Array) -> tuple[int, Array]:
    """Return the most significant mass's index, and the max-statistic null on each mass's scale.

    `null` has a column per mass. Differences below `tolerances` are round-off.
    """
    values = np.vstack([statistics, null])
    scales = np.where(values.any(axis=0), np.maximum(values.max(axis=0), tolerances), 1)
    values /= scales  # prevents overflow in the squares
    stds = np.maximum(values.std(axis=0), tolerances / scales)
    scores = (values - values.mean(axis=0)) / np.where(stds > 0, stds, 1)
    excess = scores[1:].max(axis=1, keepdims=True) - scores[1:]
    return int(scores[0].argmax()), null + excess * stds * scales


@dataclass(frozen=True)
class SignatureConfig:
    masses: Array
    q: float
    metric: Metric
    params: dict | None
    n_resamples: int

    def allocate_draws(self, n_x: int, n_y: int) -> tuple[int, int]:
        n_draws_x = round(self.n_resamples * n_x / (n_x + n_y))
        return n_draws_x, self.n_resamples - n_draws_x

    def compute_signature(
        self, X: Matrix, workers: Workers = SERIAL, leave_out: bool = True
    ) -> Array:
        return compute_signature(
            X, self.masses, self.q, self.metric, self.params, leave_out=leave_out, workers=workers
        )

    def build_half_sampler(
        self, X: Matrix, values: Array, rng: np.random.Generator, workers: Workers
    ) -> HalfSampler:
        measure, _ = EmpiricalMeasure.from_samples(X, np.ones(X.shape[0]), self.metric, self.params)
        columns = zip(values.T, self.masses, strict=True)
        return HalfSampler(
            [
                HalfSampleDTM.build(X, measure.space, dtm, m, self.q, rng, workers)
                for dtm, m in columns
            ]
        )


class ResamplingResult(NamedTuple):
    """The last axis of each array indexes the masses."""

    signatures: list[Array]
    statistics: Array
    null: Array


def _run_half_sample_task(
    shared: tuple[HalfSampler, Array, float], n_draws: int, seed: int
) -> Array:
    sampler, quantile_deviations, scale = shared
    return sampler.draw_null(quantile_deviations, scale, n_draws, np.random.default_rng(seed))


def _run_subsample_task(shared: tuple[Array, int], n_draws: int, seed: int) -> Array:
    return draw_subsample_null(*shared, n_draws, np.random.default_rng(seed))


def _draw_half_sample_null(
    config: SignatureConfig,
    X: Matrix,
    values: Array,
    quantile_deviations: Array,
    scale: float,
    n_draws: int,
    seed: int,
    workers: Workers = SERIAL,
) -> Array:
    """Return `n_draws` null values from half-samples of `X`, whose signature is `values`."""
    if n_draws == 0:
        return np.empty((0, len(config.masses)))
    rng = np.random.default_rng(seed)
    sampler = config.build_half_sampler(X, values, rng, workers)
    tasks = make_resampling_tasks(n_draws, sampler.compute_batch_size(n_draws), rng)
    return np.concatenate(
        workers.map(
            _run_half_sample_task, (sampler, quantile_deviations, scale), tasks, "Resampling"
        )
    )


def _compute_subset_signature(shared: tuple[SignatureConfig, Matrix], indices: Array) -> Array:
    config, X = shared
    return config.compute_signature(select_samples(X, indices, config.metric))


def _draw_subset_null(shared: tuple[SignatureConfig, Matrix], indices: Array, *args: Any) -> Array:
    config, X = shared
    return _draw_half_sample_null(config, select_samples(X, indices, config.metric), *args)


def _resample_smaller(
    config: SignatureConfig, X: Matrix, overlap: float, n_draws: int, seed: int, workers: Workers
) -> tuple[Array, Array]:
    """Return the signature of all of `X`, and `n_draws` null values."""
    values = config.compute_signature(X, workers)
    scale = math.sqrt((1 + overlap) / 2)
    quantile_deviations = np.zeros((1, len(config.masses), min(len(values), _MAX_QUANTILES)))
    return values, _draw_half_sample_null(
        config, X, values, quantile_deviations, scale, n_draws, seed, workers
    )


def _resample_larger(
    config: SignatureConfig,
    X: Matrix,
    subsets: list[Array],
    overlap: float,
    n_draws: int,
    seed: int,
    workers: Workers,
) -> tuple[Array, Array]:
    """Return the mean signature of the `subsets` of `X`, and `n_draws` null values."""
    signatures = workers.map(_compute_subset_signature, (config, X), list(zip(subsets)), "Thinning")
    mean_signature = (np.sort(signatures, axis=1) / len(subsets)).sum(axis=0)
    n_bins = min(len(mean_signature), _MAX_QUANTILES)
    ones = np.ones(mean_signature.T.shape)
    quantile_deviations = np.array(
        [compute_quantile_means(values.T, ones, n_bins) for values in signatures]
    )
    quantile_deviations -= compute_quantile_means(mean_signature.T, ones, n_bins)

    n_tasks = min(len(subsets), n_draws // _DRAWS_PER_SUBSET + 1)
    draw_counts = np.bincount(np.arange(n_draws) % n_tasks, minlength=n_tasks)
    seeds = np.random.default_rng(seed).integers(2**63, size=n_tasks)
    tasks = [
        (
            subsets[i],
            signatures[i],
            quantile_deviations[i::n_tasks],
            math.sqrt(overlap),
            draw_counts[i],
            seeds[i],
        )
        for i in range(n_tasks)
    ]
    return mean_signature, np.concatenate(
        workers.map(_draw_subset_null, (config, X), tasks, "Resampling")
    )


def run_split_test(
    samples: list[Matrix], config: SignatureConfig, rng: np.random.Generator, workers: Workers
) -> ResamplingResult:
    sizes = [X.shape[0] for X in samples]
    n_smaller, n_larger = sorted(sizes)
    subsets = []
    overlap = 1.0
    if not _is_size_difference_negligible(n_smaller, n_larger, config.masses.min()):
        n_subsets = compute_subset_count(n_larger, n_smaller, config.n_resamples)
        subsets = draw_balanced_subsets(n_larger, n_smaller, n_subsets, rng)
        overlap = max(n_smaller / n_larger, 1 / n_subsets)  # f, relative to the subsets' union
    draw_counts = config.allocate_draws(*sizes)
    seeds = rng.integers(2**63, size=2)

    signatures = []
    nulls = []
    for X, n_draws, seed in zip(samples, draw_counts, seeds, strict=True):
        if X.shape[0] == n_smaller or not subsets:
            values, null = _resample_smaller(config, X, overlap, n_draws, seed, workers)
        else:
            values, null = _resample_larger(config, X, subsets, overlap, n_draws, seed, workers)
        signatures.append(values)
        nulls.append(null)
    x, y = signatures
    return ResamplingResult(signatures, compute_wasserstein(x.T, y.T), np.concatenate(nulls))


def run_subsample_test(
    samples: list[Matrix],
    size: int,
    config: SignatureConfig,
    rng: np.random.Generator,
    workers: Workers,
) -> ResamplingResult:
    """Run the published test, which needs equal sizes and uses `size` values of each signature."""
    n_smaller = min(X.shape[0] for X in samples)
    signatures = []
    subsamples = []
    null = []
    for X, n_draws in zip(samples, config.allocate_draws(n_smaller, n_smaller), strict=True):
        if X.shape[0] > n_smaller:
            X = select_samples(
                X, draw_balanced_subsets(X.shape[0], n_smaller, 1, rng)[0], config.metric
            )
        values = config.compute_signature(X, workers, leave_out=False)
        signatures.append(values)
        subsamples.append(rng.choice(values, size, replace=False).T)
        tasks = make_resampling_tasks(n_draws, 250_000 // (size * len(config.masses)), rng)
        null += workers.map(_run_subsample_task, (values, size), tasks, "Resampling")
    return ResamplingResult(
        signatures, math.sqrt(size) * compute_wasserstein(*subsamples), np.concatenate(null)
    )
