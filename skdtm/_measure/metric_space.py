"""Metrics, each reduced where possible to a norm in other coordinates.

Norms have fast and accurate search algorithms. For example, the cosine distance is half the squared
Euclidean distance between unit vectors.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise_distances

from skdtm._measure.binary_distances import BINARY_FORMULAS, BinaryDistances
from skdtm._measure.nan_euclidean import has_nan
from skdtm._search.brute_force import apply_in_dense_tiles
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_power_of_two_scale,
    compute_squared_norms,
    get_stored_values,
    to_dense,
)
from skdtm._utils.serialization import serializable
from skdtm._utils.validation import check_option

type Metric = str | Callable[..., float]

_NORMS = {
    **dict.fromkeys(["euclidean", "l2", "nan_euclidean", "sqeuclidean"], 2.0),
    **dict.fromkeys(["cosine", "correlation", "seuclidean", "mahalanobis", "haversine"], 2.0),
    **dict.fromkeys(["manhattan", "cityblock", "l1"], 1.0),
    "chebyshev": np.inf,
}
_OTHER_METRICS = {"braycurtis", "canberra", "minkowski"}
METRIC_NAMES = sorted({*_NORMS, *BINARY_FORMULAS, *_OTHER_METRICS, "precomputed"})
# SciPy's names for the metrics whose aliases it has removed.
_SCIPY_NAMES: dict[Metric, str] = {"matching": "hamming", "sokalmichener": "rogerstanimoto"}
_METRIC_PARAMS = {"minkowski": {"p", "w"}, "seuclidean": {"V"}, "mahalanobis": {"VI"}}
_PRIVATE_PARAMS = {"scales"}  # see `fit_metric_params`
# Sparse matrices with at most this many features are densified, which enables the fast algorithms.
MAX_DENSIFY_FEATURES = 32


def _divide_rows(X: Matrix, divisors: Array) -> Matrix:
    if sparse.issparse(X):
        data = X.data / np.repeat(divisors, np.diff(X.indptr))
        return sparse.csr_array((data, X.indices, X.indptr), shape=X.shape)
    return X / divisors[:, None]


def _normalize_rows(X: Matrix, error_reason: str) -> Matrix:
    max_abs = np.maximum(to_dense(X.max(axis=1)), -to_dense(X.min(axis=1))).ravel()
    if not max_abs.all():
        raise ValueError(
            f"Row {max_abs.argmin()} of X {error_reason}. Remove it or use another metric."
        )
    X = _divide_rows(X, max_abs)
    norms = np.sqrt(compute_squared_norms(X))
    if sparse.issparse(X):
        return _divide_rows(X, norms)
    X /= norms[:, None]  # `X` is already a copy
    return X


def _compute_covariance(points: Array, weights: Array, diagonal: bool) -> Array:
    centered = points - points[0]
    centered -= weights @ centered / weights.sum()
    weighted = centered * weights[:, None]
    scatter = (weighted * centered).sum(axis=0) if diagonal else weighted.T @ centered
    total = weights.sum()
    if total > 1 + 1e-9:  # Bessel's correction, as in SciPy, unless the weights are normalized
        total -= 1
    return scatter / total


def fit_metric_params(metric: Metric, params: dict | None, points: Matrix, weights: Array) -> dict:
    """Return `params`, completed from `points` so that later queries cannot change the metric."""
    params = copy.deepcopy(params or {})
    name = {"seuclidean": "V", "mahalanobis": "VI"}.get(metric) if isinstance(metric, str) else None
    if name is None or name in params:
        return params
    # The feature scales are stored separately, as their squares may overflow or underflow.
    points = to_dense(points)
    scales = np.array([compute_power_of_two_scale(extent) for extent in np.ptp(points, axis=0)])
    covariance = _compute_covariance(points / scales, weights, diagonal=name == "V")
    if (covariance.min() if name == "V" else np.linalg.eigvalsh(covariance)[0] - 1e-14) <= 0:
        raise ValueError(
            f"metric={metric!r} requires a nonsingular covariance, but that of X is singular. "
            f"Remove the constant or collinear features, or set metric_params={{{name!r}: ...}}."
        )
    value = covariance if name == "V" else np.linalg.inv(covariance)
    return {**params, name: value, "scales": scales}


@serializable
class Imputation(NamedTuple):
    """Substitutes for missing values or distances. The defaults impute nothing."""

    column_moments: Array | None = None  # for missing values: each feature's center and deviation
    fill_distance: float = np.inf  # a missing distance is the larger of this and its row's maximum
    n_graph_neighbors: float = np.inf  # median number of neighbors per sample in a graph


@serializable
@dataclass(frozen=True)
class MetricSpace:
    """A metric with its parameters."""

    metric: Metric = "euclidean"
    params: dict[str, Any] = field(default_factory=dict)
    imputation: Imputation = field(default_factory=Imputation)

    @cached_property
    def norm(self) -> float | None:
        """The order p of the norm in search coordinates, or None if the metric is not a norm."""
        if not isinstance(self.metric, str):
            return None
        if set(self.params) - _PRIVATE_PARAMS - _METRIC_PARAMS.get(self.metric, set()):
            return None
        if self.metric == "minkowski":
            p = float(self.params.get("p", 2))
            return p if p >= 1 else None
        return _NORMS.get(self.metric)

    @property
    def on_sphere(self) -> bool:
        """Whether the coordinates are unit vectors, and distances the arcs between them."""
        return self.metric == "haversine"

    @property
    def allows_nan(self) -> bool:
        return self.metric == "nan_euclidean" and self.norm is not None

    @property
    def user_params(self) -> dict[str, Any]:
        """`params`, with the estimated ones converted to the units of the input."""
        params = {name: value for name, value in self.params.items() if name not in _PRIVATE_PARAMS}
        scales = self.params.get("scales")
        with np.errstate(over="ignore", under="ignore"):
            if scales is not None and "V" in params:
                params["V"] = params["V"] * scales * scales
            elif scales is not None:
                params["VI"] = params["VI"] / scales / scales[:, None]
        return params

    @property
    def is_binary(self) -> bool:
        """Whether the metric depends only on which entries agree, not on their differences."""
        return isinstance(self.metric, str) and self.metric in BINARY_FORMULAS

    @property
    def degree(self) -> int:
        """The power of the norm that the metric is proportional to."""
        is_squared = self.metric in ("sqeuclidean", "cosine", "correlation")
        return 2 if is_squared and self.norm else 1

    @property
    def _norm_factor(self) -> float:
        return 0.5 if self.metric in ("cosine", "correlation") and self.norm else 1.0

    def from_norm(self, norms: Array) -> Array:
        return norms if self.degree == 1 else self._norm_factor * norms**2

    def to_norm(self, distances: Array) -> Array:
        return distances if self.degree == 1 else np.sqrt(distances / self._norm_factor)

    def compute_coordinates(self, X: Matrix, points: Matrix) -> Matrix:
        """Return `X` in the search coordinates of a measure on `points`.

        Raise ValueError if a row is outside the domain of the metric.
        """
        if X.shape[1] <= MAX_DENSIFY_FEATURES or (self.allows_nan and has_nan(X)):
            X = to_dense(X)
        if self.metric == "haversine" and (
            X.shape[1] != 2 or (np.abs(X) > np.array([0.5, 2]) * np.pi + 1e-6).any()
        ):
            raise ValueError(
                "metric='haversine' requires 2 features in X, latitude and longitude in radians "
                "(within pi/2 and 2 pi of zero). Convert degrees with numpy.radians."
            )
        if self.norm is None:
            return X
        if self.on_sphere:
            latitude, longitude = X.T
            cosine = np.cos(X[:, 0])
            return np.column_stack(
                [cosine * np.cos(longitude), cosine * np.sin(longitude), np.sin(latitude)]
            )
        if self.metric == "cosine":
            return _normalize_rows(X, "is all zeros, so its cosine distance is undefined")
        if self.metric == "correlation":
            X = to_dense(X) - to_dense(X)[:, :1]
            return _normalize_rows(
                X - X.mean(axis=1, keepdims=True), "is constant, so its correlation is undefined"
            )
        if self.metric == "minkowski" and self.params.get("w") is not None:
            w = np.asarray(self.params["w"], dtype=np.float64)
            return self._apply_linear_map(X, points, w ** (1 / self.norm) * (w != 0))
        if self.metric == "seuclidean":
            return self._apply_linear_map(
                X, points, np.asarray(self.params["V"], np.float64) ** -0.5
            )
        if self.metric == "mahalanobis":
            return self._apply_linear_map(X, points, self._whitening_matrix)
        return X

    @cached_property
    def _whitening_matrix(self) -> Array:
        VI = np.asarray(self.params["VI"], dtype=np.float64)
        values, vectors = np.linalg.eigh((VI + VI.T) / 2)
        return vectors * np.sqrt(values.clip(0))

    def _apply_linear_map(self, X: Matrix, points: Matrix, factors: Array) -> Array:
        if factors.shape[:1] != X.shape[1:] or not np.isfinite(factors).all():
            raise ValueError(
                f"metric_params must have a positive entry for each of the {X.shape[1]} features "
                "of X."
            )
        # Center first, or a large offset would cause the differences to be lost to rounding.
        centered = (to_dense(X) - to_dense(points[:1])) / self.params.get("scales", 1)
        return (
            centered * factors if factors.ndim == 1 else np.einsum("ij,jk->ik", centered, factors)
        )


class MetricDistances:
    """Computes distances to fixed `points` under a metric that is not a norm."""

    def __init__(self, space: MetricSpace, points: Matrix) -> None:
        self.space = space
        self.points = points
        self.binary_distances = None
        # The estimated nanoseconds per distance.
        self.pair_cost: float = 3000 if callable(space.metric) else 10 + 2 * points.shape[1]
        if space.is_binary and not space.params and (bits := self._to_bits(points)) is not None:
            self.binary_distances = BinaryDistances(str(space.metric), bits)
            self.pair_cost = self.binary_distances.pair_cost

    @cached_property
    def _bit_values(self) -> tuple[float, float]:
        """The two values that `points` may be limited to, such as -1 and 1. The second is not 0."""
        low = self.points.min()
        high = self.points.max()
        return (low, high) if high else (0, low or 1)

    def _to_bits(self, X: Matrix) -> Matrix | None:
        """Return `X` as booleans, or None if the metric distinguishes more values in it."""
        if self.space.metric != "hamming":
            return X != 0
        unset_value, set_value = self._bit_values
        values = get_stored_values(X)
        has_other_zeros = sparse.issparse(X) and unset_value != 0
        if has_other_zeros or ((values != unset_value) & (values != set_value)).any():
            return None
        return set_value == X

    def __call__(self, queries: Matrix) -> Array:
        if self.binary_distances is not None and (bits := self._to_bits(queries)) is not None:
            block = self.binary_distances(bits)
        else:
            block = apply_in_dense_tiles(self._compute_tile, queries, self.points)
        min_distance = block.min()
        max_distance = block.max()
        if not -1e-12 * max(1, max_distance) <= min_distance <= max_distance < np.inf:
            raise ValueError(
                f"metric={self.space.metric!r} returned a negative or non-finite distance. It may "
                "be undefined for all-zero samples: remove them, or use another metric."
            )
        return block.clip(0) if min_distance < 0 else block

    def _compute_tile(self, queries: Array, points: Array) -> Array:
        metric = self.space.metric
        if self.space.is_binary:
            if metric != "hamming":
                queries = queries != 0
                points = points != 0
            metric = _SCIPY_NAMES.get(metric, metric)
        return pairwise_distances(queries, points, metric=metric, **self.space.params)


def check_metric(metric: Metric, metric_params: Any = None) -> None:
    if not callable(metric):
        check_option(metric, "metric", METRIC_NAMES)
    if metric_params is not None and not isinstance(metric_params, dict):
        raise TypeError(f"metric_params must be a dict or None; got {metric_params!r}.")
