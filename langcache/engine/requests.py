"""A request as an SDK is about to send it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from langcache.ledger.records import Call
from langcache.providers.base import Json
from langcache.providers.failures import causes_of, headers_of

T = TypeVar("T")

Transmit = Callable[[Json | None], Awaitable[T]]
"""Sends a body, or with `None` the caller's own request."""
Resend = Callable[[Json], tuple[Json, Mapping[str, str]]]
"""Sends another body later, blocking, and returns the response's body and headers."""
REQUEST_IDS = ("apim-request-id", "x-amzn-requestid", "request-id", "x-request-id")
"""The headers that name a request. A cloud's comes first, since the cloud sends the invoice."""


class SdkRequest(Struct, frozen=True, kw_only=True):
    """The body, and where it goes."""

    api: str
    url: str
    model: str
    account: str
    """Any credential, since caches are private to an account. It is only ever hashed."""
    body: Json
    stream: bool = False
    resender: Callable[[Any], Resend] | None = None
    """A way to send other bodies as this one is, or `CannotWarmError`. Given the chat model, it
    may use another of its clients, which outlives the call's event loop."""


def request_id(headers: Mapping[str, str], error: BaseException | None = None) -> str | None:
    """Read the provider's id for a request from its response's headers, or else from its error."""
    for cause in causes_of(error) if error else ():
        headers = headers or headers_of(cause)
    return next(filter(None, map(headers.get, REQUEST_IDS)), None)


def resent(resend: Resend, body: Json, call: Call) -> Json:
    """Send a request of our own, and note its id in its record."""
    try:
        answer, headers = resend(body)
    except Exception as error:
        call.request_id = request_id({}, error)
        raise
    call.request_id = request_id(headers)
    return answer


def profile_of(model: Any) -> Mapping[str, Any]:
    """Read a model's profile, which may be empty."""
    return getattr(model, "profile", None) or {}
