"""Chooses a request's markers: how far to write, for how long, and where each one goes."""

from typing import NamedTuple

from langcache.planning.costs import Rates
from langcache.planning.exclusion import markers_pay
from langcache.planning.head_lifetime import lasting_head
from langcache.planning.lifetime.ttl import TTL_BILLS, choose_ttl
from langcache.planning.lookup import CacheLookup
from langcache.planning.pauses import ConversationTiming
from langcache.planning.placement import Target, place_markers, reaches
from langcache.planning.policy import REASONS, WriteChoice, choose_write
from langcache.planning.prompt import Place
from langcache.planning.records import INTACT
from langcache.planning.rules import HOUR
from langcache.planning.shadow import WritePolicy
from langcache.planning.tables import Snapshot

DROPPED_SOON = "this history is about to be dropped"
SMALL_HEAD = 0.25
"""The read of a head may be given up for the long TTL if it is at most this share of a prompt.

That costs a quarter of one miss, and the conversation would otherwise miss after every pause."""


class Markers(NamedTuple):
    """The markers of one request, and why."""

    by_place: dict[Place, int]
    """The TTL of each, in the order of the prompt."""
    reason: str
    choice: WriteChoice | None = None


class Lifetimes(NamedTuple):
    """What the choice of a TTL depends on."""

    offered: tuple[int, ...]
    timing: ConversationTiming | None
    keep_alive: bool


def choose_markers(
    lookup: CacheLookup, rates: Rates, lifetimes: Lifetimes, snapshot: Snapshot
) -> Markers:
    """Choose the markers for a request in mode optimize."""
    offered = lifetimes.offered
    if lookup.context.kind != "call" or lookup.context.last_use:
        end, reason = _fixed_end(lookup)
        return Markers(place_markers(lookup, Target(end, offered[0], offered)), reason)
    passes_head = _could_pass_head(lookup, offered)
    ttl = _ttl(lookup, rates, lifetimes, None if passes_head else lookup.warm, snapshot)
    choice = choose_write(lookup, rates, ttl, max(ttl, HOUR) if lifetimes.keep_alive else ttl)
    if passes_head and ttl > offered[0] and choice.policy == WritePolicy.ALL and choice.end:
        return Markers({choice.end: ttl}, REASONS[choice.policy], choice)
    target = Target(choice.end, ttl, offered, lasting_head(lookup, rates), choice.before_tail)
    markers = place_markers(lookup, target)
    has_automatic_cache = lookup.route.rules.unmarked_read and not lookup.prompt.given_markers
    if has_automatic_cache and not markers_pay(markers, lookup, rates):
        return Markers({}, "the automatic cache costs less here", choice)
    return Markers(markers, REASONS[choice.policy], choice)


def as_sent(lookup: CacheLookup) -> Markers:
    """Find where the caller's own request may write. The provider's counts show whether it did."""
    prompt, markers = lookup.prompt, dict(lookup.prompt.given_markers)
    if prompt.end:
        markers.setdefault(prompt.end, prompt.requested_ttl or lookup.route.rules.ttls[0])
    return Markers(dict(sorted(markers.items())), "")


def _fixed_end(lookup: CacheLookup) -> tuple[Place | None, str]:
    """For a request whose future is known, so that no bills are needed."""
    prompt, kind = lookup.prompt, lookup.context.kind
    if kind == "prewarm":  # its last message is a placeholder
        return prompt.markable(len(prompt.blocks) - 2), "written ahead of traffic"
    if kind == "summary":
        # With nothing known of it here, another process has most likely just written its history.
        return lookup.warm if lookup.seen else lookup.last_turn_end, DROPPED_SOON
    return prompt.head_end, DROPPED_SOON


def _could_pass_head(lookup: CacheLookup, offered: tuple[int, ...]) -> bool:
    """Whether a conversation has only a small head to read, which others keep at the short TTL.

    A write gets no longer TTL than the entry that it builds on, so it could never have the hour.
    """
    prompt, warm, end = lookup.prompt, lookup.warm, lookup.prompt.end
    if not (warm and end and warm[0] < prompt.history_start and lookup.lost == INTACT):
        return False
    is_small = lookup.warm_tokens < lookup.tokens * SMALL_HEAD
    is_unread = not (prompt.given_markers or reaches(prompt, [end], warm, lookup.route.rules))
    return is_small and is_unread and lookup.seen[warm].ttl < offered[-1]


def _ttl(
    lookup: CacheLookup, rates: Rates, lifetimes: Lifetimes, warm: Place | None, snapshot: Snapshot
) -> int:
    offered, timing, _ = lifetimes
    bills = snapshot.get(TTL_BILLS, lookup.site.key + lookup.route.key) if offered[1:] else None
    if bills is None or timing is None:
        return offered[0]
    ttl = offered[-1]
    if warm:
        new = lookup.tokens - lookup.warm_tokens
        ttl = choose_ttl(
            bills, timing, rates, offered, new_tokens=new, warm_ttl=lookup.seen[warm].ttl
        )
    # A head that has the long TTL binds no conversation to it.
    if warm is None or (warm[0] < lookup.prompt.history_start and ttl > offered[0]):
        ttl = choose_ttl(bills, timing, rates, offered, new_tokens=lookup.tokens, warm_ttl=None)
    return ttl
