"""Chunking, conversion and scaling of dense and sparse matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skdtm._utils.parallel import concatenate_chunks

type Array = NDArray[Any]
type Matrix = Any  # a 2-D array or a CSR matrix; SciPy has no types for the latter

CHUNK_ENTRIES = 1 << 17  # 1 MB of float64, which stays in cache between passes


def generate_slices(n_rows: int, chunk_size: int) -> Iterator[slice]:
    chunk_size = max(1, chunk_size)
    return (slice(start, min(start + chunk_size, n_rows)) for start in range(0, n_rows, chunk_size))


def generate_row_chunks(n_rows: int, n_columns: int) -> Iterator[slice]:
    """Return slices over `n_rows` rows, each with about `CHUNK_ENTRIES` entries."""
    return generate_slices(n_rows, CHUNK_ENTRIES // max(1, n_columns))


def to_dense(X: Matrix) -> Array:
    return np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=np.float64, order="C")


def to_float(X: Matrix) -> Matrix:
    return X if sparse.issparse(X) else to_dense(X)


def take_matrix_rows(X: Matrix, rows: Array | slice) -> Matrix:
    """Return `X[rows]`. For narrow rows, `take` is several times faster than indexing."""
    # `take` would first copy all of a non-contiguous array, or of an unaligned one from Dask.
    can_take = not sparse.issparse(X) and X.flags.c_contiguous and X.flags.aligned
    if isinstance(rows, slice) or not can_take:
        return X[rows]
    return X.take(rows, axis=0)


def stack_rows(matrices: list[Matrix]) -> Matrix:
    if any(sparse.issparse(matrix) for matrix in matrices):
        return sparse.vstack([sparse.csr_array(matrix) for matrix in matrices], format="csr")
    return np.concatenate(matrices)


def hash_features(X: Matrix, max_features: int) -> Array:
    """Reduce `X` to at most `max_features` dense columns by signed feature hashing.

    Each output column is a sum of input columns, with fixed signs.
    """
    n_features = X.shape[1]
    if n_features <= max_features:
        return to_dense(X)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], n_features)
    hashing_matrix = sparse.csr_array(
        (signs, np.arange(n_features) % max_features, np.arange(n_features + 1))
    )
    return np.concatenate(
        [
            to_dense(X[rows] @ hashing_matrix)
            for rows in generate_row_chunks(X.shape[0], max_features)
        ]
    )


def get_stored_values(X: Matrix) -> Array:
    return X.data if sparse.issparse(X) else X


def compute_max_abs(*matrices: Matrix) -> float:
    values = [get_stored_values(matrix) for matrix in matrices]
    return max(max(float(v.max(initial=0)), -float(v.min(initial=0))) for v in values)


def compute_bounding_box(points: Matrix, rows: Array | None = None) -> Array:
    """Return the minimum and maximum of each feature of `points`, of shape (2, n_features).

    `rows` selects the points by index. None selects all.
    """
    if sparse.issparse(points):
        points = points if rows is None else points[rows]
        return np.array(
            [to_dense(points.nanmin(axis=0)).ravel(), to_dense(points.nanmax(axis=0)).ravel()]
        )

    def compute_corners(chunk: slice) -> Array:
        block = take_matrix_rows(points, chunk if rows is None else rows[chunk])
        if block.shape[1] < 32:  # NumPy is slow to reduce across short rows
            block = np.asfortranarray(block)
        return np.array([np.fmin.reduce(block), np.fmax.reduce(block)])

    chunks = generate_row_chunks(len(points if rows is None else rows), points.shape[1])
    corners = concatenate_chunks(compute_corners, chunks)
    bounds = [np.fmin.reduce(corners), np.fmax.reduce(corners)]
    return np.nan_to_num(np.array(bounds, dtype=np.float64))


def sample_uniform_box(bounds: Array, corners: bool) -> Array:
    """Return uniform samples of the box `bounds`, or of its vertices if `corners` is true.

    The samples depend only on `bounds`, so that no result depends on a seed.
    """
    n_features = bounds.shape[1]
    n_samples = int(np.clip((1 << 22) // n_features, 32, 2048))
    fractions = np.random.default_rng(0).random((n_samples, n_features))
    fractions = fractions.round() if corners else fractions
    return (bounds[0] * (1 - fractions) + bounds[1] * fractions).clip(bounds[0], bounds[1])


def compute_power_of_two_scale(magnitude: float) -> float:
    """Return the largest power of two <= `magnitude`, or 1/2 for 0. Dividing by it is exact."""
    _, exponent = np.frexp(magnitude)
    return float(np.ldexp(1.0, max(int(exponent) - 1, -1022)))


def compute_squared_norms(X: Matrix) -> Array:
    if sparse.issparse(X):
        return np.asarray(X.multiply(X).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", X, X)


def partition_spatially(queries: Array, indices: Array, max_size: int) -> list[Array]:
    """Bisect `indices` along the widest feature of `queries`, down to groups of `max_size`."""
    if len(indices) <= max_size:
        return [indices]
    subsample = indices[:: len(indices) // 1024 + 1]
    split_feature = np.ptp(queries[subsample], axis=0).argmax()
    coordinates = queries[indices, split_feature]
    indices = indices[np.argpartition(coordinates, len(indices) // 2)]
    del coordinates, subsample  # otherwise every level of the recursion would retain its arrays
    halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
    return [group for half in halves for group in partition_spatially(queries, half, max_size)]


def argsort_stably(values: Array) -> Array:
    """Return the stable argsort of `values` without NaN. NumPy's has no SIMD version."""
    order = np.argsort(values)
    sorted_values = values[order]
    starts_run = sorted_values[1:] != sorted_values[:-1]
    if starts_run.all():
        return order
    run_offsets = np.append(0, np.cumsum(starts_run)) * len(order)
    return np.sort(order + run_offsets) - run_offsets


def argsort_labels(labels: Array) -> Array:
    """Return the stable argsort of small integers. NumPy uses a radix sort for up to 16 bits."""
    offsets = labels - labels.min(initial=0)
    return np.argsort(offsets.astype(np.min_scalar_type(offsets.max(initial=0))), kind="stable")


def group_indices_by_label(labels: Array, selected_labels: Array) -> list[Array]:
    """Return, for each value in `selected_labels`, the indices where `labels` equals it."""
    order = argsort_labels(labels)
    sorted_labels = labels[order]
    starts = np.searchsorted(sorted_labels, selected_labels, "left")
    stops = np.searchsorted(sorted_labels, selected_labels, "right")
    return [order[start:stop] for start, stop in zip(starts, stops, strict=True)]
