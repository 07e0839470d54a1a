"""One dialect a file: a provider's rules, markers, usage and warming."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar
from urllib.parse import urlsplit

from langcache.providers import azure, bedrock, openrouter
from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Dialect, Endpoint
from langcache.providers.chat import Chat
from langcache.providers.claude_gateway import ClaudeChat
from langcache.providers.converse import Converse
from langcache.providers.deepseek import DeepSeek, DeepSeekResponses
from langcache.providers.gemini import Gemini, GeminiChat, GoogleChat
from langcache.providers.messages_server import MessagesServer
from langcache.providers.mistral import Mistral
from langcache.providers.moonshot import Moonshot
from langcache.providers.openai import OpenAIChat, OpenAIResponses
from langcache.providers.qwen import Qwen
from langcache.providers.responses import Responses
from langcache.providers.vertex import Vertex

D = TypeVar("D", bound=type[Dialect])
Stated = Mapping[str, str | type[Dialect]]

DIALECTS: list[type[Dialect]] = [
    *(OpenAIChat, OpenAIResponses, Anthropic, ClaudeChat, Gemini, GoogleChat, GeminiChat),
    *(DeepSeek, DeepSeekResponses, Qwen, Mistral, Moonshot, Vertex, Converse),
    *(bedrock.BedrockClaude, bedrock.BedrockGPT, bedrock.BedrockGPTResponses),
    *(azure.AzureGPT, azure.AzureGPTResponses),
    *(azure.AzureDeployment, azure.AzureDeploymentResponses),
    *(openrouter.OpenRouterClaude, openrouter.OpenRouterGPT, openrouter.OpenRouterQwen),
    *(openrouter.OpenRouterGemini, openrouter.OpenRouterDeepSeek, openrouter.OpenRouter),
    *(Chat, Responses, MessagesServer),
]
"""The first that is at home on an endpoint's host is used, or else the first to know its model."""
OPEN_APIS = ("chat", "responses")
"""On an unknown host these may be Ollama's or vLLM's, which put a line break between two parts."""
_registered: list[type[Dialect]] = []


def register(dialect: D) -> D:
    """Add a dialect, ahead of those built in, for every endpoint that it `serves`. A decorator."""
    _check_class(dialect, "register()")
    _registered.insert(0, dialect)
    return dialect


def checked(stated: Stated | None) -> Stated:
    """Check the user's `dialects`, and put its addresses in the form in which they are compared."""
    if not isinstance(stated, Mapping | None):
        raise TypeError("dialects must map a host or a base URL to a name or a Dialect class.")
    names = sorted({dialect.name for dialect in _registered + DIALECTS})
    for address, dialect in (stated or {}).items():
        if not isinstance(address, str) or not _address(address):
            raise ValueError(f"A key of dialects must be a host or a base URL, not {address!r}.")
        if not isinstance(dialect, str):
            _check_class(dialect, f"dialects[{address!r}]")
        elif dialect not in names:
            valid = ", ".join(map(repr, names))
            raise ValueError(f"dialects[{address!r}] must be one of {valid}, not {dialect!r}.")
    return {_address(address): dialect for address, dialect in (stated or {}).items()}


def dialect_for(endpoint: Endpoint, stated: Stated | None = None) -> Dialect:
    """Make an endpoint's dialect: the user's choice, or the host's, or a guess from the model."""
    known = list(_known(endpoint, stated or {}))
    chosen = next(
        candidate
        for candidate in [*known, *(each for each in DIALECTS if each.serves(endpoint))]
        if endpoint.api in candidate.apis and candidate.suits(endpoint.model)
    )
    dialect = chosen(endpoint)
    if chosen not in known and endpoint.api in OPEN_APIS:
        dialect.rules = replace(dialect.rules, divides=False)
    dialect.for_model = lambda name: dialect_for(replace(endpoint, model=name, profile={}), stated)
    return dialect


def _known(endpoint: Endpoint, stated: Stated) -> Iterator[type[Dialect]]:
    """The dialects that the user or the host names, as opposed to a guess from the model."""
    here = _address(endpoint.url) + "/"
    for address in sorted(stated, key=len, reverse=True):
        if address == endpoint.host or here.startswith(address + "/"):
            wanted = stated[address]
            if isinstance(wanted, str):
                yield from (d for d in _registered + DIALECTS if d.name == wanted)
            else:
                yield wanted
    yield from (dialect for dialect in _registered if dialect.serves(endpoint))
    yield from (dialect for dialect in DIALECTS if dialect.at_home(endpoint))


def _address(text: str) -> str:
    """Host, port and path, without scheme or credentials."""
    parts = urlsplit(text.strip() if "//" in text else f"//{text.strip()}")
    return parts.netloc.rpartition("@")[2].lower() + parts.path.rstrip("/") if parts.netloc else ""


def _check_class(dialect: object, where: str) -> None:
    if not (isinstance(dialect, type) and issubclass(dialect, Dialect)):
        raise TypeError(f"{where} takes a subclass of Dialect, not {dialect!r}.")
    missing = [name for name in ("name", "apis", "provider") if not hasattr(dialect, name)]
    if missing or inspect.isabstract(dialect):
        lacks = ", ".join(missing + sorted(dialect.__abstractmethods__))
        raise TypeError(f"{where}: {dialect.__name__} must define {lacks}.")
