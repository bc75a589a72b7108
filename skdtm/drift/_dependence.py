"""Statistics for drift in the joint distribution that the marginals need not show.

The bins of each column are mapped to a few scores. The scores are whitened, which amplifies a small
deviation from a strong dependence. The statistics are the changes in the means of the scores and of
their pairwise products, and a kernel distance with a small bandwidth for the dependences that the
products miss.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from skdtm._energy.kernels import Kernel
from skdtm._tabular.column import CATEGORICAL
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm.drift._column_statistics import BinnedColumn
from skdtm.drift._energy_statistic import EnergyStatistic
from skdtm.drift._permutation import PermutationBlocks

# These trade time against power, which `bench_drift_power` measures.
_MAX_SCORES = 64
_MAX_SCORED_CATEGORIES = 4  # the most frequent ones of each column
_N_LANDMARKS = 128
_RIDGE = 0.02  # a smaller residual variance is below the resolution of the bins


def _make_score_tables(column: BinnedColumn) -> Array:
    """Return standardized scores of shape (n_scores, n_bins), the missing-value bin included.

    The first row is the primary score of `column`.
    """
    tables = np.pad(column.contrasts.T, [(0, 0), (0, 1)])
    if column.kind == CATEGORICAL:
        tables = np.eye(
            min(_MAX_SCORED_CATEGORIES, len(column.bin_labels) - 1), len(column.bin_counts)
        )
    frequencies = column.bin_counts / len(column.bin_indices)
    tables = tables[tables.any(axis=1)]
    tables -= (tables @ frequencies)[:, None]
    return (tables / np.sqrt(tables**2 @ frequencies)[:, None]).astype(np.float32)


@dataclass(frozen=True)
class ScoreMatrix:
    values: Array  # (n_samples, n_scores), sorted by permutation block
    column_indices: Array  # the input column of each score

    @classmethod
    def from_columns(cls, columns: list[BinnedColumn], blocks: PermutationBlocks) -> ScoreMatrix:
        """Score `columns`, keeping the `_MAX_SCORES` scores most correlated with another column."""
        tables = [
            (i, table) for i, column in enumerate(columns) for table in _make_score_tables(column)
        ]
        if len(tables) > _MAX_SCORES:
            pilot_indices = np.arange(len(blocks.order))[:: len(blocks.order) // 2048 + 1]
            scores = cls._from_tables(pilot_indices, tables, columns)
            max_correlations = np.abs(scores.compute_cross_products(scores.values)).max(axis=0)
            tables = [
                tables[i]
                for i in np.sort(np.argsort(-max_correlations, kind="stable")[:_MAX_SCORES])
            ]
        return cls._from_tables(blocks.order, tables, columns)

    @classmethod
    def _from_tables(
        cls, row_indices: Array, tables: list[tuple[int, Array]], columns: list[BinnedColumn]
    ) -> ScoreMatrix:
        values = np.empty((len(tables), len(row_indices)), np.float32)
        for output, (i, table) in zip(values, tables, strict=True):
            table.take(columns[i].bin_indices[row_indices], out=output)
        return cls(values.T, np.array([i for i, _ in tables]))

    def compute_cross_products(self, values: Array) -> Array:
        """Return the mean products of the scores in `values`, with 0 within an input column."""
        return (values.T @ values / len(values)) * (
            self.column_indices != self.column_indices[:, None]
        )

    def find_changed_pair(self, blocks: PermutationBlocks, alpha: float) -> Array:
        """Return the two columns with the largest change in Fisher-transformed correlation.

        The result is empty if the change is not significant at `alpha`.
        """
        y_mask = blocks.sample_contrast_weights > 0
        fisher_z = []
        for values in (self.values[~y_mask], self.values[y_mask]):
            values -= values.mean(axis=0)
            values /= np.sqrt(np.einsum("ij,ij->j", values, values) / len(values) + _RIDGE)
            fisher_z.append(np.arctanh(self.compute_cross_products(values)))
        change = np.abs(np.subtract(*fisher_z))
        critical_value = -ndtri(alpha / change.size) * np.sqrt(
            1 / y_mask.sum() + 1 / (~y_mask).sum()
        )
        pair = self.column_indices[list(np.unravel_index(change.argmax(), change.shape))]
        return np.unique(pair) if change.max() > critical_value else pair[:0]


@dataclass(frozen=True)
class DependenceStatistic:
    score_sums: Array  # (n_blocks, n_scores)
    product_sums: Array  # (n_blocks, n_score_pairs)
    energy: EnergyStatistic

    @classmethod
    def from_scores(
        cls,
        scores: ScoreMatrix,
        blocks: PermutationBlocks,
        rng: np.random.Generator,
        workers: Workers,
    ) -> DependenceStatistic:
        block_starts = blocks.sizes.cumsum()[:-1]
        score_sums = [rows.sum(axis=0) for rows in np.split(scores.values, block_starts)]

        pairs = np.triu_indices(len(scores.column_indices))
        product_sums = []
        for rows in np.split(_whiten_scores(scores.values), block_starts):
            product_sums.append((rows.T @ rows)[pairs])

        # The kernel uses only the primary score of each column.
        _, primary_indices = np.unique(scores.column_indices, return_index=True)
        points = _whiten_scores(scores.values[:, primary_indices])
        kernel = Kernel("gaussian", exponent=0.5, bandwidth=np.sqrt(points.shape[1]) / 2)
        return cls(
            score_sums=_standardize_block_sums(np.array(score_sums), blocks),
            product_sums=_standardize_block_sums(np.array(product_sums), blocks),
            energy=EnergyStatistic.build_nystroem(
                points, blocks, kernel, _N_LANDMARKS, rng, workers
            ),
        )

    def compute_statistics(self, contrast_weights: Array) -> Array:
        mean_terms = (contrast_weights @ self.score_sums) ** 2
        product_terms = (contrast_weights @ self.product_sums) ** 2
        mean_total = mean_terms.sum(axis=1)
        product_total = product_terms.sum(axis=1)
        max_product_term = product_terms.max(axis=1)
        distance = self.energy.compute_statistics(contrast_weights)
        return np.column_stack([mean_total, product_total, max_product_term, distance])


def _whiten_scores(scores: Array) -> Array:
    variances, axes = np.linalg.eigh(scores.T @ scores / len(scores))
    return scores @ ((axes / np.sqrt(variances + _RIDGE)) @ axes.T)


def _standardize_block_sums(sums: Array, blocks: PermutationBlocks) -> Array:
    """Center `sums`, and divide by their root sum of squares over the permutable blocks."""
    sums = sums - np.outer(blocks.sizes, sums.sum(axis=0, dtype=np.float64) / len(blocks.order))
    return sums / np.sqrt((sums[:-2] ** 2).sum(axis=0) + 1e-6 * len(blocks.order))
