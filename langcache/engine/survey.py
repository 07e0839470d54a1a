"""All that is known about a request before any decision: what it follows, and what is warm."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from langcache.engine.reading import Reading
from langcache.engine.requests import Intent
from langcache.engine.shape import Shape
from langcache.engine.sites import Arrival
from langcache.planning.prompt import Place
from langcache.planning.reuse import HEAD_LOST, HISTORY_LOST, INTACT
from langcache.state.records import Digests, Prefix, Site

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

TURNS_PROBED = 8
LONGEST_TAIL = 64
"""Blocks. To lose more than this is to lose the history."""
SHRUNK = 0.9
WHOLE_OPENING = "opening, whole"


class Survey:
    """Reads the store and changes nothing in it. Take the store's lock first."""

    def __init__(
        self,
        engine: "Engine",
        reading: Reading,
        intent: Intent,
        now: float,
        *,
        as_given: bool = False,
    ) -> None:
        self._memory = memory = engine.memory
        self.reading, self.route, self.now = reading, reading.route, now
        self.link = link = reading.lineage.find(
            memory.conversations, engine.texts, intent.compacted
        )
        self.previous = previous = link.previous if link and link.continues else None
        self.arrival: Arrival | None = None
        if previous:  # it stays with the site where it began, whatever becomes of its head
            self.site_key, self.site = previous.site, memory.sites.get(previous.site) or Site(now)
        else:
            self.arrival = Arrival(
                memory, engine.digest, reading.origin, reading.site, reading.system, now
            )
            self.site_key, self.site = self.arrival.key, self.arrival.site
        self.shape = Shape(engine, reading, link, self.site, self.site_key, as_given=as_given)
        self.prompt = prompt = self.shape.prompt
        tools, system = prompt.tools.digest, prompt.system.digest
        history = reading.lineage.name(len(prompt.history.blocks) - 1)
        self.digests = Digests(engine.digest(tools), engine.digest(tools + system), history)
        self.scale = self.route.scale
        self.same_head = False
        """As the previous request's, and sent to the same place in the same way."""
        if previous and previous.route == self.route.key:
            self.scale = previous.input_tokens / previous.estimate
            same_system = previous.digests.system == self.digests.system
            self.same_head = same_system and previous.settings == reading.settings
        self.tokens = round(prompt.tokens * self.scale)
        self.kept_blocks = self._kept_blocks()
        """How many blocks of the previous history this request sends again as they were."""
        self.compacted = intent.compacted or self._was_compacted()

        self.end = prompt.markable(len(prompt.blocks) - 1)
        self.last_turn_end = next(self._turn_ends(len(prompt.history.blocks)), None)
        known = previous.length if previous else 0
        self._forks = known < reading.seen_before < len(prompt.history.blocks)
        """Another request went as far as this one into new history, and then another way."""
        self.layers = self._layers()
        """Where other conversations may part from this one, each with a name for its kind."""
        self._keys: dict[Place, bytes] = {}
        self.seen: dict[Place, Prefix] = {}
        """The prefixes that were sent before, of those that were looked up."""
        self.warm = self._find_warm(extended=intent.kind == "summary")
        self.warm_tokens = min(self.tokens, self.seen[self.warm].tokens) if self.warm else 0
        self.outcome = self._outcome()
        """What this request left of the previous one, if that says something about the next."""
        self.senders = {
            prefix.sender: (site, now - prefix.sent_at)
            for prefix in self.seen.values()
            if prefix.sender
            and prefix.sender != self.site_key
            and (site := memory.sites.get(prefix.sender))
        }
        """Other sites whose first request this one builds on, and how long ago they sent it."""
        self.lane_key = self._lane_key(engine) if self.route.dialect.keyed else b""

    def key(self, place: Place) -> bytes:
        if place not in self._keys:
            self._keys[place] = self.prompt.key(place)
        return self._keys[place]

    def sender(self, place: Place) -> bytes | None:
        return self.site_key if self.layers.get(place) == WHOLE_OPENING else None

    def tokens_at(self, place: Place) -> int:
        return round(self.prompt.tokens_at(place) * self.scale)

    @property
    def reshaped(self) -> bool:
        """It holds thinking, and is not sent in the form in which it came."""
        prompt, reading = self.prompt, self.reading
        same = prompt.tools is reading.tools and prompt.orders == reading.history.orders
        return "thinking" in reading.history.first and (bool(prompt.cuts) or not same)

    @property
    def resumed(self) -> Place | None:
        """An earlier turn with this head, in a conversation that has had another head since."""
        if self.same_head or not self.seen or (longest := max(self.seen)) in self.layers:
            return None
        return longest

    @property
    def steps_back(self) -> bool:
        """It retries, edits or branches from an earlier turn, so it has no new reply."""
        prompt, previous = self.prompt, self.previous
        no_new_reply = self.kept_blocks > prompt.history.reply_end(prompt.turn) or not prompt.turn
        return previous is not None and prompt.turn <= previous.turn and no_new_reply

    def _kept_blocks(self) -> int:
        if self.link is None:
            return 0
        sent, orders = self.link.previous.form.argument_orders, self.prompt.orders
        if orders[: len(sent)] == sent:
            return self.link.shared
        calls = zip(self.prompt.history.calls, orders, sent, strict=False)
        reordered = (index for index, ours, theirs in calls if ours != theirs)
        return min(self.link.shared, next(reordered, self.link.shared))

    def _was_compacted(self) -> bool:
        """By someone else: in one step the history lost its start, and the prompt shrank."""
        previous, history = self.previous, self.prompt.history
        if previous is None or self.link is None:
            return False
        if history.summaries and history.summaries[-1] >= self.link.shared:
            return True
        shrank = self.prompt.tokens < previous.estimate * SHRUNK and not previous.rewritten
        return shrank and self.link.shared < min(previous.length, len(history.blocks)) - 1

    def _layers(self) -> dict[Place, str]:
        prompt = self.prompt
        layers: dict[Place, str] = {}
        start, system = prompt.history_start, prompt.system_start
        named = [(system - 1, "tools")]
        named += [(i, f"system {i - system}") for i in range(max(system, start - 3), start)]
        if not self.previous:
            opening = range(start, len(prompt.blocks) - 1)
            ends = *opening[:2], *opening[2:][-1:]
            named += [(index, f"opening {min(index - start, 2)}") for index in ends]
        if self._forks:
            named.append((start + self.reading.seen_before - 1, "shared history"))
        if not self.previous:
            named.append((len(prompt.blocks) - 1, WHOLE_OPENING))
        for index, name in named:
            if place := prompt.markable(index):
                layers[place] = name if place[0] >= start else layers.get(place, name)
        for index, cuts in prompt.cuts.items():
            if index < start or not self.previous:
                for rank, cut in enumerate(cuts[:-4:-1]):
                    layers[index, cut.offset] = f"{prompt.role(index)} divided {rank}"
        return layers

    def _turn_ends(self, before: int) -> Iterator[Place]:
        """Where earlier requests ended, latest first, within the first `before` blocks."""
        prompt = self.prompt
        for reply in reversed(prompt.history.replies):
            if reply <= before and (place := prompt.markable(prompt.history_start + reply - 1)):
                yield place

    def _find_warm(self, extended: bool) -> Place | None:
        previous, found = self.previous, None
        for place in self._probes(extended):
            if (prefix := self._look_up(place)) and (prefix.expires or not self.same_head):
                found = place if prefix.expires > self.now else None
                break
        same_minute = previous is not None and previous.rhythm.started // 60 == self.now // 60
        self.steady = bool(
            found
            and self.same_head
            and same_minute
            and not self._forks
            and found not in self.layers
        )
        """Its layers lie inside a warm entry and were looked at just now, so they need not be."""
        if self.steady:
            return found
        for place in self.layers:
            self._look_up(place)
        return max(
            (p for p, prefix in self.seen.items() if prefix.expires > self.now), default=None
        )

    def _probes(self, extended: bool) -> Iterator[Place]:
        """Where an entry of this conversation's may lie, the longest first."""
        prompt, previous = self.prompt, self.previous
        if self.end:
            yield self.end
        if extended and (before := prompt.markable(len(prompt.blocks) - 2)):
            yield before  # the last request, with an instruction added
        shared = self.kept_blocks if self.same_head else len(prompt.history.blocks)
        turn_ends = islice(self._turn_ends(shared), TURNS_PROBED)
        entry = previous.entries.get(self.route.key) if previous else None
        own = entry.place if entry and entry.place[0] < prompt.history_start + shared else None
        for place in turn_ends:
            if own and own > place:
                yield own
                own = None
            yield place
        if own:
            yield own

    def _look_up(self, place: Place) -> Prefix | None:
        key = self.key(place)
        prefix = self._memory.prefixes.get(key)
        entry = self.link.previous.entries.get(self.route.key) if self.link else None
        if entry and entry.key == key and (prefix is None or prefix.expires < entry.prefix.expires):
            prefix = entry.prefix
        if prefix:
            self.seen[place] = prefix
        return prefix

    def _lane_key(self, engine: "Engine") -> bytes:
        """Requests that begin with the same tools, or else the same instructions, go together."""
        if self.previous and self.previous.lane:
            key = self.previous.lane[0]
        else:
            tools = self.prompt.tools
            key = engine.digest(tools.digest if tools.blocks else self.reading.site)
        self._memory.lanes.get(key)  # so that a rehearsal fetches it
        return key

    def _outcome(self) -> int | None:
        previous, kept = self.previous, self.kept_blocks
        if not previous or self.compacted or previous.route != self.route.key:
            return None
        if not self.same_head:
            if self.resumed:
                return INTACT
            return HEAD_LOST if previous.settings == self.reading.settings else HISTORY_LOST
        if self.steps_back:
            return None
        lost = previous.length - kept
        return lost if lost <= LONGEST_TAIL and (kept or lost < 3) else HISTORY_LOST
