"""Quality and cost of outlier scores, predictions, filters, explanations and p-values."""

import itertools
import warnings
from functools import partial

import numpy as np
from _harness import draw_seed, load_datasets, map_seeds, print_table, time_interleaved
from bench_compression import load_flights
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import make_blobs
from sklearn.ensemble import IsolationForest
from sklearn.metrics import adjusted_rand_score, f1_score, matthews_corrcoef, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import scale

from skdtm import DTMOutlierScorer, OutlierFilter

FILTERS = {
    "skdtm": DTMOutlierScorer("local"),
    "LocalOutlierFactor": LocalOutlierFactor(),
    "IsolationForest": IsolationForest(random_state=0),
    "HDBSCAN's noise": HDBSCAN(copy=True),
}


def predict_outlier_mask(detector, X):
    with warnings.catch_warnings(action="ignore"):  # LocalOutlierFactor warns about duplicates
        return detector.fit_predict(X) == -1


def append_noise(X, noise):
    """Append the `noise` samples that lie outside the support of `X`, with the label -1."""
    tree = KDTree(X)
    noise = noise[tree.query(noise, 5)[0][:, -1] > np.quantile(tree.query(X, 6)[0][:, -1], 0.99)]
    return np.vstack([X, noise]), np.repeat([0, -1], [len(X), len(noise)])


def sample_uniform_noise(X, fraction, rng):
    center, half_width = (X.min(axis=0) + X.max(axis=0)) / 2, 0.6 * np.ptp(X, axis=0)
    return center + half_width * rng.uniform(-1, 1, (round(fraction * len(X)), X.shape[1]))


def generate_unequal_clusters(rng):
    """Yield (X, y): a unit-variance cluster and a wider one, overlapping or adjacent."""
    for d, n_wide, std, shift in itertools.product((2, 4, 8, 20), (250, 600), (4, 12), (1, 3)):
        wide_cluster = std * (rng.normal(size=(n_wide, d)) + shift / np.sqrt(d))
        yield (
            np.vstack([rng.normal(size=(1000, d)), wide_cluster]),
            np.repeat([0, 1], [1000, n_wide]),
        )


def bench_filter_quality(data_directory):
    clean, noisy = (
        load_datasets(data_directory, f"{kind}-clusters").values() for kind in ("clean", "noisy")
    )
    rng, large_datasets = np.random.default_rng(0), [X for X, _ in clean if len(X) >= 500] * 3
    clean_families = {
        "Clean sets": list(clean),
        "A sparse cluster beside a dense one": list(generate_unequal_clusters(rng)),
        "One distribution": [
            (sample(rng, (1500, d)), np.zeros(1500))
            for sample in DISTRIBUTIONS.values()
            for d in (2, 4, 8, 20)
        ],
    }
    noisy_families = {
        f"{fraction:.0%} uniform noise": [
            append_noise(X, sample_uniform_noise(X, fraction, rng)) for X in large_datasets
        ]
        for fraction in (0.01, 0.1, 0.3)
    }
    noisy_families["5% Gaussian noise"] = [
        append_noise(X, X.mean(axis=0) + 1.5 * X.std(axis=0) * rng.normal(size=X[::20].shape))
        for X in large_datasets
    ]
    noisy_families["Labeled noise"] = list(noisy)

    def format_false_positives(detector, datasets):
        masks = [(predict_outlier_mask(detector, X), y) for X, y in datasets]
        fractions = [mask.mean() for mask, _ in masks]
        n_damaged_datasets = sum(
            any(np.sum(y == k) >= 30 and mask[y == k].mean() >= 0.5 for k in set(y))
            for mask, y in masks
        )
        return f"{np.mean(fractions):.1%} ({max(fractions):.1%}), {n_damaged_datasets}"

    def compute_mean_f1(detector, datasets):
        return np.mean(
            [f1_score(y < 0, predict_outlier_mask(detector, X)) for X, y in datasets if y.min() < 0]
        )

    for title, metric, families in (
        (
            "Inliers dropped: mean (worst set), and sets that lose half a cluster",
            format_false_positives,
            clean_families,
        ),
        ("F1 of the noise", compute_mean_f1, noisy_families),
    ):
        rows = (
            [name, len(datasets), *(metric(detector, datasets) for detector in FILTERS.values())]
            for name, datasets in families.items()
            if datasets
        )
        print_table(title, ["Data", "Sets", *FILTERS], rows)


def make_noisy_blobs(rng, d, noise_fraction=None, n=1500, std_range=(1, 1)):
    """Return 3 to 6 Gaussian blobs at least 12 apart, with uniform noise in a box of side 50."""
    k = rng.integers(3, 7)
    n_noise = round(n * (rng.uniform(0.02, 0.3) if noise_fraction is None else noise_fraction))
    centers = np.zeros((k, d)) if d > 1 else 12.0 * np.arange(k)[:, None]
    while pdist(centers).min() < 12:
        centers = rng.uniform(-20, 20, (k, d))
    y = rng.integers(k, size=n - n_noise)
    inliers = centers[y] + rng.uniform(*std_range, (k, 1))[y] * rng.normal(size=(len(y), d))
    X, order = np.vstack([inliers, rng.uniform(-25, 25, (n_noise, d))]), rng.permutation(n)
    return X[order], np.append(y, np.full(n_noise, -1))[order]


def compute_filtered_ari(rng, d):
    X, y = make_noisy_blobs(rng, d)
    kmeans = KMeans(y.max() + 1, random_state=draw_seed(rng))
    return [
        adjusted_rand_score(y, model.fit_predict(X)) for model in (OutlierFilter(kmeans), kmeans)
    ]


def is_k_recovered(rng, d):
    X, y = make_noisy_blobs(rng, d)
    grid = {"detector__m": [0.01, 0.05], "estimator__n_clusters": range(2, 9)}
    search = GridSearchCV(OutlierFilter(KMeans(random_state=draw_seed(rng))), grid).fit(X)
    return search.best_params_["estimator__n_clusters"] == y.max() + 1


def compute_unequal_variance_f1(rng, d):
    X, y = make_noisy_blobs(rng, d, rng.uniform(0.2, 0.3), std_range=(0.3, 1.8))
    return f1_score(y == -1, predict_outlier_mask(FILTERS["skdtm"], X))


def bench_noisy_blobs(data_directory):
    def compute_row(d):
        (filtered_ari, kmeans_ari), f1_scores = (
            map_seeds(compute_filtered_ari, 100, d).T,
            map_seeds(compute_unequal_variance_f1, 100, d),
        )
        recovery_count = f"{map_seeds(is_k_recovered, 20, d).sum()} of 20"
        return (
            d,
            *(
                f"{scores.mean():.3f} ({scores.min():.3f})"
                for scores in (filtered_ari, kmeans_ari, f1_scores)
            ),
            recovery_count,
        )

    print_table(
        "Blobs with 2-30% noise: mean (worst) of 100 sets",
        ["Features", "ARI, filter + KMeans", "ARI, KMeans", "F1, uneven blobs", "Search finds K"],
        map(compute_row, (2, 3, 5, 10)),
    )


DISTRIBUTIONS = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape),
    "Uniform": lambda rng, shape: rng.random(shape),
    "Lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "Student, 3 degrees": lambda rng, shape: rng.standard_t(3, shape),
}


def make_one_hot_data(rng, shape):
    categories = rng.choice(12, shape[0], p=[0.5, 0.3] + [0.02] * 10)
    return scale(np.hstack([rng.normal(size=shape), np.eye(12)[categories]]))


CLEAN_DISTRIBUTIONS = DISTRIBUTIONS | {
    "Gaussian and one-hot, scaled": make_one_hot_data,
    "Four fifths zeros, scaled": lambda rng, shape: scale(
        rng.lognormal(3, 0.4, shape) * (rng.random(shape) < 0.2)
    ),
}


def compute_false_positive_rate(rng, distribution, n, d):
    return predict_outlier_mask(
        DTMOutlierScorer(), CLEAN_DISTRIBUTIONS[distribution](rng, (n, d))
    ).mean()


def bench_false_positives(data_directory):
    def compute_cell(distribution, d):
        rates = [
            *map_seeds(compute_false_positive_rate, 40, distribution, 500, d),
            *map_seeds(compute_false_positive_rate, 10, distribution, 3000, d),
        ]
        return f"{np.mean(rates):.1%} ({max(rates):.1%})"

    dimensions = (1, 2, 5, 50)
    print_table(
        "Inliers that the scorer flags: mean (worst) of 50 draws",
        ["Distribution", *(f"{d}-D" for d in dimensions)],
        (
            [distribution, *(compute_cell(distribution, d) for d in dimensions)]
            for distribution in CLEAN_DISTRIBUTIONS
        ),
    )


def generate_outlier_datasets(data_directory):
    for name, (X, y) in load_datasets(data_directory, "outliers").items():
        indices = np.random.default_rng(0).permutation(len(X))[:5000]
        yield name, scale(X[indices]), y[indices]


def run_detectors(X):
    """Return the (scores, outlier mask) of each detector on `X`, with default parameters."""
    from pyod.models.ecod import ECOD
    from pyod.models.knn import KNN

    scorer, forest, lof = DTMOutlierScorer(), IsolationForest(random_state=0), LocalOutlierFactor()
    masks = [predict_outlier_mask(detector, X) for detector in (scorer, forest, lof)]
    scores = [-scorer.training_scores_, -forest.score_samples(X), -lof.negative_outlier_factor_]
    pyod_detectors = [KNN().fit(X), ECOD().fit(X)]
    return zip(
        scores + [model.decision_scores_ for model in pyod_detectors],
        masks + [model.labels_ == 1 for model in pyod_detectors],
        strict=True,
    )


def bench_outlier_ranking(data_directory):
    results = {
        name: [
            (roc_auc_score(y, scores), matthews_corrcoef(y, mask), mask[y == 0].mean())
            for scores, mask in run_detectors(X)
        ]
        for name, X, y in generate_outlier_datasets(data_directory)
    }
    if not results:
        return
    aucs, (auc, correlation, false_positive_rates) = (
        np.array(list(results.values()))[..., 0],
        np.mean(list(results.values()), axis=0).T,
    )

    def format_best_in_bold(values):
        return [f"**{value:.3f}**" if value == max(values) else f"{value:.3f}" for value in values]

    print_table(
        f"Ranking the outliers of {len(results)} ADBench tables",
        ["Figure", "skdtm", "IsolationForest", "LOF", "PyOD's KNN", "ECOD"],
        [
            ["Mean ROC AUC", *format_best_in_bold(auc)],
            ["Tables won", *np.bincount(aucs.argmax(axis=1), minlength=len(auc))],
            ["Mean Matthews correlation of the flags", *format_best_in_bold(correlation)],
            ["Inliers flagged", *(f"{rate:.1%}" for rate in false_positive_rates)],
        ],
    )


def make_gaussian_data(n, d, missing_fraction):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    X.flat[rng.choice(X.size, round(missing_fraction * X.size), replace=False)] = np.nan
    return X


def bench_scorer_scaling(data_directory):
    def compute_row(n, d, missing_fraction=0):
        X, metric = (
            make_gaussian_data(n, d, missing_fraction),
            "nan_euclidean" if missing_fraction else "euclidean",
        )
        detectors = (
            IsolationForest(),
            *(DTMOutlierScorer(m, metric=metric) for m in ("auto", "local")),
        )
        forest_seconds, *skdtm_seconds = time_interleaved(
            *(lambda detector=detector: detector.fit_predict(X) for detector in detectors),
            timeout=20,
        )
        name = f"{n:,} x {d}" + f", {missing_fraction:.0%} missing" * bool(missing_fraction)
        return (
            name,
            forest_seconds,
            *(f"{seconds:.2g} ({seconds / forest_seconds:.2f}x)" for seconds in skdtm_seconds),
        )

    shapes = [
        (2000, 12),
        (20_000, 12),
        (200_000, 12),
        (200_000, 3),
        (100_000, 100),
    ]
    print_table(
        "Seconds to label Gaussian samples, and their ratio to IsolationForest's",
        ["Table", "IsolationForest", '`"auto"`', '`"local"`'],
        itertools.starmap(compute_row, [*shapes, (200_000, 12, 0.05)]),
    )


def make_terrain_table(n_samples):
    """Return scaled features of the cells of a simulated terrain, like those of ADBench's cover.

    Their intrinsic dimension is low, so the approximate search needs many exact re-checks.
    """
    rng = np.random.default_rng(0)

    def make_field(correlation_length):
        field = ndimage.gaussian_filter(rng.normal(size=(550, 550)), correlation_length)
        return field / field.std()

    elevation = 250 * make_field(60) + 60 * make_field(15) + 9 * make_field(4) + make_field(1)
    north_gradient, east_gradient = np.gradient(elevation, 30)
    slope = np.arctan(np.hypot(east_gradient, north_gradient))
    aspect = np.arctan2(north_gradient, -east_gradient) % (2 * np.pi)
    shades = [
        np.sin(altitude) * np.cos(slope)
        + np.cos(altitude) * np.sin(slope) * np.cos(azimuth - aspect)
        for azimuth, altitude in [(1.7, 0.9), (3.1, 1.2), (4.6, 0.7)]
    ]
    to_stream, stream = ndimage.distance_transform_edt(
        abs(make_field(12)) > 0.05, return_indices=True
    )
    to_road = ndimage.distance_transform_edt(abs(make_field(90)) > 0.004)
    to_fire = ndimage.distance_transform_edt(rng.random(elevation.shape) > 8e-5)
    features = [elevation, np.degrees(aspect), np.degrees(slope), elevation - elevation[*stream]]
    features += [255 * shade for shade in shades]
    features += [30 * distance for distance in (to_stream, to_road, to_fire)]
    table = np.stack(features, axis=-1).reshape(-1, len(features)).round()
    return scale(rng.permutation(table)[:n_samples])


def load_large_tables():
    return {"flights": load_flights(200_000), "Simulated terrain": make_terrain_table(200_000)}


def bench_scorer_speed(data_directory):
    def compute_row(name, X, peer):
        detectors = peer, DTMOutlierScorer(), DTMOutlierScorer("local")
        tasks = [partial(detector.fit_predict, X) for detector in detectors]
        peer_seconds, *seconds = time_interleaved(*tasks, timeout=20)
        ratios = [value / peer_seconds for value in seconds]
        return f"{name}, {len(X):,} x {X.shape[1]}", type(peer).__name__, peer_seconds, *ratios

    cases = [(name, X, IsolationForest()) for name, X in load_large_tables().items()]
    cases.append(("Blobs", make_blobs(4000, centers=5, random_state=0)[0], LocalOutlierFactor()))
    print_table(
        "Time of `fit_predict`, over a peer's",
        ["Table", "Peer", "Its seconds", '`"auto"`', '`"local"`'],
        itertools.starmap(compute_row, cases),
    )


def bench_scorer_threads(data_directory):
    def compute_row(name, X, m):
        scorers = [DTMOutlierScorer(m, n_jobs=n_jobs) for n_jobs in (1, 2)]
        seconds = time_interleaved(*(partial(scorer.fit, X) for scorer in scorers), timeout=15)
        is_identical = np.array_equal(*(scorer.training_scores_ for scorer in scorers))
        return (
            name,
            f'`"{m}"`',
            seconds[0],
            seconds[0] / seconds[1],
            "yes" if is_identical else "no",
        )

    tables = load_large_tables()
    print_table(
        "The scorer on two cores, 200,000 x 10",
        ["Table", "`m`", "Seconds", "Gain on two cores", "Same result"],
        (compute_row(name, X, m) for name, X in tables.items() for m in ("auto", "local")),
    )


def bench_predict_latency(data_directory):
    def compute_row(n, d):
        X, X_new = np.random.default_rng(0).normal(size=(2, n, d))
        scorer, lof = DTMOutlierScorer().fit(X), LocalOutlierFactor(novelty=True).fit(X)
        score_seconds, explain_seconds = time_interleaved(
            lambda: scorer.score_samples(X_new), lambda: scorer.explain(X_new)
        )
        single_sample_tasks = (
            lambda model=model: [model.predict(x) for x in X_new[:100, None]]
            for model in (scorer, lof)
        )
        skdtm_seconds, lof_seconds = time_interleaved(*single_sample_tasks)
        return (
            f"{n:,} x {d}",
            score_seconds,
            f"{explain_seconds / score_seconds:.1f}x",
            10 * skdtm_seconds,
            10 * lof_seconds,
        )

    print_table(
        "The default scorer on new samples",
        ["Table", "All scores, s", "`explain`, over that", "One sample, ms", "LocalOutlierFactor"],
        itertools.starmap(compute_row, [(2000, 30), (20_000, 10), (100_000, 3)]),
    )
