"""scikit-learn's estimator checks, with no expected failures.

DTMOffset runs them in its own test file, through an adapter for two features.
"""

import numpy as np
import pytest
from helpers.estimators import make_compressed
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import validate_data

from skdtm import (
    KPDTM,
    CompressedEstimator,
    DriftTest,
    DTMClassifier,
    DTMClustering,
    DTMDensity,
    DTMOutlierScorer,
    DTMPersistence,
    DTMSignatureTest,
    DTMSignatureTransformer,
    DTMTransformer,
    EnergyTest,
    MeasureCompressor,
    MeasureFamilyCompressor,
    OutlierFilter,
    TableAuditor,
)

ESTIMATORS = [
    DTMTransformer(),
    DTMTransformer(leave_one_out=True),
    DTMTransformer(m=[0.1, 0.5], q=1, metric="precomputed"),
    DTMOutlierScorer(),
    DTMClustering(),
    DTMClustering(3, contamination=0, metric="manhattan"),
    DTMDensity(),
    DTMDensity(0.3, q=2, dim=1.5),
    KPDTM(),
    KPDTM(3, 0.3, trim=0.1),
    EnergyTest(n_resamples=9),
    DriftTest(n_resamples=9),
    DTMClassifier(),
    DTMClassifier(0.1, metric="precomputed"),
    OutlierFilter(LogisticRegression(), detector=DTMClassifier()),
    TableAuditor(),
    DTMOutlierScorer(contamination=0.1, metric="manhattan"),
    DTMSignatureTest(n_resamples=9),
    DTMSignatureTest(method="subsample", n_resamples=9),
    MeasureCompressor(),
    MeasureCompressor(3, support="rows", weights="uniform"),
    OutlierFilter(KMeans(2, random_state=0)),
    OutlierFilter(AgglomerativeClustering()),
    OutlierFilter(LogisticRegression()),
    OutlierFilter(Ridge()),
    OutlierFilter(PCA()),
    DTMOutlierScorer("local", metric="nan_euclidean"),
    # The default of 256 points exceeds the checks' sample sizes, which would then skip the solver.
    make_compressed(LogisticRegression(), 12),
    make_compressed(Ridge(), 24),
    make_compressed(AgglomerativeClustering(), 8),
    CompressedEstimator(Ridge()),
]


# The checks fit more clusters than their small datasets have unique rows.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(ESTIMATORS)
def test_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS[-4:-1])
def test_estimator_checks_invoke_compression_solver(estimator, monkeypatch):
    monkeypatch.setattr(MeasureCompressor, "_fit_centers", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        estimator_checks.check_fit_idempotent("CompressedEstimator", estimator)


# These estimators take a list of clouds, so scikit-learn skips its checks, which pass a matrix. The
# checks that need no data run unchanged, and the others run on clouds built from the matrix.
@pytest.mark.parametrize(
    "estimator_class", [DTMSignatureTransformer, DTMPersistence, MeasureFamilyCompressor]
)
@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_estimator_tags_renamed",
        "check_valid_tag_types",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
    ],
)
def test_cloud_estimators_pass_data_free_checks(estimator_class, check):
    getattr(estimator_checks, check)(estimator_class.__name__, estimator_class())


class MatrixInputMixin:
    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = True, False
        tags.target_tags.required = False
        return tags


class RowSignatureTransformer(MatrixInputMixin, DTMSignatureTransformer):
    """Treats the values of each row, plus a zero, as a 1-D point cloud."""

    def _make_clouds(self, X, reset):
        return [np.c_[np.append(row, 0)] for row in validate_data(self, X, reset=reset)]

    def fit(self, X, y=None):
        return super().fit(self._make_clouds(X, reset=True))

    def transform(self, X):
        return super().transform(self._make_clouds(X, reset=False))


class SingleSampleFamilyCompressor(MatrixInputMixin, MeasureFamilyCompressor):
    """Treats `X` as the only sample. `predict` and `score` take no rows, so they are hidden."""

    predict = score = property()

    def fit(self, X, y=None, sample_weight=None):
        return super().fit([validate_data(self, X)], [0], [sample_weight])


@parametrize_with_checks([RowSignatureTransformer(n_quantiles=2), SingleSampleFamilyCompressor(2)])
def test_cloud_estimators_pass_checks_through_matrix_adapters(estimator, check):
    check(estimator)
