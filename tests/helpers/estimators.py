"""A small use case of each public estimator, for the common tests."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

import skdtm


def fit_model(model, X):
    return model.fit(X)


class EstimatorCase(NamedTuple):
    """Callables that construct an estimator, fit it on X, and compute numeric outputs from it."""

    make_model: Callable
    fit_model: Callable
    compute_outputs: Callable


def compute_kmeans_error(X, n_clusters):
    model = KMeans(n_clusters, random_state=0).fit(X)
    counts = np.bincount(model.labels_, minlength=n_clusters)
    return skdtm.energy_distance(X, model.cluster_centers_, None, counts, squared=True)


def make_compressed(estimator, n_points):
    return skdtm.CompressedEstimator(estimator).set_params(compressor__n_clusters=n_points)


CASES_BY_CLASS = {
    "DTMTransformer": {
        "transformer": EstimatorCase(
            lambda: skdtm.DTMTransformer([0.1, 0.3]), fit_model, lambda model, X: model.transform(X)
        ),
    },
    "DTMOutlierScorer": {
        "scorer": EstimatorCase(
            lambda: skdtm.DTMOutlierScorer(0.1),
            fit_model,
            lambda model, X: model.decision_function(X),
        ),
        "default scorer": EstimatorCase(
            skdtm.DTMOutlierScorer,
            fit_model,
            lambda model, X: np.append(model.explain(X), model.p_values(X)),
        ),
    },
    "DTMClustering": {
        "clustering": EstimatorCase(
            lambda: skdtm.DTMClustering(2),
            fit_model,
            lambda model, X: np.r_[model.predict(X), model.persistences_[1:]],
        ),
    },
    "DTMClassifier": {
        "classifier": EstimatorCase(
            skdtm.DTMClassifier,
            lambda model, X: model.fit(X, np.arange(np.shape(X)[0]) % 3),
            lambda model, X: np.asarray(model.transform(X)) * model.predict_proba(X),
        ),
    },
    "TableAuditor": {
        "auditor": EstimatorCase(
            lambda: skdtm.TableAuditor(contamination=0.1),
            fit_model,
            lambda model, X: np.append(model.cell_scores(X), model.p_values(X)),
        ),
    },
    "OutlierFilter": {
        "filter": EstimatorCase(
            lambda: skdtm.OutlierFilter(KMeans(2, random_state=0)),
            fit_model,
            lambda model, X: np.r_[model.predict(X), model.inlier_mask_, model.score(X)],
        ),
    },
    "CompressedEstimator": {
        "compressed": EstimatorCase(
            lambda: make_compressed(skdtm.MeasureCompressor(2, random_state=0), 4),
            fit_model,
            lambda model, X: np.r_[model.points_, model.points_[model.predict(X)]],
        ),
    },
    "DTMOffset": {
        "offset": EstimatorCase(
            lambda: skdtm.DTMOffset(0.1, resolution=12),
            fit_model,
            lambda model, X: np.append(model.decision_function(X), model.mesh()[0]),
        ),
    },
    "DTMDensity": {
        "density": EstimatorCase(
            lambda: skdtm.DTMDensity(0.3),
            fit_model,
            lambda model, X: np.exp(-model.score_samples(X) / 2),
        ),
    },
    "KPDTM": {
        "k-PDTM": EstimatorCase(
            lambda: skdtm.KPDTM(3, 0.2, random_state=0),
            fit_model,
            lambda model, X: np.append(model.transform(X), model.score(X)),
        ),
    },
    "DTMPersistence": {
        "persistence": EstimatorCase(
            lambda: skdtm.DTMPersistence(0.1),
            lambda model, X: model.fit([X]),
            lambda model, X: np.vstack(model.transform([X])[0])[1:],  # the first bar is infinite
        ),
    },
    "EnergyTest": {
        "energy test": EstimatorCase(
            lambda: skdtm.EnergyTest(n_resamples=19, random_state=0),
            lambda model, X: model.fit(X, X[:15]),
            lambda model, X: np.append(model.witness(X), model.null_distribution_),
        ),
    },
    "DriftTest": {
        "drift test": EstimatorCase(
            lambda: skdtm.DriftTest(n_resamples=19, random_state=0),
            lambda model, X: model.fit(X, X[:15]),
            lambda model, X: model.report()[["before", "after"]].to_numpy(),
        ),
    },
    "DTMSignatureTest": {
        "test": EstimatorCase(
            lambda: skdtm.DTMSignatureTest(0.2, n_resamples=19, random_state=0),
            lambda model, X: model.fit(X, X),
            lambda model, X: np.concatenate([*model.signatures_, model.null_distribution_]),
        ),
    },
    "DTMSignatureTransformer": {
        "signatures": EstimatorCase(
            lambda: skdtm.DTMSignatureTransformer(0.2, n_quantiles=4),
            lambda model, X: model.fit([X]),
            lambda model, X: model.transform([X]),
        ),
    },
    "MeasureCompressor": {
        "compressor": EstimatorCase(
            lambda: skdtm.MeasureCompressor(3, random_state=0),
            fit_model,
            lambda model, X: np.append(model.transform(X), model.score(X)),
        ),
        "stream": EstimatorCase(
            lambda: skdtm.MeasureCompressor(3, random_state=0),
            lambda model, X: model.partial_fit(X),
            lambda model, X: model.transform(X),
        ),
    },
    "MeasureFamilyCompressor": {
        "family": EstimatorCase(
            lambda: skdtm.MeasureFamilyCompressor(2, random_state=0),
            lambda model, X: model.fit([X, X], [0, 1]),
            lambda model, X: np.append(model.predict([0.5]), model.score([X], [0.5])),
        ),
    },
}
PUBLIC_ESTIMATORS = [name for name in skdtm.__all__ if hasattr(getattr(skdtm, name), "fit")]
# A KeyError here means that a new estimator needs an entry in `CASES_BY_CLASS`.
ESTIMATORS = {
    name: case
    for class_name in PUBLIC_ESTIMATORS
    for name, case in CASES_BY_CLASS[class_name].items()
}
TABULAR_CASES = ["auditor", "drift test"]


def compute_outputs(name, X):
    case = ESTIMATORS[name]
    return case.compute_outputs(case.fit_model(case.make_model(), X), X)
