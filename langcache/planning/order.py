"""Orders, kept as positions so that they can be stored without the names that they arrange."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, TypeVar

T = TypeVar("T")


def order_of(keys: Sequence[Any]) -> list[int]:
    """Find where each key stands, taking the keys in sorted order."""
    return sorted(range(len(keys)), key=keys.__getitem__)


def common_length(one: Sequence[T], other: Sequence[T]) -> int:
    """Count the items that both begin with."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


def arrange(items: Sequence[T], given: Sequence[int], wanted: Sequence[int]) -> list[T]:
    """Move `items` from the order `given` to the order `wanted`."""
    return [items[source] for _, source in sorted(zip(wanted, given, strict=True))]


def argument_order(arguments: object) -> bytes:
    """Encode the order of the keys at every depth. Empty if there is only one possible."""
    positions = array("I")
    _collect(arguments, positions)
    return positions.tobytes()


def in_order(arguments: Any, order: bytes) -> Any:
    """Copy `arguments` in an order taken from an equal value."""
    return _arranged(arguments, iter(array("I", order)))


def _collect(value: object, positions: "array[int]") -> None:
    if isinstance(value, dict):
        order, value = order_of(list(map(str, value))), list(value.values())
        if len(order) > 1:
            positions.extend(order)
            value = [value[index] for index in order]
    if isinstance(value, list):
        for inner in value:
            if isinstance(inner, (dict, list)):
                _collect(inner, positions)


def _arranged(value: Any, positions: Iterator[int]) -> Any:
    if isinstance(value, list):
        return [_arranged(inner, positions) for inner in value]
    if not isinstance(value, dict):
        return value
    keys = sorted(value, key=str)
    wanted = [next(positions) for _ in keys] if len(keys) > 1 else [0] * len(keys)
    pairs = [(key, _arranged(value[key], positions)) for key in keys]
    return dict(arrange(pairs, range(len(keys)), wanted))
