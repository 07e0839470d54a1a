from itertools import pairwise

import pytest
from langchain.agents import create_agent

from langcache import Compaction, LangCache
from langcache.planning.lifetime.lapse import Lapse, before_lapse
from langcache.testing import FakeProvider
from tests.compaction.helpers import GIST, TASK, chat, lookup, records, summaries, turns, work

BAND = Compaction(60_000, 1_500, early=8_000)


@pytest.mark.parametrize(("pause", "expected"), [(60, 0), (4000, 1)])
def test_a_cold_cache_in_the_band_is_compacted(fake, cache, model, pause, expected):
    send = cache.wrap(model, compact=BAND).invoke
    history = chat(send, 6)
    fake.clock.advance(pause)

    chat(send, 1, history)

    assert [r.write_tokens for r in summaries(fake)] == [0] * expected


def test_a_warm_one_is_compacted_once_the_reads_pay_for_it(fake, cache, model):
    chat(cache.wrap(model, compact=BAND).invoke, 30)

    assert 12_000 < max(r.input_tokens for r in turns(fake)) < 30_000
    assert any("saving in reads" in (call.reason or "") for call in cache.report().calls)


def run_agent(compact, steps):
    """Run a tool loop that grows by 4,000 tokens a step, through the middleware."""
    fake = FakeProvider()
    work(fake, steps, calls=4)
    middleware = LangCache(clock=fake.clock).middleware(compact=compact)
    model = fake.chat_model("anthropic:claude-sonnet-5-5", max_tokens=2048)
    state = create_agent(model, [lookup], middleware=[middleware]).invoke({"messages": TASK})
    assert len(state["messages"]) == 5 * steps + 2 and not fake.refusals
    return fake


def test_auto_does_nothing_to_a_short_session():
    plain, auto = run_agent(None, 15), run_agent(Compaction(early="auto"), 15)

    assert [r.raw for r in auto.requests] == [r.raw for r in plain.requests]


@pytest.mark.parametrize(("keep", "least"), [(None, 20_000), (5_000, 5_000), (40_000, 40_000)])
def test_auto_keeps_20_000_tokens_unless_told(keep, least):
    sizes = [r.input_tokens for r in turns(run_agent(Compaction(keep=keep, early="auto"), 42))]

    after_cuts = [new for old, new in pairwise(sizes) if new < old]
    assert after_cuts and all(least <= size < least + 5_000 for size in after_cuts)


def test_a_long_session_costs_less_with_auto_and_the_default_waits_for_the_window():
    default, auto = run_agent(Compaction(), 60), run_agent(Compaction(early="auto"), 60)

    assert not summaries(default) and default.requests[-1].input_tokens > 240_000
    assert auto.cost_usd < 0.85 * default.cost_usd


def test_a_prompt_stays_out_of_a_dearer_tier(fake, cache):
    haiku = fake.chat_model("anthropic:claude-haiku-5-5", max_tokens=2048)
    compact = Compaction(150_000, 60_000, early=80_000)

    chat(cache.wrap(haiku, compact=compact).invoke, 7, tokens=18_000)

    assert 90_000 < max(r.input_tokens for r in fake.requests) <= 100_000


def test_a_named_model_writes_every_summary(fake, cache, model):
    compact = Compaction(8_000, 1_500, model=fake.chat_model("openai:gpt-5.6-sol"))

    assert records(chat(cache.wrap(model, compact=compact).invoke, 5))
    assert [(r.provider, r.write_tokens) for r in summaries(fake)] == [("openai", 0)]
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


@pytest.mark.parametrize(("pause", "writer"), [(60, "sonnet"), (4000, "haiku")])
def test_a_cheaper_model_writes_it_when_the_cache_is_cold(fake, cache, model, pause, writer):
    haiku = fake.chat_model("anthropic:claude-haiku-4-5", max_tokens=2048)
    send = cache.wrap(model, compact=Compaction(20_000, 1_500, cold_model=haiku)).invoke
    history = chat(send, 8, tokens=2000)
    fake.clock.advance(pause)

    chat(send, 1, history, tokens=2000)

    assert [writer in r.model for r in summaries(fake)] == [True]


def long_pause(fake, model, keep_alive):
    cache = LangCache(clock=fake.clock, keep_alive=keep_alive, ttl="5m")
    send = cache.wrap(model, compact=Compaction(200_000, 2_000, early=50_000)).invoke
    for tokens in range(1000, 1004):  # conversations here come back after nearly two hours
        chat(send, 4, tokens=tokens, between=lambda: fake.clock.advance(6_600))
    history = chat(send, 3, tokens=20_000)

    fake.clock.advance(6_600)
    return cache, send, history


def test_a_summary_from_a_pause_serves_no_other_branch(fake, model):
    _, send, history = long_pause(fake, model, keep_alive=True)
    assert summaries(fake)
    history[-2].content += " Or rather not."

    chat(send, 1, history)

    assert len(summaries(fake)) == 2


@pytest.mark.parametrize("keep_alive", [False, True])
def test_a_pause_ends_in_a_summary_only_with_keep_alive(fake, model, keep_alive):
    cache, send, history = long_pause(fake, model, keep_alive)
    in_pause = summaries(fake)
    chat(send, 2, history)

    assert [r.read_tokens > 40_000 for r in in_pause] == [True] * keep_alive
    assert len(summaries(fake)) == len(records(history)) == 1
    assert GIST.encode() in fake.requests[-1].raw and fake.requests[-1].read_tokens > 20_000
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)


@pytest.mark.parametrize(
    ("ever", "soon", "ping_cost", "best"),
    [
        (0.9, 0.8, 5, "ping"),
        (0.9, 0.8, None, "compact"),
        (0.9, 0.05, 5, "compact"),
        (0.05, 0.01, 5, "lapse"),
    ],
)
def test_the_three_ways_to_meet_a_lapse(ever, soon, ping_cost, best):
    costs = Lapse(warm_summary=10, cold_summary=90, rewrite=20)
    assert before_lapse(costs, ever=ever, soon=soon, ping_cost=ping_cost) == best
