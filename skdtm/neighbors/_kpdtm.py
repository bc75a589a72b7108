"""The k-PDTM estimator. `_kpdtm_solver` has the method."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator, atomic
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array
from skdtm._utils.parallel import Workers
from skdtm._utils.validation import (
    MAX_CLUSTERS,
    Seed,
    check_count,
    check_input,
    check_mass,
    check_number,
    check_output_size,
    check_weights,
    warn_unconverged,
)
from skdtm.neighbors._kpdtm_solver import find_nearest_components, fit_components, trim_weights


class KPDTM(TransformerMixin, VersionedEstimator):
    """Approximate the distance to measure with K points, without storing the samples.

    The k-PDTM of a sample x is ``min_j sqrt(|x - b_j|^2 + v_j)``, where `b_j` and `v_j` are the
    mean and the variance of a compact fraction `m` of the training weight. It is never below the
    Euclidean DTM of order 2, and approaches it as K grows. The cost of a query depends only on K.

    Parameters
    ----------
    n_clusters : int, default=8
        K, at most 5,000. If the samples have fewer distinct neighborhoods, some points repeat.
    m : float, default=0.05
        Fraction of the total mass, in (0, 1].
    trim : float, default=0
        Fraction of the weight, in [0, 1), that `fit` and `score` ignore: the samples with the
        largest k-PDTM. Set it to the fraction of outliers, so that no point is fitted to them.
    max_iter : int, default=300
        Maximum number of iterations of Lloyd's algorithm.
    tol : float, default=0.005
        Stop when the mean shift of the points is at most this fraction of the median k-PDTM.
    n_jobs : int, default=None
        Number of joblib workers.
    random_state : int, RandomState or None, default=None
        Seeds the initial points, and the subsample on which they are fitted for large data.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The means `b_j`.
    variances_ : ndarray of shape (n_clusters,)
        The variances `v_j`, summed over the features.
    threshold_ : float
        The largest k-PDTM of a training sample that is not trimmed; ``inf`` if `trim` is 0.
    n_iter_ : int
        Number of iterations run.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` had any.

    See Also
    --------
    skdtm.DTMTransformer : The exact DTM, which stores every sample.

    References
    ----------
    C. Brécheteau and C. Levrard, "A k-points-based distance for robust geometric inference",
    Bernoulli 26, 2020.

    Examples
    --------
    >>> from skdtm import KPDTM
    >>> model = KPDTM(2, m=0.5, random_state=0).fit([[0], [6], [100], [106]])
    >>> model.variances_
    array([9., 9.])
    >>> model.transform([[3], [107]])
    array([[3.],
           [5.]])
    """

    def __init__(
        self,
        n_clusters: int = 8,
        m: float = 0.05,
        *,
        trim: float = 0,
        max_iter: int = 300,
        tol: float = 0.005,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.m = m
        self.trim = trim
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the points to minimize the mean squared k-PDTM of the samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        KPDTM
            This estimator.
        """
        n_clusters = check_count(self.n_clusters, "n_clusters", limit=MAX_CLUSTERS)
        m = check_mass(self.m)
        self._trim_ = check_number(self.trim, "trim", 0, 1)
        max_iter = check_count(self.max_iter, "max_iter")
        tol = check_number(self.tol, "tol", 0)
        random_state = check_random_state(self.random_state)
        workers = Workers(self.n_jobs)
        samples = check_input(self, X, reset=True)
        check_output_size(n_clusters, samples.shape[1], "Lower n_clusters, or use fewer features.")
        weights = check_weights(sample_weight, samples.shape[0])
        measure = EmpiricalMeasure.from_samples(samples, weights)[0]
        with Workers(verbose=self.verbose).track_progress("k-PDTM") as advance:
            self._components_, self.n_iter_, converged = fit_components(
                measure,
                n_clusters,
                m,
                self._trim_,
                max_iter=max_iter,
                tol=tol,
                random_state=random_state,
                workers=workers,
                advance=advance,
            )
        if not converged:
            warn_unconverged(max_iter)
        self.threshold_ = np.inf
        if self._trim_:
            distances = find_nearest_components(self._components_, measure.points, workers)[0]
            kept_weights = trim_weights(distances, measure.weights, self._trim_)
            self.threshold_ = float(distances[kept_weights > 0].max())
        return self

    @property
    def cluster_centers_(self) -> Array:
        return self._components_[:, :-1]

    @property
    def variances_(self) -> Array:
        return self._components_[:, -1] ** 2

    def _find_nearest_components(self, X: ArrayLike) -> tuple[Array, Array]:
        check_is_fitted(self)
        queries = check_input(self, X, reset=False)
        return find_nearest_components(
            self._components_, queries, Workers(self.n_jobs, self.verbose)
        )

    def transform(self, X: ArrayLike) -> Array:
        """Compute the k-PDTM.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries, 1)
            An upper bound on the DTM.
        """
        return self._find_nearest_components(X)[0][:, None]

    def predict(self, X: ArrayLike) -> Array:
        """Find the point that attains the k-PDTM of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            An index into `cluster_centers_`, or -1 for a sample beyond `threshold_`.
        """
        distances, labels = self._find_nearest_components(X)
        # The tolerance keeps the sample that set the threshold within it in any batch.
        return np.where(distances <= self.threshold_ * (1 + 1e-9), labels, -1)

    def fit_predict(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Fit, and label the training samples as `predict` does.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        ndarray of shape (n_samples,)
            Indices of points, and -1 for trimmed samples.
        """
        return self.fit(X, y, sample_weight).predict(X)

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the negative root mean square k-PDTM, ignoring the fraction `trim` of `X`.

        It rises with K towards the value for the exact DTM, so search with
        :func:`skdtm.selection.smallest_within`. Compare scores only at equal `m` and `trim`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Held-out samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_queries,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        float
            Larger is better.
        """
        distances = self._find_nearest_components(X)[0]
        kept_weights = trim_weights(
            distances, check_weights(sample_weight, len(distances)), self._trim_
        )
        return -float(np.hypot.reduce(distances * np.sqrt(kept_weights / kept_weights.sum())))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Name the one column ``kpdtm``.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Only checked against the names seen in `fit`.

        Returns
        -------
        ndarray of str
            The name.
        """
        OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return np.array(["kpdtm"], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
