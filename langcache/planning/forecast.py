"""What a request would have cost under another policy, on hashes alone, by its provider's rules."""

from itertools import chain, islice

from langcache.planning.learning import read_boundary
from langcache.planning.lookup import TURNS_PROBED, CacheLookup
from langcache.planning.planner import Plan
from langcache.planning.prompt import WHOLE, Place
from langcache.planning.records import STOCK, StockEntry
from langcache.planning.tables import Snapshot, Update
from langcache.planning.usage import Usage

FIRST_TOKEN_S = 2.0
"""A stock entry is taken to be readable after so long, or once its whole answer has come."""


def stock_usage(
    plan: Plan, usage: Usage, duration: float, from_others: bool, snapshot: Snapshot
) -> tuple[Usage | None, list[Update]]:
    """The counts that stock caching would have had, or `None` if they are the real ones.

    Stock is LangChain's middleware, which marks the tools, the system prompt and the end. Where
    the provider caches unasked, it is the provider's default.
    """
    lookup = plan.lookup
    prompt, rules, now = lookup.context.original or lookup.given, lookup.route.rules, lookup.now
    automatic = not rules.max_marks or rules.unmarked_read is not None
    marked = prompt.requested_ttl or prompt.end in prompt.given_markers() or rules.writes_unasked
    if (lookup.context.mode != "optimize" and (marked or automatic)) or not prompt.end:
        return None, []
    scale = usage.input / lookup.given.tokens
    size = round(prompt.tokens * scale)
    if usage.input < rules.min_tokens:
        return None, []
    ttl = prompt.requested_ttl or rules.ttls[0]
    heads = (
        [] if rules.writes_unasked else [prompt.head_end, prompt.markable(prompt.system_start - 1)]
    )
    turns = islice(prompt.turn_ends(len(prompt.history.blocks)), TURNS_PROBED)
    read, hit = 0, None
    for place in filter(None, chain([prompt.end, _kept_end(lookup)], turns, heads)):
        entry = snapshot.get(STOCK, prompt.key(place))
        if (
            entry
            and entry.ready <= now <= entry.expires
            and entry.layout == prompt.layout_hash(place)
        ):
            read, hit = min(entry.tokens, size), place
            break
    real = usage.billable()[0]
    if from_others or (lookup.others_exist and real > lookup.warm_tokens):
        read = max(read, round(_stock_read_too(lookup, real / scale) * scale))
    if lookup.context.kept_head and not lookup.is_direct:
        read = max(read, real - max(0, usage.input - size))
    updates, ready = [], now + min(duration, FIRST_TOKEN_S)
    for place in filter(None, {prompt.end, hit, *heads}):
        tokens = round(prompt.tokens_at(place) * scale)
        if (hit is None or place >= hit) and tokens >= rules.min_tokens:
            entry = StockEntry(
                prompt.layout_hash(place), tokens, now if place == hit else ready, now + ttl
            )
            updates.append(STOCK.put(prompt.key(place), entry, ttl))
    if (
        automatic
        and not usage.written
        and lookup.prompt is prompt
        and not (rules.max_marks and real)
    ):
        return None, updates
    written = 0 if automatic else round(prompt.tokens_at(prompt.end) * scale) - read
    return Usage(size, 0, read, max(0, written), {ttl: max(0, written)}), updates


def _stock_read_too(lookup: CacheLookup, read: float) -> float:
    """How much of a read that other workers earned they would have written with stock caching."""
    prompt, previous, cuts = lookup.given, lookup.previous, lookup.prompt.cuts
    if lookup.context.original:
        return 0
    if read < max((prompt.tokens_at((at, WHOLE)) for at in cuts), default=0):
        return 0
    head = prompt.head_tokens
    last = prompt.tokens_at(lookup.last_turn_end) if lookup.last_turn_end else prompt.tokens
    notes = (lookup.lost, previous.lost) if previous else (lookup.site.variant.tail_blocks,)
    if read < read_boundary(head, last) or all((n or 0) > 0 for n in notes):
        read = 0 if lookup.route.rules.writes_unasked else min(read, head)
    return read


def planned_usage(plan: Plan, tokens: int, from_others: int) -> Usage:
    """The counts of a request of `tokens` if the provider did just what the plan expects.

    Other workers have written its first `from_others` tokens.
    """
    lookup, prompt = plan.lookup, plan.lookup.prompt
    scale, least = tokens / prompt.tokens, lookup.route.rules.min_tokens
    read = min(tokens, lookup.seen[plan.warm].tokens) if plan.warm else 0
    if plan.markers:
        read = max(read, min(from_others, round(prompt.tokens_at(max(plan.markers)) * scale)))
    cached, by_ttl = read, dict[int, int]()
    for place, ttl in plan.markers.items():
        if (end := round(prompt.tokens_at(place) * scale)) >= max(least, cached):
            by_ttl[ttl], cached = by_ttl.get(ttl, 0) + end - cached, end
    return Usage(tokens, 0, read, cached - read, by_ttl)


def _kept_end(lookup: CacheLookup) -> Place | None:
    """Where the previous request ended, if this one adds to it with no reply in between."""
    prompt, previous = lookup.given, lookup.previous
    if lookup.context.original:
        return None
    if previous is None or previous.turn != prompt.turn or lookup.kept_blocks < previous.length:
        return None
    return prompt.markable(prompt.history_start + previous.length - 1)
