"""A long session: an agent reads 60 pages, and fetches back one that was summarized. Offline."""

from langchain.agents import create_agent

from langcache import Compaction, LangCache
from langcache.testing import FakeProvider, Reply


def read_page(number: int) -> str:
    """Read one page of the report."""
    return f"Page {number} gives the code {7 * number}. " + "It goes on. " * 700


calls = [{"name": "read_page", "args": {"number": number}} for number in range(60)]
calls.append({"name": "recall_history", "args": {"text": "Page 3 gives"}})
replies = iter([*(Reply(tool_calls=[call]) for call in calls), "The code on page 3 is 21."])
summary = "The user wants a report read. Each page so far gives a code, and then goes on. " * 5

fake = FakeProvider()
fake.respond = lambda request: summary if b"Write a summary" in request.raw else next(replies)

cache = LangCache(clock=fake.clock)
agent = create_agent(
    fake.chat_model("anthropic:claude-sonnet-5-5"),
    [read_page],
    system_prompt="Read each page with care, and note its code. " * 100,
    middleware=[cache.middleware(compact=Compaction(early="auto", recall=True))],
)
messages = agent.invoke({"messages": "Read the report."})["messages"]

for call in cache.report(kind="summary").calls:
    print(f"summary  read {call.read_tokens:,} of {call.input_tokens:,} tokens from the cache")
print(f"The thread still holds all {len(messages)} messages. The agent recalled this:")
print(messages[-2].text[:100])
