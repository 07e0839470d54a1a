"""One attempt's record: opened as it is sent, and priced and learned from when it ends."""

from collections.abc import Sequence

from msgspec.structs import replace

from langcache.appending.appender import Appended, Appender
from langcache.appending.forms import forms_of
from langcache.diagnosis.advice import UnusedFeatures
from langcache.diagnosis.causes import diagnose, find_edit, note_failure, worth_a_warning
from langcache.diagnosis.misses import Cause, Miss
from langcache.engine.forecasts import Evaluated
from langcache.engine.preparation import Preparer
from langcache.engine.requests import SdkRequest
from langcache.ledger.booking import new_call, price
from langcache.planning.cache_model import usage_of
from langcache.planning.context import CallContext
from langcache.planning.evaluation import ResponseFacts, Result, evaluate
from langcache.planning.layout import Thinking
from langcache.planning.planner import Plan
from langcache.planning.stock import caches_as_written, follows_soon
from langcache.planning.usage import Usage
from langcache.providers.base import Json, Reply
from langcache.providers.failures import request_id_of
from langcache.records.keys import reply_key


class Outgoing:
    """What one attempt sends, and how that came about."""

    __slots__ = ("added", "appended", "body", "given", "plan", "read", "withholds_thinking")

    def __init__(
        self, given: Json, plan: Plan | None = None, appended: Appended | None = None
    ) -> None:
        self.given = self.body = given
        """The application's request with any repairs, and the one that is sent."""
        self.plan, self.appended = plan, appended
        self.added: Sequence[str] = ()
        """The fields of ours that an error might name."""
        self.read = 0
        """How many tokens it is expected to read."""
        self.withholds_thinking = bool(plan and plan.lookup.layout.thinking is Thinking.WITHHELD)
        """Whether the reply's thinking would be bound to bytes that only langcache sends."""


class Attempt:
    """A request that has been sent once."""

    def __init__(
        self, preparer: Preparer, context: CallContext, outgoing: Outgoing, waited_s: float
    ) -> None:
        self._preparer, self._engine, self._dialect = preparer, preparer.engine, preparer.dialect
        self._context, self._outgoing, plan = context, outgoing, outgoing.plan
        self._evaluated: Evaluated | None = None
        self.usage: Usage | None = None
        """By the provider's own counts."""
        dialect, now = self._dialect, self._engine.clock.now()
        call = self.call = new_call(context, dialect.provider, dialect.model, now)
        call.assumed, call.waited_s = dialect.assumed, waited_s
        if context.mode == "optimize":
            settings = self._engine.settings
            call.features += ("append_only",) * settings.append_only
            call.features += ("keep_alive",) * settings.keep_alive
        # Other middleware's summaries are not marked as a history's last use.
        if context.has_compaction or (context.kind == "summary" and context.last_use):
            call.features += ("compaction",)
        if plan is None:
            return
        lookup = plan.lookup
        call.site, call.conversation = lookup.site.key[:8].hex(), plan.conversation.hex()
        call.turn, call.shared_tokens, call.ttl_s = lookup.prompt.turn, plan.shared_tokens, plan.ttl
        call.repinned = lookup.compacted and plan.timing is not None
        if appended := outgoing.appended:
            call.appended, call.rebuilt = appended.moved, appended.reason and appended.reason.value
        if context.mode == "optimize":
            call.reason = call.reason or plan.reason
            if plan.quote.priced:
                tail = appended.tail.tokens * plan.quote.rates.input if appended else 0.0
                call.expected_input_cost_usd = plan.expected_cost(outgoing.read) + tail

    def learn(
        self, request: SdkRequest, reply: Reply, error: BaseException | None, *, answered: bool
    ) -> Result | None:
        """Note how the attempt ended, and commit what its answer shows, if it had one."""
        engine, call, plan = self._engine, self.call, self._outgoing.plan
        self._note_ending(request, reply, error, answered=answered)
        if not (plan and answered):
            if plan and isinstance(error, Exception):
                engine.store.commit([note_failure(plan)])
            return None
        if reply.thinking and self._outgoing.withholds_thinking:
            call.dropped_thinking += reply.thinking
        resendable = plan.quote.priced and request.resender is not None
        call.pingable = resendable and self._dialect.can_keep_alive(request.body)
        answer = self._answer(reply)
        snapshot = engine.store.at(answer.ended_at)
        miss, updates = diagnose(plan, answer, snapshot, self._unused_features)
        if miss and miss.cause == Cause.PROVIDER_MISS and not miss.looks_like:
            answer = answer._replace(unexplained_miss=True)
        result = evaluate(plan, answer, snapshot)
        self._diagnose(plan, result, miss, edited=reply.dropped_thinking > 0)
        appended = self._outgoing.appended
        engine.store.commit(result.updates + updates + (appended.updates if appended else []))
        self._evaluated = Evaluated(plan, answer, result, self._appender, self._preparer.messages)
        return result

    def close(self, reply: Reply, refusal: BaseException | None) -> None:
        """Price the attempt, and add it to the ledger."""
        engine, call, context = self._engine, self.call, self._context
        usage = self._expected_usage() if call.estimated else self.usage
        evaluated, self._evaluated = self._evaluated, None
        call.request_id = call.request_id or (request_id_of(refusal) if refusal else reply.id)
        for record in price(engine.ledger, call, usage, refusal, self._dialect.price_list):
            if call.estimated:
                record.output_tokens, record.incomplete = None, "output"
            elif usage and not reply.finished:
                record.incomplete = "output after the last count"
            try:
                engine.forecasts.fill(record, context, usage, evaluated if record is call else None)
            finally:
                engine.ledger.add(record, context.origin.observers)

    def _note_ending(
        self, request: SdkRequest, reply: Reply, error: BaseException | None, *, answered: bool
    ) -> None:
        call = self.call
        call.duration_s, call.tool = self._engine.clock.now() - call.at, reply.tool
        if error and not isinstance(error, GeneratorExit):  # a caller may stop reading
            call.error = type(error).__name__
        elif answered and not reply.finished and not error:
            call.error = "IncompleteStreamError"
        usage, plan = reply.usage(), self._outgoing.plan
        self.usage = usage
        if not request.stream or (reply.finished and usage):
            return
        was_stopped = error and not isinstance(error, Exception)  # closed, cancelled or interrupted
        if usage:  # Gemini counts the input at once, but its reads only at the end
            call.estimated = bool(
                plan and usage.read is None and not plan.lookup.route.rules.max_marks
            )
        elif was_stopped:
            call.estimated = plan is not None
            call.incomplete = "all tokens, since the stream was stopped before their count"

    def _expected_usage(self) -> Usage:
        """The counts of the input, if the provider did what the plan expected."""
        plan = self._outgoing.plan
        assert plan
        lookup, rules = plan.lookup, plan.lookup.route.rules
        tokens = lookup.tokens + self._uncached_tokens()
        if lookup.context.mode != "optimize" and not caches_as_written(lookup.given, rules):
            return Usage(tokens)
        if not rules.max_marks:
            # Such a cache is likely to hold the previous request, even where it promises nothing.
            kept = plan.shared_tokens if follows_soon(lookup) else 0
            kept = kept - rules.rounding // 2 if kept >= rules.min_tokens else 0
            return replace(self.usage or Usage(tokens), read=max(self._outgoing.read, kept))
        markers = plan.marker_tokens(lookup.scale)
        return usage_of(tokens, self._outgoing.read, markers, rules.min_tokens)

    def _uncached_tokens(self) -> int:
        """The size of what follows the planner's prompt, and is never cached."""
        given, appended = self._outgoing.given, self._outgoing.appended
        return self._dialect.uncached_tokens(given) + (appended.tail.tokens if appended else 0)

    def _answer(self, reply: Reply) -> ResponseFacts:
        """What the planner learns from, with counts that cover only its own prompt."""
        call, usage, uncached = self.call, self.usage, self._uncached_tokens()
        if usage and (usage.input <= 0 or usage.several_passes):
            usage = None
        elif usage and uncached:
            usage = replace(usage, input=max(usage.input - uncached, sum(usage.billable())))
        complete, ended = reply.finished and not call.error, call.at + call.duration_s
        return ResponseFacts(
            call.at,
            ended,
            usage,
            complete,
            reply.tool,
            reply.id,
            reply.miss_reason,
            reply.thinking > 0,
            reply.dropped_thinking > 0,
        )

    def _diagnose(self, plan: Plan, result: Result, miss: Miss | None, *, edited: bool) -> None:
        call, lookup, tokens = self.call, plan.lookup, result.after.tokens
        head = round(lookup.prompt.head_tokens * tokens / lookup.prompt.tokens)
        if head >= max(1, lookup.route.rules.min_tokens):
            call.head, call.head_tokens = lookup.digests.system[:8].hex(), head
        call.miss = miss
        if miss and worth_a_warning(miss, plan, tokens, self._engine.store):
            self._warn(miss, plan)
        if edited and (miss is None or miss.cause == Cause.BELOW_MINIMUM):
            # The edit lost too little of the cache to show, but it has cost the thinking.
            is_ours = lookup.context.original_prompt is not None
            call.miss = miss if is_ours else find_edit(lookup, self._engine.store) or miss

    def _appender(self) -> Appender:
        """What `append_only` would have made of this request."""
        preparer, outgoing = self._preparer, self._outgoing
        assert outgoing.plan
        lookup = outgoing.plan.lookup
        context = replace(lookup.context, simulated=True)
        body, key = outgoing.given, reply_key(None)
        return Appender(preparer.dialect, preparer.route, body, lookup.given, context, key)

    def _unused_features(self) -> UnusedFeatures:
        settings, forms, body = self._engine.settings, forms_of(self._dialect), self._outgoing.given
        text, tools = forms.takes_text, forms.takes_tools(body)
        takes = {Cause.SYSTEM_CHANGED: text, Cause.TOOLS_CHANGED: tools}
        causes = () if settings.append_only else tuple(c for c in takes if takes[c])
        return UnusedFeatures(bool(self.call.pingable) and not settings.keep_alive, causes)

    def _warn(self, miss: Miss, plan: Plan) -> None:
        call, least = self.call, plan.lookup.route.rules.min_tokens
        self._engine.notices.warn(
            (miss.cause, plan.lookup.site.key if miss.lost_tokens else (call.model, call.node)),
            "Prompt cache miss on %s%s: %s%s",
            call.model,
            f" ({call.caller})" if call.caller else "",
            miss,
            "" if miss.lost_tokens else f" Its minimum is {least:,} tokens.",
        )
