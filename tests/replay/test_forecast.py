"""The forecasts of keep-alive and compaction, from the ledger's records."""

import pytest
from msgspec.structs import replace

from benchmarks.lifetime import conversation
from benchmarks.sessions import STOCK, TUNED, LiveRun, bills_of
from langcache import LangCache
from langcache.providers.prices import Prices
from langcache.replay.forecast import forecast
from langcache.testing import FakeProvider
from tests.helpers import converse

NAMES = ("keep_alive", "compaction", "keep_alive_and_compaction")


def records(turns, tokens, pause, spec="anthropic:claude-sonnet-5-5", **options):
    fake = FakeProvider(keep_bodies=False)
    with LangCache(clock=fake.clock, **{"mode": "optimize"} | options) as cache:
        model = cache.wrap(fake.chat_model(spec))
        converse(model, turns, tokens=tokens, between=lambda: fake.clock.advance(pause))
    return cache.report().calls


@pytest.fixture(scope="module")
def long_and_slow():
    return records(16, 10_000, 400)


def test_no_records_have_no_forecast():
    assert forecast([], Prices()) == dict.fromkeys(NAMES)


def test_short_and_quick_traffic_only_pays_for_pings():
    found = forecast(records(6, 2000, 5), Prices())
    assert found["compaction"] == 1 < found["keep_alive"] == found["keep_alive_and_compaction"]


def test_long_and_slow_traffic_gains_from_each(long_and_slow):
    found = forecast(long_and_slow, Prices())
    assert 0 < found["keep_alive"] < found["compaction"] < 1


@pytest.mark.parametrize(("on", "other"), [NAMES[:2], NAMES[1::-1]])
def test_a_setting_that_was_on_changes_nothing(long_and_slow, on, other):
    found = forecast([replace(call, features=(on,)) for call in long_and_slow], Prices())
    assert found[on] == 1
    assert found[other] == found["keep_alive_and_compaction"] != 1


def test_no_saving_is_promised_on_misses_that_were_not_paid_for(long_and_slow):
    cheap = [replace(call, optimize_input_cost_usd=0.01) for call in long_and_slow]
    assert forecast(cheap, Prices()) == dict.fromkeys(NAMES)


def test_a_sample_keeps_the_dear_conversation_and_weighs_the_rest(long_and_slow, monkeypatch):
    short = records(2, 10_000, 5)
    crowd = [
        replace(call, at=call.at + 10 * n, conversation=str(n), site="other")
        for n in range(150)
        for call in short
    ]
    whole = forecast(crowd + long_and_slow, Prices())
    monkeypatch.setattr("langcache.replay.forecast.SAMPLE", 100)
    assert whole["compaction"] < 0.9
    assert forecast(crowd + long_and_slow, Prices()) == pytest.approx(whole, rel=0.1)


def test_the_forecasts_and_the_replay_are_what_really_running_costs():
    gaps = [20] * 9 + [700] + [20] * 9 + [6000] + [20] * 5
    sessions = [conversation(gaps, size=12_000, growth=5_000, tools=True)]
    requests = [replace(each, head_tokens=8_000) for each in sessions[0].requests]
    sessions = [replace(sessions[0], requests=requests)]
    real = {name: LiveRun(name).play(sessions).cost_usd for name in (*NAMES, TUNED)}
    observed, replayed = LiveRun(STOCK).play(sessions), bills_of(sessions)
    report = observed.cache.report()
    for name in NAMES[:2]:
        assert report.forecast[name] == pytest.approx(real[name], rel=0.1)
    for name, cost in real.items():
        expected = replayed[name][0].total / replayed[STOCK][0].total
        assert cost / observed.cost_usd == pytest.approx(expected, rel=0.1), name
    assert real["keep_alive_and_compaction"] < 0.9 * observed.cost_usd
