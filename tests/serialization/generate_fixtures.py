"""Pickle small fitted models with their outputs, to pin a release.

Run it with the release installed:

    python tests/serialization/generate_fixtures.py tests/serialization/data/format_N.zip

Each entry is a pickle of a model and a list of steps. A step is a method or attribute, its
arguments, and its output. Steps run in order, so `partial_fit` changes those that follow.
"""

import pickle
import sys
import zipfile
from unittest import mock

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import norm
from sklearn.cluster import DBSCAN, HDBSCAN, AgglomerativeClustering, KMeans, SpectralClustering
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsTransformer, RadiusNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import skdtm
from skdtm._measure import ivf_index, mode_seeking, subsampling
from skdtm.selection import smallest_within

FORCE_IVF_INDEX = {"_MAX_EXACT_OPERATIONS": 0, "_MAX_EXACT_FEATURES": 0}  # even for small data


def restore_dataframe(value):
    """Convert a dict of columns to a DataFrame. pandas pickles are not stable across versions."""
    return pd.DataFrame(value) if isinstance(value, dict) else value


def evaluate_member(model, name, arguments):
    member = getattr(model, name)
    result = member(*map(restore_dataframe, arguments)) if callable(member) else member
    if isinstance(result, pd.DataFrame):
        return tuple(tuple(result[name].tolist()) for name in result)
    return None if result is model else result


def generate_cases():
    """Yield a name, a fitted model, and its calls as (member, *arguments)."""
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    X = rng.normal(size=(60, 3)) * [1, 2, 0.5] + 9 * y[:, None]
    X[:3] += [[40, 0, 0], [0, -50, 0], [0, 0, 30]]
    X[-1] = X[-3]
    Z = np.vstack([X[:8], X[8:16] + rng.normal(size=(8, 3)), [[70, 70, 70]]])
    weights = rng.integers(4, size=60) * 1.5
    X_sparse = sparse.csr_array(rng.random((40, 50)) * (rng.random((40, 50)) < 0.2))
    named_columns = dict(zip("abc", X.T, strict=True))
    variants = {
        "plain": ({}, X, None, Z),
        "weights": ({"m": 0.1, "q": 1}, X, weights, Z),
        "survey weights": ({"m": 0.02}, X, 1000 * weights, Z),
        "sparse": ({"metric": "cosine"}, X_sparse[:30], None, X_sparse[20:]),
        "names": ({}, named_columns, None, named_columns),
        "mahalanobis": ({"metric": "mahalanobis"}, X, weights, Z),
        "seuclidean": ({"metric": "seuclidean"}, X, None, Z),
        "haversine": ({"metric": "haversine"}, X[:, :2] / 60, None, Z[:, :2] / 60),
        "canberra": ({"metric": "canberra"}, X, None, Z),
        "precomputed": ({"metric": "precomputed"}, cdist(X, X), weights, cdist(Z, X)),
    }
    for name, (params, train, sample_weight, queries) in variants.items():
        model = skdtm.DTMTransformer(**params).fit(
            restore_dataframe(train), sample_weight=sample_weight
        )
        yield f"transformer, {name}", model, [("transform", queries), ("get_feature_names_out",)]
        model = skdtm.DTMOutlierScorer(**params).fit(
            restore_dataframe(train), sample_weight=sample_weight
        )
        methods = ["transform", "predict", "decision_function"] + ["score"] * (
            name != "precomputed"
        )
        calls = [(method, queries) for method in methods]
        yield f"scorer, {name}", model, [*calls, ("dtm_",), ("get_feature_names_out",)]
    model = skdtm.DTMTransformer(0.2).fit(X)
    yield "transformer, means", model, [("barycenters", Z), ("gradient", Z)]
    model = skdtm.DTMTransformer(0.2, leave_one_out=True).fit(X)
    yield "transformer, leave one out", model, [("transform", Z), ("barycenters", Z)]
    model = skdtm.DTMOutlierScorer(0.1, contamination=0.1, max_samples=25, random_state=0).fit(X)
    yield "scorer, max_samples", model, [("score_samples", X), ("predict", Z)]

    filters = {
        "KMeans": (KMeans(2, random_state=0), ["predict", "score", "transform"]),
        "linkage": (AgglomerativeClustering(metric="l1", linkage="average"), ["predict", "score"]),
        "DBSCAN": (DBSCAN(4, metric="minkowski", p=3), ["predict"]),
        "pipeline": (make_pipeline(StandardScaler(), AgglomerativeClustering()), ["predict"]),
        "classifier": (LogisticRegression(), ["predict", "predict_proba"]),
        "regressor": (Ridge(), ["predict"]),
        "transformer": (PCA(2), ["transform"]),
    }
    for name, (estimator, methods) in filters.items():
        calls = [(method, Z) for method in methods]
        yield (
            f"filter, {name}",
            skdtm.OutlierFilter(estimator).fit(X, y),
            [*calls, ("inlier_mask_",)],
        )
    model = skdtm.OutlierFilter(DBSCAN(4, metric="precomputed")).fit(cdist(X, X))
    yield "filter, distances", model, [("predict", cdist(Z, X)), ("score", cdist(Z, X))]
    model = skdtm.OutlierFilter(SpectralClustering(2, gamma=0.05, random_state=0)).fit(X)
    yield "filter, spectral", model, [("predict", Z), ("labels_",)]
    model = skdtm.OutlierFilter(KMeans(2, random_state=0)).set_params(detector__m=0.2)
    model.fit(restore_dataframe(named_columns), sample_weight=weights)
    yield "filter, weights and names", model, [("predict", named_columns), ("score", named_columns)]

    model = skdtm.DTMOffset(0.1, resolution=12).fit(X[:, :2], sample_weight=weights)
    yield "offset", model, [("decision_function", Z[:, :2]), ("mesh",), ("betti_numbers_",)]
    result_calls = [("pvalue_",), ("statistic_",), ("null_distribution_",), ("signatures_",)]
    for method in ("split", "subsample"):
        model = skdtm.DTMSignatureTest(0.2, method=method, n_resamples=19, random_state=0)
        yield f"test, {method}", model.fit(X, Z), result_calls
    model = skdtm.DTMSignatureTest([0.3, 0.1], n_resamples=39, random_state=0)
    model.fit(np.vstack([X, X, X[:1] + 100]), 2 * Z)
    names = "pvalues_", "statistics_", "n_outliers_", "effect_size_", "confidence_interval"
    yield "test, outlier and repeats", model, [(name,) for name in names]
    model = skdtm.DTMSignatureTransformer([0.1, 0.3], n_quantiles=3).fit([X])
    yield "signatures", model, [("transform", [X, Z])]

    def make_compressor(**params):
        return skdtm.MeasureCompressor(4, random_state=0, **params)

    attribute_calls = [("cluster_centers_",), ("weights_",), ("total_mass_",)]
    for name, model, queries in (
        ("plain", make_compressor().fit(X, sample_weight=weights), Z),
        (
            "rows",
            make_compressor(support="rows", kernel="gaussian").fit(
                restore_dataframe(named_columns)
            ),
            named_columns,
        ),
        ("sparse", make_compressor().fit(X_sparse), X_sparse),
        ("law", make_compressor().fit_distribution(norm()), Z[:, :1]),
    ):
        calls = [(method, queries) for method in ("predict", "transform", "score")]
        yield f"compressor, {name}", model, calls + attribute_calls
    # One more sample does not trigger a refit, so these outputs do not depend on the solver.
    model = make_compressor(support="rows").partial_fit(X, sample_weight=10).partial_fit(Z[-3:-1])
    yield (
        "compressor, stream",
        model,
        [("partial_fit", Z[-5:-4]), *attribute_calls, ("support_indices_",)],
    )
    model = skdtm.MeasureFamilyCompressor(2, random_state=0).fit([X, X + 1], [0, 1])
    yield "family", model, [("predict", [0.5, 2]), ("score", [Z], [0.5])]
    model = GridSearchCV(
        make_compressor(), {"n_clusters": [1, 2]}, refit=smallest_within(0.05), cv=2
    )
    yield "search", model.fit(X), [("transform", Z)]

    yield from generate_scorer_cases(rng)
    yield from generate_raw_table_cases(np.random.default_rng(1))
    yield from generate_meta_estimator_cases(X, y, Z, weights)
    yield from generate_classifier_cases(X, Z, weights)
    yield from generate_large_data_cases(np.random.default_rng(2))
    yield from generate_dirty_table_cases(np.random.default_rng(3))
    yield from generate_clustering_cases(X, Z, weights)
    model = skdtm.DTMDensity(0.1).fit(X, sample_weight=weights)
    yield "density", model, [("score_samples", Z), ("score", Z[8:]), ("dim_",)]
    model = skdtm.KPDTM(3, 0.2, trim=0.1, random_state=0).fit(X)
    calls = [(method, Z) for method in ("transform", "predict", "score")]
    yield "k-PDTM", model, [*calls, ("cluster_centers_",), ("variances_",)]
    model = skdtm.DTMPersistence(0.2, homology_dimensions=0).fit([X])
    yield "persistence", model, [("transform", [Z])]
    model = skdtm.EnergyTest(n_resamples=19, random_state=0).fit(X, Z)
    yield "energy test", model, [*result_calls[:3], ("witness", Z)]
    with mock.patch("skdtm.drift._energy.MAX_EXACT_SAMPLES", 50):
        model = skdtm.EnergyTest(kernel="gaussian", n_resamples=19, random_state=0).fit(X, Z)
    yield "energy test, landmarks", model, [*result_calls[:3], ("witness", Z)]


def generate_scorer_cases(rng):
    """Yield a case for each storage mode of the scorer, on a dense and a sparse noisy cluster."""

    def draw_samples(n, d):
        center, scale = rng.choice([[0, 0.3], [14, 2], [5, 15]], n, p=[0.6, 0.35, 0.05]).T
        return center[:, None] + scale[:, None] * rng.normal(size=(n, d))

    X_wide, X_new = draw_samples(260, 5), draw_samples(25, 5)
    Z_wide = np.vstack([X_wide[:25], X_new])
    X, Z = X_wide[:, :2], Z_wide[:, :2]
    X_missing, Z_missing = (np.where(T * 1e3 % 1 < 0.1, np.nan, T) for T in (X_wide, Z_wide))
    knn_graph = KNeighborsTransformer(n_neighbors=12).fit(X)
    radius_graph = RadiusNeighborsTransformer(radius=2).fit(X)
    precomputed, no_limit = {"metric": "precomputed"}, 10_000
    # Parameters, training data, weights, queries, and the size above which the scorer subsamples.
    variants = {
        "all rows": ({}, X, None, Z, no_limit),
        "narrow sample": ({}, X, None, Z, 100),
        "wide sample": ({}, X_wide, None, Z_wide, 100),
        "max_samples": ({"max_samples": 90, "random_state": 0}, X, None, Z, no_limit),
        "duplicates": ({}, X.round(), None, Z.round(), no_limit),
        "counts": ({}, X, rng.integers(4, size=260), Z, no_limit),
        "importance": ({"q": 1}, X, rng.uniform(50, 90, 260), Z, no_limit),
        "gaps": ({"metric": "nan_euclidean"}, X_missing, None, Z_missing, no_limit),
        "manhattan": ({"metric": "manhattan", "contamination": 0.1}, X, None, Z, no_limit),
        "matrix": (precomputed, cdist(X[:90], X[:90]), None, cdist(Z, X[:90]), no_limit),
        "graph": (precomputed, knn_graph.transform(X), None, knn_graph.transform(Z), no_limit),
        "radius graph": (
            precomputed,
            radius_graph.transform(X),
            None,
            radius_graph.transform(Z),
            no_limit,
        ),
    }
    fitted_attributes = [
        "offset_",
        "threshold_rule_",
        "masses_",
        "training_scores_",
        "dtm_",
        "weights_",
    ]
    for name, (params, train, weights, queries, sample_size) in variants.items():
        methods = ["transform", "predict", "p_values"]
        if params is not precomputed:
            methods += ["explain", "score"]
        calls = [(method, queries) for method in methods] + [
            (member,) for member in fitted_attributes
        ]
        for m in ("auto", "local"):
            with (
                mock.patch.multiple(
                    subsampling, MAX_EXACT_PAIRS=sample_size**2, _MIN_SUBSAMPLE_SIZE=2
                ),
                mock.patch.multiple(ivf_index, MAX_EXACT_PAIRS=sample_size**2, **FORCE_IVF_INDEX),
            ):
                model = skdtm.DTMOutlierScorer(m, **params).fit(train, sample_weight=weights)
            yield f"scorer, {m}, {name}", model, calls
    model = skdtm.DTMOutlierScorer([0.02, 0.1]).fit(X)
    yield "scorer, two masses", model, [(name, Z) for name in ("transform", "predict", "explain")]
    model = skdtm.DTMTransformer(0.1, metric="nan_euclidean").fit(X_missing)
    yield "transformer, gaps", model, [("transform", Z_missing)]
    model = skdtm.DTMTransformer(0.02, **precomputed).fit(knn_graph.transform(X))
    yield "transformer, graph", model, [("transform", knn_graph.transform(Z))]


def generate_raw_table_cases(rng):
    def draw_samples(n):
        kind = rng.integers(3, size=n)
        size = np.where(rng.random(n) < 0.05, np.nan, rng.lognormal(kind, 0.2))
        return {
            "kind": [["small", "middle", "large"][i] for i in kind],
            "size": size,
            "price": np.where(np.arange(n) < 6, -999, 3 * kind + rng.normal(size=n)),
            "sold": kind > 0,
            "number": np.arange(n),
        }

    reference, current = draw_samples(150), draw_samples(40)
    current["kind"][0], current["size"][1] = "smal", 1e4
    methods = ["cell_scores", "predict", "p_values", "report"]
    model = skdtm.TableAuditor().fit(restore_dataframe(reference))
    yield "auditor", model, [*((method, current) for method in methods), ("offset_",)]
    model = skdtm.DriftTest(n_resamples=39, random_state=0).fit(
        restore_dataframe(reference), restore_dataframe(current)
    )
    yield "drift test", model, [("pvalue_",), ("column_pvalues_",), ("joint_pvalue_",), ("report",)]

    calls = [*((method, current) for method in methods), ("offset_",), ("skipped_",)]
    with mock.patch.multiple(ivf_index, MAX_EXACT_PAIRS=150**2, **FORCE_IVF_INDEX):
        model = skdtm.TableAuditor(contamination=0.05).fit(restore_dataframe(draw_samples(400)))
    yield "auditor, cells", model, calls

    def add_skipped_columns(table):
        n = len(table["kind"])
        return table | {
            "day": np.datetime64("2020-01-01") + np.arange(n),
            "name": [f"name {i}" for i in range(n)],
            "site": ["north"] * n,
        }

    model = skdtm.TableAuditor().fit(restore_dataframe(add_skipped_columns(reference)))
    calls = [(method, add_skipped_columns(current)) for method in methods]
    yield "auditor, skipped columns", model, [*calls, ("skipped_",)]

    reference_array = np.column_stack([reference["size"], reference["price"]])
    current_array = np.column_stack([current["size"], current["price"]])
    model = skdtm.TableAuditor().fit(reference_array)
    yield "auditor, array", model, [(method, current_array) for method in methods]

    calls = [("pvalue_",), ("column_pvalues_",), ("joint_columns_",), ("report",)]
    model = skdtm.DriftTest(n_resamples=39, random_state=0)
    model.fit(reference_array, current_array + 2, groups=np.arange(190) // 5)
    yield "drift test, arrays and groups", model, calls


def generate_classifier_cases(X, Z, weights):
    labels = np.array(["low", "high"])[np.arange(60) % 2]
    labels[10:13] = "odd"
    counts = (X.round() % 3).astype(int)
    wide = np.random.default_rng(0).normal(size=(60, 200)) + 0.3 * (labels == "low")[:, None]
    wide[::7] = 0
    variants = {
        "plain": ({}, X, None, Z),
        "weights": ({"m": 0.1, "q": 1, "metric": "manhattan"}, X, weights + 1, Z),
        "frequent row": ({}, X * (np.arange(60) < 35)[:, None], None, Z * (Z[:, :1] > 5)),
        "hub": ({}, wide, None, wide[:17] + 0.5),
        "discrete": ({}, counts, None, counts[:17]),
        "precomputed": ({"metric": "precomputed"}, cdist(X, X), None, cdist(Z, X)),
    }
    for name, (params, train, sample_weight, queries) in variants.items():
        model = skdtm.DTMClassifier(**params).fit(train, labels, sample_weight=sample_weight)
        calls = [(method, queries) for method in ("transform", "predict", "predict_proba")]
        calls += [("label_errors", train, labels), ("label_noise_",), ("mass_",)]
        yield f"classifier, {name}", model, calls
    model = skdtm.OutlierFilter(LogisticRegression(), detector=skdtm.DTMClassifier())
    yield "filter, wrong labels", model.fit(X, labels), [("predict", Z), ("inlier_mask_",)]


def generate_clustering_cases(X, Z, weights):
    variants = {
        "plain": ({}, X, None, Z),
        "weights": ({"n_clusters": 3, "contamination": 0, "metric": "cosine"}, X, weights, Z),
        "precomputed": ({"metric": "precomputed"}, cdist(X, X), None, cdist(Z, X)),
    }
    calls = [("labels_",), ("persistences_",), ("mode_indices_",), ("get_labels", 4)]
    for name, (params, train, sample_weight, queries) in variants.items():
        model = skdtm.DTMClustering(**params).fit(train, sample_weight=sample_weight)
        yield f"clustering, {name}", model, [("predict", queries), *calls]
    with (
        mock.patch.multiple(ivf_index, MAX_EXACT_PAIRS=30**2, **FORCE_IVF_INDEX),
        mock.patch.object(mode_seeking, "_MIN_GRAPH_SIZE", 40),
    ):
        model = skdtm.DTMClustering().fit(X)
    yield "clustering, subsampled", model, [("predict", Z), *calls]


def generate_large_data_cases(rng):
    X = rng.normal(size=(700, 2))
    Z = rng.normal(size=(10, 2))
    model = skdtm.DTMTransformer(0.1, max_samples=100, random_state=0).fit(X)
    yield "transformer, max_samples", model, [("transform", Z)]
    model = skdtm.MeasureCompressor(300, support="rows", random_state=0).fit(X)
    calls = [("predict", Z), ("score", Z), ("support_indices_",), ("weights_",), ("inertia_",)]
    yield "compressor, parts", model, calls

    # High-dimensional uniform noise is isolated, and a slightly shifted row is a near duplicate.
    X_wide = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 24))
    X_wide += 0.3 * rng.normal(size=X_wide.shape)
    X_wide[:4] = rng.uniform(X_wide.min(axis=0), X_wide.max(axis=0), (4, 24))
    queries = np.vstack([X_wide[:8] + 1e-4, rng.uniform(-4, 4, (4, 24))])
    methods = ["transform", "predict", "explain", "barycenters"]
    calls = [(method, queries) for method in methods] + [("noise_scores",)]
    yield "scorer, isolated rows", skdtm.DTMOutlierScorer("local").fit(X_wide), calls


def generate_dirty_table_cases(rng):
    """Yield cases with a dependency, format, typos, sentinel, numeric text and ignored column."""
    towns = "Amiens Bremen Cordoba Dundee Evora Fulda Geneva Haarlem Imola Jena Kosice Lugano"

    def draw_samples(n):
        town_indices = rng.integers(12, size=n)
        table = {
            "postcode": [f"AB-{101 + 7 * i}" for i in town_indices],
            "town": [towns.split()[i] for i in town_indices],
            "age": np.where(np.arange(n) % 40 == 9, -999, rng.integers(18, 90, n)),
            "price": [f"${value:,.2f}" for value in rng.lognormal(7, 0.4, n)],
            "month": rng.integers(1, 13, n),
        }
        table["town"][0] = table["town"][0] + "x"
        table["town"][1] = towns.split()[town_indices[1] - 1]
        table["postcode"][2] = "??"
        table["price"][3] = "ask"
        return table

    reference, current = draw_samples(300), draw_samples(30)
    model = skdtm.TableAuditor(ignore=["month"]).fit(restore_dataframe(reference))
    calls = [(method, current) for method in ("cell_scores", "p_values", "report")]
    yield "auditor, dirty table", model, [*calls, ("skipped_",)]
    model = skdtm.DriftTest(ignore=["month"], n_resamples=39, random_state=0)
    model.fit(restore_dataframe(reference), restore_dataframe(current))
    yield "drift test, ignored column", model, [("column_pvalues_",), ("report",)]

    # A secondary notation, and unique strings among frequent categories.
    table = {
        "views": [f"{value}{'M' if value < 15 else 'K'}" for value in rng.integers(1, 99, 300)],
        "status": [f"{value:x}" for value in rng.integers(1 << 30, size=15)] + ["open"] * 285,
    }
    model = skdtm.TableAuditor().fit(restore_dataframe(table))
    yield "auditor, notations", model, [("cell_scores", table), ("report", table)]


def generate_meta_estimator_cases(X, y, Z, weights):
    X_missing = np.where(X * 1e3 % 1 < 0.1, np.nan, X)
    model = skdtm.OutlierFilter(HDBSCAN(copy=True)).fit(X_missing)
    yield "filter, gaps", model, [("predict", X_missing), ("predict", Z)]
    model = skdtm.OutlierFilter(SVC(kernel="precomputed")).fit(X @ X.T, y)
    yield "filter, kernel", model, [("inlier_mask_",), ("decision_function", Z @ X.T)]
    model = skdtm.OutlierFilter(skdtm.KPDTM(2, 0.2, random_state=0)).fit(X)
    yield "filter, k-PDTM", model, [(name, Z) for name in ("predict", "transform", "score")]
    estimators = {
        "classifier": (LogisticRegression(), y, ["predict", "predict_proba"]),
        "regressor": (Ridge(), X[:, 0], ["predict"]),
        "KMeans": (KMeans(2, random_state=0), None, ["predict", "transform"]),
        "linkage": (AgglomerativeClustering(), None, ["predict"]),
        "transformer": (PCA(2), None, ["transform"]),
    }
    for name, (estimator, targets, methods) in estimators.items():
        model = skdtm.CompressedEstimator(estimator).set_params(compressor__n_clusters=12)
        calls = [(method, Z) for method in methods] + [("points_",), ("weights_",)]
        yield f"compressed, {name}", model.fit(X, targets, weights), calls


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as archive:
        for name, model, calls in generate_cases():
            pickled = pickle.dumps(model)
            steps = [
                (member, args, evaluate_member(model, member, args)) for member, *args in calls
            ]
            archive.writestr(name, pickle.dumps((pickled, steps)))
