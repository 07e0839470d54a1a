import asyncio
import logging

import anthropic
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from langcache import LangCache
from langcache.errors import AllRoutesFailedError
from langcache.fallback.options import Options
from langcache.testing import FakeProvider, Fault
from tests.fallback.routes import ORPHAN, Chat, route, trace
from tests.helpers import LOOKUP, text

CLAUDE, VERTEX = "anthropic:claude-sonnet-5-5", "anthropic:claude-sonnet-5-5#2"


def on_backup(fake, model, outage=420, **options):
    chat = Chat(fake, model, **options)
    chat.turn()
    fake.fail(Fault(529), seconds=outage, provider="anthropic")
    assert chat.turn()[-1] == "vertex"
    return chat


def test_a_warm_conversation_waits_out_a_blip(fake, cache, pair):
    chat = Chat(fake, pair())
    chat.turn()
    fake.fail(Fault(529), seconds=3, provider="anthropic")
    assert chat.turn(after=0) == ["anthropic!"] * 3 + ["anthropic"]
    assert fake.requests[-1].read_tokens > 100_000
    calls = cache.report().calls[1:]
    assert [call.waited_s for call in calls] == [0, 0.5, 1, 2]
    assert calls[-1].reason.startswith("waited") and calls[-1].switched_from is None


def test_a_cold_conversation_switches_at_once(fake, cache, pair):
    fake.fail(Fault(529), provider="anthropic")
    began = fake.clock.now()
    assert Chat(fake, pair()).turn(after=0) == ["anthropic!", "vertex"]
    assert fake.clock.now() == began
    failed, answered = cache.report().calls
    assert (failed.error, failed.cost_usd) == ("OverloadedError", 0)
    assert answered.switched_from == CLAUDE


@pytest.mark.parametrize(
    ("tokens", "options", "least", "most"),
    [
        (1000, {}, 0, 0),
        (20_000, {}, 2, 8),
        (100_000, {}, 10, 10),
        (100_000, {"max_wait": 2}, 1.5, 2),
        (100_000, {"max_retries": 1}, 0.5, 0.5),
        (100_000, {"usd_per_second": 1}, 0, 0),
    ],
)
def test_the_wait_is_what_the_miss_justifies(fake, pair, tokens, options, least, most):
    chat = Chat(fake, pair(**options), tokens)
    chat.turn()
    fake.fail(Fault(529), provider="anthropic")
    began = fake.clock.now()
    assert chat.turn(after=0)[-1] == "vertex"
    assert least <= fake.clock.now() - began <= most


@pytest.mark.parametrize(("asked", "then", "waited"), [(4, "anthropic", 4), (30, "vertex", 0)])
def test_retry_after_is_honoured(fake, pair, asked, then, waited):
    chat = Chat(fake, pair())
    chat.turn()
    fake.fail(Fault(429, retry_after=asked), times=1)
    assert chat.turn(after=0) == ["anthropic!", then]
    assert fake.requests[-1].at - fake.requests[-2].at == waited


@pytest.mark.parametrize("config", [None, {"configurable": {"thread_id": "t"}}])
def test_a_conversation_stays_where_it_is_warm_until_max_stay(fake, cache, pair, config):
    chat = on_backup(fake, pair(max_stay=900), config=config)
    turns = [chat.turn()[-1] for _ in range(16)]
    assert turns == ["vertex"] * 14 + ["anthropic"] * 2
    returned = cache.report().calls[-2]
    assert (returned.switched_from, returned.reason) == (VERTEX, "returned: max_stay has passed")


@pytest.mark.parametrize(
    ("primary", "backup", "returns"),
    [
        ("anthropic:claude-sonnet-5-5", "vertex:claude-sonnet-5-5", False),
        ("anthropic:claude-sonnet-5-5", "openrouter:anthropic/claude-sonnet-5.5", False),
        ("anthropic:claude-haiku-4-5-20251001", "vertex:claude-haiku-4-5@20251001", False),
        (
            "anthropic:claude-haiku-4-5-20251001",
            "bedrock_converse:global.anthropic.claude-haiku-4-5-20251001-v1:0",
            False,
        ),
        ("anthropic:claude-sonnet-5-5", "bedrock_converse:us.anthropic.claude-sonnet-5-5", False),
        ("anthropic:claude-sonnet-5-5", "vertex:claude-sonnet-5", True),
        ("anthropic:claude-sonnet-5-5", "vertex:claude-haiku-4-5", True),
        ("anthropic:claude-unpriced", "vertex:claude-unpriced", True),
    ],
)
def test_unless_max_stay_is_set_only_the_same_model_is_kept(fake, cache, primary, backup, returns):
    model = cache.fallback(fake.chat_model(primary), fake.chat_model(backup))
    chat = Chat(fake, model, tokens=20_000)
    chat.turn()
    fake.fail(Fault(529), seconds=420, provider="anthropic")
    at_home = [chat.turn(after=250)[-1] == "anthropic" for _ in range(11)]
    assert at_home == [False] * 8 + [returns] * 3


def test_it_returns_while_the_old_entry_is_alive(fake, pair):
    chat = on_backup(fake, pair(), outage=100)
    assert chat.turn() == ["anthropic"]
    assert fake.requests[-1].read_tokens > 100_000


def test_it_returns_once_the_backups_entry_has_lapsed(fake, pair):
    chat = on_backup(fake, pair())
    assert chat.turn(after=3700) == ["anthropic"]


@pytest.mark.parametrize("config", [None, {"configurable": {"thread_id": "t"}}])
def test_it_returns_after_a_compaction(fake, cache, pair, config):
    chat = on_backup(fake, pair(), config=config)
    assert [chat.turn(after=200)[-1] for _ in range(3)] == ["vertex"] * 3
    chat.history[1:-4] = [HumanMessage("A summary.")]
    assert chat.turn() == ["anthropic"]
    assert cache.report().calls[-1].reason == "returned: the history was compacted"


def test_a_conversation_is_known_by_value_and_others_start_at_the_primary(fake, pair):
    chat = on_backup(fake, pair() | (lambda reply: AIMessage(reply.text)))
    chat.turn(after=250)
    chat.turn(after=250)
    chat.model = pair()
    assert chat.turn() == ["vertex"]
    assert Chat(fake, pair()).turn() == ["anthropic"]


@pytest.mark.older_account
def test_a_trailing_note_does_not_hide_the_conversation(fake, pair):
    model = (lambda h: [*h, HumanMessage(f"It is {fake.clock.now()}.")]) | pair()
    chat = on_backup(fake, model)
    assert [chat.turn(after=200)[-1] for _ in range(4)] == ["vertex"] * 4


async def test_a_failing_route_rests_and_one_call_probes_it():
    fake = FakeProvider(latency=0.2)
    model = LangCache(clock=fake.clock).fallback(route(fake, "claude"), route(fake, "vertex"))
    fake.fail(Fault(529), provider="anthropic")
    for n in range(6):
        await model.ainvoke(f"Question {n}")
    assert trace(fake).count("anthropic!") == 3
    fake.clock.advance(10)
    await asyncio.gather(*(model.ainvoke(f"Burst {n}") for n in range(10)))
    assert trace(fake).count("anthropic!") == 4
    fake.recover()
    fake.clock.advance(60)
    await model.abatch(["One"])
    await model.abatch(["Two", "Three"])
    assert trace(fake)[-3:] == ["anthropic"] * 3


def test_a_warm_conversation_does_not_leave_for_a_rest_that_others_caused(fake, pair):
    chat = Chat(fake, model := pair())
    chat.turn()
    fake.fail(Fault(529), seconds=1, provider="anthropic")
    for n in range(3):
        model.invoke(f"Question {n}")
    assert chat.turn(after=2) == ["anthropic"]


def test_a_new_conversation_waits_for_a_warm_shared_prefix(fake, pair):
    model, contract = pair(), SystemMessage(text(100_000))
    model.invoke([contract, "One?"])
    model.invoke([contract, "Two?"])
    fake.fail(Fault(529), seconds=2, provider="anthropic")
    for n in range(3):
        model.invoke(f"Question {n}")
    model.invoke([contract, "Three?"])
    assert (fake.requests[-1].provider, fake.requests[-1].read_tokens) == ("anthropic", 100_000)


def test_one_stall_does_not_drive_other_conversations_off(fake, pair):
    chat = Chat(fake, model := pair(answer_timeout=30))
    chat.turn()
    fake.fail(Fault(stall=True), times=1)
    model.invoke("Hello.")
    assert chat.turn(after=1) == ["anthropic"]


def test_pings_keep_a_conversation_on_its_backup(fake):
    with LangCache(clock=fake.clock, keep_alive=True, ttl="5m") as cache:
        model = cache.fallback(route(fake, "claude"), route(fake, "vertex"))
        fake.fail(Fault(529), seconds=30, provider="anthropic")
        chat = Chat(fake, model)
        for _ in range(3):
            chat.turn(after=5)
        assert chat.turn(after=400) == ["vertex"]
        assert fake.requests[-1].read_tokens > 100_000


def test_when_every_route_fails_the_error_has_each_attempt(fake, pair):
    model = pair()
    fake.fail(Fault(529), provider="anthropic")
    fake.fail(Fault(401), provider="vertex")
    began = fake.clock.now()
    with pytest.raises(AllRoutesFailedError) as raised:
        model.invoke("Hello.")
    attempts = raised.value.attempts
    assert [a.route for a in attempts] == [CLAUDE] * (len(fake.requests) - 1) + [VERTEX]
    assert raised.value.__cause__ is attempts[0].error
    assert "Overloaded" in str(raised.value) and "Invalid API key" in str(raised.value)
    assert fake.clock.now() - began <= 10
    fake.recover()
    assert model.invoke("Both are resting.").text


@pytest.mark.parametrize("fault", [Fault(401), Fault(quota=True), Fault(404)])
def test_a_denied_route_rests_at_once_and_loudly(fake, pair, caplog, fault):
    chat = Chat(fake, pair())
    chat.turn()
    fake.fail(fault, provider="anthropic")
    assert [chat.turn(after=1), chat.turn(after=10)] == [["anthropic!", "vertex"], ["vertex"]]
    (logged,) = [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]
    assert CLAUDE in logged


def test_one_spent_key_does_not_rest_another(fake, cache):
    spent, good = (
        cache.fallback(route(fake, "claude", api_key=key), route(fake, "vertex")) for key in "ab"
    )
    fake.fail(Fault(quota=True), times=1)
    spent.invoke("Hello.")
    good.invoke("Hello.")
    assert trace(fake) == ["anthropic!", "vertex", "anthropic"]


def test_a_malformed_request_is_raised_and_rests_nothing(fake, pair):
    model = pair()
    fake.fail(Fault(400, message=ORPHAN))
    for _ in range(4):
        with pytest.raises(anthropic.BadRequestError):
            model.invoke("Hello.")
    assert set(trace(fake)) == {"anthropic!"}
    fake.recover()
    model.invoke("Hello.")
    assert trace(fake)[-1] == "anthropic"


def test_a_stalled_route_times_out(fake, pair):
    fake.fail(Fault(stall=True), provider="anthropic")
    list(pair(stall_timeout=20).stream("Hello."))
    assert trace(fake) == ["anthropic!", "vertex"]
    assert fake.requests[1].at - fake.requests[0].at == 20
    fake.clock.advance(100)
    pair(answer_timeout=50).invoke("Hello.")
    assert fake.requests[3].at - fake.requests[2].at == 50


def test_a_long_answer_that_is_not_streamed_is_no_stall():
    fake = FakeProvider(generation_time=300)
    LangCache(clock=fake.clock).fallback(route(fake, "claude"), route(fake, "chat")).invoke("Go.")
    assert trace(fake) == ["anthropic"]


def test_a_route_with_too_small_a_window_is_skipped(fake, cache):
    small = route(fake, "chat", profile={"max_input_tokens": 8000})
    fake.fail(Fault(529), provider="anthropic")
    model = cache.fallback(route(fake, "claude"), small, route(fake, "vertex"))
    assert Chat(fake, model, 20_000).turn() == ["anthropic!", "vertex"]
    assert Chat(fake, cache.fallback(small, route(fake, "vertex")), 20_000).turn() == ["vertex"]


def test_an_overflow_moves_on_and_is_raised_as_it_is_if_nothing_fits():
    fake = FakeProvider(context_window={"claude-sonnet-5-5": 1000, "gpt-5.6-sol": 3000})
    model = LangCache(clock=fake.clock).fallback(route(fake, "claude"), route(fake, "chat"))
    model.invoke(text(2000))
    assert trace(fake) == ["anthropic!", "openai"]
    with pytest.raises(ContextOverflowError):
        model.invoke(text(4000))


def test_cheapest_counts_what_is_warm(fake):
    prices = {
        "claude-sonnet-5-5": {"input": 2, "output": 10, "read": 0.1, "write": 2.5},
        "gpt-5.6-sol": {"input": 1.8, "output": 10, "read": 0.09, "write": 2.25},
    }
    cache = LangCache(clock=fake.clock, prices=prices)
    chat = Chat(fake, cache.fallback(route(fake, "claude"), route(fake, "chat"), policy="cheapest"))
    fake.fail(Fault(529), times=1)
    assert chat.turn() == ["openai!", "anthropic"]
    assert [chat.turn() for _ in range(3)] == [["anthropic"]] * 3
    assert chat.turn(after=4000) == ["openai"]


def test_cheapest_looks_past_the_list_price(fake):
    prices = {
        "claude-sonnet-5-5": {"input": 2, "output": 10, "read": 0.1, "write": 2.5},
        "gpt-5.6-sol": {"input": 1.5, "output": 10, "read": 0.75},
    }
    cache = LangCache(clock=fake.clock, prices=prices)
    model = cache.fallback(route(fake, "chat"), route(fake, "claude"), policy="cheapest")
    assert Chat(fake, model).turn() == ["anthropic"]


def test_a_selector_gets_the_same_stickiness(fake, pair):
    wanted = [1]
    chat = Chat(fake, pair(select=lambda messages, metadata: wanted[0], max_stay=150))
    assert chat.turn() == ["vertex"]
    wanted[0] = CLAUDE
    assert [chat.turn()[0] for _ in range(5)] == ["vertex"] * 3 + ["anthropic"] * 2
    wanted[0] = "gpt"
    with pytest.raises(ValueError, match=f"select returned 'gpt'.*{CLAUDE}"):
        chat.turn()


async def test_estimates_match_the_bill_and_send_nothing(fake, pair):
    model = pair(max_wait=0).bind_tools([LOOKUP | {"description": text(20_000)}])
    chat = Chat(fake, model, 30_000)
    chat.turn()
    here, there = model.estimate(chat.history)
    assert await model.aestimate(chat.history) == [here, there]
    assert len(fake.requests) == 1
    assert (here.chosen, there.chosen, here.switch_cost_usd, there.warm_tokens) == (1, 0, 0, 0)
    model.invoke(chat.history)
    fake.fail(Fault(529), provider="anthropic")
    model.invoke(chat.history)
    warm, cold = fake.requests[1].input_cost_usd, fake.requests[-1].input_cost_usd
    assert here.input_cost_usd == pytest.approx(warm, rel=0.05)
    assert there.input_cost_usd == pytest.approx(cold, rel=0.05)
    assert there.switch_cost_usd == pytest.approx(cold - warm, rel=0.05)


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_it_falls_back_in_every_mode(fake, mode):
    cache = LangCache(mode=mode, clock=fake.clock)
    model = cache.fallback(route(fake, "claude", max_retries=0), route(fake, "chat"))
    fake.fail(Fault(529), provider="anthropic")
    marker = {"type": "ephemeral"}
    marked = HumanMessage([{"type": "text", "text": text(2000), "cache_control": marker}])
    model.invoke([marked, AIMessage("Yes."), HumanMessage("And?")], cache_control=marker)
    assert trace(fake) == ["anthropic!", "openai"]
    assert b"cache" not in fake.requests[1].raw
    assert len(cache.report().calls) == (2 if mode == "observe" else 0)


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "fastest"},
        {"max_wait": -1},
        {"max_stay": "30m"},
        {"max_stay": float("nan")},
        {"max_retries": 1.5},
        {"stall_timeout": 0},
        {"select": "claude"},
        {"patience": 3},
    ],
)
def test_bad_options_are_named(pair, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        pair(**options)


def test_the_model_and_the_middleware_have_the_same_defaults(pair):
    assert pair().router.options == Options()


def test_a_route_must_be_a_model(fake, cache):
    with pytest.raises(TypeError, match=r"must be a chat model.*not list"):
        cache.fallback(route(fake, "claude"), [route(fake, "chat")])
