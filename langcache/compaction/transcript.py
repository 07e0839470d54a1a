"""A history as one user's message, for a writer that is not continuing the conversation."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import groupby
from typing import Any

from langchain_core.messages import BaseMessage

from langcache.providers.attachments import Attachment, attachment_in
from langcache.providers.base import MARKER_KEYS, Json
from langcache.providers.message_tokens import CALLS
from langcache.providers.reply_formats import THINKING

BOOKKEEPING = frozenset({*MARKER_KEYS, "cachePoint", "index", "signature", "encrypted_index", "id"})
"""Fields of a block that say nothing to a reader."""
DATA = frozenset({"json", "input", "args"})
"""Fields that hold an application's data, which may look like blocks and is not."""
ENCRYPTED = Attachment("encrypted result", {}, False)
"""What a provider's own tool found, which only a request to that provider can open."""


class QuotedHistory:
    """All that the messages hold: their text whole, and each attachment in its place."""

    def __init__(self, history: Sequence[BaseMessage], reads: Callable[[Attachment], bool]) -> None:
        self._reads = reads
        self.unread: list[Attachment] = []
        """Those that the writer cannot read. Only their names are in the transcript."""
        self._pieces = [piece for message in history for piece in self._message(message)]

    @property
    def has_attachments(self) -> bool:
        return any(isinstance(piece, dict) for piece in self._pieces)

    def content(self, instruction: str) -> str | list[str | Json]:
        """Make the content of a message that holds the transcript and then the instruction."""
        pieces = ["<conversation>\n", *self._pieces, "</conversation>\n\n", instruction]
        blocks: list[Any] = []
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
            run = [*group]
            blocks += [{"type": "text", "text": "".join(map(str, run))}] if is_text else run
        return blocks if len(blocks) > 1 else str(blocks[0]["text"])

    def note(self) -> str:
        """Word an addition to the summary, so that the model knows what it can no longer see."""
        counts = Counter(map(_label, self.unread))
        names = ", ".join(name if n == 1 else f"{name} ({n} times)" for name, n in counts.items())
        return names and f"\n\nThis summary was written without reading: {names}."

    def _message(self, message: BaseMessage) -> Iterator[str | Json]:
        fields = vars(message)
        calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
        failed = fields.get("status") == "error" and "error"
        labels = {"type": fields.get("role") or message.type, "name": message.name}
        labels |= {"answers": fields.get("tool_call_id"), "status": failed}
        attributes = "".join(f' {key}="{escape(value)}"' for key, value in labels.items() if value)
        yield f"<message{attributes}>"
        content = [message.content] if isinstance(message.content, str) else message.content
        blocks = [
            b for b in content if isinstance(b, str) or not (calls and b.get("type") in CALLS)
        ]
        for block in blocks:
            yield from self._value(block)
        for call in calls:
            yield f"<tool_call>{escape(repr((call['id'], call['name'], call['args'])), False)}"
            yield "</tool_call>"
        yield "</message>\n"

    def _value(self, value: object) -> Iterator[str | Json]:
        if isinstance(value, dict):
            yield from self._block(value)
        elif isinstance(value, list | tuple):
            for each in value:
                yield from self._value(each)
                yield "\n"
        elif isinstance(value, bytes):
            yield from self._attachment(Attachment("binary data", {}, False))
        else:
            yield escape(str(value), quote=False)

    def _block(self, block: Json) -> Iterator[str | Json]:
        kind = block.get("type")
        if attachment := attachment_in(block):
            yield from self._attachment(attachment)
        elif kind in THINKING:
            if isinstance(text := block.get("thinking") or block.get("reasoning"), str):
                yield f"<reasoning>{escape(text, quote=False)}</reasoning>"
        elif kind == "text" and block.keys() - BOOKKEEPING == {"type", "text"}:
            yield from self._value(block["text"])
        else:
            yield "<block>"
            for key, value in block.items():
                if key not in BOOKKEEPING and value is not None:
                    yield f"{escape(str(key))}: "
                    if key == "encrypted_content":
                        yield from self._attachment(ENCRYPTED)
                    else:
                        yield from self._value(repr(value) if key in DATA else value)
                    yield "\n"
            yield "</block>"

    def _attachment(self, attachment: Attachment) -> Iterator[str | Json]:
        if attachment.block and self._reads(attachment):
            yield f"[{escape(_label(attachment))}:]"
            yield attachment.block
        else:
            self.unread.append(attachment)
            yield f"[{escape(_label(attachment))}, not shown]"


def _label(attachment: Attachment) -> str:
    return f"{attachment.kind} {attachment.name}" if attachment.name else attachment.kind
