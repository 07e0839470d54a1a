"""Compacts one call's history when it is due, when it overflows, or during the pause after it."""

from contextlib import suppress
from typing import Any

import msgspec

from langcache.budgets import BudgetExceededError
from langcache.compaction import policy
from langcache.compaction.call import CompactedCall, CutPoint
from langcache.compaction.errors import (
    CompactionError,
    describe,
    overflowed,
    subject_of_refusal,
)
from langcache.compaction.history import ENTRY_BYTES, footprint
from langcache.compaction.record import PromptCount, digest
from langcache.compaction.sizes import ends_in_open_call
from langcache.compaction.summarizing import summarize
from langcache.compaction.summary import SummaryClient
from langcache.engine.io import run
from langcache.engine.keep_alive import Offer
from langcache.engine.stages import ModelCall, Next, Response, for_caller
from langcache.errors import AllRoutesFailedError
from langcache.ledger.records import Call
from langcache.records.stamps import COMPACTION, PROMPT

SUMMARIES, GUESSES = "failed summaries", "refusals that were no overflow"
"""Two kinds of failure, each of which is retried ever less often."""
RESULTS_SHARE = 0.25
"""Of the window: what results that overflowed it may keep, so that the agent has room to go on."""
PUT_OFF = (
    "Compaction is put off until the context window needs it. Replies come back without their "
    "response_metadata, so each worker would pay for its own. Give the workers a shared store."
)


class Compactor:
    """Carries out the compaction policy for one call."""

    def __init__(self, compacted: CompactedCall, next: Next) -> None:
        self._compacted, self._next = compacted, next
        self._engine, self._settings = compacted.engine, compacted.settings
        self._context = compacted.call.context
        self._reason, self._last_use = self._context.reason, False
        self._start, self._recoveries = compacted.history.record.dropped, 0
        self._guessed = False
        """It has compacted for an error that only might have been an overflow."""

    def to_send(self) -> ModelCall:
        """Give the call as it stands, with the reason for any compaction."""
        return self._compacted.to_send(reason=self._reason, last_use=self._last_use)

    async def compact_if_due(self) -> None:
        """Compact if the policy says to, or else note whether the next call surely will."""
        compacted = self._compacted
        if not compacted.saves_money or compacted.is_surely_small():
            return
        band, tokens = compacted.band, compacted.sizes.tokens
        watches = policy.is_within_a_step(band, tokens) and not self._summary_reads_cache()
        if tokens < band.early and not watches:
            return
        cut = compacted.cut(band.keep)
        if tokens >= band.early and compacted.is_wasted_on_other_workers(cut.estimate):
            self._engine.notices.warn(PUT_OFF, PUT_OFF)
        elif reason := await self._reason_to_compact(cut.estimate):
            await self._try_to_compact(cut, reason)
        elif watches and (known := compacted.latest.quote):
            self._last_use = policy.is_last_use(band, cut.estimate, known.rates, known.ttl)

    async def recover(self, error: Exception) -> None:
        """Make the prompt of a failed call fit for another try, or raise."""
        compacted, known = self._compacted, overflowed(error)
        if known and not isinstance(error, AllRoutesFailedError):
            return await self._make_fit(error)
        if isinstance(error, AllRoutesFailedError) and known:
            compacted.window = error.window
        guesses = not known and compacted.may_overflow(error, compacted.sizes.tokens)
        if guesses:  # a second guess needs words about size
            subject = subject_of_refusal(error)
            guesses = subject == "size" if self._guessed else not self._backs_off(GUESSES)
        if known or guesses:
            self._guessed |= guesses
            with suppress(CompactionError):  # the cause is then an outage, or not the size at all
                return await self._make_fit(error)
        if self._guessed and subject_of_refusal(error):
            compacted.history.forget_changes()
            self._count_failure(GUESSES)
        raise error

    def conclude(self, response: Response, stamp: dict[str, Any]) -> None:
        """Put the records on the reply, and offer keep-alive a summary for the pause."""
        compacted, keep_alive = self._compacted, self._engine.keep_alive
        after, history = response.after, compacted.history
        if pending := history.pending:
            stamp[COMPACTION], pending.sent = history.stored_record(), True
            if pending.avoided_usd and keep_alive:
                keep_alive.credit(pending.avoided_usd)
                pending.avoided_usd = 0.0
        compacted.latest.quote = after or compacted.latest.quote
        booked = response.calls[-1] if response.calls else None
        tokens = after.tokens if after else booked and booked.input_tokens
        if tokens and self._context.mode == "optimize":
            until = int(after.warm_until) if after and after.warm_until else None
            length = len(history.messages)
            count = PromptCount(
                format=1,
                messages=length,
                tokens=tokens,
                warm_until=until,
                system=history.system_hash,
                key=history.seals.key.id,
            )
            stamp[PROMPT] = msgspec.to_builtins(count)
            compacted.calibrate(tokens)
        if stamp:
            response.stamp(stamp)
        if keep_alive and booked and booked.conversation and (offer := self._offer(response)):
            keep_alive.offer(bytes.fromhex(booked.conversation), offer)

    def _summary_reads_cache(self) -> bool:
        """Whether a summary would extend the conversation, and so read its last write."""
        by_own_model = self._settings.strategy == "summarize" and self._settings.model is None
        return by_own_model and self._client("").extends

    def _client(self, reason: str) -> SummaryClient:
        """Where the system prompt varies, a summary that saw one would serve for one call only."""
        call, instruction = self._compacted.call, self._settings.instruction
        client = SummaryClient(self._next, self._engine.notices, call, instruction, reason, [])
        return client.from_transcript() if self._compacted.history.system_varies() else client

    async def _reason_to_compact(self, cut: policy.CutEstimate) -> str | None:
        compacted, engine, band = self._compacted, self._engine, self._compacted.band
        if cut.tokens >= band.trigger:
            if policy.worth_a_cut(band, cut, band.trigger):
                return "the prompt reached its trigger"
            engine.notices.warn(
                ("compaction holds", self._context.origin.path, band),
                "A prompt of about %d tokens is over its compaction trigger of %d, but %r could "
                "remove only %d. It goes as it is until more can be removed.",
                *(cut.tokens, band.trigger, self._settings.strategy, max(0, cut.saving)),
            )
        elif cut.tokens >= band.early and not compacted.may_not_return:
            cold = await compacted.is_cold(self._next)
            if known := compacted.latest.quote:
                tiers = engine.prices.thresholds(known.price_list, known.model, engine.clock.now())
                return policy.reason_to_compact_early(
                    band, cut, known.rates, known.ttl, cold=cold, tiers=tiers
                )
        return None

    async def _try_to_compact(self, cut: CutPoint, reason: str) -> None:
        if not self._backs_off(SUMMARIES):
            try:
                await self._compact(cut, reason)
            except BudgetExceededError:
                raise
            except Exception as error:
                self._count_failure(SUMMARIES)
                self._report(error)

    def _failures(self, kind: str) -> tuple[object, int, int]:
        """Their key, how many there were since the last compaction, and the tries skipped since."""
        history = self._compacted.history
        key = self._compacted.scope, kind, digest(history.messages[self._start : self._start + 1])
        failures, skipped = self._engine.store.texts.get(key) or (0, 0)
        return key, failures, skipped

    def _backs_off(self, kind: str) -> bool:
        key, failures, skipped = self._failures(kind)
        if skips := skipped < policy.calls_to_skip(failures):
            self._engine.store.texts.put(key, (failures, skipped + 1), ENTRY_BYTES)
        return skips

    def _count_failure(self, kind: str) -> None:
        key, failures, _ = self._failures(kind)
        self._engine.store.texts.put(key, (failures + 1, 0), ENTRY_BYTES)

    async def _make_fit(self, error: Exception) -> None:
        compacted = self._compacted
        tokens = compacted.sizes.tokens
        keep = policy.keep_after_overflow(
            compacted.band, tokens, compacted.window, self._recoveries
        )
        cut = compacted.cut(keep)
        room = min(tokens, compacted.window or tokens) * RESULTS_SHARE
        no_cut_fits = cut.estimate.saving <= 0 or cut.estimate.tokens_after > (
            compacted.window or tokens
        )
        self._recoveries, self._last_use = self._recoveries + 1, False
        may_try = self._recoveries <= policy.RECOVERIES
        if may_try and no_cut_fits and compacted.shorten_results(room):
            self._reason = self._reason or "results shortened because they overflowed the window"
            return
        if not may_try or cut.estimate.saving <= 0:
            raise for_caller(CompactionError(compacted.why_it_cannot_fit(error))) from error
        try:
            await self._compact(cut, "the prompt overflowed the context window")
        except BudgetExceededError:
            raise
        except Exception as failure:
            if overflowed(failure) and compacted.shorten_results(room):
                return
            why = (
                f"The prompt of about {tokens:,} tokens does not fit the context window of "
                f"{compacted.model_name}, and its summary failed: {describe(failure)}. "
                "The history is unchanged, so the call can be made again."
            )
            why = compacted.why_it_cannot_fit(failure) if overflowed(failure) else why
            raise for_caller(CompactionError(why)) from failure

    async def _compact(self, cut: CutPoint, reason: str) -> None:
        if self._settings.strategy == "summarize":
            await summarize(self._compacted, self._client(reason), cut)
        else:
            self._compacted.change(**self._compacted.changes_for(cut))
        self._reason = self._reason or f"compacted because {reason}"

    def _offer(self, response: Response) -> Offer | None:
        """A summary during the pause after this call, if the band allows that."""
        compacted, after, band = self._compacted, response.after, self._compacted.band
        if not (after and after.priced and self._settings.early and after.tokens >= band.early):
            return None
        cut = compacted.cut(band.keep).estimate
        if compacted.may_not_return or compacted.is_wasted_on_other_workers(cut):
            return None
        costs = policy.lapse(band, cut, after.rates, after.ttl)
        if not (costs and self._summary_reads_cache()) or ends_in_open_call(compacted.kept):
            return None
        background = Compactor(compacted, self._next.blocking())
        return Offer(costs, footprint(compacted.call.messages), background._summarize_in_pause)

    def _summarize_in_pause(self, avoided_usd: float) -> list[Call]:
        """Write a summary, whose record waits in this process for the next call."""
        compacted, history = self._compacted, self._compacted.history
        client = self._client("its cache entry was about to lapse")
        try:
            position = compacted.cut(compacted.band.keep).position
            summary = run(client.write([*compacted.lead, *compacted.kept]))
            compacted.add_summary(summary, position, len(compacted.kept), answered=True)
            if history.pending:
                history.pending.avoided_usd = avoided_usd
        except Exception as error:
            self._report(error)
        return client.booked

    def _report(self, error: Exception) -> None:
        message = "A summary for %s failed: %s. The conversation goes on uncompacted."
        details = self._compacted.model_name, describe(error)
        self._engine.notices.warn((message, details), message, *details)
