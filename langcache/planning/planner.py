"""Plans one request: what to send, and what that is expected to cost."""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from langcache.planning import cache_keys, candidates
from langcache.planning.cache_model import usage_of
from langcache.planning.context import CallContext, Quote, Route, Settings
from langcache.planning.costs import Rates
from langcache.planning.layout import layout_keys, likely_cuts
from langcache.planning.lifetime.ttl import TTL_BILLS
from langcache.planning.lookup import CacheLookup, look_up, quote
from langcache.planning.markers import Lifetimes, Markers, as_sent, choose_markers
from langcache.planning.matching import ConversationMatcher
from langcache.planning.pauses import ConversationTiming, resume
from langcache.planning.policy import WriteChoice
from langcache.planning.prompt import Place, Prompt
from langcache.planning.records import (
    CONVERSATIONS,
    ENTRIES,
    INTACT,
    SITES,
    STOCK,
    ConversationRecord,
)
from langcache.planning.reservation import Reservation
from langcache.planning.shadow import ShadowWrite, WritePolicy
from langcache.planning.sites import resolve_call_site, variant_name
from langcache.planning.tables import Key, Snapshot, Update


class Plan(Struct, frozen=True, kw_only=True):
    """How one request is to be sent."""

    lookup: CacheLookup
    quote: Quote
    conversation: bytes
    markers: dict[Place, int]
    """The TTL of each, in the order of the prompt. In a cache that takes none, what to track."""
    ttl: int | None
    """That of the last marker."""
    warm: Place | None
    """The entry that it is expected to read."""
    choice: WriteChoice | None
    write: ShadowWrite | None
    timing: ConversationTiming | None
    """`None` for a summary or a prewarm, which is no turn of its conversation."""
    ttls: tuple[int, ...]
    """Those that it could choose among."""
    keep_alive: bool
    examples: int
    """Replies in its conversation's first prompt, which were examples and not its own."""
    shared_tokens: int
    shard: tuple[bytes, int] | None
    reason: str
    updates: list[Update]
    """What holds once the request is sent, whatever the answer."""
    reservation: Reservation | None

    def marker_tokens(self, scale: float) -> list[tuple[int, int]]:
        """List each marker's tokens and TTL, at `scale` real tokens for each estimated one."""
        prefixes = self.lookup.prompt.prefixes
        return [(round(prefixes[at].tokens * scale), ttl) for at, ttl in self.markers.items()]

    def expected_cost(self, read_tokens: int) -> float:
        """Estimate the cost of the input, if so many tokens are read."""
        lookup, markers = self.lookup, self.marker_tokens(self.lookup.scale)
        usage = usage_of(lookup.tokens, read_tokens, markers, lookup.route.rules.min_tokens)
        return self.quote.rates.input_cost(usage)


def keys_for(prompt: Prompt, context: CallContext, route: Route, held: Snapshot) -> list[Key]:
    """List the records that `plan_request` may read, to fetch from a shared store in one trip.

    `held` is this process's copy so far, which knows where texts are likely to be divided.
    """
    variant = variant_name(prompt, context.origin)
    site, variant_key, *_ = resolve_call_site(prompt, context, variant, held)
    matcher = ConversationMatcher(prompt, context.origin, variant)
    divided = prompt.changed(cuts=cuts) if (cuts := likely_cuts(prompt, held)) else prompt
    all_places = partial(candidates.all_places, is_summary=context.kind == "summary")
    places, written = all_places(divided), context.original_prompt
    return [
        *((SITES, site), (SITES, variant_key), (TTL_BILLS, site + route.key)),
        *((CONVERSATIONS, key) for key in matcher.keys_to_load()),
        *((table, divided.prefixes[at].key) for at in places for table in (ENTRIES, STOCK)),
        *([(STOCK, written.prefixes[at].key) for at in all_places(written)] if written else ()),
        *(cache_keys.keys_to_load(prompt) if route.keyed else ()),
        *layout_keys(prompt),
        *context.also_load,
    ]


def keys_for_new_cuts(prompt: Prompt, loaded: list[Key], held: Snapshot) -> list[Key]:
    """List the entries of any pieces that loading `keys_for` has only just made known."""
    cuts = likely_cuts(prompt, held)
    places = [(at, cut) for at in cuts for cut in cuts[at][-candidates.LAYERS_PROBED :]]
    keys: list[Key] = [(ENTRIES, prompt.prefixes[place].key) for place in places]
    return [key for key in keys if key not in loaded]


def plan_request(
    given: Prompt,
    context: CallContext,
    route: Route,
    settings: Settings,
    snapshot: Snapshot,
    now: float,
    new_id: bytes,
) -> Plan:
    """Decide a request's layout, markers and cache key, from what the snapshot knows.

    `new_id` names the conversation, should this request begin one.
    """
    lookup = look_up(given, context, route, settings, snapshot, now)
    quoted, previous = quote(lookup, settings), lookup.previous
    optimizes = context.mode == "optimize"
    rates = quoted.rates if quoted.rates.input else route.rules.usual_rates
    conversation, updates = previous.id if previous else new_id, list(lookup.layout.updates)
    examples, shared = _examples(lookup), _shared_tokens(lookup)
    ttls = _offered_ttls(lookup, settings)
    timing = _timing(lookup, ttls, examples, shared) if context.kind == "call" else None
    lifetimes = Lifetimes(ttls, timing, settings.keep_alive and optimizes)
    markers = choose_markers(lookup, rates, lifetimes, snapshot) if optimizes else as_sent(lookup)
    reservation = _reservation(lookup, markers, rates, ttls) if optimizes else None
    if reservation:
        updates += reservation.hold(now)
    if previous and timing and (settings.keep_alive or (timing.gap or 0) > ttls[0]):
        # Its pause is over: a retry must not count the lapse again, nor any worker ping for it.
        resumed = partial(_resumed, previous, timing)
        updates += [CONVERSATIONS.change(key, resumed) for key in previous.keys]
    shard = None
    if optimizes and route.keyed:
        shard, learned = cache_keys.choose_shard(lookup, conversation, snapshot)
        updates += learned
    by_place, reason, choice = markers
    return Plan(
        lookup=lookup,
        quote=quoted,
        conversation=conversation,
        markers=by_place,
        ttl=by_place[max(by_place)] if by_place else None,
        warm=_readable(lookup, by_place),
        choice=choice,
        write=choice.write if choice else None,
        timing=timing,
        ttls=ttls,
        keep_alive=lifetimes.keep_alive,
        examples=min(examples, given.turn),
        shared_tokens=shared,
        shard=shard,
        reason=reason,
        updates=updates,
        reservation=reservation,
    )


def _readable(lookup: CacheLookup, markers: dict[Place, int]) -> Place | None:
    """The warm entry, unless a longer TTL follows. Claude then writes it again with that TTL."""
    if (warm := lookup.warm) is None:
        return None
    for place, ttl in markers.items():
        if place > warm and ttl > lookup.seen[warm].ttl:
            return None
    return warm


def _examples(lookup: CacheLookup) -> int:
    """Replies are examples if another conversation's first request held them too."""
    if lookup.previous:
        return lookup.previous.examples
    return lookup.given.turn if lookup.match and lookup.match.previous.fresh else 0


def _shared_tokens(lookup: CacheLookup) -> int:
    if lookup.previous and lookup.same_head and lookup.lost == INTACT:
        return min(lookup.tokens, lookup.previous.input_tokens)
    return round(lookup.shared_estimate * lookup.scale)


def _offered_ttls(lookup: CacheLookup, settings: Settings) -> tuple[int, ...]:
    rules, wanted, asked = lookup.route.rules, settings.ttl, lookup.prompt.requested_ttl
    if "ttl" in lookup.context.allowed.without:
        return rules.ttls[:1]
    return rules.lifetimes(asked if asked and asked > max(wanted or 0, rules.ttls[0]) else wanted)


def _timing(
    lookup: CacheLookup, ttls: tuple[int, ...], examples: int, shared: int
) -> ConversationTiming:
    previous, turn = lookup.previous, lookup.given.turn
    if previous is None:
        return ConversationTiming(lookup.now, first=turn == examples)
    # With no other worker, it was the application that added any further replies.
    turns = turn - previous.turn if lookup.others_exist else 1
    kept = 2 * shared >= previous.input_tokens
    return resume(previous.timing, lookup.now, ttls, turns=turns, kept=kept)


def _reservation(
    lookup: CacheLookup, markers: Markers, rates: Rates, ttls: tuple[int, ...]
) -> Reservation | None:
    premium, choice = 0.0, markers.choice
    if max(markers.by_place.values(), default=0) > ttls[0]:
        end = max(place for place, ttl in markers.by_place.items() if ttl > ttls[0])
        reads = _readable(lookup, markers.by_place) is not None
        new = max(0, lookup.tokens_at(end) - lookup.warm_tokens * reads)
        premium = new * rates.premium(ttls[-1])
    skipped = choice.write if choice and choice.policy < WritePolicy.ALL else None
    surplus, site = choice.surplus if choice else 0.0, lookup.site
    if not (premium or skipped or surplus):
        return None
    return Reservation(site.key + lookup.route.key, site.variant_key, premium, skipped, surplus)


def _resumed(
    previous: ConversationRecord, timing: ConversationTiming, held: ConversationRecord | None
) -> ConversationRecord | None:
    return replace(held, timing=timing) if held and held.keys == previous.keys else held
