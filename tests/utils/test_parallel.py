"""Identical results on every joblib backend, progress bars, BLAS thread limits and SIGINT."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from distributed import Client, LocalCluster
from joblib import parallel_config
from numpy.testing import assert_array_equal
from sklearn import config_context, get_config
from threadpoolctl import threadpool_info

import skdtm
from skdtm._utils.parallel import SERIAL, Workers, limit_blas_threads, map_chunks, use_threads

pytestmark = pytest.mark.usefixtures("two_blas_threads")
X = np.random.default_rng(0).normal(size=(12_000, 10))
JOBS = {
    "brute_force_jit": lambda **kw: skdtm.DTMTransformer(**kw).fit_transform(X),
    "query_tree": lambda **kw: (
        skdtm.DTMOutlierScorer(0.05, **kw).fit(X.reshape(-1, 2)[:30_000]).dtm_
    ),
    "barycenters": lambda **kw: skdtm.DTMTransformer(0.01, **kw).fit(X[:500]).barycenters(X),
    "split": lambda **kw: (
        skdtm.DTMSignatureTest(random_state=0, **kw).fit(X[:99], X[-99:]).null_distribution_
    ),
    "subsample": lambda **kw: (
        skdtm.DTMSignatureTest(method="subsample", n_resamples=200_000, random_state=0, **kw)
        .fit(X[:99], X[-99:])
        .null_distribution_
    ),
    "restarts": lambda **kw: (
        skdtm.MeasureCompressor(n_init=3, random_state=0, **kw).fit(X[:999]).cluster_centers_
    ),
    "partitions": lambda **kw: (
        skdtm.MeasureCompressor(1030, weights="uniform", random_state=0, **kw)
        .fit(X[:2000, :2])
        .cluster_centers_
    ),
    "clouds": lambda **kw: skdtm.DTMSignatureTransformer(**kw).transform(X.reshape(40, -1, 10)),
    "distance": lambda **kw: skdtm.energy_distance(X[:2000], X[-2000:], **kw),
    "offset": lambda **kw: skdtm.DTMOffset(resolution=30, **kw).fit(X[:, :3]).grid_values_,
}


@pytest.fixture(scope="module")
def serial_results():
    return {name: job() for name, job in JOBS.items()}


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_local_backends_match_serial_results(backend, serial_results, capsys):
    for name, job in JOBS.items():
        with parallel_config(backend):
            assert_array_equal(job(n_jobs=2, verbose=1), serial_results[name])
        assert "100%" in capsys.readouterr().err


def test_progress_is_shown_only_in_verbose_mode(capsys):
    for verbose in (0, 1):
        skdtm.MeasureCompressor(verbose=verbose).fit(X[:99])
        skdtm.MeasureFamilyCompressor(verbose=verbose).fit([X[:99]], [0])
        JOBS["split"](verbose=verbose)
        stderr = capsys.readouterr().err
        assert (
            ("Compressing" in stderr) == ("Resampling: 100%" in stderr) == bool(stderr) == verbose
        )


def test_tasks_run_with_one_blas_thread():
    thread_counts = Workers(2).map(
        lambda _: set(get_blas_thread_counts()), None, [()] * 4, "", blas_bound=True
    )
    assert thread_counts == [{1}] * 4


def test_chunks_run_in_order_on_pool_threads_with_callers_error_state():
    def describe_chunk(chunk):
        nested_threads = set(map_chunks(lambda _: threading.get_ident(), range(3)))
        assert nested_threads == {threading.get_ident()} != {threading.main_thread().ident}
        return chunk, np.geterr()["over"], set(get_blas_thread_counts())

    original_counts = get_blas_thread_counts()
    with use_threads(2), np.errstate(over="raise"):
        assert list(map_chunks(describe_chunk, range(5))) == [(i, "raise", {1}) for i in range(5)]
        assert get_blas_thread_counts() == original_counts


@pytest.mark.parametrize("m", ["auto", "local"])
@pytest.mark.parametrize("n_features", [2, 12])
def test_scorer_threads_match_serial_results(m, n_features, rng):
    X = rng.standard_t(4, (35_000, n_features))
    serial, threaded = (skdtm.DTMOutlierScorer(m, n_jobs=n_jobs).fit(X) for n_jobs in (1, 2))
    assert_array_equal(threaded.training_scores_, serial.training_scores_)
    assert threaded.offset_ == serial.offset_


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 100}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_dask_backend_matches_serial_results(client, serial_results):
    def count_executed_tasks():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    for name, job in JOBS.items():
        initial_count = count_executed_tasks()
        with parallel_config("dask"):
            assert_array_equal(job(), serial_results[name])
        assert count_executed_tasks() > initial_count + 1, name


def test_dask_serializes_shared_data_once(client):
    serializations = []

    class SharedData:
        def __reduce__(self):
            serializations.append(1)
            return (int, (7,))

    with parallel_config("dask"):
        assert Workers().map(pow, SharedData(), [(i,) for i in range(20)], "") == [
            7**i for i in range(20)
        ]
    assert 1 <= len(serializations) <= 2


def test_dask_recovers_from_killed_worker(client):
    queries = np.random.default_rng(1).normal(size=(60_000, 10))
    model, killed_pids = skdtm.DTMTransformer().fit(X), []

    def kill_busy_worker():
        while not killed_pids:
            states = client.run(lambda dask_worker: (len(dask_worker.state.executing), os.getpid()))
            killed_pids.extend([pid for n_executing, pid in states.values() if n_executing][:1])
        os.kill(killed_pids[0], signal.SIGTERM if os.name == "nt" else signal.SIGKILL)

    kill_thread = threading.Thread(target=kill_busy_worker, daemon=True)
    kill_thread.start()
    with parallel_config("dask"):
        actual = model.transform(queries)
    assert killed_pids
    assert_array_equal(actual, model.transform(queries))


def test_dask_retries_after_losing_only_replica_of_shared_data(client, tmp_path):
    def crash_once(marker_path):
        if not marker_path.exists():
            marker_path.touch()
            os._exit(1)
        return "done"

    client.wait_for_workers(2)
    with parallel_config("dask"):
        assert Workers().map(crash_once, tmp_path / "crashed", [(), ()], "") == ["done"] * 2


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "fit_statement",
    ["DTMOutlierScorer(0.05, n_jobs=2).fit(X)", "MeasureCompressor(30_000, tol=0).fit(X)"],
)
def test_sigint_interrupts_long_running_fit(fit_statement):
    program = (
        "import signal, numpy as np; from skdtm import *\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "X = np.random.default_rng(0).normal(size=(1_000_000, 12))\n"
        f"print(flush=True); {fit_statement}"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            process.stdout.readline()
            time.sleep(2)
            for _ in range(3):  # a signal delivered during a compiler callback is lost
                process.send_signal(signal.SIGINT)
                time.sleep(0.2)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()


@pytest.mark.parametrize("threads", [True, False])
@pytest.mark.parametrize(
    ("options", "expects_processes"),
    [
        ({}, None),
        ({"prefer": "threads"}, False),
        ({"prefer": "processes"}, None),
        ({"require": "sharedmem"}, False),
        ({"backend": "threading"}, False),
        ({"backend": "loky", "inner_max_num_threads": 1, "max_nbytes": 0, "mmap_mode": "r"}, True),
    ],
)
def test_workers_respect_parallel_config(options, expects_processes, threads):
    def get_execution_context(_):  # nested, since a worker process cannot import this module
        return os.getpid(), threading.get_ident(), get_config()["working_memory"]

    with parallel_config(n_jobs=2, **options), config_context(working_memory=7):
        contexts = Workers().map(get_execution_context, None, [()] * 4, "", threads=threads)
        assert set(SERIAL.map(get_execution_context, None, [()] * 4, "")) == {
            get_execution_context(None)
        }
        assert set(Workers(1).map(get_execution_context, None, [()] * 4, "")) == {
            get_execution_context(None)
        }
    assert get_execution_context(None)[:2] not in {context[:2] for context in contexts}
    assert {context[2] for context in contexts} == {7}
    expects_processes = not threads if expects_processes is None else expects_processes
    assert {context[0] != os.getpid() for context in contexts} == {expects_processes}


def test_worker_processes_accept_read_only_arrays(serial_results):
    with parallel_config("loky", n_jobs=2, max_nbytes=0):
        for name in ("brute_force_jit", "query_tree"):
            assert_array_equal(JOBS[name](), serial_results[name])


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_blas_limit_is_restored_when_last_thread_exits():
    original_counts, first_limit, second_limit = (
        get_blas_thread_counts(),
        limit_blas_threads(),
        limit_blas_threads(),
    )
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first_limit.__enter__).result()
        second_thread.submit(second_limit.__enter__).result()
        first_thread.submit(first_limit.__exit__, None, None, None).result()
        assert set(get_blas_thread_counts()) == {1}
        second_thread.submit(second_limit.__exit__, None, None, None).result()
    assert get_blas_thread_counts() == original_counts


def test_thread_local_blas_limit_is_set_in_every_thread(monkeypatch):
    """MKL, and OpenBLAS built with OpenMP, have thread-local limits."""
    limited_thread_ids = set()

    def record_limit(limits=None):
        limited_thread_ids.update([threading.get_ident()] if limits else [])
        return mock.MagicMock()

    monkeypatch.setattr(limit_blas_threads, "_controller", mock.Mock(limit=record_limit))
    assert (
        set(Workers(2).map(lambda _: threading.get_ident(), None, [()] * 4, ""))
        <= limited_thread_ids
    )
