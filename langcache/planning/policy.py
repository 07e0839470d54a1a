"""Decides how much of a request to write, by its call site's shadow bills."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.costs import Rates
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import WHOLE, Place
from langcache.planning.records import ALL_LOST, INTACT
from langcache.planning.shadow import (
    Bills,
    Phase,
    ShadowWrite,
    WritePolicy,
    choose_policy,
    due_at,
    pooled,
)

UNSURE = 0.25
"""A skipped write counts for so much where other workers exist. Of four, only one would see the
request that could have read it."""
INTACT_PHASES = (Phase.SECOND, Phase.LATER)
"""A conversation that has kept its past borrows no evidence from those that have not."""
REASONS = {
    WritePolicy.NOTHING: "nothing here is sent again often enough",
    WritePolicy.REPEATED: "new text here is seldom sent again",
    WritePolicy.HEAD: "the history here is seldom sent again",
    WritePolicy.BEFORE_TAIL: "the last part here is seldom sent again",
    WritePolicy.ALL: "nothing speaks against writing it all",
}
"""For the ledger."""


class WriteChoice(NamedTuple):
    """How far one request writes."""

    policy: WritePolicy
    end: Place | None
    before_tail: Place | None
    write: ShadowWrite | None = None
    surplus: float = 0.0
    """What it adds to `Site.surplus`."""


def write_ends(lookup: CacheLookup, window: float) -> dict[WritePolicy, Place | None]:
    """Find where each policy would end its write. A prefix can be read for `window` seconds."""
    prompt, repeated = lookup.prompt, None
    for place, entry in lookup.seen.items():
        if entry.expires > lookup.now or lookup.now - entry.sent_at <= window:
            repeated = max(place, repeated or place)
    return {
        WritePolicy.NOTHING: lookup.warm,
        WritePolicy.REPEATED: repeated,
        WritePolicy.HEAD: prompt.head_end,
        WritePolicy.BEFORE_TAIL: _before_tail(lookup),
        WritePolicy.ALL: prompt.end,
    }


def choose_write(lookup: CacheLookup, rates: Rates, ttl: int, window: float) -> WriteChoice:
    """Choose how far to write with `ttl`. With pings, an entry lasts for `window` seconds."""
    places, rules = write_ends(lookup, window), lookup.route.rules
    furthest, end = list[Place | None](), None
    ends = []
    for place in map(places.__getitem__, WritePolicy):  # none writes less than the one before it
        end = max(place, end or place) if place else end
        furthest.append(end)
        ends.append(lookup.prompt.prefixes[end].tokens if end else 0)
    if not rules.max_marks or lookup.tokens < rules.min_tokens:
        return WriteChoice(WritePolicy.ALL, end, places[WritePolicy.BEFORE_TAIL])
    bills_key, due = (_phase(lookup), ttl), due_at(lookup.now, window)
    write = ShadowWrite(lookup.site.learners, bills_key, due, tuple(ends), 1.0)
    # Beside an automatic cache, unwritten text is no cheaper: see `exclusion`.
    policy, surplus = (
        (WritePolicy.ALL, 0.0) if rules.unmarked_read else _follow(lookup, write, rates)
    )
    if policy < WritePolicy.ALL and lookup.others_exist:
        write = replace(write, weight=UNSURE)
    return WriteChoice(policy, furthest[policy], places[WritePolicy.BEFORE_TAIL], write, surplus)


def _phase(lookup: CacheLookup) -> Phase:
    previous, lost = lookup.previous, lookup.lost
    if previous is None:
        return Phase.JOINED if lookup.prompt.turn else Phase.FIRST
    if lost == ALL_LOST:
        return Phase.LOST_AGAIN if previous.lost == ALL_LOST else Phase.LOST
    if lost == INTACT:
        return Phase.SECOND if previous.fresh and not previous.turn else Phase.LATER
    return Phase.JOINED if lost is None else Phase.TAIL_LOST


def _before_tail(lookup: CacheLookup) -> Place | None:
    prompt, last = lookup.prompt, len(lookup.prompt.blocks) - 1
    if cuts := prompt.cuts.get(last):
        return last, cuts[-1]
    if prompt.open_turn:
        return prompt.end
    return prompt.request_end(last + 1 - max(1, lookup.tail_blocks))


def _follow(lookup: CacheLookup, write: ShadowWrite, rates: Rates) -> tuple[WritePolicy, float]:
    """The policy to follow, and what that adds to the site's surplus."""
    site, now, (phase, ttl) = lookup.site, lookup.now, write.bills_key

    def evidence() -> Iterator[Bills]:
        for record in site.variant, site.site:
            if own := record.bills.get(write.bills_key):
                yield own.at(now)
            if phase not in INTACT_PHASES:
                yield pooled(each.at(now) for (_, its), each in record.bills.items() if its == ttl)

    policy = choose_policy(evidence, write.ends, rates, ttl)
    if policy < WritePolicy.ALL or lookup.prompt.turn or not lookup.prompt.cuts:
        return policy, 0.0
    # A divided call reads what stock caching would write, and that can pay for a guess that its
    # tail is not needed. If it is needed, it is paid for in full once more, in place of a read.
    saved = rates.miss_cost(_saved_by_division(lookup), ttl)
    risked = (write.ends[WritePolicy.ALL] - write.ends[WritePolicy.BEFORE_TAIL]) * (
        rates.input - rates.read
    )
    # Another worker may send a follow-up in another layout, and so lose a whole prompt.
    needed = risked + rates.miss_cost(write.ends[WritePolicy.ALL], ttl) - site.variant.surplus
    if not saved or saved < needed:
        return policy, saved
    policy = choose_policy(evidence, write.ends, rates, ttl, assumed=WritePolicy.BEFORE_TAIL)
    return policy, min(saved - risked * (policy < WritePolicy.ALL), needed)


def _saved_by_division(lookup: CacheLookup) -> int:
    """The tokens that a divided call reads, and that stock caching would write."""
    prompt, warm = lookup.prompt, lookup.warm
    if warm is None and lookup.layout.reuses_cuts and not lookup.site.variant.calls:
        warm = max(prompt.cuts), prompt.cuts[max(prompt.cuts)][-1]  # a sibling is writing it
    if warm is None or warm[1] == WHOLE:
        return 0
    return prompt.prefixes[warm].tokens - prompt.head_tokens * (warm[0] >= prompt.history_start)
