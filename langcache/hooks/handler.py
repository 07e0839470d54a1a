"""The callback handler. Every way in only attaches it to a run."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, cast
from uuid import UUID, uuid4
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from msgspec.structs import replace

from langcache import collector
from langcache.engine.engine import Engine
from langcache.engine.stages import Stage
from langcache.hooks import model_patches, runs, stack
from langcache.hooks.guard import or_else
from langcache.hooks.origin import context_of, note_caller
from langcache.hooks.pipeline import book_unreached
from langcache.hooks.tracing import trace_for
from langcache.ledger.booking import new_call
from langcache.planning.context import CallContext
from langcache.warn_once import WarnOnce


class _Installed:
    """The handler that joins every run in the process. LangChain reads it as a ContextVar."""

    handler: BaseCallbackHandler | None = None

    @or_else(attrgetter("handler"))
    def get(self) -> BaseCallbackHandler | None:
        note_caller()
        return self.handler


class _Ambient:
    """A ContextVar that is pickled by name, so that cloudpickle can take a wrapped function."""

    def __init__(self) -> None:
        variable: ContextVar[Any] = ContextVar("langcache_handler", default=None)
        self.get, self.set, self.reset = variable.get, variable.set, variable.reset

    def __reduce__(self) -> str:
        return "AMBIENT"


AMBIENT = cast("ContextVar[BaseCallbackHandler | None]", _Ambient())
"""Joins every run that starts in this context, whatever callbacks that run is given."""
INSTALLED = _Installed()
register_configure_hook(AMBIENT, inheritable=True)
register_configure_hook(cast(Any, INSTALLED), inheritable=True)


def context_outside_run(
    engine: Engine, metadata: Mapping[str, Any], messages: Sequence[BaseMessage] = ()
) -> CallContext:
    """Describe a request of our own, such as a prewarm, which an installed cache must see too."""
    installed = INSTALLED.handler
    others = [runs.Run(installed, (), metadata)] if isinstance(installed, Handler) else []
    context = runs.shared(engine, context_of(engine, metadata), others)
    return engine.holdout.assigned(context, messages) if engine.holdout else context


class Handler(runs.BaseHandler):
    """Caches and prices each chat model call of the runs that it is attached to."""

    run_inline = True  # or its context variable would not reach an async model call
    ignore_agent = ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, engine: Engine, precedence: int = 0) -> None:
        self.engine, self.precedence, self.stages = engine, precedence, ()
        self.plain = self
        """The same without the stages that one way in added."""
        self._patched: set[tuple[str, int]] = set()
        self._id = uuid4()
        _handlers[self._id] = self

    def with_stages(self, *stages: Stage) -> "Handler":
        """Make a handler that also runs these stages, outermost first."""
        collector.watch()  # a stage runs in every mode
        handler = Handler(self.engine, self.precedence + len(stages))
        handler.stages, handler.plain = (*self.stages, *stages), self.plain
        return handler

    def __deepcopy__(self, memo: object) -> "Handler":
        return self

    def __copy__(self) -> "Handler":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A reference to this handler. An installed one joins each run anyway, so it needs none."""
        if self.precedence < 0:
            return BaseCallbackHandler, ()
        return _unpickled, (self._id,)

    def ambient(self) -> BaseCallbackHandler:
        """Choose the value of `AMBIENT`. A plain wrapper inside a compacting one leaves it."""
        outer = AMBIENT.get()
        return outer if isinstance(outer, Handler) and outer.plain is self else self

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Announce a model's run, and patch that model's class if it is new."""
        structured = "ls_structured_output_format" in (kwargs.get("options") or ())
        metadata = metadata or {}
        if "thread_id" not in metadata and (thread := stack.configured_thread()) is not None:
            metadata = metadata | {"thread_id": thread}
        run = runs.Run(self, messages[0], metadata, run_id, structured=structured)
        handlers = stack.handlers_of_run() if run.context.mode != "off" else ()
        if len(handlers) > 1 and (trace := trace_for(handlers, run_id, run.context.kind)):
            origin = run.context.origin._replace(observers=(trace.add,))
            run.context = replace(run.context, origin=origin)
        engine, run.class_name = self.engine, serialized.get("id", ["?"])[-1]
        seen = str(serialized.get("id")), len(self.stages)
        if seen not in self._patched and (
            self.stages or run.context.mode != "off" or engine.must_repair(messages[0])
        ):
            collector.watch()
            model_patches.install(
                every_class=bool(self.stages or engine.spending or engine.holdout)
            )
            self._patched.add(seen)
        run.announce()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        """End a run, and book it by LangChain's counts if no patch of ours saw it."""
        run = runs.end(run_id, self)
        if run is None or run.context.mode == "off":
            return
        message = getattr(response.generations[0][0], "message", None)
        counts = getattr(message, "usage_metadata", None)
        if counts and counts.get("total_cost") == 0:
            return  # LangChain's own response cache answered
        provider = run.metadata.get("ls_provider") or "unknown"
        model = run.metadata.get("ls_model_name") or run.class_name
        call = new_call(run.context, provider, model, run.at)
        book_unreached(run.handler.engine, run.context, call, counts, run.class_name)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        """End a run that failed."""
        runs.end(run_id, self)


_handlers: WeakValueDictionary[UUID, Handler] = WeakValueDictionary()
_notices = WarnOnce()


def _unpickled(handler_id: UUID) -> BaseCallbackHandler:
    """The handler itself in its own process or a fork, and elsewhere one that does nothing."""
    if handler := _handlers.get(handler_id):
        return handler
    message = (
        "A model or config was unpickled in a process that lacks its LangCache. To cache its "
        "calls, make a LangCache in this process, and wrap the model again or install it."
    )
    _notices.warn(message, message)
    return BaseCallbackHandler()
