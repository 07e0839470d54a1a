"""Running totals, and the report that shows them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from msgspec import Struct

from langcache.ledger.records import Call

Label = Literal["thread", "node", "model", "provider", "kind"]
LABELS: tuple[Label, ...] = get_args(Label)
Cell = tuple[str | None, ...]  # a value for each label


class Totals(Struct):
    """Sums over calls. Unknown values add nothing, and are counted."""

    calls: int = 0
    failed: int = 0
    priced: int = 0
    unpriced: int = 0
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

    def add(self, call: Call) -> None:
        tokens = call.input_tokens or 0
        wanted = tokens if call.kind in ("call", "summary") else 0
        self.calls += 1
        if call.error is None:  # each failed attempt at a call repeats these marks
            self.switches += call.switched_from is not None
            self.compactions += call.repinned
        else:
            self.failed += 1
        self.assumed += call.assumed
        self.without_write_count += bool(tokens) and call.write_tokens is None
        self.input_tokens += tokens
        self.read_tokens += call.read_tokens or 0
        self.write_tokens += call.write_tokens or 0
        self.output_tokens += call.output_tokens or 0
        if call.read_tokens is not None:
            self.readable_tokens += wanted
            self.hit_tokens += min(call.read_tokens, wanted)
        if call.cost_usd is None:
            self.unpriced += 1
            return
        self.priced += bool(tokens or call.cost_usd)
        self.cost_usd += call.cost_usd
        if call.input_cost_usd is not None:
            self.priced_tokens += wanted
            self.input_cost_usd += call.input_cost_usd
            self.uncached_input_cost_usd += call.uncached_input_cost_usd or 0.0

    @property
    def known_read_tokens(self) -> int | None:
        return self.read_tokens if self.read_tokens or self.readable_tokens else None

    @property
    def known_write_tokens(self) -> int | None:
        return None if self.without_write_count and not self.write_tokens else self.write_tokens

    def merge(self, other: "Totals") -> "Totals":
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        return self


def cell_of(call: Call) -> Cell:
    return call.thread, call.node, call.model, call.provider, call.kind


class Report:
    """A snapshot of the ledger. A sum in dollars is `None` if no call in it has a known price."""

    def __init__(self, calls: Iterable[Call], cells: Mapping[Cell, Totals]) -> None:
        self.calls = list(calls)
        """The latest records, oldest first. The totals also cover earlier ones."""
        self._cells = cells
        self.totals = Totals()
        for totals in cells.values():
            self.totals.merge(totals)

    @property
    def cost_usd(self) -> float | None:
        return self._known(self.totals.cost_usd)

    @property
    def input_cost_usd(self) -> float | None:
        return self._known(self.totals.input_cost_usd)

    @property
    def uncached_input_cost_usd(self) -> float | None:
        return self._known(self.totals.uncached_input_cost_usd)

    @property
    def saved_usd(self) -> float | None:
        """Against no caching, net of write premiums, pings and storage."""
        return self._known(self.totals.uncached_input_cost_usd - self.totals.input_cost_usd)

    @property
    def hit_rate(self) -> float | None:
        """The share of input tokens read from a cache, where the provider reports reads."""
        if self.totals.readable_tokens:
            return self.totals.hit_tokens / self.totals.readable_tokens
        return None if self.totals.calls else 0.0

    @property
    def effective_input_price(self) -> float | None:
        """Dollars paid for a million input tokens."""
        tokens = self.totals.priced_tokens
        return self.totals.input_cost_usd / tokens * 1e6 if tokens else None

    def where(self, **labels: object) -> "Report":
        """Narrow to one `thread`, `node`, `model`, `provider` or `kind`, or several at once."""
        wanted = [
            (_index(label), None if value is None else str(value))
            for label, value in labels.items()
        ]

        def matches(cell: Cell) -> bool:
            return all(cell[index] == value for index, value in wanted)

        return Report(
            (call for call in self.calls if matches(cell_of(call))),
            {cell: totals for cell, totals in self._cells.items() if matches(cell)},
        )

    def by(self, label: Label) -> "dict[str | None, Report]":
        """One report for each `thread`, `node`, `model`, `provider` or `kind`."""
        index = _index(label)
        calls: defaultdict[str | None, list[Call]] = defaultdict(list)
        cells: defaultdict[str | None, dict[Cell, Totals]] = defaultdict(dict)
        for call in self.calls:
            calls[cell_of(call)[index]].append(call)
        for cell, totals in self._cells.items():
            cells[cell[index]][cell] = totals
        return {value: Report(calls[value], group) for value, group in cells.items()}

    def __str__(self) -> str:
        from langcache.ledger.table import render

        return render(self)

    __repr__ = __str__

    def _known(self, usd: float) -> float | None:
        return None if self.totals.unpriced and not self.totals.priced else usd


def _index(label: str) -> int:
    if label not in LABELS:
        raise ValueError(f"Cannot narrow or group by {label!r}; choose from {', '.join(LABELS)}.")
    return LABELS.index(label)
