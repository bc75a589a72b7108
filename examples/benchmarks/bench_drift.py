"""Level, power and speed of EnergyTest and DriftTest, on independent and dependent samples."""

import warnings
from unittest import mock

import numpy as np
import pandas as pd
from _harness import (
    draw_seed,
    list_rdatasets,
    load_rdataset,
    map_seeds,
    print_table,
    profile_in_subprocess,
    select_continuous_columns,
    time_call,
    time_interleaved,
)
from bench_signature import format_rate
from joblib import Parallel, delayed
from scipy.signal import lfilter
from scipy.spatial.distance import pdist
from scipy.stats import chi2_contingency, ks_2samp
from sklearn.datasets import load_digits

from skdtm import DriftTest, EnergyTest

DIGITS, LABELS = load_digits(return_X_y=True)

# Real datasets are sampled with replacement, so that the samples are independent.


def run_energy_test(X, Y, rng, exact=None, **params):
    """Return whether EnergyTest rejects. `exact` overrides the size-based choice of statistic."""
    test = EnergyTest(n_resamples=99, random_state=draw_seed(rng), **params)
    if exact is None:
        return test.fit(X, Y).reject_
    with mock.patch("skdtm.drift._energy.MAX_EXACT_SAMPLES", np.inf if exact else 0):
        return test.fit(X, Y).reject_


def make_gaussian_pair(n, rng, shift=0.0, scale=1.0, outlier_fraction=0.0):
    X, Y = rng.normal(size=(2, n, 10))
    Y[:, 0] += shift + 6 * (rng.random(n) < outlier_fraction)
    return X, scale * Y


def make_label_shift_pair(n, rng, excess):
    weights = 1 + excess * (LABELS == 0)
    X, Y = rng.choice(DIGITS, n), rng.choice(DIGITS, n, p=weights / weights.sum())
    return X + rng.normal(size=X.shape), Y + rng.normal(size=Y.shape)  # no duplicates


DISTRIBUTION_SHIFTS = {
    "One of 10 features shifted by 0.06": lambda n, rng: make_gaussian_pair(n, rng, shift=0.06),
    "10 features scaled by 1.03": lambda n, rng: make_gaussian_pair(n, rng, scale=1.03),
    "Digits, with 1.25 times the zeros": lambda n, rng: make_label_shift_pair(n, rng, 0.25),
    "1% of samples from a new cluster": lambda n, rng: make_gaussian_pair(
        n, rng, outlier_fraction=0.01
    ),
}


def run_compress_then_test(X, Y, rng, g):
    """Run CTT with EnergyTest's Gaussian kernel. Each increment of `g` doubles the coreset size."""
    from goodpoints.ctt import ctt

    bandwidth = np.sqrt(2) * np.median(pdist(np.vstack([X[:250], Y[:250]])))
    seeds = {"null_seed": draw_seed(rng), "statistic_seed": draw_seed(rng)}
    return ctt(X, Y, g, B=99, lam=bandwidth, **seeds).rejects


def run_exact_and_approximate_tests(rng, change):
    # CTT drops samples unless its bin size is a power of four.
    X, Y = DISTRIBUTION_SHIFTS[change](4096, rng)
    seed = draw_seed(rng)  # the same permutations, so that only the statistic differs
    rejections = [
        run_energy_test(X, Y, np.random.default_rng(seed), exact) for exact in (True, False)
    ]
    rejections.append(run_energy_test(X, Y, rng, False, kernel="gaussian"))
    return rejections + [run_compress_then_test(X, Y, rng, g) for g in (0, 2)]


def bench_energy_test_power(data_directory, n_runs=20):
    print_table(
        f"Power at 4,096 against 4,096, {n_runs} runs. CTT is Compress Then Test",
        ["Change", "Exact", "Nyström", "Nyström, Gaussian", "CTT, g = 0", "CTT, g = 2"],
        (
            [
                change,
                *map(format_rate, map_seeds(run_exact_and_approximate_tests, n_runs, change).T),
            ]
            for change in DISTRIBUTION_SHIFTS
        ),
    )


def run_energy_test_implementations(rng, shift, scale):
    from dcor.homogeneity import energy_test
    from hyppo.ksample import Energy

    X, Y = make_gaussian_pair(100, rng, shift, scale)
    baseline_results = (
        energy_test(X, Y, num_resamples=99, random_state=draw_seed(rng)),
        Energy().test(X, Y),
    )
    return run_energy_test(X, Y, rng), *(result.pvalue <= 0.05 for result in baseline_results)


def bench_energy_test_speed(data_directory):
    from dcor.homogeneity import energy_test
    from hyppo.ksample import Energy

    rng = np.random.default_rng(0)
    run_energy_test_implementations(rng, 0, 1)  # compilation is not counted
    X, Y = make_gaussian_pair(2000, rng)
    skdtm_seconds, hyppo_seconds = time_interleaved(
        lambda: EnergyTest().fit(X, Y), lambda: Energy().test(X, Y)
    )
    seconds_at_9, seconds_at_59 = (
        time_call(lambda n=n: energy_test(X, Y, num_resamples=n))[0] for n in (9, 59)
    )
    baseline_seconds = {
        "dcor, extrapolated from 9 and 59 resamples": seconds_at_9
        + (seconds_at_59 - seconds_at_9) * 990 / 50,
        "hyppo, with its chi-squared approximation and no resamples": hyppo_seconds,
    }
    print_table(
        "The energy test at 2,000 against 2,000 with 10 features, 999 resamples",
        ["Baseline", "Seconds", "EnergyTest", "Ratio"],
        (
            [name, seconds, skdtm_seconds, f"{seconds / skdtm_seconds:.1f}x faster"]
            for name, seconds in baseline_seconds.items()
        ),
    )


def make_grouped_samples(rng):
    return (rng.normal(size=(60, 1, 3)) + rng.normal(size=(60, 10, 3))).reshape(-1, 3)


def make_autoregressive_series(rng, correlation, n):
    noise = rng.normal(size=(n + 500, 3))
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=0)[500:]


DEPENDENT_SAMPLES = {
    "30 subjects x 10 observations, with groups": lambda rng: (
        make_grouped_samples(rng),
        np.arange(600) // 10,
    ),
    "The same, without groups": lambda rng: (make_grouped_samples(rng), None),
    **{
        f"{n // 2} time steps, autocorrelation {r}": lambda rng, r=r, n=n: (
            make_autoregressive_series(rng, r, n),
            None,
        )
        for n, r in [(1000, 0.5), (1000, 0.9), (1000, 0.98), (100, 0.5)]
    },
}


def run_both_tests(rng, case):
    samples, groups = DEPENDENT_SAMPLES[case](rng)
    X, Y = np.split(samples, 2)
    tests = [
        test_class(n_resamples=99, random_state=draw_seed(rng))
        for test_class in (EnergyTest, DriftTest)
    ]
    with warnings.catch_warnings(action="ignore"):
        return [
            test.fit(X, Y + shift * np.eye(3)[0], groups).reject_
            for shift in (0, 1)
            for test in tests
        ]


def bench_autocorrelation(data_directory, n_runs=400):
    print_table(
        f"Rejection rate on dependent observations, {n_runs} runs",
        [
            "Each sample",
            "No change: EnergyTest",
            "DriftTest",
            "Shift of 1: EnergyTest",
            "DriftTest",
        ],
        (
            [case, *map(format_rate, map_seeds(run_both_tests, n_runs, case).T)]
            for case in DEPENDENT_SAMPLES
        ),
    )


def replace_random_values(values, fraction, replacement, rng):
    return values.where(rng.random(len(values)) > fraction, replacement)


COLUMN_CHANGES = {
    "None": lambda values, rng: values,
    "Shifted by 0.2 standard deviations": lambda values, rng: values + 0.2 * values.std(),
    "Scaled by 1.3": lambda values, rng: 1.3 * values - 0.3 * values.mean(),
    "5% set to a constant": lambda values, rng: replace_random_values(
        values, 0.05, values.mean(), rng
    ),
    "5% multiplied by 100": lambda values, rng: replace_random_values(
        values, 0.05, 100 * values, rng
    ),
    "5% missing": lambda values, rng: replace_random_values(values, 0.05, np.nan, rng),
    "Permuted": lambda values, rng: rng.permutation(values),
}


def detect_with_drift_test(X, Y, rng):
    test = DriftTest(random_state=draw_seed(rng)).fit(X, Y)
    return test.reject_, X.columns[test.column_pvalues_ <= 0.05]


def detect_with_univariate_tests(X, Y, rng):
    """Test numeric columns with Kolmogorov-Smirnov and others with chi-square (Bonferroni)."""

    def compute_pvalue(x, y):
        if x.dtype.kind in "iuf":
            return ks_2samp(x.dropna(), y.dropna(), method="asymp").pvalue
        counts = pd.concat([x.value_counts(), y.value_counts()], axis=1).fillna(0)
        return chi2_contingency(counts).pvalue if len(counts) else 1

    drifted_columns = [name for name in X if compute_pvalue(X[name], Y[name]) <= 0.05 / X.shape[1]]
    return bool(drifted_columns), drifted_columns


def detect_with_evidently(X, Y, rng):
    """Run evidently's default tests, which are unadjusted. Any drifted column is a rejection."""
    from evidently import Report
    from evidently.metrics import ValueDrift

    names = [name for name in X if X[name].dtype.kind in "iuf" or X[name].nunique() <= 50]
    report = Report([ValueDrift(column=name) for name in names], include_tests=True)
    tests = report.run(current_data=Y[names], reference_data=X[names]).dict()["tests"]
    drifted_columns = [
        name for name, test in zip(names, tests, strict=True) if test["status"] == "FAIL"
    ]
    return bool(drifted_columns), drifted_columns


METHODS = {
    "DriftTest": detect_with_drift_test,
    "Univariate tests": detect_with_univariate_tests,
    "evidently": detect_with_evidently,
}


def evaluate_detectors(name, rng):
    """Return, per change and method, whether it rejects and whether it reports only that column."""
    frame = load_rdataset(name, 1000, rng).dropna(axis=1, thresh=100)
    X, Y = frame[::2], frame[1::2]
    if not select_continuous_columns(X):
        return []
    results = []
    for change in COLUMN_CHANGES.values():
        column = rng.choice(select_continuous_columns(X))
        changed = Y.assign(**{column: change(Y[column].astype(float), rng)})
        with warnings.catch_warnings(action="ignore"):
            detections = [method(X, changed, rng) for method in METHODS.values()]
        results.append(
            [
                (rejected, list(drifted_columns) == [column])
                for rejected, drifted_columns in detections
            ]
        )
    return [results]


def bench_drift_power(data_directory):
    names = list_rdatasets(data_directory)[1::2]  # all statistics but one were tuned on the rest
    rngs = np.random.default_rng(0).spawn(2 * len(names))
    runs = Parallel(-1)(map(delayed(evaluate_detectors), 2 * names, rngs, strict=False))
    rates = np.mean([run for dataset_runs in runs for run in dataset_runs], axis=0)
    print_table(
        f"Rejection rate (and column accuracy) on {len(names)} tables, two draws of each",
        ["Change to one column", *METHODS],
        (
            [
                change,
                *(
                    f"{rejection_rate:.2f} ({localization_rate:.2f})"
                    for rejection_rate, localization_rate in change_rates
                ),
            ]
            for change, change_rates in zip(COLUMN_CHANGES, rates, strict=True)
        ),
    )


def make_mixed_frames(n):
    """Return two frames of 16 numeric (2% missing) and 4 text columns, and the generator."""
    rng = np.random.default_rng(0)
    numeric = pd.DataFrame(rng.lognormal(size=(2 * n, 16))).add_prefix("number")
    categorical = pd.DataFrame(rng.choice(list("abcdefgh"), (2 * n, 4))).add_prefix("word")
    frame = numeric.mask(rng.random(numeric.shape) < 0.02).join(categorical)
    return frame[:n], frame[n:], rng


def prepare_drift_task(n):
    args = make_mixed_frames(n)
    return lambda: detect_with_drift_test(*args)


def bench_drift_speed(data_directory):
    def compute_row(n):
        args = make_mixed_frames(n)
        skdtm_seconds, *baseline_seconds = time_interleaved(
            *(lambda method=method: method(*args) for method in METHODS.values()), timeout=20
        )
        ratios = (f"{seconds:.3g} ({seconds / skdtm_seconds:.2g}x)" for seconds in baseline_seconds)
        return [n, skdtm_seconds, *ratios, profile_in_subprocess(prepare_drift_task, n)[1]]

    print_table(
        "Seconds on 20 columns (and time ratio to DriftTest)",
        ["Rows per table", *METHODS, "Peak MB of DriftTest"],
        map(compute_row, (500, 20_000, 200_000)),
    )
