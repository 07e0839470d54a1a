"""How large a prompt and its messages are, and where it can be cut."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.compaction.text import text_of
from langcache.compaction.view import QUESTIONS, RESULTS, is_clearable
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.message_tokens import estimate, total
from langcache.records.replies import REPLIES

SCALE_PRIOR = 500
"""Tokens. What a provider adds to a short prompt says nothing of how it counts text."""
SHORTEST_RESULT = 1000
"""Characters. A result that cannot fit keeps at least so many."""
SERVER_CALLS = frozenset({"server_tool_use", "mcp_tool_use", "server_tool_call"})


def scale_of(tokens: float, estimated: float) -> float:
    """Work out how many of the provider's tokens an estimated one stands for."""
    return (tokens + SCALE_PRIOR) / (estimated + SCALE_PRIOR)


class Sizes:
    """The sizes of a view, in the provider's tokens. Positions are those of its kept messages."""

    def __init__(
        self,
        head: float,
        lead: Sequence[BaseMessage],
        kept: Sequence[BaseMessage],
        scale: float,
        counted: tuple[int, int] | None,
    ) -> None:
        """`counted` is the position of a reply, and the size of the prompt that it answered."""
        self._kept = kept
        opening, history = total(lead), total(kept)
        self.estimate = head + opening + history
        self.tokens = round(self.estimate * scale)
        if counted:
            position, tokens = counted
            added = total(kept[position:])
            scale = scale_of(tokens, self.estimate - added)
            self.tokens = round(tokens + added * scale)
        self.scale, self.lead = scale, round(opening * scale)
        self.head = max(0, self.tokens - self.lead - round(history * scale))

    @cached_property
    def _before(self) -> list[float]:
        return list(accumulate(map(estimate, self._kept), initial=0.0))

    def between(self, start: int, end: int) -> int:
        """Estimate the tokens of the kept messages from `start` up to `end`."""
        return round((self._before[end] - self._before[start]) * self.scale)

    def boundaries(self) -> list[int]:
        """List where the messages can be parted without separating a call from its result."""
        kept, found, owed = self._kept, [], False
        for index in range(len(kept) - 1, 0, -1):
            message = kept[index]
            if message.type in REPLIES:
                if kept[index - 1].type not in REPLIES:  # a paused turn comes in several
                    found.append(index)
                    owed = False
            elif is_result(message):
                owed = True
            elif message.type in QUESTIONS and not owed:
                found.append(index)
        inside = inside_server_calls(kept)
        return [index for index in reversed(found) if index not in inside]

    def cut(self, keep: float) -> int:
        """Find the latest boundary that leaves `keep` tokens after it, or else 0."""
        latest = bisect_right(self._before, self._before[-1] - keep / self.scale) - 1
        return max((index for index in self.boundaries() if index <= latest), default=0)

    def clearable(self, end: int, placeholder: str) -> int:
        """Estimate the tokens that clearing the tool results before `end` would save."""
        results = [
            m for m in self._kept[:end] if m.type in RESULTS and is_clearable(m, placeholder)
        ]
        left = len(results) * len(placeholder) / CHARS_PER_TOKEN
        return round((total(results) - left) * self.scale)

    def shortening(self, room: float) -> tuple[int, int] | None:
        """Choose how many characters of each tool result stay, so that all fit `room` tokens.

        Also gives the position after the last that is longer. `None` if there is no such result.
        """
        lengths = {at: len(text_of(m)) for at, m in enumerate(self._kept) if m.type in RESULTS}
        tokens = {at: self.between(at, at + 1) for at in lengths}
        longest = limit = max(lengths.values(), default=0)
        while limit > SHORTEST_RESULT:
            limit = max(SHORTEST_RESULT, limit // 2)
            if sum(tokens[at] * limit / max(limit, lengths[at]) for at in lengths) <= room:
                break
        if longest < 2 * SHORTEST_RESULT:
            return None
        return limit, max(at for at in lengths if lengths[at] > limit) + 1

    def earlier_prompts(self) -> list[int]:
        """Estimate the prompt that each of the kept replies answered."""
        replies = (index for index, message in enumerate(self._kept) if message.type in REPLIES)
        return [self.head + self.lead + self.between(0, index) for index in replies]


def inside_server_calls(messages: Sequence[BaseMessage]) -> set[int]:
    """Find the positions that lie between a server tool's call and its result in a later reply.

    A call that the latest reply makes or continues is open up to the end, inclusive.
    """
    inside: set[int] = set()
    opened: dict[object, int] = {}
    latest = -1
    for index, message in enumerate(messages):
        if message.type not in REPLIES:
            continue
        latest = index
        for block in () if isinstance(message.content, str) else message.content:
            if not isinstance(block, dict):
                continue
            if block.get("type") in SERVER_CALLS:
                opened[block.get("id")] = index
            elif (call := block.get("tool_use_id") or block.get("tool_call_id")) in opened:
                inside.update(range(opened.pop(call) + 1, index + 1))
            elif (call := _caller(block)) in opened:
                inside.update(range(opened[call] + 1, index + 1))
                opened[call] = index
    if latest in opened.values():
        inside.update(range(latest + 1, len(messages) + 1))
    return inside


def _caller(block: dict[str, Any]) -> object:
    """The id of the server's call, such as a run of code, that has called a client's tool."""
    caller = block.get("caller") or (block.get("extras") or {}).get("caller")
    return caller.get("tool_id") if isinstance(caller, dict) else ""


def ends_in_open_call(messages: Sequence[BaseMessage]) -> bool:
    """Whether a server tool's call awaits its result, so that no text may follow these messages."""
    return len(messages) in inside_server_calls(messages)


def is_result(message: BaseMessage) -> bool:
    """Whether a message answers a tool call, in any provider's form."""
    if message.type in RESULTS or message.type == "function":
        return True
    blocks = () if isinstance(message.content, str) else message.content
    return any(isinstance(b, dict) and b.get("type") == "tool_result" for b in blocks)
