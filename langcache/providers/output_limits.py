"""The limit on a reply's length, which the model classes know by three names."""

from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel

from langcache.providers.base import without
from langcache.providers.copies import copy_of

NAMES = frozenset({"max_tokens", "max_completion_tokens", "max_output_tokens"})


def limit_of(model: BaseChatModel, arguments: Mapping[str, Any]) -> int | None:
    """Find the limit on a reply's length: the call's, or else the model's."""
    given, fields = filter(NAMES.__contains__, reversed(list(arguments))), vars(model)
    limits = *map(arguments.get, given), *map(fields.get, NAMES)
    return next(filter(None, limits), None)


def with_limit(
    model: BaseChatModel, arguments: Mapping[str, Any], limit: int
) -> tuple[BaseChatModel, dict[str, Any]]:
    """Set the limit on a reply's length, under the name that the model's class takes.

    Gemini refuses the other names, and OpenAI's Responses API may ignore them.
    """
    field = type(model).model_fields.get("max_tokens")
    name = "max_output_tokens" if "max_output_tokens" in vars(model) else "max_tokens"
    if field and field.alias == "max_completion_tokens":
        name = field.alias
    if "beta_use_converse_api" in vars(model):  # ChatBedrock's own limit outranks a call's
        model = copy_of(model, **{name: limit})
    return model, without(arguments, *NAMES) | {name: limit}
