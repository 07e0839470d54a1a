"""Claude's Messages API: https://platform.claude.com/docs/en/build-with-claude/prompt-caching"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from langcache.planning.order import in_order
from langcache.planning.prompt import CHARS_PER_TOKEN, Kind, Role
from langcache.planning.rules import HOUR, TTL_NAMES, Rules
from langcache.providers.anthropic_reply import MessagesReply
from langcache.providers.base import (
    MARKER_KEYS,
    MEDIA_TOKENS,
    CannotWarmError,
    Controls,
    Dialect,
    Edit,
    Items,
    Json,
    Part,
    Reply,
    Written,
    call_content,
    marker_ttl,
    result_content,
    text_content,
    unmarked,
    without,
)
from langcache.providers.claude import (
    FIVE_MINUTES,
    MODELS,
    always_thinks,
    claude_rules,
    dropping_thinking,
    is_budgeted,
)

MARKER = "cache_control"
_KINDS: dict[str, Kind] = {
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "image": "media",
    "compaction": "summary",
}
_MARKERS = frozenset(MARKER_KEYS)
_ALWAYS_MARKABLE = {
    *("image", "document", "search_result", "container_upload"),
    *("compaction", "tool_addition", "tool_removal"),
}


def cache_control(part: Json, ttl: int) -> Json:
    """Copy a part, with Claude's marker on it."""
    lifetime = {} if ttl == FIVE_MINUTES else {"ttl": TTL_NAMES[ttl]}
    return {**part, MARKER: {"type": "ephemeral", **lifetime}}


class Anthropic(Dialect):
    """The dialect of the Messages API, which Claude's other hosts adjust."""

    name: ClassVar[str] = "anthropic"
    apis: ClassVar[tuple[str, ...]] = ("messages",)
    provider = "anthropic"
    hosts: ClassVar[re.Pattern[str] | None] = re.compile(r"^api\.anthropic\.com$")
    models: ClassVar[re.Pattern[str] | None] = MODELS

    def read_rules(self) -> Rules:
        return self.with_profile(claude_rules(self.model))

    def split(self, body: Json) -> Items | None:
        if body.get("thread"):
            return None
        system = body.get("system")
        return {
            "tools": body.get("tools") or [],
            "system": [{"role": "system", "content": system}] if system else [],
            "messages": body["messages"],
        }

    def parts(self, role: Role, item: Any) -> Iterable[Part]:
        if role == "tools":
            tool = Part(
                index=0,
                kind="tool",
                content=unmarked(item),
                name=item.get("name"),
                markable=not item.get("defer_loading"),
                marker=self.rules.offered(marker_ttl(item, MARKER, FIVE_MINUTES)),
            )
            return [tool]
        speaker, parts = item["role"], []
        for index, (block, ttl) in enumerate(_blocks(item["content"] or "")):
            part = _part(index, speaker, block)
            part.marker, part.from_model = ttl and self.rules.offered(ttl), speaker == "assistant"
            parts.append(part)
        return parts

    def settings(self, body: Json, has_media: bool) -> Json:
        named = ("tool_choice", "thinking", "output_config", "speed")
        settings = {name: body[name] for name in named if body.get(name)}
        return settings | {"images": True} if has_media else settings

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        if role == "tools":
            return edits[0].apply(unmarked(item), cache_control)[0] if edits else unmarked(item)
        content = []
        for index, (block, _) in enumerate(_blocks(item["content"])):
            if (edit := edits.get(index)) is None:
                content.append(block)
                continue
            if edit.order:
                block = {**block, "input": in_order(block["input"], edit.order)}
            content += edit.apply(block, cache_control)
        return {**item, "content": content}

    def assemble(self, body: Json, items: Items) -> Json:
        body = body | {"messages": items["messages"]}
        if items["tools"]:
            body["tools"] = items["tools"]
        if items["system"]:
            body["system"] = items["system"][0]["content"]
        return body

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        body = self.assemble(body if self.passes_markers else without(body, MARKER), items)
        added = ["ttl"] * (HOUR in controls.ttls) + [MARKER] * bool(controls.ttls)
        explains = self.endpoint.host == "api.anthropic.com"
        if controls.ask_why and explains and "diagnostics" not in {*body, *controls.refused}:
            body["diagnostics"] = {"previous_message_id": controls.previous_id}
            added.append("diagnostics")
        return Written(body, added)

    def request_ttl(self, body: Json) -> int | None:
        return marker_ttl(body, MARKER, FIVE_MINUTES)

    def thinks(self, body: Json) -> bool:
        setting = body.get("thinking") or {"type": "disabled"}
        return always_thinks(self.model) or setting.get("type") != "disabled"

    def sets_thinking(self, body: Json) -> bool:
        return bool(body.get("thinking"))

    def with_drop_option(self, body: Json) -> Json | None:
        return dropping_thinking(body) if self.thinks(body) else None

    def reply(self) -> Reply:
        return MessagesReply(self)

    def warming(self, body: Json) -> Json:
        if is_budgeted(body.get("thinking")):
            raise CannotWarmError("a thinking budget must be less than the output limit")
        limit = 1 if _demands_output(body) else self.warming_output
        return without(body, "stream", "diagnostics") | {"max_tokens": limit}

    def billed_extra(self, body: Json) -> str | None:
        """Name what would be billed with no output: a container, a paused tool or a guardrail.

        Other tools are harmless, since one token is too few to call them.
        """
        if body.get("container"):
            return "container"
        for tool in body.get("tools") or ():
            if (tool.get("type") or "").startswith("code_execution"):
                return "container"
        last = body["messages"][-1]["content"]
        for block in () if isinstance(last, str) else last:
            if block.get("type") in ("server_tool_use", "mcp_tool_use"):
                return "server tool"
        return "guardrail" if "guardrail" in " ".join(body) else None


def _demands_output(body: Json) -> bool:
    """Whether a tool or a format is forced, with which Claude refuses a request for no output."""
    forced = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
    return bool(
        forced or (body.get("output_config") or {}).get("format") or body.get("output_format")
    )


def _blocks(content: str | list[Any]) -> list[tuple[Any, int | None]]:
    """List the blocks without their markers, each with the longest TTL that was on or in it."""
    if isinstance(content, str):
        return [({"type": "text", "text": content}, None)]
    blocks: list[tuple[Any, int | None]] = []
    for block in content:
        ttl = None
        if isinstance(block, dict):
            if not _MARKERS.isdisjoint(block):
                block, ttl = unmarked(block), marker_ttl(block, MARKER, FIVE_MINUTES)
            for key in ("content", "source"):
                if isinstance(block.get(key), (list, dict)):
                    block, ttl = _without_inner_markers(block, key, ttl)
        blocks.append((block, ttl))
    return blocks


def _without_inner_markers(block: Json, key: str, ttl: int | None) -> tuple[Json, int | None]:
    """No marker may stand inside a block, so one that does counts as the block's own."""
    inner = block[key]
    nested = _blocks(inner if isinstance(inner, list) else [inner])
    if not (ttls := [found for _, found in nested if found is not None]):
        return block, ttl
    clean = [each for each, _ in nested]
    return {**block, key: clean if isinstance(inner, list) else clean[0]}, max(ttl or 0, *ttls)


def _part(index: int, speaker: str, block: Json) -> Part:
    kind = block.get("type", "")
    if kind == "text":
        text, plain = block["text"], len(block) == 2
        return Part(
            index=index,
            kind="text",
            content=text_content(speaker, text) if plain else (speaker, block),
            text=text,
            markable=bool(text) and not text.isspace(),
            divisible=plain and speaker != "assistant",
        )
    if kind == "tool_use":
        return Part(
            index=index,
            kind="call",
            content=call_content(block["id"], block["name"], block["input"]),
            name=block["id"],
            arguments=block["input"],
            markable=not (block.get("caller") or {}).get("type", "").startswith("code_execution"),
        )
    if kind == "tool_result":
        return _result(index, block)
    return Part(
        index=index,
        kind=_KINDS.get(kind, "other"),
        content=block,
        markable=kind in _ALWAYS_MARKABLE,
        tokens=MEDIA_TOKENS if _is_media(block) else None,
    )


def _result(index: int, block: Json) -> Part:
    result, tokens = block.get("content"), None
    if isinstance(result, list) and len(result) == 1 and result[0].keys() == {"type", "text"}:
        result = result[0]["text"]
    elif isinstance(result, list) and any(map(_is_media, result)):
        tokens = sum(
            MEDIA_TOKENS if _is_media(each) else len(str(each)) // CHARS_PER_TOKEN
            for each in result
        )
    return Part(
        index=index,
        kind="media"
        if tokens and any(each.get("type") == "image" for each in result or ())
        else "result",
        content=result_content(block["tool_use_id"], [result] if block.get("is_error") else result),
        text=result if isinstance(result, str) else None,
        name=block["tool_use_id"],
        markable=True,
        tokens=tokens,
    )


def _is_media(block: Json) -> bool:
    is_file = block.get("type") in ("image", "document")
    return is_file and block.get("source", {}).get("type") not in ("text", "content")
