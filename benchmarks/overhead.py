"""CPU time with langcache over CPU time without it, for each way in and each kind of input.

python -m benchmarks.overhead [--only handler fallback] [--sizes 10 100 1000]

The provider answers at once from memory, so the baseline is LangChain's and the SDK's own time.
Each call extends its conversation by a tool round, and the two sides take turns.
"""

import argparse
import asyncio
import base64
import gc
import logging
import pickle
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.instant import chat_model, cpu_seconds
from benchmarks.traffic import print_table, prose, question, tool_schemas
from langcache import Budget, Compaction, LangCache

STATEFUL = ("node", "graph", "checkpointer", "middleware", "recall", "everything")
BUDGETS = [Budget(10**6, per="thread"), Budget(10**6, period="day")]
GROWTH = 0.2
"""A conversation starts again once it has grown by this share, after three to nine rounds."""


class Case(NamedTuple):
    """One row of the table: how it differs from Claude with the handler."""

    way: str = "handler"
    model: str = "Claude"
    options: dict = {}  # noqa: RUF012
    streams: bool = False
    tools: int = 10
    system_tokens: int = 1000
    images: bool = False
    misses: bool = False
    restored: bool = False
    """Each call gets new objects, as from a checkpoint."""
    chats: bool = False
    """The history is plain turns of 160 tokens, where it is otherwise tool rounds."""


CASES = {
    "handler": Case(),
    **{name: Case(model=name) for name in ("OpenAI", "OpenAI Responses", "Bedrock")},
    "chat without tools": Case(tools=0, chats=True),
    "stream": Case(streams=True),
    **{f"{name} stream": Case(model=name, streams=True) for name in ("OpenAI", "Bedrock")},
    **{way: Case(way) for way in ("wrap", "install", "node", "graph", "checkpointer")},
    **{way: Case(way) for way in ("middleware", "fallback", "compaction", "recall")},
    "budgets": Case(options={"budgets": BUDGETS}),
    "budgets in sqlite": Case(options={"budgets": BUDGETS, "store": "sqlite:///{folder}/usd.db"}),
    "holdout": Case(options={"holdout": 0.001}),
    "held out": Case(options={"holdout": 0.999}),
    "keep-alive": Case(options={"keep_alive": True}),
    "everything": Case("everything", options={"keep_alive": True}),
    **{mode: Case(options={"mode": mode}) for mode in ("observe", "off")},
    "append_only": Case(options={"append_only": True}),
    "log": Case(options={"log": "{folder}/calls.jsonl"}),
    "sqlite": Case(options={"store": "sqlite:///{folder}/state.db"}),
    "redis": Case(options={"store": "{redis}"}),
    "restored history": Case(restored=True),
    "200 tools": Case(tools=200),
    "100 KB system prompt": Case(system_tokens=25_000),
    "every call misses": Case(misses=True),
    "images": Case(images=True),
}


def _graph(node, checkpointer=None):
    builder = StateGraph(MessagesState).add_node("agent", node).add_edge(START, "agent")
    return builder.compile(checkpointer=checkpointer)


def _node(model, is_async):
    def node(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def anode(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return anode if is_async else node


def contenders(way: str, cache: LangCache, model, schemas, is_async: bool):
    """The runnable without langcache, the one with it, and the config for that."""
    bound = model.bind_tools(schemas) if schemas else model
    compact = Compaction(trigger=10**7, keep=10**4)
    node = _node(bound, is_async)
    match way:
        case "handler":
            return bound, bound, {"callbacks": [cache.handler]}
        case "install":
            return bound, bound, {}
        case "wrap" | "compaction":
            return bound, cache.wrap(bound, compact=compact if way == "compaction" else None), {}
        case "node":
            return _graph(node), _graph(cache.wrap(node)), {}
        case "graph":
            return _graph(node), cache.wrap(_graph(node)), {}
        case "checkpointer":
            return _graph(node, InMemorySaver()), cache.wrap(_graph(node, InMemorySaver())), {}
        case "fallback":
            return bound, cache.fallback(model, chat_model("OpenAI")).bind_tools(schemas), {}
    tools = [
        StructuredTool(name=s["name"], description=s["description"], args_schema=s["parameters"])
        for s in schemas
    ]
    plain = create_agent(model, tools)
    if way == "middleware":
        return plain, create_agent(model, tools, middleware=[cache.middleware()]), {}
    if way == "recall":  # `keep` leaves nothing to cut, so that only the decision is timed
        compact = Compaction(trigger=10**7, keep=10**6, early="auto", recall=True)
        return plain, create_agent(model, tools, middleware=[cache.middleware(compact=compact)]), {}
    routes = cache.fallback(model, chat_model("OpenAI"))
    return plain, create_agent(routes, tools, middleware=[cache.middleware(compact=compact)]), {}


def tool_round(rng: random.Random) -> list:
    call = {
        "name": "tool_1",
        "args": {"query": question(rng, 10), "page": 1},
        "id": f"c{rng.getrandbits(48)}",
    }
    return [
        AIMessage(prose(rng, 40), tool_calls=[call]),
        ToolMessage(prose(rng, 250), tool_call_id=call["id"]),
    ]


def chat_round(rng: random.Random) -> list:
    return [AIMessage(prose(rng, 160)), HumanMessage(prose(rng, 160))]


def opening(rng: random.Random, system: str, size: int, images: bool, step=tool_round) -> list:
    content = [{"type": "text", "text": question(rng)}]
    for _ in range(4 if images else 0):
        data = base64.b64encode(rng.randbytes(2**20)).decode()
        content.append({"type": "image", "base64": data, "mime_type": "image/png"})
    rounds = (message for _ in range(size // 2 - 2) for message in step(rng))
    return [SystemMessage(system), HumanMessage(content), *rounds]


async def _drain(stream) -> None:
    async for _ in stream:
        pass


def measure(case: Case, size: int, is_async: bool) -> list[float]:
    """Median seconds without langcache, with it, and with it on a history that it has not seen."""
    rng, loop, cache = random.Random(size), asyncio.new_event_loop(), LangCache(**case.options)
    system, schemas = prose(rng, case.system_tokens), tool_schemas(rng, case.tools, 40)
    model = chat_model(case.model, misses=case.misses)
    next_round = chat_round if case.chats else tool_round
    plain, cached, config = contenders(case.way, cache, model, schemas, is_async)

    def timed(runnable, messages, config, installed: bool) -> float:
        messages = pickle.loads(pickle.dumps(messages)) if case.restored else list(messages)
        given = {"messages": messages} if case.way in STATEFUL else messages
        if installed:
            cache.install()
        start = cpu_seconds()
        if is_async and case.streams:
            loop.run_until_complete(_drain(runnable.astream(given, config)))
        elif is_async:
            loop.run_until_complete(runnable.ainvoke(given, config))
        elif case.streams:
            list(runnable.stream(given, config))
        else:
            runnable.invoke(given, config)
        seconds = cpu_seconds() - start
        if installed:
            cache.uninstall()
        return seconds

    calls = max(6, min(90, 6000 // size)) // (3 if case.images else 1)
    without, with_it, first = [], [], []
    while len(with_it) < calls or len(first) < 3:
        history = new = opening(rng, system, size, case.images, next_round)
        thread = {"configurable": {"thread_id": str(rng.random())}}
        gc.collect(1)
        for step in range(min(calls // 3 + 2, min(10, max(4, int(size * GROWTH / 2))))):
            sent = new if case.way == "checkpointer" else history
            sides = [
                (plain, thread, False, without),
                (cached, thread | config, case.way == "install", with_it if step else first),
            ]
            for runnable, settings, installed, times in sides[:: rng.choice([1, -1])]:
                times.append(timed(runnable, sent, settings, installed))
            new = next_round(rng)
            history = history + new
    loop.close()
    cache.close()
    return [statistics.median(times) for times in (without, with_it, first)]


@contextmanager
def redis_server(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        next(line for line in server.stdout if b"Ready to accept" in line)
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def rows(name: str, case: Case, sizes: list[int]) -> Iterator[list[str]]:
    timings = [[measure(case, size, is_async) for is_async in (False, True)] for size in sizes]
    figures = {name: lambda bare, known, new: f"{known / bare:.2f}"}
    if case == Case(model=case.model, misses=case.misses):
        figures["… on a history not seen before"] = lambda bare, known, new: f"{new / bare:.2f}"
        figures["… without langcache, ms"] = lambda bare, known, new: f"{bare * 1000:.1f}"
    for title, figure in figures.items():
        yield [title, *(" / ".join(figure(*each) for each in both) for both in timings)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 100, 1000])
    options = parser.parse_args()
    logging.getLogger("langcache").setLevel(logging.ERROR)
    gc.disable()  # a full collection outlasts a call, and falls on one side by chance
    names = options.only or [n for n in CASES if n != "redis" or shutil.which("redis-server")]
    table = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        redis = servers.enter_context(redis_server(folder)) if "redis" in names else None
        for name in names:
            filled = {
                key: value.format(folder=folder, redis=redis) if isinstance(value, str) else value
                for key, value in CASES[name].options.items()
            }
            table += rows(name, CASES[name]._replace(options=filled), options.sizes)
    print_table(["Sync / async, by messages", *(f"{size:,}" for size in options.sizes)], table)


if __name__ == "__main__":
    main()
