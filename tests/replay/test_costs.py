"""What whole runs of traffic cost."""

import random
import runpy
from functools import cache
from math import ceil

import pytest

from benchmarks.lifetime import SHAPES, best_timer, conversation, fixed, load, synthetic
from langcache.replay import Conversation, Request, claude_rates, replay
from langcache.replay.baselines import floor_cost
from langcache.replay.worker import Simulation
from tests.needs import shared

TRACES = ["claude_code_weka", "claude_code_weka_subagents", "chat_mooncake"]


def test_a_small_conversation_costs_what_it_does_on_paper():
    totals = replay([conversation([60, 400], size=1000, growth=100, tools=True)])
    assert totals.uncached == 3300
    assert totals.stock_short == pytest.approx(1250 + (50 + 125) + 1500)
    assert totals.stock_long == pytest.approx(2000 + (50 + 200) + (55 + 200))
    assert totals.langcache.total == pytest.approx(totals.stock_short)
    assert totals.keep_alive.useful_pings == pytest.approx(55)
    assert totals.keep_alive.expired == 0
    assert totals.floor == pytest.approx(1250 + (50 + 125) + 55 + (55 + 100))


def test_a_reply_that_outlasts_the_entry_is_not_pinged():
    requests = [Request(0, 1000, 0, "tool", duration=320), Request(400, 1000, 1000)]
    assert replay([Conversation(requests, claude_rates(0.05))]).keep_alive.expired == 1250


def test_a_head_is_written_once_for_all_who_share_it():
    requests = [Request(60 * n, 10_100, head="system", head_tokens=10_000) for n in range(10)]
    totals = replay([Conversation([each], claude_rates(0.05)) for each in requests])
    head = 12_500 + 9 * 500
    assert (totals.stock_short, totals.floor) == pytest.approx((head + 1250, head + 1000))
    assert totals.floor <= totals.langcache.total <= totals.stock_short


def test_a_request_that_cannot_be_pinged_is_not():
    requests = [Request(400 * n, 1000, 1000, "tool", pingable=False) for n in range(9)]
    assert replay([Conversation(requests, claude_rates(0.05))]).keep_alive.pings == 0


def floor_token_by_token(each):
    steps, rates = list(each.steps()), each.rates

    @cache
    def least(position, index, ttl):
        _, gap, reused = steps[index]
        plain = rates.read if ttl else 1
        if position >= reused:
            return plain
        options = [plain + least(position, index + 1, None)]
        for held in (300, 3600):
            price = rates.read if held == ttl else rates.write(held)
            pings = max(0, ceil(gap / held) - 1)
            options.append(price + pings * rates.read + least(position, index + 1, held))
        return min(options)

    carried = [0, *(reused for _, _, reused in steps)]
    return sum(
        least(position, index, None)
        for index, (request, _, _) in enumerate(steps)
        for position in range(carried[index], request.tokens)
    )


@pytest.mark.parametrize("seed", range(30))
def test_the_floor_is_each_token_s_cheapest_path_and_no_policy_beats_it(seed):
    rng, at, requests = random.Random(seed), 0, []
    for _ in range(12):
        at += rng.choice([0, 20, 300, 400, 3000, 9000])
        requests.append(Request(at, rng.randrange(20), rng.randrange(30), rng.choice([None, "t"])))
    each = Conversation(requests, claude_rates(rng.choice([0, 0.025, 0.1, 0.5, 1])))
    assert floor_cost(each) == pytest.approx(floor_token_by_token(each))
    totals = replay([each])
    others = [totals.uncached, totals.stock_short, totals.langcache.total, totals.keep_alive.total]
    assert totals.floor <= min(others) + 1e-9


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spacing", [10, 1800])
def test_no_shape_of_traffic_costs_more_than_stock(shape, spacing):
    traffic = synthetic(shape, 60, spacing, seed=7)
    assert Simulation(traffic).cost(keep_alive=False).total <= 1.02 * fixed(traffic, 300)


@pytest.mark.parametrize("where", [0, 1, 9, 18])
@pytest.mark.parametrize("pause", [400, 3000, 8000])
def test_one_long_pause_does_not_change_a_short_run(where, pause):
    traffic = [conversation([pause if turn == where else 20 for turn in range(19)])]
    assert Simulation(traffic).cost(keep_alive=False).total == pytest.approx(fixed(traffic, 300))


@pytest.mark.parametrize("name", TRACES)
def test_recorded_traces(name):
    read, path = 0.05, shared(f"data/traces/{name}.jsonl.gz")
    reference = runpy.run_path(str(shared("tools/trace_costs.py")))
    steps, traffic = reference["load"](path), load(path, read)
    totals = replay(traffic)
    stock = [sum(reference["fixed"](each, read, ttl) for each in steps) for ttl in (300, 3600)]
    assert [totals.stock_short, totals.stock_long] == pytest.approx(stock)
    assert totals.floor == pytest.approx(sum(reference["floor"](each, read) for each in steps))
    assert totals.langcache.total < min(stock) * (1 if name == "chat_mooncake" else 1.03)
    assert totals.keep_alive.total < 1.02 * best_timer(traffic)


def test_keep_alive_is_near_the_best_timer_from_a_cold_start():
    traffic = load(shared("data/second/traces/claude_code_weka.jsonl.gz"), 0.05)[:120]
    assert Simulation(traffic).cost(keep_alive=True).total < 1.02 * best_timer(traffic)
