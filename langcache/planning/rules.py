"""How one route's cache behaves."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from langcache.planning.costs import Rates

HOUR = 3600
DAY = 24 * HOUR
IMPLICIT_S = 180
"""How long Gemini's free cache lasts. None is promised; OpenRouter has seen 3 to 5 minutes."""
TTL_SECONDS = {"5m": 300, "30m": 1800, "1h": HOUR, "12h": 12 * HOUR, "24h": DAY}
TTL_NAMES = {seconds: name for name, seconds in TTL_SECONDS.items()}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The facts about a route's cache that decisions depend on. Its dialect states them."""

    ttls: tuple[int, ...]
    """The lifetimes on offer, ascending. For a best-effort cache, what can be counted on."""
    min_tokens: int
    usual_rates: Rates
    """Multiples of the input price, to plan with where the model has no known price."""
    max_marks: int = 0
    """0 where the provider caches by itself."""
    lookback: int = 1
    """How many blocks a marker searches for an entry, its own included."""
    rounding: int = 0
    """How many tokens a healthy read may fall short by."""
    best_effort: bool = False
    """No hit is promised, so a miss without a cause is no alarm, and pings are not worth it."""
    divides: bool = False
    """A message can hold several text blocks with a marker between them."""
    settings_reach_head: bool = True
    """A changed setting loses tools and system too, and not only the history."""
    binds_thinking: bool = False
    """Signed thinking is refused unless all that came before it is sent as it was."""
    drops_old_thinking: bool = False
    """A new user turn removes all earlier thinking from the prompt."""
    readable_when_finished: bool = False
    """An entry can be read only once the response has ended, and not from its first token."""
    writes_unasked: bool = False
    """Left alone, the provider writes the end of each prompt, which is then its stock caching."""
    unmarked_read: float | None = None
    """A request with no marker has an automatic cache, which reads at this multiple of input."""

    @cached_property
    def is_automatic(self) -> bool:
        """Whether a request with no marker is cached, at no charge for the write."""
        return not self.max_marks or self.unmarked_read is not None

    def lifetimes(self, wanted: int | None) -> tuple[int, ...]:
        """List the TTLs to choose among: the longest within `wanted`, or else all up to an hour."""
        offered = self.ttls[: max(1, bisect_right(self.ttls, wanted or HOUR))]
        return offered[-1:] if wanted else offered

    def offered(self, ttl: int | None) -> int | None:
        """Give the TTL of someone else's marker, as near as this route comes to it."""
        return ttl and self.lifetimes(ttl)[0]
