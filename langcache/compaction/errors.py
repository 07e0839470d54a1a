"""The errors that compaction raises, and those that it answers."""

import re

from langchain_core.exceptions import ContextOverflowError

from langcache.errors import AllRoutesFailedError, IncompleteStreamError
from langcache.planning.failures import ErrorKind
from langcache.providers.failures import classify, status_of
from langcache.providers.overflow import subject_of
from langcache.providers.refusals import STATUSES


class CompactionError(ContextOverflowError):
    """A prompt does not fit the model's context window, and compaction could not make it fit."""


class NoSummaryError(Exception):
    """The model answered, but not with a whole summary. The message holds none of its words."""


def overflowed(error: BaseException) -> bool:
    """Whether a shorter prompt might be answered."""
    if isinstance(error, AllRoutesFailedError):
        return error.window is not None
    return classify(error).kind == ErrorKind.OVERFLOW


def limit_met(error: Exception) -> str | None:
    """Name what an overflow has too much of, if that is not tokens."""
    text = str(error).lower()
    if "token" in text or "context" in text:
        return None
    if re.search("image|media|document|pdf", text):
        return "images and documents"
    return "bytes" if status_of(error) == 413 else None


def subject_of_refusal(error: Exception) -> str | None:
    """Guess what an unfamiliar refusal of a request is about. `None` for any other error."""
    if status_of(error) not in STATUSES or classify(error).kind != ErrorKind.UNKNOWN:
        return None
    return subject_of(str(error).lower())


def is_about_the_request(error: Exception) -> bool:
    """Whether a request in another form might work: this is no outage, overflow or budget."""
    stopped = classify(error).kind in (ErrorKind.TRANSIENT, ErrorKind.INTERRUPT)
    return not (stopped or overflowed(error) or isinstance(error, IncompleteStreamError))


def describe(error: Exception) -> str:
    """Name an error for a log. A provider's own message may quote the prompt."""
    return str(error) if isinstance(error, NoSummaryError) else type(error).__name__
