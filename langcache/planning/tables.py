"""How decisions read stored records and ask for changes, without touching a store."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

V = TypeVar("V")

PRIVATE = b"~" * 8
"""Starts a key that must not leave the process, such as the hash of a short text."""


@dataclass(frozen=True, eq=False)
class Table(Generic[V]):
    """A named set of expiring records of one type. A stored record is never changed in place."""

    name: str
    kind: type[V]
    capacity: int
    """When the records' weights exceed this, those put longest ago go."""
    lifetime: float

    def put(self, key: Any, record: V, lifetime: float | None = None, weight: int = 1) -> "Update":
        """Store a record, for the table's lifetime unless another is given."""
        return Update(self, key, record, None, lifetime, weight)

    def put_all(self, keys: Iterable[Any], record: V | None, weight: int = 1) -> "list[Update]":
        """Store one record under several keys, or with `None` remove theirs."""
        return [Update(self, key, record, None, None, weight) for key in keys]

    def drop(self, key: Any) -> "Update":
        """Remove a record."""
        return Update(self, key, None, None, None, 0)

    def change(
        self,
        key: bytes,
        change: Callable[[V | None], V | None],
        lifetime: float | None = None,
        weight: int = 1,
    ) -> "Update":
        """Apply `change` to the record as it is at the commit, so that no other call's is lost."""
        return Update(self, key, None, change, lifetime, weight)


class Update(Struct, frozen=True):
    """One change to a table: a new record, a function of the old one, or with neither a removal."""

    table: Table[Any]
    key: Any
    record: Any
    change: Callable[[Any], Any] | None
    lifetime: float | None
    weight: int


Key = tuple[Table[Any], bytes]

TEXTS: Table[Any] = Table("texts", object, capacity=64 * 2**20, lifetime=7200)
"""The only table that holds prompt text. It stays in the process, and its weights are bytes."""


class Snapshot(Protocol):
    """The records that a decision may read."""

    def get(self, table: Table[V], key: Any) -> V | None: ...
