"""Reads a response of Claude's Messages API: its counts, its fees and how it ended."""

from langcache.planning.rules import HOUR
from langcache.planning.usage import Usage
from langcache.providers.base import (
    Dialect,
    Json,
    Reply,
)
from langcache.providers.charges import reported_charge
from langcache.providers.claude import FIVE_MINUTES, count_dropped
from langcache.providers.prices import REGIONAL_SURCHARGE

# Before any output. https://platform.claude.com/docs/en/build-with-claude/refusals-and-fallback/pricing
FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_OWN_PASSES = (None, "message", "compaction", "fallback_message")
_FEES = {"web_search_requests": "web_searches", "code_execution_requests": "code_executions"}
_BEDROCK_METRICS = {
    "cacheReadInputTokenCount": "cache_read_input_tokens",
    "cacheWriteInputTokenCount": "cache_creation_input_tokens",
}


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
            elif kind in ("thinking", "redacted_thinking"):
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
