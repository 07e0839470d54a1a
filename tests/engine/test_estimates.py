"""The estimates in a record are what really running the other policy costs, or are left out."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from benchmarks import forecasts
from benchmarks.apps import CLAUDE, GPT
from benchmarks.deployment import Deployment, Request
from langcache import Compaction, LangCache
from langcache.engine.forecasts import OVER_WINDOW, SHARED_TURNS, UNSEEN_TURN
from langcache.testing import Reply
from tests import needs
from tests.helpers import LOOKUP, SYSTEM, converse, text, tool_round
from tests.ledger.records import report_of
from tests.providers.routes import ROUTES


def chats(contender, spec=CLAUDE, *, system=lambda step: SYSTEM, workers=1, count=3, **options):
    """Run chats that take turns on one thread. Gives the provider's bill, and the records."""
    calls = []
    deployment = Deployment(spec, contender, workers, on_call=calls.append, **options)

    async def run():
        histories = [[] for _ in range(count)]
        for step in range(6 * count):
            history = histories[step % count]
            history.append(HumanMessage(text(600, step)))
            request = Request([system(step), *history], Reply(text(40, -step)), thread="one")
            history.append(AIMessage((await deployment.call(request)).text))
            deployment.fake.clock.advance(5)

    asyncio.run(run())
    deployment.close()
    return deployment.fake.input_cost_usd, calls


def with_the_time(step):
    return SystemMessage(f"{SYSTEM.content}\nThe time is 2027-01-03 10:{step:02}:00.")


def total(calls, policy):
    return sum(getattr(call, f"{policy}_input_cost_usd") for call in calls)


@pytest.mark.parametrize("spec", [CLAUDE, GPT])
def test_conversations_that_overlap_on_one_thread_are_told_apart(spec):
    _, calls = chats("langcache", spec)
    conversations = [call.conversation for call in calls]
    assert len(set(conversations)) == 3 and conversations == conversations[:3] * 6
    assert total(calls, "stock") == pytest.approx(chats("stock", spec)[0], rel=0.01)


@pytest.mark.parametrize("spec", [CLAUDE, GPT])
def test_stock_is_priced_on_the_prompt_before_appending(spec):
    paid, calls = chats("append_only", spec, system=with_the_time)
    stock, _ = chats("stock", spec, system=with_the_time)
    assert paid < stock / 2
    assert total(calls, "stock") == pytest.approx(stock, rel=0.03)


@pytest.mark.parametrize("pauses", forecasts.PAUSES_S)
@pytest.mark.parametrize("strategy", ["summarize", "trim"])
def test_stock_is_priced_on_the_prompt_before_compaction(strategy, pauses):
    error = forecasts.compaction_error(CLAUDE, strategy, forecasts.PAUSES_S[pauses], steps=20)
    assert abs(error.share) < 0.03


def test_our_summaries_cost_stock_nothing():
    report, _ = forecasts.long_agent(CLAUDE, Compaction(12_000, 3_000), [5], steps=15)
    summaries = [call for call in report.calls if call.kind == "summary"]
    assert summaries and all(call.input_cost_usd > 0 for call in summaries)
    assert total(summaries, "stock") == 0
    assert {call.features for call in report.calls} == {("compaction",)}


def test_stock_has_no_estimate_where_it_would_overflow(fake, cache):
    small = fake.chat_model(CLAUDE, max_tokens=500, profile={"max_input_tokens": 12_000})
    model = cache.wrap(small, compact=Compaction(8_000, 2_000))
    converse(model, 14, tokens=1_200, config={"metadata": {"thread_id": "t"}})
    report = cache.report()
    first, last = report.calls[0], report.calls[-1]
    assert first.stock_input_cost_usd and first.no_estimate is None
    assert (last.stock_input_cost_usd, last.no_estimate) == (None, OVER_WINDOW)
    assert report.saved_vs_stock_usd is None and OVER_WINDOW in " ".join(str(report).split())


def test_workers_without_a_store_leave_out_what_they_cannot_know():
    _, calls = chats("langcache", system=with_the_time, workers=3, count=8)
    assert {call.no_estimate for call in calls} <= {None, SHARED_TURNS, UNSEEN_TURN}
    assert any(call.append_only_input_cost_usd is None for call in calls)
    for call in calls:
        estimates = call.stock_input_cost_usd, call.append_only_input_cost_usd
        assert (None in estimates) == bool(call.no_estimate)


@pytest.mark.parametrize(("workers", "reasons"), [(1, {None}), (3, {None, SHARED_TURNS})])
def test_a_shared_store_keeps_stock_s_estimate_but_not_appending_s(workers, reasons):
    _, calls = chats("file", system=with_the_time, workers=workers)
    assert {call.no_estimate for call in calls} == reasons
    stock, _ = chats("stock", system=with_the_time)
    assert total(calls, "stock") == pytest.approx(stock, rel=0.03)


def test_a_first_request_that_holds_a_reply_keeps_its_estimates(claude, cache, fake):
    for n in range(20):
        claude.invoke(
            [text(1500, n), AIMessage(f"Noted {n}."), f"Go on with {n}."][: 1 + n % 2 * 2]
        )
        fake.clock.advance(120)
    calls = cache.report().calls
    assert any(not call.write_tokens for call in calls)
    assert not any(call.no_estimate for call in calls)


def test_sub_agents_on_one_thread_are_not_taken_for_other_workers(claude, cache):
    for run in 1, 2, 3:
        rounds = [message for n in range(2 * run) for message in tool_round(f"{run}_{n}")]
        claude.invoke([SYSTEM, text(100, run), *rounds], {"metadata": {"thread_id": "t"}})
    assert not any(call.no_estimate for call in cache.report().calls)


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ({}, ()),
        ({"append_only": True, "keep_alive": True}, ("append_only", "keep_alive")),
        ({"append_only": True, "mode": "observe"}, ()),
    ],
)
def test_a_record_names_the_features_that_were_on(options, features, fake):
    with LangCache(clock=fake.clock, **options) as cache:
        cache.wrap(fake.chat_model(CLAUDE)).bind_tools([LOOKUP]).invoke([SYSTEM, "Hello"])
        assert cache.report().calls[0].features == features


@pytest.mark.parametrize("route", ["openai-chat", "openai-responses", "openai-older", "converse"])
def test_a_stopped_stream_keeps_an_estimate_of_its_input(route, fake, cache):
    fake.respond = lambda request: text(500)
    model = cache.wrap(ROUTES[route].model(fake))
    history = converse(model, 1, tokens=3000)
    stream = model.stream([*history, text(3000, "more")])
    next(chunk for chunk in stream if chunk.text)
    stream.close()
    whole, stopped = cache.report().calls
    assert stopped.input_cost_usd == pytest.approx(fake.requests[-1].input_cost_usd, rel=0.05)
    assert (whole.estimated, stopped.estimated, stopped.error) == (False, True, None)
    assert (stopped.output_tokens, stopped.incomplete) == (None, "output")


def test_a_stopped_stream_that_has_counted_its_input_is_no_estimate(claude, fake, cache):
    fake.respond = lambda request: text(500)
    stream = claude.stream([SYSTEM, "Hello"])
    next(stream)
    stream.close()
    [call] = cache.report().calls
    assert call.input_cost_usd == pytest.approx(fake.input_cost_usd)
    assert not call.estimated and call.incomplete == "output after the last count"


@pytest.mark.parametrize("app", ["apps/bigtool", "apps_more/home_agent"])
def test_the_estimates_hold_on_a_recorded_application(app):
    path = needs.shared(f"data/{app}.jsonl.xz")
    for (policy, _), error in forecasts.errors(path, CLAUDE, 1).items():
        assert abs(error.share) < (0.03 if policy == "stock" else 0.1) and not error.left_out


@pytest.mark.parametrize("whole", [False, True])
def test_only_a_whole_forecast_calls_appending_useless(whole):
    _, calls = chats("langcache", count=1)
    if not whole:
        calls[-1].append_only_input_cost_usd = None
    assert ("append_only" in report_of(calls).options.useless) == whole
