"""The score for `m="local"`: a sample's DTM relative to that of its neighbors.

A sample's *reference DTM* is a median over its neighbors of a smoothed DTM, which is built in two
steps:

1. Each point takes the median DTM of its neighbors, repeatedly, so that outliers do not mask one
   another.
2. Each point takes the largest value among the points that have it as a neighbor. The boundary of a
   dense cluster thus takes the value of an adjacent sparse cluster, whose samples would otherwise
   look like outliers of the dense one. Noise cannot do this, since step 1 has lowered its values.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from skdtm._measure.kneighbors import compute_dtm_from_kneighbors
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks
from skdtm._utils.parallel import Workers, concatenate_chunks
from skdtm._utils.serialization import serializable
from skdtm.outliers._global_rules import GlobalRules
from skdtm.outliers._multiscale import MultiscaleDTM, compute_ratios

# More iterations detect more abundant noise, and flag more of the clusters' tails.
_N_SMOOTHING_ITERATIONS = 3


def _resample_neighbors(distances: Array, indices: Array, sqrt_weights: Array) -> Array:
    """Resample each row of `indices` by `sqrt_weights`, so that an unweighted median applies.

    A row with no finite distance is filled with -1.
    """
    used_weights = sqrt_weights[indices] if indices.size < len(sqrt_weights) else sqrt_weights
    has_equal_weights = used_weights.min() == used_weights.max()
    has_all_neighbors = distances[:, -1].max() < np.inf
    if has_equal_weights and has_all_neighbors:
        return indices

    n_neighbors = indices.shape[1]
    neighbor_weights = sqrt_weights[indices] * (distances < np.inf)
    nonuniform_rows = np.flatnonzero((neighbor_weights != neighbor_weights[:, :1]).any(axis=1))
    cumulative_weights = neighbor_weights[nonuniform_rows].cumsum(axis=1)
    resampled = indices.copy()
    for rank in range(n_neighbors):
        # The draws are evenly spaced quantiles of the weights.
        quantile = (rank + 0.5) / n_neighbors * cumulative_weights[:, -1:]
        source_ranks = (cumulative_weights < quantile).sum(axis=1)
        resampled[nonuniform_rows, rank] = indices[nonuniform_rows, source_ranks]
    resampled[distances[:, 0] == np.inf] = -1
    return resampled


def _compute_neighbor_medians(values: Array, neighbor_indices: Array) -> Array:
    """Return the median of `values` over each row of `neighbor_indices`."""
    n_neighbors = neighbor_indices.shape[1]

    def compute_chunk_medians(rows: slice) -> Array:
        neighbor_values = values.take(neighbor_indices[rows])
        neighbor_values.sort(axis=1)
        lower = neighbor_values[:, (n_neighbors - 1) // 2]
        upper = neighbor_values[:, n_neighbors // 2]
        return lower / 2 + upper / 2

    return concatenate_chunks(compute_chunk_medians, generate_row_chunks(*neighbor_indices.shape))


def _compute_reverse_neighbor_maxima(values: Array, neighbor_indices: Array) -> Array:
    """Return `values`, each raised to that of any point whose `neighbor_indices` contain it."""
    maxima = values.copy()
    for rows in generate_row_chunks(*neighbor_indices.shape):
        source_values = values[rows].repeat(neighbor_indices.shape[1])
        np.maximum.at(maxima, neighbor_indices[rows].ravel(), source_values)
    return maxima


def compute_capped_dtm(
    multiscale: MultiscaleDTM,
    distances: Array,
    indices: Array,
    neighbor_weights: Array | None,
    *,
    leave_one_out: bool,
) -> Array:
    """Return the DTM from the neighbors, which supply the weights of `cap_neighbor_weights`.

    The cap raises the DTM by a factor of at most sqrt(2). That is how much nearer a point at the
    mean of the data is than another sample, and it keeps a discrete value near its only neighbor.
    """
    measure = multiscale.measure
    compute_dtm = partial(
        compute_dtm_from_kneighbors,
        measure,
        distances,
        indices,
        multiscale.masses,
        multiscale.q,
        leave_one_out=leave_one_out,
    )
    dtm = compute_dtm()
    if neighbor_weights is None:
        return dtm
    max_factor = np.sqrt(2) ** measure.space.degree
    return np.minimum(compute_dtm(neighbor_weights=neighbor_weights) / max_factor, dtm) * max_factor


class SmoothedDTM(NamedTuple):
    values: Array  # of each point as a neighbor; the last entry is for a query with no neighbors
    reference_dtm: Array
    plain_reference_dtm: Array  # the same without step 2, which shows the ratio's own dispersion


def smooth_dtm(
    dtm: Array, median_dtm: float, distances: Array, indices: Array, sqrt_weights: Array
) -> SmoothedDTM:
    """Smooth the points' `dtm` over their neighbors. A point with none gets `median_dtm`."""
    neighbor_indices = _resample_neighbors(distances, indices, sqrt_weights)
    medians = np.append(dtm, median_dtm)  # the last entry is for index -1
    for _ in range(_N_SMOOTHING_ITERATIONS):
        medians[:-1] = _compute_neighbor_medians(medians, neighbor_indices)
    maxima = _compute_reverse_neighbor_maxima(medians, neighbor_indices)
    return SmoothedDTM(
        values=maxima,
        reference_dtm=_compute_neighbor_medians(maxima, neighbor_indices),
        plain_reference_dtm=_compute_neighbor_medians(medians, neighbor_indices),
    )


@serializable
class LocalScoreModel(NamedTuple):
    """The score is the DTM over the clipped reference DTM, unless a global rule gives more."""

    sqrt_weights: Array
    neighbor_weights: Array | None  # see `cap_neighbor_weights`
    smoothed_dtm: Array  # `SmoothedDTM.values`
    min_reference_dtm: float = 0.0
    max_reference_dtm: float = np.inf  # finite with background noise; overrides the minimum
    global_rules: GlobalRules = GlobalRules()
    support_scores: Array = np.empty(0)  # of the stored points

    def compute_dtm_and_reference(
        self, multiscale: MultiscaleDTM, X: Matrix, workers: Workers
    ) -> tuple[Array, Array]:
        """Return the DTM and the reference DTM of the new samples `X`."""
        distances, indices = multiscale.kneighbors(X, workers)
        dtm = compute_capped_dtm(
            multiscale, distances, indices, self.neighbor_weights, leave_one_out=False
        )
        neighbor_indices = _resample_neighbors(distances, indices, self.sqrt_weights)
        return dtm[:, 0], _compute_neighbor_medians(self.smoothed_dtm, neighbor_indices)

    def compute_local_ratios(self, dtm: Array, reference_dtm: Array) -> Array:
        clipped_reference_dtm = reference_dtm.clip(self.min_reference_dtm, self.max_reference_dtm)
        return compute_ratios(dtm, clipped_reference_dtm)

    def compute_scores(self, multiscale: MultiscaleDTM, X: Matrix, workers: Workers) -> Array:
        """Return the scores of the new samples `X`."""
        dtm, reference_dtm = self.compute_dtm_and_reference(multiscale, X, workers)
        local_ratios = self.compute_local_ratios(dtm, reference_dtm)
        global_scores = self.global_rules.compute_scores(X, dtm, multiscale.q, workers)
        return np.maximum(local_ratios, global_scores)
