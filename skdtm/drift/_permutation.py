"""Block permutation tests, with the Westfall-Young adjustment for multiple statistics.

**Groups.** A group is a set of samples that are permuted together; by default, each sample is a
group. Groups that lie in X or in Y only are permuted among themselves. A paired group has samples
in both, such as a subject measured twice: its two parts are either swapped or left in place.

**Blocks.** To bound the cost, the groups of X and of Y are assigned at random to blocks with equal
numbers of groups, and whole blocks are permuted. The remaining groups are fixed. These permutations
are closed under composition, which suffices for an exact level. Block sums are computed once, so
the cost of a resample is independent of the number of samples.

**Max-T.** Each statistic is standardized to a normal scale with its first three moments, estimated
from separate pilot permutations. The moments do not depend on the split into X and Y, so the
observed and resampled splits remain exchangeable, and the maximum over all statistics gives an
exact test. The step-down procedure gives an adjusted p-value for each set of statistics.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.stats import make_resampling_tasks

# On the side with fewer groups. With fewer blocks, resamples overlap that side too much.
_MIN_BLOCKS = 32
_DRAWS_PER_TASK = 250
_TOLERANCE = 1e-6

# Maps contrast weights of shape (n_draws, n_blocks) to (n_draws,) or (n_draws, n_statistics).
type Statistic = Callable[[Array], Array]


def compute_min_pvalue(n_x: int, n_y: int, n_pairs: int = 0) -> float:
    """Return the minimum p-value with `n_x` and `n_y` unpaired blocks and `n_pairs` paired ones.

    If `n_x == n_y`, each split ties with its complement.
    """
    n_permutations = math.comb(n_x + n_y, n_x) * 2**n_pairs
    n_extreme_splits = 2 if n_x == n_y else 1
    return min(1, n_extreme_splits / n_permutations)


@dataclass(frozen=True)
class PermutationBlocks:
    """A partition of the pooled samples into blocks that are permuted whole.

    The blocks are ordered: `n_x` of X, `n_y` of Y, the X parts of `n_pairs` paired blocks, their Y
    parts, the fixed remainder of X, and the fixed remainder of Y.
    """

    order: Array  # indices of the pooled samples, sorted by block
    block_indices: Array  # the block of each entry of `order`
    sizes: Array
    n_x: int
    n_y: int
    n_pairs: int

    @classmethod
    def from_groups(
        cls, groups: Array, n_samples_x: int, max_blocks: int, rng: np.random.Generator
    ) -> PermutationBlocks:
        """Assign the groups to at most about `max_blocks` permutable blocks.

        `groups` holds the group index of each pooled sample, or -1 to exclude the sample.
        """
        indices = np.flatnonzero(groups >= 0)
        groups = groups[indices]
        sides = (indices >= n_samples_x).astype(np.intp)  # 0 in X, 1 in Y
        is_on_side = np.zeros((2, groups.max() + 1), dtype=bool)
        is_on_side[sides, groups] = True
        in_x, in_y = is_on_side
        x_groups = rng.permutation(np.flatnonzero(in_x & ~in_y))
        y_groups = rng.permutation(np.flatnonzero(in_y & ~in_x))
        paired_groups = rng.permutation(np.flatnonzero(in_x & in_y))

        # The number of groups per block, and the number of blocks of each kind.
        n_smaller = min(len(x_groups), len(y_groups))
        target_size = math.ceil((len(x_groups) + len(y_groups)) / max_blocks)
        block_size = max(1, min(target_size, n_smaller // _MIN_BLOCKS))
        max_blocks_per_side = max_blocks - n_smaller // block_size
        n_x = min(len(x_groups) // block_size, max_blocks_per_side)
        n_y = min(len(y_groups) // block_size, max_blocks_per_side)
        n_pairs = min(len(paired_groups), max_blocks // 4)
        n_permutable = n_x + n_y + 2 * n_pairs

        # The block of each (side, group). The last two blocks hold the remainders.
        group_blocks = np.empty(is_on_side.shape, np.int16)
        group_blocks[0] = n_permutable
        group_blocks[1] = n_permutable + 1
        group_blocks[0, x_groups[: n_x * block_size]] = np.arange(n_x * block_size) // block_size
        group_blocks[1, y_groups[: n_y * block_size]] = (
            n_x + np.arange(n_y * block_size) // block_size
        )
        paired_blocks = n_x + n_y + np.resize(np.arange(n_pairs), len(paired_groups))
        group_blocks[0, paired_groups] = paired_blocks
        group_blocks[1, paired_groups] = paired_blocks + n_pairs

        block_indices = group_blocks[sides, groups]
        order = np.argsort(block_indices, kind="stable")
        return cls(
            order=indices[order],
            block_indices=block_indices[order].astype(np.intp),
            sizes=np.bincount(block_indices, minlength=n_permutable + 2),
            n_x=n_x,
            n_y=n_y,
            n_pairs=n_pairs,
        )

    @property
    def y_mask(self) -> Array:
        counts = [self.n_x, self.n_y, self.n_pairs, self.n_pairs, 1, 1]
        return np.repeat([False, True] * 3, counts)

    def compute_contrast_weights(self, y_mask: Array) -> Array:
        """Return the weight of a sample of each block: 1 / |Y| where `y_mask`, else -1 / |X|."""
        n_samples_y = (y_mask @ self.sizes)[..., None]
        return np.where(y_mask, 1 / n_samples_y, -1 / (len(self.order) - n_samples_y))

    @property
    def contrast_weights(self) -> Array:
        return self.compute_contrast_weights(self.y_mask)

    @property
    def sample_contrast_weights(self) -> Array:
        return self.contrast_weights[self.block_indices]

    def draw_contrast_weights(self, n_draws: int, rng: np.random.Generator) -> Array:
        y_mask = np.tile(self.y_mask, (n_draws, 1))
        n_unpaired = self.n_x + self.n_y
        rng.permuted(y_mask[:, :n_unpaired], axis=1, out=y_mask[:, :n_unpaired])
        is_swapped = rng.random((n_draws, self.n_pairs)) < 0.5
        y_mask[:, n_unpaired:-2] ^= np.tile(is_swapped, 2)  # both parts of a pair
        return self.compute_contrast_weights(y_mask)

    def get_block_slice(self, rows: slice) -> slice:
        """Return the range of blocks that contains `order[rows]`."""
        return slice(self.block_indices[rows.start], self.block_indices[rows.stop - 1] + 1)

    def sum_by_block(self, values: Array, rows: slice) -> Array:
        """Sum `values`, with a row for each of `rows`, over each block that contains `rows`."""
        block_slice = self.get_block_slice(rows)
        indptr = np.searchsorted(
            self.block_indices[rows], np.arange(block_slice.start, block_slice.stop + 1)
        )
        membership = sparse.csr_array((np.ones(len(values)), np.arange(len(values)), indptr))
        return membership @ values


def _draw_statistics(shared: tuple[Statistic, PermutationBlocks], n_draws: int, seed: Any) -> Array:
    statistic, blocks = shared
    return statistic(blocks.draw_contrast_weights(n_draws, np.random.default_rng(seed)))


def draw_permutation_null(
    statistic: Statistic,
    blocks: PermutationBlocks,
    n_draws: int,
    rng: np.random.Generator,
    workers: Workers,
) -> Array:
    tasks = make_resampling_tasks(n_draws, _DRAWS_PER_TASK, rng)
    return np.concatenate(workers.map(_draw_statistics, (statistic, blocks), tasks, "Resampling"))


@dataclass(frozen=True)
class StandardizedStatistic:
    """A set of statistics mapped to a normal scale by the Wilson-Hilferty cube-root transform."""

    statistic: Statistic
    mean: Array
    std: Array
    skew: Array

    @classmethod
    def fit(cls, pilot_weights: Array, statistic: Statistic) -> StandardizedStatistic:
        values = statistic(pilot_weights)
        mean = values.mean(axis=0)
        std = np.maximum(values.std(axis=0), _TOLERANCE * np.abs(mean) + 1e-18)
        scores = (values - mean) / std
        return cls(statistic, mean, std, (scores * scores * scores).mean(axis=0).clip(0.05))

    def __call__(self, contrast_weights: Array) -> Array:
        scores = (self.statistic(contrast_weights) - self.mean) / self.std
        return (np.cbrt(1 + scores * self.skew / 2) - 1) * 6 / self.skew + self.skew / 6


@dataclass(frozen=True)
class MaxTTest:
    """The Westfall-Young step-down max-T test over sets of statistics."""

    statistics: list[StandardizedStatistic]

    @classmethod
    def fit(
        cls, statistics: Sequence[Statistic], pilot_weights: Array, workers: Workers
    ) -> MaxTTest:
        return cls(
            workers.map(StandardizedStatistic.fit, pilot_weights, list(zip(statistics)), "Scaling")
        )

    def compute_maxima(self, contrast_weights: Array) -> Array:
        """Return the maximum of each set of statistics, of shape (n_draws, n_sets)."""
        return np.column_stack(
            [statistic(contrast_weights).max(axis=1) for statistic in self.statistics]
        )

    def compute_pvalues(
        self, blocks: PermutationBlocks, n_draws: int, rng: np.random.Generator, workers: Workers
    ) -> Array:
        """Return the adjusted p-value of each set of statistics.

        A set is compared with the null maximum over the sets whose observed value is no larger.
        """
        observed = self.compute_maxima(blocks.contrast_weights[None])[0]
        order = np.argsort(observed)
        null = draw_permutation_null(self.compute_maxima, blocks, n_draws, rng, workers)
        null_maxima = np.maximum.accumulate(null[:, order], axis=1)
        n_exceedances = np.count_nonzero(null_maxima + _TOLERANCE >= observed[order], axis=0)
        pvalues = (1 + n_exceedances) / (1 + n_draws)
        return np.maximum.accumulate(pvalues[::-1])[::-1][np.argsort(order)]
