"""Simulated bills on Gemini and Qwen, and the overhead of a call on each kind of SDK.

python -m benchmarks.providers [--messages 400] [--calls 40]

For the overhead, the fake provider answers once and that answer is played back, so the baseline
is LangChain's and the SDK's own time. Each call extends its conversation by a tool round.
"""

import argparse
import logging
import random
import statistics
import time
from dataclasses import replace

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from benchmarks.traffic import print_table, prose, question, tool_schemas
from langcache import LangCache
from langcache.testing import FakeProvider

SONNET = "us.anthropic.claude-sonnet-5-5"
ROUTES = {
    "Anthropic": "anthropic:claude-sonnet-5-5",
    "Bedrock Converse": f"bedrock_converse:{SONNET}",
    "Bedrock InvokeModel": f"bedrock:{SONNET}",
    "Claude on Vertex": "vertex:claude-sonnet-5-5",
    "Gemini": "google_genai:gemini-3.8-flash",
    "Qwen": "qwen:qwen3-max",
    "OpenRouter": "openrouter:anthropic/claude-sonnet-5.5",
}


def tool_round(rng: random.Random, tokens: int) -> list:
    call = {"name": "tool_1", "args": {"query": question(rng, 10)}, "id": f"c{rng.getrandbits(48)}"}
    return [
        AIMessage("", tool_calls=[call]),
        ToolMessage(prose(rng, tokens), tool_call_id=call["id"]),
    ]


def gemini_questions(objects: bool, tokens: int = 40_000, count: int = 20, gap: int = 600) -> float:
    """Dollars of input and storage, for questions on one document."""
    rng, fake = random.Random(0), FakeProvider()
    document = SystemMessage(prose(rng, tokens))
    with LangCache(clock=fake.clock, gemini_cache_objects=objects) as cache:
        model = cache.wrap(fake.chat_model(ROUTES["Gemini"]))
        for _ in range(count):
            model.invoke([document, HumanMessage(question(rng, 30))])
            fake.clock.advance(gap)
    return fake.input_cost_usd


def qwen_loop(mode: str, system: int = 6000, steps: int = 20, result: int = 500) -> float:
    """The input of 20 tool loops, in tokens of plain input. The first few get no marker."""
    rng, fake = random.Random(0), FakeProvider()
    instructions = SystemMessage(prose(rng, system))
    with LangCache(mode=mode, clock=fake.clock) as cache:
        model = cache.wrap(fake.chat_model(ROUTES["Qwen"])).bind_tools(tool_schemas(rng, 2, 20))
        for _ in range(20):
            history = [instructions, HumanMessage(question(rng))]
            for _ in range(steps):
                model.invoke(history)
                history += tool_round(rng, result)
    return fake.input_units


class PlayedBack(FakeProvider):
    answer = None

    def handle(self, *request):
        self.answer = self.answer or super().handle(*request)
        return replace(self.answer)


def overhead(spec: str, messages: int, calls: int) -> list[float]:
    """Median seconds for a call without langcache, and with it."""
    rng, fake = random.Random(messages), PlayedBack(context_window=10**8)
    model = fake.chat_model(spec).bind_tools(tool_schemas(rng, 10, 40))
    history = [SystemMessage(prose(rng, 1000)), HumanMessage(question(rng))]
    history += [message for _ in range(messages // 2 - 1) for message in tool_round(rng, 250)]
    with LangCache() as cache:
        sides = [({}, []), ({"callbacks": [cache.handler]}, [])]
        for _ in range(calls + 1):
            for config, times in rng.sample(sides, 2):
                start = time.process_time()
                model.invoke(history, config)
                times.append(time.process_time() - start)
            history += tool_round(rng, 250)
    return [statistics.median(times[1:]) for _, times in sides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=400)
    parser.add_argument("--calls", type=int, default=40)
    options = parser.parse_args()
    logging.getLogger("langcache").setLevel(logging.ERROR)
    gemini = [f"${gemini_questions(objects):.2f}" for objects in (False, True)]
    qwen = [f"{qwen_loop(mode):,.0f} tokens" for mode in ("observe", "optimize")]
    print_table(
        ["Simulated input cost", "Implicit cache", "langcache"],
        [["Gemini, 20 questions", *gemini], ["Qwen, 20 loops of 20 tool steps", *qwen]],
    )
    rows = []
    for name, spec in ROUTES.items():
        plain, ours = overhead(spec, options.messages, options.calls)
        rows.append(
            [name, f"{plain * 1000:.1f}", f"{(ours - plain) * 1000:.1f}", f"{ours / plain:.2f}"]
        )
    print_table(["Route", "Without langcache, ms", "Added, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
