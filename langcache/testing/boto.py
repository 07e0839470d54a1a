"""Sends a botocore client's requests through the fake provider's transport."""

from collections.abc import Iterator
from typing import Any

import httpx2
import urllib3
from botocore import exceptions  # type: ignore[import-untyped,unused-ignore]
from botocore.awsrequest import AWSResponse  # type: ignore[import-untyped,unused-ignore]

from langcache.testing.transport import Transport


def connect(client: Any, transport: Transport) -> None:
    """Answer a client's requests from a `before-send` handler, so that it opens no socket."""

    def send(request: Any, **_: Any) -> Any:
        seconds = request.context.get("read_timeout") or client.meta.config.read_timeout
        timeout = {"timeout": {"read": seconds}}
        sent = httpx2.Request(
            request.method,
            request.url,
            headers=dict(request.headers),
            content=request.body,
            extensions=timeout,
        )
        try:
            response = transport.handle_request(sent)
            if not request.stream_output:
                response.read()
        except httpx2.ConnectError as error:
            raise exceptions.EndpointConnectionError(endpoint_url=request.url) from error
        except httpx2.TimeoutException as error:
            raise exceptions.ReadTimeoutError(endpoint_url=request.url) from error
        except httpx2.TransportError as error:
            raise exceptions.ConnectionClosedError(endpoint_url=request.url) from error
        body = _Body(response, request.url)
        return AWSResponse(request.url, response.status_code, dict(response.headers), body)

    client.meta.events.register_last("before-send", send)


class _Body:
    """As much of urllib3's response as botocore uses, with urllib3's errors."""

    def __init__(self, response: httpx2.Response, url: str) -> None:
        self._chunks, self._url, self._unread = response.iter_bytes(), url, b""
        self.close = response.close

    def stream(self) -> Iterator[bytes]:
        try:
            yield from self._chunks
        except httpx2.TimeoutException as error:
            pool = urllib3.connectionpool.ConnectionPool(httpx2.URL(self._url).host)
            raise urllib3.exceptions.ReadTimeoutError(pool, self._url, "Read timed out.") from error
        except httpx2.TransportError as error:
            raise urllib3.exceptions.ProtocolError("Response ended prematurely") from error

    def read(self, amt: int | None = None) -> bytes:
        data = self._unread + b"".join(self.stream())
        data, self._unread = (data, b"") if amt is None else (data[:amt], data[amt:])
        return data
