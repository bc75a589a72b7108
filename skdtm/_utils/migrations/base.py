"""The types of the migrations, and the construction of serialized records."""

from collections.abc import Callable
from typing import Any

from skdtm._utils.serialization import RECORD_KEY

type State = dict[str, Any]
# For each format, the function that converts each fitted class, by name, to the next format.
type Migrations = dict[int, dict[str, Callable[[State], None]]]


def make_record(class_name: str, /, **fields: Any) -> State:
    """Return the serialized form of a record."""
    return {RECORD_KEY: class_name, **fields}
