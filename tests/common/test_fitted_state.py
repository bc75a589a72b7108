"""Fitted state is atomic, independent of the input arrays, thread-safe and serializable."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from helpers.estimators import ESTIMATORS, compute_outputs
from joblib import parallel_config
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.svm import SVC
from threadpoolctl import threadpool_info

import skdtm
from skdtm import KPDTM, DTMDensity, DTMPersistence

parametrize_estimators = pytest.mark.parametrize("name", ESTIMATORS)


@pytest.fixture
def X(rng):
    return rng.normal(size=(80, 2))


@parametrize_estimators
def test_fit_neither_modifies_nor_references_input(name, X):
    make, fit, read = ESTIMATORS[name]
    original = X.copy()
    model = fit(make(), X)
    before = read(model, X)
    assert_array_equal(X, original)
    X[:] = 0
    assert_array_equal(read(model, original), before)


def count_library_calls(function, interrupt_at=None):
    """Count the calls into skdtm, and raise KeyboardInterrupt at call number `interrupt_at`."""
    n_calls, package_directory = 0, str(Path(skdtm.__file__).parent)

    def trace_call(frame, event, argument):
        nonlocal n_calls
        # A generator that is being closed cannot propagate the exception.
        if (
            frame.f_code.co_filename.startswith(package_directory)
            and not frame.f_code.co_flags & 0x20
        ):
            n_calls += 1
            if n_calls == interrupt_at:
                raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace_call)
    try:
        function()
    finally:
        sys.settrace(previous)
    return n_calls


@pytest.mark.parametrize("fraction", [0.05, 0.5, 0.98])
@parametrize_estimators
def test_interrupted_fit_leaves_state_unchanged(name, fraction, X):
    make, fit, _ = ESTIMATORS[name]
    for model in (make(), fit(make(), X)):
        before, model_copy = pickle.dumps(model), copy.deepcopy(model)
        n_calls = count_library_calls(lambda model_copy=model_copy: fit(model_copy, 3 * X[:50]))
        with pytest.raises(KeyboardInterrupt):
            count_library_calls(
                lambda model=model: fit(model, 3 * X[:50]), max(1, int(fraction * n_calls))
            )
        assert pickle.dumps(model) == before


@pytest.mark.usefixtures("two_blas_threads")
@parametrize_estimators
def test_fitted_estimator_is_thread_safe(name, X):
    make, fit, read = ESTIMATORS[name]
    model, inputs = fit(make(), X), [X + shift for shift in range(16)]
    expected, pool_info = [read(model, queries) for queries in inputs], threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(lambda queries: read(model, queries), inputs)), expected)
    if name != "filter":  # KMeans saves and restores the limits without a lock
        assert threadpool_info() == pool_info


@parametrize_estimators
def test_set_params_after_fit_does_not_change_outputs(name, X):
    make, fit, read = ESTIMATORS[name]
    model = fit(make(), X)
    before, param_names = (
        read(model, X),
        model.get_params(deep=False).keys() - {"n_jobs", "verbose"},
    )
    invalid_params = dict.fromkeys(param_names, "invalid")
    if "estimator" in param_names:
        invalid_params = {"estimator": SVC(kernel="precomputed"), model._PREPROCESSOR_PARAM: None}
    assert_array_equal(read(model.set_params(**invalid_params), X), before)


@pytest.mark.parametrize("container", ["pandas", "polars"])
@parametrize_estimators
def test_transform_output_config_does_not_change_values(name, container, X):
    with config_context(transform_output=container):
        actual = compute_outputs(name, X)
    assert_array_equal(actual, compute_outputs(name, X))


@parametrize_estimators
def test_skops_round_trip_preserves_outputs(name, X):
    make, fit, read = ESTIMATORS[name]
    model = fit(make(), X)
    serialized = skops.io.dumps(model)
    loaded = skops.io.loads(serialized, trusted=skops.io.get_untrusted_types(data=serialized))
    assert_array_equal(read(loaded, X), read(model, X))


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("skdtm") or name in skdtm.__all__
        return super().find_class(module, name)


@pytest.fixture(scope="module")
def subprocess_results():
    """Return X, the fitted models, and their outputs after unpickling in a new process."""
    X = np.random.default_rng(0).normal(size=(80, 2))
    models = {}
    for name, (make, fit, _) in ESTIMATORS.items():
        with suppress(pytest.skip.Exception):  # it needs GUDHI
            models[name] = fit(make(), X)
    program = (
        "import helpers.estimators, pickle, sys; models, X = pickle.load(sys.stdin.buffer);"
        "outputs = {k: helpers.estimators.ESTIMATORS[k][2](models[k], X) for k in models};"
        "pickle.dump(outputs, sys.stdout.buffer)"
    )
    command, tests_directory = [sys.executable, "-c", program], Path(__file__).parents[1]
    outputs = subprocess.check_output(command, input=pickle.dumps((models, X)), cwd=tests_directory)
    return X, models, pickle.loads(outputs)


@parametrize_estimators
def test_pickle_uses_public_names_and_loads_in_new_process(name, subprocess_results):
    X, models, outputs = subprocess_results
    if name not in models:
        pytest.importorskip("gudhi")
    PublicUnpickler(io.BytesIO(pickle.dumps(models[name]))).load()
    assert_array_equal(outputs[name], ESTIMATORS[name][2](models[name], X))


# Further cases for DTMDensity, KPDTM and DTMPersistence.
GEOMETRY_MODELS = [
    DTMDensity(0.1),
    KPDTM(5, 0.1, trim=0.1, random_state=0),
    DTMPersistence(),
    DTMPersistence(0.1, n_clusters=9, random_state=0),
]
parametrize_geometry_models = pytest.mark.parametrize("model", GEOMETRY_MODELS, ids=repr)


@pytest.fixture
def X_integer(rng):
    return rng.integers(-1000, 1000, (70, 3)).astype(float)


def fit_geometry_model(model, X):
    return model.fit([X] if isinstance(model, DTMPersistence) else X)


def compute_geometry_outputs(model, X):
    if isinstance(model, DTMPersistence):
        return np.vstack(model.transform([X, X])[1])
    values = model.transform(X) if isinstance(model, KPDTM) else model.score_samples(X)
    return np.append(values, model.score(X))


def fit_and_compute_outputs(model, X, **params):
    return compute_geometry_outputs(fit_geometry_model(clone(model).set_params(**params), X), X)


@pytest.mark.parametrize(
    "container",
    [
        np.ndarray.tolist,
        np.int16,
        np.float32,
        sparse.csc_matrix,
        pd.DataFrame,
        pl.DataFrame,
        lambda X_integer: np.broadcast_to(X_integer, X_integer.shape),  # read-only
    ],
)
@parametrize_geometry_models
def test_geometry_outputs_are_independent_of_container(model, container, X_integer):
    assert_allclose(
        fit_and_compute_outputs(model, container(X_integer)),
        fit_and_compute_outputs(model, X_integer),
        rtol=1e-8,
    )


@parametrize_geometry_models
def test_geometry_outputs_are_independent_of_n_jobs_and_verbose(model, X_integer, capsys):
    with parallel_config("threading"):
        assert_array_equal(
            fit_and_compute_outputs(model, X_integer, n_jobs=2, verbose=1),
            fit_and_compute_outputs(model, X_integer),
        )
    assert "100%" in capsys.readouterr().err


@parametrize_geometry_models
def test_geometry_model_copies_input_and_pickles_with_public_names(model, X_integer):
    original, model = X_integer.copy(), fit_geometry_model(clone(model), X_integer)
    X_integer[:] = 0
    serialized = pickle.dumps(model)
    assert b"skdtm._" not in serialized
    assert_array_equal(
        compute_geometry_outputs(pickle.loads(serialized), original),
        fit_and_compute_outputs(model, original),
    )


@parametrize_geometry_models
def test_failed_geometry_fit_leaves_state_unchanged(model, X_integer):
    model = fit_geometry_model(clone(model), X_integer)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="NaN"):
        fit_geometry_model(model, X_integer[:, :2] * [1, np.nan])
    assert pickle.dumps(model) == before


@parametrize_geometry_models
def test_geometry_model_is_thread_safe(model, X_integer):
    model, inputs = (
        fit_geometry_model(clone(model), X_integer),
        [X_integer + shift for shift in range(4)],
    )
    with ThreadPoolExecutor(4) as pool:
        for actual, queries in zip(
            pool.map(compute_geometry_outputs, [model] * 4, inputs), inputs, strict=True
        ):
            assert_array_equal(actual, compute_geometry_outputs(model, queries))
