"""Real LangChain chat models whose clients reach only the fake provider.

Each package is imported when it is asked for, since most are optional.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, cast

from langchain_core.language_models import BaseChatModel

from langcache.hooks.http_clients import replace_anthropic_clients, restore_openai_defaults
from langcache.testing.exchange import Json
from langcache.testing.transport import Transport, library_of

KEY = "fake-key"
AWS: Json = {"region_name": "us-east-1", "aws_access_key_id": KEY, "aws_secret_access_key": KEY}
EXTRAS = {
    "langchain_aws": "bedrock",
    "langchain_deepseek": "deepseek",
    "langchain_google_genai": "gemini",
    "langchain_openrouter": "openrouter",
    "langchain_qwq": "qwen",
}


def chat_model(spec: str, transport: Transport, options: Json) -> BaseChatModel:
    """Build the chat model for "provider:model", with a dummy key and this transport."""
    prefix, _, model = spec.partition(":")
    if prefix not in BUILDERS or not model:
        raise ValueError(f'Expected "provider:model" with one of {", ".join(BUILDERS)}: {spec!r}.')
    try:
        return BUILDERS[prefix](transport, {"model": model, **options})
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        needs = f"{spec!r} needs the extra langchain-prompt-cache[{EXTRAS[error.name]}]."
        raise ModuleNotFoundError(needs, name=error.name) from None


def http_library(sdk: str) -> Any:
    """The HTTP library whose clients the installed "anthropic" or "openai" takes."""
    return library_of(import_module(sdk).DefaultHttpxClient)


def _http_clients(transport: Transport, sdk: str = "openai") -> Json:
    return {
        "http_client": http_library(sdk).Client(transport=transport),
        "http_async_client": http_library(sdk).AsyncClient(transport=transport),
    }


def _reconnected(model: BaseChatModel, transport: Transport) -> BaseChatModel:
    replace_anthropic_clients(model, **_http_clients(transport, "anthropic"))
    return model


def _anthropic(transport: Transport, options: Json) -> BaseChatModel:
    from langchain_anthropic import ChatAnthropic

    options = {"api_key": KEY, **options}
    if "http_client" not in ChatAnthropic.model_fields:
        return _reconnected(ChatAnthropic(**options), transport)
    return ChatAnthropic(**options | _http_clients(transport, "anthropic"))


def _on_openai_sdk(package: str, name: str, transport: Transport, options: Json) -> BaseChatModel:
    model_class: type[BaseChatModel] = getattr(import_module(package), name)
    return model_class(**{"api_key": KEY, **options, **_http_clients(transport)})


def _openai(transport: Transport, options: Json) -> BaseChatModel:
    model = _on_openai_sdk("langchain_openai", "ChatOpenAI", transport, options)
    restore_openai_defaults(model, options.get("stream_usage", True))
    return model


def _azure_openai(transport: Transport, options: Json) -> BaseChatModel:
    usual: Json = {"api_version": "2025-04-01-preview"}
    if "base_url" not in options:
        usual |= {"azure_endpoint": "https://fake.openai.azure.com", "stream_usage": True}
    return _on_openai_sdk("langchain_openai", "AzureChatOpenAI", transport, usual | options)


def _openrouter(transport: Transport, options: Json) -> BaseChatModel:
    from langchain_openrouter import ChatOpenRouter

    model = ChatOpenRouter(**{"api_key": KEY, **options})
    sdk = model.client.sdk_configuration
    http = library_of(type(sdk.client))
    settings: Json = {"transport": transport, "headers": sdk.client.headers}
    sdk.client, sdk.async_client = http.Client(**settings), http.AsyncClient(**settings)
    return model


def _google_genai(transport: Transport, options: Json) -> BaseChatModel:
    from langchain_google_genai import ChatGoogleGenerativeAI

    client_args = {**options.get("client_args", {}), "transport": transport}
    usual = {"api_key": KEY, "vertexai": False}
    if options.get("vertexai") and not options.get("credentials"):
        raise ValueError(
            "With vertexai=True, pass dummy credentials, or Google's SDK seeks real ones."
        )
    return ChatGoogleGenerativeAI(**{**usual, **options, "client_args": client_args})


def _vertex(transport: Transport, options: Json) -> BaseChatModel:
    from anthropic import AnthropicVertex, AsyncAnthropicVertex
    from langchain_anthropic import ChatAnthropic

    settings: Json = {"project_id": "fake-project", "region": "global", "access_token": KEY}
    settings["timeout"] = None  # as ChatAnthropic's own; the SDK's default demands streaming
    for name in ("project_id", "region", "base_url", "max_retries", "timeout"):
        if name in options:
            settings[name] = options.pop(name)
    http = _http_clients(transport, "anthropic")
    clients = {
        "client": AnthropicVertex(**settings, http_client=http["http_client"]),
        "async_client": AsyncAnthropicVertex(**settings, http_client=http["http_async_client"]),
    }
    if "client" in ChatAnthropic.model_fields:
        return ChatAnthropic(**{**options, **clients})
    model = ChatAnthropic(**options)
    vars(model).update({f"_{name}": client for name, client in clients.items()})
    return model


def _anthropic_bedrock(transport: Transport, options: Json) -> BaseChatModel:
    from langchain_aws import ChatAnthropicBedrock

    return _reconnected(ChatAnthropicBedrock(**{**AWS, **options}), transport)


def _boto(class_name: str, transport: Transport, options: Json) -> BaseChatModel:
    import langchain_aws

    from langcache.testing.boto import connect

    if "application-inference-profile" in options["model"] and not options.get("base_model"):
        raise ValueError("An inference profile needs base_model, or LangChain asks AWS for it.")
    model = getattr(langchain_aws, class_name)(**{**AWS, **options})
    connect(model.client, transport)
    connect(model.bedrock_client, transport)
    return cast(BaseChatModel, model)


BUILDERS: dict[str, Callable[[Transport, Json], BaseChatModel]] = {
    "anthropic": _anthropic,
    "anthropic_bedrock": _anthropic_bedrock,
    "azure_openai": _azure_openai,
    "bedrock": partial(_boto, "ChatBedrock"),
    "bedrock_converse": partial(_boto, "ChatBedrockConverse"),
    "deepseek": partial(_on_openai_sdk, "langchain_deepseek", "ChatDeepSeek"),
    "google_genai": _google_genai,
    "openai": _openai,
    "openrouter": _openrouter,
    "qwen": partial(_on_openai_sdk, "langchain_qwq", "ChatQwen"),
    "vertex": _vertex,
}
