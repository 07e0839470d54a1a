"""What an SDK's exception means. No SDK is imported: classes are known by their names."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from langcache.planning.failures import ErrorKind, Failure
from langcache.providers.overflow import OVERFLOW_WORDINGS

_QUOTA = re.compile(
    r"insufficient_quota|spend_limit_reached|exceeded your current quota|credit balance is too low"
    r"|tokens per day|specified api usage limits|arrearage"
)
_PER_MINUTE = re.compile(r"aliyun|alibabacloud|allocated quota exceeded|per ?minute")
_BAD_KEY = re.compile(
    r"api_key_invalid|api key not valid|could not resolve authentication method|incorrect api key"
)
# Tool calls and results that do not pair up. The application must mend its history.
_MALFORMED = re.compile(
    r"tool_use. ids were found without .tool_result|unexpected .tool_use_id. found in"
    r"|must be followed by tool messages|must be a response to a prece+ding message"
    r"|no tool (output|call) found for function call|expected toolresult blocks"
)
_ONLY_THIS_REQUEST = re.compile(
    r"cachedcontent not found|requires moderation|was flagged"
    r"|\b(item|response|file|container)s?\b.{0,120}not found"
)
_RETRY_DELAY = re.compile(r"retrydelay\W+([\d.]+)s")
# These come inside a stream whose status was 200.
_REFUSED_IN_STREAM = re.compile(r"invalid_request_error|invalid_prompt|validationexception")
_DENIED_IN_STREAM = re.compile(r"authentication_error|permission_error|billing_error")

_INTERRUPT_CLASSES = {"GraphBubbleUp", "BudgetExceededError"}
_DENIED_CLASSES = {
    *("ModelAuthenticationError", "ModelPermissionDeniedError", "ModelNotFoundError"),
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "SSOError"),
    *("TokenRetrievalError", "CredentialsError", "GoogleAuthError", "SubjectTokenProviderError"),
}
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError", "APIConnectionError", "TransportError", "NoResponseError"),
    *("HTTPClientError", "ProtocolError", "ReadTimeoutError", "IncompleteReadError", "SSLError"),
    *("ClientConnectionError", "ClientPayloadError", "ResponseValidationError"),
}
_STREAM_ERROR_CLASSES = {"APIError", "EventStreamError"}
_TRANSIENT_STATUSES = (408, 409, 424, 425, 429, 499)
_DENIED_STATUSES = (401, 402, 403, 404, 407)
_READ_CHARS = 4000
"""An error may quote a whole prompt, which is not worth searching."""


def classify(error: BaseException, now: float | None = None) -> Failure:
    """Tell what kind of failure an error is. A `retry-after` date is counted from `now`."""
    causes = causes_of(error)
    classes = {cls.__name__ for cause in causes for cls in type(cause).__mro__}
    if not isinstance(error, Exception) or classes & _INTERRUPT_CLASSES:
        return Failure(ErrorKind.INTERRUPT)
    status = status_of(error)
    text = " ".join(
        f"{cause} {getattr(cause, 'body', '')} {getattr(cause, 'code', '')}"[:_READ_CHARS]
        for cause in causes
    ).lower()
    text += f" {getattr(vars(error).get('request'), 'url', '')}"
    retry_after = _retry_after(causes, text, time.time() if now is None else now)
    if "ContextOverflowError" in classes:
        kind = ErrorKind.OVERFLOW
    elif code := (status if status and status >= 400 else _code_in_body(error)):
        kind = _by_status(code, text, retry_after)
    else:
        kind = _by_class(error, classes, text)
    return Failure(kind, status, retry_after)


def status_of(error: BaseException) -> int | None:
    """Find the HTTP status behind an SDK's error."""
    for cause in causes_of(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
        for holder, name in (cause, "status_code"), (cause, "code"), (response, "status_code"):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def _by_status(status: int, text: str, retry_after: float | None) -> ErrorKind:
    # Gemini and DashScope word their limits for a minute as others do a spent quota.
    passes = retry_after is not None or (status == 429 and _PER_MINUTE.search(text))
    if _QUOTA.search(text) and not passes:
        return ErrorKind.DENIED
    if status == 413 or (status != 429 and OVERFLOW_WORDINGS.search(text)):
        return ErrorKind.OVERFLOW
    if status >= 500 or status in _TRANSIENT_STATUSES:
        return ErrorKind.TRANSIENT
    if status in (403, 404) and _ONLY_THIS_REQUEST.search(text):
        return ErrorKind.UNKNOWN
    if status in _DENIED_STATUSES or _BAD_KEY.search(text):
        return ErrorKind.DENIED
    return _refusal(text)


def _refusal(text: str) -> ErrorKind:
    return ErrorKind.MALFORMED if _MALFORMED.search(text) else ErrorKind.UNKNOWN


def _code_in_body(error: Exception) -> int | None:
    """LangChain raises an error that came with status 200 as a ValueError of the body's object."""
    body = error.args[0] if error.args else None
    code = str(body.get("code")) if isinstance(body, dict) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else None


def _by_class(error: Exception, classes: set[str], text: str) -> ErrorKind:
    if classes & _TRANSIENT_CLASSES or getattr(error, "is_retryable", False):
        return ErrorKind.TRANSIENT
    if classes & _DENIED_CLASSES or _BAD_KEY.search(text):
        return ErrorKind.DENIED
    if "ModelInvalidRequestError" in classes:
        return _refusal(text)
    if not classes & _STREAM_ERROR_CLASSES:
        return ErrorKind.UNKNOWN
    if OVERFLOW_WORDINGS.search(text):
        return ErrorKind.OVERFLOW
    if _QUOTA.search(text) or _DENIED_IN_STREAM.search(text):
        return ErrorKind.DENIED
    return _refusal(text) if _REFUSED_IN_STREAM.search(text) else ErrorKind.TRANSIENT


def causes_of(error: BaseException) -> list[BaseException]:
    """List an error and its causes: a model class wraps the SDK's, which wraps the transport's."""
    causes = [error]
    while (cause := causes[-1].__cause__) and len(causes) < 4:
        causes.append(cause)
    return causes


def _retry_after(causes: list[BaseException], text: str, now: float) -> float | None:
    asked = [
        (headers_of(cause).get(name), unit)
        for cause in causes
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0))
    ]
    for value, unit in [*asked, *((delay, 1.0) for delay in _RETRY_DELAY.findall(text))]:
        with suppress(ValueError, OverflowError):  # absent, or garbled
            date = parsedate_tz(value)
            seconds = mktime_tz(date) - now if date else float(value or "") * unit
            if 0 <= seconds < math.inf:
                return seconds
    return None


def request_id_of(error: BaseException) -> str | None:
    """Find the request's id in an error's body, which a gateway passes on without the headers."""
    for cause in causes_of(error):
        body = getattr(cause, "body", None)
        if isinstance(body, dict) and isinstance(found := body.get("request_id"), str):
            return found
    return None


def headers_of(error: BaseException) -> Mapping[str, str]:
    """Find the headers of the response that an SDK's error holds."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None) or getattr(error, "headers", None)
    return headers if isinstance(headers, Mapping) else {}
