"""Mistral, whose rules for a history are in https://github.com/mistralai/mistral-common"""

import re
from typing import ClassVar

from langcache.planning.context import CallContext
from langcache.providers.base import Json
from langcache.providers.call_ids import CallIds
from langcache.providers.chat import Chat

_ID = re.compile(r"[a-zA-Z0-9]{9}")


class Mistral(Chat):
    """Mistral's own API, which is strict about tool call ids and the order of roles."""

    name: ClassVar[str] = "mistral"
    provider = "mistral"
    hosts = re.compile(r"^(api|codestral)\.mistral\.ai$")

    def conform(self, body: Json, context: CallContext) -> tuple[Json, str | None]:
        changes = []
        for repair, change in (
            (_with_short_ids, "gave its tool calls ids of nine letters and digits"),
            (_with_system_as_user, "sent a later system message as user text"),
        ):
            if (messages := repair(body["messages"])) != body["messages"]:
                body = body | {"messages": messages}
                changes.append(change)
        return body, " and ".join(changes) or None


def _with_short_ids(messages: list[Json]) -> list[Json]:
    ids, sent = CallIds(_ID, "", 9), []
    for message in messages:
        if calls := message.get("tool_calls"):
            renamed = zip(calls, ids.rename(call.get("id") for call in calls), strict=True)
            message = message | {"tool_calls": [call | {"id": new} for call, new in renamed]}
        elif "tool_call_id" in message:
            message = message | {"tool_call_id": ids.of_result(message["tool_call_id"])}
        sent.append(message)
    return sent


def _with_system_as_user(messages: list[Json]) -> list[Json]:
    """A system message may not follow a reply or a tool's result, nor come last."""
    sent, before = [], None
    for number, message in enumerate(messages, 1):
        if message["role"] != "system":
            before = message["role"]
        elif before in ("assistant", "tool") or number == len(messages):
            message = message | {"role": "user"}
        sent.append(message)
    return sent
