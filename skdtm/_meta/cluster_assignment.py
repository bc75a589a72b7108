"""Assignment of new samples to the nearest training sample, for clusterers without `predict`.

scikit-learn's interface does not expose a clusterer's metric. It is therefore encoded here for
scikit-learn's clusterers, from their documentation, and is unknown for any other.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.cluster import (
    DBSCAN,
    HDBSCAN,
    OPTICS,
    AffinityPropagation,
    AgglomerativeClustering,
    FeatureAgglomeration,
    SpectralClustering,
)
from sklearn.metrics import pairwise_kernels
from sklearn.utils import get_tags

from skdtm._measure.measure import EmpiricalMeasure, PrecomputedMeasure
from skdtm._measure.metric_space import MetricSpace, check_metric, fit_metric_params
from skdtm._measure.nan_euclidean import has_nan
from skdtm._meta.introspection import flatten_steps
from skdtm._utils.arrays import (
    Array,
    Matrix,
    generate_row_chunks,
    generate_slices,
    stack_rows,
    to_dense,
)
from skdtm._utils.serialization import serializable
from skdtm._utils.validation import check_sample


@serializable
class MetricSpec(NamedTuple):
    """How a clusterer compares samples. A "pairwise" `function` maps a matrix to its distances."""

    kind: Literal["metric", "kernel", "pairwise"]
    function: Any  # a name or a callable
    params: dict[str, Any]

    @property
    def is_precomputed(self) -> bool:
        return self.function == "precomputed"


EUCLIDEAN_METRIC_SPEC = MetricSpec("metric", "euclidean", {})


def _read_metric_params(clusterer: Any) -> MetricSpec:
    metric = {"infinity": "chebyshev", "p": "minkowski"}.get(clusterer.metric, clusterer.metric)
    params = dict(getattr(clusterer, "metric_params", None) or {})
    if metric == "minkowski":
        params.setdefault("p", getattr(clusterer, "p", None) or 2)
    elif isinstance(metric, str) and metric != "pyfunc":
        params.pop("p", None)
    if metric == "mahalanobis" and "V" in params:
        params = {"VI": np.linalg.inv(params["V"])}
    if metric == "pyfunc":
        metric = params.pop("func")
    return MetricSpec("metric", metric, params)


def _read_affinity_params(clusterer: SpectralClustering) -> MetricSpec:
    affinity = clusterer.affinity
    if affinity in ("rbf", "nearest_neighbors"):
        return EUCLIDEAN_METRIC_SPEC
    if affinity in ("laplacian", "precomputed_nearest_neighbors"):
        return MetricSpec("metric", "manhattan" if affinity == "laplacian" else "precomputed", {})
    params = dict(clusterer.kernel_params or {})
    if not callable(affinity):
        params |= {name: getattr(clusterer, name) for name in ("gamma", "degree", "coef0")}
    return MetricSpec("kernel", affinity, params)


def get_metric_spec(step: Any) -> MetricSpec | None:
    if isinstance(step, FeatureAgglomeration):  # it clusters features
        return None
    if isinstance(step, AgglomerativeClustering) and callable(step.metric):
        # It calls `metric` on the whole matrix, unless `connectivity` is set.
        return MetricSpec("pairwise" if step.connectivity is None else "metric", step.metric, {})
    if isinstance(step, DBSCAN | HDBSCAN | OPTICS | AgglomerativeClustering):
        return _read_metric_params(step)
    if isinstance(step, SpectralClustering):
        return _read_affinity_params(step)
    if isinstance(step, AffinityPropagation) and step.affinity == "precomputed":
        return MetricSpec("kernel", "precomputed", {})  # its `predict` raises in this case
    return None


def expects_distances(estimator: Any) -> bool:
    """Return whether the input of `estimator` holds distances to the training samples."""
    first_step = flatten_steps(estimator)[0]
    if metric_spec := get_metric_spec(first_step):
        return metric_spec.kind == "metric" and metric_spec.is_precomputed
    metric = getattr(first_step, "metric", None)
    return isinstance(metric, str) and metric == "precomputed"


def is_pairwise(estimator: Any) -> bool:
    """Return whether the input of `estimator` has one column per training sample.

    Some clusterers do not set the `pairwise` tag.
    """
    first_step = flatten_steps(estimator)[0]
    return expects_distances(first_step) or get_tags(first_step).input_tags.pairwise


def convert_affinities_to_distances(
    affinities: Any, self_affinities: Array, training: bool
) -> Matrix:
    """Return the distances that the kernel matrix `affinities` induces.

    `self_affinities` holds k(x, x) of the training samples. Unless `training` is True, k(x, x) of a
    query is unknown, and their median is used.
    """
    matrix = check_sample(affinities, "X", "precomputed")
    query_self_affinities = (
        self_affinities if training else np.full(matrix.shape[0], np.median(self_affinities))
    )
    if not sparse.issparse(matrix):
        return np.sqrt(
            (query_self_affinities[:, None] + self_affinities - 2 * to_dense(matrix)).clip(0)
        )
    matrix.eliminate_zeros()
    sums = (
        np.repeat(query_self_affinities, np.diff(matrix.indptr)) + self_affinities[matrix.indices]
    )
    matrix.data = np.sqrt((sums - 2 * matrix.data).clip(0))
    return matrix


def get_self_affinities(affinities: Any) -> Array:
    """Return the diagonal of `affinities`, filled with the maximum if that is off the diagonal.

    The second case covers a graph that does not store its diagonal.
    """
    matrix = check_sample(affinities, "X", "precomputed")
    diagonal = matrix.diagonal().astype(np.float64)
    if diagonal.max() < matrix.max():
        diagonal[:] = matrix.max()
    return diagonal


def _build_uniform_measure(metric_spec: MetricSpec, training_rows: Matrix) -> EmpiricalMeasure:
    check_metric(metric_spec.function)
    weights = np.ones(training_rows.shape[0])
    params = fit_metric_params(metric_spec.function, metric_spec.params, training_rows, weights)
    return EmpiricalMeasure(training_rows, weights, MetricSpace(metric_spec.function, params))


def transform_to_coordinates(clusterer: Any, X: Any) -> Matrix:
    """Return `X` as a matrix, as the final step of the fitted `clusterer` receives it."""
    for step in flatten_steps(clusterer)[:-1]:
        X = step.transform(X)
    return check_sample(X, "X", "nan_euclidean")


def get_coordinate_metric_spec(clusterer: Any, *matrices: Matrix) -> MetricSpec:
    """Return the metric of `clusterer` for `matrices`, or the Euclidean one if it is unknown."""
    if any(map(has_nan, matrices)):
        return MetricSpec("metric", "nan_euclidean", {})
    metric_spec = get_metric_spec(flatten_steps(clusterer)[-1]) or EUCLIDEAN_METRIC_SPEC
    is_metric = metric_spec.kind == "metric" and not metric_spec.is_precomputed
    return metric_spec if is_metric else EUCLIDEAN_METRIC_SPEC


def _find_nearest_by_kernel(metric_spec: MetricSpec, training_rows: Matrix, X: Matrix) -> Array:
    """Return the nearest `training_rows` in the kernel distance, k(x, x) + k(y, y) - 2 k(x, y)."""

    def compute_kernel(*matrices: Matrix) -> Array:
        return pairwise_kernels(
            *matrices, metric_spec.function, filter_params=True, **metric_spec.params
        )

    # k(x, x) is constant for a query, so it is omitted.
    diagonals = [
        compute_kernel(training_rows[chunk], training_rows[chunk]).diagonal()
        for chunk in generate_slices(training_rows.shape[0], 32)
    ]
    self_affinities = np.concatenate(diagonals)
    nearest = np.empty(X.shape[0], np.intp)
    for chunk in generate_row_chunks(X.shape[0], len(self_affinities)):
        nearest[chunk] = (self_affinities - 2 * compute_kernel(X[chunk], training_rows)).argmin(
            axis=1
        )
    return nearest


def _find_nearest_by_pairwise_function(
    compute_pairwise_distances: Callable[[Matrix], Array], training_rows: Matrix, X: Matrix
) -> Array:
    """Return the nearest `training_rows` under a function from a matrix to its distance matrix."""
    n_rows = training_rows.shape[0]
    nearest = np.empty(X.shape[0], np.intp)
    for chunk in generate_slices(X.shape[0], n_rows):
        block = np.asarray(compute_pairwise_distances(stack_rows([training_rows, X[chunk]])))
        nearest[chunk] = block[n_rows:, :n_rows].argmin(axis=1)
    return nearest


def _find_nearest_by_metric(metric_spec: MetricSpec, training_rows: Matrix, X: Matrix) -> Array:
    if metric_spec.function == "nan_euclidean" or not (has_nan(training_rows) or has_nan(X)):
        return _build_uniform_measure(metric_spec, training_rows).find_nearest_point(X)

    # HDBSCAN accepts samples with missing values, and excludes them from its clusters.
    training_rows = to_dense(training_rows)
    X = to_dense(X)
    complete_rows = np.flatnonzero(~np.isnan(training_rows).any(axis=1))
    is_complete = ~np.isnan(X).any(axis=1)
    nearest = np.full(len(X), -1)
    if is_complete.any():
        nearest_complete = _build_uniform_measure(
            metric_spec, training_rows[complete_rows]
        ).find_nearest_point(X[is_complete])
        nearest[is_complete] = complete_rows[nearest_complete]
    return nearest


def _find_max_affinity(X: Matrix) -> Array:
    if not sparse.issparse(X):
        return np.concatenate(
            [to_dense(X[chunk]).argmax(axis=1) for chunk in generate_row_chunks(*X.shape)]
        )
    has_positive_affinity = to_dense(X.max(axis=1)).ravel() > 0  # implicit entries are 0
    return np.where(has_positive_affinity, np.ravel(X.argmax(axis=1)), -1)


def _find_min_distance(X: Matrix) -> Array:
    measure = PrecomputedMeasure(np.ones(X.shape[1]))
    distances, indices = measure.kneighbors(X)
    return np.where(distances < np.inf, indices, -1)[:, 0]


def find_nearest_rows(metric_spec: MetricSpec, training_rows: Matrix | None, X: Matrix) -> Array:
    """Return indices into `training_rows`, or -1 for a row of `X` with no distance to any."""
    if metric_spec.kind == "pairwise":
        return _find_nearest_by_pairwise_function(metric_spec.function, training_rows, X)
    is_kernel = metric_spec.kind == "kernel"
    if metric_spec.is_precomputed:
        return _find_max_affinity(X) if is_kernel else _find_min_distance(X)
    if is_kernel:
        return _find_nearest_by_kernel(metric_spec, training_rows, X)
    return _find_nearest_by_metric(metric_spec, training_rows, X)
