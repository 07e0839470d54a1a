"""Where to divide a text block, so that its stable start can be cached without its varying end."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, partial

from langcache.planning.prompt import Cut, Prompt
from langcache.planning.records import DIVISIONS, LINE_ENDS, ConversationRecord
from langcache.planning.tables import TEXTS, Key, Snapshot, Update

MIN_PIECE = 1024
"""Characters. A shorter stable start is half of what any model caches, and not worth a marker."""
MIN_GROWTH = 256
"""Characters. A growing text gets a further piece only once it has grown by so much."""
MAX_CUTS = 128
"""A text that grows for more rounds than this goes on reading its first pieces."""
DIVISIONS_KEPT = 32
"""For texts that open alike: so many documents or debates can be under way at once."""
LINES_SHARED = 16
"""Other workers learn where a text varies from the hashes of so many of its last line ends."""
KEY_BYTES = 400
"""About what a key and its entry in the store take in memory."""


def keys_for_text(prompt: Prompt, index: int) -> list[Key]:
    """List the records that `divide` may read."""
    alike = prompt.cut(index, MIN_PIECE).digest
    return [(DIVISIONS, alike), (LINE_ENDS, alike)]


def known_cuts(prompt: Prompt, index: int, snapshot: Snapshot) -> tuple[int, ...]:
    """Find the offsets at which earlier texts were divided, as far as this one begins alike."""
    return tuple(each.offset for each in _Text(prompt, index, snapshot).fitting())


def divide(
    prompt: Prompt,
    index: int,
    snapshot: Snapshot,
    shared_store: bool,
    previous: ConversationRecord | None,
) -> tuple[tuple[int, ...], list[Update]]:
    """Divide a text as earlier ones were, and then where it departs from the most similar.

    A provider reads a divided text only if all the pieces before are the same, so cuts are kept
    and added to. `previous` is the request of its conversation whose system prompt was another.
    """
    text = _Text(prompt, index, snapshot)
    cuts, whole = text.fitting(), text.whole
    keys = [(text.alike, hash(opening)) for opening in _openings(whole)]
    similar = next(filter(None, (snapshot.get(TEXTS, key) for key in keys)), "")
    stable = _stable_start(whole, _earlier_system(prompt, index, previous, snapshot) or similar)
    # The longest opening is the last that another text replaces, so it carries the weight.
    updates = [TEXTS.put(key, whole, weight=KEY_BYTES) for key in keys[1:]]
    updates.append(TEXTS.put(keys[0], whole, weight=KEY_BYTES + sys.getsizeof(whole)))
    if shared_store:
        ends, theirs = text.last_line_ends(), snapshot.get(LINE_ENDS, text.alike) or []
        stable = stable if ends == theirs else max(stable, text.last_shared(theirs))
        updates.append(LINE_ENDS.put(text.alike, ends))
    last = [each.offset for each in cuts[-1:]]
    least = last[0] + MIN_GROWTH if last else MIN_PIECE
    if stable >= least and len(cuts) < MAX_CUTS and can_divide(whole, [*last, stable]):
        cuts = (*cuts, text.cut(stable))
    if cuts:
        others = [each for each in text.known if each != cuts[: len(each)]]
        updates.append(DIVISIONS.put(text.alike, [cuts, *others][:DIVISIONS_KEPT]))
    return tuple(each.offset for each in cuts), updates


class _Text:
    """A long text, with the divisions of those that open as it does."""

    def __init__(self, prompt: Prompt, index: int, snapshot: Snapshot) -> None:
        self.whole, self.cut = prompt.blocks[index].text, cache(partial(prompt.cut, index))
        self.alike = self.cut(MIN_PIECE).digest
        self.known = snapshot.get(DIVISIONS, self.alike) or []

    def departs(self, earlier: Cut) -> bool:
        return not can_divide(self.whole, [earlier.offset]) or self.cut(earlier.offset) != earlier

    def fitting(self) -> tuple[Cut, ...]:
        starts = [each[: bisect_left(each, True, key=self.departs)] for each in self.known]
        return max(filter(None, starts), key=lambda each: each[-1].offset, default=())

    def last_shared(self, ends: list[Cut]) -> int:
        return max((end.offset for end in ends if not self.departs(end)), default=0)

    def last_line_ends(self) -> list[Cut]:
        starts = {_last_lines(self.whole, count) for count in range(LINES_SHARED)}
        return [self.cut(at) for at in sorted({*starts, len(self.whole)}) if at >= MIN_PIECE]


def _earlier_system(
    prompt: Prompt, index: int, previous: ConversationRecord | None, snapshot: Snapshot
) -> str:
    """The same block of the conversation's previous system prompt, if this process still has it."""
    section = snapshot.get(TEXTS, previous.digests.system) if previous else None
    blocks = section.blocks[index - prompt.system_start :] if section else ()
    return blocks[0].text if blocks else ""


def _stable_start(text: str, earlier: str) -> int:
    """Where the last line ends that two different texts share."""
    shared = 0 if earlier == text else common_prefix(text, earlier)
    # A text that only grows is divided where the last one ended, before the line break.
    at_its_end = shared == len(earlier) and text.startswith("\n", shared)
    return shared if at_its_end else text.rfind("\n", 0, shared) + 1


def can_divide(text: str, offsets: Sequence[int]) -> bool:
    """Say whether each offset is a line end, and no piece is blank, which providers refuse."""
    for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True):
        at_line_end = end == len(text) or "\n" in text[end - 1 : end + 1]
        blank = text[start : start + 1].isspace() and text[start:end].isspace()
        if not start < end <= len(text) or not at_line_end or blank:
            return False
    return True


def common_prefix(one: str, other: str) -> int:
    """Count the characters that two texts begin with."""
    same, limit = 0, min(len(one), len(other)) if one[:1] == other[:1] else 0
    while same < limit:
        middle = (same + limit + 1) // 2
        if one[same:middle] == other[same:middle]:
            same = middle
        else:
            limit = middle - 1
    return same


def _openings(text: str) -> Iterator[str]:
    """Ever shorter starts of `text`, at lengths that do not depend on how it goes on."""
    length = 1 << len(text).bit_length() - 1
    while length >= MIN_PIECE:
        yield text[:length]
        length //= 2


def _last_lines(text: str, breaks: int) -> int:
    """The start of the line after which the text has so many line breaks."""
    parts = text.rsplit("\n", breaks + 1)
    return len(parts[0]) + 1 if len(parts) > breaks + 1 else 0
