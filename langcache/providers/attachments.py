"""Recognises an attachment in any provider's content block, and says who can read it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from langchain_core.messages import HumanMessage

from langcache.providers.base import Json, without

_STANDARD = {"image", "audio", "video", "file", "text-plain"}
_TYPES = _STANDARD | {"image_url", "document", "input_image", "input_file", "input_audio"}
_CONVERSE = ("image", "document", "video", "audio")


class Attachment(NamedTuple):
    """Content that is not text."""

    kind: str
    block: Json
    """In LangChain's standard form, if `portable`."""
    portable: bool
    name: str | None = None

    def readable(self, profile: Mapping[str, Any], *, has_seen_it: bool) -> bool:
        """Whether a model can read it. In doubt it cannot, since its class may drop it unseen."""
        if not self.portable:
            return has_seen_it
        is_pdf = self.kind == "file" and self.block.get("mime_type") in ("application/pdf", None)
        return bool(profile.get(f"{'pdf' if is_pdf else self.kind}_inputs", has_seen_it))


def attachment_in(block: Json) -> Attachment | None:
    """Read the attachment in a content block. `None` for text, even text sent as a document."""
    kind = block.get("type")
    if kind is None:
        return _from_converse(block)
    if kind == "media":  # Gemini's
        return Attachment("file", block, False)
    if kind == "image_generation_call" and block.get("result"):  # OpenAI's
        mime_type = f"image/{block.get('output_format') or 'png'}"
        return _standardised({"type": "image", "base64": block["result"], "mime_type": mime_type})
    return _standardised(block) if isinstance(kind, str) and kind in _TYPES else None


def _from_converse(block: Json) -> Attachment | None:
    for field in _CONVERSE:
        if isinstance(inner := block.get(field), dict) and "source" in inner:
            is_text = isinstance(inner["source"], dict) and "text" in inner["source"]
            return None if is_text else Attachment(field, block, False, inner.get("name"))
    return None


def _standardised(block: Json) -> Attachment | None:
    source = block.get("source")
    if "text" in block or (isinstance(source, dict) and source.get("type") in ("text", "content")):
        return None
    standard: Json = {**HumanMessage([block]).content_blocks[0]}
    if "text" in standard:
        return None
    names = block | standard | (standard.get("extras") or {})
    name = names.get("filename") or names.get("title")
    if standard["type"] not in _STANDARD:
        return Attachment("file", block, False, name)
    return Attachment(standard["type"], without(standard, "id", "cache_control"), True, name)
