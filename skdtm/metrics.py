"""Distances between samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from skdtm._energy.distance import compute_energy_distance
from skdtm._energy.kernels import Kernel, check_kernel
from skdtm._energy.weighted_sample import WeightedSample
from skdtm._measure.metric_space import Metric, check_metric
from skdtm._utils.arrays import Array, Matrix, stack_rows
from skdtm._utils.deduplication import merge_duplicate_rows
from skdtm._utils.parallel import SERIAL, Workers
from skdtm._utils.validation import (
    check_mass,
    check_order,
    check_output_size,
    check_sample,
    check_weights,
)
from skdtm.drift._validation import check_same_columns
from skdtm.signature._signature import (
    check_cloud,
    check_cloud_list,
    compute_pairwise_wasserstein,
    compute_signature,
)


def energy_distance(
    X: ArrayLike,
    Y: ArrayLike,
    x_weight: ArrayLike | None = None,
    y_weight: ArrayLike | None = None,
    *,
    kernel: str = "energy",
    exponent: float = 0.5,
    bandwidth: float | None = None,
    squared: bool = False,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> float:
    """Compute the kernel distance between two weighted samples.

    Its square is ``2 E h(x - y) - E h(x - x') - E h(y - y')``. By default ``h`` is the Euclidean
    norm, and in one dimension the result is that of :func:`scipy.stats.energy_distance`. It is
    exact, so in more dimensions the time grows with the square of the number of unique rows.

    Parameters
    ----------
    X, Y : array-like or sparse matrix of shape (n_samples, n_features) or (n_samples,)
        The samples, with the same features.
    x_weight, y_weight : array-like of shape (n_samples,), default=None
        Frequency weight of each row. Each sample is normalized to a total mass of one.
    kernel : {"energy", "rational", "gaussian"}, default="energy"
        For a distance r, bandwidth a and exponent e, ``h`` is ``(a^2 + r^2)^e - a^(2e)``,
        ``r^2 / (a^2 + r^2)^e`` or ``1 - exp(-r^2 / (2 a^2))``.
    exponent : float, default=0.5
        Exponent of the kernel, in (0, 1).
    bandwidth : float, default=None
        If None, 0 for ``"energy"``, and otherwise the median non-zero distance in the pooled
        samples, each weighted by its number of unique rows. Set it explicitly when comparing
        several distances.
    squared : bool, default=False
        Whether to return the square.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Returns
    -------
    float
        The distance, zero only for equal measures.

    Examples
    --------
    >>> from skdtm import energy_distance
    >>> round(energy_distance([0, 10], [200, 250], squared=True), 9)
    410.0
    """
    check_kernel(kernel, exponent, bandwidth)
    x = check_sample(X, "X")
    y = check_sample(Y, "Y")
    check_same_columns(X, Y, x, y)
    weights = (
        check_weights(x_weight, x.shape[0], "x_weight"),
        check_weights(y_weight, y.shape[0], "y_weight"),
    )
    if kernel == "energy" or bandwidth is not None:
        kernel_function = Kernel(kernel, exponent, bandwidth or 0.0)
    else:
        # Weight each sample by its number of unique rows, so that the bandwidth is invariant to
        # duplicates and to the scale of the weights.
        pooled_weights = []
        for sample, sample_weight in zip((x, y), weights, strict=True):
            n_unique = len(merge_duplicate_rows(sample, sample_weight)[0])
            pooled_weights.append(sample_weight / sample_weight.sum() * n_unique)
        kernel_function = WeightedSample.from_samples(
            stack_rows([x, y]), np.concatenate(pooled_weights)
        ).make_kernel(kernel, exponent, None)
    distance = compute_energy_distance(x, y, *weights, kernel_function, Workers(n_jobs, verbose))
    return distance * distance if squared else distance


def _compute_single_mass_signature(
    signature_params: dict[str, Any], cloud: Matrix, weights: Array, workers: Workers = SERIAL
) -> Array:
    return compute_signature(cloud, weights=weights, workers=workers, **signature_params)[:, 0]


def _check_signature_params(
    m: float, q: float, leave_out: bool, metric: Metric, params: dict[str, Any] | None
) -> dict[str, Any]:
    masses = np.array([check_mass(m)])
    q = check_order(q)
    check_metric(metric, params)
    check_scalar(leave_out, "leave_out", (bool, np.bool_))
    return {"masses": masses, "q": q, "leave_out": leave_out, "metric": metric, "params": params}


def signature_distance(
    X: ArrayLike,
    Y: ArrayLike,
    x_weight: ArrayLike | None = None,
    y_weight: ArrayLike | None = None,
    *,
    m: float = 0.05,
    q: float = 2,
    leave_out: bool = True,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> float:
    """Compute the Wasserstein distance W1 between the DTM signatures of two samples.

    A signature is the distribution of a sample's DTM at the points of that sample. It is
    invariant to rotation and translation.

    Parameters
    ----------
    X, Y : array-like or sparse matrix of shape (n_samples, n_features) or (n_samples,)
        The samples. Sizes and dimensions may differ.
    x_weight, y_weight : array-like of shape (n_samples,), default=None
        Frequency weight of each row. Each sample is normalized to a total mass of one.
    m : float, default=0.05
        Fraction of the mass, in (0, 1].
    q : float, default=2
        Order of the DTM's power mean, at least 1.
    leave_out : bool, default=True
        Whether each point is excluded from its neighbors. False gives Brécheteau's plain
        signature, which satisfies her bounds but is lower for a smaller sample of the same shape.
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. With ``"precomputed"``, both
        samples are square matrices of distances.
    metric_params : dict, default=None
        Arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Returns
    -------
    float
        The distance, in the units of the metric.

    Examples
    --------
    >>> from skdtm import signature_distance
    >>> round(signature_distance([[0, 0], [0, 2]], [[5, 5], [9, 5]]), 9)
    2.0
    """
    signature_params = _check_signature_params(m, q, leave_out, metric, metric_params)
    samples = [
        check_cloud(X, "X", metric, leave_out, x_weight, "x_weight"),
        check_cloud(Y, "Y", metric, leave_out, y_weight, "y_weight"),
    ]
    signatures = [
        _compute_single_mass_signature(signature_params, *sample, Workers(n_jobs, verbose))
        for sample in samples
    ]
    return float(
        compute_pairwise_wasserstein(
            signatures, [cloud_weights for _, cloud_weights in samples], SERIAL
        )[0, 1]
    )


def pairwise_signature_distances(
    clouds: Sequence[ArrayLike],
    weights: Sequence[ArrayLike | None] | None = None,
    *,
    m: float = 0.05,
    q: float = 2,
    leave_out: bool = True,
    metric: Metric = "euclidean",
    metric_params: dict[str, Any] | None = None,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> Array:
    """Compute :func:`signature_distance` between all pairs of clouds.

    Each signature is computed once. The result suits any estimator that takes
    ``metric="precomputed"``.

    Parameters
    ----------
    clouds : sequence of array-like or sparse matrix of shape (n_points, n_features)
        Clouds, of any sizes and dimensions.
    weights : sequence of array-like of shape (n_points,), default=None
        For each cloud, the frequency weight of each row, or None.
    m : float, default=0.05
        Fraction of the mass, in (0, 1].
    q : float, default=2
        Order of the DTM's power mean, at least 1.
    leave_out : bool, default=True
        Whether each point is excluded from its neighbors.
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. With ``"precomputed"``, each
        cloud is a square matrix of distances.
    metric_params : dict, default=None
        Arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Returns
    -------
    ndarray of shape (n_clouds, n_clouds)
        Symmetric, with zeros on the diagonal.

    Examples
    --------
    >>> from skdtm import pairwise_signature_distances
    >>> pairwise_signature_distances([[[0], [1]], [[0, 0], [3, 4]], [[7], [8], [9]]]).round(9)
    array([[0., 4., 0.],
           [4., 0., 4.],
           [0., 4., 0.]])
    """
    signature_params = _check_signature_params(m, q, leave_out, metric, metric_params)
    clouds = check_cloud_list(clouds, "clouds")
    workers = Workers(n_jobs, verbose)
    check_output_size(len(clouds), len(clouds), "Use DTMSignatureTransformer's features instead.")
    weights = [None] * len(clouds) if weights is None else list(weights)
    if len(weights) != len(clouds):
        raise ValueError(
            f"weights must have an entry for each of the {len(clouds)} clouds; got {len(weights)}."
        )
    samples = [
        check_cloud(cloud, f"clouds[{i}]", metric, leave_out, cloud_weights, f"weights[{i}]")
        for i, (cloud, cloud_weights) in enumerate(zip(clouds, weights, strict=True))
    ]
    signatures = workers.map(
        _compute_single_mass_signature, signature_params, samples, "Signatures", threads=False
    )
    return compute_pairwise_wasserstein(
        signatures, [cloud_weights for _, cloud_weights in samples], workers
    )
