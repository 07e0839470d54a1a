"""Stored reasoning that the provider refuses is left out, and the call is answered."""

import copy

import pytest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

from benchmarks import apps, recordings
from langcache import LangCache
from langcache.testing import Assumptions, FakeProvider, Fault, Reply, assert_prefix_stable
from tests import needs
from tests.engine.applications import RULES, STYLES, TOOLS
from tests.providers.routes import ROUTES

SONNET = "anthropic:claude-sonnet-5-5"
MORE = HumanMessage("And then?")
THREAD = {"metadata": {"thread_id": "1"}}


def chat(model, prompts, style="invoke", history=None):
    history = [] if history is None else history
    for prompt in prompts:
        history.append(HumanMessage(f"Question {len(history)}?"))
        history.append(STYLES[style](model, [SystemMessage(prompt), *history], THREAD))
    return history


def statuses(fake):
    return [request.status for request in fake.requests]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("route", ["anthropic", "converse", "invoke-model", "vertex"])
def test_an_edited_past_costs_one_refusal_and_one_warning(route, style, fake, cache, warnings):
    model = cache.wrap(ROUTES[route].model(fake))
    chat(model, ["It is Monday.", "It is Tuesday.", "It is Tuesday.", "It is Friday."], style)
    assert statuses(fake) == [200, 400, 200, 200, 200]
    assert [len(request.thinking) for request in fake.requests[2:]] == [0, 1, 0]
    assert b"drop_block" not in fake.requests[0].raw
    answered = [call for call in cache.report().calls if not call.error]
    assert [call.dropped_thinking for call in answered] == [0, 1, 1, 3]
    assert [bool(call.repaired) for call in answered] == [False, True, True, True]
    (warning,) = (each for each in warnings() if "refused stored reasoning" in each)
    assert "the application has changed" in warning
    assert "system_changed at system[0]" in warning


def test_the_assertions_catch_an_edit_that_was_repaired_without_a_refusal(fake, cache, claude):
    chat(claude, ["It is Monday.", "It is Tuesday."])
    other = {"metadata": {"thread_id": "2"}}
    history = [HumanMessage("Hello.")]
    history += [claude.invoke([SystemMessage("It is noon."), *history], other), MORE]
    claude.invoke([SystemMessage("It is night."), *history], other)
    assert statuses(fake)[-2:] == [200, 200]
    with pytest.raises(AssertionError, match=r"at system\[0\]"):
        assert_prefix_stable(cache.report(thread="2"))


@pytest.mark.parametrize("options", [{"repair": False}, {"mode": "observe"}])
def test_without_repairs_the_error_names_the_edit(options, fake):
    model = LangCache(clock=fake.clock, **options).wrap(fake.chat_model(SONNET))
    with pytest.raises(Exception, match="bound to a different conversation") as raised:
        chat(model, [f"{RULES}\nUser: Cy", f"{RULES}\nUser: Di"])
    assert f"system_changed at system[0], character {len(RULES) + 7:,}" in raised.value.__notes__[0]


def test_an_account_that_accepts_an_edit_keeps_its_thinking():
    fake = FakeProvider(assume=Assumptions(enforces_bound_thinking=False))
    chat(LangCache(clock=fake.clock).wrap(fake.chat_model(SONNET)), ["One.", "Two.", "Three."])
    assert len(fake.requests[-1].thinking) == 2


@pytest.mark.parametrize("why", ["setting", "gateway"])
def test_without_the_drop_option_the_refused_thinking_stays_out(why, fake, cache):
    setting = {"thinking": {"type": "between_tools"}} if why == "setting" else {}
    fake.respond = lambda request: Reply("Yes.", thinking=f"Thought {len(fake.requests)}.")
    fake.fail(Fault(refuses="block_binding"))
    model = cache.wrap(fake.chat_model(SONNET, max_retries=0, **setting))
    history = chat(model, ["One.", "Two."])
    before = len(fake.requests)
    chat(model, ["Two.", "Two."], history=history)
    assert statuses(fake)[before:] == [200, 200]
    assert len(fake.requests[-1].thinking) == 2
    chat(model, [f"Version {number}." for number in range(6)], history=history)
    assert statuses(fake)[-5:] == [200] * 5


@pytest.mark.parametrize("signature", ["", "abc"])
@pytest.mark.parametrize("spec", [SONNET, "anthropic:claude-opus-4-8"])
def test_a_damaged_signature_loses_no_later_thinking(spec, signature, fake, cache, warnings):
    model = cache.wrap(fake.chat_model(spec, thinking={"type": "adaptive"}))
    history = chat(model, [RULES] * 3)
    history[1].content[0]["signature"] = signature
    stored = copy.deepcopy(history)
    chat(model, [RULES] * 2, history=history)
    assert statuses(fake)[3:] == [400, 200, 200]
    assert [len(request.thinking) for request in fake.requests[4:]] == [2, 3]
    assert history[:6] == stored
    (warning,) = (each for each in warnings() if "refused stored reasoning" in each)
    assert "damaged" in warning
    assert "application has changed" not in warning


def test_a_tool_turn_whose_thinking_is_damaged_goes_on_without_its_budget(fake, cache):
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 4000}
    model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-4-6", **budget)).bind_tools(TOOLS)
    fake.script(Reply(tool_calls=[{"name": "lookup", "id": "c1"}]))
    history = [MORE, model.invoke([MORE]), ToolMessage("4", tool_call_id="c1")]
    history[1].content[0]["signature"] = "abc"
    history += [model.invoke(history), MORE]
    model.invoke(history)
    assert statuses(fake) == [200, 400, 200, 200]
    assert ["thinking" in request.body for request in fake.requests[2:]] == [False, True]


def test_openais_refused_reasoning_item_is_left_out(fake, cache):
    model = fake.chat_model("openai:gpt-5.6-sol", use_responses_api=True, max_retries=0)
    fake.script(Reply("Yes.", thinking="Hm."))
    reply = model.invoke([MORE])
    reply.content = [block for block in reply.content if block["type"] == "reasoning"]
    with pytest.raises(Exception, match="reasoning"):
        model.invoke([MORE, reply, MORE])
    cache.wrap(model).invoke([MORE, reply, MORE])
    assert cache.report().calls[-1].dropped_thinking == 1


def test_a_healthy_primary_keeps_a_thread_that_needs_a_repair(fake, cache):
    routes = [fake.chat_model(spec, max_retries=0) for spec in (SONNET, "openai:gpt-5.6-sol")]
    chat(cache.fallback(*routes), ["One.", "Two.", "Three."])
    assert {request.provider for request in fake.requests} == {"anthropic"}


@pytest.mark.parametrize("name", ["apps/swarm_research", "apps/react_agent"])
def test_a_recorded_application_finishes_on_four_workers(name):
    path = needs.shared(f"data/{name}{recordings.SUFFIX}")
    result = apps.run(path, apps.CLAUDE, "langcache", 4, thinking=True)
    assert result.totals.failed == 0
    assert result.totals.refusals <= len(result.fake.requests) / 10
