"""An audit that changes no request. Offline, unless run with a PROVIDER:MODEL argument."""

import sys

from langchain.chat_models import init_chat_model

from langcache import LangCache
from langcache.testing import FakeProvider

offline = FakeProvider().chat_model("openai:gpt-5.6-sol")
model = init_chat_model(sys.argv[1]) if sys.argv[1:] else offline
handbook = "\n".join(f"Rule {n}: answer within {n} hours." for n in range(1, 500))
cache = LangCache(mode="observe")

for minute in range(3):
    system = f"The time is 09:0{minute}.\n{handbook}"
    cache.wrap(model).invoke([("system", system), ("user", "What is rule 7?")])
for call in cache.report().calls:
    print(call.miss)
