import os
import runpy
import shutil
import sysconfig

import httpx2
import pytest

from langcache import LangCache
from langcache.ledger.log import read_log
from langcache.testing import FakeProvider, Reply
from tests import needs
from tests.compaction.test_recall import read, reads, script
from tests.ledger.servers import INTEGRATIONS, eventually, free_port, running


@pytest.mark.parametrize("delegate", ["researcher", "general-purpose"])
@pytest.mark.parametrize("use_async", [False, True])
async def test_a_deep_agent_and_its_sub_agents_read_the_cache_and_are_booked(delegate, use_async):
    fake = FakeProvider()
    cache = LangCache(clock=fake.clock, ttl="1h")
    build = runpy.run_path(INTEGRATIONS / "deepagents" / "agent.py")["build"]
    agent = build(fake.chat_model("anthropic:claude-sonnet-5-5"), cache)
    task = {"name": "task", "args": {"subagent_type": delegate, "description": "Find out why."}}
    listing = Reply(tool_calls=[{"name": "ls", "args": {"path": "/"}}])
    fake.script(Reply(tool_calls=[task]), listing, "Found it.", listing, "Done.")

    question = {"messages": ["Why is the sky blue?"]}
    state = await agent.ainvoke(question) if use_async else agent.invoke(question)

    main, helper, helper_again, main_again, main_last = fake.requests
    for earlier, later in (main, main_again), (helper, helper_again), (main_again, main_last):
        assert later.read_tokens == pytest.approx(earlier.input_tokens, abs=16)
    # The stock middleware asks for five minutes, so these markers are ours.
    assert all(request.long_write_tokens == request.write_tokens > 0 for request in fake.requests)
    assert cache.report().cost_usd == pytest.approx(fake.cost_usd)
    assert "cache_control" not in str(state["messages"])


@pytest.mark.parametrize("delegates", [False, True])
def test_a_long_session_of_a_deep_agent_is_compacted_and_recalled(delegates):
    fake = FakeProvider()
    build = runpy.run_path(INTEGRATIONS / "deepagents" / "long_session.py")["build"]
    task = [("task", {"subagent_type": "general-purpose", "description": "Read."})] * delegates
    script(fake, *task, *reads(70), ("recall_history", {"text": "code on page 1 is"}))
    with LangCache(clock=fake.clock) as cache:
        agent = build(fake.chat_model("anthropic:claude-sonnet-5-5"), [read], cache)
        agent.invoke({"messages": "Go."})

    before, after = fake.requests[-2 - delegates :][:2]
    assert b"K1Z" not in before.raw and b"K1Z" in after.raw


def test_a_graph_on_the_langgraph_server(tmp_path):
    command = shutil.which("langgraph", path=sysconfig.get_path("scripts"))
    command or needs.missing("needs langgraph-cli[inmem]")
    # A copy, because the server stores its threads beside the application.
    folder = tmp_path / "integrations" / "langgraph_server"
    shutil.copytree(INTEGRATIONS / "langgraph_server", folder)
    fake, port, log, output = FakeProvider(), free_port(), tmp_path / "log", tmp_path / "output"
    start = [command, "dev", "--no-browser", "--no-reload", "--host=127.0.0.1", f"--port={port}"]
    server = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    with fake.serve() as url, server:
        environment = {
            "PATH": os.environ["PATH"],
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "fake-key",
            "AWS_EC2_METADATA_DISABLED": "true",
            "LANGCACHE_LOG": str(log),
            "LANGGRAPH_CLI_NO_ANALYTICS": "1",
            "LANGGRAPH_NO_VERSION_CHECK": "1",
            "LANGSMITH_TRACING": "false",
        }
        with running(start, output, cwd=folder, env=environment):
            eventually(lambda: server.get("/ok").is_success, output)
            thread = server.post("/threads", json={}).json()["thread_id"]

            def ask(how, text, **options):
                run = {"assistant_id": "tutor", "input": {"messages": [text]}, **options}
                return server.post(f"/threads/{thread}/runs/{how}", json=run).text

            ask("wait", "Check this proof. " * 500)
            streamed = ask("stream", "Why?", stream_mode="messages-tuple")
            stored = ask("wait", "Go on.")

    first, second, third = fake.requests
    assert second.read_tokens == first.write_tokens > 2000
    assert third.read_tokens > second.read_tokens
    assert second.body["stream"] and "AIMessageChunk" in streamed
    assert stored.count("simulated reply") == 3 and "cache_control" not in stored
    calls = list(read_log(log.read_bytes().splitlines()))
    assert [(call.thread, call.node) for call in calls] == [(thread, "tutor")] * 3
    assert sum(call.cost_usd for call in calls) == pytest.approx(fake.cost_usd)
    assert "langcache failed" not in output.read_text()
