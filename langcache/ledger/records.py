"""One record for each attempt. The report, log, metrics and alerts all read it."""

from datetime import UTC, datetime
from functools import lru_cache

from msgspec import Struct

from langcache.diagnosis.misses import Miss
from langcache.planning.context import CallKind
from langcache.planning.rules import DAY

UNSEEN_TURN = "this process did not see the previous turn; workers that share a store do"


class Call(Struct, kw_only=True):
    """One request to a provider. `None` means unknown, or not applicable."""

    at: float
    """When it was sent, in seconds since the Unix epoch."""
    kind: CallKind = "call"
    provider: str
    model: str
    thread: str | None = None
    node: str | None = None
    agent: str | None = None
    source: str | None = None
    """The file and line of the application that made the call."""
    run_id: str | None = None
    """LangChain's id of the model's run."""
    request_id: str | None = None
    """The provider's own id of the request."""
    mode: str | None = None
    held_out: bool | None = None
    """Whether a holdout sent it as stock caching would. `None` if it is outside any trial."""
    trial_unit: str | None = None
    """A hash that stands for its conversation in a trial, and is the same on every worker."""
    holdout: float | None = None
    """The share of conversations that its trial holds out."""
    features: tuple[str, ...] = ()
    """Which of "append_only", "keep_alive" and "compaction" were on."""
    labels: dict[str, str] = {}
    """The run's metadata, for the keys that `LangCache(labels=...)` names."""
    site: str | None = None
    """A hash that stands for the place in the application that made the call."""
    conversation: str | None = None
    turn: int | None = None
    """How many replies the prompt holds."""

    input_tokens: int | None = None
    """All of the prompt: plain, read and written."""
    read_tokens: int | None = None
    write_tokens: int | None = None
    write_tokens_by_ttl: dict[int, int] = {}
    """`write_tokens`, by the lifetime in seconds at which they were billed, if that is known."""
    output_tokens: int | None = None
    shared_tokens: int | None = None
    """How much of the prompt repeats the start of the conversation's previous one."""
    head: str | None = None
    """A hash of the tools and the system prompt, if they are long enough to be cached."""
    head_tokens: int | None = None
    """An estimate of their size."""
    pingable: bool | None = None
    """Whether the provider would take a keep-alive ping for this request."""
    ttl_s: int | None = None
    """The lifetime asked for at the last breakpoint."""

    cost_usd: float | None = None
    input_cost_usd: float | None = None
    uncached_input_cost_usd: float | None = None
    """What the input would have cost without caching: 0 for a request that only serves it."""
    stock_input_cost_usd: float | None = None
    """An estimate of what the input would have cost with stock caching."""
    optimize_input_cost_usd: float | None = None
    """What it cost in mode optimize, or else an estimate of what it would have."""
    append_only_input_cost_usd: float | None = None
    """Likewise with `append_only=True`."""
    expected_input_cost_usd: float | None = None
    """The estimate made before sending."""
    expected_miss_usd: float | None = None
    """The extra cost had the call been cold."""
    no_estimate: str | None = None
    """Why the estimates of other policies' costs are left out."""
    estimated: bool = False
    """The provider's counts never came, so the input's size and cost are estimates."""
    assumed: bool = False
    """The host is unknown, so its model's maker's rules and list prices stand in."""
    incomplete: str | None = None
    """What the provider bills and `cost_usd` leaves out, for want of a count or a price."""

    miss: Miss | None = None
    repinned: bool = False
    """The first call after a compaction, which writes the new prefix."""
    switched_from: str | None = None
    """The route that served the conversation before, if a fallback left it for this one."""
    reason: str | None = None
    """Why langcache sent it as it did."""
    appended: str | None = None
    """What `append_only` moved to the end, such as "system prompt, +search"."""
    rebuilt: str | None = None
    """Why `append_only` left a change where the application wrote it."""
    dropped_thinking: int = 0
    """How many blocks of thinking were left out of the request, or withheld from its reply."""
    repaired: str | None = None
    """What was changed because the provider would have refused the request."""
    error: str | None = None
    """The type of the exception, for an attempt that failed."""
    tool: str | None = None
    """The first tool that the reply calls."""

    duration_s: float = 0.0
    first_token_s: float | None = None
    """Known for streams only."""
    waited_s: float = 0.0
    """Time that langcache held the call back before sending."""

    @property
    def day(self) -> str:
        """The date in UTC, such as "2027-01-15"."""
        return _date(self.at // DAY)

    @property
    def month(self) -> str:
        """The month in UTC, such as "2027-01"."""
        return _date(self.at // DAY)[:7]

    @property
    def caller(self) -> str:
        """The agent, node and line that made the call, in words, as far as they are known."""
        names = {"agent {!r}": self.agent, "node {!r}": self.node, "called from {}": self.source}
        return ", ".join(phrase.format(name) for phrase, name in names.items() if name)

    @property
    def plain_tokens(self) -> int | None:
        if self.input_tokens is None:
            return None
        return max(0, self.input_tokens - (self.read_tokens or 0) - (self.write_tokens or 0))

    @property
    def saved_usd(self) -> float | None:
        if self.input_cost_usd is None or self.uncached_input_cost_usd is None:
            return None
        return self.uncached_input_cost_usd - self.input_cost_usd


@lru_cache(1024)
def _date(days: float) -> str:
    return datetime.fromtimestamp(days * DAY, UTC).date().isoformat()
