"""When calls share a cold prefix, one writes it and the others wait to read it."""

import asyncio
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from langcache.clock import schedule
from langcache.engine.routes import Route
from langcache.engine.survey import Survey
from langcache.ledger.records import Call
from langcache.planning.prompt import Place
from langcache.state.store import Wanted

if TYPE_CHECKING:
    from langcache.engine.engine import Engine

WORTH_WAITING = 2048
"""Tokens. For fewer, the saving is not worth a user's time."""
SLOW_S = 600
POLL_S = 0.05
"""How often to ask a shared store whether another worker has written."""

Writing = Future[bool]
"""Settles when the entry can be read, or with false if it never will be."""


class Turn:
    """One request's part in that: the prefixes that it writes, and the one that it waits for."""

    def __init__(self, engine: "Engine", route: Route, began: float) -> None:
        self._engine, self._route, self._began = engine, route, began
        waits = engine.optimizes and route.slow_until <= began
        self.patience = engine.settings.fan_out_wait if waits else 0.0
        self.lease: bytes | None = None
        """The longest cold prefix that other workers may be writing too."""
        self.leads = True
        self.awaits: Place | None = None
        self.writing: Writing | None = None
        self._writes: list[bytes] = []
        self._other: Writing | None = None

    def nominate(self, survey: Survey) -> None:
        place = max((p for p, name in survey.layers.items() if "opening" not in name), default=None)
        if self.patience and place and _worth_it(survey, place):
            self.lease = survey.key(place)

    def join(self, survey: Survey, marks: list[Place]) -> None:
        """Take the store's lock first."""
        writers = self._engine.writers
        for place in reversed(marks):
            if not self.patience or not _worth_it(survey, place):
                break
            key = survey.key(place)
            if key in writers:
                self.awaits, self._other = place, writers[key]
                break
            self._writes.append(key)
            if key == self.lease and not self.leads:
                self.awaits = place
                break
        if self._writes:
            self.writing = Writing()
            writers |= dict.fromkeys(self._writes, self.writing)

    def wait(self) -> bool:
        """Whether the awaited entry can now be read."""
        engine = self._engine
        if on_event_loop():
            return False
        if self._other:
            with suppress(TimeoutError):
                return self._outcome(self._other).result(self.patience)
            return False
        while self._polls(engine.store.pull(self._wanted(), self.lease, self.patience)):
            engine.clock.sleep(POLL_S)
        return self._written_elsewhere()

    async def await_(self) -> bool:
        engine = self._engine
        if self._other:
            with suppress(TimeoutError):
                outcome = asyncio.wrap_future(self._outcome(self._other))
                return await asyncio.wait_for(outcome, self.patience)
            return False
        while self._polls(await engine.store.apull(self._wanted(), self.lease, self.patience)):
            await engine.clock.asleep(POLL_S)
        return self._written_elsewhere()

    def judge(self, survey: Survey, call: Call) -> None:
        """Stop waiting on a route that takes longer to write than we may wait."""
        read = call.read_tokens
        missed = self.awaits and read is not None and read < survey.tokens_at(self.awaits) / 2
        if missed and call.waited_s >= self.patience - POLL_S:
            self._route.slow_until = call.at + SLOW_S

    def end(self, written: bool) -> None:
        """Let the calls go that wait for this one."""
        store, writing = self._engine.store, self.writing
        if writing:
            self.writing = None
            with store.lock:
                for key in self._writes:
                    self._engine.writers.pop(key, None)
            writing.set_result(written)
        if self.lease and self.leads:
            store.release(self.lease)
        self.lease = None

    def _outcome(self, other: Writing) -> Writing:
        """That of the other call, or false at the deadline on our clock."""
        outcome = Writing()

        def settle(written: bool) -> None:
            with suppress(InvalidStateError):
                outcome.set_result(written)

        timer = schedule(self._engine.clock, self._began + self.patience, lambda: settle(False))
        outcome.add_done_callback(lambda _: timer.cancel())
        other.add_done_callback(lambda _: settle(other.result()))
        return outcome

    def _wanted(self) -> Wanted:
        return {(self._engine.memory.prefixes, self.lease or b""): None}

    def _polls(self, leads: bool) -> bool:
        self.leads = leads
        in_time = self._engine.clock.now() + POLL_S <= self._began + self.patience
        return in_time and not leads and not self._written_elsewhere()

    def _written_elsewhere(self) -> bool:
        prefix = self._engine.memory.prefixes.get(self.lease or b"")
        return prefix is not None and prefix.expires > self._engine.clock.now()


def _worth_it(survey: Survey, place: Place) -> bool:
    return survey.tokens_at(place) - survey.warm_tokens >= WORTH_WAITING


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
