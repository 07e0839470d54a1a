"""Chooses the form in which a prompt is sent: its orders, and where its texts are divided.

A form, once sent, is what the provider has cached and what signed thinking is bound to. So an
earlier choice always comes before a better one.
"""

from bisect import bisect_left
from typing import TYPE_CHECKING

from langcache.engine.divider import Divider
from langcache.engine.hashing import encode
from langcache.engine.lineage import Link
from langcache.engine.reading import Reading
from langcache.planning.order import arrange, order_of
from langcache.planning.prompt import Prompt, Section
from langcache.state.records import Form, Site

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

_AS_GIVEN: list[int] = []


class Shape:
    """It remembers nothing until `commit`."""

    def __init__(
        self,
        engine: "Engine",
        reading: Reading,
        link: Link | None,
        site: Site,
        site_key: bytes,
        *,
        as_given: bool,
    ) -> None:
        self._engine, self._reading = engine, reading
        self.items = reading.items
        self._tool_set, self._tool_order, self._shares_order = b"", _AS_GIVEN, False
        self._divider: Divider | None = None
        frozen = reading.route.rules.binds_thinking and _holds_or_awaits_thinking(reading)
        if frozen and link and not link.continues:
            link = None
        changes = engine.optimizes and not as_given
        reorders = changes and engine.settings.reorder
        tools, history = reading.tools, reading.history
        if reorders and len(tools.blocks) > 1:
            tools = self._ordered_tools(link, frozen)
        self.prompt = prompt = Prompt(tools, reading.system, history, reading.scopes, engine.digest)
        if reorders and link and history.calls:
            sent = link.previous.form.argument_orders[: bisect_left(history.calls, link.shared)]
            prompt.orders = sent + history.orders[len(sent) :]
        if changes and engine.settings.divide and reading.route.rules.divides:
            self._divider = Divider(engine, site, site_key + reading.route.key, reading.root)
            self._divider.divide(prompt, link, reading.origin, frozen=frozen)

    def commit(self) -> None:
        if self._divider:
            self._divider.commit()
        if self._shares_order:
            self._engine.memory.tool_orders.put(self._tool_set, self._tool_order)

    def form(self) -> Form:
        start = self.prompt.history_start
        cuts = {index - start: cuts for index, cuts in self.prompt.cuts.items() if index >= start}
        return Form(self._tool_set, self._tool_order, self.prompt.orders, cuts)

    def _ordered_tools(self, link: Link | None, frozen: bool) -> Section:
        engine, reading, tools = self._engine, self._reading, self._reading.tools
        if tools.as_set is None:
            hashes = [block.own for block in tools.blocks]
            tools.as_set = engine.digest(reading.root + encode(sorted(hashes))), order_of(hashes)
        self._tool_set, given = tools.as_set
        wanted = given
        if link and link.continues and link.previous.form.tool_set == self._tool_set:
            wanted = link.previous.form.tool_order
        elif not frozen:
            wanted = engine.memory.tool_orders.get(self._tool_set) or given
            self._shares_order = True
        self._tool_order = wanted
        if wanted == given:
            return tools
        self.items = self.items | {"tools": arrange(self.items["tools"], given, wanted)}
        return engine.reader.read_now(reading.route.dialect, reading.root, self.items["tools"])


def _holds_or_awaits_thinking(reading: Reading) -> bool:
    """A form that thinking is bound to would have to outlive this process's memory of it."""
    return "thinking" in reading.history.first or reading.route.dialect.thinks(reading.body)
