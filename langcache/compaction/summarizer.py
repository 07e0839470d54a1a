"""Summaries for others' middleware, which hands over messages but not the call they were in."""

from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.messages import BaseMessage
from msgspec.structs import replace

from langcache.compaction.errors import overflowed
from langcache.compaction.history import footprint, split
from langcache.compaction.record import digest
from langcache.compaction.stage import is_conversation
from langcache.compaction.summary import SummaryClient
from langcache.engine.stages import ModelCall, Next, Response
from langcache.planning.context import Origin, Quote
from langcache.state.texts import Texts
from langcache.warn_once import WarnOnce

REASON = "other middleware asked for it"


class RecentCall(NamedTuple):
    """A conversation's latest call."""

    call: ModelCall
    inherited: int
    """How many messages of history it came with. Other conversations may open with those too."""


class RecentCalls(NamedTuple):
    """The stage that remembers each conversation's latest call, for a summary to extend."""

    texts: Texts
    notices: WarnOnce

    async def send(self, call: ModelCall, next: Next) -> Response:
        """Remember the call, and pass it on unchanged."""
        if (
            is_conversation(call)
            and call.context.mode != "off"
            and not call.context.origin.held_out
        ):
            kept, (system, history) = replace(call, messages=[*call.messages]), split(call.messages)
            size = footprint(call.messages)
            for key in _keys(call.context.origin, history):
                last: RecentCall | None = self.texts.get(key)
                inherited = len(history)
                if last and _continues(system, history, last.call):
                    inherited = last.inherited
                self.texts.put(key, RecentCall(kept, inherited), size)
        return await next.send(call)

    async def quote(self, call: ModelCall, next: Next) -> Quote | None:
        return await next.quote(call)

    async def summarize(self, call: ModelCall, next: Next, instruction: str) -> str:
        """Summarize the call's messages, from a transcript if no recent call held them."""
        if sent := self._find(call.context.origin, call.messages):
            sent = replace(sent, context=replace(sent.context, mode=call.context.mode))
            try:
                client = SummaryClient(next, self.notices, sent, instruction, REASON, [])
                return (await client.write(split(sent.messages)[1])).text
            except Exception as error:
                if not overflowed(error):
                    raise
        client = SummaryClient(next, self.notices, call, instruction, REASON, [], call.model)
        return (await client.write(call.messages)).text

    def _find(self, origin: Origin, messages: Sequence[BaseMessage]) -> ModelCall | None:
        """The latest call that held these very messages, extended by any that it lacks."""
        given = [_identity(message) for message in messages]
        recent: list[RecentCall | None] = [*map(self.texts.get, _keys(origin, messages))]
        for sent, inherited in filter(None, recent):
            history = split(sent.messages)[1]
            held = {_identity(message): index for index, message in enumerate(history)}
            known = [index for index, identity in enumerate(given) if identity in held]
            # Equal words are not enough: the rest of that call might be another user's.
            if not known or not any(messages[index].id for index in known):
                continue
            if not origin.thread and held[given[known[-1]]] < inherited:
                continue
            lacking = messages[known[-1] + 1 :]
            at_its_end = held[given[known[-1]]] == len(history) - 1
            # Trimming may have left only a part of the first message.
            if len(known) >= known[-1] + (known[0] == 0) and (at_its_end or not lacking):
                return replace(sent, messages=[*sent.messages, *lacking], streams=False)
        return None


def _continues(system: list[BaseMessage], history: list[BaseMessage], last: ModelCall) -> bool:
    old_system, old = split(last.messages)
    same_end = [*map(_identity, history[: len(old)][-1:])] == [*map(_identity, old[-1:])]
    return same_end and digest(system) == digest(old_system)


def _identity(message: BaseMessage) -> tuple[str | None, str]:
    return message.id, digest([message])


def _keys(origin: Origin, history: Sequence[BaseMessage]) -> list[object]:
    scope = "sent", origin.tenant, origin.thread
    keys: list[object] = [(*scope, _identity(message)) for message in history[:1]]
    return [*keys, (*scope, origin.task)] if origin.thread else keys
