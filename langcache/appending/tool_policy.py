"""Decides in which turn each of the current tools is offered.

Tools that only accumulate stay where they were first offered. Those that come and go are offered
last, in every request anew.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from langcache.appending.memory import IN_FRONT, Past, Template
from langcache.appending.policy import Reason, Request


class ToolChoice(NamedTuple):
    """What becomes of a list of tools."""

    ages: dict[int, int]
    """How many turns ago each is offered, by its hash, or `IN_FRONT`."""
    go_last: bool = False
    reason: Reason | None = None
    teach: Callable[[Template], Template] = lambda template: template


def in_front(tools: Mapping[int, int], past: Past | None, reason: Reason) -> ToolChoice:
    """Leave the tools as the application listed them, and give the reason if they have changed."""
    changed = past is not None and past.sent.tools.keys() != tools.keys()
    return ToolChoice(dict.fromkeys(tools, IN_FRONT), reason=reason if changed else None)


def choose_tools(tools: Mapping[int, int], request: Request, turn: int) -> ToolChoice:
    """Place the tools, which are given as tokens by hash, for a request with `turn` replies."""
    past, stakes, template = request.known.past, request.stakes, request.known.template
    if past is None or stakes is None:
        may_move = not request.is_repeated if request.is_first else not request.is_bound
        may_move &= template.tools_lead > 0
        return _last(tools, template.steady if may_move else None, None)
    before = past.sent.tools
    changed = before.keys() != tools.keys()
    # A position that other workers cannot know would make each of them write its own history.
    is_known = past.is_carried or not template.has_gaps
    only_grows = before.keys() <= tools.keys() and is_known

    def teach(old: Template) -> Template:
        steady = old.steady
        if past.sent.tools_go_last or not (only_grows or not changed):
            front = {tool for tool in tools if before.get(tool) == IN_FRONT}
            steady = frozenset(front if steady is None else front & steady)
        if steady is None:
            return old
        tokens = sum(size for tool, size in tools.items() if tool not in steady)
        gains = changed and (past.sent.tools_go_last or not only_grows)
        cost = 0 if request.is_bound else tokens
        lead = stakes.lead(old.tools_lead, tokens, changed=gains, cost=cost)
        return replace(old, steady=steady, tools_lead=lead)

    return _placed(tools, request, past, teach(template), turn, only_grows)._replace(teach=teach)


def _placed(
    tools: Mapping[int, int],
    request: Request,
    past: Past,
    template: Template,
    turn: int,
    only_grows: bool,
) -> ToolChoice:
    went_last, changed = past.sent.tools_go_last, past.sent.tools.keys() != tools.keys()
    if only_grows and (request.is_bound or not went_last):
        ages = {tool: _aged(past.sent.tools.get(tool), past.age, turn) for tool in tools}
        return ToolChoice(ages, went_last)
    miss = request.stakes.kept if request.stakes else 0
    pays = template.tools_lead >= -miss if went_last else changed and template.tools_lead > 0
    return _last(tools, template.steady if pays else None, past)


def _aged(age: int | None, turns: int, turn: int) -> int:
    """A tool whose turn has been cut from the history goes in front."""
    if age is None:
        return 0
    return age + turns if age != IN_FRONT and age + turns <= turn else IN_FRONT


def _last(tools: Mapping[int, int], steady: frozenset[int] | None, past: Past | None) -> ToolChoice:
    """Offer all but the steady tools in the latest turn. Providers want one tool in front."""
    if not steady or steady.isdisjoint(tools):
        return in_front(tools, past, Reason.DEARER)
    return ToolChoice({tool: IN_FRONT if tool in steady else 0 for tool in tools}, go_last=True)
