"""What the wires share."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from pydantic import SecretStr

from langcache.engine.flight import Flight
from langcache.engine.requests import Request, Unsent
from langcache.providers.base import Json

PING_TIMEOUT_S = 60.0
_KEYS = (
    *("anthropic_api_key", "openai_api_key", "google_api_key", "openrouter_api_key", "api_key"),
    *("bedrock_api_key", "aws_access_key_id"),
)


def expected(owner: object, name: str, *parameters: str) -> Any:
    """A private function of an SDK, or AttributeError if it has moved or takes other arguments."""
    function = getattr(owner, name)
    found = [p for p in inspect.signature(function).parameters if p != "self"]
    if found != list(parameters):
        raise AttributeError(f"{name} now takes {found}")
    return function


def read(
    flight: Flight | None, reader: Callable[..., Request | None], *args: Any
) -> Request | None:
    """The request, if a flight is in progress and this is a model call that we understand."""
    if flight is None:
        return None
    try:
        if request := reader(flight, *args):
            return request
    except Exception as error:
        flight.engine.notices.fault("reading a request", error)
    if flight.intent.is_ours and flight.attempt is None:
        raise Unsent
    return None


def feed_json(flight: Flight, text: bytes | str) -> None:
    try:
        event = msgspec.json.decode(text)
    except msgspec.DecodeError:  # the SDK will say so
        return
    flight.feed(event)


def account_of(model: Any) -> str:
    """A key that a function supplies may rotate, and says nothing of the account."""
    fields = vars(model)
    for name in _KEYS:
        if name in fields and isinstance(key := fields[name], SecretStr):
            return key.get_secret_value()
    return fields.get("credentials_profile_name") or ""


def timeout_of(flight: Flight) -> float | None:
    """The timeout to impose: a model's own comes first."""
    names = ("default_request_timeout", "request_timeout", "timeout")
    if not flight.intent.timeout or any(getattr(flight.model, name, None) for name in names):
        return None
    return flight.intent.timeout


def with_session(body: Json, headers: Mapping[str, Any]) -> Json:
    """OpenRouter takes a session in a header too, and one in the body would outrank it."""
    session = next((v for k, v in headers.items() if k.lower() == "x-session-id"), None)
    return {"session_id": session, **body} if isinstance(session, str) else body
