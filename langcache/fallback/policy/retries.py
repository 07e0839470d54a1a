"""Decides, after each failure of a call, whether to wait, to switch routes or to give up."""

from collections.abc import Sequence
from typing import NamedTuple

from langcache.fallback.policy import switching
from langcache.fallback.policy.circuit_breaker import SLOW_FAILURE_S
from langcache.fallback.policy.route_selection import (
    RouteCandidate,
    Situation,
    choose,
    fits,
    patience,
)
from langcache.planning.failures import ErrorKind, Failure

TOKEN_DOUBT = 1.25
"""Tokens are reckoned at four characters, and plain prose can run to five."""


class Step(NamedTuple):
    """The next attempt."""

    route: str
    reason: str | None = None
    pause: float = 0.0
    last_resort: bool = False
    final: bool = False
    """It is the route's one try after all its retries."""


class Failed(NamedTuple):
    """An attempt that failed."""

    route: str
    failure: Failure
    at: float
    final: bool = False


def first_step(situation: Situation) -> Step:
    """Choose a call's first route, with any short wait that its provider has asked for."""
    name, reason = choose(situation, situation.routes)
    asked = situation.route(name).health.retry_after_until - situation.now
    return Step(name, reason, asked if 0 < asked <= situation.limits.max_wait else 0.0)


def next_step(situation: Situation, failed: Sequence[Failed], began: float) -> Step | None:
    """Choose what follows these failures, if there were any. `None` if nothing is left to try."""
    if not failed:
        return first_step(situation)
    tried, last = {each.route for each in failed}, failed[-1]
    untried = [route for route in situation.routes if route.name not in tried]
    able = [route for route in untried if fits(situation, route) and not route.lacks]
    if not able:
        return _last_resort(situation, failed, untried)
    here, there = situation.route(last.route), situation.route(choose(situation, able).route)
    if last.failure.kind == ErrorKind.TRANSIENT:
        seconds = patience(situation, here, there)
        # An outage that others have watched for longer than that is no blip.
        deadline = min(began, here.health.since or began) + seconds
        if (pause := _pause(situation, failed, last, deadline)) is not None:
            return Step(here.name, f"waited: what is warm here is worth {seconds:.1f} s", pause)
    reason = f"{here.name} failed ({last.failure.kind})"
    if here.quote and there.quote and there.quote.priced:
        cost = switching.switch_cost(here.quote, there.quote)
        reason += f"; a cold miss of ${cost:.4f} is expected" if cost else ""
    return Step(there.name, reason)


def outgrown_window(situation: Situation, failed: Sequence[Failed]) -> int | None:
    """Find the largest window of the routes that overflowed, or were skipped for their size."""
    kinds = {each.route: each.failure.kind for each in failed}
    windows = [
        route.window or situation.tokens // 2
        for route in situation.routes
        if kinds.get(route.name, ErrorKind.OVERFLOW) == ErrorKind.OVERFLOW
    ]
    return max(windows, default=0) or None


def _last_resort(
    situation: Situation, failed: Sequence[Failed], skipped: Sequence[RouteCandidate]
) -> Step | None:
    """Ask whichever route may recover first, and then those that were skipped on a guess."""
    latest = {each.route: each for each in failed}
    steps = [
        Step(name, "waited: every route has failed", pause, last_resort=True)
        for name, last in latest.items()
        if (pause := _pause_as_last_resort(situation, failed, last)) is not None
    ]
    if steps:
        return min(steps, key=lambda step: (step.pause, latest[step.route].at))
    # `with_fallbacks` comes to a backup only after the primary's retries, when it may be well.
    for name, last in latest.items():
        route, long_ago = situation.route(name), situation.now - last.at > SLOW_FAILURE_S
        quick = last.failure.kind == ErrorKind.TRANSIENT and route.health.took_s < SLOW_FAILURE_S
        if route.sdk_retries and quick and long_ago and not last.final:
            return Step(
                name, "tried once more: every route has failed", last_resort=True, final=True
            )
    for route in skipped:
        if fits(situation, route) or situation.tokens <= TOKEN_DOUBT * (route.window or 0):
            return Step(route.name, "tried in spite of its profile: no other route is left")
    return None


def _pause_as_last_resort(
    situation: Situation, failed: Sequence[Failed], last: Failed
) -> float | None:
    """Within `max_wait`, or else for a retry that the route's SDK would have made."""
    route, transient = situation.route(last.route), last.failure.kind == ErrorKind.TRANSIENT
    deadline = failed[0].at + situation.limits.max_wait
    if transient and (pause := _pause(situation, failed, last, deadline)) is not None:
        return pause
    if _count(failed, route.name) <= route.sdk_retries and (
        transient or last.failure.status == 429
    ):
        return _backoff(failed, last, situation.now, situation.now + route.sdk_wait_s)
    return None


def _pause(
    situation: Situation, failed: Sequence[Failed], last: Failed, deadline: float
) -> float | None:
    if len(failed) - len({each.route for each in failed}) >= situation.limits.max_retries:
        return None
    return _backoff(failed, last, situation.now, deadline)


def _backoff(failed: Sequence[Failed], last: Failed, now: float, deadline: float) -> float | None:
    asked = last.failure.retry_after
    asked = asked and max(0.0, last.at + asked - now)
    return switching.next_pause(_count(failed, last.route), asked, deadline - now)


def _count(failed: Sequence[Failed], name: str) -> int:
    return sum(each.route == name for each in failed)
