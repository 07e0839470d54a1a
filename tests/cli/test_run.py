"""`langcache run`, on programs that never import langcache."""

import csv
import os
import pty
import re
import signal
import subprocess
import sys
from collections import Counter

import httpx2
import pytest
from click.testing import CliRunner

from langcache.cli import main
from langcache.ledger.log import read_log
from tests.helpers import markers
from tests.ledger.records import warm, write_log
from tests.ledger.servers import eventually, free_port, running

RUN = [sys.executable, "-c", "from langcache.cli import main; main()", "run"]
SERVICE = """
from fastapi import FastAPI
from langchain.agents import create_agent

app = FastAPI()
agent = create_agent("anthropic:claude-sonnet-5-5", system_prompt="Be kind. " * 900, name="desk")

@app.post("/{customer}")
async def ask(customer: str):
    state = await agent.ainvoke({"messages": [customer]}, {"metadata": {"customer": customer}})
    return state["messages"][-1].text
"""
WORKERS = """
import multiprocessing, threading
from langchain_anthropic import ChatAnthropic

def ask():
    model = ChatAnthropic(model="claude-sonnet-5-5")
    thread = threading.Thread(target=model.invoke, args=["Be kind. " * 900])
    thread.start(), thread.join()

if __name__ == "__main__":
    ask()
    for method in "fork", "spawn":
        child = multiprocessing.get_context(method).Process(target=ask)
        child.start(), child.join()
    print("done")
    raise SystemExit(3)
"""
OWN_CACHE = """
import sys
from langcache import LangCache
from langchain_anthropic import ChatAnthropic

cache = LangCache(ttl="1h", log=sys.argv[1])
model = ChatAnthropic(model="claude-sonnet-5-5")
cache.wrap(model).invoke("Be kind. " * 900, {"metadata": {"customer": "acme"}})
model.invoke("Hi")
print(len(cache.report().calls))
"""
TURNS = """
import json, multiprocessing, os, pickle
from langchain_anthropic import ChatAnthropic
from langchain_core.runnables import RunnableLambda

def ask(messages):
    model = ChatAnthropic(model="claude-sonnet-5-5")
    RunnableLambda(lambda _, config: pickle.dumps(config) and model.invoke(messages)).invoke(0)

if __name__ == "__main__":
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    first = ["Be kind. " * 900]
    for messages in first, [*first, ("ai", "I will."), "Thanks."]:
        child = multiprocessing.get_context("fork").Process(target=ask, args=[messages])
        child.start(), child.join()
    print(json.loads(os.environ["LANGCACHE_RUN"])["store"].removeprefix("sqlite:///"), end="")
"""
THREADS = """
from langchain_anthropic import ChatAnthropic

model = ChatAnthropic(model="claude-sonnet-5-5")
for n in range(8):
    model.invoke([("system", "Be kind. " * 900), "Hi"], {"configurable": {"thread_id": n}})
"""
COUNTS_SIGNALS = """
import signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(10 + len(seen))
"""


@pytest.fixture
def place(fake, tmp_path, pytestconfig):
    """Options for a process that works in an empty folder, and reaches only the fake provider."""
    with fake.serve() as url:
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(pytestconfig.rootpath),
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "fake-key",
            "AWS_EC2_METADATA_DISABLED": "true",
            "LANGSMITH_TRACING": "false",
        }
        yield {"cwd": tmp_path, "env": environment}


def run(place, *options, code, arguments=()):
    (place["cwd"] / "app.py").write_text(code)
    command = [*RUN, *options, "--", sys.executable, "app.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **place)


def test_a_fastapi_agent_s_spend_is_split_by_customer(place, fake, tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    port, output, log = free_port(), tmp_path / "output", tmp_path / "calls.jsonl"
    server = [sys.executable, "-m", "uvicorn", "service:app", f"--port={port}", "--workers=2"]
    server += ["--host=127.0.0.1", "--timeout-worker-healthcheck=60"]
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False)
    customers = ["acme", "bolt", "acme"]
    with client, running([*RUN, "--log", log, "--label=customer", "--", *server], output, **place):
        eventually(lambda: client.get("/openapi.json").is_success, output)
        for customer in customers:
            client.post(f"/{customer}").raise_for_status()

    billed = Counter()
    for customer, request in zip(customers, fake.requests, strict=True):
        billed[customer] += request.cost_usd
    assert fake.requests[-1].read_tokens > 1000
    assert re.search(rf"acme +2 .* \${billed['acme']:.4f}", output.read_text())
    table = CliRunner().invoke(main, ["report", str(log), "--by=customer", "--csv"]).stdout
    spend = {row["customer"]: float(row["cost_usd"]) for row in csv.DictReader(table.splitlines())}
    assert spend == pytest.approx(billed)
    origins = {(call.agent, call.source) for call in read_log(log.read_bytes().splitlines())}
    assert origins == {("desk", f"{tmp_path / 'service.py'}:10")}


def test_a_trial_sees_every_child_and_changes_nothing(place, fake, tmp_path):
    log = write_log(tmp_path / "calls.jsonl", [warm()])
    done = run(place, "--mode=observe", "--log=calls.jsonl", code=WORKERS)
    assert (done.returncode, done.stdout) == (3, "done\n")
    assert "3 requests" in done.stderr and "paid, in observe" in done.stderr
    assert "No gain is forecast from: keep_alive, append_only, compaction." in done.stderr
    assert [markers(request.body) for request in fake.requests] == [{}] * 3
    assert len(log.read_bytes().splitlines()) == 4


@pytest.mark.parametrize("own", ["", "import langcache; langcache.LangCache().wrap"])
def test_a_holdout_sends_some_threads_as_stock_would(own, place, fake, tmp_path):
    code = THREADS.replace("model.invoke", f"{own}(model).invoke")
    run(place, "--holdout=0.5", "--log=calls.jsonl", code=code)
    calls = read_log((tmp_path / "calls.jsonl").read_bytes().splitlines())
    held = [r.body for call, r in zip(calls, fake.requests, strict=True) if call.held_out]
    assert 0 < len(held) < 8 and all({*markers(body)} == {"", "system.0"} for body in held)


@pytest.mark.parametrize("options", [[], ["--store=sqlite:///kept.db"]])
def test_children_share_a_store_which_stays_only_if_it_was_named(options, place, tmp_path):
    done = run(place, "--log=calls.jsonl", *options, code=TURNS)
    first, second = read_log((tmp_path / "calls.jsonl").read_bytes().splitlines())
    assert first.conversation == second.conversation
    assert os.path.exists(done.stdout) == (tmp_path / "kept.db").exists() == bool(options)


@pytest.mark.parametrize("own_log", ["own.jsonl", "calls.jsonl"])
def test_a_program_s_own_cache_decides_and_each_call_is_booked_once(own_log, place, fake, tmp_path):
    options = "--log=calls.jsonl", "--label=customer", "--label=teir"
    done = run(place, *options, code=OWN_CACHE, arguments=[own_log])
    assert done.stdout == "1\n"
    assert re.findall(r"No run had the key '(\w+)'", done.stderr) == ["teir"]
    calls = list(read_log((tmp_path / "calls.jsonl").read_bytes().splitlines()))
    assert [call.labels for call in calls] == [{"customer": "acme"}, {}]
    assert calls[0].ttl_s == 3600


def test_a_plain_program_loads_nothing_and_keeps_its_sitecustomize(place, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    place["env"]["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    code = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path, sorted(sys.modules))"
    done = run(place, code=code)
    alone = subprocess.check_output([sys.executable, "app.py"], text=True, **place)
    assert done.stdout.replace("'__future__', ", "") == alone.replace("'__future__', ", "")
    assert "saw no model call" in done.stderr


def test_a_holdout_that_no_conversation_joins_is_explained(place):
    printed = run(place, "--mode=observe", "--holdout=0.1", code=WORKERS).stderr
    assert "claims nothing yet" in printed and "outside the trial" in printed


def test_a_fault_at_start_up_stops_nothing(place, fake):
    code = """
import sys
sys.modules["langcache"] = None  # as in another environment
from langchain_anthropic import ChatAnthropic
print(ChatAnthropic(model="claude-sonnet-5-5").invoke("Hi").type)
"""
    done = run(place, "--log=no/such/folder", code=code)
    assert (done.returncode, done.stdout) == (0, "ai\n")
    assert "runs without it" in done.stderr and "is not attached" in done.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, 11)])
def test_a_signal_is_passed_on(number, status, place):
    command = [*RUN, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **place) as it:
        it.stdout.readline()
        it.send_signal(number)
        assert b"saw no model call" in it.communicate(timeout=60)[1]
    assert it.returncode == status


def test_ctrl_c_arrives_once(place):
    ours, theirs = pty.openpty()
    in_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", in_terminal, *RUN, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdin=theirs, **place) as process:
        os.read(ours, 5)
        os.write(ours, b"\x03")
        assert process.wait(60) == 11
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["./missing"], 127, "Cannot run './missing'"),
        (["--label=day", "x"], 2, "built-in key"),
        (["--store=sqlite://x", "x"], 2, "three slashes"),
    ],
)
def test_a_bad_command_is_named(arguments, status, message):
    result = CliRunner().invoke(main, ["run", *arguments])
    assert result.exit_code == status and message in result.stderr
