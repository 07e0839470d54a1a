"""Tells what an endpoint's refusal of a request that langcache changed is about."""

import re
from collections.abc import Sequence
from contextlib import suppress

from langcache.planning.failures import ErrorKind
from langcache.planning.remedies import Refusal
from langcache.providers.failures import causes_of, classify

STATUSES = (400, 422)
_EDITED = "bound to a different conv"
_REASONING = re.compile(
    r"(signature|data)\W+in\W+(redacted_)?thinking|thinking\.(signature|thinking)\b"  # Claude
    r"|thinking block must contain|thinking\W+blocks in the latest assistant message cannot"
    r"|invalid_encrypted_content|of type \W*reasoning\W* was provided|Item with id \W*rs_"  # OpenAI
    r"|[Cc]orrupted thought signature|[Tt]hought signature is not valid"  # Gemini
)
_MESSAGE = re.compile(r"\bmessages\.(\d+)\.content")


def refusal_of(error: Exception, added: Sequence[str] = ()) -> Refusal | None:
    """Read what an error refuses. `None` for one that no change to the request could cure."""
    failure = classify(error)
    if failure.kind == ErrorKind.OVERFLOW:
        return Refusal(overflow=True)
    if failure.status not in (*STATUSES, 404):
        return None
    text = " ".join(map(_whole_text, causes_of(error)))
    if _EDITED in text or _REASONING.search(text):
        place = _MESSAGE.search(text)
        return Refusal(None, True, _EDITED in text, int(place[1]) if place else None)
    if failure.status not in STATUSES or failure.kind == ErrorKind.DENIED:
        return None
    named = (name for name in added if re.search(rf"(?<![a-z]){name}(?![a-z])", text))
    return Refusal(next(named, None))


def _whole_text(error: BaseException) -> str:
    """Hosts name the field anywhere in the body, and SDKs keep only a part of that."""
    text = f"{error} {getattr(error, 'body', '')} {getattr(error, 'details', '')}"
    with suppress(RuntimeError):  # a streamed response that was never read
        text += f" {getattr(getattr(error, 'response', None), 'text', '')}"
    return text
