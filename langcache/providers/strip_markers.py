"""Removes markers that a model class would choke on, or pass to the model as content."""

from collections.abc import Mapping
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.providers.base import without
from langcache.providers.model_classes import CONTROLS

_SIGNS = {
    "cache_control": ("type", ("ephemeral", "persistent")),
    "prompt_cache_breakpoint": ("mode", ("explicit",)),
    "cachePoint": ("type", ("default",)),
}
"""The field, and its values, that tell each marker from a tool's data under the same name."""
MARKERS = frozenset(_SIGNS)
_ARGUMENTS = frozenset(name[:-1] for name in CONTROLS if name.endswith("="))
_content = attrgetter("content")


def strip_messages(messages: list[BaseMessage], native: frozenset[str]) -> list[BaseMessage]:
    """Copy the messages that hold a marker which is not `native`, without it."""
    contents = list(map(_content, messages))
    foreign, cleaned = MARKERS - native, list(messages)
    unsuspected = (foreign | {"extras"}).isdisjoint
    for index in compress(count(), map(isinstance, contents, repeat(list))):
        if not all(map(unsuspected, content := contents[index])):
            blocks = [_unmarked(b, foreign) if isinstance(b, dict) else b for b in content]
            if blocks != content:
                cleaned[index] = messages[index].model_copy(update={"content": _restored(blocks)})
    return cleaned


def strip_arguments(kwargs: Mapping[str, Any], native: frozenset[str]) -> Mapping[str, Any]:
    """Leave out the arguments that are cache controls, and not `native`."""
    if _ARGUMENTS.isdisjoint(kwargs):
        return kwargs
    return without(kwargs, *(name for name in _ARGUMENTS if f"{name}=" not in native))


def _unmarked(block: dict[str, Any], foreign: frozenset[str]) -> dict[str, Any] | None:
    """`None` for a block that is only a marker. LangChain's standard ones keep it in "extras"."""
    names = _markers(block, foreign, block)
    if names == ["cachePoint"] and block.keys() <= {"cachePoint", "type"}:
        return None
    if "type" not in block and "text" not in block:  # no content block, but data
        return block
    block, extras = without(block, *names), block.get("extras")
    if isinstance(extras, dict) and (names := _markers(extras, foreign, block)):
        extras = without(extras, *names)
        return block | {"extras": extras} if extras else without(block, "extras")
    return block


def _markers(fields: dict[str, Any], foreign: frozenset[str], block: dict[str, Any]) -> list[str]:
    def is_marker(value: object, field: str, values: tuple[str, ...]) -> bool:
        if isinstance(value, Mapping) and value.get(field) in values:
            return True
        return not isinstance(value, str) and block.get("type") == "text"

    return [name for name in foreign & fields.keys() if is_marker(fields[name], *_SIGNS[name])]


def _restored(blocks: list[Any]) -> str | list[Any]:
    """Text that was made a block only to be marked. Some classes send a list as its JSON."""
    match [block for block in blocks if block is not None]:
        case [{"type": "text", "text": str(text), **rest}] if not rest:
            return text
        case kept:
            return kept


def plain_content(content: str | list[Any]) -> list[object]:
    """Give a message's content in one form, whether or not caching middleware has marked it."""
    blocks = [content] if isinstance(content, str) else content
    read = (b for b in blocks if isinstance(b, str) or "cachePoint" not in b)
    return [b if isinstance(b, str) else b.get("text", b) for b in read]
