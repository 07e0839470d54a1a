"""A deep agent for long sessions. It compacts when that pays, and can fetch back what was cut."""

from collections.abc import Sequence

from deepagents import create_deep_agent
from deepagents.middleware.subagents import GENERAL_PURPOSE_SUBAGENT
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph

from langcache import Compaction, LangCache


def build(model: BaseChatModel, tools: Sequence[BaseTool], cache: LangCache) -> CompiledStateGraph:
    """Make the agent. Give it a `LangCache(keep_alive=True)` if its users or tools pause."""
    middleware = [
        # This replaces deepagents' own summarizer, which would summarize the stored thread again.
        SummarizationMiddleware(model, trigger=None),
        cache.middleware(compact=Compaction(early="auto", recall=True)),
    ]
    # That sub-agent inherits the replacement, so it needs compaction too.
    helper = {**GENERAL_PURPOSE_SUBAGENT, "middleware": middleware}
    return create_deep_agent(model, tools, middleware=middleware, subagents=[helper])
