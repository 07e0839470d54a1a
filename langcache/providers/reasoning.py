"""The stored reasoning in a request's body, in every wire format, and how to leave it out."""

from collections.abc import Sequence

from xxhash import xxh3_128_digest

from langcache.planning.hashing import encode
from langcache.providers.base import Json, without
from langcache.providers.claude import is_budgeted

SKIP_SIGNATURE = "skip_thought_signature_validator"
"""Gemini takes this in place of a function call's signature."""
_HISTORIES = ("messages", "input", "contents")
_FIELDS = ("reasoning_details", "thinking_blocks")  # gateways' fields for Claude's thinking
_RESULTS = {"toolResult", "functionResponse"}


class Reasoning:
    """The messages of one request that hold reasoning.

    Claude lets it go only from the start of a history, so it is always left out from there.
    """

    def __init__(self, body: Json) -> None:
        self._body, self._key = body, next(filter(body.get, _HISTORIES), "")
        history = body.get(self._key)
        self._history: Sequence[Json] = history if isinstance(history, list) else []
        self._holders = [at for at, item in enumerate(self._history) if _count(item)]
        self.messages = len(self._holders)

    @property
    def name(self) -> bytes:
        """Identifies the conversation, since no other begins with the same signed reasoning."""
        return xxh3_128_digest(encode([self._history[at] for at in self._holders[:1]]))

    @property
    def finished(self) -> int:
        """How many of those messages come before the user's latest words."""
        turns = (at for at in reversed(range(len(self._history))) if _opens_turn(self._history[at]))
        return self.up_to(next(turns, 0))

    def up_to(self, message: int) -> int:
        """Count those messages up to this index in the history."""
        return sum(at <= message for at in self._holders)

    def blocks(self, count: int) -> int:
        """Count the blocks of reasoning in the first `count` of those messages."""
        return sum(_count(self._history[at]) for at in self._holders[:count])

    def without(self, count: int) -> Json:
        """Copy the body without the reasoning of the first `count` of those messages."""
        end = self._holders[count] if count < self.messages else len(self._history)
        kept = [*filter(None, map(_without, self._history[:end])), *self._history[end:]]
        body = self._body | {self._key: kept}
        return _without_budget(body) if count > self.finished else body


def _blocks(item: Json) -> list[Json]:
    blocks = item.get("content") or item.get("parts")
    return [each for each in blocks if isinstance(each, dict)] if isinstance(blocks, list) else []


def _is_thinking(block: Json) -> bool:
    kind = block.get("type")
    return kind in ("thinking", "redacted_thinking") or "reasoningContent" in block


def _is_signed(part: Json) -> bool:
    return part.get("thoughtSignature") not in (None, SKIP_SIGNATURE)


def _count(item: Json) -> int:
    if item.get("type") == "reasoning":
        return 1
    count = sum(_is_thinking(block) or _is_signed(block) for block in _blocks(item))
    return count + sum(len(item.get(name) or ()) for name in _FIELDS)


def _opens_turn(item: Json) -> bool:
    results = (b.get("type") == "tool_result" or _RESULTS & b.keys() for b in _blocks(item))
    return item.get("role") == "user" and not any(results)


def _without(item: Json) -> Json | None:
    """`None` if nothing is left of the item."""
    if item.get("type") in ("function_call", "message"):  # OpenAI ties them to reasoning by id
        return without(item, "id")
    if item.get("type") == "reasoning":
        return None
    if not _count(item):
        return item
    if "parts" in item:
        return {**item, "parts": [*map(_unsigned, item["parts"])]}
    item = without(item, *_FIELDS, "reasoning_content", "reasoning")
    if blocks := _blocks(item):
        kept = [block for block in blocks if not _is_thinking(block)]
        item["content"] = kept if any("cachePoint" not in block for block in kept) else []
    return item if item.get("content") or item.get("tool_calls") else None


def _unsigned(part: Json) -> Json:
    if "functionCall" in part:
        return part | {"thoughtSignature": SKIP_SIGNATURE}
    return without(part, "thoughtSignature")


def _without_budget(fields: Json) -> Json:
    """With a thinking budget, Claude refuses a tool turn that is under way and has no thinking."""
    if inner := fields.get("additionalModelRequestFields"):
        return fields | {"additionalModelRequestFields": _without_budget(inner)}
    return without(fields, "thinking") if is_budgeted(fields.get("thinking")) else fields
