"""The openrouter SDK, where it sends a chat request."""

from functools import partial, wraps
from importlib import import_module
from typing import Any

import msgspec

from langcache.engine.flight import Flight
from langcache.engine.requests import Request, Resend
from langcache.hooks.wires import FLIGHT
from langcache.hooks.wires.common import (
    PING_TIMEOUT_S,
    account_of,
    expected,
    read,
    timeout_of,
    with_session,
)
from langcache.providers.base import Json

PARAMETERS = ("hook_ctx", "request", "is_error_status_code", "stream", "retry_config")


def install(sdk: str) -> None:
    module: Any = import_module(f"{sdk}.chat")
    error_class = import_module(f"{sdk}.errors").OpenRouterError
    send = expected(module.Chat, "do_request", *PARAMETERS)
    asend = expected(module.Chat, "do_request_async", *PARAMETERS)
    parse = expected(module, "unmarshal_json_response", "typ", "http_res", "body")

    def checked(response: Any) -> Any:
        """The flight must see an error as one. The SDK then raises its own from the response."""
        if response.is_error:
            raise error_class(response.text, response)
        return response

    def resender(chat: Any, call: Json, model: Any) -> Resend:
        template: Json = _amended(call, {}, 0, PING_TIMEOUT_S) | {"stream": False}
        template["request"].headers["accept"] = "application/json"
        return lambda body: checked(send(chat, **_amended(template, body, 0, None))).json()

    @wraps(send)
    def do_request(chat: Any, *args: Any, **call: Any) -> Any:
        flight = FLIGHT.get()
        if (
            flight is None
            or args
            or not (outgoing := read(flight, _outgoing, resender, chat, call))
        ):
            return send(chat, *args, **call)

        def transmit(body: Json | None) -> Any:
            limits = flight.intent.max_retries, timeout_of(flight)
            response = send(chat, **_amended(call, body, *limits))
            if response.is_error:
                response.read()
            return checked(response)

        try:
            return flight.send(outgoing, transmit)
        except error_class as error:
            return error.raw_response

    @wraps(asend)
    async def do_request_async(chat: Any, *args: Any, **call: Any) -> Any:
        flight = FLIGHT.get()
        if (
            flight is None
            or args
            or not (outgoing := read(flight, _outgoing, resender, chat, call))
        ):
            return await asend(chat, *args, **call)

        async def transmit(body: Json | None) -> Any:
            limits = flight.intent.max_retries, timeout_of(flight)
            response = await asend(chat, **_amended(call, body, *limits))
            if response.is_error:
                await response.aread()
            return checked(response)

        try:
            return await flight.asend(outgoing, transmit)
        except error_class as error:
            return error.raw_response

    @wraps(parse)
    def unmarshal(typ: Any, http_res: Any, body: str | None = None) -> Any:
        parsed = parse(typ, http_res, body)
        if (flight := FLIGHT.get()) and not http_res.is_error:
            event = msgspec.json.decode(body or http_res.content)
            flight.feed(event.get("data", event))  # a stream's events come wrapped
        return parsed

    module.Chat.do_request, module.Chat.do_request_async = do_request, do_request_async
    module.unmarshal_json_response = unmarshal


def _outgoing(flight: Flight, resender: Any, chat: Any, call: Json) -> Request:
    request = call["request"]
    body = with_session(msgspec.json.decode(request.content), request.headers)
    return Request(
        api="openrouter-chat",
        url=str(request.url).removesuffix("/chat/completions"),
        model=body.get("model") or "",
        account=account_of(flight.model),
        body=body,
        stream=bool(body.get("stream")),
        resender=partial(resender, chat, call),
    )


def _amended(call: Json, body: Json | None, retries: int | None, timeout: float | None) -> Json:
    request = call["request"]
    extensions = dict(request.extensions)
    if timeout:
        extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), timeout)
    amended = type(request)(
        request.method,
        request.url,
        headers=[pair for pair in request.headers.multi_items() if pair[0] != "content-length"],
        content=request.content if body is None else msgspec.json.encode(body),
        extensions=extensions,
    )
    # The SDK retries for a length of time, not a number of times, so a limit means none at all.
    return call | {"request": amended} | ({} if retries is None else {"retry_config": None})
