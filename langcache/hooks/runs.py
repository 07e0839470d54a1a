"""Carries a call from the callback, which cannot change it, to the model's method, which can."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import var_child_runnable_config
from msgspec.structs import replace

from langcache.engine.engine import Engine
from langcache.engine.stages import Stage
from langcache.hooks.origin import context_of
from langcache.planning.context import CallContext

_RUNS: ContextVar[tuple["Run", ...]] = ContextVar("langcache_runs", default=())


class BaseHandler(BaseCallbackHandler):
    """What a model's method needs of the handler that announced its call."""

    engine: Engine
    stages: tuple[Stage, ...]
    precedence: int
    """Of several handlers on one run, the highest takes the call."""


class Run:
    """A model's run, as one handler saw it start. It may end in another context."""

    def __init__(
        self,
        handler: BaseHandler,
        messages: Sequence[BaseMessage],
        metadata: Mapping[str, Any],
        run_id: object = None,
        *,
        structured: bool = False,
    ) -> None:
        self.handler, self.metadata, self.run_id = handler, metadata, run_id
        self.context = context_of(handler.engine, metadata, run_id, structured)
        self.at = handler.engine.clock.now()
        self.class_name = ""
        self.open = True
        self.claimed = False
        """A model's method has taken the call, and accounts for it."""
        self._length = len(messages)
        # LangChain copies some messages for tracing, but only shallowly.
        self._last = messages[-1].additional_kwargs if messages else None

    def announce(self) -> None:
        """Leave this run where the model's method will find it, and forget those that ended."""
        self.handler.engine.fan_out.open_runs[self.run_id] = self
        _RUNS.set((*filter(attrgetter("run_id"), _RUNS.get()), self))

    def covers(self, messages: Sequence[BaseMessage]) -> bool:
        """Whether this run began with these very messages, and still waits for its model."""
        last = messages[-1].additional_kwargs if messages else None
        return self.open and len(messages) == self._length and last is self._last


def claim(messages: Sequence[BaseMessage]) -> Run | None:
    """Take the latest run with these very messages. It cannot be claimed again."""
    runs: list[Run] = []  # one for each of its handlers
    for run in reversed(_RUNS.get()):
        if run.covers(messages):
            run.claimed = True
            if not runs or run.run_id == runs[-1].run_id:
                run.open = False
                runs.insert(0, run)
    if not runs:
        return None
    return _choose(_dropped(runs, messages, runs[-1].metadata, runs[-1].run_id) + runs)


def end(run_id: object, handler: BaseHandler) -> Run | None:
    """End a handler's run. If no model's method took it, return it, to the first that asks."""
    handler.engine.fan_out.open_runs.pop(run_id, None)
    unreached = []
    for run in _RUNS.get():
        if run.run_id != run_id:
            continue
        if not run.claimed:
            run.claimed = True
            unreached.append(run)
        if run.handler is handler:
            run.open, run.run_id = False, None
    return _choose(unreached) if unreached else None


def inherited(messages: Sequence[BaseMessage]) -> Run | None:
    """Make a run for a call that no handler announced, if the run around it has one of ours."""
    metadata = (var_child_runnable_config.get() or {}).get("metadata") or {}
    return _choose(_dropped([], messages, metadata, None))


def _dropped(
    announced: list[Run],
    messages: Sequence[BaseMessage],
    metadata: Mapping[str, Any],
    run_id: object,
) -> list[Run]:
    """Make a run for each outer handler that a call lost by passing callbacks of its own."""
    if (config := var_child_runnable_config.get()) is None:
        return []
    present = list(map(attrgetter("handler"), announced))
    return [
        Run(handler, messages, metadata, run_id)
        for handler in getattr(config.get("callbacks"), "inheritable_handlers", ())
        if isinstance(handler, BaseHandler) and handler not in present
    ]


def _choose(runs: list[Run]) -> Run | None:
    """Choose which of one call's runs takes it. Every other LangCache gets its records too."""
    if len(runs) < 2:
        return runs[0] if runs else None
    runs = [run for run in runs if run.context.mode != "off" or run.handler.stages] or runs
    chosen = max(reversed(runs), key=lambda run: run.handler.precedence)
    chosen.context = shared(chosen.handler.engine, chosen.context, runs)
    return chosen


def shared(engine: Engine, context: CallContext, runs: Sequence[Run]) -> CallContext:
    """Extend the context of a call that `engine` takes, to those runs' ledgers and budgets."""
    origin, ledgers = context.origin, [engine.ledger]
    for run in runs:
        ledger, labels = run.handler.engine.ledger, run.context.origin.labels
        if ledger not in ledgers and run.context.mode != "off":
            origin = origin._replace(
                observers=(*origin.observers, ledger.observer(dict(labels), ledgers)),
                labels=origin.labels + (labels if ledger.shares_log_with(ledgers[0]) else ()),
                budgets=origin.budgets + run.context.origin.budgets,
            )
            ledgers.append(ledger)
    return replace(context, origin=origin)
