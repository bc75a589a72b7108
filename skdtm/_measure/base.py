"""Base classes of the estimators that store an empirical measure."""

from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdtm._base import VersionedEstimator
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric, check_metric
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import Workers
from skdtm._utils.validation import check_distance_matrix, check_input, check_masses, check_weights


def make_mass_feature_names(m: Any) -> list[str]:
    return [f"dtm_m{mass:.12g}" for mass in check_masses(m)]


def check_leave_one_out_size(measure: EmpiricalMeasure, sample_weight: Array) -> None:
    """Raise ValueError if excluding one sample would leave no weight in `measure`."""
    if measure.n_observations < 2 and np.count_nonzero(sample_weight) < 2:
        raise ValueError(
            "X has 1 sample with nonzero weight; the leave-one-out DTM requires at least 2."
        )


class MeasureEstimator(VersionedEstimator):
    """Base class that stores an `EmpiricalMeasure`."""

    n_jobs: int | None
    verbose: int
    _measure_: EmpiricalMeasure

    def _store_measure(self, measure: EmpiricalMeasure, X: Matrix) -> None:
        """Store `measure`, which was built from the validated input `X`."""
        self._measure_ = measure.detach(X)
        self.points_ = self._measure_.points
        self.weights_ = measure.weights

    def _get_workers(self) -> Workers:
        return Workers(self.n_jobs, self.verbose)


class MetricEstimator(MeasureEstimator):
    """A `MeasureEstimator` with the parameters `metric` and `metric_params`."""

    metric: Metric
    metric_params: dict[str, Any] | None

    def _check_samples(self, X: Any, metric: Metric, *, training: bool) -> Matrix:
        shape: Any = getattr(X, "shape", ())
        if metric == "precomputed" and not training and shape[1:] not in ((), self.weights_.shape):
            raise ValueError(
                f"X has {shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(self.weights_)} features as input: the distance to each training sample, "
                "or inf if it is unreachable."
            )
        X = check_input(self, X, reset=training, metric=metric)
        if metric == "precomputed":
            check_distance_matrix(X, square=training, graph=True)
        return X

    def _check_training(self, X: Any, sample_weight: Any) -> tuple[Matrix, Array]:
        check_metric(self.metric, self.metric_params)
        X = self._check_samples(X, self.metric, training=True)
        return X, check_weights(sample_weight, X.shape[0])

    def _check_queries(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return self._check_samples(X, self._measure_.space.metric, training=False)

    @property
    def effective_metric_params_(self) -> dict[str, Any]:
        return self._measure_.space.user_params

    def _check_input_features(self, input_features: Any) -> Array:
        # The only public way to check `input_features` as scikit-learn does.
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        tags.input_tags.sparse = True
        return tags
