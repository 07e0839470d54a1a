"""The estimates in a record are what really running the other policy costs, or are left out."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from benchmarks import forecasts
from benchmarks.apps import CLAUDE, GPT
from benchmarks.deployment import Deployment, Request
from langcache import Compaction, LangCache
from langcache.engine.forecasts import OVER_WINDOW, SHARED_TURNS
from langcache.ledger.records import UNSEEN_TURN
from langcache.ledger.settings import PARTS
from langcache.testing import Reply
from tests import needs
from tests.helpers import LOOKUP, SYSTEM, converse, text, tool_round
from tests.ledger.records import report_of
from tests.providers.routes import ROUTES
from tests.state.conftest import settle


def chats(
    contender, spec=CLAUDE, *, system=lambda _: SYSTEM, workers=1, count=3, pauses=(5,), **options
):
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
            settle(*deployment.caches)
            deployment.fake.clock.advance(pauses[step % len(pauses)])
            settle(*deployment.caches)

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


def with_a_memory(step):
    return SystemMessage(f"{SYSTEM.content}\nMemory: {text(20, step % 3 * 9 + step // 9)}")


TRAFFIC = {
    "fixed": {},
    "clock": {"system": with_the_time},
    "memory": {"system": with_a_memory},
    "pauses": {"count": 1, "pauses": (30, 420)},
    "slow": {"pauses": (150,)},
}
IN_TURN = {"workers": 2, "in_turn": True, "beside_stock": True}


@pytest.mark.parametrize("file", [True, False])
@pytest.mark.parametrize("traffic", TRAFFIC)
def test_the_forecast_for_optimize_holds_on_two_workers_or_is_left_out(traffic, file):
    options = {**TRAFFIC[traffic], **IN_TURN, "file": file}
    report = report_of(chats("observe", **options)[1])
    if file or "optimize" in report.comparisons:
        paid, _ = chats("langcache", **options)
        assert report.estimates["optimize"] == pytest.approx(paid, rel=0.05 if file else 0.1)
    else:
        assert traffic != "fixed" and UNSEEN_TURN in " ".join(str(report).split())


@pytest.mark.parametrize("setting", [{"keep_alive": True}, {"ttl": "1h"}])
def test_stock_gets_no_credit_for_entries_that_only_we_kept_alive(setting):
    stock, _ = chats("stock", **TRAFFIC["pauses"])
    _, calls = chats("file", **TRAFFIC["pauses"], **IN_TURN, **setting)
    assert total(calls, "stock") == pytest.approx(stock, rel=0.03)
    _, calls = chats("langcache", **TRAFFIC["pauses"], **IN_TURN, **setting)
    report = report_of(calls)
    assert report.saved_vs_stock_usd is None and "stock" not in report.comparisons
    assert UNSEEN_TURN in " ".join(str(report).split())


def test_stock_s_entries_for_a_rearranged_prompt_are_shared():
    _, calls = chats("append_only", system=with_a_memory, **IN_TURN, file=True)
    stock, _ = chats("stock", system=with_a_memory)
    assert any(call.appended for call in calls)
    assert total(calls, "stock") == pytest.approx(stock, rel=0.02)


@pytest.mark.parametrize("traffic", ["clock", "memory"])
def test_the_forecast_for_appending_holds_from_the_first_change(traffic):
    _, calls = chats("observe", **TRAFFIC[traffic], beside_stock=True)
    paid, _ = chats("append_only", **TRAFFIC[traffic], beside_stock=True)
    assert total(calls, "append_only") == pytest.approx(paid, rel=0.1)


def test_a_ping_that_the_store_has_not_heard_of_is_no_credit_to_stock(claude, fake, cache):
    history = converse(claude, 1, tokens=3000)
    fake.clock.advance(200)
    fake.chat_model(CLAUDE).invoke(history[:-1], cache_control={"type": "ephemeral"})
    fake.clock.advance(200)
    claude.invoke([*history, "Go on."])
    last = cache.report().calls[-1]
    assert last.read_tokens > 3000 and last.stock_input_cost_usd > last.uncached_input_cost_usd


def test_the_report_names_the_forecast_that_it_lacks():
    _, calls = chats("langcache", **IN_TURN)
    words = " ".join(str(report_of(calls, replayer=lambda _: dict.fromkeys(PARTS, 1))).split())
    assert f"no estimate for append_only ({SHARED_TURNS})" in words
    assert words.endswith("Not forecast: append_only.") and "Some calls" not in words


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


@pytest.mark.parametrize("route", ["gemini", "deepseek"])
def test_a_stopped_stream_is_taken_to_have_read_an_automatic_cache(route, fake, cache):
    fake.respond = lambda request: text(500)
    model = cache.wrap(ROUTES[route].model(fake))
    stream = model.stream([*converse(model, 1, tokens=6000), text(3000, "more")])
    next(chunk for chunk in stream if chunk.text)
    stream.close()
    stopped = cache.report().calls[-1]
    assert stopped.estimated and not stopped.miss
    assert stopped.input_cost_usd == pytest.approx(fake.requests[-1].input_cost_usd, rel=0.15)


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


@pytest.mark.parametrize("file", [False, True])
def test_stock_reads_another_workers_step_within_one_turn(file):
    def bills(policy):
        return forecasts.records(
            needs.shared("data/apps_more/biomni.jsonl.xz"), CLAUDE, policy, 4, file
        )

    estimate = sum(total(calls, "stock") for calls, _ in bills("optimize"))
    assert estimate == pytest.approx(sum(bill for _, bill in bills("stock")), rel=0.03)


@pytest.mark.parametrize("whole", [False, True])
def test_only_a_whole_forecast_calls_appending_useless(whole):
    _, calls = chats("langcache", count=1)
    if not whole:
        calls[-1].append_only_input_cost_usd = None
    assert ("append_only" in report_of(calls).options.useless) == whole
