"""Per-feature contributions to the DTM.

If a distance d, or a power of it, is a sum of one term per feature, the cost t d^q of a neighbor
with mass t splits among the features in proportion to those terms. The contributions sum to DTM^q
exactly.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from skdtm._measure.approximate_neighbors import NeighborSearch
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import MetricSpace
from skdtm._search.incremental import query_until_covered
from skdtm._search.reduction import MASS_RTOL, find_last_contributors, split_tied_mass
from skdtm._utils.arrays import Array, Matrix, generate_row_chunks, to_dense
from skdtm._utils.parallel import Workers

_TIE_RTOL = 1e-9
_NON_ADDITIVE_METRICS = ("cosine", "correlation", "mahalanobis", "haversine")


class FeatureAttribution(NamedTuple):
    contributions: Array
    barycenters: Array  # mass-weighted means of the neighbors, in input coordinates


def check_additive_metric(space: MetricSpace) -> None:
    is_finite_norm = space.norm is not None and space.norm < np.inf
    is_additive_norm = is_finite_norm and space.metric not in _NON_ADDITIVE_METRICS
    is_additive_non_norm = space.metric in ("canberra", "hamming") and not space.params
    if not (is_additive_norm or is_additive_non_norm):
        raise ValueError(
            "explain and barycenters require a metric that is a sum over features, such as "
            f"'euclidean', 'nan_euclidean' or 'manhattan'; got metric={space.metric!r}."
        )


def _compute_distance_fractions(measure: EmpiricalMeasure, queries: Array, points: Array) -> Array:
    """Return each feature's fraction of the distance between `queries[i]` and `points[i]`.

    Each row sums to 1, or is all zeros.
    """
    if measure.space.allows_nan:
        terms = measure.distances.compute_differences(queries, points)
        has_no_common_feature = np.isnan(terms).all(axis=1)
        terms = np.nan_to_num(terms)
        if has_no_common_feature.any():
            terms[has_no_common_feature] = np.sqrt(measure.distances.expected_squared_differences)
    else:
        terms = np.abs(queries - points)

    norm = measure.space.norm
    if norm is not None:
        # Dividing by about the largest term keeps the powers from overflowing or underflowing.
        if norm > 2:
            row_scales = terms.max(axis=1)
        else:  # the mean suffices, and NumPy computes it faster on short rows
            row_scales = terms @ np.full(terms.shape[1], 1 / terms.shape[1])
        terms /= np.where(row_scales > 0, row_scales, 1)[:, None]
        terms **= norm
    elif measure.space.metric == "canberra":
        terms /= np.where(terms > 0, np.abs(queries) + np.abs(points), 1)
    else:
        terms = np.sign(terms)
    totals = np.einsum("ij->i", terms)
    return terms / totals.clip(1e-300)[:, None]


def _compute_sparse_distance_fractions(queries: Matrix, points: Matrix, norm: float) -> Matrix:
    """Return `_compute_distance_fractions` for sparse rows under a norm, as a sparse array."""
    terms = queries - points
    row_sizes = np.diff(terms.indptr)
    starts = terms.indptr[:-1][row_sizes > 0]
    row_sizes = row_sizes[row_sizes > 0]
    values = np.abs(terms.data)
    values /= np.maximum.reduceat(values, starts).repeat(row_sizes)
    values **= norm
    terms.data = values / np.add.reduceat(values, starts).repeat(row_sizes)
    return terms


class _TransportPlan(NamedTuple):
    """The mass that each query in `rows` receives from its neighbors `indices`."""

    rows: Array
    indices: Array
    mass_fractions: Array  # per neighbor
    costs: Array  # mass_fractions * (distance / radius)^q


def _allocate_mass(
    distances: Array, weights: Array, target_weights: Array, q: float
) -> tuple[Array, Array, Array]:
    """Return the `mass_fractions` and `costs` of a `_TransportPlan`, and a mask of queries.

    The mask is True where the last neighbor is tied with the radius, so more may be tied.
    """
    last_indices, _ = find_last_contributors(
        weights, target_weights * (1 - MASS_RTOL), distances.shape[1]
    )
    radius = np.take_along_axis(distances, last_indices, axis=1)
    is_tied = np.abs(distances - radius) <= _TIE_RTOL * radius
    is_inside = (distances < radius) & ~is_tied
    mass_fractions = (
        split_tied_mass(weights * is_inside, weights * is_tied, target_weights) / target_weights
    )

    relative_distances = distances / np.where(radius > 0, radius, 1)
    relative_distances = np.where(is_tied, 1, np.minimum(relative_distances, 1))
    return mass_fractions, mass_fractions * relative_distances**q, is_tied[:, -1]


def _generate_transport_plans(
    measure: EmpiricalMeasure,
    neighbor_search: NeighborSearch,
    X: Matrix,
    matches: Array,
    m: float,
    q: float,
    workers: Workers,
) -> Iterator[_TransportPlan]:
    """Yield each row of `X` once, when the search has found all the neighbors in its mass `m`."""
    n_points = len(measure.weights)
    excluded_weights = np.minimum(measure.excluded_weights, measure.weights)[matches] * (
        matches >= 0
    )

    def plan_transport(rows: Array, k: int) -> tuple[_TransportPlan, Array]:
        distances, indices = neighbor_search.kneighbors(measure, X[rows], k, workers)

        # Exclude the training point that matches the query.
        is_self = indices == matches[rows, None]
        distances[is_self] = 0
        weights = measure.weights[indices] - is_self * excluded_weights[rows, None]
        target_weights = m * (measure.weights.sum() - excluded_weights[rows, None])

        mass_fractions, costs, is_last_tied = _allocate_mass(distances, weights, target_weights, q)
        return _TransportPlan(rows, indices, mass_fractions, costs), ~is_last_tied

    initial_k = int(1.2 * m * n_points) + 8
    n_reachable = min(map(len, neighbor_search.ivf_index.members), default=n_points)
    for _, plan, is_covered in query_until_covered(
        plan_transport, X.shape[0], initial_k, n_reachable
    ):
        yield _TransportPlan(*(array[is_covered] for array in plan))


def compute_feature_contributions(
    measure: EmpiricalMeasure,
    neighbor_search: NeighborSearch,
    X: Matrix,
    matches: Array,
    m: float,
    q: float,
    workers: Workers,
) -> FeatureAttribution:
    """Return the feature contributions and the barycenter of each row of `X` at mass `m`.

    `matches` holds the index of the point of `measure` that each row equals, or -1.
    """
    queries = measure.transform(X)
    assert measure.points is not None
    costs, value_sums, present_mass = np.zeros((3, *X.shape))
    norm = measure.space.norm
    is_sparse = sparse.issparse(measure.coordinates) and not measure.space.allows_nan
    sparse_norm = norm if is_sparse else None
    row_size = X.shape[1]
    if sparse_norm is not None:
        queries = sparse.csr_array(queries)
        row_size = queries.nnz // X.shape[0] + measure.coordinates.nnz // len(measure.weights) + 1
        row_size += X.shape[1] // int(m * len(measure.weights) + 1)  # a query's dense result

    for plan in _generate_transport_plans(measure, neighbor_search, X, matches, m, q, workers):
        plan_rows, neighbor_ranks = np.nonzero(plan.mass_fractions)
        for chunk in generate_row_chunks(len(plan_rows), row_size):
            # (query, neighbor) pairs.
            pairs = plan_rows[chunk], neighbor_ranks[chunk]
            pair_rows = plan.rows[pairs[0]]
            pair_points = plan.indices[pairs]

            # Multiplying by these matrices sums over the pairs of each query.
            rows, inverse = np.unique(pair_rows, return_inverse=True)
            entries = inverse, np.arange(len(pair_rows))
            is_other = pair_points != matches[pair_rows]
            cost_matrix = sparse.csr_array((plan.costs[pairs] * is_other, entries))
            mass_matrix = sparse.csr_array((plan.mass_fractions[pairs], entries))

            pair_queries = queries[pair_rows]
            coordinates = measure.coordinates[pair_points]
            if sparse_norm is None:
                fractions = _compute_distance_fractions(
                    measure, to_dense(pair_queries), to_dense(coordinates)
                )
                values = to_dense(measure.points[pair_points])
                is_present = ~np.isnan(values)
                values = np.where(is_present, values, 0)
            else:
                fractions = _compute_sparse_distance_fractions(
                    pair_queries, coordinates, sparse_norm
                )
                values = measure.points[pair_points]
                is_present = np.ones((len(pair_rows), 1))
            costs[rows] += to_dense(cost_matrix @ fractions)
            value_sums[rows] += to_dense(mass_matrix @ values)
            present_mass[rows] += mass_matrix @ is_present

    costs[~costs.any(axis=1)] = 1  # at distance 0, all features contribute equally
    barycenters = np.full(X.shape, np.nan)
    np.divide(value_sums, present_mass, out=barycenters, where=present_mass > 0)
    return FeatureAttribution(costs / costs.sum(axis=1, keepdims=True), barycenters)
