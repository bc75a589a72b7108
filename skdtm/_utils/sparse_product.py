"""Products of sparse matrices whose result is dense, as the distances between documents are.

SciPy's sparse product spends most of its time on the sparsity pattern of the result. Here the
frequent features go through BLAS, and each remaining term is added directly to its entry.
"""

import numpy as np
from scipy import sparse

from skdtm._utils.arrays import Array, Matrix, generate_slices, to_dense

_CHUNK_ENTRIES = 1 << 19  # enough to amortize SciPy's indexing
# A feature that is nonzero in a fraction f of the rows has f^2 sparse terms per pair of rows. Each
# takes about 100 times as long as a term of a dense product.
_MIN_DENSE_FREQUENCY = 0.1
_SPARSE_TERM_COST = 10  # relative to a term of a product of a sparse and a dense matrix


class SparseProduct:
    """Computes `queries @ points.T` as an array, for fixed sparse `points`."""

    def __init__(self, points: Matrix) -> None:
        self.points = points
        transposed = sparse.csr_array(points.T)
        counts = np.diff(transposed.indptr)
        is_frequent = counts > _MIN_DENSE_FREQUENCY * points.shape[0]
        self.frequent_features = np.flatnonzero(is_frequent)
        self.dense_factor = transposed[self.frequent_features].toarray()
        transposed.data[is_frequent.repeat(counts)] = 0
        transposed.eliminate_zeros()
        self.sparse_factor = transposed
        self.term_counts = counts * ~is_frequent

    def _sum_sparse_terms(self, queries: Matrix, rows: slice) -> Array:
        indptr = queries.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        terms = self.sparse_factor[queries.indices[entries]]
        terms.data *= queries.data[entries].repeat(np.diff(terms.indptr))
        # Join the rows of `terms` that belong to one query. `toarray` sums duplicate entries.
        arrays = terms.data, terms.indices, terms.indptr[indptr - indptr[0]]
        return sparse.csr_array(arrays, shape=(len(indptr) - 1, terms.shape[1])).toarray()

    def __call__(self, queries: Matrix, out: Array | None = None) -> Array:
        n_queries = queries.shape[0]
        n_points, n_features = self.points.shape
        if out is None:
            out = np.empty((n_queries, n_points))
        if sparse.issparse(queries):
            n_terms = int(self.term_counts[queries.indices].sum()) // max(n_queries, 1)
            if _SPARSE_TERM_COST * n_terms < self.points.nnz + n_features:
                np.matmul(queries[:, self.frequent_features].toarray(), self.dense_factor, out=out)
                for rows in generate_slices(n_queries, _CHUNK_ENTRIES // max(n_points, n_terms)):
                    out[rows] += self._sum_sparse_terms(queries, rows)
                return out
        for rows in generate_slices(n_queries, _CHUNK_ENTRIES // max(n_points, n_features)):
            out[rows] = (self.points @ to_dense(queries[rows]).T).T
        return out
