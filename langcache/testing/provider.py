"""The fake provider: takes HTTP requests, keeps the caches and the bill, and answers."""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from langchain_core.language_models import BaseChatModel

from langcache.clock import Clock
from langcache.testing import clients, server
from langcache.testing.billing import Bill
from langcache.testing.clock import VirtualClock
from langcache.testing.endpoint import Backend, Endpoint, Turn
from langcache.testing.exchange import ApiError, Delivery, Exchange
from langcache.testing.faults import Fault, Outage
from langcache.testing.prompt import Prompt, fingerprint
from langcache.testing.replies import Reply, complete
from langcache.testing.routes import PROVIDERS, route
from langcache.testing.rules.gemini import CachedContent
from langcache.testing.rules.store import Assumptions, Moment
from langcache.testing.transport import Transport
from langcache.testing.wire.chat import Chat

JSON = {"content-type": "application/json"}
FEW_TOKENS, TOKEN_S = 32, 0.01


class FakeProvider:
    """Simulates providers' APIs, caches and bills for real SDK clients, with no network.

    Args:
        clock: A new `VirtualClock` by default.
        latency: Seconds until a response begins.
        generation_time: Seconds from a response's beginning to its end.
        context_window: Replaces every model's window, or those of the models that it names.
        keep_bodies: If false, exchanges lose `raw`, `body` and `headers` once they are answered.
        cached_token_details: Whether a self-hosted server reports its cached tokens.
        miss_rate: The share of hits lost by seeded chance, on Gemini and on GPT before 5.6.
        assume: Other readings of the rules that no vendor states.
    """

    def __init__(
        self,
        clock: Clock | None = None,
        latency: float = 0.0,
        *,
        generation_time: float = 0.0,
        context_window: int | Mapping[str, int] | None = None,
        keep_bodies: bool = True,
        cached_token_details: bool = True,
        miss_rate: float = 0.0,
        assume: Assumptions | None = None,
    ) -> None:
        self.clock: Any = clock or VirtualClock()
        self.latency = latency
        self.generation_time = generation_time
        self.context_window = context_window
        self.keep_bodies = keep_bodies
        self.requests: list[Exchange] = []
        self.respond: Callable[[Exchange], Reply | str | None] | None = None
        self.transport = Transport(self.handle, self.clock)
        self._backend = Backend(assume or Assumptions(), cached_token_details, miss_rate)
        self._endpoints: dict[type[Endpoint], Endpoint] = {}
        self._script: deque[Reply | str] = deque()
        self._outages: list[Outage] = []
        self._serials = itertools.count()
        self._served: set[str] = set()
        self._lock = threading.RLock()

    @property
    def cost_usd(self) -> float:
        """What everything has cost so far."""
        return math.fsum(request.cost_usd for request in self.requests) + self.storage_cost_usd

    @property
    def input_cost_usd(self) -> float:
        """What input and storage have cost so far."""
        return math.fsum(each.input_cost_usd for each in self.requests) + self.storage_cost_usd

    @property
    def input_units(self) -> float:
        """The cost of all input, in tokens of plain input."""
        return math.fsum(request.input_units for request in self.requests) + self._storage().units

    @property
    def storage_cost_usd(self) -> float:
        """What Gemini's cached contents have cost to keep so far. The other totals include it."""
        return self._storage().input_usd

    @property
    def cached_contents(self) -> list[CachedContent]:
        """Gemini's cached contents that have neither expired nor been deleted."""
        with self._lock:
            contents = self._backend.cached_contents.values()
            return [content for content in contents if self.clock.now() < content.expires]

    @property
    def refusals(self) -> list[Exchange]:
        """The requests that broke a rule. Faults that a test asked for are not among them."""
        return [request for request in self.requests if request.refused]

    def chat_model(self, model: str, *, via: str | None = None, **kwargs: Any) -> BaseChatModel:
        """The real LangChain class for "provider:model", with a dummy key, talking to this fake.

        `via` is the URL of a `serve()`, in any process: requests then cross that socket, and the
        model keeps its vendor's base URL. A `base_url` that this fake serves crosses it too.
        """
        base_url = f"{kwargs.get('base_url')}/"
        via = via or next((url for url in self._served if base_url.startswith(f"{url}/")), None)
        return clients.chat_model(model, Transport(self.handle, self.clock, via), kwargs)

    @contextlib.contextmanager
    def serve(self) -> Iterator[str]:
        """Answer on a loopback port as well. Yields its URL, such as "http://127.0.0.1:50123"."""
        with server.serve(self.handle, self.clock) as url:
            self._served.add(url)
            try:
                yield url
            finally:
                self._served.remove(url)

    def script(self, *replies: Reply | str) -> None:
        """Queue replies. They come before `respond`, and a request for no output takes none."""
        for reply in replies:
            if not isinstance(reply, Reply | str):
                raise TypeError(f"A reply is a str or a Reply, not {type(reply).__name__}.")
        self._script.extend(replies)

    def fail(
        self,
        fault: Fault,
        *,
        times: int | None = None,
        seconds: float | None = None,
        provider: str | None = None,
        model: str | None = None,
    ) -> None:
        """Fail matching requests: `times` of them, for `seconds`, or else until `recover()`."""
        if provider not in (None, *PROVIDERS):
            raise ValueError(f"provider is one of {', '.join(PROVIDERS)}, not {provider!r}.")
        until = math.inf if seconds is None else self.clock.now() + seconds
        with self._lock:
            count = math.inf if times is None else times
            self._outages.append(Outage(fault, count, until, provider, model))

    def recover(self) -> None:
        """End every fault."""
        with self._lock:
            self._outages.clear()

    def evict(self) -> None:
        """Lose every cache entry, as a provider may at any time."""
        with self._lock:
            self._backend.store.clear()

    def handle(self, method: str, url: str, headers: Mapping[str, str], raw: bytes) -> Delivery:
        """Take one HTTP request. The caller does the waiting that the result asks for."""
        request = Exchange("unknown", method, url, self.clock.now(), dict(headers), raw)
        self.requests.append(request)
        endpoint: Endpoint = Chat(self._backend)
        try:
            with _malformed_is_refused():
                request.body = msgspec.json.decode(raw or b"{}", type=dict)
                endpoint = self._endpoint(request)
            return self._answer(endpoint, request)
        except ApiError as error:
            request.refused = error.status != 403  # a cached content may expire at any time
            return self._error(endpoint, request, error)
        finally:
            if not self.keep_bodies:
                request.raw, request.body, request.headers = b"", {}, {}
                request.thinking = request.thinking[-1:]

    def _storage(self) -> Bill:
        with self._lock:
            contents = self._backend.cached_contents.values()
            return sum((content.storage(self.clock.now()) for content in contents), Bill())

    def _endpoint(self, request: Exchange) -> Endpoint:
        kind = route(request.url, str(request.body.get("model", "")))
        if kind is None:
            raise ApiError(f"The fake provider has no API at {request.url}", 404)
        with self._lock:
            endpoint = self._endpoints.setdefault(kind, kind(self._backend))
        request.provider, request.model = endpoint.provider, endpoint.model(request)
        return endpoint

    def _answer(self, endpoint: Endpoint, request: Exchange) -> Delivery:
        fault = self._fault(request)
        if fault and fault.cut_after is None:
            return self._failure(endpoint, request, fault)
        with self._lock, _malformed_is_refused():
            if (managed := endpoint.manage(request)) is not None:
                return Delivery(200, JSON, [msgspec.json.encode(managed)])
            prompt = endpoint.read(request)
            if prompt.tokens > (window := self._window(endpoint, prompt.model)):
                raise endpoint.overflow(prompt.tokens, window)
        turn = self._take_turn(endpoint, request, prompt)
        headers = {**JSON, "request-id": f"req_{turn.id}", **endpoint.headers(turn)}
        generation_time = self._generation_time(prompt)
        if prompt.stream:
            headers["content-type"] = endpoint.stream_type
            events = list(endpoint.events(turn))
            delivery = Delivery(200, headers, events, self.latency, generation_time)
        else:
            body = msgspec.json.encode(endpoint.response(turn))
            delivery = Delivery(200, headers, [body], self.latency + generation_time)
        if fault:
            request.error = "The response was cut short."
            _cut(delivery, fault, endpoint.error_event() if prompt.stream else None)
        return delivery

    def _generation_time(self, prompt: Prompt) -> float:
        """A reply that is limited to a few tokens cannot take as long as a whole one."""
        if prompt.max_tokens is not None and prompt.max_tokens <= FEW_TOKENS:
            return min(self.generation_time, prompt.max_tokens * TOKEN_S)
        return self.generation_time

    def _take_turn(self, endpoint: Endpoint, request: Exchange, prompt: Prompt) -> Turn:
        begun = request.at + self.latency
        moment = Moment(request.at, begun, begun + self._generation_time(prompt))
        with self._lock:
            usage = endpoint.use_cache(request, prompt, moment)
            serial = fingerprint(next(self._serials))[:22]
            reply = self._script.popleft() if self._script and prompt.max_tokens != 0 else None
        request.input_tokens, request.read_tokens = usage.input, usage.read
        request.write_tokens, request.long_write_tokens = usage.write, usage.long_write
        request.tools = prompt.tools
        request.thinking = [b.text for b in prompt.blocks if b.kind in ("thinking", "reasoning")]
        if reply is None and self.respond and prompt.max_tokens != 0:
            reply = self.respond(request)
        reply = complete(reply, prompt, endpoint.call_prefix + serial)
        turn = Turn(endpoint.id_prefix + serial, request, moment, prompt, usage, reply)
        with self._lock:
            turn.bill = bill = endpoint.bill(turn)
            endpoint.conclude(turn)
        request.output_tokens, request.input_units = reply.tokens, bill.units
        request.input_cost_usd, request.cost_usd = bill.input_usd, bill.input_usd + bill.output_usd
        return turn

    def _window(self, endpoint: Endpoint, model: str) -> int:
        window = self.context_window
        given = window.get(model) if isinstance(window, Mapping) else window
        return given or endpoint.window(model)

    def _fault(self, request: Exchange) -> Fault | None:
        with self._lock:
            self._outages = [o for o in self._outages if o.times > 0 and request.at < o.until]
            for outage in self._outages:
                if outage.strikes(request):
                    outage.times -= 1
                    return outage.fault
        return None

    def _failure(self, endpoint: Endpoint, request: Exchange, fault: Fault) -> Delivery:
        if error := fault.error():
            delivery = self._error(endpoint, request, error)
            if fault.retry_after is not None:
                delivery.headers["retry-after"] = f"{fault.retry_after:g}"
            return delivery
        request.status = 0
        if fault.connection:
            request.error = "The connection failed."
            return Delivery(failure="connect")
        request.error = "The request stalled."
        return Delivery(wait=fault.stall_seconds, failure="stall")

    def _error(self, endpoint: Endpoint, request: Exchange, error: ApiError) -> Delivery:
        request.status = error.status = endpoint.status(error)
        request.error = error.message
        body = msgspec.json.encode(endpoint.error(error))
        return Delivery(request.status, {**JSON, **endpoint.headers(error)}, [body])


def _cut(delivery: Delivery, fault: Fault, error_event: bytes | None) -> None:
    if error_event is None:
        delivery.chunks = [body[: len(body) // 2] for body in delivery.chunks]
        delivery.failure = "drop"
        return
    delivery.chunks = delivery.chunks[: fault.cut_after]
    if fault.ending == "error":
        delivery.chunks.append(error_event)
    elif fault.ending == "drop":
        delivery.failure = "drop"
    elif fault.ending == "stall":
        delivery.failure, delivery.pause = "stall", fault.stall_seconds


@contextlib.contextmanager
def _malformed_is_refused() -> Iterator[None]:
    """A body of the wrong shape is the caller's error, as it is at a real API."""
    try:
        yield
    except KeyError as error:
        raise ApiError(f"{error.args[0]}: Field required") from error
    except (msgspec.DecodeError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise ApiError(f"The request body is not valid: {error}") from error
