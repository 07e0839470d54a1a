"""A model at an endpoint, and what this process has found out about it."""

from urllib.parse import urlsplit

from langcache.planning.costs import Rates
from langcache.planning.rules import HOUR
from langcache.providers.base import Dialect

REFUSAL_S = HOUR


class Route:
    def __init__(self, key: bytes, dialect: Dialect) -> None:
        self.key = key
        self.dialect = dialect
        self.rules = dialect.rules
        self.scale = 1.0
        """Real tokens for each estimated one, in the latest prompt."""
        self.slow_until = 0.0
        """Until then, do not wait for another call's write: the last such wait was in vain."""
        self._refused: dict[str, float] = {}

    def refused(self, now: float) -> frozenset[str]:
        if not self._refused:
            return frozenset()
        return frozenset(name for name, until in list(self._refused.items()) if until > now)

    def refuse(self, names: frozenset[str], now: float) -> None:
        self._refused |= dict.fromkeys(names, now + REFUSAL_S)

    def planning_rates(self, priced: Rates | None) -> Rates:
        return priced if priced and priced.input else self.rules.usual_rates


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""
