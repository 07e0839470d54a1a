"""Bedrock's Converse API. A request is put into Anthropic's format, whose rules then apply."""

import json
import re
from collections.abc import Callable, Iterator

from langcache.testing.endpoint import Turn, pieces
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.faults import holds
from langcache.testing.prompt import Prompt, dumps, without
from langcache.testing.wire import aws, messages
from langcache.testing.wire.messages_request import extra_input

TOOL_ID = re.compile(r"[a-zA-Z0-9_.:-]{1,64}")


class Converse(aws.Bedrock):
    """Bedrock's Converse endpoint."""

    call_prefix = "tooluse_"

    def messages_body(self, request: Exchange) -> Json:
        body, model = request.body, request.model
        config = body.get("toolConfig") or {}
        if not config and any(holds(m["content"], "toolUse") for m in body["messages"]):
            raise ApiError(
                "The toolConfig field must be defined when using toolUse and toolResult content "
                "blocks."
            )
        if "claude" not in model and holds(config if "nova" in model else body, "cachePoint"):
            raise ApiError("Malformed input request: extraneous key [cachePoint] is not permitted")
        if body["messages"] and body["messages"][-1]["role"] == "system":
            raise ApiError("A conversation must end with a user message.")
        return _translated(body, model)

    def read(self, request: Exchange) -> Prompt:
        prompt = super().read(request)
        if "nova" in prompt.model:  # recorded: a change of tool choice rewrites all of its cache
            prompt.settings["tools"] |= prompt.settings["messages"]
        return prompt

    def response(self, turn: Turn) -> Json:
        content = [_reply_block(block) for block in messages.content(turn)]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": messages.stop_reason(turn),
            **_asked_for(turn),
            **_metadata(turn),
        }

    def events(self, turn: Turn) -> Iterator[bytes]:
        yield aws.event("messageStart", {"role": "assistant"})
        for index, block in enumerate(messages.content(turn)):
            place = {"contentBlockIndex": index}
            if block["type"] == "tool_use":
                start = {"toolUse": {"toolUseId": block["id"], "name": block["name"]}}
                yield aws.event("contentBlockStart", {**place, "start": start})
            for delta in _deltas(block):
                yield aws.event("contentBlockDelta", {**place, "delta": delta})
            yield aws.event("contentBlockStop", place)
        yield aws.event(
            "messageStop", {"stopReason": messages.stop_reason(turn), **_asked_for(turn)}
        )
        yield aws.event("metadata", _metadata(turn))


def _translated(body: Json, model: str) -> Json:
    config = body.get("toolConfig") or {}
    translated = {
        "max_tokens": (body.get("inferenceConfig") or {}).get("maxTokens", 64_000),
        "tools": _marked(config.get("tools", []), _tool, model),
        "system": _marked(body.get("system") or [], _block, model),
        "messages": [
            {"role": message["role"], "content": _marked(message["content"], _block, model)}
            for message in body["messages"]
        ],
    }
    if "claude" in model:  # other makers' fields, such as `reasoning_effort`, are their own
        translated |= body.get("additionalModelRequestFields") or {}
    for kind, choice in (config.get("toolChoice") or {}).items():
        translated["tool_choice"] = {"type": kind, **choice}
    if text_format := (body.get("outputConfig") or {}).get("textFormat"):
        schema = json.loads(text_format["structure"]["jsonSchema"]["schema"])
        translated["output_format"] = {"schema": schema}
    return translated


def _marked(elements: list[Json], translate: Callable[[Json], Json], model: str) -> list[Json]:
    """Translate a list, turning each cache point into a marker on the element before it."""
    blocks: list[Json] = []
    for element in elements:
        if len(element) != 1:
            raise ApiError(f"Only one of the following keys can be set: {', '.join(element)}")
        if "cachePoint" not in element:
            blocks.append(translate(element))
            continue
        point = element["cachePoint"]
        if point["type"] != "default":
            raise ApiError("cachePoint.type: Member must satisfy enum value set: [default]")
        if not blocks or "cache_control" in blocks[-1]:
            raise ApiError("There is nothing available to cache. Please remove the cachePoint.")
        media = blocks[-1].get("format")
        if media and not ("claude" in model and media in ("image", "pdf")):
            raise ApiError(f"A cachePoint cannot follow a block of type {media}.")
        blocks[-1]["cache_control"] = {**point, "type": "ephemeral"}
    return blocks


def _tool(tool: Json) -> Json:
    if "toolSpec" not in tool:
        return {"name": "", **tool}
    spec = tool["toolSpec"]
    return {**without(spec, "inputSchema"), "input_schema": spec["inputSchema"]["json"]}


def _block(element: Json) -> Json:
    ((kind, value),) = element.items()
    match kind:
        case "text" if value.isspace():  # recorded: Converse takes what the Messages API refuses
            return {"type": "whitespace", "text": value}
        case "text" | "json":
            return {"type": "text", "text": value if kind == "text" else dumps(value)}
        case "toolUse":
            call = {"id": _tool_id(value), "name": value["name"], "input": value["input"]}
            return {"type": "tool_use", **call}
        case "toolResult":
            return {
                "type": "tool_result",
                "tool_use_id": _tool_id(value),
                "content": [_block(part) for part in value["content"]],
                "is_error": value.get("status") == "error",
            }
        case "toolAddition" | "toolRemoval":
            tool = {"type": "tool_reference", **value["tool"]}
            return {"type": f"tool_{kind.removeprefix('tool').lower()}", "tool": tool}
        case "reasoningContent" if "reasoningText" in value:
            text, signature = (
                value["reasoningText"]["text"],
                value["reasoningText"].get("signature"),
            )
            return {"type": "thinking", "thinking": text, "signature": signature or ""}
        case "reasoningContent":
            return {"type": "redacted_thinking", "data": value["redactedContent"]}
        case "image" | "document" | "video" | "audio":
            return {
                "type": "image" if kind == "image" else "document",
                "format": value.get("format", "txt") if kind == "document" else kind,
                "source": {"type": "text" if "text" in value["source"] else "base64", **value},
            }
        case "cachePoint" | "cache_control":
            raise extra_input(f"content.{kind}")
    return {"type": kind, "value": value}


def _tool_id(value: Json) -> str:
    if not TOOL_ID.fullmatch(value["toolUseId"]):
        raise ApiError(f"toolUseId: Member must satisfy regular expression {TOOL_ID.pattern}")
    return re.sub("[.:]", "_", value["toolUseId"])


def _reply_block(block: Json) -> Json:
    if block["type"] == "text":
        return {"text": block["text"]}
    if block["type"] == "thinking":
        text = {"text": block["thinking"], "signature": block["signature"]}
        return {"reasoningContent": {"reasoningText": text}}
    return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}


def _deltas(block: Json) -> list[Json]:
    if block["type"] == "text":
        return [{"text": piece} for piece in pieces(block["text"])]
    if block["type"] == "tool_use":
        return [{"toolUse": {"input": piece}} for piece in pieces(dumps(block["input"]))]
    parts = [*({"text": p} for p in pieces(block["thinking"])), {"signature": block["signature"]}]
    return [{"reasoningContent": part} for part in parts]


def _asked_for(turn: Turn) -> Json:
    """Claude's own fields, such as `input_transformations`, come back only on request."""
    paths = turn.request.body.get("additionalModelResponseFieldPaths") or ()
    fields = {name: value for name, value in turn.extras.items() if f"/{name}" in paths}
    return {"additionalModelResponseFields": fields} if fields else {}


def _metadata(turn: Turn) -> Json:
    usage = turn.usage
    counts: Json = {
        "inputTokens": usage.plain,
        "outputTokens": turn.reply.tokens,
        "totalTokens": usage.input + turn.reply.tokens,
    }
    for name, count in {"Read": usage.read, "Write": usage.write}.items():
        counts[f"cache{name}InputTokens"] = counts[f"cache{name}InputTokenCount"] = count
    if usage.write:
        writes = {"1h": usage.long_write, "5m": usage.write - usage.long_write}
        counts["cacheDetails"] = [{"ttl": ttl, "inputTokens": n} for ttl, n in writes.items() if n]
    return {"usage": counts, "metrics": {"latencyMs": int(1000 * (turn.at.ended - turn.at.start))}}
