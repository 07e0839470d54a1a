"""What a request needs of a model, and whether the model's profile says that it has that."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langcache.planning.failures import LONGEST_RETRY_AFTER_S
from langcache.providers.model_classes import family_of

ALWAYS_PARALLEL = ("bedrock", "bedrock_converse", "google_genai")
"""The families that refuse `parallel_tool_calls`."""
NEEDS = {
    "image_inputs": "images",
    "tool_calling": "tools",
    "pdf_inputs": "files",
    "audio_inputs": "audio",
    "video_inputs": "video",
    "tool_choice": "a forced tool call",
}
"""Keys of a profile, with the words for each."""
CERTAIN = ("image_inputs", "tool_calling")
"""Gateways convert files that a model cannot read, so only these are reason to skip a primary."""
_BLOCKS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image_inputs"),
    **dict.fromkeys(("file", "document", "input_file"), "pdf_inputs"),
    **dict.fromkeys(("audio", "input_audio"), "audio_inputs"),
    "video": "video_inputs",
}


def needs_of(messages: Sequence[BaseMessage], arguments: Mapping[str, Any]) -> set[str]:
    """List the keys of `NEEDS` that a call's attachments and tools require."""
    kinds = {
        block.get("type") or next(iter(block), None)  # Converse names a block by its one key
        for message in messages
        if not isinstance(message.content, str)
        for block in message.content
        if isinstance(block, dict)
    }
    needs = {need for kind, need in _BLOCKS.items() if kind in kinds}
    return needs | {"tool_calling"} if arguments.get("tools") else needs


def takes_response_format(model: BaseChatModel, primary: BaseChatModel, has_tools: bool) -> bool:
    """Whether a backup can be asked for the native structured output that the primary was."""
    family, stated = family_of(model), (model.profile or {}).get("structured_output")
    if family == "google_genai" and has_tools and "gemini-2" in getattr(model, "model", ""):
        return False
    if family == "bedrock":  # its profile has it, but the class cannot ask for it
        return False
    return family == family_of(primary) if stated is None else stated


def sdk_patience(model: BaseChatModel) -> tuple[int, float]:
    """Give the retries that a model's SDK makes, and the longest `retry-after` that it waits for.

    Two retries and two minutes are the openai SDK's defaults. The anthropic SDK has no limit.
    """
    if (family := family_of(model)) is None:
        return 0, 0.0
    own = getattr(model, "max_retries", None)
    longest = LONGEST_RETRY_AFTER_S if family == "anthropic" else 120.0
    return own if isinstance(own, int) else 2, longest
