"""A request as a model reads it, whatever its wire format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgspec
from xxhash import xxh3_128

from langcache.testing.billing import Usage
from langcache.testing.exchange import Json

CHARS_PER_TOKEN = 4
MEDIA_TOKENS = 1000
SECTIONS = ("tools", "system", "messages")


def tokens(chars: int) -> int:
    """Count the tokens of so many characters."""
    return -(-chars // CHARS_PER_TOKEN)


def dumps(value: Any) -> str:
    """Write compact JSON, with keys in their given order."""
    return msgspec.json.encode(value).decode()


def canonical(value: Any) -> str:
    """JSON that does not depend on the order of keys."""
    return msgspec.json.encode(value, order="sorted").decode()


def fingerprint(value: Any) -> str:
    """Hash a JSON value."""
    return xxh3_128(msgspec.json.encode(value)).hexdigest()


def media(value: Any) -> str:
    """Text that stands for an image or a file: particular to it, and of a fixed size."""
    return fingerprint(value) * (MEDIA_TOKENS * CHARS_PER_TOKEN // 32)


def without(block: Json, *names: str) -> Json:
    """Copy an object without these fields."""
    return {name: value for name, value in block.items() if name not in names}


@dataclass(slots=True)
class Block:
    """The smallest piece that can carry a marker. `text` is counted; `label` only has to match."""

    section: str
    role: str
    kind: str
    text: str
    path: str = ""
    ttl: str | None = None  # of its marker, if it has one
    label: str = ""
    message: int = -1
    bound: str | None = None  # what Claude's later thinking is bound to, where that is not `text`

    def head(self) -> bytes:
        """What must match before the block's text, in a prefix's hash."""
        return f"\0{self.role}\0{self.kind}\0{self.label}\0".encode()


@dataclass
class Prompt:
    """What a model reads.

    `settings` holds, for each section, the values whose change loses it and all after it.
    """

    model: str
    scope: str
    blocks: list[Block]
    settings: dict[str, Json] = field(default_factory=dict)
    stream: bool = False
    max_tokens: int | None = None
    forced_tool: tuple[str, Json] | None = None
    schema: Json | None = None
    thinks: bool = False
    tools: list[str] = field(default_factory=list)  # the names of those that the model may call
    with_cleared: list[Block] = field(default_factory=list)  # `blocks`, and those no longer shown
    uncached_tokens: int = 0  # rendered after all the blocks
    notes: Json = field(default_factory=dict)  # what an endpoint needs again for its answer

    @cached_property
    def ends(self) -> list[int]:
        """The tokens up to the end of each block."""
        return [tokens(chars) for chars in accumulate(len(block.text) for block in self.blocks)]

    @property
    def tokens(self) -> int:
        return (self.ends[-1] if self.blocks else 0) + self.uncached_tokens

    @cached_property
    def markers(self) -> list[int]:
        """The positions of the blocks that are marked."""
        return [index for index, block in enumerate(self.blocks) if block.ttl]

    @cached_property
    def digests(self) -> list[bytes]:
        """The hash of everything up to the end of each block."""
        digests = []
        for hasher, block in self._walk():
            hasher.update(block.text.encode())
            digests.append(hasher.digest())
        return digests

    def steps(self, size: int) -> list[bytes]:
        """The hash of everything up to each multiple of `size` tokens."""
        digests, room = [], size * CHARS_PER_TOKEN
        for hasher, block in self._walk():
            start = 0
            while len(block.text) - start >= room:
                hasher.update(block.text[start : start + room].encode())
                digests.append(b"step" + hasher.digest())
                start, room = start + room, size * CHARS_PER_TOKEN
            hasher.update(block.text[start:].encode())
            room -= len(block.text) - start
        return digests

    def usage(self, hit: int, last_long: int, last: int, long_ttl: str) -> Usage:
        """Count it by the last block read, written for `long_ttl`, and written. -1 is none."""
        blocks = hit, max(hit, last_long), max(hit, last)
        read, long_end, end = (self.ends[index] if index >= 0 else 0 for index in blocks)
        return Usage(self.tokens, read, end - read, long_end - read, long_ttl)

    def section_digest(self, section: str) -> str:
        """Hash the blocks of one section."""
        blocks = [(block.label, block.text) for block in self.blocks if block.section == section]
        return fingerprint(blocks)

    def _walk(self) -> Iterator[tuple[xxh3_128, Block]]:
        hasher, section = xxh3_128(f"{self.scope}\0{self.model}".encode()), ""
        for block in self.blocks:
            if block.section != section:
                section = block.section
                reached = SECTIONS[: SECTIONS.index(section) + 1]
                hasher.update(msgspec.json.encode([self.settings.get(name) for name in reached]))
            hasher.update(block.head())
            yield hasher, block
