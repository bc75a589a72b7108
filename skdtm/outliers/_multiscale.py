"""The DTM at several masses, scored by its largest ratio to the median DTM at each.

The mass of k neighbors among n samples equals that of k s / n neighbors in a subsample of size s,
so on a large dataset the larger masses need only a subsample. Isolated outliers and thin shapes
show at the smallest masses, which use a k-NN search of all samples.
"""

from typing import NamedTuple

import numpy as np

from skdtm._measure.approximate_neighbors import EXACT_SEARCH, NeighborSearch
from skdtm._measure.kneighbors import compute_dtm_from_kneighbors, count_sufficient_neighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.near_duplicates import snap_to_points
from skdtm._measure.subsampling import (
    Subsample,
    compute_subsample_size,
    subsample_for_leave_one_out,
)
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks
from skdtm._utils.parallel import Workers, concatenate_chunks
from skdtm.outliers._robust_stats import (
    MAX_MASS,
    MAX_NEIGHBORS,
    MIN_NEIGHBORS,
    clip_duplicate_dtm,
    compute_effective_size,
    exclude_duplicates,
    get_n_neighbors,
)


def make_mass_grid(measure: EmpiricalMeasure) -> Array:
    """Return masses that double from `MIN_NEIGHBORS` samples up to `MAX_MASS`.

    For a sparse graph, the number of stored neighbors also caps the mass.
    """
    n_other_samples = max(compute_effective_size(measure) - 1, 1)
    max_mass = min(MAX_MASS, measure.space.imputation.n_graph_neighbors / n_other_samples)
    masses = np.ldexp(MIN_NEIGHBORS / n_other_samples, np.arange(64))
    return np.unique(np.minimum(masses, max_mass))


def compute_ratios(dtm: Array, reference_dtm: Array | float) -> Array:
    with np.errstate(over="ignore"):
        return np.minimum(dtm / reference_dtm, 1e300)


def combine_dtm_ratios(dtm: Array, median_dtm: Array | None) -> Array:
    """Return the row-wise maximum of ``dtm / median_dtm``.

    If `median_dtm` is None, return the only column of `dtm`.
    """
    if median_dtm is None:
        return dtm[:, 0]
    return concatenate_chunks(
        lambda rows: compute_ratios(np.asfortranarray(dtm[rows]), median_dtm).max(axis=1),
        generate_row_chunks(*dtm.shape),
    )


class MultiscaleDTM(NamedTuple):
    """The DTM at ascending `masses`.

    The last `n_sampled_masses` are evaluated on `sampled_measure`, and the others on `measure`.
    """

    measure: EmpiricalMeasure
    masses: Array
    q: float
    sampled_measure: EmpiricalMeasure | None = None
    n_sampled_masses: int = 0
    neighbor_search: NeighborSearch = EXACT_SEARCH  # how `measure` is searched
    n_neighbors: int = 0  # in each such search; unused if the DTM is computed directly

    def kneighbors(self, X: Matrix, workers: Workers) -> tuple[Array, Array]:
        return self.neighbor_search.kneighbors(self.measure, X, self.n_neighbors, workers)

    def _compute_full_dtm(self, X: Matrix, masses: Array, workers: Workers) -> Array:
        if self.neighbor_search.is_exact:
            return self.measure.compute_dtm(X, masses, self.q, workers)
        distances, indices = self.kneighbors(X, workers)
        return compute_dtm_from_kneighbors(
            self.measure, distances, indices, masses, self.q, leave_one_out=False
        )

    def compute_dtm(self, X: Matrix, workers: Workers) -> Array:
        n_fine_masses = len(self.masses) - self.n_sampled_masses
        dtm = self._compute_full_dtm(X, self.masses[:n_fine_masses], workers)
        if self.sampled_measure is None:
            return dtm
        coarse_masses = self.masses[n_fine_masses:]
        return np.hstack([dtm, self.sampled_measure.compute_dtm(X, coarse_masses, self.q, workers)])

    def compute_min_mass_dtm(self, X: Matrix, workers: Workers) -> Array:
        return self._compute_full_dtm(X, self.masses[:1], workers)[:, 0]

    def compute_leave_one_out_dtm(
        self, X: Matrix, matches: Array, support_dtm: Array, workers: Workers
    ) -> Array:
        """Return the leave-one-out DTM of `X`, whose rows coincide with the points `matches`."""
        if self.sampled_measure is None and self.measure.space.norm is None:
            # Without a norm, only the search finds all the coincidences.
            return self.measure.compute_leave_one_out_dtm(
                snap_to_points(self.measure, X, matches), support_dtm, self.masses, self.q, workers
            )
        dtm = support_dtm[matches]
        unmatched = np.flatnonzero(matches < 0)
        if len(unmatched):
            queries = X if len(unmatched) == len(matches) else X[unmatched]
            dtm[unmatched] = self.compute_dtm(queries, workers)
        return dtm

    def evaluate_training_points(
        self, training: EmpiricalMeasure, support_indices: Array, workers: Workers
    ) -> TrainingDTM:
        """Return the DTM at all points of `training`.

        `support_indices` selects those that `self.measure` contains.
        """
        support_dtm = self.measure.compute_training_dtm(self.masses, self.q, workers)
        dtm = support_dtm
        if len(support_indices) < len(training.weights):
            dtm = self.compute_dtm(training.rows, workers)
        dtm = np.array(dtm, order="F")  # accessed by column
        dtm[support_indices] = support_dtm
        clipped_support_dtm = clip_duplicate_dtm(self.measure, support_dtm, workers)
        clipped_dtm = dtm
        if clipped_support_dtm is not support_dtm:
            clipped_dtm = dtm.copy(order="F")
            clipped_dtm[support_indices] = clipped_support_dtm
        return TrainingDTM(self, self, support_indices, dtm, clipped_dtm)

    def restore_order(self, original: EmpiricalMeasure) -> MultiscaleDTM:
        """Return this DTM on `original`, given that it is on `original.sort_points()`."""
        return self._replace(
            measure=exclude_duplicates(original),
            neighbor_search=self.neighbor_search.reindex_points(original.geometric_order),
        )

    def is_sampled(self, mass_index: int) -> bool:
        return mass_index >= len(self.masses) - self.n_sampled_masses


class TrainingDTM(NamedTuple):
    """The leave-one-out DTM of the training points, and the `MultiscaleDTM` that computed it."""

    multiscale: MultiscaleDTM
    indexed_multiscale: MultiscaleDTM  # same DTM at the smallest mass; its index is already built
    support_indices: Array  # the training points that `multiscale.measure` contains
    dtm: Array
    clipped_dtm: Array  # `dtm` after `clip_duplicate_dtm`; the same array if that changes nothing

    @property
    def support_dtm(self) -> Array:
        """The DTM at the points of `multiscale.measure`."""
        is_complete = len(self.support_indices) == len(self.dtm)  # then the indices are in order
        return self.dtm if is_complete else self.dtm[self.support_indices]


def fit_multiscale_dtm(
    training: EmpiricalMeasure,
    subsample: Subsample | None,
    masses: Array | None,
    q: float,
    workers: Workers,
) -> TrainingDTM:
    """Return the training DTM at `masses`, or at the masses of `m="auto"` if it is None."""
    n_points = len(training.weights)
    sample_size = compute_subsample_size(n_points)
    can_subsample = masses is None and subsample is None and training.points is not None
    if can_subsample and sample_size < n_points:
        return _fit_subsampled_multiscale_dtm(training, sample_size, q, workers)

    measure, support_indices = subsample or (training, np.arange(n_points))
    if masses is None:
        multiscale = MultiscaleDTM(exclude_duplicates(measure), make_mass_grid(measure), q)
    else:
        multiscale = MultiscaleDTM(measure, masses, q)
    return multiscale.evaluate_training_points(training, support_indices, workers)


def _compute_fine_dtm(
    training: EmpiricalMeasure, masses: Array, q: float, workers: Workers
) -> TrainingDTM:
    """Return the training DTM at `masses` that need few neighbors, from one k-NN search."""
    sorted_measure = exclude_duplicates(training.sort_points())
    k = get_n_neighbors(training.weights)
    search, sorted_dtm = NeighborSearch.fit_dtm(sorted_measure, k, masses, q, workers)
    k = count_sufficient_neighbors(training, masses[-1], k)
    indexed = MultiscaleDTM(sorted_measure, masses, q, neighbor_search=search, n_neighbors=k)

    dtm = clipped_dtm = training.restore_order(sorted_dtm)
    sorted_clipped_dtm = clip_duplicate_dtm(sorted_measure, sorted_dtm, workers)
    if sorted_clipped_dtm is not sorted_dtm:
        clipped_dtm = training.restore_order(sorted_clipped_dtm)
    multiscale = indexed.restore_order(training)
    return TrainingDTM(multiscale, indexed, np.arange(len(dtm)), dtm, clipped_dtm)


def _join_columns(left: Array, right: Array) -> Array:
    return np.vstack([*left.T, *right.T]).T  # each column is contiguous


def _fit_subsampled_multiscale_dtm(
    training: EmpiricalMeasure, sample_size: int, q: float, workers: Workers
) -> TrainingDTM:
    """Return the training DTM for `m="auto"`, with the larger masses from `sample_size` points."""
    sampled_measure, support_indices = subsample_for_leave_one_out(training, sample_size)
    coarse_multiscale = MultiscaleDTM(
        exclude_duplicates(sampled_measure), make_mass_grid(sampled_measure), q
    )

    # Add the masses below those of the subsample that need at most `MAX_NEIGHBORS` neighbors.
    masses = make_mass_grid(training)
    is_below_coarse = masses < coarse_multiscale.masses[0]
    is_within_max_neighbors = masses * MIN_NEIGHBORS <= masses[0] * MAX_NEIGHBORS
    fine_masses = masses[is_below_coarse & is_within_max_neighbors]
    if len(fine_masses) == 0:
        return coarse_multiscale.evaluate_training_points(training, support_indices, workers)

    fine = _compute_fine_dtm(training, fine_masses, q, workers)
    coarse = coarse_multiscale.evaluate_training_points(training, support_indices, workers)
    multiscale = fine.multiscale._replace(
        masses=np.append(fine_masses, coarse_multiscale.masses),
        sampled_measure=coarse_multiscale.measure,
        n_sampled_masses=len(coarse_multiscale.masses),
    )
    dtm = clipped_dtm = _join_columns(fine.dtm, coarse.dtm)
    if fine.clipped_dtm is not fine.dtm or coarse.clipped_dtm is not coarse.dtm:
        clipped_dtm = _join_columns(fine.clipped_dtm, coarse.clipped_dtm)
    return fine._replace(multiscale=multiscale, dtm=dtm, clipped_dtm=clipped_dtm)
