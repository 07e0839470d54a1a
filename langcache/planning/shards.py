"""Spreads conversations over cache keys, where one key's traffic must stay on one machine."""

from bisect import bisect_right

from msgspec import Struct

PER_MINUTE = 15
"""Above this, OpenAI spills a key's requests to cold machines.
https://developers.openai.com/api/docs/guides/prompt-caching"""
OVERLOADED = PER_MINUTE * 3 // 2
"""Moving a conversation costs it a miss, so a shard must be well over the limit."""
MAX_SHARDS = 1024
"""Bounds the record under any traffic. Beyond it, the key that has rested longest is shared."""


class CacheKeyShards(Struct, frozen=True):
    """The recent requests under each key of one shared prefix."""

    sent: tuple[tuple[float, ...], ...] = ()
    """When each shard's latest requests were sent, the earliest first."""
    latest: tuple[bytes, ...] = ()
    """The conversation that used each shard last."""

    def take(
        self, conversation: bytes, shard: int | None, gap: float, now: float
    ) -> tuple[int, "CacheKeyShards"]:
        """Choose the shard for a request, `gap` seconds after its conversation used `shard`."""
        own = 60 / max(gap, 1)
        if shard is None:
            shard = self._with_room(1, now)
        elif own <= PER_MINUTE and self._is_crowded(shard, conversation, now):
            shard = self._with_room(own, now)
        more = max(0, shard + 1 - len(self.sent))
        sent, latest = [*self.sent, *[()] * more], [*self.latest, *[b""] * more]
        sent[shard], latest[shard] = (*sent[shard][-OVERLOADED:], now), conversation
        return shard, CacheKeyShards(tuple(sent), tuple(latest))

    def _load(self, shard: int, now: float) -> int:
        """Its requests in the last minute."""
        times = self.sent[shard] if shard < len(self.sent) else ()
        return len(times) - bisect_right(times, now - 60)

    def _is_crowded(self, shard: int, conversation: bytes, now: float) -> bool:
        return self._load(shard, now) > OVERLOADED and self.latest[shard] != conversation

    def _with_room(self, needed: float, now: float) -> int:
        free = (each for each in range(MAX_SHARDS) if self._load(each, now) + needed <= PER_MINUTE)
        shard = next(free, None)
        return (
            min(range(MAX_SHARDS), key=lambda each: self.sent[each][-1]) if shard is None else shard
        )
