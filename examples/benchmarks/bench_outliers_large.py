"""Outlier detection in embeddings and in high-dimensional or large data; approximation error."""

import warnings

import numpy as np
from _harness import load_datasets, load_fashion_mnist, print_table, time_call
from bench_dtm import build_faiss_index, generate_large_datasets
from sklearn.datasets import load_digits
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import normalize, scale

from skdtm import DTMOutlierScorer


def wrap_estimator(estimator):
    def predict_outlier_mask(X):
        with warnings.catch_warnings(action="ignore"):  # LocalOutlierFactor warns about duplicates
            return estimator.fit_predict(X) == -1

    return predict_outlier_mask


def detect_with_faiss(X):
    """Flag samples whose mean distance to 10 exact neighbors exceeds Tukey's fence."""
    X = X.astype(np.float32)
    distances = np.sqrt(build_faiss_index(X).search(X, 11)[0][:, 1:].clip(0)).mean(axis=1)
    q1, q3 = np.quantile(distances, [0.25, 0.75])
    return distances > q3 + 1.5 * (q3 - q1)


DETECTORS = {
    '`"local"`': wrap_estimator(DTMOutlierScorer("local")),
    "LocalOutlierFactor": wrap_estimator(LocalOutlierFactor()),
    "IsolationForest": wrap_estimator(IsolationForest(random_state=0)),
    "faiss and Tukey's fence": detect_with_faiss,
}


def generate_high_dimensional_datasets(data_directory):
    """Yield datasets without outliers, with 16 or more features."""
    yield load_digits().data
    images = load_fashion_mnist()
    if images is not None:
        yield images[0][-4000:].astype(float)
    for X, y in load_datasets(data_directory, "outliers").values():
        if X.shape[1] >= 16 and len(X) > 1000:
            yield scale(X[y == 0][:4000])
    for path in sorted(data_directory.glob("texts/*.npz")) if data_directory else ():
        yield np.load(path)["X"][:4000]


def sample_uniform_outliers(X, n_outliers, rng):
    return rng.uniform(X.min(axis=0), X.max(axis=0), (n_outliers, X.shape[1]))


def sample_permuted_outliers(X, n_outliers, rng):
    return rng.permuted(X, axis=0)[:n_outliers]


def bench_high_dimensional_noise(data_directory):
    rng = np.random.default_rng(0)
    datasets = list(generate_high_dimensional_datasets(data_directory))

    def compute_mean_recall(detector, contaminated):
        recalls = []
        for X, outliers in contaminated:
            recalls.append(detector(np.vstack([X, outliers]))[len(X) :].mean())
        return np.mean(recalls)

    false_positive_rates = [
        np.mean([detector(X).mean() for X in datasets]) for detector in DETECTORS.values()
    ]
    rows = [["Inliers", *(f"{rate:.1%}" for rate in false_positive_rates)]]
    for name, sample_outliers in {
        "Uniform noise": sample_uniform_outliers,
        "Shuffled features": sample_permuted_outliers,
    }.items():
        contaminated = [(X, sample_outliers(X, len(X) // 100, rng)) for X in datasets]
        rows.append(
            [
                name,
                *(
                    f"{compute_mean_recall(detector, contaminated):.0%}"
                    for detector in DETECTORS.values()
                ),
            ]
        )
    title = f"Fraction dropped from {len(datasets)} wide tables, with 1% of outliers"
    print_table(title, ["Samples", *DETECTORS], rows)


def make_topic_embeddings(n_samples, n_features, rng):
    """Return unit vectors in topics with Zipf-distributed sizes. The last 50 are outliers."""
    n_topics = n_samples // 250
    topics = np.exp(rng.uniform(0, np.log(n_topics + 1), n_samples)).astype(int) - 1
    X = 0.6 * rng.standard_normal((n_samples, n_features), np.float32)
    X += rng.standard_normal((n_topics, n_features), np.float32)[topics]
    X[-50:] = rng.normal(size=(50, n_features))
    return normalize(X)


def bench_topic_outliers(data_directory):
    def compute_row(n_samples, n_features):
        X = make_topic_embeddings(n_samples, n_features, np.random.default_rng(0))
        cells = []
        for detector in DETECTORS.values():
            seconds, is_outlier = time_call(detector, X)
            cells.append(
                f"{is_outlier[-50:].mean():.0%}; {is_outlier[:-50].mean():.1%}; {seconds:.1f} s"
            )
        return f"{n_samples:,} x {n_features}", *cells

    for detector in DETECTORS.values():
        detector(make_topic_embeddings(9000, 200, np.random.default_rng(0)))
    print_table(
        "Embeddings in topics of unequal size: outliers dropped; inliers dropped; time",
        ["Table", *DETECTORS],
        [compute_row(30_000, 128), compute_row(50_000, 768)],
    )


def compare_with_exact_search(name, X):
    X = np.random.default_rng(0).permutation(X)[:30_000]
    cells = []
    for m in ("auto", "local"):
        default, exact = (
            DTMOutlierScorer(m, max_samples=max_samples).fit(X) for max_samples in (None, 1.0)
        )
        in_exact_top = exact.training_scores_ <= np.quantile(exact.training_scores_, 0.01)
        in_default_top = default.training_scores_ <= np.quantile(default.training_scores_, 0.02)
        is_mismatch = (exact.training_scores_ < exact.offset_) != (
            default.training_scores_ < default.offset_
        )
        cells.append(f"{in_default_top[in_exact_top].mean():.1%}; {is_mismatch.mean():.2%}")
    return name, f"{len(X):,} x {X.shape[1]}", *cells


def bench_approximate_search(data_directory):
    print_table(
        "Beside `max_samples=1.0`: its top 1% within the default's top 2%; labels that differ",
        ["Data", "Shape", '`"auto"`', '`"local"`'],
        (
            compare_with_exact_search(name, X)
            for name, X in generate_large_datasets(data_directory)
            if len(X) > 15_000
        ),
    )
