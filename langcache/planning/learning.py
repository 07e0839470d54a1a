"""What an answered request teaches its call site, as changes to apply to the site's records."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.head_lifetime import hour_lead
from langcache.planning.lifetime.ttl import TTL_BILLS, Reuse, TtlBills, bill_ttls
from langcache.planning.lookup import CacheLookup
from langcache.planning.pauses import ConversationTiming
from langcache.planning.planner import Plan
from langcache.planning.records import ENTRIES, SITES, Site
from langcache.planning.rules import DAY
from langcache.planning.shadow import (
    NO_BILLS,
    Bills,
    BillsKey,
    Phase,
    ShadowWrite,
    WritePolicy,
    with_write,
)
from langcache.planning.tables import Snapshot, Update
from langcache.planning.usage import Usage

ESTIMATE_ERROR = 0.2
"""By this share a count of characters can misjudge where in a prompt a provider's read ended."""
_PHASE_BEFORE = {1: Phase.FIRST, 2: Phase.SECOND}
"""By a request's turn: the phase of the request before it, unless that was a later one."""
_NEW_SITE, _NEW_TTL_BILLS = Site(), TtlBills()


class Credit(NamedTuple):
    """How much of an earlier shadow write a request has read."""

    write: ShadowWrite
    read: int
    final: bool = False
    """Its conversation has gone on, so the rest will not be read."""


def read_from_others(plan: Plan, read: int, snapshot: Snapshot) -> bool:
    """Say whether the provider read more than this process knows to be there."""
    lookup, end = plan.lookup, plan.lookup.last_turn_end
    if read <= lookup.warm_tokens or not (plan.markers and lookup.route.rules.max_marks):
        return False
    unseen = lookup.tokens_at(end) if end and end > (lookup.warm or (0, 0)) else 0
    if read <= read_boundary(lookup.warm_tokens, unseen):
        return False
    # A concurrent call of ours may have written it. A stream has listed its own entries too,
    # which bear its time.
    held = (snapshot.get(ENTRIES, lookup.prompt.prefixes[place].key) for place in plan.markers)
    alive = [entry for entry in held if entry and entry.expires > lookup.now]
    known = [entry.tokens for entry in alive if entry.sent_at != lookup.now]
    return read > read_boundary(max(known, default=0), unseen)


def read_boundary(known: int, further: int = 0) -> float:
    """Find the count above which a read ended well after one estimated place, or nearer another."""
    margin = known * ESTIMATE_ERROR
    return known + (min(margin, (further - known) / 2) if further > known else margin)


def site_updates(plan: Plan, read: int, from_others: bool) -> list[Update]:
    """List the changes to call sites. `read` is the provider's count, in estimated tokens."""
    lookup, learners, previous = plan.lookup, plan.lookup.site.learners, plan.lookup.previous
    credits = _credits(lookup, read)
    if from_others and plan.write:
        credits += _credits_for_others(plan.write, lookup, read)
    by_site: dict[bytes, list[Credit]] = {}
    for credit in credits:
        for key in credit.write.sites if credit.write.due >= lookup.now else ():
            by_site.setdefault(key, []).append(credit)
    # A variant that has come only once may be one of a kind, and need not be remembered for long.
    lifetime, updates = None if lookup.site.variant.calls else DAY, []
    for key in learners:
        updates.append(
            SITES.change(key, partial(_learn, plan, by_site.pop(key, []), read), lifetime)
        )
    for key, theirs in by_site.items():
        updates.append(SITES.change(key, partial(_credit, theirs, lookup.now)))
    if previous and previous.variant != learners[0] and lookup.prompt.turn > plan.examples:
        updates.append(SITES.change(previous.variant, _continued))
    return updates


def ttl_updates(
    plan: Plan, timing: ConversationTiming, usage: Usage, stock: Usage | None
) -> list[Update]:
    """List the change to the site's bills for TTLs. `stock` is what stock caching would count."""
    lookup, ttls, tokens = plan.lookup, plan.ttls, usage.input
    if len(ttls) < 2 or tokens < lookup.route.rules.min_tokens:
        return []
    prompt, previous, (read, written) = lookup.prompt, lookup.previous, usage.billable()
    stock_read = min(stock.read or 0, stock.input) if stock else read
    if lookup.others_exist:  # they may have kept the head warm
        stock_read = max(stock_read, min(read, round(prompt.head_tokens * lookup.scale)))
    own = previous.entries.get(lookup.route.key) if previous else None
    held = own is not None and own.entry.ttl > ttls[0] and own.place[0] >= prompt.history_start
    reuse = Reuse(tokens, min(tokens, plan.shared_tokens), read, written, stock_read, held)

    def bill(old: TtlBills | None) -> TtlBills:
        bills, rates = old or _NEW_TTL_BILLS, plan.quote.rates
        return bill_ttls(bills, timing, reuse, rates, ttls, keep_alive=plan.keep_alive)

    return [TTL_BILLS.change(lookup.site.key + lookup.route.key, bill)]


def _credits(lookup: CacheLookup, read: int) -> list[Credit]:
    """For the conversation's previous write, and for the longest other that the prompt holds."""
    previous, shared, credits = lookup.previous, lookup.shared_estimate, []
    own = previous.write if previous and previous.route == lookup.route.key else None
    if previous and own:
        # Another variant is another agent, after which the conversation may well come back.
        gone_on = lookup.lost is not None and previous.variant == lookup.site.variant_key
        # A turn on another worker, in between, may have read it.
        gone_on &= not lookup.others_exist or lookup.is_direct
        # The provider's count outranks our hashes, but says only roughly where its read ended.
        credits.append(Credit(own, read if read > read_boundary(shared) else shared, gone_on))
    for place in sorted(lookup.seen, reverse=True):
        if (write := lookup.seen[place].write) and write != own:
            return [*credits, Credit(write, lookup.prompt.prefixes[place].tokens)]
    return credits


def _credits_for_others(write: ShadowWrite, lookup: CacheLookup, read: int) -> list[Credit]:
    """As another worker's write was read here, so ours are read there, where we cannot see it.

    That write belongs to the turn before this one. It is credited in every segment, to each phase
    in which this worker might have made such a write.
    """
    prompt, end = lookup.prompt, lookup.last_turn_end
    if not prompt.turn:
        return [Credit(write, read)]
    if read <= read_boundary(prompt.head_tokens, prompt.prefixes[end].tokens if end else 0):
        return []
    (phase, ttl), size = write.bills_key, max(1, read - write.ends[WritePolicy.NOTHING])
    ends = tuple(size * policy for policy in WritePolicy)
    phases = {phase, Phase.JOINED, _PHASE_BEFORE.get(prompt.turn, Phase.LATER)}
    return [Credit(replace(write, bills_key=(each, ttl), ends=ends), ends[-1]) for each in phases]


def _credit(credits: list[Credit], now: float, site: Site | None) -> Site | None:
    return site and replace(site, bills=_billed(site.bills, credits, None, now))


def _continued(site: Site | None) -> Site | None:
    """A conversation's next turn may come from another line of code than its first."""
    return replace(site, calls_since_turn=0) if site and site.calls_since_turn else site


def _billed(
    by_key: dict[BillsKey, Bills], credits: list[Credit], opened: ShadowWrite | None, now: float
) -> dict[BillsKey, Bills]:
    by_key = dict(by_key)
    for write, read, final in credits:
        before = by_key.get(write.bills_key, NO_BILLS).at(now)
        by_key[write.bills_key] = before.credited(write, read, final=final)
    return with_write(by_key, opened, now) if opened else by_key


def _learn(plan: Plan, credits: list[Credit], read: int, site: Site | None) -> Site:
    lookup, site = plan.lookup, site or _NEW_SITE
    lost, prompt, lead = lookup.lost, lookup.prompt, site.hour_lead
    # A skipped write was counted when it was sent.
    opened = None if plan.reservation and plan.reservation.skipped else plan.write
    kept_by_others = read and not lookup.warm
    if not (lookup.previous or kept_by_others):
        lead = hour_lead(lead, lookup, plan.quote.rates)
    return Site(
        calls=site.calls + 1,
        bills=_billed(site.bills, credits, opened, lookup.now),
        hour_lead=lead,
        tail_blocks=site.tail_blocks if lost is None else max(0, lost),
        calls_since_turn=0 if prompt.turn > plan.examples else site.calls_since_turn + 1,
        changed_heads=_changed_heads(site.changed_heads, lookup),
        divided_at=lookup.now if prompt.cuts and not prompt.turn else site.divided_at,
        surplus=site.surplus,
        latest=lookup.digests,
    )


def _changed_heads(count: int, lookup: CacheLookup) -> int:
    previous, given = lookup.previous, lookup.given
    if previous is None or not lookup.kept_blocks:
        return count
    if previous.head == given.head and previous.given_tool_order == given.tools.order:
        return 0
    return count + lookup.is_direct  # otherwise it may have changed only once in several turns
