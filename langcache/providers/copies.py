"""Copies of a chat model, which share its client."""

import weakref
from functools import cache
from typing import Any, TypeVar

Model = TypeVar("Model")


def copy_of(model: Model, **changes: Any) -> Model:
    """Copy a model with other fields. Its client stays open while either model is in use.

    Some releases of ChatGoogleGenerativeAI close the client as soon as any one copy is collected.
    """
    copy: Model = model.model_copy(update=changes)  # type: ignore[attr-defined]
    if hasattr(type(model), "__del__"):
        object.__setattr__(copy, "__class__", _without_finalizer(type(model)))  # type: ignore[arg-type]
        weakref.finalize(copy, id, model)  # holds the original, which still owns the client
    return copy


def _do_nothing(model: object) -> None:
    pass


@cache
def _without_finalizer(cls: Any) -> type:
    if cls.__del__ is _do_nothing:
        return cls  # type: ignore[no-any-return]
    return type(cls.__name__, (cls,), {"__del__": _do_nothing, "__module__": cls.__module__})
