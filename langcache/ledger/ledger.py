"""Keeps the totals, and hands each record to whatever else wants it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from langcache.ledger.backlog import Backlog
from langcache.ledger.labels import BUILT_IN
from langcache.ledger.records import Call
from langcache.ledger.report import Report
from langcache.ledger.settings import Replayer
from langcache.ledger.totals import Breakdown, CallTotals
from langcache.planning.usage import Usage
from langcache.providers.prices import Prices
from langcache.warn_once import WarnOnce

# Together these hold a process to about 25 MB.
KEPT_CALLS = 10_000
KEPT_CELLS = 20_000
EARLIER_THREADS, EARLIER_DAYS = "(earlier threads)", "(earlier days)"
LOG_SINK = "writing the call log"

Sink = Callable[[Call], object]


class _Delivery(threading.local):
    """The records that this thread has yet to hand to the sinks."""

    def __init__(self) -> None:
        self.queue: deque[tuple[Call, Mapping[str, Sink]]] = deque()
        self.busy = False


class Ledger:
    """The records and totals of one `LangCache`. Adding a record never waits for a lock."""

    def __init__(
        self,
        prices: Prices,
        sinks: Mapping[str, Sink],
        notices: WarnOnce,
        labels: Sequence[str] = (),
        *,
        replayer: Replayer | None = None,
    ) -> None:
        """Hand each record to `sinks`, whose names say what failed if one does.

        A sink that another ledger may share, such as a log, has a `destination`.
        """
        self._prices = prices
        self._notices = notices
        self._replayer = replayer
        self._calls: deque[Call] = deque(maxlen=KEPT_CALLS)
        aging = {"thread": EARLIER_THREADS, "day": EARLIER_DAYS}
        self._breakdown = Breakdown((*BUILT_IN, *labels), KEPT_CELLS, aging)
        self._totals = CallTotals()  # kept as well, so that a report need not sum the cells
        self._backlog = Backlog(self._count)
        self._sinks: dict[str, Sink] = {"adding up a call": self._backlog, **sinks}
        self._delivery = _Delivery()

    def price(self, call: Call, usage: Usage, price_list: str | None = None) -> None:
        """Fill in a record's counts and costs, from the provider's list unless one is named."""
        call.model = usage.model or call.model
        call.input_tokens, call.output_tokens = usage.input, usage.output
        call.read_tokens, call.write_tokens = usage.read, usage.written
        call.write_tokens_by_ttl, left = {}, usage.written or 0
        for ttl, stated in *usage.written_by_ttl.items(), (call.ttl_s, left):  # as they are billed
            if ttl and (count := min(stated, left)) > 0:
                call.write_tokens_by_ttl[ttl] = call.write_tokens_by_ttl.get(ttl, 0) + count
                left -= count
        bill = self._prices.bill(
            price_list or call.provider, call.model, usage, call.at, call.ttl_s
        )
        call.cost_usd, call.input_cost_usd, uncached, call.expected_miss_usd, call.incomplete = bill
        only_serves_the_cache = call.kind in ("ping", "prewarm", "storage")
        call.uncached_input_cost_usd = 0.0 if uncached and only_serves_the_cache else uncached
        # Until a forecast says otherwise: no policy changes a request that langcache cannot plan.
        call.optimize_input_cost_usd = call.append_only_input_cost_usd = paid = call.input_cost_usd
        call.stock_input_cost_usd = 0.0 if paid and only_serves_the_cache else paid

    def add(self, call: Call, observers: Iterable[Sink] = ()) -> None:
        """Take a finished record. `observers` are the other ledgers that want it."""
        self._add(call, self._sinks)
        for observer in observers:
            observer(call)

    def observer(self, labels: dict[str, str], before: Sequence["Ledger"]) -> Sink:
        """Make a sink that copies here, under these labels, what the ledgers `before` have had."""
        served = [_destination(sink) for other in before for sink in other._sinks.values()]
        sinks = {name: s for name, s in self._sinks.items() if _destination(s) not in served}
        return lambda call: self._add(replace(call, labels=labels), sinks)

    def shares_log_with(self, other: "Ledger") -> bool:
        """Whether both ledgers write to the same file."""
        ours, theirs = (_destination(each._sinks.get(LOG_SINK)) for each in (self, other))
        return ours is not None and ours == theirs

    def _add(self, call: Call, sinks: Mapping[str, Sink]) -> None:
        """Hand a record to the sinks. One from a finaliser waits, so that none is re-entered."""
        delivery = self._delivery
        delivery.queue.append((call, sinks))
        while delivery.queue and not delivery.busy:
            delivery.busy = True
            try:
                while delivery.queue:
                    call, sinks = delivery.queue.popleft()
                    for doing, sink in sinks.items():
                        try:
                            sink(call)
                        except Exception as error:
                            self._notices.fault(doing, error)
            finally:
                delivery.busy = False

    def report(self, holdout: float | None = None) -> Report:
        """Make a snapshot of every record so far. A `holdout` has a trial before any joins it."""
        breakdown = self._breakdown
        with self._backlog.settled():
            report = Report(
                self._calls.copy(),
                breakdown.cells.copy(),
                breakdown.keys,
                replayer=self._replayer,
                holdout=breakdown.conversations.share or holdout,
            )
            if report.holdout is None:  # only the cells have a trial's sums
                report.totals = replace(self._totals)
        return report

    def _count(self, call: Call) -> None:
        self._calls.append(call)
        self._breakdown.add(call)
        self._totals.add(call)


def _destination(sink: Sink | None) -> object:
    return getattr(sink, "destination", sink)
