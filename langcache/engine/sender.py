"""Takes a request from its body to its ledger record: parse, load, plan, transmit and evaluate."""

import os
from typing import Any, TypeVar

from msgspec.json import decode
from msgspec.structs import replace

from langcache.engine.engine import Engine
from langcache.engine.fan_out import Participant, Warm
from langcache.engine.io import IO
from langcache.engine.requests import SdkRequest, Transmit
from langcache.ledger.booking import new_call, price, send_warming
from langcache.ledger.records import Call
from langcache.planning.appending.decision import Abilities
from langcache.planning.context import CallContext, Quote
from langcache.planning.diagnosis.advice import Remedies
from langcache.planning.diagnosis.causes import find_edit, worth_a_warning
from langcache.planning.diagnosis.misses import Cause, Miss
from langcache.planning.evaluation import Answer, Result, evaluate
from langcache.planning.hashing import encode
from langcache.planning.planner import Plan, keys_for, plan_request, without_fields
from langcache.planning.refusals import count_unexplained, is_stopped, leave_out
from langcache.planning.usage import Usage
from langcache.providers.append_forms import forms_of
from langcache.providers.append_writer import AppendedRequest
from langcache.providers.base import CannotWarmError, Written
from langcache.providers.refusals import refusal_of
from langcache.providers.writer import apply_plan

T = TypeVar("T")


class Sender:
    """Sends one request, again if what we did to it is refused, and books each attempt."""

    def __init__(
        self, engine: Engine, context: CallContext, model: Any, request: SdkRequest, io: IO
    ) -> None:
        self.engine, self.context, self.model, self.request = engine, context, model, request
        self.dialect, self._route = engine.route(request, model)
        self.reply, self._io = self.dialect.reply(), io
        self.calls: list[Call] = []
        self.plan: Plan | None = None
        self.after: Quote | None = None
        """For the same prompt again, once the provider has answered."""
        self._fan_out = Participant(
            engine.fan_out,
            self._route.key,
            io,
            waits=context.mode == "optimize",
            streams=request.stream,
        )
        self.edit: Miss | None = None
        """The application's own change, where that made the provider refuse its thinking."""
        self.appended: AppendedRequest | None = None
        self._written: Written | None = None
        self._refused = frozenset[str]()
        self._unexplained = False
        self._call: Call | None = None
        self._answered = False
        self._given, self._repaired = request.body, context.repaired

    async def send(self, transmit: Transmit[T]) -> T:
        engine, began, read = self.engine, self.engine.clock.now(), None
        try:
            context = self.context
            self._conform()
            if context.mode == "optimize" and context.kind != "prewarm":
                stopped = is_stopped(self._route.key, engine.store, began)
                context = replace(context, mode="observe") if stopped else context
            read = await self._prepare(context)
        except Exception as error:
            engine.notices.fault("planning a request", error)
            self.plan = self._written = self.appended = None
            self._fan_out.leave(written=False)
        waited_s = engine.clock.now() - began if self._fan_out.waited else 0.0
        cause: Exception | None = None
        while True:
            self._open_record(self.context.waited_s + waited_s if not self.calls else 0.0, read)
            self._show()
            try:
                return await transmit(self._written.body if self._written else None)
            except Exception as error:
                sent = self.plan
                if await self._undo(error):
                    # The caller's own request lacks the layout that earlier thinking is bound to.
                    laid_out = sent and sent.lookup.prompt is not sent.lookup.given
                    cause = cause or (error if laid_out else None)
                    continue
                self.finish(error)
                refusal = refusal_of(error)
                if cause and refusal and refusal.thinking:
                    raise cause from None
                raise

    def end_attempt(self, error: BaseException | None) -> None:
        """Book one attempt. The SDK may follow it with a retry of its own."""
        try:
            self._close_record(error)
        except Exception as fault:
            self.engine.notices.fault("accounting for a call", fault)

    def begin_attempt(self) -> None:
        """Open a record for the SDK's retry, if the last attempt has been booked."""
        if self._call is None:
            self._open_record(0.0, self.plan.lookup.warm_tokens if self.plan else None)

    def feed(self, event: object) -> None:
        """Take the response's body, or one event of its stream."""
        if not isinstance(event, dict):
            return
        if not self._answered:
            self._answered = True
            if self.request.stream and self.plan:
                self._fan_out.begins(self.plan)
        self.reply.feed(event)

    def shows_chunk(self, has_tokens: bool) -> bool:
        """False for a chunk that only carries usage which we asked for, and the caller did not."""
        if has_tokens and (call := self._call) and call.first_token_s is None:
            call.first_token_s = self.engine.clock.now() - call.at
        asked = self._written is not None and self._written.asks_for_usage
        return has_tokens or not (asked and self.reply.only_usage)

    def finish(self, error: BaseException | None) -> None:
        """Book the attempt that is under way, if there is one."""
        self.end_attempt(error)
        self._fan_out.leave(written=self._answered)

    def _conform(self) -> None:
        context = self.context
        if context.in_fallback or (self.engine.settings.repair and context.mode == "optimize"):
            body, change = self.dialect.conform(self._given, context)
            if change:
                self.request, self._written = replace(self.request, body=body), Written(body)
                self._repaired += (change,)
        for change in () if context.in_fallback else self._repaired:
            message = "%s would have refused a request, so langcache %s. repair=False stops that."
            self.engine.notices.warn((self._route.key, change), message, self.dialect.model, change)

    async def _prepare(self, context: CallContext) -> int | None:
        """Plan the request and write its body. Returns how many tokens it is expected to read."""
        engine, route, io, fan_out = self.engine, self._route, self._io, self._fan_out
        store, body = engine.store, self.request.body
        try:
            parsed = await engine.appender.parse(self.dialect, route, context, body, io)
        except UnicodeEncodeError:  # a lone surrogate, for the SDK or the provider to judge
            return None
        prompt, self.appended = parsed
        if prompt is None:
            return None
        context = self.appended.context if self.appended else context
        if store.shared and context.mode != "off":
            fan_out.nominate(prompt)
            wanted = keys_for(prompt, context, route), fan_out.lease, fan_out.patience
            fan_out.leads = await io.call(store.load, store.aload, *wanted)
        now = engine.clock.now()
        plan = plan_request(prompt, context, route, engine.settings, store, now, os.urandom(8))
        store.commit(plan.updates if context.mode != "off" else ())
        if engine.keep_alive and plan.lookup.previous:
            engine.keep_alive.resume(plan)
        self._write(plan)
        if await fan_out.join(plan, self.dialect.warming_output, self._warmer) and fan_out.awaits:
            return plan.lookup.tokens_at(fan_out.awaits)
        return plan.lookup.warm_tokens if plan.warm else 0

    def _write(self, plan: Plan) -> None:
        self.plan, self._written = plan, None
        lookup, appended = plan.lookup, self.appended
        body = appended.body if appended else self.request.body
        if lookup.context.mode == "optimize" or lookup.prompt is not lookup.given:
            written = apply_plan(self.dialect, body, plan, self.engine.settings.ttl)
            written = written._replace(body=appended.finish(written.body)) if appended else written
            if self.context.kind == "prewarm":
                written = written._replace(body=self.dialect.warming(written.body))
            self._written = written
        elif body is not self._given:
            self._written = Written(body)

    def _show(self) -> None:
        try:
            if listener := self.engine.on_request:
                listener(decode(encode((self._written or self.request).body)))
        except Exception as error:
            self.engine.notices.fault("calling on_request", error)

    def _warmer(self) -> Warm | None:
        """A way to write this request's prefix ahead of it, if there is a legal one."""
        plan, resender, dialect = self.plan, self.request.resender, self.dialect
        if not (plan and resender and self._written) or getattr(self.model, "rate_limiter", None):
            return None
        try:
            body, resend = dialect.ping(self._written.body), resender(None)
        except CannotWarmError:
            return None

        def warm() -> Usage | None:
            context, now = (
                CallContext(origin=self.context.origin, kind="prewarm"),
                self._io.clock.now,
            )
            call = new_call(context, dialect.provider, dialect.model, now())
            call.site, call.ttl_s = plan.lookup.site.key[:8].hex(), plan.ttl
            call.reason, ledger = "written once for concurrent calls", self.engine.ledger
            return send_warming(ledger, context, call, dialect, lambda: resend(body), now)

        return warm

    async def _undo(self, error: Exception) -> bool:
        """Whether the endpoint may have refused something that we did, which is now undone."""
        plan, written, appended = self.plan, self._written, self.appended
        refusal = refusal_of(error, written.added if written else ())
        if plan and appended and (blamed := appended.blame(error, refusal)) is not None:
            self.end_attempt(error)
            self._fan_out.leave(written=False)
            self._refused |= blamed
            await self._prepare(replace(self.context, mode=plan.lookup.context.mode, rebuild=True))
            return True
        if plan is None or refusal is None:
            return False
        lookup = plan.lookup
        if refusal.thinking:
            self.edit = self.edit or find_edit(lookup, self.engine.store)
            if self._call:
                self._call.miss = self.edit
        # Markers are no part of what thinking is bound to.
        changed = lookup.prompt is not lookup.given or not refusal.thinking
        if refusal.field and refusal.field not in lookup.refused:
            self.end_attempt(error)
            self._refused |= {refusal.field}
            self._write(without_fields(plan, self._refused))
            return True
        given = appended.body if appended else self.request.body
        if written is None or written.body == given or not changed:
            return False
        if self.context.kind == "prewarm":  # as its caller made it, it asks for a whole answer
            return False
        self.end_attempt(error)
        self._fan_out.leave(written=False)
        self._refused, mode = frozenset(), lookup.context.mode
        # Observing drops every change but a layout that thinking is bound to, which goes last.
        observes = mode == "optimize" and not refusal.thinking
        mode, self._unexplained = "observe" if observes else mode, self._unexplained or observes
        rebuild = lookup.context.rebuild
        context = replace(self.context, as_given=not observes, mode=mode, rebuild=rebuild)
        await self._prepare(context)
        return True

    def _open_record(self, waited_s: float, read: int | None) -> None:
        dialect, plan = self.dialect, self.plan
        call = new_call(self.context, dialect.provider, dialect.model, self.engine.clock.now())
        call.assumed, call.waited_s, self._call = dialect.assumed, waited_s, call
        call.repaired = "; ".join(self._repaired) or None
        if plan is None:
            return
        lookup = plan.lookup
        call.site, call.conversation = lookup.site.key[:8].hex(), plan.conversation.hex()
        call.turn, call.shared_tokens, call.ttl_s = lookup.prompt.turn, plan.shared_tokens, plan.ttl
        call.repinned = lookup.compacted and plan.timing is not None
        if self.appended:
            call.appended, call.rebuilt, call.dropped_thinking = self.appended.summary()
        if self.context.mode == "optimize":
            call.reason = call.reason or plan.reason
            if plan.quote.priced:
                call.expected_input_cost_usd = plan.expected_cost(read or 0)

    def _close_record(self, error: BaseException | None) -> None:
        engine, reply, call = self.engine, self.reply, self._call
        usage = answer = result = None
        if call is None or call.mode == "off":
            return
        self._call = None
        call.duration_s, call.tool = engine.clock.now() - call.at, reply.tool
        if error and not isinstance(error, GeneratorExit):  # a caller may stop reading
            call.error = type(error).__name__
        elif self._answered and not reply.finished and not error:
            call.error = "IncompleteStreamError"
        try:
            usage = reply.usage()
            complete, ended = reply.finished and not call.error, call.at + call.duration_s
            answer = Answer(
                call.at, ended, usage, complete, reply.tool, reply.id, reply.miss_reason
            )
            if self.plan and self._answered:
                result = self._learn(self.plan, call, answer)
        finally:
            refusal = None if self._answered else error
            for record in price(engine.ledger, call, usage, refusal, self.dialect.price_list):
                if usage and not reply.finished:
                    record.incomplete = "output after the last count"
                try:
                    learned = result if record is call else None
                    engine.forecasts.fill(record, self.plan, answer, learned, self._abilities)
                finally:
                    engine.ledger.add(record, self.context.origin.observers)
            self.calls.append(call)

    def _abilities(self) -> Abilities:
        return forms_of(self.dialect).abilities(self.request.body)

    def _learn(self, plan: Plan, call: Call, answer: Answer) -> Result:
        engine, usage = self.engine, answer.usage
        if usage and (uncached := self.dialect.uncached_tokens(self.request.body)):
            cacheable = max(usage.input - uncached, sum(usage.billable()))
            answer = answer._replace(usage=replace(usage, input=cacheable))
        resendable = plan.quote.priced and self.request.resender is not None
        call.pingable = resendable and self.dialect.can_keep_alive(self.request.body)
        result = evaluate(plan, answer, engine.store, lambda: self._remedies(call))
        engine.store.commit(result.updates)
        call.miss, self.after = result.miss, result.after
        prompt = plan.lookup.prompt
        head = round(prompt.head_tokens * result.after.tokens / prompt.tokens)
        if head >= max(1, self._route.rules.min_tokens):
            call.head, call.head_tokens = plan.lookup.digests.system[:8].hex(), head
        if call.miss and worth_a_warning(call.miss, plan, result.after.tokens):
            self._warn(call.miss, plan, call)
        if self._refused:
            self._remember_refusals(answer.ended_at)
        if self._unexplained or plan.lookup.context.mode == "optimize":
            self._count_unexplained(answer.ended_at)
        if engine.keep_alive and self._written and plan.lookup.context.mode == "optimize":
            sent = replace(self.request, body=self._written.body)
            engine.keep_alive.watch(plan, result, call, self.dialect, sent, self.model)
        self._fan_out.judge(plan, usage.read if usage else None)
        return result

    def _remedies(self, call: Call) -> Remedies:
        settings, can = self.engine.settings, self._abilities()
        appendable = {Cause.SYSTEM_CHANGED: can.text, Cause.TOOLS_CHANGED: can.adds}
        return Remedies(
            keep_alive=bool(call.pingable) and not settings.keep_alive,
            append_only=() if settings.append_only else tuple(filter(appendable.get, appendable)),
        )

    def _warn(self, miss: Miss, plan: Plan, call: Call) -> None:
        self.engine.notices.warn(
            (miss.cause, plan.lookup.site.key if miss.lost_tokens else (call.model, call.node)),
            "Prompt cache miss on %s%s: %s%s",
            call.model,
            f" ({call.caller})" if call.caller else "",
            miss,
            "" if miss.lost_tokens else f" Its minimum is {self._route.rules.min_tokens:,} tokens.",
        )

    def _count_unexplained(self, now: float) -> None:
        route, store = self._route.key, self.engine.store
        if updates := count_unexplained(route, store, now, refused=self._unexplained):
            store.commit(updates)
        if updates and is_stopped(route, store, now):
            message = "%s refuses langcache's changes for %s, so it makes none for an hour."
            host = self.dialect.endpoint.host
            self.engine.notices.warn((self._route.key, message), message, host, self.dialect.model)

    def _remember_refusals(self, now: float) -> None:
        self.engine.store.commit([leave_out(self._route.key, self._refused, now)])
        self.engine.notices.warn(
            (self._route.key, self._refused),
            "%s refused %s for %s. langcache leaves that out for an hour.",
            self.dialect.endpoint.host,
            " and ".join(sorted(self._refused)),
            self.dialect.model,
        )
