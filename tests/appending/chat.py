"""A conversation with `append_only`, and readers of what it sent."""

import re

from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

from langcache import LangCache
from langcache.testing import Reply
from tests.helpers import LOOKUP, text

SONNET, OPUS = "anthropic:claude-sonnet-5-5", "anthropic:claude-opus-4-8"
RULES = text(1500, "rules") + ".\n"
BLOCK = re.compile(r"<(context-[\w-]+)>((?:none)?\s.*?)</\1>", re.S)


class Chat:
    """Each turn answers the last reply's tool call, or else asks a new question."""

    def __init__(self, fake, spec=OPUS, options=None, store=list, workers=1, **settings):
        self.fake, self.store, self.history, self.calls = fake, store, [], []
        self.model = fake.chat_model(spec, **({"max_retries": 0} | (options or {})))
        settings = {"append_only": True, "on_call": self.calls.append} | settings
        self.workers = [LangCache(clock=fake.clock, **settings) for _ in range(workers)]
        self.cache, self.seed = self.workers[0], 0

    def start_again(self):
        self.history, self.seed = [], self.seed + 1000

    def turn(self, system, tools=(), *, calls=False, size=300, **bound):
        number = len(self.history) // 2
        words = text(size, self.seed + number)
        if asked := self.history and self.history[-1].tool_calls:
            self.history.append(ToolMessage(words, tool_call_id=asked[0]["id"]))
        else:
            self.history.append(HumanMessage(words))
        reply = Reply("Noted.", [{"name": "lookup", "id": f"call_{number}"}] * calls)
        self.fake.respond = lambda request: reply
        schemas = [LOOKUP | {"name": name, "description": text(60, name)} for name in tools]
        model = self.model.bind_tools(schemas, **bound) if tools else self.model.bind(**bound)
        system = [SystemMessage(each) for each in ([system] if isinstance(system, str) else system)]
        worker = self.workers[number % len(self.workers)]
        self.history += self.store([worker.wrap(model).invoke([*system, *self.history])])
        self.fake.clock.advance(5)
        return self.fake.requests[-1]


def strings(value):
    """Every string in a body, in order."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [each for inner in value for each in strings(inner)]
    return [value] if isinstance(value, str) else []


def blocks(request):
    """The text of each appended block, in order."""
    return [found[2].strip() for each in strings(request.body) for found in BLOCK.finditer(each)]
