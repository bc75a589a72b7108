"""Accuracy and cost of DTMDensity, KPDTM, DTMPersistence and DTMOffset."""

from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
from _harness import draw_seed, map_seeds, print_table, rotate_randomly, time_call
from scipy import stats
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity

from skdtm import KPDTM, DTMDensity, DTMOffset, DTMPersistence, DTMTransformer
from skdtm.datasets import make_circle, make_machined_part, make_sphere, make_torus
from skdtm.topology import _persistence


def make_gaussian(d, center=0.0, std=1.0):
    return stats.multivariate_normal(np.full(d, center), std**2)


# Each value lists the components of an equal-weight mixture.
DISTRIBUTIONS = {
    "Gaussian, 2-D": [make_gaussian(2)],
    "Heavy tails, 2-D": [stats.multivariate_t([0, 0], df=2)],
    "Two scales, 2-D": [make_gaussian(2), make_gaussian(2, 3, 0.1)],
    "Gaussian, 10-D": [make_gaussian(10)],
    "Two scales, 10-D": [make_gaussian(10), make_gaussian(10, 3, 0.1)],
}


def compute_log_density_errors(rng, name):
    components = DISTRIBUTIONS[name]
    X, queries = (
        rng.permutation(
            np.vstack([component.rvs(n // len(components), rng) for component in components])
        )
        for n in (2000, 1000)
    )
    true_log_density = np.logaddexp.reduce(
        [component.logpdf(queries) for component in components]
    ) - np.log(len(components))
    models = (
        DTMDensity(),
        GridSearchCV(DTMDensity(), {"m": np.geomspace(0.001, 1, 10)}, cv=3),
        KernelDensity(bandwidth=X.std() * len(X) ** (-1 / (X.shape[1] + 4))),
        GridSearchCV(KernelDensity(rtol=1e-4), {"bandwidth": np.geomspace(0.03, 3, 10)}, cv=3),
    )
    return [
        np.abs(model.fit(X).score_samples(queries) - true_log_density).mean() for model in models
    ]


def bench_density_error(data_directory):
    print_table(
        "Mean absolute error of the log density, from 2,000 samples, over 2 draws",
        [
            "Distribution",
            "DTMDensity()",
            "Tuned m",
            "KernelDensity, Scott's rule",
            "Tuned bandwidth",
        ],
        (
            [name, *map_seeds(compute_log_density_errors, 2, name).mean(axis=0)]
            for name in DISTRIBUTIONS
        ),
    )


def bench_kpdtm_error(data_directory):
    def generate_rows(name, make_shape):
        X, queries = (
            make_shape(n, noise=0.05, outliers=0.1, random_state=n) for n in (100_000, 10**6)
        )
        exact = DTMTransformer(0.02).fit(X)
        dtm = exact.transform(queries[::100])
        yield [name, "exact DTM", "", "", "", time_call(exact.transform, queries)[0]]
        for k in (15, 60, 240, 960):
            seconds, model = time_call(KPDTM(k, 0.02, random_state=0).fit, X)
            query_seconds, values = time_call(model.transform, queries)
            mean_error = np.mean(values[::100] - dtm)
            yield [name, k, mean_error, f"{mean_error / dtm.mean():.1%}", seconds, query_seconds]

    print_table(
        "The k-PDTM of 100,000 noisy points with 10% outliers, m = 0.02, at held-out points",
        ["Shape", "K", "Mean error", "Relative error", "Fit, s", "A million queries, s"],
        (
            compute_row
            for shape in [("Ring", make_circle), ("Torus", make_torus)]
            for compute_row in generate_rows(*shape)
        ),
    )


def bench_rips_cost(data_directory):
    def time_persistence(X, min_collapse_size):
        with mock.patch.object(_persistence, "_MIN_COLLAPSE_POINTS", min_collapse_size):
            return time_call(DTMPersistence().transform, [X])[0]

    print_table(
        "Seconds for the components and loops of one cloud",
        ["Shape", "Points", "Edges collapsed", "Not collapsed"],
        (
            [
                name,
                n,
                *(time_persistence(make_shape(n, random_state=0), size) for size in (0, np.inf)),
            ]
            for name, make_shape in [("Ring", make_circle), ("Torus", make_torus)]
            for n in (200, 400, 800)
        ),
    )


def add_outliers(X, rng):
    margin = 0.1 * np.ptp(X, axis=0).max()
    size = (len(X) // 9, X.shape[1])
    return np.vstack([X, rng.uniform(X.min(axis=0) - margin, X.max(axis=0) + margin, size)])


def make_two_circles(outliers, random_state):
    X = make_circle(1800, random_state=random_state)
    X[900:, 0] += 3
    return add_outliers(X, np.random.default_rng(random_state))


SHAPES = {
    "Circle": (make_circle, (1, 1)),
    "Two circles": (make_two_circles, (2, 2)),
    "Circle of 200 points": (partial(make_circle, 200), (1, 1)),
    "Sphere": (make_sphere, (1, 0, 1)),
    "Torus": (make_torus, (1, 2, 1)),
    "Machined part": (make_machined_part, (1, 4, 1)),
}


def check_betti_recovery(rng, name):
    make_shape, expected = SHAPES[name]
    X = rotate_randomly(make_shape(outliers=0.1, random_state=draw_seed(rng)), rng)
    X = (X + rng.normal(size=X.shape[1])) * 10 ** rng.uniform(-3, 3)
    nearest_neighbor_offset = DTMOffset(1 / len(X), resolution=256 if X.shape[1] == 2 else 64)
    return [
        model.fit(X).betti_numbers_ == expected for model in (DTMOffset(), nearest_neighbor_offset)
    ]


def compute_noisy_betti_numbers(rng, X, m):
    return DTMOffset(m).fit(add_outliers(X, rng)).betti_numbers_


def bench_betti_numbers(data_directory):
    print_table(
        "Correct Betti numbers in 10 clouds with 10% outliers, rotated and rescaled",
        ["Shape", "Betti numbers", "DTMOffset()", "Nearest-neighbor distance, m = 1/n"],
        (
            [name, SHAPES[name][1], *map_seeds(check_betti_recovery, 10, name).sum(axis=0)]
            for name in SHAPES
        ),
    )
    if data_directory is None:
        return
    X = np.load(data_directory / "shapes/human.npz")["X"]

    def format_betti_counts(m):
        counts = Counter(map(tuple, map_seeds(compute_noisy_betti_numbers, 2, X, m).tolist()))
        return ", ".join(f"{numbers} x {count}" for numbers, count in counts.items())

    print_table(
        "The human figure with 10% outliers, 2 draws",
        ["m", "Estimated Betti numbers"],
        ([m, format_betti_counts(m)] for m in (0.005, 0.001)),
    )
