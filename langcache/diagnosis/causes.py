"""Compares what a call read with what it could have read, and names the cause of a shortfall."""

import re
import sys
from collections.abc import Callable

from msgspec.structs import replace

from langcache.diagnosis.advice import NOT_THE_APPLICATIONS, Finding, UnusedFeatures, explain
from langcache.diagnosis.changes import Change, find_change, place_of
from langcache.diagnosis.first_request import find_one_off_system, find_repeat
from langcache.diagnosis.misses import Cause, Likeness, Miss
from langcache.diagnosis.repeats import overlap
from langcache.planning.evaluation import ResponseFacts
from langcache.planning.lookup import CacheLookup
from langcache.planning.placement import reaches
from langcache.planning.planner import Plan
from langcache.planning.records import CONVERSATIONS, ENTRIES, ConversationRecord
from langcache.planning.rules import HOUR, Rules
from langcache.planning.tables import PRIVATE, TEXTS, Snapshot, Table, Update
from langcache.planning.usage import Usage

FRAMING_TOKENS = 16
"""What a provider leaves outside the cache even on a full hit."""
ESTIMATE_MARGIN = 0.75
"""Where the possible read is an estimate, a real one must fall below this share of it."""
_TRANSFER = re.compile(r"transfer|hand_?(off|over)", re.I)
"""How langgraph-swarm, langgraph-supervisor and LangChain's guides name their hand-off tools."""
MISSES_IN_A_ROW = 6
"""Where no hit is promised, so many are no longer chance."""
UNEXPLAINED = Table("unexplained", int, capacity=4_000, lifetime=HOUR)
"""By call site and route: how many calls have missed for no known cause since the last hit."""
FAILED = Table("failed", bool, capacity=20_000, lifetime=HOUR)
"""The conversations in which an attempt has lately failed."""


def diagnose(
    plan: Plan, answer: ResponseFacts, snapshot: Snapshot, unused: Callable[[], UnusedFeatures]
) -> tuple[Miss | None, list[Update]]:
    """Find why a request read less than it could have, if it did."""
    lookup, rates, usage = plan.lookup, plan.quote.rates, answer.usage
    if usage is None or not (plan.timing or lookup.previous):
        return None, []
    updates: list[Update] = []
    finding: Finding | None
    if usage.read is None:
        finding = None
    elif usage.input < lookup.route.rules.min_tokens and not usage.read:
        finding = Finding(Change(Cause.BELOW_MINIMUM))
    else:
        previous = lookup.previous
        if previous and (lookup.kept_blocks or not _is_unrelated(lookup, previous, snapshot)):
            latest = _latest_turn(plan, previous, snapshot) if lookup.forks else (plan, previous)
            finding = _next_request(*latest, snapshot, usage)
        else:
            finding, updates = _first_request(plan, snapshot, usage)
        finding = _hand_off_between_nodes(lookup, usage, finding) or finding
    if lookup.route.rules.best_effort:
        updates += _count_unexplained(lookup, finding)
    if finding is None:
        return None, updates
    if finding.change.cause == Cause.UNMARKED and lookup.context.mode == "optimize":
        finding = finding._replace(change=Change(Cause.UNMARKED, looks_like=Likeness.OUR_CHOICE))
    if excerpt := finding.change.excerpt:
        key = excerpt_key(plan.conversation.hex(), lookup.prompt.turn, finding.change.place)
        updates.append(TEXTS.put(key, excerpt, weight=2 * sys.getsizeof(excerpt)))
    # What follows the read was written, as far as anything was. The rest was plain input.
    tokens = max(1, finding.avoidable)
    written = tokens if usage.written is None else min(tokens, usage.written)
    paid = rates.prompt_cost(tokens, 0, written, plan.ttl) / tokens
    priced = rates if plan.quote.priced else None
    miss = explain(finding, unused(), priced, paid, lookup.route.rules.ttls)
    return replace(miss, provider_reason=answer.miss_reason), updates


def note_failure(plan: Plan) -> Update:
    """Remember that an attempt failed, which explains a change of model after it."""
    return FAILED.put(PRIVATE + plan.conversation, True)


def excerpt_key(conversation: str | None, turn: int | None, place: str | None) -> object:
    """Name what changed in `TEXTS`, from fields of a call's record."""
    return "excerpt", conversation, turn, place


def find_edit(lookup: CacheLookup, snapshot: Snapshot) -> Miss | None:
    """Find what the application changed since the conversation's previous request."""
    change = _change(lookup, snapshot, lookup.previous) if lookup.previous else None
    return explain(Finding(change), UnusedFeatures()) if change else None


def worth_a_warning(miss: Miss, plan: Plan, input_tokens: int, snapshot: Snapshot) -> bool:
    """Whether the application could do something about it, and would gain by that."""
    rules, rates, cause = plan.lookup.route.rules, plan.quote.rates, miss.cause
    if cause == Cause.BELOW_MINIMUM:
        return True
    if cause in (Cause.COLD, Cause.COMPACTED) or miss.looks_like in NOT_THE_APPLICATIONS:
        return False
    if rules.best_effort and cause in (Cause.PROVIDER_MISS, Cause.EXPIRED):
        earlier = snapshot.get(UNEXPLAINED, _site_on_route(plan.lookup)) or 0
        if cause == Cause.EXPIRED or earlier + 1 < MISSES_IN_A_ROW:
            return False
    # A clock in the last lines of a long prompt loses too little to be worth a change.
    least = max(rules.min_tokens / 2, input_tokens / 20)
    if miss.lost_usd is not None and miss.lost_usd < least * (rates.input - rates.read):
        return False
    is_futile = miss.lost_usd and not miss.saving_usd and cause != Cause.PROVIDER_MISS
    return miss.lost_tokens >= least and not is_futile


def _count_unexplained(lookup: CacheLookup, finding: Finding | None) -> list[Update]:
    key = _site_on_route(lookup)
    if finding is None:
        return [UNEXPLAINED.drop(key)]
    is_unexplained = finding.change.cause == Cause.PROVIDER_MISS
    return [UNEXPLAINED.change(key, lambda count: (count or 0) + 1)] if is_unexplained else []


def _site_on_route(lookup: CacheLookup) -> bytes:
    return PRIVATE + lookup.site.key + lookup.route.key


def _falls_short(read: int, possible: int, rules: Rules) -> bool:
    return possible >= rules.min_tokens and possible - read > FRAMING_TOKENS + rules.rounding


def _latest_turn(
    plan: Plan, previous: ConversationRecord, snapshot: Snapshot
) -> tuple[Plan, ConversationRecord]:
    """Go by a thread's very last turn, if that came after the one with these tools."""
    lookup, sent = plan.lookup, plan.lookup.prompt.seen_before
    latest = snapshot.get(CONVERSATIONS, lookup.matcher.keys_at[sent - 1][0])
    if latest is None or latest.digests.system == lookup.digests.system:
        return plan, previous
    lookup = replace(lookup, previous=latest, same_head=False, kept_blocks=sent, steps_back=False)
    return replace(plan, lookup=lookup), latest


def _hand_off_between_nodes(
    lookup: CacheLookup, usage: Usage, found: Finding | None
) -> Finding | None:
    """Another node has sent this history, and that accounts for more than what was `found`."""
    prompt, previous, sent = lookup.prompt, lookup.previous, lookup.prompt.seen_before
    history, own = prompt.history, previous.length if previous and lookup.kept_blocks else 0
    if not (prompt.turn and max(own, history.replies[0]) < sent < len(history.blocks)):
        return None
    shared_end = prompt.markable(prompt.history_start + sent - 1)
    if lookup.context.original_prompt or shared_end in lookup.seen:
        return None  # it was this node that sent it
    read = usage.billable()[0]
    scale = usage.input / prompt.tokens
    lost = round(history.tokens_before(sent) * scale - max(0, read - prompt.head_tokens * scale))
    explained = found.lost if found else 0
    if lost * ESTIMATE_MARGIN < max(lookup.route.rules.min_tokens, explained):
        return None
    return Finding(Change(Cause.HAND_OFF), lost)


def _next_request(
    plan: Plan, previous: ConversationRecord, snapshot: Snapshot, usage: Usage
) -> Finding | None:
    lookup, read = plan.lookup, usage.billable()[0]
    earlier_turn = lookup.steps_back and (lookup.same_head or lookup.resumed)
    possible = previous.input_tokens - previous.open_tokens
    if earlier_turn:
        possible = max((prefix.tokens for prefix in lookup.seen.values()), default=0)
    if not _falls_short(read, possible := min(possible, usage.input), lookup.route.rules):
        return None
    change = None if earlier_turn else _change(lookup, snapshot, previous)
    if change is None:
        return _why_unread(plan, possible - read)._replace(in_conversation=True)
    return _after_change(plan, previous, snapshot, change, read, possible)


def _after_change(
    plan: Plan,
    previous: ConversationRecord,
    snapshot: Snapshot,
    change: Change,
    read: int,
    possible: int,
) -> Finding | None:
    """Find how much of a shortfall is due to a change, or whether something else lost more."""
    lookup, lost = plan.lookup, possible - read
    prompt, rules = lookup.prompt, lookup.route.rules
    resent = _resent(lookup, previous, snapshot, change.cause)
    resent = min(possible, round(resent * previous.input_tokens / previous.estimate))
    if change.looks_like == Likeness.ATTACHMENT:
        resent = possible
    elif change.looks_like == Likeness.CONTEXT:
        kept = prompt.head_tokens + prompt.history.tokens_before(lookup.kept_blocks)
        if not _falls_short(read, round(resent * ESTIMATE_MARGIN), rules):
            return None
        if lookup.context.mode == "optimize" and resent * ESTIMATE_MARGIN < kept * lookup.scale:
            return _why_unread(plan, resent - read)  # it is already where it should be
    entry = previous.entries.get(lookup.route.key)
    ttl = entry.entry.ttl if entry else rules.ttls[0]
    held = snapshot.get(ENTRIES, entry.key) if entry else None
    pause = lookup.now - previous.timing.started
    lapsed = pause > ttl and not (held and held.pinged and held.expires > lookup.now)
    if lapsed and change.cause == Cause.HISTORY_CHANGED:
        intact = round(lookup.shared_estimate * lookup.scale)
        if intact - read > possible - intact:
            return Finding(Change(Cause.EXPIRED), lost, intact - read, pause=pause, ttl=ttl)
    return Finding(change, lost, max(0, resent - read), lapsed, in_conversation=True)


def _change(lookup: CacheLookup, snapshot: Snapshot, previous: ConversationRecord) -> Change | None:
    prompt, digests, before = lookup.prompt, lookup.digests, previous.digests
    if previous.route != lookup.route.key:
        forced = lookup.context.switched_from or snapshot.get(FAILED, PRIVATE + previous.id)
        return Change(Cause.MODEL_CHANGED, looks_like=Likeness.FAILOVER if forced else None)
    if digests.system != before.system:
        if digests.tools != before.tools:
            change = find_change("tools", prompt.tools, snapshot.get(TEXTS, before.tools))
        else:
            change = find_change("system", prompt.system, snapshot.get(TEXTS, before.system))
        if _is_hand_off(lookup, previous, snapshot):
            return Change(Cause.HAND_OFF, change.place, excerpt=change.excerpt)
        other_set = prompt.tools.set_name != previous.tool_set
        if other_set and lookup.resumed and change.offset is None:
            return change._replace(looks_like=Likeness.FLAPPING)
        return change
    ours, theirs = prompt.settings, previous.settings
    if ours != theirs:
        name = min(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        return Change(Cause.SETTINGS_CHANGED, name)
    history, kept = prompt.history, lookup.kept_blocks
    if lookup.compacted:
        return Change(Cause.COMPACTED, "messages")
    if lookup.match and kept < lookup.match.shared:
        place = place_of("messages", history, kept)
        return Change(Cause.HISTORY_CHANGED, place, None, Likeness.REORDERING)
    if kept < min(previous.length, len(history.blocks)):
        return find_change("messages", history, snapshot.get(TEXTS, before.messages))
    return None


def _is_hand_off(lookup: CacheLookup, previous: ConversationRecord, snapshot: Snapshot) -> bool:
    """The instructions are mostly others, and something else points to another agent too."""
    system, before = lookup.prompt.system, snapshot.get(TEXTS, previous.digests.system)
    if before is None or before.label == system.label:
        return False
    return 2 * overlap([system], [before]).tokens < min(system.tokens, before.tokens) and bool(
        previous.digests.tools != lookup.digests.tools
        or previous.site != lookup.site.key
        or lookup.resumed
        or _TRANSFER.search(previous.timing.reply or "")
    )


def _is_unrelated(lookup: CacheLookup, previous: ConversationRecord, snapshot: Snapshot) -> bool:
    """Whether the matched conversation shares no reply, as with sub-agents on one thread."""
    history = lookup.prompt.history
    if lookup.context.compacted or len(history.replies) < 2:
        return False
    if (before := snapshot.get(TEXTS, previous.digests.messages)) is None or not before.replies:
        return False
    replies = {block.own for block in before.blocks if block.from_model}
    return replies.isdisjoint(block.own for block in history.blocks)


def _resent(
    lookup: CacheLookup, previous: ConversationRecord, snapshot: Snapshot, cause: Cause
) -> int:
    """An estimate of how much of the previous prompt this one holds, in whatever place."""
    prompt, tokens = lookup.prompt, previous.estimate
    if cause == Cause.HAND_OFF:
        return prompt.head_tokens + prompt.history.tokens_before(lookup.kept_blocks)
    if before := snapshot.get(TEXTS, previous.digests.system):
        tokens -= before.tokens - overlap([prompt.system], [before]).fixed
    edited = lookup.kept_blocks < previous.length
    if edited and (before := snapshot.get(TEXTS, previous.digests.messages)):
        tokens -= before.tokens - overlap([prompt.history], [before]).tokens
    return tokens


def _why_unread(plan: Plan, lost: int) -> Finding:
    """Find why the longest prefix that was sent before, exactly as it is now, was not read."""
    lookup, rules = plan.lookup, plan.lookup.route.rules
    place = max(lookup.seen, default=None)
    prefix = lookup.seen[place] if place else None
    if place and prefix and prefix.expires:
        if prefix.expires <= lookup.now:
            idle = lookup.now - (prefix.expires - prefix.ttl)
            return Finding(Change(Cause.EXPIRED), lost, pause=idle, ttl=prefix.ttl)
        out_of_reach = rules.lookback > 1 and not reaches(lookup.prompt, plan.markers, place, rules)
        if out_of_reach or plan.warm is None:
            return Finding(Change(Cause.UNMARKED), lost)
    elif rules.max_marks:
        return Finding(Change(Cause.UNMARKED), lost)
    return Finding(_providers_own(lookup) if lookup.previous else Change(Cause.PROVIDER_MISS), lost)


def _providers_own(lookup: CacheLookup) -> Change:
    """Some additions make a provider change the history itself."""
    history = lookup.prompt.history
    added = {block.kind for block in history.blocks[lookup.kept_blocks :] if not block.from_model}
    # Where a first image loses the history, nothing says that a further one does not.
    if "media" in added and "images" in lookup.prompt.settings:
        return Change(Cause.SETTINGS_CHANGED, "images")
    if "text" in added and "thinking" in history.first and lookup.route.rules.drops_old_thinking:
        return Change(Cause.PROVIDER_MISS, looks_like=Likeness.OLD_THINKING)
    return Change(Cause.PROVIDER_MISS)


def _first_request(
    plan: Plan, snapshot: Snapshot, usage: Usage
) -> tuple[Finding | None, list[Update]]:
    """With no conversation to go by, take the explanation that accounts for most."""
    lookup, read = plan.lookup, usage.billable()[0]
    prompt, rules = lookup.prompt, lookup.route.rules
    found, updates = _unread_prefix(plan, usage), list[Update]()
    explained = read + (found.lost if found else 0)
    if _lost(prompt.tokens, explained, lookup, usage) >= rules.min_tokens:
        repeat, updates = find_repeat(lookup, read, snapshot)
        if repeat.finding and _lost(repeat.tokens, explained, lookup, usage):
            lost = _lost(repeat.tokens, read, lookup, usage)
            found = repeat.finding._replace(lost=lost, resent=0 if repeat.finding.lapsed else None)
    past = prompt.prefixes[lookup.last_turn_end].tokens if lookup.last_turn_end else 0
    if found or (read and not _lost(past, read, lookup, usage)):
        return found, updates
    if never_read := find_one_off_system(lookup, snapshot):
        return Finding(never_read), updates
    needs_markers = rules.max_marks and rules.unmarked_read is None and not usage.written
    unmarked = needs_markers and lookup.context.mode != "optimize"
    return Finding(Change(Cause.UNMARKED if unmarked else Cause.COLD)), updates


def _unread_prefix(plan: Plan, usage: Usage) -> Finding | None:
    """The longest prefix that some other conversation has sent, if it was not read."""
    lookup, rules = plan.lookup, plan.lookup.route.rules
    if (place := max(lookup.seen, default=None)) is None:
        return None
    if not (
        lost := _lost(lookup.prompt.prefixes[place].tokens, usage.billable()[0], lookup, usage)
    ):
        return None
    prefix = lookup.seen[place]
    # Sent lately and marked, yet with no entry: it was being written, or lay in a longer one.
    lately = lookup.now - prefix.sent_at <= (prefix.ttl or rules.ttls[0])
    marked = place in plan.markers and usage.written if rules.max_marks else True
    passed_over = rules.max_marks and place == lookup.prompt.end and not prefix.expires
    if lately and marked and not passed_over and prefix.expires <= lookup.now:
        return Finding(Change(Cause.COLD), lost)
    return _why_unread(plan, lost)


def _lost(estimate: int, read: int, lookup: CacheLookup, usage: Usage) -> int:
    """By how many real tokens `read` clearly falls short of an estimate."""
    possible = round(estimate * usage.input / lookup.prompt.tokens)
    short = _falls_short(read, round(possible * ESTIMATE_MARGIN), lookup.route.rules)
    return possible - read if short else 0
