"""Chooses what to try next when a provider refuses a request, and remembers what worked."""

from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.context import Allowed
from langcache.planning.records import ROUTES, RouteState
from langcache.planning.rules import DAY, HOUR
from langcache.planning.tables import PRIVATE, Snapshot, Update

REFUSALS_TO_STOP = 2
"""One refusal that names no field may be chance, which must not cost an hour's caching."""
DROP_OPTION = "block_binding"
"""Claude's field that has it drop the thinking whose prompt has changed, and answer."""


class Refusal(NamedTuple):
    """A refused request. If it names no field of ours and no reasoning, anyone may be at fault."""

    field: str | None = None
    """A field that langcache added."""
    reasoning: bool = False
    """Stored reasoning is the cause."""
    edited: bool = False
    """That reasoning is whole, but the prompt before it has changed."""
    message: int | None = None
    """Which message holds it."""
    overflow: bool = False


class Changes(NamedTuple):
    """How a refused request differed from the application's, and what else could be done to it."""

    any: bool = False
    layout: bool = False
    appended: str | None = None
    """The least widely accepted of the forms that `append_only` used."""
    drop_option: bool = False
    takes_drop_option: bool = False
    reasoning_to_leave_out: int | None = None
    """How much more to leave out next, if repairs are allowed and there is more."""


def next_remedy(refusal: Refusal, sent: Changes, allowed: Allowed) -> Allowed | None:
    """Choose the changes that the next attempt may make. `None` gives the caller the error.

    Each remedy allows less than the last, or leaves out more, so the attempts come to an end.
    """
    if refusal.overflow:  # only appending makes a prompt longer
        return allowed._replace(append=False) if sent.appended else None
    if refusal.reasoning:
        return _for_reasoning(refusal, sent, allowed)
    if refusal.field and refusal.field not in allowed.without:
        return allowed._replace(without=allowed.without | {refusal.field})
    if sent.drop_option:
        return allowed._replace(without=allowed.without | {DROP_OPTION})
    if sent.appended:
        return allowed._replace(append=False, without=allowed.without | {sent.appended})
    return allowed._replace(markers=False, append=False) if sent.any and allowed.markers else None


def _for_reasoning(refusal: Refusal, sent: Changes, allowed: Allowed) -> Allowed | None:
    if refusal.edited and sent.takes_drop_option and not (sent.drop_option or allowed.drop_option):
        return allowed._replace(drop_option=True)
    if sent.reasoning_to_leave_out is not None:
        return allowed._replace(left_out=sent.reasoning_to_leave_out)
    if sent.layout or sent.appended:  # markers are no part of what thinking is bound to
        return allowed._replace(layout=False, append=False)
    return None


def first_attempt(route: RouteState, now: float) -> Allowed:
    """Choose the changes that a call starts with, by what its route has lately refused."""
    if not (route.refused_until or route.unchanged_until):
        return _ANY_CHANGE
    plain = route.unchanged_until > now
    return Allowed(markers=not plain, append=not plain, without=route.refused(now))


def route_state(route: bytes, snapshot: Snapshot) -> RouteState:
    """Read what this process has found out about a route."""
    return snapshot.get(ROUTES, PRIVATE + route) or _NEW_ROUTE


def learned(route: bytes, first: Allowed, last: Allowed, now: float) -> Update:
    """Remember on the route what a call had to give up, between its first attempt and its last."""

    def learn(old: RouteState | None) -> RouteState:
        state = old or _NEW_ROUTE
        if first.markers and not last.markers:  # so nothing else that was given up is to blame
            count = state.unexplained_refusals + 1
            until = now + HOUR if count >= REFUSALS_TO_STOP else 0.0
            return replace(state, unexplained_refusals=count, unchanged_until=until)
        refused = dict.fromkeys(last.without - first.without, now + HOUR)
        return replace(
            state,
            refused_until=state.refused_until | refused,
            checks_thinking_until=now + DAY if last.drop_option else state.checks_thinking_until,
            unexplained_refusals=0,
        )

    return ROUTES.change(PRIVATE + route, learn)


_NEW_ROUTE, _ANY_CHANGE = RouteState(), Allowed()
