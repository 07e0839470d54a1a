"""What a request would have cost with `append_only`, from the decisions that it would have made."""

from collections.abc import Sequence
from typing import Any

from langcache.appending.appender import Appender, Choices
from langcache.appending.memory import IN_FRONT, SENT, Sent
from langcache.appending.policy import FRAME_TOKENS
from langcache.planning.cache_model import usage_of
from langcache.planning.candidates import turn_ends
from langcache.planning.context import Settings
from langcache.planning.planner import Plan
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.planning.rules import DAY
from langcache.planning.tables import Snapshot, Table
from langcache.planning.usage import Usage
from langcache.state.store import Store

CHANGING = Table("changing", bool, capacity=4_000, lifetime=DAY)
"""The call sites whose head has changed within a conversation."""


def would_differ(plan: Plan, shadow: Snapshot) -> bool:
    """Whether the option might have sent this request otherwise."""
    lookup, previous = plan.lookup, plan.lookup.previous
    changed = previous is not None and previous.head != lookup.given.head
    return changed or bool(shadow.get(CHANGING, lookup.site.key))


def appended_usage(
    appender: Appender,
    plan: Plan,
    messages: Sequence[Any],
    settings: Settings,
    real: Snapshot,
    shadow: Store,
) -> Usage | None:
    """Estimate the counts, in the prompt's estimated tokens. `None` if nothing would have moved.

    `shadow` keeps what the option would have remembered.
    """
    lookup = plan.lookup
    choices = appender.choose(messages, shadow, settings, lookup.now)
    sent, ttl = choices.sent, plan.ttl or lookup.route.rules.ttls[0]
    head = repr(_front(sent)).encode() + lookup.route.key
    head_warm = shadow.get(SENT, head) is not None
    changing = [CHANGING.put(lookup.site.key, True)] * would_differ(plan, shadow)
    shadow.commit([*choices.updates, SENT.put(head, sent, ttl), *changing])
    if not choices.moved and all(age == IN_FRONT for age in sent.tools.values()):
        return None
    past, template, turns_warm = choices.request.past, choices.request.template, False
    if past and lookup.now - past.sent.at <= ttl * past.age:
        # Outside mode observe it began at a site's first change, which teaches the option.
        is_late = lookup.context.mode != "observe" and not (template.leads or template.steady)
        turns_warm = is_late or past.age > 1 or _front(past.sent) == _front(sent)
    return _usage(plan, choices, ttl, head_warm=head_warm, turns_warm=turns_warm)


def _front(sent: Sent) -> tuple[int, list[int], list[int]]:
    """What stays in front of the history."""
    unmoved = [each.text for each in sent.spans if not each.moved]
    return sent.fixed, unmoved, sorted(tool for tool, age in sent.tools.items() if age == IN_FRONT)


def _usage(plan: Plan, choices: Choices, ttl: int, *, head_warm: bool, turns_warm: bool) -> Usage:
    sent, moved = choices.sent, choices.moved
    prompt, rules, match = plan.lookup.given, plan.lookup.route.rules, plan.lookup.match
    text = sum(len(choices.text.text(each.lines)) for each in moved) // CHARS_PER_TOKEN
    stays = choices.request.keeps_stamps and all(each.span.is_clock for each in moved)
    ages = list(zip(sent.tools.values(), prompt.tools.sizes(), strict=False))
    later = sum(size for age, size in ages if age != IN_FRONT)
    newest = sum(size for age, size in ages if age == 0 or (age > 0 and sent.tools_go_last))
    size, prompt = prompt.tokens + FRAME_TOKENS * len(moved), prompt.changed(open_turn=not stays)
    read = prompt.head_tokens - text - later if head_warm else 0
    if turns_warm:
        edited = match and match.shared < match.previous.length
        shared = match.shared if match and edited else len(prompt.history.blocks)
        for place in turn_ends(prompt, shared)[:1]:
            read = max(read, prompt.prefixes[place].tokens - text - newest)
    tail = text * (not stays) + newest * sent.tools_go_last
    end = prompt.prefixes[prompt.end].tokens - tail if prompt.end else 0
    read = read - rules.rounding // 2 if read >= rules.min_tokens else 0
    return usage_of(size, max(0, read), [(end, ttl)] * bool(rules.max_marks), rules.min_tokens)
