"""Decides which spans of a system prompt go last, and in which turn their block stands."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec.structs import replace

from langcache.appending.memory import Sent, SentSpan, Template
from langcache.appending.spans import Found, Span, SystemText
from langcache.appending.units import learn
from langcache.planning.prompt import CHARS_PER_TOKEN

MAX_KNOWN = 16
"""Spans for each call site. Each costs a search of every prompt."""
FADING = 1 - 1 / 32
"""For each request. A span's bill thus follows about its last 32, or two or three conversations."""
FRAME_TOKENS = 50
"""About what a pointer and the words around a block come to."""


class Reason(StrEnum):
    """Why a change was sent where the application wrote it, and cost a miss."""

    UNKNOWN = "the earlier prompt is not known here"
    HAND_OFF = "another agent took over"
    DEARER = "moving the change would have cost more"
    TOO_SHORT = "the prompt was too short to be cached, or the cache was cold"
    NO_FORM = "this route has no form for the change"
    IMITATED = "other text holds the block's tag"
    REFUSED = "the provider refused the request"


class Past(NamedTuple):
    """A conversation's latest known request, and what is at stake, in tokens of plain input."""

    sent: Sent
    age: int
    is_carried: bool
    """A reply brought it, as opposed to the store."""
    kept: int
    """The tokens that a change in front would lose. 0 if no cache holds them anyway."""
    discount: float
    """The share of the input price that a read saves."""

    def billed(self, lead: float, tokens: int, *, changed: bool, cost: int) -> float:
        """Add this request to what it would have saved to move a part of `tokens`.

        Unchanged, it costs `cost` tokens that are sent in full where they could have been read. Of
        several turns that were not seen, only one is taken to have changed it.
        """
        if not self.kept:
            return lead * FADING
        gain = max(0, self.kept - tokens) * self.discount if changed else 0.0
        loss = (self.age - changed) * cost * self.discount
        return lead * FADING + gain - loss - FRAME_TOKENS

    def pays(self, lead: float, *, was_moved: bool, changed: bool) -> bool:
        """Whether to move a part. To begin or to stop costs a miss, unless a change does anyway."""
        if was_moved:
            return lead >= -self.kept * self.discount or not self.kept
        return changed and lead > 0


class Request(NamedTuple):
    """What the decisions need to know of a request, its conversation and its call site."""

    template: Template
    past: Past | None
    is_bound: bool
    """Its history holds thinking that any change to the past would lose."""
    keeps_stamps: bool
    """Clock readings come back in replies, so they stay in their turns and out of the block."""
    is_repeated: bool
    """Another conversation has just begun with this very head, which can be read in place."""
    turn_tokens: int
    """The user's latest words, which cannot be cached behind a block."""


class TextChoice(NamedTuple):
    """What becomes of a system prompt."""

    found: list[Found]
    moved: list[Found]
    reason: Reason | None = None
    teach: Callable[[Template], Template] = lambda template: template


def choose_spans(
    text: SystemText, request: Request, earlier_text: Callable[[], SystemText | None]
) -> TextChoice:
    """Choose the spans to move. `earlier_text` finds one that this conversation has sent."""
    if (past := request.past) is None:
        return _from_site(text, request)
    before = {each.span: each for each in past.sent.spans}
    found, reason = text.find(before), None
    if is_new := text.fixed_hash(found) != past.sent.fixed:
        known = text.find([*before, *dict(request.template.leads)])
        found, reason = _relearned(text, known, earlier_text())
    unchanged = {(each.span, each.text) for each in past.sent.spans}
    changes = {each for each in found if (each.span, text.hash_of(each)) not in unchanged}
    dropped = before.keys() - {each.span for each in found} if reason is None else set()
    changed = is_new or bool(changes)

    def teach(old: Template) -> Template:
        """Bill each span. A new one starts with what it would have lost on the quiet requests."""
        leads = {span: lead for span, lead in old.leads if span not in dropped}
        for each in found:
            tokens = len(text.text(each.lines)) // CHARS_PER_TOKEN
            cost = 0 if each.span.is_clock or request.is_bound else tokens + request.turn_tokens
            lead = leads.pop(each.span, -old.quiet * cost * past.discount)
            lead = past.billed(lead, tokens, changed=each in changes, cost=cost)
            leads = {each.span: lead, **leads}
        quiet = old.quiet * FADING + (not changed)
        return replace(old, leads=tuple(leads.items())[:MAX_KNOWN], quiet=quiet)

    def moves(span: Span) -> bool:
        was_moved = span in before and before[span].moved
        if request.is_bound and (span.is_clock or not changed):  # for the thinking's sake
            return was_moved or changed
        return past.pays(leads.get(span, 0.0), was_moved=was_moved, changed=changed)

    leads = dict(teach(request.template).leads)
    moved = [each for each in found if moves(each.span)]
    if not (reason or changes.issubset(moved)):
        reason = Reason.DEARER if past.kept else Reason.TOO_SHORT
    return TextChoice(found, moved, reason, teach)


def block_age(spans: Sequence[SentSpan], request: Request) -> int:
    """An unchanged block stays in its turn if moving it would lose the thinking after it."""
    if not (request.is_bound and (past := request.past)):
        return 0
    now, before = (_block(each, request.keeps_stamps) for each in (spans, past.sent.spans))
    return past.sent.block_age + past.age if now == before else 0


def _block(spans: Sequence[SentSpan], stamps: bool) -> list[tuple[int, int]]:
    moved = enumerate(each for each in spans if each.moved)
    return [(number, each.text) for number, each in moved if not (stamps and each.span.is_clock)]


def _from_site(text: SystemText, request: Request) -> TextChoice:
    """With nothing known of the conversation, move what has paid at its call site."""
    leads = dict(request.template.leads)
    found = text.find(leads)
    if request.is_bound:  # to the prompt as written, for all that is known here
        return TextChoice(found, [])
    movable = (each for each in found if each.span.is_clock or not request.is_repeated)
    return TextChoice(found, [each for each in movable if leads[each.span] > 0])


def _relearned(
    text: SystemText, known: list[Found], old: SystemText | None
) -> tuple[list[Found], Reason | None]:
    """The spans of a prompt that has changed outside those which its conversation knew."""
    if old is None:
        return known, None if known else Reason.UNKNOWN
    learned = learn(old, text, known)
    return ([], Reason.HAND_OFF) if learned is None else (learned, None)
