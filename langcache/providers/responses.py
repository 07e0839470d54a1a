"""The Responses format. By itself it places no marker."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from langcache.planning.prompt import CHARS_PER_TOKEN, Kind, Role
from langcache.planning.usage import Usage
from langcache.providers.base import Controls, Edit, Items, Json, Part, Reply, without
from langcache.providers.chat import FEWEST_OUTPUT_TOKENS, Chat, ChatReply, call_part, edit_call

_KINDS: dict[str, Kind] = {"reasoning": "thinking", "compaction": "summary"}
_FROM_CALLER = ("_output", "_response", "_update", "additional_tools")
_INSTRUCTIONS = "instructions"
# Hosted tools that have a fee. https://developers.openai.com/api/docs/pricing#built-in-tools
_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    "image_generation_call": "generated_images",
}
_FREE_ACTIONS = ("open_page", "find_in_page")
_UNFINISHED = ("in_progress", "queued", "failed", "cancelled")


class Responses(Chat):
    """The base of every dialect in the Responses format."""

    apis: ClassVar[tuple[str, ...]] = ("responses",)
    history_key = "input"
    text_type = "input_text"
    setting_names: tuple[str, ...] = ("parallel_tool_calls", "text", "reasoning")
    instructions_last = False
    """The model reads top-level `instructions` after `input`, and never caches them."""

    def split(self, body: Json) -> Items | None:
        if any(map(body.get, ("previous_response_id", "conversation", "prompt"))):
            return None
        items = super().split(body) if isinstance(body.get("input"), list) else None
        if items and body.get(_INSTRUCTIONS) and not self.instructions_last:
            items["system"].insert(0, {"type": _INSTRUCTIONS, "text": body[_INSTRUCTIONS]})
        return items

    def uncached_tokens(self, body: Json) -> int:
        return len(body.get(_INSTRUCTIONS) or "") // CHARS_PER_TOKEN * self.instructions_last

    def message_parts(self, message: Json) -> Iterator[Part]:
        kind = message.get("type", "message")
        if kind == "message":
            yield from self.content_parts(message["role"], message.get("content"), None)
        elif kind == "function_call_output":
            yield from self.content_parts("tool", message["output"], message["call_id"])
        elif kind == "function_call":
            yield call_part(-1, message["call_id"], message)
        elif kind == _INSTRUCTIONS:
            yield Part(index=0, kind="text", content=message, text=message["text"])
        else:
            from_model = not kind.endswith(_FROM_CALLER)
            yield Part(
                index=0, kind=_KINDS.get(kind, "other"), content=message, from_model=from_model
            )

    def edit(self, role: Role, item: Any, edits: Mapping[int, Edit]) -> Any:
        item = super().edit(role, item, edits)
        if item.get("type") == "function_call_output" and item["output"]:
            item["output"] = self.edit_content(item["output"], edits)
        return edit_call(item, edits[-1]) if -1 in edits else item

    def assemble(self, body: Json, items: Items) -> Json:
        system = items["system"]
        if system and system[0].get("type") == _INSTRUCTIONS:
            body, system = body | {_INSTRUCTIONS: system[0]["text"]}, system[1:]
        elif body.get(_INSTRUCTIONS) and not self.instructions_last:  # all of them have moved
            body = without(body, _INSTRUCTIONS)
        return super().assemble(body, items | {"system": system})

    def request_fields(self, body: Json, controls: Controls) -> Json:
        return {}

    def reply(self) -> Reply:
        return ResponsesReply(self)

    def warming(self, body: Json) -> Json:
        return without(body, "stream", "stream_options", "background") | {
            "max_output_tokens": FEWEST_OUTPUT_TOKENS,
            "store": False,
        }


class ResponsesReply(ChatReply):
    """A reply of the Responses API, whose last event holds all of it."""

    _output: Sequence[Json] = ()

    def feed(self, event: Json) -> None:
        response = event.get("response") or event
        if "output" not in response and "usage" not in response:
            return
        self.id = response.get("id")
        self.counts = response.get("usage") or self.counts
        self.model = response.get("model") or self.model
        self.tier = response.get("service_tier") or self.tier
        self.finished = response.get("status") not in _UNFINISHED
        self.miss_reason = (response.get("prompt_cache_diagnostics") or {}).get("reason")
        self._output = output = response.get("output") or ()
        calls = (item["name"] for item in output if item.get("type") == "function_call")
        self.tool = next(calls, None)

    def usage(self) -> Usage | None:
        usage = self.read_usage("input_tokens", "output_tokens")
        for item in self._output:
            if usage and (unit := _FEES.get(item.get("type", ""))):
                usage.several_passes = True
                if (item.get("action") or {}).get("type") not in _FREE_ACTIONS:
                    usage.extras[unit] = usage.extras.get(unit, 0) + 1
        return usage
