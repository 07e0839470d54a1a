"""A request as a cache sees it: a run of blocks, in one shape for every provider."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct

CHARS_PER_TOKEN = 4
WHOLE = 1 << 60

Digest = Callable[[bytes], bytes]
Place = tuple[int, int]
"""Where a prefix ends: a block's index, and an offset in its text or `WHOLE`."""
Role = Literal["tools", "system", "messages"]
Kind = Literal["tool", "text", "call", "result", "thinking", "media", "summary", "other"]


class Block(Struct, gc=False):
    item: int
    """Which tool or message of its section holds it."""
    part: int
    """Where in that item, as the dialect counts."""
    kind: Kind
    from_model: bool
    own: int
    """A hash of this block alone. It never leaves the process."""
    digest: bytes
    """A hash of its section up to its end, whatever the markers and the order of arguments."""
    tokens: int
    """An estimate for its section up to its end."""
    text: str
    name: str | None
    markable: bool
    divisible: bool


class Section(Struct, eq=False, kw_only=True, weakref=True):
    """The tools, the system prompt or the history. Its content is fixed once it is read."""

    digest: bytes
    ids: list[int] = []
    """A hash of each item exactly as it came."""
    blocks: list[Block] = []
    replies: list[int] = []
    """The first block of each of the model's turns."""
    calls: list[int] = []
    """The tool calls whose arguments have an order."""
    orders: list[bytes] = []
    marked_items: list[int] = []
    """The items that hold a marker of any provider's."""
    markers: dict[int, int] = {}
    """The TTL of each marker that came with the request, by block."""
    first: dict[Kind, int] = {}
    summaries: list[int] = []
    sealed: frozenset[str] = frozenset()
    """The ids of tool calls that take no marker, and nor do their results."""
    wide_bytes: int = 0
    """At most this much memory goes to text beyond one byte a character."""
    tokens: int = 0
    label: str | None = None
    """What tells its call site from others, once that has been worked out."""
    as_set: tuple[bytes, list[int]] | None = None
    """Likewise: a digest of its blocks in any order, and the order that they are in."""
    kept: tuple[bytes, float] = (b"", 0.0)
    """Under what name it was last put among the texts, and when."""

    def tokens_before(self, index: int) -> int:
        return self.blocks[index - 1].tokens if index else 0

    def start(self, items: int) -> "Section":
        """A new section of the first `items` items, for the reader to extend."""
        end = bisect_left(self.blocks, items, key=attrgetter("item"))
        calls = bisect_left(self.calls, end)
        return Section(
            digest=self.blocks[end - 1].digest,
            tokens=self.blocks[end - 1].tokens,
            blocks=self.blocks[:end],
            replies=self.replies[: bisect_left(self.replies, end)],
            calls=self.calls[:calls],
            orders=self.orders[:calls],
            marked_items=self.marked_items[: bisect_left(self.marked_items, items)],
            markers={index: ttl for index, ttl in self.markers.items() if index < end},
            first={kind: index for kind, index in self.first.items() if index < end},
            summaries=self.summaries[: bisect_left(self.summaries, end)],
            sealed=self.sealed,
            wide_bytes=self.wide_bytes,
        )

    def shared_with(self, other: "Section") -> int:
        """How many blocks both begin with."""
        ours, theirs = self.blocks, other.blocks
        both = range(min(len(ours), len(theirs)))
        return bisect_left(both, True, key=lambda index: ours[index].digest != theirs[index].digest)

    def reply_end(self, turn: int) -> int:
        """The last block of the model's `turn`th reply, counting from 1; block 0 for turn 0."""
        if not turn:
            return 0
        index = self.replies[turn - 1]
        while index + 1 < len(self.blocks) and self.blocks[index + 1].from_model:
            index += 1
        return index


class Cut(NamedTuple):
    """A line end at which a text block is sent as two."""

    offset: int
    digest: bytes


class Prompt:
    """Three sections end to end, in the form in which they are sent."""

    def __init__(
        self,
        tools: Section,
        system: Section,
        history: Section,
        scopes: tuple[bytes, bytes],
        digest: Digest,
    ) -> None:
        """`scopes` name what else must match, for a hit in the head and for one in the history."""
        self.tools, self.system, self.history = tools, system, history
        self.blocks = tools.blocks + system.blocks + history.blocks
        self.system_start = len(tools.blocks)
        self.history_start = self.system_start + len(system.blocks)
        self.head_tokens = tools.tokens + system.tokens
        self.tokens = self.head_tokens + history.tokens
        self.turn = len(history.replies)
        self.cuts: dict[int, tuple[Cut, ...]] = {}
        self.orders = history.orders
        self._scopes = scopes
        self._digest = digest

    def role(self, index: int) -> Role:
        if index >= self.history_start:
            return "messages"
        return "system" if index >= self.system_start else "tools"

    def sections(self) -> tuple[tuple[Role, Section, int], ...]:
        """Each section, with the index of its first block."""
        return (
            ("tools", self.tools, 0),
            ("system", self.system, self.system_start),
            ("messages", self.history, self.history_start),
        )

    def markable(self, index: int) -> Place | None:
        """The end of this block, or of the nearest earlier one that can take a marker."""
        blocks = self.blocks
        while index >= 0 and not blocks[index].markable:
            index -= 1
        return (index, WHOLE) if index >= 0 else None

    def tokens_at(self, place: Place) -> int:
        index, offset = place
        block = self.blocks[index]
        tokens = block.tokens
        if offset != WHOLE:
            tokens -= (len(block.text) - offset) // CHARS_PER_TOKEN
        if index >= self.history_start:
            return self.head_tokens + tokens
        return self.tools.tokens + tokens if index >= self.system_start else tokens

    def distance(self, start: Place, end: Place) -> int:
        """How many blocks, as sent, lie after `start` up to `end`."""
        blocks = end[0] - start[0]
        for index, cuts in self.cuts.items():
            blocks += sum(start <= (index, cut.offset) < end for cut in cuts)
        return blocks

    def key(self, place: Place) -> bytes:
        """Equal for two prompts only if the provider would take one prefix for the other."""
        index, offset = place
        end, form = self.blocks[index].digest, b""
        for divided, cuts in self.cuts.items():
            for cut in cuts:
                if (divided, cut.offset) < place:
                    form += cut.digest
                elif divided == index and cut.offset == offset:
                    end = cut.digest
        if index < self.history_start:
            before = self.tools.digest if index >= self.system_start else b""
            return self._digest(self._scopes[0] + before + end + form)
        calls = bisect_right(self.history.calls, index - self.history_start)
        form += b"".join(self.orders[:calls])
        return self._digest(self._scopes[1] + self.tools.digest + self.system.digest + end + form)
