"""Decides in which turn each of the current tools is offered.

Tools that only accumulate stay where they were first offered. Those that come and go are offered
last, in every request anew.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from langcache.appending.memory import IN_FRONT, Template
from langcache.appending.policy import Reason, Request


class ToolChoice(NamedTuple):
    """What becomes of a list of tools."""

    ages: dict[int, int]
    """How many turns ago each is offered, by its hash. Any others stay in front."""
    go_last: bool = False
    reason: Reason | None = None
    """Why all stay in front, in case they have changed."""
    teach: Callable[[Template], Template] = lambda template: template


def choose_tools(tools: Mapping[int, int], request: Request, turn: int) -> ToolChoice:
    """Place the tools, which are given as tokens by hash, for a request with `turn` replies."""
    past, template = request.past, request.template
    if past is None:
        pays = template.tools_lead > 0 and not (request.is_repeated or request.is_bound)
        return _last(tools, template.steady if pays else None)
    before, went_last = past.sent.tools, past.sent.tools_go_last
    changed = before.keys() != tools.keys()
    # A position that other workers cannot know would make each of them write its own history.
    only_grows = before.keys() <= tools.keys() and (past.is_carried or not template.has_gaps)
    come_and_go = went_last or (changed and not only_grows)

    def teach(old: Template) -> Template:
        steady = old.steady
        if come_and_go:
            front = frozenset(tool for tool in tools if before.get(tool) == IN_FRONT)
            steady = front if steady is None else front & steady
        if steady is None:
            return old
        tokens = sum(size for tool, size in tools.items() if tool not in steady)
        cost = 0 if request.is_bound else tokens
        lead = past.billed(old.tools_lead, tokens, changed=changed and come_and_go, cost=cost)
        return replace(old, steady=steady, tools_lead=lead)

    if only_grows and (request.is_bound or not went_last):
        ages = {tool: age + past.age for tool, age in before.items() if age != IN_FRONT}
        ages |= dict.fromkeys(tools.keys() - before.keys(), 0)
        # A tool whose turn has been cut from the history goes in front.
        ages = {tool: age for tool, age in ages.items() if age <= turn}
        return ToolChoice(ages, went_last, None, teach)
    taught = teach(template)
    pays = past.pays(taught.tools_lead, was_moved=went_last, changed=changed)
    return _last(tools, taught.steady if pays else None)._replace(teach=teach)


def _last(tools: Mapping[int, int], steady: frozenset[int] | None) -> ToolChoice:
    """Offer all but the steady tools in the latest turn. Providers want one tool in front."""
    if not steady or steady.isdisjoint(tools):
        return ToolChoice({}, reason=Reason.DEARER)
    return ToolChoice(dict.fromkeys(tools.keys() - steady, 0), go_last=True)
