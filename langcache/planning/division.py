"""Where to divide a text block, so that its stable start can be cached without its varying end."""

from collections.abc import Iterator

from langcache.planning.prompt import CHARS_PER_TOKEN

MIN_PIECE = 1024
"""Characters. A shorter stable piece is not worth a marker."""
LASTING_PIECE = 8192
MAX_CUTS = 32
MAX_GUESSED_LINES = 16


def common_prefix(one: str, other: str) -> int:
    same, limit = 0, min(len(one), len(other))
    while same < limit:
        middle = (same + limit + 1) // 2
        if one[same:middle] == other[same:middle]:
            same = middle
        else:
            limit = middle - 1
    return same


def openings(text: str) -> Iterator[str]:
    """Ever shorter starts of `text`, at lengths that do not depend on how it goes on."""
    length = 1 << len(text).bit_length() - 1
    while length >= MIN_PIECE:
        yield text[:length]
        length //= 2


def least_piece(*, goes_on: bool, history_tokens: int) -> int:
    """The fewest stable characters for which to make a new division.

    A process that does not know of it misses on all the history behind it, as after a restart.
    So where conversations go on, it must be worth a quarter of the longest history seen.
    """
    return max(LASTING_PIECE, history_tokens * CHARS_PER_TOKEN // 4) if goes_on else MIN_PIECE


def cut_before(text: str, varies_at: int, previous_cut: int, least: int) -> int | None:
    """The last line end before `varies_at`, if it leaves two pieces worth sending."""
    offset = text.rfind("\n", previous_cut, min(varies_at, len(text.rstrip()))) + 1
    if offset - previous_cut < least or text[previous_cut:offset].isspace():
        return None  # providers refuse a block of nothing but white space
    return offset


def lines_after(text: str, offset: int) -> int:
    return text.count("\n", offset, len(text.rstrip())) + 1


def last_line_ends(text: str) -> list[int]:
    """The end of the text, and then the starts of its last lines, going backwards."""
    starts = {start_of_last(text, lines) for lines in range(1, MAX_GUESSED_LINES + 1)}
    return [len(text), *sorted((start for start in starts if start >= MIN_PIECE), reverse=True)]


def start_of_last(text: str, lines: int) -> int:
    """Where the last `lines` lines begin."""
    offset = len(text.rstrip())
    for _ in range(lines):
        offset = max(0, text.rfind("\n", 0, offset))
    return offset + 1
