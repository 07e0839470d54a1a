"""A request as a cache sees it: a run of blocks, in one shape for every provider."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.msgpack import encode
from msgspec.structs import replace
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
_item = attrgetter("item")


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
    set_name: bytes = b""
    """For tools: a digest of that, fit to leave the process."""
    order: list[int] = []
    """For tools: where each stands, taking them in sorted order."""

    def tokens_before(self, index: int) -> int:
        """Estimate the tokens of the blocks before this one."""
        return self.blocks[index - 1].tokens if index else 0

    def sizes(self) -> list[int]:
        """Estimate the tokens of each block."""
        ends = [0, *(block.tokens for block in self.blocks)]
        return [end - start for start, end in pairwise(ends)]

    def start(self, items: int) -> "Section":
        """Make a new section of the first `items` items, for the parser to extend."""
        end = bisect_left(self.blocks, items, key=_item)
        calls = bisect_left(self.calls, end)
        return Section(
            digest=self.blocks[end - 1].digest,
            tokens=self.blocks[end - 1].tokens,
            blocks=self.blocks[:end],
            replies=self.replies[: bisect_left(self.replies, end)],
            calls=self.calls[:calls],
            orders=self.orders[:calls],
            marked_items=self.marked_items[: bisect_left(self.marked_items, items)],
            markers={at: ttl for at, ttl in self.markers.items() if at < end}
            if self.markers
            else {},
            first={kind: index for kind, index in self.first.items() if index < end},
            summaries=self.summaries[: bisect_left(self.summaries, end)],
            texts=self.texts[: bisect_left(self.texts, end)],
            sealed=self.sealed,
            wide_bytes=self.wide_bytes,
        )

    def shared_with(self, other: "Section") -> int:
        """Count the blocks that both begin with."""
        ours, theirs = self.blocks, other.blocks
        both = range(min(len(ours), len(theirs)))
        return bisect_left(both, True, key=lambda index: ours[index].digest != theirs[index].digest)

    def reply_end(self, turn: int) -> int:
        """Find the last block of the `turn`th reply, counting from 1. Turn 0 gives block 0."""
        if not turn:
            return 0
        index = self.replies[turn - 1]
        while index + 1 < len(self.blocks) and self.blocks[index + 1].from_model:
            index += 1
        return index


def text_hash(speaker: str, text: str) -> int:
    """Hash a plain text, in the same way on every provider."""
    return xxh3_64_intdigest(text.encode(), xxh3_64_intdigest(speaker.encode()))


class Cut(NamedTuple):
    """A line end at which a text block is sent as two, with a digest fit to leave the process."""

    offset: int
    digest: bytes


class Prefix(Struct, frozen=True, gc=False):
    """A prompt up to one place."""

    place: Place
    key: bytes
    """Names its content, in any layout."""
    tokens: int
    """An estimate."""
    layout: int
    """Two prefixes with one key are the same to a provider only if this is equal too."""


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
    head: bytes
    """A digest of the system prompt and the tools, in any order."""
    end: Place | None
    """Where the longest prefix ends that is worth writing."""
    head_end: Place | None
    given_markers: dict[Place, int]
    """The TTLs of the caller's markers, each moved back to a block that can take it."""
    prefixes: "Prefixes"

    @classmethod
    def of(
        cls,
        tools: Section,
        system: Section,
        history: Section,
        *,
        digest: Digest,
        blocks: list[Block] | None = None,
        **fields: Any,
    ) -> "Prompt":
        """Join the sections. `fields` may give a layout other than the application's."""
        blocks = tools.blocks + system.blocks + history.blocks if blocks is None else blocks
        start, head_tokens = len(tools.blocks) + len(system.blocks), tools.tokens + system.tokens
        given: dict[Place, int] = {}
        for section, first in (tools, 0), (system, len(tools.blocks)), (history, start):
            for index, ttl in section.markers.items():
                if place := last_markable(blocks, first + index):
                    given[place] = max(ttl, given.get(place, 0))
        prompt = cls(
            tools=tools,
            system=system,
            history=history,
            blocks=blocks,
            system_start=len(tools.blocks),
            history_start=start,
            head_tokens=head_tokens,
            tokens=head_tokens + history.tokens,
            turn=len(history.replies),
            digest=digest,
            head=digest(tools.set_digest + system.digest),
            end=None,
            head_end=last_markable(blocks, start - 1),
            given_markers=given,
            prefixes=_NO_PREFIXES,
            orders=fields.pop("orders", history.orders),
            **fields,
        )
        return replace(prompt, end=prompt.request_end(len(blocks)), prefixes=Prefixes(prompt))

    def changed(self, **changes: Any) -> "Prompt":
        """Copy the prompt with other tools, cuts, orders or `open_turn`."""
        fields = {name: getattr(self, name) for name in _GIVEN_FIELDS} | changes
        return Prompt.of(fields.pop("tools"), self.system, self.history, **fields)

    def request_end(self, length: int) -> Place | None:
        """Find where a request of this conversation with so many blocks ended its write."""
        blocks, index = self.blocks, length - 1
        while self.open_turn and index >= self.history_start and blocks[index].from_user:
            index -= 1
        return (
            (index, WHOLE)
            if index >= 0 and blocks[index].markable
            else last_markable(blocks, index)
        )

    def sections(self) -> tuple[tuple[Role, Section, int], ...]:
        """List each section, with the index of its first block."""
        return (
            ("tools", self.tools, 0),
            ("system", self.system, self.system_start),
            ("messages", self.history, self.history_start),
        )

    def markable(self, index: int) -> Place | None:
        """Find the end of this block, or of the nearest earlier one that can take a marker."""
        return last_markable(self.blocks, index)

    def cut(self, index: int, offset: int) -> Cut:
        """Name a line end in a block's text."""
        return Cut(offset, self.digest(self.piece_digest(index, offset)))

    def piece_digest(self, index: int, offset: int) -> bytes:
        """Hash a text up to an offset as a block that ends there, so that each reads the other."""
        block = self.blocks[index]
        first = index in (self.system_start, self.history_start)
        before = self.root if first else self.blocks[index - 1].digest
        return self.digest(before + text_hash(block.speaker, block.text[:offset]).to_bytes(8))

    def distance(self, start: Place, end: Place) -> int:
        """Count the blocks, as sent, that lie after `start` up to `end`."""
        blocks = end[0] - start[0]
        for index, cuts in self.cuts.items():
            blocks += sum(start <= (index, cut) < end for cut in cuts)
        return blocks


class Prefixes(dict[Place, Prefix]):
    """A prompt's prefixes by their places, each worked out when it is first asked for."""

    __slots__ = ("_prompt",)

    def __init__(self, prompt: Prompt) -> None:
        """`prompt` must not refer to this, or the cycle would keep its text in memory."""
        self._prompt = prompt

    def __missing__(self, place: Place) -> Prefix:
        prompt, (index, offset) = self._prompt, place
        block, tools = prompt.blocks[index], prompt.tools
        tokens, end = block.tokens, block.digest
        if offset != WHOLE:
            tokens -= (len(block.text) - offset) // CHARS_PER_TOKEN
            end = prompt.piece_digest(index, offset)
        if index >= prompt.history_start:
            tokens += prompt.head_tokens
            named = prompt.scopes[1] + tools.set_digest + prompt.system.digest + end
        else:
            tokens += tools.tokens * (index >= prompt.system_start)
            # The end of the tools is named by their set, whatever their order.
            named = prompt.scopes[0] + tools.set_digest + end * (index != prompt.system_start - 1)
        cuts = []
        for at, offsets in prompt.cuts.items():
            cuts += [(at, cut) for cut in offsets if (at, cut) < place]
        calls = bisect_right(prompt.history.calls, index - prompt.history_start)
        layout = xxh3_64_intdigest(encode((tools.order, cuts)) + b"".join(prompt.orders[:calls]))
        prefix = self[place] = Prefix(place, prompt.digest(named), tokens, layout)
        return prefix


def last_markable(blocks: list[Block], index: int) -> Place | None:
    """Find the end of the last block, up to `index`, that can take a marker."""
    while index >= 0 and not blocks[index].markable:
        index -= 1
    return (index, WHOLE) if index >= 0 else None


_NO_PREFIXES = Prefixes.__new__(Prefixes)
_GIVEN_FIELDS = (
    *("tools", "orders", "cuts", "digest", "root", "settings", "scopes", "requested_ttl"),
    *("thinks", "sets_thinking", "open_turn", "seen_before"),
)
