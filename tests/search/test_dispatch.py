"""Tests of algorithm selection, fast paths and JIT compilation."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import reference
from helpers.data import CLOUD_KINDS, make_cloud
from helpers.mocks import force_algorithm, spy_on
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from skdtm import DTMOutlierScorer, DTMTransformer
from skdtm._search import brute_force, index, kd_tree_jit, query_tree, query_tree_jit, reduction_jit
from skdtm._search.kd_tree import KDTree, KDTreeSearch
from skdtm._search.scan import scan_kneighbors
from skdtm._utils import pairwise
from skdtm._utils.parallel import SERIAL


def get_selected_search(model, queries):
    with spy_on(index, "call_search") as call:
        model.transform(queries)
    search = call.call_args.args[0]
    return type(search).__name__ + " compiled" * getattr(search, "compiled", False)


@pytest.mark.parametrize(
    ("shape", "params", "expected"),
    [
        ((30_000, 3), {"m": 0.0002}, "KDTreeSearch"),
        ((4000, 2), {"m": 0.002}, "SciPyTreeSearch"),
        ((30_000, 2), {}, "QueryTreeSearch"),
        ((20_000, 2), {"metric": "manhattan"}, "QueryTreeSearch"),
        ((20_000, 2), {"metric": "haversine"}, "QueryTreeSearch"),
        ((10_000, 20), {}, "EuclideanBlockSearch compiled"),
        ((10_000, 20), {"metric": "cosine"}, "EuclideanBlockSearch compiled"),
        ((12_000, 20), {"m": 0.001}, "SelfJoinSearch"),
        ((6000, 200), {"m": 0.001, "metric": "cosine"}, "SelfJoinSearch"),
        ((1500, 20), {}, "EuclideanBlockSearch"),
    ],
)
def test_cost_model_selects_expected_algorithm(shape, params, expected, rng):
    X = rng.normal(size=shape) / 5
    assert get_selected_search(DTMTransformer(**params).fit(X), X) == expected


def test_single_query_reuses_cached_tree_and_scale(rng):
    X = rng.normal(size=(20_000, 3))
    model = DTMTransformer(0.0002).fit(X)
    assert get_selected_search(model, X[:1] + 1) == "KDTreeSearch"
    with spy_on(kd_tree_jit, "build_tree") as build, spy_on(index, "compute_safe_scale") as scale:
        model.transform(X[1:2] + 1)
    assert build.call_count == scale.call_count == 0


def test_training_samples_are_searched_once(rng):
    X = rng.normal(size=(500, 2))
    with spy_on(index.NeighborIndex, "compute_power_means") as search:
        DTMOutlierScorer(0.05, contamination=0.1).fit(X).predict(X)
    assert search.call_count == 1


def test_duplicate_queries_are_searched_once(rng):
    X = rng.normal(size=(50, 2))
    with spy_on(index.NeighborIndex, "compute_power_means") as search:
        DTMTransformer().fit(X).transform((X + 1).repeat(9, axis=0))
    assert len(search.call_args.args[1]) == 50


def test_accurate_product_is_not_recomputed(rng):
    X = rng.normal(size=(1000, 30))
    with spy_on(pairwise.SquaredDistances, "_recompute_entries") as recompute_spy:
        DTMTransformer().fit_transform(X)
    assert recompute_spy.call_count == 0


@pytest.mark.parametrize("q", [2, np.inf])
def test_query_tree_sets_both_bounds_and_rarely_retries(q, rng):
    X = rng.normal(size=(20_000, 2))
    with (
        spy_on(query_tree.QueryTreeSearch, "_reduce") as reduce_spy,
        spy_on(query_tree_jit, "traverse_query_tree") as kernel,
    ):
        DTMTransformer(q=q).fit_transform(X)
    assert sum(len(call.args[1]) for call in reduce_spy.call_args_list) < 1.05 * len(X)
    box_buffers = kernel.call_args_list[0].args[-1]
    assert np.mean(box_buffers.upper_bounds < np.inf) > 0.9
    assert np.mean(box_buffers.lower_bounds > 0) > 0.9


@pytest.mark.parametrize("q", [1, 2])
def test_query_tree_retries_failed_speculation(q, rng):
    X, weights = rng.normal(size=(6000, 2)), rng.lognormal(0, 3, 6000)
    with force_algorithm("query_tree"), spy_on(query_tree.QueryTreeSearch, "_reduce") as reduce_spy:
        actual = DTMTransformer(0.2, q=q).fit(X, sample_weight=weights).transform(X)[:, 0]
    retried = [call.args[1] for call in reduce_spy.call_args_list if not call.args[3]]
    rows = np.flatnonzero(np.isin(X[:, 0], np.vstack(retried)[:100, 0]))
    assert_allclose(actual[rows], reference.compute_dtm(X, X[rows], 0.2, q, weights), 1e-9)


def test_product_chunk_size_is_bounded():
    for n, d in ((100, 3), (20_000, 20), (1_000_000, 784)):
        assert (
            1
            <= brute_force.compute_product_chunk_size(np.broadcast_to(0.0, (n, d)))
            <= 16_000_000 / n
        )


def run_in_subprocess(program, **environment):
    subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        cwd=Path(__file__).parent.parent,
        check=True,
    )


def test_small_jobs_do_not_import_numba():
    run_in_subprocess(
        "import runpy, sys, threading; runpy.run_path('../examples/quickstart.py');"
        "import numpy as np, skdtm; X = np.random.default_rng(0).normal(size=(5000, 3));"
        "[skdtm.DTMOutlierScorer(m).fit(X) for m in ('auto', 'local', 'local')];"
        "skdtm.DTMTransformer(0.2).fit_transform(X);"
        "assert 'numba' not in sys.modules; assert threading.active_count() == 1"
    )


BOUNDS_CHECK_SCRIPT = """
import numba.core.caching, numpy as np
from helpers import data, mocks, reference
from skdtm import DTMTransformer
from skdtm._search.scan import NeighborIndex, scan_kneighbors

# Simulate a read-only install without a home directory: no cache directory is writable.
numba.core.caching._CacheLocator.from_function = classmethod(lambda *arguments: None)
numba.core.caching.CacheImpl._locator_classes = [numba.core.caching._CacheLocator]
rng = np.random.default_rng(0)
for kind in data.CLOUD_KINDS:
    for n, d, m, q in ((1, 1, 1, 2), (9, 2, 0.3, 1), (3000, 2, 0.1, 2), (1200, 3, 1, np.inf)):
        X, w = data.make_cloud(kind, n, d, rng), rng.lognormal(0, 2, n)
        for algorithm in ("query_tree", "brute_force_jit", "kd_tree", "tiled"):
            with mocks.force_algorithm(algorithm):
                model = DTMTransformer([m, m / 2, m / 9], q=q).fit(X, sample_weight=w)
                actual = model.transform(X[:20] if algorithm in ("kd_tree", "tiled") else X)
            expected = reference.compute_dtm(X, X[:20], m, q, w)
            np.testing.assert_allclose(actual[:20, 0], expected, 1e-9)
        scan_kneighbors(NeighborIndex(X, w, 2), np.arange(min(n, 99)), X, min(n, 22))
from skdtm._search.query_tree_jit import traverse_query_tree
assert traverse_query_tree.stats.cache_path is None
"""


def test_kernels_pass_bounds_checks_without_cache_directory():
    run_in_subprocess(BOUNDS_CHECK_SCRIPT, NUMBA_BOUNDSCHECK="1")


def test_distant_masses_use_separate_traversals_only_with_aggregation(rng):
    X = rng.normal(size=(20_000, 2))
    for q, group_sizes in ((2, {1, 2}), (1, {3})):
        with (
            force_algorithm("query_tree"),
            spy_on(query_tree.QueryTreeSearch, "_reduce") as reduce_spy,
        ):
            DTMTransformer([0.01, 0.011, 0.1], q=q).fit(X).transform(X[:500])
        assert {call.args[2].shape[1] for call in reduce_spy.call_args_list} == group_sizes


def test_selection_in_large_row_skips_full_histogram(rng):
    row, buffers = 1 + rng.random((1, 5000)), reduction_jit.SelectionBuffers.allocate(5000, 1)
    power_sum, radius = np.empty((2, 1, 1))
    reduction_jit.reduce_rows(
        row, np.ones(5000), np.array([[999.5]]), 1.0, False, power_sum, radius, buffers
    )
    assert radius == np.sort(row[0])[999]
    assert buffers.bins[:5000].max() == 1  # range flags, not histogram bin indices
    assert buffers.bins[:5000].sum() < 150


def test_distant_cluster_is_recomputed_by_recentered_product(rng):
    X = rng.normal(size=(400, 30)) + 1e9 * (np.arange(400) % 2)[:, None]
    with spy_on(pairwise.SquaredDistances, "_recompute_recentered") as recenter_spy:
        DTMTransformer().fit_transform(X)
    assert recenter_spy.call_count > 0


def test_high_dimensional_queries_do_not_select_kd_tree(rng):
    X, queries = rng.normal(size=(2, 6000, 60))
    assert get_selected_search(DTMTransformer(1 / 6000).fit(X), queries) != "KDTreeSearch"


@pytest.mark.parametrize("kind", [*CLOUD_KINDS, "tenths"])
@pytest.mark.parametrize(
    ("norm", "metric"), [(1, "cityblock"), (2, "euclidean"), (np.inf, "chebyshev")]
)
def test_trees_and_scan_are_exact_and_break_ties_like_brute_force(kind, norm, metric, rng):
    for n, d, k in ((1, 1, 1), (700, 1, 3), (900, 3, 21), (600, 2, 300), (400, 9, 5)):
        X = (
            make_cloud(kind, n + 90, d, rng)
            if kind in CLOUD_KINDS
            else rng.normal(size=(n + 90, d)).round(1)
        )
        neighbor_index, results = index.NeighborIndex(X[:n], np.ones(n), norm), []
        for algorithm in ("brute_force", "kd_tree", "scipy_tree"):
            with mock.patch.object(
                index, "estimate_algorithm_costs", lambda *_, algorithm=algorithm: {algorithm: 0}
            ):
                results.append(neighbor_index.kneighbors(X[-180:], k, SERIAL))
        results.append(scan_kneighbors(neighbor_index, np.arange(n), X[-180:], k))
        for distances, indices in results[1:]:
            assert_allclose(distances, np.sort(cdist(X[-180:], X[:n], metric))[:, :k], 1e-9)
            if kind in ("lattice", "duplicates", "tenths"):
                assert_array_equal(indices, results[0][1])


@pytest.mark.parametrize("n_features", [2, 9])
def test_kd_tree_is_exact_with_unbalanced_subtrees(n_features, rng, monkeypatch):
    monkeypatch.setattr(kd_tree_jit, "_MIN_SUBTREE_SIZE", 100)
    X = rng.normal(size=(3000, n_features)) * rng.lognormal(0, 8, (3000, 1))
    distances, _ = KDTreeSearch(KDTree.build(X), 1, None).kneighbors(X[:300], 8)
    assert_allclose(distances, np.sort(cdist(X[:300], X, "cityblock"))[:, :8], 1e-9)
