"""The runnable that writes summaries for other libraries' middleware."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AnyMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda

from langcache.compaction.settings import chat_model, check_instruction
from langcache.compaction.summarizer import RecentCalls
from langcache.engine.io import IO, run
from langcache.engine.stages import ModelCall
from langcache.hooks.handler import Handler, context_outside_run
from langcache.hooks.pipeline import Pipeline


def summarizer(
    handlers: list[Handler], model: BaseChatModel | str, instruction: str
) -> Runnable[list[AnyMessage], str]:
    """Make a runnable that summarizes by extending a conversation's latest call.

    The handlers remember those calls from now on.
    """
    writer, engine = chat_model("model", model), handlers[0].engine
    check_instruction(instruction)
    recent = RecentCalls(engine.store.texts, engine.notices)
    for handler in handlers:
        if recent not in handler.stages:
            handler.stages = (recent, *handler.stages)

    async def write(messages: list[AnyMessage], config: RunnableConfig, io: IO) -> str:
        # The middleware's own metadata replaces the run's, which only the callbacks still hold.
        inherited = getattr(config.get("callbacks"), "inheritable_metadata", {})
        metadata = inherited | (config.get("metadata") or {})
        context = context_outside_run(engine, metadata, messages)
        call = ModelCall(
            model=writer, messages=[*messages], arguments={}, context=context, metadata=metadata
        )
        return await recent.summarize(call, Pipeline(engine, (), io), instruction)

    def summarize(messages: list[AnyMessage], config: RunnableConfig) -> str:
        return run(write(messages, config, engine.blocking))

    async def asummarize(messages: list[AnyMessage], config: RunnableConfig) -> str:
        return await write(messages, config, engine.asynchronous)

    return RunnableLambda(summarize, asummarize, name="langcache_summarizer")
