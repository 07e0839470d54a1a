"""Generated applications: what they ask, how they store replies, and how they call a model."""

import asyncio
import json
import operator
from functools import reduce

from langchain.agents import create_agent
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    message_chunk_to_message,
    messages_from_dict,
    messages_to_dict,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langcache.testing import Reply
from tests.helpers import LOOKUP, text

TOOLS = [LOOKUP | {"name": name} for name in ("lookup", "fetch", "count")]
RULES, DOCUMENT = text(1400, "rules"), text(1200, "document")


def as_json(messages, pairs=dict):
    stored = json.dumps(messages_to_dict(messages), default=str)
    return messages_from_dict(json.loads(stored, object_pairs_hook=pairs))


def as_jsonb(messages):
    """Postgres sorts an object's keys, by their length first."""
    return as_json(messages, lambda pairs: dict(sorted(pairs, key=lambda p: (len(p[0]), p[0]))))


def as_checkpoint(messages):
    serializer = JsonPlusSerializer()
    return serializer.loads_typed(serializer.dumps_typed(messages))


def with_metadata(messages, *kept):
    def trimmed(message):
        metadata = {key: each for key, each in message.response_metadata.items() if key in kept}
        return message.model_copy(update={"response_metadata": metadata})

    return [trimmed(message) for message in messages]


def as_text(messages):
    return [
        AIMessage(str(each.text), tool_calls=each.tool_calls) if each.type == "ai" else each
        for each in messages
    ]


STORES = [
    *(list, as_json, as_jsonb, as_checkpoint),
    with_metadata,
    lambda messages: with_metadata(messages, "model_name", "model_provider"),
    lambda messages: with_metadata(messages, "stop_reason", "finish_reason"),
    as_text,
]


async def _gathered(stream):
    return [chunk async for chunk in stream]


def _merged(chunks):
    reply = message_chunk_to_message(reduce(operator.add, chunks))
    if isinstance(reply.content, list):  # LangChain's merging leaves a "", which Claude refuses
        reply.content = [*filter(None, reply.content)]
    return reply


STYLES = {
    "invoke": lambda model, *given: model.invoke(*given),
    "ainvoke": lambda model, *given: asyncio.run(model.ainvoke(*given)),
    "stream": lambda model, *given: _merged(model.stream(*given)),
    "astream": lambda model, *given: _merged(asyncio.run(_gathered(model.astream(*given)))),
}


def call(model, tools, messages, config, style, way, cache):
    """One model call, with `cache` attached in that way, or with none."""
    if way == "middleware":
        middleware = [cache.middleware()] if cache else []
        agent = create_agent(model, tools, middleware=middleware, interrupt_after=["model"])
        state = STYLES[style.replace("stream", "invoke")](agent, {"messages": messages}, config)
        return state["messages"][-1]
    model = model.bind_tools(tools) if tools else model
    if cache and way == "handler":
        config = config | {"callbacks": [cache.handler]}
    elif cache and way == "wrap":
        model = cache.wrap(model)
    elif cache:
        cache.install()
    try:
        return STYLES[style](model, messages, config)
    finally:
        if cache:
            cache.uninstall()


class Application:
    """The habits that all of one application's conversations share."""

    def __init__(self, rng):
        self.rng = rng
        self.system = rng.choice([None, "fixed", "by user", "by user", "by user", "by turn"])
        self.opening = rng.choice(["short", "template", "template", "growing"])
        self.tools = rng.choice([[], TOOLS, TOOLS])
        self.shuffles_tools, self.has_threads = rng.random() < 0.5, rng.random() < 0.5
        self.changes_tools, self.has_examples = rng.random() < 0.15, rng.random() < 0.15
        self.store = rng.choice(STORES)
        self.stores_each_step = rng.random() < 0.5
        """Otherwise a tool loop runs in memory, and only finished turns are stored."""
        self.line_end, self.notes = rng.choice(["\n", "\n", "\r\n", "\n\n"]), DOCUMENT

    def tail(self):
        return f"{self.line_end}Número {self.rng.getrandbits(24)} 🙂"

    def question(self):
        if self.opening == "growing":
            self.notes += self.line_end + text(90, self.rng.random())
            return self.notes
        return (DOCUMENT if self.opening == "template" else "Hello.") + self.tail()

    def reply(self):
        rng = self.rng
        if not self.tools or rng.random() < 0.45:
            return Reply(text(20, rng.random()), skips_thinking=rng.random() < 0.15)
        arguments = {"query": "x", "by": {"size": 1, "at": [{"yy": 1, "x": 2}]}, "n": rng.random()}
        ids = [f"call_{rng.getrandbits(40)}" for _ in range(rng.choice([1, 1, 3]))]
        return Reply(tool_calls=[{"name": "lookup", "args": arguments, "id": id_} for id_ in ids])


class Conversation:
    """One conversation in two copies, which get their replies from different runs."""

    def __init__(self, application):
        self.application, self.rng = application, application.rng
        self.thread, self.tail = str(self.rng.random()), application.tail()
        self.tools = application.tools
        examples = [HumanMessage(text(80, "example")), AIMessage("Like this.")]
        opening = [*examples * application.has_examples, HumanMessage(application.question())]
        self.histories = [opening, list(opening)]
        self.earlier, self.lost_thinking = [], False

    def next_request(self):
        """The tools, both copies of the messages, and the configuration."""
        application, rng = self.application, self.rng
        if self.earlier and rng.random() < 0.15:  # a retry, or a branch from an earlier turn
            self.histories = rng.choice(self.earlier)
        self.earlier.append(self.histories)
        if application.system == "by turn" and rng.random() < 0.5:
            self.tail = application.tail()
        if application.changes_tools and self.tools and rng.random() < 0.3:
            self.tools = TOOLS[: rng.randint(1, 3)]
        tools = (
            rng.sample(self.tools, len(self.tools)) if application.shuffles_tools else self.tools
        )
        rules = RULES if application.system == "fixed" else RULES + self.tail
        system = [SystemMessage(rules)] if application.system else []
        config = {"configurable": {"thread_id": self.thread}} if application.has_threads else {}
        return tools, [system + history for history in self.histories], config

    def add(self, replies):
        application, calls = self.application, replies[0].tool_calls
        answers = [ToolMessage(text(60, each["id"]), tool_call_id=each["id"]) for each in calls]
        follow_up = application.question() if self.rng.random() < 0.3 else "And then?"
        store = application.store if application.stores_each_step or not calls else list
        self.histories = [
            store([*history, reply, *(answers or [HumanMessage(follow_up)])])
            for history, reply in zip(self.histories, replies, strict=True)
        ]
