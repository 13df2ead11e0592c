"""A list of tuples, dicts or the like, whose length is known only at run time."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fx2onnx.capture.control_flow.lists import A_TUPLE, DynamicList, JoinError, TracedList
from fx2onnx.capture.tracer.scalars import NUMBER_TYPES
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.equality import same_value
from fx2onnx.core.pytree import PYTREE_REGISTRY, Container, leaves, map_leaves

_VARIABLE = (Tensor, *NUMBER_TYPES)


class TracedRecords(DynamicList):
    """A `DynamicList` of records, held as one list for each field.

    `columns` is shaped like one record, with a `TracedList` in the place of each tensor and number.
    """

    def __init__(self, columns: Any) -> None:
        super().__init__()
        self.columns = columns

    @property
    def kinds(self) -> frozenset[type]:
        """What the list is in eager, which its columns keep."""
        return self.lists()[0].kinds

    @kinds.setter
    def kinds(self, kinds: frozenset[type]) -> None:
        for column in self.lists():
            column.kinds = kinds

    def length(self) -> Any:
        return self.lists()[0].length()

    def copy(self) -> "TracedRecords":
        return type(self)(self._map(TracedList.copy))

    def append(self, record: Any) -> None:
        for column, field in self._paired(record):
            column.append(field)

    def insert(self, index: Any, record: Any) -> None:
        for column, field in self._paired(record):
            column.insert(index, field)

    def clear(self) -> None:
        for column in self.lists():
            column.clear()

    def __delitem__(self, index: Any) -> None:
        for column in self.lists():
            del column[index]

    def at(self, index: Any) -> Any:
        return self._map(lambda column: column.at(index))

    def columns_of(self, other: "TracedRecords") -> list[TracedList]:
        """The other's lists, in the order of this one's. Raises `JoinError` if the records differ."""
        return [column for _, column in self._paired(other.columns)]

    def with_lists(self, lists: Sequence[TracedList]) -> "TracedRecords":
        """Records of this structure, with other columns."""
        columns = iter(lists)
        return type(self)(self._map(lambda _: next(columns)))

    def transposed(self) -> Iterator[DynamicList]:
        """As `zip(*self)`."""
        if not isinstance(self.columns, (tuple, list)) or not all(map(_has_columns, self.columns)):
            self._refuse()
        return (c if isinstance(c, TracedList) else TracedRecords(c) for c in self.as_a(A_TUPLE).columns)

    def _map(self, function: Any) -> Any:
        return map_leaves(
            lambda _, leaf: function(leaf) if isinstance(leaf, TracedList) else leaf, self.columns
        )

    def lists(self) -> list[TracedList]:
        """The columns, flattened."""
        return [leaf for _, leaf in leaves(self.columns) if isinstance(leaf, TracedList)]

    def _paired(self, record: Any) -> list[tuple[TracedList, Any]]:
        columns, fields = dict(leaves(self.columns)), dict(leaves(record))
        pairs = list(zip(columns.values(), fields.values()))
        constants = (pair for pair in pairs if not isinstance(pair[0], TracedList))
        if list(columns) != list(fields) or not all(same_value(*pair) for pair in constants):
            raise JoinError("a list whose items differ in structure")
        return [pair for pair in pairs if isinstance(pair[0], TracedList)]


class TracedNones(TracedRecords):
    """A `DynamicList` of None, as of the attention weights that a loop collects when none are asked for.

    Its one column holds zeros, and is there for its length.
    """

    def at(self, index: Any) -> None:
        return None

    def columns_of(self, other: TracedRecords) -> list[TracedList]:
        return other.lists()

    def _paired(self, record: Any) -> list[tuple[TracedList, Any]]:
        if record is not None:
            raise JoinError("a list whose items differ in structure")
        return [(self.columns, 0)]


PYTREE_REGISTRY[TracedRecords] = PYTREE_REGISTRY[TracedNones] = lambda records: Container(
    {0: records.columns}, lambda parts: type(records)(*parts)
)


def can_vary(items: Sequence[Any]) -> bool:
    """Whether a list with these items can become a `DynamicList`."""
    return all(item is None for item in items) or all(
        any(isinstance(leaf, _VARIABLE) for _, leaf in leaves(item)) for item in items
    )


def dynamic_list_of(tracer: Tracer, items: Sequence[Any], sample: Any) -> DynamicList:
    """A list that holds `items`, and will hold the like of `sample`."""
    if isinstance(sample, _VARIABLE):
        return TracedList.of(tracer, items)

    def column(_: object, leaf: Any) -> Any:
        return TracedList.of(tracer, []) if isinstance(leaf, _VARIABLE) else leaf

    records = (
        TracedNones(TracedList.of(tracer, []))
        if sample is None
        else TracedRecords(map_leaves(column, sample))
    )
    records.extend(items)
    return records


def _has_columns(part: Any) -> bool:
    return any(isinstance(leaf, TracedList) for _, leaf in leaves(part))
