"""One file for each kind of SDK: a shim where it sends, inert unless a flight is in progress."""

from contextvars import ContextVar
from functools import lru_cache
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
_BOTH = _CLAUDE | {"prompt_cache_breakpoint"}
INTEGRATIONS = {
    "langchain_anthropic": Integration("stainless", "anthropic", _CLAUDE),
    "langchain_google_vertexai.model_garden": Integration("model_garden", "anthropic", _CLAUDE),
    "langchain_openai": Integration("stainless", "openai", _BOTH),
    "langchain_deepseek": Integration("stainless", "openai", frozenset()),
    "langchain_aws.chat_models.bedrock": Integration("boto", "botocore", _CLAUDE),
    "langchain_aws.chat_models.bedrock_converse": Integration(
        "boto", "botocore", frozenset({"cachePoint"})
    ),
    "langchain_google_genai": Integration("google", "google.genai", frozenset()),
    "langchain_openrouter": Integration("openrouter", "openrouter", _BOTH),
}
"""By the module or package that defines a chat model's class, or the nearest of its bases."""


@lru_cache(maxsize=256)
def integration_of(cls: type) -> Integration | None:
    for base in cls.__mro__:
        for name in base.__module__, base.__module__.partition(".")[0]:
            if name in INTEGRATIONS:
                return INTEGRATIONS[name]
    return None
