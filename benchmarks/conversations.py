"""Simulated input bills of recorded conversations, replayed turn by turn.

python -m benchmarks.conversations FILE.jsonl.gz...

Each line of a file holds "tools" and "messages" in OpenAI's chat format.
"""

import argparse
import gzip
import json
import logging
from pathlib import Path
from typing import NamedTuple

from langchain_core.messages import convert_to_messages

from benchmarks.prefixes import as_stock_middleware
from benchmarks.traffic import print_table
from langcache import LangCache, Report
from langcache.testing import FakeProvider, Reply

TURN_S = 10
# The model's options, its minimum, and how many tokens a full read may fall short by.
ROUTES = {
    "Claude": ("anthropic:claude-sonnet-5-5", {}, 512, 0),
    "gpt-5.6, Chat": ("openai:gpt-5.6-sol", {"use_responses_api": False}, 1024, 0),
    "gpt-5.6, Responses": ("openai:gpt-5.6-sol", {"use_responses_api": True}, 1024, 0),
    "gpt-5.2, Chat": ("openai:gpt-5.2", {"use_responses_api": False}, 1024, 128),
    "gpt-5.2, Responses": ("openai:gpt-5.2", {"use_responses_api": True}, 1024, 128),
}


class Replayed(NamedTuple):
    fake: FakeProvider
    report: Report
    short_reads: int
    """Turns that did not read the whole previous prompt."""


def load(path: Path) -> list[dict]:
    with gzip.open(path) as lines:
        return list(map(json.loads, lines))


def replay(conversations: list[dict], route: str, contender: str) -> Replayed:
    spec, options, minimum, rounding = ROUTES[route]
    fake, short_reads = FakeProvider(keep_bodies=False), 0
    cache, model = LangCache(clock=fake.clock), fake.chat_model(spec, **options)
    config = {"callbacks": [cache.handler] if contender == "langcache" else []}
    for conversation in conversations:
        messages, previous = convert_to_messages(conversation["messages"]), 0
        tools = [tool["function"] for tool in conversation["tools"]]
        for index, reply in enumerate(messages):
            if reply.type != "ai" or messages[index - 1].type == "ai":
                continue
            prompt, schemas, settings = messages[:index], tools, {}
            if contender == "stock" and spec.startswith("anthropic"):
                prompt, schemas, settings = as_stock_middleware(model, prompt, tools)
            fake.script(Reply(str(reply.text), reply.tool_calls))
            (model.bind_tools(schemas) if tools else model).invoke(prompt, config, **settings)
            request = fake.requests[-1]
            short_reads += previous >= minimum and request.read_tokens < previous - rounding
            previous = request.input_tokens
            fake.clock.advance(TURN_S)
    return Replayed(fake, cache.report(), short_reads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    logging.getLogger("langcache").setLevel(logging.ERROR)
    rows = []
    for path in parser.parse_args().files:
        for route in ROUTES:
            stock, ours = (replay(load(path), route, who) for who in ("stock", "langcache"))
            ratio = stock.fake.input_units / ours.fake.input_units
            counts = len(ours.fake.requests), len(ours.fake.refusals), ours.short_reads
            rows.append([path.name.partition(".")[0], route, *counts, f"{ratio:.3f}"])
    print_table(["Data", "Route", "Turns", "Refused", "Short reads", "Stock ÷ langcache"], rows)


if __name__ == "__main__":
    main()
