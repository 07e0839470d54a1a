"""OpenAI's Responses API."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from cachetools import LRUCache
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from langcache.testing.endpoint import Turn, pieces, sse
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Block, Prompt, dumps, tokens, without
from langcache.testing.rules import gpt
from langcache.testing.wire import openai
from langcache.testing.wire.openai_updates import UPDATES, Configuration, update_block

STORED_CHARS = 32_000_000
MISS_REASONS = {"system": "input", "messages": "input", "parallel_tool_calls": "tools"}


class Responses(openai.OpenAIStyle):
    """The Responses endpoint."""

    id_prefix = "resp_"
    fields = frozenset({*ResponseCreateParamsBase.__annotations__, *openai.UNLISTED})
    markable = ("input_text", "input_image", "input_file", "input_audio")
    max_call_id = 64

    @cached_property
    def stored(self) -> LRUCache[str, list[Block]]:
        """The histories that `previous_response_id` can continue."""
        return LRUCache(STORED_CHARS, lambda blocks: min(STORED_CHARS, _size(blocks)))

    def read(self, request: Exchange) -> Prompt:
        body = request.body
        self.check_fields(body)
        blocks = self.tool_blocks(body)
        instructions = body.get("instructions") or ""
        trailing = gpt.renders_instructions_last(request.model)
        if instructions and not trailing:
            blocks.append(Block("system", "developer", "instructions", instructions))
        blocks += self._history(body.get("previous_response_id"))
        items = body["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        self._add(blocks, items, body)
        _check_reasoning_is_followed(items)
        _check_tool_pairs(blocks)
        text, effort = body.get("text") or {}, (body.get("reasoning") or {}).get("effort")
        current = Configuration(body, blocks, effort)
        prompt = Prompt(
            request.model,
            self.provider,
            blocks,
            openai.settings(body, text.get("format"), effort, text.get("verbosity")),
            stream=bool(body.get("stream")),
            max_tokens=body.get("max_output_tokens"),
            forced_tool=openai.chosen_tool(body, current.offered),
            tools=list(current.offered),
            schema=openai.output_schema(text.get("format")),
            thinks=current.effort not in (None, "none"),
            uncached_tokens=tokens(len(instructions)) if trailing else 0,
        )
        if prompt.max_tokens is not None and prompt.max_tokens < 16:
            raise ApiError("Invalid 'max_output_tokens': expected a value >= 16.")
        gpt.check_controls(body, prompt, responses=True)
        if _prewarms(body):
            prompt.max_tokens = 0
        return prompt

    def _history(self, previous: str | None) -> list[Block]:
        if previous and previous not in self.stored:
            message = f"Previous response with id '{previous}' not found."
            raise ApiError(message, code="previous_response_not_found")
        return self.stored[previous] if previous else []

    def _add(self, blocks: list[Block], items: list[Json], body: Json) -> None:
        for index, item in enumerate(items):
            parts = self._item_blocks(item, f"input[{index}]", body)
            openai.add_message(blocks, parts, len(blocks), item.get("call_id") or "")

    def _item_blocks(self, item: Json, path: str, body: Json) -> list[Block]:
        self.check_unmarked(item, path)
        self.check_call_id(item.get("call_id") or "", f"{path}.call_id")
        match item.get("type", "message"):
            case "message":
                self._check_part_types(item["content"], item["role"], f"{path}.content")
                return self.content_blocks(item["content"], item["role"], f"{path}.content", body)
            case "function_call":
                return [
                    Block("messages", "assistant", "tool_use", item["name"] + item["arguments"])
                ]
            case "function_call_output":
                self._check_part_types(item["output"], "tool", f"{path}.output")
                return self.content_blocks(item["output"] or "", "tool", f"{path}.output", body)
            case "reasoning":
                self._check_reasoning(item)
                text = "".join(part["text"] for part in item.get("summary", ()))
                return [Block("messages", "assistant", "reasoning", text)]
            case kind if kind in UPDATES:
                return [update_block(item, path, body)]
            case kind:
                return [Block("messages", "assistant", kind, dumps(without(item, "id", "status")))]

    def _check_part_types(self, content: str | list[Json], role: str, path: str) -> None:
        allowed = ("output_text", "refusal") if role == "assistant" else self.markable
        for index, part in enumerate([] if isinstance(content, str) else content):
            if part["type"] not in allowed:
                message = f"Invalid value: '{part['type']}'. Supported values are: {allowed}."
                raise ApiError(message, code="invalid_value", param=f"{path}[{index}]")

    def _check_reasoning(self, item: Json) -> None:
        if self.assume.any_signature_is_valid:
            return
        name, encrypted = item.get("id", ""), item.get("encrypted_content")
        if encrypted and not encrypted.startswith(f"gAAAA-{self.provider}-"):
            message = f"The encrypted content for item {name} could not be verified."
            raise ApiError(message, code="invalid_encrypted_content")
        if not encrypted and not name.startswith(f"rs_{self.provider}_"):
            raise ApiError(
                f"Item with id '{name}' not found.", 404, code="not_found", param="input"
            )

    def conclude(self, turn: Turn) -> None:
        body = turn.request.body
        if earlier := (body.get("prompt_cache_options") or {}).get("comparison_response_id"):
            turn.extras["prompt_cache_diagnostics"] = self._diagnose(turn, earlier)
        self.comparisons.remember(turn.id, turn.prompt)
        if body.get("store") is not False:
            history = [
                replace(block, ttl=None) if block.ttl else block
                for block in turn.prompt.blocks
                if block.kind not in ("tool", "instructions")
            ]
            self._add(history, list(self._output(turn)), body)
            self.stored[turn.id] = history

    def _diagnose(self, turn: Turn, earlier: str) -> Json:
        found = self.comparisons.compare(earlier, turn.prompt)
        if found is None:
            return {"type": "comparison_response_not_found"}
        changed, size = found
        if changed is None:
            return {"type": "cache_hit" if turn.usage.read else "unavailable"}
        return {
            "type": "cache_miss",
            "reason": f"{MISS_REASONS.get(changed, changed)}_changed",
            "cache_missed_tokens": max(0, size - turn.usage.read),
        }

    def _output(self, turn: Turn) -> Iterator[Json]:
        reply, serial = turn.reply, turn.id.removeprefix(self.id_prefix)
        if reply.thinking is not None:
            yield {
                "type": "reasoning",
                "id": f"rs_{self.provider}_{serial}",
                "summary": [{"type": "summary_text", "text": reply.thinking}],
                "encrypted_content": f"gAAAA-{self.provider}-{serial}",
            }
        if reply.text:
            yield {
                "type": "message",
                "id": f"msg_{serial}",
                "role": "assistant",
                "status": "completed",
                "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
            }
        for index, call in enumerate(reply.tool_calls):
            yield {
                "type": "function_call",
                "id": f"fc_{serial}{index}",
                "call_id": call["id"],
                "name": call["name"],
                "arguments": dumps(call["args"]),
                "status": "completed",
            }

    def response(self, turn: Turn) -> Json:
        body = turn.request.body
        incomplete = turn.reply.truncated and not _prewarms(body)
        return {
            "id": turn.id,
            "object": "response",
            "created_at": int(turn.request.at),
            "model": turn.prompt.model,
            "status": "incomplete" if incomplete else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if incomplete else None,
            "output": list(self._output(turn)),
            "parallel_tool_calls": body.get("parallel_tool_calls", True),
            "tool_choice": body.get("tool_choice", "auto"),
            "tools": body.get("tools", []),
            "text": {"format": {"type": "text"}, **(body.get("text") or {})},
            "service_tier": openai.service_tier(body),
            "usage": _usage(turn),
            **turn.extras,
        }

    def events(self, turn: Turn) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(_stream(self.response(turn))):
            name = f"response.{kind}"
            yield sse({"type": name, "sequence_number": number, **fields}, name)

    def error_event(self) -> bytes:
        error = self.error(ApiError("The server had an error.", 500, code="server_error"))
        return sse({"type": "error", **error, "sequence_number": 0}, "error")

    def overflow(self, size: int, window: int) -> ApiError:
        return ApiError(
            "Your input exceeds the context window of this model. Please adjust your input and "
            "try again.",
            code="context_length_exceeded",
            param="input",
        )


def _prewarms(body: Json) -> bool:
    return bool((body.get("prompt_cache_options") or {}).get("prewarm"))


def _size(blocks: list[Block]) -> int:
    return sum(len(block.text) + 200 for block in blocks)


def _check_reasoning_is_followed(items: list[Json]) -> None:
    """Reasoning with an id needs the output that it led to, which may have lost its own id.

    Recorded: an assistant message with neither a type nor an id does not pass for that output.
    """
    for item, after in pairwise([*items, {}]):
        if item.get("type") != "reasoning" or not item.get("id"):
            continue
        kind = after.get("type", "")
        by_model = after.get("role", "assistant") == "assistant" and not kind.endswith("_output")
        if not (by_model and (kind or after.get("id"))) or kind in UPDATES:
            raise ApiError(
                f"Item '{item['id']}' of type 'reasoning' was provided without its required "
                "following item.",
                param="input",
            )


def _check_tool_pairs(blocks: list[Block]) -> None:
    """An id may be answered twice: LangChain sends a call only once if its id is reused."""
    called, waiting = set(), set()
    for block in blocks:
        if block.kind == "tool_use":
            called.add(block.label)
            waiting.add(block.label)
        elif block.role == "tool" and block.label:
            if block.label not in called:
                call_id = block.label.split()[-1]
                raise ApiError(
                    f"No tool call found for function call output with call_id {call_id}."
                )
            waiting.discard(block.label)
    for label in waiting:
        raise ApiError(f"No tool output found for function call {label.split()[-1]}.")


def _usage(turn: Turn) -> Json:
    usage = turn.usage
    details: Json = {"cached_tokens": usage.read, "cache_write_tokens": usage.write}
    if gpt.takes_breakpoints(turn.prompt.model):
        details["cache_write_tokens_details"] = {
            "ttl_30m_tokens": usage.write - usage.long_write,
            "ttl_12h_tokens": usage.long_write,
        }
    return {
        "input_tokens": usage.input,
        "input_tokens_details": details,
        "output_tokens": turn.reply.tokens,
        "output_tokens_details": {"reasoning_tokens": tokens(len(turn.reply.thinking or ""))},
        "total_tokens": usage.input + turn.reply.tokens,
    }


def _stream(response: Json) -> Iterator[tuple[str, Json]]:
    yield (
        "created",
        {"response": {**response, "status": "in_progress", "output": [], "usage": None}},
    )
    for index, item in enumerate(response["output"]):
        empty: Json = {"message": {"content": []}, "function_call": {"arguments": ""}}
        opening = without(item, "encrypted_content") | empty.get(item["type"], {"summary": []})
        yield "output_item.added", {"output_index": index, "item": opening}
        for kind, fields in _item_events(item):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        for piece in pieces(item["arguments"]):
            yield "function_call_arguments.delta", {"delta": piece}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
        return
    if item["type"] == "message":
        part, place = item["content"][0], {"content_index": 0}
        part_event, text_event = "content_part", "output_text"
    else:
        part, place = item["summary"][0], {"summary_index": 0}
        part_event, text_event = "reasoning_summary_part", "reasoning_summary_text"
    yield f"{part_event}.added", {**place, "part": {**part, "text": ""}}
    for piece in pieces(part["text"]):
        yield f"{text_event}.delta", {**place, "delta": piece}
    yield f"{text_event}.done", {**place, "text": part["text"]}
    yield f"{part_event}.done", {**place, "part": part}
