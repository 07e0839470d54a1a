"""The tool with which an agent fetches what compaction has left out.

A tool sees the thread as it is stored, and other middleware may redact that before each model call.
So the search is made when the model asks for it, in the messages that compaction was given. The
reply carries the pages, sealed, to whichever worker runs the tool.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.prebuilt import InjectedState
from pydantic import BaseModel, Field, ValidationError

from langcache.compaction.history import History
from langcache.compaction.sealing import key_for
from langcache.compaction.search import left_out, search
from langcache.compaction.view import RECALL
from langcache.engine.engine import Engine
from langcache.engine.io import IO, run
from langcache.hooks.origin import context_of
from langcache.records.replies import REPLIES

DESCRIPTION = (
    "Search the earlier parts of this conversation that were summarized, cleared or shortened to "
    "save space. Returns the exact text around each match, the newest first. Use it when you need "
    "a detail that you can no longer see."
)
RECALLED = "langcache_recalled"
"""The key of the pages in a reply's metadata."""
ASK_AGAIN = "That search could not be made. Try it once more, and then go on without it."


class Query(BaseModel):
    """The tool's arguments."""

    text: str = Field(description="A name, phrase or line to look for, or the id of a tool call.")
    page: int = Field(1, description="Which page of the matches to return.")


class _Arguments(Query):
    messages: Annotated[Any, InjectedState("messages")]


def sealed_pages(
    output: Sequence[ChatGeneration], history: History, thread: str | None
) -> dict[str, Any]:
    """Make the record that answers a reply's calls of the tool. `output` is the reply's parts."""
    replies: list[Any] = [each.message for each in output]
    parts = [each for each in replies if vars(each).get("tool_call_chunks")]
    if any(chunk["name"] == RECALL for each in parts for chunk in each.tool_call_chunks):
        replies = [parts[0] + parts[1:]]
    calls = (call for reply in replies for call in vars(reply).get("tool_calls", ()))
    queries = [*filter(None, (_query(call["args"]) for call in calls if call["name"] == RECALL))]
    if not queries:
        return {}
    passages, key = left_out(history.messages, history.record), history.seals.key
    pages = [
        key.sealer(_binding(query, thread)).seal(
            search(passages, query.text, query.page).encode(errors="replace")
        )
        for query in queries
    ]
    return {RECALLED: {"key": key.id, "pages": pages}}


def recall_tool(engine: Engine, models: Sequence[Any]) -> BaseTool:
    """Make the tool, for agents that call these models."""

    async def fetch(query: Query, messages: Sequence[BaseMessage], config: Any, io: IO) -> str:
        for model in models or [None]:  # this worker may not have called it yet
            await key_for(engine, model, io)
        reply = next(each for each in reversed(messages) if each.type in REPLIES)
        record = reply.response_metadata.get(RECALLED) or {}
        if (key := engine.summary_keys.get(record.get("key"))) is None:
            return ASK_AGAIN
        thread = context_of(engine, config.get("metadata") or {}).origin.thread
        pages = filter(None, map(key.sealer(_binding(query, thread)).unseal, record["pages"]))
        return next(map(bytes.decode, pages), ASK_AGAIN)

    def recall(messages: Any, config: RunnableConfig, **query: Any) -> str:
        return run(fetch(Query(**query), messages, config, engine.blocking))

    async def arecall(messages: Any, config: RunnableConfig, **query: Any) -> str:
        return await fetch(Query(**query), messages, config, engine.asynchronous)

    return StructuredTool(
        name=RECALL, description=DESCRIPTION, args_schema=_Arguments, func=recall, coroutine=arecall
    )


def _query(arguments: Mapping[str, Any]) -> Query | None:
    try:
        return Query.model_validate(arguments)
    except ValidationError:  # the tool itself will tell the model
        return None


def _binding(query: Query, thread: str | None) -> bytes:
    return ascii((RECALL, thread, query.text, query.page)).encode()
