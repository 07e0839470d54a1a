"""All that is known about a request before any decision: what it follows, and what is warm."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from xxhash import xxh3_64_digest

from langcache.engine import forms
from langcache.engine.hashing import encode
from langcache.engine.lineage import Lineage, Link, site_key
from langcache.engine.requests import Intent, Origin
from langcache.engine.routes import Route
from langcache.planning.order import arrange, order_of
from langcache.planning.prompt import WHOLE, Place, Prompt, Section
from langcache.planning.reuse import HEAD_LOST, HISTORY_LOST, INTACT
from langcache.providers.base import Items, Json
from langcache.state.records import Conversation, Digests, Form, Prefix, Site

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

TURNS_PROBED = 8
LONGEST_TAIL = 64
"""Blocks. To lose more than this is to lose the history."""
SHRUNK = 0.9


class Reading:
    """A request's sections as they came. Nothing in it depends on what was learned."""

    def __init__(
        self, engine: "Engine", route: Route, origin: Origin, body: Json, items: Items
    ) -> None:
        dialect, digest, read = route.dialect, engine.digest, engine.reader.read
        self.route, self.origin, self.body, self.items = route, origin, body, items
        self.root = root = digest(origin.tenant.encode())
        self.tools = read(dialect, root, "tools", items["tools"])[0]
        self.system = read(dialect, root, "system", items["system"])[0]
        self.history, self.seen_before = read(dialect, root, "messages", items["messages"])
        self.site = site_key(digest, origin, self.tools, self.system)
        self.lineage = Lineage(digest, origin, self.site, self.history)
        self.settings = {
            name: digest(route.key + encode(value))
            for name, value in dialect.settings(body, "media" in self.history.first).items()
        }
        scope = route.key + root
        full_scope = scope + encode(self.settings) if self.settings else scope
        self.scopes = full_scope if route.rules.settings_reach_head else scope, full_scope


class Survey:
    """Reads the store and changes nothing in it. Take the store's lock first."""

    def __init__(self, engine: "Engine", reading: Reading, intent: Intent, now: float) -> None:
        self._engine, self._memory = engine, engine.memory
        self.reading, self.route, self.now = reading, reading.route, now
        self.link = link = self._link(intent)
        self.previous = link.previous if link and link.continues else None
        self.site_key, self.site = self._site()
        self.items = reading.items
        self.prompt = prompt = self._form()
        self.digests = Digests(prompt.tools.digest, prompt.system.digest, prompt.history.digest)
        self.scale = self.route.scale
        if self.previous and self.previous.route == self.route.key:
            self.scale = self.previous.input_tokens / self.previous.estimate
        self.tokens = round(prompt.tokens * self.scale)

        self.end = prompt.markable(len(prompt.blocks) - 1)
        self.last_turn_end = next(self._turn_ends(len(prompt.history.blocks) + 1), None)
        self.keys: dict[Place, bytes] = {}
        self.seen: dict[Place, Prefix] = {}
        """The prefixes that were sent before, of those that were looked up."""
        self.compacted = intent.compacted or self._was_compacted()
        self.layers = self._layers()
        """Where other conversations may part from this one, each with a name for its kind."""
        self.warm = self._find_warm()
        self.outcome = self._outcome()
        """What this request left of the previous one, if that says something about the next."""
        self.lane_key = self._lane_key() if self.route.dialect.keyed else b""

    def look_up(self, place: Place) -> Prefix | None:
        if place not in self.keys:
            key = self.keys[place] = self.prompt.key(place)
            prefix = self._memory.prefixes.get(key)
            if self.link and (entry := self.link.previous.entry) and entry[0] == key:
                prefix = prefix if prefix and prefix.expires >= entry[1].expires else entry[1]
            if prefix:
                self.seen[place] = prefix
        return self.seen.get(place)

    def tokens_at(self, place: Place) -> int:
        return round(self.prompt.tokens_at(place) * self.scale)

    @property
    def warm_tokens(self) -> int:
        return min(self.tokens, self.seen[self.warm].tokens) if self.warm else 0

    @property
    def same_head(self) -> bool:
        """As the previous request's, and sent to the same place in the same way."""
        previous, digests = self.previous, self.digests
        return (
            previous is not None
            and (previous.digests.tools, previous.digests.system) == (digests.tools, digests.system)
            and (previous.route, previous.settings) == (self.route.key, self.reading.settings)
        )

    @property
    def resumed(self) -> Place | None:
        """An earlier turn with this head, in a conversation that has had another head since."""
        if self.same_head or not self.seen or (longest := max(self.seen)) in self.layers:
            return None
        return longest

    @property
    def kept_blocks(self) -> int:
        """How many blocks of the previous history this request sends again as they were."""
        if self.link is None:
            return 0
        sent, orders = self.link.previous.form.argument_orders, self.prompt.orders
        if orders[: len(sent)] == sent:
            return self.link.shared
        calls = zip(self.prompt.history.calls, orders, sent, strict=False)
        reordered = (index for index, ours, theirs in calls if ours != theirs)
        return min(self.link.shared, next(reordered, self.link.shared))

    def form(self) -> Form:
        start = self.prompt.history_start
        cuts = {index - start: cuts for index, cuts in self.prompt.cuts.items() if index >= start}
        return Form(self._tool_set, self._tool_order, self.prompt.orders, cuts)

    def commit_form(self) -> None:
        if self._divider:
            self._divider.commit()
        if self._new_tool_order:
            self._memory.tool_orders.put(self._tool_set, self._tool_order)

    def _link(self, intent: Intent) -> Link | None:
        lineage = self.reading.lineage
        if (found := lineage.find(self._memory.conversations, intent.compacted)) is None:
            return None
        previous, continues = found
        shared = lineage.shared_with(previous)
        if shared < previous.length and (text := self._engine.texts.get(previous.digests.messages)):
            shared = self.reading.history.shared_with(text)
        return Link(previous, continues, shared)

    def _site(self) -> tuple[bytes, Site]:
        """A conversation stays with the site where it began, whatever becomes of its head."""
        key = self.previous.site if self.previous else self.reading.site
        return key, self._memory.sites.get(key) or Site()

    def _form(self) -> Prompt:
        engine, reading, rules = self._engine, self.reading, self.route.rules
        reorders = engine.optimizes and engine.settings.reorder
        signed = rules.binds_thinking and "thinking" in reading.history.first
        # A form that thinking is bound to must outlive this process, so only requests that no
        # later one will follow may take a new one.
        may_go_on = bool(reading.tools.blocks or reading.origin.thread or self.site.continued)
        will_sign = rules.binds_thinking and may_go_on and self.route.dialect.thinks(reading.body)
        tools = self._ordered_tools(reorders, frozen=signed or will_sign)
        prompt = Prompt(
            tools, reading.system, reading.history, scopes=reading.scopes, digest=engine.digest
        )
        if reorders:
            prompt.orders = forms.argument_orders(reading.history, self.link)
        self._divider = None
        if engine.optimizes and engine.settings.divide and rules.divides:
            self._divider = forms.Divider(engine.digest, self._memory, engine.texts, self.site)
            self._divider.divide(prompt, self.link, reading.root, frozen=signed or will_sign)
        return prompt

    def _ordered_tools(self, reorders: bool, *, frozen: bool) -> Section:
        reading, tools = self.reading, self.reading.tools
        self._tool_set, self._tool_order, self._new_tool_order = b"", list[int](), False
        if not reorders or len(tools.blocks) < 2:
            return tools
        hashes = [block.own for block in tools.blocks]
        self._tool_set = self._engine.digest(reading.root + xxh3_64_digest(encode(sorted(hashes))))
        given = wanted = order_of(hashes)
        if self.link and self.link.previous.form.tool_set == self._tool_set and self.previous:
            wanted = self.link.previous.form.tool_order
        elif not frozen:
            wanted = self._memory.tool_orders.get(self._tool_set) or given
            self._new_tool_order = True
        self._tool_order = wanted
        if wanted == given:
            return tools
        self.items = self.items | {"tools": arrange(self.items["tools"], given, wanted)}
        read = self._engine.reader.read
        return read(self.route.dialect, reading.root, "tools", self.items["tools"])[0]

    def _was_compacted(self) -> bool:
        """By someone else: in one step the history lost its start, and the prompt shrank."""
        previous, history = self.previous, self.prompt.history
        if previous is None or self.link is None:
            return False
        if history.summaries and history.summaries[-1] >= self.link.shared:
            return True
        rewritten = self.link.shared < min(previous.length - 1, len(history.blocks) - 1)
        shrank = self.prompt.tokens < previous.estimate * SHRUNK
        return rewritten and shrank and not previous.rewritten

    def _layers(self) -> dict[Place, str]:
        prompt, layers = self.prompt, dict[Place, str]()
        start, system = prompt.history_start, prompt.system_start
        named = [(system - 1, "tools")]
        named += [(i, f"system {i - system}") for i in range(max(system, start - 3), start)]
        if not self.previous:
            opening = range(start, len(prompt.blocks) - 1)
            named += [
                (i, f"opening {min(i - start, 2)}") for i in (*opening[:2], *opening[2:][-1:])
            ]
            if self.reading.seen_before:
                named.append((start + self.reading.seen_before - 1, "shared history"))
            named.append((len(prompt.blocks) - 1, "opening, whole"))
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
        prompt, replies = self.prompt, self.prompt.history.replies
        for turn in range(len(replies) - 1, -1, -1):
            if replies[turn] <= before and (
                place := prompt.markable(prompt.history_start + replies[turn] - 1)
            ):
                yield place

    def _find_warm(self) -> Place | None:
        for place in self.layers:
            self.look_up(place)
        for place in self._probes():
            if (prefix := self.look_up(place)) and (prefix.expires or not self.same_head):
                break
        alive = [place for place, prefix in self.seen.items() if prefix.expires > self.now]
        return max(alive, default=None)

    def _probes(self) -> Iterator[Place]:
        """Where an entry of this conversation's may lie, the likeliest first."""
        prompt, previous = self.prompt, self.previous
        if self.end:
            yield self.end
        if previous and previous.entry and previous.entry_block < self.kept_blocks:
            yield prompt.history_start + previous.entry_block, WHOLE
        shared = self.kept_blocks if self.same_head else len(prompt.history.blocks)
        for before in dict.fromkeys([shared, min(shared, self.reading.seen_before)]):
            for _, place in zip(range(TURNS_PROBED), self._turn_ends(before), strict=False):
                yield place

    def _lane_key(self) -> bytes:
        """Requests that begin with the same tools, or else the same instructions, go together."""
        if self.previous and self.previous.lane:
            key = self.previous.lane[0]
        else:
            tools = self.prompt.tools
            key = self._engine.digest(tools.digest if tools.blocks else self.reading.site)
        self._memory.lanes.get(key)  # so that a rehearsal fetches it
        return key

    def _outcome(self) -> int | None:
        previous = self.previous
        if not previous or self.compacted or previous.route != self.route.key:
            return None
        if self.resumed:
            return INTACT
        if not self.same_head:
            return HEAD_LOST if previous.settings == self.reading.settings else HISTORY_LOST
        if self.prompt.turn <= previous.turn and self.kept_blocks:
            return None  # a retry, or a step back in time
        kept = self.kept_blocks
        lost = previous.length - kept
        return lost if lost <= LONGEST_TAIL and (kept or lost < 3) else HISTORY_LOST


def remember(engine: "Engine", survey: Survey, conversation: Conversation) -> None:
    """Store an answered request. Its predecessor stays, for a branch; the one before that goes."""
    table, previous = engine.memory.conversations, survey.previous
    conversation.keys = survey.reading.lineage.keys()
    if previous:
        conversation.earlier_keys = [key for key in previous.keys if key not in conversation.keys]
        for key in previous.earlier_keys:
            if (held := table.get(key)) and held.id == previous.id:
                table.drop(key)
    for key in conversation.keys:
        table.put(key, conversation)
