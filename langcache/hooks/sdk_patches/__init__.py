"""One file for each kind of SDK: a patch where it sends, which is inert outside a call of ours."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from langcache.engine.requests import SdkRequest
from langcache.providers.base import without
from langcache.providers.model_classes import ModelClass


def install(module: str, sdk: str) -> bool:
    """Patch an SDK, and again wherever another library has hidden that. False if it has moved."""
    if renew := getattr(patches := _installed(module, sdk), "renew", None):
        renew(sdk)
    return patches is not None


@cache
def _installed(module: str, sdk: str) -> ModuleType | None:
    try:
        patches = import_module(f"{__name__}.{module}")
        patches.install(sdk)
    except (ImportError, AttributeError):
        return None
    return patches


def build_request(
    model_class: ModelClass, model: Any, messages: Any, arguments: Mapping[str, Any]
) -> SdkRequest | None:
    """Build the request that the model would send, by code that has no way to send it."""
    module = import_module(f"{__name__}.{model_class.module}")
    request: SdkRequest | None = module.build_request(model, messages, without(arguments, "stream"))
    return request
