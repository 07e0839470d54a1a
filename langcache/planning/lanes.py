"""Spreads conversations over cache keys, where one key's traffic must stay on one machine."""

from math import exp

from msgspec import Struct

PER_MINUTE = 15
"""Above this, OpenAI spills a key's requests to cold machines.
https://developers.openai.com/api/docs/guides/prompt-caching"""
OVERLOADED = 1.5 * PER_MINUTE
"""Moving a conversation costs it a miss, so a lane must be well over the limit."""
MAX_LANES = 1024


class Lanes(Struct):
    """The recent requests a minute under each key of one shared prefix."""

    loads: list[float] = []
    latest: list[bytes] = []
    """The conversation that used each lane last."""
    at: float = 0.0

    def take(self, conversation: bytes, lane: int | None, gap: float, now: float) -> int:
        """The lane for a request, `gap` seconds after its conversation last used `lane`."""
        if now - self.at >= 1:
            fade = exp((self.at - now) / 60)
            self.loads, self.at = [load * fade for load in self.loads], now
        if lane is None:
            lane = self._with_room(1)
        else:
            self._grow(lane)
            own = 60 / max(gap, 1)
            crowded = self.loads[lane] > OVERLOADED and self.latest[lane] != conversation
            if crowded and own <= PER_MINUTE:
                moved = self._with_room(own)
                self.loads[lane] -= own
                self.loads[moved] += own - 1
                lane = moved
        self.loads[lane] += 1
        self.latest[lane] = conversation
        return lane

    def _with_room(self, needed: float) -> int:
        for lane, load in enumerate(self.loads):
            if load + needed <= PER_MINUTE:
                return lane
        if len(self.loads) == MAX_LANES:
            return self.loads.index(min(self.loads))
        self._grow(len(self.loads))
        return len(self.loads) - 1

    def _grow(self, lane: int) -> None:
        missing = lane + 1 - len(self.loads)
        self.loads += [0.0] * missing
        self.latest += [b""] * missing
