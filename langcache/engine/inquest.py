"""Compares what a call read with what it could have read, and names the cause of a shortfall."""

from typing import TYPE_CHECKING

from langcache.engine.plan import Plan
from langcache.engine.survey import Survey
from langcache.ledger.records import Call
from langcache.planning import diagnosis
from langcache.planning.diagnosis import Change, falls_short, find_change
from langcache.planning.division import least_piece
from langcache.planning.misses import Cause
from langcache.planning.placement import reaches
from langcache.planning.prompt import CHARS_PER_TOKEN, Place, Role
from langcache.planning.usage import Usage
from langcache.state.records import Conversation, Digests
from langcache.state.texts import Texts

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

ESTIMATE_MARGIN = 0.75
"""Where the possible read is an estimate, a real one must fall below this share of it."""


def diagnose(engine: "Engine", plan: Plan, call: Call, usage: Usage, reason: str | None) -> None:
    """Set the record's `miss`, and warn of it once. `reason` is the provider's own."""
    survey, rules, rates = plan.survey, plan.survey.route.rules, plan.quote.rates
    if (found := _inquire(survey, engine.texts, usage, list(plan.marks))) is None:
        return
    change, lost = found
    paid = rates.input if usage.written == 0 else rates.write(call.ttl_s)
    lost_usd = lost * (paid - rates.read) if plan.quote.priced else None
    call.miss = miss = diagnosis.explain(change, lost, lost_usd, reason)
    our_bet = engine.optimizes and miss.cause == Cause.UNMARKED
    announced = miss.cause == Cause.MODEL_CHANGED and call.switched_from
    if diagnosis.worth_a_warning(miss, usage.input, rules) and not (our_bet or announced):
        engine.notices.warn(
            (miss.cause, survey.site_key if lost else (call.model, call.node)),
            "Prompt cache miss on %s%s: %s%s",
            call.model,
            f" in node {call.node!r}" if call.node else "",
            miss,
            "" if lost else f" Its minimum is {rules.min_tokens:,} tokens.",
        )


def _inquire(
    survey: Survey, texts: Texts, usage: Usage, marks: list[Place]
) -> tuple[Change, int] | None:
    """The cause, and the tokens lost to it."""
    rules, read = survey.route.rules, usage.billable()[0]
    if usage.read is None:
        return None
    if usage.input < rules.min_tokens and not read:
        return Change(Cause.BELOW_MINIMUM), 0
    if (previous := survey.previous) is None:
        return _first_request(survey, texts, usage, marks)
    earlier_turn = survey.resumed or (survey.same_head and survey.steps_back)
    longest_seen = max((prefix.tokens for prefix in survey.seen.values()), default=0)
    possible = min(longest_seen if earlier_turn else previous.input_tokens, usage.input)
    if not falls_short(read, possible, rules):
        return None
    change = None if earlier_turn else _change(survey, texts, previous)
    if change is None:
        cause = _why_unread(survey, max(survey.seen, default=None), marks)
        change = _providers_own(survey) if cause == Cause.PROVIDER_MISS else Change(cause)
        return change, possible - read
    written = [prefix for prefix in survey.seen.values() if prefix.expires]
    longest = max(written, key=lambda prefix: prefix.tokens, default=None)
    if change.cause == Cause.HISTORY_CHANGED and longest and longest.expires <= survey.now:
        lost_to_time, lost_to_change = longest.tokens - read, possible - longest.tokens
        change = Change(Cause.EXPIRED) if lost_to_time > lost_to_change else change
    return change, possible - read


def _change(survey: Survey, texts: Texts, previous: Conversation) -> Change | None:
    if previous.route != survey.route.key:
        return Change(Cause.MODEL_CHANGED)
    if change := _head_change(survey, texts, previous.digests):
        return change
    ours, theirs = survey.reading.settings, previous.settings
    if ours != theirs:
        name = min(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        return Change(Cause.SETTINGS_CHANGED, name)
    history, kept = survey.prompt.history, survey.kept_blocks
    if survey.compacted:
        return Change(Cause.COMPACTED, "messages")
    if survey.link and kept < survey.link.shared:
        place = diagnosis.place_of("messages", history, kept)
        return Change(Cause.HISTORY_CHANGED, place, None, diagnosis.REORDERING)
    if kept < min(previous.length, len(history.blocks)):
        return find_change("messages", history, texts.get(previous.digests.messages))
    return None


def _providers_own(survey: Survey) -> Change:
    """Some additions make a provider change the history itself."""
    history = survey.prompt.history
    added = {block.kind for block in history.blocks[survey.kept_blocks :] if not block.from_model}
    # Where a first image loses the history, nothing says that a further one does not.
    if "media" in added and "images" in survey.reading.settings:
        return Change(Cause.SETTINGS_CHANGED, "images")
    if "text" in added and "thinking" in history.first and survey.route.rules.drops_old_thinking:
        return Change(Cause.PROVIDER_MISS, looks_like=diagnosis.OLD_THINKING)
    return Change(Cause.PROVIDER_MISS)


def _head_change(survey: Survey, texts: Texts, before: Digests) -> Change | None:
    """`reusable` counts from the start of the prompt."""
    prompt, digests = survey.prompt, survey.digests
    role: Role
    if digests.tools != before.tools:
        role, section, old = "tools", prompt.tools, before.tools
        earlier = texts.get(before.system)
        rest = prompt.system.tokens if earlier and earlier.digest == prompt.system.digest else 0
    elif digests.system != before.system:
        role, section, old, rest = "system", prompt.system, before.system, prompt.tools.tokens
    else:
        return None
    change = find_change(role, section, texts.get(old))
    return change._replace(reusable=change.reusable + rest)


def _why_unread(survey: Survey, place: Place | None, marks: list[Place]) -> Cause:
    """For a prefix that was sent before exactly as it is now."""
    prompt, rules = survey.prompt, survey.route.rules
    if place is None or not survey.seen[place].expires:
        return Cause.UNMARKED if rules.max_marks else Cause.PROVIDER_MISS
    if survey.seen[place].expires <= survey.now:
        return Cause.EXPIRED
    reached = reaches(prompt, marks, place, rules)
    return Cause.PROVIDER_MISS if reached or rules.lookback == 1 else Cause.UNMARKED


def _first_request(
    survey: Survey, texts: Texts, usage: Usage, marks: list[Place]
) -> tuple[Change, int] | None:
    """With no conversation to go by, compare with what its call site sent before."""
    prompt, rules, read = survey.prompt, survey.route.rules, usage.billable()[0]

    def lost(estimate: int) -> int:
        possible = round(estimate * usage.input / prompt.tokens)
        short = falls_short(read, round(possible * ESTIMATE_MARGIN), rules)
        return possible - read if short else 0

    if survey.seen and (tokens := lost(prompt.tokens_at(place := max(survey.seen)))):
        prefix = survey.seen[place]
        cause = _why_unread(survey, place, marks)
        # Sent lately and marked, yet with no entry: it was being written, or lay in a longer one.
        lately = survey.now - prefix.sent_at <= (prefix.ttl or rules.ttls[0])
        marked = place in marks and usage.written if rules.max_marks else True
        if lately and marked and prefix.expires <= survey.now:
            cause = Cause.COLD
        return Change(cause), tokens
    if before := survey.site.latest:
        change = _head_change(survey, texts, before)
        if change is None and before.messages != survey.digests.messages:
            change = find_change("messages", prompt.history, texts.get(before.messages))
            change = change._replace(reusable=change.reusable + prompt.head_tokens)
            # Conversations that open alike are healthy, unless a lot is at stake.
            history = survey.site.ceiling - prompt.head_tokens
            least = least_piece(goes_on=survey.site.continued, history_tokens=history)
            if change.reusable - prompt.head_tokens < max(
                rules.min_tokens, least / CHARS_PER_TOKEN
            ):
                change = None
        if change and (tokens := lost(change.reusable)):
            return change, tokens
    if read and not (survey.last_turn_end and lost(prompt.tokens_at(survey.last_turn_end))):
        return None
    needs_marks = rules.max_marks and rules.unmarked_read is None
    return Change(Cause.UNMARKED if needs_marks and not usage.written else Cause.COLD), 0
