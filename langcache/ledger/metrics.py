"""OpenTelemetry metrics.

A call only adds to sums, which the exporter reads when it collects. That is far cheaper than a
dozen synchronous counters, and loses nothing if the meter provider is set late.
"""

import threading
from collections.abc import Callable, Iterator
from functools import partial

from opentelemetry.metrics import (
    CallbackOptions,
    MeterProvider,
    Observation,
    get_meter,
)

from langcache.ledger.losses import Losses
from langcache.ledger.records import Call
from langcache.ledger.report import Totals
from langcache.planning.misses import Cause

# With a series for each cause, these stay under the SDK's limit of 2,000 for an instrument.
SERIES_WITH_NODE = 100
SERIES_WITH_MODEL = 150
OTHER = "(other)"
# The values that the GenAI conventions give to gen_ai.provider.name, where ours differ.
PROVIDER_NAMES = {
    "azure_openai": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}

Key = tuple[str, str, str, str | None]  # kind, provider, model, node


class _Series:
    """The sums for one set of labels."""

    def __init__(self, kind: str, provider: str, model: str, node: str | None) -> None:
        self.labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": PROVIDER_NAMES.get(provider, provider),
            "gen_ai.request.model": model,
            "langcache.kind": kind,
            "langcache.node": node or "",
        }
        self.totals = Totals()
        self.losses: dict[Cause, Losses] = {}
        self.reports_reads = self.reports_writes = False

    def add(self, call: Call) -> None:
        self.totals.add(call)
        self.reports_reads |= call.read_tokens is not None
        self.reports_writes |= call.write_tokens is not None
        if miss := call.miss:
            self.losses.setdefault(miss.cause, Losses(miss)).add(miss)

    def if_priced(self, usd: float) -> float | None:
        return usd if self.totals.priced else None


Reading = Callable[[_Series], float | None]  # `None` leaves an unknown value out
USAGE = "gen_ai.client.inference.usage"
COUNTERS: dict[str, tuple[str, str, Reading]] = {
    f"{USAGE}.input_tokens": (
        "{token}",
        "Input tokens: plain, read and written.",
        lambda s: s.totals.input_tokens,
    ),
    f"{USAGE}.output_tokens": ("{token}", "Output tokens.", lambda s: s.totals.output_tokens),
    f"{USAGE}.cache_read.input_tokens": (
        "{token}",
        "Input tokens read from a cache.",
        lambda s: s.totals.read_tokens if s.reports_reads else None,
    ),
    f"{USAGE}.cache_write.input_tokens": (
        "{token}",
        "Input tokens written to a cache.",
        lambda s: s.totals.write_tokens if s.reports_writes else None,
    ),
    "langcache.requests": ("{request}", "Attempts, pings included.", lambda s: s.totals.calls),
    "langcache.failures": ("{request}", "Attempts that failed.", lambda s: s.totals.failed),
    "langcache.unpriced": ("{request}", "Attempts of unknown cost.", lambda s: s.totals.unpriced),
    "langcache.switches": ("{request}", "Switches to this model.", lambda s: s.totals.switches),
    "langcache.compactions": (
        "{request}",
        "Compactions of a history.",
        lambda s: s.totals.compactions,
    ),
    "langcache.cost_usd": (
        "{USD}",
        "The cost of input and output.",
        lambda s: s.if_priced(s.totals.cost_usd),
    ),
    "langcache.input_cost_usd": (
        "{USD}",
        "The cost of input.",
        lambda s: s.if_priced(s.totals.input_cost_usd),
    ),
    "langcache.uncached_input_cost_usd": (
        "{USD}",
        "What the input would have cost without caching.",
        lambda s: s.if_priced(s.totals.uncached_input_cost_usd),
    ),
}


class _Sums:
    """Every series, and the instruments that show them."""

    def __init__(self, provider: MeterProvider | None) -> None:
        self._series: dict[Key, _Series] = {}
        self._lock = threading.Lock()
        meter = get_meter("langcache", meter_provider=provider)
        for name, (unit, description, read) in COUNTERS.items():
            meter.create_observable_counter(name, [partial(self._observe, read)], unit, description)
        meter.create_observable_up_down_counter(
            "langcache.saved_usd",
            [partial(self._observe, _saved)],
            "{USD}",
            "The saving against no caching, which can fall.",
        )
        meter.create_observable_counter(
            "langcache.misses", [self._misses], "{request}", "Cache misses."
        )
        meter.create_observable_counter(
            "langcache.lost_usd", [self._lost], "{USD}", "The extra cost of cache misses."
        )

    def add(self, call: Call) -> None:
        key = call.kind, call.provider, call.model, call.node
        with self._lock:
            (self._series.get(key) or self._admit(*key)).add(call)

    def _admit(self, kind: str, provider: str, model: str, node: str | None) -> _Series:
        key: Key = kind, provider, model, node
        if len(self._series) >= SERIES_WITH_NODE:
            key = kind, provider, model, OTHER
        if len(self._series) >= SERIES_WITH_MODEL and key not in self._series:
            key = kind, OTHER, OTHER, OTHER
        return self._series.get(key) or self._series.setdefault(key, _Series(*key))

    def _observe(self, read: Reading, _: CallbackOptions) -> list[Observation]:
        with self._lock:
            values = [(read(series), series.labels) for series in self._series.values()]
        return [Observation(value, labels) for value, labels in values if value is not None]

    def _misses(self, _: CallbackOptions) -> Iterator[Observation]:
        for _series, losses, labels in self._by_cause():
            yield Observation(losses.misses if losses else 0, labels)

    def _lost(self, _: CallbackOptions) -> Iterator[Observation]:
        for series, losses, labels in self._by_cause():
            if series.totals.priced:
                yield Observation((losses.lost_usd if losses else None) or 0.0, labels)

    def _by_cause(self) -> Iterator[tuple[_Series, Losses | None, dict[str, str]]]:
        """Every cause, seen or not: a rate misses the first rise of a series that starts late."""
        with self._lock:
            every = list(self._series.values())
        for series in every:
            if series.losses or series.labels["langcache.kind"] == "call":
                for cause in Cause:
                    labels = {**series.labels, "langcache.cause": str(cause)}
                    yield series, series.losses.get(cause), labels


def _saved(series: _Series) -> float | None:
    return series.if_priced(series.totals.uncached_input_cost_usd - series.totals.input_cost_usd)


class Metrics:
    """A ledger sink that feeds OpenTelemetry's global meter provider, or the one given."""

    # A meter keeps only the first instrument of each name, so its sinks must share their sums.
    _shared: _Sums | None = None
    _sharing = threading.Lock()

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        if meter_provider is not None:
            self._sums = _Sums(meter_provider)
            return
        with Metrics._sharing:
            self._sums = Metrics._shared = Metrics._shared or _Sums(None)

    def __call__(self, call: Call) -> None:
        self._sums.add(call)
