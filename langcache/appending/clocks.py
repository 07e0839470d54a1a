"""Readings of a clock or a calendar, which are all that may stay behind in an earlier turn."""

import re
from collections.abc import Sequence

_TIME = r"\d{1,2}:\d\d(?::\d\d(?:\.\d{1,9})?)?(?: ?[AaPp][Mm]\b|Z|[+-]\d\d:?\d\d)?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
_DATES = (
    rf"\d{{4}}-\d\d-\d\d(?:T{_TIME})?|\d{{1,4}}/\d{{1,2}}/\d{{1,4}}|\d\d?\.\d\d?\.\d{{4}}"
    rf"|(?:{_DAY} {_MONTH}|{_MONTH}  ?{_DAY})(?:,? \d{{4}})?"
)
_READING = re.compile(rf"\b({_DATES}|{_TIME}|{_WEEKDAY})(?!\w)", re.ASCII)
_PRESENT = re.compile(
    r"(?<![a-z])(now|today|current(ly)?|it is|it's|as of|clock|timestamp)(?![a-z])"
    r"|^\W*((the|system|local|server)[ _])*(date|time|day)(time)?\b(?! of)|^\W*$",
    re.IGNORECASE,
)


def tells_the_time(text: str) -> bool:
    """Whether a text's readings are of the present. A birthday or a deadline is no clock's."""
    return bool(_PRESENT.search(masked(text)))


def masked(text: str) -> str:
    """Give the text with a placeholder for each reading."""
    return _READING.sub("\0", text)


class Stamp:
    """The blocks of a prompt's clocks, as fixed words with a reading between each two."""

    def __init__(self) -> None:
        self.words = [""]
        self.readings: list[str] = []

    def add(self, opening: str, text: str, closing: str) -> None:
        """Add one clock's block. A date in the tags around `text` is among the fixed words."""
        pieces = _READING.split(text)
        self.words[-1] += opening + pieces[0]
        self.words += pieces[2::2]
        self.words[-1] += closing
        self.readings += pieces[1::2]

    def takes(self, value: object) -> bool:
        """Check that a value from a reply, which a client may have forged, is only its readings."""
        if not isinstance(value, list) or len(value) != len(self.readings):
            return False
        return all(isinstance(each, str) and _READING.fullmatch(each) for each in value)

    def text(self, readings: Sequence[str]) -> str:
        """Put these readings between the words."""
        return "".join(map(str.__add__, self.words, readings)) + self.words[-1]
