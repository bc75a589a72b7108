"""A dataset as a measure: its unique rows and their weights, with scaling and subsampling."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from skdtm._energy.kernel_sums import Block
from skdtm._energy.kernels import Kernel, compute_median_distance
from skdtm._energy.targets import RowTarget
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_bounding_box,
    compute_max_abs,
    generate_row_chunks,
    generate_slices,
    to_dense,
)
from skdtm._utils.deduplication import compute_canonical_order, merge_duplicate_rows
from skdtm._utils.pairwise import compute_euclidean_distances
from skdtm._utils.parallel import map_chunks
from skdtm._utils.stats import sample_systematic

_MAX_DENSE_FEATURES = 1024  # sparse rows with at most this many features are densified
_GRID_STEPS_PER_UNIT = 2.0**22
_MAX_DYNAMIC_RANGE = 1e12
_BANDWIDTH_SAMPLE_SIZE = 1024


def is_wide(X: Matrix) -> bool:
    return sparse.issparse(X) and X.shape[1] > _MAX_DENSE_FEATURES


@dataclass(frozen=True)
class Scaling:
    """An affine map to coordinates in which neighboring rows are about one unit apart."""

    origin: Array
    scale: float

    @classmethod
    def from_points(cls, points: Array) -> Scaling:
        origin = points[0].copy()
        is_varying = (points != origin).any(axis=0)  # skips most features of sparse rows
        if not is_varying.any():
            return cls(origin, 1.0)
        points = points.compress(is_varying, axis=1)
        origin[is_varying] = np.sort(points, axis=0)[len(points) // 2]
        distances = compute_euclidean_distances(points, points)
        nearest_distances = np.where(distances > 0, distances, np.inf).min(axis=1)
        # Rows that differ only by rounding error must not determine the scale.
        varying_magnitudes = np.abs(origin[is_varying])
        magnitude = max(np.quantile(distances, 0.5, method="lower"), varying_magnitudes.max())
        return cls(
            origin, float(max(np.sort(nearest_distances)[len(points) // 2], 1e-11 * magnitude))
        )

    def transform(self, points: Array) -> Array:
        # Rounding to a fine grid maps rescaled versions of the data to identical values. Otherwise
        # an optimizer would amplify their rounding errors into different local minima.
        scaled = points - self.origin
        scaled /= self.scale / _GRID_STEPS_PER_UNIT
        return np.multiply(np.rint(scaled, out=scaled), 1 / _GRID_STEPS_PER_UNIT, out=scaled)

    def inverse_transform(self, points: Array) -> Array:
        return self.origin + points * self.scale


@dataclass(frozen=True)
class WeightedSample:
    """The unique rows `X[index]`, in an order that depends only on their values."""

    X: Matrix
    index: Array
    weights: Array  # normalized to sum to 1

    @classmethod
    def from_samples(cls, X: Matrix, weights: Array) -> WeightedSample:
        index, total_weights = merge_duplicate_rows(X, weights)
        order = compute_canonical_order(X, index)
        return cls(X, index[order], total_weights[order] / total_weights[order].sum())

    def __len__(self) -> int:
        return len(self.index)

    def take(self, indices: Array, weights: Array) -> WeightedSample:
        return WeightedSample(self.X, self.index[indices], weights)

    def get_rows(self, indices: Array | slice) -> Array:
        return to_dense(self.X[self.index[indices]])

    def select_subsample(self, size: int) -> tuple[Array, Array]:
        """Return at most `size` rows, with weights that represent the whole sample."""
        indices, weights = sample_systematic(self.weights, self.limit_sample_size(size))
        return self.get_rows(indices), weights

    def generate_chunks(self, n_rows: int) -> Iterator[slice]:
        """Return slices over `n_rows` rows, each with about 2 MB of stored values."""
        return generate_slices(n_rows, (1 << 18) // (self.X.size // self.X.shape[0] + 1))

    def limit_sample_size(self, size: int) -> int:
        """Return `size`, reduced if that many rows would exceed 32 MB."""
        return min(size, max(32, (1 << 22) // self.X.shape[1]))

    def transform_rows(self, indices: Array | slice, scaling: Scaling) -> Matrix:
        """Return the rows at `indices`, mapped by `scaling`. Wide sparse rows stay sparse."""
        if not is_wide(self.X):
            return scaling.transform(self.get_rows(indices))
        rows = self.X[self.index[indices]]
        if scaling.origin.any():  # a nonzero median means that the column is already half dense
            rows = rows - sparse.csr_array(scaling.origin[None])[np.zeros(rows.shape[0], dtype=int)]
        rows.data = Scaling(np.zeros(1), scaling.scale).transform(rows.data)
        return rows

    def make_target(self, scaling: Scaling, block: type[Block]) -> RowTarget:
        row_size = self.transform_rows(slice(8), scaling).size // min(8, len(self))
        return RowTarget(
            lambda indices: self.transform_rows(indices, scaling), self.weights, row_size, block
        )

    def compute_bounds(self) -> Array:
        """Return the minimum and the maximum of each feature, of shape (2, n_features)."""
        indices = np.sort(self.index)

        def compute_chunk_bounds(chunk: slice) -> Array:
            is_complete = len(self) == self.X.shape[0]  # then a slice avoids a copy
            return compute_bounding_box(self.X[chunk if is_complete else indices[chunk]])

        boxes = map_chunks(compute_chunk_bounds, self.generate_chunks(len(self)))
        return reduce(lambda first, second: compute_bounding_box(np.r_[first, second]), boxes)

    def fit_scaling(self) -> Scaling:
        size = min(128, 16 + (1 << 16) // self.X.shape[1])  # wide rows are densified here
        scaling = Scaling.from_points(self.select_subsample(size)[0])
        self.check_range(scaling)
        return scaling

    def check_range(self, scaling: Scaling) -> None:
        """Raise if some rows are so distant that the other rows' terms are lost to rounding."""
        max_offset = _MAX_DYNAMIC_RANGE * scaling.scale
        if compute_max_abs(self.X) <= max_offset:
            return
        chunks = generate_row_chunks(len(self), len(scaling.origin))
        offsets = np.concatenate(
            [np.abs(self.get_rows(rows) - scaling.origin).max(axis=1) for rows in chunks]
        )
        if self.weights @ offsets > max_offset or offsets.max() / 1e100 > scaling.scale:
            raise ValueError(
                "The range of the data exceeds float64 precision: the maximum offset is "
                f"{offsets.max():.3g} and the median nearest-neighbor distance is "
                f"{scaling.scale:.3g}. Remove rows with sentinel values, for example with "
                "DTMOutlierScorer."
            )

    def make_kernel(self, name: str, exponent: float, bandwidth: float | None) -> Kernel:
        """Return the kernel. If `bandwidth` is None, derive the default from this sample."""
        if bandwidth is None:
            bandwidth = (
                0.0
                if name == "energy"
                else compute_median_distance(*self.select_subsample(_BANDWIDTH_SAMPLE_SIZE))
            )
        return Kernel(name, exponent, float(bandwidth))
