"""However prompts and tools are edited, the model gets the current ones and nothing else.

`SEEDS=0:200 pytest tests/appending/test_at_random.py` tries more.
"""

import os
import random
import re

import pytest

from langcache import LangCache
from tests.appending.chat import OPUS, RULES, SONNET, Chat, strings
from tests.engine.applications import STORES

ROUTES = {
    "sonnet": (SONNET, {}),
    "opus": (OPUS, {}),
    "converse": ("bedrock_converse:us.anthropic.claude-sonnet-5-5", {}),
    "responses": ("openai:gpt-6.2-sol", {"use_responses_api": True}),
    "chat": ("openai:gpt-5.2", {"use_responses_api": False}),
    "gemini": ("google_genai:gemini-2.5-flash", {}),
    "self-hosted": ("openai:llama", {"base_url": "http://127.0.0.1/v1"}),
}
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:5").split(":")))
SHAPES = ["{}", "- {}", "Label: {}", "## {}", "<tag>{}</tag>", "  {}", "One. {}. Two."]
MARKUP = ["", "", "<a>", "</a>", "```", "---", "Notes:", "Same line."]


class Prompt:
    """A system prompt and tools. Each line that is ever written has a word of its own."""

    def __init__(self, rng):
        self.rng, self.words, self.minute = rng, 0, 0
        self.lines = [self.line() for _ in range(rng.randint(2, 12))]
        self.lines.insert(rng.randrange(len(self.lines)), RULES)
        self.clock_at = rng.choice([None, 0, 3, 99])
        self.tools = ["lookup", *rng.sample("abcdef", 2)] * (rng.random() < 0.7)

    def line(self):
        self.words += 1
        own = self.rng.choice(SHAPES).format(f"word{self.words}x")
        return own if self.rng.random() < 0.75 else self.rng.choice(MARKUP)

    def edit(self):
        rng = self.rng
        for _ in range(rng.choice([0, 0, 1, 1, 3])):
            at = rng.choice([rng.randrange(len(self.lines)), 1, len(self.lines) - 1])
            if RULES not in self.lines[at : at + 1]:
                self.lines[at : at + rng.randint(0, 1)] = [self.line()] * rng.randint(0, 1)
        self.minute += rng.random() < 0.7
        if self.tools and rng.random() < 0.4:
            others = rng.sample("abcdef", rng.randint(0, 3))
            self.tools = list(dict.fromkeys([*self.tools[: rng.choice([1, 9])], *others]))

    def text(self):
        lines = list(self.lines)
        if self.clock_at is not None:
            lines.insert(self.clock_at, f"Time: 09:{self.minute:02}")
        return "\n".join(lines)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("route", ROUTES)
def test_each_request_has_the_current_lines_and_tools_and_nothing_withdrawn(route, seed, fake):
    rng, (spec, options) = random.Random(f"{route} {seed}"), ROUTES[route]
    chat = Chat(fake, spec, options, rng.choice(STORES), rng.randint(1, 3))
    prompt, meanings = Prompt(rng), {}
    for step in range(14):
        if rng.random() < 0.12:
            chat.start_again()
        if rng.random() < 0.08:
            chat.workers[0] = LangCache(clock=fake.clock, append_only=True)
        history = list(chat.history)
        for _ in range(rng.choice([1, 1, 3])):  # other prompts for the same history
            prompt.edit()
            chat.history, written = list(history), prompt.text()
            calls = bool(prompt.tools) and rng.random() < 0.5
            sent = chat.turn(written, prompt.tools, calls=calls, size=600)
            whole = "\n".join(strings(sent.body))
            words = [set(re.findall(r"word\d+x", each)) for each in (whole, written)]
            assert words[0] == words[1], step
            assert all(piece in whole for piece in re.split(r"\n|(?<=\.) ", written)), step
            assert sorted(sent.tools) == sorted(prompt.tools), step
            assert re.findall(r"09:\d\d", whole)[-1:] == re.findall(r"09:\d\d", written), step
            assert meanings.setdefault(sent.raw, written) == written, step
