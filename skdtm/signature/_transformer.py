"""Fixed-length feature vectors for point clouds."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skdtm._base import CloudTransformer
from skdtm._measure.base import make_mass_feature_names
from skdtm._measure.metric_space import Metric, check_metric
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import Workers
from skdtm._utils.validation import (
    check_count,
    check_masses,
    check_order,
    check_output_size,
)
from skdtm.signature._signature import check_cloud, check_cloud_list, compute_signature


def _compute_features(model: DTMSignatureTransformer, cloud: Matrix) -> Array:
    masses = check_masses(model.m)
    values = compute_signature(
        cloud, masses, model.q, model.metric, model.metric_params, leave_out=True
    )
    quantile_levels = (np.arange(model.n_quantiles) + 0.5) / model.n_quantiles
    return np.quantile(values, quantile_levels, axis=0).T.ravel()


class DTMSignatureTransformer(CloudTransformer):
    """Describe each point cloud by quantiles of its leave-one-out DTM.

    The features are invariant to rotation, translation and the order of the points. The mean
    absolute difference of two output rows approximates W1 between the two signatures. `fit` learns
    nothing from the data.

    Parameters
    ----------
    m : float or sequence of float, default=0.05
        Mass fraction, in (0, 1]. Each value gives `n_quantiles` features.
    n_quantiles : int, default=32
        Number of quantiles, at the levels ``(i + 0.5) / n_quantiles``.
    q : float, default=2
        Order of the DTM's power mean, at least 1.
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. With ``"precomputed"``, each
        cloud is a square matrix of distances.
    metric_params : dict, default=None
        Arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    References
    ----------
    C. Brécheteau, "A statistical test of isomorphism between metric-measure spaces using the
    distance-to-a-measure signature", Electronic Journal of Statistics 13, 2019.

    Examples
    --------
    >>> from skdtm import DTMSignatureTransformer
    >>> clouds = [[[0, 0], [0, 1], [0, 2]], [[5, 5], [8, 9]]]
    >>> DTMSignatureTransformer(n_quantiles=2).fit_transform(clouds)
    array([[1., 1.],
           [5., 5.]])
    """

    def __init__(
        self,
        m: float | ArrayLike = 0.05,
        *,
        n_quantiles: int = 32,
        q: float = 2,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.n_quantiles = n_quantiles
        self.q = q
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_params_and_clouds(self, X: Any) -> list[Matrix]:
        check_masses(self.m)
        check_order(self.q)
        check_metric(self.metric, self.metric_params)
        check_count(self.n_quantiles, "n_quantiles", limit=100_000)
        clouds = check_cloud_list(X, "X")
        check_output_size(len(clouds), np.size(self.m) * self.n_quantiles, "Lower n_quantiles.")
        return [check_cloud(cloud, f"X[{i}]", self.metric)[0] for i, cloud in enumerate(clouds)]

    def fit(self, X: Sequence[ArrayLike], y: Any = None) -> Self:
        """Check the parameters and the clouds.

        Parameters
        ----------
        X : sequence of array-like of shape (n_points, n_features)
            Point clouds, of any sizes and dimensions.
        y : None
            Ignored.

        Returns
        -------
        DTMSignatureTransformer
            This estimator.
        """
        self._check_params_and_clouds(X)
        return self._store_params()

    def transform(self, X: Sequence[ArrayLike]) -> Array:
        """Compute the features.

        Parameters
        ----------
        X : sequence of array-like of shape (n_points, n_features)
            Point clouds, of any sizes and dimensions.

        Returns
        -------
        ndarray of shape (n_clouds, n_masses * n_quantiles)
            The quantiles for the first `m`, then for the next.
        """
        model = self._copy_with_stored_params()
        tasks = [(cloud,) for cloud in model._check_params_and_clouds(X)]
        workers = Workers(self.n_jobs, self.verbose)
        return np.array(workers.map(_compute_features, model, tasks, "Signatures", threads=False))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the output feature names, such as ``dtm_m0.05_quantile0``.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        ndarray of str
            One name per output feature.
        """
        model = self._copy_with_stored_params()
        mass_names = make_mass_feature_names(model.m)
        quantile_indices = range(model.n_quantiles)
        return np.array([f"{m}_quantile{i}" for m in mass_names for i in quantile_indices], object)
