"""Real LangChain chat models whose clients reach only the fake provider."""

from collections.abc import Callable

import httpx2
from langchain_core.language_models import BaseChatModel

from langcache.testing.exchange import Json
from langcache.testing.transport import Transport

KEY = "fake-key"


def chat_model(spec: str, transport: Transport, options: Json) -> BaseChatModel:
    prefix, _, model = spec.partition(":")
    if prefix not in BUILDERS or not model:
        raise ValueError(f'Expected "provider:model" with one of {", ".join(BUILDERS)}: {spec!r}.')
    return BUILDERS[prefix](transport, {"model": model, **options})


def _http_clients(transport: Transport) -> Json:
    return {
        "http_client": httpx2.Client(transport=transport),
        "http_async_client": httpx2.AsyncClient(transport=transport),
    }


def _anthropic(transport: Transport, options: Json) -> BaseChatModel:
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(**{"api_key": KEY, **options, **_http_clients(transport)})


def _openai(transport: Transport, options: Json) -> BaseChatModel:
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(**{"api_key": KEY, **options, **_http_clients(transport)})
    if model.openai_api_base is None:
        # Given HTTP clients, LangChain drops the defaults that it has for OpenAI's own API.
        model._openai_api_default = True
        model.stream_usage = options.get("stream_usage", True)
    return model


BUILDERS: dict[str, Callable[[Transport, Json], BaseChatModel]] = {
    "anthropic": _anthropic,
    "openai": _openai,
}
