"""The pauses of one conversation. As a TTL does, a pause runs from one request's start."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace


class ConversationTiming(Struct, frozen=True, array_like=True, gc=False):
    """The timing of a conversation, as of its latest request."""

    started: float
    first: bool = False
    """The request is the conversation's first turn."""
    gap: float | None = None
    """The pause before the request, unless turns that were not seen here lie in it."""
    lapses: int = 0
    """Pauses that only the long TTL would have bridged, since the last that it would not."""
    paused: bool = False
    """Some pause has outlasted the short TTL."""
    reply: str | None = None
    """The tool that the reply calls, or "" for none. `None` while no pause is under way."""


def resume(
    previous: ConversationTiming, now: float, ttls: Sequence[int], *, turns: int, kept: bool
) -> ConversationTiming:
    """Work out the timing of a request that holds `turns` more replies than the `previous` one.

    `kept` says that it begins with most of that one's prompt.
    """
    if previous.reply is None:  # a retry, or a branch of a request that is still running
        return replace(previous, started=now)
    if turns > 1:  # other workers took the turns between, and may have kept the entry warm
        return ConversationTiming(now)
    gap = max(0.0, now - previous.started)
    lapses = previous.lapses + (kept and gap > ttls[0]) if gap <= ttls[-1] else 0
    return ConversationTiming(now, False, gap, lapses, previous.paused or gap > ttls[0])
