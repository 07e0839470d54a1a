"""OpenAI's Chat Completions API, which many other vendors also speak."""

from collections.abc import Iterator

from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from langcache.testing.endpoint import Turn, pieces, sse
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Block, Prompt, dumps, tokens
from langcache.testing.rules import gpt
from langcache.testing.wire import openai
from langcache.testing.wire.openai_updates import Configuration


class Chat(openai.OpenAIStyle):
    """The Chat Completions endpoint."""

    id_prefix = "chatcmpl-"
    fields = frozenset({*CompletionCreateParamsBase.__annotations__, *openai.UNLISTED})
    markable: tuple[str, ...] = ("text", "image_url", "input_audio", "file")
    max_call_id = 40

    def read(self, request: Exchange) -> Prompt:
        body = self.honoured(request.body)
        self.check_fields(body)
        if body.get("stream_options") and not body.get("stream"):
            raise ApiError("'stream_options' is only allowed when 'stream' is enabled.")
        if not body["messages"]:
            raise ApiError("Invalid 'messages': empty array.", param="messages")
        self._check_tool_pairs(body["messages"])
        blocks = self.tool_blocks(body)
        for number, message in enumerate(body["messages"]):
            parts = self.message_blocks(message, f"messages[{number}]", body)
            openai.add_message(blocks, parts, number, message.get("tool_call_id", ""))
        text_format, offered = body.get("response_format"), Configuration(body, []).offered
        prompt = Prompt(
            request.model,
            self.provider,
            blocks,
            openai.settings(body, text_format, body.get("reasoning_effort"), body.get("verbosity")),
            stream=bool(body.get("stream")),
            max_tokens=body.get("max_completion_tokens", body.get("max_tokens")),
            forced_tool=openai.chosen_tool(body, offered),
            tools=list(offered),
            schema=openai.output_schema(text_format),
        )
        if prompt.max_tokens is not None and prompt.max_tokens < 1:
            raise ApiError("Invalid 'max_completion_tokens': expected a value >= 1.")
        self.adapt(request, prompt)
        return prompt

    def honoured(self, body: Json) -> Json:
        """The request without what this vendor silently ignores."""
        return body

    def adapt(self, request: Exchange, prompt: Prompt) -> None:
        """Apply the vendor's own checks and settings."""
        gpt.check_controls(request.body, prompt, responses=False)

    def message_blocks(self, message: Json, path: str, body: Json) -> list[Block]:
        """Check one message, and turn it into blocks."""
        self.check_unmarked(message, path)
        role = message["role"]
        content = message["content"] if role != "assistant" else message.get("content") or []
        blocks = self.content_blocks(content, role, f"{path}.content", body)
        for index, call in enumerate(message.get("tool_calls") or ()):
            self.check_unmarked(call, f"{path}.tool_calls[{index}]")
            self.check_call_id(call["id"], f"{path}.tool_calls[{index}].id")
            text = "".join(map(str, call[call.get("type", "function")].values()))
            blocks.append(Block("messages", role, "tool_use", text, label=call["id"]))
        return blocks

    def _check_tool_pairs(self, messages: list[Json]) -> None:
        waiting: list[str] = []
        for message in [*messages, {"role": "end"}]:
            if message["role"] == "tool":
                if message["tool_call_id"] not in waiting:
                    raise ApiError(
                        "Invalid parameter: messages with role 'tool' must be a response to a "
                        "preceding message with 'tool_calls'."
                    )
                waiting.remove(message["tool_call_id"])
            elif waiting:
                raise ApiError(
                    "An assistant message with 'tool_calls' must be followed by tool messages "
                    "responding to each 'tool_call_id'. The following tool_call_ids did not have "
                    f"response messages: {', '.join(waiting)}"
                )
            else:
                waiting = [call["id"] for call in message.get("tool_calls") or ()]

    def usage(self, turn: Turn) -> Json:
        """Make a response's `usage`."""
        return {
            "prompt_tokens": turn.usage.input,
            "completion_tokens": turn.reply.tokens,
            "total_tokens": turn.usage.input + turn.reply.tokens,
            "prompt_tokens_details": self.prompt_details(turn),
            "completion_tokens_details": {
                "reasoning_tokens": tokens(len(turn.reply.thinking or ""))
            },
        }

    def prompt_details(self, turn: Turn) -> Json | None:
        """Make the counts of cached tokens in `usage`."""
        details = {"cached_tokens": turn.usage.read}
        if gpt.takes_breakpoints(turn.prompt.model):
            details["cache_write_tokens"] = turn.usage.write
        return details

    def reasoning(self, turn: Turn) -> Json:
        """The fields of a message that show its reasoning. OpenAI shows none."""
        return {}

    def streams_usage(self, body: Json) -> bool:
        """Whether a stream ends with its usage."""
        return bool((body.get("stream_options") or {}).get("include_usage"))

    def conclude(self, turn: Turn) -> None:
        turn.extras["service_tier"] = openai.service_tier(turn.request.body)

    def response(self, turn: Turn) -> Json:
        message = {"role": "assistant", "content": turn.reply.text, **self.reasoning(turn)}
        if calls := _calls(turn):
            message |= {"content": turn.reply.text or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(turn)}
        return {
            **_envelope(turn, "chat.completion"),
            "choices": [choice],
            "usage": self.usage(turn),
        }

    def events(self, turn: Turn) -> Iterator[bytes]:
        envelope = _envelope(turn, "chat.completion.chunk")

        def chunk(delta: Json, finish: str | None = None) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return sse({**envelope, "choices": [choice]})

        yield chunk({"role": "assistant", "content": ""})
        if reasoning := self.reasoning(turn):
            yield chunk(reasoning)
        for piece in pieces(turn.reply.text):
            yield chunk({"content": piece})
        for index, call in enumerate(_calls(turn)):
            function = {"name": call["function"]["name"], "arguments": ""}
            yield chunk({"tool_calls": [{**call, "index": index, "function": function}]})
            for piece in pieces(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, _finish_reason(turn))
        if self.streams_usage(turn.request.body):
            yield sse({**envelope, "choices": [], "usage": self.usage(turn)})
        yield b"data: [DONE]\n\n"

    def error_event(self) -> bytes:
        return sse(self.error(ApiError("The server had an error processing your request.", 500)))

    def overflow(self, size: int, window: int) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {window} tokens. However, your messages "
            f"resulted in {size} tokens. Please reduce the length of the messages.",
            code="context_length_exceeded",
            param="messages",
        )


def _envelope(turn: Turn, kind: str) -> Json:
    created, model = int(turn.request.at), turn.prompt.model
    return {"id": turn.id, "object": kind, "created": created, "model": model, **turn.extras}


def _calls(turn: Turn) -> list[Json]:
    return [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": dumps(call["args"])},
        }
        for call in turn.reply.tool_calls
    ]


def _finish_reason(turn: Turn) -> str:
    if turn.reply.truncated:
        return "length"
    return "tool_calls" if turn.reply.tool_calls else "stop"
