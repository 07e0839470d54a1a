"""Middleware in an agent. Offline, unless run with a PROVIDER:MODEL argument."""

import sys

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model

from langcache import LangCache
from langcache.testing import FakeProvider

offline = FakeProvider().chat_model("anthropic:claude-sonnet-5-5")
model = init_chat_model(sys.argv[1]) if sys.argv[1:] else offline
handbook = "\n".join(f"Rule {n}: answer within {n} hours." for n in range(1, 500))
cache = LangCache()

agent, messages = create_agent(model, system_prompt=handbook, middleware=[cache.middleware()]), []
for rule in range(1, 5):
    messages = agent.invoke({"messages": [*messages, f"What is rule {rule}?"]})["messages"]
print(cache.report())
