"""Parses a request's body into a Prompt, reading only the items that it has not met before."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import ref

from xxhash import xxh3_64_intdigest

from langcache.engine.io import IO
from langcache.planning.context import Origin, Route
from langcache.planning.division import MIN_PIECE
from langcache.planning.hashing import encode, encode_sorted, fingerprints
from langcache.planning.order import argument_order, common_length, order_of
from langcache.planning.prompt import (
    CHARS_PER_TOKEN,
    Block,
    Digest,
    Prompt,
    Role,
    Section,
    text_hash,
)
from langcache.planning.sites import label_of
from langcache.providers.base import Dialect, Json, Part

SLICE = 150
"""Items: about a millisecond of parsing, after which an event loop gets a turn."""
STARTS_KEPT = 50_000
"""Bounds the index of parsed sections. One that falls out of it is parsed again."""


class Parser:
    """Turns bodies into prompts. It reuses sections for as long as the store holds their text."""

    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        self._by_start: OrderedDict[int, ref[Section]] = OrderedDict()

    async def parse(
        self, dialect: Dialect, route: Route, origin: Origin, body: Json, io: IO
    ) -> Prompt | None:
        """Parse a body. `None` if the provider holds the history, so that we cannot see it."""
        items, digest = dialect.split(body), self._digest
        if not items or not items["messages"]:
            return None
        root = digest(origin.tenant.encode())
        tools, _ = await self._section(dialect, root, "tools", items["tools"], io)
        system, _ = await self._section(dialect, root, "system", items["system"], io)
        history, seen = await self._section(dialect, root, "messages", items["messages"], io)
        named = dialect.settings(body, "media" in history.first)
        settings = {name: digest(route.key + encode(each)) for name, each in named.items()}
        scope = route.key + root
        full_scope = scope + encode(settings) if settings else scope
        return Prompt.of(
            tools,
            system,
            history,
            digest=digest,
            root=root,
            settings=settings,
            scopes=(full_scope if route.rules.settings_reach_head else scope, full_scope),
            requested_ttl=dialect.request_ttl(body),
            thinks=route.rules.binds_thinking and dialect.thinks(body),
            sets_thinking=route.rules.binds_thinking and dialect.sets_thinking(body),
            seen_before=seen,
        )

    async def _section(
        self, dialect: Dialect, root: bytes, role: Role, items: Sequence[Any], io: IO
    ) -> tuple[Section, int]:
        """The section, and how many of its blocks an earlier one began with.

        Items are compared by their serialised value: that is many times quicker than parsing
        them, sees the order of keys, and is not fooled by an edit in place.
        """
        if not items:
            return Section(digest=root), 0
        ids = fingerprints(items)
        starts = list(accumulate(ids, initial=hash((dialect, root, role))))
        found = self._by_start.get(starts[-1])
        if found and (whole := found()) and whole.ids == ids:
            return whole, len(whole.blocks)
        known, same = None, 0
        for reference in filter(None, map(self._by_start.get, reversed(starts))):
            if known := reference():
                same = common_length(ids, known.ids)
                break
        section = known.start(same) if known and same else Section(digest=root)
        for index in range(same, len(items)):
            for part in dialect.parts(role, items[index]):
                self._add(section, index, part)
            if (index + 1 - same) % SLICE == 0:
                await io.let_others_run()
        section.ids = ids
        if role != "messages":
            section.label = label_of(role, section)
        if role == "tools":
            tools = [(block.name or "", block.own) for block in section.blocks]
            section.set_digest = self._digest(root + encode(sorted(tools)))
            section.set_name = self._digest(section.set_digest)
            section.order = order_of(tools)
        self._index(section, starts)
        if known and same < len(known.ids):
            return section, section.shared_with(known)
        return section, len(known.blocks) if known else 0

    def _index(self, section: Section, starts: list[int]) -> None:
        """For a request that extends it, replaces its end, or parts from it anywhere."""
        length, reference, by_start = len(section.ids), ref(section), self._by_start
        sparse = [1 << power for power in range(0, length.bit_length(), 2)]
        # Each step is atomic, so threads need no lock, and a lost race only costs a parse.
        for items in *sparse, length - 1 or 1, length:
            by_start.pop(starts[items], None)
            by_start[starts[items]] = reference
        while len(by_start) > STARTS_KEPT:
            by_start.popitem(last=False)

    def _add(self, section: Section, item: int, part: Part) -> None:
        blocks, index = section.blocks, len(section.blocks)
        match part.content:
            case (str(speaker), str(words)) if words is part.text:
                content, own = b"", text_hash(speaker, words)
                if len(words) > MIN_PIECE and not part.from_model:
                    section.texts.append(index)
            case _:
                # The order of a schema's properties matters to the model.
                content = (encode if part.kind == "tool" else encode_sorted)(part.content)
                speaker, own = "", xxh3_64_intdigest(content)
        section.digest = self._digest(section.digest + own.to_bytes(8))
        if part.tokens is not None:
            text, tokens = "", part.tokens
        else:
            text = content.decode() if part.text is None else part.text
            tokens = len(text) // CHARS_PER_TOKEN + 1
            if not text.isascii():
                section.wide_bytes += 3 * len(text)
        _list_part(section, item, part)
        section.tokens += tokens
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
                speaker,
            )
        )


def _list_part(section: Section, item: int, part: Part) -> None:
    """Enter the part that is to be a section's next block in its lists of replies and the like."""
    blocks, index = section.blocks, len(section.blocks)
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
