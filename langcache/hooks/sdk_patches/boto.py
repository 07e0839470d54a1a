"""botocore, where a request has been serialised and not yet signed."""

import inspect
import re
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from io import BytesIO
from typing import Any, NoReturn, cast
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from langcache.engine.io import IO
from langcache.engine.requests import Resend, SdkRequest
from langcache.engine.sender import Sender
from langcache.engine.stages import for_caller
from langcache.hooks.guard import guard_before, guard_events
from langcache.hooks.sdk_patches.active import (
    ActiveCall,
    PendingSend,
    Send,
    expected,
    feed,
    patch_send,
)
from langcache.hooks.sdk_patches.common import (
    PING_TIMEOUT_S,
    account_of,
    decode_body,
    feed_json,
    refuse_billed_headers,
)
from langcache.hooks.sdk_patches.retries import HTTPStatusError, Proceed, watch
from langcache.providers.base import Json, without

OPERATIONS = {
    "Converse": ("converse", "Converse"),
    "ConverseStream": ("converse", "Converse"),
    "InvokeModel": ("bedrock-messages", "InvokeModel"),
    "InvokeModelWithResponseStream": ("bedrock-messages", "InvokeModel"),
}
"""Each one's format, and its form that does not stream."""
RETRIES = "langcache_retries"
_STREAMING = re.compile(r"(-with-response)?-stream$")


def install(sdk: str) -> None:
    """Patch where botocore sends, and where it decides to retry."""
    client_class = import_module(f"{sdk}.client").BaseClient
    endpoint_class = import_module(f"{sdk}.endpoint").Endpoint
    send = expected(
        client_class, "_make_request", "operation_model", "request_dict", "request_context"
    )
    needs_retry = expected(
        endpoint_class,
        "_needs_retry",
        *("attempts", "operation_model", "request_dict", "response", "caught_exception"),
    )
    patch_send(client_class, "_make_request", partial(_read, send))
    endpoint_class._needs_retry = guard_before(needs_retry, _stop_at_limit)
    watch(endpoint_class, "_needs_retry", _book_retry)


async def _book_retry(
    sender: Sender,
    proceed: Proceed,
    endpoint: Any,
    attempts: int,
    operation_model: Any,
    request_dict: Any,
    response: Any = None,
    caught_exception: Exception | None = None,
) -> Any:
    if (again := await proceed()) and operation_model.name in OPERATIONS:
        sender.end_attempt(caught_exception or HTTPStatusError(response[0]))
        sender.begin_attempt()
    return again


def build_request(model: Any, messages: Any, arguments: Json) -> SdkRequest | None:
    """Build the request that a Bedrock model would send, or `None` for another maker's format."""
    if getattr(model, "beta_use_converse_api", False):
        model = model._as_converse
    client, parameters = model.client, _parameters(model, messages, arguments)
    if "body" in parameters:
        api, body = "bedrock-messages", decode_body(parameters["body"])
    else:
        operation = client.meta.service_model.operation_model("Converse")
        serialized = client._serializer.serialize_to_request(parameters, operation)
        api, body = "converse", decode_body(serialized["body"])
    if not _is_understood(api, body):
        return None
    return _request(api, client, model, parameters["modelId"], body)


class _Built(BaseException):
    """Carries a request's parameters out of the model, which would log any `Exception`."""


class _OfflineClient:
    """Stands in for a model's client, and has no way to send."""

    def converse(self, **parameters: Any) -> NoReturn:
        raise _Built(parameters)

    invoke_model = converse


def _parameters(model: Any, messages: Any, arguments: Json) -> Any:
    """Run the method that both builds and sends a request, on a copy that has no real client.

    It is langchain-aws's own, without wrappers, since a subclass's might send in some other way.
    """
    own = next(c for c in type(model).__mro__ if c.__module__.startswith("langchain_aws.chat_"))
    offline = model.model_copy(update={"client": _OfflineClient(), "streaming": False})
    try:
        inspect.unwrap(cast(Any, own)._generate)(offline, messages, **arguments)
    except _Built as built:
        return built.args[0]
    raise AssertionError("The model answered without its client.")


def _is_understood(api: str, body: Json) -> bool:
    """InvokeModel takes each maker's own format, and we know only Claude's."""
    return api == "converse" or "anthropic_version" in body


def _request(api: str, client: Any, model: Any, name: str, body: Json) -> SdkRequest:
    if name.startswith("arn:"):
        named = name.rpartition("/")[2]
        name = named if "." in named else getattr(model, "base_model_id", None) or named
    url = client.meta.endpoint_url
    return SdkRequest(api=api, url=url, model=name, account=account_of(model), body=body)


def _stop_at_limit(
    endpoint: Any, attempts: int, operation_model: Any, request_dict: Any, *args: Any, **kwargs: Any
) -> bool | None:
    return False if attempts > request_dict.get("context", {}).get(RETRIES, attempts) else None


def _limit(context: Json, retries: int | None, timeout: float | None) -> None:
    if retries is not None:
        context[RETRIES] = retries
    if timeout:
        context["read_timeout"] = timeout


def _read(
    original: Any,
    active: ActiveCall,
    client: Any,
    operation_model: Any,
    request_dict: Json,
    request_context: Json,
) -> PendingSend | None:
    operation, request = operation_model, request_dict
    if operation.name not in OPERATIONS:
        return None
    api, plain = OPERATIONS[operation.name]
    body = decode_body(request["body"])
    if not _is_understood(api, body):
        return None

    async def transmit(send: Send, io: IO, body: Json | None) -> Any:
        _limit(request_context, active.context.max_retries, active.timeout)
        sent = request if body is None else request | {"body": msgspec.json.encode(body)}
        http, parsed = await send(client, operation, sent, request_context)
        assert active.sender
        active.sender.headers = http.headers
        _listen(_checked(client, operation, http, parsed), operation)
        return http, parsed

    model_id = unquote(request["url_path"].split("/")[-2])
    outgoing = replace(
        _request(api, client, active.model, model_id, body),
        stream=operation.name != plain,
        resender=partial(_resender, original, client, plain, request | {"body": b""}),
    )
    return PendingSend(outgoing, transmit, lambda error: getattr(error, "answer", None))


def _checked(client: Any, operation: Any, http: Any, parsed: Json) -> Json:
    if http.status_code >= 300:
        kind = client.exceptions.from_code(parsed.get("Error", {}).get("Code"))
        error = kind(parsed, operation.name)
        error.answer = http, parsed  # botocore's hooks must see it before it raises its own
        raise error
    return parsed


def _listen(parsed: Json, operation: Any) -> None:
    if "stream" in parsed:
        _tap(parsed["stream"], feed)
    elif operation.has_event_stream_output:
        _tap(parsed["body"], lambda event: feed_json(event.get("chunk", {}).get("bytes", b"")))
    elif "body" in parsed:
        try:
            content = parsed["body"].read()
        except Exception as error:
            for_caller(error)
            raise
        parsed["body"] = type(parsed["body"])(BytesIO(content), len(content))
        feed_json(content)
    else:
        feed(parsed)


def _tap(stream: Any, see: Callable[[Json], None]) -> None:
    """Show each event to `see`. It stays an EventStream, or tracing would never end its span."""
    stream.__class__, stream.langcache_sees = _tapped(stream.__class__), see


@cache
def _tapped(stream_class: Any) -> type:
    events = guard_events(stream_class.__iter__, lambda event, stream: stream.langcache_sees(event))
    return type(stream_class.__name__, (stream_class,), {"__iter__": events})


def _resender(send: Any, client: Any, name: str, request: Json, model: Any) -> Resend:
    refuse_billed_headers(request["headers"])
    operation = client.meta.service_model.operation_model(name)
    template: Json = request | {
        key: _STREAMING.sub("", request[key]) for key in ("url", "url_path")
    }

    template["context"] = without(request["context"], "retries")  # the first request's count

    def resend(body: Json) -> Any:
        context = dict(template["context"])
        _limit(context, 0, PING_TIMEOUT_S)
        again = template | {"body": msgspec.json.encode(body), "context": context}
        http, parsed = send(client, operation, again, context)
        _checked(client, operation, http, parsed)
        answer = msgspec.json.decode(parsed["body"].read()) if "body" in parsed else parsed
        return answer, http.headers

    return resend
