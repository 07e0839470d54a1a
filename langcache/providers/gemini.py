"""Gemini's implicit cache: https://ai.google.dev/gemini-api/docs/caching

It takes no request field and promises no hit. Cache objects are in `gemini_objects`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from langcache.planning.context import CallContext
from langcache.planning.costs import Rates
from langcache.planning.order import in_order
from langcache.planning.prompt import Role
from langcache.planning.rules import IMPLICIT_S, Rules
from langcache.planning.usage import Usage
from langcache.providers.base import (
    MEDIA_TOKENS,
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
    result_content,
    text_content,
    without,
)
from langcache.providers.chat import FEWEST_OUTPUT_TOKENS, Chat
from langcache.providers.prices import REGIONAL
from langcache.providers.vertex import Vertex

_FUNCTIONS = "functionDeclarations"
# Google's stand-in. https://ai.google.dev/gemini-api/docs/thought-signatures
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
# The counts that have a price of their own, under genai-prices' names.
_MODALITIES = {
    ("promptTokensDetails", "AUDIO"): "input_audio_tokens",
    ("cacheTokensDetails", "AUDIO"): "cache_audio_read_tokens",
    ("candidatesTokensDetails", "AUDIO"): "output_audio_tokens",
    ("candidatesTokensDetails", "IMAGE"): "output_image_tokens",
}


def version(model: str) -> float:
    """Read a model's version. A name without one, such as gemini-flash-latest, counts as 3."""
    found = re.search(r"gemini-(\d(?:\.\d)?)", model)
    return float(found[1]) if found else 3.0


class OnGemini(Dialect):
    """What Gemini's dialects share."""

    name: ClassVar[str] = "google_genai"
    provider = "google_genai"
    hosts: ClassVar[re.Pattern[str] | None] = re.compile(r"\.googleapis\.com$")
    models: ClassVar[re.Pattern[str] | None] = re.compile(r"(^|/)gemini-")
    passes_markers = False
    warming_output = FEWEST_OUTPUT_TOKENS

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        if Vertex.at_home(endpoint):
            self.provider = self.price_list = Vertex.provider
            if endpoint.host != "aiplatform.googleapis.com" and version(self.model) >= 3:
                self.price_list += REGIONAL

    def read_rules(self) -> Rules:
        rules = Rules(
            ttls=(IMPLICIT_S,),
            min_tokens=4096 if version(self.model) >= 3 else 2048,
            usual_rates=Rates(input=1, read=0.1, output=5),
            # Gemini 4 bills the previous request's last 2,050 tokens again, unless as many follow.
            rounding=2050 if version(self.model) >= 4 else 1024,
            best_effort=True,
        )
        return self.with_profile(rules)


class GeminiChat(OnGemini, Chat):
    """Through Google's compatible endpoint, or a gateway, where a marker may make an object."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.passes_markers = self.passes_markers or not self.at_home(endpoint)

    @classmethod
    def suits(cls, model: str) -> bool:
        return "gemini" in model


class GoogleChat(GeminiChat):
    """Google's compatible endpoint itself. A gateway sees to thought signatures in its own way."""

    models = None

    def conform(self, body: Json, context: CallContext) -> tuple[Json, str | None]:
        # Only this turn's calls are checked, but they must look the same in later turns.
        messages = list(map(_signed, body["messages"]))
        if version(self.model) < 3 or messages == body["messages"]:
            return body, None
        change = "gave its tool calls Google's stand-in for a thought signature"
        return body | {"messages": messages}, change


class Gemini(OnGemini):
    """The dialect of Gemini's own generateContent API."""

    apis: ClassVar[tuple[str, ...]] = ("generate-content",)
    default_for = "generate-content"

    def split(self, body: Json) -> Items | None:
        if body.get("cachedContent"):
            return None
        system = body.get("systemInstruction")
        return {
            "tools": _declarations(body) or body.get("tools") or [],
            "system": [system] if system else [],
            "messages": body["contents"],
        }

    def parts(self, role: Role, item: Any) -> Iterator[Part]:
        if role == "tools":
            yield Part(index=0, kind="tool", content=item, name=item.get("name"))
            return
        from_model = item.get("role") == "model"
        speaker = "system" if role == "system" else "assistant" if from_model else "user"
        for index, raw in enumerate(item.get("parts") or [{}]):
            part = _part(index, speaker, raw)
            part.from_model = from_model
            yield part

    def settings(self, body: Json, has_media: bool) -> Json:
        return {"toolConfig": body["toolConfig"]} if body.get("toolConfig") else {}

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        orders = {index: edit.order for index, edit in edits.items() if edit.order}
        if not orders:
            return item
        parts = list(item["parts"])
        for index, order in orders.items():
            call = parts[index]["functionCall"]
            call = {**call, "args": in_order(call["args"], order)}
            parts[index] = {**parts[index], "functionCall": call}
        return {**item, "parts": parts}

    def assemble(self, body: Json, items: Items) -> Json:
        body = body | {"contents": items["messages"]}
        if items["tools"]:
            grouped = _declarations(body) is not None
            body["tools"] = [{_FUNCTIONS: items["tools"]}] if grouped else items["tools"]
        if items["system"]:
            body["systemInstruction"] = items["system"][0]
        return body

    def join(self, body: Json, items: Items, controls: Controls) -> Written:
        return Written(self.assemble(body, items))

    def reply(self) -> Reply:
        return GeminiReply(self.model)

    def warming(self, body: Json) -> Json:
        config = without(body.get("generationConfig") or {}, "candidateCount")
        return body | {"generationConfig": config | {"maxOutputTokens": self.warming_output}}

    def billed_extra(self, body: Json) -> str | None:
        if any(tool.keys() != {_FUNCTIONS} for tool in body.get("tools") or ()):
            return "server tool"
        return "guardrail" if body.get("modelArmorConfig") else None


def _signed(message: Json) -> Json:
    """Of parallel calls, only the first has a signature. ChatOpenAI does not keep it."""
    if not (calls := message.get("tool_calls")):
        return message
    return message | {"tool_calls": [{"extra_content": _NO_SIGNATURE} | calls[0], *calls[1:]]}


def _declarations(body: Json) -> list[Json] | None:
    """The functions, where they are all the tools and stand in one group."""
    tools: list[Json] = body.get("tools") or []
    return tools[0][_FUNCTIONS] if len(tools) == 1 and tools[0].keys() == {_FUNCTIONS} else None


def _part(index: int, speaker: str, raw: Json) -> Part:
    if raw.get("thought"):
        return Part(index=index, kind="thinking", content=raw)
    if (text := raw.get("text")) is not None:
        return Part(index=index, kind="text", content=text_content(speaker, text), text=text)
    if call := raw.get("functionCall"):
        content = call_content(call.get("id"), call.get("name"), call.get("args"))
        return Part(index=index, kind="call", content=content, arguments=call.get("args"))
    if (result := raw.get("functionResponse")) and not result.get("parts"):
        value = result.get("response") or {}
        value = value["output"] if value.keys() == {"output"} else value
        content = result_content(result.get("id") or result.get("name"), value)
        return Part(
            index=index,
            kind="result",
            content=content,
            text=value if isinstance(value, str) else None,
        )
    if result or "inlineData" in raw or "fileData" in raw:
        return Part(index=index, kind="media", content=raw, tokens=MEDIA_TOKENS)
    return Part(index=index, kind="other", content=raw)


class GeminiReply(Reply):
    """A reply of generateContent, or its stream."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._counts: Json = {}
        self._queries: set[str] = set()
        self._used_maps = False

    def feed(self, event: Json) -> None:
        self._counts |= event.get("usageMetadata") or {}
        self.id = event.get("responseId") or self.id
        self.finished |= bool((event.get("promptFeedback") or {}).get("blockReason"))
        for candidate in event.get("candidates") or ():
            self.finished |= bool(candidate.get("finishReason"))
            if grounding := candidate.get("groundingMetadata"):
                self._queries.update(filter(None, grounding.get("webSearchQueries") or ()))
                self._used_maps |= any("maps" in c for c in grounding.get("groundingChunks") or ())
            for part in (candidate.get("content") or {}).get("parts") or ():
                self.tool = self.tool or (part.get("functionCall") or {}).get("name")
        self.finished &= "error" not in event

    def usage(self) -> Usage | None:
        counts = self._counts
        if "promptTokenCount" not in counts:
            return None
        from_tools = counts.get("toolUsePromptTokenCount", 0)
        tier = counts.get("serviceTier") or counts.get("trafficType", "").removeprefix("ON_DEMAND_")
        # Each query is billed from Gemini 3 on, and before that each grounded prompt.
        # https://ai.google.dev/gemini-api/docs/pricing
        searches = len(self._queries) if version(self._model) >= 3 else int(bool(self._queries))
        fees = {"web_searches": searches, "maps_searches": int(self._used_maps)}
        return Usage(
            input=counts["promptTokenCount"] + from_tools,
            output=counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
            # A count of 0 is left out, and a stream may give none before its end.
            read=counts.get("cachedContentTokenCount", 0 if self.finished else None),
            extras={name: count for name, count in fees.items() if count}
            | {
                name: detail["tokenCount"]
                for (field, modality), name in _MODALITIES.items()
                for detail in counts.get(field, ())
                if detail.get("modality") == modality and detail.get("tokenCount")
            },
            tier={"service_tier": tier.lower()} if tier else {},
            several_passes=from_tools > 0,
        )
