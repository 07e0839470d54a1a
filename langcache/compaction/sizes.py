"""How large a prompt and its messages are, and where it can be cut."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from langchain_core.messages import BaseMessage

from langcache.compaction.view import CLEARED, QUESTIONS, RESULTS, is_clearable
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.message_tokens import estimate, total
from langcache.records.replies import REPLIES

SCALE_PRIOR = 500
"""Tokens. What a provider adds to a short prompt says nothing of how it counts text."""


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
        return found[::-1]

    def cut(self, keep: float) -> int:
        """Find the latest boundary that leaves `keep` tokens after it, or else 0."""
        latest = bisect_right(self._before, self._before[-1] - keep / self.scale) - 1
        return max((index for index in self.boundaries() if index <= latest), default=0)

    def clearable(self, end: int) -> int:
        """Estimate the tokens that clearing the tool results before `end` would save."""
        results = [m for m in self._kept[:end] if m.type in RESULTS and is_clearable(m)]
        return round((total(results) - len(results) * len(CLEARED) / CHARS_PER_TOKEN) * self.scale)

    def earlier_prompts(self) -> list[int]:
        """Estimate the prompt that each of the kept replies answered."""
        replies = (index for index, message in enumerate(self._kept) if message.type in REPLIES)
        return [self.head + self.lead + self.between(0, index) for index in replies]


def is_result(message: BaseMessage) -> bool:
    """Whether a message answers a tool call, in any provider's form."""
    if message.type in RESULTS or message.type == "function":
        return True
    blocks = () if isinstance(message.content, str) else message.content
    return any(isinstance(b, dict) and b.get("type") == "tool_result" for b in blocks)
