"""The anthropic and openai SDKs, which share their design."""

import asyncio
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

from langcache.engine import fanout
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
from langcache.providers.base import CannotWarmError, Json

APIS = {"/v1/messages": "messages", "/chat/completions": "chat", "/responses": "responses"}
RAW_RESPONSE_HEADERS = ("x-stainless-raw-response", "x-stainless-override-cast-to")
CLOUDS = ("Bedrock", "Vertex")


@cache
def install(sdk: str) -> None:
    clients, types = import_module(f"{sdk}._base_client"), import_module(f"{sdk}._types")
    absent = (types.Omit, types.NotGiven)
    send, asend = (
        expected(client, "request", "cast_to", "options", "stream", "stream_cls")
        for client in (clients.SyncAPIClient, clients.AsyncAPIClient)
    )
    parse = expected(clients.BaseClient, "_process_response_data", "data", "cast_to", "response")

    @wraps(send)
    def request(client: Any, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        flight = FLIGHT.get()
        if flight is None or not (outgoing := read(flight, _outgoing, client, options, absent)):
            return send(client, cast_to, options, **kwargs)
        amend = partial(_amended, flight, options)
        return flight.send(outgoing, lambda body: send(client, cast_to, amend(body), **kwargs))

    @wraps(asend)
    async def arequest(client: Any, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        flight = FLIGHT.get()
        if flight is None or not (outgoing := read(flight, _outgoing, client, options, absent)):
            return await asend(client, cast_to, options, **kwargs)
        amend = partial(_amended, flight, options)
        return await flight.asend(
            outgoing, lambda body: asend(client, cast_to, amend(body), **kwargs)
        )

    @wraps(parse)
    def process_response_data(client: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if flight := FLIGHT.get():
            flight.feed(data)
        return parse(client, data, *args, **kwargs) if args else parse(client, data=data, **kwargs)

    clients.SyncAPIClient.request, clients.AsyncAPIClient.request = request, arequest
    clients.BaseClient._process_response_data = process_response_data


def _outgoing(flight: Flight, client: Any, options: Any, absent: Any) -> Request | None:
    if (api := APIS.get(options.url.partition("?")[0])) is None:
        return None
    fields = {**options.json_data, **(options.extra_json or {})}
    body = {name: value for name, value in fields.items() if type(value) not in absent}
    url = str(client.base_url)
    if "openrouter.ai/" in url:
        given = {} if isinstance(options.headers, absent) else options.headers
        body = with_session(body, {**client.default_headers, **given})
    return Request(
        api=_cloud_of(client.__class__) + api,
        url=url,
        model=body.get("model") or url.partition("/deployments/")[2].strip("/"),
        account=account_of(flight.model) or getattr(client, "project_id", None) or "",
        body=body,
        stream=bool(body.get("stream")),
        resender=partial(_resender, client, options, absent),
    )


@cache
def _cloud_of(client_class: type) -> str:
    """A cloud's client may be given any address, so its class says more than its host."""
    names = " ".join(base.__name__ for base in client_class.__mro__)
    return next((f"{cloud.lower()}-" for cloud in CLOUDS if f"Anthropic{cloud}" in names), "")


def _amended(flight: Flight, options: Any, body: Json | None) -> Any:
    changes: Json = {} if body is None else {"json_data": body, "extra_json": None}
    if flight.intent.max_retries is not None:
        changes["max_retries"] = flight.intent.max_retries
    if timeout := timeout_of(flight):
        changes["timeout"] = timeout
    return options.model_copy(update=changes) if changes else options


def _resender(client: Any, options: Any, absent: Any, model: Any) -> Resend:
    given = {} if isinstance(options.headers, absent) else options.headers
    headers = {k: v for k, v in given.items() if k.lower() not in RAW_RESPONSE_HEADERS}
    changes = {"headers": headers, "max_retries": 0, "timeout": PING_TIMEOUT_S}
    template = options.model_copy(
        update=changes | dict.fromkeys(["json_data", "extra_json", "idempotency_key"])
    )
    template.post_parser = absent[1]()

    def resend(sender: Any, body: Json) -> Any:
        return sender.request(object, template.model_copy(update={"json_data": body}))

    if not asyncio.iscoroutinefunction(client.request):
        return partial(resend, client)
    if twin := _blocking_twin(model):
        return partial(resend, twin)
    loop = asyncio.get_running_loop()

    def resend_on_loop(body: Json) -> Any:
        if not loop.is_running() or fanout.on_event_loop():
            raise CannotWarmError("its only client is async, and that event loop is not free")
        return asyncio.run_coroutine_threadsafe(resend(client, body), loop).result(PING_TIMEOUT_S)

    return resend_on_loop


def _blocking_twin(model: Any) -> Any:
    """The model's sync client, unless only its async one was given a proxy or credentials."""
    if getattr(model, "http_async_client", None) and not getattr(model, "http_client", None):
        return None
    if hasattr(model, "root_client"):
        return model.root_client or getattr(model.client, "_client", None)
    return model.client or (None if model.async_client else model._client)
