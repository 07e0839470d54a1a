"""Asks a model for a value that has changed, with the prompt rewritten and with it appended."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from langcache.cache import LangCache

Verdict = Literal["right", "stale", "other"]
UPDATES = 3
TURNS = UPDATES + 2
"""One turn after the first has no update, so some questions come a turn after the last one."""
CALLS_PER_CASE = TURNS + 1
QUESTIONS = {
    "date": "What is the name of today's weekday? Answer in one word.",
    "memory": "Which city do I live in? Answer in one word.",
    "tool in prompt": "Which of your listed tools is still available? Answer in one word.",
    "bound tool": "Look up the price of copper, with one search tool that is still available.",
}
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
CITIES = ("Lisbon", "Oslo", "Dublin", "Madrid", "Vienna", "Prague", "Cairo", "Lima", "Seoul")
TOOLS = ("atlas", "beacon", "comet", "falcon", "harbor", "lantern", "meteor", "quartz")
SMALL_TALK = (
    ("How long should I boil an egg?", "About seven minutes."),
    ("What is twelve times twelve?", "It is 144."),
    ("Give me another word for quick.", "Swift."),
    ("Which planet is the largest?", "Jupiter."),
    ("What do bees make?", "Honey and wax."),
    ("How many strings has a violin?", "Four."),
)
PROMPT = """You are a personal assistant.
{}
Keep your answers short and polite, and use plain words. If you do not know something, say so.
Never make up facts about the user, and never give medical, legal or financial advice."""


class Case(NamedTuple):
    """One conversation, with the system prompt and the tools' names for each of its turns."""

    kind: str
    heads: list[tuple[str, list[str]]]
    small_talk: list[tuple[str, str]]
    current: str
    stale: list[str]

    def judge(self, answer: str) -> Verdict:
        """An answer that names both a stale value and the current one is neither."""
        words = set(re.findall(r"[a-z]+", answer.lower()))
        current, stale = self.current.lower() in words, any(s.lower() in words for s in self.stale)
        return "other" if current == stale else "right" if current else "stale"


class JudgedReply(NamedTuple):
    """What the model said to the last question, and the body of that request."""

    text: str
    verdict: Verdict
    request: dict[str, Any]


class Outcome(NamedTuple):
    """A case's two answers, or else why langcache did not append its updates."""

    case: Case
    rewritten: JudgedReply | None = None
    appended: JudgedReply | None = None
    skipped: str | None = None


def cases(count: int, seed: int) -> Iterator[Case]:
    """So many of each kind. A larger count begins with the cases of a smaller one."""
    for number in range(count):
        for kind in QUESTIONS:
            rng = random.Random(f"{seed} {kind} {number}")
            values, facts = _versions(kind, rng)
            heads = [
                (PROMPT.format(fact), sorted(values[at:]) if kind == "bound tool" else [])
                for at, fact in enumerate(facts)
            ]
            quiet = rng.randrange(len(heads))
            heads.insert(quiet, heads[quiet])
            yield Case(kind, heads, rng.sample(SMALL_TALK, TURNS - 1), values[-1], values[:-1])


def _versions(kind: str, rng: random.Random) -> tuple[list[str], list[str]]:
    """Each value in turn, and what the system prompt says while it holds."""
    if kind == "date":
        first = date(2027, 1, 1) + timedelta(rng.randrange(365))
        days = [first + timedelta(n) for n in sorted(rng.sample(range(7), UPDATES + 1))]
        names = [WEEKDAYS[day.weekday()] for day in days]
        return names, [f"Today's date: {WEEKDAYS[day.weekday()]}, {day}" for day in days]
    values = rng.sample(CITIES if kind == "memory" else TOOLS, UPDATES + 1)
    if kind == "memory":
        return values, [
            f"Memories:\n- The user lives in {v}.\n- The user likes tea." for v in values
        ]
    if kind == "bound tool":
        return values, ["Use a tool to look things up."] * len(values)
    lists = (
        [f"- {v}: {'withdrawn' if v in values[:at] else 'available'}" for v in sorted(values)]
        for at in range(len(values))
    )
    return values, ["\n".join(["Search tools:", *items]) for items in lists]


def run(model: BaseChatModel, case: Case) -> Outcome:
    """Both arms get the same history: of an earlier reply, only langcache's record is kept."""
    sent: list[dict[str, Any]] = []

    def ask(cache: LangCache, turn: int, history: Sequence[BaseMessage]) -> AIMessage:
        system, tools = case.heads[turn]
        bound = model.bind_tools(list(map(_tool, tools))) if tools else model
        return bound.invoke([SystemMessage(system), *history], {"callbacks": [cache.handler]})

    def answer(reply: AIMessage) -> JudgedReply:
        text = " ".join([reply.text, *(call["name"] for call in reply.tool_calls)]).strip()
        return JudgedReply(text, case.judge(text), sent[-1])

    history: list[BaseMessage] = []
    with LangCache(append_only=True, on_request=sent.append) as cache:
        for turn, (question, scripted) in enumerate([*case.small_talk, (QUESTIONS[case.kind], "")]):
            history.append(HumanMessage(question))
            reply = ask(cache, turn, history)
            calls = cache.report().calls
            changed = turn > 0 and case.heads[turn] != case.heads[turn - 1]
            if not (calls and sent):
                return Outcome(case, skipped="langcache does not support this model's class")
            if calls[-1].rebuilt or (changed and not calls[-1].appended):
                return Outcome(case, skipped=calls[-1].rebuilt or "nothing was appended")
            records = {
                k: v for k, v in reply.response_metadata.items() if k.startswith("langcache")
            }
            history.append(AIMessage(scripted, response_metadata=records))
    appended = answer(reply)
    with LangCache(on_request=sent.append) as cache:
        bare = [each.model_copy(update={"response_metadata": {}}) for each in history[:-1]]
        return Outcome(case, answer(ask(cache, TURNS - 1, bare)), appended)


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    return {"name": name, "description": "Search the web.", "parameters": parameters}


def difference(pairs: Sequence[tuple[Verdict, Verdict]]) -> tuple[float, float, float]:
    """The second's share of right answers less the first's, and its 95% interval.

    The interval is Agresti and Min's for matched pairs, which adds half a case to each cell.
    """
    gained = sum(first != "right" == second for first, second in pairs)
    lost = sum(first == "right" != second for first, second in pairs)
    size, net = len(pairs) + 2, gained - lost
    margin = 1.96 * math.sqrt(gained + lost + 1 - net**2 / size) / size
    return net / len(pairs), max(-1, net / size - margin), min(1, net / size + margin)
