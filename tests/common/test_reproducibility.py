"""A seed gives bitwise equal results with a cold or warm Numba cache, and in any job order."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skdtm import DTMOutlierScorer, DTMTransformer, MeasureCompressor


def make_samples(n_samples, n_features):
    return np.random.default_rng(0).normal(size=(n_samples, n_features))


def compute_dtm(n_samples, n_features, m, **params):
    return (
        DTMTransformer(m, verbose=1, **params)
        .fit(make_samples(n_samples, n_features))
        .transform(make_samples(n_samples, n_features) + 0.1)
    )


def compute_weighted_dtm(n_samples, n_features, m, **params):
    weights = np.random.default_rng(1).lognormal(size=n_samples)
    return (
        DTMTransformer(m, **params)
        .fit(make_samples(n_samples, n_features), sample_weight=weights)
        .transform(make_samples(n_samples, n_features))
    )


def compute_centers(n_samples, n_clusters):
    return (
        MeasureCompressor(n_clusters, random_state=0, verbose=1)
        .fit(make_samples(n_samples, 3))
        .cluster_centers_
    )


# Each small job precedes a large one, whose compiled kernels would also speed it up.
JOBS = {
    "small compression": lambda: compute_centers(4000, 50),
    "compression": lambda: compute_centers(8192, 130),
    "small search": lambda: DTMOutlierScorer("local").fit(make_samples(4000, 2)).training_scores_,
    "kd_tree": lambda: compute_dtm(9000, 2, 0.001),
    "tiled": lambda: compute_dtm(6000, 140, 0.001),
    "query_tree": lambda: compute_dtm(12_000, 2, 0.05),
    "weighted query_tree": lambda: compute_weighted_dtm(12_000, 2, 0.05),
    "brute_force_jit": lambda: compute_dtm(7000, 20, 0.5, n_jobs=2),
    "weighted brute_force_jit with q=3": lambda: compute_weighted_dtm(4000, 20, 0.02, q=3),
}


def print_digests(*names):
    digests = []
    for name in names:
        digests.append((name, hashlib.sha256(JOBS[name]().tobytes()).hexdigest()))
    print(json.dumps(digests))


def run_in_subprocess(statement, **environment):
    return subprocess.run(
        [sys.executable, "-c", f"from test_reproducibility import *; {statement}"],
        env=os.environ | environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=True,
    )


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """Run each job twice in a process with an empty cache, then in reverse order in another."""
    cache = str(tmp_path_factory.mktemp("cache"))
    first = run_in_subprocess("print_digests(*JOBS, *JOBS)", NUMBA_CACHE_DIR=cache)
    second = run_in_subprocess("print_digests(*reversed(JOBS))", NUMBA_CACHE_DIR=cache)
    return first, second


@pytest.mark.parametrize("job", JOBS)
def test_results_are_bitwise_independent_of_cache_and_job_order(job, processes):
    results = [pair for process in processes for pair in json.loads(process.stdout)]
    digests = [digest for name, digest in results if name == job]
    assert len(digests) == 3
    assert len(set(digests)) == 1


@pytest.mark.parametrize(
    "kernel",
    [
        "add_potentials_and_gradients",
        "split_nodes",
        "query_kneighbors",
        "refine_candidates",
        "traverse_query_tree",
        "reduce_rows",
    ],
)
def test_verbose_reports_compilation_only_with_empty_cache(kernel, processes):
    first, second = processes
    assert f"compiling {kernel}" in first.stderr
    assert "compiling" not in second.stderr


def test_large_jobs_run_with_jit_disabled():
    statement = (
        "print(compute_dtm(12_000, 2, 0.05).sum(), compute_dtm(9000, 2, 0.001).sum(), "
        "compute_centers(8192, 130).std())"
    )
    *sums, centers_std = map(
        float, run_in_subprocess(statement, NUMBA_DISABLE_JIT="1").stdout.split()
    )
    assert_allclose(sums, [JOBS["query_tree"]().sum(), JOBS["kd_tree"]().sum()], rtol=1e-9)
    assert centers_std == pytest.approx(make_samples(8192, 3).std(), rel=0.1)
