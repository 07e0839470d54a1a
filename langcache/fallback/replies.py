"""Does to a route's output what its own run would have done, and checks that it is whole."""

from typing import Any, cast

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models._utils import _update_message_content_to_blocks
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from langcache.fallback.routes import STAMP, Route

_FINISH_SIGNALS = ("finish_reason", "normalized_finish_reason", "finish_state", "stop_reason")
_CHECK_THEMSELVES = (None, "bedrock", "bedrock_converse")
_FRAMING = frozenset({"type", "index", "id", "extras", "phase", "status"})


class Replies:
    def __init__(self, route: Route) -> None:
        self._route, self._v1 = route, route.model.output_version == "v1"
        self._chunks = 0
        self._finished = False
        self._index, self._block_type = -1, ""
        self.usage: UsageMetadata | None = None

    def whole(self, result: ChatResult) -> ChatResult:
        for generation in result.generations:
            self._take(generation)
            generation.message.response_metadata[STAMP] = self._route.name
        return result

    def chunk(self, chunk: ChatGenerationChunk) -> ChatGenerationChunk:
        self._take(chunk)
        if not self._chunks:  # once, since merging chunks joins their strings
            chunk.message.response_metadata[STAMP] = self._route.name
        self._chunks += 1
        for block in cast(list[dict[str, Any]], chunk.message.content) if self._v1 else ():
            if block["type"] != self._block_type:
                self._index, self._block_type = self._index + 1, block["type"]
            block.setdefault("index", self._index)
        return chunk

    def end(self) -> None:
        """Most integrations take a stream that just stops for an answer, half a tool call too."""
        model = self._route.model
        required = model._requires_finish_signal() or (
            model.require_finish_signal is None and self._route.family not in _CHECK_THEMSELVES
        )
        if not self._chunks or (required and not self._finished):
            raise IncompleteStreamError(
                f"The stream from {self._route.name} ended without a finish signal. If this model "
                "never sends one, give it require_finish_signal=False."
            )

    def _take(self, generation: ChatGeneration) -> None:
        message = generation.message
        metadata = {**(generation.generation_info or {}), **message.response_metadata}
        if metadata.get("finish_reason") == "error":  # OpenRouter's only sign of one
            raise IncompleteStreamError(f"{self._route.name} ended its answer with an error.")
        if metadata and not self._finished:
            blocked = (metadata.get("prompt_feedback") or {}).get("block_reason")  # Gemini
            self._finished = bool(blocked or any(map(metadata.get, _FINISH_SIGNALS)))
        if usage := getattr(message, "usage_metadata", None):
            self.usage = add_usage(self.usage, usage) if self.usage else usage
        if self._v1:
            generation.message = _update_message_content_to_blocks(message, "v1")
        elif not self._chunks:  # a model may hand out the same message twice
            copied = dict(message.response_metadata)
            generation.message = message.model_copy(update={"response_metadata": copied})


def shows_something(chunk: ChatGenerationChunk) -> bool:
    """False for the events that open a stream, after which another route can still take over."""
    message = chunk.message
    if getattr(message, "tool_call_chunks", None):
        return True
    if isinstance(message.content, str):
        return bool(message.content or message.additional_kwargs.get("reasoning_content"))
    return any(
        block if isinstance(block, str) else any(block[key] for key in block.keys() - _FRAMING)
        for block in message.content
    )
