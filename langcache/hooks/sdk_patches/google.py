"""The google-genai SDK, where it sends a request that it has built."""

import re
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from langcache.engine.io import IO
from langcache.engine.requests import Resend, SdkRequest
from langcache.engine.sender import Sender
from langcache.gemini_objects.requests import Api
from langcache.gemini_objects.use import ObjectUse, use_of
from langcache.hooks.guard import guard_async_events, guard_events
from langcache.hooks.sdk_patches.active import ActiveCall, PendingSend, Send, expected, patch_send
from langcache.hooks.sdk_patches.common import PING_TIMEOUT_S, account_of
from langcache.hooks.sdk_patches.retries import Proceed, watch
from langcache.providers.base import Json

GENERATE = re.compile(r"(.*/models/([^/:]+)):(generateContent|streamGenerateContent)")
ONCE = {"retry_options": {"attempts": 1}}


def install(sdk: str) -> None:
    """Patch where the SDK sends a request, and each attempt at it."""
    module = import_module(f"{sdk}._api_client")
    client_class, response_class = module.BaseApiClient, module.HttpResponse
    expected(response_class, "__init__", "headers", "response_stream", "byte_stream")
    expected(response_class, "segments")
    expected(response_class, "async_segments")
    send = expected(client_class, "_request", "http_request", "http_options", "stream")
    expected(client_class, "_async_request", "http_request", "http_options", "stream")
    for name in "_request", "_async_request":
        patch_send(client_class, name, partial(_read, send))
        watch(client_class, f"{name}_once", _book_attempt)


async def _book_attempt(
    sender: Sender, proceed: Proceed, client: Any, http_request: Any, *args: Any, **kwargs: Any
) -> Any:
    if not GENERATE.match(http_request.url):
        return await proceed()
    sender.begin_attempt()
    try:
        return await proceed()
    except Exception as error:
        sender.end_attempt(error)
        raise


def build_request(model: Any, messages: Any, arguments: Json) -> SdkRequest | None:
    """Build the request that the model would send, or `None` if it is not generateContent."""
    if hasattr(model, "_use_interactions_api") and model._use_interactions_api(arguments):
        return None
    sdk, client = import_module("google.genai.models"), model.client._api_client
    arguments.pop("use_interactions_api", None)
    arguments.setdefault("cached_content", model.cached_content)
    given = sdk.types._GenerateContentParameters(**model._prepare_request(messages, **arguments))
    convert = getattr(
        sdk, f"_GenerateContentParameters_to_{'vertex' if client.vertexai else 'mldev'}"
    )
    body = convert(client, given, None, given)
    path = "{model}:generateContent".format_map(body["_url"])
    body.pop("config", None)
    body = sdk._common.encode_unserializable_types(sdk._common.convert_to_dict(body))
    built = client._build_request("post", path, body, given.config and given.config.http_options)
    found = GENERATE.match(built.url)
    return _request(found, model, built.data) if found else None


def _read(
    original: Any,
    active: ActiveCall,
    client: Any,
    http_request: Any,
    http_options: Any = None,
    stream: bool = False,
) -> PendingSend | None:
    if not (found := GENERATE.match(http_request.url)):
        return None
    api = _api(original, client, http_request)
    amend = partial(_amended, active, http_request, http_options)

    async def transmit(send: Send, io: IO, body: Json | None) -> Any:
        sender = active.sender
        assert sender
        use = use_of(sender, body)
        if use and use.wants_object():
            await io.off_loop(partial(use.create, api))
        if use and (shortened := use.shortened()):
            try:
                return _tapped(await send(client, *amend(shortened), stream), sender, use)
            except Exception as error:
                if not use.lost(error):
                    raise
        return _tapped(await send(client, *amend(body), stream), sender, use)

    return PendingSend(_request(found, active.model, http_request.data, api), transmit)


def _request(url: re.Match[str], model: Any, body: Json, api: Api | None = None) -> SdkRequest:
    return SdkRequest(
        api="generate-content",
        url=url[1],
        model=url[2],
        account=account_of(model),
        body=body,
        stream=url[3] != "generateContent",
        resender=partial(_resender, api, url[1]) if api else None,
    )


def _amended(
    active: ActiveCall, http_request: Any, options: Any, body: Json | None
) -> tuple[Any, Any]:
    amended = replace(
        http_request,
        data=http_request.data if body is None else body,
        timeout=active.timeout or http_request.timeout,
    )
    retries = active.context.max_retries
    # The other options are already part of the request.
    return amended, options if retries is None else {"retry_options": {"attempts": retries + 1}}


def _api(send: Any, client: Any, http_request: Any) -> Api:
    like = replace(http_request, data={}, timeout=PING_TIMEOUT_S)

    def call(method: str, url: str, body: Json) -> Any:
        request = replace(like, method=method, url=url, data=body, headers=dict(like.headers))
        return msgspec.json.decode(send(client, request, ONCE, False).response_stream[0] or "{}")

    return call


def _resender(api: Api, url: str, model: Any) -> Resend:
    return lambda body: (api("post", f"{url}:generateContent", body), {})


def _tapped(response: Any, sender: Sender, use: ObjectUse | None) -> Any:
    def see(event: Any) -> None:
        sender.feed(event)
        if use and sender.reply.finished:
            use.learn(sender.reply.usage())

    if isinstance(response.response_stream, list):
        list(guard_events(response.segments, see)())
    else:
        response.segments = guard_events(response.segments, see)
        response.async_segments = guard_async_events(response.async_segments, see)
    return response
