"""Time with langcache over time without it, for each way in, on an in-memory transport.

python -m benchmarks.overhead [--only handler] [--sizes 10 100 1000]

The transport answers at once with a fixed body, so the baseline is LangChain's and the SDK's own
time. Each call extends its conversation by a tool round, and the two sides take turns.
"""

import argparse
import asyncio
import base64
import copy
import gc
import logging
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx2
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks.traffic import print_table, prose, question, tool_schemas
from langcache import LangCache

STATEFUL = ("node", "graph", "checkpointer", "middleware", "everything")
GROWTH = 0.2
"""A conversation starts again once it has grown by this share, after three to nine rounds."""


def _respond(request: httpx2.Request) -> httpx2.Response:
    tokens = len(request.content) // 4
    read, written = tokens - 100, 100
    if request.url.path.endswith("/messages"):
        usage = {"input_tokens": 0, "output_tokens": 5, "cache_read_input_tokens": read}
        body = {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": "Done."}],
            "stop_reason": "end_turn",
            "usage": usage | {"cache_creation_input_tokens": written},
        }
    else:
        details = {"cached_tokens": read, "cache_write_tokens": written}
        usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}
        message = {"role": "assistant", "content": "Done."}
        body = {
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": usage | {"prompt_tokens_details": details},
        }
    return httpx2.Response(200, json={"id": "r", "model": "m", **body})


def chat_model(provider: str):
    transport = httpx2.MockTransport(_respond)
    options = {
        "api_key": "dummy",
        "http_client": httpx2.Client(transport=transport),
        "http_async_client": httpx2.AsyncClient(transport=transport),
        "profile": {"max_input_tokens": 10**8},
    }
    if provider == "anthropic":
        return ChatAnthropic(model="claude-sonnet-5-5", max_tokens=1024, **options)
    return ChatOpenAI(model="gpt-5.6-sol", use_responses_api=False, **options)


def _graph(node, checkpointer=None):
    builder = StateGraph(MessagesState).add_node("agent", node).add_edge(START, "agent")
    return builder.compile(checkpointer=checkpointer)


def _node(model, is_async):
    def node(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def anode(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return anode if is_async else node


def contenders(way: str, model, schemas, is_async: bool, options: dict):
    """The runnable without langcache, the one with it, and the config for that."""
    cache, bound = LangCache(**options), model.bind_tools(schemas)
    node = _node(bound, is_async)
    match way:
        case "handler" | "images" | "keep-alive" | "log" | "redis":
            return bound, bound, {"callbacks": [cache.handler]}
        case "node":
            return _graph(node), _graph(cache.wrap(node)), {}
        case "graph":
            return _graph(node), cache.wrap(_graph(node)), {}
        case "checkpointer":
            return _graph(node, InMemorySaver()), cache.wrap(_graph(node, InMemorySaver())), {}
        case "fallback":
            return bound, cache.fallback(model, chat_model("openai")).bind_tools(schemas), {}
    from langcache import Compaction

    compact = Compaction(trigger=10**7, keep=10**4)
    if way == "compaction":
        return bound, cache.wrap(bound, compact=compact), {}
    tools = [
        StructuredTool(name=s["name"], description=s["description"], args_schema=s["parameters"])
        for s in schemas
    ]
    if way == "middleware":
        return (
            create_agent(model, tools),
            create_agent(model, tools, middleware=[cache.middleware()]),
            {},
        )
    routes, middleware = (
        cache.fallback(model, chat_model("openai")),
        cache.middleware(compact=compact),
    )
    return create_agent(model, tools), create_agent(routes, tools, middleware=[middleware]), {}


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


def opening(rng: random.Random, system: str, size: int, images: bool) -> list:
    content = [{"type": "text", "text": question(rng)}]
    for _ in range(4 if images else 0):
        data = base64.b64encode(rng.randbytes(2**20)).decode()
        content.append({"type": "image", "base64": data, "mime_type": "image/png"})
    rounds = (message for _ in range(size // 2 - 2) for message in tool_round(rng))
    return [SystemMessage(system), HumanMessage(content), *rounds]


def measure(way: str, provider: str, size: int, is_async: bool, options: dict) -> list[float]:
    """Median seconds without langcache, with it, and with it on a history that it has not seen."""
    rng, loop = random.Random(size), asyncio.new_event_loop()
    system, schemas = prose(rng, 1000), tool_schemas(rng, 10, 40)
    plain, cached, config = contenders(way, chat_model(provider), schemas, is_async, options)
    takes_state = way in STATEFUL

    def timed(runnable, messages, config) -> float:
        given = {"messages": messages} if takes_state else messages
        start = time.perf_counter()
        if is_async:
            loop.run_until_complete(runnable.ainvoke(given, config))
        else:
            runnable.invoke(given, config)
        return time.perf_counter() - start

    calls = max(6, min(240, 30_000 // size)) // (3 if way == "images" else 1)
    without, with_it, first = [], [], []
    while len(with_it) < calls or len(first) < 3:
        history, thread = (
            opening(rng, system, size, way == "images"),
            {"thread_id": str(rng.random())},
        )
        new = history
        gc.collect(1 if size < 1000 else 2)
        for step in range(min(calls // 3 + 2, min(10, max(4, int(size * GROWTH / 2))))):
            sent = new if way == "checkpointer" else history
            sides = [(plain, {}, without), (cached, config, with_it if step else first)]
            for runnable, extra, times in sides[:: rng.choice([1, -1])]:
                times.append(timed(runnable, copy.copy(sent), {"configurable": thread} | extra))
            new = tool_round(rng)
            history = history + new
    loop.close()
    return [statistics.median(times) for times in (without, with_it, first)]


WAYS: dict[str, Callable[[argparse.Namespace], dict]] = {
    **dict.fromkeys(["handler", "node", "graph", "checkpointer", "middleware"], lambda _: {}),
    **dict.fromkeys(["fallback", "compaction", "images"], lambda _: {}),
    **dict.fromkeys(["keep-alive", "everything"], lambda _: {"keep_alive": True}),
    "log": lambda options: {"log": f"{options.folder}/calls.jsonl"},
    "redis": lambda options: {"store": options.redis},
}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 100, 1000, 10_000])
    options = parser.parse_args()
    logging.getLogger("langcache").setLevel(logging.ERROR)
    gc.disable()  # a full collection outlasts a call, and falls on one side by chance
    ways = options.only or [way for way in WAYS if way != "redis" or shutil.which("redis-server")]
    rows = []
    with tempfile.TemporaryDirectory() as options.folder, ExitStack() as servers:
        if "redis" in ways:
            options.redis = servers.enter_context(redis_server(options.folder))
        for way in ways:
            for provider in ("anthropic", "openai") if way == "handler" else ("anthropic",):
                timings = [
                    [measure(way, provider, size, a, WAYS[way](options)) for a in (False, True)]
                    for size in options.sizes
                ]
                name = f"{way}, {provider}" if way == "handler" else way
                rows.append(
                    [name, *(" / ".join(f"{t[1] / t[0]:.2f}" for t in both) for both in timings)]
                )
                if way == "handler":
                    rows.append(
                        [
                            "… on a history not seen before",
                            *(" / ".join(f"{t[2] / t[0]:.2f}" for t in both) for both in timings),
                        ]
                    )
                    rows.append(
                        [
                            "… without langcache, ms",
                            *(" / ".join(f"{t[0] * 1000:.1f}" for t in both) for both in timings),
                        ]
                    )
    print_table(["Sync / async, by messages", *(f"{size:,}" for size in options.sizes)], rows)


if __name__ == "__main__":
    main()
