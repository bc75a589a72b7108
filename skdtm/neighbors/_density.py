"""A density estimate from the distance to measure.

Where the density is f, the ball that extends to the j-th nearest of n samples has a volume of about
j / (n f). So V DTM^dim, with V the volume of the unit ball, is about R / (n f), where R is the
power mean of the ranks j, of order q / dim. Solving for f gives the estimate, which is computed in
logarithms. For q = dim it is that of Biau, Chazal, Cohen-Steiner, Devroye and Rodríguez (2011) with
equal weights, and for any q it is GUDHI's.
"""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdtm._base import atomic
from skdtm._measure.base import MeasureEstimator
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.validation import (
    check_input,
    check_mass,
    check_number,
    check_order,
    check_weights,
)

_MAX_RANKS = 1 << 20  # more ranks are summed in blocks, with a relative error below 1e-6


def _compute_log_mean_rank(k: float, order: float) -> float:
    """Return the log of the power mean of the ranks 1 to `k`. The last may have partial weight."""
    block_size = max(1, k / _MAX_RANKS)
    starts = np.arange(max(1, math.ceil(k / block_size * (1 - 1e-12)))) * block_size
    log_ranks = np.log(starts + (block_size + 1) / 2)
    if order == np.inf:
        return float(log_ranks[-1])
    fractions = np.diff(starts, append=k) / k
    return float(
        log_ranks[-1] + logsumexp(order * (log_ranks - log_ranks[-1]), b=fractions) / order
    )


def _compute_log_unit_ball_volume(dim: float) -> float:
    return dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1)


class DTMDensity(DensityMixin, MeasureEstimator):
    """Estimate the probability density from the distance to measure.

    It is a nearest-neighbor estimate, smoothed by using every neighbor's distance. Unlike a
    kernel's bandwidth, the neighborhood widens where samples are sparse, and `m` is dimensionless.

    Parameters
    ----------
    m : float, default=0.05
        Fraction of the total mass, in (0, 1]. A larger one gives a smoother estimate.
    q : float, default=None
        Order of the DTM's power mean, at least 1. None is `dim`. ``inf`` gives the plain
        nearest-neighbor estimate.
    dim : float, default=None
        The dimension in which volumes are measured, at least 1: 2 for samples on a surface. None
        uses the number of features.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    dim_ : float
        The dimension used.
    q_ : float
        The order used.
    points_ : ndarray or sparse array of shape (n_points, n_features)
        The unique training samples with positive weight.
    weights_ : ndarray of shape (n_points,)
        Total weight of each point.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` had any.

    References
    ----------
    G. Biau, F. Chazal, D. Cohen-Steiner, L. Devroye and C. Rodríguez, "A weighted k-nearest
    neighbor density estimate for geometric inference", Electronic Journal of Statistics 5,
    204-237, 2011. doi:10.1214/11-EJS606

    Examples
    --------
    >>> import numpy as np
    >>> from skdtm import DTMDensity
    >>> X = np.linspace(0, 4, 1000)[:, None]
    >>> np.exp(DTMDensity(m=0.1).fit(X).score_samples([[2], [9]])).round(2)
    array([0.25, 0.  ])
    """

    def __init__(
        self,
        m: float = 0.05,
        *,
        q: float | None = None,
        dim: float | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.q = q
        self.dim = dim
        self.n_jobs = n_jobs
        self.verbose = verbose

    @atomic
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Store the measure.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Repetition counts. Unless all are integers, only their ratios matter.

        Returns
        -------
        DTMDensity
            This estimator.
        """
        self._mass_ = check_mass(self.m)
        samples = check_input(self, X, reset=True)
        dim = samples.shape[1] if self.dim is None else self.dim
        self.dim_ = check_number(dim, "dim", 1, 1e12)
        self.q_ = self.dim_ if self.q is None else check_order(self.q)
        weights = check_weights(sample_weight, samples.shape[0])
        self._store_measure(EmpiricalMeasure.from_samples(samples, weights)[0], samples)
        n_observations = self._measure_.n_observations
        log_mean_rank = _compute_log_mean_rank(self._mass_ * n_observations, self.q_ / self.dim_)
        self._log_factor_ = (
            log_mean_rank - math.log(n_observations) - _compute_log_unit_ball_volume(self.dim_)
        )
        return self

    def _compute_log_density(self, queries: Matrix) -> Array:
        dtm = self._measure_.compute_dtm(
            queries, np.array([self._mass_]), self.q_, self._get_workers()
        )
        with np.errstate(divide="ignore"):
            return self._log_factor_ - self.dim_ * np.log(dtm[:, 0])

    def score_samples(self, X: ArrayLike) -> Array:
        """Compute the logarithm of the density.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            The log density. It is ``inf`` at a point that alone holds the fraction `m` of the
            training weight.
        """
        check_is_fitted(self)
        return self._compute_log_density(check_input(self, X, reset=False))

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the log-likelihood of held-out samples, with the density normalized.

        This is the sum of `score_samples`, minus the logarithm of the density's integral for each
        sample. The unnormalized sum rewards overestimates, and so favors the smallest `m`. The
        integral is taken over the region that `X` covers: each sample represents the ball that
        extends to its nearest neighbor in `X`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Held-out samples, of which at least two differ.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_queries,), default=None
            Sample weights, interpreted as repetition counts.

        Returns
        -------
        float
            Larger is better. It is ``-inf`` if the density is infinite at a sample.
        """
        check_is_fitted(self)
        samples = check_input(self, X, reset=False)
        weights = check_weights(sample_weight, samples.shape[0])
        held_out = EmpiricalMeasure.from_samples(samples, weights)[0]
        if len(held_out.weights) < 2:
            raise ValueError(
                "score integrates the density over X, so it requires at least 2 distinct samples "
                f"with positive weight; got {len(held_out.weights)}. Use larger folds, or "
                "score_samples for a single sample."
            )
        log_densities = self._compute_log_density(held_out.points)
        if log_densities.max() == np.inf:
            return -np.inf
        spacings = held_out.kneighbors(held_out.points, 2, self._get_workers())[0][:, 1]
        log_volumes = _compute_log_unit_ball_volume(self.dim_) + self.dim_ * np.log(spacings)
        return float(held_out.weights @ (log_densities - logsumexp(log_densities + log_volumes)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
