"""Tests of the import layers and structural rules of docs/architecture.md."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import skdtm

PACKAGE = Path(skdtm.__file__).parent
# From the lowest layer to the highest.
LAYERS = [
    "_utils",
    "_base",
    "_tabular",
    "_search",
    "_measure",
    "_energy",
    "_meta",
    "neighbors",
    "drift",
    "signature",
    "outliers",
    "cluster",
    "compression",
    "topology",
    "audit",
    "selection",
    "datasets",
    "metrics",
    "plotting",
    "__init__",
]


def get_layer_index(module):
    return LAYERS.index(module.split(".")[1])


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_modules_do_not_import_higher_layers():
    for path in PACKAGE.rglob("*.py"):
        layer_index = get_layer_index(".".join(path.relative_to(PACKAGE.parent).parts))
        internal_imports = [name for name in iter_imports(path) if name.split(".")[0] == "skdtm"]
        assert [name for name in internal_imports if get_layer_index(name) > layer_index] == [], (
            path
        )


def test_displays_use_only_public_estimator_attributes():
    for path in (PACKAGE / "plotting").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            is_private = isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)
            if is_private:
                assert ast.unparse(node.value) == "self", f"{path.name}: {ast.unparse(node)}"


def test_class_names_are_unique():
    names = Counter()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef):
                names[node.name.lstrip("_")] += 1
    assert [name for name, count in names.items() if count > 1] == []


def test_atomic_decorator_preserves_signatures():
    for method in (skdtm.MeasureCompressor.fit, skdtm.MeasureCompressor.partial_fit):
        assert list(inspect.signature(method).parameters) == [
            "self",
            "X",
            "y",
            "sample_weight",
            "params",
        ]
