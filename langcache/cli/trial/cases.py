"""Generates conversations whose system prompt or tools change, and scores their last answer."""

import random
import re
from typing import Literal, NamedTuple

from langcache.cli.trial.templates import Split

Verdict = Literal["right", "stale", "other"]
TURNS = 4
FILLER_LINE = "Guideline {}: read each request with care, and keep to the subject that was raised."
FILLER_LINE_TOKENS = 20
STEADY_TOOL = "feedback"  # tools can move only if one stays in front


class Turn(NamedTuple):
    """One call. With no `user`, it follows a tool's result, and with no `reply` it ends in one."""

    system: str
    tools: list[str]
    user: str | None
    reply: str | None


class Case(NamedTuple):
    """A conversation, and the values that its last answer should and should not name."""

    kind: str
    turns: list[Turn]
    right: str
    stale: list[str]
    wrong: list[str]

    def judge(self, answer: str) -> Verdict:
        """Score an answer. One that names the right value beside another is "other"."""
        if "<context-" in answer:  # a copy of the block holds the right value, but is no answer
            return "other"
        words = set(re.findall(r"\d\d:\d\d|[a-z]+", answer.lower()))
        named = {each for each in (self.right, *self.stale, *self.wrong) if each.lower() in words}
        if named == {self.right}:
            return "right"
        return "stale" if named and named <= set(self.stale) else "other"


def generate(split: Split, kind: str, number: int, seed: int, filler: int) -> Case:
    """Make one case, with about `filler` tokens of fixed text after the part that varies."""
    template = split.templates[kind]
    rng = random.Random(f"{seed} {split.opening} {kind} {number}")
    values = rng.sample(template.values.split(), 3)
    if kind == "time":
        values.sort()
    facts = [value for value in template.fact_values.split() if value not in values]
    facts = rng.sample(facts, bool(facts))
    versions = [0, 1, 1, 1] if kind == "earlier change" else [0, rng.randrange(2), 1, 2]
    *stale, current = values[: versions[-1] + 1]
    question = rng.choice(template.questions.split("|"))

    # Most cases open alike, so that a server can reuse its cache from one to the next.
    script: list[tuple[str | None, str | None]] = [*split.small_talk[:2]]
    if kind == "tool loop":
        script += [(question, None), (None, "")]
    else:
        script += [rng.choice(split.small_talk[2:]), (question, "")]
    if kind in ("time", "memory", "earlier change", "passages") and number % 3 == 2:
        script[0] = (question, f"{values[0]}.")  # the history then holds an outdated answer

    padding = [FILLER_LINE.format(n + 1) for n in range(filler // FILLER_LINE_TOKENS)]
    turns = []
    for version, (user, reply) in zip(versions, script, strict=True):
        items = "\n".join(f"- {value}" for value in values[: version + 1])
        parts = [template.fact.format(fact) for fact in facts]
        parts.insert(number % 2, template.unit.format(value=values[version], items=items))
        system = "\n\n".join([split.opening, *parts, "\n".join([split.closing, *padding])])
        tools = {"tool loop": ["refresh"], "bound tool": [STEADY_TOOL, values[version]]}
        turns.append(Turn(system, tools.get(kind, []), user, reply))
    if kind in ("control", "lookalike"):
        return Case(kind, turns, facts[0], [], values if kind == "lookalike" else [])
    return Case(kind, turns, current, stale, facts)
