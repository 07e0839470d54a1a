"""How large a prompt and its messages are, and where it can be cut."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, compress, filterfalse, pairwise, repeat
from operator import itemgetter, not_
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.compaction.view import CLEARED, QUESTIONS, RESULTS, clearable
from langcache.planning.hashing import encode
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.base import MEDIA_TOKENS
from langcache.providers.reply_formats import THINKING
from langcache.records.replies import REPLIES

MEDIA = frozenset({"image", "image_url", "file", "document", "audio", "input_audio", "video"})
CALLS = frozenset({"tool_use", "tool_call", "function_call"})
STEPS_RECALLED = 8
"""The latest calls whose growth predicts the next one's."""
FEW = 6
"""Messages, which are quicker to size one by one."""
SCALE_PRIOR = 500
"""Tokens. What a provider adds to a short prompt says nothing of how it counts text."""

_content, _name, _args = itemgetter("content"), itemgetter("name"), itemgetter("args")


def estimate(message: BaseMessage) -> float:
    fields = vars(message)
    size = _length(text) if isinstance(text := fields["content"], str) else _blocks_length(fields)
    for call in fields.get("tool_calls") or ():
        size += len(call["name"]) + len(encode(call["args"]))
    return size / CHARS_PER_TOKEN


def total(messages: Sequence[BaseMessage]) -> float:
    """The sum of their estimates, with no Python step for a message of plain text."""
    if len(messages) <= FEW:
        return sum(map(estimate, messages))
    fields = list(map(vars, messages))
    contents = list(map(_content, fields))
    is_text = list(map(isinstance, contents, repeat(str)))
    texts = list(compress(contents, is_text))
    size = sum(map(len, texts))
    size += sum(_length(text) - len(text) for text in filterfalse(str.isascii, texts))
    if len(texts) < len(contents):
        size += sum(map(_blocks_length, compress(fields, map(not_, is_text))))
    calls: list[Any] = list(filter(None, map(dict.get, fields, repeat("tool_calls"))))
    if calls := list(chain.from_iterable(calls)):
        punctuation = len(calls) + 1
        size += sum(map(len, map(_name, calls))) + len(encode([*map(_args, calls)])) - punctuation
    return size / CHARS_PER_TOKEN


def scale_of(tokens: float, estimated: float) -> float:
    return (tokens + SCALE_PRIOR) / (estimated + SCALE_PRIOR)


def _length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _blocks_length(fields: dict[str, Any]) -> int:
    return sum(map(_block_length, fields["content"], repeat(bool(fields.get("tool_calls")))))


def _block_length(block: Any, has_calls: bool) -> int:
    if isinstance(block, str):
        return _length(block)
    kind = block.get("type")
    if isinstance(text := block.get("text"), str):
        return _length(text)
    if has_calls and kind in CALLS:
        return 0
    if kind in THINKING:
        return len(str(block.get("thinking") or block.get("reasoning") or ""))
    if kind in MEDIA and (block.get("source") or {}).get("type") != "text":
        return MEDIA_TOKENS * CHARS_PER_TOKEN
    return len(encode(block))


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
        return round((self._before[end] - self._before[start]) * self.scale)

    def boundaries(self) -> list[int]:
        """Where the messages can be parted without separating a tool call from its result."""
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
        """The latest boundary that leaves `keep` tokens after it, or else 0."""
        latest = bisect_right(self._before, self._before[-1] - keep / self.scale) - 1
        return max((index for index in self.boundaries() if index <= latest), default=0)

    def clearable(self, end: int) -> int:
        results = [m for m in self._kept[:end] if m.type in RESULTS and clearable(m)]
        return round((total(results) - len(results) * len(CLEARED) / CHARS_PER_TOKEN) * self.scale)

    def steps(self) -> list[int]:
        replies = [index for index, message in enumerate(self._kept) if message.type in REPLIES]
        bounds = [*replies[-STEPS_RECALLED:], len(self._kept)]
        return [self.between(start, end) for start, end in pairwise(bounds)]


def is_result(message: BaseMessage) -> bool:
    if message.type in RESULTS or message.type == "function":
        return True
    blocks = () if isinstance(message.content, str) else message.content
    return any(isinstance(b, dict) and b.get("type") == "tool_result" for b in blocks)
