"""Errors that no list foresaw, inputs that a route cannot take, credentials and stalls."""

import asyncio

import anthropic
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import HumanMessage

from langcache import Compaction, LangCache
from langcache.fallback.router import Router
from langcache.hooks import guard
from langcache.testing import FakeProvider, Fault
from langcache.testing.clients import http_library
from langcache.warn_once import WarnOnce
from tests.fallback.routes import Chat, route, trace
from tests.fallback.test_model import STYLES, Broken, Weather, call, tell_weather
from tests.helpers import LOOKUP, text

IMAGE = HumanMessage([{"type": "image", "base64": "bGVhZg==", "mime_type": "image/png"}])
FILE = HumanMessage([{"type": "file", "base64": "bGVhZg==", "mime_type": "application/pdf"}])


def test_an_unknown_error_neither_rests_a_route_nor_moves_a_conversation(fake, cache, pair, caplog):
    chat = Chat(fake, pair())
    chat.turn()
    fake.fail(Fault(451, message="A secret."), times=7, provider="anthropic")
    assert [chat.turn() for _ in range(7)] == [["anthropic!", "vertex"]] * 7
    assert chat.turn() == ["anthropic"]
    assert sum(call.error is not None for call in cache.report().calls) == 7
    assert caplog.text.count("did not answer a request") == 1 and "secret" not in caplog.text


def test_when_all_refuse_the_primarys_own_error_is_raised(fake, cache):
    fake.fail(Fault(400))
    with pytest.raises(anthropic.BadRequestError) as raised:
        cache.fallback(route(fake, "claude"), route(fake, "chat")).invoke("Hello.")
    assert trace(fake)[-1] == "openai!" and "openai:" in raised.value.__notes__[0]


def test_a_prompt_that_only_one_provider_refuses_is_not_malformed(fake, cache):
    cache.fallback(route(fake, "claude"), route(fake, "chat")).invoke([("system", "Tell a joke.")])
    assert trace(fake) == ["anthropic!", "openai"]


def test_an_error_in_a_routes_own_code_is_unknown_too(fake, cache):
    assert cache.fallback(Broken(error=KeyError("choices")), route(fake, "chat")).invoke("Hi.").text


def test_a_backup_that_cannot_bind_tools_is_passed_over(fake, cache):
    fake.fail(Fault(529), provider="anthropic")
    model = cache.fallback(route(fake, "claude"), Broken(error=None), route(fake, "chat"))
    model.bind_tools([LOOKUP]).invoke("Hello.")
    assert trace(fake) == ["anthropic!", "openai"]


@pytest.mark.parametrize(("kind", "then"), [("denied", ["vertex"]), ("nonsense", ["anthropic"])])
def test_a_users_classifier(fake, pair, caplog, kind, then):
    model = pair(classify=lambda error: kind if "suspended" in str(error) else None)
    fake.fail(Fault(451, message="Account suspended."), times=1)
    model.invoke("One.")
    model.invoke("Two.")
    assert trace(fake) == ["anthropic!", "vertex", *then]
    assert ("classify raised" in caplog.text) == (kind == "nonsense")


@pytest.mark.parametrize(
    ("lacks", "prompt"), [("image_inputs", IMAGE), ("pdf_inputs", FILE), ("tool_calling", "Hi.")]
)
def test_a_route_that_cannot_take_the_input_is_tried_only_when_no_other_is_left(
    fake, cache, lacks, prompt
):
    unable = route(fake, "chat", profile={lacks: False})
    model = cache.fallback(route(fake, "claude"), unable, route(fake, "vertex"))
    fake.fail(Fault(451), provider="anthropic")
    model.bind_tools([LOOKUP]).invoke([prompt])
    fake.fail(Fault(451), provider="vertex")
    model.bind_tools([LOOKUP]).invoke([prompt])
    assert trace(fake) == ["anthropic!", "vertex", "anthropic!", "vertex!", "openai"]


def test_a_primary_without_images_is_skipped_only_for_them(fake, cache):
    model = cache.fallback(route(fake, "deepseek", "deepseek-v4-pro"), route(fake, "claude"))
    model.invoke([IMAGE])
    model.invoke("Hello.")
    assert trace(fake) == ["anthropic", "deepseek"]
    assert cache.report().calls[0].reason.endswith("does not take images")


def test_a_forced_tool_that_the_primary_refuses_is_not_dropped_in_silence(fake, cache):
    fake.respond = lambda request: tell_weather(request) if "tool_choice" in request.body else "Hm."
    model = cache.fallback(route(fake, "claude"), route(fake, "chat"))
    agent = create_agent(model, response_format=ToolStrategy(Weather))
    assert agent.invoke({"messages": ["Oslo?"]})["structured_response"].city == "Oslo"
    assert trace(fake)[-2:] == ["anthropic!", "openai"]


@pytest.mark.parametrize(
    "credential",
    [
        lambda key: {"api_key": key},
        lambda key: {"auth_token": key},
        lambda key: {"api_key": "shared", "default_headers": {"Authorization": key}},
    ],
)
def test_health_follows_the_credential_of_a_given_client(fake, cache, credential):
    def customer(key):
        http = http_library("anthropic").Client(transport=fake.transport)
        client = anthropic.Anthropic(**credential(key), http_client=http, timeout=None)
        primary = ChatAnthropic(model="claude-sonnet-5-5", client=client)
        return cache.fallback(primary, route(fake, "chat"))

    fake.fail(Fault(401), times=1)
    for key in "revoked", "good", "revoked":
        customer(key).invoke("Hello.")
    assert trace(fake) == ["anthropic!", "openai", "anthropic", "openai"]


@pytest.mark.parametrize("name", ["converse", "chat", "gemini", "openrouter"])
def test_health_follows_the_client_that_another_class_was_given(fake, cache, name):
    field = "aws_secret_access_key" if name == "converse" else "api_key"
    first, second = (route(fake, name, **{field: key}) for key in ("revoked", "good"))
    clients = {n: v for n, v in vars(second).items() if "client" in n}
    fake.fail(Fault(401), times=1)
    for primary in first, first.model_copy(update=clients):
        cache.fallback(primary, route(fake, "vertex")).invoke("Hello.")
    assert [request.provider == "vertex" for request in fake.requests] == [False, True, False]


async def begun_apart(fake, model, calls, seconds):
    async def one(n):
        await fake.clock.asleep(n * seconds)
        await model.ainvoke(f"Question {n}")

    await asyncio.gather(*map(one, range(calls)))


async def test_calls_learn_from_those_that_are_stalled(fake, pair):
    fake.fail(Fault(stall=True), provider="anthropic")
    await begun_apart(fake, pair(), 6, 30)
    assert (trace(fake).count("anthropic!"), trace(fake).count("vertex")) == (3, 6)


async def test_a_route_that_is_known_to_be_slow_is_not_taken_for_stalled():
    fake = FakeProvider(generation_time=300)
    model = LangCache(clock=fake.clock).fallback(route(fake, "claude"), route(fake, "chat"))
    await model.ainvoke("Go.")
    await begun_apart(fake, model, 6, 60)
    assert trace(fake) == ["anthropic"] * 7


def test_the_response_cache_keeps_selected_routes_apart(fake, pair):
    model = pair(select=lambda messages, metadata: metadata.get("route"))
    model.cache = InMemoryCache()
    for position in 0, 1, 0, 1:
        model.invoke("Hello.", {"metadata": {"route": position}})
    assert trace(fake) == ["anthropic", "vertex"]


def test_an_estimate_is_of_the_compacted_history(fake, cache, pair):
    model = cache.wrap(pair(), compact=Compaction(trigger=10_000, keep=2000))
    history = []
    for turn in range(9):
        history.append(HumanMessage(text(1500, turn)))
        sent, (estimate, _) = len(fake.requests), model.estimate(history)
        assert len(fake.requests) == sent
        history.append(model.invoke(history))
    assert estimate.tokens == pytest.approx(fake.requests[-1].input_tokens, rel=0.05)
    assert estimate.tokens < 10_000


async def test_middleware_keeps_the_agents_own_model_and_its_callbacks(fake, cache):
    usage = UsageMetadataCallbackHandler()
    middleware = cache.middleware(fallback=[route(fake, "chat")])
    agent = create_agent(route(fake, "claude", callbacks=[usage]), middleware=[middleware])
    await agent.ainvoke({"messages": ["One."]})
    fake.fail(Fault(529), provider="anthropic")
    await agent.ainvoke({"messages": ["Two."]})
    assert trace(fake) == ["anthropic", "anthropic!", "openai"]
    assert len(usage.usage_metadata) == 2 and len(cache.report().calls) == 3
    with pytest.raises(TypeError, match="fallback must be a list"):
        cache.middleware(fallback="openai:gpt-5.6-sol")


def test_a_fallback_can_be_a_route(fake, cache, pair):
    fake.fail(Fault(401), times=2)
    assert cache.fallback(pair(), route(fake, "chat")).bind_tools([LOOKUP]).invoke("Hello.")
    assert trace(fake) == ["anthropic!", "vertex!", "openai"]


def test_a_prewarm_never_reaches_a_route_that_would_take_it_for_a_question(fake, cache):
    fake.fail(Fault(401), times=1)
    model = cache.fallback(route(fake, "claude"), Broken(error=None), route(fake, "vertex"))
    assert cache.prewarm(model, [("system", text(3000))]).provider == "vertex"
    assert len(cache.report().calls) == 2


@STYLES
async def test_after_a_fault_of_ours_it_falls_back_as_langchain_does(
    fake, pair, monkeypatch, style
):
    monkeypatch.setattr(Router, "selector", None)
    monkeypatch.setattr(guard, "_faults", WarnOnce())
    fake.fail(Fault(401), provider="anthropic")
    assert (await call(pair().bind_tools([LOOKUP]), style)).type in ("ai", "AIMessageChunk")
    assert trace(fake) == ["anthropic!", "vertex"]
