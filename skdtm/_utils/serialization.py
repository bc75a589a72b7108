"""Conversion of fitted state to arrays and builtins, by field name.

A pickle names only the estimators, so moving one to another module needs an entry in
`migrations.MOVED_MODULES`.

Each *record*, an instance of a `serializable` class, becomes a
dictionary with its class name and its constructor arguments. Cached properties, such as a search
index, are not stored. Renaming a record class or one of its fields needs a migration.
"""

import functools
import inspect
from typing import Any

RECORD_KEY = "_skdtm_record"

_RECORD_CLASSES: dict[str, type] = {}


def serializable[T: type](record_class: T) -> T:
    """Register a class whose instances have an attribute for each constructor parameter."""
    _RECORD_CLASSES[record_class.__name__] = record_class
    return record_class


@functools.cache
def _get_field_names(record_class: type) -> list[str]:
    return list(inspect.signature(record_class).parameters)


def get_fields(record: Any) -> dict[str, Any]:
    """Return the constructor arguments of `record`, by name."""
    record_class: type = type(record)
    return {name: getattr(record, name) for name in _get_field_names(record_class)}


def serialize(value: Any) -> Any:
    """Return `value` with its records replaced by dictionaries, at any depth of containers."""
    value_type: type = type(value)
    if _RECORD_CLASSES.get(value_type.__name__) is value_type:
        return {RECORD_KEY: value_type.__name__} | serialize(get_fields(value))
    if value_type is dict:
        return {key: serialize(item) for key, item in value.items()}
    if value_type in (list, tuple):
        return value_type(map(serialize, value))
    return value


def deserialize(value: Any) -> Any:
    """Invert `serialize`."""
    value_type: type = type(value)
    if value_type is dict:
        items = {key: deserialize(item) for key, item in value.items()}
        if RECORD_KEY not in items:
            return items
        record_class = _RECORD_CLASSES[items.pop(RECORD_KEY)]
        return record_class(**items)
    if value_type in (list, tuple):
        return value_type(map(deserialize, value))
    return value
