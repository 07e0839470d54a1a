"""Turns system messages that a model's class cannot keep in mid-conversation into user text."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from langchain_core.messages import BaseMessage, HumanMessage

from langcache.records.replies import REPLIES

_type = attrgetter("type")


def misplaced_runs(messages: Sequence[BaseMessage], *, takes_some: bool) -> list[list[int]]:
    """Find each run of system messages, after the opening one, that cannot stay where it is.

    A Claude that `takes_some` takes them after the user's turn, and last or before a reply.
    """
    types = list(map(_type, messages))
    opening = next((n for n, kind in enumerate(types) if kind != "system"), len(types))
    if "system" not in types[opening:]:
        return []
    sent = [n for n in range(opening, len(types)) if not _is_empty_reply(messages[n])]
    runs = [list(run) for _, run in groupby(sent, lambda n: types[n] == "system")]
    misplaced = []
    for before, run, after in zip([[], *runs], runs, [*runs[1:], []], strict=False):
        if types[run[0]] == "system":
            follows = before and _ends_input(messages[before[-1]])
            if not (takes_some and follows and (not after or types[after[0]] in REPLIES)):
                misplaced.append(run)
    return misplaced


def as_user_text(messages: Sequence[BaseMessage], runs: list[list[int]]) -> list[BaseMessage]:
    """Send these system messages as the user's, after any tool results that they interrupt."""
    chosen = {index for run in runs for index in run}
    sent: list[BaseMessage] = []
    held: list[BaseMessage] = []
    for index, message in enumerate(messages):
        if index in chosen:
            content = message.content
            if isinstance(content, list):  # a change of tools is for a system message only
                content = [
                    b for b in content if isinstance(b, str) or b.get("type") in ("text", None)
                ]
            held += [HumanMessage(content)] if message.text.strip() else []
        elif message.type == "tool":
            sent.append(message)
        else:
            sent += [*held, message]
            held = []
    return sent + held


def _is_empty_reply(message: BaseMessage) -> bool:
    """LangChain leaves one out."""
    return message.type in REPLIES and not (message.content or getattr(message, "tool_calls", None))


def _ends_input(message: BaseMessage) -> bool:
    """Whether it is the user's, or ends with the result of a tool, which may be a server's."""
    if message.type not in REPLIES:
        return True
    last = message.content[-1] if message.content else ""
    return isinstance(last, dict) and str(last.get("type")).endswith("_tool_result")
