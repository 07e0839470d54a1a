"""The report forecasts the settings that are off, and advises only those that would help."""

import pickle
import re

import pytest

from langcache import Compaction, LangCache
from langcache.diagnosis.misses import Cause, Miss
from tests.ledger.records import observed, report_of, warm

BOTH = "keep_alive_and_compaction"
KEEP_ALIVE, COMPACTION = (
    "LangCache(keep_alive=True)",
    '.middleware(compact=Compaction(early="auto"))',
)


def optimized(**fields):
    names = [f"{policy}_input_cost_usd" for policy in ("stock", "optimize", "append_only")]
    paid = {"mode": "optimize", "input_cost_usd": 1.0, "cost_usd": 1.0}
    return warm(**paid | dict.fromkeys(names, 1.0) | fields)


def replayed(calls, keep_alive=1.0, compaction=1.0, both=1.0):
    factors = {"keep_alive": keep_alive, "compaction": compaction, BOTH: both}
    return report_of(calls, replayer=lambda _: factors)


def starred(report):
    return re.findall(r"^(\S.*)\* +\$", str(report), re.M)


def test_the_replay_runs_once_and_only_when_it_is_wanted():
    runs = []
    report = report_of(
        [observed()], replayer=lambda calls: runs.append(calls) or {"compaction": 0.5}
    )
    assert report.saved_vs_stock_usd == 0 and report.by("mode")["observe"].forecast["stock"]
    assert not runs
    assert (report.forecast["compaction"], report.forecast["keep_alive"]) == (0.01, None)
    assert "compaction*" in str(report) and len(runs) == 1
    assert report.where(mode="observe").forecast["compaction"] == 0.01


def test_a_report_can_be_sent_to_another_process():
    report = replayed([optimized()], 0.5)
    assert pickle.loads(pickle.dumps(report)).forecast == report.forecast


def test_a_fault_of_ours_in_the_replay_leaves_the_rest_of_the_report():
    report = report_of([optimized()], replayer=lambda _: 1 / 0)
    assert report.forecast["keep_alive"] is None and "Nothing to change" not in str(report)
    assert "Not forecast: keep_alive," in str(report)


@pytest.mark.parametrize(
    ("factors", "rows", "code"),
    [
        (
            (0.7, 0.7, 0.5),
            ["keep_alive", "compaction", "keep_alive and compaction"],
            KEEP_ALIVE + COMPACTION,
        ),
        ((0.7, 0.65, 0.65), ["keep_alive", "compaction"], KEEP_ALIVE),
        ((1.1, 0.6, 0.62), ["compaction"], "LangCache()" + COMPACTION),
    ],
)
def test_the_last_line_is_the_least_change_that_saves_nearly_the_most(factors, rows, code):
    report = replayed([optimized()], *factors)
    assert starred(report) == rows
    assert str(report).splitlines()[-1] == code
    assert eval(code, {"LangCache": LangCache, "Compaction": Compaction})
    assert "Task success is not measured" in " ".join(str(report).split())


def test_the_longest_line_of_code_is_not_wrapped():
    last = str(replayed([optimized(mode="observe")], 0.7, 0.7, 0.5)).splitlines()[-1]
    assert last == f'LangCache(mode="optimize", keep_alive=True){COMPACTION}'


def test_forecasts_that_equal_the_bill_take_one_line():
    report = replayed([optimized(mode="observe")], 1.01)
    assert starred(report) == [] and str(report).splitlines()[-1].startswith("Nothing to")
    assert "No gain is forecast from: optimize, keep_alive, append_only, compaction." in str(report)


def test_a_loss_under_our_defaults_is_shown():
    report = replayed([optimized(mode="observe", optimize_input_cost_usd=1.2)], 0.9, 1, 0.9)
    assert starred(report) == ["optimize"] and report.savings == []


def test_settings_that_are_on_get_no_row_and_the_others_add_to_them():
    on = optimized(features=("append_only",), optimize_input_cost_usd=1.4, stock_input_cost_usd=2)
    report = replayed([on, optimized(held_out=True)], 0.8, 1, 0.8)
    assert starred(report) == ["stock caching", "keep_alive"]
    assert report.savings == [(pytest.approx(0.4), f"Use {KEEP_ALIVE}.")]
    assert "append_only" not in str(report)


def test_a_log_that_names_no_features_is_not_told_to_append_again():
    assert replayed([optimized(optimize_input_cost_usd=2.0)]).savings == []


def test_what_a_holdout_forgoes_is_no_reason_for_a_setting():
    cheaper = {"optimize_input_cost_usd": 0.5, "append_only_input_cost_usd": 0.5}
    held_out = optimized(held_out=True, miss=observed().miss, **cheaper)
    assert replayed([optimized(), held_out]).savings == []
    appended = optimized(append_only_input_cost_usd=0.7)  # a fifth under 1.5, and not 0.8 under 2
    advice = "Use LangCache(append_only=True)."
    assert replayed([appended, held_out]).savings == [(pytest.approx(0.4), advice)]


@pytest.mark.parametrize(
    ("cause", "fix", "kept", "is_a_saving"),
    [
        ("system_changed", "Move it. Or set append_only=True.", "Move it.", True),
        ("expired", "It lapsed. Consider keep_alive=True.", "It lapsed.", False),
        ("expired", 'Late. Consider keep_alive=True or ttl="1h".', "Late.", False),
    ],
)
def test_a_miss_does_not_advise_what_the_forecast_contradicts(cause, fix, kept, is_a_saving):
    miss = Miss(cause=Cause(cause), lost_tokens=9, lost_usd=0.5, fix=fix)
    report = replayed([optimized(miss=miss)])
    assert f"{kept}\n" in str(report) and "=True" not in str(report)
    assert bool(report.savings) == is_a_saving
    helped = replayed([optimized(miss=miss, append_only_input_cost_usd=0.5)], 0.5)
    assert fix in " ".join(str(helped).split())
