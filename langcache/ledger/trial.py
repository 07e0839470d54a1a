"""Compares what held-out conversations cost with what the others cost."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from langcache.ledger.labels import Cell
from langcache.ledger.records import Call
from langcache.ledger.table import counted, dollars

MIN_CONVERSATIONS = 20
"""In each group. With fewer, heavy-tailed costs too often fall outside the interval."""
MIN_SHARE = 1e-9  # a damaged log's share must not overflow a weight
Z = 1.96
WORTH_TELLING = 0.1
"""A trial that shows no difference says what it needs to show one of this size."""
TERMS = (
    "Costs are the provider's own counts, with output, pings and summaries. Both groups share "
    "the provider's cache, such as a warm system prompt, and both keep repair, fallback, budgets, "
    "existing summaries, and compaction on overflow with any recall tool."
)


class GroupSums(NamedTuple):
    """Sums over one group's conversations, from which its mean and spread follow.

    A conversation of cost x has the weight w, which is one over its chance of being in the group.
    So both groups stand for the same traffic, even if the share was changed midway.
    """

    conversations: int = 0
    unpriced: int = 0
    unpriced_own: int = 0
    """Summaries and pings that have no price, without which the ratio would flatter us."""
    w: float = 0.0
    wx: float = 0.0
    ww: float = 0.0
    wwx: float = 0.0
    wwxx: float = 0.0

    @classmethod
    def sum(cls, parts: Iterable["GroupSums"]) -> "GroupSums":
        """Add up several sums."""
        return cls(*map(sum, zip(*filter(any, parts), strict=True)))

    @property
    def mean_usd(self) -> float | None:
        return self.wx / self.w if self.conversations else None

    @property
    def effective_count(self) -> float:
        """How many conversations of equal weight would tell as much."""
        return self.w**2 / self.ww if self.conversations else 0.0

    @property
    def relative_variance(self) -> float:
        """The variance of a conversation's cost, over the square of its mean."""
        mean, count = self.wx / self.w, self.effective_count
        squares = self.wwxx - 2 * mean * self.wwx + mean**2 * self.ww
        return squares / self.ww / mean**2 * count / (count - 1)


class _Conversation(NamedTuple):
    cell: Cell
    start: int
    """A hash of its first record's call site and turn."""
    usd: float | None
    """`None` once it has proved to be several that open alike."""


class Conversations:
    """The cost so far of the trial's latest conversations. One that is forgotten starts anew."""

    def __init__(self, limit: int) -> None:
        self.share: float | None = None
        """The latest holdout, if there has been one."""
        self._limit, self._latest = limit, -math.inf
        self._open: OrderedDict[int, _Conversation] = OrderedDict()
        self._one_copy = lru_cache(1024)(lambda cell: cell)  # a cell outweighs the rest of an entry

    def add(self, call: Call, cell: Cell) -> tuple[Cell, GroupSums, bool]:
        """Give the cell where a record's conversation began, and what it adds to its group.

        The last value says that it is outside the trial after all, since others open alike.
        """
        share = min(max(call.holdout or 0.0, MIN_SHARE), 1 - MIN_SHARE)
        if call.at >= self._latest:
            self.share, self._latest = share, call.at
        if call.cost_usd is None:
            own = call.kind != "call" and call.input_tokens is not None
            return cell, GroupSums(unpriced=1, unpriced_own=own), False
        # A new share may move a conversation to the other group, so each part counts as one.
        key = hash((call.trial_unit, call.held_out, share))
        has_turn = call.kind == "call" and call.turn is not None and not call.error
        start = hash((call.site, call.turn)) if has_turn else 0
        known = self._open.pop(key, None)
        first, began, before = known or (self._one_copy(cell), start, 0.0)
        begins_again = bool(known and start and start == began and call.thread is None)
        after = None if before is None or begins_again else before + call.cost_usd
        self._open[key] = _Conversation(first, began or start, after)
        if len(self._open) > self._limit:
            self._open.popitem(last=False)
        count = (after is not None) - (known is not None and before is not None)
        old, new, w = before or 0.0, after or 0.0, 1 / (share if call.held_out else 1 - share)
        cost, squares = new - old, (new - old) * (new + old)
        sums = w * count, w * cost, w * w * count, w * w * cost, w * w * squares
        return first, GroupSums(count, 0, 0, *sums), after is None


class Group(NamedTuple):
    """One side of a trial."""

    conversations: int
    mean_usd: float | None
    """What a conversation cost, with its output, pings and summaries."""


class Trial(NamedTuple):
    """The measured cost of a held-out conversation over another's, with a 95% interval."""

    held_out: Group
    others: Group
    unpriced: int
    """Calls of unknown cost, which the means leave out."""
    needed: int | None
    """About how many more conversations a verdict needs. `None` if it needs prices instead."""
    ratio: float | None = None
    low: float | None = None
    high: float | None = None

    def rows(self) -> list[list[str]]:
        """Lay out each group's count and mean cost, unless the means are too early to compare."""
        groups = {"held out, as stock caching": self.held_out, "with langcache": self.others}
        rows = [[name, f"{count:,}", dollars(usd)] for name, (count, usd) in groups.items()]
        return rows if self.ratio else []

    def findings(self) -> tuple[str, str]:
        """Say what the trial shows, and on what terms."""
        left_out = f" Calls of unknown cost are left out: {self.unpriced:,}." * bool(self.unpriced)
        return self._verdict(), TERMS + left_out

    def _verdict(self) -> str:
        if self.needed is None:
            return "The trial claims nothing, since it lacks the price of a model (see prices=)."
        more = f"It needs about {counted(self.needed, 'more conversation')}"
        if not (self.low and self.high):
            return (
                f"The trial claims nothing yet, with {self.held_out.conversations:,} held out and "
                f"{self.others.conversations:,} not. {more}, to have {MIN_CONVERSATIONS} of each."
            )
        measured = (
            f"Measured: a conversation costs {self.ratio:.2f} times as much with stock caching as "
            f"with langcache (95% interval: {self.low:.2f} to {self.high:.2f})"
        )
        if self.low > 1 or self.high < 1:
            return f"{measured}, so langcache {'pays' if self.low > 1 else 'costs more'}."
        wait = f" {more} to show one of {WORTH_TELLING:.0%}." * bool(self.needed)
        return f"{measured}, which shows no difference.{wait}"


def compare(held_out: GroupSums, others: GroupSums, share: float) -> Trial:
    """Work out a trial's result. `share` is how many of the coming conversations are held out."""
    groups = held_out, others
    lacking = [max(0, MIN_CONVERSATIONS - round(each.effective_count)) for each in groups]
    trial = Trial(
        Group(held_out.conversations, held_out.mean_usd),
        Group(others.conversations, others.mean_usd),
        unpriced=held_out.unpriced + others.unpriced,
        needed=round(max(lacking[0] / share, lacking[1] / max(1 - share, MIN_SHARE))),
    )
    only_unpriced = trial.unpriced and not (held_out.wx or others.wx)
    if only_unpriced or held_out.unpriced_own or others.unpriced_own:
        return trial._replace(needed=None)
    if trial.needed:
        return trial
    if not (held_out.mean_usd and others.mean_usd):
        return trial._replace(needed=None)
    # A group that has met no rare, dear conversation shows too low a mean and too little spread,
    # so both are taken to have the larger spread. The floor is above rounding errors.
    variance = max(1e-12, *(each.relative_variance for each in groups))
    counts = [each.effective_count for each in groups]
    ratio, margin = held_out.mean_usd / others.mean_usd, math.exp(_log_margin(variance, counts))
    trial = trial._replace(ratio=ratio, low=ratio / margin, high=ratio * margin)
    if 1 / margin <= ratio <= margin and margin > 1 + WORTH_TELLING:
        # The error falls with the root of the count, and its widening is 5% by then.
        error = math.log1p(WORTH_TELLING) / Z / 1.05
        wanted = variance / error**2 / max(share * (1 - share), MIN_SHARE)
        return trial._replace(needed=max(10, int(round(wanted - sum(counts), -1))))
    return trial


def _log_margin(variance: float, counts: Sequence[float]) -> float:
    """Half the width of the interval for the ratio's logarithm.

    It is widened by its own error, which grows with the costs' skew and fades with their number.
    """
    error = math.sqrt(sum(variance / count for count in counts))
    student = Z + (Z**3 + Z) / (4 * (min(counts) - 1))
    return student * error * (1 + error)
