"""Distances between binary rows, such as Jaccard's.

Each is a function of the number of features, of the number of set bits in either row, and of the
size of their intersection. The intersections are counted on packed bits, or by a sparse product.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from skdtm._utils.arrays import Array, Matrix, generate_row_chunks, generate_slices, to_dense

# Nanoseconds, which select the faster method. Both give the same counts.
_WORD_COST = 0.9  # per pair of 64-bit words
_SPARSE_MATCH_COST = 3  # per common bit in a sparse product
_SPARSE_ENTRY_COST = 15  # per nonzero entry of its result
_FORMULA_COST = 4  # per distance
_TILE_ENTRIES = 1 << 16  # the intermediate words stay in cache


def _compute_yule(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    discordant = (x_size - both) * (y_size - both)
    concordant = both * (n_features - x_size - y_size + both)
    return 2 * discordant / np.maximum(concordant + discordant, 1)


def _compute_hamming(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    return (x_size + y_size - 2 * both) / n_features


def _compute_jaccard(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    union = x_size + y_size - both
    return (union - both) / np.maximum(union, 1)


def _compute_dice(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    total = x_size + y_size
    return (total - 2 * both) / total


def _compute_rogers_tanimoto(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    n_unequal = x_size + y_size - 2 * both
    return 2 * n_unequal / (n_features + n_unequal)


def _compute_russell_rao(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    return (n_features - both) / n_features


def _compute_sokal_sneath(both: Array, x_size: Array, y_size: Array, n_features: int) -> Array:
    n_unequal = x_size + y_size - 2 * both
    return 2 * n_unequal / (2 * n_unequal + both)


# As in SciPy, only "dice" and "sokalsneath" are NaN between two all-zero rows.
BINARY_FORMULAS: dict[str, Callable[[Array, Array, Array, int], Array]] = {
    "dice": _compute_dice,
    "hamming": _compute_hamming,
    "jaccard": _compute_jaccard,
    "matching": _compute_hamming,
    "rogerstanimoto": _compute_rogers_tanimoto,
    "russellrao": _compute_russell_rao,
    "sokalmichener": _compute_rogers_tanimoto,
    "sokalsneath": _compute_sokal_sneath,
    "yule": _compute_yule,
}


def _pack_words(bits: Matrix) -> Array:
    """Return the boolean rows `bits` as 64-bit words, of shape (n_words, n_rows)."""
    n_rows, n_features = bits.shape
    packed = np.zeros((n_rows, -(-n_features // 64) * 8), np.uint8)
    for rows in generate_row_chunks(n_rows, n_features):
        chunk = bits[rows].toarray() if sparse.issparse(bits) else bits[rows]
        packed[rows, : -(-n_features // 8)] = np.packbits(chunk, axis=1)
    return packed.view(np.uint64).T.copy()


class BinaryDistances:
    """Computes the distances under `metric` from boolean rows to the fixed boolean rows `bits`."""

    def __init__(self, metric: str, bits: Matrix) -> None:
        self.formula = BINARY_FORMULAS[metric]
        self.sizes = bits.sum(axis=1).astype(np.float64)
        n_points, n_features = bits.shape
        mean_intersection = float(np.sum((bits.sum(axis=0) / n_points) ** 2))
        sparse_cost = _SPARSE_MATCH_COST * mean_intersection
        sparse_cost += _SPARSE_ENTRY_COST * min(mean_intersection, 1)
        packed_cost = _WORD_COST * n_features / 64
        self.pair_cost = _FORMULA_COST + min(sparse_cost, packed_cost)
        if sparse_cost < packed_cost:
            self.transposed = sparse.csr_array(bits.T, dtype=np.int32)
        else:
            self.transposed = _pack_words(bits)

    def _count_intersections(self, bits: Matrix) -> Array:
        if sparse.issparse(self.transposed):
            return (sparse.csr_array(bits, dtype=np.int32) @ self.transposed).toarray()
        query_words = _pack_words(bits)[:, :, None]
        counts = np.zeros((bits.shape[0], len(self.sizes)), np.min_scalar_type(bits.shape[1]))
        for rows in generate_slices(len(counts), _TILE_ENTRIES // len(self.sizes)):
            tile = counts[rows]
            for query_word, point_word in zip(query_words[:, rows], self.transposed, strict=True):
                tile += np.bitwise_count(query_word & point_word)
        return counts

    def __call__(self, bits: Matrix) -> Array:
        distances = to_dense(self._count_intersections(bits))
        query_sizes = bits.sum(axis=1).astype(np.float64)[:, None]
        with np.errstate(invalid="ignore"):
            for rows in generate_slices(len(distances), _TILE_ENTRIES // len(self.sizes)):
                both = distances[rows]
                both[:] = self.formula(both, query_sizes[rows], self.sizes, bits.shape[1])
        return distances
