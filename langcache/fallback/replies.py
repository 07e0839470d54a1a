"""Does to a route's output what its own run would have done, and checks that it is whole."""

import json
from typing import Any, cast

from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk

from langcache.engine.stages import Response, for_caller
from langcache.errors import EmptyReplyError, IncompleteStreamError
from langcache.fallback.routes import FallbackRoute
from langcache.planning.failures import ErrorKind
from langcache.providers.base import Json
from langcache.providers.reply_formats import THINKING, finish_of, has_finish_signal, reports_error

_FRAMING = frozenset({"type", "index", "id", "extras", "phase", "status"})
_CALLS = ("tool_call_chunks", "tool_calls", "invalid_tool_calls")
_EMPTY_KINDS = {
    "refusal": ErrorKind.MALFORMED,  # which ends the call: to ask elsewhere is the user's choice
    "flawed": ErrorKind.UNKNOWN,
    "error": ErrorKind.TRANSIENT,
    "context_window": ErrorKind.OVERFLOW,
}


class ReplyChecker:
    """Stamps one attempt's output, and raises if it is not a whole answer."""

    def __init__(self, route: FallbackRoute, stamp: Json) -> None:
        self._route, self._stamp = route, stamp
        self._chunks, self._finished, self._shown = 0, False, False
        self._index, self._block_type = -1, ""

    def see(self, generation: ChatGeneration) -> None:
        """Check and stamp a whole answer, or one chunk."""
        message, streamed = generation.message, isinstance(generation, ChatGenerationChunk)
        metadata = {**(generation.generation_info or {}), **message.response_metadata}
        self._shown = self._shown or shows_something(generation)
        if self._shown and reports_error(metadata):
            problem = f"{self._route.name} ended its answer with an error."
            raise for_caller(IncompleteStreamError(problem))
        self._finished = self._finished or not streamed or has_finish_signal(metadata)
        # A stream is stamped once, since merging its chunks joins their strings.
        added, changes = dict(() if streamed and self._chunks else self._stamp), {}
        self._chunks += 1
        if self._route.model.output_version == "v1":
            added["output_version"] = "v1"
            changes["content"] = blocks = cast(list[Any], message.content_blocks)
            for block in blocks if streamed else ():
                if block["type"] != self._block_type:
                    self._index, self._block_type = self._index + 1, block["type"]
                block.setdefault("index", self._index)
        if added:
            metadata = {**message.response_metadata, **added}
            generation.message = message.model_copy(
                update={**changes, "response_metadata": metadata}
            )

    def end(self, error: BaseException | None) -> None:
        """Raise if the stream just stopped, which most integrations take for an answer."""
        cut = not self._chunks or (self._route.needs_finish_signal and not self._finished)
        if cut and error is None:
            raise for_caller(
                IncompleteStreamError(
                    f"The answer of {self._route.name} ended without a finish signal. If this "
                    "model never sends one, give it require_finish_signal=False."
                )
            )


def answer_as_text(generation: ChatGeneration, tool: str) -> None:
    """Turn a call of the tool that stood in for native structured output into that output."""
    reply = cast(AIMessage, generation.message)
    others = [call for call in reply.tool_calls if call["name"] != tool]
    if answers := [call["args"] for call in reply.tool_calls if call["name"] == tool]:
        changes = {"content": "" if others else json.dumps(answers[0]), "additional_kwargs": {}}
        generation.message = reply.model_copy(update={**changes, "tool_calls": others})


def empty_failure(response: Response) -> tuple[EmptyReplyError, ErrorKind] | None:
    """Describe a response that has ended in a failure with no answer, and give its usual kind."""
    result = response.result
    generations = result.generations if result else response.pending
    if not response.ended or any(shows_something(each, thinking=False) for each in generations):
        return None
    metadata = dict(result.llm_output or {}) if result else {}
    for each in generations:
        message = each.message
        for fields in each.generation_info, message.additional_kwargs, message.response_metadata:
            metadata |= {name: value for name, value in (fields or {}).items() if value}
    ended, reason = finish_of(metadata)
    kind = _EMPTY_KINDS.get(ended)
    return (EmptyReplyError(reason, refused=ended == "refusal"), kind) if kind else None


def shows_something(generation: ChatGeneration, *, thinking: bool = True) -> bool:
    """Whether it has any content. The events that open a stream have none."""
    message = generation.message
    if any(getattr(message, name, None) for name in _CALLS):
        return True
    if isinstance(message.content, str):
        reasoning = thinking and message.additional_kwargs.get("reasoning_content")
        return bool(message.content or reasoning)
    return any(
        block if isinstance(block, str) else any(block[key] for key in block.keys() - _FRAMING)
        for block in message.content
        if thinking or isinstance(block, str) or block.get("type") not in THINKING
    )
