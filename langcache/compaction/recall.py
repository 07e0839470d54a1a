"""Summaries for others' middleware, which hands over messages but not the request they were in."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langcache.compaction.history import footprint
from langcache.compaction.record import digest
from langcache.compaction.summary import Steps, Writer, overflowed
from langcache.engine.requests import Origin
from langcache.state.texts import Texts

REASON = "other middleware asked for it"


class Sent(NamedTuple):
    model: BaseChatModel
    system: list[BaseMessage]
    history: list[BaseMessage]
    arguments: Mapping[str, Any]
    metadata: Mapping[str, Any]


def remember(texts: Texts, origin: Origin, sent: Sent) -> None:
    size = footprint(sent.system) + footprint(sent.history)
    for key in _keys(origin, sent.history):
        texts.put(key, sent, size)


def recall(texts: Texts, origin: Origin, messages: Sequence[BaseMessage]) -> Sent | None:
    """The latest request that held these very messages, extended by any that it lacks."""
    given = [_identity(message) for message in messages]
    for sent in filter(None, map(texts.get, _keys(origin, messages))):
        held = {_identity(message): index for index, message in enumerate(sent.history)}
        known = [index for index, identity in enumerate(given) if identity in held]
        # Equal words are not enough: the rest of that request might be another user's.
        if not known or not any(messages[index].id for index in known):
            continue
        lacking = messages[known[-1] + 1 :]
        at_its_end = held[given[known[-1]]] == len(sent.history) - 1
        # Trimming may have left only a part of the first message.
        if len(known) >= known[-1] + (known[0] == 0) and (at_its_end or not lacking):
            found: Sent = sent._replace(history=[*sent.history, *lacking])
            return found
    return None


def summarize(
    sent: Sent | None, messages: Sequence[BaseMessage], model: BaseChatModel, instruction: str
) -> Steps[str]:
    if sent:
        try:
            own = Writer(sent.model, instruction, REASON, sent.system, sent.arguments)
            return (yield from own.write(sent.history))
        except Exception as error:
            if not overflowed(error):
                raise
    return (yield from Writer(model, instruction, REASON).write(messages))


def _identity(message: BaseMessage) -> tuple[str | None, str]:
    return message.id, digest([message])


def _keys(origin: Origin, history: Sequence[BaseMessage]) -> list[object]:
    scope = "sent", origin.tenant, origin.thread
    keys: list[object] = [(*scope, _identity(message)) for message in history[:1]]
    return [*keys, (*scope, origin.task)] if origin.thread else keys
