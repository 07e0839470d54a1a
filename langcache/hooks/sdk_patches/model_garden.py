"""ChatAnthropicVertex, which uses the anthropic SDK inside a retry loop of its own."""

from importlib import import_module
from typing import Any

from langcache.engine.requests import SdkRequest
from langcache.hooks.guard import guard_before
from langcache.hooks.sdk_patches import stainless
from langcache.hooks.sdk_patches.active import ACTIVE
from langcache.providers.base import Json

renew = stainless.renew


def install(sdk: str) -> None:
    """Patch the anthropic SDK, and let a fallback limit the model's own retries."""
    module: Any = import_module("langchain_google_vertexai.model_garden")
    create = module._create_retry_decorator
    stainless.install(sdk)

    def limited(*args: Any, **kwargs: Any) -> Any:
        active = ACTIVE.get()
        if active and active.context.max_retries is not None and "max_retries" in kwargs:
            attempts = active.context.max_retries + 1
            return create(*args, **kwargs | {"max_retries": attempts})
        return None

    module._create_retry_decorator = guard_before(create, limited)


def build_request(model: Any, messages: Any, arguments: Json) -> SdkRequest:
    """Build the request that ChatAnthropicVertex would send."""
    payload = model._format_params(messages=messages, **arguments)
    return stainless.request_from(payload, "messages", model)
