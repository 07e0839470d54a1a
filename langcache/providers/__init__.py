"""One dialect a file: a provider's rules, markers, usage and warming."""

from collections.abc import Mapping

from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Dialect, Endpoint
from langcache.providers.chat import Chat
from langcache.providers.openai import OpenAIChat, OpenAIResponses
from langcache.providers.responses import Responses

DIALECTS: list[type[Dialect]] = [OpenAIChat, OpenAIResponses, Anthropic, Chat, Responses]
"""The first that serves an endpoint is used."""


Stated = Mapping[str, str | type[Dialect]]


def checked(stated: Stated | None) -> Stated:
    return stated or {}


def dialect_for(endpoint: Endpoint, stated: Stated | None = None) -> Dialect:
    return next(d for d in DIALECTS if endpoint.api in d.apis and d.serves(endpoint))(endpoint)
