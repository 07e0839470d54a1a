"""The openrouter SDK, where it sends a chat request."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from langcache.engine.io import IO
from langcache.engine.requests import Resend, SdkRequest
from langcache.hooks.guard import guard_before
from langcache.hooks.sdk_patches.active import (
    ACTIVE,
    ActiveCall,
    PendingSend,
    Send,
    expected,
    feed,
    patch_send,
)
from langcache.hooks.sdk_patches.common import PING_TIMEOUT_S, account_of, decode_body, with_session
from langcache.hooks.sdk_patches.retries import back_off, watch
from langcache.providers.base import Json

PARAMETERS = ("hook_ctx", "request", "is_error_status_code", "stream", "retry_config")


def install(sdk: str) -> None:
    """Patch where the SDK sends, parses a response and backs off."""
    module: Any = import_module(f"{sdk}.chat")
    error_class = import_module(f"{sdk}.errors").OpenRouterError
    send = expected(module.Chat, "do_request", *PARAMETERS)
    expected(module.Chat, "do_request_async", *PARAMETERS)
    parse = expected(module, "unmarshal_json_response", "typ", "http_res", "body")

    def checked(response: Any) -> Any:
        """The sender must see an error as one. The SDK then raises its own from the response."""
        if response.is_error:
            raise error_class(response.text, response)
        return response

    def resender(chat: Any, call: Json, model: Any) -> Resend:
        template: Json = _amended(call, {}, 0, PING_TIMEOUT_S) | {"stream": False}
        template["request"].headers["accept"] = "application/json"
        return lambda body: (checked(send(chat, **_amended(template, body, 0, None))).json(), {})

    def read(active: ActiveCall, chat: Any, *args: Any, **call: Any) -> PendingSend | None:
        if args:
            return None

        async def transmit(send: Send, io: IO, body: Json | None) -> Any:
            limits = active.context.max_retries, active.timeout
            response = await send(chat, **_amended(call, body, *limits))
            if response.is_error:
                await io.call(response.read, response.aread)
            return checked(response)

        sent = call["request"]
        body = with_session(decode_body(sent.content), sent.headers)
        url = str(sent.url).removesuffix("/chat/completions")
        request = _request(url, active.model, body, partial(resender, chat, call))
        return PendingSend(request, transmit, lambda error: getattr(error, "raw_response", None))

    for name in "do_request", "do_request_async":
        patch_send(module.Chat, name, read)
    module.unmarshal_json_response = guard_before(parse, _feed)
    watch(import_module(f"{sdk}.utils.retries"), "_get_sleep_interval", back_off)


def build_request(model: Any, messages: Any, arguments: Json) -> SdkRequest:
    """Build the request that ChatOpenRouter would send."""
    turns, options = model._create_message_dicts(messages, arguments.pop("stop", None))
    chat_request = import_module("openrouter.components").ChatRequest
    given = chat_request.model_validate({**options, **arguments, "messages": turns})
    body = msgspec.json.decode(import_module("openrouter.utils").marshal_json(given, chat_request))
    return _request(model.client.chat._get_url(None, None).rstrip("/"), model, body, None)


def _request(url: str, model: Any, body: Json, resender: Any) -> SdkRequest:
    return SdkRequest(
        api="openrouter-chat",
        url=url,
        model=body.get("model") or "",
        account=account_of(model),
        body=body,
        stream=bool(body.get("stream")),
        resender=resender,
    )


def _feed(typ: Any, http_res: Any, body: str | None = None) -> None:
    if ACTIVE.get() and not http_res.is_error:
        with suppress(msgspec.DecodeError):  # the SDK will say so
            event = msgspec.json.decode(body or http_res.content, type=dict)
            feed(event.get("data", event))  # a stream's events come wrapped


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
