"""Bedrock's Converse API: https://docs.aws.amazon.com/bedrock/latest/userguide/prompt-caching.html

A cache point is an element of its own. Here it is folded into the element before it, so that it
can be handled as other providers' markers are.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from langcache.planning.costs import Rates
from langcache.planning.order import in_order
from langcache.planning.prompt import CHARS_PER_TOKEN, Role
from langcache.planning.rules import HOUR, TTL_NAMES, TTL_SECONDS, Rules
from langcache.planning.usage import Usage
from langcache.providers.base import (
    FOREIGN,
    MEDIA_TOKENS,
    CannotWarmError,
    Controls,
    Edit,
    Endpoint,
    Items,
    Json,
    Part,
    Reply,
    Written,
    call_content,
    marker_ttl,
    result_content,
    text_content,
    without,
)
from langcache.providers.bedrock import OnBedrock, bedrock_claude_rules
from langcache.providers.chat import FEWEST_OUTPUT_TOKENS, UNKNOWN_CACHE
from langcache.providers.claude import FIVE_MINUTES, always_thinks, count_dropped, dropping_thinking

POINT = "cachePoint"
NOVA = re.compile(r"nova-(\d-)?(micro|lite|pro|premier)")
NOVA_RULES = Rules(
    ttls=(FIVE_MINUTES,),
    min_tokens=1024,
    usual_rates=Rates(input=1, read=0.25, output=4),
    max_marks=4,
    divides=True,
)
_MEDIA = {"image", "document", "video", "audio"}


class Converse(OnBedrock):
    """The dialect of the Converse API, whose markers are `cachePoint` blocks."""

    apis: ClassVar[tuple[str, ...]] = ("converse",)
    default_for = "converse"
    warming_output = FEWEST_OUTPUT_TOKENS

    def __init__(self, endpoint: Endpoint) -> None:
        self.claude = "claude" in endpoint.model
        super().__init__(endpoint)
        # The caller may know more of a model that is new, or that hides behind a resource's id.
        explicit = (endpoint.profile.get("cache") or {}).get("explicit")
        unknown = "." not in self.model or (explicit and "openai." not in self.model)
        self.passes_markers = bool(unknown) and not self.rules.max_marks

    def read_rules(self) -> Rules:
        if self.claude:
            return self.with_profile(bedrock_claude_rules(self.endpoint))
        takes_points = NOVA.search(self.model) and self.endpoint.profile.get("cache") is not False
        return self.with_profile(NOVA_RULES if takes_points else UNKNOWN_CACHE)

    def split(self, body: Json) -> Items | None:
        if body.get("promptVariables"):  # for a prompt that Bedrock holds
            return None
        system = body.get("system")
        return {
            "tools": _folded((body.get("toolConfig") or {}).get("tools") or []),
            "system": [{"role": "system", "content": system}] if system else [],
            "messages": body.get("messages") or [],
        }

    def parts(self, role: Role, item: Any) -> Iterator[Part]:
        if role == "tools":
            name, content = item.get("toolSpec", {}).get("name"), without(item, POINT)
            marker = self._marker(item)
            yield Part(
                index=0,
                kind="tool",
                content=content,
                name=name,
                markable=self.claude,
                marker=marker,
            )
            return
        speaker, blocks = item["role"], _folded(item["content"])
        stray = FOREIGN if len(blocks) < len(item["content"]) else None
        uses_tools = any("toolUse" in block or "toolResult" in block for block in blocks)
        for index, block in enumerate(blocks or [{}]):
            part = _part(index, speaker, without(block, POINT))
            part.marker, part.from_model = self._marker(block) or stray, speaker == "assistant"
            if not self.claude and (uses_tools or part.kind != "text"):  # Nova refuses these
                part.markable = part.divisible = False
            yield part

    def settings(self, body: Json, has_media: bool) -> Json:
        fields = body.get("additionalModelRequestFields") or {}
        settings = {
            "toolChoice": (body.get("toolConfig") or {}).get("toolChoice"),
            "outputConfig": body.get("outputConfig"),
            "images": has_media,
            **{name: fields.get(name) for name in ("thinking", "output_config", "reasoningConfig")},
        }
        return {name: value for name, value in settings.items() if value}

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        if role == "tools":
            return edits.get(0, Edit()).apply(without(item, POINT), _mark)[0]
        content = []
        for index, block in enumerate(_folded(item["content"])):
            block, edit = without(block, POINT), edits.get(index, Edit())
            if edit.order:
                call = block["toolUse"]
                block = {"toolUse": {**call, "input": in_order(call["input"], edit.order)}}
            content += edit.apply(block, _mark)
        return {**item, "content": unfolded(content)}

    def assemble(self, body: Json, items: Items) -> Json:
        body = body | {"messages": items["messages"]}
        if items["tools"]:
            body["toolConfig"] = body["toolConfig"] | {"tools": unfolded(items["tools"])}
        if items["system"]:
            body["system"] = items["system"][0]["content"]
        return body

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        added = ["ttl"] * (HOUR in controls.ttls) + [POINT] * bool(controls.ttls)
        return Written(self.assemble(body, items), added)

    def takes_marks(self, refused: frozenset[str]) -> bool:
        return self.rules.max_marks > 0 and POINT not in refused

    def thinks(self, body: Json) -> bool:
        return self.claude and (always_thinks(self.model) or _thinking(body) != "disabled")

    def sets_thinking(self, body: Json) -> bool:
        return _thinking(body) != "disabled"

    def with_drop_option(self, body: Json) -> Json | None:
        fields = body.get("additionalModelRequestFields") or {}
        if not self.thinks(body) or (dropping := dropping_thinking(fields)) is None:
            return None
        paths = [*body.get("additionalModelResponseFieldPaths", ()), "/input_transformations"]
        return body | {
            "additionalModelRequestFields": dropping,
            "additionalModelResponseFieldPaths": list(dict.fromkeys(paths)),
        }

    def reply(self) -> Reply:
        return ConverseReply()

    def warming(self, body: Json) -> Json:
        if _thinking(body) == "enabled":
            raise CannotWarmError("a thinking budget must be less than the output limit")
        config = (body.get("inferenceConfig") or {}) | {"maxTokens": self.warming_output}
        return body | {"inferenceConfig": config}

    def billed_extra(self, body: Json) -> str | None:
        tools = (body.get("toolConfig") or {}).get("tools") or ()
        if any("systemTool" in tool for tool in tools):
            return "server tool"
        return "guardrail" if body.get("guardrailConfig") else None

    def _marker(self, element: Json) -> int | None:
        ttl = marker_ttl(element, POINT, FIVE_MINUTES)
        return self.rules.offered(ttl)


def _thinking(body: Json) -> str:
    fields = body.get("additionalModelRequestFields") or {}
    setting = fields.get("thinking") or fields.get("reasoningConfig") or {}
    return str(setting.get("type", "disabled"))


def _mark(element: Json, ttl: int) -> Json:
    lifetime = {} if ttl == FIVE_MINUTES else {"ttl": TTL_NAMES[ttl]}
    return {**element, POINT: {"type": "default", **lifetime}}


def _folded(elements: list[Json]) -> list[Json]:
    folded: list[Json] = []
    for element in elements:
        if POINT not in element:
            folded.append(element)
        elif folded:
            folded[-1] = folded[-1] | element
    return folded


def unfolded(elements: list[Json]) -> list[Json]:
    """Make each cache point an element of its own again, as Converse takes it."""
    result = []
    for element in elements:
        marked = POINT in element
        result += [without(element, POINT), {POINT: element[POINT]}] if marked else [element]
    return result


def _part(index: int, speaker: str, block: Json) -> Part:
    if (text := block.get("text")) is not None:
        return Part(
            index=index,
            kind="text",
            content=text_content(speaker, text),
            text=text,
            markable=bool(text) and not text.isspace(),
            divisible=speaker != "assistant",
        )
    if call := block.get("toolUse"):
        content = call_content(call["toolUseId"], call["name"], call["input"])
        return Part(
            index=index, kind="call", content=content, arguments=call["input"], markable=True
        )
    if result := block.get("toolResult"):
        return _result(index, result)
    if _MEDIA.isdisjoint(block):
        kind = "reasoningContent" in block
        return Part(index=index, kind="thinking" if kind else "other", content=block)
    markable = "image" in block or block.get("document", {}).get("format") == "pdf"
    return Part(index=index, kind="media", content=block, markable=markable, tokens=MEDIA_TOKENS)


def _result(index: int, result: Json) -> Part:
    value, tokens = result["content"], None
    if len(value) == 1 and "text" in value[0]:
        value = value[0]["text"]
    elif not all(map(_MEDIA.isdisjoint, value)):
        tokens = sum(
            len(str(each)) // CHARS_PER_TOKEN if _MEDIA.isdisjoint(each) else MEDIA_TOKENS
            for each in value
        )
    failed = result.get("status") == "error"
    return Part(
        index=index,
        kind="media" if tokens else "result",
        content=result_content(result["toolUseId"], [value] if failed else value),
        text=value if isinstance(value, str) else None,
        markable=True,
        tokens=tokens,
    )


class ConverseReply(Reply):
    """The reader of a Converse response."""

    def __init__(self) -> None:
        self._counts: Json = {}
        self._tier: str | None = None

    def feed(self, event: Json) -> None:
        summary = event.get("metadata") or event
        self._counts = summary.get("usage") or self._counts
        self._tier = (summary.get("serviceTier") or {}).get("type") or self._tier
        self.finished |= "stopReason" in event or "messageStop" in event
        start = event.get("contentBlockStart", {}).get("start", {})
        for block in event.get("output", {}).get("message", {}).get("content") or [start]:
            self.tool = self.tool or block.get("toolUse", {}).get("name")
            self.thinking += "reasoningContent" in block
        thought = event.get("contentBlockDelta", {}).get("delta", {}).get("reasoningContent")
        self.thinking += bool(thought) and "text" not in thought  # a signature ends the block
        if fields := event.get("messageStop", event).get("additionalModelResponseFields"):
            self.dropped_thinking = count_dropped(fields)

    def usage(self) -> Usage | None:
        counts = self._counts
        if "inputTokens" not in counts:
            return None
        read, written = counts.get("cacheReadInputTokens"), counts.get("cacheWriteInputTokens")
        return Usage(
            input=counts["inputTokens"] + (read or 0) + (written or 0),
            output=counts.get("outputTokens", 0),
            read=read,
            written=written,
            written_by_ttl={
                TTL_SECONDS[detail["ttl"]]: detail["inputTokens"]
                for detail in counts.get("cacheDetails") or ()
                if detail["ttl"] in TTL_SECONDS
            },
            tier={"service_tier": self._tier} if self._tier else {},
        )
