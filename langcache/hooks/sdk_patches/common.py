"""What the SDKs' patches share."""

import json
import re
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

import msgspec
from pydantic import SecretStr

from langcache.hooks.guard import guard_listener
from langcache.hooks.sdk_patches.active import feed
from langcache.providers.base import CannotWarmError, Json
from langcache.records.keys import PUBLIC

PING_TIMEOUT_S = 60.0
"""A ping that hangs must not hold its thread for the SDKs' default of ten minutes."""
_KEYS = (
    *("anthropic_api_key", "openai_api_key", "google_api_key", "openrouter_api_key", "api_key"),
    *("bedrock_api_key", "aws_secret_access_key"),
)
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_CLIENT_KEYS = ("api_key", "auth_token", "aws_secret_key")
_CLIENT_NAMES = ("aws_profile", "project_id")
_CLIENTS = ("root_client", "root_async_client", "client", "async_client")
_ADDRESS = ("url", "base", "endpoint", "region", "region_name", "project", "location")


def decode_body(content: bytes | str) -> Any:
    """Parse the JSON that an SDK has encoded."""
    try:
        return msgspec.json.decode(content)
    except msgspec.DecodeError:  # a lone surrogate, which the SDK's own encoder lets through
        return json.loads(content)


@guard_listener
def feed_json(text: bytes | str) -> None:
    """Show the active call a response's body, or one event, that is still JSON text."""
    try:
        event = msgspec.json.decode(text)
    except msgspec.DecodeError:  # the SDK will say so
        return
    feed(event)


def account_of(model: Any) -> str:
    """Find the credential that a model sends: its client's, or else its own.

    One that a function supplies or refreshes may rotate, and says nothing of the account. What
    names the account in its place is no secret, and starts with `PUBLIC`.
    """
    fields, client, name = vars(model), client_of(model), None
    own = next(filter(None, map(fields.get, _KEYS)), None)
    if signer := getattr(client, "_request_signer", None):  # botocore, where a look may refresh
        held = getattr(signer._credentials, "__dict__", {})
        lasting = not held.get("token") and held.get("secret_key")  # a session's is one worker's
        key = fields.get("bedrock_api_key") or lasting
        name = held.get("access_key") or held.get("_account_id")
    elif configuration := getattr(client, "sdk_configuration", None):  # openrouter
        key = getattr(configuration.security, "api_key", None)
    elif callable(own) or getattr(client, "_api_key_provider", None):
        key = None
    else:
        headers = getattr(client, "_custom_headers", {})
        given = [value for name, value in headers.items() if name.lower() in _KEY_HEADERS]
        keys = map(getattr, repeat(client), _CLIENT_KEYS, repeat(None))
        key = next(filter(None, chain(given, keys)), None)
        name = next(filter(None, map(getattr, repeat(client), _CLIENT_NAMES, repeat(None))), None)
    key = key or own
    key = key.get_secret_value() if isinstance(key, SecretStr) else key
    if key and isinstance(key, str):
        return key
    name = name or fields.get("credentials_profile_name")
    return f"{PUBLIC}{name}" if name else ""


def client_of(model: Any) -> Any:
    """Find the SDK's client that a model has been given or has built, whether async or not."""
    fields = vars(model)
    client = next(filter(None, map(fields.get, _CLIENTS)), None)
    if client is None:
        return model._client if hasattr(type(model), "_client") else None
    if hasattr(client, "completions") or not hasattr(client, "create"):
        return getattr(client, "_api_client", client)
    return getattr(client, "_client", client)  # ChatOpenAI may be given only a resource


def address_of(model: Any) -> str:
    """Tell where a model sends its requests, as far as that is known without building one."""
    client = client_of(model)
    holders = model, client, getattr(client, "meta", None)
    return repr(
        [
            str(value)
            for holder in holders
            for name, value in sorted(getattr(holder, "__dict__", {}).items())
            if name.endswith(_ADDRESS) and value
        ]
    )


def refuse_billed_headers(headers: Mapping[str, Any]) -> None:
    """Raise `CannotWarmError` for a guardrail in a header, where Bedrock and DashScope take it."""
    if any(re.search("guardrail|datainspection", name, re.IGNORECASE) for name in headers):
        raise CannotWarmError("its guardrail may be billed apart from tokens")


def with_session(body: Json, headers: Mapping[str, Any]) -> Json:
    """Copy OpenRouter's session from its header to the body, or one of ours would outrank it."""
    session = next((v for k, v in headers.items() if k.lower() == "x-session-id"), None)
    return {"session_id": session, **body} if isinstance(session, str) else body
