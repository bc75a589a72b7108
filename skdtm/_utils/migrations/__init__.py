"""The format of pickled estimators, and the migrations from earlier formats.

A migration converts the attributes that one class stored in one format to those of the next. It
uses NumPy alone, and sets every field of a record, so that it does not depend on later code.
Formats 1 to 5 are those of releases 0.1 to 0.5.
"""

import sys

from skdtm._utils.migrations import audit, compression, drift, measure, meta, scorer, signature
from skdtm._utils.migrations.base import Migrations, State

FORMAT = 5
FORMAT_KEY = "_skdtm_format"  # absent in format 1

# The modules that formats 1 to 4 name, and the subpackages that hold their estimators.
MOVED_MODULES: dict[str, str] = {
    "skdtm.auditor": "skdtm.audit",
    "skdtm.offset": "skdtm.topology",
    "skdtm.persistence": "skdtm.topology",
    "skdtm.compressor": "skdtm.compression",
    "skdtm.family": "skdtm.compression",
    "skdtm.compressed": "skdtm.compression",
    "skdtm.filtering": "skdtm.outliers",
    "skdtm.two_sample": "skdtm.signature",
    "skdtm.table_drift": "skdtm.drift",
    "skdtm.transformer": "skdtm.neighbors",
    "skdtm.density": "skdtm.neighbors",
    "skdtm.kpdtm": "skdtm.neighbors",
    "skdtm.classifier": "skdtm.neighbors",
}


# For each format, the parameters that each class gained in the next one.
NEW_PARAMETERS: dict[int, dict[str, State]] = {
    1: {"MeasureFamilyCompressor": {"n_jobs": None}},
    3: {
        "DTMTransformer": {"max_samples": None, "random_state": 0},
        "OutlierFilter": {"memory": None},
        "DriftTest": {"ignore": None},
        "TableAuditor": {"ignore": None},
    },
    4: {
        "DTMTransformer": {"leave_one_out": False},
        "DTMSignatureTest": {"trim": True},
    },
}

MIGRATIONS: Migrations = {number: {} for number in range(1, FORMAT)}
for module in (audit, compression, drift, measure, meta, scorer, signature):
    for number, functions in module.MIGRATIONS.items():
        MIGRATIONS[number] |= functions


def migrate_state(state: State, estimator_class: type) -> State:
    """Return a copy of a pickled `state` in the current format, without its format number."""
    state = dict(state)
    stored_format = state.pop(FORMAT_KEY, 1)
    if stored_format > FORMAT:
        raise ValueError(
            f"This {estimator_class.__name__} was stored in format {stored_format} by a newer "
            f"skdtm; this one reads formats up to {FORMAT}. Upgrade skdtm."
        )
    is_fitted = any(name.endswith("_") for name in state)
    # Base classes migrate first. A user's subclass may have the name of its base class.
    class_names = dict.fromkeys(base.__name__ for base in reversed(estimator_class.__mro__))
    for number in range(stored_format, FORMAT):
        for class_name in class_names:
            state = NEW_PARAMETERS.get(number, {}).get(class_name, {}) | state
            if is_fitted and class_name in MIGRATIONS[number]:
                MIGRATIONS[number][class_name](state)
    return state


def register_module_aliases() -> None:
    """Let pickles and skops files find the estimators under their modules of formats 1 to 4."""
    for old_name, new_name in MOVED_MODULES.items():
        sys.modules[old_name] = sys.modules[new_name]
