"""Where one call stands: what is warm and healthy, and so which route should take it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress, count
from operator import attrgetter
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.engine.requests import Intent, Quote, Unsent
from langcache.fallback import travel
from langcache.fallback.affinity import REPLY_TYPES, Affinity, Trail
from langcache.fallback.health import HEALTHY
from langcache.fallback.router import Router
from langcache.fallback.routes import Json, Route, Target, target_for
from langcache.hooks import tickets
from langcache.planning import routing
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.planning.routing import Choice, Pace, Prospect

STALE_GROWTH = 1.25
"""A cold route is quoted again once the prompt has grown so much, since prices have tiers."""
WARM_PROBE_S = 2.0
"""How often a resting route is tried for conversations that are warm on it."""
_type = attrgetter("type")


class Standing:
    def __init__(
        self,
        router: Router,
        messages: list[BaseMessage],
        kwargs: Json,
        metadata: Mapping[str, Any],
        intent: Intent,
    ) -> None:
        self.router, self.metadata, self.intent = router, metadata, intent
        self._messages, self._kwargs = messages, kwargs
        self._engine, self._options = router.engine, router.options
        self._replies = list(compress(count(), map(REPLY_TYPES.__contains__, map(_type, messages))))
        self.origin = tickets.origin_of(metadata)
        self.trail = Trail(self._engine.digest, router.scope, self.origin, messages, self._replies)
        self._selected = self._select()
        self._by_cost = self._options.policy == "cheapest" and not self._selected
        self.ranked = router.routes
        if self._selected:
            self.ranked = sorted(router.routes, key=lambda route: route is not self._selected)
        self.fresh: dict[str, Quote | None] = {}
        """Quotes for this very request."""
        self.probing: set[Route] = set()
        self.recall()

    def recall(self) -> None:
        self.affinity, stands = self.trail.find(self.router.affinities)
        self.compacted = bool(self.affinity) and (self.intent.compacted or not stands)
        self.current = self.router.by_name[self.affinity.route] if self.affinity else None
        self._recalled = self.affinity.quotes if self.affinity and not self.compacted else {}

    def outgoing(self, route: Route) -> tuple[Target, list[BaseMessage]]:
        target = target_for(route, self._kwargs)
        if route.family == "deepseek" and not self._engine.optimizes:  # or its dialect sees to it
            target = travel.without_deepseek_thinking(target, self._messages)
        return travel.outgoing(route, target, self._messages, self._replies, self.router.issuers)

    def is_settled(self) -> bool:
        """The usual case, with nothing to weigh: the conversation is where it belongs, and well."""
        first = self.ranked[0]
        return self.current is first and not self._by_cost and self.router.health(first) == HEALTHY

    def choose(self, routes: Sequence[Route]) -> tuple[Route, str | None]:
        """Of these routes, in order of rank. No reason is given for the usual choice."""
        now, current, first = self._engine.clock.now(), self.current, self.ranked[0]
        roomy = [route for route in routes if self.fits(route)] or routes
        usable = [route for route in roomy if self.is_open(route, now)]
        home = current or first
        if home in roomy and home not in usable and self._holds_on(home, roomy, now):
            usable = [route for route in roomy if route in usable or route is home]
        if not usable:
            soonest = min(roomy, key=lambda route: self.router.health(route).barred_until)
            return soonest, "tried though it rests: no other route is left"
        best = usable[0]
        if self._by_cost:
            names = [route.name for route in usable]
            choice = routing.cheapest(
                names, current.name if current else None, self._prospects(usable), self._pace(now)
            )
        elif current and current in usable and current is not best:
            choice = self._stay_or_return(best, current, now)
        elif best is first:
            left = current if current is not best else None
            return best, f"{left.name} is unavailable" if left else None
        else:
            why = "is unavailable" if self.fits(first) else "has too small a context window"
            choice = Choice(best.name, f"{first.name} {why}")
        return self.router.by_name[choice.route], choice.reason

    def is_open(self, route: Route, now: float) -> bool:
        health = self.router.health(route)
        # The summary may just have stalled there, and one turn is not to sit through that twice.
        shunned = self.intent.compacted and health.has_just_stalled(now)
        return route in self.probing or (health.rests_until <= now and not shunned)

    def fits(self, route: Route) -> bool:
        """The conversation's own route is left to say for itself that it has run out of room."""
        if route is self.current or not route.window:
            return True
        quoted = [quote.tokens for quote in self.fresh.values() if quote]
        return (min(quoted) if quoted else self.text_tokens) <= route.window

    def patience(self, route: Route, other: Route) -> float:
        here, options = self.prospect(route), self._options
        if here is None or not here.warm_tokens:
            return 0.0
        there = self.prospect(other)
        return routing.patience(here, there, options.usd_per_second, options.max_wait)

    def prospect(self, route: Route) -> Prospect | None:
        """From what is remembered where that will do: a quote has to build the payload."""
        now, recalled = self._engine.clock.now(), self._recalled.get(route.name)
        latest = self._recalled.get(self.current.name) if self.current else None
        tokens = max(recalled.tokens, latest.tokens) if recalled and latest else 0
        warm = recalled.warm_tokens if recalled and (recalled.warm_until or 0) > now else 0
        quote = self.fresh.get(route.name)
        if recalled is None or (not warm and self._is_stale(recalled, tokens)):
            quote = self.quote(route)
        # An attempt saw all that the engine knows. A quote saw only this worker's share of that.
        if quote:
            warm = min(quote.tokens, max(warm, quote.warm_tokens))
            return Prospect(quote.tokens, warm, quote.ttl, quote.rates, quote.priced)
        return recalled and Prospect(tokens, warm, recalled.ttl, recalled.rates, recalled.priced)

    def quote(self, route: Route) -> Quote | None:
        if route.name not in self.fresh:
            with self._engine.store.no_pull():
                self.ask(route)
        return self.fresh[route.name]

    def ask(self, route: Route) -> None:
        """Have the route build its request, and the engine price it without sending it."""
        intent = replace(self.intent, only_quote=True, quote=None, after=None, calls=[])
        if route in self.router.reached:
            try:
                (model, kwargs), messages = self.outgoing(route)
                with tickets.issued(self.router.handler, messages, self.metadata, intent):
                    model._generate(messages, **kwargs)
                self.router.reached.discard(route)  # it bypassed the engine, so never ask again
            except (Unsent, Exception):  # an error will show if the route is ever called
                pass
        self.fresh[route.name] = intent.quote

    def remember(self, route: Route, after: Quote | None, output_tokens: int | None) -> None:
        now, before = self._engine.clock.now(), self.affinity
        quotes = self._recalled.copy()
        for name, quote in self.fresh.items():
            known = quotes.get(name)
            if quote and not (known and (known.warm_until or 0) > max(now, quote.warm_until or 0)):
                quotes[name] = quote
        if after:
            quotes[route.name] = after
        since = None
        if route is not self.ranked[0]:
            since = before.away_since if before and route is self.current else None
            since = now if since is None else since
        trail = self.trail
        affinity = Affinity(
            route.name, since, now, trail.opening, trail.turn, output_tokens, quotes
        )
        trail.leave(self.router.affinities, affinity)

    def _is_stale(self, recalled: Quote, tokens: int) -> bool:
        pinged = self._engine.keep_alive is not None and recalled.warm_tokens > 0
        return pinged or tokens > recalled.tokens * STALE_GROWTH

    def _holds_on(self, home: Route, routes: Sequence[Route], now: float) -> bool:
        """Whether a resting route is worth a try, for what is warm on it."""
        other = next((route for route in routes if route is not home), None)
        health, ongoing = self.router.health(home), home is self.current
        if other is None or not (ongoing or now - health.since < self._options.max_wait):
            return False
        patience = self.patience(home, other)
        if health.took_s >= patience or health.barred_until > now + patience:
            return False
        return now - health.since < patience or (ongoing and now - health.tried_at >= WARM_PROBE_S)

    def _stay_or_return(self, preferred: Route, current: Route, now: float) -> Choice:
        assert self.affinity
        if self.compacted:
            return Choice(preferred.name, "returned: the history was compacted")
        since = self.affinity.away_since
        stayed = 0.0 if since is None else now - since
        # A summary reads the old history once more, and the return is free right after it.
        overstayed = stayed >= self._options.max_stay and self.intent.kind != "summary"
        prospects = self._prospects([preferred, current])
        return routing.stay_or_return(
            preferred.name, current.name, prospects, self._pace(now), overstayed
        )

    def _prospects(self, routes: Sequence[Route]) -> dict[str, Prospect]:
        return {route.name: found for route in routes if (found := self.prospect(route))}

    def _pace(self, now: float) -> Pace:
        if self.affinity is None:
            return Pace()
        pace, output = Pace(now - self.affinity.at), self.affinity.output_tokens
        return pace if output is None else pace._replace(output_tokens=output)

    @cached_property
    def text_tokens(self) -> int:
        sizes = (len(m.content if isinstance(m.content, str) else m.text) for m in self._messages)
        return sum(sizes) // CHARS_PER_TOKEN

    def _select(self) -> Route | None:
        select, routes = self._options.select, self.router.routes
        if select is None or (wanted := select(self._messages, self.metadata)) is None:
            return None
        for route in routes:
            if wanted is route.given or (
                type(wanted) in (str, int) and wanted in (route.name, route.position)
            ):
                return route
        shown = repr(wanted) if isinstance(wanted, str | int) else f"a {type(wanted).__name__}"
        raise ValueError(
            f"select returned {shown}. It must return None, or the model, position or name of a "
            f"route: {', '.join(self.router.by_name)}."
        )
