"""Bedrock's InvokeModel, which wraps Anthropic's format."""

import base64
from collections.abc import Iterator

from langcache.testing.endpoint import Turn
from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import dumps
from langcache.testing.wire import aws


class InvokeModel(aws.Bedrock):
    """Bedrock's InvokeModel endpoint, for Claude."""

    def headers(self, outcome: Turn | ApiError) -> dict[str, str]:
        headers = super().headers(outcome)
        if isinstance(outcome, Turn) and not outcome.prompt.stream:
            for name, count in _counts(outcome).items():
                headers[f"x-amzn-bedrock-{name}-token-count"] = str(count)
        return headers

    def stream(self, turn: Turn) -> Iterator[Json]:
        for event in super().stream(turn):
            if event["type"] == "message_delta":
                event["usage"] = {"output_tokens": turn.reply.tokens}
            if event["type"] == "message_stop":
                event["amazon-bedrock-invocationMetrics"] = {
                    f"{name[0]}{name.title().replace('-', '')[1:]}TokenCount": count
                    for name, count in _counts(turn).items()
                }
            yield event

    def frame(self, event: Json) -> bytes:
        return aws.event("chunk", {"bytes": base64.b64encode(dumps(event).encode()).decode()})


def _counts(turn: Turn) -> dict[str, int]:
    return {
        "input": turn.usage.plain,
        "output": turn.reply.tokens,
        "cache-read-input": turn.usage.read,
        "cache-write-input": turn.usage.write,
    }
