"""Tells tracers and usage callbacks what the ledger knows, and token streams nothing.

LangChain reports one request for each run. Any other, such as a summary or a failed attempt,
becomes a child run without text. Costs go on the trace and never on a message, since LangChain
cannot add up usage that holds a float.
"""

import inspect
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from langchain_core.callbacks import (
    BaseCallbackHandler,
    CallbackManager,
    UsageMetadataCallbackHandler,
)
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tracers import BaseTracer

from langcache.hooks.guard import guard_listener
from langcache.hooks.runs import BaseHandler
from langcache.ledger.booking import DELEGATED
from langcache.ledger.records import Call
from langcache.providers.base import SELF_HOSTED

USAGE = "usage_metadata"
LANGSMITH_PROVIDERS = {
    "azure_openai": "azure",
    "bedrock": "amazon_bedrock",
    "vertex": "google_vertexai",
}


class Trace:
    """Takes the records of one model run, for that run's other callback handlers."""

    def __init__(self, handlers: list[BaseCallbackHandler], run_id: UUID, kind: str) -> None:
        self._handlers, self._run_id, self._kind = handlers, run_id, kind
        self._latest: Call | None = None

    @guard_listener
    def add(self, call: Call) -> None:
        """Put the run's last attempt on the run itself, and any other record on a child run."""
        if call.kind in ("ping", "storage"):  # they outlive the run
            return
        if call.kind != self._kind or (call.reason or "").startswith(DELEGATED):
            self._add_child(call)
            return
        earlier, self._latest = self._latest, call
        if earlier:
            self._add_child(earlier)
        self._annotate(self._run_id, call)

    def _add_child(self, call: Call) -> None:
        manager = CallbackManager(self._handlers, parent_run_id=self._run_id)
        name = "summary" if call.kind == "summary" else "attempt"
        manager.add_metadata(_model(call) | {"duration_s": call.duration_s})
        (run,) = manager.on_chat_model_start({"name": name}, [[]], name=name)
        self._annotate(run.run_id, call)
        reply = AIMessage(
            "", usage_metadata=_tokens(call) or None, response_metadata={"model_name": call.model}
        )
        result = LLMResult(generations=[[ChatGeneration(message=reply)]])
        if call.error is None:
            run.on_llm_end(result)
            return
        run.on_llm_error(type(call.error, (Exception,), {})(f"{call.model} failed"))
        for handler in self._handlers if call.input_tokens else ():
            if isinstance(handler, UsageMetadataCallbackHandler):  # it ignores errors
                handler.on_llm_end(result)

    def _annotate(self, run_id: UUID, call: Call) -> None:
        for handler in self._handlers:
            if isinstance(handler, BaseTracer) and (run := handler.run_map.get(str(run_id))):
                metadata = _Metadata(run.extra.get("metadata") or {}, **_model(call))
                metadata.pop(USAGE, None)
                if usage := _tokens(call) | _costs(call):
                    metadata[USAGE] = usage
                run.extra["metadata"] = metadata


class _Metadata(dict[str, Any]):
    """A run's metadata, in which the ledger's usage survives the tracer's setting its own."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value | self.get(key, {}) if key == USAGE else value)


def trace_for(handlers: Sequence[BaseCallbackHandler], run_id: UUID, kind: str) -> Trace | None:
    """Make the trace of a run that has these handlers, if any of them wants one."""
    wanting = list(filter(_wants_runs, handlers))
    return Trace(wanting, run_id, kind) if wanting else None


def _wants_runs(handler: BaseCallbackHandler) -> bool:
    """Whether a handler may be shown our child runs.

    One that passes tokens on may not, since it may take any run's end for the answer's.
    """
    if isinstance(handler, BaseHandler) or inspect.iscoroutinefunction(handler.on_llm_end):
        return False
    if isinstance(handler, BaseTracer):
        return not hasattr(handler, "tap_output_aiter")  # as that of `astream_log` has
    return type(handler).on_llm_new_token is BaseCallbackHandler.on_llm_new_token


def _model(call: Call) -> dict[str, Any]:
    if call.assumed or call.provider == SELF_HOSTED:  # LangChain's own guess is as good
        return {"ls_model_name": call.model}
    provider = LANGSMITH_PROVIDERS.get(call.provider, call.provider)
    return {"ls_provider": provider, "ls_model_name": call.model}


def _tokens(call: Call) -> Any:
    if call.input_tokens is None:
        return {}
    details = {"cache_read": call.read_tokens, "cache_creation": call.write_tokens}
    return {
        "input_tokens": call.input_tokens,
        "output_tokens": call.output_tokens or 0,
        "total_tokens": call.input_tokens + (call.output_tokens or 0),
        "input_token_details": {name: n for name, n in details.items() if n is not None},
    }


def _costs(call: Call) -> dict[str, float]:
    total, spent = call.cost_usd, call.input_cost_usd
    if total is None:
        return {}
    parts = {} if spent is None else {"input_cost": spent, "output_cost": total - spent}
    return {"total_cost": total, **parts}
