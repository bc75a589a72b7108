"""The default filter on gross errors, and on clean data that resembles noise."""

import numpy as np
from _harness import map_seeds, print_table
from bench_outliers import FILTERS, make_noisy_blobs, predict_outlier_mask


def add_wide_noise(X, rng):
    X[:60] += rng.normal(scale=3000, size=X[:60].shape)
    return X, 60


def add_sentinel_values(X, rng):
    X[:45, 1] = -9999
    return X, 45


def add_unit_errors(X, rng):
    X[:9] *= 100
    return X, 9


def add_wide_cluster(X, rng):
    X[:60] = rng.normal(120, 5, X[:60].shape)
    return X, 60


def draw_log_uniform(X, rng):
    return np.exp(rng.uniform(0, 7, (len(X), 1))), len(X)


# Each maps blobs to the samples, and the number of the first ones that are examined.
CASES = {
    "Outliers: 4% of very wide noise": add_wide_noise,
    "Outliers: -9999 in one feature of 3% of the samples": add_sentinel_values,
    "Outliers: 9 samples multiplied by 100": add_unit_errors,
    "Inliers: a cluster of 4%, five times as wide": add_wide_cluster,
    "Inliers: a log-uniform feature": draw_log_uniform,
}


def compute_dropped_fractions(rng, name):
    blobs = make_noisy_blobs(rng, rng.integers(2, 13), noise_fraction=0)[0] + 50
    X, n_examined = CASES[name](blobs, rng)
    return [predict_outlier_mask(detector, X)[:n_examined].mean() for detector in FILTERS.values()]


def bench_gross_errors(data_directory):
    print_table(
        "Fraction dropped among 1,500 samples, over 20 draws",
        ["Samples", *FILTERS],
        (
            (name, *map("{:.1%}".format, map_seeds(compute_dropped_fractions, 20, name).mean(0)))
            for name in CASES
        ),
    )
