"""A batch job that asks many questions of one document, all at once. Offline.

Stock caching writes the document once for each call, since none has finished when the rest begin.
langcache has it written once, and holds the other calls back until they can read it.
"""

import asyncio

from langchain.agents import create_agent
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

from langcache import LangCache
from langcache.testing import FakeProvider

contract = "\n".join(f"Clause {n}: payment is due within {n} days." for n in range(1, 2000))
questions = [{"messages": f"What does clause {n} say?"} for n in range(1, 17)]


async def bill(*, with_langcache: bool) -> float:
    fake = FakeProvider(latency=1)
    # A job that runs again gains from store="sqlite:///state.db", which keeps what it has learned.
    with LangCache(clock=fake.clock) as cache:
        middleware = cache.middleware() if with_langcache else AnthropicPromptCachingMiddleware()
        model = fake.chat_model("anthropic:claude-sonnet-5-5")
        agent = create_agent(model, system_prompt=contract, middleware=[middleware])
        await agent.abatch(questions)
    return fake.input_cost_usd


print(f"Simulated input bill with stock caching: ${asyncio.run(bill(with_langcache=False)):.2f}")
print(f"Simulated input bill with langcache:     ${asyncio.run(bill(with_langcache=True)):.2f}")
