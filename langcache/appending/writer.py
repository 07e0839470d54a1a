"""Writes the chosen arrangement onto a copy of a request."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from langcache.appending import clocks, wording
from langcache.appending.forms import Forms, with_texts
from langcache.appending.spans import Found, SystemText
from langcache.appending.units import fences_around, fences_in
from langcache.planning.prompt import CHARS_PER_TOKEN, Prompt
from langcache.providers.base import Items, Json
from langcache.records.replies import readings_in


class Tail(NamedTuple):
    """What will not come again, and so is added to the latest turn after the markers are placed."""

    text: str = ""
    tools: Sequence[Json] = ()

    @property
    def tokens(self) -> int:
        return (len(self.text) + len(str(self.tools or ""))) // CHARS_PER_TOKEN


class Turns:
    """The history's items, and where in them each turn can take something more."""

    def __init__(self, forms: Forms, prompt: Prompt, items: Sequence[Json]) -> None:
        self._forms, self._history, self._items = forms, prompt.history, items
        self.latest = prompt.turn

    def end(self, turn: int) -> int | None:
        """Find the last item before a turn's reply. `None` if that item is the model's."""
        history = self._history
        stop = history.replies[turn] if turn < self.latest else len(history.blocks)
        last = history.blocks[stop - 1]
        return None if not stop or last.from_model else last.item

    def slot(self, turn: int) -> int | None:
        """Find the turn's last item that holds the user's words or a tool's result."""
        history, end = self._history, self.end(turn)
        start = history.blocks[history.reply_end(turn)].item + 1 if turn else 0
        items = range(end, start - 1, -1) if end is not None else ()
        return next((index for index in items if is_input(self._items[index])), None)

    def has_results(self, turn: int) -> bool:
        slot = self.slot(turn)
        return slot is not None and self._forms.has_results(self._items[slot])

    def open(self, *, after_results: bool) -> int | None:
        """Find the latest turn that can take text."""
        turns = (turn for turn in range(self.latest, -1, -1) if self.slot(turn) is not None)
        return next((turn for turn in turns if after_results or not self.has_results(turn)), None)


def is_input(item: Json) -> bool:
    """Whether an item on the user's side is not an instruction of the application's own."""
    return item.get("role") not in ("system", "developer") and "_update" not in item.get("type", "")


class Writer:
    """Builds one request from the application's."""

    def __init__(self, forms: Forms, items: Items, turns: Turns) -> None:
        self._forms, self._items, self._turns = forms, dict(items), turns
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._offers: dict[int, list[Json]] = defaultdict(list)
        self._clocks: list[tuple[str, list[str], str]] = []
        self._block = ""
        self.readings: list[str] = []
        self.offered: list[Json] = []
        self.tail = Tail()

    def move(self, text: SystemText, moved: Sequence[Found], suffix: str) -> None:
        """Put a pointer in place of each span, and word its block."""
        tags = [wording.tag_of(suffix, number) for number in range(len(moved))]
        pointers = [(each.lines, wording.pointer(t)) for each, t in zip(moved, tags, strict=True)]
        self._items["system"] = with_texts(self._items["system"], iter(text.replaced(pointers)))
        fences, blocks = fences_in(text.whole), []
        for each, tag in zip(moved, tags, strict=True):
            own, around = text.text(each.lines), fences_around(text.chars(each.lines), fences)
            opening, closing = wording.frame(tag, own, around)
            words, readings = clocks.split(own) if each.span.is_clock else ([], [])
            if readings:
                self._clocks.append((opening, words, closing))
                self.readings += readings
            else:
                blocks.append(opening + own + closing)
        self._block = "\n".join(blocks)

    @property
    def clock_words(self) -> str:
        """The words around the readings."""
        return "\0".join(word for _, words, _ in self._clocks for word in words)

    def stamp(self, replies: Sequence[Mapping[str, Any]], turn: int, of: str) -> bool:
        """Put back the readings that earlier turns were sent with, and the current ones in `turn`.

        Returns whether the latest turn got any. A tool's result needs none while they hold.
        """
        last = None
        for earlier, readings in readings_in(islice(replies, turn), of):
            if clocks.are_readings(readings, len(self.readings)):
                self._texts[earlier].append(self._clock_text(last := readings))
        if last == self.readings and self._turns.has_results(turn):
            return False
        self._texts[turn].append(self._clock_text(self.readings))
        return turn == self._turns.latest

    def place_block(self, turn: int, *, with_clocks: bool) -> None:
        """Put the block in its turn. In the latest it will not come again, so it joins the tail."""
        blocks = [self._clock_text(self.readings)] * with_clocks + [self._block]
        text = "\n".join(filter(None, blocks))
        if text and turn == self._turns.latest:
            self.tail = self.tail._replace(text=text)
        elif text:
            self._texts[turn].append(text)

    def offer(self, turns: Mapping[int, int], *, go_last: bool) -> None:
        """Take the tools at these indexes out of the list, and offer each in its turn."""
        tools = self._items["tools"]
        self._items["tools"] = [tool for index, tool in enumerate(tools) if index not in turns]
        for index in sorted(turns, key=lambda index: tools[index]["name"]):
            self._offers[turns[index]].append(tools[index])
            self.offered.append(tools[index])
        if go_last:
            self.tail = self.tail._replace(tools=self._offers.pop(self._turns.latest, []))

    def body(self, given: Json) -> Json:
        """Build the request so far, without its tail."""
        forms, turns, items = self._forms, self._turns, self._items["messages"]
        runs: dict[int, list[Json]] = {}
        for turn, texts in self._texts.items():
            if (slot := turns.slot(turn)) is not None:
                runs[slot] = with_blocks(forms, items[slot], texts)
        for turn, tools in self._offers.items():
            end = turns.end(turn)
            assert end is not None
            runs[end] = [*runs.get(end, [items[end]]), forms.offer(tools)]
        messages = [each for at, item in enumerate(items) for each in runs.get(at, (item,))]
        return forms.dialect.assemble(given, self._items | {"messages": messages})

    def _clock_text(self, readings: Iterable[str]) -> str:
        left = iter(readings)
        return "\n".join(
            opening + clocks.joined(words, list(islice(left, len(words) - 1))) + closing
            for opening, words, closing in self._clocks
        )


def with_blocks(forms: Forms, item: Json, texts: Sequence[str]) -> list[Json]:
    """Put blocks into the item that `Turns.slot` chose."""
    if forms.has_results(item):
        return forms.with_text(item, "\n".join(texts) + wording.AFTER_RESULTS)
    # Some servers join the parts of a message with nothing between them.
    return forms.with_text(item, "\n".join(texts) + "\n\n")


def with_tail(forms: Forms, body: Json, tail: Tail) -> Json:
    """Add the tail to a request whose markers are in place."""
    items = list(body[forms.history_key])
    if tail.text:
        slot = next(at for at in reversed(range(len(items))) if is_input(items[at]))
        items[slot : slot + 1] = with_blocks(forms, items[slot], [tail.text])
    if tail.tools:
        items.append(forms.offer(tail.tools))
    return body | {forms.history_key: items}
