"""All that langcache reads from the stack, because LangChain passes it to no callback or hook.

A reader that does not find its frame gives nothing, and the call goes on without that fact.
"""

import asyncio
import re
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

_LIBRARIES = re.compile(
    r"(langchain|langgraph|langsmith|langcache|langfuse|deepagents|opentelemetry|openinference"
    r"|sentry|wrapt|tenacity|pydantic|anyio|langserve|fastapi|starlette|uvicorn)(_\w+)?$"
)
_DEPTH = 16
"""Frames from a model's `invoke` or `stream` to a callback, with room for tracers' wrappers."""


def configured_thread() -> object:
    """Find the `thread_id` in the config that a model was called with, from within a callback."""
    config = _locals_in("langchain_core.language_models.chat_models", "config").get("config")
    return (config or {}).get("configurable", {}).get("thread_id")


def handlers_of_run() -> Sequence[BaseCallbackHandler]:
    """Find all the handlers of the run that is starting, from within one's callback."""
    manager = _locals_in("langchain_core.callbacks.manager", "self").get("self")
    return getattr(manager, "handlers", ())


def agent_being_created() -> tuple[Sequence[object], Any, Any]:
    """Find the middleware, model and tool node of the `create_agent` that is compiling a graph."""
    found = _locals_in("langchain.agents.factory", "middleware")
    return found.get("middleware", ()), found.get("model"), found.get("tool_node")


def application_line() -> str | None:
    """Find the innermost line on the stack that is the application's own."""
    frame: FrameType | None = sys._getframe(1)
    try:
        task_start = getattr(asyncio.current_task().get_coro(), "cr_frame", None)  # type: ignore[union-attr]
    except (RuntimeError, AttributeError):
        task_start = None
    while frame and _is_library(frame.f_globals.get("__name__")):
        if frame is task_start:  # beyond it lie the event loop, and whoever started that
            return None
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _locals_in(module: str, variable: str) -> Mapping[str, Any]:
    """The locals of the nearest caller that is in `module` and has such a variable."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == module and variable in frame.f_code.co_varnames:
            return frame.f_locals
        frame = frame.f_back
    return {}


@lru_cache(maxsize=4096)
def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in sys.stdlib_module_names or bool(_LIBRARIES.match(package))
