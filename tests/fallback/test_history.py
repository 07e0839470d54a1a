import copy
from itertools import permutations

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langcache import LangCache
from langcache.testing import FakeProvider, Fault, Reply
from tests.fallback.routes import SPECS, route
from tests.helpers import LOOKUP, SYSTEM


@pytest.fixture(scope="module")
def world():
    fake = FakeProvider()
    return fake, {name: route(fake, name) for name in SPECS}


def step(fake, model, history, streamed=False):
    calls = [{"name": "lookup", "args": {"query": f"{len(history)}.{n}"}} for n in range(2)]
    fake.script(Reply(thinking=f"Thought {len(history)}.", text="Looking.", tool_calls=calls))
    before = copy.deepcopy(history)
    first, *rest = model.stream(history) if streamed else [model.invoke(history)]
    assert history == before
    history.append(reply := sum(rest, first))
    history += [ToolMessage("Found.", tool_call_id=call["id"]) for call in reply.tool_calls]
    return reply.response_metadata["langcache_route"]


@pytest.mark.parametrize(("first", "second"), list(permutations(SPECS, 2)))
def test_a_tool_loop_with_reasoning_moves_between_every_pair(world, first, second):
    fake, models = world
    fake.recover()
    fake.requests.clear()
    cache = LangCache(clock=fake.clock)
    model = cache.fallback(models[first], models[second], max_wait=0, max_stay=0)
    bound, history = model.bind_tools([LOOKUP]), [SYSTEM, HumanMessage(f"{first} to {second}")]
    served = [step(fake, bound, history), step(fake, bound, history, streamed=True)]
    for streamed in False, True:
        fake.fail(Fault(529), times=1)
        served.append(step(fake, bound, history, streamed))
        assert b"Thought 2." not in fake.requests[-1].raw
    served.append(step(fake, bound, history))
    assert served == [model.routes[n] for n in (0, 0, 1, 1, 0)]
    assert not fake.refusals and len(fake.requests) == len(cache.report().calls) == 7
    assert b"Thought 8." not in fake.requests[-1].raw
    assert fake.requests[-1].raw.count(b"Found.") == 8
    if first in ("claude", "converse", "invoke_model", "vertex", "responses", "gemini"):
        assert b"Thought 2." in fake.requests[-1].raw


@pytest.mark.parametrize("name", ["chat", "responses", "converse", "vertex"])
def test_tool_call_ids_are_mapped_the_same_way_each_time(fake, cache, name):
    history = [SYSTEM, HumanMessage("Go.")]
    for call_id in "x" * 90, "a b/c", "call_0", "call_0":
        history += [
            AIMessage("", tool_calls=[{"name": "lookup", "args": {}, "id": call_id}]),
            ToolMessage("Found.", tool_call_id=call_id),
        ]
    fake.fail(Fault(401), provider="google_genai")
    model = cache.fallback(route(fake, "gemini"), route(fake, name)).bind_tools([LOOKUP])
    model.invoke(history)
    model.invoke(history)
    assert not fake.refusals and history[2].tool_calls[0]["id"] == "x" * 90
    assert fake.requests[-1].raw.count(b'"call_0"') == 2
    assert fake.requests[-1].read_tokens == fake.requests[-1].input_tokens


@pytest.mark.parametrize("name", ["claude", "converse", "invoke_model"])
def test_budgeted_thinking_is_off_for_a_turn_that_began_elsewhere(fake, cache, name):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 2000}}
    field = {"converse": "additional_model_request_fields", "invoke_model": "model_kwargs"}
    options = {field[name]: thinking} if name in field else thinking
    sonnet = "claude-sonnet-4-5" if name == "claude" else "us.anthropic.claude-sonnet-4-5"
    backup = route(fake, name, model=sonnet, max_tokens=4000, **options)
    model = cache.fallback(route(fake, "responses"), backup, max_wait=0).bind_tools([LOOKUP])
    history = [SYSTEM, HumanMessage("Go.")]
    step(fake, model, history)
    fake.fail(Fault(401), provider="openai")
    history += [model.invoke(history), HumanMessage("Go on.")]
    model.invoke(history)
    assert [b"budget_tokens" in request.raw for request in fake.requests[-2:]] == [False, True]
    assert not fake.refusals


def test_a_thread_from_before_the_fallback_keeps_its_reasoning(fake, cache):
    claude, history = route(fake, "claude"), [SYSTEM, HumanMessage("Go.")]
    fake.script(Reply(thinking="Mine.", text="Yes."), Reply(thinking="Theirs.", text="No."))
    history += [claude.invoke(history), HumanMessage("And?")]
    history += [route(fake, "gemini").invoke(history), HumanMessage("So?")]
    cache.fallback(claude, route(fake, "vertex")).invoke(history)
    assert b"Mine." in fake.requests[-1].raw and b"Theirs." not in fake.requests[-1].raw


@pytest.mark.parametrize("mode", ["optimize", "observe", "off"])
def test_deepseek_takes_over_a_tool_loop_in_every_mode(fake, mode):
    routes = route(fake, "claude", max_retries=0), route(fake, "deepseek")
    model = LangCache(mode=mode, clock=fake.clock).fallback(*routes).bind_tools([LOOKUP])
    step(fake, model, history := [SYSTEM, HumanMessage("Go.")])
    fake.fail(Fault(401), provider="anthropic")
    assert step(fake, model, history).startswith("deepseek")
    assert "reasoning_content" in fake.requests[-1].body["messages"][2]


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_common_arguments_reach_every_backup(fake, cache, name, limit):
    model = cache.fallback(
        route(fake, "claude", "claude-opus-5-5"), route(fake, name, max_tokens=99)
    )
    fake.fail(Fault(401), model="claude-opus-5-5")

    model.bind_tools([LOOKUP], parallel_tool_calls=False).invoke("Hello.", **{limit: 4321})

    assert fake.requests[-1].status == 200
    assert b"4321" in fake.requests[-1].raw


def test_tokens_are_counted_as_the_primary_counts_them(fake, cache):
    primary = GenericFakeChatModel(messages=iter([]), custom_get_token_ids=lambda text: [1, 2])
    model = cache.fallback(primary, route(fake, "claude"))

    assert model.get_token_ids("Hello.") == [1, 2]
    assert model.get_num_tokens("Hello.") == 2
    assert model.get_num_tokens_from_messages([HumanMessage("Hello.")] * 3) == 6
