"""Gathers what the choice of a call's route depends on, and records where the call was answered."""

import os
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from langcache.engine.engine import Engine
from langcache.engine.stages import FOR_CALLER, ModelCall, Next, for_caller
from langcache.fallback.health import HealthRecords
from langcache.fallback.options import Options
from langcache.fallback.outgoing import outgoing_call
from langcache.fallback.policy import route_selection as selection
from langcache.fallback.policy.circuit_breaker import HEALTH, HEALTHY
from langcache.fallback.policy.route_selection import STAYS, RouteCandidate, Situation, Stay
from langcache.fallback.policy.switching import Pace
from langcache.fallback.routes import BOUND, FallbackRoute, raising_to_caller
from langcache.planning.context import Quote
from langcache.planning.tables import Key
from langcache.providers.base import CannotWarmError, Json
from langcache.providers.capabilities import CERTAIN, NEEDS, needs_of, sdk_patience
from langcache.providers.message_tokens import total
from langcache.records.stamps import ROUTE, STAY
from langcache.repair.history import replies_in


class RouteSelector:
    """One call's view of the routes. The last reply's stamp says where its conversation is."""

    def __init__(
        self,
        engine: Engine,
        routes: Sequence[FallbackRoute],
        options: Options,
        call: ModelCall,
        next: Next,
    ) -> None:
        self._engine, self._options, self._next = engine, options, next
        self.routes, self.call = {route.name: route for route in routes}, call
        self.health = HealthRecords(engine, options.stall_s)
        self._replies = replies_in(call.messages)
        self._reply = call.messages[self._replies[-1]] if self._replies else None
        stamp = self._reply.response_metadata if self._reply else {}
        self._stamped = stamp.get(ROUTE) in self.routes
        self._stay_key = stamp[STAY].encode() if isinstance(stamp.get(STAY), str) else None
        self._stay: Stay | None = None
        self._recalled: dict[str, Quote] = {}
        self._rewritten = call.context.compacted
        self.quotes: dict[str, Quote | None] = {}
        """For this very request."""
        selected = None
        if options.select:
            with raising_to_caller():
                wanted = options.select(call.messages, call.metadata)
            selected = selected_route(wanted, routes)
        self._by_cost = options.policy == "cheapest" and not selected
        self.ranked = sorted(routes, key=lambda route: route is not selected)
        self.current: str | None = None
        if self._reply:
            self.current = stamp[ROUTE] if self._stamped else self.ranked[0].name

    @property
    def shared_keys(self) -> tuple[Key, ...]:
        """What each call's own round trip keeps up to date for the next."""
        keys = [route.key for route in self.ranked] if self._engine.store.shared else []
        return tuple((table, key) for key in keys for table in (HEALTH, STAYS))

    async def recall(self) -> None:
        """Find the conversation's record. A healthy call has none, and makes no round trip here."""
        store, key = self._engine.store, self._stay_key
        if store.shared and (key or self.health.is_out_of_date(self.ranked[0])):
            keys = [*self.shared_keys, *([(STAYS, key)] if key else [])]
            await self._next.io.call(store.load, store.aload, keys)
        stay = store.get(STAYS, key) if key else None
        if stay and stay.route in self.routes:
            self._stay, self.current = stay, stay.route
            self._rewritten |= stay.opening != self._opening or stay.turn >= len(self._replies)
            self._recalled = {} if self._rewritten else stay.quotes
        elif self._reply and not self._stamped:
            await self._find_by_warmth()

    def is_settled(self) -> bool:
        """Whether there is nothing to weigh: the preferred route is well, and can take the call."""
        first = self.ranked[0]
        if self._by_cost or self.health.of(first) != HEALTHY or self._lacks(first):
            return False
        if self.current:
            return self.current == first.name
        window = first.profile.get("max_input_tokens")
        return not window or self._message_tokens <= window

    async def situation(self) -> Situation:
        """Gather all that the policy needs, with fresh quotes where remembered ones will not do."""
        engine, context, stay = self._engine, self.call.context, self._stay
        now, recalled, candidates = engine.clock.now(), self._recalled, []
        owes_retries = self._options.persists and context.mode != "off"  # off, the SDKs make them
        for route in self.ranked:
            name, pings = route.name, engine.keep_alive is not None
            if selection.needs_quote(name, recalled, self.current, now, pings):
                await self.quote(route)
            quote = selection.best_quote(name, self.quotes.get(name), recalled, self.current, now)
            window, lacks = route.profile.get("max_input_tokens"), self._lacks(route)
            owed = sdk_patience(route.model) if owes_retries else (0, 0.0)
            candidates.append(
                RouteCandidate(name, self.health.of(route), quote, window, lacks, *owed)
            )
        usage = getattr(self._reply, "usage_metadata", None) or {}
        output = usage.get("output_tokens", Pace().output_tokens)
        quoted = [quote.tokens for quote in self.quotes.values() if quote]
        return Situation(
            routes=candidates,
            now=now,
            limits=self._options.limits,
            by_cost=self._by_cost,
            current=self.current,
            tokens=min(quoted) if quoted else self._message_tokens,
            rewritten=self._rewritten,
            compacted=context.compacted,
            for_summary=context.kind == "summary",
            stayed_s=now - stay.away_since if stay and stay.away_since is not None else 0.0,
            pace=Pace(now - stay.at if stay else 0.0, output),
        )

    def outgoing(self, route: FallbackRoute) -> ModelCall:
        """Make the copy of the call that a route can take."""
        return outgoing_call(route, self.routes, self.call, self._replies)

    async def quote(self, route: FallbackRoute) -> Quote | None:
        """Price the call on a route, once. `None` if its request cannot be built."""
        if route.name not in self.quotes:
            self.quotes[route.name] = None
            try:
                self.quotes[route.name] = await self._next.quote(self.outgoing(route))
            except Exception as error:  # the route's own will show if it is ever called
                if FOR_CALLER not in vars(error) and not isinstance(error, CannotWarmError):
                    raise
        return self.quotes[route.name]

    def stamp(self, route: FallbackRoute) -> Json:
        """Make the metadata for a reply by this route."""
        if self.call.context.kind != "call" or (route is self.ranked[0] and not self._by_cost):
            return {ROUTE: route.name}
        return {ROUTE: route.name, STAY: os.urandom(12).hex()}

    def remember(self, stamp: Json, home: FallbackRoute, after: Quote | None) -> None:
        """Record that the conversation belongs on `home`, under the key that its reply carries."""
        if STAY not in stamp:
            return
        now, before = self._engine.clock.now(), self._stay
        quotes = selection.merged_quotes(self._recalled, self.quotes, now)
        if after:
            quotes[stamp[ROUTE]] = after
        since = before.away_since if before and home.name == self.current else None
        since = None if home is self.ranked[0] else now if since is None else since
        stay = Stay(home.name, since, now, self._opening, len(self._replies), quotes)
        updates = [STAYS.put(stamp[STAY].encode(), stay)]
        if home.position and after:  # for replies that lose their stamps, while it may be warm
            updates.append(
                STAYS.put(home.key, stay, None if self._engine.keep_alive else after.ttl)
            )
        self._engine.store.commit(updates)

    async def _find_by_warmth(self) -> None:
        """Replies that come back without their stamps are where most of them is warm.

        That takes quotes, so it is only asked while some conversation has been elsewhere lately.
        """
        latest = {route.name: self._engine.store.get(STAYS, route.key) for route in self.ranked[1:]}
        if self.ranked[0].position or any(latest.values()):
            self.current = selection.warmest((await self.situation()).routes).name
            if stay := latest.get(self.current):
                self._stay = replace(stay, at=self._engine.clock.now())

    def _lacks(self, route: FallbackRoute) -> str | None:
        asked = CERTAIN if route is self.ranked[0] else NEEDS
        missing = (need for need in asked if route.profile.get(need) is False)
        return next((NEEDS[need] for need in missing if need in self._needs), None)

    @cached_property
    def _needs(self) -> set[str]:
        bound = self.call.arguments.get(BOUND)
        forced = {"tool_choice"} if bound and bound.forces_tool else set()
        return needs_of(self.call.messages, self.call.arguments) | forced

    @cached_property
    def _opening(self) -> bytes:
        """Tells a history that has grown from one that was rewritten."""
        messages = self.call.messages
        opening = messages[: 2 if messages and messages[0].type == "system" else 1]
        return self._engine.digest(ascii([message.text[:1024] for message in opening]).encode())

    @cached_property
    def _message_tokens(self) -> int:
        return int(total(self.call.messages))


def selected_route(wanted: object, routes: Sequence[FallbackRoute]) -> FallbackRoute | None:
    """Find the route that the user's `select` means by what it returned."""
    if wanted is None:
        return None
    for route in routes:
        if wanted is route.given or (
            type(wanted) in (str, int) and wanted in (route.name, route.position)
        ):
            return route
    shown = repr(wanted) if isinstance(wanted, str | int) else f"a {type(wanted).__name__}"
    error = ValueError(
        f"select returned {shown}. It must return None, or the model, position or name of a "
        f"route: {', '.join(route.name for route in routes)}."
    )
    raise for_caller(error)
