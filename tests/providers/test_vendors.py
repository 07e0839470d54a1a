"""What is particular to one provider."""

import json
from datetime import UTC, datetime

import pytest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_openai import AzureChatOpenAI

from langcache import LangCache
from langcache.planning.usage import Usage
from langcache.providers.prices import Prices
from langcache.testing import FakeProvider, Fault
from tests.helpers import LOOKUP, SYSTEM, converse, markers, openai_http, text, tool_round
from tests.providers.routes import CHAT, DASHSCOPE, OPENROUTER, ROUTES

OPENING = [SYSTEM, HumanMessage("Begin.")]
PNG = {"type": "image", "base64": "iVBORw0KGgo=", "mime_type": "image/png"}
CSV = {"type": "file", "base64": "YSxi", "mime_type": "text/csv", "name": "table"}


def loop(model, steps):
    history = list(OPENING)
    for number in range(steps):
        model.bind_tools([LOOKUP]).invoke(history)
        history += tool_round(number)


@pytest.mark.parametrize(
    ("day", "hour", "price"), [(8, 2, 0.3), (8, 5, 0.15), (9, 2, 0.15), (10, 7, 0.15)]
)
def test_deepseeks_peak_hours_are_on_weekdays_only(day, hour, price):
    at = datetime(2027, 1, day, hour, tzinfo=UTC).timestamp()  # the 8th is a Friday
    assert Prices().rates("deepseek", "deepseek-v4-flash", 1, at).input == pytest.approx(
        price / 1e6
    )


@pytest.mark.parametrize("name", ["deepseek", "gemini"])
@pytest.mark.parametrize("marker", [{"cache_control": {}}, {"extras": {"cache_control": {}}}])
def test_a_marked_tool_result_reaches_the_model_as_plain_text(name, marker, fake, cache):
    model, (call, result) = ROUTES[name].model(fake), tool_round(0)
    block = {"type": "text", "text": result.content, **marker}
    cache.wrap(model).invoke([*OPENING, call, ToolMessage([block], tool_call_id="call_0_0")])
    model.invoke([*OPENING, call, result])
    assert fake.requests[0].body == fake.requests[1].body


def test_deepseek_can_take_over_a_tool_loop_while_thinking(fake, cache):
    claude = fake.chat_model("anthropic:claude-sonnet-5-5")
    fake.fail(Fault(401), provider="anthropic")
    cache.fallback(claude, fake.chat_model("deepseek:deepseek-v4-flash")).invoke(
        [*OPENING, *tool_round(0)]
    )
    assert fake.requests[-1].body["messages"][2]["reasoning_content"] == " "


def test_qwens_markers_roll_along_tool_results_and_beat_its_implicit_cache(fake, cache):
    implicit = FakeProvider()
    for provider, wrap in (implicit, lambda model: model), (fake, cache.wrap):
        for _ in range(4):
            loop(wrap(provider.chat_model("qwen:qwen3-max")), 20)
            provider.clock.advance(600)
    assert markers([request.body for request in fake.requests[:20]]) == {}, "it starts as stock"
    last = fake.requests[-1].body["messages"][-1]
    assert (last["role"], last["content"][0]["cache_control"]) == ("tool", {"type": "ephemeral"})
    assert fake.input_units < 0.85 * implicit.input_units


def test_qwen_gets_no_marker_where_its_implicit_cache_is_cheaper(fake, cache, warnings):
    implicit = FakeProvider()
    for provider, wrap in (implicit, lambda model: model), (fake, cache.wrap):
        model = wrap(provider.chat_model("qwen:qwen3-max"))
        for number in range(150):  # conversations of two turns that share nothing
            converse(model, 2, [HumanMessage(text(2000, number))], tokens=20)
            provider.clock.advance(600)
    assert markers([request.body for request in fake.requests[-20:]]) == {}
    assert fake.input_units < 1.01 * implicit.input_units
    assert warnings() == []


def test_qwen_4_reads_at_one_price_so_only_a_longer_life_takes_a_marker(fake, cache):
    loop(cache.wrap(fake.chat_model("qwen:qwen4-max")), 3)
    assert markers([request.body for request in fake.requests]) == {}
    with LangCache(clock=fake.clock, ttl="1h") as hourly:
        hourly.wrap(fake.chat_model("qwen:qwen4-max")).invoke(OPENING)
    assert fake.requests[-1].long_write_tokens > 2900
    assert hourly.report().cost_usd == pytest.approx(fake.requests[-1].cost_usd)


def test_newer_qwens_get_one_marker_a_message_and_one_for_all_system_messages(fake, cache):
    blocks = [{"type": "text", "text": text(1500, n)} for n in range(3)]
    model = fake.chat_model("openai:qwen3.5-plus", base_url=DASHSCOPE)
    for turns in 12, 12, 1:  # markers are sent once they are seen to pay
        fake.clock.advance(600)
        converse(cache.wrap(model), turns, [SYSTEM, SystemMessage(blocks), HumanMessage(blocks)])
    sent = set(markers(fake.requests[-1].body))
    assert (
        {"messages.1.content.2"}
        <= sent
        <= {
            "messages.1.content.2",
            "messages.2.content.2",
            "messages.3.content.0",
        }
    )


def test_qwens_prices_are_unknown_unless_sourced_or_given():
    usage, mine = Usage(1000, 0, read=1000), Prices({"qwen3-max": {"input": 1, "output": 5}})
    assert Prices().bill("qwen", "qwen3-max", usage, 0, None).total is None
    assert Prices().bill("qwen@elsewhere", "qwen4-max", usage, 0, None).total is None
    assert mine.bill("qwen", "qwen3-max", usage, 0, None).total == pytest.approx(100e-6)
    usage.tier = {"cache": "implicit"}
    assert mine.bill("qwen", "qwen3-max", usage, 0, None).total == pytest.approx(200e-6)


@pytest.mark.parametrize("spec", ["openrouter", "openai"])
def test_openrouters_session_outlives_a_rewritten_history(spec, fake, cache):
    options = {"base_url": OPENROUTER} if spec == "openai" else {}
    model = cache.wrap(fake.chat_model(f"{spec}:anthropic/claude-sonnet-5.5", **options))
    history = converse(model, 3)
    model.invoke([SYSTEM, HumanMessage("A summary."), *history[-3:-1]])
    assert len({request.body["session_id"] for request in fake.requests}) == 1
    assert fake.requests[-1].read_tokens >= 2900


@pytest.mark.parametrize("spec", ["openrouter", "openai"])
def test_a_callers_own_session_is_kept(spec, fake, cache):
    options = {"base_url": OPENROUTER, "default_headers": {"X-Session-Id": "theirs"}}
    cache.wrap(fake.chat_model(f"{spec}:anthropic/claude-sonnet-5.5", **options)).invoke(OPENING)
    assert fake.requests[0].body["session_id"] == "theirs"


def test_an_azure_deployment_gets_its_models_rules_and_prices_once_it_has_answered(fake, cache):
    def serve(request):
        """The fake takes a deployment for the model that it is named for."""
        body = json.loads(request.content) | {"model": "gpt-5.6-sol"}
        return fake.transport.handle_request(openai_http.Request("POST", request.url, json=body))

    model = AzureChatOpenAI(
        azure_deployment="production",
        azure_endpoint="https://fake.openai.azure.com",
        api_key="key",
        api_version="2025-04-01-preview",
        http_client=openai_http.Client(transport=openai_http.MockTransport(serve)),
    )
    converse(cache.wrap(model), 3)
    assert [bool(markers(request.body)) for request in fake.requests] == [False, True, True]
    assert {call.model for call in cache.report().calls} == {"gpt-5.6-sol"}
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)
    assert [call.miss for call in cache.report().calls[1:]] == [None, None]


def test_nova_gets_no_point_on_tools_or_tool_turns(fake, cache):
    loop(cache.wrap(fake.chat_model("bedrock_converse:us.amazon.nova-pro-v1:0")), 3)
    body = fake.requests[-1].body
    assert "cachePoint" not in json.dumps([body["toolConfig"], body["messages"][1:]])
    assert fake.requests[-1].read_tokens >= 2900
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


def test_no_point_follows_a_document_that_converse_refuses_it_after(fake, cache):
    model = cache.wrap(ROUTES["converse"].model(fake))
    for last in PNG, CSV:
        model.invoke([SYSTEM, HumanMessage([{"type": "text", "text": "See this."}, last])])
    ends = [next(iter(r.body["messages"][0]["content"][-1])) for r in fake.requests]
    assert (ends, fake.refusals) == (["cachePoint", "document"], [])


def test_an_older_claude_on_bedrock_is_not_asked_for_an_hour(fake):
    with LangCache(clock=fake.clock, ttl="1h") as cache:
        model = fake.chat_model("bedrock_converse:us.anthropic.claude-sonnet-4-20250514-v1:0")
        cache.wrap(model).invoke(OPENING, cache_control={"type": "ephemeral", "ttl": "1h"})
    [sent] = fake.requests
    assert (sent.write_tokens > 2900, sent.long_write_tokens) == (True, 0)


def test_chat_completions_gets_no_option_that_only_responses_takes(fake, cache):
    options = {"ttl": "12h", "comparison_response_id": "resp_1", "mode": "explicit"}
    model = cache.wrap(fake.chat_model("openai:gpt-5.6-sol", **CHAT))
    model.invoke(OPENING, prompt_cache_options=options)
    assert [r.body["prompt_cache_options"] for r in fake.requests] == [{"mode": "explicit"}]


def test_a_callers_retention_is_not_joined_by_options(fake, cache):
    model = cache.wrap(fake.chat_model("openai:gpt-5.6-sol", **CHAT))
    for number in range(12):
        model.invoke([SYSTEM, HumanMessage(text(2000, number))], prompt_cache_retention="24h")
    assert not [r for r in fake.requests if "prompt_cache_options" in r.body or r.error]


@pytest.mark.parametrize(
    "usage",
    [
        Usage(100, 5, read=400, written=400),
        Usage(-5, -5, read=-5, written=-5),
        Usage(100, 0, read=0, written=100, written_by_ttl={300: 900, 3600: -900}),
        Usage(100, 5, read=100, charged_usd=-1.0, extras={"input_audio_tokens": 900}),
    ],
)
def test_impossible_counts_never_cost_less_than_nothing(usage):
    assert min(Prices().bill("anthropic", "claude-sonnet-5-5", usage, 1.8e9, 3600)[:4]) >= 0
