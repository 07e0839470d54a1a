"""Carries a call from the callback, which cannot change it, to the model method, which can."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import var_child_runnable_config

from langcache.engine.flight import Flight
from langcache.engine.requests import Intent, Origin

if TYPE_CHECKING:
    from langcache.hooks.handler import Handler

T = TypeVar("T")

_TICKETS: ContextVar[tuple["Ticket", ...]] = ContextVar("langcache_tickets", default=())
INTENT: ContextVar[Intent | None] = ContextVar("langcache_intent", default=None)
"""For the next model call in this context."""


class Ticket:
    """Good for one call. It is closed, never reset: a run can end in another context."""

    def __init__(
        self,
        handler: "Handler",
        messages: Sequence[BaseMessage],
        metadata: Mapping[str, Any],
        run_id: object = None,
        intent: Intent | None = None,
    ) -> None:
        self.handler, self.metadata, self.run_id = handler, metadata, run_id
        self.model_class = ""
        self.at = handler.engine.clock.now()
        self.origin = origin_of(metadata)
        self.intent = (
            intent
            or INTENT.get()
            or Intent(kind="summary" if metadata.get("lc_source") == "summarization" else "call")
        )
        self.open = True
        self.flight: Flight | None = None
        self.taken_over = False
        """Another handler, or a model that this one delegates to, accounts for the call."""
        self._length = len(messages)
        # LangChain copies some messages for tracing, but only shallowly.
        self._last = messages[-1].additional_kwargs if messages else None

    @property
    def is_conversation(self) -> bool:
        """Unlike a call that middleware makes on the side, to select tools or to summarize."""
        return self.intent.kind != "summary" and "lc_source" not in self.metadata

    def arm(self) -> None:
        _TICKETS.set((*[ticket for ticket in _TICKETS.get() if ticket.run_id], self))

    @property
    def accounted_for(self) -> bool:
        return self.flight.attempt is not None if self.flight else self.taken_over

    def close(self) -> bool:
        """End the run. Returns whether the call has been accounted for."""
        self.taken_over = self.accounted_for
        self.flight, self.open, self.run_id = None, False, None
        return self.taken_over

    def covers(self, messages: Sequence[BaseMessage]) -> bool:
        last = messages[-1].additional_kwargs if messages else None
        return self.open and len(messages) == self._length and last is self._last


def peek(messages: Sequence[BaseMessage]) -> Ticket | None:
    """The ticket for these very messages. Of several handlers on one run, one takes the call."""
    tickets = [ticket for ticket in _TICKETS.get() if ticket.covers(messages)]
    if len(tickets) < 2:
        return tickets[0] if tickets else None
    run = [ticket for ticket in reversed(tickets) if ticket.run_id == tickets[-1].run_id]
    return max(run, key=lambda ticket: ticket.handler.precedence)


def claim(messages: Sequence[BaseMessage]) -> Ticket | None:
    """Use up the ticket that `peek` finds, and the others on its run."""
    if chosen := peek(messages):
        for ticket in _TICKETS.get():
            if ticket.covers(messages):
                ticket.taken_over, ticket.open = True, ticket.run_id != chosen.run_id
    return chosen


def inherited(messages: Sequence[BaseMessage]) -> Ticket | None:
    """A call that passes callbacks of its own drops those of the run around it, and so ours."""
    config = var_child_runnable_config.get() or {}
    handlers = getattr(config.get("callbacks"), "inheritable_handlers", ())
    ours = [each for each in handlers if hasattr(each, "precedence") and not each.ignore_chat_model]
    handler = max(ours, key=lambda each: each.precedence, default=None)
    return handler and Ticket(handler, messages, config.get("metadata") or {})


@contextmanager
def issued(
    handler: "Handler", messages: Sequence[BaseMessage], metadata: Mapping[str, Any], intent: Intent
) -> Iterator[Ticket]:
    """A ticket for a direct call of a model's `_generate` or `_stream`, which starts no run."""
    ticket = Ticket(handler, messages, metadata, object(), intent)
    ticket.arm()
    try:
        yield ticket
    finally:
        ticket.close()


def ticket_of(run_id: UUID, handler: "Handler") -> Ticket | None:
    return next((t for t in _TICKETS.get() if t.run_id == run_id and t.handler is handler), None)


def origin_of(metadata: Mapping[str, Any]) -> Origin:
    thread, node = metadata.get("thread_id"), metadata.get("langgraph_node")
    if thread is None and (config := var_child_runnable_config.get()):
        thread = config.get("configurable", {}).get("thread_id")  # only graphs copy it to metadata
    task = metadata.get("langgraph_checkpoint_ns", "").rpartition("|")[0]
    names = _without_ids(task), node, metadata.get("lc_source"), metadata.get("langcache_site")
    return Origin(
        thread=None if thread is None else str(thread),
        node=node,
        task=task,
        place="|".join([str(name) for name in names if name]),
        tenant=str(metadata.get("langcache_tenant", "")),
    )


@lru_cache(maxsize=256)
def _without_ids(namespace: str) -> str:
    return re.sub(r":[^|]*|\|\d+(?=\||$)", "", namespace)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
