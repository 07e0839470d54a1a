"""One file for each kind of SDK: a patch where it sends, which is inert outside a call of ours."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from langcache.engine.requests import SdkRequest
from langcache.providers.base import without
from langcache.providers.model_classes import ModelClass, model_class_of

_seen: dict[tuple[type, str], bool] = {}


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


def sees(model: Any, name: str, messages: Any) -> bool:
    """Whether the patches take a supported model's requests. Some formats of its SDK's pass by."""
    if (key := (type(model), name)) not in _seen and (kind := model_class_of(model.__class__)):
        with suppress(Exception):  # what is wrong with the call will show when it is sent
            _seen[key] = build_request(kind, model, messages, {}) is not None
    return _seen.get(key, True)


def note_seen(model: Any, name: str, *, seen: bool) -> None:
    """Note whether the patches took a model's latest request. A subclass's own may pass by."""
    _seen[type(model), name] = seen


def build_request(
    model_class: ModelClass, model: Any, messages: Any, arguments: Mapping[str, Any]
) -> SdkRequest | None:
    """Build the request that the model would send, by code that has no way to send it."""
    module = import_module(f"{__name__}.{model_class.module}")
    request: SdkRequest | None = module.build_request(model, messages, without(arguments, "stream"))
    return request
