"""What is remembered between calls: counts, positions and hashes, never text."""

from math import inf
from typing import NamedTuple

from msgspec import Struct

from langcache.planning.pauses import ConversationTiming
from langcache.planning.prompt import Cut, Cuts, Place
from langcache.planning.rules import DAY, HOUR
from langcache.planning.shadow import MEMORY, Bills, BillsKey, ShadowWrite, WritePolicy
from langcache.planning.shards import CacheKeyShards
from langcache.planning.tables import Table

INTACT, ALL_LOST = 0, -1
"""Values of `ConversationRecord.lost`."""


class Entry(Struct, array_like=True, frozen=True, gc=False):
    """A prefix that was sent, and the provider's entry for it if one was written."""

    sent_at: float
    tokens: int
    layout: int
    """See `Prefix.layout`."""
    expires: float = 0.0
    ttl: int = 0
    pinged: bool = False
    write: ShadowWrite | None = None
    """The shadow write that holds it, until a request has read that."""

    @property
    def lifetime(self) -> float:
        """How long to remember it: long enough to tell that it lapsed."""
        return max(self.ttl, HOUR) + HOUR


class PlacedEntry(NamedTuple):
    """An entry, with its key and where its prefix ends in the prompt."""

    key: bytes
    entry: Entry
    place: Place


class Digests(NamedTuple):
    """Digests of a prompt up to the end of each section.

    None is a link of a section's chain, from which the next short message could be guessed.
    """

    tools: bytes
    system: bytes
    messages: bytes


class ConversationRecord(Struct, array_like=True, frozen=True, kw_only=True):
    """A conversation, as of one answered request."""

    id: bytes
    site: bytes
    variant: bytes
    head: bytes
    """A digest of its system prompt and its tools, in any order."""
    route: bytes
    turn: int
    examples: int
    """Replies in its first prompt that were examples, and not its own."""
    fresh: bool = True
    """This was the first of its requests to be seen."""
    digests: Digests
    settings: dict[str, bytes]
    length: int
    """Blocks in the history."""
    prefix_hashes: dict[int, bytes]
    """Digests up to a few of them, longest first, for where the text is not in memory."""
    estimate: int
    input_tokens: int
    open_tokens: int
    """Those of `input_tokens` that it could not write, since they follow `Prompt.end`."""
    cuts: Cuts
    doomed: bool
    """The provider refuses it as the application writes it."""
    tool_set: bytes
    given_tool_order: list[int]
    tool_order: list[int]
    argument_orders: list[bytes]
    lost: int | None
    """See `CacheLookup.lost`."""
    write: ShadowWrite | None
    timing: ConversationTiming
    entries: dict[bytes, PlacedEntry]
    """Its longest on each route."""
    compacted: bool
    """Its history starts with a summary, or what a cut left."""
    rewritten: bool = False
    """This request did not extend the one before."""
    shard: tuple[bytes, int] | None
    ask_why: bool
    response_id: str | None
    keys: list[bytes]
    earlier_keys: list[bytes] = []
    original_head: bytes = b""
    """`head` as the application wrote it, before `append_only` moved anything."""


class Site(Struct, array_like=True, frozen=True):
    """What a call site, or one variant of its prompts, has shown about its traffic."""

    calls: int = 0
    bills: dict[BillsKey, Bills] = {}
    hour_lead: float = 0.0
    """What the long TTL would have saved on the shared head, in the price of sending it once."""
    tail_blocks: int = 0
    """How many blocks a conversation last lost from its end, such as an unsaved note."""
    calls_since_turn: int = MEMORY
    """How many calls ago one of its conversations was seen to go on."""
    changed_heads: int = 0
    """How many requests in a row had other tools or another system prompt than the one before."""
    divided_at: float = -inf
    """When it last divided a call that stood alone."""
    surplus: float = 0.0
    """What reading divided texts has saved, less the most that unwritten tails can yet cost."""
    latest: Digests | None = None

    @property
    def continues(self) -> bool:
        """Whether its calls have lately been seen to lead to further turns."""
        return self.calls_since_turn < MEMORY


class StockEntry(NamedTuple):
    """An entry that stock caching would have written."""

    layout: int
    tokens: int
    ready: float
    expires: float


class RouteState(Struct, frozen=True):
    """What this process has found out about a route."""

    scale: float = 1.0
    """Real tokens for each estimated one, in the latest prompt."""
    others_until: float = 0.0
    """The provider has read what this process did not write, so other workers exist."""
    refused_until: dict[str, float] = {}
    """The cache fields that the endpoint has refused."""
    unexplained_refusals: int = 0
    """How many changed requests in a row it refused, naming no field, and then took unchanged."""
    unchanged_until: float = 0.0
    checks_thinking_until: float = 0.0
    """It has refused thinking whose prompt had changed, which not every account does."""
    omits_until: float = 0.0
    """Some of its conversations are sent without their stored reasoning."""
    thinks: bool = False
    """A reply has held signed thinking."""

    def refused(self, now: float) -> frozenset[str]:
        """List the fields and forms that are still to be left out."""
        return frozenset([name for name, until in self.refused_until.items() if until > now])


ROUTES = Table("route", RouteState, capacity=1024, lifetime=DAY)
# These three hold a figure for each write policy, so a release with more must not read them.
_POLICIES = len(WritePolicy)
SITES = Table(f"site{_POLICIES}", Site, capacity=4_000, lifetime=45 * DAY)
CONVERSATIONS = Table(f"conversation{_POLICIES}", ConversationRecord, capacity=80_000, lifetime=DAY)
ENTRIES = Table(f"entry{_POLICIES}", Entry, capacity=100_000, lifetime=2 * HOUR)
STOCK = Table("stock", StockEntry, capacity=50_000, lifetime=HOUR)
CUTS = Table("cuts", tuple[int, ...], capacity=20_000, lifetime=DAY)
"""By the digest of a whole block: how a call that stood alone last sent it."""
DIVISIONS = Table("divisions", list[tuple[Cut, ...]], capacity=5_000, lifetime=DAY)
"""By how a block opens: the latest ways in which such blocks were divided."""
LINE_ENDS = Table("lines", list[Cut], capacity=2_000, lifetime=HOUR)
SHARD_OF = Table("shard", tuple[int, float], capacity=20_000, lifetime=HOUR)
"""By how a long first message opens: the shard that it last went to, and when."""
SHARDS = Table("shards", CacheKeyShards, capacity=2_000, lifetime=HOUR)
