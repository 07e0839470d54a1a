import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel, ParrotFakeChatModel
from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.tools import tool
from langgraph.errors import GraphInterrupt
from pydantic import BaseModel

from langcache import LangCache
from langcache.errors import IncompleteStreamError
from langcache.testing import FakeProvider, Fault, Reply
from tests.fallback.routes import SPECS, call, route, trace
from tests.helpers import SYSTEM, markers

ANSWER = "One two three four five six seven eight nine ten eleven twelve. " * 3


class Weather(BaseModel):
    """The weather."""

    city: str
    degrees: int


class Broken(ParrotFakeChatModel):
    error: object

    def _generate(self, *args, **kwargs):
        raise self.error


class Runs(BaseCallbackHandler):
    def __init__(self):
        self.starts, self.tokens = 0, ""

    def on_chat_model_start(self, *args, **kwargs):
        self.starts += 1

    def on_llm_new_token(self, token, *, chunk, **kwargs):
        self.tokens += chunk.message.text


def tell_weather(request):
    if request.body.get("tools") or request.body.get("toolConfig"):
        return Reply(tool_calls=[{"name": "Weather", "args": {"city": "Oslo", "degrees": 3}}])
    return '{"city": "Oslo", "degrees": 3}'


STYLES = pytest.mark.parametrize("style", ["invoke", "ainvoke", "stream", "astream", "events"])


@STYLES
async def test_one_run_and_one_answer_each_marked_for_its_provider(fake, cache, style):
    model, runs = cache.fallback(route(fake, "claude"), route(fake, "chat")), Runs()
    fake.respond = lambda request: ANSWER
    fake.fail(Fault(529), provider="anthropic")
    reply = await call(model, style, [SYSTEM, "Hello."], {"callbacks": [runs, cache.handler]})
    assert (reply.text, runs.starts) == (ANSWER, 1)
    assert runs.tokens == (ANSWER if "stream" in style else "")
    assert reply.response_metadata["langcache_route"] == "openai:gpt-5.6-sol"
    assert reply.usage_metadata["input_tokens"] == fake.requests[1].input_tokens
    assert trace(fake) == ["anthropic!", "openai"]
    assert all(markers(request.body) for request in fake.requests) and not fake.refusals
    assert len(cache.report().calls) == 2
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


@STYLES
async def test_it_survives_having_its_callbacks_replaced(fake, cache, pair, style):
    model = pair().model_copy(update={"callbacks": []})
    await call(model, style, [SYSTEM, "Hello."])
    assert markers(fake.requests[0].body) and len(cache.report().calls) == 1


@pytest.mark.parametrize("ending", ["close", "drop", "error", "stall"])
@pytest.mark.parametrize("style", ["stream", "astream"])
async def test_a_stream_cut_before_its_first_token_is_replaced(fake, pair, style, ending):
    fake.respond = lambda request: ANSWER
    fake.fail(Fault(cut_after=2, ending=ending), provider="anthropic")
    reply = await call(pair(), style)
    assert reply.text == ANSWER
    assert reply.usage_metadata["input_tokens"] == fake.requests[1].input_tokens


@pytest.mark.parametrize("ending", ["close", "error"])
@pytest.mark.parametrize("name", SPECS)
def test_a_stream_cut_after_a_token_fails_with_nothing_glued_on(fake, cache, name, ending):
    fake.respond = lambda request: ANSWER
    fake.fail(Fault(cut_after=-5, ending=ending), times=1)
    shown = ""
    with pytest.raises(Exception):  # noqa: B017
        for chunk in cache.fallback(route(fake, name), route(fake, "vertex")).stream("Hello."):
            shown += chunk.text
    assert shown and ANSWER.startswith(shown)
    assert len(fake.requests) == 1
    assert [bool(call.error) for call in cache.report().calls] == [True]


def test_a_half_received_tool_call_never_runs(fake, cache):
    ran = []

    @tool
    def delete(path: str) -> str:
        """Delete a path."""
        ran.append(path)
        return "Deleted."

    proxied = route(fake, "claude", base_url="http://127.0.0.1:9")
    agent = create_agent(cache.fallback(proxied, route(fake, "vertex")), [delete])
    fake.script(Reply(tool_calls=[{"name": "delete", "args": {"path": "/a/long/path" * 9}}]))
    fake.fail(Fault(cut_after=-5), times=1)
    with pytest.raises(IncompleteStreamError):
        list(agent.stream({"messages": ["Tidy up."]}, stream_mode="messages"))
    assert ran == []


def test_a_route_that_streams_unseen_is_replaced_at_any_point(fake, cache):
    fake.respond = lambda request: ANSWER
    fake.fail(Fault(cut_after=-4), times=1)
    model = cache.fallback(route(fake, "claude", streaming=True), route(fake, "chat"))
    assert model.invoke("Hello.").text == ANSWER
    assert [request.provider for request in fake.requests] == ["anthropic", "openai"]


@STYLES
async def test_a_routes_own_settings_hold(fake, cache, style):
    class Limiter(BaseRateLimiter):
        count = 0

        def acquire(self, *, blocking=True):
            self.count += 1

        async def aacquire(self, *, blocking=True):
            self.count += 1

    own = {"rate_limiter": Limiter(), "disable_streaming": True, "output_version": "v1"}
    fake.script(Reply(text="Yes.", tool_calls=[{"name": "lookup", "args": {"query": "x"}}]))
    reply = await call(cache.fallback(route(fake, "chat", **own).bind(seed=7)), style)
    assert [block["type"] for block in reply.content] == ["text", "tool_call"]
    assert [made["args"] for made in reply.tool_calls] == [{"query": "x"}]
    assert (fake.requests[0].body["seed"], fake.requests[0].body["stream"]) == (7, False)
    assert own["rate_limiter"].count == 1


@pytest.mark.parametrize("name", [name for name in SPECS if name != "claude"])
async def test_structured_output_is_asked_for_and_parsed_by_each_route(fake, cache, name):
    fake.respond, expected = tell_weather, Weather(city="Oslo", degrees=3)
    fake.fail(Fault(401), provider="anthropic")
    backup = route(fake, name, "openai/gpt-5.6-sol" if name == "openrouter" else None)
    model = cache.fallback(route(fake, "claude"), backup)
    assert model.with_structured_output(Weather).invoke("Oslo?") == expected
    chunks = [chunk async for chunk in model.with_structured_output(Weather).astream("Oslo?")]
    assert chunks[-1] == expected
    both = model.with_structured_output(Weather, include_raw=True).invoke("Oslo?")
    assert (both["parsed"], both["parsing_error"], both["raw"].type) == (expected, None, "ai")


@pytest.mark.parametrize("name", ["vertex", "converse", "invoke_model", "chat", "gemini", "qwen"])
def test_an_agents_response_format_holds_on_the_backup(fake, cache, name):
    fake.respond = tell_weather
    fake.fail(Fault(529), provider="anthropic")
    model = cache.fallback(route(fake, "claude"), route(fake, name))
    state = create_agent(model, response_format=Weather).invoke(
        {"messages": ["Oslo?"]}, {"recursion_limit": 5}
    )
    assert isinstance(state["structured_response"], Weather)


@STYLES
async def test_any_chat_model_is_a_route(fake, cache, style):
    broken, backup = Broken(error=ConnectionError()), GenericFakeChatModel(messages=iter(["A b"]))
    model = cache.fallback(broken, backup)
    assert [estimate.input_cost_usd for estimate in model.estimate("Hello.")] == [None, None]
    assert (await call(model, style)).text == "A b"
    calls = [(call.model, call.error, call.cost_usd) for call in cache.report().calls]
    assert calls == [("Broken", "ConnectionError", None), ("GenericFakeChatModel", None, None)]


@pytest.mark.parametrize("error", [GraphInterrupt()])
@pytest.mark.parametrize("style", ["invoke", "ainvoke", "stream", "astream"])
async def test_what_is_no_providers_error_passes_straight_through(fake, cache, style, error):
    fake.fail(Fault(529))
    with pytest.raises(type(error)):
        await call(
            cache.fallback(route(fake, "claude"), Broken(error=error), route(fake, "chat")), style
        )
    assert trace(fake) == ["anthropic!"]


async def test_cancellation_ends_a_wait():
    fake = FakeProvider()
    model = LangCache().fallback(route(fake, "claude"), route(fake, "vertex"))
    fake.fail(Fault(429, retry_after=5))
    task = asyncio.create_task(model.ainvoke("Hello."))
    while len(fake.requests) < 2:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(fake.requests) == 2


def test_routes_can_be_named_by_strings(fake, cache, monkeypatch):
    with fake.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "fake-key")
        model = cache.fallback("anthropic:claude-sonnet-5-5", "anthropic:claude-haiku-4-5")
        fake.fail(Fault(529), times=1)
        model.invoke("Hello.")
    assert [request.model for request in fake.requests] == ["claude-sonnet-5-5", "claude-haiku-4-5"]
    assert model.profile["max_input_tokens"] == 1_000_000


def test_a_model_named_in_the_call_is_only_for_the_primary(fake, cache):
    model = cache.fallback(Broken(error=ConnectionError()), route(fake, "chat"))
    model.invoke("Hello.", model="claude-haiku-4-5")
    assert [request.model for request in fake.requests] == ["gpt-5.6-sol"]


def test_giving_up_streaming_covers_a_cut_at_any_point(fake, pair):
    model = pair()
    model.disable_streaming = True
    fake.respond = lambda request: ANSWER
    fake.fail(Fault(cut_after=-4), times=1)
    steps = create_agent(model).stream({"messages": ["Hello."]}, stream_mode="messages")
    assert [message.text for message, _ in steps] == [ANSWER]


@pytest.mark.parametrize("responses", [False, True])
def test_a_call_can_turn_off_its_primarys_streaming(responses, fake, cache):
    primary = fake.chat_model("openai:gpt-5.2", streaming=True, use_responses_api=responses)
    model = cache.fallback(primary, fake.chat_model("anthropic:claude-sonnet-5"))
    model.invoke("Hello", stream=False)
    assert [bool(request.body.get("stream")) for request in fake.requests] == [False]
