"""What `append_only` remembers of a call site and of a conversation: hashes and positions."""

from typing import NamedTuple

from msgspec import Struct

from langcache.appending.spans import Span
from langcache.planning.rules import DAY, HOUR
from langcache.planning.tables import Table

IN_FRONT = -1
"""In place of an age: the tool is in the request's own list."""


class Template(Struct, frozen=True, array_like=True):
    """What a call site has shown to vary within its conversations."""

    leads: tuple[tuple[Span, float], ...] = ()
    """What moving each span would have saved, in tokens of plain input."""
    quiet: float = 0.0
    """How many recent requests had the system prompt of the one before."""
    tools_lead: float = 0.0
    """What it would have saved to send the tools that are not `steady` last."""
    steady: frozenset[int] | None = None
    """The tools that no change has touched. `None` before the first change."""
    loses_records: bool = False
    """Its replies come back without their metadata."""
    has_gaps: bool = False
    """Its conversations take turns that this store does not see."""


class SentSpan(NamedTuple):
    """A span, as one request had it."""

    span: Span
    text: int
    moved: bool


class Sent(Struct, frozen=True, array_like=True):
    """How one request was arranged. An age counts turns back from that request.

    Replies carry it sealed, and users store those, so it changes only with the record's format.
    """

    at: int
    head: int
    """A hash of the system prompt as written, and of the tools in any order."""
    fixed: int
    """See `SystemText.fixed_hash`."""
    spans: tuple[SentSpan, ...]
    block_age: int
    tools: dict[int, int]
    """The age of each, by its hash."""
    tools_go_last: bool


TEMPLATES = Table("template", Template, capacity=4_000, lifetime=45 * DAY)
SENT = Table("arranged", Sent, capacity=50_000, lifetime=DAY)
"""By the history that the request ended with."""
OPENINGS = Table("opening", bool, capacity=20_000, lifetime=HOUR)
"""The heads that conversations have begun with, for as long as a cache would hold them."""
