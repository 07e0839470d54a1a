"""The ways in to compaction: a handler that carries it, and a summarizer for others' middleware."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from langcache.compaction import recall
from langcache.compaction.settings import INSTRUCTION, Compaction, chat_model, check_instruction
from langcache.compaction.summary import Steps
from langcache.compaction.turn import Latest, Turn
from langcache.hooks import layer
from langcache.hooks.asking import INSIDE, Asker
from langcache.hooks.handler import Handler
from langcache.hooks.tickets import Ticket, origin_of

LATEST_BYTES = 2000


class CompactingHandler(Handler):
    """It works in every mode, because a thread that was compacted may fit no other way."""

    def __init__(self, plain: Handler, settings: Compaction) -> None:
        super().__init__(plain.engine)
        self.plain, self.precedence, self._settings = plain, plain.precedence + 1, settings
        self.install = layer.install

    @property
    def ignore_chat_model(self) -> bool:
        return False

    def wants(self, ticket: Ticket) -> bool:
        return self.engine.settings.mode != "off" or (ticket.is_conversation and not INSIDE.get())

    def turn(
        self,
        ticket: Ticket,
        model: BaseChatModel,
        messages: Sequence[BaseMessage],
        arguments: Mapping[str, Any],
    ) -> Turn:
        engine, origin = self.engine, ticket.origin
        params = ticket.metadata if "ls_model_name" in ticket.metadata else model._get_ls_params()
        name = str(params.get("ls_model_name") or type(model).__name__)
        key = "latest", origin.tenant, origin.place, name
        if (latest := engine.texts.get(key)) is None:
            engine.texts.put(key, latest := Latest(), LATEST_BYTES)
        settings, intent = self._settings, ticket.intent
        return Turn(settings, engine, model, name, messages, arguments, origin, intent, latest)


def handler_for(handler: Handler, compact: Compaction) -> Handler:
    if not isinstance(compact, Compaction):
        raise TypeError(f"compact must be a Compaction or None, not {type(compact).__name__}.")
    return CompactingHandler(handler, compact)


def summarizer(
    handler: Handler, *, model: BaseChatModel | str, instruction: str = INSTRUCTION
) -> Runnable[list[AnyMessage], str]:
    """Summarizes by extending the conversation's latest request, which the cache still holds.

    Args:
        model: Writes the summary from a transcript where this process did not send that request.
        instruction: What to ask for.
    """
    writer = chat_model("model", model)
    check_instruction(instruction)
    handler.recall_requests(layer.install)

    def plan(messages: list[AnyMessage], config: RunnableConfig) -> tuple[Asker, Steps[str]]:
        # The middleware's own metadata replaces the run's, which only the callbacks still hold.
        inherited = getattr(config.get("callbacks"), "inheritable_metadata", {})
        metadata = inherited | (config.get("metadata") or {})
        sent = recall.recall(handler.engine.texts, origin_of(metadata), messages)
        asker = Asker(handler, sent.metadata if sent else metadata)
        return asker, recall.summarize(sent, messages, writer, instruction)

    def summarize(messages: list[AnyMessage], config: RunnableConfig) -> str:
        asker, steps = plan(messages, config)
        return asker.run(steps)

    async def asummarize(messages: list[AnyMessage], config: RunnableConfig) -> str:
        asker, steps = plan(messages, config)
        return await asker.arun(steps)

    return RunnableLambda(summarize, asummarize, name="langcache_summarizer")
