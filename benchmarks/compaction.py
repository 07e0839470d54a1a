"""Simulated input bills of long agents: uncached, with stock middleware, and with compaction.

python -m benchmarks.compaction [--size 1.0] [--steps 1.0] [--seed 0] [--conversations FILE]
"""

import argparse
import gzip
import json
import logging
import random
from typing import get_args

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ClearToolUsesEdit,
    ContextEditingMiddleware,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages, trim_messages
from langchain_core.messages.utils import count_tokens_approximately

from benchmarks.prefixes import OLDER_ACCOUNT
from benchmarks.traffic import print_table, prose, question
from langcache import Compaction, LangCache
from langcache.compaction.settings import Strategy
from langcache.testing import FakeProvider, Reply

CLAUDE = "anthropic:claude-sonnet-5-5"
SUMMARY_TOKENS = 500
STEP_S = 2


def asks_for_summary(request) -> bool:
    return b"Write a summary of the conv" in request.raw or b"Context Extraction" in request.raw


class Run:
    """One contender on a provider of its own."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.rng = options, random.Random(options.seed)
        self.fake = FakeProvider(latency=STEP_S, assume=OLDER_ACCOUNT)  # stock keeps old thinking
        self.model = self.fake.chat_model(CLAUDE, max_tokens=4096)
        self.cache = LangCache(clock=self.fake.clock)
        self.system = prose(self.rng, self.scaled(4_000))

    def scaled(self, tokens: int) -> int:
        return round(tokens * self.options.size)

    def compacting(self, trigger: int, keep: int, strategy: Strategy) -> list:
        compact = Compaction(self.scaled(trigger), self.scaled(keep), strategy)
        return [self.cache.middleware(compact=compact)]

    def tool_loop(self, middleware: list, config=None) -> None:
        steps = iter(range(round(70 * self.options.steps)))

        def read(page: int) -> str:
            """Read a page."""
            return prose(random.Random(f"{self.options.seed} {page}"), self.scaled(2_000))

        def respond(request):
            if asks_for_summary(request):
                return prose(self.rng, self.scaled(SUMMARY_TOKENS))
            page = next(steps, None)
            call = {"name": "read", "args": {"page": page}}
            return "Done." if page is None else Reply(tool_calls=[call])

        self.fake.respond = respond
        agent = create_agent(self.model, [read], system_prompt=self.system, middleware=middleware)
        agent.invoke({"messages": question(self.rng)}, config)

    def chat(self, middleware: list, config=None) -> None:
        agent = create_agent(self.model, system_prompt=self.system, middleware=middleware)
        self.fake.respond, messages = lambda _: prose(self.rng, self.scaled(400)), []
        for _ in range(round(80 * self.options.steps)):
            messages.append(HumanMessage(prose(self.rng, self.scaled(400))))
            messages = agent.invoke({"messages": messages}, config)["messages"]


def summarization(run: Run, **options) -> list:
    # It counts the history without the system prompt, at 3.3 characters a token unless told.
    return [
        SummarizationMiddleware(
            run.model,
            trigger=("tokens", run.scaled(40_000)),
            keep=("tokens", run.scaled(6_000) + run.scaled(2_000) // 2),
            token_counter=lambda messages: count_tokens_approximately(messages),
            trim_tokens_to_summarize=None,
            **options,
        )
    ]


def clearing(run: Run) -> list:
    return [ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=run.scaled(40_000), keep=8)])]


def sliding_window(run: Run) -> list:
    @wrap_model_call
    def trim(request, handler):
        messages = trim_messages(
            request.messages,
            max_tokens=run.scaled(20_000),
            token_counter=count_tokens_approximately,
            start_on="human",
        )
        return handler(request.override(messages=messages))

    return [trim]


WORKLOADS = {
    "summarization": (Run.tool_loop, summarization, (44_000, 6_000, "summarize")),
    "clearing": (Run.tool_loop, clearing, (44_000, 16_000, "clear_tool_results")),
    "sliding window": (Run.chat, sliding_window, (34_000, 20_000, "trim")),
}


def bill(options, drive, middleware, *, handler: bool = False) -> float:
    run = Run(options)
    drive(run, middleware(run), {"callbacks": [run.cache.handler] if handler else []})
    assert not run.fake.refusals, run.fake.refusals[0].error
    return run.fake.input_units / 1000


def compare(options, name: str) -> list[object]:
    drive, stock, ours = WORKLOADS[name]
    bills = [
        bill(options, drive, stock),
        bill(options, drive, lambda run: [*stock(run), AnthropicPromptCachingMiddleware()]),
        bill(options, drive, stock, handler=True),
        bill(options, drive, lambda run: run.compacting(*ours)),
    ]
    return [name, *(f"{each:,.0f}" for each in bills), f"{bills[1] / bills[-1]:.2f}"]


def replay(conversation: dict, compact: Compaction | None) -> FakeProvider:
    """Send each recorded request, with the recorded reply as the model's answer."""
    fake, history, rng = FakeProvider(latency=STEP_S, keep_bodies=False), [], random.Random(0)
    model = fake.chat_model(CLAUDE, max_tokens=32_000).bind_tools(conversation["tools"])
    model = LangCache(clock=fake.clock).wrap(model, compact=compact)
    for message in convert_to_messages(conversation["messages"]):
        if isinstance(message, AIMessage):
            reply = Reply(str(message.text), message.tool_calls)
            fake.respond = lambda sent, reply=reply: (
                prose(rng, SUMMARY_TOKENS) if asks_for_summary(sent) else reply
            )
            message = model.invoke(history)
        history.append(message)
    return fake


def replays(path: str) -> list[list[object]]:
    with gzip.open(path) as lines:
        conversations = [json.loads(line) for line in lines]
    settings = {"No compaction": None, 'early="auto"': Compaction(early="auto")}
    settings |= {name: Compaction(60_000, 15_000, name) for name in get_args(Strategy)}
    rows = []
    for name, compact in settings.items():
        fakes = [replay(each, compact) for each in conversations]
        sent, cost = [r for fake in fakes for r in fake.requests], sum(f.cost_usd for f in fakes)
        read = sum(r.read_tokens for r in sent) / sum(r.input_tokens for r in sent)
        refused, largest = sum(r.status != 200 for r in sent), max(r.input_tokens for r in sent)
        rows.append([name, f"{len(sent):,}", refused, f"{read:.1%}", f"{largest:,}", f"{cost:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1.0, help="multiplies every token count")
    parser.add_argument("--steps", type=float, default=1.0, help="multiplies the number of calls")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--conversations", help="gzipped JSON lines of tools and chat messages")
    options = parser.parse_args()
    logging.getLogger("langcache").setLevel(logging.ERROR)

    if options.conversations:
        header = ["Setting", "Requests", "Refused", "Read", "Largest prompt", "Whole bill, $"]
        return print_table(header, replays(options.conversations))
    header = [
        "Workload",
        "Uncached",
        "Stock",
        "Stock, with the handler",
        "Compaction",
        "Stock ÷ ours",
    ]
    print_table(header, [compare(options, name) for name in WORKLOADS])

    def with_summarizer(run: Run) -> list:
        return summarization(run, summarizer=run.cache.summarizer(model=run.model))

    cost = bill(options, Run.tool_loop, with_summarizer, handler=True)
    return print(f"Stock summarization with the handler and `cache.summarizer()`: {cost:,.0f}")


if __name__ == "__main__":
    main()
