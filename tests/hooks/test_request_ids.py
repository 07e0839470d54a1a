"""Each attempt's record has the id that its provider gave it in a header."""

import asyncio
from dataclasses import replace

import pytest

from langcache import LangCache
from langcache.planning.rules import HOUR
from langcache.testing import FakeProvider, Fault, Reply
from tests.engine.test_budgets import STYLES
from tests.helpers import LOOKUP, SYSTEM, text
from tests.providers.routes import ROUTES

HEADERS = {
    "anthropic": ["request-id"],
    "vertex": ["request-id"],
    "openai-chat": ["x-request-id"],
    "openai-responses": ["x-request-id"],
    "azure-chat": ["apim-request-id", "x-request-id"],
    "converse": ["x-amzn-RequestId"],
    "invoke-model": ["x-amzn-RequestId"],
    "anthropic-bedrock": ["x-amzn-RequestId"],
}


@pytest.fixture
def ids(route, monkeypatch):
    """Has the fake provider send the route's headers. Gives the ids of its first requests."""
    handle = FakeProvider.handle

    def with_ids(self, *request):
        delivery = handle(self, *request)
        others = {k: v for k, v in delivery.headers.items() if "request" not in k}
        ids = {name: f"{name} {len(self.requests)}" for name in HEADERS.get(route, ())}
        return replace(delivery, headers=others | ids)

    monkeypatch.setattr(FakeProvider, "handle", with_ids)
    return lambda count: [f"{HEADERS[route][0]} {n + 1}" for n in range(count)]


async def ask(model, style):
    sent = STYLES[style](model, "Hi", None)
    return await sent if asyncio.iscoroutine(sent) else sent


def recorded(cache):
    return [record.request_id for record in cache.report().calls]


@pytest.mark.parametrize("style", ["invoke", "ainvoke", "stream", "astream"])
@pytest.mark.parametrize("route", HEADERS)
async def test_answered_retried_and_failed_attempts_have_theirs(
    route, style, ids, cache, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    fake = FakeProvider()
    model = cache.wrap(ROUTES[route].model(fake, max_retries=1))
    fake.fail(Fault(500, retry_after=0.001), times=1)
    await ask(model, style)
    fake.fail(Fault(401), times=1)
    with pytest.raises(Exception, match="Invalid API key"):
        await ask(model, style)
    assert recorded(cache) == ids(3)


@pytest.mark.parametrize("route", ["gemini", "openrouter-claude", "deepseek", "qwen"])
async def test_without_such_a_header_the_id_is_that_of_the_answer(route, ids, cache):
    model = cache.wrap(ROUTES[route].model(FakeProvider()))
    for style in "invoke", "ainvoke", "stream", "astream":
        await ask(model, style)
    assert len({*recorded(cache)} - {None}) == 4


@pytest.mark.parametrize(
    "route", ["anthropic", "openai-responses", "converse", "openrouter-claude"]
)
def test_prewarms_and_pings_have_theirs(route, ids):
    fake = FakeProvider()
    fake.respond = lambda request: Reply(tool_calls=[{"name": "lookup", "args": {}}])
    cache, model = LangCache(keep_alive=True, clock=fake.clock), ROUTES[route].model(fake)
    cache.prewarm(model, [SYSTEM])
    cache.wrap(model).bind_tools([LOOKUP]).invoke([SYSTEM, text(20_000)])
    fake.clock.advance(HOUR)
    assert {call.kind for call in cache.report().calls} == {"prewarm", "call", "ping"}
    assert all(recorded(cache))
    assert route not in HEADERS or recorded(cache) == ids(len(fake.requests))
