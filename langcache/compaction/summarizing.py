"""Replaces the start of a history with a summary: who writes it, and in how many parts."""

import math
from concurrent.futures import Future

from langcache.budgets import BudgetExceededError
from langcache.compaction import policy
from langcache.compaction.call import CompactedCall, CutPoint, window_of
from langcache.compaction.errors import describe, overflowed
from langcache.compaction.history import ENTRY_BYTES
from langcache.compaction.record import digest
from langcache.compaction.summary import SummaryClient

LONGEST_WAIT_S = 120.0
"""For a parallel call's summary. Past that, the writer has probably stalled."""
UNSTEADY = (
    "The start of a history has changed since each of its summaries, so another is being written. "
    "If that happens on every call, move what changes to a system message or to the end."
)


async def summarize(compacted: CompactedCall, own: SummaryClient, cut: CutPoint) -> None:
    """Summarize up to the cut, unless a parallel call does. `own` asks the conversation's model."""
    history, texts = compacted.history, compacted.engine.store.texts
    shared = history.messages[: max(history.last_reply + 1, history.record.dropped + cut.position)]
    key = compacted.scope, "writing", history.system_hash, digest(shared)
    ours: Future[None] = Future()
    try:
        for _ in range(2):  # if the first writer fails, one other call takes its place
            first = texts.setdefault(key, ours, ENTRY_BYTES)
            if first is ours or not await own.next.io.wait(first, LONGEST_WAIT_S):
                break
        if history.adopt_newer():
            compacted.refresh()
        elif not await compacted.adopt_shared(own.next.io):
            await _summarize(compacted, own, cut)
    finally:
        if texts.get(key) is ours:
            texts.drop(key)
        ours.set_result(None)


async def _summarize(compacted: CompactedCall, own: SummaryClient, cut: CutPoint) -> None:
    notices, end = compacted.engine.notices, compacted.history.record.dropped + cut.position
    if compacted.history.unsteady:
        notices.warn(("unsteady", own.call.context.origin.path), UNSTEADY)
    client, shown = await _choose_client(compacted, own, cut)
    try:
        await _write(compacted, client, shown, end)
    except BudgetExceededError:
        raise
    except Exception as error:
        if not compacted.settings.cold_model or client.model is own.model:
            raise
        message = "A summary by cold_model failed: %s. The conversation's own model writes it."
        notices.warn((message, describe(error)), message, describe(error))
        await _write(compacted, own, 0, end)


async def _choose_client(
    compacted: CompactedCall, own: SummaryClient, cut: CutPoint
) -> tuple[SummaryClient, int]:
    """Who is to write, and how many of the kept messages it is to see."""
    settings, history, position = compacted.settings, compacted.history, cut.position
    other = own._replace(transcript_to=settings.writer)
    if settings.model:
        return other, position
    # The warm entry ends where the previous request did, and can only be read whole.
    warm = own.extends and not await compacted.is_cold(own.next)
    shown = position
    # Where kept messages get edited, a summary that saw them would not last.
    if warm and not history.edited:
        previous = history.last_reply - history.record.dropped
        shown = max([position, *(at for at in compacted.sizes.boundaries() if at <= previous)])
    if own.field and not warm:  # the fixed form is worth putting up with only for the cache
        own = own.from_transcript()
    if settings.cold_model and not other.transcript(compacted.first(position)).unread:
        ours = await own.quote(compacted.first(shown))
        theirs = await other.quote(compacted.first(position))
        counted = compacted.count.tokens if warm and compacted.count else 0
        if policy.other_writer_is_cheaper(ours, theirs, counted, cut.estimate.summary):
            return other, position
    return own, shown


async def _write(compacted: CompactedCall, client: SummaryClient, shown: int, end: int) -> None:
    """In one request if that fits the window, and otherwise part by part."""
    history = compacted.history
    window = compacted.window if client.model is client.call.model else window_of(client.model)
    room = (window or math.inf) * policy.SUMMARY_SHARE
    while (position := end - history.record.dropped) > 0:
        sizes = compacted.sizes
        fixed, boundaries = sizes.head + sizes.lead, sizes.boundaries()
        if shown <= position or fixed + sizes.between(0, shown) > room:
            ends = {each: sizes.between(0, each) for each in boundaries if each <= position}
            shown = policy.longest_part(ends, room - fixed) or position
        try:
            summary = await client.write(compacted.first(shown))
        except Exception as error:
            tokens = fixed + sizes.between(0, shown)
            too_long = overflowed(error) or compacted.may_overflow(error, tokens)
            if not too_long or shown <= min(boundaries, default=shown):
                raise
            room = min(room, fixed + sizes.between(0, shown) / 2)
        else:
            compacted.add_summary(summary, min(shown, position), shown)
        shown = 0
