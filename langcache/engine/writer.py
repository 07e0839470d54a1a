"""Writes a decision onto a copy of the request. Only the caller's own content is ever sent."""

from collections import defaultdict
from collections.abc import Mapping

from langcache.engine.survey import Survey
from langcache.planning.prompt import WHOLE, Place, Prompt, Role
from langcache.providers.base import Controls, Edit, Written


def write(survey: Survey, marks: Mapping[Place, int], controls: Controls) -> Written:
    dialect, prompt = survey.route.dialect, survey.prompt
    given, items = survey.shape.items, dict(survey.shape.items)
    by_item: dict[tuple[Role, int], dict[int, Edit]] = defaultdict(dict)
    for index, edit in _edits(prompt, marks).items():
        block = prompt.blocks[index]
        by_item[prompt.role(index), block.item][block.part] = edit
    for role, section, _ in () if dialect.passes_markers else prompt.sections():
        for item in section.marked_items:
            by_item.setdefault((role, item), {})
    for (role, item), edits in by_item.items():
        if items[role] is given[role]:
            items[role] = list(given[role])
        items[role][item] = dialect.edit(role, given[role][item], edits)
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
