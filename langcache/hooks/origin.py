"""Reads where a call comes from out of its run's metadata and the stack."""

import asyncio
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import Any, get_args

from langchain_core.runnables.config import var_child_runnable_config

from langcache.engine.engine import Engine
from langcache.ledger.labels import labels_of
from langcache.planning.context import CallContext, Mode, Origin

MODES: tuple[Mode, ...] = get_args(Mode)
_LIBRARIES = re.compile(
    r"(langchain|langgraph|langsmith|langcache|langfuse|deepagents|opentelemetry|openinference"
    r"|wrapt|tenacity|pydantic|anyio|langserve|fastapi|starlette|uvicorn)(_\w+)?$"
)
_CHAT_MODELS = "langchain_core.language_models.chat_models"
_CALLBACK_DEPTH = 16
"""Frames from a model's `invoke` or `stream` to a callback, with room for tracers' wrappers."""
_CALLER: ContextVar[str | None] = ContextVar("langcache_caller", default=None)


def context_of(
    engine: Engine, metadata: Mapping[str, Any], run_id: object = None, structured: bool = False
) -> CallContext:
    thread, node = metadata.get("thread_id"), metadata.get("langgraph_node")
    if thread is None and (config := var_child_runnable_config.get()):
        thread = config.get("configurable", {}).get("thread_id")  # only graphs copy it to metadata
    task = metadata.get("langgraph_checkpoint_ns", "").rpartition("|")[0]
    purpose = metadata.get("lc_source")
    names = _without_ids(task), node, purpose, metadata.get("langcache_site")
    origin = Origin(
        thread=None if thread is None else str(thread),
        node=node,
        task=task,
        place="|".join([str(name) for name in names if name]),
        tenant=str(metadata.get("langcache_tenant", "")),
        agent=metadata.get("lc_agent_name"),
        source=_source() or _CALLER.get(),
        run_id=None if run_id is None else str(run_id),
        labels=tuple(labels_of(metadata, engine.labels).items()),
    )
    return CallContext(
        origin=origin,
        mode=_mode(engine, metadata.get("langcache_mode")),
        kind="summary" if purpose == "summarization" else "call",
        structured=structured,
    )


def with_thread(metadata: dict[str, Any]) -> dict[str, Any]:
    """From within a callback. A model tells no handler of its `configurable`, so the stack must."""
    frame = None if "thread_id" in metadata else sys._getframe(1)
    for _ in range(_CALLBACK_DEPTH):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == _CHAT_MODELS and "config" in frame.f_code.co_varnames:
            thread = (frame.f_locals["config"] or {}).get("configurable", {}).get("thread_id")
            return metadata if thread is None else metadata | {"thread_id": thread}
        frame = frame.f_back
    return metadata


def _mode(engine: Engine, wanted: Any) -> Mode:
    if wanted is None or engine.forced_mode:
        return engine.mode
    if wanted in MODES:
        return MODES[MODES.index(wanted)]
    message = "A run's langcache_mode is ignored, since it is none of %s."
    engine.notices.warn(message, message, ", ".join(map(repr, MODES)))
    return engine.mode


def note_caller() -> None:
    """As any run starts, keep the application's line for the tasks and threads that it spawns."""
    if (source := _source()) or var_child_runnable_config.get() is None:
        _CALLER.set(source)


def _source() -> str | None:
    """The innermost line on the stack that is the application's own."""
    frame: FrameType | None = sys._getframe(2)
    try:
        task_start = getattr(asyncio.current_task().get_coro(), "cr_frame", None)  # type: ignore[union-attr]
    except (RuntimeError, AttributeError):
        task_start = None
    while frame and _is_library(frame.f_globals.get("__name__")):
        if frame is task_start:  # beyond it lie the event loop, and whoever started that
            return None
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


@lru_cache(maxsize=4096)
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or bool(_LIBRARIES.match(package))


@lru_cache(maxsize=256)
def _without_ids(namespace: str) -> str:
    return re.sub(r":[^|]*|\|\d+(?=\||$)", "", namespace)
