"""Sends a recording through a peer, and has the fake provider bill it."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property

import msgspec

from benchmarks import recordings
from benchmarks.deployment import LATENCY_S
from benchmarks.peers.process import Peer
from benchmarks.peers.settings import Markers
from langcache.testing import Assumptions, Exchange, FakeProvider, Reply, server
from langcache.testing.wire.messages_request import read_messages

SENT = ("model", "max_tokens", "system", "messages", "tools", "tool_choice")
Node = str | None


class Recording:
    """An application's requests. Its bills are for input, in dollars, by node."""

    def __init__(self, records: list[dict]) -> None:
        self._records, self.nodes = records, {record["node"] for record in records}
        self._bodies = [_unmarked(record["body"]) for record in records]

    def bills_with(self, markers: Markers) -> Counter[Node]:
        """Mark the requests here, which is ten times as quick as having a peer do it."""
        fake, handle = self._provider()
        for body in self._bodies:
            handle("POST", "/v1/messages", {}, msgspec.json.encode(_marked(body, markers)))
        return self._bills(fake.requests)

    def bills_through(self, peer: Peer, settings: dict[Node, dict]) -> Counter[Node]:
        """Run the peer, and check that it sends the recorded prompts unless they are rewritten."""
        fake, handle = self._provider()
        calls = [
            {"body": body, "setting": settings[record["node"]]}
            for record, body in zip(self._records, self._bodies, strict=True)
        ]
        for call, record in zip(calls, self._records, strict=True):
            if "on_change" in call["setting"]:
                call |= self._fixed[record["node"]]
                call["conversation"] = recordings.conversation(record)
        with server.serve(handle, fake.clock) as url:
            peer.ask("replay", fake.clock, url=url, calls=calls)
        for number, (call, sent) in enumerate(zip(calls, fake.requests, strict=True)):
            if "on_change" not in call["setting"] and _prompt(sent.body) != _prompt(call["body"]):
                raise RuntimeError(f"The peer changed the prompt of call {number}.")
        return self._bills(fake.requests)

    def _provider(self) -> tuple[FakeProvider, Callable]:
        """A provider, and a handler that gives it each request at the recorded time."""
        fake = FakeProvider(latency=LATENCY_S)
        fake.respond = lambda _: Reply("Done.", skips_thinking=True)
        start, waiting = fake.clock.now(), iter(self._records)

        def handle(*request):
            fake.clock.set(start + next(waiting)["t"])
            delivery = fake.handle(*request)
            delivery.wait = 0  # the clock stays, so that calls of one moment overlap
            return delivery

        return fake, handle

    def _bills(self, requests: list[Exchange]) -> Counter[Node]:
        bills = Counter()
        for record, sent in zip(self._records, requests, strict=True):
            if sent.error:
                raise RuntimeError(f"A request was refused: {sent.error}")
            bills[record["node"]] += sent.input_cost_usd
        return bills

    @cached_property
    def _fixed(self) -> dict[Node, dict]:
        by_node = defaultdict(list)
        for record, body in zip(self._records, self._bodies, strict=True):
            by_node[record["node"]].append(body)
        return {node: _fixed(bodies) for node, bodies in by_node.items()}


def _fixed(bodies: list[dict]) -> dict:
    """What the author of an application knows of one node, and needs in order to rewrite it."""
    lines = [set(body.get("system", "").splitlines()) for body in bodies]
    names = [{tool["name"] for tool in body.get("tools", [])} for body in bodies]
    tools = {tool["name"]: tool for body in bodies for tool in body.get("tools", [])}
    return {
        "fixed_lines": list(set.intersection(*lines)),
        "fixed_tools": list(set.intersection(*names)),
        "all_tools": list(tools.values()),
    }


def _marked(body: dict, markers: Markers) -> dict:
    def mark(content: str | list[dict], ttl: str) -> list[dict]:
        *rest, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [*rest, {**last, "cache_control": {"type": "ephemeral", "ttl": ttl}}]

    messages = list(body["messages"])
    for index, ttl in (-2, markers.previous), (-1, markers.last):
        if ttl and len(messages) >= -index:
            messages[index] = {**messages[index], "content": mark(messages[index]["content"], ttl)}
    head = {"tools": markers.tools, "system": markers.system}
    marked = {name: mark(body[name], ttl) for name, ttl in head.items() if ttl and body.get(name)}
    return body | marked | {"messages": messages}


def _unmarked(body: dict) -> dict:
    """A request without the application's own markers, so that a peer's setting decides all."""
    kept = {name: body[name] for name in SENT if name in body}
    kept |= {name: recordings.unmarked(kept[name]) for name in ("system", "tools") if name in kept}
    messages = [{**m, "content": recordings.unmarked(m["content"])} for m in body["messages"]]
    return kept | {"messages": messages}


def _prompt(body: dict) -> list:
    """What the model reads, apart from the order of keys and the titles in tools' schemas."""
    prompt = read_messages(body, body["model"], "", Assumptions(any_signature_is_valid=True))
    blocks = [
        json.loads(block.text, object_hook=_untitled)
        if block.kind == "tool"
        else (block.head(), block.bound or block.text)
        for block in prompt.blocks
    ]
    return [prompt.forced_tool is None, *blocks]


def _untitled(schema: dict) -> dict:
    return {k: v for k, v in schema.items() if k != "title" or not isinstance(v, str)}
