"""What langcache adds to a reply's `response_metadata`. No call depends on getting it back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langcache.planning.context import LatestReply

Metadata = Mapping[str, Any]

APPENDED = "langcache_appended"
APPENDED_FORMAT = 2
SHARD = "langcache_shard"
_LAYOUT = "langcache_layout"
"""Version 0.2 recorded here how it had divided and ordered a prompt."""
REPLIES = frozenset({"ai", "AIMessageChunk"})
"""The types of LangChain message that hold a model's reply."""


class Readings(NamedTuple):
    """The clock readings that one turn was sent with."""

    values: list[str]
    of: str
    """Names the agent and the words around them, so that they never stand beside others."""


def replies_of(messages: Sequence[Any]) -> list[Metadata]:
    """List the metadata of each reply in a history, the earliest first."""
    return [each.response_metadata for each in messages if each.type in REPLIES]


def appended_record(sealed: str, readings: Readings | None, *, moved: bool) -> dict[str, Any]:
    """Make the record of a request with `append_only`."""
    record = {"format": APPENDED_FORMAT, "sealed": sealed, "bound": moved}
    record |= {"clock": readings.values, "of": readings.of} if readings else {}
    return {APPENDED: {name: value for name, value in record.items() if value}}


def sealed_in(metadata: Metadata) -> str | None:
    """Read the sealed part of a reply's record of `append_only`, if it has today's format."""
    record = metadata.get(APPENDED)
    if not isinstance(record, dict) or record.get("format") != APPENDED_FORMAT:
        return None
    return sealed if isinstance(sealed := record.get("sealed"), str) else None


def readings_in(replies: Iterable[Metadata], of: str) -> Iterator[tuple[int, Any]]:
    """Give the number of each turn that was sent with readings `of` some clocks, and those."""
    for turn, metadata in enumerate(replies):
        if isinstance(record := metadata.get(APPENDED), dict) and record.get("of") == of:
            yield turn, record.get("clock")


def latest_reply(messages: Sequence[Any]) -> LatestReply | None:
    """Read what the latest reply says of its request. `None` if it has lost its metadata."""
    for message in reversed(messages):
        if message.type in REPLIES:
            if not (metadata := message.response_metadata):
                return None
            shard = metadata.get(SHARD)
            return LatestReply(metadata.get("id"), max(0, shard) if type(shard) is int else 0)
    return None


def binds_to_our_changes(messages: Sequence[Any], appends: bool) -> bool:
    """Whether a history's thinking may be bound to a request that langcache had rearranged.

    A refusal of that thinking is then ours to repair, whatever the mode. If langcache `appends`,
    that goes for any reply which has lost its record too.
    """
    replies = replies_of(messages)
    if appends and not all(APPENDED in each for each in replies):
        return True
    records = (each.get(key) for each in replies for key in (APPENDED, _LAYOUT))
    return any(isinstance(record, dict) and record.get("bound") for record in records)
