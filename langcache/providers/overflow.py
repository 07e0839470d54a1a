"""What the words of a refusal say about the size of the request."""

import re
from typing import Literal

OVERFLOW_WORDINGS = re.compile(
    r"context[_ ]length[_ ]exceeded|(prompt|input) (is )?too long|too_many_(prompt_)?tokens"
    r"|maximum (allowed )?(context|prompt|input) length|range of input length|input tokens exceed"
    r"|(exceed(s|ed)?|(longer|greater) than) (the )?(available |model's )?(context|model token)"
    r"|(input|prompt) token count .{0,40}exceeds|context window exceeds|prompt exceeds max"
    # Limits on images, documents and bytes, which a shorter history also meets.
    r"|too much media|too many (images|documents)|for many-image requests"
    r"|(maximum of|at most|more than) \w+ (pdf pages|image|document)|maximum number of images"
    r"|(request|payload)([_ ]entity| body)?( is)?[_ ]too[_ ]large|payload size exceeds"
)
"""The errors that are known to mean an overflow, in lower case."""

_OTHER_CAUSE = re.compile(
    r"\b(max_\w+|temperature|top_[pk]|tool\w*|function|schema|role|signature|thinking|parameter"
    r"|required|unknown|unsupported|not supported|policy|\w*filter\w*|moderation|flagged|safety)\b"
)
_SIZE = re.compile(r"token|length|context|size|limit|exceed|maximum|too (long|large|big|many|much)")


def subject_of(text: str) -> Literal["size", "other", "unknown"]:
    """Guess what an unfamiliar error, in lower case, is about."""
    if _OTHER_CAUSE.search(text):
        return "other"
    return "size" if _SIZE.search(text) else "unknown"
