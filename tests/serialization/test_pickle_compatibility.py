"""Models pickled by earlier releases load completely and reproduce their outputs."""

import importlib.util
import io
import json
import pickle
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import skops.io
from helpers.estimators import PUBLIC_ESTIMATORS
from numpy.testing import assert_allclose, assert_array_equal
from serialization.generate_fixtures import evaluate_member
from sklearn import config_context
from sklearn.base import clone
from sklearn.cluster import KMeans

from skdtm import DTMOutlierScorer, DTMTransformer
from skdtm._utils import migrations

DATA_DIRECTORY = Path(__file__).parent / "data"
# Releases 0.3.0 and 0.5.0 redefined `score`. These are its values for earlier models.
REVISED_SCORES = json.loads((DATA_DIRECTORY / "revised_scores.json").read_text())
CASES = [
    pytest.param(path, name, id=f"{path.stem}: {name}")
    for path in sorted(DATA_DIRECTORY.glob("format_*.zip"))
    for name in zipfile.ZipFile(path).namelist()
]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def assert_outputs_close(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_outputs_close(*pair)
    elif np.asarray(expected).dtype.kind == "f":
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)
    else:
        assert_array_equal(actual, expected)


def assert_has_every_parameter(model):
    """Check skdtm's estimators only: scikit-learn does not migrate its own pickles."""
    params = model.get_params(deep=False)
    nested = [value for value in (vars(model) | params).values() if hasattr(value, "get_params")]
    for estimator in nested:
        if type(estimator).__name__ in PUBLIC_ESTIMATORS:
            assert_has_every_parameter(estimator)
    if all(type(estimator).__name__ in PUBLIC_ESTIMATORS for estimator in nested):
        clone(model)


@pytest.mark.parametrize(("path", "name"), CASES)
def test_pickled_model_reproduces_outputs(path, name):
    with zipfile.ZipFile(path) as archive:
        pickled, steps = pickle.loads(archive.read(name))
    loaded = pickle.loads(pickled)
    assert_has_every_parameter(loaded)
    is_local_scorer_of_format_2 = path.stem == "format_2" and name.startswith("scorer, local")
    for model in (pickle.loads(pickle.dumps(loaded)), loaded):
        for member, arguments, expected in steps:
            if is_local_scorer_of_format_2 and member in ("transform", "p_values", "score"):
                continue  # new samples keep their labels, but not their scores
            if member == "score":
                expected = REVISED_SCORES.get(path.stem, {}).get(name, expected)
            actual = evaluate_member(model, member, arguments)
            if member == "report":  # later releases may add columns
                actual = actual[: len(expected)]
            assert_outputs_close(actual, expected)


@pytest.mark.parametrize(
    "path", sorted(DATA_DIRECTORY.glob("format_*.zip")), ids=lambda path: path.stem
)
def test_pickled_default_detector_receives_routed_weights(path, rng):
    with zipfile.ZipFile(path) as archive:
        pickled, _ = pickle.loads(archive.read("filter, weights and names"))
    model = pickle.loads(pickled).set_params(estimator=KMeans(2, random_state=0))
    with config_context(enable_metadata_routing=True):
        model.fit(rng.normal(size=(40, 3)), sample_weight=np.full(40, 2))
    assert model.detector_.weights_.sum() == 80


def load_with_skops(file):
    return skops.io.load(file, trusted=skops.io.get_untrusted_types(data=file.getvalue()))


def load_with_skops_and_old_module_names(file):
    """Load `file` as a program does that lists its trusted types for release 0.4.0."""
    class_names = [
        "auditor.TableAuditor",
        "classifier.DTMClassifier",
        "compressed.CompressedEstimator",
        "compressor.MeasureCompressor",
        "density.DTMDensity",
        "drift.EnergyTest",
        "family.MeasureFamilyCompressor",
        "filtering.OutlierFilter",
        "kpdtm.KPDTM",
        "offset.DTMOffset",
        "outliers.DTMOutlierScorer",
        "persistence.DTMPersistence",
        "signature.DTMSignatureTransformer",
        "table_drift.DriftTest",
        "transformer.DTMTransformer",
        "two_sample.DTMSignatureTest",
    ]
    untrusted = skops.io.get_untrusted_types(data=file.getvalue())
    third_party = [name for name in untrusted if not name.startswith("skdtm.")]
    return skops.io.load(file, trusted=third_party + [f"skdtm.{name}" for name in class_names])


@pytest.mark.parametrize(
    ("format_number", "n_classes", "file_name", "load_models"),
    [
        (4, 16, "models.joblib", joblib.load),
        (4, 16, "models.skops", load_with_skops),
        (4, 16, "models.skops", load_with_skops_and_old_module_names),
        (5, 17, "models.joblib", joblib.load),
        (5, 17, "models.skops", load_with_skops),
    ],
)
def test_joblib_and_skops_files_load_as_pickles_do(
    format_number, n_classes, file_name, load_models
):
    with zipfile.ZipFile(DATA_DIRECTORY / f"files_{format_number}.zip") as archive:
        models = load_models(io.BytesIO(archive.read(file_name)))
    assert len({type(model) for model in models.values()}) == n_classes
    with zipfile.ZipFile(DATA_DIRECTORY / f"format_{format_number}.zip") as archive:
        for name, model in models.items():
            pickled, steps = pickle.loads(archive.read(name))
            unpickled = pickle.loads(pickled)
            assert vars(model).keys() == vars(unpickled).keys()
            if name == "persistence" and importlib.util.find_spec("gudhi") is None:
                continue
            member, arguments, _ = steps[0]
            expected = evaluate_member(unpickled, member, arguments)
            assert_outputs_close(evaluate_member(model, member, arguments), expected)


def test_latest_format_pins_every_estimator():
    with zipfile.ZipFile(max(DATA_DIRECTORY.glob("format_*.zip"))) as archive:
        entries = [pickle.loads(archive.read(name)) for name in archive.namelist()]
    pinned = {type(pickle.loads(pickled)).__name__ for pickled, _ in entries}
    assert pinned >= set(PUBLIC_ESTIMATORS)


def test_every_earlier_format_is_pinned_and_has_migrations():
    earlier_formats = set(range(1, migrations.FORMAT))
    assert set(migrations.MIGRATIONS) == earlier_formats
    assert {int(case.values[0].stem.split("_")[1]) for case in CASES} >= earlier_formats | {1}


def test_subclass_with_name_of_its_base_migrates_once():
    subclass = type("DTMOutlierScorer", (DTMOutlierScorer,), {})

    class SubclassUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return subclass if name == "DTMOutlierScorer" else super().find_class(module, name)

    with zipfile.ZipFile(DATA_DIRECTORY / "format_4.zip") as archive:
        pickled, [(member, arguments, expected), *_] = pickle.loads(archive.read("scorer, plain"))
    model = SubclassUnpickler(io.BytesIO(pickled)).load()
    assert type(model) is subclass
    assert_outputs_close(evaluate_member(model, member, arguments), expected)


def test_newer_format_raises_on_load(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "FORMAT", migrations.FORMAT + 1)
        pickled = pickle.dumps(DTMTransformer())
    with pytest.raises(ValueError, match=r"newer skdtm.*Upgrade"):
        pickle.loads(pickled)
