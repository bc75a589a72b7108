"""Sums of a kernel over a block of weighted rows, by matrix products or in one compiled pass."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from skdtm._energy.kernels import EUCLIDEAN, Kernel
from skdtm._utils.arrays import CHUNK_ENTRIES, Array, Matrix, compute_squared_norms, generate_slices
from skdtm._utils.pairwise import SquaredDistances

STRIP_WIDTH = 1024
_MAX_DIRECT_OPERATIONS = 1 << 16  # up to this, differences take less time than preparing a product
_MAX_TILE_SIZE = 1024  # rows per compiled pass, few enough to stay in the CPU cache
_CACHE_LINE_BYTES = 64
_VECTOR_LANES = 64  # a pass over a multiple of this many rows has no scalar remainder loop
# From this many (row, center) pairs, compiled passes amortize their loading time.
_MIN_COMPILED_PAIRS = 1 << 20
# With more features, BLAS matrix products are faster than sums of differences.
_MAX_COMPILED_FEATURES = 24
_MAX_FLOAT32_COORDINATE = 256  # in units of the spacing between rows
_MAX_FLOAT32_NORM = 64  # in the same units; matrix products lose more precision than differences
_MIN_FLOAT32_OPERATIONS = 1 << 22  # per step; a smaller job gains too little from float32


def _compute_strip_sums(points: Matrix, weights: Array, kernel: Kernel, columns: slice) -> Array:
    """Return the weighted sums of h over pairs of a row in `columns` and any row before its end.

    Each pair contributes to the sums of both of its rows.
    """
    distances = SquaredDistances(points[columns])
    row_sums = np.empty(columns.stop)
    strip_sums = np.zeros(columns.stop - columns.start)
    for rows in generate_slices(columns.stop, CHUNK_ENTRIES // STRIP_WIDTH):
        kernel_values = kernel.evaluate(distances(points[rows]))
        row_sums[rows] = kernel_values @ weights[columns]
        if rows.stop <= columns.start:
            strip_sums += weights[rows] @ kernel_values
    row_sums[columns] += strip_sums
    return row_sums


class ProductBlock:
    """Kernel sums by matrix products, for any kernel and for high-dimensional or sparse rows."""

    max_rows = 4096  # recommended limit per block
    max_cached_entries = 1 << 22  # recommended limit for all the blocks of a sample
    dtype: Any = np.float64  # of the centers in a solver

    def __init__(self, rows: Matrix, weights: Array) -> None:
        self.rows = rows
        self.weights = weights

    @cached_property
    def distances(self) -> Any:
        return SquaredDistances(self.rows)

    def _compute_squared_distances(self, points: Matrix) -> Array:
        is_dense = isinstance(points, np.ndarray) and isinstance(self.rows, np.ndarray)
        if is_dense and len(points) * self.rows.size <= _MAX_DIRECT_OPERATIONS:
            return cdist(points, self.rows, "sqeuclidean")
        return self.distances(points)

    def evaluate_kernel(self, points: Array, kernel: Kernel) -> Array:
        """Return h, of shape (n_points, n_rows)."""
        return kernel.evaluate(self._compute_squared_distances(points))

    def compute_potentials(self, points: Matrix, kernel: Kernel) -> Array:
        chunks = generate_slices(points.shape[0], 2 * CHUNK_ENTRIES // len(self.weights))
        return np.concatenate(
            [
                kernel.evaluate(self._compute_squared_distances(points[chunk])) @ self.weights
                for chunk in chunks
            ]
        )

    def compute_self_potentials(self, kernel: Kernel) -> Array:
        """Return the potentials at the rows of the block, evaluating each pair once."""
        rows = self.rows
        weights = self.weights
        sums = np.zeros(len(weights))
        for columns in generate_slices(len(weights), STRIP_WIDTH):
            sums[: columns.stop] += _compute_strip_sums(rows, weights, kernel, columns)
        return sums

    def compute_potential_and_gradient(self, points: Array, kernel: Kernel) -> tuple[Array, Array]:
        distances = self.distances
        weights = self.weights.astype(self.dtype, copy=False)
        sums = np.empty(len(points))
        gradients = np.empty_like(points)
        for chunk in generate_slices(len(points), 2 * CHUNK_ENTRIES // len(weights)):
            sums[chunk], derivatives, factor = kernel.compute_sums_and_derivatives(
                self._compute_squared_distances(points[chunk]), weights
            )
            derivatives *= 2 * factor * weights
            np.subtract(points[chunk], distances.origin, out=gradients[chunk])
            gradients[chunk] *= derivatives.sum(axis=1, keepdims=True)
            gradients[chunk] -= derivatives @ distances.centered
        return sums, gradients


class _Float32Distances:
    """The interface of `SquaredDistances`, with errors of about 1e-7 times the squared norms."""

    origin = 0.0

    def __init__(self, points: Matrix) -> None:
        self.centered = points
        self.squared_norms = compute_squared_norms(points)

    def __call__(self, queries: Matrix) -> Array:
        queries = queries.astype(np.float32, copy=False)
        products = self.centered @ queries.T
        squared_distances = products.toarray().T if sparse.issparse(products) else products.T
        squared_distances *= -2
        squared_distances += self.squared_norms
        squared_distances += compute_squared_norms(queries)[:, None]
        return np.maximum(squared_distances, 0, out=squared_distances)


class Float32Block(ProductBlock):
    """Kernel sums by float32 products, which suffice for a solver on rows near the origin."""

    max_cached_entries = 1 << 25
    dtype = np.float32

    def __init__(self, rows: Matrix, weights: Array) -> None:
        super().__init__(rows.astype(np.float32, copy=False), weights)

    @cached_property
    def distances(self) -> Any:
        return _Float32Distances(self.rows)


def _copy_aligned(values: Array, dtype: Any = np.float64) -> Array:
    """Copy `values` to a cache-line boundary. Passes over unaligned arrays take a third longer."""
    n_bytes = values.size * np.dtype(dtype).itemsize
    buffer = np.empty(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    copy = buffer[start : start + n_bytes].view(dtype).reshape(values.shape)
    copy[...] = values
    return copy


class CompiledBlock:
    """Kernel sums by compiled passes, for the default kernel on low-dimensional dense rows."""

    max_rows = 16384
    max_cached_entries = 1 << 22
    dtype = np.float64

    def __init__(self, rows: Array, weights: Array) -> None:
        from skdtm._energy import kernel_sums_jit

        self.jit_module = kernel_sums_jit
        self.mass = weights.sum()
        self.n_rows, self.n_features = rows.shape
        n_tiles = math.ceil(self.n_rows / _MAX_TILE_SIZE)
        tile_size = _VECTOR_LANES * math.ceil(self.n_rows / (n_tiles * _VECTOR_LANES))
        n_padded_features = self.n_features + self.n_features % 2
        padded = np.zeros((n_tiles * tile_size, n_padded_features))
        self.weights = np.zeros((n_tiles, tile_size))
        padded[: self.n_rows, : self.n_features] = rows
        self.weights.flat[: self.n_rows] = weights
        self.tiles = _copy_aligned(
            padded.reshape(n_tiles, tile_size, n_padded_features).transpose(0, 2, 1)
        )

    def _pad_points(self, points: Array, n_points: int) -> Array:
        padded = np.zeros((n_points, self.tiles.shape[1]))
        padded[: len(points), : self.n_features] = points
        return padded

    def evaluate_kernel(self, points: Array, kernel: Kernel) -> Array:
        values = np.empty((len(points), *self.weights.shape))
        padded = self._pad_points(points, len(points))
        self.jit_module.fill_values(self.tiles, padded, float(kernel.bandwidth), values)
        return values.reshape(len(points), self.weights.size)[:, : self.n_rows]

    def compute_potentials(self, points: Array, kernel: Kernel) -> Array:
        a = float(kernel.bandwidth)
        points = self._pad_points(points, len(points))
        sums = np.full(len(points), -a * self.mass)
        buffer = _copy_aligned(self.weights[0])
        self.jit_module.add_potentials(self.tiles, self.weights, points, a * a, buffer, sums)
        return sums

    def compute_self_potentials(self, kernel: Kernel) -> Array:
        a = float(kernel.bandwidth)
        points = self.tiles.transpose(0, 2, 1).copy()
        sums = np.full(self.weights.shape, -a * self.mass)
        buffer = _copy_aligned(self.weights[0])
        self.jit_module.add_self_potentials(self.tiles, self.weights, points, a * a, buffer, sums)
        return sums.ravel()[: self.n_rows]

    def compute_potential_and_gradient(self, points: Array, kernel: Kernel) -> tuple[Array, Array]:
        """Use float32, which suffices for a solver step, unless a row or point is very distant."""
        float32_arrays = (
            self._float32_arrays if np.abs(points).max() < _MAX_FLOAT32_COORDINATE else None
        )
        tiles, weights = float32_arrays or (self.tiles, self.weights)
        a = float(kernel.bandwidth)
        n_points = len(points)
        padded = self._pad_points(points, n_points + n_points % 2).astype(tiles.dtype)
        sums = np.full(len(padded), -a * self.mass)
        gradients = np.zeros(padded.shape)
        buffer = _copy_aligned(np.zeros((2, tiles.shape[2])), tiles.dtype)
        self.jit_module.add_potentials_and_gradients(
            tiles, weights, padded, tiles.dtype.type(a * a), buffer, sums, gradients
        )
        return sums[:n_points], gradients[:n_points, : self.n_features]

    @cached_property
    def _float32_arrays(self) -> tuple[Array, Array] | None:
        if np.abs(self.tiles).max() >= _MAX_FLOAT32_COORDINATE:
            return None
        return _copy_aligned(self.tiles, np.float32), _copy_aligned(self.weights, np.float32)


type Block = ProductBlock | CompiledBlock


def select_block_type(
    n_rows: int, n_features: int, n_centers: int, kernel: Kernel, max_norm: float = np.inf
) -> type[Block]:
    """Return the fastest block class for compressing `n_rows` rows to `n_centers` centers.

    `max_norm` bounds the norms of rows and centers, in units of the spacing between rows.
    """
    is_large = n_rows * n_centers * n_features >= _MIN_FLOAT32_OPERATIONS
    if kernel == EUCLIDEAN and n_features > _MAX_COMPILED_FEATURES and is_large:
        return Float32Block if max_norm < _MAX_FLOAT32_NORM else ProductBlock
    # Numba's powers and exponentials do not vectorize, and a large bandwidth would cause
    # cancellation in h.
    is_supported = kernel == EUCLIDEAN and n_features <= _MAX_COMPILED_FEATURES
    if not is_supported or n_rows * n_centers < _MIN_COMPILED_PAIRS:
        return ProductBlock
    from skdtm._utils.jit import can_compile

    return CompiledBlock if can_compile() else ProductBlock
