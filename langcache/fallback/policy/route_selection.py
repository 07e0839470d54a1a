"""Decides which route takes a call, from what is healthy, warm and able to take it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from langcache.fallback.policy import switching
from langcache.fallback.policy.circuit_breaker import Health, has_just_stalled
from langcache.fallback.policy.switching import Pace, RouteChoice
from langcache.planning.context import Quote
from langcache.planning.rules import HOUR
from langcache.planning.tables import Table

STALE_GROWTH = 1.25
"""A cold route is quoted again once the prompt has grown so much, since prices have tiers."""
WARM_PROBE_S = 2.0
"""However many conversations are warm on a failing route, they try it only this often."""
LONGEST_STAY_S = 1800.0
"""Stands for an unset `max_stay`, where the backup may be another model."""
_HOSTING = re.compile(r"^[^:]*:(.*/)?([a-z-]+\.)*|(-v\d+:\d+)?(#\d+)?$")
"""What a route's name adds to its model's: a provider, path, region, Bedrock version or number."""


class Limits(NamedTuple):
    """The options of a fallback that decisions depend on."""

    max_wait: float = 10.0
    max_stay: float | None = None
    max_retries: int = 6
    usd_per_second: float = 0.01


class RouteCandidate(NamedTuple):
    """A route, as it stands for one call."""

    name: str
    health: Health = Health()
    quote: Quote | None = None
    window: int | None = None
    lacks: str | None = None
    """What the call needs, and the route's profile says that it does not have."""
    sdk_retries: int = 0
    """The retries that its SDK would have made, had they not been turned off."""
    sdk_wait_s: float = 0.0
    """The longest `retry-after` that its SDK would have waited for."""


class Situation(Struct, frozen=True, kw_only=True):
    """All that the choice of a route depends on."""

    routes: Sequence[RouteCandidate]
    """The preferred one first."""
    now: float
    limits: Limits = Limits()
    by_cost: bool = False
    current: str | None = None
    """The route that the conversation is on."""
    tokens: int = 0
    rewritten: bool = False
    """The history is not the one that the current route was last sent."""
    compacted: bool = False
    """That is because this very call compacted it."""
    for_summary: bool = False
    stayed_s: float = 0.0
    pace: Pace = Pace()

    def route(self, name: str) -> RouteCandidate:
        """Find the route of this name."""
        return next(route for route in self.routes if route.name == name)


class Stay(Struct, array_like=True, frozen=True):
    """A conversation whose route has to be chosen afresh at each turn, as of its last reply."""

    route: str
    away_since: float | None
    """When it came to this route, if another was preferred."""
    at: float
    opening: bytes
    turn: int
    quotes: dict[str, Quote]
    """The latest, by route."""


STAYS = Table("stay", Stay, capacity=40_000, lifetime=2 * HOUR)


def choose(situation: Situation, routes: Sequence[RouteCandidate]) -> RouteChoice:
    """Choose among these routes, in order of rank. No reason is given for the usual choice."""
    first = situation.routes[0]
    current = next((route for route in situation.routes if route.name == situation.current), None)
    home = current or first
    able, usable = _able_and_usable(situation, routes, home)
    if not usable:
        soonest = min(able, key=lambda route: route.health.retry_after_until)
        return RouteChoice(soonest.name, "tried though it rests: no other route is left")
    best = usable[0]
    quotes = {route.name: route.quote for route in usable if route.quote}
    if situation.by_cost:
        names = [route.name for route in usable]
        return switching.cheapest(names, situation.current, quotes, situation.pace)
    if current and current in usable and current is not best:
        if situation.rewritten:
            return RouteChoice(best.name, "returned: the history was compacted")
        limit = _longest_stay(situation.limits, current, best)
        # A summary reads the old history once more, and the return is free right after it.
        overstayed = situation.stayed_s >= limit and not situation.for_summary
        return switching.stay_or_return(best.name, current.name, quotes, situation.pace, overstayed)
    left = home if best is first else first
    if left is best:
        return RouteChoice(best.name, None)
    why = f"does not take {left.lacks}" if left.lacks else "is unavailable"
    why = why if fits(situation, left) else "has too small a context window"
    return RouteChoice(best.name, f"{left.name} {why}")


def _longest_stay(limits: Limits, here: RouteCandidate, home: RouteCandidate) -> float:
    """Hosts of one model differ too little in price to repay the cold miss of a forced return."""
    if limits.max_stay is not None:
        return limits.max_stay
    models = {re.sub("[.@]", "-", _HOSTING.sub("", route.name)) for route in (here, home)}
    known = here.quote and here.quote.priced  # two local servers may give any models one name
    return math.inf if len(models) == 1 and known else LONGEST_STAY_S


def _able_and_usable(
    situation: Situation, routes: Sequence[RouteCandidate], home: RouteCandidate
) -> tuple[Sequence[RouteCandidate], Sequence[RouteCandidate]]:
    """The routes that could take the call, and those of them that are to be asked now."""
    roomy = [route for route in routes if fits(situation, route)] or routes
    able = [route for route in roomy if not route.lacks] or roomy
    usable = [route for route in able if is_available(situation, route)]
    if home in able and home not in usable and _worth_a_try(situation, home, able):
        usable = [route for route in able if route in usable or route is home]
    return able, usable


def is_available(situation: Situation, route: RouteCandidate) -> bool:
    """Whether a route may be asked now."""
    # The summary may just have stalled there, and one turn is not to sit through that twice.
    shunned = situation.compacted and has_just_stalled(route.health, situation.now)
    return route.health.circuit_open_until <= situation.now and not shunned


def fits(situation: Situation, route: RouteCandidate) -> bool:
    """Whether the prompt fits a route's window. The conversation's own is left to say so itself."""
    return route.name == situation.current or not route.window or situation.tokens <= route.window


def patience(situation: Situation, route: RouteCandidate, other: RouteCandidate) -> float:
    """Work out for how many seconds `route` is worth waiting, when `other` could take the call."""
    stake, limits = switching.stake(route.quote, other.quote), situation.limits
    return min(limits.max_wait, stake / limits.usd_per_second)


def best_quote(
    name: str, fresh: Quote | None, recalled: Mapping[str, Quote], current: str | None, now: float
) -> Quote | None:
    """Combine a route's fresh quote and its remembered one, either of which may be missing."""
    old = recalled.get(name)
    warm = old.warm_tokens if old and (old.warm_until or 0) > now else 0
    if fresh:
        return fresh._replace(warm_tokens=min(fresh.tokens, max(warm, fresh.warm_tokens)))
    if old is None:
        return None
    tokens = max(old.tokens, recalled.get(current or name, old).tokens)
    return old._replace(tokens=tokens, warm_tokens=warm)


def needs_quote(
    name: str, recalled: Mapping[str, Quote], current: str | None, now: float, pings: bool
) -> bool:
    """Whether a remembered quote will not do. A fresh one has to build the request."""
    old, quote = recalled.get(name), best_quote(name, None, recalled, current, now)
    if old is None or quote is None:
        return True
    pinged = pings and old.warm_tokens > 0
    return not quote.warm_tokens and (pinged or quote.tokens > old.tokens * STALE_GROWTH)


def warmest(routes: Sequence[RouteCandidate]) -> RouteCandidate:
    """Find the route that holds most of the prompt. A tie goes to the earlier one."""
    return max(routes, key=lambda route: switching.warm_share(route.quote))


def merged_quotes(
    recalled: Mapping[str, Quote], fresh: Mapping[str, Quote | None], now: float
) -> dict[str, Quote]:
    """Update the remembered quotes. One that outlasts a fresh one is of another worker's entry."""
    quotes = dict(recalled)
    for name, quote in fresh.items():
        known = quotes.get(name)
        if quote and not (known and (known.warm_until or 0) > max(now, quote.warm_until or 0)):
            quotes[name] = quote
    return quotes


def _worth_a_try(
    situation: Situation, home: RouteCandidate, routes: Sequence[RouteCandidate]
) -> bool:
    """Whether enough is warm on a route to try it though its circuit is open."""
    other = next((route for route in routes if route is not home), None)
    health, now, ongoing = home.health, situation.now, home.name == situation.current
    if other is None:
        return False
    seconds = patience(situation, home, other)
    if health.took_s >= seconds or health.retry_after_until > now + seconds:
        return False
    return now - health.since < seconds or (ongoing and now - health.tried_at >= WARM_PROBE_S)
