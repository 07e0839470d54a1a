"""Learns from two versions of a system prompt which whole units of it vary."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from langcache.appending import clocks
from langcache.appending.spans import LABEL, SHORT_LINE, Found, SystemText, is_title, touch
from langcache.planning.order import common_length

MAX_LINES_ALIGNED = 1000
"""difflib takes quadratic time at worst, so more lines than these are taken for one change."""
MAX_SPANS = 6
"""A prompt that changes in more places is hard to read through pointers, so they become one."""
SMALL_UNIT = 1500
"""Characters. So much fixed text moves with a change, if that keeps a list or a tag whole."""

_MARKUP = re.compile(r"<(/?)([A-Za-z_][\w.:-]*)(?:\s[^<>]{0,300})?>|^[ \t]*(```|~~~).*", re.M)
_ITEM = re.compile(r"[ \t]+\S|[-*•+] |\d+[.)] |\[|\|")
_RULE = re.compile(r"\W{3,}$|\W*(BEGIN|START|END)\b")
# In a line that is no item of a list, such as a memory.
_IDENTITY = re.compile(r"(?im)^(?![-*•] ).*?\b(you are|you're|your (name|role) is|act as)\b")


class Fence(NamedTuple):
    """A pair of tags, or of code fences, with where it begins and ends in the text."""

    start: int
    stop: int
    opening: str
    closing: str


class _Change(NamedTuple):
    """A run of lines in the new version that the old one lacks. It is empty for a removal."""

    lines: range
    is_clock: bool = False
    known: Found | None = None


def learn(old: SystemText, new: SystemText, known: Sequence[Found]) -> list[Found] | None:
    """Add to the `known` spans of `new` those in which it differs from `old`.

    `None` if it is another agent's prompt, whose instructions must not hide behind a pointer.
    """
    fences = fences_in(new.whole)
    changes = [
        change
        for change in _changes(old.lines, new.lines)
        if not any(_holds(each, change) for each in known)
    ]
    if any(_renames(new, change, fences) for change in changes):
        return None
    size = sum(len(new.text(change.lines)) for change in changes)
    reach = max(SMALL_UNIT, 2 * size)
    units = [
        change._replace(lines=new.with_blanks(_unit(new, change, fences, reach)))
        for change in changes
    ]
    units += [_Change(each.lines, each.span.is_clock, each) for each in known]
    merged = _merged(new, units, max(SHORT_LINE, size // 2))
    if any(len(each.lines) == len(new.lines) for each in merged):
        return None
    return [each.known or new.described(each.lines, each.is_clock) for each in merged]


def fences_in(text: str) -> list[Fence]:
    """Find the tags and code fences that are opened and closed, each inner one before its outer."""
    opened: dict[str, list[re.Match[str]]] = {}
    fences = []
    for mark in _MARKUP.finditer(text):
        stack = opened.setdefault(mark[2] or mark[3], [])
        if stack and (mark[1] or mark[3]):
            opening = stack.pop()
            fences.append(Fence(opening.start(), mark.end(), opening[0], mark[0]))
        elif not mark[1]:
            stack.append(mark)
    return fences


def fences_around(chars: slice, fences: Sequence[Fence]) -> list[Fence]:
    """Pick the fences that enclose these characters, the innermost first."""
    return [each for each in fences if each.start < chars.start and chars.stop < each.stop]


def _changes(old: list[str], new: list[str]) -> Iterator[_Change]:
    start = common_length(old, new)
    end = common_length(old[start:][::-1], new[start:][::-1])
    went, came = old[start : len(old) - end], new[start : len(new) - end]
    runs = [(0, len(went), 0, len(came))]
    if len(set(went).symmetric_difference(came)) <= MAX_LINES_ALIGNED:
        codes = SequenceMatcher(None, went, came).get_opcodes()
        runs = [code[1:] for code in codes if code[0] != "equal"]
    for first, last, begin, stop in runs:
        was, now = "".join(went[first:last]), "".join(came[begin:stop])
        is_clock = len(now) <= SMALL_UNIT and clocks.masked(was) == clocks.masked(now)
        yield _Change(range(start + begin, start + stop), is_clock and clocks.tells_the_time(now))


def _holds(found: Found, change: _Change) -> bool:
    inside = found.lines.start <= change.lines.start and change.lines.stop <= found.lines.stop
    return inside and (change.is_clock or not found.span.is_clock)


def _renames(text: SystemText, change: _Change, fences: Sequence[Fence]) -> bool:
    """Whether the change covers the first statement of who the model is."""
    chars, said = text.chars(change.lines), _IDENTITY.search(text.whole)
    if change.is_clock or not (said and chars.start <= said.start(1) < chars.stop):
        return False
    # Retrieved text may say "you are" too, but it does not open a prompt.
    return said.start(1) < SHORT_LINE or not fences_around(slice(*said.span(1)), fences)


def _unit(text: SystemText, change: _Change, fences: Sequence[Fence], reach: int) -> range:
    """The changed lines, with the tags, the rest of the list and the heading around them."""
    lines = change.lines
    if change.is_clock:  # it is repeated in every turn, so it takes only its own line along
        return lines
    fenced = _fenced(text, lines, fences, reach)
    if fenced == lines:
        fenced = _listed(text, lines, reach)
    start, stop = fenced.start, fenced.stop
    if _is_heading(text.lines[start - 1]) and not text.text(fenced).lstrip().startswith("#"):
        start -= 1
    elif start > 1 and text.lines[start - 1].isspace() and is_title(text.lines[start - 2]):
        start -= 2
    return range(start, stop + (stop < len(text.lines) and _closes(text.lines[stop])))


def _fenced(text: SystemText, lines: range, fences: Sequence[Fence], reach: int) -> range:
    """Widen to each fence that these lines lie in or cut through, if it is within reach."""
    start, stop = text.offsets[lines.start], text.offsets[lines.stop]
    most = stop - start + reach
    for fence in fences:
        wider = min(start, fence.start), max(stop, fence.stop)
        if fence.start < stop and start < fence.stop and wider[1] - wider[0] <= most:
            start, stop = wider
    if start == stop:
        return lines
    return range(bisect_right(text.offsets, start) - 1, bisect_right(text.offsets, stop - 1))


def _listed(text: SystemText, lines: range, reach: int) -> range:
    """Widen to the whole list that these lines belong to, or were removed from."""
    every, start, stop = text.lines, lines.start, lines.stop
    if lines and not any(_ITEM.match(every[index]) for index in (start, stop - 1)):
        return lines
    while _ITEM.match(every[start - 1]):
        start -= 1
    while stop < len(every) and _ITEM.match(every[stop]):
        stop += 1
    wider = range(start, stop)
    return wider if len(text.text(wider)) - len(text.text(lines)) <= reach else lines


def _is_heading(line: str) -> bool:
    """A title, or another short line that is neither a sentence, an item, a value nor a tag."""
    words = line.strip()
    if not words or len(words) > SHORT_LINE or words.startswith("<"):
        return False
    is_bare = not (_ITEM.match(line) or LABEL.match(line) or words.endswith(tuple(".!?;,。")))
    return is_bare or is_title(line)


def _closes(line: str) -> bool:
    return len(line) <= SHORT_LINE and bool(_RULE.match(line.strip()))


def _merged(text: SystemText, units: list[_Change], gap: int) -> list[_Change]:
    """Join the units that touch, and those that little text parts unless one is a clock."""
    merged: list[_Change] = []
    for unit in sorted(units, key=lambda each: each.lines.start):
        if merged and _belong_together(text, merged[-1], unit, gap):
            unit = _joined(merged.pop(), unit)
        merged.append(unit)
    return merged if len(merged) <= MAX_SPANS else [_joined(merged[0], merged[-1], False)]


def _belong_together(text: SystemText, one: _Change, other: _Change, gap: int) -> bool:
    if touch(one.lines, other.lines):
        return True
    between = text.offsets[other.lines.start] - text.offsets[one.lines.stop]
    return between <= gap and not (one.is_clock or other.is_clock)


def _joined(one: _Change, other: _Change, may_be_clock: bool = True) -> _Change:
    lines = range(one.lines.start, max(one.lines.stop, other.lines.stop))
    return _Change(lines, may_be_clock and one.is_clock and other.is_clock)
