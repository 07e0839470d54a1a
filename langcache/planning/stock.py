"""Estimates what stock caching would have read and written, from entries of its own.

Stock is LangChain's middleware, which marks the tools, the system prompt and the end. Where the
provider caches unasked, it is the provider's default.
"""

from langcache.planning import candidates
from langcache.planning.cache_model import usage_of
from langcache.planning.learning import read_boundary
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import WHOLE, Place, Prompt, last_markable
from langcache.planning.records import STOCK, StockEntry
from langcache.planning.rules import Rules
from langcache.planning.tables import Snapshot, Update
from langcache.planning.usage import Usage

FIRST_TOKEN_S = 2.0
"""A stock entry is taken to be readable after so long, or once its whole answer has come."""


def stock_usage(
    lookup: CacheLookup, real: Usage, duration: float, from_others: bool, snapshot: Snapshot
) -> tuple[Usage | None, list[Update]]:
    """Estimate stock's counts for a request, or give `None` if they are the `real` ones."""
    prompt, rules = lookup.original, lookup.route.rules
    scale, ttl = real.input / lookup.given.tokens, lookup.stock_ttl
    size = round(prompt.tokens * scale)
    was_stock = lookup.context.mode != "optimize" and caches_as_written(prompt, rules)
    if prompt.end is None or size < rules.min_tokens or was_stock:
        return None, []
    tools_end = last_markable(prompt.blocks, prompt.system_start - 1)
    heads = [] if rules.writes_unasked else [*filter(None, (prompt.head_end, tools_end))]
    hit, read = _longest_hit(lookup, heads, snapshot)
    if from_others or _suggests_others(lookup, real, hit):
        read = max(read, _read_from_others(lookup, real, scale))
    updates = _entries(lookup, [prompt.end, *heads], hit, scale, ttl, duration)
    read, end = min(read, size), round(prompt.prefixes[prompt.end].tokens * scale)
    if not rules.is_automatic:
        return usage_of(size, read, [(end, ttl)], 0), updates
    used_markers = real.written or (rules.max_marks and real.read)
    is_real = lookup.prompt is prompt and not used_markers
    return None if is_real else usage_of(size, read, (), 0), updates


def uncompacted(lookup: CacheLookup, stock: Usage) -> Usage:
    """Add what compaction left out to stock's counts for the compacted prompt."""
    context, rules, previous = lookup.context, lookup.route.rules, lookup.previous
    prompt, read = lookup.original, stock.billable()[0]
    size, ttl = stock.input + context.cut_tokens, lookup.stock_ttl
    is_warm = reads_history(lookup, stock)
    if context.compacted:  # stock has made no cut, so only a pause or a new head loses its entry
        is_warm = previous is None or (
            (previous.route, previous.original_head) == (lookup.route.key, prompt.head)
            and (lookup.others_exist or follows_soon(lookup))
        )
        read = round(_last_request(prompt) * stock.input / prompt.tokens) if is_warm else read
    markers = [] if rules.is_automatic else [(size, ttl)]
    return usage_of(size, read + context.cut_tokens * is_warm, markers, 0)


def follows_soon(lookup: CacheLookup) -> bool:
    """Say whether the conversation is known to have had a request within stock's TTL."""
    previous = lookup.previous
    return previous is not None and lookup.now - previous.timing.started <= lookup.stock_ttl


def reads_history(lookup: CacheLookup, stock: Usage) -> bool:
    """Say whether stock's counts show a read that goes past the tools and the system prompt."""
    prompt = lookup.original
    ends = candidates.turn_ends(prompt, len(prompt.history.blocks))
    read = stock.billable()[0] * prompt.tokens / max(1, stock.input)
    return read > 0 and _reads_history(prompt, read, ends[0] if ends else None)


def caches_as_written(prompt: Prompt, rules: Rules) -> bool:
    """Say whether a request that goes out untouched is cached as stock would cache it."""
    marked = prompt.requested_ttl or prompt.end in prompt.given_markers
    return bool(marked or rules.writes_unasked or rules.is_automatic)


def _longest_hit(
    lookup: CacheLookup, heads: list[Place], snapshot: Snapshot
) -> tuple[Place | None, int]:
    """The longest of stock's entries that the request would read, and its tokens."""
    prompt, previous, turn_ends, extended = lookup.original, lookup.previous, lookup.turn_ends, None
    if not (is_given := prompt is lookup.given):
        turn_ends = candidates.turn_ends(prompt, len(prompt.history.blocks))
    elif previous and previous.turn == prompt.turn and lookup.kept_blocks >= previous.length:
        extended = prompt.markable(prompt.history_start + previous.length - 1)  # with no new reply
    places = [prompt.end, extended, *turn_ends, *heads, lookup.warm if is_given else None]
    for place in sorted(filter(None, places), reverse=True):
        prefix = prompt.prefixes[place]
        entry = snapshot.get(STOCK, prefix.key)
        if entry and entry.ready <= lookup.now <= entry.expires and entry.layout == prefix.layout:
            return place, entry.tokens
        # Only the conversation's record tells of this place, so a shared store was not asked.
        if previous and place == extended and lookup.same_head and follows_soon(lookup):
            return place, previous.input_tokens
    return None, 0


def _entries(
    lookup: CacheLookup, marked: list[Place], hit: Place | None, scale: float, ttl: int, took: float
) -> list[Update]:
    """Renew the entry that stock would have read, and write those that it marks after that."""
    now, updates = lookup.now, []
    for place in {*marked, hit or marked[0]}:
        prefix = lookup.original.prefixes[place]
        tokens = round(prefix.tokens * scale)
        if place >= (hit or place) and tokens >= lookup.route.rules.min_tokens:
            ready = now if place == hit else now + min(took, FIRST_TOKEN_S)
            entry = StockEntry(prefix.layout, tokens, ready, now + ttl)
            updates.append(STOCK.put(prefix.key, entry, ttl))
    return updates


def _suggests_others(lookup: CacheLookup, real: Usage, hit: Place | None) -> bool:
    """Whether another worker may have written what stock would read, short of clear proof."""
    if lookup.original is not lookup.given and not lookup.is_direct:
        return True
    # Even a small excess counts, unless it may be the error in the size of an entry of ours.
    is_known = lookup.others_exist or (hit is not None and hit == lookup.warm)
    return is_known and (real.read or 0) > lookup.warm_tokens


def _read_from_others(lookup: CacheLookup, real: Usage, scale: float) -> int:
    """The one correction for other workers: what stock would have read of their writes.

    This process knows of those only by the provider's count of what the real request read.
    """
    read, prompt, sent, last = real.read or 0, lookup.original, lookup.given, lookup.last_turn_end
    cuts = lookup.prompt.cuts
    if cuts and read < sent.prefixes[max(cuts), WHOLE].tokens * scale:
        return 0  # stock divides nothing
    if prompt is not sent and not lookup.context.kept_head:
        return 0
    if _reads_history(sent, read / scale, last) and not _ends_with_notes(lookup):
        if _follows_a_pause(lookup):
            return 0  # only pings or a longer TTL have kept it
        if prompt is sent:
            return read
        if last and read_boundary(round(read / scale)) >= sent.prefixes[last].tokens:
            return round(_last_request(prompt) * scale)
    return 0 if lookup.route.rules.writes_unasked else min(read, round(prompt.head_tokens * scale))


def _follows_a_pause(lookup: CacheLookup) -> bool:
    """Whether stock's TTL has surely passed. Within a turn, others' steps do not show."""
    previous = lookup.previous
    is_next_turn = previous is not None and lookup.given.turn == previous.turn + 1
    return is_next_turn and not (lookup.others_exist or follows_soon(lookup))


def _reads_history(prompt: Prompt, read: float, last: Place | None) -> bool:
    """Whether a read of so many estimated tokens goes past the head, toward the `last` turn."""
    further = prompt.prefixes[last].tokens if last else prompt.tokens
    return read >= read_boundary(prompt.head_tokens, further)


def _last_request(prompt: Prompt) -> int:
    """The estimated tokens that the conversation's previous request had of this one."""
    ends = candidates.turn_ends(prompt, len(prompt.history.blocks))
    end = ends[0] if ends else prompt.markable(len(prompt.blocks) - 2)
    return prompt.prefixes[end].tokens if end else 0


def _ends_with_notes(lookup: CacheLookup) -> bool:
    """Stock writes only to the very end, so it never reads a history whose ends are not saved."""
    if previous := lookup.previous:
        return min(lookup.lost or 0, previous.lost or 0) > 0
    return lookup.site.variant.tail_blocks > 0
