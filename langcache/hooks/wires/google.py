"""The google-genai SDK, where it sends a request that it has built."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial, wraps
from importlib import import_module
from typing import Any

import msgspec

from langcache.engine.cache_objects import Api, Visit, visit
from langcache.engine.flight import Flight
from langcache.engine.requests import Request, Resend
from langcache.hooks.wires import FLIGHT
from langcache.hooks.wires.common import PING_TIMEOUT_S, account_of, expected, read, timeout_of
from langcache.providers.base import Json

GENERATE = re.compile(r"(.*/models/([^/:]+)):(generateContent|streamGenerateContent)")
ONCE = {"retry_options": {"attempts": 1}}


def install(sdk: str) -> None:
    module = import_module(f"{sdk}._api_client")
    client_class, response_class = module.BaseApiClient, module.HttpResponse
    expected(response_class, "__init__", "headers", "response_stream", "byte_stream")
    expected(response_class, "segments")
    expected(response_class, "async_segments")
    send = expected(client_class, "_request", "http_request", "http_options", "stream")
    asend = expected(client_class, "_async_request", "http_request", "http_options", "stream")

    @wraps(send)
    def request(
        client: Any, http_request: Any, http_options: Any = None, stream: bool = False
    ) -> Any:
        flight = FLIGHT.get()
        if flight is None or not (outgoing := read(flight, _outgoing, send, client, http_request)):
            return send(client, http_request, http_options, stream)
        amend = partial(_amended, flight, http_request, http_options)

        def transmit(body: Json | None) -> Any:
            stay = visit(flight, outgoing, body, _api(send, client, http_request))
            if stay and stay.wants_object:
                stay.create()
            if stay and (shortened := stay.shortened()):
                with stay.unless_gone():
                    return _tapped(send(client, *amend(shortened), stream), flight, stay)
            return _tapped(send(client, *amend(body), stream), flight, stay)

        return flight.send(outgoing, transmit)

    @wraps(asend)
    async def arequest(
        client: Any, http_request: Any, http_options: Any = None, stream: bool = False
    ) -> Any:
        flight = FLIGHT.get()
        if flight is None or not (outgoing := read(flight, _outgoing, send, client, http_request)):
            return await asend(client, http_request, http_options, stream)
        amend = partial(_amended, flight, http_request, http_options)

        async def transmit(body: Json | None) -> Any:
            stay = visit(flight, outgoing, body, _api(send, client, http_request))
            if stay and stay.wants_object:
                await asyncio.to_thread(stay.create)
            if stay and (shortened := stay.shortened()):
                with stay.unless_gone():
                    return _tapped(await asend(client, *amend(shortened), stream), flight, stay)
            return _tapped(await asend(client, *amend(body), stream), flight, stay)

        return await flight.asend(outgoing, transmit)

    client_class._request, client_class._async_request = request, arequest


def _outgoing(flight: Flight, send: Any, client: Any, http_request: Any) -> Request | None:
    if not (found := GENERATE.match(http_request.url)):
        return None
    return Request(
        api="generate-content",
        url=found[1],
        model=found[2],
        account=account_of(flight.model),
        body=http_request.data,
        stream=found[3] != "generateContent",
        resender=partial(_resender, _api(send, client, http_request), found[1]),
    )


def _amended(flight: Flight, http_request: Any, options: Any, body: Json | None) -> tuple[Any, Any]:
    amended = replace(
        http_request,
        data=http_request.data if body is None else body,
        timeout=timeout_of(flight) or http_request.timeout,
    )
    retries = flight.intent.max_retries
    # The other options are already part of the request.
    return amended, options if retries is None else {"retry_options": {"attempts": retries + 1}}


def _api(send: Any, client: Any, http_request: Any) -> Api:
    like = replace(http_request, data={}, timeout=PING_TIMEOUT_S)

    def call(method: str, url: str, body: Json) -> Any:
        request = replace(like, method=method, url=url, data=body, headers=dict(like.headers))
        return msgspec.json.decode(send(client, request, ONCE, False).response_stream[0] or "{}")

    return call


def _resender(api: Api, url: str, model: Any) -> Resend:
    return partial(api, "post", f"{url}:generateContent")


def _tapped(response: Any, flight: Flight, stay: Visit | None) -> Any:
    def see(event: Any) -> None:
        flight.feed(event)
        if stay and flight.attempt and flight.attempt.reply.finished:
            stay.conclude(flight.attempt.reply.usage())

    if isinstance(response.response_stream, list):
        for event in response.segments():
            see(event)
    else:
        response.segments = partial(_segments, response.segments, see)
        response.async_segments = partial(_async_segments, response.async_segments, see)
    return response


def _segments(events: Callable[[], Iterator[Any]], see: Callable[[Any], None]) -> Iterator[Any]:
    for event in events():
        see(event)
        yield event


async def _async_segments(events: Any, see: Callable[[Any], None]) -> AsyncIterator[Any]:
    async with aclosing(events()) as stream:
        async for event in stream:
            see(event)
            yield event
