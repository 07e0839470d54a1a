"""A limit on spending, and the error for a call that it refuses."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from langcache.errors import ModelError
from langcache.ledger.labels import BUILT_IN


@dataclass(frozen=True)
class Budget:
    """The most that calls may cost.

    Args:
        usd: The limit, in dollars.
        per: "thread", or a key of a run's metadata, for each value to have a limit of its own.
        period: "day" or "month", for the count to start again with each, in UTC.
    """

    usd: float
    per: str | None = None
    period: Literal["day", "month"] | None = None

    def __post_init__(self) -> None:
        usd, per = self.usd, self.per
        if isinstance(usd, bool) or not isinstance(usd, int | float) or not 0 <= usd < math.inf:
            raise ValueError(f"A budget's usd must be a number, 0 or more, not {usd!r}.")
        is_label = isinstance(per, str) and per and per not in BUILT_IN
        if not (is_label or per in (None, "thread")):
            raise ValueError(
                f"A budget's per must be None, 'thread' or a key of a run's metadata other than "
                f"{', '.join(key for key in BUILT_IN if key != 'thread')}, not {per!r}."
            )
        if self.period not in (None, "day", "month"):
            raise ValueError(
                f"A budget's period must be None, 'day' or 'month', not {self.period!r}."
            )


class BudgetExceededError(ModelError):
    """A call was not sent, since its expected cost would pass a budget.

    `value` is the thread or the label's value, and `spent_usd` includes the calls in flight.
    """

    is_retryable = False

    def __init__(
        self, budget: Budget, value: str | None, spent_usd: float, expected_usd: float
    ) -> None:
        super().__init__(budget, value, spent_usd, expected_usd)
        self.budget, self.value = budget, value
        self.spent_usd, self.expected_usd = spent_usd, expected_usd

    def __str__(self) -> str:
        budget = self.budget
        period = f" a {budget.period}" if budget.period else ""
        whose = f" for {budget.per} {self.value!r}" if budget.per else ""
        return (
            f"The call was not sent. Of the budget of ${budget.usd:,.4f}{period}{whose}, "
            f"${self.spent_usd:,.4f} is spent or in flight, and the call is expected to cost "
            f"${self.expected_usd:,.4f}."
        )


def check_budgets(given: Iterable[Budget] | None) -> list[Budget]:
    """Check the argument `budgets`. Of those that count the same calls, keep the lowest."""
    budgets = list(given) if isinstance(given, Iterable) else None
    if given is not None and (budgets is None or not all(isinstance(b, Budget) for b in budgets)):
        raise TypeError('budgets must be a list of Budget, such as [Budget(5, per="thread")].')
    highest_first = sorted(budgets or (), key=lambda budget: -budget.usd)
    return list({(budget.per, budget.period): budget for budget in highest_first}.values())
