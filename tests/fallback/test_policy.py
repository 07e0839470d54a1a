"""The circuit breaker, the choice of a route, and retries."""

import pytest
from msgspec.structs import replace

from langcache.fallback.policy import circuit_breaker as breaker
from langcache.fallback.policy.circuit_breaker import HEALTHY, Health, Pending
from langcache.fallback.policy.retries import Failed, first_step, next_step, outgrown_window
from langcache.fallback.policy.route_selection import (
    Limits,
    RouteCandidate,
    Situation,
    needs_quote,
)
from langcache.planning.context import Quote
from langcache.planning.costs import Rates
from langcache.planning.failures import ErrorKind, Failure

NOW = 1000.0
RATES = Rates(input=2e-6, read=2e-7, output=1e-5)
COLD, WARM = (Quote("p", "m", 100_000, warm, None, 300, RATES, True) for warm in (0, 100_000))
OVERLOAD, UNKNOWN = Failure(ErrorKind.TRANSIENT, 529), Failure(ErrorKind.UNKNOWN, 400)
OPEN = Health(3, NOW - 100, NOW - 1, 0, NOW + 30)


def situation(a=None, b=None, **known):
    routes = [RouteCandidate("a", **a or {}), RouteCandidate("b", **b or {})]
    return Situation(routes=routes, now=NOW, **known)


@pytest.mark.parametrize(
    ("failures", "took_s", "open_s"),
    [
        ([OVERLOAD] * 2, 0, 0),
        ([OVERLOAD] * 3, 0, 5),
        ([OVERLOAD] * 2, 10, 10),
        ([OVERLOAD] * 2, 600, 60),
        ([UNKNOWN] * 9, 0, 0),
        ([Failure(ErrorKind.DENIED)], 0, 120),
        ([OVERLOAD._replace(retry_after=10**6)], 0, 3600),
    ],
)
def test_how_long_a_circuit_opens(failures, took_s, open_s):
    health = HEALTHY
    for failure in failures:
        health = breaker.after_failure(health, failure, took_s, NOW)
    assert max(0, health.circuit_open_until - NOW) == open_s


def test_a_probe_keeps_others_away():
    assert breaker.after_probe(OPEN, NOW + 40).circuit_open_until == NOW + 70


@pytest.mark.parametrize(
    ("silences", "slowest_s", "stalled"),
    [
        ([119], 0, False),
        ([120], 0, True),
        ([90, 59], 0, False),
        ([90, 60], 0, True),
        ([400], 300, False),
    ],
)
def test_silence(silences, slowest_s, stalled):
    pending = Pending(tuple(NOW - silence for silence in silences), slowest_s)
    assert (breaker.after_silence(HEALTHY, pending, 120, NOW).circuit_open_until > NOW) == stalled


def test_one_slow_answer_is_forgotten():
    pending = breaker.after_answer(Pending((1, 2)), 500)
    for _ in range(300):
        pending = breaker.after_answer(pending, 2)
    assert pending.sent_at == () and pending.slowest_s < 30


@pytest.mark.parametrize(
    ("given", "route"),
    [
        (situation(), "a"),
        (situation({"health": OPEN}), "b"),
        (situation({"health": OPEN}, {"health": OPEN}), "a"),
        (situation({"lacks": "images"}), "b"),
        (situation({"window": 10}, tokens=11), "b"),
        (situation({"window": 10}, tokens=11, current="a"), "a"),
        (situation({"quote": COLD}, {"quote": WARM}, current="b"), "b"),
        (situation({"quote": WARM}, {"quote": WARM}, current="b"), "a"),
        (situation({"quote": COLD}, {"quote": WARM}, current="b", stayed_s=1800), "a"),
        (situation({"quote": COLD}, {"quote": WARM}, current="b", rewritten=True), "a"),
        (situation({"quote": COLD}, {"quote": WARM}, by_cost=True), "b"),
    ],
)
def test_the_first_route(given, route):
    assert first_step(given).route == route


@pytest.mark.parametrize(("tried_s_ago", "route"), [(1, "b"), (2, "a")])
def test_warm_conversations_take_turns_to_probe(tried_s_ago, route):
    health = replace(OPEN, tried_at=NOW - tried_s_ago)
    assert first_step(situation({"health": health, "quote": WARM}, current="a")).route == route


@pytest.mark.parametrize(
    ("quote", "failure", "step"),
    [(WARM, OVERLOAD, ("a", 0.5)), (COLD, OVERLOAD, ("b", 0)), (WARM, UNKNOWN, ("b", 0))],
)
def test_wait_or_switch(quote, failure, step):
    found = next_step(situation({"quote": quote}), [Failed("a", failure, NOW)], NOW)
    assert (found.route, found.pause) == step


@pytest.mark.parametrize(("owed", "asked", "pause"), [(0, 40, None), (2, 40, 40), (2, 121, None)])
def test_the_last_resort_waits_as_long_as_an_sdk_would(owed, asked, pause):
    failed = [Failed("a", OVERLOAD._replace(retry_after=asked), NOW), Failed("b", UNKNOWN, NOW)]
    step = next_step(
        situation({"sdk_retries": owed, "sdk_wait_s": 120}, limits=Limits(max_retries=0)),
        failed,
        NOW,
    )
    assert (step and step.pause) == pause


def test_a_backup_that_was_given_up_long_ago_gets_one_more_try():
    given = situation(b={"sdk_retries": 2})
    failed = [*[Failed("b", OVERLOAD, NOW - 40)] * 3, Failed("a", UNKNOWN, NOW)]
    assert next_step(given, failed, NOW - 40).final
    assert next_step(given, [*failed, Failed("b", OVERLOAD, NOW - 20, True)], NOW - 40) is None


@pytest.mark.parametrize(("tokens", "tried"), [(1200, True), (1300, False)])
def test_a_window_that_the_prompt_may_yet_fit_is_tried_last(tokens, tried):
    given, failed = situation(b={"window": 1000}, tokens=tokens), [Failed("a", UNKNOWN, NOW)]
    assert bool(next_step(given, failed, NOW)) == tried
    assert outgrown_window(given, failed) == 1000


@pytest.mark.parametrize(("tokens", "needed"), [(1200, False), (1300, True)])
def test_a_cold_route_is_quoted_again_once_the_prompt_has_grown(tokens, needed):
    cold = Quote("p", "m", 1000, 0, None, 300, RATES, True)
    recalled = {"a": cold, "b": cold._replace(tokens=tokens)}
    assert needs_quote("a", recalled, "b", NOW, pings=False) == needed
