"""Reads tools or messages into a Section, parsing only those that it has not met before."""

import threading
from collections import OrderedDict
from collections.abc import Generator, Sequence
from itertools import accumulate, compress, count
from operator import ne
from typing import Any
from weakref import ref

from xxhash import xxh3_64_intdigest

from langcache.engine.hashing import encode, encode_sorted, fingerprints
from langcache.planning.order import argument_order
from langcache.planning.prompt import CHARS_PER_TOKEN, Block, Digest, Role, Section
from langcache.providers.base import Dialect, Part
from langcache.state.texts import Texts

BLOCK_BYTES = 400  # a Block, its digest and its places in lists
SECTION_BYTES = 3000
SLICE = 150
"""Items: about a millisecond of parsing."""
STARTS_KEPT = 50_000
RENEW_S = 60


class Reader:
    def __init__(self, digest: Digest, texts: Texts) -> None:
        self._digest = digest
        self._texts = texts
        self._by_start: OrderedDict[int, ref[Section]] = OrderedDict()
        self._lock = threading.Lock()

    def read(
        self, dialect: Dialect, root: bytes, role: Role, items: Sequence[Any]
    ) -> Generator[None, None, tuple[Section, int]]:
        """The section, and how many of its blocks an earlier one began with. Yields now and then.

        Items are compared by their serialised value: that is many times quicker than parsing
        them, sees the order of keys, and is not fooled by an edit in place.
        """
        if not items:
            return Section(digest=root), 0
        ids = fingerprints(items)
        seed = hash((dialect, root, role))
        found = self._by_start.get(sum(ids, seed))
        if found and (whole := found()) and whole.ids == ids:
            return whole, len(whole.blocks)
        starts = list(accumulate(ids, initial=seed))
        known, same = None, 0
        for reference in filter(None, map(self._by_start.get, reversed(starts))):
            if known := reference():
                differing = compress(count(), map(ne, ids, known.ids))
                same = next(differing, min(len(ids), len(known.ids)))
                break
        section = known.start(same) if known and same else Section(digest=root)
        for index in range(same, len(items)):
            for part in dialect.parts(role, items[index]):
                self._add(section, index, part)
            if (index + 1 - same) % SLICE == 0:
                yield
        section.ids = ids
        self._index(section, starts)
        if known and same < len(known.ids):
            return section, section.shared_with(known)
        return section, len(known.blocks) if known else 0

    def read_now(self, dialect: Dialect, root: bytes, tools: Sequence[Any]) -> Section:
        steps = self.read(dialect, root, "tools", tools)
        try:
            while True:
                next(steps)
        except StopIteration as done:
            section: Section = done.value[0]
            return section

    def keep(self, name: bytes, section: Section, now: float) -> None:
        """Hold on to a section, to extend it or to compare the next request with it."""
        if section.blocks and (name != section.kept[0] or now - section.kept[1] > RENEW_S):
            section.kept = name, now
            text = section.tokens * CHARS_PER_TOKEN + section.wide_bytes
            self._texts.put(name, section, text + len(section.blocks) * BLOCK_BYTES + SECTION_BYTES)

    def _index(self, section: Section, starts: list[int]) -> None:
        """For a request that extends it, replaces its end, or parts from it anywhere."""
        length, reference, by_start = len(section.ids), ref(section), self._by_start
        sparse = [1 << power for power in range(0, length.bit_length(), 2)]
        with self._lock:
            for items in *sparse, length - 1 or 1, length:
                by_start[starts[items]] = reference
                by_start.move_to_end(starts[items])
            while len(by_start) > STARTS_KEPT:
                by_start.popitem(last=False)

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
        section.tokens += tokens
        section.first.setdefault(part.kind, index)
        blocks.append(
            Block(
                item,
                part.index,
                part.kind,
                part.from_model,
                own,
                section.digest,
                section.tokens,
                text,
                part.name,
                part.markable and part.name not in section.sealed,
                part.divisible,
            )
        )
