"""Decides how much of a request to write, and for how long, and so where its markers go."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.costs import Rates
from langcache.planning.exclusion import markers_pay
from langcache.planning.head_lifetime import lasting_head
from langcache.planning.lookup import CacheLookup, layers_of
from langcache.planning.placement import Candidate, place_markers
from langcache.planning.prompt import WHOLE, Place
from langcache.planning.records import ALL_LOST, INTACT
from langcache.planning.shadow import (
    ALL,
    BEFORE_TAIL,
    POLICIES,
    Bills,
    Boundaries,
    Write,
    choose_policy,
    due_at,
    pooled,
)

SAMPLED = 20
"""One prompt in so many is written whatever the bills say, which costs 1.25% where none is read."""
UNSURE = 0.25
"""A skipped write counts for so much, where other workers' reads of it would not show."""
REPEATED, LIKELY, UNLIKELY = 1.0, 0.9, 0.02
"""Ranks for spare markers: a prefix that came back, a head, and a user's first words."""
INTACT_STAGES = ("second", "later")
"""A conversation that has kept its past borrows no evidence from those that have not."""
SMALL_HEAD = 0.25
"""A head under this share of the prompt is worth writing again to get the long TTL for the rest."""


class Lifetimes(NamedTuple):
    """How long this request's writes can be made to last."""

    offered: tuple[int, ...]
    choose: Callable[[int | None], tuple[int, float]]
    """Given the TTL of the entry that it builds on: its own, and for how long it can be read."""


class Markers(NamedTuple):
    """The markers of one request, and why."""

    ttls: dict[Place, int]
    warm: Place | None
    """The entry that it is expected to read."""
    reason: str
    write: Write | None = None
    boundaries: Boundaries | None = None
    skips: bool = False
    """It leaves unwritten some of what stock caching would write."""
    surplus: float = 0.0
    """What it adds to `Site.surplus`."""


def choose_markers(lookup: CacheLookup, rates: Rates, lifetimes: Lifetimes) -> Markers:
    prompt, context, warm = lookup.prompt, lookup.context, lookup.warm
    short = lifetimes.offered[0]
    if context.kind == "summary":
        # With nothing known of it here, another process has most likely just written its history.
        end = warm if lookup.seen else lookup.last_turn_end
        return _placed(lookup, end, short, lifetimes, "this history is about to be dropped")
    if context.kind == "prewarm":  # its last message is a placeholder
        end = prompt.markable(len(prompt.blocks) - 2)
        return _placed(lookup, end, short, lifetimes, "written ahead of traffic")
    if context.last_use:
        return _placed(
            lookup, prompt.head_end, short, lifetimes, "this history is about to be dropped"
        )
    warm_ttl = lookup.seen[warm].ttl if warm else None
    ttl, window = lifetimes.choose(warm_ttl)
    if warm and warm[0] < prompt.history_start and ttl > short:
        ttl, window = lifetimes.choose(None)  # a lasting head binds no conversation to its TTL
    passes_head = _could_pass_head(lookup, lifetimes) and lifetimes.choose(None)[0] > ttl
    if passes_head:
        ttl, window = lifetimes.choose(None)
    places = _boundaries(lookup, window)
    write = _shadow_write(lookup, places, ttl, window)
    policy, surplus = _policy(lookup, write, rates, ttl)
    reason = POLICIES[policy].reason
    if write and policy < ALL and lookup.others_exist:
        write = replace(write, weight=UNSURE)
    if passes_head and policy == ALL and places.end:
        return Markers({places.end: ttl}, None, reason, write, places)
    end = max(
        filter(None, [each.writes_to(places) for each in POLICIES[: policy + 1]]), default=None
    )
    markers = _placed(lookup, end, ttl, lifetimes, reason, rates)
    return markers._replace(write=write, boundaries=places, skips=policy < ALL, surplus=surplus)


def as_sent(lookup: CacheLookup) -> Markers:
    """Where the caller's own request may write. The provider's counts show whether it did."""
    prompt, markers = lookup.prompt, lookup.prompt.given_markers()
    if prompt.end:
        markers.setdefault(prompt.end, prompt.requested_ttl or lookup.route.rules.ttls[0])
    return Markers(dict(sorted(markers.items())), lookup.warm, "")


def stage_of(lookup: CacheLookup) -> str:
    """Where a request stands in its conversation. Each stage has bills of its own, so that
    conversations which keep losing their past say nothing about those which do not."""
    previous, lost = lookup.previous, lookup.lost
    if previous is None:
        return "joined" if lookup.prompt.turn else "first"
    if lost == ALL_LOST:
        return "lost again" if previous.lost == ALL_LOST else "lost"
    if lost == INTACT:
        return "second" if previous.fresh and not previous.turn else "later"
    return "joined" if lost is None else "tail lost"


def _boundaries(lookup: CacheLookup, window: float) -> Boundaries:
    prompt, now = lookup.prompt, lookup.now
    repeated = [
        place
        for place, seen in lookup.seen.items()
        if seen.expires > now or now - seen.sent_at <= window
    ]
    return Boundaries(
        lookup.warm, max(repeated, default=None), prompt.head_end, _before_tail(lookup), prompt.end
    )


def _before_tail(lookup: CacheLookup) -> Place | None:
    prompt = lookup.prompt
    last = len(prompt.blocks) - 1
    if cuts := prompt.cuts.get(last):
        return last, cuts[-1]
    if prompt.open_turn:
        return prompt.end
    return prompt.markable(last - max(1, _tail_blocks(lookup)))


def _tail_blocks(lookup: CacheLookup) -> int:
    """How many last blocks the next request is expected to lack."""
    if (lost := lookup.lost) is None:
        return lookup.site.variant.tail_blocks
    return max(0, lost or (lookup.previous and lookup.previous.lost) or 0)


def _shadow_write(lookup: CacheLookup, places: Boundaries, ttl: int, window: float) -> Write | None:
    prompt, rules, ends, tokens = lookup.prompt, lookup.route.rules, [], 0
    if not rules.max_marks or lookup.tokens < rules.min_tokens:
        return None
    for policy in POLICIES:
        if place := policy.writes_to(places):
            tokens = max(tokens, prompt.tokens_at(place))
        ends.append(tokens)
    stage, due = f"{stage_of(lookup)} {ttl}", due_at(lookup.now, window)
    return Write(lookup.site.learners, stage, due, tuple(ends), 1.0)


def _policy(lookup: CacheLookup, write: Write | None, rates: Rates, ttl: int) -> tuple[int, float]:
    """The policy to follow, and what that adds to the site's surplus."""
    if write is None or lookup.route.rules.unmarked_read is not None:
        return ALL, 0.0
    site, now = lookup.site, lookup.now
    stage, _, lifetime = write.stage.rpartition(" ")

    def evidence() -> Iterator[Bills]:
        for record in site.variant, site.site:
            if own := record.bills.get(write.stage):
                yield own.at(now)
            if stage not in INTACT_STAGES:
                alike = (each for name, each in record.bills.items() if name.endswith(lifetime))
                yield pooled(each.at(now) for each in alike)

    policy = choose_policy(evidence, write.ends, rates, ttl)
    if policy < ALL:
        return ALL if _is_sampled(lookup) else policy, 0.0
    saved = _saved_by_division(lookup) * rates.miss_cost(1, ttl)
    # Should the tail be wanted after all, it is paid for in full once more, in place of a read.
    risked = (write.ends[ALL] - write.ends[BEFORE_TAIL]) * (rates.input - rates.read)
    # Another worker may send a follow-up in another layout, and so lose a whole prompt.
    needed = risked + rates.miss_cost(write.ends[ALL], ttl) - site.variant.surplus
    if saved and saved >= needed:
        policy = choose_policy(evidence, write.ends, rates, ttl, assumed=BEFORE_TAIL)
    if policy < ALL:
        saved -= risked
    return policy, min(saved, needed) if saved else 0.0


def _saved_by_division(lookup: CacheLookup) -> int:
    """The tokens that a call which stands alone reads, and that stock caching would write."""
    prompt, warm = lookup.prompt, lookup.warm
    if prompt.turn or not prompt.cuts:
        return 0
    if warm is None and lookup.layout.reuses_cuts and not lookup.site.variant.calls:
        warm = max(prompt.cuts), prompt.cuts[max(prompt.cuts)][-1]  # a sibling is writing it
    if warm is None or warm[1] == WHOLE:
        return 0
    return prompt.tokens_at(warm) - (prompt.head_tokens if warm[0] >= prompt.history_start else 0)


def _is_sampled(lookup: CacheLookup) -> bool:
    """Every worker picks the same prompts, so one notices when it reads what another wrote."""
    prompt, match = lookup.prompt, lookup.match
    if lookup.is_direct and not lookup.others_exist:
        return False
    history, has_examples = prompt.history, match is not None and not match.continues
    opening = history.replies[0] if prompt.turn and not has_examples else len(history.blocks)
    return history.blocks[opening - 1].own % SAMPLED == 0


def _could_pass_head(lookup: CacheLookup, lifetimes: Lifetimes) -> bool:
    """A write is not known to outlive the entry that it builds on, which others may keep short."""
    prompt, warm, end = lookup.prompt, lookup.warm, lookup.prompt.end
    if not (warm and end and warm[0] < prompt.history_start and lookup.lost == INTACT):
        return False
    small = lookup.warm_tokens < lookup.tokens * SMALL_HEAD
    out_of_reach = prompt.distance(warm, end) >= lookup.route.rules.lookback
    short = lookup.seen[warm].ttl < lifetimes.offered[-1]
    return small and out_of_reach and short and not prompt.given_markers()


def _placed(
    lookup: CacheLookup,
    end: Place | None,
    ttl: int,
    lifetimes: Lifetimes,
    reason: str,
    rates: Rates | None = None,
) -> Markers:
    """Markers that write up to `end`. With `rates`, the head may get a TTL of its own."""
    prompt, rules, offered = lookup.prompt, lookup.route.rules, lifetimes.offered
    warm, lasting = lookup.warm, lasting_head(lookup, rates) if rates else None

    def held_ttl(place: Place) -> int:
        seen = lookup.seen.get(place)
        return seen.ttl if seen and seen.ttl in offered else offered[0]

    def ttl_at(place: Place) -> int:
        if warm and place <= warm:  # it is read and not written, so it keeps what it has
            return held_ttl(place)
        wanted = offered[-1] if lasting and place <= lasting else ttl
        return min(wanted, held_ttl(warm)) if warm else wanted

    spare = [
        Candidate(place, lookup.tokens_at(place), chance, ttl_at(place))
        for place, chance in sorted(_spare_places(lookup).items())
    ]
    end = max(filter(None, [end, lasting]), default=None)
    markers = place_markers(
        prompt,
        {end: ttl_at(end)} if end and (warm is None or end > warm) else {},
        spare,
        warm=(warm, ttl_at(warm)) if warm else None,
        previous=lookup.last_turn_end,
        rules=rules,
    )
    if rates and not prompt.given_markers() and not markers_pay(markers, lookup, rates):
        return Markers({}, warm, "the automatic cache costs less here")
    return Markers(markers, warm, reason)


def _spare_places(lookup: CacheLookup) -> dict[Place, float]:
    prompt, previous = lookup.prompt, lookup.previous
    places = {}
    for place in lookup.layers or layers_of(prompt, False, False):
        stable = place[0] < prompt.history_start or previous or place[0] in prompt.cuts
        places[place] = REPEATED if place in lookup.seen else LIKELY if stable else UNLIKELY
    if _tail_blocks(lookup) and (before := _before_tail(lookup)):
        places[before] = REPEATED
    summaries = prompt.history.summaries
    summary = prompt.markable(prompt.history_start + (summaries[-1] if summaries else 0))
    if summary and (summaries or lookup.compacted or (previous and previous.compacted)):
        places.setdefault(summary, UNLIKELY)
    return places
