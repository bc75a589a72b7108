"""The distance from a cell to the empirical measure of its neighbors' values.

A *code* is a category index or a `NormalScoreTransform` score, which is approximately normal. It is
NaN for a missing value. The `n_numeric` numeric columns come first. A number is *extreme* if the
magnitude of its code exceeds `ReferenceParams.extreme_code`.

1. Rows are embedded as points: their clipped numeric codes and one-hot category indicators.
2. The *candidates* of a row are its nearest reference rows, ignoring its extreme values. Its
   *neighbors* for column j are the candidates that are nearest in the other columns.
3. A number and those of its neighbors are regressed on the other columns. Its distance is the DTM
   from its residual to theirs.
4. The *support* of a category is the larger of its frequency among the neighbors and its regression
   prediction.

Every row is scored leave-one-out. A reference row that equals it, apart from extreme values, is not
a candidate, and its regression is fitted without one duplicate of that row.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skdtm._measure.ivf_index import EMPTY_IVF_INDEX, IVFIndex
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._tabular.column import to_category_indices
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import SERIAL
from skdtm._utils.serialization import serializable
from skdtm.audit._regression import estimate_precisions, marginalize_missing

_EXCLUDED = np.float32(1e30)  # squared distance of a candidate that must not be used


@serializable
class ReferenceParams(NamedTuple):
    """The defaults are tuned on `bench_audit_quality`."""

    n_candidates: int = 64  # a power of two
    n_neighbors: int = 20
    # A larger mass tolerates more repeats of an error, and flags more small valid groups.
    mass: float = 0.3
    extreme_code: float = 2.2  # normal score beyond which a number is excluded from the search
    max_predictor_code: float = 3  # normal score at which a number is clipped to predict others
    indicator_scale: float = 0.7  # so that two categories are one normal score apart
    n_folds: int = 5
    self_match_atol: float = 1e-4  # a reference row within this distance is the query row itself


class Candidates(NamedTuple):
    """The nearest reference rows of each query row."""

    rows: Array
    squared_distances: Array  # `_EXCLUDED` for the query row itself
    points: Array  # the embedded query rows
    nearest_index: Array  # the nearest reference row, before any cell of the query was masked
    is_self_match: Array  # whether that reference row is the query row itself

    def take(self, indices: Array) -> Candidates:
        return Candidates(*(field[indices] for field in self))


class CellStatistics(NamedTuple):
    """Each field has one entry per cell of the query rows."""

    values: Array  # the distance of a number, or the support of a category
    dispersion: Array  # of the neighbors' residuals
    std_inflation: Array  # of a number's prediction error, due to the missing values in its row
    expected: Array  # as a code
    best_support: Array  # of the expected category, which may be the cell's category
    is_extreme: Array  # for the numeric columns only
    neighbors: Array  # reference row indices along a third axis, padded with -1


class _RegressionResult(NamedTuple):
    residuals: Array  # of the numeric columns, divided by `std_inflation`
    std_inflation: Array  # for every column
    predictions: Array  # for every coordinate of the points


@serializable
@dataclass(eq=False)
class ReferenceSet:
    """Unique rows of codes, with the regressions and the search index that are fitted on them."""

    codes: Array
    cardinalities: list[int]  # number of encoded categories of each categorical column
    params: ReferenceParams
    means: Array  # of the coordinates
    precisions: Array  # see `estimate_precisions`
    residuals: Array  # (n_numeric, n_rows), out of fold
    ivf_index: IVFIndex

    def __post_init__(self) -> None:
        self.n_numeric = self.codes.shape[1] - len(self.cardinalities)

        # For each categorical column, the coordinates of its one-hot indicators.
        self.indicator_slices = {}
        self.n_coordinates = self.n_numeric
        for column, size in enumerate(self.cardinalities, start=self.n_numeric):
            self.indicator_slices[column] = slice(self.n_coordinates, self.n_coordinates + size)
            self.n_coordinates += size

    @classmethod
    def fit(cls, codes: Array, weights: Array, cardinalities: list[int]) -> ReferenceSet:
        # Each field is computed from those before it.
        params = ReferenceParams()
        unset = np.zeros(1)
        reference = cls(codes, cardinalities, params, unset, unset, unset, EMPTY_IVF_INDEX)
        points = reference._embed_codes(codes, params.max_predictor_code)
        observed_weights = weights @ ~np.isnan(points)
        means = reference.means = weights @ np.nan_to_num(points) / observed_weights.clip(1)
        reference.precisions = estimate_precisions(points - means, weights, params.n_folds)
        regression = reference._regress_out_of_fold(codes, nearest_index=np.arange(len(codes)))
        reference.residuals = regression.residuals.T.copy()
        reference.ivf_index = IVFIndex.build(reference._measure, params.n_candidates, SERIAL)
        return reference

    def is_extreme(self, codes: Array) -> Array:
        """Return a mask of the extreme values in the numeric columns of `codes`."""
        return np.abs(codes[:, : self.n_numeric]) > self.params.extreme_code

    def _embed_codes(self, codes: Array, max_code: float) -> Array:
        """Return the centered points of `codes`, clipped at `max_code`, with NaN if missing."""
        points = np.empty((len(codes), max(1, self.n_coordinates)))
        points[:, 0] = 0  # in case no column has a coordinate
        points[:, : self.n_numeric] = codes[:, : self.n_numeric].clip(-max_code, max_code)
        for column, block in self.indicator_slices.items():
            size = block.stop - block.start
            one_hot = np.vstack([self.params.indicator_scale * np.eye(size), np.full(size, np.nan)])
            points[:, block] = one_hot[to_category_indices(codes[:, column])]
        return points - self.means

    def _make_search_points(self, codes: Array) -> Array:
        """Return the points of `codes`, with missing and extreme values replaced by predictions.

        Otherwise rows with one extreme value would be each other's nearest neighbors.
        """
        points = self._embed_codes(codes, self.params.max_predictor_code)
        points[:, : self.n_numeric][self.is_extreme(codes)] = np.nan
        imputed, _ = marginalize_missing(points, self.precisions[-1])
        return imputed

    @cached_property
    def _measure(self) -> EmpiricalMeasure:
        points = self._make_search_points(self.codes)
        # A fixed jitter breaks ties identically in every search algorithm.
        jitter = np.random.default_rng(0).standard_normal(points.shape)
        points += self.params.self_match_atol / 100 * jitter
        return EmpiricalMeasure(points, np.ones(len(points)))

    @cached_property
    def _coordinates_by_column(self) -> Array:
        """The numeric coordinates, contiguous by column for `take`."""
        assert self._measure.points is not None
        return self._measure.points.T[: self.n_numeric].astype(np.float32, order="C")

    @cached_property
    def _codes_by_column(self) -> Array:
        return self.codes.T.copy()

    def find_candidates(self, codes: Array) -> Candidates:
        points = self._make_search_points(codes)
        k = min(self.params.n_candidates, len(self.codes))
        distances, rows = self.ivf_index.kneighbors(self._measure, points, k)
        is_match = distances < self.params.self_match_atol
        squared_distances = np.where(is_match, _EXCLUDED, distances**2)
        return Candidates(
            rows,
            squared_distances.astype(np.float32),
            points,
            rows[:, 0],
            is_self_match=is_match[:, 0],
        )

    def _regress_fold(self, codes: Array, points: Array, precision: Array) -> _RegressionResult:
        n = self.n_numeric
        numeric_codes = codes[:, :n]

        # Each prediction is the value minus its residual. See the `_regression` module.
        predictions, diagonals = marginalize_missing(points, precision)
        precision_products = predictions @ precision
        predictions[:, :n] -= precision_products[:, :n] / diagonals[:, :n]
        for block in self.indicator_slices.values():
            predictions[:, block] -= precision_products[:, block] @ np.linalg.inv(
                precision[block, block]
            )
        predictions += self.means
        residuals = numeric_codes - predictions[:, :n]

        # Large values can be consistent with each other, as a long flight's distance and duration
        # are. So in a row with several clipped values, each is also predicted without clipping.
        is_clipped = np.abs(numeric_codes) > self.params.max_predictor_code
        rows = np.flatnonzero(is_clipped.sum(axis=1) > 1)
        unclipped, _ = marginalize_missing(
            self._embed_codes(codes[rows], max_code=np.inf), precision
        )
        unclipped_residuals = (unclipped @ precision / diagonals[rows])[:, :n]
        is_smaller = np.abs(unclipped_residuals) < np.abs(residuals[rows])
        residuals[rows] = np.where(is_smaller, unclipped_residuals, residuals[rows])

        # Missing values increase a row's prediction error, so its residuals are scaled down.
        std_ratios = np.sqrt(precision.diagonal()[:n] / diagonals[:, :n])
        std_inflation = np.ones(codes.shape)
        std_inflation[:, :n] = np.where(np.isnan(residuals), 1, std_ratios)
        return _RegressionResult(residuals / std_inflation[:, :n], std_inflation, predictions)

    def _regress_out_of_fold(self, codes: Array, nearest_index: Array) -> _RegressionResult:
        """Apply to each row the regression fitted without its reference row `nearest_index`."""
        points = self._embed_codes(codes, self.params.max_predictor_code)
        residuals = np.empty((len(codes), self.n_numeric))
        std_inflation = np.empty(codes.shape)
        predictions = np.empty(points.shape)
        for fold in range(self.params.n_folds):
            rows = np.flatnonzero(nearest_index % self.params.n_folds == fold)
            precision = self.precisions[fold]
            fold_result = self._regress_fold(codes[rows], points[rows], precision)
            residuals[rows], std_inflation[rows], predictions[rows] = fold_result
        return _RegressionResult(residuals, std_inflation, predictions)

    def _compute_contributions(self, column: int, codes: Array, candidates: Candidates) -> Array:
        """Return the contribution of `column` to the squared distances to `candidates`."""
        if column < self.n_numeric:
            query_values = candidates.points[:, column, None].astype(np.float32)
            candidate_values = self._coordinates_by_column[column].take(candidates.rows)
            return (candidate_values - query_values) ** 2
        candidate_values = self._codes_by_column[column].take(candidates.rows)
        is_different = np.abs(candidate_values - codes[:, column, None]) > 0  # False for NaN
        return is_different * np.float32(2 * self.params.indicator_scale**2)

    def mask_cells(
        self, columns: Array, codes: Array, candidates: Candidates
    ) -> tuple[Array, Candidates]:
        """Return `codes` with cell `columns[i]` of each row i masked, and the new candidates."""
        masked_codes = codes.copy()
        masked_codes[np.arange(len(codes)), columns] = np.nan
        new_candidates = self.find_candidates(masked_codes)

        # A masked row no longer equals its reference row, which must remain excluded.
        self_index = np.where(candidates.is_self_match, candidates.nearest_index, -1)
        new_candidates.squared_distances[new_candidates.rows == self_index[:, None]] = _EXCLUDED
        return masked_codes, new_candidates._replace(
            nearest_index=candidates.nearest_index, is_self_match=candidates.is_self_match
        )

    def _select_neighbors(self, column: int, codes: Array, candidates: Candidates) -> Array:
        """Return the `candidates` that have a value in `column` and are nearest in the others."""
        squared_distances = np.abs(
            candidates.squared_distances - self._compute_contributions(column, codes, candidates)
        )
        reference_codes = self._codes_by_column[column]
        is_missing = np.isnan(reference_codes)
        if is_missing.any():
            squared_distances[is_missing.take(candidates.rows)] = _EXCLUDED

        # The search replaces extreme values by predictions, so they can outnumber the others.
        if column < self.n_numeric:
            is_extreme = np.abs(reference_codes).take(candidates.rows) > self.params.extreme_code
            is_central_query = np.abs(codes[:, column]) <= self.params.extreme_code
            has_extreme_majority = is_central_query & (is_extreme.mean(axis=1) > 0.5)
            squared_distances[is_extreme & has_extreme_majority[:, None]] = _EXCLUDED

        smallest, indices = _select_smallest(squared_distances, self.params)
        rows = np.take_along_axis(candidates.rows, indices, axis=1)
        return np.where(smallest < _EXCLUDED / 2, rows, -1)

    def compute_statistics(self, codes: Array, candidates: Candidates) -> CellStatistics:
        regression = self._regress_out_of_fold(codes, candidates.nearest_index)
        neighbors = [self._select_neighbors(j, codes, candidates) for j in range(codes.shape[1])]
        values, dispersion, expected, best_support = np.zeros((4, *codes.shape))

        for j in range(self.n_numeric):
            # An absent neighbor (index -1) has residual 0, which falls back on the regression.
            residuals = np.append(self.residuals[j], 0).astype(np.float32)
            neighbor_values = residuals.take(neighbors[j])
            values[:, j], median, dispersion[:, j] = _compute_dtm(
                regression.residuals[:, j], neighbor_values, self.params.mass
            )
            expected[:, j] = regression.predictions[:, j] + median

        for j, block in self.indicator_slices.items():
            neighbor_values = np.append(self._codes_by_column[j], np.nan).take(neighbors[j])
            predicted_frequencies = regression.predictions[:, block] / self.params.indicator_scale
            support = _compute_support(codes[:, j], neighbor_values, predicted_frequencies)
            values[:, j], expected[:, j], best_support[:, j] = support

        return CellStatistics(
            values=values,
            dispersion=dispersion,
            std_inflation=regression.std_inflation,
            expected=expected,
            best_support=best_support,
            is_extreme=self.is_extreme(codes),
            neighbors=np.stack(neighbors, axis=1, dtype=np.int32),
        )


def _select_smallest(values: Array, params: ReferenceParams) -> tuple[Array, Array]:
    """Return the `n_neighbors` smallest float32 `values` per row, nearly exact, and their indices.

    Positive floats sort like their bit patterns, so each index is packed into its value's low bits.
    Sorting those is about 17 times as fast as a stable `argsort`, and breaks ties identically.
    """
    index_mask = params.n_candidates - 1
    indices = np.arange(values.shape[1], dtype=np.int32)
    keys = (values.view(np.int32) & ~index_mask) | indices
    keys = np.sort(keys)[:, : params.n_neighbors]
    return keys.view(np.float32), keys & index_mask


def _compute_dtm(values: Array, neighbor_values: Array, mass: float) -> tuple[Array, Array, Array]:
    """Return the DTM from `values[i]` to `neighbor_values[i]`, and their median and dispersion."""
    k = neighbor_values.shape[1]
    low, median, high = np.sort(neighbor_values)[:, [k // 6, k // 2, 5 * k // 6]].T
    squared_distances = np.sort((neighbor_values - values[:, None].astype(np.float32)) ** 2)
    nearest = squared_distances[:, : math.ceil(mass * k)]
    return np.sqrt(nearest.mean(axis=1)), median, high - low


def _compute_category_frequencies(codes: Array, n_categories: int) -> Array:
    """Return the frequency of each category in each row of `codes`, ignoring missing values."""
    n_rows = len(codes)
    n_bins = n_categories + 1  # the last is for missing values
    categories = np.nan_to_num(codes, nan=n_categories).astype(np.intp)
    bins = categories + n_bins * np.arange(n_rows)[:, None]
    counts = np.bincount(bins.ravel(), minlength=n_rows * n_bins).reshape(n_rows, -1)[:, :-1]
    return counts / counts.sum(axis=1, keepdims=True).clip(1)


def _compute_support(
    codes: Array, neighbor_codes: Array, predicted_frequencies: Array
) -> tuple[Array, Array, Array]:
    """Return the support of each of `codes`, the best-supported category, and its support."""
    n_rows, n_categories = predicted_frequencies.shape
    if n_categories == 0:
        return np.full(n_rows, np.nan), np.zeros(n_rows), np.zeros(n_rows)
    frequencies = _compute_category_frequencies(neighbor_codes, n_categories)
    supports = np.maximum(frequencies, predicted_frequencies.clip(0, 1))
    rows = np.arange(n_rows)
    cell_support = np.where(np.isnan(codes), np.nan, supports[rows, to_category_indices(codes)])
    best_category = (frequencies + predicted_frequencies).argmax(axis=1)
    return cell_support, best_category, supports[rows, best_category]
