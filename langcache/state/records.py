"""What is remembered between calls: counts, positions and hashes, never text."""

from typing import NamedTuple

from msgspec import Struct, field

from langcache.planning.lanes import Lanes
from langcache.planning.pauses import Pauses, Rhythm
from langcache.planning.prompt import Cut, Place
from langcache.planning.reuse import ASSUMED, Outcomes, Repeats
from langcache.planning.rules import HOUR
from langcache.state.store import Store

DAY = 24 * HOUR


class Prefix(Struct, array_like=True, frozen=True, gc=False):
    """A prefix that was sent, and the provider's entry for it if one was written."""

    sent_at: float
    tokens: int
    expires: float = 0.0
    ttl: int = 0
    pinged: bool = False
    sender: bytes | None = None
    """The site for which this was a conversation's whole first request."""

    @property
    def lifetime(self) -> float:
        """How long to remember it: long enough to tell that it lapsed."""
        return max(self.ttl, HOUR) + HOUR

    def sent_again(self, now: float) -> "Prefix":
        return Prefix(now, self.tokens, self.expires, self.ttl, self.pinged, self.sender)


class Entry(NamedTuple):
    key: bytes
    prefix: Prefix
    place: Place


class Digests(NamedTuple):
    """Of a prompt up to the end of each section. None is a link from which to go on hashing, or
    the next short message could be guessed."""

    tools: bytes
    system: bytes
    messages: bytes


class Form(Struct, array_like=True, frozen=True):
    """How a prompt was sent, where that can differ from how it came."""

    tool_set: bytes
    tool_order: list[int]
    argument_orders: list[bytes]
    cuts: dict[int, tuple[Cut, ...]]
    """By block of the history."""


class Conversation(Struct, array_like=True, kw_only=True):
    """A conversation, as of one answered request."""

    id: bytes
    site: bytes
    route: bytes
    turn: int
    examples: int
    """Replies in its first prompt that were examples, and not its own."""
    fresh: bool
    """This was the first of its requests to be seen."""
    digests: Digests
    settings: dict[str, bytes]
    length: int
    """Blocks in the history."""
    landmarks: dict[int, bytes]
    """Digests up to a few of them, longest first, for where the text is not in memory."""
    estimate: int
    input_tokens: int
    form: Form
    outcomes: Outcomes
    rhythm: Rhythm
    entries: dict[bytes, Entry]
    """Its longest on each route. Another worker could not name one before it knows the form."""
    compacted: bool
    """Its history starts with a summary, or what a cut left."""
    rewritten: bool
    """This request did not extend the one before."""
    lane: tuple[bytes, int] | None
    ask_why: bool
    response_id: str | None
    keys: list[bytes] = []
    earlier_keys: list[bytes] = []


class Site(Struct, array_like=True):
    """What one place in an application has shown about its traffic."""

    born: float
    motley: bool = False
    """It takes a node's prompts that are each one of a kind. They share pauses, and no more."""
    strangers: int = 0
    pauses: Pauses = field(default_factory=Pauses)
    outcomes: Outcomes = field(default_factory=ASSUMED.copy)
    repeats: dict[str, Repeats] = {}
    varying_lines: dict[str, tuple[int, int]] = {}
    """By section: how many last lines of a text varied, and how often in a row it was so many."""
    calls: int = 0
    continued: bool = False
    stamped: bool = False
    """Its latest prompt differed from the one before by the time, which will not come back."""
    latest: Digests | None = None
    ceiling: int = 0
    """The longest prompt whose history the next request kept."""
    overflows: int = 0
    """Longer prompts in a row that someone then compacted."""

    @property
    def lifetime(self) -> float:
        # Prompts that all open differently make a site each, and those need not last.
        return 45 * DAY if self.calls > 1 else DAY


class Memory:
    """The tables that every call reads."""

    def __init__(self, store: Store) -> None:
        self.sites = store.table("site", Site, capacity=2_000, lifetime=DAY)
        self.endings = store.table("ending", bytes, capacity=2_000, lifetime=DAY)
        """The site whose system prompt ends in a certain way."""
        self.conversations = store.table(
            "conversation",
            Conversation,
            capacity=80_000,
            lifetime=DAY,
        )
        self.prefixes = store.table("prefix", Prefix, capacity=100_000, lifetime=2 * HOUR)
        self.cuts = store.table("cuts", tuple[Cut, ...], capacity=20_000, lifetime=DAY)
        """By the digest of a whole block, at one site and on one route."""
        self.divisions = store.table(
            "divisions", list[tuple[Cut, ...]], capacity=5_000, lifetime=DAY
        )
        """By how a block opens: the latest ways in which such blocks were divided."""
        self.line_ends = store.table("lines", list[Cut], capacity=2_000, lifetime=HOUR)
        self.tool_orders = store.table("order", list[int], capacity=2_000, lifetime=DAY)
        self.lanes = store.table("lanes", Lanes, capacity=2_000, lifetime=HOUR)
