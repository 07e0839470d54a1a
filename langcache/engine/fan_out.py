"""When calls share a cold prefix, one writes it and the others wait until they can read it.

A stream shows that moment by its first event. A call that is not streamed shows nothing, so it
sends a warming request first if it has siblings. Failing that, the others wait for an estimate.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from langcache import forking
from langcache.engine.io import IO, on_event_loop
from langcache.planning import waiting
from langcache.planning.evaluation import entries_left
from langcache.planning.planner import Plan
from langcache.planning.prompt import Place, Prompt
from langcache.planning.records import ENTRIES
from langcache.planning.tables import PRIVATE
from langcache.planning.usage import Usage
from langcache.planning.waiting import ALONE, TIMINGS, WORTH_WAITING, RouteTiming
from langcache.state.store import Store
from langcache.warn_once import WarnOnce

GRACE_S = 0.05
"""How long a writer gives siblings to join: a batch's threads start some milliseconds apart."""
POLL_S = 0.05
"""How often to ask a shared store whether another worker has written."""

Warm = Callable[[], Usage | None]
"""Sends a warming request and books it. It blocks."""


class Writer:
    """A request that is writing cold prefixes, as the calls that wait for it see it."""

    def __init__(self, site: bytes, until: float, warming_usd: float) -> None:
        self.site, self.unpaid_usd = site, warming_usd
        self.until = until
        """Nobody waits beyond this, so a writer that dies holds up no later call."""
        self.joined: Future[None] = Future()
        """Enough calls wait to pay for a warming request."""
        self.sent: Future[float | None] = Future()
        """With the estimate that set `until`, if one did."""
        self.readable: Future[bool] = Future()

    def end(self, written: bool) -> None:
        """Let the calls go that wait for it."""
        _settle(self.readable, written)
        _settle(self.sent, None)


class FanOut:
    """The cold prefixes that this process is writing."""

    def __init__(self, max_wait: float, store: Store, notices: WarnOnce) -> None:
        self.max_wait, self.store, self.notices = max_wait, store, notices
        self.after_fork()
        forking.watch(self)
        _fan_outs.add(self)

    def after_fork(self) -> None:
        """Forget the parent's requests."""
        self.writers: WeakValueDictionary[bytes, Writer] = WeakValueDictionary()
        self.open_runs: WeakValueDictionary[object, Any] = WeakValueDictionary()


_fan_outs: WeakSet[FanOut] = WeakSet()


def release_all() -> None:
    """Let every waiting call go. After a fault of ours, any writer may never end."""
    for fan_out in list(_fan_outs):
        for writer in list(fan_out.writers.values()):
            for future in writer.readable, writer.sent:
                with suppress(InvalidStateError):
                    future.set_result(False)


class Participant:
    """One request's part in a fan-out: the prefixes that it writes, and the one that it awaits."""

    def __init__(
        self, fan_out: FanOut, route: bytes, io: IO, *, waits: bool, streams: bool
    ) -> None:
        self._fan_out, self._io, self._store = fan_out, io, fan_out.store
        self._route, self._streams, began = PRIVATE + route, streams, io.clock.now()
        self.patience = fan_out.max_wait if waits and self._timing().paused_until <= began else 0.0
        self._deadline, self._sent_at = began + self.patience, began
        self.lease: bytes | None = None
        self.leads = True
        self.awaits: Place | None = None
        self._writer: Writer | None = None
        self._guessed_s: float | None = None
        self.waited = self._timed_out = self._warming = False

    def nominate(self, prompt: Prompt) -> None:
        """Choose the prefix that other workers may be writing too."""
        if self.patience and prompt.head_end and not prompt.turn:
            head = prompt.prefixes[prompt.head_end]
            is_cold = head.tokens >= WORTH_WAITING and not self._is_warm(head.key)
            self.lease = head.key if is_cold else None

    async def join(self, plan: Plan, output_tokens: int, warmer: Callable[[], Warm | None]) -> bool:
        """Wait for any other request that writes a prefix of this one. True if one has."""
        if not (self.patience and (savings := waiting.savings(plan))):
            return False
        origin, cost = plan.lookup.context.origin, waiting.warming_cost(plan, output_tokens)
        site = PRIVATE + f"{origin.path} {origin.source}".encode()
        own = self._writer = Writer(site, self._deadline, cost)
        written, rules = await self._wait_for_writer(own, plan, savings), plan.lookup.route.rules
        if written is None and self._may_warm(plan, site) and (warm := warmer()):
            written = await self._warm_for_siblings(own, plan, warm)
        self._sent_at, guess = self._io.clock.now(), None
        if not (self._warming or self._streams or rules.readable_when_finished):
            guess = self._timing().estimate
        own.until = self._sent_at + min(self.patience, guess or self.patience)
        _settle(own.sent, guess)
        return bool(written)

    def begins(self, plan: Plan) -> None:
        """Note that the first event of a stream has come, so that its entries can be read."""
        if self._writer and not (self._warming or plan.lookup.route.rules.readable_when_finished):
            self._publish(plan, self._sent_at, None)
            self.leave(written=True)

    def judge(self, plan: Plan, read: int | None) -> None:
        """Learn from the answer how long to wait on this route, if at all."""
        now = self._io.clock.now()
        if self._writer and not self.awaits:
            self._learn(lambda timing: timing.answered(now - self._sent_at))
        if self.awaits is None or read is None:
            return
        if read - plan.lookup.warm_tokens < WORTH_WAITING / 2:
            guessed, late = self._guessed_s, self._timed_out
            self._learn(lambda timing: timing.missed(now, guessed_s=guessed, timed_out=late))
        else:
            self._learn(lambda timing: timing._replace(misses=0))

    def leave(self, written: bool) -> None:
        """Let the calls go that wait for this one."""
        writer, lease, self._writer, self.lease = self._writer, self.lease, None, None
        if writer:
            writer.end(written)
        if lease and self.leads:
            self._store.release(lease)

    async def _wait_for_writer(
        self, own: Writer, plan: Plan, savings: dict[Place, float]
    ) -> bool | None:
        """Whether another request has written a prefix. `None` if this one is the first to."""
        writers = self._fan_out.writers
        for place, saving in savings.items():
            key = plan.lookup.prompt.prefixes[place].key
            if (other := writers.get(key)) and not other.readable.done():
                return await self._follow(other, place, saving)
            if key == self.lease and not self.leads:
                relay = writers[key] = Writer(own.site, self._deadline, 0)
                return await self._poll(relay, place)
            writers[key] = own
        return None

    def _may_warm(self, plan: Plan, site: bytes) -> bool:
        rules = plan.lookup.route.rules
        shows_start = self._streams and not rules.readable_when_finished
        # Where no hit is promised, a warming request may be paid for and then read by nobody.
        if shows_start or rules.best_effort or plan.lookup.context.kind != "call":
            return False
        return self._may_have_siblings(site)

    async def _follow(self, writer: Writer, place: Place, saving: float) -> bool:
        if writer.until <= self._io.clock.now():
            return False
        self._store.commit([ALONE.put(writer.site, False)])
        self.awaits, writer.unpaid_usd = place, writer.unpaid_usd - saving
        if writer.unpaid_usd < 0:
            _settle(writer.joined, None)
        if await self._wait(writer.sent, writer.until):
            if await self._wait(writer.readable, writer.until):
                self.awaits = place if writer.readable.result() else None
                return writer.readable.result()
            self._guessed_s = writer.sent.result()
        self._timed_out = (self._guessed_s or self.patience) >= self.patience
        return not self._timed_out

    def _may_have_siblings(self, site: bytes) -> bool:
        if (alone := self._store.get(ALONE, site)) or (self._io.blocking and on_event_loop()):
            return False
        in_worker = self._io.blocking and threading.current_thread() != threading.main_thread()
        return in_worker or alone is False or len(self._fan_out.open_runs) > 1

    async def _warm_for_siblings(self, own: Writer, plan: Plan, warm: Warm) -> bool:
        if not await self._wait(own.joined, self._io.clock.now() + GRACE_S):
            self._store.commit([ALONE.put(own.site, True)])
            return False

        def write() -> None:
            try:
                self._write(plan, warm)
            except Exception as error:
                release_all()
                self._fan_out.notices.fault("warming a prefix", error)

        # In a thread, so that this call's wait is bounded too, and cancelling it harms no other.
        threading.Thread(target=write, name="langcache", daemon=True).start()
        self.awaits, self._warming = max(plan.markers), True
        self._timed_out = not await self._wait(own.readable, self._deadline)
        return not self._timed_out and own.readable.result()

    def _write(self, plan: Plan, warm: Warm) -> None:
        sent_at = self._io.clock.now()
        if usage := warm():
            self._publish(plan, sent_at, usage)
        self.leave(written=usage is not None)

    async def _poll(self, relay: Writer, place: Place) -> bool:
        """Wait for another worker, which is taken to call as this one does."""
        io, store, lease, until = self._io, self._store, self.lease or b"", self._deadline
        self.awaits, self.waited = place, True
        if not self._streams:
            self._guessed_s = self._timing().estimate
            until = min(until, io.clock.now() + self._guessed_s)
        try:
            while not (io.blocking and on_event_loop()):
                keys = [(ENTRIES, lease)]
                self.leads = await io.call(store.load, store.aload, keys, lease, self.patience)
                if self.leads or self._is_warm(lease) or io.clock.now() + POLL_S > until:
                    break
                await io.sleep(POLL_S)
            self._timed_out = io.clock.now() + POLL_S > self._deadline
            return self._is_warm(lease)
        finally:
            relay.end(self._is_warm(lease))

    async def _wait(self, future: Future[Any], until: float) -> bool:
        seconds, self.waited = min(until, self._deadline) - self._io.clock.now(), True
        return future.done() or (seconds > 0 and await self._io.wait(future, seconds))

    def _publish(self, plan: Plan, sent_at: float, usage: Usage | None) -> None:
        entries, seconds = entries_left(plan, sent_at, usage), self._io.clock.now() - sent_at
        self._store.commit([ENTRIES.put(e.key, e.entry, e.entry.lifetime) for e in entries])
        self._learn(lambda timing: timing.timed(seconds))

    def _timing(self) -> RouteTiming:
        return self._store.get(TIMINGS, self._route) or RouteTiming()

    def _learn(self, change: Callable[[RouteTiming], RouteTiming]) -> None:
        self._store.commit([TIMINGS.change(self._route, lambda old: change(old or RouteTiming()))])

    def _is_warm(self, key: bytes) -> bool:
        entry = self._store.get(ENTRIES, key)
        return entry is not None and entry.expires > self._io.clock.now()


def _settle(future: Future[Any], result: object) -> None:
    with suppress(InvalidStateError):  # another thread was first
        future.set_result(result)
