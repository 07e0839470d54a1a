"""Estimates what stock caching would have read and written, from entries of its own.

Stock is LangChain's middleware, which marks the tools, the system prompt and the end. Where the
provider caches unasked, it is the provider's default.
"""

from langcache.planning import candidates
from langcache.planning.cache_model import usage_of
from langcache.planning.learning import read_boundary
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import WHOLE, Place, Prompt
from langcache.planning.records import STOCK, StockEntry
from langcache.planning.tables import Snapshot, Update
from langcache.planning.usage import Usage

FIRST_TOKEN_S = 2.0
"""A stock entry is taken to be readable after so long, or once its whole answer has come."""


def stock_usage(
    lookup: CacheLookup, real: Usage, duration: float, from_others: bool, snapshot: Snapshot
) -> tuple[Usage | None, list[Update]]:
    """Estimate stock's counts for a request, or give `None` if they are the `real` ones."""
    prompt, rules, now = (
        lookup.context.original_prompt or lookup.given,
        lookup.route.rules,
        lookup.now,
    )
    if prompt.end is None or real.input < rules.min_tokens or _was_stock(lookup, prompt):
        return None, []
    scale, ttl = real.input / lookup.given.tokens, prompt.requested_ttl or rules.ttls[0]
    size, heads = round(prompt.tokens * scale), _marked_heads(prompt, rules.writes_unasked)
    hit, read = _longest_hit(lookup, prompt, heads, snapshot)
    read = max(min(read, size), _read_from_others(lookup, real, size, from_others))
    updates, ready = [], now + min(duration, FIRST_TOKEN_S)
    for place in {prompt.end, hit or prompt.end, *heads}:
        prefix = prompt.prefixes[place]
        tokens = round(prefix.tokens * scale)
        if place >= (hit or place) and tokens >= rules.min_tokens:
            entry = StockEntry(prefix.layout, tokens, now if place == hit else ready, now + ttl)
            updates.append(STOCK.put(prefix.key, entry, ttl))
    if not rules.is_automatic:
        end = round(prompt.prefixes[prompt.end].tokens * scale)
        return usage_of(size, read, [(end, ttl)], 0), updates
    used_markers = real.written or (rules.max_marks and real.read)
    is_real = lookup.prompt is prompt and not used_markers
    return None if is_real else usage_of(size, read, (), 0), updates


def _was_stock(lookup: CacheLookup, prompt: Prompt) -> bool:
    """Whether the request went out untouched, and was cached as stock would have."""
    rules = lookup.route.rules
    marked = prompt.requested_ttl or prompt.end in prompt.given_markers or rules.writes_unasked
    return lookup.context.mode != "optimize" and bool(marked or rules.is_automatic)


def _marked_heads(prompt: Prompt, writes_unasked: bool) -> list[Place]:
    ends = () if writes_unasked else (prompt.head_end, prompt.markable(prompt.system_start - 1))
    return [*filter(None, ends)]


def _longest_hit(
    lookup: CacheLookup, prompt: Prompt, heads: list[Place], snapshot: Snapshot
) -> tuple[Place | None, int]:
    previous, turn_ends, extended = lookup.previous, lookup.turn_ends, None
    if prompt is not lookup.given:
        turn_ends = candidates.turn_ends(prompt, len(prompt.history.blocks))
    elif previous and previous.turn == prompt.turn and lookup.kept_blocks >= previous.length:
        extended = prompt.markable(prompt.history_start + previous.length - 1)  # with no new reply
    for place in filter(None, [prompt.end, extended, *turn_ends, *heads]):
        prefix = prompt.prefixes[place]
        entry = snapshot.get(STOCK, prefix.key)
        if entry and entry.ready <= lookup.now <= entry.expires and entry.layout == prefix.layout:
            return place, entry.tokens
    return None, 0


def _read_from_others(lookup: CacheLookup, real: Usage, size: int, from_others: bool) -> int:
    """The one correction for other workers: what stock would have read of their writes.

    This process knows of those only by the provider's count of what the real request read.
    """
    read, context, prompt = real.read or 0, lookup.context, lookup.given
    if context.original_prompt:
        has_same_past = context.kept_head and (read > lookup.warm_tokens or not lookup.is_direct)
        return read - max(0, real.input - size) if has_same_past else 0
    if not (from_others or (lookup.others_exist and read > lookup.warm_tokens)):
        return 0
    scale = real.input / prompt.tokens
    if any(read < prompt.prefixes[at, WHOLE].tokens * scale for at in lookup.prompt.cuts):
        return 0  # stock divides nothing
    last = prompt.prefixes[lookup.last_turn_end].tokens if lookup.last_turn_end else prompt.tokens
    if read / scale >= read_boundary(prompt.head_tokens, last) and not _ends_with_notes(lookup):
        return read
    return 0 if lookup.route.rules.writes_unasked else min(read, round(prompt.head_tokens * scale))


def _ends_with_notes(lookup: CacheLookup) -> bool:
    """Stock writes only to the very end, so it never reads a history whose ends are not saved."""
    if previous := lookup.previous:
        return min(lookup.lost or 0, previous.lost or 0) > 0
    return lookup.site.variant.tail_blocks > 0
