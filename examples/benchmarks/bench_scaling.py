"""Time and memory as the number of samples grows, and on a local Dask cluster."""

import itertools
import os
import time
from unittest import mock

import joblib
import numpy as np
from _harness import print_table, profile_in_subprocess, read_memory_mb, time_call
from bench_audit import make_audit_frame
from bench_dtm import compile_kernels, make_points

from skdtm import (
    DriftTest,
    DTMOutlierScorer,
    DTMTransformer,
    EnergyTest,
    MeasureCompressor,
    TableAuditor,
)

# Each value is (function of X, maximum number of samples, number of features).
TASKS = {
    "DTMOutlierScorer()": (lambda X: DTMOutlierScorer().fit_predict(X), 10_000_000, 10),
    'DTMOutlierScorer("local")': (lambda X: DTMOutlierScorer("local").fit(X), 10_000_000, 10),
    "MeasureCompressor(256)": (lambda X: MeasureCompressor(256).fit(X), 10_000_000, 10),
    "DTMTransformer(), 2 features": (lambda X: DTMTransformer().fit_transform(X), 1_000_000, 2),
    "DTMTransformer(), 8 features": (lambda X: DTMTransformer().fit_transform(X), 100_000, 8),
    "DTMTransformer(max_samples=4096)": (
        lambda X: DTMTransformer(max_samples=4096).fit_transform(X),
        1_000_000,
        8,
    ),
}


def prepare_task(name, n):
    task, _, d = TASKS[name]
    compile_kernels()
    task(make_points("Gaussian", 20_000, d))
    X = make_points("Gaussian", n, d)
    return lambda: task(X)


def bench_scaling(data_directory):
    def compute_row(name):
        _, n, d = TASKS[name]
        (small_seconds, _, _), (large_seconds, peak_mb, _) = (
            profile_in_subprocess(prepare_task, name, size) for size in (n // 10, n)
        )
        return name, f"{n:,} x {d}", large_seconds, peak_mb, f"{large_seconds / small_seconds:.1f}x"

    print_table(
        "Time and the process's peak memory, the data included",
        ["Estimator", "Shape", "Seconds", "MB", "Time over that of a tenth of the samples"],
        map(compute_row, TASKS),
    )


@mock.patch.dict(os.environ)  # Dask sets a variable that would slow later processes' allocations
def bench_dask_cluster(data_directory):
    from distributed import Client

    X, frame = make_points("Gaussian", 2_000_000, 10), make_audit_frame(400_000)
    tasks = {
        "DTMOutlierScorer, 2,000,000 x 10": lambda: DTMOutlierScorer().fit(X).training_scores_,
        "TableAuditor, 400,000 x 20": lambda: TableAuditor().fit_transform(frame),
        "DriftTest, 200,000 x 20 a side": lambda: (
            DriftTest(random_state=0).fit(frame[::2], frame[1::2]).column_pvalues_
        ),
        "EnergyTest, 200,000 x 10 a side": lambda: (
            EnergyTest(random_state=0).fit(X[:200_000], X[-200_000:]).null_distribution_
        ),
    }

    def compute_row(name, task):
        task()
        local_seconds, expected = time_call(task)
        with Client(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as client:
            with joblib.parallel_config("dask"):
                task()  # the workers import the package
                start, actual = time.perf_counter(), task()
                seconds = time.perf_counter() - start
            peak_mb = max(client.run(read_memory_mb, "VmHWM").values())
        return (
            name,
            local_seconds,
            seconds,
            peak_mb,
            "yes" if np.array_equal(actual, expected) else "no",
        )

    print_table(
        "On a Dask cluster of two processes",
        ["Work", "Seconds alone", "On the cluster", "A worker's peak MB", "The same result"],
        itertools.starmap(compute_row, tasks.items()),
    )
