"""What a reply's `response_metadata` holds. Users store it, so it changes only with its format."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from langchain_core.messages import BaseMessage
from xxhash import xxh3_128

RECORD = "langcache_compaction"
COUNT = "langcache_prompt"

T = TypeVar("T")
Index = Annotated[int, msgspec.Meta(ge=0)]
_lines = msgspec.json.Encoder(enc_hook=str, order="sorted").encode_lines


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One compaction, and all before it. It is on the first reply that follows it, and no other.

    Positions count messages from the first that is not a leading system message.
    """

    format: Literal[1]
    hash: str = ""
    """Of the first `covers` messages."""
    dropped: Index = 0
    """Messages before this are left out."""
    summary: str | None = None
    task: Index | None = None
    """A user's message that stays although it is among those."""
    cleared: Index = 0
    """Tool results before this give way to a placeholder."""
    seen: Index = 0
    """Replies before this were written to a prompt that is no longer sent."""
    unsigned: bool = False
    """So their signed thinking is left out."""

    @property
    def covers(self) -> int:
        return max(self.dropped, self.cleared)


class Count(msgspec.Struct, frozen=True, kw_only=True):
    """The provider's count of the prompt that a reply answered. Every reply has one."""

    format: Literal[1]
    messages: Index
    tokens: Index
    warm_until: int | None = None


UNTOUCHED = Record(format=1)


def read(message: BaseMessage, key: str, kind: type[T]) -> T | None:
    """`None` for what is damaged, or of a format that this version does not know."""
    try:
        return msgspec.convert(message.response_metadata.get(key), kind)
    except msgspec.ValidationError:
        return None


def digests(history: Sequence[BaseMessage], lengths: Iterable[int]) -> dict[int, str]:
    """The hash of the history's start, at each length, in one pass."""
    state, start, found = xxh3_128(), 0, {}
    for length in sorted(set(lengths)):
        if length <= len(history):
            state.update(_lines([_essence(vars(message)) for message in history[start:length]]))
            start, found[length] = length, state.hexdigest()
    return found


def digest(messages: Sequence[BaseMessage]) -> str:
    return digests(messages, [len(messages)])[len(messages)]


def _essence(fields: dict[str, Any]) -> tuple[object, ...]:
    """What the model reads: no message id or metadata, and a merged stream equals a whole reply."""
    role = fields["type"][:2].lower()
    if calls := fields.get("tool_calls"):
        return role, fields["content"], [(c["id"], c["name"], c["args"]) for c in calls]
    return role, fields["content"], fields.get("tool_call_id")
