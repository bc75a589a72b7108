"""CompressedEstimator against other training-set reductions, and across scikit-learn."""

import contextlib
import sys
import warnings

import numpy as np
from _harness import load_datasets, load_fashion_mnist, print_table, time_call
from joblib import Parallel, delayed
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_digits, make_classification, make_friedman1
from sklearn.ensemble import BaggingClassifier, BaggingRegressor, VotingClassifier, VotingRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score, pairwise_distances_argmin
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import all_estimators
from sklearn.utils.validation import has_fit_parameter

from skdtm import CompressedEstimator, MeasureCompressor

SIZES = (50, 200, 800)


def reduce_with_kmeans(X, k, seed):
    model = KMeans(k, random_state=seed).fit(X)
    return model.cluster_centers_, np.bincount(model.labels_, minlength=k)


def reduce_with_kernel_thinning(X, k, seed):
    """Return `k` samples. Kernel thinning halves its input repeatedly, so it receives k * 2^j."""
    from goodpoints.kt import thin_K

    n_halvings = int(np.log2(min(len(X), max(8192, 2 * k)) / k))
    subsample = np.random.default_rng(seed).permutation(X)[: k << n_halvings]
    gram = rbf_kernel(subsample, gamma=0.5 / X.var(axis=0).sum())
    return subsample[thin_K(gram, gram, n_halvings, seed=seed)] if n_halvings else subsample, None


def reduce_with_sampling(X, k, seed):
    return np.random.default_rng(seed).permutation(X)[:k], None


BASELINES = {
    "KMeans": reduce_with_kmeans,
    "Kernel thinning": reduce_with_kernel_thinning,
    "Random subsample": reduce_with_sampling,
}


def reduce_samples(baseline, X, k, seed):
    points, weights = baseline(X, min(k, len(np.unique(X, axis=0))), seed)
    return points, np.full(len(points), len(X) / len(points)) if weights is None else weights


def fit_by_class(baseline, estimator, X, y, k, seed):
    """Fit on points allocated in proportion to sqrt(class size), weighted to keep the priors."""
    classes, sizes = np.unique(y, return_counts=True)
    counts = np.maximum(1, np.round(k * sizes**0.5 / (sizes**0.5).sum()).astype(int))
    reduced_classes = [
        reduce_samples(baseline, X[y == label], count, seed)
        for label, count in zip(classes, counts, strict=True)
    ]
    points, weights = (np.concatenate(arrays) for arrays in zip(*reduced_classes, strict=True))
    params = {"sample_weight": weights} if has_fit_parameter(estimator, "sample_weight") else {}
    return clone(estimator).fit(
        points, classes.repeat([len(w) for _, w in reduced_classes]), **params
    )


def fit_jointly(baseline, estimator, X, y, k, seed):
    factor = X.var(axis=0).sum() ** 0.5 / y.std()
    points, weights = reduce_samples(baseline, np.column_stack([X, factor * y]), k, seed)
    return clone(estimator).fit(points[:, :-1], points[:, -1] / factor, weights)


class NearestPointClusterer:
    def __init__(self, baseline, estimator, X, y, k, seed):
        self.points = reduce_samples(baseline, X, k, seed)[0]
        self.labels = clone(estimator).fit_predict(self.points)

    def predict(self, X):
        return self.labels[pairwise_distances_argmin(X, self.points)]


def compare_methods(
    title, estimator, fit_baseline, compute_error, problems, sizes=SIZES, n_seeds=2
):
    """Print the mean error over `problems`, and the total seconds to fit them."""

    def compute_cell(fit, n_seeds):
        runs = [
            [
                (seconds, compute_error(model, *test))
                for seconds, model in (time_call(fit, *train, seed) for seed in range(n_seeds))
            ]
            for train, test in problems
        ]
        seconds, errors = np.mean(runs, axis=1).T
        return f"{errors.mean():.4f} ({seconds.sum():.1f} s)"

    def fit_compressed(X, y, k, seed):
        return CompressedEstimator(
            estimator, compressor=MeasureCompressor(k, random_state=seed)
        ).fit(X, y)

    def fit_uncompressed(X, y, seed):
        return (
            fit_baseline(reduce_with_sampling, estimator, X, y, len(X), seed)
            if fit_baseline is NearestPointClusterer
            else clone(estimator).fit(X, y)
        )

    methods = [fit_compressed] + [
        lambda *args, baseline=baseline: fit_baseline(baseline, estimator, *args)
        for baseline in BASELINES.values()
    ]
    print_table(
        f"{title}. All samples: {compute_cell(fit_uncompressed, 1)}",
        ["K", "skdtm", *BASELINES],
        (
            [
                k,
                *(
                    compute_cell(lambda X, y, seed, k=k, fit=fit: fit(X, y, k, seed), n_seeds)
                    for fit in methods
                ),
            ]
            for k in sizes
        ),
    )


def split_dataset(X, y):
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=0)
    return (X_train, y_train), (X_test, y_test)


def load_real_datasets(data_directory):
    datasets = load_datasets(data_directory, "outliers")
    names = [name for name in ("magic", "annthyroid", "mammography", "cardio") if name in datasets]
    X, y = load_digits(return_X_y=True)
    return [(X / 4, y)] + [(scale(datasets[name][0]), datasets[name][1]) for name in names]


def compute_error_rate(model, X, y):
    return np.mean(model.predict(X) != y)


def compute_unexplained_variance(model, X, y):
    return np.mean((model.predict(X) - y) ** 2) / y.var()


def bench_compressed_training(data_directory):
    datasets = load_real_datasets(data_directory)
    compare_methods(
        f"Error of an SVC on {len(datasets)} data sets",
        SVC(),
        fit_by_class,
        compute_error_rate,
        [split_dataset(*dataset) for dataset in datasets],
    )
    # The second to last feature of each dataset is the regression target.
    regressions = [
        split_dataset(np.delete(X, -2, axis=1)[:8000], scale(X[:8000, -2])) for X, _ in datasets
    ]
    compare_methods(
        "Unexplained variance fraction of KernelRidge",
        KernelRidge(kernel="rbf"),
        fit_jointly,
        compute_unexplained_variance,
        regressions,
    )


def make_approximations(kernel_estimator, linear_estimator):
    """Return three approximations of `kernel_estimator`, each as a function of (X, y, k)."""

    def fit_compressed(X, y, k):
        return CompressedEstimator(
            kernel_estimator, compressor=MeasureCompressor(k, random_state=0)
        ).fit(X, y)

    def fit_subsampled(X, y, k):
        return clone(kernel_estimator).fit(X[:k], y[:k])  # the samples are already shuffled

    def fit_nystroem(X, y, k):
        return make_pipeline(Nystroem(n_components=k, random_state=0), clone(linear_estimator)).fit(
            X, y
        )

    return {
        "Compression": fit_compressed,
        "Random subsample": fit_subsampled,
        "Nystroem": fit_nystroem,
    }


def bench_compressed_equal_time(data_directory):
    """Compare each compression with the largest size of each baseline that fits as fast."""
    problems = {
        "KernelRidge on 100,000 samples of make_friedman1": (
            make_approximations(KernelRidge(kernel="rbf"), Ridge()),
            make_friedman1(100_000, noise=1, random_state=0),
            compute_unexplained_variance,
        ),
        "SVC on 100,000 samples of make_classification": (
            make_approximations(SVC(), LinearSVC()),
            make_classification(
                100_000, 10, n_informative=8, n_clusters_per_class=6, random_state=0
            ),
            compute_error_rate,
        ),
    }
    if magic := load_datasets(data_directory, "outliers").get("magic"):
        problems["SVC on magic"] = (
            make_approximations(SVC(), LinearSVC()),
            magic,
            compute_error_rate,
        )

    def evaluate_method(fit, train, test, compute_error, k):
        seconds, model = time_call(fit, *train, k)
        predict_seconds, test_error = time_call(compute_error, model, *test)
        return (
            seconds,
            f"{test_error:.3f}; {k:,}; {seconds:.2f} s; "
            f"{1e6 * predict_seconds / len(test[1]):.0f} µs",
        )

    for title, (methods, (X, y), compute_error) in problems.items():
        (train, test), (fit_compressed, *baselines) = split_dataset(scale(X), y), methods.values()
        test = test[0][:5000], test[1][:5000]
        fit_compressed(*train, 1000)  # compile
        compressed_results = [
            evaluate_method(fit_compressed, train, test, compute_error, k) for k in (256, 1000)
        ]
        baseline_results = []
        for baseline in baselines:
            baseline_results.append(
                [evaluate_method(baseline, train, test, compute_error, k := 64)]
            )
            while baseline_results[-1][-1][0] < compressed_results[-1][0] and k < len(train[1]):
                baseline_results[-1].append(
                    evaluate_method(
                        baseline, train, test, compute_error, k := min(k * 3 // 2, len(train[1]))
                    )
                )
        print_table(
            f"{title}: error; size; fit time; prediction time per sample",
            list(methods),
            (
                [
                    cell,
                    *(
                        [
                            "slower at any size",
                            *(
                                baseline_cell
                                for baseline_seconds, baseline_cell in results
                                if baseline_seconds <= seconds
                            ),
                        ][-1]
                        for results in baseline_results
                    ),
                ]
                for seconds, cell in compressed_results
            ),
        )


def bench_compressed_training_images(data_directory):
    images = load_fashion_mnist()
    if images is None:
        return
    X, y = images[0] / 255, images[1]
    problem = [((X[:20_000], y[:20_000]), (X[-3000:], y[-3000:]))]
    for estimator, sizes in ((SVC(), (200, 800)), (KNeighborsClassifier(1), (200,))):
        title = f"Error of {type(estimator).__name__} on 20,000 images of Fashion-MNIST"
        compare_methods(
            title, estimator, fit_by_class, compute_error_rate, problem, sizes, n_seeds=1
        )


SWEEP_N_CLUSTERS, SWEEP_N_SAMPLES, SWEEP_N_DRAWS = 200, 4000, 4


def make_binary_dataset(positive_fraction):
    X, y = make_classification(
        2 * SWEEP_N_SAMPLES, 8, n_informative=4, weights=[1 - positive_fraction], random_state=0
    )
    return scale(X), y


def rescale_features(X, y):
    return (X - X.min(axis=0)) * 10.0 ** (np.arange(X.shape[1]) % 5), y


def make_regression_dataset():
    X, y = make_friedman1(2 * SWEEP_N_SAMPLES, 8, noise=1, random_state=0)
    return scale(X), y


SWEEP_DATASETS = {
    "Balanced": lambda: make_binary_dataset(0.5),
    "3% minority class": lambda: make_binary_dataset(0.03),
    "Unscaled features": lambda: rescale_features(*make_binary_dataset(0.3)),
    "Regression": make_regression_dataset,
    "Unscaled regression": lambda: rescale_features(*make_regression_dataset()),
}
META_CLASSIFIERS = [
    OneVsRestClassifier,
    CalibratedClassifierCV,
    lambda inner: VotingClassifier([("only", inner)]),
    lambda inner: BaggingClassifier(inner, 3, random_state=0),
    lambda inner: GridSearchCV(inner, {}, cv=2),
]
META_REGRESSORS = [
    lambda inner: TransformedTargetRegressor(inner, transformer=StandardScaler()),
    lambda inner: VotingRegressor([("only", inner)]),
    lambda inner: BaggingRegressor(inner, 3, random_state=0),
]


def generate_estimators(estimator_type, offset):
    """Yield each estimator alone, after a scaler, in a meta-estimator and with balanced classes.

    The meta-estimators are assigned round-robin, starting at `offset`.
    """
    meta_estimators = META_CLASSIFIERS if estimator_type == "classifier" else META_REGRESSORS
    for index, (_, estimator_class) in enumerate(all_estimators(estimator_type)):
        with contextlib.suppress(TypeError):  # the constructor requires a sub-estimator
            with warnings.catch_warnings(action="ignore"):
                estimator = estimator_class()
            if "random_state" in estimator.get_params():
                estimator.set_params(random_state=0)
            yield from (estimator, make_pipeline(StandardScaler(), estimator))
            yield meta_estimators[(index + offset) % len(meta_estimators)](estimator)
            if "class_weight" in estimator.get_params():
                yield clone(estimator).set_params(class_weight="balanced")


def compute_metrics(model, X, y):
    """Return the score, the balanced accuracy and the error of the mean predicted probability."""
    if not is_classifier(model):
        return model.score(X, y), np.nan, np.nan
    mean_probability = (
        model.predict_proba(X)[:, 1].mean() if hasattr(model, "predict_proba") else np.nan
    )
    return (
        model.score(X, y),
        balanced_accuracy_score(y, model.predict(X)),
        abs(mean_probability - y.mean()),
    )


def evaluate_estimator(estimator, name):
    """Return `estimator` with its metrics on the compression and on random subsamples.

    Return None if it cannot be fitted on the subsamples.
    """
    (X, X_test), (y, y_test) = (np.split(array, 2) for array in SWEEP_DATASETS[name]())
    draws = (
        np.random.default_rng(0)
        .permutation(SWEEP_N_SAMPLES)[: SWEEP_N_DRAWS * SWEEP_N_CLUSTERS]
        .reshape(SWEEP_N_DRAWS, SWEEP_N_CLUSTERS)
    )
    with warnings.catch_warnings(action="ignore"):
        try:
            baseline_metrics = [
                compute_metrics(clone(estimator).fit(X[indices], y[indices]), X_test, y_test)
                for indices in draws
            ]
        except Exception:
            return None
        model = CompressedEstimator(
            estimator, compressor=MeasureCompressor(SWEEP_N_CLUSTERS, random_state=0)
        )
        return (
            estimator,
            np.array(compute_metrics(model.fit(X, y), X_test, y_test)),
            np.array(baseline_metrics),
        )


def bench_compressed_estimator_sweep(data_directory):
    underperformers = []

    def compute_row(offset, name):
        estimators = generate_estimators(
            "regressor" if "regression" in name.lower() else "classifier", offset
        )
        results = Parallel(-1)(
            delayed(evaluate_estimator)(estimator, name) for estimator in estimators
        )
        estimators, skdtm_metrics, baseline_metrics = zip(*filter(None, results), strict=True)
        skdtm_metrics, baseline_metrics = np.array(skdtm_metrics), np.array(baseline_metrics)
        is_worse = (skdtm_metrics[:, :2] < baseline_metrics[:, :, :2].min(axis=1) - 0.02).any(
            axis=1
        )
        is_miscalibrated = skdtm_metrics[:, 2] > baseline_metrics[:, :, 2].max(axis=1) + 0.02
        for i in np.flatnonzero(is_worse | is_miscalibrated):
            formatted = (
                ", ".join(f"{v:.3g}" for v in values)
                for values in (skdtm_metrics[i], baseline_metrics[i].mean(axis=0))
            )
            underperformers.append([name, " ".join(repr(estimators[i]).split()), *formatted])
        gains = np.median(skdtm_metrics[:, 0] - baseline_metrics[:, :, 0].mean(axis=1))
        return (
            name,
            len(skdtm_metrics),
            f"{gains:+.3f}",
            int(is_worse.sum()),
            int(is_miscalibrated.sum()),
        )

    print_table(
        f"Every estimator on K = {SWEEP_N_CLUSTERS} points, "
        f"against {SWEEP_N_DRAWS} random subsamples of that size",
        ["Data", "Configurations", "Median score gain", "Lower score", "Worse calibration"],
        [compute_row(offset, name) for offset, name in enumerate(SWEEP_DATASETS)],
    )
    print(
        *(f"Worse than random subsamples: {values}" for values in underperformers),
        sep="\n",
        file=sys.stderr,
    )
