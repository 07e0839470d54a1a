"""The anthropic and openai SDKs, which share their design."""

import asyncio
from functools import cache, partial
from importlib import import_module
from typing import Any

from langcache.engine.io import IO, on_event_loop
from langcache.engine.requests import Resend, SdkRequest
from langcache.hooks.guard import guard_before
from langcache.hooks.sdk_patches.active import (
    ACTIVE,
    ActiveCall,
    PendingSend,
    Send,
    expected,
    patch_send,
)
from langcache.hooks.sdk_patches.common import (
    PING_TIMEOUT_S,
    account_of,
    client_of,
    refuse_billed_headers,
    with_session,
)
from langcache.hooks.sdk_patches.retries import back_off, watch
from langcache.providers.base import BETAS, CannotWarmError, Json, without

APIS = {"/v1/messages": "messages", "/chat/completions": "chat", "/responses": "responses"}
RAW_RESPONSE_HEADERS = ("x-stainless-raw-response", "x-stainless-override-cast-to")
BETA_HEADER = "anthropic-beta"
CLOUDS = ("Bedrock", "Vertex")
_read_by: dict[str, tuple[Any, Any]] = {}
"""By SDK: its sync and async base classes, and what reads their requests."""


@cache
def install(sdk: str) -> None:
    """Patch where the SDK sends, parses a response and backs off."""
    clients, types = import_module(f"{sdk}._base_client"), import_module(f"{sdk}._types")
    bases = clients.SyncAPIClient, clients.AsyncAPIClient
    for base in bases:
        expected(base, "request", "cast_to", "options", "stream", "stream_cls")
    parse = expected(clients.BaseClient, "_process_response_data", "data", "cast_to", "response")
    _read_by[sdk] = bases, partial(_read, (types.Omit, types.NotGiven))
    for base in bases:
        patch_send(base, "request", _read_by[sdk][1])
        watch(base, "_sleep_for_retry", back_off)
    clients.BaseClient._process_response_data = guard_before(parse, _see_data)


def renew(sdk: str) -> None:
    """Patch any `request` that hides ours. Tracers set one on a subclass, and leave it there."""
    bases, read = _read_by[sdk]
    for base in bases:
        for cls in (classes := [base]):
            classes += cls.__subclasses__()
            method = vars(cls).get("request")
            if method and not hasattr(method, "langcache_patch"):
                # A subclass's own override reaches ours through `super()`.
                own = getattr(method, "__qualname__", "") == f"{cls.__qualname__}.request"
                if cls is base or not own:
                    patch_send(cls, "request", read, like=base)


def _see_data(client: Any, data: Any, *args: Any, **kwargs: Any) -> None:
    if (active := ACTIVE.get()) and active.sender:
        active.sender.headers = kwargs["response"].headers
        active.sender.feed(data)


def build_request(model: Any, messages: Any, arguments: Json) -> SdkRequest:
    """Build the request that ChatAnthropic, ChatOpenAI or a subclass would send."""
    payload = model._get_request_payload(messages, **arguments)
    api = "responses" if "input" in payload else "chat"
    return request_from(payload, api if hasattr(model, "root_client") else "messages", model)


def request_from(payload: Json, api: str, model: Any) -> SdkRequest:
    """Do to the arguments of an SDK's `create` or `parse` what that method does."""
    options = ("betas", "extra_body", "extra_headers", "extra_query", "timeout")
    body = without(payload, *options) | (payload.get("extra_body") or {})
    if isinstance(schema := body.get("response_format"), type):
        parsing = import_module("openai.lib._parsing")
        body["response_format"] = parsing.type_to_response_format_param(schema)
    if schema := body.pop("text_format", None):
        text_format = import_module("openai.lib._parsing._responses").type_to_text_format_param
        body["text"] = {**(body.get("text") or {}), "format": text_format(schema)}
    client = client_of(model)
    if "openrouter.ai" in client.base_url.host:
        body = with_session(body, {**client.default_headers, **payload.get("extra_headers", {})})
    return _request(api, client, model, body, None)


def _read(
    absent: Any, active: ActiveCall, client: Any, cast_to: Any, options: Any, **kwargs: Any
) -> PendingSend | None:
    if (api := APIS.get(options.url.partition("?")[0])) is None:
        return None
    fields = {**options.json_data, **(options.extra_json or {})}
    body = {name: value for name, value in fields.items() if type(value) not in absent}
    if "openrouter.ai" in client.base_url.host:
        given = {} if isinstance(options.headers, absent) else options.headers
        body = with_session(body, {**client.default_headers, **given})

    async def transmit(send: Send, io: IO, body: Json | None) -> Any:
        amended = _amended(active, options, body)
        if body and BETAS in body and not _has_betas(options):
            amended = _with_betas_in_header(client, amended)
        return await send(client, cast_to, amended, **kwargs)

    resender = partial(_resender, client, options, absent)
    return PendingSend(_request(api, client, active.model, body, resender), transmit)


def _request(api: str, client: Any, model: Any, body: Json, resender: Any) -> SdkRequest:
    url = str(client.base_url)
    return SdkRequest(
        api=_cloud_of(client.__class__) + api,
        url=url,
        model=body.get("model") or url.partition("/deployments/")[2].strip("/"),
        account=account_of(model),
        body=body,
        stream=bool(body.get("stream")),
        resender=resender,
    )


@cache
def _cloud_of(client_class: type) -> str:
    """Name a client's cloud, as a prefix for its API, by its class: its host may be anything."""
    names = " ".join(base.__name__ for base in client_class.__mro__)
    return next((f"{cloud.lower()}-" for cloud in CLOUDS if f"Anthropic{cloud}" in names), "")


def _amended(active: ActiveCall, options: Any, body: Json | None) -> Any:
    changes: Json = {} if body is None else {"json_data": body, "extra_json": None}
    if active.context.max_retries is not None:
        changes["max_retries"] = active.context.max_retries
    if timeout := active.timeout:
        changes["timeout"] = timeout
    return options.model_copy(update=changes) if changes else options


def _has_betas(options: Any) -> bool:
    """Whether the caller put betas in the body, where ours must then go too."""
    return BETAS in options.json_data or BETAS in (options.extra_json or ())


def _with_betas_in_header(client: Any, options: Any) -> Any:
    """Move our betas from the body into the header, beside the caller's."""
    headers, theirs = dict(options.headers or {}), ""
    for name, value in [*client.default_headers.items(), *headers.items()]:
        if name.lower() == BETA_HEADER:
            theirs = value if isinstance(value, str) else ""
            headers.pop(name, None)
    names = filter(None, map(str.strip, [*theirs.split(","), *options.json_data[BETAS]]))
    headers[BETA_HEADER] = ",".join(dict.fromkeys(names))
    body = without(options.json_data, BETAS)
    return options.model_copy(update={"json_data": body, "headers": headers})


def _resender(client: Any, options: Any, absent: Any, model: Any) -> Resend:
    given = {} if isinstance(options.headers, absent) else options.headers
    refuse_billed_headers({**client.default_headers, **given})
    headers = {k: v for k, v in given.items() if k.lower() not in RAW_RESPONSE_HEADERS}
    changes = {"headers": headers, "max_retries": 0, "timeout": PING_TIMEOUT_S}
    template = options.model_copy(
        update=changes | dict.fromkeys(["json_data", "extra_json", "idempotency_key"])
    )
    template.post_parser, in_body = absent[1](), _has_betas(options)
    httpx = import_module(type(client.base_url).__module__.partition(".")[0])  # or its successor

    def request(sender: Any, body: Json) -> Any:
        again = template.model_copy(update={"json_data": body})
        if BETAS in body and not in_body:
            again = _with_betas_in_header(sender, again)
        return sender.request(httpx.Response, again)

    def resend(sender: Any, body: Json) -> Any:
        response = request(sender, body)
        return response.json(), response.headers

    if not asyncio.iscoroutinefunction(client.request):
        return partial(resend, client)
    if model and (twin := _blocking_twin(model)):
        return partial(resend, twin)
    loop = asyncio.get_running_loop()

    def resend_on_loop(body: Json) -> Any:
        if not loop.is_running() or on_event_loop():
            raise CannotWarmError("its only client is async, and that event loop is not free")
        sending = asyncio.run_coroutine_threadsafe(request(client, body), loop)
        response = sending.result(PING_TIMEOUT_S)
        return response.json(), response.headers

    return resend_on_loop


def _blocking_twin(model: Any) -> Any:
    """The model's sync client, unless only its async one was given a proxy or credentials."""
    if getattr(model, "http_async_client", None) and not getattr(model, "http_client", None):
        return None
    if hasattr(model, "root_client"):
        return model.root_client or getattr(model.client, "_client", None)
    given = vars(model)
    return given.get("client") or (None if given.get("async_client") else model._client)
