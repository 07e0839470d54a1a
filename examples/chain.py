"""The handler on an unchanged chain. Offline, unless run with a PROVIDER:MODEL argument."""

import sys

from langchain.chat_models import init_chat_model
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from langcache import LangCache
from langcache.testing import FakeProvider

offline = FakeProvider().chat_model("anthropic:claude-sonnet-5-5")
model = init_chat_model(sys.argv[1]) if sys.argv[1:] else offline
prompt = ChatPromptTemplate.from_template("Contract:\n{contract}\n\nQuestion: {question}")
chain = prompt | model | StrOutputParser()
contract = "\n".join(f"Clause {n}: payment is due within {n} days." for n in range(1, 900))

cache = LangCache()
for clause in range(1, 9):
    inputs = {"contract": contract, "question": f"What does clause {clause} say?"}
    chain.invoke(inputs, config={"callbacks": [cache.handler]})
print(cache.report())
