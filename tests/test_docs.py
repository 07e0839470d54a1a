"""The manual's code runs, its links lead somewhere, and its reference matches the source."""

import inspect
import re
import runpy
from functools import partial
from importlib import import_module
from pathlib import Path

import langchain.chat_models
import pytest
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.graph import MessagesState, StateGraph

import langcache
import langcache.replay
import langcache.testing
from langcache.cli import main
from langcache.state.store import Store
from tests.helpers import text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
read = partial(Path.read_text, encoding="utf-8")
REFERENCE = read(ROOT / "docs/reference.md")


@tool
def lookup(query: str) -> str:
    """Look something up."""
    return query


def given(fake, cache):
    """What the pages take the reader to have."""
    claude, gpt = map(fake.chat_model, ["anthropic:claude-sonnet-5-5", "openai:gpt-5.6-sol"])
    return {
        "LangCache": langcache.LangCache,
        "builder": StateGraph(MessagesState),
        "cache": cache,
        "claude": claude,
        "claude_on_bedrock": fake.chat_model("bedrock_converse:us.anthropic.claude-sonnet-5-5"),
        "create_agent": create_agent,
        "gpt": gpt,
        "graph": create_agent(claude),
        "instructions": text(2000),
        "messages": [HumanMessage("Hello")],
        "model": claude,
        "tools": [lookup],
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, fake_provider, prompt_cache, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(langchain.chat_models, "init_chat_model", fake_provider.chat_model)
    monkeypatch.setattr("langcache.cache.open_store", lambda url, clock: Store(clock))
    monkeypatch.setenv("CACHE_SECRET", "6f1c0b7e52d94a38a1c5")
    names = given(fake_provider, prompt_cache)
    for code in re.findall(r"^```python\n(.*?)^```", read(page), re.S | re.M):
        exec(code, names)
    for name, test in names.items():
        if name.startswith("test_") and inspect.isfunction(test):
            test(fake_provider, prompt_cache)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(linked), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_quickstart_shows_the_examples_real_report():
    with langcache.LangCache(mode="observe") as cache:
        cache.install()
        runpy.run_path(str(ROOT / "examples/plain_agent.py"))
    shown = re.search(r"```text\n(.*?)```", read(ROOT / "docs/quickstart.md"), re.S)[1]
    assert str(cache.report()).startswith(shown)


def test_the_reference_names_everything_public():
    members = [name for name in vars(langcache.LangCache) if not name.startswith("_")]
    exported = [*langcache.__all__, *langcache.testing.__all__, *langcache.replay.__all__]
    commands = [f"langcache {name}" for name in main.commands]
    names = [*exported, *members, *commands, *langcache.Call.__struct_fields__]
    assert [name for name in names if not re.search(rf"`{name}\b", REFERENCE)] == []
    assert all(getattr(langcache, name) for name in langcache.__all__)
    for module, name in re.findall(r"`(chat|responses|anthropic|base)\.(\w+)`", REFERENCE):
        assert hasattr(import_module(f"langcache.providers.{module}"), name)


def test_the_reference_gives_each_argument_its_real_default():
    for name, parameter in inspect.signature(langcache.LangCache).parameters.items():
        assert f"| `{name}` | `{parameter.default!r}` |".replace("'", '"') in REFERENCE


def test_the_references_signatures_name_the_real_parameters():
    owners = langcache.LangCache, langcache, langcache.testing
    for name, shown in re.findall(r"^\| `(\w+)\((.*?)\)`", REFERENCE, re.M):
        real = next((getattr(each, name) for each in owners if hasattr(each, name)), None)
        if real and "**options" not in shown:
            parameters = [each for each in inspect.signature(real).parameters if each != "self"]
            assert re.findall(r"(?:^|, )\**(\w+)", shown) == parameters, name


def test_the_reference_lists_each_commands_options():
    for name, command in main.commands.items():
        usage = re.search(rf"^\| `langcache {name} (.*?)`", REFERENCE, re.M)[1]
        options = {each.opts[0] for each in command.params if each.opts[0].startswith("--")}
        assert set(re.findall(r"--[\w-]+", usage)) == options
