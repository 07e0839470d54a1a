"""A small support agent in three kinds of application, with stock caching and with langcache."""

import itertools
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain.chat_models import init_chat_model
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.messages import HumanMessage
from langchain_core.tools import StructuredTool

from langcache.cache import LangCache
from langcache.compaction.settings import Compaction
from langcache.ledger.report import Report
from langcache.testing import Assumptions, Exchange, FakeProvider, Reply

SIMULATED_MODEL = "anthropic:claude-sonnet-5-5"
RULES = "\n".join(
    f"Rule {n}: a parcel of class {n} that is more than {n % 9 + 1} days late is refunded by "
    f"{5 * (n % 7 + 1)} percent, unless the customer changed its address after it was sent."
    for n in range(1, 41)
)
START = datetime(2027, 1, 12, 9)
QUESTION = "Where is order "


@dataclass(frozen=True)
class Application:
    """One kind of application, and the setting of langcache that suits it."""

    name: str
    setting: str
    options: dict[str, Any] = field(default_factory=dict)
    compact: Compaction | None = None
    orders: int = 6
    tells_time: bool = False
    pause_s: float = 0
    """How long the user is away after every tenth order."""


APPLICATIONS = (
    Application("the time in its prompt", "append_only", {"append_only": True}, tells_time=True),
    Application(
        "a long session",
        "compaction, keep-alive",
        {"keep_alive": True},
        Compaction(early="auto"),
        orders=60,
        pause_s=600,
    ),
    Application("a short, fixed prompt", "the defaults"),
)


def run(application: Application, live_model: str | None, *, stock: bool) -> Report:
    """Have one conversation, on the fake provider unless a live model is named."""
    # A newer account would refuse stock's requests once the system prompt has changed.
    fake = FakeProvider(keep_bodies=False, assume=Assumptions(enforces_bound_thinking=False))
    fake.respond = _simulated_reply
    model = init_chat_model(live_model) if live_model else fake.chat_model(SIMULATED_MODEL)
    times = (START + timedelta(seconds=seconds) for seconds in itertools.count(step=7))

    @dynamic_prompt
    def instructions(request: object) -> str:
        last_line = f"Time: {next(times)}" if application.tells_time else "Be brief."
        return f"You answer questions about orders. Look each one up first.\n{RULES}\n{last_line}"

    options: dict[str, Any] = {"mode": "observe"} if stock else application.options
    with LangCache(clock=None if live_model else fake.clock, **options) as cache:
        middleware: list[Any] = [
            instructions,
            AnthropicPromptCachingMiddleware(unsupported_model_behavior="ignore"),
            cache.middleware(compact=None if stock else application.compact),
        ]
        # Tools come first in a prompt, so this keeps one run from reading another's entries.
        description = f"Run {uuid.uuid4().hex}. Get the tracking history of an order."
        tool = StructuredTool.from_function(_track, name="track_order", description=description)
        agent, messages = create_agent(model, [tool], middleware=middleware), list[Any]()
        for order in range(application.orders):
            if order and order % 10 == 0:
                fake.clock.advance(application.pause_s)
            messages.append(HumanMessage(f"{QUESTION}A-{1000 + order}?"))
            messages = agent.invoke({"messages": messages})["messages"]
        return cache.report()


def _track(order: str) -> str:
    return "\n".join(f"{order}: scanned at depot {n}, on time." for n in range(1, 201))


def _simulated_reply(request: Exchange) -> Reply:
    """Look up an order that is asked about, and answer anything else in a few sentences."""
    _, asked, rest = str(request.body["messages"][-1]).partition(QUESTION)
    if asked:
        return Reply(tool_calls=[{"name": "track_order", "args": {"order": rest[:6]}}])
    return Reply("Each order that was asked about so far is at the depot, and on time. " * 3)
