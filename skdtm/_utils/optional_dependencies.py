"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType

_INSTALLATION_HINTS = {"geometry": " It requires Python 3.14: GUDHI has no build for Python 3.15."}


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Cannot import {module}, which the extra skdtm[{extra}] installs. In a clone of "
            f'skdtm, run: pip install ".[{extra}]".{_INSTALLATION_HINTS.get(extra, "")}'
        ) from error
