"""Chooses the form in which a prompt is sent: its orders, and where its texts are divided.

A form, once sent, is what the provider has cached and what signed thinking is bound to. So an
earlier choice always comes before a better one.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from xxhash import xxh3_64_digest

from langcache.engine.lineage import Link
from langcache.planning import division
from langcache.planning.prompt import Block, Cut, Digest, Prompt, Role, Section
from langcache.state.records import Memory, Site
from langcache.state.texts import Texts

DIVISIONS_KEPT = 16
BLOCKS_CONSIDERED = 4
"""In the system prompt, and again in the newest turn."""


def argument_orders(history: Section, link: Link | None) -> list[bytes]:
    """Each past tool call's arguments in the order last sent."""
    if link is None or not history.calls:
        return history.orders
    sent = link.previous.form.argument_orders[: bisect_left(history.calls, link.shared)]
    return sent + history.orders[len(sent) :]


class Divider:
    """Divides one prompt. It remembers nothing until `commit`."""

    def __init__(self, digest: Digest, memory: Memory, texts: Texts, site: Site) -> None:
        self._digest, self._memory, self._texts, self._site = digest, memory, texts, site
        self._lessons: list[Callable[[], object]] = []

    def divide(self, prompt: Prompt, link: Link | None, root: bytes, *, frozen: bool) -> None:
        """Set `prompt.cuts`. If `frozen`, only as these very blocks were divided before."""
        history, shared = prompt.history, link.shared if link else 0
        newest = history.reply_end(prompt.turn) + 1 if prompt.turn else 0
        for index in range(min(BLOCKS_CONSIDERED, len(prompt.system.blocks))):
            if cuts := self._cuts("system", prompt.system, index, root, frozen):
                prompt.cuts[prompt.system_start + index] = cuts
        carried = link.previous.form.cuts if link else {}
        found = {index: cuts for index, cuts in carried.items() if index < shared}
        if not link and newest:
            found[0] = self._cuts("messages", history, 0, root, frozen=True)
        start = max(newest, shared)
        for index in range(start, min(start + BLOCKS_CONSIDERED, len(history.blocks))):
            found[index] = self._cuts("messages", history, index, root, frozen)
        prompt.cuts |= {prompt.history_start + i: cuts for i, cuts in found.items() if cuts}

    def commit(self) -> None:
        for lesson in self._lessons:
            lesson()

    def _cuts(
        self, role: Role, section: Section, index: int, root: bytes, frozen: bool
    ) -> tuple[Cut, ...]:
        block = section.blocks[index]
        if not block.divisible or len(block.text) <= division.MIN_PIECE:
            return ()
        cuts = self._memory.cuts.get(block.digest)
        if cuts is None:
            before = section.blocks[index - 1].digest if index else root
            cuts = () if frozen else self._choose(role, block, before)
        self._lessons.append(partial(self._memory.cuts.put, block.digest, cuts))
        return cuts

    def _choose(self, role: Role, block: Block, before: bytes) -> tuple[Cut, ...]:
        text = block.text
        keys = [(before, hash(opening)) for opening in division.openings(text)]
        alike = self._cut(before, text, division.MIN_PIECE).digest
        known = self._memory.divisions.get(alike) or []
        longest_first = sorted(known, key=lambda cuts: -cuts[-1].offset)
        cuts = next((c for c in longest_first if self._fits(c[-1], before, text)), ())
        previous = cuts[-1].offset if cuts else 0

        sibling = next(filter(None, map(self._texts.get, keys)), "")
        offset = division.cut_before(text, division.common_prefix(text, sibling), previous)
        lines, times = self._site.varying_lines.get(role, (0, 0))
        if offset:
            self._lessons.append(partial(self._note_lines, role, text, offset))
        elif times > 1 and not cuts:  # a new document in a familiar template
            offset = division.cut_before(text, division.start_of_last(text, lines), 0)
        elif cuts:
            self._lessons.append(partial(self._note_lines, role, text, previous))
        if offset and len(cuts) < division.MAX_CUTS:
            cuts = (*cuts, self._cut(before, text, offset))

        if cuts:
            latest = [cuts, *(other for other in known if other != cuts)][:DIVISIONS_KEPT]
            self._lessons.append(partial(self._memory.divisions.put, alike, latest))
        self._lessons.append(partial(self._keep_text, keys, text))
        return cuts

    def _fits(self, cut: Cut, before: bytes, text: str) -> bool:
        return cut.offset < len(text.rstrip()) and cut == self._cut(before, text, cut.offset)

    def _cut(self, before: bytes, text: str, offset: int) -> Cut:
        return Cut(offset, self._digest(before + xxh3_64_digest(text[:offset].encode())))

    def _note_lines(self, role: Role, text: str, offset: int) -> None:
        lines = division.lines_after(text, offset)
        last, times = self._site.varying_lines.get(role, (0, 0))
        habit = lines == last and lines <= division.MAX_GUESSED_LINES
        self._site.varying_lines[role] = lines, times + 1 if habit else 1

    def _keep_text(self, keys: list[tuple[bytes, int]], text: str) -> None:
        # Each key can be the last to hold the text, so the oldest carries its whole weight.
        for key in keys[1:]:
            self._texts.put(key, text, 200)
        self._texts.put(keys[0], text, text.__sizeof__())
