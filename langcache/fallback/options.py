"""What users can set on a fallback model."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from langchain_core.messages import BaseMessage

Policy = Literal["ordered", "cheapest"]
Selector = Callable[[Sequence[BaseMessage], Mapping[str, Any]], object]
"""From a call's messages and metadata to a route's model, name or position, or `None`."""


@dataclass(frozen=True, kw_only=True)
class Options:
    policy: Policy
    select: Selector | None
    max_wait: float
    max_stay: float
    max_retries: int
    usd_per_second: float
    stall_timeout: float
    answer_timeout: float

    def __post_init__(self) -> None:
        if self.policy not in get_args(Policy):
            raise ValueError(f"policy must be one of 'ordered', 'cheapest', not {self.policy!r}.")
        select = self.select
        if select is not None and (not callable(select) or inspect.iscoroutinefunction(select)):
            raise TypeError("select must be a plain function of (messages, metadata).")
        if type(self.max_retries) is not int or self.max_retries < 0:
            raise ValueError(f"max_retries must be an int, 0 or more, not {self.max_retries!r}.")
        for name in "max_wait", "max_stay":
            if type(value := getattr(self, name)) not in (int, float) or not value >= 0:
                raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")
        for name in "usd_per_second", "stall_timeout", "answer_timeout":
            if type(value := getattr(self, name)) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a number above 0, not {value!r}.")
