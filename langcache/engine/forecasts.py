"""Fills in what a request would have cost under the other policies."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from langcache.appending.appender import Appender
from langcache.appending.forecast import appended_usage, would_differ
from langcache.ledger.records import Call
from langcache.planning.cache_model import usage_of
from langcache.planning.context import Settings
from langcache.planning.evaluation import ResponseFacts, Result, evaluate
from langcache.planning.planner import Plan, plan_request
from langcache.planning.usage import Usage
from langcache.providers.prices import Prices
from langcache.state.store import Store


class Evaluated(NamedTuple):
    """An answered request, with what is needed to plan it again in other ways."""

    plan: Plan
    answer: ResponseFacts
    result: Result
    appender: Callable[[], Appender]
    messages: Sequence[Any]


class Forecasts:
    """In mode observe, it runs the planner as mode optimize would, on a store of its own."""

    def __init__(self, settings: Settings, prices: Prices, store: Store) -> None:
        self._settings, self._prices = replace(settings, shared_store=False), prices
        self._real, self.store = store, Store(store.clock)

    def fill(self, call: Call, usage: Usage | None, evaluated: Evaluated | None) -> None:
        """Add the estimates to a record that has been priced."""
        paid = call.input_cost_usd
        call.stock_input_cost_usd = 0.0 if call.kind == "prewarm" else paid
        call.optimize_input_cost_usd = call.append_only_input_cost_usd = paid
        if not (evaluated and paid and usage) or usage.several_passes:
            return
        plan, stock = evaluated.plan, evaluated.result.stock
        if stock:
            call.stock_input_cost_usd = self._cost(call, plan, usage, stock)
        call.optimize_input_cost_usd = self._optimize_cost(call, usage, evaluated)
        if call.mode == "optimize" and self._settings.append_only:
            return
        call.append_only_input_cost_usd = call.optimize_input_cost_usd
        if would_differ(plan, self.store) and (appended := self._appended(usage, evaluated)):
            call.append_only_input_cost_usd = self._cost(call, plan, usage, appended)

    def _optimize_cost(self, call: Call, usage: Usage, evaluated: Evaluated) -> float | None:
        plan, answer = evaluated.plan, evaluated.answer
        rules, is_rearranged = (
            plan.lookup.route.rules,
            plan.lookup.context.original_prompt is not None,
        )
        stock = call.stock_input_cost_usd if is_rearranged else call.input_cost_usd
        simulates = rules.max_marks and rules.unmarked_read is None
        if not (simulates and answer.usage and (call.mode == "observe" or is_rearranged)):
            return stock
        own = self._cost(call, plan, usage, self._optimized(plan, answer, answer.usage))
        # Unlike stock's estimate, the simulation knows nothing of other workers.
        return min(own or 0, stock or 0) if is_rearranged else own

    def _appended(self, real: Usage, evaluated: Evaluated) -> Usage | None:
        plan, _, _, appender, messages = evaluated
        usage = appended_usage(appender(), plan, messages, self._settings, self._real, self.store)
        return usage and usage.scaled(real.input / plan.lookup.given.tokens)

    def _optimized(self, observed: Plan, answer: ResponseFacts, real: Usage) -> Usage:
        seen, store = observed.lookup, self.store
        context = replace(seen.context, mode="optimize", simulated=True)
        prompt = context.original_prompt or seen.given
        tokens, read = round(real.input * prompt.tokens / seen.given.tokens), real.billable()[0]
        plan = plan_request(
            prompt, context, seen.route, self._settings, store, seen.now, os.urandom(8)
        )
        store.commit(plan.updates)
        from_others = read > seen.warm_tokens and not context.original_prompt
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


def planned_usage(plan: Plan, tokens: int, from_others: int) -> Usage:
    """Work out the counts of a request of `tokens` if the provider does what the plan expects.

    Other workers have written its first `from_others` tokens.
    """
    lookup, markers = plan.lookup, plan.marker_tokens(tokens / plan.lookup.prompt.tokens)
    read = min(tokens, lookup.seen[plan.warm].tokens) if plan.warm else 0
    read = max(read, min(from_others, markers[-1][0] if markers else 0))
    return usage_of(tokens, read, markers, lookup.route.rules.min_tokens)
