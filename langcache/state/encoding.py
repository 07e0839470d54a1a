"""The names and bytes of records in a shared store, which several releases may use at once."""

from functools import cache
from typing import Any, get_args, get_type_hints
from zlib import crc32

import msgspec

from langcache.planning.tables import Table
from langcache.state.bounded import Held

Change = tuple[bytes, float] | None
"""A value and its expiry, or a deletion."""


def name_of(table: Table[Any], key: bytes) -> str:
    """Name a record in the shared store."""
    return _prefix(table) + key.hex()


def encode(held: Held | None) -> Change:
    """Encode a record for the shared store, or with `None` its deletion."""
    return held and (msgspec.msgpack.encode(held), held[1])


def decode(table: Table[Any], value: bytes) -> Held | None:
    """Decode a record. `None` if this release cannot read it, and the next put replaces it."""
    try:
        return _decoder(table).decode(value)
    except (ValueError, OverflowError, RecursionError):
        return None


@cache
def _prefix(table: Table[Any]) -> str:
    """Fields are stored by position, so a record with other fields must have another name."""
    return f"{table.name}:{crc32(_fields(table.kind).encode()):08x}:"


def _fields(kind: Any) -> str:
    if names := getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None):
        types = get_type_hints(kind)
        return "".join(f"{name}({_fields(types[name])})" for name in names)
    return "".join(map(_fields, get_args(kind)))


@cache
def _decoder(table: Table[Any]) -> msgspec.msgpack.Decoder[Held]:
    kind: Any = table.kind
    return msgspec.msgpack.Decoder(tuple[kind, float, int])
