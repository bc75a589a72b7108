"""Quality and cost of compression, against kernel thinning, twinning, k-means and sampling."""

import tracemalloc
from functools import partial

import numpy as np
from _harness import (
    draw_seed,
    load_fashion_mnist,
    load_rdataset,
    map_seeds,
    print_table,
    profile_in_subprocess,
    time_call,
    time_interleaved,
)
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal, norm
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

from skdtm import MeasureCompressor, MeasureFamilyCompressor, energy_distance
from skdtm._utils.arrays import compute_bounding_box


def load_scaled_datasets(data_directory):
    rng = np.random.default_rng(0)
    datasets = {f"Gaussian {d}-D": rng.normal(size=(16384, d)) for d in (2, 10)}
    for name, n in (("pendigits", 4096), ("magic", 16384)) if data_directory else ():
        datasets[name] = rng.permutation(np.load(data_directory / f"outliers/{name}.npz")["X"])[:n]
    return {name: StandardScaler().fit_transform(X) for name, X in datasets.items()}


def compress_with_skdtm(X, k, seed, **params):
    compressor = MeasureCompressor(k, random_state=seed, **params).fit(X)
    return compressor.cluster_centers_, compressor.weights_


def compress_with_kernel_thinning(X, k, seed):
    from goodpoints.compress import compresspp_kt

    indices = compresspp_kt(X, b"gaussian", k_params=np.array([2.0 * X.shape[1]]), g=4, seed=seed)
    return X[indices], None


def compress_with_twinning(X, k, seed):
    from twinning import twin

    return X[twin(np.ascontiguousarray(X), len(X) // k, u1=seed)], None


def compress_with_kmeans(X, k, seed):
    model = KMeans(k, random_state=seed).fit(X)
    return model.cluster_centers_, np.bincount(model.labels_, minlength=k) / len(X)


def make_skdtm_method(**params):
    return lambda X, k, seed: compress_with_skdtm(X, k, seed, **params)


METHODS = {
    "skdtm": compress_with_skdtm,
    "skdtm, uniform": make_skdtm_method(weights="uniform"),
    "skdtm, rows": make_skdtm_method(support="rows"),
    "skdtm, rows, uniform": make_skdtm_method(support="rows", weights="uniform"),
    "skdtm, adam": make_skdtm_method(solver="adam"),
    "Kernel thinning": compress_with_kernel_thinning,
    "twinning": compress_with_twinning,
    "Random samples": lambda X, k, seed: (np.random.default_rng(seed).permutation(X)[:k], None),
    "KMeans with counts": compress_with_kmeans,
}


def evaluate_method(method, X, k=None, **kernel):
    """Return the mean D^2 and the minimum time in seconds over three seeds."""
    runs = [time_call(method, X, k or round(len(X) ** 0.5), seed) for seed in range(3)]
    squared_distances = [
        energy_distance(X, C, None, w, squared=True, n_jobs=-1, **kernel) for _, (C, w) in runs
    ]
    return np.mean(squared_distances), min(seconds for seconds, _ in runs)


def bench_compression_quality(data_directory):
    datasets = load_scaled_datasets(data_directory)
    compress_with_skdtm(datasets["Gaussian 2-D"], 128, 0, support="rows")  # compile
    all_results = np.array(
        [[evaluate_method(method, X) for X in datasets.values()] for method in METHODS.values()]
    )

    def compute_row(name, results):
        baseline_errors = all_results[5 : 8 if "rows" in name else 9, :, 0]
        ratio = np.exp(np.log(results[:, 0] / baseline_errors.min(axis=0)).mean())
        time_ratios = results[:, 1] / all_results[5, :, 1]
        summary = [f"{ratio:.3f}", f"{time_ratios.min():.2f}-{time_ratios.max():.2f}"]
        cells = [f"{d:.3g} ({s:.2f})" for d, s in results]
        return name, *cells, *(summary if "skdtm" in name else ["", ""])

    header = ["Method", *datasets, "D² over the best peer's", "Time over kernel thinning's"]
    print_table(
        "D² (seconds) with K = √n", header, map(compute_row, METHODS, all_results, strict=False)
    )


def compress_with_faiss(X, k, seed):
    import faiss

    X_float32 = np.ascontiguousarray(X, dtype=np.float32)
    model = faiss.Kmeans(X.shape[1], k, seed=seed, min_points_per_centroid=1)
    model.train(X_float32)
    counts = np.bincount(model.assign(X_float32)[1], minlength=k)
    return model.centroids.astype(float), counts / len(X)


def compute_squared_distance(X, compression):
    """Return D^2 as in `MeasureCompressor.score`, for the (points, weights) of any method."""
    points, weights = compression
    return -MeasureCompressor(len(points)).fit(points, sample_weight=weights).score(X)


def load_flights(n_samples):
    columns = "month day dep_time dep_delay arr_time arr_delay flight air_time distance minute"
    frame = load_rdataset("nycflights13/flights", 2 * n_samples, np.random.default_rng(0))
    return StandardScaler().fit_transform(frame[columns.split()].dropna()[:n_samples])


def bench_compression_vs_kmeans(data_directory):
    datasets = {
        name: X
        for name, X in load_scaled_datasets(data_directory).items()
        if X.shape == (16384, 10)
    }
    compress_with_skdtm(datasets["Gaussian 10-D"], 512, 0, support="rows")  # compile
    X_large = make_gaussian_data(1_000_000)
    cases = [(name, X, k, "free") for k in (256, 1000) for name, X in datasets.items()]
    cases.append(("Gaussian 10-D", X_large, 256, "free"))
    for name, X in (("flights", load_flights(40_000)), ("Gaussian 10-D", X_large[:40_000])):
        cases += [(name, X, 4000, "free"), (name, X, 4000, "rows")]

    def compute_row(name, X, k, support):
        seconds, squared_distances = [], []
        for method in (
            make_skdtm_method(support=support),
            compress_with_kmeans,
            compress_with_faiss,
        ):
            runs = [time_call(method, X, k, seed) for seed in range(5 if len(X) < 20_000 else 1)]
            seconds.append(float(np.mean([elapsed for elapsed, _ in runs])))
            squared_distances.append(compute_squared_distance(X, runs[0][1]))
        times = seconds[0], seconds[0] / seconds[1], seconds[0] / seconds[2]
        errors = (
            squared_distances[0],
            squared_distances[1] / squared_distances[0],
            squared_distances[2] / squared_distances[0],
        )
        return f"{name}, {len(X):,} rows", f"{k:,} {support}", *times, *errors

    header = ["Data", "K", "Seconds", "Over KMeans'", "Over faiss'", "D²", "KMeans', over it"]
    print_table(
        "Beside KMeans", [*header, "faiss', over it"], (compute_row(*case) for case in cases)
    )


def make_tfidf(n_documents, n_words=30_000, n_topics=20):
    """Return the TF-IDF matrix of documents from a topic model with Zipfian word frequencies."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, n_words + 1)
    frequencies /= frequencies.sum()
    lengths = 5 + rng.lognormal(5, 0.6, n_documents).astype(int)
    topic_counts = rng.multinomial(lengths, rng.dirichlet(np.full(n_topics, 0.1), n_documents))
    counts = sparse.csr_array((n_documents, n_words))
    for document_counts in topic_counts.T:
        documents = np.arange(n_documents).repeat(document_counts)
        probabilities = (frequencies + rng.permutation(frequencies)) / 2
        words = rng.choice(n_words, len(documents), p=probabilities)
        counts += sparse.csr_array((np.ones(len(words)), (documents, words)), counts.shape)
    counts.indices, counts.indptr = sparse.safely_cast_index_arrays(counts)  # KMeans needs int32
    return TfidfTransformer().fit_transform(counts)


def load_images():
    return load_fashion_mnist()[0][:30_000] / 255


def measure_peak_bytes(function, *args):
    tracemalloc.start()
    function(*args)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def bench_compression_small_k(data_directory):
    images, flights = load_images(), load_flights(100_000)
    cases = [
        ("Fashion-MNIST", images, 10, 3),
        ("Fashion-MNIST", images, 100, 1),
        ("TF-IDF", make_tfidf(8000), 20, 3),
        ("flights", flights, 8, 10),
        ("flights", flights[:3000], 8, 20),
    ]

    def compute_row(name, X, k, n_seeds):
        seconds = np.zeros(2)
        for seed in range(n_seeds):
            models = MeasureCompressor(k, random_state=seed), KMeans(k, random_state=seed)
            seconds += [time_call(model.fit, X)[0] / n_seeds for model in models]
        predict_seconds = time_interleaved(*(partial(model.predict, X) for model in models))
        models[1].set_params(max_iter=2)  # its peak memory does not depend on the iterations
        peak_bytes = [measure_peak_bytes(model.fit, X) for model in models]
        ratios = [float(ours / peer) for ours, peer in (seconds, predict_seconds, peak_bytes)]
        return f"{name}, {X.shape[0]:,} x {X.shape[1]:,}", k, float(seconds[0]), *ratios

    header = ["Data", "K", "Seconds", "Over KMeans'", "`predict`, over KMeans'"]
    print_table(
        "Few points", [*header, "Peak memory, over KMeans'"], (compute_row(*case) for case in cases)
    )


def bench_compression_range_cost(data_directory):
    cases = [
        ("Fashion-MNIST", load_images()[:5000], 10),
        ("Fashion-MNIST", load_images()[:5000], 100),
        ("digits", load_digits().data, 50),
        ("Proportions", np.random.default_rng(0).dirichlet(np.full(12, 0.3), 3000), 50),
        ("flights", load_flights(3000), 8),
        ("TF-IDF", make_tfidf(4000), 20),
    ]

    def compute_row(name, X, k):
        constrained, unconstrained = (MeasureCompressor(k, random_state=0) for _ in range(2))
        unconstrained._constrains_centers = False
        baseline = unconstrained.fit(X).score(X)
        unconstrained.cluster_centers_ = unconstrained.cluster_centers_.clip(
            *compute_bounding_box(X)
        )
        ratios = [
            f"{model.score(X) / baseline:.3f}" for model in (constrained.fit(X), unconstrained)
        ]
        return f"{name}, {X.shape[0]:,} rows", k, *ratios

    header = ["Data", "K", "Constrained", "Clipped afterwards"]
    print_table("D² over that of unconstrained points", header, (compute_row(*c) for c in cases))


def bench_compression_threads(data_directory):
    def compute_row(name, X):
        models = [MeasureCompressor(100, n_jobs=n_jobs, random_state=0) for n_jobs in (1, 2)]
        seconds = time_interleaved(*(partial(model.fit, X) for model in models), timeout=12)
        is_identical = np.array_equal(*(model.cluster_centers_ for model in models))
        return (
            f"{name}, {len(X):,} x {X.shape[1]}",
            seconds[0],
            seconds[0] / seconds[1],
            is_identical,
        )

    cases = [("Fashion-MNIST", load_images()), ("flights", load_flights(100_000))]
    header = ["Data", "Seconds", "Gain on two cores", "Same result"]
    print_table("100 points on two cores", header, (compute_row(*case) for case in cases))


def bench_compression_vs_twinning(data_directory):
    pixels, _ = load_fashion_mnist()
    components = PCA(128, random_state=0).fit_transform(pixels / 255)
    cases = (components[:20_000], 1000, "optimal"), (components[:, :50], 12_000, "uniform")

    def compute_row(X, k, weights):
        seconds, skdtm_compression = time_call(
            make_skdtm_method(support="rows", weights=weights), X, k, 0
        )
        twinning_seconds, twinning_compression = time_call(compress_with_twinning, X, k, 0)
        errors = (
            compute_squared_distance(X, skdtm_compression),
            compute_squared_distance(X, twinning_compression),
        )
        return f"{k:,} of {len(X):,} x {X.shape[1]}", weights, seconds, twinning_seconds, *errors

    header = ["Rows", "Weights", "skdtm, s", "twinning, s", "skdtm, D²", "twinning, D²"]
    print_table(
        "Real rows of Fashion-MNIST's components", header, (compute_row(*case) for case in cases)
    )


def make_gaussian_data(n_samples):
    return np.random.default_rng(0).normal(size=(n_samples, 10))


def prepare_fit_task(n_samples, k, n_jobs):
    X = make_gaussian_data(n_samples)
    MeasureCompressor(2000, n_jobs=n_jobs).fit(X[:50_000])  # compile, and start the workers
    return lambda: MeasureCompressor(k, n_jobs=n_jobs, random_state=0).fit(X)


def bench_compression_large_k(data_directory):
    def compute_row(n_samples, k):
        seconds, peak_mb, _ = profile_in_subprocess(prepare_fit_task, n_samples, k, 1)
        parallel_seconds = profile_in_subprocess(prepare_fit_task, n_samples, k, 2)[0]
        return f"{k:,} of {n_samples:,} x 10", seconds, peak_mb, seconds / parallel_seconds

    header = ["Free points of a Gaussian", "Seconds", "Peak MB", "Gain on two cores"]
    print_table("Many points", header, (compute_row(n, n // 10) for n in (100_000, 1_000_000)))


def make_uniform_compressor(k, seed=0):
    return MeasureCompressor(k, weights="uniform", random_state=seed)


def has_three_centers_per_component(rng):
    mixture = GaussianMixture(16, covariance_type="spherical")
    mixture.means_ = np.indices((4, 4)).reshape(2, 16).T
    mixture.weights_, mixture.covariances_ = np.full(16, 1 / 16), np.full(16, 0.1**2)
    centers = make_uniform_compressor(48, draw_seed(rng)).fit_distribution(mixture).cluster_centers_
    return (np.bincount(cdist(centers, mixture.means_).argmin(axis=1), minlength=16) == 3).all()


def count_covered_digits(rng):
    X, y = load_digits(return_X_y=True)
    centers = make_uniform_compressor(10, draw_seed(rng)).fit(X).cluster_centers_
    return len(set(y[cdist(centers, X).argmin(axis=1)]))


def format_integration_error(distribution, k, integrand, expected):
    """Format the integration error of `k` compressed points and the RMSE of `k` random ones."""
    points = make_uniform_compressor(k).fit_distribution(distribution).cluster_centers_
    std = integrand(distribution.rvs(200_000, random_state=0).reshape(-1, points.shape[1])).std()
    return f"{abs(integrand(points).mean() - expected):.2g}; Monte Carlo {std / k**0.5:.2g}"


def bench_compression_published(data_directory):
    def format_quantile_error(centers):
        k = centers.shape[-1]
        return f"{np.abs(np.sort(centers) - norm.ppf((np.arange(k) + 0.5) / k)).max():.1g}"

    errors_1d = [
        format_quantile_error(
            make_uniform_compressor(k).fit_distribution(norm()).cluster_centers_.T
        )
        for k in (2, 10, 50)
    ]
    u, z = np.linspace(-2, 2, 11), norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    paths = MeasureFamilyCompressor(5, random_state=0).fit(u[:, None] + z, u).cluster_centers_
    centers_2d = (
        make_uniform_compressor(17).fit_distribution(multivariate_normal([0, 0])).cluster_centers_
    )
    radii = np.sort(np.linalg.norm(centers_2d, axis=1))
    ring_sizes = np.diff([0, *np.sort(np.argsort(np.diff(radii))[-2:]) + 1, 17])
    times = np.arange(1, 17) / 16
    brownian = multivariate_normal(np.zeros(16), np.minimum.outer(times, times))
    asian_option_error = format_integration_error(
        brownian, 64, lambda W: np.exp(W / 2).mean(axis=1), np.exp(times / 8).mean()
    )
    cosine_error = format_integration_error(
        multivariate_normal([0, 0]), 64, lambda X: np.cos(X.sum(axis=1)), np.exp(-1)
    )
    print_table(
        "The experiments of the slides, with uniform weights",
        ["Experiment", "Result"],
        [
            ["N(0, 1), K = 2, 10, 50: distance from the quantiles", ", ".join(errors_1d)],
            ["N(u, 1), K = 5: the same", format_quantile_error(paths[..., 0] - u[:, None])],
            ["2-D Gaussian, K = 17: points on each ring", ", ".join(map(str, ring_sizes))],
            [
                "4 x 4 Gaussians, K = 48: three on each",
                f"{map_seeds(has_three_centers_per_component, 10).sum()} of 10 seeds",
            ],
            [
                "Digits covered by K = 10, over 10 seeds",
                ", ".join(map(str, map_seeds(count_covered_digits, 10))),
            ],
            ["Brownian paths, K = 64: error of E mean exp(W / 2)", asian_option_error],
            ["2-D Gaussian, K = 64: error of E cos(x + y)", cosine_error],
        ],
    )
