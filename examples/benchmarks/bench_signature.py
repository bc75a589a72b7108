"""Level, power, robustness, interval coverage and speed of the signature test."""

import numpy as np
from _harness import draw_seed, map_seeds, print_table, rotate_randomly, time_interleaved
from bench_dtm import compile_kernels
from scipy.stats import ks_2samp

from skdtm import (
    DTMSignatureTest,
    DTMTransformer,
)
from skdtm.datasets import make_circle, make_spiral

MASSES = [0.01, 0.05, 0.25]


def sample_with_distant_cluster(n, rng):
    X = rng.normal(size=(n, 2))
    return np.where(rng.random((n, 1)) < 0.05, 10 + 0.01 * X, X)


def sample_with_sentinels(n, rng, fraction):
    return np.where(rng.random((n, 2)) < fraction / 2, -999, rng.normal(size=(n, 2)))


DISTRIBUTIONS = {
    "Spiral": lambda n, rng: make_spiral(n, random_state=draw_seed(rng)),
    "Gaussian, 1-D": lambda n, rng: rng.normal(size=(n, 1)),
    "Gaussian, 10-D": lambda n, rng: rng.normal(size=(n, 10)),
    "Gaussian, 100-D": lambda n, rng: rng.normal(size=(n, 100)),
    "Circle": lambda n, rng: make_circle(n, noise=0, random_state=draw_seed(rng)),
    "Student's t, 3 degrees": lambda n, rng: rng.standard_t(3, (n, 2)),
    "5 x 5 lattice": lambda n, rng: rng.integers(5, size=(n, 2)).astype(float),
    "Distant cluster of mass m": sample_with_distant_cluster,
    "Cauchy": lambda n, rng: rng.standard_cauchy((n, 2)),
    "Log-normal": lambda n, rng: rng.lognormal(0, 1.5, (n, 2)),
    "One sentinel value per 300 points": lambda n, rng: sample_with_sentinels(n, rng, 1 / 300),
    "One sentinel value per 5,000 points": lambda n, rng: sample_with_sentinels(n, rng, 1 / 5000),
}


def format_rate(rejections):
    rate = np.mean(rejections)
    return f"{rate:.3f} ± {np.sqrt(rate * (1 - rate) / len(rejections)):.3f}"


def run_signature_test(X, Y, rng, n_resamples=39, **params):
    Y = rotate_randomly(Y, rng) + rng.normal(size=Y.shape[1])
    test = DTMSignatureTest(n_resamples=n_resamples, random_state=draw_seed(rng), **params)
    return test.fit(X, Y).reject_


def run_null_test(rng, distribution, m, n_x, n_y):
    return run_signature_test(
        DISTRIBUTIONS[distribution](n_x, rng), DISTRIBUTIONS[distribution](n_y, rng), rng, m=m
    )


def bench_signature_level(data_directory, n_runs=1000):
    sizes = [(60, 60), (200, 200), (600, 600), (100, 300), (60, 6000)]

    def compute_row(distribution, m):
        rates = (map_seeds(run_null_test, n_runs, distribution, m, *n).mean() for n in sizes)
        return distribution, *rates

    for m in (0.05, MASSES):
        print_table(
            f"Type I error of the signature test at alpha = 0.05, m = {m}, {n_runs:,} runs",
            ["Distribution", *(f"{n_x} and {n_y:,}" for n_x, n_y in sizes)],
            (compute_row(distribution, m) for distribution in DISTRIBUTIONS),
        )


def add_outliers(X, kind, rng):
    """Return `X` with one row, or 2% of its rows, replaced by outliers."""
    low, high = X.min(axis=0), X.max(axis=0)
    shape = (len(X) // 50, X.shape[1])
    outliers = {
        "No outliers": X[:0],
        "One distant point": 10 * (high - low)[None],
        "2% distant": 10 * (high - low) * rng.normal(size=shape),
        "2% in one distant cluster": (high - low) * rng.normal(2, 0.001, shape),
        "2% in the bounding box": rng.uniform(low, high, shape),
    }[kind]
    return np.vstack([outliers, X[len(outliers) :]])


def run_contaminated_test(rng, points, kind, stretch):
    samples = [rng.choice(points, 500, replace=False) for _ in range(2)]
    samples[1][:, np.ptp(points, axis=0).argmax()] *= stretch
    index = rng.integers(2)
    samples[index] = add_outliers(samples[index], kind, rng)
    return run_signature_test(*samples, rng)


def run_repeated_test(rng, points, min_count, max_count):
    samples = [
        rng.choice(points, 200, replace=False).repeat(
            rng.integers(min_count, max_count + 1, 200), 0
        )
        for _ in range(2)
    ]
    return run_signature_test(*samples, rng)


def bench_signature_robustness(data_directory, n_runs=200):
    if data_directory:
        name, points = "a human figure", np.load(data_directory / "shapes/human.npz")["X"]
    else:
        name, points = "a spiral", make_spiral(20_000, random_state=0)
    kinds = [
        "No outliers",
        "One distant point",
        "2% distant",
        "2% in one distant cluster",
        "2% in the bounding box",
    ]
    print_table(
        f"Rejection rate on 500 points of {name}, with outliers in one sample",
        ["Outliers", f"Same shape ({n_runs} runs)", f"Stretched by 25% ({n_runs // 2})"],
        (
            [
                kind,
                format_rate(map_seeds(run_contaminated_test, n_runs, points, kind, 1)),
                format_rate(map_seeds(run_contaminated_test, n_runs // 2, points, kind, 1.25)),
            ]
            for kind in kinds
        ),
    )
    print_table(
        f"Type I error on 200 points of {name}, with duplicates",
        ["Occurrences of each point", f"Rejection rate ({n_runs} runs)"],
        (
            [label, format_rate(map_seeds(run_repeated_test, n_runs, points, *counts))]
            for label, counts in {"2": (2, 2), "3": (3, 3), "1 to 5": (1, 5)}.items()
        ),
    )


def run_scaled_test(rng, n, scale):
    X, Y = rng.normal(size=(2, n, 2))
    return run_signature_test(X, scale * Y, rng, 199)


def bench_signature_small_samples(data_directory, n_runs=500):
    print_table(
        f"Rejection rate on small Gaussian samples in 2-D, {n_runs} runs",
        ["Sample size", "Same scale", "Scaled by 1.3"],
        (
            [n, *(format_rate(map_seeds(run_scaled_test, n_runs, n, scale)) for scale in (1, 1.3))]
            for n in (30, 100)
        ),
    )


def estimate_effect_size(rng, distribution, n_x, n_y, scale):
    X, Y = (DISTRIBUTIONS[distribution](n, rng) for n in (n_x, n_y))
    test = DTMSignatureTest(n_resamples=39, random_state=draw_seed(rng)).fit(X, scale * Y)
    return test.effect_size_, *test.confidence_interval()


def bench_signature_coverage(data_directory, n_runs=200):
    def compute_row(distribution, n_x, n_y, scale):
        estimates, lows, highs = map_seeds(
            estimate_effect_size, n_runs, distribution, n_x, n_y, scale
        ).T
        effect_size = 2 * (scale - 1) / (scale + 1)
        coverage = format_rate((lows <= effect_size) & (effect_size <= highs))
        sizes = f"{n_x} and {n_y}"
        return distribution, sizes, effect_size, estimates.mean(), coverage, np.mean(highs - lows)

    cases = [
        ("Spiral", 200, 200, 1.0),
        ("Spiral", 200, 200, 1.1),
        ("Spiral", 200, 200, 2.0),
        ("Gaussian, 10-D", 200, 200, 1.25),
        ("Gaussian, 1-D", 30, 30, 1.5),
        ("Student's t, 3 degrees", 100, 300, 1.25),
        ("Cauchy", 200, 200, 1.5),
    ]
    print_table(
        f"The effect size of a scaled copy, and its 95% interval, {n_runs} runs",
        ["Distribution", "Sample sizes", "True value", "Mean estimate", "Coverage", "Mean width"],
        (compute_row(*case) for case in cases),
    )


def make_spiral_pair(rng, v):
    return [make_spiral(2000, angle, random_state=draw_seed(rng)) for angle in (10, v)]


def run_published_tests(rng, v):
    X, Y = make_spiral_pair(rng, v)
    pair_distances = [np.linalg.norm(sample[::2] - sample[1::2], axis=1) for sample in (X, Y)]
    subsample_rejects = run_signature_test(X, Y, rng, 999, method="subsample", subsample_size=20)
    return subsample_rejects, ks_2samp(*pair_distances, method="asymp").pvalue <= 0.05


def run_default_test(rng, v):
    return run_signature_test(*make_spiral_pair(rng, v), rng)


def bench_signature_power(data_directory):
    published_rates = {
        10: 0.05,
        11: "",
        12: "",
        15: 0.525,
        20: 0.884,
        30: 0.987,
        40: 0.977,
        100: 0.985,
    }
    print_table(
        "Rejection rate of the spiral v against v = 10, N = 2,000",
        ["v", "Paper", "subsample, n = 20 (150 runs)", "KS (150)", "Default (20)"],
        (
            [
                v,
                published_rate,
                *map(format_rate, map_seeds(run_published_tests, 150, v).T),
                format_rate(map_seeds(run_default_test, 20, v)),
            ]
            for v, published_rate in published_rates.items()
        ),
    )


def run_subsampled_and_full_tests(rng):
    X, Y = rng.normal(size=(5000, 3)), 1.15 * rng.normal(size=(150, 3))
    return run_signature_test(X[:150], Y, rng, 99), run_signature_test(X, Y, rng, 99)


def bench_signature_unequal_sizes(data_directory):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(5000, 3)), 1.15 * rng.normal(size=(150, 3))
    subsamples = [X[rng.choice(5000, 150, replace=False)] for _ in range(10)]
    pvalues = [
        [
            DTMSignatureTest(random_state=i).fit(sample, Y).pvalue_
            for i, sample in enumerate(samples)
        ]
        for samples in (subsamples, [X] * 10)
    ]
    powers = map_seeds(run_subsampled_and_full_tests, 100).T
    print_table(
        "5,000 Gaussian points in 3-D against 150 scaled by 1.15",
        ["Points used of the 5,000", "p over ten seeds, one pair of samples", "Power, 100 pairs"],
        (
            [name, f"{min(p):.3f} to {max(p):.3f}", format_rate(rejections)]
            for name, p, rejections in zip(["150 at random", "All"], pvalues, powers, strict=True)
        ),
    )


def bench_signature_speed(data_directory):
    def compute_row(n, d):
        X, Y = np.random.default_rng(0).normal(size=(2, n, d))
        test_seconds, dtm_seconds = time_interleaved(
            lambda: DTMSignatureTest().fit(X, Y),
            lambda: [DTMTransformer().fit_transform(sample) for sample in (X, Y)],
        )
        return f"{n:,} x {d}", test_seconds, f"{test_seconds / dtm_seconds:.1f}x"

    compile_kernels()
    print_table(
        "Speed of the signature test, 999 resamples",
        ["Each sample", "Seconds", "Time ratio to its two DTMs"],
        [compute_row(2000, 2), compute_row(8192, 10), compute_row(100_000, 2)],
    )
