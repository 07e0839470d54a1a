"""Claude's Messages API: https://platform.claude.com/docs/en/build-with-claude/prompt-caching"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from langcache.planning.costs import Rates
from langcache.planning.order import in_order
from langcache.planning.prompt import CHARS_PER_TOKEN, Kind, Role
from langcache.planning.remedies import DROP_OPTION
from langcache.planning.rules import HOUR, TTL_NAMES, Rules
from langcache.planning.usage import Usage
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
    with_betas,
    without,
)
from langcache.providers.charges import reported_charge
from langcache.providers.prices import REGIONAL_SURCHARGE

FIVE_MINUTES = 300
MARKER = "cache_control"
MODELS = re.compile(r"(^|[/._-])claude-", re.IGNORECASE)
BEFORE_4_5 = re.compile(r"claude-3|(opus|sonnet)-4(?![-.][5-9]\b)")

# For models that LangChain has no profile of. The first match counts.
MINIMUMS = (
    (r"opus-4[-.][56]|haiku-4", 4096),
    (r"opus-4[-.]7|3[-.]5-haiku|3-haiku", 2048),
    (r"claude-3|[a-z]-4\b|sonnet-5(?![-.][1-9]\b)", 1024),
    (r"", 512),
)
# https://platform.claude.com/docs/en/build-with-claude/preserved-thinking
# A model that is not listed is taken to be newer, and so to bind its thinking and always think.
_OLDER = r"claude-3|[a-z]-4\b|[a-z]-5(?![-.][1-9]\b)"
DROPS_OLD_THINKING = re.compile(rf"{BEFORE_4_5.pattern}|(sonnet|haiku)-4[-.]5")
UNBOUND_THINKING = re.compile(_OLDER)
OPTIONAL_THINKING = re.compile(_OLDER + r"|haiku-5[-.]5")

_KINDS: dict[str, Kind] = {
    "thinking": "thinking",
    "redacted_thinking": "thinking",
    "image": "media",
    "compaction": "summary",
}
# Before any output. https://platform.claude.com/docs/en/build-with-claude/refusals-and-fallback/pricing
FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
_OWN_PASSES = (None, "message", "compaction", "fallback_message")
_FEES = {"web_search_requests": "web_searches", "code_execution_requests": "code_executions"}
_BEDROCK_METRICS = {
    "cacheReadInputTokenCount": "cache_read_input_tokens",
    "cacheWriteInputTokenCount": "cache_creation_input_tokens",
}
_MARKERS = frozenset(MARKER_KEYS)
_ALWAYS_MARKABLE = {
    *("image", "document", "search_result", "container_upload"),
    *("compaction", "tool_addition", "tool_removal"),
}


def claude_rules(model: str) -> Rules:
    """Work out a Claude model's cache rules from its name."""
    return Rules(
        ttls=(FIVE_MINUTES, HOUR),
        min_tokens=next(tokens for pattern, tokens in MINIMUMS if re.search(pattern, model)),
        usual_rates=Rates(input=1, read=0.1, output=5, writes={FIVE_MINUTES: 1.25, HOUR: 2}),
        max_marks=4,
        lookback=20,
        divides=True,
        settings_reach_head=False,
        drops_old_thinking=bool(DROPS_OLD_THINKING.search(model)),
        binds_thinking=not UNBOUND_THINKING.search(model),
    )


def always_thinks(model: str) -> bool:
    """Whether a Claude model thinks whatever the request says."""
    return not OPTIONAL_THINKING.search(model)


def is_budgeted(thinking: object) -> bool:
    """Whether a `thinking` setting is the older kind, which gives a budget of tokens."""
    return isinstance(thinking, dict) and thinking.get("type") == "enabled"


def dropping_thinking(fields: Json) -> Json | None:
    """Add Claude's drop option to the fields that hold `thinking`, if that setting takes it."""
    thinking = fields.get("thinking") or {"type": "adaptive"}
    if thinking.get("type") not in ("adaptive", "enabled") or DROP_OPTION in thinking:
        return None
    option = {DROP_OPTION: {"prefix_mismatch_behavior": "drop_block"}}
    return with_betas(fields | {"thinking": thinking | option}, BINDING_BETA)


def count_dropped(fields: Json) -> int:
    """Count the blocks of thinking that a response says were dropped for a changed prompt."""
    return sum(
        (each.get("type"), each.get("reason")) == ("thinking_dropped", "prefix_binding_mismatch")
        for each in fields.get("input_transformations") or ()
    )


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


class MessagesReply(Reply):
    """The reader of a Messages response."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._counts: Json = {}
        self._model: str | None = None
        self._handovers: list[str | None] = []
        """For each model that declined and was followed by another, its refusal's category."""
        self._refused_free = False

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("content_block_delta", "content_block_stop"):
            return
        if block := event.get("content_block"):
            self._see_blocks([block])
            return
        self._see_message(message := event["message"] if kind == "message_start" else event)
        for name, count in event.get("amazon-bedrock-invocationMetrics", {}).items():
            if name in _BEDROCK_METRICS:
                self._counts.setdefault(_BEDROCK_METRICS[name], count)
        delta = event.get("delta")
        if (ending := delta or message).get("stop_reason") == "refusal":
            self._refused_free = (ending.get("stop_details") or {}).get("category") in FREE_REFUSALS
        self.finished |= kind == "message" or bool(delta and delta.get("stop_reason"))
        self.finished &= kind != "error"

    def usage(self) -> Usage | None:
        counts = self._counts
        if "input_tokens" not in counts:
            return None
        # The top-level counts leave out server-side compaction and other models' work.
        passes = counts.get("iterations")
        usage = self._usage_of_passes(passes) if passes else _sum([counts])
        usage.model = usage.model or self._dialect.answered_by(self._model)
        for name, uses in (counts.get("server_tool_use") or {}).items():
            usage.several_passes |= bool(uses)
            if uses and name in _FEES:
                usage.extras[_FEES[name]] = uses
        usage.tier = {name: counts[name] for name in ("speed", "service_tier") if name in counts}
        if counts.get("inference_geo") == "us":
            for each in usage, *usage.delegated.values():
                each.surcharge = REGIONAL_SURCHARGE
        if self._refused_free and not usage.output:
            usage.charged_usd = 0.0
        if not usage.delegated and (charge := reported_charge(self._dialect, counts)) is not None:
            usage.charged_usd = charge
        return usage

    def _see_message(self, message: Json) -> None:
        # Later counts are totals, not increments, and leave out the split by TTL.
        for name, count in (message.get("usage") or {}).items():
            if count is not None:
                self._counts[name] = count
        self._model = message.get("model") or self._model
        self.id = message.get("id") or self.id
        if reason := (message.get("diagnostics") or {}).get("cache_miss_reason"):
            self.miss_reason = reason.get("type")
        if "input_transformations" in message:
            self.dropped_thinking = count_dropped(message)
        if blocks := message.get("content"):
            self._see_blocks(blocks)

    def _see_blocks(self, blocks: list[Json]) -> None:
        for block in blocks:
            kind = block.get("type", "")
            if kind == "tool_use":
                self.tool = self.tool or block["name"]
            elif kind == "fallback":
                self._handovers.append((block.get("trigger") or {}).get("category"))
            elif _KINDS.get(kind) == "thinking":
                self.thinking += 1

    def _usage_of_passes(self, passes: list[Json]) -> Usage:
        """Add up the answering model's passes, apart from advisors' and those that declined."""
        stand_in = next((p["model"] for p in passes if p.get("type") == "fallback_message"), None)
        by_model: dict[str | None, list[Json]] = {None: []}
        declined: dict[str, None] = {}
        for each in passes:
            model = each.get("model")
            if each.get("type") not in _OWN_PASSES:  # an advisor
                by_model.setdefault(model, []).append(each)
            elif stand_in and model not in (None, stand_in):
                declined[model] = None
                by_model.setdefault(model, []).append(each)
            else:
                by_model[None].append(each)
        usage = _sum(by_model.pop(None))
        usage.delegated = {str(model): _sum(used) for model, used in by_model.items()}
        # A stand-in has a cache of its own, so its counts say nothing of this model's.
        usage.model, usage.several_passes = stand_in, len(passes) > 1 or bool(stand_in)
        for model, category in zip(declined, self._handovers, strict=False):
            if category in FREE_REFUSALS and not usage.delegated[model].output:
                usage.delegated[model].charged_usd = 0.0
        return usage


def _sum(passes: list[Json]) -> Usage:
    """Add up counts. Other servers of this format may leave one out, which is not to say 0."""
    usage, long = Usage(0), None
    for counts in passes:
        read = counts.get("cache_read_input_tokens")
        written = counts.get("cache_creation_input_tokens")
        usage.input += (counts.get("input_tokens") or 0) + (read or 0) + (written or 0)
        usage.output += counts.get("output_tokens") or 0
        if written is not None:
            usage.written = (usage.written or 0) + written
        if written is not None or read is not None:
            usage.read = (usage.read or 0) + (read or 0)
        if by_ttl := counts.get("cache_creation"):
            long = (long or 0) + (by_ttl.get("ephemeral_1h_input_tokens") or 0)
    if long is not None:  # server tools add five-minute writes that the split leaves out
        usage.written_by_ttl = {HOUR: long, FIVE_MINUTES: max(0, (usage.written or 0) - long)}
    return usage
