"""One request, in steps that do no I/O, so that blocking and async callers can share them."""

import asyncio
import re
from typing import Any

from langcache.engine import aftermath
from langcache.engine.bookkeeping import book, new_call
from langcache.engine.engine import Engine
from langcache.engine.fanout import Turn
from langcache.engine.plan import Plan, quote
from langcache.engine.reading import Reading
from langcache.engine.requests import Intent, Origin, Request, Unsent
from langcache.engine.survey import Survey
from langcache.providers.base import CannotWarmError, Json, Written
from langcache.providers.failures import status_of
from langcache.state.store import ERRAND, Errand, Wanted

REFUSAL_STATUSES = (400, 422)
SIGNATURE = "signature"


class Attempt:
    def __init__(
        self, engine: Engine, origin: Origin, intent: Intent, model: Any, request: Request
    ) -> None:
        self._engine, self._origin, self._intent = engine, origin, intent
        self._model, self._request = model, request
        self._route = route = engine.route(request, model)
        self._began = engine.clock.now()
        self._refused_before = self._refused = route.refused(self._began)
        self._reading = Reading(engine, route, origin, request.body)
        self._written: Written | None = None
        self._waited_s = intent.waited_s
        self._answered = self._open = False
        self.turn = Turn(engine, route, self._began)
        self.plan: Plan | None = None
        self.reply = route.dialect.reply()

    async def read_in_slices(self) -> None:
        """A long history that is new to this process must not hold up the event loop."""
        for _ in self._reading.slices():
            await asyncio.sleep(0)

    def rehearse(self) -> tuple[Wanted, bytes | None, float]:
        """What to fetch from a shared store, and the lease to ask for."""
        engine, errand = self._engine, ERRAND.get() or Errand({})
        if errand.stay_home or not self._reading.finish():
            return errand.wanted, None, 0.0
        with engine.store.rehearsal() as wanted:
            survey = Survey(engine, self._reading, self._intent, self._began)
        if not self._intent.only_quote:
            self.turn.nominate(survey)
        return wanted | errand.wanted, self.turn.lease, self.turn.patience

    def pulled(self, leads: bool) -> None:
        self.turn.leads = leads
        for then in (ERRAND.get() or Errand({})).then:
            then()

    def prepare(self, *, as_given: bool = False) -> None:
        engine, intent = self._engine, self._intent
        if not self._reading.finish():
            return
        with engine.store.lock:
            survey = Survey(engine, self._reading, intent, engine.clock.now(), as_given=as_given)
            intent.quote = quote(engine, survey)
            if intent.only_quote:
                return
            self.plan = plan = Plan(engine, survey, intent, intent.quote)
            if not as_given:
                self.turn.join(survey, list(plan.marks))
        if engine.optimizes:
            self._written = plan.write(self._refused)

    def waited(self, written: bool) -> None:
        self._waited_s += self._engine.clock.now() - self._began
        if written and self.plan and self.turn.awaits:
            self.plan.read_tokens = self.plan.survey.tokens_at(self.turn.awaits)

    def give_up(self, error: Exception) -> None:
        self._engine.notices.fault("planning a request", error)
        self.turn.end(written=False)
        self.plan = self._written = None

    def depart(self) -> Json | None:
        """Open the record, and return the body to send."""
        engine, intent, dialect = self._engine, self._intent, self._route.dialect
        body = self._written.body if self._written else None
        if body is None and intent.is_ours:
            raise Unsent
        if intent.kind == "prewarm" and body:
            try:
                body = dialect.warming(body)
            except CannotWarmError as why:
                engine.notices.warn((dialect.model, str(why)), "Cannot prewarm: %s.", why)
                raise Unsent from None
        self.call = call = new_call(intent.kind, dialect, self._origin, engine.clock.now())
        call.reason, call.switched_from = intent.reason, intent.switched_from
        call.waited_s, self._waited_s, self._open = self._waited_s, 0.0, True
        if self.plan:
            self.plan.describe(call)
        return body

    def retries_after(self, error: Exception) -> bool:
        """Whether the endpoint refused something that we did. If so, that is now undone."""
        plan, written = self.plan, self._written
        if not plan or not written or status_of(error) not in REFUSAL_STATUSES:
            return False
        suspects = [*written.added, *[SIGNATURE] * plan.survey.reshaped]
        name = next((name for name in suspects if _names(error, name)), None)
        if name is None or name in self._refused:
            return False
        try:
            self._book(error)
            if name == SIGNATURE:  # the thinking was signed for the form in which it came
                self.prepare(as_given=True)
            else:
                self._refused |= {name}
                self._written = plan.write(self._refused)
        except Exception as fault:
            self.give_up(fault)
        return True

    def feed(self, event: Json) -> None:
        if not self._answered:
            self._answered = True
            readable = self._request.stream and not self._route.rules.readable_when_finished
            if readable and self.plan and self.turn.writing:
                with self._engine.store.lock:
                    aftermath.note_entries(self._engine, self.plan, self.call.at, None)
                self.turn.end(written=True)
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
                aftermath.forget(self._engine, self.plan)
        finally:
            self.turn.end(written=self._answered)

    def _book(self, error: BaseException | None) -> None:
        engine, call, reply, plan = self._engine, self.call, self.reply, self.plan
        self._open, usage = False, None
        call.duration_s, call.tool = engine.clock.now() - call.at, reply.tool
        if error and not (reply.finished and isinstance(error, GeneratorExit)):
            call.error = type(error).__name__
        elif self._answered and not reply.finished:
            call.error = "IncompleteStreamError"
        try:
            usage = reply.usage()
            if plan and self._answered:
                entry = aftermath.conclude(engine, plan, call, reply, usage)
                if self._refused is not self._refused_before:
                    self._learn_refusals()
                if engine.keep_alive and self._written and plan.decision.is_turn and not call.error:
                    body = self._written.body
                    engine.keep_alive.watch(plan, call, entry, body, self._request, self._model)
        finally:
            book(engine, self._route.dialect, call, usage, None if self._answered else error)
            self._intent.calls.append(call)
        if plan and self.turn.awaits:
            self.turn.judge(plan.survey, call)

    def _learn_refusals(self) -> None:
        names, dialect = self._refused - self._refused_before, self._route.dialect
        self._route.refuse(names, self._engine.clock.now())
        self._engine.notices.warn(
            (self._route.key, names),
            "%s refused %s for %s. langcache leaves that out for an hour.",
            dialect.endpoint.host,
            " and ".join(sorted(names)),
            dialect.model,
        )


def _names(error: Exception, field: str) -> bool:
    return re.search(rf"(?<![a-z]){field}(?![a-z])", str(error)) is not None
