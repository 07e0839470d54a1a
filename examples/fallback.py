"""A long conversation waits out a blip, and leaves only for a real outage. Runs offline."""

from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage

from langcache import LangCache
from langcache.testing import FakeProvider, Fault

fake = FakeProvider()
cache = LangCache(clock=fake.clock)
model = cache.fallback(
    fake.chat_model("anthropic:claude-sonnet-5-5"), fake.chat_model("openai:gpt-5.6-sol")
)

history: list[BaseMessage] = [SystemMessage("A clause of a long contract.\n" * 14_000)]
for turn, outage_s in enumerate([0, 3, 0, 420, 0, 0]):
    if outage_s:
        fake.fail(Fault(529), seconds=outage_s, provider="anthropic")
    history.append(HumanMessage(f"What does clause {turn} say?"))
    history.append(model.invoke(history))
    call = cache.report().calls[-1]
    print(f"{call.model:18} ${call.cost_usd:.4f}  {call.reason}")
    fake.clock.advance(120)

for estimate in model.estimate([*history, HumanMessage("And the next?")]):
    print(f"{estimate.route}: the next call's input would cost ${estimate.input_cost_usd:.4f}")
