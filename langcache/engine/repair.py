"""Follows one request through its refusals: what to try next, what to say and what to remember."""

from typing import NamedTuple

from msgspec.structs import replace

from langcache.diagnosis.misses import Cause, Miss
from langcache.engine.preparation import Preparer
from langcache.planning.context import Allowed, CallContext
from langcache.planning.planner import Plan
from langcache.planning.records import ROUTES, RouteState
from langcache.planning.remedies import (
    DROP_OPTION,
    REFUSALS_TO_STOP,
    Changes,
    Refusal,
    first_attempt,
    learned,
    next_remedy,
    route_state,
)
from langcache.planning.rules import DAY
from langcache.planning.tables import PRIVATE, Table
from langcache.providers.base import Json
from langcache.providers.reasoning import Reasoning

EDITED = "left out thinking whose prompt had changed"
DAMAGED = "left out reasoning that was damaged, or was another provider's"
_BOUND = "Claude binds thinking to the tools, system prompt and messages before it"


class Omission(NamedTuple):
    """The reasoning that one conversation goes without, where its provider cannot drop it.

    If the conversation is refused again, it is losing reasoning all along, or other workers leave
    out other parts. So it then goes without that of all finished turns, and at last without any.
    """

    messages: int = 0
    refused_calls: int = 0
    cause: str = DAMAGED

    def first(self, reasoning: Reasoning) -> int:
        """Count the messages to send without it, before any refusal."""
        if self.refused_calls > 2:
            return reasoning.messages
        finished = reasoning.finished if self.refused_calls > 1 else 0
        return min(reasoning.messages, max(self.messages, finished))

    def more(self, reasoning: Reasoning, refusal: Refusal, left_out: int) -> int | None:
        """Count those to send without it after this refusal. `None` if there are no more."""
        step = 0
        if self.refused_calls:
            step = reasoning.finished
        elif refusal.message is not None and not (refusal.edited or left_out):
            step = reasoning.up_to(refusal.message)
        return next((count for count in (step, reasoning.messages) if count > left_out), None)


OMISSIONS = Table("omission", Omission, capacity=50_000, lifetime=DAY)


class Repair:
    """The remedies of one request. `allowed` says what its next attempt may change."""

    def __init__(self, preparer: Preparer, body: Json, context: CallContext) -> None:
        self._preparer, self._engine, self._route = preparer, preparer.engine, preparer.route.key
        self._context, self._body, self.done = context, body, context.repaired
        self._reasoning: Reasoning | None = None
        self._omission = Omission()
        self.edit: Miss | None = None
        """The application's own change, where that made the provider refuse its thinking."""
        self._is_on = self._engine.settings.repair and context.mode == "optimize"
        self._state = route_state(self._route, self._engine.store)
        self.allowed = self._first = Allowed()
        self._expects_check = False

    def begin(self, now: float) -> None:
        """Do what is known to be needed before any refusal."""
        state, context = self._state, self._context
        if self._is_on or context.in_fallback:
            self._body, change = self._preparer.dialect.conform(self._body, context)
            self.done += (change,) if change else ()
        for change in () if context.in_fallback else self.done:
            self._warn(change, "%s would have refused a request, so langcache %s.", change)
        repairs = max(state.checks_thinking_until, state.omits_until) > now and self._repairs()
        allowed = first_attempt(state, now)
        self._expects_check = repairs and state.checks_thinking_until > now
        if repairs and state.omits_until > now:
            reasoning = self._read_reasoning()
            allowed = allowed._replace(left_out=self._omission.first(reasoning))
        self.allowed = self._first = allowed._replace(
            markers=allowed.markers or context.kind == "prewarm"
        )

    @property
    def body(self) -> Json:
        """The request as the application wrote it, but for the repairs so far."""
        left_out = self.allowed.left_out
        return self._read_reasoning().without(left_out) if left_out else self._body

    def with_drop_option(self, body: Json, plan: Plan | None) -> Json | None:
        """Add the provider's drop option, after a refusal or where one is to be expected.

        It is never sent sooner, since it would turn the check on for an account that has none.
        """
        is_likely = self._expects_check and (plan is None or plan.lookup.may_hold_stale_thinking)
        if not (self.allowed.drop_option or is_likely) or DROP_OPTION in self.allowed.without:
            return None
        return self._preparer.dialect.with_drop_option(body)

    def describe(self, dropped: int) -> tuple[str | None, int]:
        """Say what was repaired, and count the thinking left out, with what Claude `dropped`."""
        done = self.done + (EDITED,) * bool(dropped)
        if left_out := self.allowed.left_out:
            done += (self._omission.cause,)
            dropped += self._read_reasoning().blocks(left_out)
        return "; ".join(dict.fromkeys(done)) or None, dropped

    def try_again(self, refusal: Refusal, sent: Changes) -> bool:
        """Choose the remedy for a refusal. False if the caller is to get the error."""
        if refusal.reasoning and self._repairs():
            reasoning, left_out = self._read_reasoning(), self.allowed.left_out
            option = self._preparer.dialect.with_drop_option(self._body)
            sent = sent._replace(
                takes_drop_option=option is not None and DROP_OPTION not in self.allowed.without,
                reasoning_to_leave_out=self._omission.more(reasoning, refusal, left_out),
            )
            self._omission = self._omission._replace(cause=EDITED if refusal.edited else DAMAGED)
        remedy = next_remedy(refusal, sent, self.allowed)
        self.allowed = remedy or self.allowed
        return remedy is not None

    def answered(self, now: float) -> None:
        """Remember what the provider would not take, and say so once."""
        first, last, store = self._first, self.allowed, self._engine.store
        if first == last and not (self._state.unexplained_refusals and first.markers):
            return
        store.commit([learned(self._route, first, last, now)])
        if last.left_out > first.left_out:
            self._remember_omission(now)
        if last.left_out > first.left_out or last.drop_option > first.drop_option:
            self._warn_of_reasoning()
        if first.markers and not last.markers:
            if self._state.unexplained_refusals + 1 >= REFUSALS_TO_STOP:
                self._warn("all", "%s refuses langcache's changes, so it makes none for an hour.")
        elif names := " and ".join(sorted(last.without - first.without)):
            self._warn(names, "%s refused %s. langcache leaves that out for an hour.", names)

    def explanation(self) -> str:
        """Explain to the caller why its thinking was refused."""
        note = f"{_BOUND}, and the application has changed one of them."
        if not self._is_on:
            note += ' With repair=True, mode "optimize" leaves that thinking out and goes on.'
        return f"{note} The change: {self.edit}" if self.edit else note

    def _repairs(self) -> bool:
        return self._is_on or self._engine.must_repair(self._preparer.messages)

    def _read_reasoning(self) -> Reasoning:
        if self._reasoning is None:
            self._reasoning = Reasoning(self._body)
            known = self._engine.store.get(OMISSIONS, PRIVATE + self._reasoning.name)
            self._omission = known or self._omission
        return self._reasoning

    def _remember_omission(self, now: float) -> None:
        def flag(old: RouteState | None) -> RouteState:
            return replace(old or RouteState(), omits_until=now + DAY)

        _, calls, cause = self._omission
        omission = Omission(self.allowed.left_out, calls + 1, cause)
        key = PRIVATE + self._read_reasoning().name
        self._engine.store.commit(
            [OMISSIONS.put(key, omission), ROUTES.change(PRIVATE + self._route, flag)]
        )

    def _warn_of_reasoning(self) -> None:
        cause, why = self._omission.cause, "Store each reply exactly as it came."
        if cause == EDITED:
            why = f"{_BOUND}, and {self._who_edited()}."
            why += f" The change: {self.edit}" if self.edit else ""
        self._warn(cause, "%s refused stored reasoning, so langcache %s. %s", cause, why)

    def _who_edited(self) -> str:
        ours = (None, Cause.SYSTEM_CHANGED, Cause.TOOLS_CHANGED)
        cause = self.edit.cause if self.edit else None
        if cause in ours and self._engine.must_repair(self._preparer.messages):
            return "those have changed, or langcache had sent them in another arrangement"
        return "the application has changed one of them"

    def _warn(self, key: str, message: str, *details: str) -> None:
        dialect = self._preparer.dialect
        who = f"{dialect.model} at {dialect.endpoint.host}"
        self._engine.notices.warn((self._route, key), message, who, *details)
