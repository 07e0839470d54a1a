"""The one object that an application holds."""

import inspect
import json
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, get_args

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AnyMessage
from langchain_core.runnables import Runnable

from langcache import collector, providers
from langcache.budgets import Budget, check_budgets
from langcache.clock import Clock, SystemClock
from langcache.compaction.settings import INSTRUCTION, Compaction
from langcache.diagnosis.causes import excerpt_key
from langcache.engine.engine import Engine
from langcache.engine.holdout import check_holdout
from langcache.engine.io import run
from langcache.engine.spending import Spending
from langcache.hooks import model_patches
from langcache.hooks.handler import INSTALLED, Handler
from langcache.hooks.prewarm import prewarm
from langcache.hooks.wrap import wrap
from langcache.ledger.alerts import Alert, Alerts, AlertThresholds
from langcache.ledger.labels import check_labels
from langcache.ledger.ledger import LOG_SINK, Ledger, Sink
from langcache.ledger.log import CallLog
from langcache.ledger.metrics import Metrics
from langcache.ledger.records import Call
from langcache.ledger.report import Report
from langcache.ledger.settings import Factors, Replayer
from langcache.planning.context import Mode, Settings
from langcache.planning.hashing import digester
from langcache.planning.rules import TTL_SECONDS
from langcache.planning.tables import TEXTS
from langcache.providers.prices import Overrides, Prices
from langcache.records.keys import Secret, checked_secrets, is_weak
from langcache.state.urls import open_store
from langcache.warn_once import WarnOnce

if TYPE_CHECKING:
    from langcache.fallback.model import FallbackModel, Model
    from langcache.fallback.options import Classifier, Policy, Selector
    from langcache.middleware import LangCacheMiddleware

T = TypeVar("T")
Ttl = Literal["auto", "5m", "30m", "1h", "12h", "24h"]
WEAK_SECRET = (
    "The secret is short or predictable, so a client that holds a reply could find it by trial. "
    "Make one with secrets.token_hex(32)."
)


class LangCache:
    """Makes providers' prompt caches pay. One serves all of an application's threads and loops.

    Args:
        mode: "observe" sends requests untouched, and still prices and diagnoses them. The
            environment variable `LANGCACHE_MODE` overrides it.
        ttl: "auto" learns from the traffic. With a fixed value, each provider gets the longest
            lifetime that it offers within that value, or else its shortest.
        keep_alive: Spend on pings, where they are expected to save more than they cost.
        prices: Overrides, by "model" or "provider:model".
        store: "sqlite:///state.db" or a Redis URL, for workers to share and keep what they know.
        log: A file that gets one JSON line for each call.
        on_alert: Called once for each incident.
        clock: Replaces the system's clock, in tests.
        alerts: When to raise one.
        keep_alive_budget_usd: The most that pings may lose, net, in any 24 hours.
        fan_out_wait: The most seconds that a call waits for another to write a shared prefix.
        divide: Allow a text block to be sent as two, divided at a line end.
        reorder: Allow tools and past calls' arguments to be sent in the order last used.
        secret: Keys every hash of a prompt, and seals records. Workers must share it.
            With a list, the first is used, and the others still open their summaries.
        dialects: How to talk to a gateway, by its host or base URL.
        gemini_cache_objects: Let Gemini store prefixes, for a fee, where that is expected to pay.
        labels: Keys of a run's metadata to copy into each record.
        on_call: Called with each finished record.
        append_only: Send what varies in a system prompt or a list of tools last.
        on_request: Called with a copy of each request's body, text and all, as it is sent.
        repair: Leave out stored reasoning that the provider refuses, and supply the fields that
            it demands. With `False`, the caller gets the provider's error.
        budgets: Limits on spending. A call that would pass one raises `BudgetExceededError`.
        holdout: The share of conversations to send as stock caching would, to measure the saving.
    """

    def __init__(
        self,
        *,
        mode: Mode = "optimize",
        ttl: Ttl = "auto",
        keep_alive: bool = False,
        prices: Overrides | None = None,
        store: str | None = None,
        log: str | os.PathLike[str] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        clock: Clock | None = None,
        alerts: AlertThresholds | None = None,
        keep_alive_budget_usd: float = 10.0,
        fan_out_wait: float = 5.0,
        divide: bool = True,
        reorder: bool = True,
        secret: Secret | Sequence[Secret] | None = None,
        dialects: providers.Stated | None = None,
        gemini_cache_objects: bool = False,
        labels: Sequence[str] = (),
        on_call: Callable[[Call], object] | None = None,
        append_only: bool = False,
        on_request: Callable[[dict[str, Any]], object] | None = None,
        repair: bool = True,
        budgets: Sequence[Budget] = (),
        holdout: float = 0.0,
    ) -> None:
        _one_of("mode", mode, get_args(Mode))
        override: Any = os.environ.get("LANGCACHE_MODE", "").strip().lower()
        settings = Settings(
            ttl=TTL_SECONDS.get(_one_of("ttl", ttl, get_args(Ttl))),
            keep_alive=_one_of("keep_alive", keep_alive, (True, False)),
            keep_alive_budget_usd=_amount("keep_alive_budget_usd", keep_alive_budget_usd),
            fan_out_wait=_amount("fan_out_wait", fan_out_wait),
            shared_store=store is not None,
            append_only=_one_of("append_only", append_only, (True, False)),
            repair=_one_of("repair", repair, (True, False)),
            divide=_one_of("divide", divide, (True, False)),
            reorder=_one_of("reorder", reorder, (True, False)),
            gemini_cache_objects=_one_of(
                "gemini_cache_objects", gemini_cache_objects, (True, False)
            ),
        )
        secrets = checked_secrets(secret)
        own_clock = SystemClock()
        clock = clock or own_clock
        if not isinstance(clock, Clock):
            raise TypeError("clock must have the methods now, sleep, asleep and call_at.")
        _check_listener("on_call", on_call, "a Call")
        _check_listener("on_request", on_request, "a dict")
        budgets, holdout = check_budgets(budgets), check_holdout(holdout) or _holdout_of_run()
        per = [budget.per for budget in budgets if budget.per and budget.per != "thread"]
        labels = check_labels([*check_labels(labels), *per])
        notices, price_list = WarnOnce(), Prices(prices)
        if secrets and is_weak(secrets[0]):
            notices.warn(WEAK_SECRET, WEAK_SECRET)
        sinks: dict[str, Sink] = {
            "recording metrics": Metrics(),
            "raising an alert": Alerts(on_alert, alerts),
        }
        if log is not None:
            sinks[LOG_SINK] = CallLog(log)
        if on_call is not None:
            sinks["calling on_call"] = on_call
        state = open_store(store, clock)
        spending = Spending(budgets, state, notices) if budgets else None
        if spending:
            sinks["counting against budgets"] = spending
        self._engine = Engine(
            settings,
            mode=mode,
            forced_mode=_one_of("LANGCACHE_MODE", override, get_args(Mode)) if override else None,
            labels=labels,
            dialects=providers.checked(dialects),
            clock=clock,
            digest=digester(secrets[0] if secrets else None),
            store=state,
            prices=price_list,
            ledger=Ledger(price_list, sinks, notices, labels, replayer=_replayer(price_list)),
            notices=notices,
            secrets=secrets,
            on_request=on_request,
            spending=spending,
            holdout=holdout,
        )
        self._engine.on_close.append(own_clock.close)
        weakref.finalize(self._engine, collector.outside_collection, own_clock.close).atexit = False
        self.handler = Handler(self._engine)
        """The LangChain callback handler."""
        self._installed = Handler(self._engine, precedence=-1)
        self.mode = mode

    @property
    def mode(self) -> Mode:
        """The mode of calls from now on. It can be set, but `LANGCACHE_MODE` outranks that."""
        return self._engine.mode

    @mode.setter
    def mode(self, mode: Mode) -> None:
        engine, mode = self._engine, _one_of("mode", mode, get_args(Mode))
        engine.mode = engine.forced_mode or mode
        if engine.mode != "off":
            collector.watch()
            model_patches.install()
        if engine.keep_alive and engine.mode != "optimize":
            engine.keep_alive.stop_all()

    def install(self) -> None:
        """Attach to every LangChain call in the process, in place of any other installed cache."""
        INSTALLED.handler = self._installed

    def uninstall(self) -> None:
        """Undo `install`."""
        if INSTALLED.handler is self._installed:
            INSTALLED.handler = None

    def wrap(self, target: T, *, compact: Compaction | None = None) -> T:
        """Copy a node function, compiled graph, chain or chat model, with the handler on it."""
        if isinstance(compact, Compaction) and compact.recall:
            raise ValueError("recall=True gives the agent a tool, so it needs cache.middleware().")
        wrapped: T = wrap(target, self._handler(compact))
        return wrapped

    def middleware(
        self, *, compact: Compaction | None = None, fallback: "Sequence[Model]" = ()
    ) -> "LangCacheMiddleware":
        """Make middleware for `create_agent` and deepagents, for any place in the list.

        Args:
            fallback: Routes to put behind the agent's own model, as `LangCache.fallback` does.
                They do not cover sub-agents, or a model that later middleware puts in its place.
        """
        from langcache.middleware import LangCacheMiddleware

        return LangCacheMiddleware(self._handler(compact), fallback)

    def fallback(
        self,
        primary: "Model",
        *others: "Model",
        policy: "Policy" = "ordered",
        select: "Selector | None" = None,
        classify: "Classifier | None" = None,
        max_wait: float | None = None,
        max_stay: float | None = None,
        max_retries: int | None = None,
        usd_per_second: float = 0.01,
        stall_timeout: float | None = None,
        answer_timeout: float = 600.0,
    ) -> "FallbackModel":
        """Make a chat model that falls back from `primary` to the others, and knows the cost.

        While `max_wait`, `max_retries` and `stall_timeout` are all unset, a call that every route
        has failed still gets the retries that their SDKs would have made.

        Args:
            policy: "ordered" prefers the routes as listed, and "cheapest" by expected cost.
            select: Names a call's preferred route, given its messages and metadata.
            classify: Names the kind of a route's error, or returns `None` to leave that to us.
            max_wait: The most seconds that a call waits for failing routes to recover. Unset, 10.
            max_stay: The most seconds that warmth keeps a conversation from its preferred route.
                Unset, 1800, or no limit on a backup that is the same model, with a known price.
            max_retries: Attempts for each call, beyond one on each route. Unset, 6.
            usd_per_second: How much a second of waiting must save.
            stall_timeout: Seconds of silence after which a stream has failed. Unset, 120.
            answer_timeout: The most seconds for an answer that is not streamed.
        """
        from langcache.fallback.model import fallback
        from langcache.fallback.options import Options

        options = Options(
            policy=policy,
            select=select,
            classify=classify,
            max_wait=max_wait,
            max_stay=max_stay,
            max_retries=max_retries,
            usd_per_second=usd_per_second,
            stall_timeout=stall_timeout,
            answer_timeout=answer_timeout,
        )
        return fallback(self.handler, [primary, *others], options)

    def summarizer(
        self, *, model: BaseChatModel | str, instruction: str = INSTRUCTION
    ) -> Runnable[list[AnyMessage], str]:
        """Make a `summarizer` for `SummarizationMiddleware` that reads the warm cache.

        `model` gets a transcript when this process did not send the conversation's last request.
        """
        from langcache.compaction.runnable import summarizer

        return summarizer([self.handler, self._installed], model, instruction)

    def read_summary(self, messages: Sequence[AnyMessage], *, model: Any = None) -> str | None:
        """Read the summary that a model would now see. `messages` must have the system prompt.

        Without `secret`, a process that has not called the conversation's `model` must name it.
        """
        from langcache.compaction.stage import read_summary

        return read_summary(self._engine, messages, model)

    def prewarm(
        self, model: Any, messages: LanguageModelInput, *, metadata: Mapping[str, Any] | None = None
    ) -> Call | None:
        """Write a prefix ahead of traffic. Bind the tools and settings that the traffic will have.

        Returns the ledger's record, or `None`, with a warning, if no request could do it.
        """
        return run(prewarm(self._engine, self._engine.blocking, model, messages, metadata or {}))

    async def aprewarm(
        self, model: Any, messages: LanguageModelInput, *, metadata: Mapping[str, Any] | None = None
    ) -> Call | None:
        """The async form of `prewarm`."""
        engine = self._engine
        return await prewarm(engine, engine.asynchronous, model, messages, metadata or {})

    def report(self, /, **labels: object) -> Report:
        """Report on the calls so far: all, or narrowed by labels or by keys such as `thread`."""
        holdout = self._engine.holdout
        report = self._engine.ledger.report(holdout.share if holdout else None)
        return report.where(**labels) if labels else report

    def excerpt(self, call: Call) -> str | None:
        """Show the prompt's text around the change that caused a call's miss, before and after.

        `None` if no text changed, or this process no longer holds it.
        """
        key = excerpt_key(call.conversation, call.turn, call.miss.place if call.miss else None)
        return self._engine.store.get(TEXTS, key)

    def end_thread(self, thread_id: object) -> None:
        """Say that a thread is over, so that nothing more is spent on keeping it warm."""
        if self._engine.keep_alive:
            self._engine.keep_alive.end_thread(str(thread_id))

    def close(self) -> None:
        """Stop all background work and forget all prompt text. The report stays."""
        self.uninstall()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _handler(self, compact: Compaction | None) -> Handler:
        if compact is None:
            return self.handler
        if not isinstance(compact, Compaction):
            raise TypeError(f"compact must be a Compaction or None, not {type(compact).__name__}.")
        from langcache.compaction.stage import CompactionStage

        return self.handler.with_stages(CompactionStage(self._engine, compact))


def _one_of(name: str, value: T, valid: Sequence[T]) -> T:
    if value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")
    return value


def _amount(name: str, value: float) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a number, 0 or more, not {value!r}.")
    return value


def _check_listener(name: str, listener: object, takes: str) -> None:
    if not (listener is None or callable(listener)) or inspect.iscoroutinefunction(listener):
        raise TypeError(f"{name} must be a function that takes {takes}, and not async.")


def _holdout_of_run() -> float:
    """The share that was given to `langcache run`, if this process runs under it."""
    return float(json.loads(os.environ.get("LANGCACHE_RUN") or "{}").get("holdout", 0))


def _replayer(prices: Prices) -> Replayer:
    def replay(calls: Sequence[Call]) -> Factors:
        from langcache.replay.forecast import forecast  # no live call needs it

        return forecast(calls, prices)

    return replay
