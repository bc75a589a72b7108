"""The distance to measure as a feature."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import check_random_state, check_scalar

from skdtm._base import atomic
from skdtm._measure.barycenters import compute_mean_offsets
from skdtm._measure.base import MetricEstimator, check_leave_one_out_size, make_mass_feature_names
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._measure.subsampling import subsample_by_cluster
from skdtm._utils.arrays import Array, to_dense
from skdtm._utils.validation import (
    Seed,
    check_masses,
    check_order,
    check_output_size,
    check_sample_size,
)


class DTMTransformer(TransformerMixin, MetricEstimator):
    """Distance from each sample to the measure of the training samples.

    The distance to measure (DTM) of a query is the power mean of its distances to the nearest
    training samples that hold the fraction `m` of the total weight. The last of them may count
    partially. By default the result is exact. Outliers whose weight is much less than `m` barely
    affect it.

    Parameters
    ----------
    m : float or sequence of float, default=0.05
        Fraction of the total mass, in (0, 1]. A sequence gives a column for each value.
    q : float, default=2
        Order of the power mean, at least 1. ``inf`` gives the distance to the last neighbor.
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. With ``"precomputed"``, `X` holds
        the distances to the training samples.
    metric_params : dict, default=None
        Arguments of the metric.
    leave_one_out : bool, default=False
        Whether a query that equals a training sample excludes that one observation: a weight of 1,
        or all of a smaller weight. Its duplicates remain. Set it before a supervised model, so that
        the features of training samples are distributed like those of new samples.
    max_samples : int or float, default=None
        Compute distances to a stratified subsample of this many unique samples, or this fraction of
        them. That approximates the DTM at a large `m`, in time linear in the number of samples.
        Keep ``m * max_samples`` above about 20. None uses all the samples.
    n_jobs : int, default=None
        Number of joblib workers.
    random_state : int, RandomState or None, default=0
        Seed of the subsample that `max_samples` draws. Nothing else is random.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    points_ : ndarray or sparse array of shape (n_points, n_features), or None
        The unique training samples with positive weight, or their subsample. None if the metric is
        precomputed.
    weights_ : ndarray of shape (n_points,)
        The total weight that each point represents.
    effective_metric_params_ : dict
        `metric_params`, with the parameters estimated from the training samples.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` had any.

    See Also
    --------
    DTMOutlierScorer : Outlier scores and a threshold from the leave-one-out DTM.

    References
    ----------
    F. Chazal, D. Cohen-Steiner and Q. Mérigot, "Geometric inference for probability measures",
    Foundations of Computational Mathematics 11, 2011.

    Z. Wan, "Distance to measure", report, 2018.

    Examples
    --------
    >>> from skdtm import DTMTransformer
    >>> dtm = DTMTransformer(m=0.5, q=1).fit([[0], [1], [2], [100]])
    >>> dtm.transform([[0], [100]])
    array([[ 0.5],
           [49. ]])
    >>> dtm.barycenters([[0]])
    array([[0.5]])
    >>> DTMTransformer(m=0.5, leave_one_out=True).fit_transform([[0], [1], [4]])
    array([[1.],
           [1.],
           [3.]])
    """

    def __init__(
        self,
        m: float | ArrayLike = 0.05,
        *,
        q: float = 2,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        leave_one_out: bool = False,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: Seed = 0,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.q = q
        self.metric = metric
        self.metric_params = metric_params
        self.leave_one_out = leave_one_out
        self.max_samples = max_samples
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Store the measure.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples, or their square matrix of distances.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        DTMTransformer
            This estimator.
        """
        self._fit_measure(X, sample_weight)
        return self

    def fit_transform(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Store the measure, and compute the DTM of the training samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples, or their square matrix of distances.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        ndarray of shape (n_samples, n_masses)
            The result of ``fit(X).transform(X)``.
        """
        point_indices = self._fit_measure(X, sample_weight)
        measure = self._measure_
        if self.max_samples is not None or measure.points is None or point_indices.min() < 0:
            return self.transform(X)
        self._check_output_size(len(point_indices))
        values = self._training_dtm_
        if values is None:
            values = measure.compute_dtm(
                measure.points, self._masses_, self._q_, self._get_workers()
            )
        return values[point_indices]

    @atomic
    def _fit_measure(self, X: ArrayLike, sample_weight: ArrayLike | None) -> Array:
        """Fit, and return the point index of each sample before subsampling, or -1."""
        self._masses_ = check_masses(self.m)
        self._q_ = check_order(self.q)
        check_scalar(self.leave_one_out, "leave_one_out", (bool, np.bool_))
        X, weights = self._check_training(X, sample_weight)
        measure, point_indices = EmpiricalMeasure.from_samples(
            X, weights, self.metric, self.metric_params
        )
        workers = self._get_workers()
        if self.max_samples is not None:
            size = check_sample_size(
                self.max_samples,
                np.count_nonzero(measure.weights),
                min_size=2 if self.leave_one_out else 1,
            )
            random_state = check_random_state(self.random_state)
            measure = subsample_by_cluster(measure, size, random_state, workers)
        self._training_dtm_ = None
        if self.leave_one_out:
            check_leave_one_out_size(measure, weights)
            self._check_output_size(len(measure.weights))
            self._training_dtm_ = measure.compute_training_dtm(self._masses_, self._q_, workers)
        self._store_measure(measure, X)
        return point_indices

    def _check_output_size(self, n_rows: int) -> None:
        hint = "Use fewer values of m, or batches of samples."
        check_output_size(n_rows, len(self._masses_), hint)

    def transform(self, X: ArrayLike) -> Array:
        """Compute the DTM.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries, n_masses)
            One column for each value of `m`.
        """
        queries = self._check_queries(X)
        self._check_output_size(queries.shape[0])
        workers = self._get_workers()
        if self._training_dtm_ is None:
            return self._measure_.compute_dtm(queries, self._masses_, self._q_, workers)
        return self._measure_.compute_leave_one_out_dtm(
            queries, self._training_dtm_, self._masses_, self._q_, workers
        )

    def barycenters(self, X: ArrayLike) -> Array:
        """Compute the mean of the mass `m` nearest to each sample, which denoises it.

        Requires the Euclidean metric and a single `m`. The remaining mass is split among the
        samples tied at the largest distance, in proportion to their weights.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries, n_features)
            The barycenters.
        """
        queries = to_dense(self._check_queries(X))
        return queries - self._compute_mean_offsets(queries, None)

    def gradient(self, X: ArrayLike) -> Array:
        """Compute the gradient of the DTM.

        Requires the Euclidean metric and a single `m`. Where the DTM is not differentiable the
        slopes are averaged, and where it is zero so is the gradient.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries, n_features)
            Vectors of norm at most 1.
        """
        return self._compute_mean_offsets(to_dense(self._check_queries(X)), self._q_)

    def _compute_mean_offsets(self, queries: Array, q: float | None) -> Array:
        masses = self._masses_
        measure = self._measure_
        is_unweighted_minkowski = (
            measure.space.metric in ("euclidean", "l2", "minkowski")
            and "w" not in measure.space.params
        )
        if not is_unweighted_minkowski or measure.space.norm != 2 or len(masses) > 1:
            raise ValueError(
                "Barycenters and gradients require metric='euclidean' and a single m; "
                f"got metric={measure.space.metric!r} and m={masses.tolist()}."
            )
        return compute_mean_offsets(
            measure, queries, masses[0], q, self._get_workers(), self._training_dtm_
        )

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Name the columns, as in ``dtm_m0.05``.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Only checked against the names seen in `fit`.

        Returns
        -------
        ndarray of str
            One name for each value of `m`.
        """
        self._check_input_features(input_features)
        return np.array(make_mass_feature_names(self._masses_), dtype=object)
