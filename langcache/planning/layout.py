"""Chooses the layout in which a prompt is sent: where its texts are divided, and its orders.

A layout is part of what the provider has cached, and of what signed thinking is bound to. A healthy
conversation must go on without langcache, so it is sent as the application wrote it. Only two kinds
of request are laid out by choice: one that stands alone, and one in which the application has
changed what it sent before.
"""

from bisect import bisect_left
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.candidates import turn_ends
from langcache.planning.context import CallContext, Settings
from langcache.planning.division import divide, keys_for_text, known_cuts
from langcache.planning.matching import Match
from langcache.planning.order import arrange
from langcache.planning.prompt import Cuts, Prompt, Section
from langcache.planning.records import CUTS, ENTRIES, ConversationRecord, RouteState
from langcache.planning.rules import Rules
from langcache.planning.sites import CallSite
from langcache.planning.tables import Key, Snapshot, Update

TEXTS_CONSIDERED = 4
"""In the system prompt, and again in the first turn. A request has no markers for more."""
HABIT = 3
"""So many changed heads in a row show that a site changes its head on every request."""


class Thinking(Enum):
    """What becomes of the signed thinking in the reply to a request whose layout we chose."""

    RETURNED = auto()
    WITHHELD = auto()
    DOOMED = auto()
    """It is returned, since the provider refuses this conversation as written in any case."""


class Layout(NamedTuple):
    """A prompt as it is to be sent."""

    prompt: Prompt
    thinking: Thinking = Thinking.RETURNED
    updates: tuple[Update, ...] = ()
    reuses_cuts: bool = False
    """An earlier call was divided in the same places."""


class Situation(NamedTuple):
    """What the choice of a layout depends on."""

    given: Prompt
    context: CallContext
    rules: Rules
    settings: Settings
    match: Match | None
    site: CallSite
    route: RouteState
    snapshot: Snapshot
    now: float


class _Choice(NamedTuple):
    """A layout, and the first block that the application has just changed, if it has."""

    cuts: Cuts
    tool_order: list[int]
    argument_orders: list[bytes]
    changed_at: int | None
    updates: list[Update]


def layout_keys(prompt: Prompt) -> list[Key]:
    """List the records that `lay_out` may read."""
    texts = _system_texts(prompt) + _opening_texts(prompt)
    return [key for at in texts for key in ((CUTS, _name(prompt, at)), *keys_for_text(prompt, at))]


def likely_cuts(prompt: Prompt, snapshot: Snapshot) -> Cuts:
    """Find where texts like this prompt's have been divided before."""
    texts = _system_texts(prompt) + _opening_texts(prompt)
    return {index: cuts for index in texts if (cuts := known_cuts(prompt, index, snapshot))}


def lay_out(at: Situation) -> Layout:
    """Choose a request's layout, and say what that means for the thinking in its reply."""
    given, match = at.given, at.match
    if at.context.mode != "optimize" or not at.context.allowed.layout:
        return Layout(given)
    if not given.turn:
        return _first_turn(at)
    if match and _is_untouched(given, match):
        return Layout(given)
    choice = _later_turn(at, match) if match and match.continues else _joined(at)
    prompt = _arranged(given, choice)
    thinking = Thinking.RETURNED if prompt is given else _thinking(at, choice.changed_at)
    if thinking is None:
        return Layout(given, updates=tuple(choice.updates))
    return Layout(prompt, thinking, tuple(choice.updates))


def _is_untouched(given: Prompt, match: Match) -> bool:
    """Whether the request only adds to one that was sent as written, as most do."""
    previous, sent = match.previous, match.previous.argument_orders
    same_orders = previous.tool_order == given.tools.order and sent == given.orders[: len(sent)]
    return match.continues and previous.head == given.head and same_orders and not previous.cuts


def _first_turn(at: Situation) -> Layout:
    """Divide the long texts of a call that stands alone."""
    given = at.given
    if given.tools.blocks or at.site.variant.continues or not _may_divide(at):
        return Layout(given)
    if (thinking := _withheld(given)) is None:
        return Layout(given)
    cuts, updates = _divided(at, _system_texts(given) + _opening_texts(given))
    if not cuts:
        return Layout(given, updates=tuple(updates))
    reuses = all(known_cuts(given, index, at.snapshot) == cuts[index] for index in cuts)
    return Layout(given.changed(cuts=cuts), thinking, tuple(updates), reuses)


def _later_turn(at: Situation, match: Match) -> _Choice:
    """Keep the conversation's earlier layout, and choose one for what the application changed."""
    given, previous = at.given, match.previous
    direct = match.is_direct
    # Other workers send it as written, which costs nothing more only if it always changes.
    is_alone = direct and at.route.others_until <= at.now
    chooses = is_alone or at.site.variant.changed_heads >= HABIT
    choice = _Choice({}, given.tools.order, given.orders, None, [])
    same_tools = previous.tool_set == given.tools.set_name
    if previous.head == given.head:
        # Other workers divide a conversation that began alone as this one did: see `_joined`.
        if previous.cuts and (_is_warm(previous, at.now) if direct else not given.tools.blocks):
            choice = choice._replace(cuts=_still_sent(given, match))
    elif same_tools and match.shared and _may_divide(at) and not _is_cached_as_written(at):
        cuts, updates = _divided(at, _system_texts(given), previous)
        choice = choice._replace(cuts=cuts if chooses else {}, changed_at=0, updates=updates)
    if chooses and at.settings.reorder and same_tools:
        choice = _reordered(given, match, choice)
    return choice


def _joined(at: Situation) -> _Choice:
    """While calls here are being divided, another worker has most likely divided this one."""
    given, cuts = at.given, {}
    is_dividing = at.now - at.site.variant.divided_at <= at.rules.ttls[0]
    if is_dividing and _may_divide(at) and not given.tools.blocks:
        cuts = likely_cuts(given, at.snapshot)
    return _Choice(_long_enough(at, cuts), given.tools.order, given.orders, None, [])


def _reordered(given: Prompt, match: Match, choice: _Choice) -> _Choice:
    """Send tools, and the arguments of past calls, in the order in which they were last sent."""
    previous, calls = match.previous, given.history.calls
    changes = [] if choice.changed_at is None else [choice.changed_at]
    if previous.given_tool_order != given.tools.order:
        changes.append(0)
    sent = previous.argument_orders[: bisect_left(calls, match.shared)]
    orders = given.orders
    if sent != orders[: len(sent)]:
        pairs = zip(calls, sent, orders, strict=False)
        changes.append(next(index for index, was, now in pairs if was != now))
        orders = sent + orders[len(sent) :]
    return choice._replace(
        tool_order=previous.tool_order,
        argument_orders=orders,
        changed_at=min(changes, default=None),
    )


def _thinking(at: Situation, changed_at: int | None) -> Thinking | None:
    """What to do with the reply's thinking. `None` if only the prompt as written is safe.

    Thinking that is bound to our layout would be refused without langcache. So it may reach the
    application only where its own changes would have that effect too.
    """
    given, match = at.given, at.match
    if not given.thinks:
        return Thinking.RETURNED
    if "thinking" in given.history.first:
        return Thinking.DOOMED if match and _is_doomed(at, match, changed_at) else None
    if not at.route.thinks:
        return _withheld(given)
    # After a change, the history's lack of thinking proves nothing: the application may drop it
    # only when it edits its prompt, and keep this reply's.
    return _withheld(given) if changed_at is None and not given.tools.blocks else None


def _withheld(given: Prompt) -> Thinking | None:
    """A caller who has set `thinking` wants to see it, so it cannot be withheld."""
    if not given.thinks:
        return Thinking.RETURNED
    return None if given.sets_thinking else Thinking.WITHHELD


def _is_doomed(at: Situation, match: Match, changed_at: int | None) -> bool:
    """Whether the history holds thinking that was signed before the application's change."""
    if match.previous.doomed:
        return True
    if changed_at is None:
        return False
    # Conversations may open alike, so the reply after the shared blocks could be another's.
    previous, reply = match.previous, at.context.latest_reply
    is_its_own = match.by_thread or bool(reply and reply.id and reply.id == previous.response_id)
    end = match.shared + (is_its_own and match.shared == previous.length)
    return any(block.kind == "thinking" for block in at.given.history.blocks[changed_at:end])


def _may_divide(at: Situation) -> bool:
    """What `append_only` has left in front does not vary."""
    return at.rules.divides and at.settings.divide and at.context.original_prompt is None


def _divided(
    at: Situation, texts: list[int], previous: ConversationRecord | None = None
) -> tuple[Cuts, list[Update]]:
    """Divide each text as it was last time, or else where it departs from similar ones."""
    given, cuts, updates = at.given, {}, list[Update]()
    for index in texts:
        offsets = None if previous else at.snapshot.get(CUTS, _name(given, index))
        if offsets is None:
            offsets, learned = divide(given, index, at.snapshot, at.settings.shared_store, previous)
            updates += learned
        cuts[index] = offsets
    cuts = _long_enough(at, cuts)
    if previous is None:
        updates += [CUTS.put(_name(given, index), cuts.get(index, ())) for index in texts]
    return cuts, updates


def _long_enough(at: Situation, cuts: Cuts) -> Cuts:
    """Without the divisions whose stable start is too short to be cached."""
    return {
        index: offsets
        for index, offsets in cuts.items()
        if offsets and at.given.prefixes[(index, offsets[-1])].tokens >= at.rules.min_tokens
    }


def _still_sent(given: Prompt, match: Match) -> Cuts:
    end = given.history_start + match.shared
    return {index: offsets for index, offsets in match.previous.cuts.items() if index < end}


def _is_cached_as_written(at: Situation) -> bool:
    """Whether the conversation has come back to a head under which an earlier turn is warm."""
    for place in turn_ends(at.given, len(at.given.history.blocks)):
        prefix = at.given.prefixes[place]
        if entry := at.snapshot.get(ENTRIES, prefix.key):
            return entry.layout == prefix.layout and entry.expires > at.now
    return False


def _is_warm(previous: ConversationRecord, now: float) -> bool:
    entry = previous.entries.get(previous.route)
    return entry is not None and entry.entry.expires > now


def _name(prompt: Prompt, index: int) -> bytes:
    return prompt.digest(prompt.blocks[index].digest)


def _system_texts(prompt: Prompt) -> list[int]:
    return _long_texts(prompt.system, prompt.system_start)


def _opening_texts(prompt: Prompt) -> list[int]:
    """The long texts before the first reply. A request with tools never has them divided."""
    return [] if prompt.tools.blocks else _long_texts(prompt.history, prompt.history_start)


def _long_texts(section: Section, start: int) -> list[int]:
    end = section.replies[0] if section.replies else len(section.blocks)
    texts = section.texts[:TEXTS_CONSIDERED]
    return [start + index for index in texts if index < end and section.blocks[index].divisible]


def _arranged(given: Prompt, choice: _Choice) -> Prompt:
    """The prompt in this layout, or `given` itself if that is the same."""
    tools, order = given.tools, choice.tool_order
    if order != tools.order:
        tools = _in_order(given, order)
    elif not choice.cuts and choice.argument_orders == given.orders:
        return given
    return given.changed(tools=tools, orders=choice.argument_orders, cuts=choice.cuts)


def _in_order(given: Prompt, order: list[int]) -> Section:
    tools = given.tools
    digest, tokens, blocks = given.root, 0, []
    for index in arrange(range(len(order)), tools.order, order):
        block = tools.blocks[index]
        digest = given.digest(digest + block.own.to_bytes(8))
        tokens += block.tokens - tools.tokens_before(index)
        blocks.append(replace(block, digest=digest, tokens=tokens))
    # A marker that ends a list of tools belongs at its end, in any order.
    markers = {len(blocks) - 1: max(tools.markers.values())} if tools.markers else {}
    return replace(tools, blocks=blocks, digest=digest, order=order, markers=markers)
