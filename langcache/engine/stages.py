"""The contract between the stages of a model call: compaction, then routing, then sending."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from msgspec import Struct

from langcache.collector import outside_collection
from langcache.engine.io import IO
from langcache.ledger.records import Call
from langcache.planning.context import CallContext, Quote

E = TypeVar("E", bound=BaseException)

FOR_CALLER = "langcache_for_caller"


def for_caller(error: E) -> E:
    """Mark an error as one that the caller must see. Any other is taken for a fault of ours."""
    vars(error)[FOR_CALLER] = True
    return error


class ModelCall(Struct, frozen=True, kw_only=True):
    """One call of a chat model. A stage passes on a changed copy."""

    model: BaseChatModel
    messages: list[BaseMessage]
    arguments: Mapping[str, Any]
    context: CallContext
    metadata: Mapping[str, Any]
    """The run's."""
    streams: bool = False
    """The answer is wanted as a stream. A model that cannot give one answers whole."""


class Response:
    """A model's answer: a whole result, or a stream whose first chunk has come."""

    def __init__(self) -> None:
        self.result: ChatResult | None = None
        self.stream: Iterator[Any] | AsyncIterator[Any] | None = None
        self.pull: Callable[[], Awaitable[ChatGenerationChunk | None]] | None = None
        self.pending: deque[ChatGenerationChunk] = deque()
        """Chunks that have come, and that the caller has not been given yet."""
        self.ended = False
        self.quote: Quote | None = None
        """The request's cost, as expected before sending."""
        self.after: Quote | None = None
        """Once it has ended: for the same prompt again, by the provider's counts."""
        self.calls: list[Call] = []
        """Once it has ended: the ledger's records of it."""
        self.holds_last = False
        """Keep back a chunk that may be the last, so that `stamp` can use it at the end."""
        self._on_output: list[Callable[[ChatGeneration], object]] = []
        self._on_end: list[Callable[[BaseException | None], object]] = []

    def on_output(self, listener: Callable[[ChatGeneration], object]) -> None:
        """Show each generation or chunk, past and future, to `listener`, which may change it."""
        self._on_output.append(listener)
        for generation in self.result.generations if self.result else self.pending:
            listener(generation)

    def on_end(self, listener: Callable[[BaseException | None], object]) -> None:
        """Call `listener` once, with any error. If it raises, later listeners get that error."""
        if self.ended:
            listener(None)
        else:
            self._on_end.append(listener)

    def stamp(self, metadata: Mapping[str, Any]) -> None:
        """Add to the reply's `response_metadata`, on one chunk only, since merging joins values."""
        if not (self.result or self.pending):
            message = AIMessageChunk(content="", chunk_position="last" if self.ended else None)
            self.pending.append(ChatGenerationChunk(message=message))
        for generation in self.result.generations if self.result else [self.pending[-1]]:
            merged = {**generation.message.response_metadata, **metadata}
            generation.message = generation.message.model_copy(update={"response_metadata": merged})

    async def read(self) -> ChatGenerationChunk | None:
        """Receive one more chunk into `pending`. Returns it, or `None` at the end."""
        if self.ended or self.pull is None:
            return None
        try:
            if (chunk := await self.pull()) is not None:
                for listener in self._on_output:
                    listener(chunk)
                return chunk
        except BaseException as error:
            self.end(error)
            raise
        self.end(None)
        return None

    def end(self, error: BaseException | None) -> None:
        """Tell the listeners that the answer has ended, and with what error."""
        outside_collection(partial(self._end, error))  # that is how an abandoned stream ends

    def _end(self, error: BaseException | None) -> None:
        listeners, self._on_end, self.ended, raised = self._on_end, [], True, None
        self.pull = None  # it refers back to this response, and to the whole prompt
        for listener in listeners:
            try:
                listener(raised or error)
            except Exception as failure:
                raised = raised or failure
        if raised and not error:
            raise raised

    async def whole(self) -> ChatResult:
        """Wait for the complete answer, however it comes."""
        while await self.read() is not None:
            pass
        if self.result is None:
            self.result = generate_from_stream(iter(self.pending))
        return self.result

    async def has_chunk(self) -> bool:
        """Wait until `pending` has a chunk for the caller. False when none is left."""
        pending = self.pending
        if self.result and self.stream is None:
            pending.append(as_chunk(self.result))
            self.result, self.stream = None, iter(())
        while not pending or (self.holds_last and len(pending) == 1 and _may_be_last(pending[0])):
            if await self.read() is None:
                break
        return bool(pending)


class Next(Protocol):
    """The stages that remain, down to the model. No call through it starts a LangChain run."""

    @property
    def io(self) -> IO: ...

    async def send(self, call: ModelCall) -> Response:
        """Raises the model's own error if it fails before its first chunk."""

    async def quote(self, call: ModelCall) -> Quote | None:
        """Estimate the call's cost, if its request can be built without sending anything."""

    def blocking(self) -> "Next":
        """Copy this for use later, from a background thread, with `io.run`."""


class Stage(Protocol):
    """A step that may change a call, make other calls, or try it again."""

    async def send(self, call: ModelCall, next: Next) -> Response: ...

    async def quote(self, call: ModelCall, next: Next) -> Quote | None: ...


def has_tokens(chunk: ChatGeneration) -> bool:
    """Whether a chunk holds any of the answer."""
    return bool(chunk.message.content or getattr(chunk.message, "tool_call_chunks", None))


def _may_be_last(chunk: ChatGenerationChunk) -> bool:
    return not has_tokens(chunk) or getattr(chunk.message, "chunk_position", None) == "last"


def as_chunk(result: ChatResult) -> ChatGenerationChunk:
    """Turn a whole answer into one chunk of a stream."""
    generation = result.generations[0]
    message = generation.message
    fields = {name: value for name, value in message if name not in ("type", "chunk_position")}
    fields["response_metadata"] = {**(result.llm_output or {}), **message.response_metadata}
    chunk = AIMessageChunk(**fields, chunk_position="last")
    return ChatGenerationChunk(message=chunk, generation_info=generation.generation_info)
