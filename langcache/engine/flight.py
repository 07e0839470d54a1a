"""One invocation of a chat model: each request that its SDK sends, and each one's record."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from langcache.engine import fanout
from langcache.engine.bookkeeping import book, new_call, status_of
from langcache.engine.engine import Engine
from langcache.engine.plan import Plan, quote
from langcache.engine.requests import Intent, Origin, Request, Unsent
from langcache.engine.survey import Reading, Survey
from langcache.providers.base import CannotWarmError, Json, Written
from langcache.state.store import ERRAND, Errand, Wanted

T = TypeVar("T")
REFUSAL_STATUSES = (400, 422)


class Flight:
    """No method raises but for the provider's own error: a fault of ours is logged once."""

    def __init__(self, engine: Engine, origin: Origin, intent: Intent, model: Any) -> None:
        self.engine, self.origin, self.intent, self.model = engine, origin, intent, model
        self.attempt: Attempt | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def send(self, request: Request, transmit: Callable[[Json | None], T]) -> T:
        """`transmit` sends a body, or with `None` the original request."""
        if (attempt := self._begin(request)) is None:
            return transmit(None)
        store, clock = self.engine.store, self.engine.clock
        try:
            leads = store.pull(*attempt.rehearse()) if store.shared else True
            patience = (
                0.0 if (waits := attempt.prepare(leads)) and fanout.on_event_loop() else waits
            )
            if patience and attempt.plan and attempt.plan.awaits:
                attempt.waited(fanout.wait(attempt.plan.awaits[1], patience))
            elif patience:
                while attempt.still_waits(store.pull(*attempt.poll())):
                    clock.sleep(fanout.POLL_S)
        except Exception as error:
            attempt.give_up(error)
        while True:
            try:
                return transmit(attempt.depart())
            except Exception as error:
                if not attempt.retries_after(error):
                    raise

    async def asend(self, request: Request, transmit: Callable[[Json | None], Awaitable[T]]) -> T:
        if (attempt := self._begin(request)) is None:
            return await transmit(None)
        store, clock = self.engine.store, self.engine.clock
        try:
            leads = await store.apull(*attempt.rehearse()) if store.shared else True
            patience = attempt.prepare(leads)
            if patience and attempt.plan and attempt.plan.awaits:
                attempt.waited(await fanout.await_(attempt.plan.awaits[1], patience))
            elif patience:
                while attempt.still_waits(await store.apull(*attempt.poll())):
                    await clock.asleep(fanout.POLL_S)
        except Exception as error:
            attempt.give_up(error)
        while True:
            try:
                return await transmit(attempt.depart())
            except Exception as error:
                if not attempt.retries_after(error):
                    raise

    def feed(self, event: object) -> None:
        """Take the response's body, or one event of its stream."""
        if self.attempt and isinstance(event, dict):
            try:
                self.attempt.feed(event)
            except Exception as error:
                self.engine.notices.fault("reading a response", error)

    def close(self, error: BaseException | None = None) -> None:
        if self.attempt:
            try:
                self.attempt.finish(error)
            except Exception as fault:
                self.engine.notices.fault("accounting for a call", fault)

    def _begin(self, request: Request) -> "Attempt | None":
        self.close()  # an integration may send more than once
        try:
            self.attempt = Attempt(self, request)
        except Exception as error:
            self.attempt = None
            self.engine.notices.fault("reading a request", error)
            if self.intent.only_quote or self.intent.kind == "prewarm":
                raise Unsent from None
        return self.attempt


class Attempt:
    """One request. Its steps do no I/O, so that blocking and async callers can share them."""

    def __init__(self, flight: Flight, request: Request) -> None:
        self._flight, self._engine, self._intent = flight, flight.engine, flight.intent
        self._request = request
        self._route = flight.engine.route(request, flight.model)
        self._began = flight.engine.clock.now()
        self._refused_before = self._refused = self._route.refused(self._began)
        self._reading: Reading | None = None
        self._written: Written | None = None
        self._lease: bytes | None = None
        self._waited = self._answered = self._open = False
        self.plan: Plan | None = None
        self.reply = self._route.dialect.reply()

    def rehearse(self) -> tuple[Wanted, bytes | None, float]:
        """What to fetch from a shared store, and the cold prefix whose writing to claim."""
        engine, errand = self._engine, ERRAND.get() or Errand({})
        if errand.stay_home or (reading := self._read()) is None:
            return errand.wanted, None, 0.0
        with engine.store.rehearsal() as wanted:
            survey = Survey(engine, reading, self._intent, self._began)
        if engine.optimizes and engine.settings.fan_out_wait and not self._intent.only_quote:
            shared = [place for place, name in survey.layers.items() if "opening" not in name]
            place = max(shared, default=None)
            if place and survey.tokens_at(place) - survey.warm_tokens >= fanout.WORTH_WAITING:
                self._lease = survey.keys[place]
        return wanted | errand.wanted, self._lease, engine.settings.fan_out_wait

    def prepare(self, leads: bool) -> float:
        """Plan the request. Returns for how long at most to wait for another's write."""
        engine, reading = self._engine, self._read()
        self._others_lease = None if leads else self._lease
        self._lease = self._lease if leads else None
        if engine.store.shared and (errand := ERRAND.get()):
            for then in errand.then:
                then()
        if reading and self._intent.only_quote:
            with engine.store.lock:
                self._intent.quote = quote(
                    engine, Survey(engine, reading, self._intent, self._began)
                )
        elif reading:
            self.plan = plan = Plan(engine, reading, self._intent)
            if engine.optimizes:
                self._written = plan.write(self._refused)
            if plan.awaits or plan.writes(self._others_lease):
                return engine.settings.fan_out_wait
        return 0.0

    def waited(self, written: bool) -> None:
        self._waited = True
        if written and self.plan and self.plan.awaits:
            self.plan.read_tokens = self.plan.survey.tokens_at(self.plan.awaits[0])

    def poll(self) -> tuple[Wanted, bytes | None, float]:
        assert self._others_lease
        wanted: Wanted = {(self._engine.memory.prefixes, self._others_lease): None}
        return wanted, self._others_lease, self._engine.settings.fan_out_wait

    def still_waits(self, leads: bool) -> bool:
        """For another worker, which has neither written nor let go of its lease."""
        assert self._others_lease
        engine, now = self._engine, self._engine.clock.now()
        self._waited, self._lease = True, self._others_lease if leads else None
        prefix = engine.memory.prefixes.get(self._others_lease)
        in_time = now + fanout.POLL_S - self._began <= engine.settings.fan_out_wait
        return in_time and not leads and not (prefix and prefix.expires > now)

    def give_up(self, error: Exception) -> None:
        self._engine.notices.fault("planning a request", error)
        self._let_go(written=False)
        self.plan = self._written = None

    def depart(self) -> Json | None:
        """Open the record, and return the body to send."""
        engine, intent, dialect = self._engine, self._intent, self._route.dialect
        body = self._written and self._written.body
        if intent.only_quote or (intent.kind == "prewarm" and body is None):
            raise Unsent
        if intent.kind == "prewarm" and body:
            try:
                body = dialect.warming(body)
            except CannotWarmError as why:
                engine.notices.warn((dialect.model, str(why)), "Cannot prewarm: %s.", why)
                raise Unsent from None
        self.call = call = new_call(intent.kind, dialect, self._flight.origin, engine.clock.now())
        call.reason, call.switched_from = intent.reason, intent.switched_from
        call.waited_s = intent.waited_s + (call.at - self._began if self._waited else 0.0)
        self._open = True
        if self.plan:
            self.plan.describe(call)
        return body

    def retries_after(self, error: Exception) -> bool:
        """Whether the endpoint refused a field that we added. If so, it is now left out."""
        added = self._written.added if self._written else ()
        refused = status_of(error) in REFUSAL_STATUSES
        name = next((name for name in added if refused and _names(error, name)), None)
        if name is None or name in self._refused or self.plan is None:
            self._flight.close(error)
            return False
        self._book(error)
        self._refused |= {name}
        self._waited = False
        try:
            self._written = self.plan.write(self._refused)
        except Exception as fault:
            self.give_up(fault)
        return True

    def feed(self, event: Json) -> None:
        if not self._answered:
            self._answered = True
            if self._request.stream:
                self._let_go(written=True)
        self.reply.feed(event)

    def shows_chunk(self, has_tokens: bool) -> bool:
        """False for a chunk that only carries usage which we asked for, and the caller did not."""
        if has_tokens and self.call.first_token_s is None:
            self.call.first_token_s = self._engine.clock.now() - self.call.at
        asked = self._written is not None and "stream_options" in self._written.added
        return has_tokens or not (asked and self.reply.only_usage)

    def finish(self, error: BaseException | None) -> None:
        try:
            if self._open:
                self._book(error)
            if self.plan and not self._answered:
                self.plan.abandon()
        finally:
            self._let_go(written=self._answered, counted=True)

    def _book(self, error: BaseException | None) -> None:
        engine, call, reply, plan = self._engine, self.call, self.reply, self.plan
        self._open = False
        call.duration_s, call.tool = engine.clock.now() - call.at, reply.tool
        if error and not (reply.finished and isinstance(error, GeneratorExit)):
            call.error = type(error).__name__
        elif self._answered and not reply.finished:
            call.error = "IncompleteStreamError"
        usage = reply.usage()
        try:
            if plan and self._answered:
                entry = plan.conclude(call, reply, usage)
                self._learn_refusals()
                if engine.keep_alive and self._written and plan.decision.is_turn and not call.error:
                    request, model = self._request, self._flight.model
                    engine.keep_alive.watch(plan, call, entry, self._written.body, request, model)
        finally:
            book(engine, self._route.dialect, call, usage, None if self._answered else error)
            self._intent.calls.append(call)

    def _learn_refusals(self) -> None:
        if names := self._refused - self._refused_before:
            dialect = self._route.dialect
            self._route.refuse(names, self._engine.clock.now())
            self._engine.notices.warn(
                (self._route.key, names),
                "%s refused %s for %s. langcache leaves that out for an hour.",
                dialect.endpoint.host,
                " and ".join(sorted(names)),
                dialect.model,
            )

    def _let_go(self, *, written: bool, counted: bool = False) -> None:
        if self.plan:
            self.plan.release(written, counted)
        if self._lease:
            self._engine.store.release(self._lease)
            self._lease = None

    def _read(self) -> Reading | None:
        if self._reading is None:
            body = self._request.body
            if (items := self._route.dialect.split(body)) and items["messages"]:
                self._reading = Reading(self._engine, self._route, self._flight.origin, body, items)
        return self._reading


def _names(error: Exception, field: str) -> bool:
    return re.search(rf"(?<![a-z]){field}(?![a-z])", str(error)) is not None
