"""What the hooks tell the engine about a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langcache.ledger.records import Call, Kind
from langcache.planning.compaction import Lapse
from langcache.planning.costs import Rates
from langcache.providers.base import Json

Resend = Callable[[Json], Json]


class Quote(NamedTuple):
    """What is known of a request's cost before it is sent."""

    provider: str
    model: str
    tokens: int
    warm_tokens: int
    warm_until: float | None
    ttl: int
    rates: Rates
    """In dollars if `priced`, and otherwise in multiples of the input price."""
    priced: bool
    price_list: str = ""

    @property
    def input_cost(self) -> float:
        cold = self.tokens - self.warm_tokens
        return self.rates.prompt_cost(self.tokens, self.warm_tokens, cold, self.ttl)

    @property
    def miss_cost(self) -> float:
        return self.rates.miss_cost(self.warm_tokens, self.ttl)


@dataclass(kw_only=True)
class Intent:
    """What compaction, fallback or prewarming know about a call, and learn from it."""

    kind: Kind = "call"
    only_quote: bool = False
    """Fill in `quote`, and send nothing."""
    last_use: bool = False
    """The history is about to be dropped, so writing it is waste."""
    compacted: bool = False
    """The history has just been compacted."""
    reason: str | None = None
    switched_from: str | None = None
    waited_s: float = 0.0
    in_fallback: bool = False
    """The history may hold another provider's replies."""
    max_retries: int | None = None
    """For the SDK, in place of the model's own."""
    timeout: float | None = None
    """For the SDK, where the model has none."""

    quote: Quote | None = None
    """As expected before sending."""
    after: Quote | None = None
    """For the same prompt again, by the provider's counts."""
    calls: list[Call] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        """No caller wants the answer, so it must never go out as it came."""
        return self.only_quote or self.kind == "prewarm"


class Offer(NamedTuple):
    """A summary that could be written during a pause, while the cache still holds the history."""

    costs: Lapse
    size: int
    """Bytes that it keeps in memory."""
    summarize: Callable[[float], list[Call]]
    """It blocks, and is told how many dollars it spares the conversation's next call."""


class Unsent(BaseException):
    """Ends a model call that langcache made and need not send. No retry logic may catch it."""


class Origin(NamedTuple):
    """Where in the application a call comes from."""

    thread: str | None = None
    node: str | None = None
    task: str = ""
    """Which run of which subgraph, to tell parallel sub-agents apart."""
    place: str = ""
    """The same without the run."""
    tenant: str = ""


@dataclass(kw_only=True)
class Request:
    """A request as an SDK is about to send it."""

    api: str
    url: str
    model: str
    account: str
    """Any credential, since caches are private to an account. It is only ever hashed."""
    body: Json
    stream: bool
    resender: Callable[[Any], Resend]
    """Given the chat model, a blocking way to send another body as this one is sent, or
    `CannotWarmError`."""


def profile_of(model: Any) -> Mapping[str, Any]:
    return getattr(model, "profile", None) or {}
