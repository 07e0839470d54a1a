"""Reads tools or messages into a Section, parsing only those that it has not met before."""

import threading
from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import ne
from typing import Any
from weakref import WeakValueDictionary

from xxhash import xxh3_64_intdigest

from langcache.engine.hashing import encode, encode_sorted
from langcache.planning.order import argument_order
from langcache.planning.prompt import CHARS_PER_TOKEN, Block, Digest, Role, Section
from langcache.providers.base import Dialect, Part
from langcache.state.texts import Texts

BLOCK_BYTES = 400  # a Block, its digest and its places in lists
SECTION_BYTES = 3000


class Reader:
    def __init__(self, digest: Digest, texts: Texts) -> None:
        self._digest = digest
        self._texts = texts
        self._by_start: WeakValueDictionary[int, Section] = WeakValueDictionary()
        self._lock = threading.Lock()

    def read(
        self, dialect: Dialect, root: bytes, role: Role, items: Sequence[Any]
    ) -> tuple[Section, int]:
        """The section, and how many of its blocks an earlier one began with.

        Items are compared by their serialised value: that is several times quicker than parsing
        them, sees the order of keys, and is not fooled by an edit in place.
        """
        if not items:
            return Section(digest=root), 0
        ids = list(map(xxh3_64_intdigest, map(encode, items)))
        starts = list(accumulate(ids, initial=hash((dialect, root, role))))[1:]
        known = next(filter(None, map(self._by_start.get, reversed(starts))), None)
        if known and known.ids == ids:
            return known, len(known.blocks)
        same = 0
        if known:
            same = next(compress(count(), map(ne, ids, known.ids)), min(len(ids), len(known.ids)))
        section = known.start(same) if known and same else Section(digest=root)
        for index in range(same, len(items)):
            for part in dialect.parts(role, items[index]):
                self._add(section, index, part)
        section.ids = ids
        with self._lock:
            for length in _anchors(len(ids)):
                self._by_start[starts[length - 1]] = section
        return section, section.shared_with(known) if known else 0

    def keep(self, section: Section) -> None:
        """Hold on to a section, to extend it or to compare the next request with it."""
        if section.blocks:
            text = section.tokens * CHARS_PER_TOKEN
            size = text + section.wide_bytes + len(section.blocks) * BLOCK_BYTES + SECTION_BYTES
            self._texts.put(section.digest, section, size)

    def _add(self, section: Section, item: int, part: Part) -> None:
        blocks, index = section.blocks, len(section.blocks)
        # The order of a schema's properties matters to the model.
        content = (encode if part.kind == "tool" else encode_sorted)(part.content)
        own = xxh3_64_intdigest(content)
        section.digest = self._digest(section.digest + own.to_bytes(8))
        if part.tokens is not None:
            text, tokens = "", part.tokens
        else:
            text = content.decode() if part.text is None else part.text
            tokens = len(text) // CHARS_PER_TOKEN + 1
            if not text.isascii():
                section.wide_bytes += 3 * len(text)
        if part.from_model and not (blocks and blocks[-1].from_model):
            section.replies.append(index)
        if part.arguments and (order := argument_order(part.arguments)):
            section.calls.append(index)
            section.orders.append(order)
        if part.marker is not None:
            section.marked_items.append(item)
            if part.marker:
                section.markers[index] = part.marker
        if part.kind == "summary":
            section.summaries.append(index)
        elif part.kind == "call" and part.name and not part.markable:
            section.sealed |= {part.name}
        section.first.setdefault(part.kind, index)
        blocks.append(
            Block(
                item,
                part.index,
                part.kind,
                part.from_model,
                own,
                section.digest,
                section.tokens + tokens,
                text,
                part.name,
                part.markable and part.name not in section.sealed,
                part.divisible,
            )
        )


def _anchors(length: int) -> list[int]:
    """The lengths under which to find a section: for a request that extends it, one that
    replaces its end, and one that parts from it anywhere."""
    return [*(1 << power for power in range(0, length.bit_length(), 2)), length - 1 or 1, length]
