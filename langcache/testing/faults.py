"""Failures that a test can ask for."""

from dataclasses import dataclass
from typing import Any, Literal

from langcache.testing.exchange import ApiError, Exchange

ENDINGS = ("close", "drop", "error", "stall")
MESSAGES = {
    401: "Invalid API key.",
    403: "Your API key does not have permission to use the specified resource.",
    429: "This request would exceed your account's rate limit. Please try again later.",
    500: "Internal server error",
    503: "Service unavailable",
    504: "Request timed out",
    529: "Overloaded",
}


@dataclass(frozen=True)
class Fault:
    """One way to fail: a status, a quota, a connection, a stall, a cut or a refused field.

    Attributes:
        status: Answer with this HTTP status and the endpoint's own error body.
        retry_after: Seconds for the `retry-after` header.
        message: Replaces the error's usual message.
        quota: The account's spend cap or quota is used up.
        connection: The connection cannot be made.
        stall: Nothing comes until the client's timeout. A client that outwaits an hour, or this
            many seconds, has its connection dropped.
        cut_after: A stream ends after this many events; a negative number counts from its end.
            A response that is not streamed is dropped half way.
        ending: How a cut stream ends: closed cleanly, dropped, with an error event, or stalled.
        refuses: A request that holds this field, at any depth, gets a 400 that names it.
    """

    status: int | None = None
    retry_after: float | None = None
    message: str | None = None
    quota: bool = False
    connection: bool = False
    stall: bool | float = False
    cut_after: int | None = None
    ending: Literal["close", "drop", "error", "stall"] = "close"
    refuses: str | None = None

    def __post_init__(self) -> None:
        cut = self.cut_after is not None
        kinds = (self.status or self.quota, self.connection, self.stall, cut, self.refuses)
        if sum(map(bool, kinds)) != 1:
            raise ValueError(
                "A Fault needs exactly one of status, quota, connection, stall, cut_after, refuses."
            )
        if self.status is not None and not 400 <= self.status <= 599:
            raise ValueError(f"A fault's status is from 400 to 599, not {self.status}.")
        if self.ending not in ENDINGS:
            raise ValueError(f"ending is one of {', '.join(ENDINGS)}, not {self.ending!r}.")

    @property
    def stall_seconds(self) -> float:
        return 3600.0 if isinstance(self.stall, bool) else self.stall

    def error(self) -> ApiError | None:
        """The error response that this fault stands for, if it is one."""
        if self.refuses:
            message = self.message or f"{self.refuses} is not supported on this model"
            return ApiError(message, code="invalid_parameter", param=self.refuses)
        if self.quota:
            message = "You exceeded your current quota, please check your plan and billing details."
            return ApiError(self.message or message, self.status or 429, code="quota")
        if self.status:
            return ApiError(self.message or MESSAGES.get(self.status, "Error"), self.status)
        return None


@dataclass
class Outage:
    """A fault, with the requests that it applies to."""

    fault: Fault
    times: float
    until: float
    provider: str | None
    model: str | None

    def strikes(self, request: Exchange) -> bool:
        """Whether the fault, while it lasts, applies to this request."""
        return (
            self.provider in (None, request.provider)
            and self.model in (None, request.model)
            and (not self.fault.refuses or holds(request.body, self.fault.refuses))
        )


def holds(value: Any, name: str) -> bool:
    """Whether a JSON value has a field called `name`, at any depth."""
    if isinstance(value, dict):
        return name in value or any(holds(item, name) for item in value.values())
    return isinstance(value, list) and any(holds(item, name) for item in value)
