"""Creates, extends and deletes the prefixes that Gemini stores for a fee.

Each lives on a short TTL that is extended while it is in use, so a crash leaves little behind.
"""

from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from langcache import forking
from langcache.clock import schedule
from langcache.engine.engine import Engine
from langcache.engine.sender import Sender
from langcache.gemini_objects import policy, requests
from langcache.ledger.booking import charge, new_call
from langcache.ledger.ledger import Sink
from langcache.ledger.records import Call
from langcache.planning.context import CallContext, CallKind
from langcache.planning.rules import HOUR
from langcache.planning.tables import PRIVATE, Table
from langcache.planning.usage import Usage
from langcache.providers.base import Json
from langcache.providers.failures import status_of
from langcache.providers.prices import storage_rate

MARGIN_S = 30
"""Time for a request that is under way to reach an object."""
MAX_OBJECTS = 100
"""Bounds the storage bill of a process that meets many prefixes, or that crashes."""
REFUSALS = Table("refused object", bool, capacity=1024, lifetime=HOUR)


@dataclass(kw_only=True, eq=False)
class StoredObject:
    """An object that this process pays for."""

    content: requests.CachedContent
    tokens: int
    owner: object
    """The chat model, which closes its client when it is collected."""
    observers: tuple[Sink, ...]
    record: Call
    """What its entries in the ledger have in common."""
    rate: float
    booked_until: float
    expires: float
    wanted_until: float
    """0 once it is to be used no more."""
    forgone: float = 0.0


class CacheObjects:
    """One engine's objects. Each change of them is one atomic step, so there is no lock."""

    def __init__(self, engine: Engine) -> None:
        self._clock, self._ledger, self._notices = engine.clock, engine.ledger, engine.notices
        self.closed = False
        self.after_fork()
        forking.watch(self)
        engine.on_close.append(self.close)

    def after_fork(self) -> None:
        self.held: dict[bytes, StoredObject] = {}
        self.creating: dict[bytes, object] = {}

    def review(self, key: bytes, stored: StoredObject, when: float) -> None:
        """At that time, extend the object if it is still wanted, and otherwise delete it."""
        schedule(self._clock, when, partial(self._review, key, stored))

    def release(self, key: bytes, stored: StoredObject, *, exists: bool = True) -> None:
        """Stop using an object, delete it if it `exists`, and book the rest of its fee."""
        if self.held.get(key) is not stored or not self.held.pop(key, None):
            return
        until, name = self._clock.now(), stored.content.name
        try:
            if exists:
                stored.content.delete()
        except Exception as error:
            if not requests.is_gone(error):
                until = stored.expires
                message = "Could not delete the Gemini cache object %s. It expires within an hour."
                self._notices.warn(name, message, name)
        self._book(stored, until)

    def close(self) -> None:
        """Delete every object, and allow no more."""
        self.closed = True
        for key, stored in self.held.copy().items():
            self.release(key, stored)

    def _review(self, key: bytes, stored: StoredObject) -> None:
        now = self._clock.now()
        ttl = round(stored.wanted_until - now)
        if self.held.get(key) is not stored or ttl <= 2 * MARGIN_S:
            return self.release(key, stored)
        try:
            stored.content.extend(ttl)
        except Exception:
            return self.release(key, stored)
        stored.expires = now + ttl
        self.review(key, stored, stored.expires - MARGIN_S)
        return self._book(stored, now)

    def _book(self, stored: StoredObject, until: float) -> None:
        if (seconds := min(until, stored.expires) - stored.booked_until) > 0:
            stored.booked_until += seconds
            record = charge(stored.record, stored.tokens * seconds * stored.rate)
            reason = f"held {stored.tokens:,} tokens for {seconds:.0f} s"
            self._ledger.add(replace(record, at=self._clock.now(), reason=reason), stored.observers)


class ObjectUse:
    """One request's use of the objects. Only `create` does I/O."""

    def __init__(self, objects: CacheObjects, sender: Sender, body: Json) -> None:
        self._objects, self._sender, self._body = objects, sender, body
        self._engine, self._dialect, request = sender.engine, sender.dialect, sender.request
        self._now, self._rate = self._engine.clock.now(), storage_rate(request.model) or 0.0
        self._account = PRIVATE + self._engine.digest((request.url + request.account).encode())
        self._prefixes = requests.prefixes_of(
            body, [self._account.hex(), sender.context.origin.tenant]
        )
        self._keys, found = self._prefixes.keys, self._prefixes.longest_seen(self._engine.store)
        self._seen: int | None
        self._stored: StoredObject | None
        self._seen, self._demand = found or (None, policy.Demand(0, self._now))
        self._rates = self._engine.prices.rates(
            self._dialect.price_list, request.model, self._demand.tokens, self._now
        )
        held = ((n, objects.held.get(self._keys[n])) for n in self._prefixes.storable)
        usable = ((n, s) for n, s in held if s and s.wanted_until and s.expires > self._now)
        self._count, self._stored = next(usable, (0, None))
        self._learned = False

    def wants_object(self) -> bool:
        """Whether to store this request's prefix before it is sent."""
        if self._seen is None or self._rates is None or not self._rate:
            return False
        key, held = self._keys[self._seen], self._stored.tokens if self._stored else 0
        return (
            self._sender.context.kind == "call"
            and self._demand.tokens >= self._dialect.rules.min_tokens
            and key not in self._objects.held
            and len(self._objects.held) < MAX_OBJECTS
            and not any(self._engine.store.get(REFUSALS, k) for k in (self._account, *self._keys))
            and policy.worth_storing(self._demand, self._now, held, self._rates, self._rate)
        )

    def create(self, api: requests.Api) -> None:
        """Store the prefix, unless another call is doing so. A failure is booked, not raised."""
        assert self._seen is not None
        objects, engine, key = self._objects, self._engine, self._keys[self._seen]
        if objects.creating.setdefault(key, self) is not self:
            return
        try:
            if key not in objects.held:
                self._create(api, key, self._seen)
        except Exception as error:
            refused = key if requests.refuses_content(error) else self._account
            engine.store.commit([REFUSALS.put(refused, True)])
            self._book_failure("storage", error)
            message = "Could not create a cache object for %s (%s). The next try is in an hour."
            cause = status_of(error) or type(error).__name__
            engine.notices.warn((self._account, cause), message, self._dialect.model, cause)
        finally:
            del objects.creating[key]

    def shortened(self) -> Json | None:
        """Copy the request with an object in place of what that holds, if there is one."""
        if stored := self._stored:
            stored.wanted_until = max(stored.wanted_until, self._now + self._hold_time())
        return stored.content.in_place_of(self._body, self._count) if stored else None

    def lost(self, error: Exception) -> bool:
        """Whether the object has expired, so that the whole prompt must be sent."""
        if self._stored is None or not requests.is_gone(error):
            return False
        self._objects.release(self._keys[self._count], self._stored, exists=False)
        self._stored = None
        self._book_failure(self._sender.context.kind, error, "its cache object was gone")
        return True

    def learn(self, usage: Usage | None) -> None:
        """Record how well the prefix was served, and give up objects that now cost more."""
        if self._learned or usage is None or usage.several_passes:
            return
        self._learned, store, stored, now = True, self._engine.store, self._stored, self._now
        store.commit(policy.learn(self._prefixes, self._seen, store, usage, now, bool(stored)))
        if stored and self._seen is not None:
            stored.forgone = policy.forgone(stored.forgone, stored.tokens, self._demand, now)
            for key in self._keys if stored.forgone > stored.tokens else ():
                if each := self._objects.held.get(key):  # a shorter one would do worse
                    each.wanted_until = 0.0
                    self._objects.review(key, each, self._engine.clock.now() + MARGIN_S)

    def _create(self, api: requests.Api, key: bytes, count: int) -> None:
        engine, objects, ttl = self._engine, self._objects, round(self._hold_time())
        now, record = engine.clock.now(), self._record("storage")
        content = requests.create(api, self._sender.request.url, self._body, count, ttl)
        tokens = content.tokens or self._demand.tokens
        objects.held[key] = self._stored = StoredObject(
            content=content,
            tokens=tokens,
            owner=self._sender.model,
            record=record,
            observers=self._sender.context.origin.observers,
            rate=self._rate,
            booked_until=now,
            expires=now + ttl,
            wanted_until=now + ttl,
        )
        self._count = count
        objects.review(key, self._stored, now + ttl - MARGIN_S)
        call = replace(record, reason="stored a prefix that the implicit cache misses")
        engine.ledger.price(call, Usage(tokens, read=0, written=tokens), self._dialect.price_list)
        engine.ledger.add(call, self._stored.observers)
        engine.store.commit([policy.DEMANDS.put(key, self._demand._replace(tokens=tokens))])
        if objects.closed:
            objects.close()

    def _hold_time(self) -> float:
        assert self._rates
        return policy.hold_time(self._demand, self._now, self._rates, self._rate)

    def _record(self, kind: CallKind) -> Call:
        context = CallContext(origin=self._sender.context.origin, kind=kind)
        return new_call(context, self._dialect.provider, self._dialect.model, self._now)

    def _book_failure(self, kind: CallKind, error: Exception, reason: str | None = None) -> None:
        record = charge(self._record(kind), 0.0 if status_of(error) else None)
        record = replace(record, error=type(error).__name__, reason=reason)
        self._engine.ledger.add(record, self._sender.context.origin.observers)


_by_engine: WeakKeyDictionary[Engine, CacheObjects] = WeakKeyDictionary()


def use_of(sender: Sender, body: Json | None) -> ObjectUse | None:
    """Begin a request's use of objects, if they are allowed and its model has them.

    `body` is `None` for a request that is not ours to change.
    """
    engine, body = sender.engine, None if sender.context.origin.held_out else body
    if body and engine.settings.gemini_cache_objects and requests.has_objects(sender.request.model):
        objects = _by_engine.get(engine) or _by_engine.setdefault(engine, CacheObjects(engine))
        return None if objects.closed else ObjectUse(objects, sender, body)
    return None
