"""A small support agent, run with stock caching, with langcache's defaults and with append_only."""

import itertools
import uuid
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage
from langchain_core.tools import StructuredTool

from langcache.cache import LangCache
from langcache.ledger.report import Report
from langcache.testing import Assumptions, FakeProvider, Reply

SIMULATED_MODEL = "anthropic:claude-sonnet-5-5"
CONTENDERS: dict[str, dict[str, Any]] = {
    "stock": {"mode": "observe"},
    "langcache": {},
    "append_only": {"append_only": True},
}
ORDERS = ("A-1042", "B-2210", "C-3007", "D-4555", "E-5120", "F-6023")
RULES = "\n".join(
    f"Rule {n}: a parcel of class {n} that is more than {n % 9 + 1} days late is refunded by "
    f"{5 * (n % 7 + 1)} percent, unless the customer changed its address after it was sent."
    for n in range(1, 41)
)
START = datetime(2027, 1, 12, 9)

Ending = Callable[[int, str], str]
"""The last line of the system prompt, from the call's number and the order in question."""
ENDINGS: dict[str, Ending] = {
    "never changes": lambda call, order: "Be brief.",
    "holds a memory": lambda call, order: f"Latest order: {order}",
    "holds the time": lambda call, order: f"Time: {START + timedelta(seconds=7 * call)}",
}


def simulated_model() -> BaseChatModel:
    """Make a fake model that looks each order up, and then answers."""
    # A newer account would refuse stock's requests once the system prompt has changed.
    fake = FakeProvider(assume=Assumptions(enforces_bound_thinking=False))
    for order in ORDERS:
        call = {"name": "track_order", "args": {"order": order}}
        fake.script(Reply(tool_calls=[call]), f"Order {order} is at the depot, and on time.")
    return fake.chat_model(SIMULATED_MODEL)


def compare(new_model: Callable[[], BaseChatModel]) -> dict[str, dict[str, Report]]:
    """Run one conversation for each kind of system prompt, and each contender."""
    return {
        kind: {name: _run(name, new_model(), ending) for name in CONTENDERS}
        for kind, ending in ENDINGS.items()
    }


def _run(contender: str, model: BaseChatModel, ending: Ending) -> Report:
    calls = itertools.count()

    @dynamic_prompt
    def instructions(request: object) -> str:
        last_line = ending(next(calls), order)
        return f"You answer questions about orders. Look each one up first.\n{RULES}\n{last_line}"

    with LangCache(**CONTENDERS[contender]) as cache:
        middleware: list[Any] = [instructions, cache.middleware()]
        if contender == "stock":
            middleware.append(AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore"))
        # Tools come first in a prompt, so this keeps one run from reading another's entries.
        description = f"Run {uuid.uuid4().hex}. Get the tracking history of an order."
        tool = StructuredTool.from_function(
            _track_order, name="track_order", description=description
        )
        agent, messages = create_agent(model, [tool], middleware=middleware), list[Any]()
        for order in ORDERS:
            messages.append(HumanMessage(f"Where is order {order}?"))
            messages = agent.invoke({"messages": messages})["messages"]
        return cache.report()


def _track_order(order: str) -> str:
    return "\n".join(f"{order}: scanned at depot {n}, on time." for n in range(1, 101))
