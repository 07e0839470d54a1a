"""Fills in what a request would have cost under the other policies."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from langcache.appending.appender import Appender
from langcache.appending.forecast import appended_usage, would_differ
from langcache.ledger.records import UNSEEN_TURN, Call
from langcache.planning.cache_model import usage_of
from langcache.planning.context import CallContext, Settings
from langcache.planning.evaluation import ResponseFacts, Result, evaluate
from langcache.planning.layout import HABIT
from langcache.planning.learning import read_boundary
from langcache.planning.planner import Plan, plan_request
from langcache.planning.rules import DAY, HOUR, Rules
from langcache.planning.shadow import WritePolicy
from langcache.planning.stock import follows_soon, reads_history, uncompacted
from langcache.planning.tables import TEXTS, Key, Table, Update
from langcache.planning.usage import Usage
from langcache.providers.prices import Prices
from langcache.records.replies import APPENDED, replies_of
from langcache.state.store import Store

OVER_WINDOW = "without compaction, the conversation would not fit the context window"
SHARED_TURNS = "other workers serve turns of the same conversations"
DEPARTING = Table("departing", int, capacity=4_000, lifetime=HOUR)
"""By call site: the earliest turn at which it has lately skipped a write or changed a prompt."""
OUTLASTING = Table("outlasting", bool, capacity=4_000, lifetime=DAY)
"""The call sites whose histories mode optimize keeps, or would keep, for longer than stock does."""
OUTGROWN = Table("outgrown", bool, capacity=20_000, lifetime=DAY)
"""The conversations that fit the window only when compacted."""
SERVED = Table("served", bool, capacity=80_000, lifetime=DAY)
"""By conversation and turn: the requests that this process has sent, if the store is shared."""


class Evaluated(NamedTuple):
    """An answered request, with what is needed to plan it again in other ways."""

    plan: Plan
    answer: ResponseFacts
    result: Result
    appender: Callable[[], Appender]
    messages: Sequence[Any]


class Simulated(NamedTuple):
    """The records that mode optimize would have kept. Workers share them as they do real ones."""

    real: Store
    own: Store
    """Holds the texts."""

    def get(self, table: Table[Any], key: Any) -> Any:
        return self.own.get(table, key) if table is TEXTS else self.real.get(_twin(table), key)

    def commit(self, updates: Sequence[Update]) -> None:
        self.own.commit(each for each in updates if each.table is TEXTS)
        self.real.commit(replace(u, table=_twin(u.table)) for u in updates if u.table is not TEXTS)

    def stored(self, keys: Iterable[Key]) -> list[Key]:
        """Give the keys under which the real store holds these records."""
        return [(_twin(table), key) for table, key in keys]


@cache
def _twin(table: Table[Any]) -> Table[Any]:
    return dataclasses.replace(table, name=f"simulated-{table.name}")


def is_simulated(context: CallContext, rules: Rules) -> bool:
    """Say whether the cost of a request with the defaults is found by planning it again."""
    observes = context.mode == "observe" and context.allowed.markers and not context.origin.held_out
    differs = observes or context.original_prompt is not None
    return bool(differs and rules.max_marks and rules.unmarked_read is None)


class Forecasts:
    """In mode observe, it runs the planner as mode optimize would, on records of its own."""

    def __init__(self, settings: Settings, prices: Prices, store: Store) -> None:
        self._settings, self._prices = settings, prices
        self._real, self.store = store, Store(store.clock)
        self.simulated = Simulated(store, self.store)
        self._shares_until = 0.0
        """Other workers have lately served a turn between two of this one's."""

    def fill(
        self, call: Call, context: CallContext, usage: Usage | None, evaluated: Evaluated | None
    ) -> None:
        """Add the estimates to a record that has been priced."""
        paid = call.input_cost_usd
        call.stock_input_cost_usd = 0.0 if call.kind == "prewarm" else paid
        call.optimize_input_cost_usd = call.append_only_input_cost_usd = paid
        if evaluated and paid and usage and not usage.several_passes:
            self._compare(call, usage, evaluated)
        if context.kind == "summary" and "compaction" in call.features:
            call.stock_input_cost_usd = 0.0
            if self.store.get(OUTGROWN, _conversation(call, context)):
                call.stock_input_cost_usd, call.no_estimate = None, OVER_WINDOW

    def _compare(self, call: Call, usage: Usage, evaluated: Evaluated) -> None:
        """The order matters: a forecast starts from stock's cost for the prompt as compacted."""
        plan, stock = evaluated.plan, evaluated.result.stock
        if stock:
            call.stock_input_cost_usd = self._cost(call, plan, usage, stock)
        context = plan.lookup.context
        if context.original_prompt is not None:
            call.optimize_input_cost_usd = call.stock_input_cost_usd
        if is_simulated(context, plan.lookup.route.rules):
            self._forecast_defaults(call, usage, evaluated)
        follows_unseen = self._watch_workers(plan, usage)
        if "append_only" not in call.features:
            call.append_only_input_cost_usd = call.optimize_input_cost_usd
            self._forecast_appending(call, usage, evaluated)
        if context.cut_tokens:
            self._add_what_was_cut(call, plan, usage, stock or usage)
        if follows_unseen:
            self._leave_out_unseen(call, usage, evaluated)

    def _leave_out_unseen(self, call: Call, usage: Usage, evaluated: Evaluated) -> None:
        """Take back any estimate that depends on what another worker did at the previous turn."""
        lookup, stock = evaluated.plan.lookup, evaluated.result.stock
        earliest = self.store.get(DEPARTING, lookup.site.key)
        may_have_departed = earliest is not None and earliest < lookup.given.turn
        # Nothing tells when that turn was, and so whose entries would have lasted.
        may_have_lapsed = self.store.get(OUTLASTING, lookup.site.key) and not follows_soon(lookup)
        is_warm = reads_history(lookup, stock or usage)
        if call.mode == "observe":
            if may_have_lapsed or (is_warm and may_have_departed):
                call.optimize_input_cost_usd = call.append_only_input_cost_usd = None
                call.no_estimate = UNSEEN_TURN
        elif stock and (may_have_lapsed if is_warm else may_have_departed and _may_read(evaluated)):
            call.stock_input_cost_usd, call.no_estimate = None, UNSEEN_TURN

    def _watch_plan(self, plan: Plan) -> None:
        """Note how a real or simulated plan differs from stock's, as other workers' will too."""
        lookup, prompt = plan.lookup, plan.lookup.original
        skips = plan.choice is not None and plan.choice.policy < WritePolicy.ALL
        if skips or lookup.prompt is not prompt:
            self.store.commit([DEPARTING.change(lookup.site.key, partial(_earlier, prompt.turn))])
        if plan.keep_alive or (plan.ttl or 0) > lookup.stock_ttl:
            self.store.commit([OUTLASTING.put(lookup.site.key, True)])

    def _watch_workers(self, plan: Plan, usage: Usage) -> bool:
        """Note what other workers hide. Returns whether the previous turn was one of theirs."""
        lookup, prompt = plan.lookup, plan.lookup.original
        self._watch_plan(plan)
        if self._real.shared:
            self._watch_shared_turns(plan)
        if prompt.turn <= plan.examples:
            return False
        # The previous turn is in no record, and no request of this process has held it.
        is_unseen = not (lookup.is_direct or lookup.context.compacted)
        is_unseen = is_unseen and prompt.seen_before < prompt.history.replies[-1]
        # Any conversation may have written the head, so only a read of the history tells.
        known = max(lookup.warm_tokens, round(prompt.head_tokens * usage.input / prompt.tokens))
        reads_more = (usage.read or 0) > read_boundary(known)
        # Sub-agents on one thread also skip turns, but they have no history in common.
        skips_turns = is_unseen and lookup.previous and lookup.kept_blocks
        # With a shared store, these signs mean only that it was late.
        is_hidden = not self._real.shared or would_differ(plan, self.store)
        if is_hidden and (skips_turns or (reads_more and lookup.others_exist)):
            self._shares_until = lookup.now + HOUR
        # With no sign of other workers, it is a first request that holds a reply, as a brief may.
        return is_unseen and (reads_more or lookup.others_exist or lookup.now < self._shares_until)

    def _watch_shared_turns(self, plan: Plan) -> None:
        """A shared store tells of others' turns, but not what appending would have made of them."""
        lookup, previous = plan.lookup, plan.lookup.previous
        is_anothers = previous and not self.store.get(SERVED, (previous.id, previous.turn))
        if is_anothers and would_differ(plan, self.store):
            self._shares_until = lookup.now + HOUR
        self.store.commit([SERVED.put((plan.conversation, lookup.prompt.turn), True)])

    def _add_what_was_cut(self, call: Call, plan: Plan, real: Usage, stock: Usage) -> None:
        whole, context = uncompacted(plan.lookup, stock), plan.lookup.context
        if context.window and whole.input > context.window:
            call.stock_input_cost_usd, call.no_estimate = None, OVER_WINDOW
            self.store.commit([OUTGROWN.put(_conversation(call, context), True)])
        else:
            call.stock_input_cost_usd = self._cost(call, plan, real, whole)

    def _forecast_appending(self, call: Call, real: Usage, evaluated: Evaluated) -> None:
        plan, _, _, appender, messages = evaluated
        if plan.lookup.now < self._shares_until:
            call.append_only_input_cost_usd, call.no_estimate = None, SHARED_TURNS
        elif (call.mode == "observe" or would_differ(plan, self.store)) and (
            usage := appended_usage(
                appender(), plan, messages, self._settings, self._real, self.store
            )
        ):
            usage = usage.scaled(real.input / plan.lookup.given.tokens)
            call.append_only_input_cost_usd = self._cost(call, plan, real, usage)

    def _forecast_defaults(self, call: Call, usage: Usage, evaluated: Evaluated) -> None:
        plan, answer = evaluated.plan, evaluated.answer
        if answer.usage:
            own = self._cost(call, plan, usage, self._optimized(plan, answer, answer.usage))
            if plan.lookup.context.original_prompt is not None:
                # Unlike stock's estimate, it knows nothing of workers that share no store.
                own = min(own or 0, call.stock_input_cost_usd or 0)
            call.optimize_input_cost_usd = own

    def _optimized(self, observed: Plan, answer: ResponseFacts, real: Usage) -> Usage:
        seen, store = observed.lookup, self.simulated
        context = replace(seen.context, mode="optimize", simulated=True)
        prompt = seen.original
        tokens, read = round(real.input * prompt.tokens / seen.given.tokens), real.billable()[0]
        plan = plan_request(
            prompt, context, seen.route, self._settings, store, seen.now, os.urandom(8)
        )
        store.commit(plan.updates)
        self._watch_plan(plan)
        # Another worker's simulated records reach a shared store a moment after its real ones.
        is_behind = self._real.shared and seen.is_direct and not plan.lookup.is_direct
        from_others = (read > seen.warm_tokens or is_behind) and not context.original_prompt
        usage = planned_usage(plan, tokens, read if from_others else 0)
        store.commit(evaluate(plan, answer._replace(usage=usage), store).updates)
        return usage

    def _cost(self, call: Call, plan: Plan, real: Usage, other: Usage) -> float | None:
        """At the real request's tier and surcharges, and in proportion to a host's own charge."""
        writes = real.written or other.written
        if (real.input, real.read) == (other.input, other.read) and not writes:
            return call.input_cost_usd
        price_list, listed = plan.lookup.route.price_list, replace(real, charged_usd=None)
        counted = replace(listed, input=other.input, read=other.read, written=other.written)
        counted.written_by_ttl = other.written_by_ttl
        theirs = self._prices.bill(price_list, call.model, counted, call.at, None)
        if real.charged_usd is None or theirs.input is None:
            return theirs.input
        ours = self._prices.bill(price_list, call.model, listed, call.at, call.ttl_s).input
        return theirs.input * (call.input_cost_usd or 0) / ours if ours else None


def _may_read(evaluated: Evaluated) -> bool:
    """Whether stock may have read the previous turn, as nothing shows a change of the head."""
    has_record = any(APPENDED in each for each in replies_of(evaluated.messages)[-1:])
    return not has_record and evaluated.plan.lookup.site.variant.changed_heads < HABIT


def _earlier(turn: int, other: int | None) -> int:
    return turn if other is None else min(turn, other)


def _conversation(call: Call, context: CallContext) -> tuple[str, str | None]:
    """A summary that is written from a transcript is tied to its conversation only by a thread."""
    return context.origin.path, call.thread or call.conversation


def planned_usage(plan: Plan, tokens: int, from_others: int) -> Usage:
    """Work out the counts of a request of `tokens` if the provider does what the plan expects.

    Other workers have written its first `from_others` tokens.
    """
    lookup, markers = plan.lookup, plan.marker_tokens(tokens / plan.lookup.prompt.tokens)
    read = min(tokens, lookup.seen[plan.warm].tokens) if plan.warm else 0
    read = max(read, min(from_others, markers[-1][0] if markers else 0))
    return usage_of(tokens, read, markers, lookup.route.rules.min_tokens)
