"""The fake provider on a loopback socket."""

import contextlib
import select
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from langcache.clock import Clock
from langcache.testing.exchange import Delivery
from langcache.testing.transport import Handler

POLL = 0.02


class _Server(ThreadingHTTPServer):
    """The fake provider's HTTP server, on loopback."""

    request_queue_size = 1024

    def __init__(self, handle: Handler, clock: Clock) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.answer, self.clock = handle, clock
        self.closed = False


class _Connection(BaseHTTPRequestHandler):
    """One client's connection to that server."""

    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a client may hang up at any time
            super().handle()

    def do_POST(self) -> None:
        if self.server.closed:
            self.close_connection = True
            return
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        url = f"http://{headers.get('host')}{self.path}"
        delivery = self.server.answer(self.command, url, headers, raw)
        if delivery.status:
            self._send(delivery)
        if delivery.failure == "stall":
            self._stall(delivery.pause or delivery.wait)
        if delivery.failure:
            self.close_connection = True

    do_GET = do_PATCH = do_DELETE = do_POST

    def _send(self, delivery: Delivery) -> None:
        self._wait(delivery.wait)
        self.send_response(delivery.status)
        for name, value in {**delivery.headers, "transfer-encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for pause, chunk in delivery.paced():
            if chunk:
                self._wait(pause)
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if not delivery.failure:
            self.wfile.write(b"0\r\n\r\n")

    def _wait(self, seconds: float) -> None:
        if seconds:
            self.server.clock.sleep(seconds)

    def _stall(self, seconds: float) -> None:
        """Say nothing until the client hangs up. Its timeout runs in real time, so this does."""
        end = time.monotonic() + seconds
        while not self.server.closed and time.monotonic() < end:
            if select.select([self.connection], [], [], POLL)[0]:
                return

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are listed by the fake provider instead."""


@contextlib.contextmanager
def serve(handle: Handler, clock: Clock) -> Iterator[str]:
    """Serve on a free loopback port for the length of a `with` block. Yields the URL."""
    with _Server(handle, clock) as server:
        thread = threading.Thread(target=server.serve_forever, args=(POLL,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.closed = True
            server.shutdown()
            thread.join()
