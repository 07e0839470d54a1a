"""Each function of ours on a call's path raises in turn, and the caller must not notice."""

import asyncio
import logging
import re
import sys
import threading
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage, SystemMessage

import langcache
from langcache import Compaction, LangCache
from langcache.testing import FakeProvider, Fault
from tests.helpers import text
from tests.providers.routes import ROUTES

ROOT = f"{Path(langcache.__file__).parent}/"
OUTERMOST = re.compile(
    r"hooks/(guard|scopes)\.py .*\.guarded$|LangCacheMiddleware\.a?wrap_|_Collector\."
    r"|FallbackModel\.(bind|_a?generate_with_cache)$|<module>|^testing/"
    r"|Timer\.fire$|IO\.wait\.<locals>\.end$|siblings\.<locals>\.write$"  # threads and timers
    r"| target_for$"  # without it, a fallback model has no request of the caller's to send
)
"""Other libraries call these, so nothing of ours could catch what they raise."""
ANSWER = "The whole of the right answer."
PROMPT = [SystemMessage(text(2400, "system")), HumanMessage("Hi")]
BY_STYLE = ("hooks/", "engine/stages", "engine/sender")
"""Only these files depend on how the model is called. Decisions and records do not."""
OPTIONS = {"keep_alive": True, "gemini_cache_objects": True}


class InjectedError(Exception):
    pass


@contextmanager
def tracing(see):
    """Show `see` each start of a function of ours. If it raises, so does that function."""

    def trace(frame, event, argument):
        code = frame.f_code
        if (
            code.co_filename.startswith(ROOT) and not code.co_code[frame.f_lasti + 1] & 3
        ):  # RESUME 0
            name = f"{code.co_filename.removeprefix(ROOT)} {code.co_qualname}"
            if not OUTERMOST.search(name) and see(name, code):
                sys.setprofile(trace_again)  # Python drops a trace function that raises
                raise InjectedError(name)

    def trace_again(*_):
        sys.setprofile(None), sys.settrace(trace)

    before = sys.gettrace()
    threading.settrace(trace), sys.settrace(trace)
    try:
        yield
    finally:
        sys.setprofile(None), sys.settrace(before), threading.settrace(before)


async def joined(chunks):
    return "".join([chunk.text async for chunk in chunks])


STYLES = {
    "invoke": lambda model, prompt: model.invoke(prompt).text,
    "stream": lambda model, prompt: "".join(chunk.text for chunk in model.stream(prompt)),
    "ainvoke": lambda model, prompt: asyncio.run(model.ainvoke(prompt)).text,
    "astream": lambda model, prompt: asyncio.run(joined(model.astream(prompt))),
}


def answered(fake):
    return sum(request.status == 200 for request in fake.requests)


def attempt(fake, prepare, style, see, answers=1, **options):
    """Make one call under `tracing`. `prepare` takes a cache and a style, and returns the call."""
    fake.respond = lambda request: ANSWER
    with LangCache(clock=fake.clock, **options) as cache:
        fake.recover(), fake.evict()
        call = prepare(cache, style)
        fake.requests.clear()
        with tracing(see):
            given = call()
        writers = cache._engine.fan_out.writers.values()
        assert given == ANSWER
        assert answered(fake) <= answers, "paid twice"
        assert all(writer.readable.done() for writer in writers), "others would wait"


def path_of(fake, prepare, style, **options):
    """The names of the functions that a call runs, by their code and the answers before them."""
    found = {}

    def note(name, code):
        found[code, answered(fake)] = name

    attempt(fake, prepare, style, lambda *_: False, **options)  # the first call imports and patches
    attempt(fake, prepare, style, note, **options)
    assert len(found) > 100
    return found


def plain_call(model, cache, style):
    wrapped = cache.wrap(model)
    return lambda: STYLES[style](wrapped, PROMPT)


@lru_cache
def plain_path(style):
    """What `test_on_each_sdk` covers on its first route."""
    fake = FakeProvider()
    return path_of(fake, partial(plain_call, ROUTES["anthropic"].model(fake)), style, **OPTIONS)


def fail_in_turn(fake, style, prepare, *, is_plain=False, only="", **options):
    """Fail each function on a call's path, before or after an answer, unless another test does.

    That is the plain call's test in this style, or this same test with `invoke`.
    """
    path, escaped = path_of(fake, prepare, style, **options), []
    covered = set() if is_plain else set(plain_path(style))
    if style != "invoke" and not only:
        invoked = path_of(fake, prepare, "invoke", **options)
        covered |= {key for key, name in invoked.items() if not name.startswith(BY_STYLE)}
    for (target, after), name in path.items():
        if (target, after) in covered or name.endswith(("comp>", "expr>")):
            continue

        def fails(_, code, target=target, after=after):
            return code is target and answered(fake) >= after

        try:
            if re.search(only, name):
                attempt(fake, prepare, style, fails, **options)
        except Exception as error:
            escaped.append(f"{name}, after {after} answers: {error!r:.80}")
    assert not escaped, "\n".join(escaped)


@pytest.fixture(autouse=True)
def no_hidden_fault():
    logging.disable(logging.WARNING)  # these are the faults that the usual check would report
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "route",
    [
        *("anthropic", "openai-chat", "openai-responses", "converse", "invoke-model"),
        *("gemini", "openrouter-claude"),
    ],
)
def test_on_each_sdk(route, style, fake):
    prepare = partial(plain_call, ROUTES[route].model(fake))
    fail_in_turn(fake, style, prepare, is_plain=route == "anthropic", **OPTIONS)


@pytest.mark.parametrize("style", STYLES)
def test_in_a_later_turn_that_is_compacted(style, fake):
    model = ROUTES["anthropic"].model(fake)

    def prepare(cache, style):
        wrapped = cache.wrap(model, compact=Compaction(trigger=3000, keep=100))
        history = [PROMPT[0], HumanMessage(text(400))]
        history += wrapped.invoke(history), HumanMessage(text(600)), ("ai", "Yes."), "Go on."
        return lambda: STYLES[style](wrapped, history)

    fail_in_turn(fake, style, prepare, answers=2, keep_alive=True)  # the summary is one


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("outage", [False, True])
def test_in_a_fallback(outage, style, fake):
    models = [ROUTES[name].model(fake) for name in ("anthropic", "openai-chat")]

    def prepare(cache, style):
        if outage:
            fake.fail(Fault(status=529), provider="anthropic")
        routed = cache.fallback(*models)
        return lambda: STYLES[style](routed, PROMPT)

    fail_in_turn(fake, style, prepare)


@pytest.mark.parametrize("style", STYLES)
def test_in_a_wrapped_function(style, fake):
    model = ROUTES["anthropic"].model(fake)

    def stream():
        yield from model.stream(PROMPT)

    async def ainvoke():
        return await model.ainvoke(PROMPT)

    async def astream():
        async for chunk in model.astream(PROMPT):
            yield chunk

    nodes = {
        "invoke": (lambda: model.invoke(PROMPT), lambda reply: reply.text),
        "stream": (stream, lambda chunks: "".join(chunk.text for chunk in chunks)),
        "ainvoke": (ainvoke, lambda reply: asyncio.run(reply).text),
        "astream": (astream, lambda chunks: asyncio.run(joined(chunks))),
    }

    def prepare(cache, style):
        node, use = nodes[style]
        wrapped = cache.wrap(node)
        return lambda: use(wrapped())

    fail_in_turn(fake, style, prepare)


@pytest.mark.parametrize("style", ["invoke", "ainvoke"])
def test_in_middleware(style, fake):
    model, backup = (ROUTES[name].model(fake) for name in ("anthropic", "openai-chat"))

    def prepare(cache, style):
        agent = create_agent(model, middleware=[cache.middleware(fallback=[backup])])
        run = agent.invoke if style == "invoke" else lambda state: asyncio.run(agent.ainvoke(state))
        return lambda: run({"messages": PROMPT})["messages"][-1].text

    fail_in_turn(fake, style, prepare)


def test_in_a_fan_out():
    fake = FakeProvider(latency=0.5)
    model = ROUTES["anthropic"].model(fake)

    def prepare(cache, style):
        wrapped = cache.wrap(model)
        return lambda: asyncio.run(wrapped.abatch([PROMPT, [PROMPT[0], "Hello"]]))[1].text

    only = r"fan_out|waiting|io\.py|clock|warm|resend|ping"
    fail_in_turn(fake, "ainvoke", prepare, answers=3, only=only)  # the warming request is one
