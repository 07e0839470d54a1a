"""All that is known about a request before any decision: what it follows, and what is warm."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from langcache.planning.context import CallContext, Quote, Route, Settings
from langcache.planning.layout import Layout, Situation, lay_out
from langcache.planning.matching import ConversationMatcher, Match
from langcache.planning.prompt import Place, Prompt
from langcache.planning.records import (
    ALL_LOST,
    INTACT,
    PREFIXES,
    ConversationRecord,
    Digests,
    Prefix,
)
from langcache.planning.remedies import route_state
from langcache.planning.sites import CallSite, resolve_call_site, role_key
from langcache.planning.tables import Snapshot

TURNS_PROBED = 8
"""About as far back as one of Claude's markers looks, at two or three blocks a turn."""
LONGEST_TAIL = 64
"""Blocks. Clearing old tool results moves along behind the end by fewer than this."""
SHRUNK = 0.9
"""A prompt whose start was replaced is taken for compacted if it shrank to this share."""


class CacheLookup(Struct, frozen=True, kw_only=True):
    """A request, the conversation that it continues, and the cache entries that it can read."""

    context: CallContext
    route: Route
    now: float
    given: Prompt
    """As the application wrote it."""
    prompt: Prompt
    """As it is to be sent."""
    layout: Layout
    others_exist: bool
    """Other workers send to this route too, and share no store with this one."""
    matcher: ConversationMatcher
    match: Match | None
    previous: ConversationRecord | None
    site: CallSite
    digests: Digests
    scale: float
    """Real tokens for each estimated one."""
    tokens: int
    same_head: bool
    """As the previous request's, and sent to the same route with the same settings."""
    kept_blocks: int
    """How many blocks of the previous history this request sends again as they were."""
    compacted: bool
    last_turn_end: Place | None
    layers: list[Place]
    """Where other conversations may part from this one. Empty if all lie inside a warm entry."""
    seen: dict[Place, Prefix]
    """The prefixes that were sent before, of those that were looked up."""
    warm: Place | None
    """The longest entry that is known to be alive."""

    @property
    def warm_tokens(self) -> int:
        return min(self.tokens, self.seen[self.warm].tokens) if self.warm else 0

    def tokens_at(self, place: Place) -> int:
        return round(self.prompt.tokens_at(place) * self.scale)

    @property
    def shared_estimate(self) -> int:
        """How much of the conversation's previous prompt this one begins with, unscaled."""
        prompt = self.prompt
        if self.previous and self.same_head:
            return prompt.head_tokens + prompt.history.tokens_before(self.kept_blocks)
        return prompt.tokens_at(max(self.seen)) if self.previous and self.seen else 0

    @property
    def lost(self) -> int | None:
        """How many blocks the previous request lost from its end, or `ALL_LOST`.

        `None` where that says nothing of the next request, as after a compaction or a retry.
        """
        previous, kept = self.previous, self.kept_blocks
        if not previous or self.compacted or previous.route != self.route.key:
            return None
        if not self.same_head:
            return INTACT if self.resumed else ALL_LOST
        lost = previous.length - kept
        if self.steps_back:
            return None
        return lost if lost <= LONGEST_TAIL and (kept or lost < 3) else ALL_LOST

    @property
    def resumed(self) -> Place | None:
        """An earlier turn with this head, in a conversation that has had another head since."""
        if self.same_head or not self.seen or (longest := max(self.seen)) in self.layers:
            return None
        return longest

    @property
    def is_direct(self) -> bool:
        """It follows the previous request, with no turn on another worker in between."""
        return self.match is not None and self.match.is_direct(self.given)

    @property
    def may_hold_stale_thinking(self) -> bool:
        """Its history has thinking, and is not known to have only grown."""
        if "thinking" not in self.given.history.first:
            return False
        previous = self.previous
        grew = previous is not None and self.same_head and self.kept_blocks >= previous.length
        return not (previous and grew and self.is_direct and not previous.doomed)

    @property
    def steps_back(self) -> bool:
        """It retries, edits or branches from an earlier turn, so it has no new reply."""
        prompt, previous = self.prompt, self.previous
        no_new_reply = self.kept_blocks > prompt.history.reply_end(prompt.turn) or not prompt.turn
        return previous is not None and prompt.turn <= previous.turn and no_new_reply


def look_up(
    given: Prompt,
    context: CallContext,
    route: Route,
    settings: Settings,
    snapshot: Snapshot,
    now: float,
) -> CacheLookup:
    role = role_key(given, context.origin)
    matcher = ConversationMatcher(given, context.origin, role)
    match = matcher.find(snapshot, context.compacted)
    previous = match.previous if match and match.continues else None
    site = resolve_call_site(given, context, role, snapshot)
    state = route_state(route.key, snapshot)
    layout = lay_out(
        Situation(given, context, route.rules, settings, match, site, state, snapshot, now)
    )
    prompt = layout.prompt
    tools, history = prompt.tools.digest, prompt.history
    digests = Digests(
        prompt.digest(tools),
        prompt.digest(tools + prompt.system.digest),
        matcher.name(len(history.blocks) - 1),
    )
    scale, same_head = state.scale, False
    if previous and previous.route == route.key:
        scale = previous.input_tokens / previous.estimate
        same_system = previous.digests.system == digests.system
        same_head = same_system and previous.settings == prompt.settings
    kept = _kept_blocks(prompt, match)
    forks = (previous.length if previous else 0) < prompt.seen_before < len(history.blocks)
    own = match.previous.entries.get(route.key) if match else None
    seen: dict[Place, Prefix] = {}

    def find(place: Place) -> Prefix | None:
        prefix = snapshot.get(PREFIXES, prompt.key(place))
        ours = own.prefix if own and own.key == prompt.key(place) else None
        if ours and (prefix is None or prefix.expires < ours.expires):
            prefix = ours
        if prefix is None or prefix.layout != prompt.layout_hash(place):
            return None
        seen[place] = prefix
        return prefix

    warm, shared = None, kept if same_head else len(history.blocks)
    for place in probes(prompt, context, shared, own.place if own and previous else None):
        if (prefix := find(place)) and (prefix.expires or not same_head):
            warm = place if prefix.expires > now else None
            break
    # Within a conversation's own warm entry, its layers need a look only now and then.
    same_minute = previous is not None and previous.timing.started // 60 == now // 60
    inside = warm and same_head and same_minute and not forks and warm[0] >= prompt.history_start
    layers = [] if inside else layers_of(prompt, previous is None, forks)
    for place in layers:
        if (prefix := find(place)) and prefix.expires > now:
            warm = max(place, warm or place)
    return CacheLookup(
        context=context,
        route=route,
        now=now,
        given=given,
        prompt=prompt,
        layout=layout,
        others_exist=state.others_until > now,
        matcher=matcher,
        match=match,
        previous=previous,
        site=site,
        digests=digests,
        scale=scale,
        tokens=round(prompt.tokens * scale),
        same_head=same_head,
        kept_blocks=kept,
        compacted=context.compacted or _was_compacted(prompt, match),
        last_turn_end=next(prompt.turn_ends(len(history.blocks)), None),
        layers=layers,
        seen=seen,
        warm=warm,
    )


def quote(lookup: CacheLookup, settings: Settings) -> Quote:
    route, entry = lookup.route, lookup.seen[lookup.warm] if lookup.warm else None
    rates = route.prices(lookup.tokens, lookup.now)
    return Quote(
        route.provider,
        route.model,
        lookup.tokens,
        lookup.warm_tokens,
        entry.expires if entry else None,
        entry.ttl if entry else route.rules.lifetimes(settings.ttl)[0],
        rates or route.rules.usual_rates,
        rates is not None,
        route.price_list,
    )


def probes(prompt: Prompt, context: CallContext, shared: int, own: Place | None) -> Iterator[Place]:
    """Where an entry of this conversation's may lie, the longest first."""
    if end := prompt.end:
        yield end
    if context.kind == "summary" and (before := prompt.markable(len(prompt.blocks) - 2)):
        yield before  # the last request, with an instruction added
    if own and (own[0] >= prompt.history_start + shared or not prompt.has_place(own)):
        own = None
    for place in islice(prompt.turn_ends(shared), TURNS_PROBED):
        if own and own > place:
            yield own
            own = None
        yield place
    if own:
        yield own


def layers_of(prompt: Prompt, first: bool, forks: bool) -> list[Place]:
    """The ends of the tools, of system blocks and of pieces, and of a first request's opening."""
    start, last = prompt.history_start, len(prompt.blocks) - 1
    ends = [prompt.system_start - 1, *range(max(prompt.system_start, start - 3), start)]
    if first:
        ends += [*range(start, last)[:2], *range(start, last)[-1:], last]
    if forks:
        ends.append(start + prompt.seen_before - 1)
    layers = set(filter(None, map(prompt.markable, ends)))
    for index, cuts in prompt.cuts.items():
        if index < start or first:
            layers.update((index, cut) for cut in cuts[-3:])
    return sorted(layers)


def _kept_blocks(prompt: Prompt, match: Match | None) -> int:
    if match is None:
        return 0
    sent, orders = match.previous.argument_orders, prompt.orders
    if orders[: len(sent)] == sent:
        return match.shared
    calls = zip(prompt.history.calls, orders, sent, strict=False)
    reordered = (index for index, ours, theirs in calls if ours != theirs)
    return min(match.shared, next(reordered, match.shared))


def _was_compacted(prompt: Prompt, match: Match | None) -> bool:
    """By someone else: in one step the history lost its start, and the prompt shrank."""
    if match is None or not match.continues:
        return False
    previous, history = match.previous, prompt.history
    if history.summaries and history.summaries[-1] >= match.shared:
        return True
    shrank = prompt.tokens < previous.estimate * SHRUNK and not previous.rewritten
    return shrank and match.shared < min(previous.length, len(history.blocks)) - 1
