"""Simulated input bills of long recorded sessions, with keep-alive and `Compaction(early="auto")`.

python -m benchmarks.sessions [TRACE...] [--live 20] [--seed 0]

With `--live`, so many sessions go through LangChain to the fake provider, to check the forecasts.
Without a trace, it looks for the length of session at which compaction loses most.
"""

import argparse
import random
import time
from itertools import pairwise
from math import ceil
from pathlib import Path
from statistics import median

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from msgspec.structs import replace

from benchmarks.compaction import CLAUDE, asks_for_summary
from benchmarks.deployment import log_only_faults
from benchmarks.lifetime import Traffic, conversation, load, rescheduled
from benchmarks.traffic import print_table, prose
from langcache import Compaction, LangCache
from langcache.compaction.policy import REREAD_CALLS, REREAD_MOST, REREAD_SHARE, worth_a_cut
from langcache.planning.rules import DAY
from langcache.providers.prices import Prices
from langcache.replay import Conversation
from langcache.replay.baselines import fixed_cost
from langcache.replay.cuts import BAND, SUMMARY_TOKENS, Cuts
from langcache.replay.forecast import forecast
from langcache.replay.pricing import at_list_prices
from langcache.replay.totals import RUNS
from langcache.replay.traffic import Recorded
from langcache.replay.worker import SETTINGS, PolicyCost, Simulation
from langcache.testing import FakeProvider, Reply

READ_PRICE = 0.05
TURN_TOKENS = 2_000  # of a history that a session already has when its recording begins
STOCK_TRIGGER = 100_000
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


def stock(session: Conversation, ttl: int, summaries: float = 0.0) -> PolicyCost:
    tokens = sum(request.tokens for request in session.requests)
    return PolicyCost(new_tokens=fixed_cost(session, ttl), summaries=summaries, tokens=tokens)


def stock_with_summaries(session: Conversation) -> PolicyCost:
    """The 1-hour TTL, and a summary from a transcript at the trigger, unless it frees little."""
    cuts, requests, summaries = Cuts(session), [], 0.0
    for recorded in session.requests:
        request = cuts.view(recorded)
        cut = cuts.estimate(request) if request.tokens >= STOCK_TRIGGER else None
        if cut and worth_a_cut(BAND, cut, STOCK_TRIGGER):
            # A transcript has no tools or system prompt.
            summaries += cuts.make(cut, 0) - cut.head * session.rates.input
            request = cuts.view(recorded)
        cuts.answered(request)
        requests.append(request)
    return stock(replace(session, requests=requests), 3600, summaries)


def print_bills(sessions: Traffic) -> None:
    bills = {
        "Stock": [stock(each, 300) for each in sessions],
        "Stock, 1 hour": [stock(each, 3600) for each in sessions],
        "Stock, 1 hour, summaries": [stock_with_summaries(each) for each in sessions],
    } | {name: Simulation(sessions).bills(*setting) for name, setting in RUNS.items()}
    plain, tuned = (PolicyCost.sum(bills[n]).total for n in ("Stock", "Stock, 1 hour, summaries"))
    calls, rows = sum(len(each.requests) for each in sessions), []
    for name, costs in bills.items():
        whole = PolicyCost.sum(costs)
        ratios = [base.total / cost.total for base, cost in zip(bills["Stock"], costs, strict=True)]
        figures = (plain / whole.total, tuned / whole.total, median(ratios), min(ratios))
        losers = f"{sum(ratio < 0.98 for ratio in ratios) / len(ratios):.0%}"
        rows.append([name, *(f"{f:.2f}" for f in figures), losers, f"{whole.tokens // calls:,}"])
    header = ["Stock ÷ it", "Stock with summaries ÷ it", "Median session", "Worst session"]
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
    """Sessions sent through LangChain, as made-up text of the recorded sizes and times."""

    def __init__(self, *, compaction: bool = False, rereads: bool = True, **options) -> None:
        self.fake, self._rereads = FakeProvider(keep_bodies=False), rereads
        self.fake.respond, self._rng = self._respond, random.Random(0)
        self.cache = LangCache(clock=self.fake.clock, **options)
        stock = {"cache_control": {"type": "ephemeral"}} if options.get("mode") == "observe" else {}
        model = self.fake.chat_model(CLAUDE, max_tokens=4096).bind_tools(TOOLS, **stock)
        compact = Compaction(early="auto") if compaction else None
        self._model, self._reply = self.cache.wrap(model, compact=compact), Reply()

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
        summaries = self.cache.report().where(kind="summary")
        return self.fake.input_cost_usd + summaries.cost_usd - summaries.input_cost_usd

    def _play(self, session: Conversation, start: float) -> None:
        size = session.requests[0].head_tokens
        history = [SystemMessage(prose(self._rng, size), id=str(session.requests[0].at))]
        for _ in range(session.first_turn):
            history += HumanMessage(prose(self._rng, TURN_TOKENS)), AIMessage("Done.")
            size += TURN_TOKENS
        sent = size
        for request in session.requests:
            self.fake.clock.set(start + request.at)
            added, size = max(5, request.tokens - size), request.tokens
            before, sent = sent, self._call(history, added, request.tool)
            if self._rereads and sent < before:
                again = min(round((before + added - sent) * REREAD_SHARE), REREAD_MOST)
                for _ in range(calls := ceil(REREAD_CALLS * again / REREAD_MOST)):
                    sent = self._call(history, again // calls, request.tool)

    def _call(self, history: list, tokens: int, tool: str | None) -> int:
        """Add a message of so many tokens and its reply. Returns the size of the prompt sent."""
        text, called = prose(self._rng, tokens), getattr(history[-1], "tool_calls", None)
        history.append(
            ToolMessage(text, tool_call_id=called[0]["id"]) if called else HumanMessage(text)
        )
        self._reply = Reply(tool_calls=[{"name": tool, "args": {}}]) if tool else Reply("Done.")
        history.append(self._model.invoke(history, {"metadata": {"thread_id": history[0].id}}))
        return history[-1].usage_metadata["input_tokens"]

    def _respond(self, request) -> Reply | str:
        return prose(self._rng, SUMMARY_TOKENS) if asks_for_summary(request) else self._reply


def forecast_costs(sessions: Traffic) -> tuple[float, dict[str, float]]:
    """What stock caching costs in mode observe, and that run's forecast for each setting."""
    observed = LiveRun(mode="observe").play(sessions)
    report = observed.cache.report()
    factors = forecast(report.calls, Prices())
    return observed.cost_usd, {
        name: report.forecast["optimize"] * factors[name] for name in SETTINGS
    }


def real_cost(sessions: Traffic, setting: str, *, rereads: bool = True) -> float:
    keep_alive, compaction = SETTINGS[setting]
    run = LiveRun(keep_alive=keep_alive, compaction=compaction, rereads=rereads)
    return run.play(sessions).cost_usd


def print_forecasts(sessions: Traffic) -> None:
    (paid, expected), rows = forecast_costs(sessions), []
    runs = [(name, name, True) for name in SETTINGS]
    for title, name, rereads in [*runs, ("compaction, no re-reading", "compaction", False)]:
        real = real_cost(sessions, name, rereads=rereads)
        error = f"{expected[name] / real - 1:+.1%}"
        rows.append([title, f"{expected[name]:.2f}", f"{real:.2f}", error, f"{paid / real:.2f}"])
    title = f"{len(sessions)} sessions, {sum(len(each.requests) for each in sessions):,} calls"
    print_table([title, "Forecast, $", "Real run, $", "Error", "Stock ÷ real run"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--live", type=int, metavar="SESSIONS", help="really run so many")
    parser.add_argument("--seed", type=int, default=0, help="of the sessions' order")
    options = parser.parse_args()
    if not options.traces:
        return print_worst_cases()
    sessions = [growing(each) for path in options.traces for each in load(path, READ_PRICE)]
    if not options.live:
        return print_bills(rescheduled(sessions, options.seed))
    log_only_faults()
    fitting = [each for each in sessions if each.requests[-1].tokens < LARGEST_LIVE]
    return print_forecasts(rescheduled(fitting, options.seed)[: options.live])


if __name__ == "__main__":
    main()
