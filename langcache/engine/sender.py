"""Sends one request: repair, parse, load, plan, write and transmit, and again after a refusal."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.json import decode
from msgspec.structs import replace

from langcache.budgets import BudgetExceededError
from langcache.diagnosis.causes import find_edit
from langcache.engine.attempt import Attempt, Outgoing
from langcache.engine.engine import Engine
from langcache.engine.fan_out import Participant, Warm
from langcache.engine.io import IO, run
from langcache.engine.preparation import Preparer
from langcache.engine.repair import Repair
from langcache.engine.requests import SdkRequest, Transmit, request_id, resent
from langcache.engine.spending import Estimate, Hold
from langcache.ledger.booking import new_call, send_warming
from langcache.ledger.records import Call
from langcache.planning.context import CallContext, Quote
from langcache.planning.hashing import encode
from langcache.planning.planner import Plan, keys_for, plan_request
from langcache.planning.remedies import DROP_OPTION, Changes
from langcache.planning.usage import Usage
from langcache.providers.base import CannotWarmError, Json
from langcache.providers.message_tokens import total
from langcache.providers.output_limits import limit_of
from langcache.providers.refusals import refusal_of
from langcache.providers.writer import apply_plan, as_held_out
from langcache.records.replies import SHARD, latest_reply

T = TypeVar("T")


class Sender:
    """The attempts of one request."""

    def __init__(
        self,
        engine: Engine,
        context: CallContext,
        model: Any,
        messages: Sequence[Any],
        request: SdkRequest,
        io: IO,
    ) -> None:
        self.engine, self.context, self.model, self.request = engine, context, model, request
        self.dialect, route = engine.route(request, model)
        self.reply, self._io = self.dialect.reply(), io
        self.calls: list[Call] = []
        self.after: Quote | None = None
        """For the same prompt again, once the provider has answered."""
        self.note: str | None = None
        """For the error that the caller gets, which the model's class may wrap in another."""
        self.headers: Mapping[str, str] = {}
        """Of the response to the attempt that is under way, once the SDK's patch has seen them."""
        self.outgoing = Outgoing(request.body)
        self._preparer = Preparer(engine, self.dialect, route, request.account, messages, io)
        self._repair = Repair(self._preparer, request.body, context)
        waits = context.mode == "optimize" and not context.origin.held_out
        self._fan_out = Participant(
            engine.fan_out, route.key, io, waits=waits, streams=request.stream
        )
        self._attempt: Attempt | None = None
        self._reserved: Plan | None = None
        self._hold: Hold | None = None
        self._answered = False

    async def send(self, transmit: Transmit[T]) -> T:
        """Return the first response that is not a refusal which another attempt could cure."""
        began = self.engine.clock.now()
        await self._prepare(began)
        waited_s = self.engine.clock.now() - began if self._fan_out.waited else 0.0
        waited_s += self.context.waited_s
        while True:
            if self.context.origin.budgets:  # here, no SDK can take a refusal for its own failure
                await self._hold_cost()
            self.begin_attempt(waited_s)
            body = self.outgoing.body
            if self.engine.on_request:
                self._show(self.engine.on_request, body)
            try:
                response = await transmit(None if body is self.request.body else body)
            except Exception as error:
                again = self._has_remedy(error)
                self.finish(error)
                if not again:
                    raise
                await self._prepare(None)
                waited_s = 0.0
            else:
                self._repair.answered(self.engine.clock.now())
                return response

    def begin_attempt(self, waited_s: float = 0.0) -> None:
        """Open a record, unless one is open. The SDK may make several attempts of its own."""
        if self._attempt is None and self.context.mode != "off":
            self._attempt = Attempt(self._preparer, self.context, self.outgoing, waited_s)

    def end_attempt(self, error: BaseException | None) -> None:
        """Book the attempt that is under way, if there is one."""
        attempt, self._attempt = self._attempt, None
        try:
            if attempt:
                self._book(attempt, error)
        except Exception as fault:
            self.engine.notices.fault("accounting for a call", fault)

    def finish(self, error: BaseException | None) -> None:
        """End the request as it was last planned, and settle what that plan reserved."""
        self.end_attempt(error)
        if self._hold:
            self._hold.release()
        self._leave()

    def feed(self, event: object) -> None:
        """Take the response's body, or one event of its stream."""
        if not isinstance(event, dict):
            return
        if not self._answered:
            self._answered = True
            if self.request.stream and self.outgoing.plan:
                self._fan_out.begins(self.outgoing.plan)
        self.reply.feed(event)

    def shows_chunk(self, has_tokens: bool) -> bool:
        """Whether to pass a chunk on. One that only has the usage that we asked for is ours."""
        if has_tokens and self._attempt and (call := self._attempt.call).first_token_s is None:
            call.first_token_s = self.engine.clock.now() - call.at
        return has_tokens or not (self.reply.only_usage and "stream_options" in self.outgoing.added)

    def records(self) -> dict[str, Any]:
        """Make what the reply is to carry in its metadata."""
        plan, appended = self.outgoing.plan, self.outgoing.appended
        shard = {SHARD: plan.shard[1]} if plan and plan.shard and plan.shard[1] else {}
        return shard | appended.record if appended else shard

    async def _prepare(self, began: float | None) -> None:
        """Set `outgoing`. After a fault of ours, that is the request with no more than repairs."""
        try:
            if began is not None:
                self._repair.begin(began)
            if self.context.mode != "off" and await self._plan(self._repair.body):
                return
        except Exception as error:
            self.engine.notices.fault("planning a request", error)
            self._leave()
        try:
            self.outgoing = self._completed(Outgoing(self._repair.body))
        except Exception as error:
            self.outgoing = Outgoing(self.request.body)
            self.engine.notices.fault("planning a request", error)

    async def _plan(self, body: Json) -> bool:
        """Plan the request, and wait for any writer of its prefix. False if it has no prompt."""
        engine, fan_out, allowed = self.engine, self._fan_out, self._repair.allowed
        store, route = engine.store, self._preparer.route
        mode = self.context.mode if allowed.markers else "observe"
        reply = latest_reply(self._preparer.messages)
        context = replace(self.context, mode=mode, allowed=allowed, latest_reply=reply)
        if (prepared := await self._preparer.prepare(body, context)) is None:
            return False
        arranged, prompt, context, appended = prepared
        if store.shared:
            fan_out.nominate(prompt)
            wanted = keys_for(prompt, context, route, store), fan_out.lease, fan_out.patience
            fan_out.leads = await self._io.call(store.load, store.aload, *wanted)
        now, new_id = engine.clock.now(), os.urandom(8)
        plan = plan_request(prompt, context, route, engine.settings, store.at(now), now, new_id)
        store.commit(plan.updates)
        self._reserved = plan
        if engine.keep_alive and plan.lookup.previous:
            engine.keep_alive.resume(plan)
        outgoing = Outgoing(body, plan=plan, appended=appended)
        if context.mode == "optimize":
            outgoing.body, outgoing.added = apply_plan(
                self.dialect, arranged, plan, engine.settings.ttl
            )
        elif context.origin.held_out and allowed.markers:
            outgoing.body, outgoing.added = as_held_out(self.dialect, body, plan)
        outgoing.read = plan.lookup.warm_tokens if plan.warm else 0
        self.outgoing = self._completed(outgoing)
        if await fan_out.join(plan, self.dialect.warming_output, self._warmer) and fan_out.awaits:
            outgoing.read = plan.lookup.tokens_at(fan_out.awaits)
        return True

    async def _hold_cost(self) -> None:
        """Count the request against the budgets until it ends, with any retries of the SDK's."""
        outgoing, plan = self.outgoing, self.outgoing.plan
        tokens = plan.quote.tokens if plan else round(total(self._preparer.messages))
        rates = self._preparer.route.prices(tokens, self.engine.clock.now())
        cost = Estimate.uncached(tokens, rates, limit_of(self.model, outgoing.body))
        if plan and rates:
            cost = cost._replace(input_usd=plan.expected_cost(outgoing.read))
        if self.context.kind == "prewarm":
            cost = cost._replace(max_output=self.dialect.warming_output)
        self._hold = await Hold.take(self.context, self.dialect.model, cost, self._io)

    def _completed(self, outgoing: Outgoing) -> Outgoing:
        """Add what is no part of the cached prefix."""
        if outgoing.appended:
            outgoing.body = outgoing.appended.finish(outgoing.body)
        if body := self._repair.with_drop_option(outgoing.body, outgoing.plan):
            outgoing.body, outgoing.added = body, [*outgoing.added, DROP_OPTION]
        if self.context.kind == "prewarm":
            outgoing.body = self.dialect.warming(outgoing.body)
        return outgoing

    def _has_remedy(self, error: Exception) -> bool:
        outgoing, repair = self.outgoing, self._repair
        if (refusal := refusal_of(error, outgoing.added)) is None:
            return False
        plan, appended = outgoing.plan, outgoing.appended
        if refusal.edited and plan:
            repair.edit = repair.edit or find_edit(plan.lookup, self.engine.store)
        layout = plan is not None and plan.lookup.prompt is not plan.lookup.given
        sent = Changes(
            # As its caller made it, a prewarm would ask for a whole answer.
            any=(layout or outgoing.body != outgoing.given) and self.context.kind != "prewarm",
            layout=layout,
            appended=appended.form if appended else None,
            drop_option=DROP_OPTION in outgoing.added,
        )
        if self._attempt and refusal.edited:
            self._attempt.call.miss = repair.edit
        if repair.try_again(refusal, sent):
            return True
        if refusal.edited:
            self.note = repair.explanation()
        return False

    def _leave(self) -> None:
        plan, self._reserved = self._reserved, None
        self._fan_out.leave(written=self._answered)
        if plan and plan.reservation and not self._answered:
            self.engine.store.commit(plan.reservation.release(self.engine.clock.now()))

    def _book(self, attempt: Attempt, error: BaseException | None) -> None:
        engine, call, plan = self.engine, attempt.call, self.outgoing.plan
        if self._answered:
            dropped = self.reply.dropped_thinking
            call.repaired, call.dropped_thinking = self._repair.describe(dropped)
        call.request_id, self.headers = request_id(self.headers, error), {}
        self.calls.append(call)
        try:
            result = attempt.learn(self.request, self.reply, error, answered=self._answered)
            if result and plan:
                self.after = result.after
                self._fan_out.judge(plan, attempt.usage.read if attempt.usage else None)
                if engine.keep_alive and plan.lookup.context.mode == "optimize":
                    sent = replace(self.request, body=self.outgoing.body)
                    engine.keep_alive.watch(plan, result, call, self.dialect, sent, self.model)
        finally:
            attempt.close(self.reply, None if self._answered else error)
            if self._hold:
                self._hold.booked(call, cut_short=self._answered and not self.reply.finished)

    def _show(self, listener: Callable[[Json], object], body: Json) -> None:
        try:
            listener(decode(encode(body)))
        except Exception as error:
            self.engine.notices.fault("calling on_request", error)

    def _warmer(self) -> Warm | None:
        """A way to write this request's prefix ahead of it, if there is a legal one."""
        plan, resender, dialect = self.outgoing.plan, self.request.resender, self.dialect
        if not (plan and resender) or getattr(self.model, "rate_limiter", None):
            return None
        try:
            body, resend = dialect.ping(self.outgoing.body), resender(None)
        except CannotWarmError:
            return None

        def warm() -> Usage | None:
            context = CallContext(origin=self.context.origin, kind="prewarm")
            now, cost = self._io.clock.now, Estimate(plan.expected_cost(self.outgoing.read))
            try:
                hold = run(Hold.take(context, dialect.model, cost, self.engine.blocking))
            except BudgetExceededError:  # each waiting call is then judged as a cold one
                return None
            call = new_call(context, dialect.provider, dialect.model, now())
            call.site, call.ttl_s = plan.lookup.site.key[:8].hex(), plan.ttl
            call.reason, ledger = "written once for concurrent calls", self.engine.ledger
            try:
                send = partial(resent, resend, body, call)
                return send_warming(ledger, context, call, dialect, send, now)
            finally:
                hold.booked(call)
                hold.release()

        return warm
