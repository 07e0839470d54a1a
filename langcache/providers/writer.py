"""Writes a plan onto a copy of the request. Only the caller's own content is ever sent."""

from collections import defaultdict
from collections.abc import Mapping

from langcache.planning.order import arrange
from langcache.planning.planner import Plan
from langcache.planning.prompt import WHOLE, Place, Prompt, Role
from langcache.providers.base import Controls, Dialect, Edit, Json, Written
from langcache.providers.chat import Chat

_HELD_OUT_FIELDS = ("stream_options", "prompt_cache_key")


def apply_plan(dialect: Dialect, body: Json, plan: Plan, wanted_ttl: int | None) -> Written:
    """Copy a body with a plan's markers, layout and cache fields."""
    lookup, given = plan.lookup, dialect.split(body)
    prompt, previous = lookup.prompt, lookup.previous
    assert given
    refused = lookup.context.allowed.without
    markers = plan.markers if dialect.takes_marks(refused) else {}
    by_item: dict[tuple[Role, int], dict[int, Edit]] = defaultdict(dict)
    edited = _edits(prompt, markers)
    for role, section, start in prompt.sections():
        for item in () if dialect.passes_markers else section.marked_items:
            by_item[role, item] = {}
        for index, edit in edited.items():
            if start <= index < start + len(section.blocks):
                block = prompt.blocks[index]
                by_item[role, block.item][block.part] = edit
    items = dict(given)
    for (role, item), edits in by_item.items():
        if items[role] is given[role]:
            items[role] = list(given[role])
        items[role][item] = dialect.edit(role, given[role][item], edits)
    if prompt.tools is not lookup.given.tools:
        items["tools"] = arrange(items["tools"], lookup.given.tools.order, prompt.tools.order)
    controls = Controls(
        ttls=list(markers.values()),
        writes_to_end=prompt.end in markers and not lookup.context.unwritten_end,
        wanted_ttl=wanted_ttl,
        cache_key=plan.shard and f"{plan.shard[0].hex()}-{plan.shard[1]}",
        tenant_key=prompt.root.hex() if lookup.context.origin.tenant else None,
        conversation=plan.conversation.hex(),
        ask_why=previous is not None and previous.ask_why,
        previous_id=previous.response_id if previous else None,
        refused=refused,
    )
    return dialect.join(body, items, controls)


def as_held_out(dialect: Dialect, body: Json, plan: Plan) -> Written:
    """Add only the fields that ask for a stream's usage, and that keep tenants apart."""
    context = plan.lookup.context
    controls = Controls(
        ttls=[],
        writes_to_end=True,
        wanted_ttl=None,
        cache_key=None,
        tenant_key=plan.lookup.prompt.root.hex() if context.origin.tenant else None,
        conversation=plan.conversation.hex(),
        ask_why=False,
        previous_id=None,
        refused=context.allowed.without,
    )
    offered = dialect.request_fields(body, controls) if isinstance(dialect, Chat) else {}
    names = [name for name in _HELD_OUT_FIELDS if name in offered and name not in controls.refused]
    return Written(body | {name: offered[name] for name in names} if names else body, names)


def _edits(prompt: Prompt, markers: Mapping[Place, int]) -> dict[int, Edit]:
    edits: dict[int, Edit] = defaultdict(Edit)
    for index, cuts in prompt.cuts.items():
        edits[index].cuts = {cut: markers.get((index, cut)) for cut in cuts}
    for (index, offset), ttl in markers.items():
        if offset == WHOLE:
            edits[index].ttl = ttl
    history = prompt.history
    if prompt.orders != history.orders:
        for index, given, order in zip(history.calls, history.orders, prompt.orders, strict=True):
            if order != given:
                edits[prompt.history_start + index].order = order
    return edits
