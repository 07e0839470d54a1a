"""One file for each kind of SDK: a shim where it sends, inert unless a flight is in progress."""

from contextvars import ContextVar
from typing import NamedTuple

from langcache.engine.flight import Flight

FLIGHT: ContextVar[Flight | None] = ContextVar("langcache_flight", default=None)


class Integration(NamedTuple):
    wire: str
    """The module here whose `install(sdk)` patches the SDK."""
    sdk: str
    markers: frozenset[str]
    """The markers that it carries to the wire intact. Others are removed before it sees them."""


_CLAUDE = frozenset({"cache_control"})
INTEGRATIONS = {
    "langchain_anthropic": Integration("stainless", "anthropic", _CLAUDE),
    "langchain_openai": Integration("stainless", "openai", _CLAUDE | {"prompt_cache_breakpoint"}),
}
"""By the package that defines a chat model's class, or the nearest of its bases."""
