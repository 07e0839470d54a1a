"""Keeps an entry warm through a pause, for as long as that is expected to pay."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from langcache.clock import Timer, schedule
from langcache.engine.bookkeeping import book, new_call
from langcache.engine.hashing import encode
from langcache.engine.requests import Offer, Origin, Request, Resend
from langcache.engine.routes import Route
from langcache.ledger.records import Call
from langcache.planning.allowance import Allowance
from langcache.planning.compaction import before_lapse
from langcache.planning.costs import Rates
from langcache.planning.lifetime import PING_MARGIN, ping_due, plan_pings, return_chance
from langcache.providers.base import CannotWarmError, Json
from langcache.state.records import DAY, Conversation, Entry, Prefix
from langcache.state.texts import LIFETIME_S, Texts

if TYPE_CHECKING:
    from langcache.engine.engine import Engine
    from langcache.engine.plan import Plan

logger = logging.getLogger("langcache")

MAX_BYTES = 256 * 2**20
SERIES_BYTES = 4096
READ_SHARE = 0.9
"""A ping that reads less of its entry than this has missed."""
LIMITER_RETRY_S = 1.0
ALLOWANCE = b"pings"


@dataclass(kw_only=True, eq=False)
class Series:
    """The pings of one pause."""

    conversation: Conversation
    origin: Origin
    route: Route
    key: bytes
    entry: Prefix
    rates: Rates
    ping_usd: float
    body: bytes
    resend: Resend
    rate_limiter: Any
    offer: Offer | None = None
    timer: Timer | None = None
    sent: int = 0
    spent_usd: float = 0.0

    @property
    def size(self) -> int:
        return len(self.body) + SERIES_BYTES + (self.offer.size if self.offer else 0)


class KeepAlive:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._series = Texts(engine.clock, MAX_BYTES)
        self._ended = engine.store.table("ended", float, capacity=10_000, lifetime=DAY)
        self._allowance = engine.store.table("allowance", Allowance, capacity=1, lifetime=2 * DAY)
        self._closed = False

    def watch(
        self,
        plan: "Plan",
        call: Call,
        entry: Entry | None,
        body: Json,
        request: Request,
        model: Any,
    ) -> None:
        """Begin the pause that follows a request."""
        survey, rates = plan.survey, plan.quote.rates
        held = survey.seen[survey.warm] if survey.warm else None
        missed = call.miss.lost_tokens if call.miss else 0
        if held and held.pinged and call.at - held.sent_at > held.ttl and missed < held.tokens:
            self.credit(rates.miss_cost(held.tokens - missed, held.ttl))
        if entry is None or self._closed:
            return
        try:
            if survey.route.rules.best_effort:
                raise CannotWarmError("its cache promises no lifetime")
            if not plan.quote.priced:
                raise CannotWarmError("its price is unknown, so spending could not be capped")
            warming, resend = survey.route.dialect.warming(body), request.resender(model)
        except CannotWarmError as why:
            call.reason = f"{call.reason}; not kept alive: {why}"
            message = "Keep-alive skips %s: %s."
            self._engine.notices.warn((call.model, str(why)), message, call.model, why)
            return
        tokens = max(plan.conversation.input_tokens, entry.prefix.tokens)
        output = survey.route.dialect.warming_output
        series = Series(
            conversation=plan.conversation,
            origin=survey.reading.origin,
            route=survey.route,
            key=entry.key,
            entry=entry.prefix,
            rates=rates,
            ping_usd=rates.prompt_cost(tokens, entry.prefix.tokens, 0) + output * rates.output,
            body=encode(warming),  # a snapshot: the caller may edit what the body refers to
            resend=resend,
            rate_limiter=getattr(model, "rate_limiter", None),
        )
        self._schedule(series, ping_due(call.at, series.entry.ttl))

    def offer(self, conversation: bytes, offer: Offer) -> None:
        """Let the pause that has just begun end in a summary, should that cost least."""
        if series := self._series.get(conversation):
            series.offer = offer
            self._series.put(conversation, series, series.size)

    def stop(self, conversation: bytes) -> None:
        if series := self._series.get(conversation):
            series.timer.cancel()
            self._series.drop(conversation)

    def end_thread(self, thread: str) -> None:
        self._ended.put(self._engine.digest(thread.encode()), self._engine.clock.now())

    def close(self) -> None:
        self._closed = True
        self._series.clear()

    def _schedule(self, series: Series, when: float) -> None:
        if self._closed:
            return
        conversation = series.conversation.id
        series.timer = schedule(self._engine.clock, when, partial(self._due, conversation))
        self._series.put(conversation, series, series.size)

    def _due(self, conversation: bytes) -> None:
        if (series := self._series.get(conversation)) is None:
            return
        again = None
        try:
            again = self._tend(series)
        except Exception as error:
            self._engine.notices.fault("keeping an entry warm", error)
        if self._series.get(conversation) is series:
            if again is None:
                self._series.drop(conversation)
            else:
                self._schedule(series, again)

    def _tend(self, series: Series) -> float | None:
        """Ping or summarize, if that is still right. Returns when to look again."""
        engine, store = self._engine, self._engine.store
        with store.rehearsal() as wanted:
            self._reason_to_stop(series)
        lease = series.key + b"%d" % series.entry.expires
        leads = store.pull(wanted, lease, 2 * PING_MARGIN)
        with store.lock:
            reason = self._reason_to_stop(series)
            action = "lapse" if reason else self._choose(series)
        now, entry = engine.clock.now(), series.entry
        if action == "lapse":
            reason = reason or "a late return is too unlikely"
            logger.debug("Keep-alive ends after %d pings: %s.", series.sent, reason)
            return None
        if (due := ping_due(entry.expires - entry.ttl, entry.ttl)) > now:
            return due  # another request or ping has refreshed it
        if leads and action == "compact" and series.offer:
            self._summarize(series.offer)
            return None
        if not leads or (series.rate_limiter and not series.rate_limiter.acquire(blocking=False)):
            if leads:
                store.release(lease)
            return now + LIMITER_RETRY_S
        return self._ping(series) if self._reserve(series.ping_usd) else None

    def _reason_to_stop(self, series: Series) -> str | None:
        engine, memory, paused = self._engine, self._engine.memory, series.conversation
        latest = memory.conversations.get(paused.keys[0])
        site, thread = memory.sites.get(paused.site), series.origin.thread
        ended = thread and self._ended.get(engine.digest(thread.encode()))
        self._allowance.get(ALLOWANCE)
        if (entry := memory.prefixes.get(series.key)) and entry.expires > series.entry.expires:
            # Pings that others sent for this entry count against its limits too.
            sent = round((entry.expires - entry.ttl - entry.sent_at) / ping_due(0, entry.ttl))
            series.entry, series.sent = entry, max(series.sent, sent)
            series.spent_usd = max(series.spent_usd, sent * series.ping_usd)
        if latest is None or site is None or latest.rhythm.table is None:
            return "the conversation has moved on"
        if ended and ended >= paused.rhythm.started:
            return "its thread was ended"
        if engine.clock.now() >= series.entry.expires:
            return "the entry has lapsed"
        return None

    def _choose(self, series: Series) -> str:
        """Whether to "ping", to "compact" or to let the entry "lapse"."""
        paused, now = series.conversation, self._engine.clock.now()
        if (site := self._engine.memory.sites.get(paused.site)) is None:
            return "lapse"
        tokens, ttl = series.entry.tokens, series.entry.ttl
        pings = plan_pings(
            site.pauses,
            paused.rhythm,
            series.rates,
            ttl,
            tokens=tokens,
            ping_cost=series.ping_usd,
            sent=series.sent,
        )
        affordable = series.spent_usd + series.ping_usd <= series.rates.miss_cost(tokens, ttl)
        may_ping = affordable and series.sent < pings.limit
        if series.offer is None:
            return "ping" if may_ping else "lapse"
        outlook, idle = site.pauses.outlook(paused.rhythm), now - paused.rhythm.started
        back = outlook.ended_by(idle)
        soon, in_time = (
            (outlook.ended_by(end) - back) / (1 - back) if back < 1 else 0.0
            for end in (ping_due(idle, ttl), idle + LIFETIME_S)  # then the summary is forgotten
        )
        ever = min(in_time, return_chance(site.pauses, paused.rhythm, now))
        ping_cost = series.ping_usd if may_ping else None
        return before_lapse(series.offer.costs, ever=ever, soon=soon, ping_cost=ping_cost)

    def _summarize(self, offer: Offer) -> None:
        expected = offer.costs.warm_summary
        if self._reserve(expected):
            calls = offer.summarize(offer.costs.cold_summary)
            costs = [expected if call.cost_usd is None else call.cost_usd for call in calls]
            self._add(sum(costs) - expected, 0.0)

    def _reserve(self, usd: float) -> bool:
        engine, cap = self._engine, self._engine.settings.keep_alive_budget_usd
        with engine.store.lock:
            allowance, now = self._allowance.get(ALLOWANCE) or Allowance(), engine.clock.now()
            if allowance.loss(now) + usd > cap:
                message = "Keep-alive pauses: its net loss over 24 hours has reached $%.2f."
                engine.notices.warn((ALLOWANCE, now // DAY), message, cap)
                return False
            self._add(usd, 0.0)
        return True

    def credit(self, avoided: float) -> None:
        store = self._engine.store

        def refresh_and_add() -> None:
            store.pull({(self._allowance, ALLOWANCE): None})
            self._add(0.0, avoided)

        if store.shared:  # not on the caller's time
            store.clock.call_at(store.clock.now(), refresh_and_add)
        else:
            refresh_and_add()

    def _add(self, spent: float, avoided: float) -> None:
        with self._engine.store.lock:
            allowance = self._allowance.get(ALLOWANCE) or Allowance()
            allowance.add(self._engine.clock.now(), spent, avoided)
            self._allowance.put(ALLOWANCE, allowance)

    def _ping(self, series: Series) -> float | None:
        engine, dialect, entry = self._engine, series.route.dialect, series.entry
        call = new_call("ping", dialect, series.origin, engine.clock.now())
        call.site, call.conversation = (
            series.conversation.site[:8].hex(),
            series.conversation.id.hex(),
        )
        call.ttl_s, call.expected_input_cost_usd = entry.ttl, series.ping_usd
        call.reason = "a late return is likely enough to pay for it"
        reply, failure = dialect.reply(), None
        try:
            reply.feed(series.resend(msgspec.json.decode(series.body)))
        except Exception as error:
            call.error, failure = type(error).__name__, error
        call.duration_s = engine.clock.now() - call.at
        book(engine, dialect, call, reply.usage(), failure)
        cost = series.ping_usd if call.cost_usd is None else call.cost_usd
        self._add(cost - series.ping_usd, 0.0)
        series.sent, series.spent_usd = series.sent + 1, series.spent_usd + cost
        if (call.read_tokens or 0) < entry.tokens * READ_SHARE:
            return None
        series.entry = Prefix(entry.sent_at, entry.tokens, call.at + entry.ttl, entry.ttl, True)
        engine.memory.prefixes.put(series.key, series.entry, entry.lifetime)
        return ping_due(call.at, entry.ttl)
