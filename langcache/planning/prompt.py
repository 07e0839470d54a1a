"""A request as a cache sees it: a run of blocks, in one shape for every provider."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.msgpack import encode
from xxhash import xxh3_64_intdigest

CHARS_PER_TOKEN = 4
"""The usual rule for English. Each route's own counts correct it: see `RouteState.scale`."""
WHOLE = 1 << 60

Digest = Callable[[bytes], bytes]
Place = tuple[int, int]
"""Where a prefix ends: a block's index, and an offset in its text or `WHOLE`."""
Cuts = dict[int, tuple[int, ...]]
"""By block: the offsets at which its text is divided."""
Role = Literal["tools", "system", "messages"]
Kind = Literal["tool", "text", "call", "result", "thinking", "media", "summary", "other"]


class Block(Struct, gc=False):
    """The smallest part of a prompt that can end a cached prefix."""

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
    speaker: str = ""
    """Of a plain text, whose hash it seeds."""

    @property
    def from_user(self) -> bool:
        """Whether it is neither the model's nor a tool's."""
        return self.kind in ("text", "media") and not (self.from_model or self.name)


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
    texts: list[int] = []
    """The application's texts that are long enough to divide."""
    sealed: frozenset[str] = frozenset()
    """The ids of tool calls that take no marker, and nor do their results."""
    wide_bytes: int = 0
    """At most this much memory goes to text beyond one byte a character."""
    tokens: int = 0
    label: str = ""
    """For tools and system: what tells them from those of other prompts at one call site."""
    set_digest: bytes = b""
    """For tools: a digest of them in any order."""
    order: list[int] = []
    """For tools: where each stands, taking them in sorted order."""

    def tokens_before(self, index: int) -> int:
        return self.blocks[index - 1].tokens if index else 0

    def sizes(self) -> list[int]:
        """Estimate the tokens of each block."""
        ends = [0, *(block.tokens for block in self.blocks)]
        return [end - start for start, end in pairwise(ends)]

    def start(self, items: int) -> "Section":
        """A new section of the first `items` items, for the parser to extend."""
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
            texts=self.texts[: bisect_left(self.texts, end)],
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


def text_hash(speaker: str, text: str) -> int:
    return xxh3_64_intdigest(text.encode(), xxh3_64_intdigest(speaker.encode()))


class Cut(NamedTuple):
    """A line end at which a text block is sent as two, with a digest fit to leave the process."""

    offset: int
    digest: bytes


class Prompt(Struct, frozen=True, kw_only=True, eq=False):
    """A request's three sections end to end, with the layout in which they are sent."""

    tools: Section
    system: Section
    history: Section
    blocks: list[Block]
    system_start: int
    history_start: int
    head_tokens: int
    tokens: int
    turn: int
    """How many replies it holds."""
    orders: list[bytes]
    """The order of the arguments of each of `history.calls`."""
    cuts: Cuts = {}
    digest: Digest
    root: bytes = b""
    """A digest of the tenant, from which each section's chain of digests starts."""
    settings: dict[str, bytes] = {}
    """Digests of what else must stay the same for the history to be read."""
    scopes: tuple[bytes, bytes] = (b"", b"")
    """What else must match, for a hit in the head and for one in the history."""
    requested_ttl: int | None = None
    """The TTL that the caller chose for the request as a whole."""
    thinks: bool = False
    """The reply may hold thinking that is bound to this prompt."""
    sets_thinking: bool = False
    """The caller has said how the model is to think."""
    open_turn: bool = False
    """Text that will not come again is sent before the user's latest words, so no request of this
    conversation can write them."""
    seen_before: int = 0
    """How many blocks of history another request of this process began with."""
    known_keys: dict[Place, bytes] = {}
    """Spares `key` the hashing when it is asked again."""

    @classmethod
    def of(cls, tools: Section, system: Section, history: Section, **fields: Any) -> "Prompt":
        """The prompt as the application wrote it."""
        head_tokens = tools.tokens + system.tokens
        return cls(
            tools=tools,
            system=system,
            history=history,
            blocks=tools.blocks + system.blocks + history.blocks,
            system_start=len(tools.blocks),
            history_start=len(tools.blocks) + len(system.blocks),
            head_tokens=head_tokens,
            tokens=head_tokens + history.tokens,
            turn=len(history.replies),
            orders=history.orders,
            **fields,
        )

    @property
    def end(self) -> Place | None:
        """Where the longest prefix ends that is worth writing."""
        return self._request_end(len(self.blocks) - 1)

    @property
    def head_end(self) -> Place | None:
        return self.markable(self.history_start - 1)

    def head_digest(self) -> bytes:
        """Of the system prompt and the tools, in any order."""
        return self.digest(self.tools.set_digest + self.system.digest)

    def turn_ends(self, before: int) -> Iterator[Place]:
        """Where earlier requests ended, latest first, within the first `before` history blocks."""
        for reply in reversed(self.history.replies):
            if reply <= before and (place := self._request_end(self.history_start + reply - 1)):
                yield place

    def _request_end(self, index: int) -> Place | None:
        while self.open_turn and index >= self.history_start and self.blocks[index].from_user:
            index -= 1
        return self.markable(index)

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

    def given_markers(self) -> dict[Place, int]:
        """The TTLs of the caller's markers, each moved back to a block that can take it."""
        markers: dict[Place, int] = {}
        for _, section, start in self.sections():
            for index, ttl in section.markers.items():
                if place := self.markable(start + index):
                    markers[place] = max(ttl, markers.get(place, 0))
        return markers

    def markable(self, index: int) -> Place | None:
        """The end of this block, or of the nearest earlier one that can take a marker."""
        blocks = self.blocks
        while index >= 0 and not blocks[index].markable:
            index -= 1
        return (index, WHOLE) if index >= 0 else None

    def cut(self, index: int, offset: int) -> Cut:
        return Cut(offset, self.digest(self._piece_digest(index, offset)))

    def _piece_digest(self, index: int, offset: int) -> bytes:
        """That of a block which ends there, so that one can be read as the other."""
        block = self.blocks[index]
        first = index in (self.system_start, self.history_start)
        before = self.root if first else self.blocks[index - 1].digest
        return self.digest(before + text_hash(block.speaker, block.text[:offset]).to_bytes(8))

    def has_place(self, place: Place) -> bool:
        index, offset = place
        if offset == WHOLE:
            return index < len(self.blocks) and self.blocks[index].markable
        return offset in self.cuts.get(index, ())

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
            blocks += sum(start <= (index, cut) < end for cut in cuts)
        return blocks

    def key(self, place: Place) -> bytes:
        """Names the content up to `place`, in any layout."""
        if key := self.known_keys.get(place):
            return key
        index, offset = place
        if offset != WHOLE:
            end = self._piece_digest(index, offset)
        else:
            end = self.blocks[index].digest if index != self.system_start - 1 else b""
        if index < self.history_start:
            before = self.scopes[0] + self.tools.set_digest
        else:
            before = self.scopes[1] + self.tools.set_digest + self.system.digest
        key = self.known_keys[place] = self.digest(before + end)
        return key

    def layout_hash(self, place: Place) -> int:
        """Two prefixes with one key are the same to a provider only if this is equal too."""
        cuts = [(at, cut) for at, cuts in self.cuts.items() for cut in cuts if (at, cut) < place]
        layout = encode((self.tools.order, cuts))
        if self.orders:
            calls = bisect_right(self.history.calls, place[0] - self.history_start)
            layout += b"".join(self.orders[:calls])
        return xxh3_64_intdigest(layout)
