"""The one table of LangChain's chat model classes: each one's SDK, format and cache controls."""

from functools import lru_cache
from typing import Any, NamedTuple

from langcache.providers.chat import OPENAI_FIELDS


class ModelClass(NamedTuple):
    """How one LangChain package reaches its provider.

    A cache control is a marker on a content block, or with "=" after its name a call's argument.
    """

    family: str
    """The `model_provider` in its replies, which tells their format."""
    module: str
    """The file in hooks/sdk_patches that has its `install` and `build_request`."""
    sdk: str
    native: frozenset[str] = frozenset()
    """The cache controls that its own provider takes."""
    carried: frozenset[str] = frozenset()
    """Others that it carries to the wire intact, for a gateway to take. It chokes on the rest."""
    takes_stream_flag: bool = True
    """Otherwise it would mistake LangChain's `stream` argument for a setting of the model's."""


_MARKER, _ARGUMENT = frozenset({"cache_control"}), frozenset({"cache_control="})
_CLAUDE = _MARKER | _ARGUMENT
_FIELDS = frozenset(f"{name}=" for name in OPENAI_FIELDS)
_OPENAI = _FIELDS | {"prompt_cache_breakpoint"}
CONTROLS = _CLAUDE | _OPENAI | {"cachePoint"}
MODEL_CLASSES = {
    "langchain_anthropic": ModelClass("anthropic", "stainless", "anthropic", _CLAUDE),
    "langchain_google_vertexai.model_garden": ModelClass(
        "anthropic", "model_garden", "anthropic", _MARKER, _ARGUMENT
    ),
    "langchain_openai": ModelClass("openai", "stainless", "openai", _OPENAI, _MARKER),
    "langchain_qwq": ModelClass("dashscope", "stainless", "openai", _MARKER, _OPENAI),
    "langchain_deepseek": ModelClass("deepseek", "stainless", "openai", carried=_FIELDS),
    "langchain_aws.chat_models.bedrock": ModelClass("bedrock", "boto", "botocore", _CLAUDE),
    "langchain_aws.chat_models.bedrock_converse": ModelClass(
        "bedrock_converse", "boto", "botocore", _ARGUMENT | {"cachePoint"}
    ),
    "langchain_google_genai": ModelClass(
        "google_genai", "google", "google.genai", takes_stream_flag=False
    ),
    "langchain_openrouter": ModelClass(
        "openrouter", "openrouter", "openrouter", _CLAUDE, _OPENAI - {"prompt_cache_retention="}
    ),
}
"""By the module or package that defines a chat model's class, or the nearest of its bases."""
FAMILIES = frozenset(model_class.family for model_class in MODEL_CLASSES.values())


@lru_cache(maxsize=256)
def model_class_of(cls: type) -> ModelClass | None:
    """Look up a chat model's class in the table. `None` if it is not supported."""
    for base in cls.__mro__:
        for name in base.__module__, base.__module__.partition(".")[0]:
            if name in MODEL_CLASSES:
                return MODEL_CLASSES[name]
    return None


def family_of(model: Any) -> str | None:
    """Name the format of a model's replies. `None` if its class is not supported."""
    if getattr(model, "beta_use_converse_api", False):
        return "bedrock_converse"
    model_class = model_class_of(model.__class__)
    return model_class.family if model_class else None
