"""Enforces budgets. Each counts the ledger's records, and the expected cost of calls in flight."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from langcache.budgets import Budget, BudgetExceededError
from langcache.engine.io import IO
from langcache.engine.stages import for_caller
from langcache.ledger.records import Call
from langcache.planning.context import CallContext
from langcache.planning.costs import Rates
from langcache.planning.hashing import digester
from langcache.planning.rules import DAY, HOUR
from langcache.planning.tables import PRIVATE, Table
from langcache.state.store import Store
from langcache.warn_once import WarnOnce

UNITS_PER_USD = 10**9
"""Counters are integers, which every store adds atomically and exactly."""
FIRST_OUTPUT_TOKENS = 1000
"""Held for a reply until its call site has had one. A guess never refuses its own call."""
OUTPUT_WEIGHT = 0.25
"""Of the latest reply, in the mean length of a call site's."""
OUTPUTS = Table("output tokens", float, capacity=10_000, lifetime=HOUR)
"""They expire, or one long reply could refuse all the calls that would correct its mean."""
_DATES = {None: "", "day": "%Y-%m-%d", "month": "%Y-%m"}
_KEPT_S = {None: 45 * DAY, "day": 2 * DAY, "month": 32 * DAY}
"""After a counter's last use."""
_ABANDONED = re.compile(r"(?<!Connect)(?<!Pool)Timeout|Cancel|KeyboardInterrupt")
"""The errors of a request that the provider may have gone on to answer, and to bill."""
_digest = digester(None)  # unkeyed, or a new secret would start every count again
UNPRICED = "%s has no known price, so budgets cannot count its calls. Give it one in `prices`."
NO_VALUE = "A call has no %s, so the budget for each does not cover it."


class Estimate(NamedTuple):
    """A request's expected cost."""

    input_usd: float = 0.0
    output_rate: float = 0.0
    max_output: float = math.inf
    """In tokens."""

    @classmethod
    def uncached(cls, tokens: float, rates: Rates | None, max_output: object) -> "Estimate":
        """Price so many tokens as plain input. An unpriced model's cost nothing."""
        most = max_output if isinstance(max_output, int) else math.inf
        return cls(tokens * rates.input, rates.output, most) if rates else cls()


class Account(NamedTuple):
    """One budget's count for one value of its `per`, in one period."""

    budget: Budget
    value: str | None
    name: str


class Held(NamedTuple):
    """What one `LangCache` counts for a request in flight."""

    spending: "Spending"
    accounts: list[Account]
    units: int
    site: bytes


class Hold:
    """A request's expected cost, which its budgets count until it is released."""

    def __init__(self) -> None:
        self._held: list[Held] = []

    @classmethod
    async def take(cls, context: CallContext, model: str, cost: Estimate, io: IO) -> "Hold":
        """Count a request against all the budgets on its run, or raise `BudgetExceededError`."""
        hold, origin = cls(), context.origin
        site = PRIVATE + repr((model, context.kind, origin.path, origin.source)).encode()
        try:
            for spending, labels in origin.budgets:
                hold._held.append(await spending.admit(origin.thread, labels, site, cost, io))
        except BaseException:
            hold.release()
            raise
        return hold

    def booked(self, call: Call, *, cut_short: bool = False) -> None:
        """Take in an attempt's record. One that may have cost more counts as was expected."""
        is_unknown = call.cost_usd is None and (not call.error or _ABANDONED.search(call.error))
        for spending, accounts, units, site in self._held:
            if cut_short or is_unknown or call.estimated:
                spending.add(accounts, max(0, units - _units(call.cost_usd or 0)))
            elif call.output_tokens is not None and not call.error:
                spending.store.commit([OUTPUTS.change(site, partial(_mean, call.output_tokens))])

    def release(self) -> None:
        """Stop counting the expected cost, once the real one has been booked."""
        held, self._held = self._held, []
        for spending, accounts, units, _ in held:
            spending.add(accounts, -units)


class Spending:
    """The counts of one engine's budgets. It is also the ledger's sink for them."""

    def __init__(self, budgets: Sequence[Budget], store: Store, notices: WarnOnce) -> None:
        self._budgets, self.store, self._notices = budgets, store, notices
        if not store.shared and any(budget.period for budget in budgets):
            message = (
                "A budget has a period but there is no store, so each process keeps a count of "
                "its own, and a restart resets it."
            )
            notices.warn(message, message)

    def __call__(self, call: Call) -> None:
        """Count a finished record's cost."""
        if call.cost_usd:
            self.add(self._accounts(call.thread, call.labels, call.at), _units(call.cost_usd))
        elif call.cost_usd is None and call.input_tokens:
            self._notices.warn((UNPRICED, call.model), UNPRICED, call.model)

    async def admit(
        self, thread: str | None, labels: Mapping[str, str], site: bytes, cost: Estimate, io: IO
    ) -> Held:
        """Count a request's expected cost, or raise `BudgetExceededError`."""
        store = self.store
        accounts = self._accounts(thread, labels, store.clock.now())
        output = store.get(OUTPUTS, site)
        needed, held = (
            _units(cost.input_usd + cost.output_rate * min(tokens, cost.max_output))
            for tokens in (output or 0, FIRST_OUTPUT_TOKENS if output is None else output)
        )
        with suppress(BudgetExceededError):
            await self._take(accounts, needed, held, io)
            return Held(self, accounts, held, site)
        # Other workers' calls may have cost less than this process last heard.
        await io.call(store.sync_counters, store.async_counters)
        await self._take(accounts, needed, held, io)
        return Held(self, accounts, held, site)

    def add(self, accounts: list[Account], units: int) -> None:
        """Change some counts. Other workers hear of it in the background."""
        if units:
            self.store.counters.add(self._expiries(accounts), units)
            self.store.publish_counters()

    async def _take(self, accounts: list[Account], needed: int, held: int, io: IO) -> None:
        """Add `held` to each count, if each had room for `needed` before it.

        Of two workers that add at once, the later one to reach the store sees the other's part.
        """
        store, expiries = self.store, self._expiries(accounts)
        with store.counters.lock:
            counters = store.counters.add(expiries, 0)
            before = [counter.own for counter in counters]
            _check(accounts, [counter.own + counter.others for counter in counters], needed)
            store.counters.add(expiries, held)
        try:
            await io.call(store.sync_counters, store.async_counters)
            totals = [own + counter.others for own, counter in zip(before, counters, strict=True)]
            _check(accounts, totals, needed)
        except BaseException:
            self.add(accounts, -held)
            raise

    def _accounts(self, thread: str | None, labels: Mapping[str, str], at: float) -> list[Account]:
        accounts, moment = [], datetime.fromtimestamp(at, UTC)
        for budget in self._budgets:
            value = thread if budget.per == "thread" else labels.get(budget.per or "")
            if budget.per and value is None:
                key = "thread_id" if budget.per == "thread" else f"{budget.per!r} in its metadata"
                self._notices.warn((NO_VALUE, key), NO_VALUE, key)
                continue
            name = ascii((budget.per, value, moment.strftime(_DATES[budget.period])))
            accounts.append(Account(budget, value, f"spent:{_digest(name.encode()).hex()}"))
        return accounts

    def _expiries(self, accounts: list[Account]) -> dict[str, float]:
        now = self.store.clock.now()
        return {each.name: now + _KEPT_S[each.budget.period] for each in accounts}


def _check(accounts: list[Account], totals: list[int], needed: int) -> None:
    """Refuse a request that does not fit. With no room at all, even an unpriced one does not."""
    for (budget, value, _), total in zip(accounts, totals, strict=True):
        if total + max(1, needed) > _units(budget.usd):
            spent, expected = total / UNITS_PER_USD, needed / UNITS_PER_USD
            raise for_caller(BudgetExceededError(budget, value, spent, expected))


def _mean(latest: int, old: float | None) -> float:
    return latest if old is None else old + OUTPUT_WEIGHT * (latest - old)


def _units(usd: float) -> int:
    return round(usd * UNITS_PER_USD)
