"""How each wire format takes text and tools in a later turn.

https://platform.claude.com/docs/en/build-with-claude/preserved-thinking/change-tools-or-instructions
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Dialect, Json, unmarked, with_betas
from langcache.providers.chat import Chat
from langcache.providers.converse import POINT, Converse
from langcache.providers.gemini import Gemini
from langcache.providers.openai import OpenAIChat
from langcache.providers.responses import Responses

TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
# The first version of each family that takes a system message in mid-conversation.
_SYSTEM_MESSAGES = {"opus": 4.8, "fable": 5, "mythos": 5, "sonnet": 5.5, "haiku": 5.5}
_CLAUDE = re.compile(r"claude-([a-z]+)-(\d)(?:[-.](\d)(?!\d))?")
_TEXT_HOLDERS = ("text", "content", "parts")


class Forms:
    """The forms of a dialect that takes neither text nor tools, and the base of the others."""

    takes_text = False
    """Whether the history can hold text of ours."""
    plain_tools: tuple[str | None, ...] = ()
    """The types of tool that are functions of the application's, and so may move."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def takes_more_after_results(self, body: Json) -> bool:
        """Whether anything may follow the tool results that this request ends with."""
        return not (self.dialect.rules.drops_old_thinking and self.dialect.thinks(body))

    def takes_tools(self, body: Json) -> bool:
        """Whether this request's plain tools may be offered in a later turn."""
        return False

    def has_results(self, item: Json) -> bool:
        """Whether an item on the user's side holds results of tools."""
        return False

    def with_text(self, item: Json, text: str) -> list[Json]:
        """Put text into a turn: after any results, and before the user's own words."""
        return [item]

    def offer(self, tools: Sequence[Json]) -> Json:
        """Make the item that offers these tools from its place on."""
        return {}

    def finish(self, body: Json, offered: Sequence[Json]) -> Json:
        """Add what the tools in later turns need, and the cache ignores."""
        return body


class MessagesForms(Forms):
    """Claude's Messages API."""

    takes_text = True
    plain_tools = (None, "custom")

    def takes_more_after_results(self, body: Json) -> bool:
        """Text would end the turn, and with it the run of a server tool that has no result yet."""
        answered: set[object] = set()
        for message in reversed(body["messages"]):
            blocks = self.blocks(message)
            if message["role"] == "user" and not self.has_results(message):
                break
            answered.update(block.get("tool_use_id") for block in blocks)
            calls = (b for b in blocks if b.get("type") in ("server_tool_use", "mcp_tool_use"))
            if any(call.get("id") not in answered for call in calls):
                return False
        return super().takes_more_after_results(body)

    def takes_tools(self, body: Json) -> bool:
        found = _CLAUDE.search(self.dialect.model)
        if not found or float(f"{found[2]}.{found[3] or 0}") < _SYSTEM_MESSAGES.get(found[1], 99):
            return False
        documented = self._is_inline or self.dialect.name in ("bedrock", "vertex")
        forced = (body.get("tool_choice") or {}).get("name")
        deferred = any(tool.get("defer_loading") for tool in body.get("tools") or ())
        return documented and not (forced or deferred)

    def has_results(self, item: Json) -> bool:
        return any(map(self._is_result, self.blocks(item)))

    def with_text(self, item: Json, text: str) -> list[Json]:
        blocks = self.blocks(item)
        at = next((n for n in range(len(blocks), 0, -1) if self._is_result(blocks[n - 1])), 0)
        at += 0 < at < len(blocks) and POINT in blocks[at]
        return [{**item, "content": [*blocks[:at], self.text(text), *blocks[at:]]}]

    def offer(self, tools: Sequence[Json]) -> Json:
        named = [
            {"type": "tool_definition", "definition": unmarked(tool)}
            if self._is_inline
            else {"type": "tool_reference", "name": tool["name"]}
            for tool in tools
        ]
        return {"role": "system", "content": [{"type": "tool_addition", "tool": t} for t in named]}

    def finish(self, body: Json, offered: Sequence[Json]) -> Json:
        if self._is_inline:
            return with_betas(body, TOOL_CHANGES_BETA, INLINE_TOOLS_BETA)
        deferred = [unmarked(tool) | {"defer_loading": True} for tool in offered]
        return with_betas(body | {"tools": [*body["tools"], *deferred]}, TOOL_CHANGES_BETA)

    def blocks(self, message: Json) -> list[Json]:
        content = message["content"]
        return [self.text(content)] if isinstance(content, str) else content

    def text(self, text: str) -> Json:
        return {"type": "text", "text": text}

    @property
    def _is_inline(self) -> bool:
        return self.dialect.endpoint.host == "api.anthropic.com"

    def _is_result(self, block: Json) -> bool:
        return block.get("type") == "tool_result" or "toolResult" in block


class ConverseForms(MessagesForms):
    """Bedrock's Converse. Its last turn must be a user's, so no tool can be offered after it."""

    def takes_more_after_results(self, body: Json) -> bool:
        """Several other makers' models refuse text beside a tool's result."""
        return "claude" in self.dialect.model and super().takes_more_after_results(body)

    def takes_tools(self, body: Json) -> bool:
        return False

    def text(self, text: str) -> Json:
        return {"text": text}


class ChatForms(Forms):
    """Chat Completions and Responses, on any server."""

    dialect: Chat
    takes_text = True
    plain_tools = ("function",)

    def takes_tools(self, body: Json) -> bool:
        """Gateways and other hosts may ignore `additional_tools` without a word."""
        if not (isinstance(self.dialect, Responses) and OpenAIChat.at_home(self.dialect.endpoint)):
            return False
        deferred = any(tool.get("defer_loading") for tool in body.get("tools") or ())
        return not deferred and body.get("tool_choice") in (None, "auto", "required")

    def has_results(self, item: Json) -> bool:
        return item.get("role") != "user"

    def with_text(self, item: Json, text: str) -> list[Json]:
        part = {"type": self.dialect.text_type, "text": text}
        if self.has_results(item):
            # OpenAI keeps a tool loop's reasoning only until the next message from the user.
            role = "developer" if OpenAIChat.at_home(self.dialect.endpoint) else "user"
            return [item, {"role": role, "content": [part]}]
        own = item["content"]
        own = [{**part, "text": own}] * bool(own) if isinstance(own, str) else own
        return [{**item, "content": [part, *own]}]

    def offer(self, tools: Sequence[Json]) -> Json:
        return {"type": "additional_tools", "role": "developer", "tools": [*map(unmarked, tools)]}


class GeminiForms(Forms):
    """Gemini's own API."""

    takes_text = True

    def has_results(self, item: Json) -> bool:
        return any("functionResponse" in part for part in item["parts"])

    def with_text(self, item: Json, text: str) -> list[Json]:
        if self.has_results(item):  # it must have just as many parts as there were calls
            return [item, {"role": "user", "parts": [{"text": text}]}]
        return [{**item, "parts": [{"text": text}, *item["parts"]]}]


def forms_of(dialect: Dialect) -> Forms:
    """Choose the forms of a dialect. A user's has those of the one that it derives from."""
    if isinstance(dialect, Chat):
        return ChatForms(dialect)
    kinds = (Anthropic, MessagesForms), (Converse, ConverseForms), (Gemini, GeminiForms)
    return next((forms for kind, forms in kinds if isinstance(dialect, kind)), Forms)(dialect)


def texts_in(value: Any) -> list[str]:
    """List the texts of a system prompt's items, in any format."""
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, _TEXT_HOLDERS)), [])
    return [value] if isinstance(value, str) else [t for each in value for t in texts_in(each)]


def with_texts(value: Any, texts: Iterator[str]) -> Any:
    """Put other texts in place of those that `texts_in` gave, and drop what is then empty."""
    if isinstance(value, str):
        return next(texts)
    if isinstance(value, list):
        kept = [each for each in (with_texts(each, texts) for each in value) if each]
        return kept if texts_in(kept) else []
    if (key := next(filter(value.get, _TEXT_HOLDERS), None)) is None:
        return value
    inner = with_texts(value[key], texts)
    return {**value, key: inner} if inner else None
