"""A fitted model stores the tuning constants that affect its outputs.

Otherwise a release that retunes one would change the outputs of every pickled model.
"""

import importlib
import inspect
import numbers
import pickle
import pkgutil
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers.estimators import ESTIMATORS
from numba.extending import is_jitted
from serialization.generate_fixtures import evaluate_member
from serialization.test_pickle_compatibility import assert_outputs_close

import skdtm
from skdtm.audit._encoding import NormalScoreTransform

PINNED_MODELS = max((Path(__file__).parents[1] / "serialization" / "data").glob("format_*.zip"))
# Numerical tolerances, input limits and enumerations, which are not tuned.
EXEMPT_CONSTANTS = {"FORMAT", "MISSING_ID", "UNKNOWN_ID", "_NO_MATCH"}
# These define a label-free `score`, which evaluates a model and is not part of it.
EXEMPT_CONSTANTS |= {"_GROUP_MASS", "_GROUP_STRIDE"}

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(autouse=True)
def exempt_filter_score(monkeypatch):
    """The filter's `score` fits a new reference clustering, so it reads the constants of a fit."""
    monkeypatch.setattr(skdtm.OutlierFilter, "score", lambda *_: 0.0)


@cache
def find_constants():
    """Return each numeric module constant's name, with the modules that define or import it.

    Those in compiled functions are omitted: Numba would write a patched value to its disk cache.
    """
    module_infos = pkgutil.walk_packages(skdtm.__path__, "skdtm.")
    modules_by_name = {}
    compiled_names = set()
    for module in (importlib.import_module(info.name) for info in module_infos):
        for name, value in vars(module).items():
            if is_jitted(value):
                compiled_names.update(inspect.unwrap(value).__code__.co_names)
            elif name.isupper() and isinstance(value, numbers.Real) and not isinstance(value, bool):
                modules_by_name.setdefault(name, []).append(module)
    names = modules_by_name.keys() - compiled_names - EXEMPT_CONSTANTS
    return {name: modules_by_name[name] for name in sorted(names)}


def scale_constant(value, factor):
    """Integers stay above 1, since a loop with a growth factor of 1 would not terminate."""
    return max(2, int(value * factor)) if isinstance(value, int) else value * factor


def is_output_changed(compute_outputs, expected, names, factor):
    """Return whether multiplying the constants `names` by `factor` changes the outputs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            for module in find_constants()[name]:
                patch.setattr(module, name, scale_constant(getattr(module, name), factor))
        try:
            assert_outputs_close(compute_outputs(), expected)
        except Exception:
            return True
    return False


def find_influential_constants(compute_outputs):
    expected = compute_outputs()

    def bisect_names(names, factor):
        if not is_output_changed(compute_outputs, expected, names, factor):
            return []
        if len(names) == 1:
            return names
        return bisect_names(names[::2], factor) + bisect_names(names[1::2], factor) or names

    names = list(find_constants())
    return sorted(bisect_names(names, 2) or bisect_names(names, 0.5))


def assert_ignores_constants(compute_outputs):
    names = find_influential_constants(compute_outputs)
    assert not names, f"The outputs depend on {', '.join(names)}."


def test_influential_constant_is_found(rng):
    X = rng.normal(size=(30, 2))
    influential = find_influential_constants(lambda: NormalScoreTransform.fit(X[:, 0]).transform(X))
    assert "_LOG_SLOPE" in influential


@pytest.mark.parametrize("name", ESTIMATORS)
def test_unpickled_model_ignores_constants(name, rng):
    make, fit, read = ESTIMATORS[name]
    X = rng.normal(size=(80, 2))
    pickled = pickle.dumps(fit(make(), X))
    queries = np.vstack([X[:20], rng.normal(scale=3, size=(20, 2))])
    assert_ignores_constants(lambda: read(pickle.loads(pickled), queries))


@pytest.mark.parametrize("name", zipfile.ZipFile(PINNED_MODELS).namelist())
def test_pinned_model_ignores_constants(name):
    with zipfile.ZipFile(PINNED_MODELS) as archive:
        pickled, steps = pickle.loads(archive.read(name))

    def compute_outputs():
        model = pickle.loads(pickled)
        calls = [(member, arguments) for member, arguments, _ in steps if member != "partial_fit"]
        return tuple(evaluate_member(model, *call) for call in calls)

    assert_ignores_constants(compute_outputs)
