"""Writes a decision onto a copy of the request. Only the caller's own content is ever sent."""

from collections import defaultdict
from collections.abc import Mapping

from langcache.engine.survey import Survey
from langcache.planning.prompt import WHOLE, Place, Prompt
from langcache.providers.base import Controls, Edit, Written


def write(survey: Survey, marks: Mapping[Place, int], controls: Controls) -> Written:
    dialect, prompt = survey.route.dialect, survey.prompt
    edits, items = _edits(prompt, marks), dict(survey.items)
    for role, section, start in prompt.sections():
        by_item: dict[int, dict[int, Edit]] = defaultdict(dict)
        if not dialect.passes_markers:
            by_item |= {item: {} for item in section.marked_items}
        for index, edit in edits.items():
            if start <= index < start + len(section.blocks):
                by_item[prompt.blocks[index].item][prompt.blocks[index].part] = edit
        if by_item:
            items[role] = edited = list(items[role])
            for item, parts in by_item.items():
                edited[item] = dialect.edit(role, edited[item], parts)
    return dialect.join(survey.reading.body, items, controls)


def _edits(prompt: Prompt, marks: Mapping[Place, int]) -> dict[int, Edit]:
    edits: dict[int, Edit] = defaultdict(Edit)
    for index, cuts in prompt.cuts.items():
        edits[index].cuts = {cut.offset: marks.get((index, cut.offset)) for cut in cuts}
    for (index, offset), ttl in marks.items():
        if offset == WHOLE:
            edits[index].ttl = ttl
    history = prompt.history
    if prompt.orders != history.orders:
        for index, given, order in zip(history.calls, history.orders, prompt.orders, strict=True):
            if order != given:
                edits[prompt.history_start + index].order = order
    return edits
