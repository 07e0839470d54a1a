"""The pytest plugin of `make test-oldest`: which tests are the core, and which need newer releases.

The core is what meets the private names of LangChain and the SDKs, or another dependency's API.
"""

import re

import pytest

CORE = [
    "cli/test_demo.py",
    "cli/test_report.py",
    "compaction/test_ways_in.py",
    "engine/test_keep_alive.py",
    "engine/test_markers.py",
    "fallback/test_model.py",
    "hooks/test_build_request.py",
    "hooks/test_call_styles.py",
    "hooks/test_graphs.py",
    "hooks/test_pickling.py",
    "hooks/test_ways_in.py",
    "ledger/test_metrics.py",
    "providers/test_conformance.py",
    "providers/test_copies.py",
    "state/test_deployments.py",
    "state/test_workers.py",
]
SLOW = "engine/test_keep_alive.py::test_replay_agrees_with_real_calls"
CLAUDES = "(claude|converse|invoke_model|anthropic_bedrock|vertex|bedrock_by_converse)"
NEEDS = {
    "an integration that knows that the newest Claude cannot be forced to call a tool": (
        rf"built_request.*\[{CLAUDES}-schema",
        rf"(parsed_by_each_route|response_format_holds_on_the_backup)\[{CLAUDES}\]",
    ),
    "a profile of the newest Claude": ("named_by_strings",),
    "an integration that sends the newest GPT to the Responses API": (r"entry_warm\[openai",),
    "the stand-in for a thought signature that the fake Gemini knows": (
        r"built_request.*\[gemini-tools",
        r"(a_tool_loop|shuffled_tools|changed_system_prompt|observing_sends).*\[gemini",
    ),
    "an integration that leaves out what a Gemini cache holds": ("own_gemini_cache",),
    "a deep agent whose default middleware can be replaced": ("deep_agents_memory_marker",),
}
"""Patterns of tests' ids, by what those tests need."""


def pytest_configure(config):
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [f"tests/{path}" for path in CORE]
        config.option.deselect = [f"tests/{SLOW}"]


def pytest_collection_modifyitems(items):
    for item in items:
        for need, patterns in NEEDS.items():
            if re.search("|".join(patterns), item.nodeid):
                item.add_marker(pytest.mark.skip(reason=f"needs {need}"))
