"""The inputs of a decision: the user's settings, and what is known of a call and its route."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from langcache.planning.costs import Rates
from langcache.planning.prompt import Prompt
from langcache.planning.rules import Rules
from langcache.planning.tables import Key

Mode = Literal["optimize", "observe", "off"]
CallKind = Literal["call", "summary", "ping", "prewarm", "storage"]


class Settings(Struct, frozen=True, kw_only=True):
    """The arguments of `LangCache` that decisions depend on."""

    ttl: int | None = None
    keep_alive: bool = False
    keep_alive_budget_usd: float = 10.0
    fan_out_wait: float = 5.0
    divide: bool = True
    reorder: bool = True
    gemini_cache_objects: bool = False
    shared_store: bool = False
    append_only: bool = False
    repair: bool = True


class TrialGroup(NamedTuple):
    """Where a holdout has put a conversation."""

    unit: str
    held_out: bool
    share: float


class Origin(NamedTuple):
    """Where in the application a call comes from."""

    thread: str | None = None
    node: str | None = None
    task: str = ""
    """Which run of which subgraph, to tell parallel sub-agents apart."""
    path: str = ""
    """The subgraphs and the node, which all runs share."""
    tenant: str = ""
    agent: str | None = None
    source: str | None = None
    """The application's file and line."""
    run_id: str | None = None
    labels: tuple[tuple[str, str], ...] = ()
    trial: TrialGroup | None = None
    held_out: bool = False
    """It is in a trial, and is to be sent as stock caching would send it."""
    observers: tuple[Callable[..., object], ...] = ()
    """Each takes the call's records, for its trace or for another `LangCache`."""
    budgets: tuple[Any, ...] = ()
    """For each `LangCache` on the run that has any: its `Spending`, and the call's labels."""


class Allowed(NamedTuple):
    """The changes that one attempt may make to the application's request, within its mode."""

    markers: bool = True
    """Otherwise it is only observed."""
    layout: bool = True
    append: bool = True
    without: frozenset[str] = frozenset()
    """The fields and forms that the endpoint refuses."""
    drop_option: bool = False
    """Ask the provider to drop the thinking whose prompt has changed."""
    left_out: int = 0
    """How many messages, of those that hold reasoning, are sent without it."""


class LatestReply(NamedTuple):
    """What the last reply in a history says of itself. A client may have forged it."""

    id: object
    """The provider's."""
    shard: int
    """Which of its prefix's cache keys its request was sent with."""


class CallContext(Struct, frozen=True, kw_only=True):
    """What is known of a model call before its request is built. Stages pass on changed copies."""

    origin: Origin = Origin()
    mode: Mode = "optimize"
    kind: CallKind = "call"
    structured: bool = False
    """The reply is parsed as structured output."""
    allowed: Allowed = Allowed()
    latest_reply: LatestReply | None = None
    original_prompt: Prompt | None = None
    """The application's own prompt, where `append_only` has rearranged it."""
    kept_head: bool = False
    """With `original_prompt`: the application sent the same head on the last turn."""
    unwritten_end: bool = False
    """Text that will not come again is to be added at the end, once the markers are in place."""
    simulated: bool = False
    """It is planned for a forecast, and not sent."""
    last_use: bool = False
    """The history is about to be dropped, so writing it is waste."""
    compacted: bool = False
    """The history has just been compacted."""
    has_compaction: bool = False
    """Compaction is on for this call."""
    cut_tokens: int = 0
    """An estimate of how much longer the prompt was as the application wrote it."""
    window: int | None = None
    """With `cut_tokens`: the most tokens that the model takes, if that is known."""
    in_fallback: bool = False
    """The history may hold another provider's replies."""
    repaired: tuple[str, ...] = ()
    """What was done to the messages so that the model's class would take them, for the ledger."""
    reasoning: Mapping[str, str] = {}
    """Stored reasoning that the model's class does not send, by the id of its first tool call."""
    reason: str | None = None
    switched_from: str | None = None
    waited_s: float = 0.0
    max_retries: int | None = None
    """For the SDK, in place of the model's own."""
    timeout: float | None = None
    """For the SDK, where the model has none."""
    also_load: tuple[Key, ...] = ()
    """Records that the call's round trip to a shared store is to refresh as well."""


class Route(Struct, frozen=True, kw_only=True):
    """A model at an endpoint, for one account."""

    key: bytes
    rules: Rules
    prices: Callable[[int, float], Rates | None]
    """The rates for a prompt of so many tokens at a given time, if they are known."""
    provider: str = ""
    model: str = ""
    price_list: str = ""
    keyed: bool = False
    """Requests need a cache key to reach the machine that holds their prefix."""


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
