"""Compression of a data set to K weighted points.

The data is read in chunks and never copied in full.
"""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic, atomic_update
from skdtm._energy.kernels import Kernel, check_kernel
from skdtm._energy.targets import GaussianTarget
from skdtm._energy.weighted_sample import Scaling, WeightedSample, is_wide
from skdtm._utils.arrays import Array, Matrix, generate_slices, to_dense
from skdtm._utils.callbacks import UNREPORTED_TASK, FitTask, has_callbacks, report_fit
from skdtm._utils.pairwise import compute_euclidean_distances
from skdtm._utils.parallel import Workers, use_threads
from skdtm._utils.validation import (
    MAX_CLUSTERS,
    MAX_POINTS,
    Seed,
    check_count,
    check_input,
    check_number,
    check_option,
    check_output_size,
    check_sample,
    check_weights,
    draw_seed,
    warn_unconverged,
)
from skdtm.compression._assignment import find_nearest_centers
from skdtm.compression._optimize import CompressionResult, solve_problem
from skdtm.compression._problem import (
    DATA_TOL,
    DISTRIBUTION_TOL,
    SMOOTH_KERNEL_TOL,
    Problem,
    make_gaussian_target,
)
from skdtm.compression._sampling import (
    replace_repeated_indices,
    replicate_high_weight_rows,
    restore_duplicates,
)
from skdtm.compression._scoring import compute_squared_distance
from skdtm.compression._solvers import SolverOptions
from skdtm.compression._streaming import Coreset, has_changed, is_stale, update_coreset

_DISTRIBUTION_N_INIT = 8


def compute_distances_to_centers(X: Matrix, centers: Array) -> Array:
    n_columns = len(centers) if is_wide(X) else max(centers.shape)
    chunks = (X[rows] for rows in generate_slices(X.shape[0], (1 << 20) // n_columns))
    return np.vstack(
        [
            compute_euclidean_distances(chunk if is_wide(X) else to_dense(chunk), centers)
            for chunk in chunks
        ]
    )


def compute_inertia(distances: Array, weights: Array) -> float:
    with np.errstate(over="ignore"):  # the squares of finite distances may overflow
        return float(np.sum(weights * distances * distances))


class MeasureCompressor(
    CallbackSupportMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    ClusterMixin,
    VersionedEstimator,
):
    """Compress a data set to K weighted points.

    The points minimize :func:`energy_distance` to the data, so weighted averages over them
    approximate averages over the data. KMeans minimizes a different objective, and its centers
    underestimate the dispersion of high-dimensional data. With the default weights, a small cluster
    that is distant enough to affect the objective gets a separate point with a small weight.

    Parameters
    ----------
    n_clusters : int, default=8
        Number of points K: at most 500,000, or 5,000 in `fit_distribution`. Above 256, the
        samples are partitioned, so the fit time is linear in K.
    weights : {"optimal", "uniform"} or array-like of shape (n_clusters,), default="optimal"
        Weights of the points. An array is normalized to sum to one.
    support : {"free", "rows"}, default="free"
        Whether the points may lie anywhere within the range of each feature, or are K rows of `X`
        selected without replacement. With fixed or uniform weights, a row that outweighs one point
        is selected several times, through its duplicates if it has enough.
    kernel : {"energy", "rational", "gaussian"}, default="energy"
        As in :func:`energy_distance`.
    exponent : float, default=0.5
        The kernel's exponent, in (0, 1).
    bandwidth : float, default=None
        None is 0 for ``"energy"``, and otherwise the median non-zero distance between samples.
    solver : {"auto", "lbfgs", "adam"}, default="auto"
        Solver of the final stage, after L-BFGS on a small subsample. ``"auto"`` is L-BFGS on a
        stratified subsample of at least 128 samples per point. ``"lbfgs"`` uses all samples at each
        step, and ``"adam"`` a mini-batch.
    init : {"greedy", "k-means++", "random"} or array-like, default="greedy"
        The initial points, or the method that selects them. An array is clipped to the range of
        each feature. For up to 1,024 free points, the result is never worse than that array.
    n_init : int or "auto", default="auto"
        Number of restarts per partition. ``"auto"`` is 1 on data and 8 in `fit_distribution`.
    max_iter : int, default=1000
        Maximum number of iterations per stage. An iteration of ``"adam"`` is 40 batches.
    tol : float or "auto", default="auto"
        A stage ends when five steps of L-BFGS reduce the squared distance by less than about
        this fraction. ``"adam"`` then halves its learning rate. ``"auto"`` is 0.005 on data, or
        0.0002 with a kernel smoother than the default, and 1e-7 in `fit_distribution`.
    batch_size : int, default=512
        Number of samples in a mini-batch of ``"adam"``.
    n_jobs : int, default=None
        Number of joblib workers for partitions, restarts, labels and `score`, and of threads in
        each step of a single partition. The result does not depend on it.
    random_state : int, RandomState or None, default=None
        Seed of the initialization and the mini-batches.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The points.
    weights_ : ndarray of shape (n_clusters,)
        Their weights, which are non-negative and sum to one.
    total_mass_ : float
        The total weight of the data.
    labels_ : ndarray of shape (n_samples,)
        Index of the nearest point to each sample of the data, or of the last batch.
    inertia_ : float
        Weighted sum of the squared distances from those samples to their nearest point, as in
        KMeans. KMeans minimizes it, and so attains a lower value.
    support_indices_ : ndarray of shape (n_clusters,)
        With ``support="rows"``, the row indices of the points in the data or the stream.
    bandwidth_ : float
        The bandwidth used.
    n_iter_ : int
        Iterations of the longest stage.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` has column names.

    References
    ----------
    G. Turinici, "Measure compression in generative and unsupervised learning", slides, 2021.

    S. Mak and V. R. Joseph, "Support points", Annals of Statistics 46, 2018.

    Examples
    --------
    >>> from skdtm import MeasureCompressor
    >>> X = [[0, 0], [0, 0], [0, 0], [4, 4]]
    >>> compressor = MeasureCompressor(2).fit(X)
    >>> sorted(zip(compressor.cluster_centers_.tolist(), compressor.weights_.tolist()))
    [([0.0, 0.0], 0.75), ([4.0, 4.0], 0.25)]
    """

    _constrains_centers = True  # whether they stay within the range of each feature

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        weights: str | ArrayLike = "optimal",
        support: str = "free",
        kernel: str = "energy",
        exponent: float = 0.5,
        bandwidth: float | None = None,
        solver: str = "auto",
        init: str | ArrayLike = "greedy",
        n_init: int | str = "auto",
        max_iter: int = 1000,
        tol: float | str = "auto",
        batch_size: int = 512,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.weights = weights
        self.support = support
        self.kernel = kernel
        self.exponent = exponent
        self.bandwidth = bandwidth
        self.solver = solver
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_params(self, max_clusters: int = MAX_POINTS) -> None:
        check_count(self.n_clusters, "n_clusters", limit=max_clusters)
        check_option(self.support, "support", ["free", "rows"])
        check_kernel(self.kernel, self.exponent, self.bandwidth)
        check_option(self.solver, "solver", ["auto", "lbfgs", "adam"])
        if isinstance(self.weights, str):
            check_option(self.weights, "weights", ["optimal", "uniform"])
        if isinstance(self.init, str):
            check_option(self.init, "init", ["greedy", "k-means++", "random"])
        if self.n_init != "auto":
            check_count(self.n_init, "n_init", limit=10_000)
        check_count(self.max_iter, "max_iter")
        if self.tol != "auto":
            check_number(self.tol, "tol", 0)
        check_count(self.batch_size, "batch_size", limit=1_000_000)

    def _check_training_data(self, X: Any, reset: bool) -> Matrix:
        X_checked = check_input(self, X, reset=reset)
        check_output_size(self.n_clusters, X_checked.shape[1], "Decrease n_clusters.")
        return X_checked

    def _make_problem(
        self, source: WeightedSample | GaussianTarget, scaling: Scaling, kernel: Kernel
    ) -> Problem:
        is_option = isinstance(self.weights, str)
        weights = check_weights(None if is_option else self.weights, self.n_clusters, "weights")
        is_sample = isinstance(source, WeightedSample)
        bounds = None
        if isinstance(source, WeightedSample) and self._constrains_centers:
            bounds = source.compute_bounds()
        init: Any = self.init
        if not isinstance(init, str):
            init = to_dense(check_sample(init, "init"))
            expected_shape = (self.n_clusters, len(scaling.origin))
            if init.shape != expected_shape:
                raise ValueError(f"init must have shape {expected_shape}; got {init.shape}.")
            init = scaling.transform(init if bounds is None else init.clip(*bounds))
        self.bandwidth_ = kernel.bandwidth
        self._kernel_ = kernel
        data_tol = DATA_TOL if kernel.has_cusp else SMOOTH_KERNEL_TOL
        tol = data_tol if is_sample else DISTRIBUTION_TOL
        n_init = 1 if is_sample else _DISTRIBUTION_N_INIT
        return Problem(
            source,
            scaling,
            kernel.rescale(scaling.scale),
            weights / weights.sum(),
            optimizes_weights=is_option and self.weights == "optimal",
            has_row_support=self.support == "rows",
            init=init,
            options=SolverOptions(self.max_iter, tol if self.tol == "auto" else float(self.tol)),
            solver=self.solver,
            batch_size=self.batch_size,
            n_init=n_init if self.n_init == "auto" else int(self.n_init),
            bounds=bounds,
        )

    @property
    def _needs_duplicates(self) -> bool:
        """Whether a duplicated row needs several centers, because their weights are fixed."""
        is_optimal = isinstance(self.weights, str) and self.weights == "optimal"
        return self.support == "rows" and not is_optimal

    def _get_workers(self) -> Workers:
        return Workers(self.n_jobs, self.verbose)

    def _check_metadata(self, method: str, params: dict[str, Any]) -> None:
        """Raise if `params` has an entry that no callback requests."""
        if params and not get_config()["enable_metadata_routing"]:
            raise TypeError(
                f"MeasureCompressor.{method} got the unexpected arguments {sorted(params)}. "
                "Metadata for callbacks needs sklearn.set_config(enable_metadata_routing=True)."
            )
        process_routing(self, method, **params)

    def _fit_centers(self, problem: Problem, task: FitTask) -> CompressionResult:
        """Solve `problem`, and set `cluster_centers_`, `weights_` and `n_iter_`."""
        seeds = check_random_state(self.random_state).randint(2**31, size=problem.n_init)
        if not has_callbacks(self):
            task = UNREPORTED_TASK  # a task would send the estimator and X to every worker
        result = solve_problem(problem, seeds, self._get_workers(), task)
        if not result.converged:
            warn_unconverged(self.max_iter)
        self.cluster_centers_ = result.centers
        self.weights_ = result.weights
        self.n_iter_ = result.n_iter
        return result

    def _compress_samples(
        self, X: Matrix, weights: Array, task: FitTask, initial_centers: Array | None = None
    ) -> int:
        """Fit the centers to `X`, and return the number of distinct rows."""
        sample = WeightedSample.from_samples(X, weights)
        kernel = sample.make_kernel(self.kernel, self.exponent, self.bandwidth)
        problem = self._make_problem(sample, sample.fit_scaling(), kernel)
        if initial_centers is not None:
            init = problem.scaling.transform(initial_centers).clip(*problem.scaled_bounds)
            problem = replace(problem, init=init, warm_start=True)
        if self._needs_duplicates:
            # A row is repeated only if its duplicates are too few to carry its weight.
            duplicated = restore_duplicates(sample, weights, self.n_clusters)
            problem = replace(
                problem, source=replicate_high_weight_rows(duplicated, self.n_clusters)
            )
        indices = self._fit_centers(problem, task).indices

        self.__dict__.pop("support_indices_", None)
        if indices is not None:
            self.support_indices_ = (
                indices if self._needs_duplicates else replace_repeated_indices(indices, weights)
            )
            self.cluster_centers_ = to_dense(X[self.support_indices_])
        return len(sample)

    def _assign_labels(self, X: Matrix, weights: Array) -> None:
        workers = Workers(self.n_jobs)
        distances, self.labels_ = find_nearest_centers(X, self.cluster_centers_, workers)
        self.inertia_ = compute_inertia(distances, weights)

    def _initialize_stream_state(self, total_mass: float) -> None:
        self.total_mass_ = float(total_mass)
        indices = getattr(self, "support_indices_", np.full(self.n_clusters, -1))
        masses = self.weights_ * total_mass
        self._coreset_ = Coreset(self.cluster_centers_, masses, indices, len(self.labels_))

    @atomic
    @with_callbacks
    def fit(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Compress a data set. An array is read in chunks, so it may be memory-mapped.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The data.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.
        **params : dict
            Metadata for the callbacks, such as ``X_val``. It needs metadata routing.

        Returns
        -------
        MeasureCompressor
            This estimator.
        """
        self._check_metadata("fit", params)
        with report_fit(self, X, y, params | {"sample_weight": sample_weight}) as task:
            self._fit(X, sample_weight, task)
        return self

    def _fit(self, X: Any, sample_weight: Any, task: FitTask) -> None:
        self._check_params()
        X = self._check_training_data(X, reset=True)
        weights = check_weights(sample_weight, X.shape[0])
        can_repeat_rows = self._needs_duplicates and weights.sum() >= self.n_clusters
        has_enough_rows = can_repeat_rows or np.count_nonzero(weights) >= self.n_clusters
        if self.support == "rows" and not has_enough_rows:
            raise ValueError(
                f"support='rows' needs n_clusters={self.n_clusters} rows with nonzero "
                f"sample_weight; got n_samples={np.count_nonzero(weights)}. Decrease n_clusters."
            )
        with use_threads(self.n_jobs):
            n_distinct = self._compress_samples(X, weights, task)
        if n_distinct < self.n_clusters:
            warnings.warn(
                f"Number of distinct rows ({n_distinct}) found smaller than n_clusters "
                f"({self.n_clusters}), so cluster_centers_ contains duplicates.",
                ConvergenceWarning,
                stacklevel=5,  # the caller of `fit` and its two decorators
            )
        self._assign_labels(X, weights)
        self._initialize_stream_state(weights.sum())

    @atomic_update
    @with_callbacks
    def partial_fit(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Update the compression with a batch of a stream, whose order does not matter.

        The points are fitted to a bounded coreset of all batches. They are refitted once 1% of the
        mass is new, or sooner if the new samples are far from them. A rejected batch leaves the
        estimator unchanged. After `fit`, the fitted points represent the samples seen in `fit`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The batch.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.
        **params : dict
            Metadata for the callbacks, such as ``X_val``. It needs metadata routing.

        Returns
        -------
        MeasureCompressor
            This estimator.
        """
        self._check_metadata("partial_fit", params)
        with report_fit(self, X, y, params | {"sample_weight": sample_weight}) as task:
            self._fit_batch(X, sample_weight, task)
        return self

    def _fit_batch(self, X: Any, sample_weight: Any, task: FitTask) -> None:
        self._check_params()
        is_first_batch = not hasattr(self, "_coreset_")
        X = self._check_training_data(X, reset=is_first_batch)
        weights = check_weights(sample_weight, X.shape[0])
        if is_first_batch:
            self._coreset_ = Coreset(np.empty((0, X.shape[1])), np.empty(0), np.empty(0, int), 0)
        seed = draw_seed(self.random_state)
        rng = np.random.default_rng([seed, self._coreset_.n_samples_seen])
        coreset = update_coreset(
            self._coreset_, X, weights, self.n_clusters, self._needs_duplicates, rng
        )
        self._coreset_ = coreset
        can_resume = not is_first_batch and len(self.cluster_centers_) == self.n_clusters
        initial_centers = self.cluster_centers_ if can_resume else None
        needs_refit = (
            initial_centers is None
            or (self._kernel_.name, self._kernel_.exponent) != (self.kernel, self.exponent)
            or has_changed(coreset, initial_centers, self.weights_, self._kernel_)
        )
        if needs_refit or is_stale(coreset):
            self._coreset_ = replace(coreset, pending_mass=0.0)
            with use_threads(self.n_jobs):
                self._compress_samples(coreset.points, coreset.weights, task, initial_centers)
            if self.support == "rows":
                self.support_indices_ = coreset.indices[self.support_indices_]
        self.total_mass_ = getattr(self, "total_mass_", 0.0) + float(weights.sum())
        self._assign_labels(X, weights)

    @atomic
    @with_callbacks
    def fit_distribution(self, dist: Any) -> Self:
        """Compress a Gaussian or a mixture of them, from exact integrals rather than a sample.

        Parameters
        ----------
        dist : object
            A frozen :data:`scipy.stats.norm` or :data:`scipy.stats.multivariate_normal`, or a
            fitted :class:`sklearn.mixture.GaussianMixture` with any covariance type.

        Returns
        -------
        MeasureCompressor
            This estimator, with `total_mass_` one, `labels_` empty and `inertia_` NaN.
        """
        self._check_params(MAX_CLUSTERS)
        if self.support == "rows":
            raise ValueError("fit_distribution requires support='free'; got support='rows'.")
        target, scaling, sample = make_gaussian_target(dist)
        problem = self._make_problem(
            target, scaling, sample.make_kernel(self.kernel, self.exponent, self.bandwidth)
        )
        self.labels_ = np.empty(0, dtype=np.int64)
        self.inertia_ = np.nan
        self.n_features_in_ = len(scaling.origin)
        if hasattr(dist, "feature_names_in_"):
            self.feature_names_in_ = dist.feature_names_in_.copy()

        with report_fit(self, None, None, {}) as task:
            self._fit_centers(problem, task)
            self._initialize_stream_state(1)
        return self

    def _check_queries(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return check_input(self, X, reset=False)

    def predict(self, X: ArrayLike) -> Array:
        """Find the nearest point to each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            Indices into `cluster_centers_`.
        """
        X_checked = self._check_queries(X)
        workers = Workers(self.n_jobs)
        return find_nearest_centers(
            X_checked, self.cluster_centers_, workers, needs_distances=False
        )[1]

    def transform(self, X: ArrayLike) -> Array:
        """Compute the Euclidean distance from each sample to each point.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries, n_clusters)
            Distances.
        """
        X_checked = self._check_queries(X)
        check_output_size(
            X_checked.shape[0], len(self.cluster_centers_), "Pass fewer samples per call."
        )
        return compute_distances_to_centers(X_checked, self.cluster_centers_)

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the negative squared distance between the weighted points and `X`.

        It is exact up to 20,000 distinct samples, or 8 per point. Above that, the term that does
        not depend on the points is estimated, to about 1% of the score, so the time is
        O(n_samples * n_clusters).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            A sample.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights. An integer weight is equivalent to repeating the sample.

        Returns
        -------
        float
            At most zero; larger is better.
        """
        X_checked = self._check_queries(X)
        weights = check_weights(sample_weight, X_checked.shape[0])
        points = self.cluster_centers_
        return -compute_squared_distance(
            X_checked, weights, points, self.weights_, self._kernel_, self._get_workers()
        )

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
