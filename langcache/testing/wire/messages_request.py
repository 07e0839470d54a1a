"""Reads and checks a request in the format of Anthropic's Messages API."""

import re
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

from langcache.testing.endpoint import forced_tool
from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, Prompt, canonical, dumps, media, without
from langcache.testing.rules import thinking
from langcache.testing.rules.claude import check_markers, claude
from langcache.testing.rules.store import Assumptions
from langcache.testing.wire import system_messages
from langcache.testing.wire.system_messages import TOOL_CHANGES, ToolSet

FOREIGN = ("prompt_cache_breakpoint", "cachePoint")
UNMARKABLE = (*thinking.THINKING, "fallback", "mcp_tool_listing", "turn_scoped", "effort")
FOREIGN_TYPES = ("reasoning", "reasoning_content", "function_call", "image_url", "input_text")
TOOL_ID = re.compile(r"[a-zA-Z0-9_-]+")


def read_messages(
    body: Json, model: str, scope: str, assume: Assumptions, betas: Collection[str] = ()
) -> Prompt:
    """Check a request, and read the prompt that the model would see."""
    system_messages.check_system_messages(body, model, scope, betas)
    tools = ToolSet(body.get("tools") or [])
    blocks = list(_blocks(body, tools))
    _check_tool_pairs([block for block in blocks if block.kind != "effort"])
    _check_server_calls(body["messages"])
    mark_last(blocks, body.get("cache_control"))
    choice, output = body.get("tool_choice") or {}, body.get("output_config") or {}
    mode = _thinking_mode(body, model)
    prompt = Prompt(model, scope, _visible(blocks), stream=bool(body.get("stream")))
    prompt.max_tokens, prompt.tools = body["max_tokens"], list(tools.offered)
    # Adaptive thinking may skip any turn. Unasked, the fake thinks only where that binds it.
    prompt.thinks = mode != "disabled" if body.get("thinking") else claude(model).binds_thinking
    if mode == "between_tools":  # only the notes between tool calls come back as thinking
        prompt.thinks = bool(tools.defined)
    prompt.schema = (output.get("format") or body.get("output_format") or {}).get("schema")
    if choice.get("type") in ("any", "tool"):
        schemas = {name: tool.get("input_schema", {}) for name, tool in tools.offered.items()}
        prompt.forced_tool = forced_tool(schemas, choice.get("name"))
    _check_options(prompt, mode)
    if mode == "enabled":
        _check_budget(prompt, body["thinking"]["budget_tokens"], assume)
    _check_binding(prompt, body.get("thinking") or {}, assume, betas)
    thinking.strip_old(prompt)
    _clear(prompt)
    prompt.settings = _settings(body, prompt, assume)
    if not any(block.kind == "tool" for block in blocks):  # the first tool changes the opening
        prompt.settings["tools"]["inline"] = len(tools.defined) > len(body.get("tools") or ())
    return prompt


def extra_input(path: str) -> ApiError:
    """Make the error for a field that the API does not have."""
    return ApiError(f"{path}: Extra inputs are not permitted")


def _thinking_mode(body: Json, model: str) -> str:
    if body.get("thinking") is None:
        return "adaptive" if claude(model).thinks_by_default else "disabled"
    if "type" not in body["thinking"]:
        raise ApiError("thinking.type: Field required")
    return str(body["thinking"]["type"])


def _blocks(body: Json, tools: ToolSet) -> Iterator[Block]:
    for index, tool in enumerate(body.get("tools") or ()):
        path, content = f"tools.{index}", without(tool, "cache_control")
        kind = "deferred" if tool.get("defer_loading") else "tool"
        if kind == "deferred" and tool.get("cache_control"):
            raise ApiError(f"{path}: a tool with defer_loading cannot have cache_control")
        yield Block(
            "tools", "", kind, dumps(content), path, _ttl(tool, path), bound=canonical(content)
        )
    for index, part in enumerate(_parts(body.get("system"))):
        yield _block(part, "system", "", f"system.{index}", -1)
    if not body["messages"]:
        raise ApiError("messages: at least one message is required")
    for number, message in enumerate(body["messages"]):
        role, path = message["role"], f"messages.{number}"
        if role not in ("user", "assistant", "system"):
            raise ApiError(f'{path}: Unexpected role "{role}".')
        if role != "system" and len(message) > 2:
            raise extra_input(f"{path}.{next(iter(without(message, 'role', 'content')))}")
        last = number == len(body["messages"]) - 1
        if role != "system" and not message["content"] and (role == "user" or not last):
            raise ApiError(
                f"{path}: all messages must have non-empty content except for the optional final "
                "assistant message"
            )
        yield from _message_blocks(message, number, tools)


def _message_blocks(message: Json, number: int, tools: ToolSet) -> Iterator[Block]:
    role, path, parts = message["role"], f"messages.{number}", _parts(message.get("content"))
    if effort := system_messages.effort_of(message):
        yield Block("messages", role, "effort", "", path, label=effort, message=number)
    calls = any(part["type"] == "tool_use" for part in parts)
    for index, part in enumerate(parts):
        where = f"{path}.content.{index}"
        if part["type"] in TOOL_CHANGES:
            if role != "system":
                raise ApiError(f"{where}: `{part['type']}` belongs in a 'system' message")
            part = tools.change(part, where)
        elif part["type"] == "tool_result":
            tools.load(part)
        block = _block(part, "messages", role, where, number, beside_call=calls)
        if system_messages.is_turn_scoped(message):
            block.kind = "turn_scoped"
        yield block


def _parts(content: str | list[Json] | None) -> list[Json]:
    content = content or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _block(
    part: Json, section: str, role: str, path: str, message: int, *, beside_call: bool = False
) -> Block:
    ttl, kind, label = _ttl(part, path), part["type"], ""
    if kind in FOREIGN_TYPES:
        raise ApiError(f"{path}: Input tag '{kind}' does not match any of the expected tags")
    if kind == "text":
        text = part["text"]
        _check_text(text, path, ttl, beside_call=beside_call)
    elif kind == "tool_use":
        text, label = part["name"] + dumps(part["input"]), part["id"]
        if not TOOL_ID.fullmatch(label):
            raise ApiError(f"{path}.tool_use.id: String should match pattern '^{TOOL_ID.pattern}$'")
    elif kind == "tool_result":
        text, label = _result_text(part, path), part["tool_use_id"]
    elif kind in thinking.THINKING:
        text, label = part.get("thinking", ""), _signature(part, path)
    else:
        text = _other_text(part)
    from_code = (part.get("caller") or {}).get("type", "").startswith("code_execution")
    if ttl and (kind in UNMARKABLE or from_code):
        raise extra_input(f"{path}.{kind}.cache_control")
    if kind == "text" and any("cache_control" in cited for cited in part.get("citations") or ()):
        raise extra_input(f"{path}.text.citations.0.cache_control")
    bound = part["name"] + canonical(part["input"]) if kind == "tool_use" else None
    return Block(section, role, kind, text, path, ttl, label, message, bound)


def _signature(part: Json, path: str) -> str:
    field = "signature" if part["type"] == "thinking" else "data"
    if part.get(field) is None:
        raise ApiError(f"{path}.{part['type']}.{field}: Field required")
    return str(part[field])


def _other_text(part: Json) -> str:
    content = without(part, "cache_control")
    binary = part["type"] in ("image", "document") and part["source"]["type"] != "text"
    return media(content) if binary else dumps(content)


def _result_text(result: Json, path: str) -> str:
    texts = ["error"] if result.get("is_error") else []
    for index, part in enumerate(_parts(result.get("content"))):
        if _ttl(part, f"{path}.content.{index}"):
            raise ApiError(
                f"{path}.content.{index}.cache_control: cache_control may not be specified within "
                "`tool_result.content`. Instead, place it directly on `tool_result`"
            )
        texts.append(part["text"] if part["type"] == "text" else _other_text(part))
    return "\x1e".join(texts)


def _check_text(text: str, path: str, ttl: str | None, *, beside_call: bool) -> None:
    if not text and ttl:
        raise ApiError(f"{path}.text: cache_control cannot be set for empty text blocks")
    if not text:
        raise ApiError(f"{path}: text content blocks must be non-empty")
    if text.isspace() and (ttl or not beside_call):  # recorded: a space may precede a tool call
        raise ApiError(f"{path}: text content blocks must contain non-whitespace text")


def _ttl(part: Json, path: str) -> str | None:
    for name in FOREIGN:
        if name in part:
            raise extra_input(f"{path}.{name}")
    return marker_ttl(part.get("cache_control"), f"{path}.cache_control")


def marker_ttl(marker: Any, path: str) -> str | None:
    """Check a `cache_control`, and read its TTL. `None` if there is no marker."""
    if marker is None:
        return None
    if marker.get("type") != "ephemeral":
        raise ApiError(f"{path}.type: Input should be 'ephemeral'")
    for name in without(marker, "type", "ttl"):
        raise extra_input(f"{path}.{name}")
    if marker.get("ttl", "5m") not in ("5m", "1h"):
        raise ApiError(f"{path}.ttl: Input should be '5m' or '1h'")
    return str(marker.get("ttl", "5m"))


def mark_last(blocks: list[Block], top_level: Json | None) -> None:
    """Apply the top-level marker, which needs a free slot, and check all of them together."""
    count = sum(1 for block in blocks if block.ttl)
    last = next((block for block in reversed(blocks) if block.kind not in UNMARKABLE), None)
    if (ttl := marker_ttl(top_level, "cache_control")) and last:
        if last.ttl not in (None, ttl):
            raise ApiError(
                f"cache_control: the top-level ttl='{ttl}' differs from ttl='{last.ttl}' on "
                f"{last.path}.cache_control"
            )
        last.ttl, count = ttl, count + 1
    check_markers([block for block in blocks if block.ttl], count)


def _visible(blocks: list[Block]) -> list[Block]:
    """Deferred tools are not in the prompt, nor are the messages that a compaction replaced."""
    start = max((block.message for block in blocks if block.kind == "compaction"), default=0)
    return [b for b in blocks if b.kind != "deferred" and not 0 <= b.message < start]


def _clear(prompt: Prompt) -> None:
    """A later user message hides turn-scoped text. Thinking stays bound to that text."""
    last = max((block.message for block in prompt.blocks if block.role == "user"), default=0)
    prompt.with_cleared = prompt.blocks
    prompt.blocks = [b for b in prompt.blocks if b.kind != "turn_scoped" or b.message > last]


def _check_tool_pairs(blocks: list[Block]) -> None:
    waiting: dict[str, Block] = {}
    for role, turn in groupby(blocks, lambda block: block.role):
        for block in turn:
            if block.kind == "tool_use":
                if waiting.setdefault(block.label, block) is not block:
                    raise ApiError(f"{block.path}: `tool_use` ids must be unique")
            elif block.kind == "tool_result":
                if not waiting.pop(block.label, None):
                    raise ApiError(
                        f"{block.path}: unexpected `tool_use_id` found in `tool_result` blocks: "
                        f"{block.label}. Each `tool_result` block must have a corresponding "
                        "`tool_use` block in the previous message."
                    )
            elif role != "assistant" and waiting:
                break
        if role != "assistant" and waiting:
            break
    if waiting:
        raise ApiError(
            f"messages.{next(iter(waiting.values())).message}: `tool_use` ids were found without "
            f"`tool_result` blocks immediately after: {', '.join(waiting)}. Each `tool_use` block "
            "must have a corresponding `tool_result` block in the next message."
        )


def _check_server_calls(messages: list[Json]) -> None:
    """While a server tool's result is pending, the user may send only tool results."""
    pending: dict[str, str] = {}
    for number, message in enumerate(messages):
        for part in _parts(message.get("content")):
            if part["type"] == "server_tool_use":
                pending[part["id"]] = (
                    f"messages.{number}: `{part['name']}` tool use with id `{part['id']}` was "
                    f"found without a corresponding `{part['name']}_tool_result` block"
                )
            elif "tool_use_id" in part:
                pending.pop(part["tool_use_id"], None)
            elif pending and message["role"] == "user":
                raise ApiError(next(iter(pending.values())))


def _check_options(prompt: Prompt, thinking_mode: str) -> None:
    model = claude(prompt.model)
    if prompt.max_tokens is None or prompt.max_tokens < 0:
        raise ApiError("max_tokens: Input should be greater than or equal to 0")
    conflicts = {
        "stream": prompt.stream,
        "thinking.type: enabled": thinking_mode == "enabled",
        "output_config.format": prompt.schema is not None,
        "a tool_choice that forces tool use": prompt.forced_tool,
    }
    for name, present in conflicts.items():
        if present and prompt.max_tokens == 0:
            raise ApiError(f"max_tokens: 0 cannot be used with {name}")
    if prompt.forced_tool and thinking_mode == "enabled":
        raise ApiError("Thinking may not be enabled when tool_choice forces tool use.")
    if prompt.forced_tool and not model.takes_forced_tools:
        raise ApiError('tool_choice: type "tool" and "any" are not supported for this model.')
    if model.takes_thinking(thinking_mode):
        return
    if thinking_mode == "adaptive":
        raise ApiError("adaptive thinking is not supported on this model")
    raise ApiError(f'"thinking.type.{thinking_mode}" is not supported for this model.')


def _check_budget(prompt: Prompt, budget: int, assume: Assumptions) -> None:
    if budget >= (prompt.max_tokens or 0):
        raise ApiError("`max_tokens` must be greater than `thinking.budget_tokens`.")
    kinds = {block.kind for block in prompt.blocks[thinking.turn_start(prompt.blocks) :]}
    lacking = "tool_use" in kinds and kinds.isdisjoint(thinking.THINKING)
    if lacking and not assume.tool_turn_may_lack_thinking:
        raise ApiError(
            "messages: Expected `thinking` or `redacted_thinking`, but found `tool_use`. When "
            "`thinking` is enabled, a final `assistant` message must start with thinking."
        )


def _check_binding(
    prompt: Prompt, config: Json, assume: Assumptions, betas: Collection[str]
) -> None:
    has_beta = thinking.BINDING_BETA in betas
    if "block_binding" in config and not (has_beta and config["type"] in ("adaptive", "enabled")):
        raise extra_input(f"thinking.{config['type']}.block_binding")
    behavior = (config.get("block_binding") or {}).get("prefix_mismatch_behavior")
    if behavior not in (None, "error", "drop_block"):
        raise ApiError("prefix_mismatch_behavior: Input should be 'error' or 'drop_block'")
    enforced = assume.enforces_bound_thinking or claude(prompt.model).checks_every_account
    noticed = []
    if not assume.any_signature_is_valid:
        behavior = behavior or ("error" if enforced else "allow")
        noticed = thinking.verify(prompt, behavior, has_beta=has_beta)
    if has_beta:
        prompt.notes["transformations"] = noticed


def _all_parts(messages: list[Json]) -> list[Json]:
    """Those inside tool results too."""
    parts = [p for m in messages for p in _parts(m.get("content"))]
    results = [p.get("content") for p in parts if p["type"] == "tool_result"]
    return parts + [part for result in results for part in _parts(result)]


def _settings(body: Json, prompt: Prompt, assume: Assumptions) -> dict[str, Json]:
    parts = _all_parts(body["messages"])
    images = sum(part["type"] == "image" for part in parts)
    cited = any(
        p["type"] == "document" and (p.get("citations") or {}).get("enabled") for p in parts
    )
    settings: dict[str, Json] = {
        "tools": {},
        "system": {
            "speed": body.get("speed") == "fast",
            "citations": cited,
            "format": prompt.schema,
        },
        "messages": {
            "tool_choice": body.get("tool_choice") or {"type": "auto"},
            "images": bool(images) if assume.further_images_keep_messages else images,
        },
    }
    config, model = body.get("thinking") or {}, claude(prompt.model)
    mode = _thinking_mode(body, prompt.model)
    effort = (body.get("output_config") or {}).get("effort") or model.default_effort
    section = "messages" if assume.thinking_change_keeps_system else "tools"
    settings[section]["thinking"] = [mode, config.get("budget_tokens"), effort]
    return settings
