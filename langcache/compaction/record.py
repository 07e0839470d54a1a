"""What a reply's `response_metadata` holds. Users store it, so it changes only with its format."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress, count, repeat
from operator import itemgetter
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from langchain_core.messages import BaseMessage
from xxhash import xxh3_128

T = TypeVar("T")
Index = Annotated[int, msgspec.Meta(ge=0)]
_sorted_lines = msgspec.json.Encoder(enc_hook=str, order="sorted").encode_lines
_type, _content, _call = itemgetter("type"), itemgetter("content"), itemgetter("id", "name", "args")


class CompactionRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One compaction, and all before it. It is on the first reply that follows it, and no other.

    Positions count messages from the first that is not a leading system message.
    """

    format: Literal[1, 2, 3]
    """From 2, a summary is stored encrypted, and without the hash, which is part of its key.
    In 3, that key also needs the one named by `key`, and the summary names its tenant."""
    hash: str = ""
    """Of the first `depends_on` messages."""
    dropped: Index = 0
    """Messages before this are left out."""
    summary: str | None = None
    task: Index | None = None
    """A user's message that stays although it is among those."""
    cleared: Index = 0
    """Tool results before this give way to a placeholder."""
    shortened: Index = 0
    """Tool results before this keep only `limit` characters."""
    limit: Index = 0
    seen: Index = 0
    """Replies before this were written to a prompt that is no longer sent."""
    unsigned: bool = False
    """So their signed thinking is left out."""
    saw: Index = 0
    """The summary may repeat any message before this, even one that is kept."""
    saw_system: bool = False
    """The summary may repeat its system prompt or tools, so it serves with no others."""
    key: str | None = None
    encrypted_summary: str | None = None

    @property
    def covers(self) -> int:
        """How many messages it changes."""
        return max(self.dropped, self.cleared, self.shortened)

    @property
    def depends_on(self) -> int:
        """How many messages must stay as they were for it to hold."""
        return max(self.covers, self.saw)


class PromptCount(msgspec.Struct, frozen=True, kw_only=True):
    """The provider's count of the prompt that a reply answered. Every reply has one."""

    format: Literal[1]
    messages: Index
    tokens: Index
    warm_until: int | None = None
    system: str | None = None
    """A hash of the system prompt, under the key with the id `key`. Version 0.2 named none."""
    key: str | None = None


UNTOUCHED = CompactionRecord(format=1)


def read(message: BaseMessage, key: str, kind: type[T]) -> T | None:
    """Decode a reply's record. `None` if it is absent, damaged or of an unknown format."""
    stored = message.response_metadata.get(key)
    try:
        return None if stored is None else msgspec.convert(stored, kind)
    except msgspec.ValidationError:
        return None


def digests(history: Sequence[BaseMessage], lengths: Iterable[int]) -> dict[int, str]:
    """Hash the history's start at each length, in one pass."""
    state, start, found = xxh3_128(), 0, {}
    for length in sorted(set(lengths)):
        if length <= len(history):
            state.update(_lines(_essences(history[start:length])))
            start, found[length] = length, state.hexdigest()
    return found


def digest(messages: Sequence[BaseMessage]) -> str:
    """Hash what the model reads of these messages."""
    return digests(messages, [len(messages)])[len(messages)]


def _essences(messages: Sequence[BaseMessage]) -> list[tuple[object, ...]]:
    """What the model reads: no message id or metadata, and a merged stream equals a whole reply."""
    fields = list(map(vars, messages))
    links: list[Any] = list(map(dict.get, fields, repeat("tool_call_id")))
    for index in compress(count(), map(dict.get, fields, repeat("tool_calls"))):
        links[index] = [*map(_call, fields[index]["tool_calls"])]
    return list(zip(map(_role, map(_type, fields)), map(_content, fields), links, strict=True))


@cache
def _role(kind: str) -> str:
    return kind[:2].lower()


def _lines(values: list[Any]) -> bytes:
    try:
        return _sorted_lines(values)
    except TypeError:  # only strings sort as keys
        return _sorted_lines(msgspec.to_builtins(values, str_keys=True, enc_hook=str))
