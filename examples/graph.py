"""A wrapped graph. Offline, unless run with a PROVIDER:MODEL argument."""

import sys

from langchain.chat_models import init_chat_model
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from langcache import LangCache
from langcache.testing import FakeProvider

offline = FakeProvider().chat_model("openai:gpt-5.6-sol")
model = init_chat_model(sys.argv[1]) if sys.argv[1:] else offline
handbook = "\n".join(f"Rule {n}: answer within {n} hours." for n in range(1, 500))
cache = LangCache()


def call_model(state: MessagesState):
    return {"messages": [model.invoke([("system", handbook), *state["messages"]])]}


builder = StateGraph(MessagesState).add_node(call_model).add_edge(START, "call_model")
graph = cache.wrap(builder.compile(checkpointer=InMemorySaver()))
for thread in "one", "two", "one", "two":
    graph.invoke({"messages": "What is rule 7?"}, {"configurable": {"thread_id": thread}})
for thread, report in cache.report().by("thread").items():
    print(f"Thread {thread}\n{report}\n")
