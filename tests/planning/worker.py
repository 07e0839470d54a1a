"""Drives the planner on request bodies, with no model and no provider."""

from langcache.engine.forecasts import planned_usage
from langcache.engine.io import IO, run
from langcache.engine.parser import Parser
from langcache.planning.context import CallContext, Origin, Route, Settings
from langcache.planning.evaluation import ResponseFacts, evaluate
from langcache.planning.hashing import digester
from langcache.planning.planner import plan_request
from langcache.planning.rules import Rules
from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Endpoint
from langcache.replay import claude_rates
from langcache.state.store import Store
from langcache.testing import VirtualClock

RATES = claude_rates(0.05)
DIALECT = Anthropic(Endpoint("messages", "http://127.0.0.1", "127.0.0.1", "claude-sonnet-5-5", {}))
RULES = Rules(
    ttls=(300, 3600), min_tokens=512, usual_rates=RATES, max_marks=4, lookback=20, divides=True
)


class Worker:
    def __init__(self, clock=None, *, keyed=False):
        self.clock = clock or VirtualClock()
        self.store, self.parser = Store(self.clock), Parser(digester(None))
        self.route = Route(key=b"route", rules=RULES, prices=lambda *_: RATES, keyed=keyed)

    def plan(self, system, *turns, tools=(), **context):
        """`turns` are the user's texts and the model's in turn."""
        roles = ["user", "assistant"] * len(turns)
        body = {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}
        body |= {"system": system, "tools": [*tools]}
        io, now = IO(self.clock, True), self.clock.now()
        prompt = run(self.parser.parse(DIALECT, self.route, Origin(), body, io))
        called = CallContext(**context)
        name = prompt.history.blocks[0].digest[:8]
        return plan_request(prompt, called, self.route, Settings(), self.store, now, name)

    def send(self, system, *turns, after=1, read=0, **context):
        """Its plan. The answer is as planned, but for `read` tokens that others have written."""
        self.clock.advance(after)
        plan, now = self.plan(system, *turns, **context), self.clock.now()
        self.store.commit(plan.updates)
        self.usage = planned_usage(plan, plan.lookup.prompt.tokens, read)
        self.result = evaluate(plan, ResponseFacts(now, now, self.usage), self.store)
        self.store.commit(self.result.updates)
        return plan


def writes_all(plan):
    return plan.lookup.prompt.end in plan.markers


def cuts(plan):
    return [offset for offsets in plan.lookup.prompt.cuts.values() for offset in offsets]
