"""Reads where a call comes from out of its run's metadata."""

import re
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, get_args

from langchain_core.runnables.config import var_child_runnable_config

from langcache.engine.engine import Engine
from langcache.hooks.stack import application_line
from langcache.ledger.labels import labels_of
from langcache.planning.context import CallContext, Mode, Origin

MODES: tuple[Mode, ...] = get_args(Mode)
_CALLER: ContextVar[str | None] = ContextVar("langcache_caller", default=None)


def context_of(
    engine: Engine, metadata: Mapping[str, Any], run_id: object = None, structured: bool = False
) -> CallContext:
    """Describe a call. `run_id` is that of its model's run, if LangChain has started one."""
    thread, node = metadata.get("thread_id"), metadata.get("langgraph_node")
    if thread is None and (config := var_child_runnable_config.get()):
        thread = config.get("configurable", {}).get("thread_id")  # only graphs copy it to metadata
    task = metadata.get("langgraph_checkpoint_ns", "").rpartition("|")[0]
    purpose, mode = metadata.get("lc_source"), metadata.get("langcache_mode")
    names = _without_ids(task), node, purpose, metadata.get("langcache_site")
    # The start of a run has just noted its line.
    source = _CALLER.get() if run_id else application_line() or _CALLER.get()
    mode = engine.mode if mode is None or engine.forced_mode else _checked_mode(engine, mode)
    labels = labels_of(metadata, engine.labels) if engine.labels else {}
    origin = Origin(
        thread=None if thread is None else str(thread),
        node=node,
        task=task,
        path="|".join(map(str, filter(None, names))),
        tenant=str(metadata.get("langcache_tenant", "")),
        agent=metadata.get("lc_agent_name"),
        source=source,
        run_id=None if run_id is None else str(run_id),
        labels=tuple(labels.items()),
        budgets=((engine.spending, labels),) if engine.spending and mode != "off" else (),
    )
    return CallContext(
        origin=origin,
        mode=mode,
        kind="summary" if purpose == "summarization" else "call",
        structured=structured,
    )


def _checked_mode(engine: Engine, wanted: Any) -> Mode:
    if wanted in MODES:
        return MODES[MODES.index(wanted)]
    message = "A run's langcache_mode is ignored, since it is none of %s."
    engine.notices.warn(message, message, ", ".join(map(repr, MODES)))
    return engine.mode


def note_caller() -> None:
    """Keep the application's line as any run starts, for that run and the tasks that it spawns."""
    if (source := application_line()) or var_child_runnable_config.get() is None:
        _CALLER.set(source)


@lru_cache(maxsize=256)
def _without_ids(namespace: str) -> str:
    return re.sub(r":[^|]*|\|\d+(?=\||$)", "", namespace)
