"""Decides which spans of a system prompt go last, and in which turn their block stands."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec.structs import replace

from langcache.appending import clocks
from langcache.appending.costs import Stakes
from langcache.appending.memory import FADING, Past, Remembered, SentSpan, Template
from langcache.appending.spans import Found, Span, SystemText
from langcache.appending.units import learn
from langcache.planning.prompt import CHARS_PER_TOKEN

MAX_KNOWN = 16
"""Spans for each call site. Each costs a search of every prompt."""


class Reason(StrEnum):
    """Why a change was sent where the application wrote it, and cost a miss."""

    UNKNOWN = "the earlier prompt is not known here"
    HAND_OFF = "another agent took over"
    DEARER = "moving the change would have cost more"
    TOO_SHORT = "the prompt was too short to be cached, or the cache was cold"
    NO_FORM = "this route has no form for the change"
    IMITATED = "other text holds the block's tag"
    REFUSED = "the provider refused the request"


class Request(NamedTuple):
    """What the decisions need to know of a request."""

    known: Remembered
    stakes: Stakes | None
    """`None` if nothing is known of the request before."""
    is_first: bool
    is_bound: bool
    """Its history holds thinking that any change to the past would lose."""
    keeps_stamps: bool
    """Clock readings stay in their turns, and so are no part of the block."""
    is_repeated: bool
    """Another conversation has just begun with this very head, which can be read in place."""
    turn_tokens: int
    """The user's latest words, which cannot be cached behind a block."""


class TextChoice(NamedTuple):
    """What becomes of a system prompt."""

    spans: list[tuple[Found, SentSpan]]
    fixed: int
    block_age: int
    reason: Reason | None
    teach: Callable[[Template], Template]

    @property
    def moved(self) -> list[Found]:
        return [found for found, sent in self.spans if sent.moved]


def choose_spans(
    text: SystemText, request: Request, earlier_text: Callable[[], SystemText | None]
) -> TextChoice:
    """Choose the spans to move. `earlier_text` finds one that this conversation has sent."""
    past, stakes, template = request.known.past, request.stakes, request.known.template
    if past is None or stakes is None:
        return _from_site(text, request)
    before = {each.span: each for each in past.sent.spans}
    found, reason = text.find(before), None
    if is_new := text.fixed_hash(found) != past.sent.fixed:
        found, reason = _relearned(text, text.find([*before, *dict(template.leads)]), earlier_text)
    spans = [_described(text, each, before.get(each.span)) for each in found]
    changes = [_has_changed(sent, before, is_new=is_new) for _, sent in spans]
    sizes = [len(text.text(each.lines)) // CHARS_PER_TOKEN for each in found]
    billed = list(zip((sent.span for _, sent in spans), sizes, changes, strict=True))
    dropped = before.keys() - {span for span, _, _ in billed} if reason is None else set()
    changed = is_new or any(changes)

    def teach(old: Template) -> Template:
        return _taught(old, request, stakes, billed, dropped, changed=changed)

    leads, moved = dict(teach(template).leads), {span for span in before if before[span].moved}
    for index, (each, sent) in enumerate(spans):
        moves = _moves(sent.span, leads, request, stakes, found[index].span in moved, changed)
        spans[index] = each, sent._replace(moved=moves)
        if changes[index] and not moves:
            reason = reason or (Reason.DEARER if stakes.kept else Reason.TOO_SHORT)
    age = _block_age([sent for _, sent in spans], past, request)
    return TextChoice(spans, text.fixed_hash(found), age, reason, teach)


def _from_site(text: SystemText, request: Request) -> TextChoice:
    """With nothing known of the conversation, move what has paid at its call site."""
    leads = dict(request.known.template.leads)
    found = text.find(leads)
    # Thinking was bound to the prompt as written, for all that is known here.
    may_move = request.is_first or not request.is_bound
    spans = []
    for each in found:
        sent = _described(text, each, None)[1]
        pays = leads[each.span] > 0 and (each.span.is_clock or not request.is_repeated)
        spans.append((each, sent._replace(moved=may_move and pays)))
    return TextChoice(spans, text.fixed_hash(found), 0, None, lambda template: template)


def _relearned(
    text: SystemText, found: list[Found], earlier_text: Callable[[], SystemText | None]
) -> tuple[list[Found], Reason | None]:
    """The spans of a prompt that has changed outside those which its conversation knew."""
    if (old := earlier_text()) is None:
        return found, None if found else Reason.UNKNOWN
    learned = learn(old, text, found)
    return ([], Reason.HAND_OFF) if learned is None else (learned, None)


def _described(text: SystemText, found: Found, before: SentSpan | None) -> tuple[Found, SentSpan]:
    whole, span = text.text(found.lines), found.span
    words = own = text.hash(whole)
    if span.is_clock:
        words = text.hash(clocks.masked(whole))
        if before and before.words != words:  # old readings must not appear beside new words
            span, words = replace(span, is_clock=False), own
    return Found(found.lines, span), SentSpan(span, own, words, False)


def _has_changed(sent: SentSpan, before: dict[Span, SentSpan], *, is_new: bool) -> bool:
    old = before.get(sent.span)
    return old.text != sent.text if old else is_new or not sent.span.is_clock


def _moves(
    span: Span,
    leads: dict[Span, float],
    request: Request,
    stakes: Stakes,
    was_moved: bool,
    changed: bool,
) -> bool:
    """A span begins to move only when the prompt has changed, since that costs a miss anyway."""
    lead = leads.get(span, 0.0)
    if request.is_bound and (span.is_clock or not changed):  # for the thinking's sake
        return was_moved or changed
    if was_moved:
        return lead >= -stakes.kept * stakes.discount or not stakes.kept
    return changed and lead > 0


def _taught(
    template: Template,
    request: Request,
    stakes: Stakes,
    billed: list[tuple[Span, int, bool]],
    dropped: set[Span],
    *,
    changed: bool,
) -> Template:
    """Bill each span. A new one starts with what it would have lost on the quiet requests."""
    leads = {span: lead for span, lead in template.leads if span not in dropped}
    for span, tokens, has_changed in billed:
        stays = span.is_clock or request.is_bound
        cost = 0 if stays else tokens + request.turn_tokens
        lead = leads.pop(span, -template.quiet * cost * stakes.discount)
        leads = {span: stakes.lead(lead, tokens, changed=has_changed, cost=cost), **leads}
    quiet = template.quiet * FADING + (not changed)
    return replace(template, leads=tuple(leads.items())[:MAX_KNOWN], quiet=quiet)


def _block_age(spans: Sequence[SentSpan], past: Past, request: Request) -> int:
    """An unchanged block stays in its turn if moving it would lose the thinking after it."""
    now, before = (_block(each, request.keeps_stamps) for each in (spans, past.sent.spans))
    return past.sent.block_age + past.age if request.is_bound and now == before else 0


def _block(spans: Sequence[SentSpan], stamps: bool) -> list[tuple[int, int]]:
    moved = enumerate(each for each in spans if each.moved)
    return [(number, each.text) for number, each in moved if not (stamps and each.span.is_clock)]
