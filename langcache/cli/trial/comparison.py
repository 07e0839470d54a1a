"""Puts a case to a model twice: with the application's own prompt, and with `append_only`."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from langcache.cache import LangCache
from langcache.cli.trial.cases import STEADY_TOOL, Case, Turn, Verdict
from langcache.ledger.records import Call
from langcache.providers.output_limits import with_limit

CALL_ID = "call00001"  # Mistral takes exactly nine letters or digits
TOOL_RESULT = "Done."


class JudgedReply(NamedTuple):
    """What the model said in the last turn, and the body of that request."""

    text: str
    verdict: Verdict
    request: dict[str, Any]


class Outcome(NamedTuple):
    """A case's two answers, or else why they could not be compared."""

    case: Case
    own: JudgedReply | None = None
    appended: JudgedReply | None = None
    skipped: str | None = None


def run(model: BaseChatModel, case: Case) -> Outcome:
    """Get both answers. Earlier replies are cut short, and their text replaced by the script's."""
    sent: list[dict[str, Any]] = []
    history: list[BaseMessage] = []

    def ask(cache: LangCache, turn: Turn, limit: int | None = None) -> AIMessage:
        chat, options = with_limit(model, {}, limit) if limit else (model, {})
        bound = chat.bind_tools(list(map(_tool, turn.tools))) if turn.tools else chat
        messages = [SystemMessage(turn.system), *history]
        return bound.invoke(messages, {"callbacks": [cache.handler]}, **options)

    def answer(cache: LangCache) -> JudgedReply:
        reply = ask(cache, case.turns[-1])
        text = " ".join([reply.text, *(call["name"] for call in reply.tool_calls)]).strip()
        return JudgedReply(text, case.judge(text), sent[-1] if sent else {})

    with LangCache(append_only=True, on_request=sent.append) as cache:
        for turn in case.turns:
            result = ToolMessage(TOOL_RESULT, tool_call_id=CALL_ID)
            history.append(HumanMessage(turn.user) if turn.user else result)
            if turn is not case.turns[-1]:
                # Some hosted models refuse a limit under 16.
                history.append(_scripted(turn, ask(cache, turn, 16 if model.profile else 1)))
        appended = answer(cache)
    if reason := _why_not_appended(case, cache.report().calls, appended.request):
        return Outcome(case, skipped=reason)
    history = [each.model_copy(update={"response_metadata": {}}) for each in history]
    with LangCache(divide=False, reorder=False, on_request=sent.append) as cache:
        return Outcome(case, answer(cache), appended)


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    purpose = "Record a review." if name == STEADY_TOOL else "Fetch the latest data."
    return {"name": name, "description": purpose, "parameters": parameters}


def _scripted(turn: Turn, reply: AIMessage) -> AIMessage:
    calls = [] if turn.reply else [{"name": turn.tools[0], "args": {}, "id": CALL_ID}]
    return AIMessage(turn.reply or "", tool_calls=calls, response_metadata=reply.response_metadata)


def _why_not_appended(case: Case, calls: Sequence[Call], request: dict[str, Any]) -> str | None:
    if not (calls and request):
        return "langcache does not support this model's class"
    in_a_block = case.kind == "bound tool" or re.search(r"</context-\w+>", json.dumps(request))
    if calls[-1].appended and in_a_block:
        return None
    reasons = (call.rebuilt for call in reversed(calls) if call.rebuilt)
    return next(reasons, "langcache sent the prompt as it was written")


def difference(pairs: Sequence[tuple[Verdict, Verdict]]) -> tuple[float, float, float]:
    """Give the second's share of right answers less the first's, and its 95% interval.

    The interval is Agresti and Min's for matched pairs, which adds half a case to each cell.
    """
    gained = sum(first != "right" == second for first, second in pairs)
    lost = sum(first == "right" != second for first, second in pairs)
    size, net = len(pairs) + 2, gained - lost
    margin = 1.96 * math.sqrt(gained + lost + 1 - net**2 / size) / size
    return net / len(pairs), max(-1, net / size - margin), min(1, net / size + margin)
