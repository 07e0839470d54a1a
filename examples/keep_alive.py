"""Pings keep a long prompt warm through a slow tool. Offline, on a virtual clock."""

from langchain.agents import create_agent

from langcache import LangCache
from langcache.testing import FakeProvider, Reply

fake = FakeProvider()
fake.script(Reply(tool_calls=[{"name": "run_tests"}]), "All tests pass.")


def run_tests() -> str:
    """Run the test suite, which takes eight minutes."""
    fake.clock.advance(480)
    return "412 passed"


with LangCache(keep_alive=True, clock=fake.clock) as cache:
    model = fake.chat_model("anthropic:claude-sonnet-5-5")
    source = "def function(): ...\n" * 20_000
    agent = create_agent(model, [run_tests], system_prompt=source, middleware=[cache.middleware()])
    agent.invoke({"messages": "Do the tests pass?"})
print(cache.report())
