"""DTMClustering against density-based and hierarchical peers, in quality, time and memory."""

import warnings
from functools import partial

import numpy as np
from _harness import (
    load_datasets,
    load_fashion_mnist,
    map_seeds,
    print_table,
    profile_in_subprocess,
    time_interleaved,
)
from bench_model_selection import load_penguins, subsample_dataset
from bench_outliers import append_noise, sample_uniform_noise
from joblib import Parallel, delayed
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize, scale

from skdtm import DTMClustering

MAX_SAMPLES = 10_000


def make_methods(n_clusters):
    """Return the settings of each method, the default first. The first group is not given K."""
    from evoc import EVoC
    from fast_hdbscan import HDBSCAN, PLSCAN
    from genieclust import Genie
    from gudhi.clustering.tomato import Tomato

    # The default back end, a k-d tree, takes minutes for each fit in 784 features.
    tomato = partial(Tomato, implementation="sklearn")
    return {
        "DTMClustering": [DTMClustering()],
        "HDBSCAN": [HDBSCAN(min_cluster_size=size) for size in (5, 15, 40, 100)],
        "PLSCAN": [PLSCAN(min_samples=size) for size in (5, 15, 40)],
        "ToMATo": [tomato(), *(tomato(k=30, merge_threshold=level) for level in (0.3, 1, 2))],
        "EVoC": [EVoC(noise_level=level, random_state=0) for level in (0.5, 0)],
        "DTMClustering, given K": [DTMClustering(n_clusters)],
        "Genie, given K": [Genie(n_clusters, gini_threshold=gini) for gini in (0.3, 0.1, 0.5)],
        "ToMATo, given K": [tomato(k=k, n_clusters=n_clusters) for k in (10, 30, 60)],
        "KMeans, given K": [KMeans(n_clusters, n_init=3, random_state=0)],
    }


def compute_ari_scores(X, y, has_embeddings=False):
    """Return the ARI of each setting of each method. EVoC handles embeddings only."""
    methods = make_methods(len(np.unique(y[y >= 0])))
    if not has_embeddings:
        del methods["EVoC"]
    with warnings.catch_warnings(action="ignore"):
        return {
            name: [
                adjusted_rand_score(y, model.fit_predict(np.ascontiguousarray(X)))
                for model in models
            ]
            for name, models in methods.items()
        }


def add_noise(X, y, rng):
    X_noisy, _ = append_noise(X, sample_uniform_noise(X, 0.1, rng))
    return X_noisy, np.append(y, np.full(len(X_noisy) - len(X), -1))


def summarize_method(results, name):
    """Return the mean ARI by default and at the best setting, and the sets won and lost."""
    scores = np.array([result[name] for result in results])
    mean_scores = scores.mean(axis=0)
    reference_name = "DTMClustering, given K" if name.endswith("K") else "DTMClustering"
    if name == reference_name:
        return f"**{mean_scores[0]:.3f}**", ""
    differences = scores[:, mean_scores.argmax()] - [
        result[reference_name][0] for result in results
    ]
    return (
        f"{mean_scores[0]:.3f} ({mean_scores.max():.3f})",
        f"{np.sum(differences > 0.05)}; {np.sum(differences < -0.05)}",
    )


def bench_clustering_quality(data_directory):
    rng = np.random.default_rng(2027)
    datasets = load_datasets(data_directory, "clean-clusters")
    datasets |= load_datasets(data_directory, "noisy-clusters")
    original = [subsample_dataset(X, y, MAX_SAMPLES, rng) for X, y in datasets.values()]
    noisy = [add_noise(X, y, rng) for X, y in original if len(X) >= 500]
    original_results, noisy_results = (
        Parallel(-1)(delayed(compute_ari_scores)(X, y) for X, y in cases)
        for cases in (original, noisy)
    )
    print_table(
        f"Mean ARI on {len(original)} sets, and {len(noisy)} with noise: default (best setting)",
        ["Method", "As given", "Wins; losses", "With 10% noise", "Wins; losses"],
        (
            (
                name,
                *summarize_method(original_results, name),
                *summarize_method(noisy_results, name),
            )
            for name in (original_results[0] if original else [])
        ),
    )


def bench_clustering_real_data(data_directory):
    digits, wine = load_digits(), load_wine()
    X_penguins, species = load_penguins(np.random.default_rng(0))
    datasets = {
        "Penguins": (X_penguins, np.unique(species, return_inverse=True)[1]),
        "Wine": (scale(wine.data), wine.target),
        "Digits": (normalize(digits.data), digits.target, True),
    }
    if fashion := load_fashion_mnist():
        images, labels = (array[:MAX_SAMPLES] for array in fashion)
        datasets["Fashion-MNIST"] = normalize(images.astype(np.float32)), labels, True
    results = Parallel(-1)(delayed(compute_ari_scores)(*dataset) for dataset in datasets.values())

    def format_scores(scores):
        if len(scores) < 2:
            return "".join(f"{score:.2f}" for score in scores)
        return f"{scores[0]:.2f} ({max(scores):.2f})"

    print_table(
        "ARI on real data: default (best setting)",
        ["Method", *datasets],
        (
            (name, *(format_scores(result.get(name, [])) for result in results))
            for name in results[-1]
        ),
    )


def has_one_cluster(rng, distribution, n_samples):
    draw = getattr(rng, distribution)
    X = draw(size=(n_samples, rng.choice([1, 2, 3, 5, 10, 50])))
    return DTMClustering().fit(X).n_clusters_ == 1


def bench_clustering_unimodal(data_directory):
    distributions = ["normal", "uniform", "exponential", "lognormal"]
    print_table(
        "Fraction of 100 unimodal samples, in 1 to 50 features, that get one cluster",
        ["Samples", *distributions],
        (
            (size, *(map_seeds(has_one_cluster, 100, name, size).mean() for name in distributions))
            for size in (200, 2000)
        ),
    )


def make_separate_blobs(n_samples, n_features):
    rng = np.random.default_rng(0)
    y = rng.integers(9, size=n_samples)
    centers = 12 * np.pad(np.array(list(np.ndindex(3, 3))), [(0, 0), (0, n_features - 2)])
    return centers[y] + rng.normal(size=(n_samples, n_features)), y


def prepare_fit(n_samples, n_features):
    X, _ = make_separate_blobs(n_samples, n_features)
    DTMClustering().fit(X[:40_000])  # loads the compiled code
    return partial(DTMClustering().fit, X)


def bench_clustering_speed(data_directory):
    import numba
    from fast_hdbscan import HDBSCAN

    numba.set_num_threads(1)

    def compute_row(n_samples, n_features):
        X, y = make_separate_blobs(n_samples, n_features)
        model = DTMClustering().fit(X)
        peer = HDBSCAN(min_cluster_size=100, min_samples=10).fit(X[:2000])
        seconds, peer_seconds, tenth_seconds = time_interleaved(
            partial(model.fit, X),
            partial(peer.fit, X),
            partial(DTMClustering().fit, X[: n_samples // 10]),
            timeout=20,
        )
        extra_mb = profile_in_subprocess(prepare_fit, n_samples, n_features)[2]
        return (
            f"{n_samples:,} x {n_features}",
            adjusted_rand_score(y, model.labels_),
            seconds,
            seconds / peer_seconds,
            seconds / tenth_seconds,
            1000 * extra_mb / n_samples,
        )

    print_table(
        "Time and memory on nine separate blobs",
        ["Shape", "ARI", "Seconds", "Over fast_hdbscan's", "Over a tenth's", "kB a sample"],
        (compute_row(*shape) for shape in [(5000, 2), (400_000, 2), (80_000, 8), (200_000, 8)]),
    )
