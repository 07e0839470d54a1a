"""Remembers what the provider did with a request: what is now warm, and what that teaches."""

from typing import TYPE_CHECKING

from langcache.engine import inquest
from langcache.engine.plan import Plan
from langcache.engine.survey import Survey
from langcache.ledger.records import Call
from langcache.planning import reuse
from langcache.planning.diagnosis import TIMESTAMP
from langcache.planning.misses import Cause
from langcache.planning.usage import Usage
from langcache.providers.base import Reply
from langcache.state.records import Conversation, Entry, Prefix, Site

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

ESTIMATE_SLACK = 1.05


def conclude(
    engine: "Engine", plan: Plan, call: Call, reply: Reply, usage: Usage | None
) -> Entry | None:
    """Returns the longest entry that the request left."""
    survey, quote = plan.survey, plan.quote
    counted = usage if usage and usage.input > 0 and not usage.several_passes else None
    tokens = counted.input if counted else max(1, survey.tokens)
    if tokens >= survey.route.rules.min_tokens:
        survey.route.scale = tokens / survey.prompt.tokens
    if counted and (plan.decision.is_turn or survey.previous):
        inquest.diagnose(engine, plan, call, counted, reply.miss_reason)
    previous, decision = survey.previous, plan.decision
    if survey.outcome and previous and counted and (counted.read or 0) >= previous.input_tokens:
        # The provider did not mind a change that we took for a break, and it has the last word.
        survey.outcome, decision.outcomes = None, previous.outcomes
    with engine.store.lock:
        entry = note_entries(engine, plan, call.at, counted)
        if plan.decision.is_turn and not call.error:
            site = engine.memory.sites.get(survey.site_key) or survey.site
            plan.conversation = _conversation(plan, site, call, reply, tokens, entry)
            _remember(engine, survey, plan.conversation)
            _teach(site, survey, ours=plan.intent.compacted)
            site.stamped = call.miss is not None and call.miss.looks_like == TIMESTAMP
            engine.memory.sites.put(survey.site_key, site, site.lifetime)
        elif plan.intent.kind == "summary" and survey.previous:
            survey.site.overflows = 0  # the last write before a compaction is read after all
    held = entry.prefix if entry else None
    plan.intent.after = quote._replace(
        tokens=tokens,
        warm_tokens=held.tokens if held else 0,
        warm_until=held.expires if held else None,
        ttl=held.ttl if held else quote.ttl,
    )
    return entry


def forget(engine: "Engine", plan: Plan) -> None:
    """The provider did not take the request, so a retry is no sign that its prefix recurs."""
    table = engine.memory.prefixes
    for key in plan.decision.noted:
        if (prefix := table.get(key)) and not prefix.expires:
            table.drop(key)


def note_entries(engine: "Engine", plan: Plan, sent_at: float, usage: Usage | None) -> Entry | None:
    """Take the store's lock first. Without `usage`, go by the plan."""
    survey, rules, warm = plan.survey, plan.survey.route.rules, plan.survey.warm
    scale = usage.input / survey.prompt.tokens if usage else survey.scale
    read, written = usage.billable() if usage else (plan.read_tokens, 0)
    is_exact = usage is not None and usage.written is not None and rules.max_marks > 0
    marks, longest_ttl = plan.marks, None
    if warm and read:
        ttl = survey.seen[warm].ttl
        # No provider says that a read renews the entries inside the one read, nor Claude that a
        # write outlives the entry that it builds on.
        later = {p: t for p, t in marks.items() if p > warm or not rules.max_marks}
        marks = later | {warm: ttl}
        longest_ttl = ttl if rules.lookback > 1 else None
    entry, places = None, sorted(marks)
    for place in places:
        tokens = round(survey.prompt.tokens_at(place) * scale)
        if tokens < rules.min_tokens or (is_exact and tokens > (read + written) * ESTIMATE_SLACK):
            continue
        if is_exact and place == places[-1]:
            tokens = read + written
        ttl = min(marks[place], longest_ttl or marks[place])
        prefix = Prefix(survey.now, tokens, sent_at + ttl, ttl, False, survey.sender(place))
        entry = Entry(survey.key(place), prefix, place)
        engine.memory.prefixes.put(entry.key, entry.prefix, entry.prefix.lifetime)
    return entry


def _conversation(
    plan: Plan, site: Site, call: Call, reply: Reply, tokens: int, entry: Entry | None
) -> Conversation:
    survey, decision = plan.survey, plan.decision
    previous, prompt = survey.previous, survey.prompt
    assert decision.rhythm
    entries = previous.entries if previous else {}
    miss = call.miss
    unexplained = miss is not None and miss.cause == Cause.PROVIDER_MISS and not miss.looks_like
    return Conversation(
        id=decision.id,
        site=survey.site_key,
        route=survey.route.key,
        turn=prompt.turn,
        examples=min(decision.examples, prompt.turn),
        fresh=previous is None,
        digests=survey.digests,
        settings=survey.reading.settings,
        length=len(prompt.history.blocks),
        landmarks=survey.reading.lineage.landmarks(),
        estimate=prompt.tokens,
        input_tokens=tokens,
        form=survey.shape.form(),
        outcomes=decision.outcomes,
        rhythm=site.pauses.pause(decision.rhythm, call.at + call.duration_s, tool=reply.tool),
        entries=entries | {survey.route.key: entry} if entry else entries,
        compacted=survey.compacted or (previous is not None and previous.compacted),
        rewritten=previous is not None and survey.kept_blocks < previous.length - 1,
        lane=decision.lane,
        ask_why=unexplained or (previous is not None and previous.ask_why),
        response_id=reply.id,
        keys=survey.reading.lineage.keys(),
    )


def _remember(engine: "Engine", survey: Survey, conversation: Conversation) -> None:
    """The request before this one stays, for a branch to find; the one before that goes."""
    table, previous = engine.memory.conversations, survey.previous
    if previous:
        conversation.earlier_keys = [key for key in previous.keys if key not in conversation.keys]
        for key in previous.earlier_keys:
            if (held := table.get(key)) and held.id == previous.id:
                table.drop(key)
        if not previous.fresh and previous.digests.messages != survey.digests.messages:
            engine.texts.drop(previous.digests.messages)
    weight = 1 + len(conversation.form.argument_orders) // 100
    for key in conversation.keys:
        table.put(key, conversation, weight=weight)


def _teach(site: Site, survey: Survey, *, ours: bool) -> None:
    """`ours` says that langcache itself compacted, which needs no predicting."""
    site.calls += 1
    site.latest = survey.digests
    if survey.outcome is not None and not site.motley:
        site.outcomes = reuse.learn(site.outcomes, survey.outcome, reuse.SITE_RATE)
    if survey.previous and survey.previous.estimate > site.ceiling and not ours:
        if survey.compacted:
            site.overflows += 1
        else:
            site.ceiling, site.overflows = survey.previous.estimate, 0
