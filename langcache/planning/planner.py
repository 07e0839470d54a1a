"""Plans one request: what to send, and what that is expected to cost."""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from langcache.planning import cache_keys
from langcache.planning.context import CallContext, Quote, Route, Settings
from langcache.planning.costs import Rates
from langcache.planning.layout import layout_keys, likely_cuts
from langcache.planning.lifetime.ttl import TTL_BILLS, choose_ttl
from langcache.planning.lookup import CacheLookup, layers_of, look_up, probes, quote
from langcache.planning.matching import ConversationMatcher
from langcache.planning.pauses import ConversationTiming, resume
from langcache.planning.policy import Lifetimes, Markers, as_sent, choose_markers
from langcache.planning.prompt import Place, Prompt
from langcache.planning.records import (
    CONVERSATIONS,
    INTACT,
    PREFIXES,
    SITES,
    STOCK,
    ConversationRecord,
)
from langcache.planning.reservation import Reservation
from langcache.planning.rules import HOUR
from langcache.planning.shadow import Boundaries, Write
from langcache.planning.sites import role_key, site_keys
from langcache.planning.tables import Key, Snapshot, Update


class Plan(Struct, frozen=True, kw_only=True):
    """How one request is to be sent."""

    lookup: CacheLookup
    quote: Quote
    conversation: bytes
    markers: dict[Place, int]
    """The TTL of each, in the order of the prompt. In a cache that takes none, what to track."""
    warm: Place | None
    """The entry that it is expected to read."""
    write: Write | None
    """What each shadow policy would write, up to `boundaries`."""
    boundaries: Boundaries | None
    timing: ConversationTiming | None
    """`None` for a summary or a prewarm, which is no turn of its conversation."""
    ttls: tuple[int, ...]
    """Those that it could choose among."""
    keep_alive: bool
    examples: int
    shared_tokens: int
    shard: tuple[bytes, int] | None
    reason: str
    updates: list[Update]
    """What holds once the request is sent, whatever the answer."""
    reservation: Reservation

    @property
    def ttl(self) -> int | None:
        return self.markers[max(self.markers)] if self.markers else None

    def expected_cost(self, read_tokens: int) -> float:
        lookup, written = self.lookup, 0
        if self.markers and lookup.tokens >= lookup.route.rules.min_tokens:
            written = max(0, lookup.tokens_at(max(self.markers)) - read_tokens)
        return self.quote.rates.prompt_cost(lookup.tokens, read_tokens, written, self.ttl)


def keys_for(prompt: Prompt, context: CallContext, route: Route, held: Snapshot) -> list[Key]:
    """The records that `plan_request` may read, to fetch from a shared store in one trip.

    `held` is this process's copy so far, which knows where texts are likely to be divided.
    """
    role = role_key(prompt, context.origin)
    site, variant = site_keys(prompt, context, role)
    matcher = ConversationMatcher(prompt, context.origin, role)
    history, divided = len(prompt.history.blocks), replace(prompt, cuts=likely_cuts(prompt, held))
    places = {*probes(prompt, context, history, None), *layers_of(divided, True, False)}
    return [
        *((SITES, site), (SITES, variant), (TTL_BILLS, site + route.key)),
        *((CONVERSATIONS, key) for key in matcher.keys_to_load()),
        *((table, prompt.key(place)) for place in places for table in (PREFIXES, STOCK)),
        *(cache_keys.keys_to_load(prompt) if route.keyed else ()),
        *layout_keys(prompt),
        *context.also_load,
    ]


def plan_request(
    given: Prompt,
    context: CallContext,
    route: Route,
    settings: Settings,
    snapshot: Snapshot,
    now: float,
    new_id: bytes,
) -> Plan:
    """`new_id` names the conversation, should this request begin one."""
    lookup = look_up(given, context, route, settings, snapshot, now)
    quoted, previous, match = quote(lookup, settings), lookup.previous, lookup.match
    rates = quoted.rates if quoted.rates.input else route.rules.usual_rates
    conversation, updates = previous.id if previous else new_id, list(lookup.layout.updates)
    examples = previous.examples if previous else 0
    if match and not previous and match.previous.fresh:
        examples = given.turn
    shared = round(lookup.shared_estimate * lookup.scale)
    if previous and lookup.same_head and lookup.lost == INTACT:
        shared = min(lookup.tokens, previous.input_tokens)
    ttls, timing = _offered_ttls(lookup, settings), None
    keep_alive = settings.keep_alive and context.mode == "optimize"
    if context.kind == "call":
        turns = given.turn - (previous.turn if previous else examples)
        if previous and not lookup.others_exist:  # then the application added the other replies
            turns = 1
        kept = previous is not None and 2 * shared >= previous.input_tokens
        timing = resume(previous.timing if previous else None, now, ttls, turns=turns, kept=kept)
    if previous and timing:
        # Its pause is over: a retry must not count it again, nor any worker ping for it.
        resumed = partial(_resumed, previous, timing)
        updates += [CONVERSATIONS.change(key, resumed) for key in previous.keys]

    def lifetime(warm_ttl: int | None) -> tuple[int, float]:
        ttl = ttls[0]
        if timing and len(ttls) > 1 and (bills := snapshot.get(TTL_BILLS, bills_key(lookup))):
            new = lookup.tokens - (lookup.warm_tokens if warm_ttl else 0)
            ttl = choose_ttl(bills, timing, rates, ttls, new_tokens=new, warm_ttl=warm_ttl)
        return ttl, max(ttl, HOUR) if keep_alive else ttl

    shard, reservation = None, Reservation(bills_key(lookup), lookup.site.variant_key)
    if context.mode != "optimize":
        markers = as_sent(lookup)
    else:
        markers = choose_markers(lookup, rates, Lifetimes(ttls, lifetime))
        reservation = reservation._replace(
            premium=_premium(lookup, markers, rates, ttls),
            skipped=markers.write if markers.skips else None,
            surplus=markers.surplus,
        )
        if route.keyed:
            shard, learned = cache_keys.choose_shard(lookup, conversation, snapshot)
            updates += learned
    return Plan(
        lookup=lookup,
        quote=quoted,
        conversation=conversation,
        markers=markers.ttls,
        warm=markers.warm,
        write=markers.write,
        boundaries=markers.boundaries,
        timing=timing,
        ttls=ttls,
        keep_alive=keep_alive,
        examples=min(examples, given.turn),
        shared_tokens=shared,
        shard=shard,
        reason=markers.reason,
        updates=updates + reservation.hold(now),
        reservation=reservation,
    )


def _offered_ttls(lookup: CacheLookup, settings: Settings) -> tuple[int, ...]:
    rules, wanted, asked = lookup.route.rules, settings.ttl, lookup.prompt.requested_ttl
    if "ttl" in lookup.context.allowed.without:
        return rules.ttls[:1]
    return rules.lifetimes(asked if asked and asked > max(wanted or 0, rules.ttls[0]) else wanted)


def bills_key(lookup: CacheLookup) -> bytes:
    return lookup.site.key + lookup.route.key


def _premium(lookup: CacheLookup, markers: Markers, rates: Rates, ttls: tuple[int, ...]) -> float:
    """What the long TTL adds to the price of the request's writes."""
    end = max((place for place, ttl in markers.ttls.items() if ttl > ttls[0]), default=None)
    if end is None:
        return 0.0
    new = max(0, lookup.tokens_at(end) - (lookup.warm_tokens if markers.warm else 0))
    return new * (rates.write(ttls[-1]) - rates.write(ttls[0]))


def _resumed(
    previous: ConversationRecord, timing: ConversationTiming, held: ConversationRecord | None
) -> ConversationRecord | None:
    return replace(held, timing=timing) if held and held.keys == previous.keys else held
