"""Spreads conversations over cache keys, where one key's traffic must stay on one machine."""

from math import exp

from msgspec import Struct

PER_MINUTE = 15
"""Above this, OpenAI spills a key's requests to cold machines.
https://developers.openai.com/api/docs/guides/prompt-caching"""
OVERLOADED = 1.5 * PER_MINUTE
"""Moving a conversation costs it a miss, so a shard must be well over the limit."""
MAX_SHARDS = 1024
"""Bounds the record under any traffic. Beyond it, the least loaded key is shared."""


class CacheKeyShards(Struct, frozen=True):
    """The recent requests a minute under each key of one shared prefix."""

    loads: tuple[float, ...] = ()
    latest: tuple[bytes, ...] = ()
    """The conversation that used each shard last."""
    at: float = 0.0
    sent: tuple[tuple[float, ...], ...] = ()
    """When each shard's latest requests were sent. An average lets a burst pass the limit."""

    def take(
        self, conversation: bytes, shard: int | None, gap: float, now: float
    ) -> tuple[int, "CacheKeyShards"]:
        """Choose a request's shard, `gap` seconds after its conversation last used `shard`."""
        at = now if now - self.at >= 1 else self.at
        loads = [load * exp((self.at - at) / 60) for load in self.loads]
        loads += [0.0] * ((shard or 0) + 1 - len(loads))
        own = 60 / max(gap, 1)
        if shard is None:
            shard = _with_room(loads, 1, self._full(now))
        elif loads[shard] > OVERLOADED and self.latest[shard] != conversation and own <= PER_MINUTE:
            moved = _with_room(loads, own, set())
            loads[shard] -= own
            loads[moved] += own - 1
            shard = moved
        loads[shard] += 1
        latest = [*self.latest, *[b""] * (len(loads) - len(self.latest))]
        latest[shard] = conversation
        sent = [*self.sent, *[()] * (len(loads) - len(self.sent))]
        sent[shard] = (*sent[shard], now)[-PER_MINUTE:]
        return shard, CacheKeyShards(tuple(loads), tuple(latest), at, tuple(sent))

    def _full(self, now: float) -> set[int]:
        """The shards that have had their fill in the last minute."""
        filled = (
            (shard, times) for shard, times in enumerate(self.sent) if times[PER_MINUTE - 1 :]
        )
        return {shard for shard, times in filled if times[0] > now - 60}


def _with_room(loads: list[float], needed: float, full: set[int]) -> int:
    """Adds a shard to `loads` if none has room."""
    for shard, load in enumerate(loads):
        if load + needed <= PER_MINUTE and shard not in full:
            return shard
    if len(loads) == MAX_SHARDS:
        return loads.index(min(loads))
    loads.append(0.0)
    return len(loads) - 1
