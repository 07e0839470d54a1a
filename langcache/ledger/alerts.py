"""Notices when caching has stopped paying, and says so once for each incident."""

import inspect
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from cachetools import LRUCache

from langcache.diagnosis.misses import Cause
from langcache.ledger.backlog import Backlog
from langcache.ledger.losses import Losses
from langcache.ledger.records import Call
from langcache.ledger.table import dollars, printable
from langcache.ledger.totals import CallTotals
from langcache.warn_once import WarnOnce, logger

SLICES = 12  # a window is judged each time it moves on by one of these
QUARTERS = 4
"""Each part of a window must break a rule, so that a short burst raises no alert."""
HISTORY_WINDOWS = 24
"""A node's usual hit rate follows about this many of its latest windows."""
STANDARD_ERRORS = 4
"""A window is judged many times a day, so a drop must be well beyond chance."""
WATCHED = 256  # nodes and models; any beyond are not judged
REMEMBERED = 4 * WATCHED

AlertKind = Literal["hit_rate_drop", "writes_without_reads", "costs_more_than_it_saves"]
Scope = tuple[str, str, str | None]  # provider, model, node


@dataclass(frozen=True, kw_only=True)
class AlertThresholds:
    """When to raise an alert."""

    window_s: float = 3600
    """How long a condition must last."""
    min_calls: int = 20
    """A window with fewer calls is not judged."""
    hit_rate_drop: float = 0.2
    """How far under its own history the hit rate must be, as a share of that history."""
    reads_per_write: float = 0.1
    """Writes count as unread below this many tokens read for each token written."""
    overspend: float = 0.02
    """How much more input must cost than it would uncached, as a share of the latter."""

    def __post_init__(self) -> None:
        for name, low, high in (
            ("window_s", 1, math.inf),
            ("min_calls", 1, math.inf),
            ("hit_rate_drop", 0, 1),
            ("reads_per_write", 0, math.inf),
            ("overspend", 0, math.inf),
        ):
            value = getattr(self, name)
            if type(value) not in (int, float) or not low <= value <= high or value == math.inf:
                valid = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise ValueError(f"{name} must be a number, {valid}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Alert:
    """The start of an incident. Holds no prompt text."""

    kind: AlertKind
    at: float
    provider: str
    model: str
    node: str | None
    """Set for a drop in the hit rate, if the calls came from a graph's node."""
    value: float
    """The window's hit rate, tokens read for each one written, or cost over uncached cost."""
    threshold: float
    """The limit that `value` passed."""
    cause: Cause | None
    """The cause of misses that lost the most in the window."""
    fix: str
    message: str

    def __str__(self) -> str:
        return self.message


class _Tally:
    """The calls of one scope over some time."""

    def __init__(self, parts: Sequence["_Tally"] = ()) -> None:
        self.totals: CallTotals = CallTotals.sum(part.totals for part in parts)
        self.calls = 0
        self.squares = 0
        self.losses: dict[Cause, Losses] = {}
        for part in parts:
            self.calls += part.calls
            self.squares += part.squares
            for cause, losses in part.losses.items():
                self.losses.setdefault(cause, Losses(losses.latest)).merge(losses)

    def add(self, call: Call) -> None:
        self.totals.add(call)
        if (tokens := call.input_tokens) and call.kind in ("call", "summary"):
            self.calls += 1
            self.squares += tokens * tokens
        if miss := call.miss:
            self.losses.setdefault(miss.cause, Losses(miss)).add(miss)


@dataclass
class _History:
    """A scope's hit rate before the window. Old traffic fades as new traffic comes."""

    hits: float = 0.0
    tokens: float = 0.0
    squares: float = 0.0

    def absorb(self, tally: _Tally) -> None:
        kept = 1 - 1 / (SLICES * HISTORY_WINDOWS)
        self.hits = self.hits * kept + tally.totals.hit_tokens
        self.tokens = self.tokens * kept + tally.totals.readable_tokens
        self.squares = self.squares * kept**2 + tally.squares

    def noise(self, window: _Tally) -> float:
        """The standard error of a difference in hit rates, were each call all hit or all miss."""
        tokens = window.totals.readable_tokens
        pooled = (self.hits + window.totals.hit_tokens) / (self.tokens + tokens)
        weights = self.squares / self.tokens**2 + window.squares / tokens**2
        return math.sqrt(pooled * (1 - pooled) * weights)


@dataclass(frozen=True)
class _Rule:
    """A ratio of a window's totals, and the limit that it must keep."""

    kind: AlertKind
    ratio: Callable[[CallTotals], tuple[float, float]]
    threshold: float
    wording: str
    above: bool = False
    history: _History | None = None

    def value(self, tally: _Tally) -> float | None:
        part, whole = self.ratio(tally.totals)
        return part / whole if whole else None

    def broken(self, tally: _Tally) -> bool:
        if (value := self.value(tally)) is None:
            return False
        return value > self.threshold if self.above else value < self.threshold

    def beyond_chance(self, window: _Tally) -> bool:
        if not (past := self.history):
            return True
        drop = past.hits / past.tokens - (self.value(window) or 0.0)
        return drop > STANDARD_ERRORS * past.noise(window)


class Alerts:
    """A ledger sink that sends each alert to the `langcache` logger, and to `on_alert`."""

    def __init__(
        self,
        on_alert: Callable[[Alert], object] | None,
        thresholds: AlertThresholds | None = None,
    ) -> None:
        if not (on_alert is None or callable(on_alert)) or inspect.iscoroutinefunction(on_alert):
            raise TypeError("on_alert must be a function that takes an Alert, and not async.")
        if not isinstance(thresholds, AlertThresholds | None):
            raise TypeError(f"alerts must be an AlertThresholds, not {type(thresholds).__name__}.")
        self._on_alert = on_alert
        self._limits = thresholds or AlertThresholds()
        self._slice_s = self._limits.window_s / SLICES
        self._slice_end = -math.inf
        self._current: dict[Scope, _Tally] = {}
        self._window: deque[dict[Scope, _Tally]] = deque({} for _ in range(SLICES))
        self._models = self._window.copy()  # the same slices, with each model's nodes merged
        self._history: LRUCache[Scope, _History] = LRUCache(REMEMBERED)
        # Each open incident, with the number of sound slices since it last showed.
        self._incidents: LRUCache[tuple[AlertKind, Scope], int] = LRUCache(REMEMBERED)
        self._notices = WarnOnce()
        self._backlog = Backlog(self._watch)
        self._unsent: deque[Alert] = deque()

    def __call__(self, call: Call) -> None:
        self._backlog(call)
        if call.at >= self._slice_end:  # only the end of a slice can raise an alert
            self._backlog.drain()
        while self._unsent:  # out here, so that a slow `on_alert` holds up no other record
            with suppress(IndexError):
                self._send(self._unsent.popleft())

    def _watch(self, call: Call) -> None:
        scope = call.provider, call.model, call.node
        if call.at >= self._slice_end:
            self._unsent += self._move_on(call.at)
        tally = self._current.get(scope)
        if tally is None and len(self._current) < WATCHED:
            tally = self._current[scope] = _Tally()
        if tally:
            tally.add(call)

    def _send(self, alert: Alert) -> None:
        logger.warning("%s", alert)
        try:
            if self._on_alert:
                self._on_alert(alert)
        except Exception as error:
            self._notices.fault("calling on_alert", error)

    def _move_on(self, now: float) -> list[Alert]:
        """Close the current slice, judge the window that ends with it, and skip to `now`."""
        self._push(self._current)
        alerts = list(self._judge(now))
        for _ in range(int(min(SLICES, (now - self._slice_end) / self._slice_s))):
            self._push({})
        self._current = {}
        self._slice_end = (now // self._slice_s + 1) * self._slice_s
        return alerts

    def _push(self, newest: dict[Scope, _Tally]) -> None:
        self._models.popleft()
        self._models.append(_by_model(newest))
        self._window.append(newest)
        for scope, tally in self._window.popleft().items():
            self._history.setdefault(scope, _History()).absorb(tally)

    def _judge(self, now: float) -> Iterator[Alert]:
        for scope in self._current:
            if (past := self._history.get(scope)) and past.tokens:
                slices = [tallies.get(scope) for tallies in self._window]
                yield from self._check([self._hit_rate_rule(past)], scope, slices, now)
        # One node may write what another reads, so money is judged for a model as a whole.
        for scope in self._models[-1]:
            slices = [tallies.get(scope) for tallies in self._models]
            yield from self._check(self._money_rules(), scope, slices, now)

    def _hit_rate_rule(self, past: _History) -> _Rule:
        usual = past.hits / past.tokens
        return _Rule(
            "hit_rate_drop",
            lambda totals: (totals.hit_tokens, totals.readable_tokens),
            usual * (1 - self._limits.hit_rate_drop),
            f"the hit rate was {{:.0%}}, against {usual:.0%} before",
            history=past,
        )

    def _money_rules(self) -> list[_Rule]:
        return [
            _Rule(
                "writes_without_reads",
                lambda totals: (totals.read_tokens, totals.write_tokens),
                self._limits.reads_per_write,
                "writes kept rising, with {:.2f} tokens read for each one written",
            ),
            _Rule(
                "costs_more_than_it_saves",
                lambda totals: (totals.input_cost_usd, totals.uncached_input_cost_usd),
                1 + self._limits.overspend,
                "input cost {:.2f} times what it would have without caching",
                above=True,
            ),
        ]

    def _check(
        self, rules: list[_Rule], scope: Scope, slices: list[_Tally | None], now: float
    ) -> Iterator[Alert]:
        newest = slices[-1] or _Tally()
        rules = [r for r in rules if r.broken(newest) or (r.kind, scope) in self._incidents]
        if not rules or sum(tally.calls for tally in slices if tally) < self._limits.min_calls:
            return
        step = SLICES // QUARTERS
        quarters = [_Tally([*filter(None, slices[n : n + step])]) for n in range(0, SLICES, step)]
        window = _Tally(quarters)
        # Both ends and every quarter must agree, or a shorter burst could pass for a window.
        parts = [slices[0] or _Tally(), newest, *quarters]
        for rule in rules:
            key = rule.kind, scope
            if key not in self._incidents:
                if all(map(rule.broken, parts)) and rule.beyond_chance(window):
                    self._incidents[key] = 0
                    yield self._alert(rule, scope, window, now)
            elif rule.broken(window):
                self._incidents[key] = 0
            elif not rule.broken(quarters[-1]):
                self._incidents[key] += 1
                if self._incidents[key] == SLICES:
                    del self._incidents[key]

    def _alert(self, rule: _Rule, scope: Scope, window: _Tally, now: float) -> Alert:
        provider, model, node = scope
        value = rule.value(window) or 0.0
        where = f"{model} on {provider}" + (f", node {node}" if node else "")
        minutes = self._limits.window_s / 60
        message = f"Prompt cache of {where}: for {minutes:g} minutes {rule.wording.format(value)}."
        leading = max(window.losses.values(), key=Losses.weight, default=None)
        if leading:
            miss = leading.latest
            place = f" at {miss.place}" if miss.place else ""
            lost = f", {dollars(leading.lost_usd)} lost" if leading.lost_usd else ""
            message += (
                f" Leading cause: {miss.cause}{place} "
                f"({leading.misses:,} of {window.totals.calls:,} calls{lost}). {miss.fix}"
            )
        return Alert(
            kind=rule.kind,
            at=now,
            provider=provider,
            model=model,
            node=node,
            value=value,
            threshold=rule.threshold,
            cause=leading.latest.cause if leading else None,
            fix=leading.latest.fix if leading else "",
            message=printable(message.rstrip()),
        )


def _by_model(tallies: Mapping[Scope, _Tally]) -> dict[Scope, _Tally]:
    groups: defaultdict[Scope, list[_Tally]] = defaultdict(list)
    for (provider, model, _), tally in tallies.items():
        groups[provider, model, None].append(tally)
    return {scope: _Tally(group) if group[1:] else group[0] for scope, group in groups.items()}
