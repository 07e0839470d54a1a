"""Checks a route against its real provider, for a few cents.

    LANGCACHE_LIVE=anthropic:claude-haiku-4-5 pytest tests/live -s --force-enable-socket

The model is named as for `init_chat_model`, and its key must be in the environment.
LANGCACHE_LIVE_SLOW=1 adds the probes that wait for minutes. Without LANGCACHE_LIVE, the same
checks run against the fake provider only.
"""

import os
import uuid
from functools import partial

import pytest
from langchain.chat_models import init_chat_model
from langchain_core.messages import HumanMessage, SystemMessage

from langcache import LangCache
from langcache.clock import SystemClock
from langcache.testing import FakeProvider
from tests.helpers import text

KEYS = {
    "anthropic": "ANTHROPIC_API_KEY",
    "anthropic_bedrock": "AWS_ACCESS_KEY_ID",
    "azure_openai": "AZURE_OPENAI_API_KEY",
    "bedrock": "AWS_ACCESS_KEY_ID",
    "bedrock_converse": "AWS_ACCESS_KEY_ID",
    "deepseek": "DEEPSEEK_API_KEY",
    "google_genai": "GOOGLE_API_KEY",
    "openai": "OPENAI_API_KEY",
    "openrouter": "OPENROUTER_API_KEY",
    "qwen": "DASHSCOPE_API_KEY",
}
PREFIX_TOKENS = 8000
PAST_FIVE_MINUTES, SETTLE_S = 400, 5


def real_model(spec):
    if spec.startswith("qwen:"):
        from langchain_qwq import ChatQwen

        return ChatQwen(model=spec.partition(":")[2], max_tokens=256)
    return init_chat_model(spec, max_tokens=256)


@pytest.fixture(params=["fake", "real"])
def route(request):
    """The model's name, a way to make it, and a clock."""
    if request.param == "fake":
        fake, spec = FakeProvider(), "anthropic:claude-haiku-4-5"
        return spec, partial(fake.chat_model, spec), fake.clock
    if not (spec := os.environ.get("LANGCACHE_LIVE")):
        pytest.skip("set LANGCACHE_LIVE=provider:model to spend a few cents on it")
    if (key := KEYS.get(spec.partition(":")[0])) is None:
        pytest.fail(f"LANGCACHE_LIVE must begin with one of {', '.join(KEYS)}, and a colon.")
    if not os.environ.get(key):
        pytest.skip(f"needs {key}")
    return spec, partial(real_model, spec), SystemClock()


def fresh(tokens=PREFIX_TOKENS):
    return f"Ignore this filler, {uuid.uuid4()}.\n{text(tokens)}"


def test_later_turns_read_the_earlier_ones(route):
    _, make, clock = route
    with LangCache(clock=clock) as cache:
        model, history = cache.wrap(make()), [SystemMessage(fresh())]
        for turn in range(4):
            history.append(HumanMessage("Reply with one word."))
            first, *rest = model.stream(history) if turn % 2 else [model.invoke(history)]
            history.append(sum(rest, first))
            clock.sleep(SETTLE_S)
    report = cache.report()
    print(report)
    assert [call.error for call in report.calls] == [None] * 4
    assert max(call.read_tokens / call.input_tokens for call in report.calls[1:]) > 0.5


def test_prewarming_is_accepted(route):
    _, make, clock = route
    with LangCache(clock=clock) as cache:
        model, system = make(), SystemMessage(fresh())
        warmed = cache.prewarm(model, [system])
        clock.sleep(SETTLE_S)
        cache.wrap(model).invoke([system, HumanMessage("Reply with one word.")])
    print(f"After prewarming, {cache.report().calls[-1].read_tokens} tokens were read.")
    assert warmed and not warmed.error and warmed.output_tokens <= 32


@pytest.mark.parametrize(
    ("question", "first", "second"),
    [
        ("Does a 1h marker extend a live 5m entry?", "5m", "1h"),
        ("Does a 1h entry outlive a read through a 5m marker?", "1h", "5m"),
    ],
)
def test_what_claudes_documentation_leaves_open(route, question, first, second):
    """langcache plans as if each answer were no, so either answer is safe."""
    spec, make, clock = route
    if not spec.startswith(("anthropic:", "anthropic_bedrock:")):
        pytest.skip("it asks about Claude's own format")
    if isinstance(clock, SystemClock) and not os.environ.get("LANGCACHE_LIVE_SLOW"):
        pytest.skip("set LANGCACHE_LIVE_SLOW=1 to wait for seven minutes")
    words = fresh()
    with LangCache(mode="observe", clock=clock) as cache:
        model = cache.wrap(make())
        for ttl, pause in (first, SETTLE_S), (second, PAST_FIVE_MINUTES), (second, 0):
            marker = {"type": "ephemeral", "ttl": ttl}
            blocks = [{"type": "text", "text": words, "cache_control": marker}]
            model.invoke([SystemMessage(blocks), HumanMessage("Reply with one word.")])
            clock.sleep(pause)
    written, reread, late = cache.report().calls
    assert reread.read_tokens == written.write_tokens > 0, "the probe needs a hit to begin with"
    print(question, "Yes." if late.read_tokens else "No.")
