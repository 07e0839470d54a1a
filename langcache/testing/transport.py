"""Carries an HTTP client's requests to the fake provider."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx2

from langcache.clock import Clock
from langcache.testing.exchange import Delivery

Handler = Callable[[str, str, Mapping[str, str], bytes], Delivery]
DROPPED = "peer closed connection without sending complete message body"


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """A transport for sync and async clients: in memory, or over the loopback socket `via`.

    `http` is the client's library, since some SDKs use httpx and others httpx2.
    """

    def __init__(
        self, handle: Handler, clock: Clock, via: str | None = None, http: Any = httpx2
    ) -> None:
        if via and urlsplit(via).hostname != "127.0.0.1":
            raise ValueError(f"via takes the URL that FakeProvider.serve() yields, not {via!r}.")
        self._handle, self._clock, self._via, self._http = handle, clock, via, http
        if via:  # no pooling, since a pooled connection would belong to one event loop
            options = {"verify": False, "limits": http.Limits(max_keepalive_connections=0)}
            self._socket = http.HTTPTransport(**options)
            self._async_socket = http.AsyncHTTPTransport(**options)

    def for_library(self, http: Any) -> "Transport":
        return Transport(self._handle, self._clock, self._via, http)

    def handle_request(self, request: Any) -> Any:
        request.read()
        if self._via:
            return self._socket.handle_request(self._relayed(request))
        delivery = self._handle(request.method, str(request.url), request.headers, request.content)

        def wait(seconds: float) -> None:
            if seconds:
                self._clock.sleep(min(seconds, _timeout(request)))
                self._check_timeout(request, seconds)

        def body() -> Iterator[bytes]:
            for pause, chunk in delivery.paced():
                wait(pause)
                yield chunk
            self._check_ending(delivery)

        wait(delivery.wait)
        return self._response(delivery, body())

    async def handle_async_request(self, request: Any) -> Any:
        await request.aread()
        if self._via:
            return await self._async_socket.handle_async_request(self._relayed(request))
        delivery = self._handle(request.method, str(request.url), request.headers, request.content)

        async def wait(seconds: float) -> None:
            if seconds:
                await self._clock.asleep(min(seconds, _timeout(request)))
                self._check_timeout(request, seconds)

        async def body() -> AsyncIterator[bytes]:
            for pause, chunk in delivery.paced():
                await wait(pause)
                yield chunk
            self._check_ending(delivery)

        await wait(delivery.wait)
        return self._response(delivery, body())

    def _relayed(self, request: Any) -> Any:
        """The same request at the socket's address. Its Host header still names the vendor."""
        return self._http.Request(
            request.method,
            self._http.URL(self._via).copy_with(raw_path=request.url.raw_path),
            headers=request.headers,
            content=request.content,
            extensions=request.extensions,
        )

    def _response(self, delivery: Delivery, body: object) -> Any:
        if not delivery.status:
            self._check_ending(delivery)
        return self._http.Response(delivery.status, headers=delivery.headers, content=body)

    def _check_timeout(self, request: Any, waited: float) -> None:
        if waited > _timeout(request):
            raise self._http.ReadTimeout("The read operation timed out", request=request)

    def _check_ending(self, delivery: Delivery) -> None:
        if delivery.failure == "connect":
            raise self._http.ConnectError("Connection refused")
        if delivery.failure:
            raise self._http.RemoteProtocolError(DROPPED)


def _timeout(request: Any) -> float:
    return float(request.extensions.get("timeout", {}).get("read") or "inf")
