"""What is raised when no route answers, or when an answer is empty or cut short."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from langchain_core import exceptions

from langcache.planning.failures import ErrorKind

if TYPE_CHECKING or hasattr(exceptions, "IncompleteStreamError"):
    ModelError = exceptions.ModelError
    IncompleteStreamError = exceptions.IncompleteStreamError
else:
    ModelError = getattr(exceptions, "ModelError", exceptions.LangChainException)

    class IncompleteStreamError(ModelError):
        """A stream ended without a finish signal. Newer releases of LangChain define this."""

        is_retryable = True


class EmptyReplyError(ModelError):
    """A route's reply was empty, and its finish reason is a failure.

    A fallback's `classify` is given this, but it is never raised to the caller. `reason` is the
    provider's own word, and `refused` is true if the provider declined for safety or policy.
    """

    def __init__(self, reason: str, refused: bool) -> None:
        super().__init__(reason, refused)
        self.reason, self.refused = reason, refused

    def __str__(self) -> str:
        return f"The reply was empty, and ended with {self.reason}."


class FailedAttempt(NamedTuple):
    """One route's error."""

    route: str
    error: Exception
    kind: ErrorKind

    def __str__(self) -> str:
        return f"{self.route}: {type(self.error).__name__}: {self.error}"


class AllRoutesFailedError(ModelError):
    """No route answered.

    `attempts` holds every failure, the primary's first. That one is also the cause.
    If the prompt was too long for some routes, `window` is the most tokens that one of them takes.
    """

    def __init__(self, attempts: Sequence[FailedAttempt], window: int | None = None) -> None:
        super().__init__(attempts, window)
        self.attempts, self.window = list(attempts), window
        self.is_retryable = any(attempt.kind == ErrorKind.TRANSIENT for attempt in attempts)

    def __str__(self) -> str:
        lines = ["No route answered.", *map(str, self.attempts)]
        if self.window:
            lines.append(f"A route might take this prompt if it were under {self.window:,} tokens.")
        return "\n  ".join(lines)
