"""A deep agent whose own calls and whose sub-agents' calls all go through langcache."""

from deepagents import create_deep_agent
from langchain_core.language_models import BaseChatModel
from langgraph.graph.state import CompiledStateGraph

from langcache import LangCache

RESEARCHER = {
    "name": "researcher",
    "description": "Looks into one question and reports back.",
    "system_prompt": "Answer the question that you are given, and name your sources.",
}


def build(model: BaseChatModel, cache: LangCache) -> CompiledStateGraph:
    # The caching middleware that deepagents adds can stay: langcache replaces its markers.
    agent = create_deep_agent(
        model,
        system_prompt="Plan the work, and hand each open question to the researcher.",
        subagents=[RESEARCHER],
    )
    # Unlike `cache.middleware()`, this also covers the summaries that deepagents writes itself.
    return cache.wrap(agent)
