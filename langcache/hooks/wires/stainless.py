"""The anthropic and openai SDKs, which share their design."""

import asyncio
from functools import partial, wraps
from importlib import import_module
from typing import Any

from pydantic import SecretStr

from langcache.engine import fanout
from langcache.engine.flight import Flight
from langcache.engine.requests import Request, Resend
from langcache.hooks.wires import FLIGHT
from langcache.providers.base import CannotWarmError, Json

APIS = {"/v1/messages": "messages", "/chat/completions": "chat", "/responses": "responses"}
RAW_RESPONSE_HEADERS = ("x-stainless-raw-response", "x-stainless-override-cast-to")
PING_TIMEOUT_S = 60.0


def install(sdk: str) -> None:
    clients, types = import_module(f"{sdk}._base_client"), import_module(f"{sdk}._types")
    absent = (types.Omit, types.NotGiven)
    send, asend = clients.SyncAPIClient.request, clients.AsyncAPIClient.request
    parse = clients.BaseClient._process_response_data

    @wraps(send)
    def request(client: Any, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        flight = FLIGHT.get()
        if flight is None or not (outgoing := _outgoing(flight, client, options, absent)):
            return send(client, cast_to, options, **kwargs)
        amend = partial(_amended, flight, options)
        return flight.send(outgoing, lambda body: send(client, cast_to, amend(body), **kwargs))

    @wraps(asend)
    async def arequest(client: Any, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        flight = FLIGHT.get()
        if flight is None or not (outgoing := _outgoing(flight, client, options, absent)):
            return await asend(client, cast_to, options, **kwargs)
        amend = partial(_amended, flight, options)
        return await flight.asend(
            outgoing, lambda body: asend(client, cast_to, amend(body), **kwargs)
        )

    @wraps(parse)
    def process_response_data(client: Any, **kwargs: Any) -> Any:
        if flight := FLIGHT.get():
            flight.feed(kwargs.get("data"))
        return parse(client, **kwargs)

    clients.SyncAPIClient.request, clients.AsyncAPIClient.request = request, arequest
    clients.BaseClient._process_response_data = process_response_data


def _outgoing(flight: Flight, client: Any, options: Any, absent: Any) -> Request | None:
    try:
        if (api := APIS.get(options.url.partition("?")[0])) is None:
            return None
        fields = {**options.json_data, **(options.extra_json or {})}
        body = {name: value for name, value in fields.items() if not isinstance(value, absent)}
        return Request(
            api=api,
            url=str(client.base_url),
            model=body.get("model") or "",
            account=_fixed_key(flight.model),
            body=body,
            stream=bool(body.get("stream")),
            resender=partial(_resender, client, options, absent),
        )
    except Exception as error:
        flight.engine.notices.fault("reading a request", error)
        return None


def _fixed_key(model: Any) -> str:
    """A key that a function supplies may rotate, and says nothing of the account."""
    key = getattr(model, "anthropic_api_key", None) or getattr(model, "openai_api_key", None)
    return key.get_secret_value() if isinstance(key, SecretStr) else ""


def _amended(flight: Flight, options: Any, body: Json | None) -> Any:
    changes: Json = {} if body is None else {"json_data": body, "extra_json": None}
    intent = flight.intent
    if intent.max_retries is not None:
        changes["max_retries"] = intent.max_retries
    if intent.timeout and not _has_own_timeout(flight.model):
        changes["timeout"] = intent.timeout
    return options.model_copy(update=changes) if changes else options


def _has_own_timeout(model: Any) -> bool:
    return any(
        getattr(model, name, None) for name in ("default_request_timeout", "request_timeout")
    )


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
        return model.root_client
    return None if model.async_client and not model.client else model._client
