import csv
import gzip
import json
import os
import pty
import random
import re
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from langcache import LangCache
from langcache.cli import main
from langcache.diagnosis.misses import Cause, Miss
from langcache.ledger import losses
from langcache.ledger.reports import files, summary
from tests.helpers import converse
from tests.ledger.records import (
    FORMAT_1,
    FORMAT_2,
    broken,
    in_trial,
    observed,
    record,
    unpriced,
    warm,
    write_log,
)

HOSTILE = '[red]</title><script>alert("x")</script>\x1b[2J\n{{ 7 * 7 }}\u202e'
COMMAND = [sys.executable, "-c", "from langcache.cli import main; main()"]


def run(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


class Page(HTMLParser):
    def __init__(self, *arguments):
        super().__init__()
        path = arguments[0].with_name("page.html")
        assert run(*arguments, "--html", path).exit_code == 0
        self.source, self.tags, self.text = path.read_text(encoding="utf-8"), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data.strip())

    def find(self, tag, style):
        return [each for name, each in self.tags if (name, each.get("class")) == (tag, style)]


@pytest.fixture
def log(tmp_path):
    calls = [
        record(0, written=10_000, cause="cold", thread="a", node="agent"),
        warm(60, thread="a", node="agent"),
        record(120, read=2000, written=3000, plain=1000, repinned=True, thread="a", node="agent"),
        warm(180, switched_from="openai:gpt-5.6", thread="a", node="agent"),
        record(200, read=10_000, kind="ping", uncached_input_cost_usd=0.0, thread="a"),
        broken(240, thread="b", node="grader"),
        record(300, written=2000, cause="expired", thread="b", node="grader"),
        record(360, written=2000, cause="expired", thread="b", node="grader"),
    ]
    return write_log(tmp_path / "calls.jsonl", calls)


def test_json_has_the_totals_and_ranks_misses_by_dollars(log):
    report = as_json(log)
    expected = {
        "calls": 8,
        "input_tokens": 60_000,
        "read_tokens": 30_000,
        "write_tokens": 29_000,
        "hit_rate": 0.4,
        "input_cost_usd": 0.0775,
        "cost_usd": 0.0855,
        "saved_usd": 0.0225,
        "lost_usd": 0.0336,
        "compactions": 1,
        "switches": 1,
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    ranked = [(miss["cause"], miss["count"]) for miss in report["misses"]]
    assert ranked == [("system_changed", 1), ("expired", 2), ("cold", 1)]
    for part in "periods", "by_node", "by_model", "by_kind":
        assert sum(each["cost_usd"] for each in report[part]) == pytest.approx(0.0855)


def test_the_terminal_shows_totals_nodes_and_fixes(log):
    text = run(log).stdout
    assert text.startswith("8 requests from 2027-01-15 08:00 to 2027-01-15 08:06 UTC")
    assert re.search(r"total .* 40\.0% .* \$0\.0855 +\$0\.0225", text)
    assert re.search(r"\$0\.0240  1 miss: system_changed in node grader\. The fix for\s+sys", text)


def test_the_page_draws_each_turn_and_marks_events(log):
    page = Page(log)
    turn = (
        "Call 3, claude-sonnet-5-5, 2027-01-15 08:02:00: "
        "2,000 read, 3,000 written, 1,000 plain, $0.0107, compacted"
    )
    assert turn in page.text
    assert "4: switched from openai:gpt-5.6 to anthropic:claude-sonnet-5-5" in page.text
    read = [float(bar["height"]) for bar in page.find("rect", "read")]
    assert read == [135, 30, 135]
    marks = [mark["class"] for name, mark in page.tags if name == "use" and "x" in mark]
    assert marks == ["compaction", "switch", "miss", "miss", "miss"]


def test_the_page_fetches_nothing(log):
    page = Page(log)
    links = [value for _, tag in page.tags for key, value in tag.items() if key in ("src", "href")]
    assert {link[0] for link in links} == {"#"}
    assert not re.search(r"<script|url\(|@import", page.source)


def test_a_comparison_is_by_rates(tmp_path):
    old = write_log(tmp_path / "old.jsonl", map(broken, range(30)))
    new = write_log(tmp_path / "new.jsonl", map(warm, range(10)))
    text = run(new, "--before", old).stdout
    assert re.search(r"Hit rate +0\.0% +90\.0% +\+90\.0 points", text)
    assert re.search(r"Input cost of 1,000 calls +\$25\.00 +\$3\.40 +-86%", text)
    assert re.search(r"Lost to system_changed in 1,000 calls +\$24\.00 +\$0\.00 +-100%", text)
    assert as_json(new, "--before", old)["before"]["calls"] == 30
    assert len(Page(new, "--before", old).find("td", "better")) == 5
    assert len(Page(old, "--before", new).find("td", "worse")) == 5


@pytest.fixture
def trial(tmp_path):
    """Three days, on each of which Acme makes two calls and Bolt one."""
    calls = [
        observed(day * 86_400 + n, labels={"customer": customer}, agent="desk", source="app.py:7")
        for day in range(3)
        for n, customer in enumerate(["bolt", "acme", "acme"])
    ]
    return write_log(tmp_path / "trial.jsonl", calls)


def rows(*arguments):
    return list(csv.DictReader(run(*arguments, "--csv").stdout.splitlines()))


def test_each_output_leads_with_the_decision(trial):
    text, report, page = run(trial).stdout, as_json(trial), Page(trial).text
    order = (
        r"stock.*paid, in observe +\$0\.2250.*append_only\* +\$0\.0450 +-80\.0%.*app\.py:7.*model"
    )
    assert re.search(order, text, re.DOTALL)
    assert max(map(len, text.splitlines())) <= 80
    expected = {"stock": 0.225, "optimize": 0.18, "append_only": 0.045}
    assert report["forecast"] == pytest.approx(report["forecast"] | expected)
    line = 'LangCache(mode="optimize", append_only=True)'
    assert text.splitlines()[-1] == report["next_step"] == line and line in page
    assert report["trial"] is None and "held" not in text
    assert [each["usd"] for each in report["savings"]] == pytest.approx([0.216, 0.18, 0.045])
    assert page.index("append_only*") < page.index("-80.0%") < page.index("By model")


def test_each_output_leads_with_a_holdout_over_all_workers(tmp_path):
    calls = [in_trial(n, n < 30, 1.5 if n < 30 else 1.0, at=n) for n in range(60)]
    logs = [write_log(tmp_path / name, calls) for name in "ab"]
    found, text, page = as_json(*logs), run(*logs).stdout, Page(*logs).source
    assert next(iter(found)) == "trial" and found["trial"]["ratio"] == pytest.approx(1.5)
    assert found["trial"]["held_out"] == {"conversations": 30, "mean_usd": 3.0}
    for output in text, page, json.dumps(found):
        assert re.search(r"1\.50 times.*warm\s+system\s+prompt", output, re.S)
    assert text.index("1.50 times") < text.index("Paid")
    assert page.index("1.50 times") < page.index("Spent")


def test_a_log_s_pauses_are_replayed(tmp_path, fake):
    with LangCache(clock=fake.clock, mode="observe", log=tmp_path / "log") as cache:
        model = cache.wrap(fake.chat_model("anthropic:claude-sonnet-5-5"))
        converse(model, 16, tokens=10_000, between=lambda: fake.clock.advance(400))
    forecast, text = as_json(tmp_path / "log")["forecast"], run(tmp_path / "log").stdout
    assert max(forecast["keep_alive"], forecast["compaction"]) < forecast["optimize"]
    assert "keep_alive=True" in text.splitlines()[-1] and "Task success" in text


def test_a_large_log_is_sampled_by_whole_conversations(monkeypatch):
    monkeypatch.setattr(summary, "SAMPLED_CALLS", 100)
    calls = [warm(turn, thread=f"t{n}") for turn in range(10) for n in range(200)]
    sizes = Counter(call.thread for call in summary.LogSummary(calls).report.sample)
    assert 75 <= sizes.total() <= 100 and sorted(sizes.values())[1] == 10
    alone = summary.LogSummary(warm(n, thread="t") for n in range(500)).report.sample
    assert alone == [warm(n, thread="t") for n in range(75)]


def test_misses_that_cost_nothing_are_not_listed(log):
    assert "cold" not in run(log).stdout and "The fix for cold." not in Page(log).text


def test_the_csv_has_an_invoice_s_columns_by_day_and_model(tmp_path):
    split = {"write_tokens_by_ttl": {300: 400, 3600: 600}, "plain": 7}
    calls = [warm(20 * 86_400, estimated=True), warm(**split), warm(**split), unpriced(model="m")]
    log = write_log(tmp_path / "log", calls)
    names = "plain", "read", "write_5m", "write_1h", "write_other", "output"
    assert [
        [row["day"], row["model"], *(row[f"{name}_tokens"] for name in names), row["estimated"]]
        for row in rows(log)
    ] == [
        ["2027-01-15", "claude-sonnet-5-5", "14", "18000", "800", "1200", "0", "200", "0"],
        ["2027-01-15", "m", "500", "", "", "", "", "100", "0"],
        ["2027-02-04", "claude-sonnet-5-5", "0", "9000", "0", "0", "1000", "100", "1"],
    ]
    months = [(row["month"], row["estimated_cost_usd"]) for row in rows(log, "--by", "month")]
    assert months == [("2027-01", "0"), ("2027-02", "0.0044")]


@pytest.mark.parametrize(
    ("path", "totals"),
    [
        (FORMAT_1, [4, 0, 10_525, 7024, 0.0181201, 0.0031399, None]),
        (FORMAT_2, [5, 1, 14_041, 8541, 0.0271925, 0.0023795, 0.0267025]),
    ],
)
def test_an_old_log_has_the_totals_that_release_0_2_gave(path, totals):
    names = "calls unpriced input_tokens write_tokens cost_usd saved_usd stock_input_cost_usd"
    assert list(map(as_json(path).get, names.split())) == pytest.approx(totals)


def test_spend_is_split_by_label_and_period(trial):
    spend = [(row["customer"], float(row["cost_usd"])) for row in rows(trial, "--by", "customer")]
    assert spend == [("acme", 0.156), ("bolt", 0.078)]
    period = "--since", "2027-01-16", "--until", "2027-01-17T09:00:01+01:00"
    found = rows(trial, "--by", "day", "--by", "customer", *period)
    assert [(row["day"], row["customer"], row["calls"]) for row in found] == [
        ("2027-01-16", "acme", "2"),
        ("2027-01-16", "bolt", "1"),
        ("2027-01-17", "bolt", "1"),
    ]
    assert as_json(trial, "--by", "source")["by_source"][0]["source"] == "app.py:7"
    assert re.search(r"acme +6 .* \$0\.1560", run(trial, "--by", "customer").stdout)
    assert "By customer" in Page(trial, "--by", "customer").text


def test_an_age_counts_back_from_now(trial, monkeypatch):
    monkeypatch.setattr("time.time", lambda: observed(2.5 * 86_400).at)
    assert [as_json(trial, "--since", age)["calls"] for age in ("13h", "2d")] == [3, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--by", "custmer"], "No call has the label 'custmer'"),
        (["--since", "last week"], "is not a date"),
        (["--until", "2020-01-01"], "belongs to that period"),
        (["--since", "2027-01-02", "--until", "2027-01-02"], "give the next"),
        (["--csv", "--json"], "neither --json"),
    ],
)
def test_a_bad_option_is_named(trial, arguments, message):
    result = run(trial, *arguments)
    assert result.exit_code and message in result.stderr


def test_labels_are_inert_everywhere(tmp_path):
    values = ["=1+1", " +1", "-2", "@SUM(A1)", "\t=1", "a;=1", 'a,"b"\r\n', HOSTILE]
    log = write_log(tmp_path / "log", [warm(labels={"=<b>": value}) for value in values])
    cells = [row["'=<b>"] for row in rows(log, "--by", "=<b>")]
    assert cells[:7] == ["'=1+1", "' +1", "'-2", "'@SUM(A1)", "\\t=1", "a;'=1", 'a,"b"\\r\\n']
    page = Page(log, "--by", "=<b>")
    assert "<script" not in page.source and "By =<b>" in page.text
    assert "\x1b" not in run(log, "--by", "=<b>").stdout + page.source + cells[-1]


def test_a_log_of_format_1_opens_alone_or_mixed(trial):
    old = as_json(FORMAT_1)
    assert (old["calls"], old["failed"], old["skipped"], old["comparisons"]) == (4, 1, 0, {})
    assert re.search(r"stock caching\* +unknown", run(FORMAT_1).stdout)
    trial.write_bytes(FORMAT_1.read_bytes() + trial.read_bytes())
    mixed = as_json(trial)
    assert mixed["cost_usd"] == pytest.approx(old["cost_usd"] + 0.234)
    assert mixed["saved_vs_stock_usd"] is mixed["forecast"]["optimize"] is None
    part = {"paid_usd": 0.225, "estimate_usd": 0.18, "whole": False}
    assert mixed["comparisons"]["optimize"] == pytest.approx(part)
    assert re.search(r"optimize\*, only for calls that cost \$0\.2250 .* -20", run(trial).stdout)


def test_one_thread_can_be_picked(log):
    assert as_json(log, "--thread", "b")["calls"] == 3
    assert "No call in the log belongs to the thread 'c'" in run(log, "--thread", "c").stderr


def test_workers_logs_make_one_conversation_and_none_counts_twice(tmp_path):
    calls = [record(n, read=1000 * n, written=1000, conversation="c") for n in range(6)]
    logs = [write_log(tmp_path / f"{n}.jsonl", calls[n::2]) for n in (1, 0)]
    titles = [text for text in Page(*logs, logs[0]).text if text.startswith("Call ")]
    assert [re.search(r"(\d)[,0]* read", title)[1] for title in titles] == list("012345")


def test_unknown_is_not_shown_as_zero(tmp_path):
    lost = Miss(cause=Cause.EXPIRED, lost_tokens=400)
    log = write_log(tmp_path / "log", [unpriced(thread="t", miss=lost)])
    report = as_json(log)
    for name in "cost_usd", "saved_usd", "lost_usd", "hit_rate", "read_tokens", "write_tokens":
        assert report[name] is None
    assert "unknown  1 miss" in run(log).stdout
    assert Page(log).text.count("unknown") >= 3


def test_names_stay_text(tmp_path):
    miss = Miss(cause=Cause.EXPIRED, place=HOSTILE, looks_like=HOSTILE, fix=HOSTILE, lost_tokens=1)
    names = dict.fromkeys(("thread", "node", "model", "provider", "switched_from"), HOSTILE)
    log = write_log(tmp_path / "log", [warm(miss=miss, **names), warm()])
    shown = '[red]</title><script>alert("x")</script>\\x1b[2J\\n{{ 7 * 7 }}\\u202e'
    text, page = run(log).stdout, Page(log)
    assert shown in page.text and shown[:20] in text
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search("[\x1b\u202e]", text + page.source)
    assert "<script" not in page.source
    assert as_json(log)["by_node"][0]["node"] == HOSTILE


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data.rstrip(),
        gzip.compress,
    ],
    ids=["crlf", "byte-order mark", "blank lines", "no last line end", "gzip"],
)
def test_a_resaved_log_reads_the_same(log, resave):
    clean = as_json(log)
    log.write_bytes(resave(log.read_bytes()))
    assert as_json(log) == clean


def test_bad_lines_are_skipped_and_counted_with_their_numbers(log):
    lines = log.read_bytes().splitlines(keepends=True)
    lines[1] = b"\xff\xfe a private note\n"
    lines[2] = re.sub(rb'"at":[\d.]+', b'"at":1e300', lines[2])
    lines[3] = b"x" * (2 * files.MAX_LINE_BYTES + 5) + b"\n"
    lines[7] = lines[7][:90]
    log.write_bytes(b"".join(lines))
    result = run(log, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["calls"], report["skipped"]) == (0, 4, 4)
    assert result.stderr == f"Skipped 4 unreadable lines in {log}: lines 2, 3, 4, 8.\n"
    assert result.stderr.strip() in Page(log).text
    assert "private" not in result.output


def test_a_cut_gzip_file_keeps_what_came_before(tmp_path):
    log = write_log(tmp_path / "log", map(warm, range(500)))
    log.write_bytes(gzip.compress(log.read_bytes())[:-200])
    report = as_json(log)
    assert 100 < report["calls"] == report["skipped_lines"][0]["line"] - 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n\n", "is empty"),
        (b"model,cost\nclaude,1\n" * 2000, "is not a langcache call log"),
        (b'{"role": "user"}\n', "is not a langcache call log"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not a langcache call log"),
        (b'{"format": 3, "calls": []}\n', "Upgrade langchain-prompt-cache"),
        (None, "does not exist"),
    ],
    ids=["empty", "blank", "csv", "other json", "image", "newer", "missing"],
)
def test_a_file_that_is_no_log_gets_a_plain_message(tmp_path, content, message):
    path = tmp_path / "file"
    if content is not None:
        path.write_bytes(content)
    result = run(path, "--json")
    assert result.exit_code != 0 and not result.stdout
    assert message in result.stderr and str(path) in result.stderr


def test_an_empty_file_beside_a_log_is_only_noted(log):
    (empty := log.with_name("rotated")).touch()
    result = run(log, empty)
    assert result.exit_code == 0 and "rotated is empty" in result.stderr


def test_the_page_never_replaces_a_log(log):
    other = write_log(log.with_name("other.jsonl"), [warm()])
    kept = other.read_bytes()
    assert "Will not overwrite" in run("--html", other, log).stderr
    assert other.read_bytes() == kept
    assert "folder does not exist" in run(log, "--html", log.parent / "no" / "p.html").stderr


def test_state_is_bounded_and_totals_stay_exact(monkeypatch):
    monkeypatch.setattr(summary, "MAX_CELLS", 20)
    monkeypatch.setattr(losses, "MAX_GROUPS", 10)
    monkeypatch.setattr(summary, "RANKED_CONVERSATIONS", 50)
    calls = [broken(n * 977, thread=f"t{n}", node=f"n{n}", model=f"m{n}") for n in range(1000)]
    calls += [record(n, written=50_000, thread="long") for n in range(1000)]
    random.Random(0).shuffle(calls)
    result = summary.LogSummary(calls)
    periods = result.timeline.periods()
    assert len(result.report.by("model")) <= 21 and len(result.misses.ranked()) == 11
    assert len(periods) <= summary.MAX_PERIODS + 1
    assert sum(part.totals.calls for _, part in periods) == result.report.totals.calls == 2000
    assert result.misses.lost_usd() == pytest.approx(24)
    (long,) = summary.read_conversations(calls, result.costliest(1))
    assert (long.name, long.turn_count) == ("long", 1000)
    assert long.turns == [record(n, written=50_000, thread="long") for n in range(300)]


@pytest.mark.parametrize("span_s", [0, 0.5, 100, 86_400, 4e7, 9e10])
def test_any_span_of_time_can_be_drawn(tmp_path, span_s):
    page = Page(write_log(tmp_path / "log", [warm(), record(span_s, error="APIError")]))
    assert len(page.find("circle", "read")) == 1
    assert len(page.find("rect", "hover")) <= 2 * (summary.MAX_PERIODS + 1)


def test_a_terminal_gets_a_progress_bar(log):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(
        [*COMMAND, "report", log, "--json"], stdout=subprocess.PIPE, stderr=theirs, env=environment
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Reading" in terminal.read(4096)
    assert json.loads(done.stdout)["calls"] == 8


def test_help_imports_nothing_heavy():
    listing = "import sys, langcache.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    assert not {"langchain_core", "rich", "jinja2", "genai_prices", "pydantic"} & set(loaded)
