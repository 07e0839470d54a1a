"""The Chat Completions format, which many providers speak. By itself it places no marker."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from langcache.planning.costs import Rates
from langcache.planning.order import in_order
from langcache.planning.prompt import Role
from langcache.planning.rules import TTL_SECONDS, Rules
from langcache.planning.usage import Usage
from langcache.providers.base import (
    MARKER_KEYS,
    MEDIA_TOKENS,
    SELF_HOSTED,
    Controls,
    Dialect,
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
    unmarked,
    without,
)
from langcache.providers.charges import reported_charge

FEWEST_OUTPUT_TOKENS = 16  # reasoning models refuse a lower limit
UNKNOWN_CACHE = Rules(
    ttls=(300,),
    min_tokens=0,
    usual_rates=Rates(input=1, read=0.1),
    rounding=1024,
    best_effort=True,
)
OPENAI_FIELDS = ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
_READ = ("cached_tokens", "prompt_cache_hit_tokens", "num_cached_tokens", "cache_read_input_tokens")
_WRITTEN = (
    *("cache_write_tokens", "created_cache_tokens"),
    *("cache_creation_input_tokens", "cache_creation_tokens"),
)
_TEXT = ("text", "input_text", "output_text")
_MEDIA = ("image_url", "input_image", "file", "input_file", "input_audio")
_EXTRA_FIELDS = (
    *("web_search_options", "search_parameters", "enable_search", "enable_code_interpreter"),
    *("data_sources", "plugins", "guardrails", "guardrailConfig"),
)
"""OpenAI's, xAI's, Qwen's, Azure's, OpenRouter's and gateways' services that have a fee."""
_SEARCHES = re.compile(r":online\b|-search-|deep-research|\bsonar\b")


class Chat(Dialect):
    """Any server that speaks the format, and whose cache, if it has one, needs no request field."""

    name: ClassVar[str] = SELF_HOSTED
    apis: ClassVar[tuple[str, ...]] = ("chat",)
    provider = SELF_HOSTED
    warming_output = FEWEST_OUTPUT_TOKENS
    passes_markers = True
    marker = ""
    """The field that marks a content part."""
    foreign_fields: tuple[str, ...] = (*MARKER_KEYS, *OPENAI_FIELDS)
    """Other providers' cache fields, removed unless `passes_markers`, or once one is refused."""
    limit = "max_tokens"
    harmless_tools = frozenset({"function", "custom", "namespace", "tool_search", "apply_patch"})
    """The types of tool that cannot cost anything during a warming request."""
    history_key = "messages"
    text_type = "text"
    setting_names: tuple[str, ...] = ("parallel_tool_calls", "response_format", "reasoning_effort")

    @classmethod
    def serves(cls, endpoint: Endpoint) -> bool:
        return super().serves(endpoint) if cls.hosts or cls.models else True

    def read_rules(self) -> Rules:
        return UNKNOWN_CACHE

    def mark(self, part: Json, ttl: int) -> Json:
        """Copy a content part, with a marker on it."""
        return part

    def split(self, body: Json) -> Items | None:
        messages = body[self.history_key]
        opening = 0
        while opening < len(messages) and messages[opening].get("role") in ("system", "developer"):
            opening += 1
        return {
            "tools": body.get("tools") or [],
            "system": messages[:opening],
            "messages": messages[opening:],
        }

    def parts(self, role: Role, item: Any) -> Iterator[Part]:
        stray = marker_ttl(item, "", 0)
        if role == "tools":
            name = item.get("function", item).get("name")
            yield Part(index=0, kind="tool", content=unmarked(item), name=name, marker=stray)
            return
        parts = list(self.message_parts(item))
        if not parts:
            from_model = item.get("role") == "assistant"
            parts = [Part(index=0, kind="other", content=unmarked(item), from_model=from_model)]
        if parts[-1].marker is None:
            parts[-1].marker = stray
        yield from parts

    def message_parts(self, message: Json) -> Iterator[Part]:
        """Give a message's thinking, content and tool calls. The calls have negative indexes."""
        speaker = message["role"]
        for signed in message.get("reasoning_details") or message.get("thinking_blocks") or ():
            yield Part(index=0, kind="thinking", content=signed, from_model=True)
        yield from self.content_parts(speaker, message.get("content"), message.get("tool_call_id"))
        for number, call in enumerate(message.get("tool_calls") or (), 1):
            if "function" in call:
                yield call_part(-number, call.get("id"), call["function"])
            else:
                yield Part(index=-number, kind="other", content=call, from_model=True)

    def content_parts(self, speaker: str, content: Any, call_id: str | None) -> Iterator[Part]:
        """Give the parts of a content, which is a tool's result if there is a `call_id`."""
        from_model = speaker == "assistant"
        for index, raw in enumerate(self._listed(content)):
            ttl = self.rules.offered(marker_ttl(raw, self.marker, self.rules.ttls[0]))
            part = Part(index=index, kind="other", content=unmarked(raw), from_model=from_model)
            if raw.get("type") in _TEXT:
                text = part.text = raw["text"]
                part.kind = "result" if call_id else "text"
                part.content = (
                    result_content(call_id, text) if call_id else text_content(speaker, text)
                )
                part.markable = not from_model and bool(text) and not text.isspace()
                part.divisible = part.markable and not call_id
            elif raw.get("type") in _MEDIA:
                part.kind, part.tokens, part.markable = "media", MEDIA_TOKENS, not from_model
            part.marker = ttl
            yield part

    def settings(self, body: Json, has_media: bool) -> Json:
        return {name: body[name] for name in self.setting_names if body.get(name) is not None}

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        item = dict(unmarked(item))
        if role == "tools":
            return item
        if item.get("content"):
            item["content"] = self.edit_content(item["content"], edits)
        if item.get("tool_calls"):
            item["tool_calls"] = [
                {**call, "function": edit_call(call["function"], edits[-number])}
                if -number in edits
                else call
                for number, call in enumerate(item["tool_calls"], 1)
            ]
        return item

    def edit_content(self, content: Any, edits: Mapping[int, Edit]) -> Any:
        """Copy a message's content without the markers that it came with, and with `edits` made."""
        if isinstance(content, str) and 0 not in edits:
            return content
        edited: list[Json] = []
        for index, part in enumerate(map(unmarked, self._listed(content))):
            edited += edits[index].apply(part, self.mark) if index in edits else [part]
        return edited

    def assemble(self, body: Json, items: Items) -> Json:
        body = body | {self.history_key: items["system"] + items["messages"]}
        return body | {"tools": items["tools"]} if items["tools"] else body

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        passed = self.foreign_fields if self.passes_markers else ()
        if not controls.refused.isdisjoint(passed):  # others' markers mean nothing here after all
            items = {role: [self.edit(role, i, {}) for i in items[role]] for role in items}
            passed = ()
        body = self.assemble(body if passed else without(body, *self.foreign_fields), items)
        fields = self.request_fields(body, controls)
        fields = {name: value for name, value in fields.items() if name not in controls.refused}
        marker = [self.marker] if self.marker and controls.ttls else []
        return Written(body | fields, [*marker, *fields, *passed])

    def request_fields(self, body: Json, controls: Controls) -> Json:
        """Choose the top-level fields to add."""
        if body.get("stream") and "stream_options" not in body:
            return {"stream_options": {"include_usage": True}}
        return {}

    def reply(self) -> Reply:
        return ChatReply(self)

    def warming(self, body: Json) -> Json:
        dropped = ("stream", "stream_options", "n", "store", "max_tokens", "max_completion_tokens")
        return without(body, *dropped) | {self.limit: FEWEST_OUTPUT_TOKENS}

    def billed_extra(self, body: Json) -> str | None:
        kinds = {tool.get("type", "function") for tool in body.get("tools") or ()}
        if kinds - self.harmless_tools or _SEARCHES.search(self.model):
            return "server tool"
        return next(
            (name for name in _EXTRA_FIELDS if body.get(name) not in (None, False, [])), None
        )

    def _listed(self, content: Any) -> list[Json]:
        parts = [content] if content and isinstance(content, str) else content or []
        return [{"type": self.text_type, "text": p} if isinstance(p, str) else p for p in parts]


def call_part(index: int, call_id: str | None, function: Json) -> Part:
    """Make the part for one call of a function."""
    text = function["arguments"]
    arguments = _parsed(text)
    content = call_content(call_id, function["name"], text if arguments is None else arguments)
    return Part(index=index, kind="call", content=content, from_model=True, arguments=arguments)


def edit_call(function: Json, edit: Edit) -> Json:
    """Copy a function call with its arguments in the edit's order, if it has one."""
    if not edit.order:
        return function
    arguments = in_order(_parsed(function["arguments"]), edit.order)
    return {**function, "arguments": _dumps(arguments)}


_dumps = json.JSONEncoder(ensure_ascii=False).encode


def _parsed(text: str) -> object:
    """The arguments, if LangChain's way of writing them gives back exactly this text."""
    try:
        arguments = json.loads(text)
    except ValueError:
        return None
    return arguments if _dumps(arguments) == text else None


class ChatReply(Reply):
    """The reader of a Chat Completions response."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.counts: Json = {}
        self.tier: str | None = None
        self.model: str | None = None
        self._timings: Json = {}
        self._failed = False

    def feed(self, event: Json) -> None:
        counts = event.get("usage") or (event.get("x_groq") or {}).get("usage")
        self.counts = counts or self.counts
        self.id = event.get("id") or self.id
        self.tier = event.get("service_tier") or self.tier
        self.model = event.get("model") or self.model
        self._timings = event.get("timings") or self._timings
        choices = event.get("choices") or ()
        self.only_usage = not choices and bool(counts)
        for choice in choices:
            reason = choice.get("finish_reason")
            self._failed |= reason == "error"
            self.finished |= bool(reason) or "delta" not in choice
            if calls := (choice.get("message") or choice.get("delta") or {}).get("tool_calls"):
                self.tool = self.tool or (calls[0].get("function") or {}).get("name")
        self._failed |= bool(event.get("error"))
        self.finished &= not self._failed

    def usage(self) -> Usage | None:
        usage = self.read_usage("prompt_tokens", "completion_tokens")
        if usage and usage.read is None:
            usage.read = self._timings.get("cache_n")  # llama.cpp
        return usage

    def read_usage(self, input_key: str, output_key: str) -> Usage | None:
        """Read the counts, given this format's names for input and output."""
        counts = self.counts
        if (tokens := counts.get(input_key)) is None:
            return None
        tokens += _left_out(counts, input_key, output_key)
        details = counts.get(f"{input_key}_details") or {}
        output_details = counts.get(f"{output_key}_details") or {}
        extras = {
            "input_audio_tokens": details.get("audio_tokens"),
            "output_audio_tokens": output_details.get("audio_tokens"),
        }
        return Usage(
            input=tokens,
            # xAI and Google leave reasoning out of the output's count, and in the total.
            output=max(counts.get(output_key) or 0, (counts.get("total_tokens") or 0) - tokens),
            read=_first(_READ, details, counts),
            written=_first(_WRITTEN, details, counts),
            written_by_ttl=_by_ttl(details),
            extras={name: count for name, count in extras.items() if count},
            tier={"service_tier": self.tier} if self.tier else {},
            charged_usd=reported_charge(self.dialect, counts),
            model=self.dialect.answered_by(self.model),
        )


def _left_out(counts: Json, input_key: str, output_key: str) -> int:
    """The cached tokens that a gateway gives under Claude's names, and has not added to its input.

    Most gateways do add them, and only the sums tell which kind this one is.
    """
    read = counts.get("cache_read_input_tokens") or 0
    written = counts.get("cache_creation_input_tokens") or 0
    tokens, details = counts[input_key], counts.get(f"{input_key}_details") or {}
    beyond = (counts.get("total_tokens") or 0) - tokens - (counts.get(output_key) or 0)
    if beyond == read + written:
        return read + written
    if tokens >= read + written:
        return 0
    has_read = details.get("cached_tokens") == read <= tokens
    return written if has_read else read + written


def _first(names: tuple[str, ...], *places: Json) -> int | None:
    found = (place.get(name) for place in places for name in names)
    return next((count for count in found if count is not None), None)


def _by_ttl(details: Json) -> dict[int, int]:
    """OpenAI's "ttl_12h_tokens", and Qwen's "ephemeral_1h_input_tokens"."""
    split = details.get("cache_write_tokens_details") or details.get("cache_creation") or {}
    return {
        TTL_SECONDS[word]: count
        for name, count in split.items()
        for word in name.split("_")
        if word in TTL_SECONDS and count
    }
