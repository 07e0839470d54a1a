"""What every simulated API has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from random import Random

from langcache.testing.billing import Bill, Usage, list_price, listing
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Prompt, dumps
from langcache.testing.replies import Reply
from langcache.testing.rules.diagnostics import Comparisons
from langcache.testing.rules.gemini import CachedContent
from langcache.testing.rules.store import Assumptions, Moment, Store


@dataclass
class Backend:
    """The state behind all of one fake provider's endpoints."""

    assume: Assumptions
    cached_token_details: bool
    miss_rate: float
    store: Store = field(default_factory=Store)
    cached_contents: dict[str, CachedContent] = field(default_factory=dict)
    chance: Random = field(default_factory=lambda: Random(0))


@dataclass
class Turn:
    """A request that was accepted, and its outcome."""

    id: str
    request: Exchange
    at: Moment
    prompt: Prompt
    usage: Usage
    reply: Reply
    bill: Bill = field(default_factory=Bill)
    extras: Json = field(default_factory=dict)  # further fields of the response


class Endpoint(ABC):
    """One API of one vendor. A wire format implements it, and a vendor adjusts that."""

    provider: str
    seller: str  # the vendor's id in genai-prices
    id_prefix = "msg_"
    call_prefix = "call_"
    stream_type = "text/event-stream"
    overloaded_status = 503
    quota_status: int | None = None  # where it is not the fault's own

    def __init__(self, backend: Backend) -> None:
        self.backend, self.store, self.assume = backend, backend.store, backend.assume

    @cached_property
    def comparisons(self) -> Comparisons:
        """The recent prompts, for an API that explains its misses."""
        return Comparisons()

    @abstractmethod
    def read(self, request: Exchange) -> Prompt:
        """Read a request's prompt. Raises `ApiError` where the real API would refuse it."""

    @abstractmethod
    def use_cache(self, request: Exchange, prompt: Prompt, at: Moment) -> Usage:
        """Read from the cache and write to it, and count both."""

    @abstractmethod
    def response(self, turn: Turn) -> Json:
        """Make the body of an answer that is not streamed."""

    @abstractmethod
    def events(self, turn: Turn) -> Iterator[bytes]:
        """Make the events of a streamed answer."""

    @abstractmethod
    def error(self, error: ApiError) -> Json:
        """Make the body of an error response."""

    @abstractmethod
    def error_event(self) -> bytes:
        """A server's failure in the middle of a stream."""

    @abstractmethod
    def overflow(self, size: int, window: int) -> ApiError:
        """Make the error for a prompt that does not fit the context window."""

    def model(self, request: Exchange) -> str:
        """Name the model that a request is for."""
        return str(request.body.get("model", ""))

    def manage(self, request: Exchange) -> Json | None:
        """Answer a request that is not for a model's turn."""
        return None

    def conclude(self, turn: Turn) -> None:
        """Note what later requests may refer to, and add to `turn.extras`."""
        return

    def best_effort(self, usage: Usage) -> Usage:
        """Lose a hit by chance, as a cache that promises none does."""
        return (
            Usage(usage.input) if self.backend.chance.random() < self.backend.miss_rate else usage
        )

    def window(self, model: str) -> int:
        """A model's context window, in tokens."""
        listed = listing(self.seller, model)
        return (listed and listed[1].context_window) or 1_000_000

    def bill(self, turn: Turn) -> Bill:
        """Price a turn."""
        return self.list_price(turn)

    def list_price(self, turn: Turn, context: Json | None = None) -> Bill:
        """Price a turn by genai-prices, at the tier or speed that `context` names."""
        model, output = turn.prompt.model, turn.reply.tokens
        return list_price(self.seller, model, turn.usage, output, turn.request.at, context)

    def headers(self, outcome: Turn | ApiError) -> dict[str, str]:
        """The further headers of an answer or an error."""
        return {}

    def status(self, error: ApiError) -> int:
        """The HTTP status that this API gives an error."""
        if error.code == "quota" and self.quota_status:
            return self.quota_status
        return self.overloaded_status if error.status == 529 else error.status


def sse(data: Json, event: str | None = None) -> bytes:
    """Frame one server-sent event."""
    name = f"event: {event}\n" if event else ""
    return f"{name}data: {dumps(data)}\n\n".encode()


def pieces(text: str) -> list[str]:
    """Text as a stream delivers it: in at most eight parts."""
    size = max(8, -(-len(text) // 8))
    return [text[start : start + size] for start in range(0, len(text), size)]


def forced_tool(schemas: dict[str, Json], name: str | None) -> tuple[str, Json]:
    """The tool that a request insists on: the one named, or else the first."""
    name = name or next(iter(schemas), "")
    if name not in schemas:
        raise ApiError(f"tool_choice: tool '{name}' not found in provided tools")
    return name, schemas[name]
