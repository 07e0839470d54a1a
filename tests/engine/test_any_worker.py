"""Whatever stock answers is answered by every worker, in any mode, with or without langcache.

`SEEDS=0:200 pytest tests/engine/test_any_worker.py` tries more applications.
"""

import copy
import json
import os
import random

import pytest

from langcache import LangCache
from langcache.testing import FakeProvider
from tests.engine.applications import STYLES, Application, Conversation, call
from tests.helpers import MARKERS
from tests.providers.routes import ROUTES

CALLS = 14
FEWER_CALLS = {"bedrock-as-converse": 2, "openrouter-gpt": 4, "openrouter-gemini": 4}
"""These are slow: the first builds a boto client for each call."""
MODES = ["optimize"] * 6 + ["observe", "off"]
WAYS = ["handler", "wrap", "install"] * 4 + ["middleware"]
CONTROLS = {*MARKERS, "cachePoint", "prompt_cache_key", "prompt_cache_options", "diagnostics"}
CONTROLS |= {"session_id", "stream_options", "prompt_cache_retention"}
THINKING = {"reasoningContent", "reasoning_details", "reasoning", "thoughtSignature"}


def seeds(name):
    if wanted := os.environ.get("SEEDS"):
        return range(*map(int, wanted.split(":")))
    return range(20 if name == "anthropic" else 1)


def as_read(value, key=None):
    """A body without cache controls or thinking, its texts joined and its tools sorted."""
    if isinstance(value, dict):
        if value.get("type") in ("thinking", "reasoning"):
            return None
        kept = {k: as_read(v, k) for k, v in value.items() if k not in CONTROLS | THINKING}
        is_text = "text" in kept and kept.keys() <= {"type", "text"}
        return kept["text"] if is_text else kept
    if not isinstance(value, list):
        return json.loads(value) if key == "arguments" and isinstance(value, str) else value
    joined = []
    for item in filter(None, map(as_read, value)):
        follows_text = isinstance(item, str) and joined and isinstance(joined[-1], str)
        joined.append(joined.pop() + item if follows_text else item)
    if key in ("tools", "functionDeclarations"):
        joined.sort(key=lambda tool: json.dumps(tool, sort_keys=True))
    return joined[0] if len(joined) == 1 and isinstance(joined[0], str) else joined


def without_drop_option(body):
    """A worker that has been refused sends it wherever it cannot rule out another refusal."""
    thinking = body.get("thinking") or {}
    if "block_binding" not in thinking:
        return body
    rest = {name: value for name, value in thinking.items() if name != "block_binding"}
    body = {name: value for name, value in body.items() if name != "thinking"}
    return body if rest == {"type": "adaptive"} else body | {"thinking": rest}


class Deployment:
    """Workers that share nothing, restart, and change their mode."""

    def __init__(self, rng, clock):
        self.rng, self.clock = rng, clock
        self.appends, self.secret = rng.random() < 0.35, rng.choice([None, "a shared secret"])
        self.workers = [self.start() for _ in range(rng.choice([1, 2, 3]))]

    def start(self):
        appends = self.appends and self.rng.random() < 0.8
        return LangCache(clock=self.clock, append_only=appends, secret=self.secret)

    def pick(self):
        """`None` stands for a worker without langcache, which the defaults must allow."""
        if not self.appends and self.rng.random() < 0.25:
            return None
        index = self.rng.randrange(len(self.workers))
        if self.rng.random() < 0.08:
            self.workers[index].close()
            self.workers[index] = self.start()
        self.workers[index].mode = self.rng.choice(MODES)
        return self.workers[index]


def outcome(fake, reply, *arguments):
    """The model's reply, or the error for a request that it refused."""
    fake.respond = lambda request: reply
    try:
        return call(*arguments)
    except Exception as error:
        if not fake.requests[-1].refused:
            raise
        return error


def run(seed, models, reference, fake, calls=CALLS):
    rng = random.Random(seed)
    application, deployment = Application(rng), Deployment(rng, fake.clock)
    conversations = []
    for step in range(calls):
        if len(conversations) < 2 or rng.random() < 0.25:
            conversations = [*conversations[-2:], Conversation(application)]
        conversation = conversations[-1] if rng.random() < 0.6 else rng.choice(conversations)
        tools, (theirs, ours), config = conversation.next_request()
        reply, cache = application.reply(), deployment.pick()
        how = config, rng.choice([*STYLES]), rng.choice(WAYS)
        where = f"seed {seed}, step {step}, {cache and cache.mode}, {how}"
        before = copy.deepcopy((tools, [each.model_dump(exclude={"id"}) for each in ours]))

        count = len(fake.requests)
        wanted = outcome(reference, reply, models[0], tools, theirs, *how, None)
        got = outcome(fake, reply, models[1], tools, ours, *how, cache)

        assert (tools, [each.model_dump(exclude={"id"}) for each in ours]) == before, where
        if isinstance(wanted, Exception):
            assert not (isinstance(got, Exception) and cache and cache.mode == "optimize"), where
            conversations.remove(conversation)
            continue
        assert not isinstance(got, Exception), f"{where}: {got} {getattr(got, '__notes__', '')}"
        sent, plain = fake.requests[-1], reference.requests[-1]
        assert sorted(sent.tools) == sorted(plain.tools), where
        if not deployment.appends:
            assert len(fake.requests) == count + 1, where
            assert as_read(without_drop_option(sent.body)) == as_read(plain.body), where
            withheld = (
                cache and cache.report().calls[-1:] and cache.report().calls[-1].dropped_thinking
            )
            conversation.lost_thinking |= bool(withheld)
            assert conversation.lost_thinking or sent.thinking == plain.thinking, where
        elif application.system not in (None, "fixed"):
            assert conversation.tail.strip() in str(sent.body), where
        conversation.add([wanted, got])
        fake.clock.advance(rng.choice([1, 1, 20, 400]))
    for worker in deployment.workers:
        worker.close()


@pytest.mark.parametrize("name", ROUTES)
def test_what_is_accepted_without_langcache_is_accepted_with_it(name):
    calls = FEWER_CALLS.get(name, CALLS)
    fakes = FakeProvider(), FakeProvider()
    models = [ROUTES[name].model(fake) for fake in fakes]
    for seed in seeds(name):
        run(f"{name} {seed}", models, *fakes, calls)
