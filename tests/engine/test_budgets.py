"""Budgets refuse a call before it is sent, in one process. tests/state has them across workers."""

import asyncio
import gc
import pickle
from datetime import UTC, datetime

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
)
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI

from langcache import Budget, BudgetExceededError, Compaction, LangCache, Price
from langcache.planning.rules import DAY, HOUR
from langcache.testing import FakeProvider, Fault, Reply
from tests.compaction.helpers import imported
from tests.helpers import LOOKUP, SYSTEM, text
from tests.providers.routes import ROUTES
from tests.state.conftest import wait_until

CLAUDE = "anthropic:claude-sonnet-5-5"
FOREVER = range(1000)


def limited(fake, *budgets, model=None, **options):
    cache = LangCache(budgets=budgets, clock=fake.clock, **options)
    return cache, cache.wrap(model or fake.chat_model(CLAUDE, max_retries=0))


def spend(model, tokens=2000, **metadata):
    """Call with new prompts until a budget refuses. Returns its error."""
    with pytest.raises(BudgetExceededError) as refused:
        for n in FOREVER:
            model.invoke(text(tokens, f"{metadata}{n}"), {"metadata": metadata})
    return refused.value


def counted(cache):
    return sum(each.own for each in cache._engine.store.counters._counters.values()) / 1e9


@pytest.mark.parametrize("mode", ["optimize", "observe"])
@pytest.mark.parametrize("output", [5, 3000])
def test_calls_in_turn_use_a_budget_up_and_stay_within_it(fake, mode, output):
    fake.respond = lambda request: text(output)
    cache, model = limited(fake, Budget(0.25), mode=mode)
    error = spend(model)
    assert 0.25 - fake.requests[-1].cost_usd * 1.3 < fake.cost_usd <= 0.25
    assert error.spent_usd == pytest.approx(fake.cost_usd) == counted(cache)
    assert error.expected_usd == pytest.approx(fake.requests[-1].cost_usd, rel=0.3)
    assert len(cache.report().calls) == len(fake.requests), "a refused call has no record"


@pytest.mark.parametrize("route", ROUTES)
async def test_every_route_raises_the_error_itself_and_sends_nothing(fake, route):
    _, model = limited(fake, Budget(0), model=ROUTES[route].model(fake, max_retries=3))
    began = fake.clock.now()

    async def astream():
        return [chunk async for chunk in model.astream("Hi")]

    for call in lambda: model.invoke("Hi"), lambda: list(model.stream("Hi")):
        with pytest.raises(BudgetExceededError):
            call()
    for call in lambda: model.ainvoke("Hi"), astream:
        with pytest.raises(BudgetExceededError):
            await call()
    assert not fake.requests and fake.clock.now() == began


def attached(way, cache, model):
    """A runnable that takes a prompt, by one of the ways in."""
    if way == "middleware":
        agent = create_agent(model, middleware=[cache.middleware()])
        return RunnableLambda(lambda prompt: {"messages": prompt}) | agent
    if way == "install":
        cache.install()
        return model
    return cache.wrap(model) if way == "wrap" else model.with_config(callbacks=[cache.handler])


async def each_of(stream):
    return [item async for item in stream]


STYLES = {
    "invoke": lambda model, prompt, config: model.invoke(prompt, config),
    "ainvoke": lambda model, prompt, config: model.ainvoke(prompt, config),
    "stream": lambda model, prompt, config: list(model.stream(prompt, config)),
    "astream": lambda model, prompt, config: each_of(model.astream(prompt, config)),
    "events": lambda model, prompt, config: each_of(model.astream_events(prompt, config)),
    "batch": lambda model, prompt, config: model.batch([f"A {prompt}", f"B {prompt}"], config),
    "abatch": lambda model, prompt, config: model.abatch([prompt], config),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("way", ["handler", "wrap", "middleware", "install"])
async def test_a_threads_budget_holds_by_each_way_in_and_style(fake, way, style):
    with LangCache(budgets=[Budget(0.02, per="thread")], clock=fake.clock) as cache:
        model = attached(way, cache, fake.chat_model(CLAUDE, max_tokens=20))
        with pytest.raises(BudgetExceededError):
            for n in range(10):
                sent = STYLES[style](model, text(2000, n), {"configurable": {"thread_id": "t"}})
                await sent if asyncio.iscoroutine(sent) else None
    assert 0.01 < fake.cost_usd <= 0.02 and counted(cache) == pytest.approx(fake.cost_usd)


@pytest.mark.parametrize("layer", ["with_retry", "with_fallbacks", "retry", "fallback"])
def test_langchains_retries_and_fallbacks_send_nothing_and_end_in_the_error(fake, layer):
    cache = LangCache(budgets=[Budget(0)], clock=fake.clock)
    model, backup = fake.chat_model(CLAUDE), fake.chat_model("openai:gpt-5-nano")
    if layer == "with_retry":
        call = cache.wrap(model.with_retry(wait_exponential_jitter=False)).invoke
    elif layer == "with_fallbacks":
        call = cache.wrap(model.with_fallbacks([backup])).invoke
    else:
        theirs = ModelRetryMiddleware() if layer == "retry" else ModelFallbackMiddleware(backup)
        agent = create_agent(model, middleware=[theirs, cache.middleware()])
        call = (RunnableLambda(lambda prompt: {"messages": prompt}) | agent).invoke
    with pytest.raises(BudgetExceededError):
        call("Hi")
    assert not fake.requests


@pytest.mark.parametrize("own", [[], [Budget(1, per="team")]])
def test_a_budget_holds_when_another_cache_takes_the_call(fake, own):
    with LangCache(budgets=[Budget(0.02, per="customer")], clock=fake.clock) as installed:
        installed.install()
        taker, model = limited(fake, *own)
        assert spend(model, customer="a", team="b").value == "a"
    assert 0.01 < fake.cost_usd <= 0.02 and counted(installed) == pytest.approx(fake.cost_usd)
    assert counted(taker) == pytest.approx(fake.cost_usd * len(own))


def test_each_thread_and_each_value_of_a_label_has_its_own(fake):
    cache, model = limited(fake, Budget(0.05, per="thread"), Budget(0.08, per="customer"))
    errors = [spend(model, thread_id=t, customer=c) for t, c in ("1a", "2a", "3b")]
    assert [(e.budget.per, e.value) for e in errors] == [
        ("thread", "1"),
        ("customer", "a"),
        ("thread", "3"),
    ]
    assert 0.07 < cache.report(customer="a").totals.cost_usd <= 0.08
    assert "budget of $0.0800 for customer 'a'" in str(pickle.loads(pickle.dumps(errors[1])))
    assert not errors[0].is_retryable


def test_a_call_without_the_value_is_outside_that_budget_with_one_warning(fake, warnings):
    _, model = limited(fake, Budget(0, per="thread"), Budget(0, per="customer"))
    model.invoke("Hi"), model.invoke("Hi")
    assert [each.split(",")[0] for each in warnings() if "the budget" in each] == [
        "A call has no thread_id",
        "A call has no 'customer' in its metadata",
    ]


@pytest.mark.parametrize(
    ("period", "last", "next_"),
    [("day", (2030, 3, 1), (2030, 3, 2)), ("month", (2030, 3, 31), (2030, 4, 1))],
)
def test_a_count_lasts_to_the_end_of_its_period_in_utc(fake, warnings, period, last, next_):
    fake.clock.set(datetime(2030, 3, 1, tzinfo=UTC).timestamp())
    _, model = limited(fake, Budget(0.02, period=period))
    spend(model)
    fake.clock.set(datetime(*last, 23, 59, tzinfo=UTC).timestamp())
    with pytest.raises(BudgetExceededError, match=f"a {period}"):
        model.invoke(text(8000))
    fake.clock.set(datetime(*next_, tzinfo=UTC).timestamp())
    model.invoke(text(4000))
    assert sum("a restart resets it" in each for each in warnings()) == 1


def test_a_count_with_no_period_is_forgotten_after_45_idle_days(fake):
    cache, model = limited(fake, Budget(0.02, per="thread"))
    for thread in "ab":
        spend(model, thread_id=thread)
    fake.clock.advance(44 * DAY)
    assert spend(model, 8000, thread_id="a").spent_usd > 0.01
    fake.clock.advance(2 * DAY)
    assert spend(model, 8000, thread_id="a").spent_usd > 0.01
    assert len(cache._engine.store.counters._counters) == 1


async def test_a_call_in_flight_at_midnight_counts_for_the_day_on_which_it_was_sent():
    fake = FakeProvider(latency=5)
    fake.clock.set(datetime(2030, 3, 1, 23, 59, 58, tzinfo=UTC).timestamp())
    _, model = limited(fake, Budget(0.01, period="day"))
    await model.ainvoke(text(2000))
    with pytest.raises(BudgetExceededError) as refused:
        await model.ainvoke(text(20_000))
    assert refused.value.spent_usd == 0


async def test_calls_in_flight_count():
    fake = FakeProvider(latency=5)
    fake.respond = lambda request: text(900)
    cache, model = limited(fake, Budget(0.3))
    calls = [model.ainvoke(text(2000, n)) for n in range(64)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(each) for each in results} == {AIMessage, BudgetExceededError}
    assert 0.25 < fake.cost_usd <= 0.3 and counted(cache) == pytest.approx(fake.cost_usd)


async def test_long_replies_exceed_it_only_by_what_those_in_flight_added():
    fake = FakeProvider(latency=5)
    fake.respond = lambda request: text(3000)
    cache, model = limited(fake, Budget(0.3))
    for wave in range(2):
        calls = [model.ainvoke(text(2000, f"{wave} {n}")) for n in range(64)]
        await asyncio.gather(*calls, return_exceptions=True)
    calls = cache.report().calls
    rate = (calls[0].cost_usd - calls[0].input_cost_usd) / calls[0].output_tokens
    unexpected = sum(c.cost_usd - c.expected_input_cost_usd - 1000 * rate for c in calls)
    assert 0.3 < fake.cost_usd <= 0.3 + unexpected + 1000 * rate
    assert len({call.at for call in calls}) == 1, "the second wave was refused"


async def test_a_fan_out_is_judged_at_the_price_of_its_reads():
    fake = FakeProvider(latency=2)
    long = type(SYSTEM)(text(40_000))
    cache, model = limited(fake, Budget(0.4), model=fake.chat_model(CLAUDE, max_tokens=50))
    await asyncio.gather(*(model.ainvoke([long, HumanMessage(f"{n}?")]) for n in range(16)))
    assert cache.report(kind="prewarm").calls and counted(cache) == pytest.approx(fake.cost_usd)
    _, model = limited(fake, Budget(0.01))
    sent, long = len(fake.requests), type(SYSTEM)(text(40_000, 1))
    calls = [model.ainvoke([long, HumanMessage(f"{n}?")]) for n in range(16)]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(each) for each in results} == {BudgetExceededError}
    assert len(fake.requests) == sent


def test_no_guess_at_the_output_locks_a_small_budget(fake):
    _, model = limited(fake, Budget(0.001, per="thread"))

    def ask(thread):
        return model.invoke("Hi", {"metadata": {"thread_id": thread}})

    fake.script(text(4000))
    ask("long")
    with pytest.raises(BudgetExceededError):
        ask("short")
    fake.clock.advance(HOUR + 1)
    ask("short"), ask("short")


def test_pings_count_and_stop(fake):
    def pings(*budgets):
        cache, model = limited(fake, *budgets, keep_alive=True)
        fake.respond = lambda request: Reply(tool_calls=[{"name": "lookup", "args": {}}])
        model.bind_tools([LOOKUP]).invoke([SYSTEM, HumanMessage(text(20_000, len(fake.requests)))])
        fake.clock.advance(DAY)
        return cache.report()

    free = pings()
    limit = sum(call.cost_usd for call in free.calls[:2]) + free.calls[1].cost_usd / 2
    report = pings(Budget(limit))
    assert len(free.calls) > 2 and [call.kind for call in report.calls] == ["call", "ping"]


def test_a_prewarm_is_refused(fake):
    cache, _ = limited(fake, Budget(0.001))
    with pytest.raises(BudgetExceededError):
        cache.prewarm(fake.chat_model(CLAUDE), [SYSTEM])
    assert not fake.requests


def test_summaries_count(fake):
    cache = LangCache(budgets=[Budget(0.3, per="thread")], clock=fake.clock)
    fake.respond = lambda request: text(300)
    compact = Compaction(trigger=8000, keep=2000)
    model, history = cache.wrap(fake.chat_model(CLAUDE), compact=compact), [SYSTEM]
    with pytest.raises(BudgetExceededError):
        for n in FOREVER:
            history.append(HumanMessage(text(1000, n)))
            history.append(model.invoke(history, {"metadata": {"thread_id": "t"}}))
    assert cache.report(kind="summary").calls
    assert counted(cache) == pytest.approx(fake.cost_usd) and fake.cost_usd <= 0.3


@pytest.mark.parametrize("cold_model", [False, True])
@pytest.mark.parametrize("why", ["trigger", "overflow"])
def test_a_summary_that_is_refused_raises_the_error(fake, warnings, why, cold_model):
    """The call itself would fit the budget. Only its summary's model is too dear."""
    prices = {"claude-opus-5-5": Price(input=1000, output=1000)}
    cache = LangCache(budgets=[Budget(1)], prices=prices, clock=fake.clock)
    writer = fake.chat_model("anthropic:claude-opus-5-5")
    trigger = 8000 if why == "trigger" else 100_000
    compact = Compaction(trigger, 2000, **{"cold_model" if cold_model else "model": writer})
    model = cache.wrap(writer if cold_model else fake.chat_model(CLAUDE), compact=compact)
    if why == "overflow":
        fake.fail(Fault(400, message="prompt is too long: 12000 tokens > 10000 maximum"))
    with pytest.raises(BudgetExceededError):
        model.invoke(imported(12))
    assert len(fake.requests) == (why == "overflow" and not cold_model) and not warnings()


def test_so_does_a_summary_by_langchains_middleware(fake):
    cache = LangCache(budgets=[Budget(0.015, per="customer")], clock=fake.clock)
    theirs = SummarizationMiddleware(
        fake.chat_model(CLAUDE),
        trigger=("messages", 4),
        keep=("messages", 1),
        trim_tokens_to_summarize=None,
    )
    agent = create_agent(fake.chat_model(CLAUDE), middleware=[theirs, cache.middleware()])
    with pytest.raises(BudgetExceededError):
        agent.invoke({"messages": imported(12)[1:]}, {"metadata": {"customer": "a"}})
    assert not fake.requests


def test_a_refusal_is_no_failure_of_a_route(fake, warnings):
    cache = LangCache(budgets=[Budget(0.001, per="thread")], clock=fake.clock)
    backup = fake.chat_model("openai:gpt-5-nano")  # it would fit the budget
    model = cache.fallback(fake.chat_model(CLAUDE), backup, classify=lambda error: "transient")
    began, config = fake.clock.now(), {"metadata": {"thread_id": "t"}}
    for _ in range(10):
        with pytest.raises(BudgetExceededError):
            model.invoke(text(2000), config)
    model.invoke("Hi", config)
    assert [each.provider for each in fake.requests] == ["anthropic"]
    assert fake.clock.now() == began and not any("fail" in each for each in warnings())


def test_an_agent_stops_with_the_error(fake):
    cache = LangCache(budgets=[Budget(0.05, per="thread")], clock=fake.clock)
    fake.respond = lambda request: Reply(tool_calls=[{"name": "lookup", "args": {}}])

    def lookup() -> str:
        """Look something up."""
        return text(1000, len(fake.requests))

    agent = create_agent(fake.chat_model(CLAUDE), [lookup], middleware=[cache.middleware()])
    with pytest.raises(BudgetExceededError):
        agent.invoke({"messages": "Go"}, {"configurable": {"thread_id": "t"}})
    assert 0.04 < fake.cost_usd <= 0.05


@pytest.mark.parametrize("fault", [Fault(529), Fault(400), Fault(connection=True)])
def test_an_outage_spends_nothing(fake, fault):
    cache, model = limited(fake, Budget(1), model=fake.chat_model(CLAUDE, max_retries=1))
    fake.fail(fault)
    with pytest.raises(Exception, match=r"Overloaded|400|refused"):
        model.invoke(text(2000))
    assert len(fake.requests) == 2 and counted(cache) == 0


@pytest.mark.parametrize("spec", [CLAUDE, "openai:gpt-5.6-sol"])
def test_a_call_that_is_abandoned_counts_at_its_expected_cost(fake, spec):
    fake.respond = lambda request: text(500)
    bare = fake.chat_model(spec, max_retries=0, timeout=30)
    cache, model = limited(fake, Budget(1), model=bare)
    stream = model.stream(text(2000))
    next(stream), stream.close()
    assert (stopped := counted(cache)) >= fake.cost_usd
    fake.fail(Fault(stall=True))
    with pytest.raises(Exception, match="timed out"):
        model.invoke(text(2000, 1))
    assert counted(cache) == pytest.approx(2 * stopped, rel=0.1)


async def test_a_cancelled_call_and_a_dropped_stream_count_once_and_hold_nothing_more():
    fake = FakeProvider(latency=5)
    cache, model = limited(fake, Budget(1), model=fake.chat_model(CLAUDE, max_tokens=100))
    task = asyncio.create_task(model.ainvoke(text(2000)))
    while not fake.requests:
        await asyncio.sleep(0)
    held = counted(cache)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert counted(cache) == held and fake.cost_usd <= held < 1.3 * fake.cost_usd
    cycle = [model.stream(text(2000, 1))]
    cycle.append(cycle), next(cycle[0])
    del cycle
    gc.collect()
    wait_until(lambda: len(cache.report().calls) == 2 and counted(cache) < 2.1 * held)
    assert counted(cache) >= fake.cost_usd


def test_an_unpriced_model_is_not_counted_until_it_is_given_a_price(fake, warnings):
    bare = ROUTES["self-hosted"].model(fake)
    _, model = limited(fake, Budget(0.001), model=bare)
    model.invoke(text(2000)), model.invoke(text(2000))
    assert sum("budgets cannot count its calls" in each for each in warnings()) == 1
    prices = {"llama-3.3-70b": Price(input=1, output=1)}
    assert spend(limited(fake, Budget(0.01), model=bare, prices=prices)[1]).spent_usd > 0.005


class Unreached(GenericFakeChatModel):
    pass


def test_a_class_whose_requests_are_out_of_reach_is_refused_too(fake):
    usage = {"input_tokens": 2000, "output_tokens": 10, "total_tokens": 2010}
    bare = Unreached(messages=(AIMessage("Yes.", usage_metadata=usage) for _ in FOREVER))
    prices = {"Unreached": Price(input=1, output=1)}
    cache, model = limited(fake, Budget(0.01), model=bare, prices=prices)
    assert spend(model).spent_usd == pytest.approx(4 * 0.00201) == counted(cache)


def test_so_is_a_format_that_a_supported_class_sends_unseen(fake):
    _, model = limited(
        fake, Budget(0), model=fake.chat_model("bedrock:meta.llama3-70b-instruct-v1:0")
    )
    with pytest.raises(BudgetExceededError):
        model.invoke("Hi")
    assert not fake.requests


class OwnTransport(ChatOpenAI):
    def _generate(self, messages, **arguments):
        usage = {"input_tokens": 2000, "output_tokens": 10, "total_tokens": 2010}
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", usage_metadata=usage))])


def test_so_is_a_subclass_that_sends_in_its_own_way(fake):
    bare = OwnTransport(**dict(fake.chat_model("openai:gpt-5.6-sol")))
    assert 0.03 < spend(limited(fake, Budget(0.05), model=bare)[1]).spent_usd <= 0.05


@pytest.mark.parametrize("budgets", [[], [Budget(1)]])
def test_one_call_that_passed_the_patches_by_does_not_double_later_holds(
    fake, budgets, monkeypatch
):
    bare = fake.chat_model(CLAUDE)
    model = LangCache(budgets=budgets, clock=fake.clock).wrap(bare)
    answer = bare._create(bare._get_request_payload("Hi"))
    with monkeypatch.context() as patch:
        patch.setattr(type(bare), "_create", lambda *args: answer)
        model.invoke("Hi")
    model.invoke("Hi")

    _, model = limited(fake, Budget(0.01))
    assert model.invoke(text(2000))


def test_mode_off_refuses_nothing(fake):
    limited(fake, Budget(0), mode="off")[1].invoke("Hi")
    assert len(fake.requests) == 1


def test_of_two_budgets_for_the_same_calls_the_lower_holds(fake):
    cache, model = limited(fake, Budget(0.02), Budget(5))
    assert spend(model).budget == Budget(0.02) and counted(cache) == pytest.approx(fake.cost_usd)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"usd": usd} for usd in (-1, "5", None, True, float("nan"), float("inf"))),
        *({"per": per} for per in ("", "model", 3, ["thread"])),
        *({"period": period} for period in ("week", 30)),
    ],
)
def test_a_bad_budget_is_named(arguments):
    with pytest.raises(ValueError, match=f"A budget's {next(iter(arguments))} must be"):
        Budget(**{"usd": 1} | arguments)


@pytest.mark.parametrize("budgets", [Budget(1), 5, [5], "five", {"usd": 5}])
def test_budgets_must_be_a_list_of_them(budgets):
    with pytest.raises(TypeError, match="budgets must be a list of Budget"):
        LangCache(budgets=budgets)
