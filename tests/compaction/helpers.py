from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool

from langcache import Compaction
from langcache.records.stamps import COMPACTION
from langcache.testing import Reply
from tests.helpers import SYSTEM, text

SMALL = Compaction(8_000, 1_500)
GIST = "GIST of it all." + " The user wants the ledger audited, and work has begun." * 4
THREAD = {"configurable": {"thread_id": "t"}, "metadata": {"thread_id": "t"}}
TASK = "Audit the ledger."


def asks_for_summary(request):
    return b"Write a summary of the conversation" in request.raw


def respond(request):
    return GIST if asks_for_summary(request) else "Noted."


def summaries(fake):
    return [r for r in fake.requests if asks_for_summary(r)]


def turns(fake):
    return [r for r in fake.requests if not asks_for_summary(r)]


def records(messages):
    return [m.response_metadata[COMPACTION] for m in messages if COMPACTION in m.response_metadata]


def chat(send, count, history=None, tokens=1000, between=lambda: None):
    history = [SYSTEM] if history is None else history
    for _ in range(count):
        history.append(HumanMessage(text(tokens, len(history))))
        history.append(send(history))
        between()
    return history


def imported(count):
    """A history that was written elsewhere."""
    pairs = ((HumanMessage(text(1000, n)), AIMessage(f"Reply {n}.")) for n in range(count))
    return [SYSTEM, *(message for pair in pairs for message in pair), HumanMessage("So?")]


@tool
def lookup(page: int) -> str:
    """Read a page."""
    return text(1000, page)


def work(fake, steps, calls=1):
    """Have the model call the tool for so many steps, and then answer."""
    pages = iter(range(steps))

    def reply(request):
        if asks_for_summary(request) or b"Context Extraction" in request.raw:
            return GIST
        if (page := next(pages, None)) is None:
            return "Done."
        asked = [{"name": "lookup", "args": {"page": page * calls + n}} for n in range(calls)]
        return Reply(tool_calls=asked)

    fake.respond = reply
