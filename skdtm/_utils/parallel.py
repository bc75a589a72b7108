"""Task execution through joblib or a thread pool, with one BLAS thread per task.

`Workers.map` runs long tasks on any joblib backend, and reports their progress. `map_chunks` runs
short ones, which may share arrays, on the threads of an enclosing `use_threads` block.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from numpy.typing import NDArray
from sklearn import config_context, get_config
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

# The verbosity of the current job, for code that has no access to the estimator.
is_verbose: ContextVar[bool] = ContextVar("is_verbose", default=False)
_active_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("active_pool", default=None)
_MAX_PENDING_CHUNKS = 64  # bounds the memory of the results that are not yet consumed


@contextmanager
def verbosity_context(verbose: int) -> Iterator[None]:
    """Set `is_verbose` in a block. A nested `verbose=0` does not override an outer verbose job."""
    token = is_verbose.set(bool(verbose) or is_verbose.get())
    try:
        yield
    finally:
        is_verbose.reset(token)


class _BlasLimit:
    """A reference-counted BLAS thread limit, shared by concurrent threads.

    OpenBLAS's limit is global to the process: threads that each saved and restored it would
    leave it at one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_holders = 0

    @cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def _release_ownership(self) -> None:
        # threadpoolctl 3.8 accepts changes only from the thread that set a limit, until that
        # thread exits a `with` block.
        with self._controller.limit():
            pass

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._n_holders == 0:
                self._limit = self._controller.limit(limits=1)
                self._release_ownership()
            self._n_holders += 1
        try:
            with self._controller.limit(limits=1):  # for a BLAS whose limit is thread-local
                yield
        finally:
            with self._lock:
                self._n_holders -= 1
                if self._n_holders == 0:
                    self._limit.restore_original_limits()
                    self._release_ownership()


limit_blas_threads = _BlasLimit()


@contextmanager
def use_threads(n_jobs: int | None) -> Iterator[None]:
    """Run the calling thread's `map_chunks` on `n_jobs` threads, within a block."""
    n_threads = effective_n_jobs(n_jobs)
    if n_threads == 1:
        yield
        return
    pool = ThreadPoolExecutor(min(n_threads, cpu_count()))
    try:
        with _active_pool.set(pool):
            yield
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # waiting would delay Ctrl-C


def map_chunks[Chunk, T](function: Callable[[Chunk], T], chunks: Iterable[Chunk]) -> Iterator[T]:
    """Yield `function(chunk)` in order. A nested call is serial."""
    pool = _active_pool.get()
    if pool is None:
        return map(function, chunks)
    chunks = iter(chunks)
    first_chunks = list(itertools.islice(chunks, 2))
    if len(first_chunks) < 2:
        return map(function, first_chunks)

    context = copy_context()  # holds `np.errstate` and `is_verbose`
    context.run(_active_pool.set, None)

    def run_chunk(chunk: Chunk) -> T:
        with limit_blas_threads():
            return context.copy().run(function, chunk)

    all_chunks = itertools.chain(first_chunks, chunks)
    return pool.map(run_chunk, all_chunks, buffersize=_MAX_PENDING_CHUNKS)


def run_chunks[Chunk](function: Callable[[Chunk], None], chunks: Iterable[Chunk]) -> None:
    """Call `function` as `map_chunks` does, for its side effects."""
    for _ in map_chunks(function, chunks):
        pass


def concatenate_chunks[Chunk](
    function: Callable[[Chunk], NDArray], chunks: Iterable[Chunk]
) -> NDArray:
    """Return the concatenated results of `map_chunks`."""
    results = list(map_chunks(function, chunks))
    return results[0] if len(results) == 1 else np.concatenate(results)


@dataclass(eq=False)
class _Job:
    """A function with the data and the settings that all its tasks share."""

    function: Callable[..., Any]
    shared: Any
    config: dict[str, Any]
    verbose: int

    def __sizeof__(self) -> int:
        # joblib sends an argument to a Dask cluster just once if it reports over 1 kB.
        return 1 << 20


def _run_task(job: _Job, task: tuple) -> Any:
    with limit_blas_threads(), config_context(**job.config), verbosity_context(job.verbose):
        return job.function(job.shared, *task)


class _SizedIterable(Sized, Iterable[tuple], Protocol):
    """A list, or a lazy iterable that creates each task when it is dispatched."""


class _ParallelWithProgress(Parallel):
    advance: Callable[[int], object]
    n_reported = 0

    def print_progress(self) -> None:
        """Advance the progress bar. joblib calls this as tasks complete, on every backend."""
        previous_count = self.n_reported
        self.n_reported = self.n_completed_tasks
        self.advance(self.n_reported - previous_count)


@dataclass(frozen=True)
class Workers:
    """An estimator's `n_jobs` and `verbose`."""

    n_jobs: int | None = None
    verbose: int = 0

    @property
    def shares_memory(self) -> bool:
        """Whether `map` runs its tasks in this process, so that they can modify `shared`."""
        backend, _ = get_active_backend(prefer="threads", require=None)
        return self.n_jobs == 1 or getattr(backend, "supports_sharedmem", False)

    @contextmanager
    def track_progress(
        self, label: str, total: int | None = None
    ) -> Iterator[Callable[..., object]]:
        """Yield a function that advances a progress bar."""
        if not self.verbose:  # even a disabled tqdm bar would start a thread
            yield lambda steps=1: None
            return
        with verbosity_context(self.verbose), tqdm(desc=label, total=total) as progress_bar:
            yield progress_bar.update

    def _collect[Result](self, results: Iterator[Result], label: str, total: int) -> list[Result]:
        """Return `results` as a list, and report the progress."""
        if not self.verbose:
            return list(results)
        collected = []
        with self.track_progress(label, total) as advance:
            for result in results:
                collected.append(result)
                advance()
        return collected

    def map[Result](
        self,
        function: Callable[..., Result],
        shared: Any,
        tasks: _SizedIterable,
        label: str,
        *,
        threads: bool = True,
        blas_bound: bool = False,
    ) -> list[Result]:
        """Return `function(shared, *task)` for each task.

        Callers split the work independently of `n_jobs`, so results do not depend on it. Pass
        `threads=False` for a `function` that holds the GIL. With `blas_bound=True`, serial
        execution does not limit the number of BLAS threads.
        """
        # joblib ignores the n_jobs of a `parallel_config` when it is given prefer="threads".
        n_jobs = 1 if len(tasks) == 1 else self.n_jobs
        if n_jobs is None:
            n_jobs = get_active_backend(prefer=None, require=None)[1]
        if n_jobs == 1 or effective_n_jobs(n_jobs) == 1:
            with nullcontext() if blas_bound else limit_blas_threads():
                return self._collect((function(shared, *task) for task in tasks), label, len(tasks))
        job = _Job(function, shared, get_config(), self.verbose or is_verbose.get())
        if threads and _active_pool.get() and self.shares_memory:  # joblib polls every 10 ms
            return self._collect(map_chunks(partial(_run_task, job), tasks), label, len(tasks))

        def run_parallel() -> list[Result]:
            backend_hint = {"prefer": "threads"} if threads else {}
            parallel = _ParallelWithProgress(n_jobs, batch_size=1, **backend_hint)
            with limit_blas_threads(), self.track_progress(label, len(tasks)) as parallel.advance:
                return parallel(delayed(_run_task)(job, task) for task in tasks)

        # Dask reruns the tasks of a dead worker, but cancels all if it held the job's only copy.
        for _ in range(2):
            with suppress(CancelledError):
                return run_parallel()
        return run_parallel()


SERIAL = Workers(1)  # for work inside a task, which must not start nested tasks
