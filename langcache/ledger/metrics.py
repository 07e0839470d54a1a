"""OpenTelemetry metrics.

Records are added to sums, which the exporter reads when it collects. That is far cheaper than a
dozen synchronous counters, and loses nothing if the meter provider is set late. It also keeps
OpenTelemetry's locks off the path of a call, which a finaliser can enter at any time.
"""

from collections.abc import Iterator
from functools import partial

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

from langcache.diagnosis.misses import Cause
from langcache.ledger.backlog import Backlog
from langcache.ledger.losses import Losses
from langcache.ledger.records import Call
from langcache.ledger.report import report_of
from langcache.ledger.settings import Comparison
from langcache.ledger.totals import OTHER, CallTotals

# With a series for each cause, these stay under the SDK's limit of 2,000 for an instrument.
SDK_LIMIT = 2000
SERIES_WITH_MODEL = SDK_LIMIT // len(Cause) - 10  # and an `OTHER` for each kind and mode
SERIES_WITH_NODE = SERIES_WITH_MODEL * 2 // 3
VALUES_OF_A_LABEL = 100
"""A label with a value for each user must not make a series for each."""
# The values that the GenAI conventions give to gen_ai.provider.name, where ours differ.
PROVIDER_NAMES = {
    "azure_openai": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "azure": "azure.ai.openai",
    "aws": "aws.bedrock",
    "google": "gcp.gen_ai",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "x-ai": "x_ai",
}

USAGE = "gen_ai.client.inference.usage"
# The instruments that show one value of each series: their names, and what `_Series.value` takes.
TOKENS = (
    ("input_tokens", "input_tokens", "Input tokens: plain, read and written."),
    ("output_tokens", "output_tokens", "Output tokens."),
    ("cache_read.input_tokens", "read_tokens", "Input tokens read from a cache."),
    ("cache_write.input_tokens", "write_tokens", "Input tokens written to a cache."),
)
REQUESTS = (
    ("requests", "calls", "Attempts, pings included."),
    ("failures", "failed", "Attempts that failed."),
    ("unpriced", "unpriced", "Attempts of unknown cost."),
    ("incomplete", "incomplete", "Attempts whose cost leaves out a fee."),
    ("switches", "switches", "Switches to this model."),
    ("compactions", "compactions", "Compactions of a history."),
)
DOLLARS = {
    "cost_usd": "The cost of input and output.",
    "input_cost_usd": "The cost of input.",
    "uncached_input_cost_usd": "What the input would have cost without caching.",
    "saved_usd": "The saving against no caching.",
    "saved_vs_stock_usd": "The estimated saving against stock caching.",
}

Key = tuple[str, str | None, str, str, str | None]  # kind, mode, provider, model, node


class _Series:
    """The sums for one set of labels."""

    def __init__(self, key: Key) -> None:
        kind, mode, provider, model, node = key
        self.labels = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": PROVIDER_NAMES.get(provider, provider),
            "gen_ai.request.model": model,
            "langcache.kind": kind,
            "langcache.mode": mode or "",
            "langcache.node": node or "",
        }
        self.totals = CallTotals()
        self.losses: dict[Cause, Losses] = {}
        self._reported = {"read_tokens": False, "write_tokens": False}

    def add(self, call: Call) -> None:
        self.totals.add(call)
        self._reported["read_tokens"] |= call.read_tokens is not None
        self._reported["write_tokens"] |= call.write_tokens is not None
        if miss := call.miss:
            self.losses.setdefault(miss.cause, Losses(miss)).add(miss)

    def value(self, field: str) -> float | None:
        """One of the totals or of `DOLLARS`, or `None` if no call has made it known."""
        if field not in DOLLARS:
            return getattr(self.totals, field) if self._reported.get(field, True) else None
        if field == "saved_vs_stock_usd":  # a report has none unless every call has an estimate
            stock = self.comparisons().get("stock")
            return stock and stock.estimate_usd - stock.paid_usd - self.totals.summary_output_usd
        return getattr(report_of(self.totals), field) if self.totals.priced else None

    def comparisons(self) -> dict[str, Comparison]:
        return report_of(self.totals).comparisons if self.totals.priced else {}


class _Sums:
    """Every series, and the instruments that show them."""

    def __init__(self, provider: MeterProvider | None) -> None:
        self.backlog = Backlog(self._add)
        self._series: dict[Key, _Series] = {}
        self._spend: dict[str, dict[str, float]] = {}  # by label, then by value
        meter = get_meter("langcache", meter_provider=provider)
        counter, up_down = meter.create_observable_counter, meter.create_observable_up_down_counter
        # Not every provider counts by modality, and records keep only the sum.
        modality = {"gen_ai.token.modality": "unknown"}
        for name, field, about in TOKENS:
            counter(f"{USAGE}.{name}", [partial(self._observe, field, modality)], "{token}", about)
        for name, field, about in REQUESTS:
            counter(f"langcache.{name}", [partial(self._observe, field, {})], "{request}", about)
        for name, about in DOLLARS.items():
            create = up_down if name.startswith("saved") else counter  # a saving can fall
            create(f"langcache.{name}", [partial(self._observe, name, {})], "{USD}", about)
        for name, observe, unit, about in (
            ("misses", self._misses, "{request}", "Cache misses."),
            ("lost_usd", self._lost, "{USD}", "The extra cost of cache misses."),
            ("compared_usd", partial(self._compared, 0), "{USD}", "Input paid, where estimated."),
            ("forecast_usd", partial(self._compared, 1), "{USD}", "Estimated input, by policy."),
            ("label_cost_usd", self._by_label, "{USD}", "The cost by agent and by each label."),
        ):
            counter(f"langcache.{name}", [observe], unit, about)

    def _add(self, call: Call) -> None:
        key = call.kind, call.mode, call.provider, call.model, call.node
        (self._series.get(key) or self._admit(key)).add(call)
        if call.cost_usd and (call.labels or call.agent):
            for label, value in ({"agent": call.agent} | call.labels).items():
                if value is not None:
                    spend = self._spend.setdefault(label, {})
                    name = value if value in spend or len(spend) < VALUES_OF_A_LABEL else OTHER
                    spend[name] = spend.get(name, 0.0) + call.cost_usd

    def _admit(self, key: Key) -> _Series:
        if len(self._series) >= SERIES_WITH_NODE:
            key = (*key[:4], OTHER)
        if len(self._series) >= SERIES_WITH_MODEL and key not in self._series:
            key = (*key[:2], OTHER, OTHER, OTHER)
        return self._series.get(key) or self._series.setdefault(key, _Series(key))

    def _current(self) -> list[_Series]:
        self.backlog.drain()
        return list(self._series.copy().values())

    def _observe(
        self, field: str, more: dict[str, str], _: CallbackOptions
    ) -> Iterator[Observation]:
        for series in self._current():
            if (value := series.value(field)) is not None:
                yield Observation(value, series.labels | more)

    def _compared(self, side: int, _: CallbackOptions) -> Iterator[Observation]:
        """One side of each `Comparison`: both cover the same calls, so their ratio is fair."""
        for series in self._current():
            for policy, comparison in series.comparisons().items():
                yield Observation(comparison[side], series.labels | {"langcache.policy": policy})

    def _by_label(self, _: CallbackOptions) -> Iterator[Observation]:
        self.backlog.drain()
        for label, spend in self._spend.copy().items():
            for value, usd in spend.copy().items():
                yield Observation(usd, {"langcache.label": label, "langcache.label_value": value})

    def _misses(self, _: CallbackOptions) -> Iterator[Observation]:
        for _series, losses, labels in self._by_cause():
            yield Observation(losses.misses if losses else 0, labels)

    def _lost(self, _: CallbackOptions) -> Iterator[Observation]:
        for series, losses, labels in self._by_cause():
            if series.totals.priced:
                yield Observation((losses.lost_usd if losses else None) or 0.0, labels)

    def _by_cause(self) -> Iterator[tuple[_Series, Losses | None, dict[str, str]]]:
        """Every cause, seen or not: a rate misses the first rise of a series that starts late."""
        for series in self._current():
            if series.losses or series.labels["langcache.kind"] == "call":
                for cause in Cause:
                    labels = {**series.labels, "langcache.cause": str(cause)}
                    yield series, series.losses.get(cause), labels


# A meter keeps only the first instrument of each name, so its sinks must share their sums.
_GLOBAL = _Sums(None)


class Metrics:
    """A ledger sink that feeds OpenTelemetry's global meter provider, or the one given."""

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        self.destination = _GLOBAL if meter_provider is None else _Sums(meter_provider)

    def __call__(self, call: Call) -> None:
        self.destination.backlog(call)
