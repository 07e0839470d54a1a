"""Misses, added up so that they can be ranked."""

from msgspec import Struct

from langcache.planning.misses import Miss


class Losses(Struct):
    """A sum over misses that are alike."""

    latest: Miss
    misses: int = 0
    lost_tokens: int = 0
    lost_usd: float | None = None
    """`None` if none of them has a known price."""

    def add(self, miss: Miss) -> None:
        self._add(miss, 1, miss.lost_tokens, miss.lost_usd)

    def merge(self, other: "Losses") -> None:
        self._add(other.latest, other.misses, other.lost_tokens, other.lost_usd)

    def weight(self) -> tuple[float, int, int]:
        return self.lost_usd or 0.0, self.lost_tokens, self.misses

    def _add(self, latest: Miss, misses: int, tokens: int, usd: float | None) -> None:
        self.latest = latest
        self.misses += misses
        self.lost_tokens += tokens
        if usd is not None:
            self.lost_usd = (self.lost_usd or 0.0) + usd
