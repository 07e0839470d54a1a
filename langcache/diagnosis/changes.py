"""Finds where a section of a prompt departs from an earlier one, and what that looks like."""

import re
from typing import NamedTuple

from langcache.diagnosis.misses import Cause, Likeness
from langcache.diagnosis.repeats import LEAST_RUN, overlap
from langcache.planning.division import common_prefix
from langcache.planning.prompt import Block, Role, Section

NEARBY = 40
"""Characters: the length of a UUID with a short prefix."""
NOTE_TOKENS = 200
"""A reminder is a few sentences long. A retrieved passage is longer."""
EXCERPT_CHARS = 60
_PATTERNS = {
    Likeness.ID: re.compile(
        r"\b(?=[\w-]{0,64}\d)(?=[\w-]{0,64}[a-f])(?:[a-z]+_)?[0-9a-f-]{12,}\b", re.I
    ),
    Likeness.TIMESTAMP: re.compile(
        r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+)?|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?|\d\d?/\d\d?/\d{2,4}"
        r"|\b1\d{9}(?:\d{3}|\.\d+)?\b"
    ),
    Likeness.NUMBER: re.compile(r"\d+"),
}
_CAUSES: dict[Role, Cause] = {
    "tools": Cause.TOOLS_CHANGED,
    "system": Cause.SYSTEM_CHANGED,
    "messages": Cause.HISTORY_CHANGED,
}


class Change(NamedTuple):
    """The cause of a miss, and where in the prompt it lies."""

    cause: Cause
    place: str | None = None
    offset: int | None = None
    looks_like: Likeness | None = None
    excerpt: str | None = None
    """The text on either side of the change, before and now. It must stay out of every record."""


def find_change(role: Role, now: Section, before: Section | None) -> Change:
    """Find where `now` first departs from `before`, which may no longer be in memory."""
    cause = _CAUSES[role]
    if before is None:
        return Change(cause, role)
    index = now.shared_with(before)
    new, old = (next(iter(each.blocks[index:]), None) for each in (now, before))
    place, offset = place_of(role, now, index) if new else role, None
    ours, theirs = _hashes_from(now, index), _hashes_from(before, index)
    looks_like: Likeness | None
    if sorted(ours) == sorted(theirs):
        looks_like = Likeness.REORDERING
    elif not new or new.own in theirs:
        looks_like = Likeness.DROPPED if role == "messages" else Likeness.REMOVAL
    elif not old or (role != "messages" and old.own in ours):
        looks_like = Likeness.ADDITION
    elif _is_attachment(new) and _is_attachment(old):
        return Change(cause, place, None, Likeness.ATTACHMENT)
    else:
        offset = common_prefix(new.text, old.text)
        for_one_call = _text_for_one_call(now, before, index) if role == "messages" else None
        looks_like = for_one_call or _looks_like(new.text, old.text, offset)
    return Change(cause, place, offset, looks_like, _excerpt(old, new, offset or 0))


def place_of(role: Role, section: Section, index: int) -> str:
    """Name a block as a user would find it in the request, such as `messages[3]`."""
    block = section.blocks[index]
    if role == "tools":
        return f"tools[{block.item}]" + (f" ({block.name})" if block.name else "")
    if role == "system":
        return f"system[{index}]"
    return f"messages[{block.item}]" + (f".content[{block.part}]" if block.part > 0 else "")


def _hashes_from(section: Section, index: int) -> list[int]:
    return [block.own for block in section.blocks[index:]]


def _is_attachment(block: Block) -> bool:
    """The parser keeps no text for an image or a file."""
    return not block.text and block.kind in ("media", "other", "result")


def _text_for_one_call(now: Section, before: Section, index: int) -> Likeness | None:
    """Recognise text that ended the previous request, and is gone now that it has been answered."""
    goes_on = len(now.replies) > len(before.replies)
    in_last_turn = not before.replies or index > before.reply_end(len(before.replies))
    if not (goes_on and in_last_turn and before.blocks[index].kind == "text"):
        return None
    is_note = before.tokens - overlap([now], [before]).tokens <= NOTE_TOKENS
    return Likeness.UNSAVED if is_note else Likeness.CONTEXT


def _looks_like(text: str, earlier: str, offset: int) -> Likeness | None:
    start = max(0, offset - NEARBY)
    for name, pattern in _PATTERNS.items():
        rests = [
            each[found.end() : found.end() + LEAST_RUN]
            for each in (text, earlier)
            for found in [_match_at(pattern, each, start, offset)]
            if found
        ]
        if len(rests) == 2:
            # Memories and documents are numbered and dated too, but differ in what follows.
            if rests[0] == rests[1] or _is_filled_in(text, earlier, rests):
                return name
            break
    if len(text) == len(earlier) and sorted(text.split()) == sorted(earlier.split()):
        return Likeness.REORDERING
    shorter, longer = sorted((text, earlier), key=len)
    if longer.endswith(shorter[offset:]):
        return Likeness.ADDITION if longer is text else Likeness.REMOVAL
    return None


def _match_at(pattern: re.Pattern[str], text: str, start: int, at: int) -> re.Match[str] | None:
    found = pattern.finditer(text, start, at + NEARBY)
    return next((each for each in found if each.start() <= at <= each.end()), None)


def _is_filled_in(text: str, earlier: str, rests: list[str]) -> bool:
    """Whether its line goes on as before, and few other lines differ."""
    ours, theirs = (re.sub(r"\d+", "", rest.partition("\n")[0]) for rest in rests)
    fresh = set(text.splitlines()).difference(earlier.splitlines())
    return ours == theirs and sum(map(len, fresh)) <= LEAST_RUN


def _excerpt(old: Block | None, new: Block | None, offset: int) -> str:
    start, end = max(0, offset - EXCERPT_CHARS), offset + EXCERPT_CHARS
    was, now = (repr(block.text[start:end]) if block else "nothing" for block in (old, new))
    return f"was: {was}\nnow: {now}"
