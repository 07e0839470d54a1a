"""What every dialect must do, through its real client."""

import asyncio
import copy
import json

import pytest
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from msgspec.structs import replace

from langcache import LangCache
from langcache.providers.copies import copy_of
from langcache.testing import Fault, Reply
from tests.helpers import LOOKUP, converse, text, tool_round

SYSTEM = SystemMessage(text(6000, "system"))
OPENING = [SYSTEM, HumanMessage("Begin.")]
OTHER_TOOL = LOOKUP | {"name": "other"}


def limited(cache, model, **limits):
    """The model behind a stage that sets the SDK's limits, as a fallback does."""

    class Limits:
        async def send(self, call, next):
            return await next.send(replace(call, context=replace(call.context, **limits)))

    return copy_of(model, callbacks=[cache.handler.with_stages(Limits())])


async def drain(stream):
    return [chunk async for chunk in stream]


STYLES = {
    "invoke": lambda model, messages: model.invoke(messages),
    "stream": lambda model, messages: list(model.stream(messages)),
    "ainvoke": lambda model, messages: asyncio.run(model.ainvoke(messages)),
    "astream": lambda model, messages: asyncio.run(drain(model.astream(messages))),
}


def assert_ledger_matches(cache, fake, route):
    calls = cache.report().calls
    assert len(calls) == len(fake.requests)
    for call, sent in zip(calls, fake.requests, strict=True):
        counts = call.input_tokens, call.read_tokens, call.write_tokens or 0, call.output_tokens
        assert counts == (
            sent.input_tokens,
            sent.read_tokens,
            sent.write_tokens,
            sent.output_tokens,
        )
        assert (call.provider, call.assumed, call.error) == (route.provider, route.assumed, None)
        assert call.cost_usd == (pytest.approx(sent.cost_usd) if route.priced else None)


def test_a_tool_loop_reads_its_past_and_is_billed_exactly(route, fake, cache, warnings):
    model, history = cache.wrap(route.model(fake).bind_tools([LOOKUP])), list(OPENING)
    for number, call in enumerate([*STYLES.values()] * 2):
        fake.script(Reply(tool_calls=[{"name": "lookup", "args": {"query": "x"}}]))
        call(model, history)
        history += tool_round(number, calls=2)
        fake.clock.advance(5)

    assert_ledger_matches(cache, fake, route)
    for before, sent in zip(fake.requests, fake.requests[1:], strict=False):
        assert sent.read_tokens >= before.input_tokens - route.slack
    assert {call.tool for call in cache.report().calls} == {"lookup"}
    assert [call.miss for call in cache.report().calls[1:]] == [None] * 7
    assert warnings() == []


def test_conversations_share_their_system_prompt(route, fake, cache):
    model = cache.wrap(route.model(fake))
    for number in range(4):
        model.invoke([SYSTEM, HumanMessage(text(200, number))])
    assert fake.requests[-1].read_tokens >= 5900 - route.slack


def test_shuffled_tools_are_put_back_in_order(route, fake, cache):
    bare = route.model(fake)
    fake.script(Reply(tool_calls=[{"name": "lookup", "args": {"query": "x"}}]))
    thread = {"configurable": {"thread_id": "1"}}
    reply = cache.wrap(bare.bind_tools([LOOKUP, OTHER_TOOL])).invoke(OPENING, thread)
    result = ToolMessage("Found.", tool_call_id=reply.tool_calls[0]["id"])
    cache.wrap(bare.bind_tools([OTHER_TOOL, LOOKUP])).invoke([*OPENING, reply, result], thread)
    sent = fake.requests[-1].raw.decode()
    assert sent.index('"other"') > sent.index('"lookup"', sent.index('"tools"'))
    assert fake.requests[-1].read_tokens >= 5900 - route.slack


def test_a_changed_system_prompt_is_named(route, fake, cache):
    model, thread = cache.wrap(route.model(fake).bind_tools([LOOKUP])), {"thread_id": "1"}
    model.invoke(OPENING, {"configurable": thread})
    changed = SystemMessage("Now different. " + SYSTEM.content)
    model.invoke([changed, OPENING[1], *tool_round(0)], {"configurable": thread})
    assert cache.report().calls[-1].miss.cause == "system_changed"


def test_observing_sends_what_langchain_would(route, fake):
    bare = route.model(fake).bind_tools([LOOKUP])
    history = [*OPENING, *tool_round(0)]
    bare.invoke(history)
    with LangCache(mode="observe", clock=fake.clock) as cache:
        cache.wrap(bare).invoke(history)
    assert fake.requests[1].raw == fake.requests[0].raw
    assert cache.report().calls[0].input_tokens == fake.requests[1].input_tokens


def test_a_call_without_the_handler_is_untouched(route, fake, cache):
    bare, history = route.model(fake), copy.deepcopy(OPENING)
    bare.invoke(history)
    cache.wrap(bare).invoke(history)
    bare.invoke(history)
    assert fake.requests[2].raw == fake.requests[0].raw
    assert (len(cache.report().calls), history) == (1, OPENING)


def test_prewarming_is_read_by_the_first_call(route, fake, cache):
    model = route.model(fake).bind_tools([LOOKUP])
    warmed = cache.prewarm(model, [SYSTEM])
    cache.wrap(model).invoke(OPENING)
    assert (warmed.kind, warmed.error) == ("prewarm", None)
    assert fake.requests[0].output_tokens <= 32
    if route.provider != "deepseek":  # it stores a shared prefix only once it has seen it twice
        assert fake.requests[1].read_tokens >= 5900 - route.slack


@pytest.mark.parametrize("style", ["invoke", "astream"])
def test_pings_keep_a_promised_entry_alive(route, fake, style):
    if not route.marks:
        pytest.skip("its cache promises no lifetime")
    prices = {} if route.priced else {route.spec.partition(":")[2]: {"input": 1, "output": 4}}
    with LangCache(clock=fake.clock, keep_alive=True, ttl="5m", prices=prices) as cache:
        model = cache.wrap(route.model(fake).bind_tools([LOOKUP]))
        history, pause = (
            [SystemMessage(text(20_000)), OPENING[1]],
            2000 if "gpt" in route.spec else 400,
        )
        for number in range(12):
            STYLES[style](model, history)
            history += tool_round(number, tokens=50)
            fake.clock.advance(pause)
    calls = cache.report().calls
    pings = [call for call in calls if call.kind == "ping"]
    assert pings and all(ping.read_tokens > 19_000 for ping in pings)
    assert [call for call in calls if call.kind == "call"][-1].read_tokens > 19_000
    assert fake.refusals == []


@pytest.mark.parametrize("style", STYLES)
def test_an_error_is_the_one_langchain_raises_and_is_not_retried(route, fake, cache, style):
    fake.fail(Fault(401), times=1)  # a 400 might be our doing, and is sent again unchanged
    with pytest.raises(Exception) as bare:
        STYLES[style](route.model(fake), OPENING)
    fake.fail(Fault(401), times=1)
    with pytest.raises(Exception) as ours:
        STYLES[style](cache.wrap(route.model(fake)), OPENING)
    assert (ours.typename, str(ours.value)) == (bare.typename, str(bare.value))

    fake.fail(Fault(503))
    with pytest.raises(Exception, match=r"."):
        STYLES[style](limited(cache, route.model(fake, max_retries=3), max_retries=0), OPENING)
    assert len(fake.requests) == 3
    assert [(bool(c.error), c.cost_usd) for c in cache.report().calls] == [(True, 0.0)] * 2


def test_a_stall_ends_at_the_timeout_asked_for(route, fake, cache):
    fake.fail(Fault(stall=True))
    began = fake.clock.now()
    with pytest.raises(Exception, match=r"."):
        limited(cache, route.model(fake), max_retries=0, timeout=7).invoke(OPENING)
    assert fake.clock.now() - began == 7
    assert cache.report().calls[0].cost_usd is None


@pytest.mark.parametrize("ending", ["close", "error"])
def test_a_stream_that_ends_early_is_a_failed_attempt(route, fake, cache, ending):
    fake.script(text(200))
    fake.fail(Fault(cut_after=3, ending=ending))
    try:
        list(cache.wrap(route.model(fake)).stream(OPENING))
    except Exception as error:  # some classes notice, and some do not
        print(error)
    [call] = cache.report().calls
    assert call.error


def test_a_refused_marker_is_left_out_from_then_on(route, fake, cache, warnings):
    if not route.marks:
        pytest.skip("it is sent no marker")
    model = cache.wrap(route.model(fake))
    for _ in range(2 * (route.provider == "qwen")):  # it gets markers once they are seen to pay
        converse(model, 12, [SYSTEM])
        fake.clock.advance(600)
    converse(model, 1, [SYSTEM])
    sent = json.dumps(fake.requests[-1].body)
    [name] = [n for n in ("cache_control", "prompt_cache_breakpoint", "cachePoint") if n in sent]
    fake.fail(Fault(refuses=name))
    for _ in range(2):
        converse(model, 1, [SYSTEM])
    assert [request.status for request in fake.requests[-4:]] == [200, 400, 200, 200]
    assert any(name in warning for warning in warnings())
