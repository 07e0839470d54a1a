"""A chat whose system prompt changes on every turn. Offline, unless run with PROVIDER:MODEL."""

import sys

from langchain.chat_models import init_chat_model
from langchain_core.messages import HumanMessage, SystemMessage

from langcache import LangCache
from langcache.testing import FakeProvider

offline = FakeProvider().chat_model("anthropic:claude-sonnet-5-5")
cache = LangCache(append_only=True)
model = cache.wrap(init_chat_model(sys.argv[1]) if sys.argv[1:] else offline)
handbook = "\n".join(f"Rule {n}: answer within {n} hours." for n in range(1, 500))

history = []
for city in "Oslo", "Lima", "Cairo", "Mumbai":
    system = SystemMessage(f"Memories:\n- The user lives in {city}.\n\n{handbook}")
    history.append(HumanMessage("Which city do I live in?"))
    history.append(model.invoke([system, *history]))
    call = cache.report().calls[-1]
    print(f"{city:7} read {call.read_tokens:,} of {call.input_tokens:,} tokens from the cache")
