"""Compares what a conversation would cost on each route, and what waiting for one is worth."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from langcache.planning.context import Quote

COMING_TURNS = 5
"""How far ahead routes are compared."""
CHEAP_RETURN = 0.25
"""The share of a warm prompt that a return to the preferred route may write again."""
ASSUMED_INPUT_USD = 2e-6
"""Stands in for an unknown input price, in deciding how long to wait and nowhere else."""
FIRST_PAUSE_S = 0.5
"""The SDKs' own first pause."""
LONGEST_PAUSE_S = 4.0
"""With pauses that double up to this, five retries fit the default `max_wait`."""


class Pace(NamedTuple):
    """How a conversation has gone, and so is expected to go on."""

    pause_s: float = 0.0
    output_tokens: int = 300


class RouteChoice(NamedTuple):
    """A route, and for the ledger why it was chosen."""

    route: str
    reason: str | None


def warm_share(quote: Quote | None) -> float:
    """Give the share of a prompt that is warm. Unlike counts, shares compare across tokenizers."""
    return quote.warm_tokens / max(1, quote.tokens) if quote else 0.0


def coming_cost(quote: Quote, pace: Pace) -> float:
    """Price this turn and the next few. An entry that does not outlast a pause is never read."""
    tokens, warm, ttl, rates = quote.tokens, quote.warm_tokens, quote.ttl, quote.rates
    lasts = ttl > pace.pause_s
    first = rates.prompt_cost(tokens, warm, (tokens - warm) * lasts, ttl)
    later = rates.prompt_cost(tokens, tokens * lasts, 0, ttl)
    return first + (COMING_TURNS - 1) * later + COMING_TURNS * pace.output_tokens * rates.output


def switch_cost(here: Quote, there: Quote) -> float:
    """Price the cold miss, at the rates `there`, on what is warm here and not there."""
    lost = max(0.0, warm_share(here) - warm_share(there))
    return there.rates.miss_cost(round(lost * there.tokens), there.ttl)


def stake(here: Quote | None, there: Quote | None) -> float:
    """Estimate the dollars that leaving a route would lose to a cold miss."""
    if here is None:
        return 0.0
    if there is None or not there.priced:
        there = here._replace(warm_tokens=round(warm_share(there) * here.tokens))
    return switch_cost(here, there) * (1.0 if there.priced else ASSUMED_INPUT_USD)


def next_pause(failures: int, retry_after: float | None, time_left: float) -> float | None:
    """Choose the seconds to wait before asking a route again, or `None` if there is no time."""
    least = max(retry_after or 0.0, FIRST_PAUSE_S)
    if least > time_left:
        return None
    backoff = min(FIRST_PAUSE_S * 2.0 ** min(failures - 1, 16), LONGEST_PAUSE_S)
    return least if retry_after else min(backoff, time_left)


def stay_or_return(
    preferred: str,
    current: str,
    quotes: Mapping[str, Quote],
    pace: Pace,
    overstayed: bool,
) -> RouteChoice:
    """Choose between the route that a conversation was moved to and the preferred one."""
    here, home = quotes.get(current), quotes.get(preferred)
    if overstayed:
        return RouteChoice(preferred, "returned: max_stay has passed")
    if here is None or not here.warm_tokens:
        return RouteChoice(preferred, f"returned: nothing is warm on {current}")
    if warm_share(home) >= warm_share(here) * (1 - CHEAP_RETURN):
        return RouteChoice(preferred, "returned: its cache is still warm")
    if home and home.priced and here.priced and coming_cost(home, pace) <= coming_cost(here, pace):
        return RouteChoice(preferred, "returned: the coming turns cost less here, even from cold")
    return RouteChoice(current, f"stayed: {here.warm_tokens:,} tokens are warm here")


def cheapest(
    routes: Sequence[str], current: str | None, quotes: Mapping[str, Quote], pace: Pace
) -> RouteChoice:
    """Choose the route on which the coming turns cost least.

    A tie goes to the earlier route. One with no price is kept only while it is warm.
    """
    here = quotes.get(current) if current and current in routes else None
    if current and here and here.warm_tokens and not here.priced:
        return RouteChoice(current, f"stayed: {here.warm_tokens:,} tokens are warm here")
    costs = {
        route: coming_cost(quote, pace)
        for route in routes
        if (quote := quotes.get(route)) and quote.priced
    }
    if not costs:
        return RouteChoice(routes[0], "no route has a known price")
    best = min(costs, key=costs.__getitem__)
    return RouteChoice(best, f"cheapest: ${costs[best]:.4f} expected over {COMING_TURNS} turns")
