"""The estimator that compresses a family of measures. `_family_solver` has the method."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic
from skdtm._energy.distance import compute_energy_distance
from skdtm._energy.kernels import Kernel, check_kernel, compute_median_distance
from skdtm._energy.weighted_sample import WeightedSample
from skdtm._utils.arrays import (
    Array,
    Matrix,
    compute_bounding_box,
    to_dense,
)
from skdtm._utils.parallel import Workers, limit_blas_threads
from skdtm._utils.validation import (
    MAX_CLUSTERS,
    Seed,
    check_count,
    check_input,
    check_number,
    check_sample,
    check_weights,
    draw_seed,
    warn_unconverged,
)
from skdtm.compression._family_solver import (
    compress_family,
    compute_parameter_distances,
    interpolate_centers,
)
from skdtm.compression._monitor import IterationMonitor
from skdtm.compression._solvers import SolverOptions

_MAX_MEASURES = 2000
_MAX_COORDINATES = 10_000_000


def _compute_squared_distance(kernel: Kernel, X: Matrix, weights: Array, centers: Array) -> float:
    return compute_energy_distance(X, centers, weights, np.ones(len(centers)), kernel) ** 2


class MeasureFamilyCompressor(VersionedEstimator):
    """Compress a family of measures to K points that move smoothly with its parameter.

    Compressing each measure independently orders the points arbitrarily, and jumps between
    equivalent optima. This estimator minimizes the mean squared :func:`energy_distance` plus
    `smoothness` times the points' mean squared speed along the parameter. Weights are uniform.

    Parameters
    ----------
    n_clusters : int, default=8
        Number of points K, at most 5,000.
    smoothness : float, default=5e-4
        Dimensionless weight of the speed penalty: each parameter is scaled to unit range, and
        distances to the median distance between rows. A translation common to all points has a
        relative weight of 0.1. Above 10, the points are nearly constant.
    kernel : {"energy", "rational", "gaussian"}, default="energy"
        As in :func:`energy_distance`.
    exponent : float, default=0.5
        The kernel's exponent, in (0, 1).
    bandwidth : float, default=None
        None is 0 for ``"energy"``, and otherwise the median non-zero distance between rows.
    max_iter : int, default=1000
        Maximum number of iterations per stage of the solver.
    tol : float, default=0.001
        A stage ends when five steps reduce the squared distance by less than about this fraction.
    n_jobs : int, default=None
        Number of joblib workers, which process the samples in the joint optimization and in
        `score`. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed of the initialization.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_measures, n_clusters, n_features)
        The points of each measure, within the range of each feature over all samples. Point k is
        continuous along the parameter.
    u_ : ndarray of shape (n_measures, n_parameters)
        The parameter values.
    bandwidth_ : float
        The bandwidth used.
    n_iter_ : int
        Iterations of the joint optimization.
    n_features_in_ : int
        Number of features of each sample.
    feature_names_in_ : ndarray of str
        Names of the features, if the samples have column names.

    References
    ----------
    G. Turinici, "Measure compression in generative and unsupervised learning", slides, 2021.

    Examples
    --------
    >>> import numpy as np
    >>> from skdtm import MeasureFamilyCompressor
    >>> u = [0, 1, 2]
    >>> samples = [np.linspace(shift, shift + 4, 1001) for shift in u]
    >>> family = MeasureFamilyCompressor(2, random_state=0).fit(samples, u)
    >>> family.predict([0.5]).round(1).ravel()
    array([1.5, 3.5])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        smoothness: float = 5e-4,
        kernel: str = "energy",
        exponent: float = 0.5,
        bandwidth: float | None = None,
        max_iter: int = 1000,
        tol: float = 0.001,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.smoothness = smoothness
        self.kernel = kernel
        self.exponent = exponent
        self.bandwidth = bandwidth
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_family(
        self, samples: Any, u: Any, sample_weight: Any, *, reset: bool
    ) -> tuple[list[Matrix], Array, list[Array]]:
        samples = list(samples)
        u = to_dense(check_sample(u, "u"))
        weights = [None] * len(samples) if sample_weight is None else list(sample_weight)
        if not len(samples) == len(u) == len(weights):
            raise ValueError(
                f"u and sample_weight need an entry for each of the {len(samples)} samples; "
                f"got lengths {len(u)} and {len(weights)}."
            )
        matrices = []
        for i, sample in enumerate(samples):
            X = sample if np.ndim(sample) == 2 else check_sample(sample, f"samples[{i}]")
            matrices.append(check_input(self, X, reset=reset and i == 0))
        pairs = zip(weights, matrices, strict=True)
        return matrices, u, [check_weights(w, X.shape[0]) for w, X in pairs]

    def _check_size(self, u: Array) -> None:
        n_coordinates = len(u) * self.n_clusters * self.n_features_in_
        if len(u) > _MAX_MEASURES or n_coordinates > _MAX_COORDINATES:
            raise ValueError(
                f"The family is past the limit of {_MAX_MEASURES:,} samples or "
                f"{_MAX_COORDINATES:,} coordinates: got len(samples)={len(u)} and "
                f"len(samples) * n_clusters * n_features={n_coordinates:,}. "
                "Merge samples or decrease n_clusters."
            )
        if np.count_nonzero(compute_parameter_distances(u) < 1e-9) > len(u):
            raise ValueError(
                "u has equal values; expected distinct ones. Concatenate samples with equal u."
            )

    @atomic
    def fit(
        self,
        samples: Iterable[ArrayLike],
        u: ArrayLike,
        sample_weight: Iterable[ArrayLike] | None = None,
    ) -> Self:
        """Compress the family.

        Parameters
        ----------
        samples : sequence of array-like of shape (n_samples, n_features) or (n_samples,)
            A sample for each parameter value, at most 2,000. Their sizes may differ.
        u : array-like of shape (n_measures,) or (n_measures, n_parameters)
            The distinct parameter values, in any order.
        sample_weight : sequence of array-like, default=None
            For each sample, the weights of its rows.

        Returns
        -------
        MeasureFamilyCompressor
            This estimator.
        """
        check_count(self.n_clusters, "n_clusters", limit=MAX_CLUSTERS)
        check_number(self.smoothness, "smoothness", 0)
        check_kernel(self.kernel, self.exponent, self.bandwidth)
        options = SolverOptions(
            check_count(self.max_iter, "max_iter"), check_number(self.tol, "tol", 0)
        )
        matrices, u_checked, weights = self._check_family(samples, u, sample_weight, reset=True)
        self._check_size(u_checked)

        family = [
            WeightedSample.from_samples(*pair) for pair in zip(matrices, weights, strict=True)
        ]
        points, point_weights = zip(
            *(sample.select_subsample(8 + 2048 // len(family)) for sample in family), strict=True
        )
        pooled = WeightedSample.from_samples(np.vstack(points), np.concatenate(point_weights))
        scaling = pooled.fit_scaling()
        kernel = pooled.make_kernel(self.kernel, self.exponent, self.bandwidth)
        self.bandwidth_ = kernel.bandwidth
        self._kernel_ = kernel
        kernel = kernel.rescale(scaling.scale)
        squared_median = (
            compute_median_distance(*pooled.select_subsample(512)) / scaling.scale
        ) ** 2
        stiffness = (
            self.smoothness * kernel.evaluate(np.array([squared_median]))[0] / squared_median
        )
        self._bounds_ = compute_bounding_box(
            np.vstack([sample.compute_bounds() for sample in family])
        )
        seed = draw_seed(self.random_state)
        with (
            limit_blas_threads(),
            Workers(None, self.verbose).track_progress("Compressing") as advance,
        ):
            options = options._replace(monitor=IterationMonitor(advance))
            paths = compress_family(
                family,
                u_checked,
                scaling,
                self._bounds_,
                kernel,
                self.n_clusters,
                stiffness,
                options,
                seed,
                self.n_jobs,
            )
        if not paths.converged:
            warn_unconverged(self.max_iter)
        # The solver respects the bounds, but scaling adds a rounding error.
        self.cluster_centers_ = scaling.inverse_transform(paths.centers).clip(*self._bounds_)
        self.u_ = u_checked.copy()
        self.n_iter_ = paths.n_iter
        return self

    def predict(self, u: ArrayLike) -> Array:
        """Interpolate the points at new parameter values, or extrapolate them linearly.

        Parameters
        ----------
        u : array-like of shape (n_values,) or (n_values, n_parameters)
            Parameter values.

        Returns
        -------
        ndarray of shape (n_values, n_clusters, n_features)
            The points. They are within the range of each feature if `u` is within that of `u_`.
        """
        check_is_fitted(self)
        u_checked = to_dense(check_sample(u, "u"))
        if u_checked.shape[1] != self.u_.shape[1]:
            raise ValueError(f"u must have {self.u_.shape[1]} column(s); got {u_checked.shape[1]}.")
        interpolate = partial(interpolate_centers, self.u_, self.cluster_centers_)
        # With several parameters, the interpolation can overshoot. Extrapolation is not clipped.
        interior_centers = interpolate(u_checked.clip(*compute_bounding_box(self.u_)))
        extrapolation = interpolate(u_checked) - interior_centers
        return interior_centers.clip(*self._bounds_) + extrapolation

    def score(
        self,
        samples: Iterable[ArrayLike],
        u: ArrayLike,
        sample_weight: Iterable[ArrayLike] | None = None,
    ) -> float:
        """Compute the negative mean squared distance between ``predict(u)`` and the samples.

        Parameters
        ----------
        samples : sequence of array-like of shape (n_samples, n_features) or (n_samples,)
            A sample for each parameter value.
        u : array-like of shape (n_values,) or (n_values, n_parameters)
            Parameter values.
        sample_weight : sequence of array-like, default=None
            For each sample, the weights of its rows.

        Returns
        -------
        float
            At most zero; larger is better.
        """
        paths = self.predict(u)
        matrices, _, weights = self._check_family(samples, u, sample_weight, reset=False)
        kernel = self._kernel_
        tasks = list(zip(matrices, weights, paths, strict=True))
        squared_distances = Workers(self.n_jobs, self.verbose).map(
            _compute_squared_distance, kernel, tasks, "Scoring"
        )
        return -float(np.mean(squared_distances))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.three_d_array = True
        tags.input_tags.two_d_array = False
        return tags
