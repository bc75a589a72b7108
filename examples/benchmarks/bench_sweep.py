"""Every public method of the core estimators, beside the call that a user would make instead."""

import functools
import timeit
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from _harness import format_cell, print_table
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.cluster import HDBSCAN, KMeans, MiniBatchKMeans
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from skdtm import (
    DTMClustering,
    DTMOutlierScorer,
    DTMSignatureTest,
    DTMTransformer,
    MeasureCompressor,
    OutlierFilter,
)

SIZES = (1000, 10_000, 100_000, 1_000_000)
N_QUERIES = 1000
N_NEIGHBORS = 10
N_CLUSTERS = 8


def make_table(labels, rng):
    """Return clusters in 10 features, each with heavy tails and its own covariance."""
    X = rng.standard_t(5, (len(labels), 10)) * 0.7 ** np.arange(10)
    for label in range(N_CLUSTERS):
        rows = labels == label
        X[rows] = X[rows] @ np.linalg.qr(rng.normal(size=(10, 10)))[0] + rng.normal(0, 3, 10)
    return X


def make_embeddings(labels, rng):
    """Return unit vectors in 128 features, whose variance decays along the axes."""
    X = rng.standard_normal((len(labels), 128), np.float32)
    X += rng.standard_normal((N_CLUSTERS, 128), np.float32)[labels]
    return normalize(X / np.sqrt(np.arange(1, 129, dtype=np.float32)))


def make_documents(labels, rng, n_words=40, n_features=10_000):
    """Return normalized word counts. Each topic shifts half of the words of a Zipf law."""
    words = (n_features ** rng.random((len(labels), n_words))).astype(np.int32)
    words[:, ::2] += labels[:, None] * (n_features // N_CLUSTERS)
    row_starts = np.arange(0, words.size + 1, n_words, dtype=np.int32)
    counts = sparse.csr_array((np.ones(words.size), words.ravel() % n_features, row_starts))
    counts.sum_duplicates()
    return normalize(counts)


INPUTS = {
    "dense, 10": make_table,
    "DataFrame, 10": lambda *args: pd.DataFrame(make_table(*args)).add_prefix("x"),
    "float32, 128": make_embeddings,
    "sparse, 10,000": make_documents,
}


class Dataset(NamedTuple):
    X: object
    y: np.ndarray
    queries: object
    query_labels: np.ndarray


@functools.lru_cache(maxsize=1)
def make_dataset(input_name, n_rows):
    rng = np.random.default_rng(0)
    labels = rng.integers(N_CLUSTERS, size=n_rows + N_QUERIES)
    X = INPUTS[input_name](labels, rng)
    return Dataset(X[:n_rows], labels[:n_rows], X[n_rows:], labels[n_rows:])


# Each `pair_*` function yields (method, skdtm's call, the peer's call). The first pair fits the
# models that the later ones use. A call that recurs is timed once.


def pair_query_methods(model, methods, queries, peer_call):
    for method in methods:
        yield method, functools.partial(getattr(model, method), queries), peer_call


def pair_transformer(data, m=None):
    X, _, queries, _ = data
    model = DTMTransformer(m or N_NEIGHBORS / X.shape[0])
    peer = NearestNeighbors(n_neighbors=round(model.m * X.shape[0]))
    points = X if sparse.issparse(X) else np.asarray(X)

    def average_neighbors():
        return peer.kneighbors_graph(queries) @ points / peer.n_neighbors

    # Either library may defer building its index to the first query.
    yield (
        "fit, transform",
        lambda: model.fit(X).transform(queries),
        lambda: peer.fit(X).kneighbors(queries),
    )
    yield "transform", lambda: model.transform(queries), lambda: peer.kneighbors(queries)
    yield "transform, 1 row", *bind_first_row(queries, model.transform, peer.kneighbors)
    yield from pair_query_methods(model, ("barycenters", "gradient"), queries, average_neighbors)
    yield (
        "fit_transform",
        lambda: clone(model).fit_transform(X),
        lambda: (
            [peer.fit(X).kneighbors(X[i : i + 4096])[0].mean(1) for i in range(0, X.shape[0], 4096)]
            if m
            else peer.fit(X).kneighbors(X)
        ),
    )


def bind_first_row(queries, *functions):
    return [functools.partial(function, queries[:1]) for function in functions]


def pair_scorer(data, m="auto"):
    X, _, queries, _ = data
    model = DTMOutlierScorer(m, random_state=0)
    peer = IsolationForest(random_state=0) if m == "auto" else LocalOutlierFactor(novelty=True)

    def fit_peer():
        """`fit` scores the training samples, as LocalOutlierFactor's does."""
        return peer.fit_predict(X) if m == "auto" else peer.fit(X)

    def score_with_peer():
        return peer.score_samples(queries)

    yield "fit", lambda: model.fit(X), fit_peer
    yield "predict, 1 row", *bind_first_row(queries, model.predict, peer.predict)
    methods = ["predict", "decision_function", "score_samples", "transform", "p_values"]
    methods += ["score", "explain", "barycenters"]
    yield from pair_query_methods(model, methods, queries, score_with_peer)
    yield "noise_scores", lambda: model.noise_scores(), score_with_peer
    yield "fit_predict", lambda: clone(model).fit_predict(X), fit_peer
    yield "fit_transform", lambda: clone(model).fit_transform(X), fit_peer


def pair_signature_test(data):
    samples = data.X[::2], data.X[1::2]
    model = DTMSignatureTest(random_state=0)
    distances = []

    def compare_knn_distances():
        searches = [NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(sample) for sample in samples]
        distances[:] = [search.kneighbors()[0].mean(axis=1) for search in searches]
        return stats.permutation_test(
            distances, stats.wasserstein_distance, n_resamples=model.n_resamples, batch=10
        )

    def bootstrap_knn_distances():
        options = {"n_resamples": model.n_resamples, "batch": 10, "method": "basic"}
        return stats.bootstrap(distances, stats.wasserstein_distance, **options)

    yield "fit", lambda: model.fit(*samples), compare_knn_distances
    yield "confidence_interval", model.confidence_interval, bootstrap_knn_distances


def pair_compressor(data):
    X, _, queries, _ = data
    model = MeasureCompressor(N_CLUSTERS, random_state=0)
    peer = KMeans(N_CLUSTERS, random_state=0)

    def fit_batches(estimator):
        batch_size = X.shape[0] // 10
        for start in range(0, X.shape[0], batch_size):
            estimator.partial_fit(X[start : start + batch_size])

    yield "fit", lambda: model.fit(X), lambda: peer.fit(X)
    yield "predict, 1 row", *bind_first_row(queries, model.predict, peer.predict)
    for method in ("predict", "transform", "score", "fit_predict", "fit_transform"):
        yield method, *(functools.partial(getattr(e, method), X) for e in (model, peer))
    yield (
        "partial_fit, 10 batches",
        lambda: fit_batches(clone(model)),
        lambda: fit_batches(MiniBatchKMeans(N_CLUSTERS, random_state=0)),
    )
    if X.shape[1] == 10:
        dist = stats.multivariate_normal(np.zeros(10), seed=0)
        yield (
            "fit_distribution",
            lambda: clone(model).fit_distribution(dist),
            lambda: clone(peer).fit(dist.rvs(X.shape[0])),
        )


def pair_clustering(data):
    X, _, queries, _ = data
    model = DTMClustering()
    peer = KNeighborsClassifier(1)  # HDBSCAN has no `predict`

    def fit_peer():
        return peer.fit(X, HDBSCAN(copy=True).fit_predict(X))

    yield "fit", lambda: model.fit(X), fit_peer
    yield "predict", lambda: model.predict(queries), lambda: peer.predict(queries)
    yield "predict, 1 row", *bind_first_row(queries, model.predict, peer.predict)
    yield "fit_predict", lambda: clone(model).fit_predict(X), fit_peer


def pair_filter(data, estimator, methods):
    """The peer drops what IsolationForest flags, and then fits the same `estimator`."""
    X, y, queries, query_labels = data
    model = OutlierFilter(clone(estimator))
    detector = IsolationForest(random_state=0)
    peer = clone(estimator)

    def fit_peer():
        is_kept = detector.fit_predict(X) == 1
        is_kept[:100] = True  # on some inputs IsolationForest flags a whole class
        return peer.fit(X[is_kept], y[is_kept])

    def call_peer(method, *arguments):
        if isinstance(peer, KMeans) and method == "predict":
            detector.predict(queries)  # the filter labels outliers -1
        return getattr(peer, method)(*arguments)

    yield "fit", lambda: model.fit(X, y), fit_peer
    for method in methods:
        if method.startswith("fit"):
            yield method, functools.partial(getattr(clone(model), method), X, y), fit_peer
            continue
        if method == "score_samples" and sparse.issparse(X):  # PCA rejects it
            continue
        arguments = (queries, query_labels) if method == "score" else (queries,)
        if method == "inverse_transform":
            arguments = (np.zeros((N_QUERIES, estimator.n_components)),)
        yield (
            method,
            functools.partial(getattr(model, method), *arguments),
            functools.partial(call_peer, method, *arguments),
        )


COMPARISONS = {
    "DTMTransformer with 10 neighbors, over NearestNeighbors": pair_transformer,
    "DTMTransformer, over NearestNeighbors": functools.partial(pair_transformer, m=0.05),
    "DTMOutlierScorer, over IsolationForest": pair_scorer,
    'DTMOutlierScorer("local"), over LocalOutlierFactor': functools.partial(pair_scorer, m="local"),
    "DTMSignatureTest, over SciPy's resampling of k-NN distances": pair_signature_test,
    "MeasureCompressor, over KMeans": pair_compressor,
    "DTMClustering, over HDBSCAN": pair_clustering,
    "OutlierFilter(KMeans), over IsolationForest and KMeans": functools.partial(
        pair_filter,
        estimator=KMeans(N_CLUSTERS, random_state=0),
        methods=["predict", "transform", "score", "fit_predict"],
    ),
    "OutlierFilter(LogisticRegression), over IsolationForest and the same": functools.partial(
        pair_filter,
        estimator=LogisticRegression(),
        methods=["predict", "predict_proba", "predict_log_proba", "decision_function", "score"],
    ),
    "OutlierFilter(BernoulliNB), over IsolationForest and the same": functools.partial(
        pair_filter, estimator=BernoulliNB(), methods=["predict_joint_log_proba"]
    ),
    "OutlierFilter(PCA), over IsolationForest and PCA": functools.partial(
        pair_filter,
        estimator=PCA(2, random_state=0),
        methods=["transform", "inverse_transform", "score_samples", "fit_transform"],
    ),
}


def time_warm_call(call):
    """Return the minimum seconds of `call`. A long call is not repeated."""
    times = [timeit.timeit(call, number=1)]
    while len(times) < 5 and sum(times) < (3 if len(times) == 1 else 0.05):
        times.append(timeit.timeit(call, number=1))
    return min(times)


def is_too_slow(history, timeout):
    """Return whether the next size would exceed `timeout`, given the seconds at smaller sizes."""
    if not history:
        return False
    growth = history[-1] / history[-2] if len(history) > 1 else 10
    return np.isnan(history[-1]) or history[-1] * np.clip(growth, 3, 100) > timeout


def time_methods(pair_methods, input_name, sizes, timeout):
    """Return {method: (skdtm's seconds by size, the peer's)}, with NaN for a skipped call."""
    histories = {}
    for n_rows in sizes:
        seconds_by_call = {}
        is_unfitted = [False, False]
        for position, (method, *calls) in enumerate(pair_methods(make_dataset(input_name, n_rows))):
            for side, history in enumerate(histories.setdefault(method, ([], []))):
                call = calls[side]
                if is_unfitted[side] or is_too_slow(history, timeout):
                    is_unfitted[side] |= position == 0
                    seconds_by_call.setdefault(call, np.nan)
                if call not in seconds_by_call:
                    seconds_by_call[call] = time_warm_call(call)
                history.append(seconds_by_call[call])
    return histories


def format_timing(seconds, peer_seconds):
    if np.isnan(seconds):
        return "-"
    ratio = "-" if np.isnan(peer_seconds) else format_cell(seconds / peer_seconds)
    return f"{ratio} ({format_cell(1000 * seconds)} ms)"


def generate_rows(pair_methods, sizes, timeout):
    for input_name in INPUTS:
        for method, history in time_methods(pair_methods, input_name, sizes, timeout).items():
            yield f"`{method}`", input_name, *map(format_timing, *history, strict=True)


def run_sweep(max_rows, timeout):
    """Print a table per comparison. Skip calls that are projected to exceed `timeout` seconds."""
    sizes = [n_rows for n_rows in SIZES if n_rows <= max_rows]
    header = ["Method", "Input, features", *(f"{n_rows:,} rows" for n_rows in sizes)]
    for title, pair_methods in COMPARISONS.items():
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names, but Local")
            print_table(title, header, generate_rows(pair_methods, sizes, timeout))


def bench_sweep(data_directory):
    run_sweep(max_rows=10_000, timeout=5)


def bench_sweep_large(data_directory):
    run_sweep(max_rows=1_000_000, timeout=120)
