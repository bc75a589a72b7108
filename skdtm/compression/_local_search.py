"""Discrete optimization of the centers over a pool of candidate points.

**Fixed weights.** `CandidatePool` selects centers greedily and improves them by single swaps.

**Exchange.** Centers are added and removed while the weights stay optimal, as in stepwise
regression. The minimum of the objective over the weights is 1 / F, with F = 1'u and Gu = 1 (see
`compute_optimal_weights`). A new center with column g and diagonal entry c increases F by (1 -
g'u)^2 / (c - g'G^-1 g). Removing center k decreases it by u_k^2 / (G^-1)_kk. Either step updates
these terms like a pivot of a Cholesky factorization.

**Simulated annealing.** The weights stay optimal through each swap. With g the columns of the
candidates, the state is H = G^-1, u = H1, A = Hg, and each candidate's residual r = 1 - g'u and
variance s = c - g'Hg. Without center k, a candidate would increase F by (r + A_k u_k / H_kk)^2 / (s
+ A_k^2 / H_kk). A swap adds outer products to H and A.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, solve_triangular
from scipy.linalg.blas import daxpy, dgemm

from skdtm._energy.kernel_sums import Block
from skdtm._energy.kernels import EUCLIDEAN, Kernel
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks
from skdtm.compression._objective import Solution, compute_gram_cholesky, compute_optimal_weights


class CandidatePool:
    """Candidate centers with precomputed potentials. If `distinct`, none is selected twice."""

    def __init__(
        self,
        points: Matrix,
        potentials: Array,
        kernel: Kernel,
        block_type: type[Block],
        distinct: bool,
    ) -> None:
        self.points = points
        self.potentials = potentials
        self.kernel = kernel
        self.block = block_type(points, np.ones(len(potentials)))
        self.reuse_penalty = np.inf if distinct else 0.0
        self.column_cache: dict[int, Array] = {}

    def take(self, indices: Array) -> CandidatePool:
        points = self.points[indices]
        potentials = self.potentials[indices]
        return CandidatePool(
            points, potentials, self.kernel, type(self.block), self.reuse_penalty > 0
        )

    def get_points(self, indices: Array) -> Array:
        points = self.points[indices].astype(self.block.dtype, copy=False)
        return points.toarray() if sparse.issparse(points) else points

    def get_kernel_column(self, index: int) -> Array:
        """Return h between candidate `index` and all candidates, cached until a sweep evicts it."""
        if index not in self.column_cache:
            self.column_cache[index] = self.block.evaluate_kernel(
                self.points[index : index + 1], self.kernel
            )[0]
        return self.column_cache[index]

    def compute_gram(self, other: CandidatePool, indices: Array | slice) -> Array:
        """Return G, with a row for each of `indices` in `other` and a column for each candidate."""
        gram = self.potentials - self.block.evaluate_kernel(other.points[indices], self.kernel)
        gram += other.potentials[indices, None]
        return gram

    def compute_gram_cholesky(self) -> Array:
        return compute_gram_cholesky(self.points, self.potentials, self.kernel, type(self.block))

    def select_greedy(self, weights: Array, first_index: int) -> Array:
        """Select, by decreasing weight, the candidate that minimizes the partial objective."""
        order = np.argsort(-weights, kind="stable")
        selected = np.empty(len(weights), dtype=np.intp)
        potentials = self.potentials.copy()
        repulsion = np.zeros(len(self.potentials))
        mass = 0.0
        for k in order:
            best_index = first_index
            if mass > 0:
                best_index = int(np.argmin(potentials - repulsion / (mass + weights[k])))
            selected[k] = best_index
            mass = mass + weights[k]
            potentials[best_index] += self.reuse_penalty
            repulsion += weights[k] * self.get_kernel_column(best_index)
        return selected

    def select_nearest(self, centers: Array) -> Array:
        """Return the index of the nearest available candidate to each of `centers`."""
        selected = np.empty(len(centers), dtype=np.intp)
        penalties = np.zeros(len(self.potentials))
        for k, center in enumerate(centers):
            distances = self.block.evaluate_kernel(center[None], EUCLIDEAN)[0]
            selected[k] = np.argmin(distances + penalties)
            penalties[selected[k]] = self.reuse_penalty
        return selected

    def evaluate_selection(self, selected: Array, weights: Array | None) -> Solution:
        centers = self.points[selected]
        potentials = self.potentials[selected]
        block_type = type(self.block)
        if weights is None:
            weights = compute_optimal_weights(centers, potentials, self.kernel, block_type)
        self_potentials = block_type(centers, weights).compute_potentials(centers, self.kernel)
        return Solution(
            float(weights @ (2 * potentials - self_potentials)), centers, weights, selected
        )

    def _run_sweep(self, selected: Array, weights: Array) -> Array:
        """Move each center in turn to its best candidate, and return the new indices."""
        selected = selected.copy()
        net_potentials = self.potentials.copy()
        self.column_cache = {i: self.column_cache[i] for i in selected if i in self.column_cache}
        for index, weight in zip(selected, weights, strict=True):
            net_potentials = daxpy(self.get_kernel_column(index), net_potentials, a=-weight)
        for k, (current_index, weight) in enumerate(zip(selected, weights, strict=True)):
            net_potentials = daxpy(self.get_kernel_column(current_index), net_potentials, a=weight)
            costs = net_potentials.copy()
            costs[selected] += self.reuse_penalty
            costs[current_index] = net_potentials[current_index]
            selected[k] = best_index = int(costs.argmin())
            if best_index != current_index:
                self.column_cache.pop(current_index, None)
            net_potentials = daxpy(self.get_kernel_column(best_index), net_potentials, a=-weight)
        return selected

    def improve_by_swaps(self, selected: Array, weights: Array | None, max_sweeps: int) -> Solution:
        """Sweep until convergence. `weights=None` optimizes the weights after each sweep."""
        best = self.evaluate_selection(selected, weights)
        for _ in range(max_sweeps):
            swapped = self._run_sweep(selected, best.weights)
            solution = self.evaluate_selection(swapped, weights)
            if not solution.objective < best.objective:
                break
            best = solution
            selected = swapped
        return best


# Number of center-candidate pairs. More are slower and improve little.
_MAX_SHORTLIST_ENTRIES = 1 << 19
_PIVOT_RTOL = 1e-12


def _select_pivots(
    get_column: Callable[[int], Array], diagonal: Array, residuals: Array, n_pivots: int, sign: int
) -> Array:
    """Select in turn the entries with the largest (`sign=1`) or smallest (-1) change of F."""
    factor = np.zeros((n_pivots, len(diagonal)))
    selected = np.empty(n_pivots, dtype=np.intp)
    min_diagonal = _PIVOT_RTOL * np.abs(diagonal) + 1e-300
    for step in range(n_pivots):
        changes = sign * residuals * np.abs(residuals) / np.maximum(diagonal, min_diagonal)
        changes[selected[:step]] = -np.inf
        pivot = int(changes.argmax())
        selected[step] = pivot
        if diagonal[pivot] > min_diagonal[pivot]:
            pivot_sqrt = np.sqrt(diagonal[pivot])
            explained = factor[:step, pivot] @ factor[:step]
            row = (get_column(pivot) - explained) / pivot_sqrt
            factor[step] = row
            residuals = residuals - row * (residuals[pivot] / pivot_sqrt)
            diagonal = diagonal - row**2
    return selected


def select_additions(candidates: CandidatePool, selected: Array, n_additions: int) -> Array:
    """Return the indices of the `n_additions` candidates that most improve `selected`."""
    centers = candidates.take(selected)
    factor = centers.compute_gram_cholesky()
    u = cho_solve((factor, False), np.ones(len(selected)), check_finite=False)

    unselected = np.setdiff1d(np.arange(len(candidates.potentials)), selected)
    shortlist_size = max(2 * n_additions, _MAX_SHORTLIST_ENTRIES // len(selected))
    if len(unselected) > shortlist_size:  # keep the candidates with the largest residuals
        chunks = np.array_split(unselected, len(unselected) // shortlist_size + 1)
        fitted_values = np.concatenate(
            [centers.compute_gram(candidates, chunk) @ u for chunk in chunks]
        )
        unselected = unselected[np.argsort(fitted_values)[:shortlist_size]]
    gram = centers.compute_gram(candidates, unselected)
    explained = solve_triangular(factor, gram.T, trans="T", check_finite=False)
    shortlist_pool = candidates.take(unselected)

    def compute_column(i: int) -> Array:
        return (
            shortlist_pool.compute_gram(shortlist_pool, slice(i, i + 1))[0]
            - explained[:, i] @ explained
        )

    diagonal = 2 * shortlist_pool.potentials - np.einsum("ij,ij->j", explained, explained)
    residuals = 1 - gram @ u
    return unselected[
        _select_pivots(
            compute_column, diagonal, residuals, min(n_additions, len(unselected)), sign=1
        )
    ]


def _invert_gram(centers: CandidatePool) -> Array:
    identity = np.eye(len(centers.potentials), order="F")
    factor = centers.compute_gram_cholesky()
    return cho_solve((factor, False), identity, overwrite_b=True, check_finite=False)


def prune_centers(centers: CandidatePool, n_kept: int) -> Array:
    """Return the indices of the `n_kept` centers left after removing the least useful ones."""
    n_centers = len(centers.potentials)
    inverse = _invert_gram(centers)
    u = inverse.sum(axis=1)
    dropped = _select_pivots(
        inverse.__getitem__, inverse.diagonal(), u, n_centers - n_kept, sign=-1
    )
    return np.setdiff1d(np.arange(n_centers), dropped)


def exchange_centers(candidates: CandidatePool, best: Solution, min_gain: float) -> Array:
    """Replace the least useful centers of `best` while an iteration improves by over `min_gain`.

    `best` is a selection of `candidates` with optimal weights. Return the new indices.
    """
    selected = np.asarray(best.indices)
    if len(selected) == len(candidates.potentials):
        return selected
    while True:
        active = selected[best.weights > 0]
        n_additions = len(selected) - len(active) + len(selected) // 4 + 1
        extended = np.append(active, select_additions(candidates, active, n_additions))
        kept = extended[prune_centers(candidates.take(extended), len(selected))]
        proposal = selected.copy()  # retained centers keep their positions
        proposal[~np.isin(selected, kept)] = np.setdiff1d(kept, selected)
        solution = candidates.evaluate_selection(proposal, None)
        if not solution.objective < best.objective - min_gain:
            return proposal if solution.objective < best.objective else selected
        selected = proposal
        best = solution


def force_swap(candidates: CandidatePool, selected: Array) -> Array:
    """Replace the least useful of `selected` with the best addition, even if that increases D^2."""
    addition = select_additions(candidates, selected, 1)
    inverse = _invert_gram(candidates.take(np.append(selected, addition)))
    u = inverse.sum(axis=1)
    losses = u * np.abs(u) / inverse.diagonal()
    return np.where(np.arange(len(selected)) == losses[:-1].argmin(), addition, selected)


# These trade time for a lower D^2. Tuned with `bench_compression_quality`.
_N_COOLING_SWEEPS = 20
_SWAPS_PER_CENTER = 3  # the temperature reaches 0 after this many swaps per center
_SHORTLIST_SIZE_PER_CENTER = 8
_INITIAL_TEMPERATURE = 0.04  # as a fraction of the contribution of one center to F


def _subtract_outer_products(
    matrix: Array, left_vectors: list[Array], right_vectors: list[Array]
) -> Array:
    """Subtract the outer products from `matrix` in place, in one BLAS call on its transpose."""
    return dgemm(
        -1, np.array(right_vectors).T, np.array(left_vectors), 1, matrix.T, overwrite_c=True
    ).T


class _AnnealingState:
    """H, u, A, r and s of the module docstring, for the centers and a candidate shortlist."""

    def __init__(self, candidates: CandidatePool, selected: Array) -> None:
        self.candidates = candidates
        self.centers = candidates.take(selected)
        self.H = _invert_gram(self.centers)
        self.u = self.H.sum(axis=1)

        order = np.argsort(-self._compute_max_gains())
        unselected = order[~np.isin(order, selected)]
        self.shortlist = np.append(
            selected, unselected[: _SHORTLIST_SIZE_PER_CENTER * len(selected)]
        )
        self.shortlist_pool = candidates.take(self.shortlist)
        self.A, self.r, self.s = self._compute_initial_terms(self.shortlist)
        self.selected = np.arange(len(selected))  # indices into `shortlist`

    def _compute_initial_terms(self, indices: Array | slice) -> tuple[Array, Array, Array]:
        """Return A, r and s for the candidates `indices`, before any swap."""
        g = self.centers.compute_gram(self.candidates, indices).T
        c = 2 * self.candidates.potentials[indices]
        A = self.H @ g
        r = 1 - self.u @ g
        s = c - np.einsum("ij,ij->j", g, A)
        return A, r, s

    def _compute_max_gains(self) -> Array:
        """Return each candidate's largest gain in F from replacing one of the initial centers."""
        u = self.u[:, None]
        pivots = self.H.diagonal()[:, None]
        losses = u**2 / pivots
        max_gains = np.empty(len(self.candidates.potentials))
        for chunk in generate_row_chunks(len(max_gains), 4 * len(u)):
            A, r, s = self._compute_initial_terms(chunk)
            r_without = r + A * (u / pivots)
            s_without = s + A * A / pivots
            gains = r_without.clip(0) ** 2 / s_without
            max_gains[chunk] = (gains - losses).max(axis=0)
        return max_gains

    def swap_center(self, k: int, noise: Array) -> bool:
        """Set center `k` to the candidate maximizing gain + `noise`; return whether it changed."""
        H = self.H
        A = self.A
        u = self.u
        selected = self.selected

        # The terms of each candidate without center k. A negative r implies a negative weight.
        a = A[k].copy()
        pivot = H[k, k]
        r = self.r + a * (u[k] / pivot)
        s = self.s + a * a / pivot
        gains = r * np.abs(r) / s + noise

        current_gain = gains[selected[k]]
        gains[selected] = -np.inf
        j = int(gains.argmax())
        if not gains[j] > current_gain:  # also if it is NaN
            return False

        # Removing center k subtracts h times row k from H and from A.
        h = H[k] / pivot

        # Adding j is a regression step: each candidate loses the component that j explains.
        b = self.shortlist_pool.potentials
        column = (
            b + b[j] - self.shortlist_pool.get_kernel_column(j)
        )  # of G, for j and every candidate
        center_entries = column[selected]
        covariances = column - center_entries @ A + (center_entries @ h) * a
        slopes = covariances / s[j]
        v = A[:, j] - h * a[j]  # regression of j on the other centers
        v[k] = -1

        selected[k] = j
        self.A = _subtract_outer_products(A, [h, v], [a, slopes])
        self.H = _subtract_outer_products(H, [h, v], [H[k], -v / s[j]])
        self.u = u - h * u[k] - v * (r[j] / s[j])
        self.r = r - slopes * r[j]
        self.s = s - slopes * covariances
        return True

    def run_schedule(self, rng: np.random.Generator) -> Array:
        """Sweep over the centers with decreasing noise, and return the selected indices."""
        n_centers, n_candidates = self.A.shape
        # The argmax of gain plus Gumbel noise is a draw from the Gibbs distribution. Each swap
        # reads a random window of one noise array.
        median_gain = np.median(self.u**2 / self.H.diagonal())
        unit_noise = rng.gumbel(size=2 * n_candidates) * median_gain
        n_swaps = 0
        for sweep in range(_N_COOLING_SWEEPS + 5):
            progress = max(sweep / _N_COOLING_SWEEPS, n_swaps / (_SWAPS_PER_CENTER * n_centers))
            temperature_ratio = max(0, 1 - progress)
            noise = _INITIAL_TEMPERATURE * temperature_ratio * unit_noise
            offsets = rng.integers(np.full(n_centers, n_candidates))
            n_accepted = 0
            for k, offset in enumerate(offsets):
                n_accepted += self.swap_center(k, noise[offset : offset + n_candidates])
            n_swaps += n_accepted
            if temperature_ratio == 0 and n_accepted <= n_centers // 16:
                break
        return self.shortlist[self.selected]


def anneal_selection(
    candidates: CandidatePool, best: Solution, rng: np.random.Generator
) -> Solution:
    """Return a solution no worse than `best`, by simulated annealing. Both have optimal weights."""
    assert best.indices is not None
    # Smooth kernels can make G singular and the updates inaccurate. The result is then discarded.
    with np.errstate(all="ignore"):
        selected = _AnnealingState(candidates, best.indices).run_schedule(rng)
    return best.select_better(candidates.evaluate_selection(selected, None))
