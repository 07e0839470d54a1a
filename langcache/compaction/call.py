"""One call's messages as the model is to see them: their size, and where they can be cut."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from msgspec.structs import replace

from langcache.compaction import policy, view, workers
from langcache.compaction.errors import limit_met, subject_of_refusal
from langcache.compaction.history import ENTRY_BYTES, History, Scope
from langcache.compaction.settings import Compaction
from langcache.compaction.sizes import Sizes, is_result, scale_of
from langcache.compaction.summary import Summary
from langcache.engine.engine import Engine
from langcache.engine.io import IO
from langcache.engine.requests import profile_of
from langcache.engine.stages import ModelCall, Next
from langcache.planning.context import Quote
from langcache.planning.hashing import encode
from langcache.planning.prompt import CHARS_PER_TOKEN
from langcache.providers.message_tokens import estimate, total
from langcache.providers.signed_thinking import requires_thinking
from langcache.records.summary_keys import SummaryKey
from langcache.repair.history import chains_responses, unchained

SEVERAL_WORKERS, WORKERS_WEIGHT = 1.25, 0.2
"""The mean from which there is clearly more than one, and a new turn's weight in that mean."""


@dataclass
class LatestCall:
    """What a model's latest call showed, for conversations that cannot show it themselves."""

    scale: float = 1.0
    quote: Quote | None = None
    largest: int = 0
    """The most tokens that the model has taken."""
    workers: float = 1.0
    """A running mean of how many workers share a conversation whose replies carry no record."""


class CutPoint(NamedTuple):
    """A place at which the history could be cut."""

    position: int
    """Among the messages that are kept so far."""
    estimate: policy.CutEstimate
    task: int | None = None


class CompactedCall:
    """A model call, with the compaction that applies to its history so far."""

    def __init__(
        self, settings: Compaction, engine: Engine, call: ModelCall, key: SummaryKey
    ) -> None:
        call = replace(call, context=replace(call.context, has_compaction=True))
        self.settings, self.engine, self.call = settings, engine, call
        origin, texts = call.context.origin, engine.store.texts
        self.model_name = _name_of(call)
        self.window = window_of(call.model)
        self.band = policy.band_for(self.window, settings.trigger, settings.early, settings.keep)
        self.scope = Scope(origin.tenant, origin.thread, settings.strategy, settings.instruction)
        site = "latest", origin.tenant, origin.path, self.model_name
        if (latest := texts.get(site)) is None:
            texts.put(site, latest := LatestCall(), ENTRY_BYTES)
        self.latest: LatestCall = latest
        signer = None if requires_thinking(call.model, call.arguments) else self.model_name
        self.history = History(call.messages, call.arguments, signer, engine, key, self.scope)
        self._sizes: Sizes | None = None
        self.may_not_return = False
        """No reply and no store would keep a summary, and this process has not had the thread."""
        self.refresh()

    def to_send(self, **context: Any) -> ModelCall:
        """Copy the call with the compacted messages, and these changes to its context."""
        call, pending = self.call, self.history.pending
        if pending and not pending.sent:
            context["compacted"] = True
        messages = [*self.history.system, *self.lead, *self.kept]
        if self.history.record.covers:
            context |= {"cut_tokens": self._cut_tokens(), "window": self.window}
        return replace(call, messages=messages, context=replace(call.context, **context))

    @property
    def saves_money(self) -> bool:
        """Whether it may be compacted before it overflows."""
        context = self.call.context
        return context.mode == "optimize" and not context.origin.held_out

    async def follow_other_workers(self, io: IO) -> None:
        """Where replies have lost their records, ask the store, or else count the workers."""
        history, latest = self.history, self.latest
        if not history.lost_metadata:
            return
        if not self.engine.store.shared:
            if turns := workers.turns_since_served(self.engine, history):
                latest.workers += (turns - latest.workers) * WORKERS_WEIGHT
            self.may_not_return = not turns
        elif history.pending or not policy.is_surely_below(self.band, 0, self.sizes.estimate):
            await self.adopt_shared(io)

    async def adopt_shared(self, io: IO) -> bool:
        """Take up a compaction that another worker has put in the store, if there is one."""
        if adopted := await workers.adopt_shared(self.engine, self.history, io):
            self.refresh()
        return adopted

    def is_wasted_on_other_workers(self, cut: policy.CutEstimate) -> bool:
        """Whether to put off a cut that each worker would have to make, and cache, by itself."""
        count, known = self.latest.workers, self.latest.quote
        if count < SEVERAL_WORKERS or not self.history.lost_metadata or known is None:
            return False
        if cut.tokens >= policy.band_for(self.window, None, None, None).trigger:
            return False
        # Each worker writes a summary, and then the turns that the others have added.
        cost = 2 * count * known.rates.miss_cost(cut.tokens, known.ttl)
        return cut.carried * known.rates.read < cost

    def preview(self) -> ModelCall:
        """Build the call as it would be sent. Filler stands for a summary that is due."""
        due = self.saves_money and self.sizes.tokens >= self.band.trigger
        cut = self.cut(self.band.keep) if due else None
        if not (cut and policy.worth_a_cut(self.band, cut.estimate, self.band.trigger)):
            return self.to_send()
        changes = self.changes_for(cut)
        if self.settings.strategy == "summarize":
            changes["summary"] = "." * cut.estimate.summary * CHARS_PER_TOKEN
        self.history.record = replace(self.history.record, **changes)
        self.refresh()
        return self.to_send(compacted=True)

    def changes_for(self, cut: CutPoint) -> dict[str, Any]:
        """Work out what a cut does to the record, apart from any summary."""
        record = self.history.record
        end = record.dropped + cut.position
        if self.settings.strategy == "clear_tool_results":
            return {"cleared": max(end, record.cleared)}
        return {"dropped": end, "task": cut.task}

    def may_overflow(self, error: Exception, tokens: int) -> bool:
        """Whether a request of this size may have been refused for its size, in whatever words."""
        subject = subject_of_refusal(error)
        largest = max(self.latest.largest, self.count.tokens if self.count else 0)
        return bool(subject and policy.may_be_overflow(subject, tokens, self.window, largest))

    def first(self, count: int) -> list[BaseMessage]:
        """Give the history as the model sees it, up to so many of the kept messages."""
        return [*self.lead, *self.kept[:count]]

    def change(self, **changes: Any) -> None:
        """Compact further, by these changes to the record."""
        self.latest.scale = self.sizes.scale
        self.history.change(**changes)
        workers.share(self.engine, self.history)
        self.refresh()

    def add_summary(self, summary: Summary, position: int, shown: int, **changes: Any) -> None:
        """Put a summary of `shown` kept messages in place of those before `position`."""
        record = self.history.record
        self.change(
            dropped=record.dropped + position,
            summary=summary.text,
            saw=max(record.saw, record.dropped + shown),
            saw_system=summary.saw_system or record.saw_system,
            task=None,
            **changes,
        )

    def shorten_results(self, room: float) -> bool:
        """Shorten long tool results to fit `room` tokens, if the agent can recall them."""
        record = self.history.record
        if not (self.settings.recall and (found := self.sizes.shortening(room))):
            return False
        limit, end = found[0], record.dropped + found[1]
        if record.shortened > record.dropped:
            limit, end = min(limit, record.limit), max(end, record.shortened)
        self.change(shortened=end, limit=limit)
        return True

    def calibrate(self, tokens: int) -> None:
        """Take in the provider's count of the prompt."""
        self.latest.largest = max(self.latest.largest, tokens)
        if self._sizes:
            self.latest.scale = scale_of(tokens, self._sizes.estimate)

    @property
    def sizes(self) -> Sizes:
        """The sizes of the messages as they stand, worked out when first needed."""
        if self._sizes is None:
            history, count = self.history, self.count
            counted = (history.last_reply - history.record.dropped, count.tokens) if count else None
            self._sizes = Sizes(self._head, self.lead, self.kept, self.latest.scale, counted)
        return self._sizes

    def is_surely_small(self) -> bool:
        """Whether the last count rules out a compaction, which spares sizing every message."""
        if self.count is None:
            return False
        added = total(self.history.messages[self.history.last_reply :])
        return policy.is_surely_below(self.band, self.count.tokens, added)

    async def is_cold(self, next: Next) -> bool:
        """Whether most of the history has left the cache.

        The latest reply tells how long its entry lives. Only the engine knows of pings since.
        """
        count, latest = self.count, self.latest
        warm = bool(count and count.warm_until and count.warm_until > self.engine.clock.now())
        if warm and latest.quote:
            return False
        first_call = latest.quote is None
        known = await next.quote(self.to_send(compacted=False))
        latest.quote = known or latest.quote
        if warm or known is None or (first_call and count is None):
            return False  # another process may well have just sent it
        return policy.is_mostly_cold(known.tokens, known.warm_tokens, self.sizes.head)

    def cut(self, keep: float) -> CutPoint:
        """Find the latest cut that leaves so many tokens of history."""
        sizes, record, task, summary = self.sizes, self.history.record, None, 0
        position = sizes.cut(keep)
        saving = sizes.between(0, position)
        if self.settings.strategy == "clear_tool_results":
            saving = sizes.clearable(position, view.placeholder_for(recall=self.settings.recall))
        elif self.settings.strategy == "summarize":
            summary = sizes.lead if record.summary else policy.first_summary_tokens(saving)
            saving += sizes.lead - summary
        elif position and (task := self._task(position)) != record.task:
            pinned = [
                estimate(self.history.messages[i]) if i is not None else 0
                for i in (task, record.task)
            ]
            saving -= round((pinned[0] - pinned[1]) * sizes.scale)
        after = sizes.tokens - (saving if position else 0)
        earlier = sizes.earlier_prompts()
        effect = policy.CutEstimate(sizes.tokens, after, sizes.head, summary, earlier)
        return CutPoint(position, effect, task)

    def why_it_cannot_fit(self, error: Exception) -> str:
        """Word the error for a prompt that stays too long, naming its largest message."""
        if limit := limit_met(error):
            return (
                f"The request exceeds the provider's limit on {limit}, even with only its latest "
                "messages. Send less in one message, or in one step of tool calls."
            )
        sizes, kept = self.sizes, self.kept
        largest = max(range(len(kept)), key=lambda i: sizes.between(i, i + 1), default=None)
        text = (
            f"The prompt of about {sizes.tokens:,} tokens does not fit the context window of "
            f"{self.model_name}, and {self.settings.strategy!r} cannot make it fit. Tools and "
            f"system messages take about {sizes.head:,} tokens."
        )
        if largest is not None:
            index = len(self.history.system) + self.history.record.dropped + largest
            text += (
                f" The largest message is messages[{index}], a {type(kept[largest]).__name__} of "
                f"about {sizes.between(largest, largest + 1):,} tokens."
            )
            if kept[largest].type in view.RESULTS and not self.settings.recall:
                text += " With Compaction(recall=True), such a result is shortened instead."
        return text + " Shorten it, or use a model with a larger window."

    def _cut_tokens(self) -> int:
        record = self.history.record
        left = total(self.lead) + total(self.kept[: record.covers - record.dropped])
        return round((total(self.history.messages[: record.covers]) - left) * self.latest.scale)

    @cached_property
    def _head(self) -> float:
        tools = self.call.arguments.get("tools")
        return total(self.history.system) + (len(encode(tools)) / CHARS_PER_TOKEN if tools else 0)

    def refresh(self) -> None:
        """Follow a change of the history's record."""
        history, record = self.history, self.history.record
        self.lead = view.lead(history.messages, record, recall=self.settings.recall)
        self.kept = view.kept(history.messages, record, recall=self.settings.recall)
        self.count = history.prompt_count()
        self._sizes = None
        if chains_responses(self.call.model):
            earlier = max(0, record.seen - record.dropped)
            self.kept[:earlier] = unchained(self.kept[:earlier])

    def _task(self, position: int) -> int | None:
        """The user's message that the kept ones answer, unless it would fill the room gained."""
        history, sizes = self.history.messages, self.sizes
        dropped = self.history.record.dropped + position
        starts = (i for i in range(dropped, -1, -1) if history[i].type in view.QUESTIONS)
        task = next((i for i in starts if not is_result(history[i])), dropped)
        tokens = estimate(history[task]) * sizes.scale
        fits = policy.has_room_for_task(self.band, sizes.tokens, sizes.head, tokens)
        return task if task < dropped and fits else None


def window_of(model: BaseChatModel) -> int | None:
    """Read a model's context window, if its profile states one."""
    return profile_of(model).get("max_input_tokens")


def _name_of(call: ModelCall) -> str:
    fields = (getattr(call.model, name, None) for name in ("model", "model_name", "model_id"))
    names = call.metadata.get("ls_model_name"), *fields, type(call.model).__name__
    return next(name for name in names if name and isinstance(name, str))
