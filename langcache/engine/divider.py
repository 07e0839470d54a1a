"""Finds where a prompt's texts start to vary, and divides them there."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from xxhash import xxh3_64_digest

from langcache.engine.lineage import Link
from langcache.engine.requests import Origin
from langcache.planning import division
from langcache.planning.pauses import ENOUGH
from langcache.planning.prompt import Block, Cut, Prompt, Role, Section
from langcache.state.records import Site

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

DIVISIONS_KEPT = 16
KEY_BYTES = 400
BLOCKS_CONSIDERED = 4
"""In the system prompt, and again in the newest turn."""


class Divider:
    """Divides one prompt. It remembers nothing until `commit`."""

    def __init__(self, engine: "Engine", site: Site, scope: bytes, root: bytes) -> None:
        self._digest, self._memory, self._texts = engine.digest, engine.memory, engine.texts
        self._site, self._scope, self._root = site, scope, root
        self._is_shared = engine.store.shared
        self._lessons: list[Callable[[], object]] = []

    def divide(self, prompt: Prompt, link: Link | None, origin: Origin, *, frozen: bool) -> None:
        """Set `prompt.cuts`. If `frozen`, only as these very blocks were divided before."""
        self._prompt, self._link, self._origin, self._frozen = prompt, link, origin, frozen
        for index in range(min(BLOCKS_CONSIDERED, len(prompt.system.blocks))):
            if cuts := self._cuts("system", prompt.system, index):
                prompt.cuts[prompt.system_start + index] = cuts
        if link:
            for index, cuts in link.previous.form.cuts.items():
                if index < link.shared:
                    prompt.cuts[prompt.history_start + index] = cuts
        if link and link.continues:
            return  # no other request has this history, so none could read a piece of it
        # The first request of this conversation: its last turn, or else its first, as sent then.
        history = prompt.history
        start = history.reply_end(prompt.turn) + 1 if prompt.turn and link else 0
        end = history.replies[0] if prompt.turn and not link else len(history.blocks)
        for index in range(start, min(start + BLOCKS_CONSIDERED, end)):
            if cuts := self._cuts("messages", history, index):
                prompt.cuts[prompt.history_start + index] = cuts

    def commit(self) -> None:
        lessons, self._lessons = self._lessons, []  # they refer back to us, and so to the text
        for lesson in lessons:
            lesson()

    def _cuts(self, role: Role, section: Section, index: int) -> tuple[Cut, ...]:
        block = section.blocks[index]
        if not block.divisible or len(block.text) <= division.MIN_PIECE:
            return ()
        key = self._digest(self._scope + block.digest)
        if (cuts := self._memory.cuts.get(key)) is None:
            before = section.blocks[index - 1].digest if index else self._root
            cuts = () if self._frozen else self._choose(role, block, before)
        self._lessons.append(partial(self._memory.cuts.put, key, cuts))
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
        varies_at = 0 if sibling == text else division.common_prefix(text, sibling)
        if self._is_shared:
            varies_at = max(varies_at, self._varies_elsewhere(alike, before, text))
        least = self._least_piece()
        offset = division.cut_before(text, varies_at, previous, least)
        lines, times = self._site.varying_lines.get(role, (0, 0))
        if offset:
            self._lessons.append(partial(self._note_lines, role, text, offset))
        elif times > 1 and not cuts:  # a new document in a familiar template
            offset = division.cut_before(text, division.start_of_last(text, lines), 0, least)
        elif cuts:
            self._lessons.append(partial(self._note_lines, role, text, previous))
        if offset and len(cuts) < division.MAX_CUTS:
            cuts = (*cuts, self._cut(before, text, offset))

        if cuts:
            latest = [cuts, *(other for other in known if other != cuts)][:DIVISIONS_KEPT]
            self._lessons.append(partial(self._memory.divisions.put, alike, latest))
        self._lessons.append(partial(self._keep_text, keys, text))
        return cuts

    def _least_piece(self) -> int:
        site, prompt, link = self._site, self._prompt, self._link
        replaced = link is not None and link.continues  # so the history is lost in any case
        hinted = bool(self._origin.thread or prompt.tools.blocks) and site.calls < ENOUGH
        return division.least_piece(
            goes_on=(site.continued or hinted) and not replaced,
            history_tokens=site.ceiling - prompt.head_tokens,
        )

    def _varies_elsewhere(self, alike: bytes, before: bytes, text: str) -> int:
        """By the last line ends of the latest such text on any worker, as hashes of it so far."""
        ends = [self._cut(before, text, offset) for offset in division.last_line_ends(text)]
        theirs = self._memory.line_ends.get(alike) or []
        self._lessons.append(partial(self._memory.line_ends.put, alike, ends))
        if ends == theirs:
            return 0
        return next((cut.offset for cut in theirs if self._fits(cut, before, text)), 0)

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
        # The longest opening is the last that another text replaces, so it carries the weight.
        for key in keys[1:]:
            self._texts.put(key, text, KEY_BYTES)
        self._texts.put(keys[0], text, KEY_BYTES + sys.getsizeof(text))
