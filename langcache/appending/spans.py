"""A system prompt as a run of lines, and the spans in it that can be found again by hashes."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, repeat
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from langcache.appending import clocks

LONG_LINE = 400
"""Characters. A longer line is taken sentence by sentence, since it may be the whole prompt."""
SHORT_LINE = 80
"""Characters. A heading is no longer, and so little text between two changes does not part them."""
EDGE = 0
"""In place of a line's hash: the start or the end of the prompt."""
LABEL = re.compile(r"\s*(?:[-*•] )?[^\W\d][^:\n]{0,60}:(?=\s)")
_SENTENCE_END = re.compile(r"(?<=[.!?] )(?=\S)")


class Anchor(NamedTuple):
    """A line by which one end of a span is found."""

    line: int
    """Its hash, or that of its label if it is `inside`."""
    skipped: int = 0
    """How many equal lines come before it, counting from that end of the prompt."""
    inside: bool = False
    """It is the span's own first or last line, and not the fixed one next to it."""


class Span(Struct, frozen=True, array_like=True):
    """A part of a system prompt that varies. Each end has anchors, to be tried in order."""

    starts: tuple[Anchor, ...]
    ends: tuple[Anchor, ...]
    is_clock: bool = False
    """Only its clock readings have been seen to change."""


class Found(NamedTuple):
    """A span, and the lines that it covers in one prompt."""

    lines: range
    span: Span


class SystemText:
    """The texts of a system prompt end to end, with a line break before, between and after."""

    def __init__(self, texts: Sequence[str], seed: int) -> None:
        self.texts, self.seed = texts, seed
        self.whole = "\n".join(["", *texts, ""])

    @cached_property
    def lines(self) -> list[str]:
        """Each with the character that ends it. The first often says who the model is, and more."""
        lines: list[str] = []
        for number, line in enumerate(self.whole.splitlines(keepends=True)):
            lines += _SENTENCE_END.split(line) if number == 1 or len(line) > LONG_LINE else [line]
        return lines

    @cached_property
    def offsets(self) -> list[int]:
        return list(accumulate(map(len, self.lines), initial=0))

    @cached_property
    def _hashes(self) -> list[int]:
        return list(map(xxh3_64_intdigest, map(str.encode, self.lines), repeat(self.seed)))

    @cached_property
    def _labels(self) -> list[int]:
        return [self.hash(_label(line)) for line in self.lines]

    def hash(self, text: str) -> int:
        """Hash a text under the key."""
        return xxh3_64_intdigest(text.encode(), self.seed)

    def hash_of(self, found: Found) -> int:
        """Hash a span's text."""
        return self.hash(self.text(found.lines))

    def chars(self, lines: range) -> slice:
        """Find where these lines lie in `whole`, from the end of the line before."""
        return slice(max(0, self.offsets[lines.start] - 1), self.offsets[lines.stop])

    def text(self, lines: range) -> str:
        """Give the text of these lines."""
        return self.whole[self.chars(lines)]

    def fixed_hash(self, found: Iterable[Found]) -> int:
        """Hash all that lies outside these spans, and the words around their clocks' readings."""
        pieces, at = [], 0
        for each in found:
            chars = self.chars(each.lines)
            pieces.append(self.whole[at : chars.start])
            pieces.append(clocks.masked(self.whole[chars]) if each.span.is_clock else "")
            at = chars.stop
        return self.hash("\0".join([*pieces, self.whole[at:]]))

    def find(self, spans: Iterable[Span]) -> list[Found]:
        """Find the spans that this prompt has, in its order. Of two that touch, the first wins."""
        found: list[Found] = []
        for span in spans:
            start, stop = self._edge(span.starts, False), self._edge(span.ends, True)
            if start is None or stop is None or start > stop:
                continue
            lines = self.with_blanks(range(start, stop))
            is_whole = len(lines) == len(self.lines)
            if not is_whole and not any(touch(lines, each.lines) for each in found):
                found.append(Found(lines, span))
        return sorted(found, key=lambda each: each.lines.start)

    def described(self, lines: range, is_clock: bool) -> Found:
        """Describe these lines, which include their blanks, so that `find` finds them again.

        The lines around may be another user's next time. So the span's own line at an end serves
        as an anchor too, if it is a tag, a title or a labelled value.
        """
        own = {at: line for at in lines if (line := self.lines[at].strip())}
        first, last = min(own, default=None), max(own, default=None)
        if first is not None and last is not None:
            is_value = is_clock or (first == last and LABEL.match(own[first] + " "))
            first = first if is_value or own[first][0] == "<" or is_title(own[first]) else None
            last = last if is_value or own[last].startswith("</") else None
        starts = self._anchors(lines.start - 1, first, False)
        return Found(lines, Span(starts, self._anchors(lines.stop, last, True), is_clock))

    def with_blanks(self, lines: range) -> range:
        """Widen a run of lines over the blank ones around it, which come and go with it."""
        start, stop = lines.start, lines.stop
        while start and self.lines[start - 1].isspace():
            start -= 1
        while stop < len(self.lines) and self.lines[stop].isspace():
            stop += 1
        return range(start, stop)

    def replaced(self, pointers: Sequence[tuple[range, str]]) -> list[str]:
        """Give each text with a pointer in place of each run of lines. Some may be left empty.

        A pointer joins the text that holds the fixed line before it, or else the one after it, so
        that it stays in place when its span is a text of its own that comes and goes.
        """
        holes = [(self.chars(lines), pointer) for lines, pointer in pointers]
        texts, start = [], 1
        for text in self.texts:
            pieces, at, end = [], start, start + len(text)
            for hole, pointer in holes:
                if hole.stop < start or hole.start > end:
                    continue
                if hole.start >= start:
                    pieces += [self.whole[at : hole.start + 1], pointer, "\n" * (hole.stop < end)]
                elif not hole.start and hole.stop < end:
                    pieces += [pointer, "\n"]
                at = max(at, hole.stop)
            texts.append("".join(pieces) + self.whole[at:end])
            start = end + 1
        return texts

    def _anchors(self, outside: int, inside: int | None, at_end: bool) -> tuple[Anchor, ...]:
        if not 0 <= outside < len(self.lines):
            return (Anchor(EDGE),)
        anchors = [_anchor(self._hashes, outside, at_end)]
        if inside is not None:
            own = _anchor(self._labels, inside, at_end)._replace(inside=True)
            # A line that is repeated may be so a different number of times in the next prompt.
            anchors.insert(self._hashes.count(anchors[0].line) == 1, own)
        return tuple(anchors)

    def _edge(self, anchors: Iterable[Anchor], at_end: bool) -> int | None:
        for line, skipped, inside in anchors:
            if line == EDGE:
                return len(self.lines) * at_end
            hashes = self._labels if inside else self._hashes
            equal = [index for index, each in enumerate(hashes) if each == line]
            if skipped < len(equal):
                return equal[-1 - skipped] + inside if at_end else equal[skipped] + (not inside)
        return None


def touch(one: range, other: range) -> bool:
    """Whether two runs of lines overlap, or have no line between them."""
    return one.start <= other.stop and other.start <= one.stop


def is_title(line: str) -> bool:
    """Whether a line is a Markdown heading, or short and ends in a colon."""
    words = line.strip()
    return len(words) <= SHORT_LINE and (words.startswith("#") or words.endswith((":", ":**")))


def _label(line: str) -> str:
    """What stays the same in a line such as "Status: open", "<doc id=7>" or "It is 09:30"."""
    found = LABEL.match(line)
    return found[0] if found else re.sub(r"\s[^<>]*>", ">", clocks.masked(line.strip()), count=1)


def _anchor(hashes: list[int], index: int, at_end: bool) -> Anchor:
    beyond = hashes[index + 1 :] if at_end else hashes[:index]
    return Anchor(hashes[index], beyond.count(hashes[index]))
