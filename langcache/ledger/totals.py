"""Sums over records, kept for each combination of keys in bounded memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from langcache.ledger.labels import BUILT_IN, Cell, cell_reader
from langcache.ledger.records import Call

OTHER = "(other)"


class CallTotals(Struct, gc=False):
    """Sums over calls. Unknown values add nothing, and are counted."""

    calls: int = 0
    failed: int = 0
    repaired: int = 0
    priced: int = 0
    unpriced: int = 0
    incomplete: int = 0
    without_write_count: int = 0
    assumed: int = 0
    switches: int = 0
    compactions: int = 0
    input_tokens: int = 0
    read_tokens: int = 0
    write_tokens: int = 0
    output_tokens: int = 0
    readable_tokens: int = 0
    """The input of calls whose provider reports reads, pings and prewarms aside."""
    hit_tokens: int = 0
    priced_tokens: int = 0
    cost_usd: float = 0.0
    input_cost_usd: float = 0.0
    uncached_input_cost_usd: float = 0.0
    stock_usd: float = 0.0
    without_stock_usd: float = 0.0
    """What was paid for the input of calls that have no estimate for that policy."""
    optimize_usd: float = 0.0
    without_optimize_usd: float = 0.0
    append_only_usd: float = 0.0
    without_append_only_usd: float = 0.0

    @classmethod
    def sum(cls, parts: Iterable["CallTotals"]) -> Self:
        """Add up several totals."""
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    def add(self, call: Call) -> None:
        """Count one record."""
        self.calls += 1
        if call.error is not None:  # each failed attempt at a call repeats the flags below
            self.failed += 1
        else:
            self.switches += call.switched_from is not None
            self.compactions += call.repinned
        self.repaired += call.repaired is not None
        self.assumed += call.assumed
        self.incomplete += bool(call.incomplete)
        tokens = call.input_tokens or 0
        wanted = tokens if call.kind in ("call", "summary") else 0
        self.input_tokens += tokens
        self.output_tokens += call.output_tokens or 0
        if (written := call.write_tokens) is not None:
            self.write_tokens += written
        elif tokens:
            self.without_write_count += 1
        if (read := call.read_tokens) is not None:
            self.read_tokens += read
            self.readable_tokens += wanted
            self.hit_tokens += read if read < wanted else wanted
        if (cost := call.cost_usd) is None:
            self.unpriced += 1
            return
        if tokens or cost:
            self.priced += 1
        self.cost_usd += cost
        if (paid := call.input_cost_usd) is None:
            return
        self.priced_tokens += wanted
        self.input_cost_usd += paid
        self.uncached_input_cost_usd += call.uncached_input_cost_usd or 0.0
        if (estimate := call.stock_input_cost_usd) is None:
            self.without_stock_usd += paid
        else:
            self.stock_usd += estimate
        if (estimate := call.optimize_input_cost_usd) is None:
            self.without_optimize_usd += paid
        else:
            self.optimize_usd += estimate
        if (estimate := call.append_only_input_cost_usd) is None:
            self.without_append_only_usd += paid
        else:
            self.append_only_usd += estimate

    @property
    def known_read_tokens(self) -> int | None:
        """The tokens read, or `None` if no provider reported its reads."""
        return self.read_tokens if self.read_tokens or self.readable_tokens else None

    @property
    def known_write_tokens(self) -> int | None:
        """The tokens written, or `None` if the only sign of them is a missing count."""
        return None if self.without_write_count and not self.write_tokens else self.write_tokens


class Breakdown:
    """Totals for each combination of the keys' values, up to a limit.

    At the limit, the key with the most values is closed: its costliest values keep exact totals,
    and all others count as `OTHER` from then on. Before that, each key in `aging` loses its
    least recent values to the name given there, and stays open.
    """

    def __init__(
        self, keys: Sequence[str], limit: int, aging: Mapping[str, str] | None = None
    ) -> None:
        built_in = [key for key in BUILT_IN if key in keys]
        labels = [key for key in dict.fromkeys(keys) if key not in BUILT_IN]
        self.keys = (*built_in, *labels)
        self.cells: dict[Cell, CallTotals] = {}
        self._cell_of = cell_reader(built_in, labels)
        self._limit = limit
        self._aging = {self.keys.index(key): name for key, name in (aging or {}).items()}
        self._closed: dict[int, set[str | None]] = {}

    def add(self, call: Call) -> None:
        """Count a record in its cell, and make room if the cells are too many."""
        cell = self._cell_of(call)
        for index, kept in self._closed.items():
            if cell[index] not in kept:
                cell = _with(cell, index, OTHER)
        if (totals := self.cells.get(cell)) is None:
            totals = self.cells[cell] = CallTotals()
        elif self._aging:  # a live ledger: the cell moves to the end, and reports keep the old one
            totals = self.cells[cell] = replace(self.cells.pop(cell))
        totals.add(call)
        if len(self.cells) > self._limit:
            self._shrink()

    def _shrink(self) -> None:
        aging = list(self._aging)
        while len(self.cells) > self._limit * 3 // 4:  # room to spare, so that this is rare
            if aging:
                self._age(aging.pop(0))
                continue
            widths = [len(set(values)) for values in zip(*self.cells, strict=True)]
            index = widths.index(max(widths))
            if index not in self._aging or not self._age(index):
                self._close(index)

    def _age(self, index: int) -> bool:
        """Fold the less recent half of a key's values into one. False if it had none to lose."""
        name = self._aging[index]
        latest = dict.fromkeys(cell[index] for cell in reversed(self.cells))
        values = [value for value in latest if value not in (None, name, OTHER)]
        self._fold(index, {None, OTHER, *values[: (len(values) + 1) // 2]}, name)
        return len(values) > 1

    def _close(self, index: int) -> None:
        costs: defaultdict[str | None, float] = defaultdict(float)
        for cell, totals in self.cells.items():
            costs[cell[index]] += totals.cost_usd
        costs.pop(OTHER, None)
        ranked = sorted(costs, key=costs.__getitem__, reverse=True)
        self._closed[index] = set(ranked[: len(ranked) // 2])
        self._fold(index, self._closed[index], OTHER)

    def _fold(self, index: int, kept: set[str | None], name: str) -> None:
        groups: defaultdict[Cell, list[CallTotals]] = defaultdict(list)
        for cell, totals in self.cells.items():
            groups[cell if cell[index] in kept else _with(cell, index, name)].append(totals)
        self.cells = {
            cell: CallTotals.sum(group) if group[1:] else group[0] for cell, group in groups.items()
        }


def _with(cell: Cell, index: int, value: str) -> Cell:
    return (*cell[:index], value, *cell[index + 1 :])
