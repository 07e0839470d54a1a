"""Diagnoses a request that continues no conversation, by the earlier one that is most like it."""

from typing import NamedTuple

from langcache.diagnosis.advice import Finding
from langcache.diagnosis.changes import Change, find_change
from langcache.diagnosis.misses import Cause, Likeness
from langcache.diagnosis.repeats import (
    NEARLY_ALL,
    SENT,
    Overlap,
    Sent,
    most_alike,
    overlap,
    sample_keys,
)
from langcache.planning.lookup import CacheLookup
from langcache.planning.prompt import CHARS_PER_TOKEN, Prompt, Section
from langcache.planning.records import Digests
from langcache.planning.tables import PRIVATE, TEXTS, Snapshot, Update

SHARED_OPENING = 2048
"""Tokens. Where conversations go on, first messages that share fewer are no fault."""
ROUNDING = 2
"""Tokens by which two estimates of one place can differ."""
_EMPTY = Section(digest=b"")


class Repeat(NamedTuple):
    """What a request could have read of an earlier one, but for a change."""

    finding: Finding | None = None
    tokens: int = 0
    """An estimate."""
    run: int = 0


def find_repeat(lookup: CacheLookup, read: int, snapshot: Snapshot) -> tuple[Repeat, list[Update]]:
    """Find what a request repeats of its site's last one, or of the most alike.

    It also returns the updates by which later requests find this one. It takes time in proportion
    to the prompt, so it is for requests that have missed a lot.
    """
    prompt, site = lookup.prompt, lookup.site
    scope = lookup.route.key + prompt.root
    head_was_read = read >= prompt.head_tokens * lookup.scale * NEARLY_ALL
    keys = sample_keys(
        scope, [prompt.history] if head_was_read else [prompt.system, prompt.history]
    )
    earlier = [most_alike(keys, snapshot)]
    if latest := site.variant.latest or site.site.latest:
        # One that read well was not noted, and its entry is alive if this one found any.
        unnoted = Sent(lookup.now if lookup.warm else 0.0, site.key, None, latest, 0)
        earlier.insert(0, snapshot.get(SENT, _name(scope, latest)) or unnoted)
    repeats = [_compare(lookup, sent, snapshot) for sent in dict.fromkeys(earlier) if sent]
    best = max(repeats, key=lambda repeat: repeat.tokens, default=Repeat())
    sent = Sent(lookup.now, site.key, lookup.context.origin.source, lookup.digests, best.run)
    return best, [SENT.put(key, sent) for key in (*keys, _name(scope, lookup.digests))]


def find_one_off_system(lookup: CacheLookup, snapshot: Snapshot) -> Change | None:
    """Recognise a long system prompt that is filled anew for each call, with no turn after."""
    variant, system = lookup.site.variant, lookup.prompt.system
    latest, is_long = variant.latest, system.tokens >= lookup.route.rules.min_tokens
    if not (latest and is_long) or variant.calls < 2 or variant.continues:
        return None
    if latest.system == lookup.digests.system or lookup.prompt.head_end in lookup.seen:
        return None
    change = find_change("system", system, snapshot.get(TEXTS, latest.system))
    return change._replace(looks_like=Likeness.ONE_OFF)


def _name(scope: bytes, digests: Digests) -> bytes:
    return PRIVATE + scope + digests.system + digests.messages


def _compare(lookup: CacheLookup, sent: Sent, snapshot: Snapshot) -> Repeat:
    prompt, rules, same_site = lookup.prompt, lookup.route.rules, sent.site == lookup.site.key
    before: list[Section] = [snapshot.get(TEXTS, name) or _EMPTY for name in sent.digests]
    differing = [n for n in range(3) if sent.digests[n] != lookup.digests[n]]
    if not differing:
        return Repeat()
    role, section, _ = prompt.sections()[first := differing[0]]
    now = [prompt.tools, prompt.system, prompt.history]
    change = find_change(role, section, before[first])
    start = sum(each.tokens for each in now[:first]) + (change.offset or 0) // CHARS_PER_TOKEN
    start += section.tokens_before(section.shared_with(before[first]))
    shared = overlap(now, before, start, sent.run)
    if role != "tools":
        found = _in_text(lookup, change, shared, start, same_site=same_site)
    else:
        found = (change, shared.fixed) if same_site and _is_same_agent(prompt, before) else None
    if found is None or (role == "messages" and _is_short_opening(lookup, found[1])):
        return Repeat(run=shared.run)
    change, tokens = found
    other = sent.source if sent.source != lookup.context.origin.source else None
    lapsed = lookup.now - sent.at > rules.ttls[0] and not lookup.warm
    return Repeat(Finding(change, lapsed=lapsed, other_source=other), tokens, shared.run)


def _is_same_agent(prompt: Prompt, before: list[Section]) -> bool:
    """Other tools with other instructions are another agent, which has a cache of its own."""
    tools, system, _ = before
    same_system = prompt.system.blocks and system.digest == prompt.system.digest
    alike = same_system and overlap([prompt.tools], [tools]).tokens
    return bool(alike) or tools.label == prompt.tools.label


def _in_text(
    lookup: CacheLookup, change: Change, shared: Overlap, start: int, *, same_site: bool
) -> tuple[Change, int] | None:
    """Describe a change of text after `start` tokens, and count those readable but for it."""
    prompt, least, tokens = lookup.prompt, lookup.route.rules.min_tokens, shared.fixed
    in_system = change.cause == Cause.SYSTEM_CHANGED
    if shared.section is prompt.history and (in_system or not same_site):
        if 2 * shared.tokens >= prompt.tokens + start:
            tokens = shared.tokens
        change = change._replace(cause=Cause.SHARED_TEXT, looks_like=None)
        return (change, tokens) if tokens - start >= least else None
    if not same_site:
        return None  # agents that share guidelines each write them only once
    if tokens - start < least / 2:
        return _last_part(lookup, change, start), start
    if not in_system and change.looks_like != Likeness.REORDERING:
        change = change._replace(looks_like=Likeness.OPENING)
    return change, tokens


def _is_short_opening(lookup: CacheLookup, tokens: int) -> bool:
    """Whether so little of the messages is shared that failing to read it is no fault."""
    goes_on = lookup.site.variant.continues or lookup.site.site.continues
    least = max(lookup.route.rules.min_tokens, SHARED_OPENING * goes_on)
    return tokens - lookup.prompt.head_tokens < least


def _last_part(lookup: CacheLookup, change: Change, start: int) -> Change:
    """For prompts that only begin alike. Where a marker can go near the change, it is up to us."""
    prompt = lookup.prompt
    places = [prompt.prefixes[place].tokens for place in lookup.layers if place != prompt.end]
    near = any(-ROUNDING <= start - tokens < lookup.route.rules.min_tokens for tokens in places)
    if near and lookup.route.rules.max_marks:
        return Change(Cause.UNMARKED)
    if change.cause == Cause.SYSTEM_CHANGED and change.looks_like:
        return change
    return change._replace(looks_like=Likeness.LAST_PART)
