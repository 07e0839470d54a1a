"""What Bedrock's APIs share: model ids, errors, and binary event streams."""

import re
import struct
import zlib
from urllib.parse import unquote

from langcache.testing.endpoint import Turn
from langcache.testing.exchange import ApiError, Exchange, Json
from langcache.testing.prompt import Prompt, dumps
from langcache.testing.rules.claude import Claude, claude
from langcache.testing.wire.messages import CloudMessages

EXCEPTIONS = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


class Bedrock(CloudMessages):
    """What Bedrock's endpoints share.

    https://docs.aws.amazon.com/bedrock/latest/userguide/prompt-caching.html
    """

    provider = "bedrock"
    seller = "aws"
    stream_type = "application/vnd.amazon.eventstream"
    fields = CloudMessages.fields - {"cache_control", "model", "stream"}

    def model(self, request: Exchange) -> str:
        found = re.search(r"/model/(.+)/", request.url)
        return unquote(found[1]) if found else ""

    def betas(self, request: Exchange) -> set[str]:
        """Bedrock takes them in the body, to which Anthropic's client moves the header."""
        body = request.body.get("additionalModelRequestFields") or request.body
        return set(body.get("anthropic_beta", ()))

    def minimum(self, model: str) -> int:
        return 4096 if claude(model) == Claude("opus", (4, 7)) else super().minimum(model)

    def read(self, request: Exchange) -> Prompt:
        prompt = super().read(request)
        prompt.stream = request.url.endswith("-stream")
        hour = any(prompt.blocks[index].ttl == "1h" for index in prompt.markers)
        if hour and claude(prompt.model).version < (4, 5):
            raise ApiError(
                "This model does not support a ttl of 1h in cache_control or cachePoint."
            )
        return prompt

    def status(self, error: ApiError) -> int:
        return {401: 403, 504: 408, 529: 503}.get(error.status, error.status)

    def error(self, error: ApiError) -> Json:
        if error.code == "quota":
            return {"message": "Too many tokens per day, please wait before trying again."}
        return {"message": error.message}

    def headers(self, outcome: Turn | ApiError) -> dict[str, str]:
        if isinstance(outcome, ApiError):
            return {"x-amzn-errortype": EXCEPTIONS.get(outcome.status, "InternalServerException")}
        return {"x-amzn-requestid": outcome.id}

    def error_event(self) -> bytes:
        kind = {":message-type": "exception", ":exception-type": "serviceUnavailableException"}
        return _message(kind, {"message": "Bedrock is unable to process your request."})

    def overflow(self, size: int, window: int) -> ApiError:
        reason = super().overflow(size, window).message
        return ApiError(f"The model returned the following errors: {reason}")


def event(kind: str, payload: Json) -> bytes:
    """Frame one event of a binary stream."""
    return _message({":message-type": "event", ":event-type": kind}, payload)


def _message(fields: dict[str, str], payload: Json) -> bytes:
    """Two lengths and their checksum, string headers, the payload, and a checksum of it all."""
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in {**fields, ":content-type": "application/json"}.items()
    )
    body = dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    return _with_checksum(_with_checksum(prelude) + headers + body)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
