"""Speed of the DTM against GUDHI, pykdtree and faiss, and its error under subsampling."""

import itertools
import os
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
from _harness import (
    load_datasets,
    load_fashion_mnist,
    load_rdataset,
    print_table,
    profile_in_subprocess,
    time_call,
    time_interleaved,
)
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize, scale

from skdtm import DTMOutlierScorer, DTMTransformer
from skdtm._search import index

GUDHI_BACKENDS = {
    "ckdtree": {"implementation": "ckdtree"},
    "brute": {"implementation": "sklearn", "algorithm": "brute"},
}
N_QUERIES, N_NEIGHBORS = 2048, 10  # in the comparison with faiss


def make_points(kind, n, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    if kind == "Clustered":
        return X + rng.uniform(-20, 20, (12, d))[rng.integers(12, size=n)]
    if kind == "Heavy tails":
        return X / np.sqrt(rng.chisquare(3, (n, 1)) / 3)
    return X[rng.integers(n // 10, size=n)] if kind == "Duplicates" else X


def time_gudhi(X, k, expected):
    """Time GUDHI's fastest backend that matches `expected` to 1e-9.

    Return the seconds, and whether they are extrapolated from a subset of the queries.
    """
    from gudhi.point_cloud.dtm import DistanceToMeasure

    order, timings = np.random.default_rng(0).permutation(len(X)), []
    for backend_params in GUDHI_BACKENDS.values():
        fit_seconds, gudhi_model = time_call(DistanceToMeasure(k, **backend_params).fit, X)
        indices = order[: int(np.clip(2e8 // X.size, 32, 256))]
        seconds, actual = time_call(gudhi_model.transform, X[indices])
        if np.allclose(actual, expected[indices], rtol=1e-9, atol=0):
            timings.append((seconds / len(indices), fit_seconds, gudhi_model))
    seconds_per_query, fit_seconds, gudhi_model = min(timings, key=lambda timing: timing[0])
    uses_all_queries = seconds_per_query * len(X) < 6
    queries = X if uses_all_queries else X[order[: int(2 / seconds_per_query)]]
    query_seconds = time_call(gudhi_model.transform, queries)[0]
    return fit_seconds + query_seconds * len(X) / len(queries), not uses_all_queries


def compare_with_gudhi(name, X, k):
    seconds, values = time_call(DTMTransformer(k / len(X)).fit_transform, X)
    if seconds < 8:
        seconds = min(
            seconds,
            *time_interleaved(lambda: DTMTransformer(k / len(X)).fit_transform(X), timeout=2),
        )
    gudhi_seconds, is_extrapolated = time_gudhi(X, k, values[:, 0])
    shape = f"{len(X):,} x {X.shape[1]}"
    return (
        name,
        shape,
        k,
        seconds,
        f"{gudhi_seconds:,.1f}{'*' * is_extrapolated}",
        f"{gudhi_seconds / seconds:.1f}x",
    )


def compile_kernels():
    for d in (2, 20):
        DTMTransformer().fit_transform(make_points("Gaussian", 15_000, d))
    DTMTransformer(1e-4).fit_transform(make_points("Gaussian", 100_000, 2))
    DTMTransformer(1e-3).fit_transform(make_points("Gaussian", 15_000, 20))


def bench_dtm_vs_gudhi(data_directory):
    compile_kernels()

    def generate_rows():
        for n, d in ((100_000, 2), (100_000, 3), (20_000, 20), (20_000, 100), (10_000, 784)):
            yield compare_with_gudhi("Gaussian", make_points("Gaussian", n, d), n // 20)
        yield compare_with_gudhi("Clustered", make_points("Clustered", 20_000, 20), 1000)
        for name in ("outliers/shuttle", "shapes/human") if data_directory else ():
            X = np.load(data_directory / f"{name}.npz")["X"].astype(float)
            yield compare_with_gudhi(name.split("/")[1], X, len(X) // 20)

    header = ["Data", "Shape", "k", "skdtm, s", "GUDHI, s", "Speed-up"]
    print_table("Fit and transform beside GUDHI (* extrapolated)", header, generate_rows())


def bench_dtm_small_k(data_directory):
    from gudhi.point_cloud.dtm import DistanceToMeasure
    from pykdtree.kdtree import KDTree

    def compute_row(kind, n, d):
        X = make_points(kind, n, d)
        skdtm_seconds, *other_seconds = time_interleaved(
            lambda: DTMTransformer(10 / n).fit_transform(X),
            lambda: DistanceToMeasure(10, implementation="ckdtree").fit_transform(X),
            lambda: KDTree(X).query(X, 10, sqr_dists=True)[0].mean(axis=1) ** 0.5,
            lambda: DTMOutlierScorer("local").fit_predict(X),
            timeout=20 * n / 10**6,
        )
        return (
            kind,
            f"{n:,} x {d}",
            skdtm_seconds,
            *(f"{seconds / skdtm_seconds:.1f}x" for seconds in other_seconds),
        )

    compile_kernels()
    cases = [("Gaussian", 10**6, 3), ("Heavy tails", 200_000, 2), ("Clustered", 50_000, 6)]
    print_table(
        "Ten neighbours: seconds, and other times over that",
        ["Data", "Shape", "skdtm, s", "GUDHI", "pykdtree", "The filter's detector"],
        itertools.starmap(compute_row, [*cases, ("Gaussian", 10_000, 3)]),
    )


def transform_with_algorithm(algorithm, model, X):
    estimate_costs = index.estimate_algorithm_costs
    with mock.patch.object(
        index,
        "estimate_algorithm_costs",
        lambda *args: {algorithm: min(estimate_costs(*args).values())},
    ):
        return model.transform(X)


def compute_slowdown(kind, n, d, m):
    """Return the time of the automatically selected algorithm divided by that of the fastest."""
    X = make_points(kind, n, d)
    model = DTMTransformer(m).fit(X)
    algorithms = ["brute_force_jit"]
    if d <= 32:
        algorithms.append("query_tree")
    if m * n <= 200 and d <= 16:  # beyond these limits, an algorithm takes minutes
        algorithms.append("kd_tree")
    if m * n <= 1000:
        algorithms.append("tiled")
    runs = [
        lambda algorithm=algorithm: transform_with_algorithm(algorithm, model, X)
        for algorithm in algorithms
    ]
    model.transform(X)
    auto_seconds, *forced_seconds = time_interleaved(lambda: model.transform(X), *runs, timeout=2)
    return auto_seconds / min(forced_seconds)


def bench_search_algorithms(data_directory):
    def compute_row(kind, n):
        cases = list(itertools.product((1, 2, 3, 6, 16, 64, 256), (0.0005, 0.005, 0.05, 0.3)))
        ratios = [compute_slowdown(kind, n, d, m) for d, m in cases]
        d, m = cases[np.argmax(ratios)]
        return kind, n, f"{np.median(ratios):.2f}x", f"{max(ratios):.2f}x (d = {d}, m = {m})"

    compile_kernels()
    print_table(
        "The automatic path over the best one, d from 1 to 256 and m from 0.0005 to 0.3",
        ["Data", "Rows", "Median", "Worst"],
        itertools.starmap(compute_row, [("Gaussian", 20_000), ("Clustered", 20_000)]),
    )


def bench_dtm_options(data_directory):
    variants = {
        "Lognormal weights, sigma 2": {},
        "m = 0.01, 0.02, 0.03, 0.04, 0.05": {"m": [0.01, 0.02, 0.03, 0.04, 0.05]},
        "q = 1": {"q": 1},
        "Cosine": {"metric": "cosine"},
        "Manhattan": {"metric": "manhattan"},
    }

    def compute_column(n, d):
        X, weights = make_points("Gaussian", n, d), np.random.default_rng(1).lognormal(0, 2, n)

        def make_task(params, weights=None):
            return lambda: DTMTransformer(**params).fit(X, sample_weight=weights).transform(X)

        tasks = [make_task({}, weights)]
        tasks += [make_task(params) for params in variants.values() if params]
        baseline_seconds, *variant_seconds = time_interleaved(make_task({}), *tasks, timeout=20)
        return [f"{seconds / baseline_seconds:.1f}x" for seconds in variant_seconds]

    print_table(
        "Time with an option, over the time without",
        ["Option", "100,000 x 2", "20,000 x 20"],
        zip(variants, compute_column(100_000, 2), compute_column(20_000, 20), strict=True),
    )


def bench_binary_metrics(data_directory):
    def compute_row(metric, density, n=4000):
        X = np.random.default_rng(0).random((n, 1024)) < density
        X_sparse = sparse.csr_array(X)
        model = DTMTransformer(N_NEIGHBORS / n, metric=metric)
        peer = NearestNeighbors(n_neighbors=N_NEIGHBORS, metric=metric)
        dense_seconds, sparse_seconds, peer_seconds = time_interleaved(
            lambda: model.fit_transform(X),
            lambda: model.fit_transform(X_sparse),
            lambda: peer.fit(X).kneighbors(X),
        )
        ratios = dense_seconds / peer_seconds, sparse_seconds / peer_seconds
        return metric, f"{density:.0%}", dense_seconds, *ratios

    cases = itertools.product(("jaccard", "hamming", "dice"), (0.01, 0.05, 0.5))
    print_table(
        "Ten neighbors in 4,000 x 1,024 bits, and the time over `NearestNeighbors`'",
        ["Metric", "Set bits", "Seconds", "Dense", "Sparse"],
        itertools.starmap(compute_row, cases),
    )


def bench_startup_time(data_directory):
    def time_statement(setup, statement, n_repeats=3, **environment):
        timing = ["start = time.perf_counter()", statement, "print(time.perf_counter() - start)"]
        program = "\n".join(["import time", setup, *timing])
        command, env = [sys.executable, "-c", program], os.environ | environment
        return min(
            float(subprocess.check_output(command, env=env).split()[-1]) for _ in range(n_repeats)
        )

    setup = "import numpy, skdtm; X = numpy.random.default_rng(0).normal(size=(100_000, 2))"
    call = "skdtm.DTMTransformer().fit_transform(X)"
    with tempfile.TemporaryDirectory() as cache_directory:
        small_seconds = time_statement(
            setup, "skdtm.DTMOutlierScorer().fit(X[:5000])", 1, NUMBA_CACHE_DIR=cache_directory
        )
        cold_seconds, warm_seconds = (
            time_statement(setup, call, n, NUMBA_CACHE_DIR=cache_directory) for n in (1, 3)
        )
    print_table(
        "Starting up",
        ["Work", "Seconds"],
        [
            [
                "import skdtm, beyond scikit-learn's modules",
                time_statement("import sklearn.cluster, sklearn.metrics", "import skdtm"),
            ],
            ["The default scorer on 5,000 x 2, with an empty cache", small_seconds],
            ["The first large call on a machine, 100,000 x 2", cold_seconds],
            ["The same in a later process", warm_seconds],
        ],
    )


def generate_embeddings(data_directory):
    """Yield (name, X) for each float32 dataset."""
    images = load_fashion_mnist()
    if images is not None:
        yield "Fashion-MNIST", images[0].astype(np.float32)
    if data_directory:
        features = np.load(data_directory / "images" / "cifar10.npz")["X"]
        yield "CIFAR-10's features", features
        yield "The same plus 300", features + np.float32(300)
        for path in sorted(data_directory.glob("texts/*.npz")):
            yield "Sentence embeddings", np.load(path)["X"]
    for n_features in (128, 384, 768):
        yield "Gaussian", np.random.default_rng(0).standard_normal((52_048, n_features), np.float32)


def build_faiss_index(X):
    import faiss

    flat_index = faiss.IndexFlatL2(X.shape[1])
    flat_index.add(X)
    return flat_index


def compute_faiss_dtm(flat_index, queries):
    return np.sqrt(flat_index.search(queries, N_NEIGHBORS)[0].mean(axis=1))


def compare_with_faiss(name, X):
    queries, X = X[:N_QUERIES], X[N_QUERIES:]
    model = DTMTransformer(N_NEIGHBORS / len(X))
    setup_seconds, _ = time_call(lambda: model.fit(X).transform(queries[:1]))
    cosine_model = DTMTransformer(N_NEIGHBORS / len(X), metric="cosine").fit(X)
    cosine_model.transform(queries[:1])
    flat_index, normalized_index = build_faiss_index(X), build_faiss_index(normalize(X))
    skdtm_seconds, faiss_seconds, skdtm_cosine_seconds, faiss_cosine_seconds = time_interleaved(
        lambda: model.transform(queries),
        lambda: compute_faiss_dtm(flat_index, queries),
        lambda: cosine_model.transform(queries),
        lambda: compute_faiss_dtm(normalized_index, normalize(queries)),
        timeout=12,
    )
    error = np.abs(
        compute_faiss_dtm(flat_index, queries) / model.transform(queries)[:, 0] - 1
    ).max()
    speedups = (
        f"{faiss_seconds / skdtm_seconds:.2f}x",
        f"{faiss_cosine_seconds / skdtm_cosine_seconds:.2f}x",
    )
    return (
        name,
        f"{len(X):,} x {X.shape[1]}",
        skdtm_seconds,
        faiss_seconds,
        *speedups,
        setup_seconds,
        f"{error:.0e}",
    )


def prepare_fashion_mnist_task(library):
    X = load_fashion_mnist()[0].astype(np.float32)
    if library == "faiss":
        build_faiss_index(X[:1])
        return lambda: compute_faiss_dtm(build_faiss_index(X), X)
    DTMTransformer(N_NEIGHBORS / 8000).fit_transform(X[:8000])
    return lambda: DTMTransformer(N_NEIGHBORS / len(X)).fit_transform(X)


def bench_dtm_vs_faiss(data_directory):
    X_warmup = np.random.default_rng(0).normal(size=(8000, 200))
    build_faiss_index(
        X_warmup.astype(np.float32)
    )  # threadpoolctl can limit faiss only once it is loaded
    DTMTransformer(N_NEIGHBORS / 8000).fit_transform(X_warmup)
    header = ["Data", "Shape", "skdtm, s", "faiss, s", "Speed-up", "By cosine"]
    print_table(
        "Ten neighbors of 2,048 new samples, beside `faiss.IndexFlatL2`",
        [*header, "Preparing, s", "faiss's error"],
        (compare_with_faiss(name, X) for name, X in generate_embeddings(data_directory)),
    )
    if load_fashion_mnist() is None:
        return
    rows = []
    for library in ("skdtm", "faiss"):
        seconds, _, extra_peak_mb = profile_in_subprocess(prepare_fashion_mnist_task, library)
        rows.append((library, seconds, extra_peak_mb))
    print_table(
        "Fit and transform all of Fashion-MNIST, which is 188 MB",
        ["Library", "Seconds", "Peak MB beyond the data"],
        rows,
    )


def bench_fit_transform_vs_faiss(data_directory):
    def compute_row(name, X):
        X = X[:20_000]
        flat_index = build_faiss_index(X)
        seconds, faiss_seconds = time_interleaved(
            lambda: DTMTransformer(N_NEIGHBORS / len(X)).fit_transform(X),
            lambda: compute_faiss_dtm(flat_index, X),
            timeout=12,
        )
        return name, f"{len(X):,} x {X.shape[1]}", seconds, seconds / faiss_seconds

    compile_kernels()
    print_table(
        "`fit_transform` with ten neighbors",
        ["Data", "Shape", "Seconds", "Over faiss's"],
        itertools.starmap(compute_row, generate_embeddings(data_directory)),
    )


def generate_large_datasets(data_directory):
    yield (
        "20 distant clusters",
        make_blobs(20_000, 8, centers=20, center_box=(-200, 200), random_state=0)[0],
    )
    rng = np.random.default_rng(0)
    for n_features in (2, 8):
        yield "Gaussian", rng.normal(size=(100_000, n_features))
    for name in (
        "ggplot2/diamonds",
        "nycflights13/flights",
        "AER/CPS1988",
        "openintro/loans_full_schema",
    ):
        frame = load_rdataset(name, 100_000, rng).select_dtypes("number")
        frame = frame.loc[:, frame.notna().mean() > 0.9].dropna()
        yield name.partition("/")[2], scale(frame.to_numpy(float))
    for name, (X, _) in load_datasets(data_directory, "outliers").items():
        if len(X) > 10_000:
            yield name, scale(X)
    for name, X in generate_embeddings(data_directory):
        if name == "Fashion-MNIST":
            yield "Fashion-MNIST after PCA", PCA(50, random_state=0).fit_transform(X)
        if name in ("CIFAR-10's features", "Sentence embeddings"):
            yield name, X


def compute_subsampling_errors(name, X):
    rng = np.random.default_rng(0)
    queries = rng.choice(X, 1000)
    exact = DTMTransformer().fit(X).transform(queries)
    queries, exact = queries[exact[:, 0] > 0], exact[exact[:, 0] > 0]
    skdtm_errors, uniform_errors = [], []
    for seed in range(8):
        subsampled_model = DTMTransformer(max_samples=4096, random_state=seed).fit(X)
        skdtm_errors.append(np.abs(subsampled_model.transform(queries) / exact - 1))
        uniform_model = DTMTransformer().fit(rng.choice(X, 4096, replace=False))
        uniform_errors.append(np.abs(uniform_model.transform(queries) / exact - 1))
    cells = [
        f"{np.median(errors):.2%} ({np.quantile(errors, 0.99):.1%})"
        for errors in (skdtm_errors, uniform_errors)
    ]
    return (
        name,
        f"{len(X):,} x {X.shape[1]}",
        *cells,
        np.median(skdtm_errors) / np.median(uniform_errors),
    )


def bench_dtm_subsampling(data_directory):
    print_table(
        "Error of the DTM at m = 0.05 from 4,096 samples: median (99th percentile)",
        ["Data", "Shape", "`max_samples`", "Random samples", "Ratio of the medians"],
        (
            compute_subsampling_errors(name, X)
            for name, X in generate_large_datasets(data_directory)
        ),
    )
