"""Traffic to replay: when each request came and how much of the one before it repeated."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf

from msgspec import Struct

from langcache.planning.costs import Rates


class Request(Struct, frozen=True, gc=False):
    """One request of a conversation, in counts and times."""

    at: float
    """Seconds, on one clock for all conversations."""
    tokens: int
    shared: int = 0
    """Leading tokens that the conversation's previous request held too."""
    tool: str | None = None
    """The tool that the reply called."""
    duration: float = 0.0
    head: str | None = None
    """Names the tools and system prompt, where other conversations may begin with the same."""
    head_tokens: int = 0
    """Their size, which no compaction reduces."""
    pingable: bool = True
    """False where the provider would refuse to take it again with no output."""


class Recorded(Struct):
    """A conversation that has no price yet."""

    requests: list[Request]
    model: str | None = None
    provider: str | None = None
    site: str = ""
    first_turn: int = 0
    logged: bool = False
    weight: float = 1.0


class Conversation(Struct, frozen=True):
    """The requests of one conversation, and the prices and TTLs of its route."""

    requests: Sequence[Request]
    """In order of time."""
    rates: Rates
    ttls: tuple[int, ...] = (300, 3600)
    site: str = ""
    """Conversations of one site learn from each other."""
    first_turn: int = 0
    pingable: bool = True
    """False where the provider promises no lifetime, so that keep-alive sends nothing."""
    weight: float = 1.0
    """In a forecast's sample, how many conversations it stands for."""

    @property
    def route(self) -> str:
        """Conversations can share a cache entry only if this is equal."""
        return repr((self.rates, self.ttls))

    def steps(self) -> Iterator[tuple[Request, float, int]]:
        """Give each request, the seconds until the next, and how many tokens that one reuses."""
        for request, after in pairwise(self.requests):
            yield request, after.at - request.at, min(after.shared, after.tokens, request.tokens)
        if self.requests:
            yield self.requests[-1], inf, 0


def claude_rates(read: float) -> Rates:
    """Give Claude's write and output prices and this read price, in plain input tokens."""
    return Rates(input=1.0, read=read, output=5.0, writes={300: 1.25, 3600: 2.0})
