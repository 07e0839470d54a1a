"""How a call's arguments constrain its reply, and why a reply ended, in every provider's words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from langchain_core.messages import BaseMessage

Ending = Literal["complete", "output_limit", "context_window", "refusal", "flawed", "error"]
"""A flawed reply is the model's failure at this request, and an error is the server's."""

THINKING = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoning_content"})
STOP_REASONS = frozenset({"stop_reason", "stopReason", "finish_reason"})
"""Each model class sets one in a reply's metadata."""
_STOP_FIELDS = (*STOP_REASONS, "status")  # the last is the Responses API's
_FINISH_SIGNALS = (*_STOP_FIELDS, "normalized_finish_reason", "finish_state")
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("model_context_window_exceeded", "model_length"), "context_window"),
    **dict.fromkeys(("refusal", "content_filter", "content_filtered", "sensitive"), "refusal"),
    **dict.fromkeys(("guardrail_intervened", "safety", "image_safety", "model_armor"), "refusal"),
    **dict.fromkeys(("prohibited_content", "image_prohibited_content", "blocklist"), "refusal"),
    **dict.fromkeys(("recitation", "image_recitation", "spii", "escalation"), "refusal"),
    **dict.fromkeys(("malformed_function_call", "malformed_response", "language"), "flawed"),
    **dict.fromkeys(("malformed_tool_use", "malformed_model_output", "no_image"), "flawed"),
    **dict.fromkeys(("unexpected_tool_call", "too_many_tool_calls", "other"), "flawed"),
    **dict.fromkeys(("missing_thought_signature", "image_other"), "flawed"),
    **dict.fromkeys(("error", "failed", "network_error", "insufficient_system_resource"), "error"),
    **dict.fromkeys(("max_tokens", "length", "incomplete"), "output_limit"),
}
"""The first that fits is the one, since a reply may give a general reason and a specific one."""
_FORMATS = (
    *("response_format", "output_format", "text_format"),
    *("response_json_schema", "response_schema", "response_mime_type"),
)
_LIMITS = frozenset({"enum", "const", "format", "pattern", "maxLength"})


def ending(reply: BaseMessage) -> Ending:
    """Tell how a reply ended."""
    return finish_of(reply.additional_kwargs | reply.response_metadata)[0]


def finish_of(metadata: Mapping[str, Any]) -> tuple[Ending, str]:
    """Tell how a reply with this metadata ended, and the provider's word for that."""
    if blocked := _block_reason(metadata):
        return "refusal", str(getattr(blocked, "value", blocked))
    said = [*map(metadata.get, (*_STOP_FIELDS, "native_finish_reason"))]
    said += [(metadata.get("incomplete_details") or {}).get("reason")]
    said += ["refusal"] if metadata.get("refusal") else []
    # Google's compatible endpoint gives two at once, as "content_filter: SAFETY".
    words = {word.lower(): word for each in said for word in str(each).split(": ")}
    found = ((kind, words[word]) for word, kind in _ENDINGS.items() if word in words)
    return next(found, ("complete", ""))


def has_finish_signal(metadata: Mapping[str, Any]) -> bool:
    """Whether a chunk's metadata says that its stream ends as the provider meant it to."""
    return bool(_block_reason(metadata) or any(map(metadata.get, _FINISH_SIGNALS)))


def _block_reason(metadata: Mapping[str, Any]) -> object:
    return (metadata.get("prompt_feedback") or {}).get("block_reason")  # Gemini


def reports_error(metadata: Mapping[str, Any]) -> bool:
    """Whether a chunk's metadata says that the server failed in mid-stream."""
    return metadata.get("finish_reason") == "error"  # OpenRouter's only sign of one


class TextField(NamedTuple):
    """A field that can hold any text, in a reply whose form is fixed."""

    name: str
    """With its path, if it is nested."""
    tool: str | None = None
    """The tool whose argument it is, or `None` for a field of the output format."""

    def read(self, reply: BaseMessage) -> str:
        """Read the longest text in the form, or the reply's own if the host ignored the form."""
        calls, text = getattr(reply, "tool_calls", None), reply.text.strip()
        value = calls[0]["args"] if calls else _parsed(text)
        if not isinstance(value, dict):
            return text
        return max(_strings(value), key=len, default="").strip()


def allows_text(arguments: Mapping[str, Any]) -> bool:
    """Whether a reply may be plain text, as the arguments force no tool call or format."""
    return not (_forces_tool(arguments) or _formats(arguments))


def text_field(arguments: Mapping[str, Any]) -> TextField | None:
    """Find where free text fits in the form that the arguments force, if there is such a place."""
    if not _forces_tool(arguments):
        name = _free_text(_formats(arguments))
        return TextField(name) if name else None
    choice = arguments["tool_choice"]
    chosen = _find(choice, "name") or choice
    tools = {str(_find(tool, "name")): tool for tool in arguments.get("tools") or ()}
    # An agent's tool for its structured answer comes last.
    for tool in [chosen] if isinstance(chosen, str) and chosen in tools else reversed(tools):
        if name := _free_text(tools[tool]):
            return TextField(name, tool)
    return None


def _forces_tool(arguments: Mapping[str, Any]) -> bool:
    choice = arguments.get("tool_choice")
    kind = choice.get("type", next(iter(choice), None)) if isinstance(choice, dict) else choice
    return kind not in (None, False, "auto", "none")


def _formats(arguments: Mapping[str, Any]) -> list[object]:
    nested = [
        each for name in ("output_config", "text") if isinstance(each := arguments.get(name), dict)
    ]
    formats = [each.get("format") or each.get("textFormat") for each in nested]
    return [*filter(None, [*formats, *map(arguments.get, _FORMATS)])]


def _find(value: object, key: str) -> object:
    """The outermost value under `key`. Each provider wraps a schema or a tool in its own way."""
    queue = [value]
    for each in queue:
        if isinstance(each, type) and hasattr(each, "model_json_schema"):
            each = each.model_json_schema()
        each = _parsed(each) if isinstance(each, str) else each
        if isinstance(each, dict) and key in each:
            return each[key]
        queue += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return None


def _free_text(holder: object) -> str | None:
    """The path of the shallowest string in a schema that may be any text."""
    defined, followed = _find(holder, "$defs"), set()
    queue: list[tuple[str, Any]] = [("", {"properties": _find(holder, "properties")})]
    for path, schema in queue:
        if not isinstance(schema, dict):
            continue
        if schema.get("type") in ("string", ["string", "null"]) and _LIMITS.isdisjoint(schema):
            return path.removeprefix(".")
        name = str(schema.get("$ref")).rpartition("/")[2]
        if isinstance(defined, dict) and name not in followed:
            followed.add(name)
            queue.append((path, defined.get(name)))
        queue += [(path, option) for option in schema.get("anyOf", ())]
        queue += [(f"{path}.{key}", each) for key, each in (schema.get("properties") or {}).items()]
        queue.append((f"{path}[0]", schema.get("items")))
    return None


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _parsed(text: str) -> object:
    try:
        return json.loads(text) if text.startswith("{") else None
    except ValueError:
        return None
