"""Gives chat models the fake provider's HTTP clients, where no public argument does it all."""

from typing import Any


def replace_anthropic_clients(model: Any, http_client: Any, http_async_client: Any) -> None:
    """Swap ChatAnthropic's SDK clients for copies with these HTTP clients, as it takes none."""
    vars(model).update(
        _client=model._client.with_options(http_client=http_client),
        _async_client=model._async_client.with_options(http_client=http_async_client),
    )


def restore_openai_defaults(model: Any, stream_usage: bool | None) -> None:
    """Give back the defaults for OpenAI's own API, which ChatOpenAI drops if given HTTP clients."""
    if model.openai_api_base is None:
        model._openai_api_default, model.stream_usage = True, stream_usage
