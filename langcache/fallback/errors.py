"""What a fallback model raises when no route answers."""

from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.exceptions import ModelError

from langcache.providers.failures import Trouble


class FailedAttempt(NamedTuple):
    route: str
    error: Exception
    trouble: Trouble

    def __str__(self) -> str:
        return f"{self.route}: {type(self.error).__name__}: {self.error}"


class AllRoutesFailedError(ModelError):
    """`attempts` holds every failure, the primary's first. That one is also the cause."""

    def __init__(self, attempts: Sequence[FailedAttempt]) -> None:
        super().__init__(attempts)
        self.attempts = list(attempts)
        self.is_retryable = any(attempt.trouble == Trouble.TRANSIENT for attempt in attempts)

    def __str__(self) -> str:
        return "\n  ".join(["No route answered.", *map(str, self.attempts)])
