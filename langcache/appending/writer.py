"""Writes the chosen arrangement onto a copy of a request."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from langcache.appending import wording
from langcache.appending.clocks import Stamp, masked
from langcache.appending.forms import Forms, with_texts
from langcache.appending.spans import Found, SystemText
from langcache.appending.units import fences_around, fences_in
from langcache.planning.prompt import CHARS_PER_TOKEN, Prompt
from langcache.providers.base import Items, Json
from langcache.records.replies import Metadata, Readings, readings_in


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
        self._offered: list[Json] = []
        self.tail = Tail()

    def move(
        self, text: SystemText, moved: Sequence[Found], suffix: str, turn: int, stamp: Stamp | None
    ) -> None:
        """Put a pointer in place of each span, and its block in `turn`, or a clock's in `stamp`."""
        tags = [wording.tag_of(suffix, number) for number in range(len(moved))]
        pointers = [(each.lines, wording.pointer(t)) for each, t in zip(moved, tags, strict=True)]
        self._items["system"] = with_texts(self._items["system"], iter(text.replaced(pointers)))
        fences, blocks = fences_in(text.whole), []
        for each, tag in zip(moved, tags, strict=True):
            own, around = text.text(each.lines), fences_around(text.chars(each.lines), fences)
            opening, closing = wording.frame(tag, own, around)
            if stamp and each.span.is_clock and masked(own) != own:
                stamp.add(opening, own, closing)
            else:
                blocks.append(opening + own + closing)
        if blocks and turn == self._turns.latest:
            self.tail = Tail("\n".join(blocks) + wording.CLOSING)
        elif blocks:
            self._texts[turn].append("\n".join(blocks) + wording.CLOSING)

    def stamp(
        self, stamp: Stamp, replies: Sequence[Metadata], turn: int, of: str
    ) -> Readings | None:
        """Put back the readings that earlier turns were sent with, and the current ones in `turn`.

        Returns any that the latest turn got. A tool's result needs none while they hold.
        """
        last = None
        for earlier, readings in readings_in(replies[:turn], of):
            if stamp.takes(readings):
                self._texts[earlier].insert(0, stamp.text(last := readings))
        if last == stamp.readings and self._turns.has_results(turn):
            return None
        self._texts[turn].insert(0, stamp.text(stamp.readings))
        return Readings(stamp.readings, of) if turn == self._turns.latest else None

    def offer(self, turns: Mapping[int, int], *, go_last: bool) -> None:
        """Take the tools at these indexes out of the list, and offer each in its turn."""
        tools = self._items["tools"]
        self._items["tools"] = [tool for index, tool in enumerate(tools) if index not in turns]
        for index in sorted(turns, key=lambda index: tools[index]["name"]):
            self._offers[turns[index]].append(tools[index])
            self._offered.append(tools[index])
        if go_last:
            self.tail = self.tail._replace(tools=self._offers.pop(self._turns.latest, []))

    def body(self, given: Json) -> Json:
        """Build the request so far, without its tail."""
        texts = {self._turns.slot(turn): each for turn, each in self._texts.items()}
        tools = {self._turns.end(turn): each for turn, each in self._offers.items()}
        history = []
        for at, item in enumerate(self._items["messages"]):
            history.append(item)
            self._add(history, texts.get(at, ()), tools.get(at, ()))
        return self._forms.dialect.assemble(given, self._items | {"messages": history})

    def finish(self, body: Json) -> Json:
        """Add the tail to the request, once its markers are in place."""
        if any(self.tail):
            items = self._forms.dialect.split(body)
            assert items
            history = list(items["messages"])
            self._add(history, filter(None, [self.tail.text]), self.tail.tools)
            body = self._forms.dialect.assemble(body, {**items, "messages": history})
        return self._forms.finish(body, self._offered) if self._offered else body

    def _add(self, history: list[Json], texts: Iterable[str], tools: Sequence[Json]) -> None:
        """Add to the last turn of `history`, so that a tail which stays is sent again as it was."""
        for text in texts:
            at = next(at for at in reversed(range(len(history))) if is_input(history[at]))
            # Some servers join the parts of a message with nothing between them.
            ending = wording.AFTER_RESULTS if self._forms.has_results(history[at]) else "\n\n"
            history[at : at + 1] = self._forms.with_text(history[at], text + ending)
        if tools:
            history.append(self._forms.offer(tools))
