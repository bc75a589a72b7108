"""Records are stored as dictionaries of their fields."""

from skdtm._measure.metric_space import Imputation, MetricSpace
from skdtm._utils.serialization import RECORD_KEY, deserialize, serialize


def test_serialize_stores_nested_records_by_field_name():
    space = MetricSpace("minkowski", {"p": 3}, Imputation(fill_distance=2.0))
    assert space.norm == 3  # a cached property, which must not be stored
    value = {0: [(space, None)]}
    serialized = serialize(value)
    record = serialized[0][0][0]
    assert record.keys() == {RECORD_KEY, "metric", "params", "imputation"}
    assert record["imputation"]["fill_distance"] == 2
    assert deserialize(serialized) == value


def test_deserialize_ignores_field_order():
    imputation = Imputation(fill_distance=2.0, n_graph_neighbors=5.0)
    reordered = dict(reversed(serialize(imputation).items()))
    assert deserialize(reordered) == imputation
