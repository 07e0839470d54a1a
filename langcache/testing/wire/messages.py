"""Anthropic's Messages API."""

from collections.abc import Iterator

from anthropic.types.beta import message_create_params as beta

from langcache.testing.billing import Bill, Usage
from langcache.testing.endpoint import Endpoint, Turn, pieces, sse
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Prompt, dumps, without
from langcache.testing.rules import claude, thinking
from langcache.testing.rules.store import Moment
from langcache.testing.wire.messages_request import extra_input, read_messages

FIELDS = {
    *beta.MessageCreateParamsBase.__annotations__,
    *("stream", "temperature", "top_k", "top_p", "output_format"),
}
ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Messages(Endpoint):
    """Claude's Messages endpoint."""

    provider = seller = "anthropic"
    call_prefix = "toolu_"
    overloaded_status = 529
    fields = FIELDS
    merge_runs = True

    def manage(self, request: Exchange) -> Json | None:
        if "/count_tokens" not in request.url:
            return None
        body = {**request.body, "max_tokens": 10**6}
        prompt = read_messages(body, request.model, self.provider, self.assume, self.betas(request))
        return {"input_tokens": prompt.tokens}

    def messages_body(self, request: Exchange) -> Json:
        """The request's body, in the format of the Messages API."""
        return request.body

    def read(self, request: Exchange) -> Prompt:
        body = self.messages_body(request)
        for name in body.keys() - self.fields:
            raise extra_input(name)
        return read_messages(body, request.model, self.provider, self.assume, self.betas(request))

    def betas(self, request: Exchange) -> set[str]:
        """The betas that a request turns on."""
        named = request.headers.get("anthropic-beta", "").split(",")
        return {name.strip() for name in (*named, *request.body.get("anthropic_beta", ()))}

    def minimum(self, model: str) -> int:
        """The fewest tokens that a model caches on this platform."""
        return claude.claude(model).minimum

    def window(self, model: str) -> int:
        return claude.claude(model).window

    def use_cache(self, request: Exchange, prompt: Prompt, at: Moment) -> Usage:
        minimum = self.minimum(prompt.model)
        return claude.use_cache(
            self.store, prompt, at, self.assume, minimum=minimum, merge_runs=self.merge_runs
        )

    def bill(self, turn: Turn) -> Bill:
        body = turn.request.body
        context = {"speed": "fast"} if body.get("speed") == "fast" else None
        bill = self.list_price(turn, context)
        return bill.times(1.1) if body.get("inference_geo") == "us" else bill

    def conclude(self, turn: Turn) -> None:
        if "transformations" in turn.prompt.notes:
            turn.extras["input_transformations"] = turn.prompt.notes["transformations"]
        if (asked := turn.request.body.get("diagnostics")) is not None:
            earlier = asked.get("previous_message_id")
            turn.extras["diagnostics"] = self._diagnose(turn, earlier) if earlier else None
            self.comparisons.remember(turn.id, turn.prompt)

    def _diagnose(self, turn: Turn, earlier: str) -> Json | None:
        found = self.comparisons.compare(earlier, turn.prompt)
        if found is None:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        changed, size = found
        if changed is None:
            return None
        if changed not in ("model", "tools", "system", "messages"):
            return {"cache_miss_reason": {"type": "unavailable"}}
        missed = max(0, size - turn.usage.read)
        reason = {"type": f"{changed}_changed", "cache_missed_input_tokens": missed}
        return {"cache_miss_reason": reason}

    def response(self, turn: Turn) -> Json:
        usage, body = turn.usage, turn.request.body
        return {
            "id": turn.id,
            "type": "message",
            "role": "assistant",
            "model": turn.prompt.model,
            "content": list(content(turn)),
            "stop_reason": stop_reason(turn),
            "stop_sequence": None,
            "usage": {
                **_counters(turn),
                "cache_creation": usage.claude_split,
                "service_tier": "standard",
                **{name: body[name] for name in ("speed", "inference_geo") if name in body},
            },
            **turn.extras,
        }

    def events(self, turn: Turn) -> Iterator[bytes]:
        return (self.frame(event) for event in self.stream(turn))

    def frame(self, event: Json) -> bytes:
        """Encode one event of a stream."""
        return sse(event, event["type"])

    def stream(self, turn: Turn) -> Iterator[Json]:
        """Make a stream's events, before they are encoded."""
        message = self.response(turn)
        usage = {**message["usage"], "output_tokens": min(1, turn.reply.tokens)}
        opening: Json = {**message, "content": [], "stop_reason": None, "usage": usage}
        yield {"type": "message_start", "message": opening}
        for index, block in enumerate(message["content"]):
            start, deltas = _deltas(block)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": _counters(turn)}
        yield {"type": "message_stop"}

    def error(self, error: ApiError) -> Json:
        usual = "api_error" if error.status >= 500 else "invalid_request_error"
        detail: Json = {"type": ERROR_TYPES.get(error.status, usual), "message": error.message}
        if error.code:
            code = "enforced_spend_limit_reached" if error.code == "quota" else error.code
            detail["details"] = {"error_code": code}
        return {"type": "error", "error": detail, "request_id": "req_fake"}

    def error_event(self) -> bytes:
        return self.frame(without(self.error(ApiError("Overloaded", 529)), "request_id"))

    def overflow(self, size: int, window: int) -> ApiError:
        return ApiError(f"prompt is too long: {size} tokens > {window} maximum")


class CloudMessages(Messages):
    """Claude on a cloud, which is promised neither merged tool runs nor `max_tokens: 0`."""

    fields = FIELDS - {"diagnostics", "inference_geo"} | {"anthropic_version", "anthropic_beta"}
    merge_runs = False

    def read(self, request: Exchange) -> Prompt:
        prompt = super().read(request)
        if prompt.max_tokens == 0:
            raise ApiError("max_tokens: Input should be greater than or equal to 1")
        return prompt


def content(turn: Turn) -> Iterator[Json]:
    """Make the blocks of a reply."""
    reply = turn.reply
    if reply.thinking is not None:
        signature = thinking.sign(turn.prompt, reply.thinking)
        yield {"type": "thinking", "thinking": reply.thinking, "signature": signature}
    if reply.text:
        yield {"type": "text", "text": reply.text}
    for call in reply.tool_calls:
        yield {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["args"]}


def stop_reason(turn: Turn) -> str:
    """Say why a reply ended."""
    if turn.reply.truncated:
        return "max_tokens"
    return "tool_use" if turn.reply.tool_calls else "end_turn"


def _counters(turn: Turn) -> Json:
    return {
        "input_tokens": turn.usage.plain,
        "cache_creation_input_tokens": turn.usage.write,
        "cache_read_input_tokens": turn.usage.read,
        "output_tokens": turn.reply.tokens,
    }


def _deltas(block: Json) -> tuple[Json, list[Json]]:
    """A block as it opens a stream, and the pieces that fill it."""
    kind = block["type"]
    if kind == "tool_use":
        parts = pieces(dumps(block["input"]))
        return {**block, "input": {}}, [
            {"type": "input_json_delta", "partial_json": p} for p in parts
        ]
    deltas = [{"type": f"{kind}_delta", kind: piece} for piece in pieces(block[kind])]
    if kind == "text":
        return {**block, "text": ""}, deltas
    signature = {"type": "signature_delta", "signature": block["signature"]}
    return {**block, "thinking": "", "signature": ""}, [*deltas, signature]
