"""The entries that a provider holds, and the readings taken where its documents are silent."""

from collections.abc import Iterable
from dataclasses import dataclass

SECONDS = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43200.0}


@dataclass(frozen=True)
class Assumptions:
    """Rules that no vendor states. Each default is the reading that costs the caller more.

    Some have no switch. Another vendor's cache fields are refused. Claude's thinking is bound to
    the order of tools, and that of Opus 5, Fable 5 or a newer model is dropped by every other. A
    cache that promises no lifetime lasts 5 minutes on OpenAI (30 with "24h"), 3 on Gemini, 5 on
    Qwen, 2 hours on DeepSeek and a day on a self-hosted server.

    Attributes:
        short_read_keeps_long_life: A read through a 5m marker renews a 1h entry for an hour.
        markers_behind_hit_are_kept: Markers inside the part that was read get their entries
            renewed, or made, for nothing.
        thinking_change_keeps_system: A change of thinking or effort loses only Claude's messages.
        further_images_keep_messages: Only the first image invalidates Claude's messages.
        tool_turn_may_lack_thinking: With thinking "enabled", Claude continues a tool turn that
            has none.
        any_signature_is_valid: Reasoning that the fake did not issue is accepted, as a replay of
            recorded histories needs.
        enforces_bound_thinking: False is an account from before 31 August 2026. Claude then reads
            thinking whose prefix has changed, unless the request sets `prefix_mismatch_behavior`
            or the model checks every account.
        openrouter_upstreams: How many hosts, each with its own cache, serve Claude on OpenRouter.
    """

    short_read_keeps_long_life: bool = False
    markers_behind_hit_are_kept: bool = False
    thinking_change_keeps_system: bool = False
    further_images_keep_messages: bool = False
    tool_turn_may_lack_thinking: bool = False
    any_signature_is_valid: bool = False
    openrouter_upstreams: int = 2
    enforces_bound_thinking: bool = True


@dataclass(frozen=True, slots=True)
class Moment:
    """When a request starts, when its response begins, and when that ends."""

    start: float
    begun: float
    ended: float


@dataclass(slots=True)
class Entry:
    """A cached prefix, which can be read from `ready` until it expires."""

    ready: float
    expires: float
    ttl: float


def longest_lasting(live: dict[int, Entry], ttl: float) -> int:
    """The last block whose entry has this lifetime, or -1."""
    return max((index for index, entry in live.items() if entry.ttl == ttl), default=-1)


class Store:
    """Entries by the hash of their prefix."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._sweep_at = 4096

    def get(self, digest: bytes, now: float) -> Entry | None:
        """Find an entry that can be read now."""
        entry = self._entries.get(digest)
        return entry if entry and entry.ready <= now <= entry.expires else None

    def find(self, digests: list[bytes], indices: Iterable[int], now: float) -> dict[int, Entry]:
        """The entries that can be read at these blocks of a prompt."""
        return {i: entry for i in indices if (entry := self.get(digests[i], now))}

    def put(self, digest: bytes, now: float, ready: float, ttl: float) -> None:
        """Write an entry that can be read from `ready`, or prolong the one that is there."""
        entry = self._entries.get(digest)
        if entry and now <= entry.expires:
            entry.ready = min(entry.ready, ready)
            entry.expires = max(entry.expires, now + ttl)
            entry.ttl = max(entry.ttl, ttl)
            return
        self._entries[digest] = Entry(ready, now + ttl, ttl)
        if len(self._entries) > self._sweep_at:
            self._entries = {key: e for key, e in self._entries.items() if now <= e.expires}
            self._sweep_at = 2 * len(self._entries) + 4096

    def clear(self) -> None:
        """Lose every entry."""
        self._entries.clear()
