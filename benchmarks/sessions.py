"""Simulated input bills of long recorded sessions, with keep-alive and `Compaction(early="auto")`.

python -m benchmarks.sessions [TRACE...] [--live 20] [--seed 0]

With `--live`, so many sessions go through `create_agent` to the fake provider, as a check.
Without a trace, it looks for the length of session at which compaction loses most.
"""

import argparse
import random
import time
from bisect import bisect
from itertools import accumulate, pairwise
from math import ceil, inf
from pathlib import Path
from statistics import median

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately
from msgspec.structs import replace

from benchmarks.compaction import CLAUDE, asks_for_summary
from benchmarks.deployment import log_only_faults
from benchmarks.lifetime import Traffic, conversation, load, scheduled
from benchmarks.prefixes import OLDER_ACCOUNT
from benchmarks.traffic import print_table, prose
from langcache import Compaction, LangCache
from langcache.compaction.policy import (
    REREAD_CALLS,
    REREAD_MOST,
    REREAD_SHARE,
    CutEstimate,
    summary_cost,
)
from langcache.planning.rules import DAY
from langcache.providers.prices import Prices
from langcache.replay import Conversation
from langcache.replay.baselines import fixed_cost
from langcache.replay.cuts import BAND, SUMMARY_TOKENS
from langcache.replay.pricing import at_list_prices
from langcache.replay.totals import RUNS
from langcache.replay.traffic import Recorded
from langcache.replay.worker import SETTINGS, PolicyCost, Simulation
from langcache.testing import FakeProvider, Reply

READ_PRICE = 0.05
TURN_TOKENS = 2_000  # of a history that a session already has when its recording begins
STOCK, TUNED = "Stock", "Tuned stock: 1 hour, summaries at 100k"
BASELINES = {  # the TTL, and the size at which a prompt is summarized
    STOCK: (300, inf),
    "Stock, 1 hour": (3600, inf),
    "Stock, summaries at 170k": (300, 170_000),
    TUNED: (3600, 100_000),
}
LARGEST_LIVE = 900_000  # a session must fit the model's window with no compaction
MODELS = ("claude-sonnet-5-5", "claude-sonnet-4-5", "gpt-6.2-sol", "gpt-5.2", "gemini-3.8-flash")
GROWTHS = (1_000, 4_000, 15_000)
TOOLS = [
    {"name": name, "description": "Does some work.", "input_schema": {"type": "object"}}
    for name in ("tool", "interrupted")
]


def growing(session: Conversation) -> Conversation:
    """Undo the agent's own compactions and edits, so that its history only grows."""
    first = session.requests[0]
    requests = [first]
    for before, request in pairwise(session.requests):
        added = max(0, request.tokens - before.tokens)
        size = requests[-1].tokens
        requests.append(replace(request, tokens=size + added, shared=size))
    turns = (first.tokens - first.head_tokens) // TURN_TOKENS
    return replace(session, requests=requests, first_turn=turns)


def stock(session: Conversation, ttl: int, trigger: float) -> PolicyCost:
    """Stock caching, with `SummarizationMiddleware` as it behaves in `LiveRun`.

    It waits until the history or the last reply's count reaches the trigger, keeps the newest
    turns that fit in `BAND.keep`, and sends the others uncached to be summarized.
    """
    first, rates, requests, summaries = session.requests[0], session.rates, [], 0.0
    head, turns = first.head_tokens, [TURN_TOKENS] * session.first_turn
    size, sent = head + sum(turns), 0
    for request in session.requests:
        turns.append(request.tokens - size)
        size, shared = request.tokens, sent
        if max(sent, sum(turns)) >= trigger:
            kept = max(1, bisect(list(accumulate(reversed(turns))), BAND.keep))
            after = head + SUMMARY_TOKENS + sum(turns[-kept:])
            cut = CutEstimate(head + sum(turns), after, head, SUMMARY_TOKENS, ())
            if cut.saving > 0:
                summaries += summary_cost(rates, sum(turns[:-kept]), 0, SUMMARY_TOKENS)
                summaries += cut.rereading_reads * rates.read
                turns, shared = [SUMMARY_TOKENS, *turns[-kept:], cut.reread], head
        sent = head + sum(turns)
        requests.append(replace(request, tokens=sent, shared=shared))
    cost = fixed_cost(replace(session, requests=requests), ttl)
    return PolicyCost(new_tokens=cost, summaries=summaries, tokens=sum(r.tokens for r in requests))


def bills_of(sessions: Traffic) -> dict[str, list[PolicyCost]]:
    simulation = Simulation(sessions)
    bills = {name: [stock(each, *how) for each in sessions] for name, how in BASELINES.items()}
    return bills | {name: simulation.bills(*setting) for name, setting in RUNS.items()}


def print_bills(sessions: Traffic) -> None:
    bills = bills_of(sessions)
    plain, tuned = (PolicyCost.sum(bills[name]).total for name in (STOCK, TUNED))
    calls, rows = sum(len(each.requests) for each in sessions), []
    for name, costs in bills.items():
        whole = PolicyCost.sum(costs)
        ratios = [base.total / cost.total for base, cost in zip(bills[STOCK], costs, strict=True)]
        figures = (plain / whole.total, tuned / whole.total, median(ratios), min(ratios))
        losers = f"{sum(ratio < 0.98 for ratio in ratios) / len(ratios):.0%}"
        rows.append([name, *(f"{f:.3f}" for f in figures), losers, f"{whole.tokens // calls:,}"])
    header = ["Stock ÷ it", "Tuned stock ÷ it", "Median session", "Worst session"]
    print_table([f"{len(sessions):,} sessions", *header, "Under 0.98", "Mean prompt"], rows)


def print_worst_cases() -> None:
    rows = [[model, *(worst_length(model, each) for each in GROWTHS)] for model in MODELS]
    print_table(["Defaults ÷ compaction", *(f"{each:,} tokens a step" for each in GROWTHS)], rows)


def worst_length(model: str, growth: int) -> str:
    """Of a tool loop with no pauses. It is the one that ends with its first cut."""
    steps = conversation([10] * (400_000 // growth), growth=growth, tools=True).requests
    requests = [replace(each, head_tokens=8_000) for each in steps]
    for calls in range(2, len(requests)):
        priced = at_list_prices([Recorded(requests[:calls])], Prices(), time.time(), model)
        simulation = Simulation(priced.conversations)
        if (ours := simulation.cost(False, True)).summaries:
            return f"{simulation.cost(False).total / ours.total:.2f}, at {calls} calls"
    return "never cut"


class LiveRun:
    """Sessions sent through an agent's middleware, as made-up text of the recorded sizes and times.

    The agent's tools are only schemas, so that each invocation is one call of the model.
    """

    def __init__(self, setting: str) -> None:
        # A newer account would refuse the thinking that stock keeps after a summary.
        self.fake = FakeProvider(keep_bodies=False, assume=OLDER_ACCOUNT)
        self._rng = random.Random(0)
        self.fake.respond, self._reply, self._summaries = self._respond, Reply(), []
        self._model = self.fake.chat_model(CLAUDE, max_tokens=4096)
        keep_alive, compaction = RUNS.get(setting, (False, False))
        mode = "optimize" if setting in RUNS else "observe"
        self.cache = LangCache(clock=self.fake.clock, mode=mode, keep_alive=keep_alive)
        compact = Compaction(early="auto") if compaction else None
        self._middleware = [self.cache.middleware(compact=compact)]
        if setting == STOCK:
            self._middleware += [AnthropicPromptCachingMiddleware()]
        elif setting == TUNED:
            summarization = SummarizationMiddleware(
                self._model,
                trigger=("tokens", BASELINES[TUNED][1]),
                keep=("tokens", BAND.keep),
                token_counter=lambda messages: count_tokens_approximately(messages),
                trim_tokens_to_summarize=None,
            )
            self._middleware = [summarization, AnthropicPromptCachingMiddleware(ttl="1h")]

    def play(self, sessions: Traffic) -> "LiveRun":
        start = self.fake.clock.now()
        for session in sessions:
            self._play(session, start)
        self.fake.clock.advance(DAY)
        self.cache.close()
        assert not self.fake.refusals, self.fake.refusals[0].error
        return self

    @property
    def cost_usd(self) -> float:
        """The provider's bill for input, and the summaries' output."""
        output = sum(each.cost_usd - each.input_cost_usd for each in self._summaries)
        return self.fake.input_cost_usd + output

    def _play(self, session: Conversation, start: float) -> None:
        size, history = session.requests[0].head_tokens, []
        agent = create_agent(
            self._model, TOOLS, system_prompt=prose(self._rng, size), middleware=self._middleware
        ).with_config(metadata={"thread_id": str(session.requests[0].at)})
        for _ in range(session.first_turn):
            history += HumanMessage(prose(self._rng, TURN_TOKENS)), AIMessage("Done.")
            size += TURN_TOKENS
        sent = size
        for request in session.requests:
            self.fake.clock.set(start + request.at)
            added, size = max(5, request.tokens - size), request.tokens
            before, sent = sent, self._call(agent, history, added, request.tool)
            if sent < before:
                again = min(round((before + added - sent) * REREAD_SHARE), REREAD_MOST)
                for _ in range(calls := ceil(REREAD_CALLS * again / REREAD_MOST)):
                    sent = self._call(agent, history, again // calls, request.tool)

    def _call(self, agent, history: list, tokens: int, tool: str | None) -> int:
        """Add a message of so many tokens and its reply. Returns the size of the prompt sent."""
        text = prose(self._rng, tokens)
        called = history and history[-1].tool_calls
        new = ToolMessage(text, tool_call_id=called[0]["id"]) if called else HumanMessage(text)
        self._reply = Reply(tool_calls=[{"name": tool, "args": {}}]) if tool else Reply("Done.")
        history[:] = agent.invoke({"messages": [*history, new]})["messages"]
        return history[-1].usage_metadata["input_tokens"]

    def _respond(self, request) -> Reply | str:
        if not asks_for_summary(request):
            return self._reply
        self._summaries.append(request)
        return prose(self._rng, SUMMARY_TOKENS)


def print_live(sessions: Traffic) -> None:
    observed = LiveRun(STOCK).play(sessions)
    forecast, simulated = observed.cache.report().forecast, bills_of(sessions)
    rows = []
    for name in (TUNED, *SETTINGS):
        real = LiveRun(name).play(sessions).cost_usd
        expected = PolicyCost.sum(simulated[STOCK]).total / PolicyCost.sum(simulated[name]).total
        error = f"{forecast[name] / real - 1:+.1%}" if name in forecast else ""
        rows.append([name, f"{expected:.2f}", f"{observed.cost_usd / real:.2f}", error])
    title = f"{len(sessions)} sessions, {sum(len(each.requests) for each in sessions):,} calls"
    print_table([title, "Stock ÷ it, replayed", "Really run", "The forecast's error"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--live", type=int, metavar="SESSIONS", help="really run so many")
    parser.add_argument("--seed", type=int, default=0, help="of the sessions' order")
    options = parser.parse_args()
    if not options.traces:
        return print_worst_cases()
    sessions = [growing(each) for path in options.traces for each in load(path, READ_PRICE)]
    if options.live:
        sessions = [each for each in sessions if each.requests[-1].tokens < LARGEST_LIVE]
    sessions = scheduled(random.Random(options.seed).sample(sessions, len(sessions)))
    log_only_faults()
    return print_live(sessions[: options.live]) if options.live else print_bills(sessions)


if __name__ == "__main__":
    main()
