"""botocore, where a request has been serialised and not yet signed."""

import io
import re
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any
from urllib.parse import unquote

import msgspec

from langcache.engine.flight import Flight
from langcache.engine.requests import Request, Resend
from langcache.hooks.wires import FLIGHT
from langcache.hooks.wires.common import (
    PING_TIMEOUT_S,
    account_of,
    expected,
    feed_json,
    read,
    timeout_of,
)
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

    @wraps(send)
    def make_request(
        client: Any, operation_model: Any, request_dict: Any, request_context: Any
    ) -> Any:
        flight, call = FLIGHT.get(), (client, operation_model, request_dict)
        if flight is None or not (outgoing := read(flight, _outgoing, send, *call)):
            return send(*call, request_context)
        _limit(request_context, flight.intent.max_retries, timeout_of(flight))
        try:
            return flight.send(outgoing, partial(_transmit, flight, send, *call))
        except client.exceptions.ClientError as error:
            if not hasattr(error, "answer"):  # raised while signing, by another service's client
                raise
            return error.answer

    @wraps(needs_retry)
    def retry(
        endpoint: Any,
        attempts: int,
        operation_model: Any,
        request_dict: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if attempts > request_dict.get("context", {}).get(RETRIES, attempts):
            return False
        return needs_retry(endpoint, attempts, operation_model, request_dict, *args, **kwargs)

    client_class._make_request, endpoint_class._needs_retry = make_request, retry


def _limit(context: Json, retries: int | None, timeout: float | None) -> None:
    if retries is not None:
        context[RETRIES] = retries
    if timeout:
        context["read_timeout"] = timeout


def _outgoing(
    flight: Flight, send: Any, client: Any, operation: Any, request: Json
) -> Request | None:
    if operation.name not in OPERATIONS:
        return None
    api, plain = OPERATIONS[operation.name]
    body = msgspec.json.decode(request["body"])
    if api != "converse" and "anthropic_version" not in body:  # another maker's format
        return None
    model = unquote(request["url_path"].split("/")[-2])
    if model.startswith("arn:"):
        named = model.rpartition("/")[2]
        model = named if "." in named else getattr(flight.model, "base_model_id", None) or named
    return Request(
        api=api,
        url=client.meta.endpoint_url,
        model=model,
        account=account_of(flight.model),
        body=body,
        stream=operation.name != plain,
        resender=partial(_resender, send, client, plain, request | {"body": b""}),
    )


def _exchange(send: Any, client: Any, operation: Any, request: Json) -> tuple[Any, Json]:
    http, parsed = send(client, operation, request, request["context"])
    if http.status_code >= 300:
        kind = client.exceptions.from_code(parsed.get("Error", {}).get("Code"))
        error = kind(parsed, operation.name)
        error.answer = http, parsed  # botocore's hooks must see it before it raises its own
        raise error
    return http, parsed


def _transmit(
    flight: Flight, send: Any, client: Any, operation: Any, request: Json, body: Json | None
) -> tuple[Any, Json]:
    if body is not None:
        request = request | {"body": msgspec.json.encode(body)}
    http, parsed = _exchange(send, client, operation, request)
    if "stream" in parsed:
        _tap(parsed["stream"], flight.feed)
    elif operation.has_event_stream_output:
        _tap(parsed["body"], partial(_feed_chunk, flight))
    elif "body" in parsed:
        content = parsed["body"].read()
        parsed["body"] = type(parsed["body"])(io.BytesIO(content), len(content))
        feed_json(flight, content)
    else:
        flight.feed(parsed)
    return http, parsed


def _feed_chunk(flight: Flight, event: Json) -> None:
    feed_json(flight, event.get("chunk", {}).get("bytes", b""))


def _tap(stream: Any, see: Callable[[Json], None]) -> None:
    """Show each event to `see`. It stays an EventStream, or tracing would never end its span."""
    stream.__class__, stream.langcache_sees = _tapped(stream.__class__), see


@cache
def _tapped(stream_class: Any) -> type:
    def events(stream: Any) -> Iterator[Json]:
        for event in stream_class.__iter__(stream):
            stream.langcache_sees(event)
            yield event

    return type(stream_class.__name__, (stream_class,), {"__iter__": events})


def _resender(send: Any, client: Any, name: str, request: Json, model: Any) -> Resend:
    operation = client.meta.service_model.operation_model(name)
    template: Json = request | {
        key: _STREAMING.sub("", request[key]) for key in ("url", "url_path")
    }

    template["context"] = without(request["context"], "retries")  # the first request's count

    def resend(body: Json) -> Any:
        context = dict(template["context"])
        _limit(context, 0, PING_TIMEOUT_S)
        again = template | {"body": msgspec.json.encode(body), "context": context}
        parsed = _exchange(send, client, operation, again)[1]
        return msgspec.json.decode(parsed["body"].read()) if "body" in parsed else parsed

    return resend
