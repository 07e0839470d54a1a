"""A wrapped node. Offline, unless run with a PROVIDER:MODEL argument."""

import sys

from langchain.chat_models import init_chat_model
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

from langcache import LangCache
from langcache.testing import FakeProvider

offline = FakeProvider().chat_model("anthropic:claude-sonnet-5-5")
model = init_chat_model(sys.argv[1]) if sys.argv[1:] else offline
handbook = "\n".join(f"Rule {n}: answer within {n} hours." for n in range(1, 500))
cache = LangCache()


@cache.wrap
def call_model(state: MessagesState):
    return {"messages": [model.invoke([("system", handbook), *state["messages"]])]}


builder = StateGraph(MessagesState).add_node(call_model).add_edge(START, "call_model")
graph = builder.compile(checkpointer=InMemorySaver())
for rule in range(1, 5):
    graph.invoke({"messages": f"What is rule {rule}?"}, {"configurable": {"thread_id": "one"}})
print(cache.report(node="call_model"))
