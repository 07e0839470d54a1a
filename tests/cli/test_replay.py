"""`langcache replay`, on files as users have them."""

import gzip
import json

import pytest
from click.testing import CliRunner

from langcache import LangCache
from langcache.cli.replay import replay
from langcache.cli.report import report
from langcache.ledger.log import CallLog
from langcache.ledger.records import Call
from langcache.replay import files
from langcache.testing import FakeProvider
from tests.helpers import converse, text

MODEL = "claude-sonnet-4-5"  # $3 for a million input tokens
REQUESTS = [
    {"t": 0, "input": 10_000, "shared": 0, "stop": "tool_use"},
    {"t": 400, "input": 12_000, "shared": 10_000, "stop": "end_turn"},
]
LINE = json.dumps({"model": MODEL, "requests": REQUESTS}).encode() + b"\n"


@pytest.fixture
def run(tmp_path):
    def run(content, *options):
        (tmp_path / "file").write_bytes(content)
        return CliRunner().invoke(replay, [str(tmp_path / "file"), *options])

    return run


def totals(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_table_names_each_policy_and_what_keep_alive_saves(run):
    output = run(LINE, "--read-price", "0.1").stdout
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert "stock 5m 27,500 1.667" in rows
    assert "floor 16,500 1.000" in rows
    assert rows[-1].startswith("Keep-alive would save")


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        gzip.compress(LINE),
        LINE.replace(b"12000", b"12000.0"),
        b"\xef\xbb\xbf" + LINE.replace(b"\n", b"\r\n"),
        b"\n \n" + LINE + b'\n{"requests": []}',
    ],
)
def test_a_trace_is_priced_by_its_model(run, content):
    found = totals(run(content, "--json"))
    assert (found["unit"], found["requests"]) == ("usd", 2)
    assert found["uncached"] == pytest.approx(0.066)
    assert found["stock_1h"] == pytest.approx(25_000 * 3e-6)


def test_each_model_has_its_own_price_and_unknown_ones_are_named(run):
    others = [LINE.replace(MODEL.encode(), name) for name in (b"claude-haiku-4-5", b"homemade")]
    result = run(b"".join([LINE, *others]), "--json")
    assert totals(result)["uncached"] == pytest.approx(22_000 * 4e-6)
    assert "'homemade'" in result.stderr
    repriced = run(b"".join(others), "--json", "--model", f"anthropic:{MODEL}")
    assert totals(repriced)["uncached"] == pytest.approx(2 * 0.066)


def test_with_no_model_costs_are_in_tokens(run):
    found = totals(run(json.dumps({"requests": REQUESTS}).encode(), "--json"))
    assert (found["unit"], found["uncached"]) == ("input_tokens", 22_000)


def test_a_model_with_one_ttl_has_one_stock_row(run):
    output = run(LINE, "--model", "gpt-5.6").stdout
    assert "stock " in output
    assert "1h" not in output


def test_an_old_log_gives_what_was_paid_and_no_guesses(run, tmp_path):
    log = CallLog(tmp_path / "log")
    same = {"provider": "anthropic", "model": MODEL, "conversation": "c", "site": "s"}
    paid = same | {"cost_usd": 0.05, "input_cost_usd": 0.04, "uncached_input_cost_usd": 0.03}
    log(Call(at=1.8e9 + 400, turn=1, input_tokens=12_000, shared_tokens=10_000, **paid))
    log(Call(at=1.8e9, turn=0, input_tokens=10_000, tool="build", **paid))
    log(Call(at=1.8e9 + 390, error="OverloadedError", **same))
    content = (tmp_path / "log").read_bytes() + b'{"format":1,"at":18'
    result = run(content, "--json")
    known = {name: value for name, value in totals(result).items() if value is not None}
    assert known == {
        "unit": "usd",
        "conversations": 1,
        "requests": 2,
        "uncached": 0.06,
        "paid": 0.08,
    }
    assert "line 4" in result.stderr and "cannot be priced" in result.stderr
    for options in [], ["--read-price", "0.1"]:
        output = run(content, *options).stdout
        assert "cannot be priced" in output
        assert not any(word in output for word in ("floor", "stock 5m", "Keep-alive"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "no requests"),
        (b"\n" + LINE + b"{oops\n", [], "Line 3"),
        (LINE + LINE.replace(b"12000", b"-1"), [], "$.requests[1].input"),
        (LINE.replace(b'"t": 0', b'"t": 500'), [], "Line 1: `t` goes backwards"),
        (LINE.replace(b'"shared": 0, ', b""), [], "`shared`"),
        (LINE.decode().encode("utf-16"), [], "UTF-8"),
        (b'{"x":' + b"[" * 100_000, [], "Line 1"),
        (gzip.compress(LINE)[:-12], [], "gzip data is damaged"),
        (b'\n{"format":1,"at":1.8e12,"provider":"p","model":"m"}', [], "line 2"),
        (b'{"format":99}', [], "Upgrade"),
        (LINE, ["--model", "homemade"], "No price is known for 'homemade'"),
        (LINE, ["--read-price", "nan"], "from 0 to 1"),
        (LINE, ["--read-price", "0.1", "--model", MODEL], "not both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(run, content, options, message):
    result = run(content, *options)
    assert isinstance(result.exception, SystemExit)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_LINE_BYTES", "longer"), ("MAX_BYTES", "Split")]
)
def test_input_past_a_limit_is_refused(run, monkeypatch, limit, message):
    monkeypatch.setattr(files, limit, 100)
    assert message in run(gzip.compress(LINE)).stderr


def logged(path, spec, pause):
    fake = FakeProvider()
    with LangCache(clock=fake.clock, log=path) as cache:
        model = cache.wrap(fake.chat_model(spec))
        converse(model, 12, tokens=2000, between=lambda: fake.clock.advance(pause))
    return path.read_bytes()


@pytest.mark.parametrize(
    ("spec", "pings"),
    [
        ("anthropic:claude-sonnet-5-5", True),
        ("google_genai:gemini-3.8-flash", False),
        ("deepseek:deepseek-v4-pro", False),
        ("openai:gpt-4o", False),
    ],
)
def test_pings_are_replayed_only_where_keep_alive_sends_them(run, tmp_path, spec, pings):
    found = totals(run(logged(tmp_path / "log", spec, 400), "--json"))
    assert (found["unit"], found["pings"] > 0) == ("usd", pings)


def test_an_entry_lives_as_long_as_its_provider_keeps_it(run, tmp_path):
    found = totals(run(logged(tmp_path / "log", "deepseek:deepseek-v4-pro", 900), "--json"))
    assert found["langcache"] < found["uncached"] / 4


def test_a_conversation_is_followed_across_rotated_and_damaged_logs(run, tmp_path):
    lines = logged(tmp_path / "log", f"anthropic:{MODEL}", 60).splitlines(keepends=True)
    whole = totals(run(b"".join(lines), "--json"))
    impossible = b'{"format":1,"at":1,"provider":"p","model":"m","input_tokens":-1}\n'
    (older := tmp_path / "log.1.gz").write_bytes(gzip.compress(b"".join(lines[:5]))[:-4])
    result = run(b"".join([*lines[5:], impossible]), str(older), str(older), "--json")
    assert totals(result) == pytest.approx(whole)
    assert "file: line 8" in result.stderr and "log.1.gz: line 6" in result.stderr


def questions(path, prompt, **options):
    """Twenty calls a minute apart, and their report."""
    fake = FakeProvider()
    with LangCache(clock=fake.clock, log=path, **options) as cache:
        model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))
        for n in range(20):
            model.invoke(prompt(text(50, n)))
            fake.clock.advance(60)
    return path.read_bytes(), cache.report()


@pytest.mark.parametrize("mode", ["optimize", "observe"])
def test_a_log_with_a_shared_system_prompt_gives_the_reports_answers(run, tmp_path, mode):
    system = ("system", text(20_000))
    log, seen = questions(tmp_path / "log", lambda asked: [system, ("user", asked)], mode=mode)
    found = totals(run(log, "--json"))
    assert [found["paid"], found["stock_5m"], found["langcache"]] == pytest.approx(
        [seen.input_cost_usd, seen.forecast["stock"], seen.forecast["optimize"]]
    )
    assert 0.9 * found["langcache"] < found["floor"] <= found["langcache"] < found["uncached"] / 5
    repriced = totals(run(log, "--json", "--read-price", "0.05"))
    assert repriced["langcache"] / repriced["uncached"] == pytest.approx(
        found["langcache"] / found["uncached"], rel=0.03
    )


def test_a_log_of_overlaps_that_it_does_not_record_has_no_floor(run, tmp_path):
    document = text(20_000)
    log, seen = questions(tmp_path / "log", lambda asked: f"{document}\n\nQuestion: {asked}")
    result = run(log, "--json")
    found = totals(result)
    assert found["stock_5m"] == pytest.approx(seen.forecast["stock"])
    assert found["stock_5m"] > 4 * found["langcache"]
    assert found["floor"] is None and "overlap" in result.stderr
    assert totals(run(log, "--json", "--read-price", "0.1"))["langcache"] is None


@pytest.mark.parametrize("thinking", [None, {"type": "enabled", "budget_tokens": 1024}])
def test_keep_alives_saving_is_what_turning_it_on_saves(run, tmp_path, thinking):
    found = []
    for keep_alive in False, True:
        fake, path = FakeProvider(), tmp_path / f"{keep_alive}"
        with LangCache(clock=fake.clock, log=path, keep_alive=keep_alive) as cache:
            model = cache.wrap(fake.chat_model(f"anthropic:{MODEL}", thinking=thinking))
            history = []
            for turn in range(8):
                history.append(("user", text(5000, turn)))
                history.append(("ai", model.invoke(history).text))
                fake.clock.advance(400)
            fake.clock.advance(86_400)
        found.append(totals(run(path.read_bytes(), "--json")))
    off, on = found
    assert off["keep_alive"] == pytest.approx(on["paid"], rel=0.01)
    assert (off["pings"] == 0) == bool(thinking)
    assert thinking or on["keep_alive"] == pytest.approx(on["paid"])


def test_a_long_trace_has_the_rows_for_compaction(run):
    sizes = range(20_000, 200_000, 3000)
    requests = [{"t": size / 100, "input": size, "shared": size - 3000} for size in sizes]
    line = json.dumps({"model": MODEL, "static_tokens": 9000, "requests": requests}).encode()
    found, output = totals(run(line, "--json")), run(line).stdout
    assert found["compaction"] < found["floor"] < found["langcache"]
    assert found["keep_alive_and_compaction"] < found["keep_alive"]
    assert "langcache with compaction" in output and "task success is not measured" in output
    assert "task success" not in run(LINE).stdout


@pytest.mark.parametrize("mode", ["optimize", "observe"])
def test_a_log_has_the_same_forecasts_as_its_report(run, tmp_path, mode):
    fake, path = FakeProvider(keep_bodies=False), tmp_path / "log"
    with LangCache(clock=fake.clock, log=path, mode=mode) as cache:
        model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))
        converse(model, 16, tokens=10_000, between=lambda: fake.clock.advance(400))
    found = totals(run(path.read_bytes(), "--json"))
    reported = totals(CliRunner().invoke(report, [str(path), "--json"]))["forecast"]
    assert cache.report().forecast == pytest.approx(reported)
    names = {"stock": "stock_5m", "optimize": "langcache"}
    assert {name: found[names.get(name, name)] for name in reported} == pytest.approx(reported)
    assert found["keep_alive"] < found["compaction"] < found["langcache"]
