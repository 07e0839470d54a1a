"""What OpenAI's two APIs share: markers, errors, caches and prices."""

from functools import cached_property

from langcache.testing.billing import Bill, Usage
from langcache.testing.endpoint import Endpoint, Turn, forced_tool
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Block, Prompt, dumps, media, without
from langcache.testing.rules import gpt
from langcache.testing.rules.store import Moment

MARKERS = ("prompt_cache_breakpoint", "cache_control", "cachePoint")
INSTRUCTING = ("system", "developer")
UNLISTED = ("stream", "prompt_cache_options")
"""Fields that both APIs take, whether or not the installed SDK's types list them."""
CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class OpenAIStyle(Endpoint):
    """What the Chat Completions and Responses endpoints share."""

    provider = seller = "openai"
    fields: frozenset[str]
    markable: tuple[str, ...]
    max_call_id: int

    @cached_property
    def machines(self) -> gpt.Machines:
        return gpt.Machines(self.store)

    def check_fields(self, body: Json) -> None:
        """Refuse a top-level field that the API does not have."""
        for name in body.keys() - self.fields:
            raise gpt.unknown_parameter(name)

    def check_unmarked(self, item: Json, path: str) -> None:
        """Refuse any vendor's marker on this item."""
        for name in MARKERS:
            if name in item:
                raise gpt.unknown_parameter(f"{path}.{name}")

    def check_call_id(self, call_id: str, path: str) -> None:
        """Refuse a tool call's id that is too long."""
        if len(call_id) > self.max_call_id:
            raise ApiError(
                f"Invalid '{path}': string too long. Expected a string with maximum length "
                f"{self.max_call_id}, but got a string with length {len(call_id)} instead.",
                code="string_above_max_length",
                param=path,
            )

    def marker(self, part: Json, path: str, body: Json) -> str | None:
        """The TTL of a content part's marker, if it has one."""
        marker = part.get("prompt_cache_breakpoint")
        allowed = part["type"] in self.markable
        self.check_unmarked(without(part, "prompt_cache_breakpoint") if allowed else part, path)
        if marker is None:
            return None
        param = f"{path}.prompt_cache_breakpoint"
        if without(marker, "ttl") != {"mode": "explicit"}:
            raise ApiError(f"Invalid '{param}': mode must be 'explicit'.", param=param)
        if not part.get("text", "media").strip():
            raise ApiError(f"Invalid '{param}': it cannot be set on empty text.", param=param)
        return marker.get("ttl") or (body.get("prompt_cache_options") or {}).get("ttl") or "30m"

    def tool_blocks(self, body: Json) -> list[Block]:
        """Check the tools, and turn those that are not deferred into blocks."""
        blocks = []
        for index, tool in enumerate(body.get("tools") or ()):
            self.check_unmarked(tool, f"tools[{index}]")
            if not tool.get("defer_loading"):
                blocks.append(Block("tools", "", "tool", dumps(without(tool, *MARKERS))))
        return blocks

    def content_blocks(
        self, content: str | list[Json], role: str, path: str, body: Json
    ) -> list[Block]:
        """Check a message's content, and turn it into blocks."""
        if isinstance(content, str):
            return [Block("messages", role, "text", content, path)]
        blocks = []
        for index, part in enumerate(content):
            where = f"{path}[{index}]"
            if part["type"] in ("thinking", "redacted_thinking", "tool_use", "tool_result"):
                raise ApiError(f"Invalid value: '{part['type']}'.", param=f"{where}.type")
            text = part.get("text", part.get("refusal"))
            kind, ttl = "media" if text is None else "text", self.marker(part, where, body)
            text = media(without(part, *MARKERS)) if text is None else text
            blocks.append(Block("messages", role, kind, text, where, ttl))
        return blocks

    def use_cache(self, request: Exchange, prompt: Prompt, at: Moment) -> Usage:
        if gpt.takes_breakpoints(prompt.model):
            options = request.body.get("prompt_cache_options") or {}
            return gpt.use_breakpoints(self.store, prompt, at, self.assume, options)
        return self.best_effort(self.machines.use_cache(prompt, at, self.retention(request)))

    def retention(self, request: Exchange) -> str | None:
        """The `prompt_cache_retention` in force, or `None` for the model's default."""
        return request.body.get("prompt_cache_retention")

    def bill(self, turn: Turn) -> Bill:
        return self.list_price(turn, {"service_tier": service_tier(turn.request.body)})

    def error(self, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        code = error.code or CODES.get(error.status)
        if code == "quota":
            kind = code = "insufficient_quota"
        elif error.status == 429:
            kind = "tokens"
        return {
            "error": {"message": error.message, "type": kind, "param": error.param, "code": code}
        }


def service_tier(body: Json) -> str:
    """The tier that a request is served and billed at."""
    return str(body.get("service_tier") or "auto").replace("auto", "default")


def add_message(blocks: list[Block], parts: list[Block], number: int, label: str = "") -> None:
    """Append one message's blocks. Instructions that open the prompt form its system section."""
    opening = not blocks or blocks[-1].section != "messages"
    for part in parts:
        part.message = number
        if opening and part.role in INSTRUCTING:
            part.section = "system"
    if first := next((part for part in parts if part.kind != "thinking"), None):
        first.label = f"start {label} {first.label}"
    blocks += parts


def settings(
    body: Json, text_format: Json | None, effort: str | None, verbosity: str | None
) -> Json:
    """Gather what loses the cache if it changes, named as in the Responses API's misses."""
    return {
        "tools": {
            "prompt_cache_key": body.get("prompt_cache_key"),
            "service_tier": service_tier(body),
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "text_format": None if text_format == {"type": "text"} else text_format,
            "reasoning_effort": effort,
            "verbosity": verbosity,
        }
    }


def chosen_tool(body: Json, offered: dict[str, Json]) -> tuple[str, Json] | None:
    """The name and schema of the tool that a request insists on, if any."""
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice = choice.get("allowed_tools", choice)["mode"]
    named = isinstance(choice, dict) and choice.get("type") == "function"
    if choice != "required" and not named:
        return None
    functions = [tool.get("function", tool) for tool in offered.values()]
    schemas = {each["name"]: each.get("parameters") or {} for each in functions if "name" in each}
    name = choice.get("function", choice)["name"] if isinstance(choice, dict) else None
    return forced_tool(schemas, name)


def output_schema(text_format: Json | None) -> Json | None:
    """The schema that the reply's text must fit, if any."""
    if not text_format or text_format["type"] == "text":
        return None
    return dict(text_format.get("json_schema", text_format).get("schema", {}))
