"""When to compact, by expected cost. All sizes are in the provider's tokens."""

import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil
from typing import Literal, NamedTuple

from langcache.planning.context import Quote
from langcache.planning.costs import Rates
from langcache.planning.lifetime.lapse import Lapse

ASSUMED_WINDOW = 128_000
"""For a model without a profile. If its window is smaller, an overflow shows that."""
TRIGGER_SHARE = 0.75
"""Of the window. The rest is room for one more step, the summary and the reply."""
KEEP_SHARE = 0.15
"""Of the lowest threshold, by default."""
KEEP_AT_MOST = 0.8
"""Of the lowest threshold. With more, nearly every call would compact."""
AUTO_KEEP = 20_000
"""With `early="auto"`, by default. Cost alone would keep almost nothing."""
REREAD_SHARE, REREAD_MOST, REREAD_CALLS = 0.25, 10_000, 3
"""After a cut, an agent reads this share of it again, up to so many tokens in so many calls.
After 41 recorded compactions of Claude Code, prompts grew by an extra 9,600 tokens on average."""
SUMMARY_SHARE = 0.9
"""Of the window: what a summary request may take, which leaves room for its reply."""
SUMMARY_TOKENS = 1000
"""Assumed, until a conversation has had one."""
STEPS_RECALLED = 8
"""The latest calls whose growth predicts the next one's."""
DENSEST = 3
"""Tokens for each estimated one, at worst, as in digits or base64."""
SMALLEST_WINDOW = 4096
"""That of the smallest models in use, and the default of some local servers."""
NEAR_WINDOW = 0.7
"""Of the window. A host may count the room for the reply, and our size is an estimate."""
RECOVERIES = 4
"""For one call. What is kept may still exceed a limit on documents, which can be as low as five."""
_REFUSAL = re.compile(
    r"\W*((I'?m |I am )?(so |very )?(sorry|afraid)|unfortunately|I apologi[sz]e|as an AI"
    r"|I('m| am)? (can ?not|can'?t|won'?t|will not|can only|must decline"
    r"|unable|not able|only able))\b",
    re.IGNORECASE,
)
REFUSAL_CHARS = 600
"""A refusal is a few sentences. A longer reply that opens with an apology goes on to comply."""
TIER_MARGIN = 0.98
"""The newest messages' size is an estimate, and one token too many reprices the whole prompt."""


class Band(NamedTuple):
    """The sizes from which compaction may and must happen, and what it keeps."""

    early: int
    trigger: int
    keep: int
    auto: bool = False
    """The user has named no size, so each cut must also pay for what the agent reads again."""


class CutEstimate(NamedTuple):
    """A prompt, and what compacting it now would do."""

    tokens: int
    tokens_after: int
    head: int
    """Tools and instructions, which a compaction leaves in the cache."""
    summary: int
    """Its expected length, or 0 where none is written."""
    earlier: Sequence[int]
    """The sizes of the conversation's earlier prompts, since the last cut."""

    @property
    def saving(self) -> int:
        return self.tokens - self.tokens_after

    @property
    def carried(self) -> int:
        """By how much the earlier prompts exceeded `tokens_after`, in all."""
        larger = self.earlier[bisect(self.earlier, self.tokens_after) :]
        return sum(larger) - len(larger) * self.tokens_after

    @property
    def reread(self) -> int:
        """How much of what was cut the agent is expected to read again."""
        return min(round(self.saving * REREAD_SHARE), REREAD_MOST)

    @property
    def rereading_reads(self) -> int:
        """The tokens that its extra calls for that read from the cache."""
        return ceil(REREAD_CALLS * self.reread / REREAD_MOST) * (self.tokens_after + self.reread)


def band_for(
    window: int | None, trigger: int | None, early: int | Literal["auto"] | None, keep: int | None
) -> Band:
    """Complete the user's thresholds with defaults for a model of this context window."""
    limit = trigger or max(
        round((window or ASSUMED_WINDOW) * TRIGGER_SHARE), round((keep or 0) / KEEP_AT_MOST)
    )
    if early == "auto":
        # A small window must leave room to grow between two cuts.
        keep = min(AUTO_KEEP, trigger or limit // 2) if keep is None else keep
        return Band(min(keep + AUTO_KEEP, limit), limit, keep, auto=True)
    early = min(early or limit, limit)
    return Band(early, limit, round(early * KEEP_SHARE) if keep is None else keep)


def is_surely_below(band: Band, counted: int, estimated_since: float) -> bool:
    """Whether a counted prompt stays under the band, however dense what was added since."""
    return counted + DENSEST * estimated_since < band.early


def is_within_a_step(band: Band, tokens: int) -> bool:
    """Whether one more step could reach the trigger. None is larger than the prompt."""
    return 2 * tokens >= band.trigger


def is_mostly_cold(tokens: int, warm: int, head: int) -> bool:
    """Whether the cache holds less than half of the history."""
    return warm < (head + tokens) / 2


def first_summary_tokens(replaced: int) -> int:
    """Guess the length of a first summary of so many tokens."""
    return min(SUMMARY_TOKENS, replaced // 4) + 1


def has_room_for_task(band: Band, tokens: int, head: int, task: float) -> bool:
    """Whether the user's request may outlive a trim, and leave half of the room gained."""
    return task < (min(band.early, tokens) - band.keep - head) / 2


def keep_after_overflow(band: Band, tokens: int, window: int | None, earlier: int) -> float:
    """Choose the tokens to keep after an overflow: a quarter as many for each `earlier` one."""
    return min(band.keep, tokens / 2, (window or tokens) / 2) / (1 << 2 * earlier)


def may_be_overflow(subject: str, tokens: int, window: int | None, largest: int) -> bool:
    """Whether an unfamiliar refusal is worth one try with a shorter prompt.

    `subject` is what its words seem to be about, and `largest` the most tokens that the model is
    known to have taken.
    """
    if window and tokens > window:
        return True
    if subject == "other" or tokens < SMALLEST_WINDOW:
        return False
    return subject == "size" or tokens > max(largest, (window or 0) * NEAR_WINDOW)


def flaw_in_summary(text: str, replaced: float) -> str | None:
    """Why a text is plainly no summary of so many tokens."""
    if not text:
        return "was empty"
    if len(text) < REFUSAL_CHARS and _REFUSAL.match(
        text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    ):
        return "was a refusal"
    # A word such as "Done." sums up nothing. From 10,000 tokens the least rises, to two sentences.
    least_bytes = min(200, max(min(8, replaced / 100), (replaced - 10_000) / 250))
    return "was too short" if len(text.encode(errors="replace")) < least_bytes else None


def calls_to_skip(failures: int) -> int:
    """Count the calls to let pass before another try. The gap doubles with each failure."""
    return (1 << failures) // 2 - 1


def longest_part(ends: Mapping[int, int], room: float) -> int | None:
    """Choose where a part ends: the last of `ends` whose tokens fit, or else the first."""
    fitting = (end for end, tokens in ends.items() if tokens <= room)
    return max(fitting, default=min(ends, default=None))


def other_writer_is_cheaper(own: Quote | None, other: Quote | None, warm: int, length: int) -> bool:
    """Whether a cold model would write a summary for less than the conversation's own.

    `warm` is what the conversation's latest reply says that the cache holds.
    """
    if not (own and other and own.priced and other.priced):
        return False
    own_cost = summary_cost(
        own.rates, own.tokens, min(max(own.warm_tokens, warm), own.tokens), length
    )
    return summary_cost(other.rates, other.tokens, 0, length) < own_cost


def worth_a_cut(band: Band, cut: CutEstimate, limit: int) -> bool:
    """Whether a cut saves enough. Each rewrites what it keeps, so small ones do not pay."""
    room = limit - band.keep
    return cut.saving >= (room / 4 if cut.tokens_after < limit else room / 2)


def reason_to_compact_early(
    band: Band, cut: CutEstimate, rates: Rates, ttl: int, *, cold: bool, tiers: Sequence[int]
) -> str | None:
    """Say why a prompt between `early` and `trigger` should be compacted now, if it should."""
    if not worth_a_cut(band, cut, band.early):
        return None
    if any(cut.tokens_after < tier * TIER_MARGIN < cut.tokens for tier in tiers):
        return "the prompt would cross into a dearer price tier"
    costs = _costs(band, cut, rates, ttl)
    if cold:
        pays = not band.auto or costs.cold_summary <= _cost_of_keeping(cut, rates, ttl)
        return "the cache is cold anyway" if pays else None
    # A cycle's mean cost is lowest where the reads that it has piled up equal one compaction.
    pays = cut.carried * rates.read >= costs.warm_summary + costs.rewrite
    return "the saving in reads pays for it" if pays else None


def is_last_use(band: Band, cut: CutEstimate, rates: Rates, ttl: int) -> bool:
    """Whether the next call is so likely to compact that writing this one's history is waste."""
    steps = [new - old for old, new in pairwise([*cut.earlier[-STEPS_RECALLED:], cut.tokens])]
    if not steps or not worth_a_cut(band, cut, band.trigger):
        return False
    staying = sum(cut.tokens + step < band.trigger for step in steps)
    return rates.write_gain((staying + 0.5) / (len(steps) + 1), ttl) < 0


def lapse(band: Band, cut: CutEstimate, rates: Rates, ttl: int) -> Lapse | None:
    """Price a cut in a pause, against what a late return would cost. `None` if it is too small."""
    if not worth_a_cut(band, cut, band.early):
        return None
    costs = _costs(band, cut, rates, ttl)
    if band.auto:  # a late return need not compact at all
        return costs._replace(
            cold_summary=min(costs.cold_summary, _cost_of_keeping(cut, rates, ttl))
        )
    return costs


def _costs(band: Band, cut: CutEstimate, rates: Rates, ttl: int) -> Lapse:
    """Price a cut: its summary with the cache warm and cold, and the rewrite that follows."""
    rewrite = rates.miss_cost(max(0, cut.tokens_after - cut.head), ttl)
    rewrite += _rereading(cut, rates, ttl) * band.auto
    if not cut.summary:
        return Lapse(0.0, 0.0, rewrite)
    replaced = cut.head + cut.saving + cut.summary
    return Lapse(
        summary_cost(rates, cut.tokens, cut.tokens, cut.summary),
        summary_cost(rates, replaced, 0, cut.summary),
        rewrite,
    )


def _rereading(cut: CutEstimate, rates: Rates, ttl: int) -> float:
    return cut.reread * rates.write(ttl) + cut.rereading_reads * rates.read


def _cost_of_keeping(cut: CutEstimate, rates: Rates, ttl: int) -> float:
    """What a cold history costs uncut, beyond a cut's: it is written, and then read as before."""
    return cut.saving * rates.write(ttl) + cut.carried * rates.read - _rereading(cut, rates, ttl)


def summary_cost(rates: Rates, tokens: int, read: int, length: int) -> float:
    """Price a summary of `length` tokens, whose prompt has `tokens` and reads `read` of them."""
    return rates.prompt_cost(tokens, read, 0) + length * rates.output
