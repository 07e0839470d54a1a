"""What an answered request teaches its call site, as changes to apply to the site's record."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.head_lifetime import hour_lead
from langcache.planning.lifetime.ttl import TTL_BILLS, Reuse, TtlBills, bill_ttls
from langcache.planning.lookup import CacheLookup
from langcache.planning.pauses import ConversationTiming
from langcache.planning.planner import Plan, bills_key
from langcache.planning.records import PREFIXES, SITES, Site
from langcache.planning.rules import DAY
from langcache.planning.shadow import ALL, NO_BILLS, Bills, Write, with_write
from langcache.planning.tables import Snapshot, Update
from langcache.planning.usage import Usage

ESTIMATE_ERROR = 0.2
"""By this share a count of characters can misjudge where in a prompt a provider's read ended."""


class Credit(NamedTuple):
    """How much of an earlier shadow write a request has read."""

    write: Write
    read: int
    final: bool = False
    """Its conversation has gone on, so the rest will not be read."""


def read_from_others(plan: Plan, read: int, snapshot: Snapshot) -> bool:
    """Whether the provider read more than this process knows to be there."""
    lookup, prompt = plan.lookup, plan.lookup.prompt
    marked, end = plan.markers and lookup.route.rules.max_marks, lookup.last_turn_end
    unseen = lookup.tokens_at(end) if end and end > (lookup.warm or (0, 0)) else 0
    if not marked or read <= read_boundary(lookup.warm_tokens, unseen):
        return False
    # A concurrent call of ours may have written it. A stream has also listed its own entries.
    held = (snapshot.get(PREFIXES, prompt.key(place)) for place in plan.markers)
    known = [e.tokens for e in held if e and e.expires > lookup.now != e.sent_at]
    return read > read_boundary(max(known, default=0), unseen)


def read_boundary(known: int, further: int = 0) -> float:
    """A longer read ended after one estimated place: well after, or nearer to a `further` one."""
    margin = known * ESTIMATE_ERROR
    return known + (min(margin, (further - known) / 2) if further > known else margin)


def site_updates(plan: Plan, read: int, from_others: bool) -> list[Update]:
    """`read` is the provider's count, in this prompt's estimated tokens."""
    lookup, learners = plan.lookup, plan.lookup.site.learners
    credits: dict[bytes, list[Credit]] = defaultdict(list)
    for credit in _credits(plan, read, from_others):
        for key in credit.write.sites:
            credits[key].append(credit)
    # A variant that has come only once may be one of a kind, and need not be remembered for long.
    lifetime = None if lookup.site.variant.calls else DAY
    updates = [
        SITES.change(key, partial(_learn, plan, credits.pop(key, []), read), lifetime)
        for key in learners
    ]
    if (previous := lookup.previous) and previous.variant != lookup.site.variant_key:
        updates.append(SITES.change(previous.variant, partial(_continued, plan)))
    return updates + [
        SITES.change(key, partial(_credit, each, lookup.now)) for key, each in credits.items()
    ]


def ttl_updates(
    plan: Plan, timing: ConversationTiming, usage: Usage, stock: Usage | None
) -> list[Update]:
    """`usage` is the provider's, and `stock` what it would have been with stock caching."""
    lookup, ttls, rates = plan.lookup, plan.ttls, plan.quote.rates
    prompt, tokens, (read, written) = lookup.prompt, usage.input, usage.billable()
    if len(ttls) < 2 or tokens < lookup.route.rules.min_tokens:
        return []
    stock_read = stock.billable()[0] if stock else read
    if lookup.others_exist:  # they may have kept the head warm
        stock_read = max(stock_read, min(read, round(prompt.head_tokens * lookup.scale)))
    entry = lookup.previous.entries.get(lookup.route.key) if lookup.previous else None
    held = bool(entry and entry.prefix.ttl > ttls[0] and entry.place[0] >= prompt.history_start)
    reuse = Reuse(tokens, min(tokens, plan.shared_tokens), read, written, stock_read, held)

    def bill(old: TtlBills | None) -> TtlBills:
        return bill_ttls(old or TtlBills(), timing, reuse, rates, ttls, keep_alive=plan.keep_alive)

    return [TTL_BILLS.change(bills_key(lookup), bill)]


def _credits(plan: Plan, read: int, from_others: bool) -> list[Credit]:
    lookup, credits = plan.lookup, []
    previous, prompt = lookup.previous, lookup.prompt
    own = previous.write if previous and previous.route == lookup.route.key else None
    if previous and own:
        # Another variant is another agent, after which the conversation may well come back.
        gone_on = lookup.lost is not None and previous.variant == lookup.site.variant_key
        # A turn on another worker, in between, may have read it.
        gone_on &= not lookup.others_exist or lookup.is_direct
        # The provider's count outranks our hashes, but says only roughly where its read ended.
        beyond = read > read_boundary(lookup.shared_estimate)
        credits.append(Credit(own, read if beyond else lookup.shared_estimate, gone_on))
    if held := [place for place, seen in lookup.seen.items() if seen.write and seen.write != own]:
        write = lookup.seen[max(held)].write
        assert write
        credits.append(Credit(write, prompt.tokens_at(max(held))))
    if from_others and (write := plan.write):
        # As others' writes are read here, so ours are read there.
        last = prompt.tokens_at(lookup.last_turn_end or (0, 0))
        if not prompt.turn:
            credits.append(Credit(write, read))
        elif read > read_boundary(prompt.head_tokens, last):
            ttl, size = write.stage.rpartition(" ")[2], max(1, read - write.ends[0])
            ends = tuple(size * index for index in range(ALL + 1))
            before = {1: "first", 2: "second"}.get(prompt.turn, "later")
            stages = {write.stage, f"joined {ttl}", f"{before} {ttl}"}
            credits += [Credit(replace(write, stage=each, ends=ends), ends[-1]) for each in stages]
    return [credit for credit in credits if credit.write.due >= lookup.now]


def _credit(credits: list[Credit], now: float, site: Site | None) -> Site | None:
    return site and replace(site, bills=_credited(site.bills, credits, now))


def _credited(bills: dict[str, Bills], credits: list[Credit], now: float) -> dict[str, Bills]:
    bills = dict(bills)
    for write, read, final in credits:
        before = bills.get(write.stage, NO_BILLS).at(now)
        bills[write.stage] = before.credited(write, read, final=final)
    return bills


def _continued(plan: Plan, site: Site | None) -> Site | None:
    """A conversation's next turn may come from another line of code than its first."""
    is_news = site and site.calls_since_turn and plan.lookup.prompt.turn > plan.examples
    return replace(site, calls_since_turn=0) if site and is_news else site


def _learn(plan: Plan, credits: list[Credit], read: int, site: Site | None) -> Site:
    lookup, write, site = plan.lookup, plan.write, site or Site()
    bills, lost, prompt = _credited(site.bills, credits, lookup.now), lookup.lost, lookup.prompt
    if write and not plan.reservation.skipped:  # a skipped write was counted when it was sent
        bills = with_write(bills, write, lookup.now)
    kept_by_others, rates = read and not lookup.warm, plan.quote.rates
    return Site(
        calls=site.calls + 1,
        bills=bills,
        hour_lead=site.hour_lead if kept_by_others else hour_lead(site.hour_lead, lookup, rates),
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
    if (previous.head, previous.given_tool_order) == (given.head_digest(), given.tools.order):
        return 0
    return count + lookup.is_direct  # otherwise it may have changed only once in several turns
