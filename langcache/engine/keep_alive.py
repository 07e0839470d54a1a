"""Keeps an entry warm through a pause, for as long as that is expected to pay."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from langcache.budgets import BudgetExceededError
from langcache.clock import Timer, schedule
from langcache.engine.io import IO, run
from langcache.engine.requests import Resend, SdkRequest, resent
from langcache.engine.spending import Estimate, Hold
from langcache.ledger.booking import new_call, send_warming
from langcache.ledger.ledger import Ledger
from langcache.ledger.records import Call
from langcache.planning.context import CallContext, Origin, Settings
from langcache.planning.evaluation import Result
from langcache.planning.hashing import encode
from langcache.planning.lifetime.allowance import ALLOWANCE, ALLOWANCES, Allowance, book
from langcache.planning.lifetime.lapse import Lapse
from langcache.planning.lifetime.pings import (
    ENDED,
    PING_MARGIN,
    Pause,
    begin_pause,
    end_pause,
    keys_for_ping,
    plan_ping,
)
from langcache.planning.planner import Plan
from langcache.planning.prompt import Digest
from langcache.planning.records import ENTRIES
from langcache.planning.rules import DAY
from langcache.planning.tables import Update
from langcache.providers.base import CannotWarmError, Dialect
from langcache.state.store import Store
from langcache.state.texts import Texts
from langcache.warn_once import WarnOnce

logger = logging.getLogger("langcache")

MAX_BYTES = 256 * 2**20
"""Of requests kept for pinging. Beyond it, the oldest pauses get no more pings."""
SERIES_BYTES = 4096  # a Series and what it refers to, apart from the request
READ_SHARE = 0.9
"""A ping that reads less of its entry than this has missed. The entry's size may be an estimate."""
RETRY_S = 1.0
"""While another worker or the rate limiter holds a ping up: several tries fit in `PING_MARGIN`."""


class Offer(NamedTuple):
    """A summary that could be written during a pause, while the cache still holds the history."""

    costs: Lapse
    size: int
    """Bytes that it keeps in memory."""
    summarize: Callable[[float], list[Call]]
    """It blocks, and is told how many dollars it spares the conversation's next call."""


@dataclass(kw_only=True, eq=False)
class Series:
    """A pause, and what is needed to send its pings."""

    pause: Pause
    origin: Origin
    dialect: Dialect
    body: bytes
    resend: Resend
    rate_limiter: Any
    offer: Offer | None = None
    timer: Timer | None = None

    @property
    def size(self) -> int:
        return len(self.body) + SERIES_BYTES + (self.offer.size if self.offer else 0)


class KeepAlive:
    """The pauses that this process is pinging through."""

    def __init__(
        self, settings: Settings, store: Store, ledger: Ledger, digest: Digest, notices: WarnOnce
    ) -> None:
        self._store, self._clock, self._ledger, self._notices = store, store.clock, ledger, notices
        self._digest, self._budget_usd = digest, settings.keep_alive_budget_usd
        self._series = Texts(store.clock, MAX_BYTES)
        self._closed = False

    def watch(
        self, plan: Plan, result: Result, call: Call, dialect: Dialect, sent: SdkRequest, model: Any
    ) -> None:
        """Begin the pause that follows a request."""
        lookup, rates, entry = plan.lookup, plan.quote.rates, result.entry
        held = lookup.seen[plan.warm] if plan.warm else None
        missed = call.miss.lost_tokens if call.miss else 0
        if held and held.pinged and call.at - held.sent_at > held.ttl and missed < held.tokens:
            self.credit(rates.miss_cost(held.tokens - missed, held.ttl))
        if entry is None or self._closed or not (result.conversation and sent.resender):
            return
        try:
            if dialect.rules.best_effort:
                raise CannotWarmError("its cache promises no lifetime")
            if not plan.quote.priced:
                raise CannotWarmError("its price is unknown, so spending could not be capped")
            warming, resend = dialect.ping(sent.body), sent.resender(model)
        except CannotWarmError as why:
            call.reason = f"{call.reason}; not kept alive: {why}"
            self._notices.warn((call.model, str(why)), "Keep-alive skips %s: %s.", call.model, why)
            return
        origin = lookup.context.origin
        pause = begin_pause(result.conversation, entry, rates, dialect.warming_output)
        if origin.thread:
            pause = replace(pause, thread=self._digest(origin.thread.encode()))
        series = Series(
            pause=pause,
            origin=origin,
            dialect=dialect,
            body=encode(warming),  # a snapshot: the caller may edit what the body refers to
            resend=resend,
            rate_limiter=getattr(model, "rate_limiter", None),
        )
        self._schedule(series, pause.due)

    def offer(self, conversation: bytes, offer: Offer) -> None:
        """Let the pause that has just begun end in a summary, should that cost least."""
        if series := self._series.get(conversation):
            series.offer = offer
            self._series.put(conversation, series, series.size)

    def resume(self, plan: Plan) -> None:
        """End the pause that a request follows."""
        if series := self._series.get(plan.conversation):
            series.timer.cancel()
            self._series.drop(plan.conversation)
        if plan.timing and (previous := plan.lookup.previous):
            self._commit(end_pause(previous, plan.timing.gap, plan.shared_tokens))

    def credit(self, avoided: float) -> None:
        """Add the dollars of a miss that pings have avoided to the allowance."""
        self._commit([book(self._clock.now(), avoided=avoided)])

    def end_thread(self, thread: str) -> None:
        """Stop a thread's pings, on every worker."""
        self._store.commit([ENDED.put(self._digest(thread.encode()), self._clock.now())])

    def stop_all(self) -> None:
        """Stop all of this process's pings."""
        self._series.clear()

    def close(self) -> None:
        """Stop all pings, and begin no more."""
        self._closed = True
        self.stop_all()

    def _schedule(self, series: Series, when: float) -> None:
        if self._closed:
            return
        conversation = series.pause.conversation.id
        series.timer = schedule(self._clock, when, partial(self._due, conversation))
        self._series.put(conversation, series, series.size)

    def _due(self, conversation: bytes) -> None:
        if (series := self._series.get(conversation)) is None:
            return
        again = None
        try:
            again = self._tend(series)
        except BudgetExceededError:
            logger.debug("Keep-alive ends: a budget is spent.")
        except Exception as error:
            self._notices.fault("keeping an entry warm", error)
        if self._series.get(conversation) is series:
            if again is None:
                self._series.drop(conversation)
            else:
                self._schedule(series, again)

    def _tend(self, series: Series) -> float | None:
        """Ping or summarize, if that is still right. Returns when to look again."""
        store, offer, limiter = self._store, series.offer, series.rate_limiter
        lease = series.pause.key + b"%d" % series.pause.entry.expires
        keys = [*keys_for_ping(series.pause), (ALLOWANCES, ALLOWANCE)]
        leads, now = store.load(keys, lease, 2 * PING_MARGIN), self._clock.now()
        action, series.pause, reason, updates = plan_ping(
            series.pause, store.at(now), now, offer.costs if offer else None
        )
        store.commit(updates)
        if action == "lapse":
            logger.debug("Keep-alive ends: %s.", reason)
            return None
        if action == "wait":
            return series.pause.due
        if leads and action == "compact" and offer:
            self._summarize(offer)
            return None
        if not leads or (limiter and not limiter.acquire(blocking=False)):
            if leads:
                store.release(lease)
            return now + RETRY_S
        return self._ping_if_allowed(series, reason)

    def _summarize(self, offer: Offer) -> None:
        expected = offer.costs.warm_summary
        if self._reserve(expected):
            calls = offer.summarize(offer.costs.cold_summary)
            costs = [expected if call.cost_usd is None else call.cost_usd for call in calls]
            self._store.commit([book(self._clock.now(), sum(costs) - expected)])

    def _reserve(self, usd: float) -> bool:
        now, granted = self._clock.now(), []

        def reserve(old: Allowance | None) -> Allowance | None:
            granted.append((old or Allowance()).loss(now) + usd <= self._budget_usd)
            return (old or Allowance()).add(now, usd) if granted[0] else old

        self._store.commit([ALLOWANCES.change(ALLOWANCE, reserve)])
        if not granted[0]:
            message = "Keep-alive pauses: its net loss over 24 hours has reached $%.2f."
            self._notices.warn((ALLOWANCE, now // DAY), message, self._budget_usd)
        return granted[0]

    def _commit(self, updates: list[Update]) -> None:
        """Change records that the call has not loaded, without making the caller wait for them."""

        def load_and_commit() -> None:
            self._store.load([(update.table, update.key) for update in updates])
            self._store.commit(updates)

        if updates and self._store.shared:
            schedule(self._clock, self._clock.now(), load_and_commit)
        elif updates:
            self._store.commit(updates)

    def _ping_if_allowed(self, series: Series, reason: str) -> float | None:
        context = CallContext(origin=series.origin, kind="ping", reason=reason)
        usd, io = series.pause.ping_cost, IO(self._clock, blocking=True)
        hold = run(Hold.take(context, series.dialect.model, Estimate(usd), io))
        try:
            return self._ping(series, context, hold) if self._reserve(usd) else None
        finally:
            hold.release()

    def _ping(self, series: Series, context: CallContext, hold: Hold) -> float | None:
        dialect, pause, paused = series.dialect, series.pause, series.pause.conversation
        call = new_call(context, dialect.provider, dialect.model, self._clock.now())
        call.site, call.conversation = paused.site[:8].hex(), paused.id.hex()
        call.ttl_s, call.expected_input_cost_usd = pause.entry.ttl, pause.ping_cost
        send = partial(resent, series.resend, msgspec.json.decode(series.body), call)
        send_warming(self._ledger, context, call, dialect, send, self._clock.now)
        hold.booked(call)
        cost = pause.ping_cost if call.cost_usd is None else call.cost_usd
        self._store.commit([book(self._clock.now(), cost - pause.ping_cost)])
        if (call.read_tokens or 0) < pause.entry.tokens * READ_SHARE:
            return None
        series.pause = pause = pause.pinged(call.at, cost)
        self._store.commit([ENTRIES.put(pause.key, pause.entry, pause.entry.lifetime)])
        return pause.due
