"""The stage of a model call that compacts its history."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration

from langcache.budgets import BudgetExceededError
from langcache.compaction.call import CompactedCall
from langcache.compaction.compactor import Compactor
from langcache.compaction.history import History, Scope
from langcache.compaction.recall import sealed_pages
from langcache.compaction.sealing import key_for
from langcache.compaction.settings import Compaction
from langcache.engine.engine import Engine
from langcache.engine.io import run
from langcache.engine.stages import ModelCall, Next, Response
from langcache.hooks.pipeline import unbound
from langcache.planning.context import Quote


class CompactionStage(NamedTuple):
    """Sends the compacted history. It works in every mode, since a thread may fit no other way."""

    engine: Engine
    settings: Compaction

    async def send(self, call: ModelCall, next: Next) -> Response:
        """Send the call compacted as far as is due, and further after each overflow."""
        if not is_conversation(call):
            return await next.send(call)
        compacted = await self._compacted(call, next)
        compactor = Compactor(compacted, next)
        try:
            await compactor.compact_if_due()
        except BudgetExceededError:
            raise
        except Exception as error:  # an earlier compaction still applies
            self.engine.notices.fault("compacting", error)
        while True:
            try:
                response = await next.send(compactor.to_send())
                response.holds_last = True
                output: list[ChatGeneration] = []
                if self.settings.recall:
                    response.on_output(output.append)
                response.on_end(partial(self._conclude, compacted, compactor, response, output))
                # An overflow may follow a stream's first, empty chunk.
                await (response.has_chunk() if call.streams else response.whole())
                return response
            except Exception as error:
                await compactor.recover(error)

    async def quote(self, call: ModelCall, next: Next) -> Quote | None:
        """Price the call as it would be sent, without writing any summary."""
        if is_conversation(call):
            call = (await self._compacted(call, next)).preview()
        return await next.quote(call)

    async def _compacted(self, call: ModelCall, next: Next) -> CompactedCall:
        key = await key_for(self.engine, call.model, next.io)
        compacted = CompactedCall(self.settings, self.engine, call, key)
        await compacted.follow_other_workers(next.io)
        return compacted

    def _conclude(
        self,
        compacted: CompactedCall,
        compactor: Compactor,
        response: Response,
        output: list[ChatGeneration],
        error: BaseException | None,
    ) -> None:
        try:
            if error is None:
                thread = compacted.scope.thread
                compactor.conclude(response, sealed_pages(output, compacted.history, thread))
        except Exception as fault:
            self.engine.notices.fault("recording a compaction", fault)


def read_summary(engine: Engine, messages: Sequence[BaseMessage], model: Any) -> str | None:
    """Open the summary that applies to these messages."""
    found = unbound(model)
    key = run(key_for(engine, found and found[0], engine.blocking))
    return History([*messages], {}, None, engine, key, Scope()).record.summary


def is_conversation(call: ModelCall) -> bool:
    """Whether a call is the conversation's own, and not one that middleware makes aside."""
    return call.context.kind == "call" and "lc_source" not in call.metadata
