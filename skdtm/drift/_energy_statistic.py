"""The squared energy distance under permutations of the labels.

With contrast weights s equal to 1/m on the samples of Y and -1/n on those of X, D^2 = -s'Hs, where
H is the matrix of the kernel h on the pooled samples. H is summed over the permutation blocks once.

For many samples, H is replaced by its Nystroem approximation. The landmarks are drawn from the
pooled samples independently of the labels. With w the potential of s at the landmarks and C the
double-centered matrix of -h on the landmarks, D^2 becomes w' C^+ w. This is the component of D^2 in
the span of the landmarks, and equals D^2 if they include every unique sample. The probability of
drawing a sample increases with its mean h to the others, since a few distant samples can account
for most of D^2.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack, solve_triangular

from skdtm._energy.kernels import Kernel
from skdtm._energy.targets import RowTarget
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks, generate_slices
from skdtm._utils.deduplication import find_unique_rows
from skdtm._utils.pairwise import SquaredDistances
from skdtm._utils.parallel import Workers, limit_blas_threads
from skdtm.drift._permutation import PermutationBlocks

# These trade time against power, which `bench_energy_test_power` measures.
MAX_EXACT_SAMPLES = 10_000  # maximum number of pooled samples for the exact statistic
N_LANDMARKS = 1024
MAX_BLOCKS = 1024

_MAX_OFFSET_SAMPLES = 4096  # from each of X and Y, to estimate the offset of the witness function
_TILE_SIZE = 512  # a multiple of the size of its row chunks
_ROWS_PER_TASK = 1 << 14
_N_PILOT_SAMPLES = 32  # to estimate the mean h from each sample to the others


def _compute_block_potentials(
    shared: tuple[Matrix, Matrix, PermutationBlocks, Kernel], rows: slice, tile: slice
) -> Array:
    """Return the potential of `points[rows]` at `targets[tile]`, summed by block."""
    points, targets, blocks, kernel = shared
    distances = SquaredDistances(targets[tile])
    sums = np.zeros((len(blocks.contrast_weights), tile.stop - tile.start))
    for local_chunk in generate_row_chunks(rows.stop - rows.start, _TILE_SIZE):
        chunk = slice(rows.start + local_chunk.start, rows.start + local_chunk.stop)
        sums[blocks.get_block_slice(chunk)] += blocks.sum_by_block(
            kernel.evaluate(distances(points[chunk])), chunk
        )
    return sums[blocks.get_block_slice(rows)].copy()


def _compute_tile_sums(
    shared: tuple[Matrix, PermutationBlocks, Kernel], tile: slice
) -> tuple[Array, Array]:
    """Return the contributions of `tile` to the block sums of h and to the contrast's potential.

    The sums are not symmetrized, and count each pair of samples once: `tile` is paired with the
    preceding samples, and with itself at half weight.
    """
    points, blocks, kernel = shared
    distances = SquaredDistances(points[tile])
    contrast_weights = blocks.sample_contrast_weights[tile]
    sums = np.zeros((len(blocks.contrast_weights), len(contrast_weights)))
    potentials = np.zeros(len(blocks.order))
    for chunk in generate_row_chunks(tile.stop, _TILE_SIZE):
        kernel_values = kernel.evaluate(distances(points[chunk]))
        if chunk.start >= tile.start:
            kernel_values /= 2
        sums[blocks.get_block_slice(chunk)] += blocks.sum_by_block(kernel_values, chunk)
        potentials[chunk] = kernel_values @ contrast_weights
    potentials[tile] += blocks.contrast_weights @ sums
    return blocks.sum_by_block(sums.T, tile), potentials


def _compute_chunk_potentials(shared: tuple[Matrix, Array, Kernel], queries: Matrix) -> Array:
    points, weights, kernel = shared
    return RowTarget.from_points(points, weights).compute_potentials(queries, kernel)


def compute_potentials(
    points: Matrix, weights: Array, kernel: Kernel, queries: Matrix, workers: Workers
) -> Array:
    """Return the sum of h from each of `queries` to `points`, weighted by `weights`."""
    chunk_size = _ROWS_PER_TASK * _TILE_SIZE // max(len(weights), _TILE_SIZE)
    tasks = [(queries[chunk],) for chunk in generate_slices(queries.shape[0], chunk_size)]
    return np.concatenate(
        workers.map(_compute_chunk_potentials, (points, weights, kernel), tasks, "Witness")
    )


def find_best_threshold(values: Array, y_mask: Array) -> float:
    """Return the threshold on `values` that maximizes CDF_X - CDF_Y over its standard error."""
    unique_values, inverse = np.unique(values, return_inverse=True)
    if len(unique_values) == 1:
        return float(unique_values[0])
    x_cdf = np.bincount(inverse, ~y_mask).cumsum()[:-1] / np.count_nonzero(~y_mask)
    y_cdf = np.bincount(inverse, y_mask).cumsum()[:-1] / np.count_nonzero(y_mask)
    best_index = np.argmax((x_cdf - y_cdf) / np.sqrt((x_cdf + y_cdf) * (2 - x_cdf - y_cdf)))
    return float(unique_values[best_index : best_index + 2].mean())


@dataclass(frozen=True)
class EnergyStatistic:
    """D^2 as a quadratic form in the contrast weights of the blocks.

    The witness function is the potential of `points` with `weights`, minus `offset`.
    """

    quadratic_form: Array
    kernel_mean: float  # the mean of h, which determines the round-off error of D^2
    points: Matrix
    weights: Array
    offset: float

    def compute_statistics(self, contrast_weights: Array) -> Array:
        return np.vecdot(contrast_weights @ self.quadratic_form, contrast_weights)

    @classmethod
    def build_exact(
        cls, points: Matrix, blocks: PermutationBlocks, kernel: Kernel, workers: Workers
    ) -> EnergyStatistic:
        tasks = [(tile,) for tile in generate_slices(len(blocks.order), _TILE_SIZE)]
        tile_results = workers.map(_compute_tile_sums, (points, blocks, kernel), tasks, "Distances")
        quadratic_form = np.zeros((len(blocks.contrast_weights),) * 2)
        for (tile,), (sums, _) in zip(tasks, tile_results, strict=True):
            quadratic_form[blocks.get_block_slice(tile)] -= sums
        witness = -np.sum([potentials for _, potentials in tile_results], axis=0)
        quadratic_form = quadratic_form + quadratic_form.T
        pooled_weights = np.abs(blocks.contrast_weights) / 2
        kernel_mean = -(quadratic_form * np.outer(pooled_weights, pooled_weights)).sum()
        return cls(
            quadratic_form,
            kernel_mean,
            points,
            -blocks.sample_contrast_weights,
            find_best_threshold(witness, blocks.sample_contrast_weights > 0),
        )

    @classmethod
    def build_nystroem(
        cls,
        points: Matrix,
        blocks: PermutationBlocks,
        kernel: Kernel,
        n_landmarks: int,
        rng: np.random.Generator,
        workers: Workers,
    ) -> EnergyStatistic:
        landmark_order = _draw_landmark_order(points, kernel, rng, workers)
        landmarks = points[landmark_order[:n_landmarks]]

        # The potential of each block at each landmark.
        tiles = list(generate_slices(landmarks.shape[0], _TILE_SIZE))
        tasks = [
            (rows, tile)
            for rows in generate_slices(len(blocks.order), _ROWS_PER_TASK)
            for tile in tiles
        ]
        partial_sums = workers.map(
            _compute_block_potentials, (points, landmarks, blocks, kernel), tasks, "Distances"
        )
        block_potentials = np.zeros((len(blocks.contrast_weights), landmarks.shape[0]))
        for (rows, tile), sums in zip(tasks, partial_sums, strict=True):
            block_potentials[blocks.get_block_slice(rows), tile] += sums

        # In an orthonormal basis, w' C^+ w is a sum of squares.
        with limit_blas_threads():
            basis = _compute_orthonormal_basis(landmarks, kernel)
            features = block_potentials @ basis
            quadratic_form = features @ features.T
            weights = basis @ (blocks.contrast_weights @ features)

        # Estimate the offset of the witness function on a subsample of X and of Y.
        y_mask = blocks.sample_contrast_weights > 0
        x_indices = rng.permutation(np.flatnonzero(~y_mask))[:_MAX_OFFSET_SAMPLES]
        y_indices = rng.permutation(np.flatnonzero(y_mask))[:_MAX_OFFSET_SAMPLES]
        indices = np.concatenate([x_indices, y_indices])
        witness = compute_potentials(landmarks, weights, kernel, points[indices], workers)
        kernel_mean = float(np.abs(blocks.contrast_weights) @ block_potentials.mean(axis=1)) / 2
        return cls(
            quadratic_form,
            kernel_mean,
            landmarks,
            weights,
            find_best_threshold(witness, y_mask[indices]),
        )


def _draw_landmark_order(
    points: Matrix, kernel: Kernel, rng: np.random.Generator, workers: Workers
) -> Array:
    """Return the indices of the unique `points`, in the order of their selection as landmarks."""
    first_indices, inverse = find_unique_rows(points)
    pilot_samples = points[rng.integers(len(inverse), size=_N_PILOT_SAMPLES)]
    sampling_weights = np.bincount(
        inverse,
        compute_potentials(pilot_samples, np.ones(_N_PILOT_SAMPLES), kernel, points, workers),
    )
    # Sorting by weight over an exponential variate is weighted sampling without replacement.
    return first_indices[np.argsort(-sampling_weights / rng.exponential(size=len(first_indices)))]


def _compute_orthonormal_basis(landmarks: Matrix, kernel: Kernel) -> Array:
    """Return columns of weights on `landmarks` that sum to 0 and are orthonormal under -h."""
    gram = -kernel.evaluate(SquaredDistances(landmarks)(landmarks))
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    # Pivoted Cholesky stops at the numerical rank, and so drops linearly dependent landmarks.
    factor, pivots, rank, _ = lapack.dpstrf(gram, tol=1e-13 * gram.diagonal().max())
    basis = np.zeros((len(gram), rank))
    basis[pivots[:rank] - 1] = solve_triangular(factor[:rank, :rank], np.eye(rank))
    return basis - basis.mean(axis=0)
