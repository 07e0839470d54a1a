"""A request as an SDK is about to send it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from langcache.providers.base import Json

T = TypeVar("T")

Transmit = Callable[[Json | None], Awaitable[T]]
"""Sends a body, or with `None` the caller's own request."""
Resend = Callable[[Json], Json]
"""Sends another body later, blocking, and returns the response's."""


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


def profile_of(model: Any) -> Mapping[str, Any]:
    """Read a model's profile, which may be empty."""
    return getattr(model, "profile", None) or {}
