"""The kinds of error that a provider can give."""

from enum import StrEnum
from typing import NamedTuple

from langcache.planning.rules import HOUR

LONGEST_RETRY_AFTER_S = HOUR
"""One wrong header must not take a route away for days."""


class ErrorKind(StrEnum):
    """What an error says about the route and the request."""

    TRANSIENT = "transient"
    """The same request may work later: overload, a rate limit, a timeout, a broken stream."""
    DENIED = "denied"
    """Nothing will work on this route until someone acts: its key, quota or model name."""
    OVERFLOW = "overflow"
    """The prompt is too long for this route."""
    MALFORMED = "malformed"
    """The request is known to be wrong for any provider."""
    UNKNOWN = "unknown"
    """This route did not answer this request, and another may."""
    INTERRUPT = "interrupt"
    """It is no failure: the application or its budget has stopped the call."""


class Failure(NamedTuple):
    """What is known of an error."""

    kind: ErrorKind
    status: int | None = None
    retry_after: float | None = None
    """Seconds that the provider asked for."""
