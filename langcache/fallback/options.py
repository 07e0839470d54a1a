"""What users can set on a fallback model."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from langchain_core.messages import BaseMessage

from langcache.fallback.policy.route_selection import Limits

Policy = Literal["ordered", "cheapest"]
Selector = Callable[[Sequence[BaseMessage], Mapping[str, Any]], object]
"""From a call's messages and metadata to a route's model, name or position, or `None`."""
Classifier = Callable[[Exception], str | None]
"""From a route's error to the name of its kind, or `None` to leave that to langcache."""
STALL_TIMEOUT_S = 120.0
"""The default for a route that accepts a request and then says nothing."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `LangCache.fallback`, checked."""

    policy: Policy = "ordered"
    select: Selector | None = None
    classify: Classifier | None = None
    max_wait: float | None = None
    max_stay: float | None = None
    max_retries: int | None = None
    usd_per_second: float = Limits().usd_per_second
    stall_timeout: float | None = None
    answer_timeout: float = 600.0

    @cached_property
    def limits(self) -> Limits:
        given = {name: getattr(self, name) for name in Limits._fields}
        return Limits(**{name: value for name, value in given.items() if value is not None})

    @property
    def persists(self) -> bool:
        """No limit was set, so a call is not given up while the SDKs would still be trying."""
        return self.max_wait is None and self.max_retries is None and self.stall_timeout is None

    @property
    def stall_s(self) -> float:
        return self.stall_timeout or STALL_TIMEOUT_S

    def __post_init__(self) -> None:
        if self.policy not in get_args(Policy):
            raise ValueError(f"policy must be one of 'ordered', 'cheapest', not {self.policy!r}.")
        for name, of in ("select", "messages, metadata"), ("classify", "error"):
            given = getattr(self, name)
            if given is not None and (not callable(given) or inspect.iscoroutinefunction(given)):
                raise TypeError(f"{name} must be a plain function of ({of}).")
        if type(self.limits.max_retries) is not int or self.limits.max_retries < 0:
            raise ValueError(f"max_retries must be an int, 0 or more, not {self.max_retries!r}.")
        for name in "max_wait", "max_stay":
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and value >= 0):
                raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
        for name in "usd_per_second", "stall_timeout", "answer_timeout":
            value = getattr(self, name)
            unset = value is None and name == "stall_timeout"
            if not unset and not (type(value) in (int, float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
