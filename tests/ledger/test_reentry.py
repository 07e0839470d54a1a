"""A record can arrive at any moment, from a finaliser or in a forked child."""

import faulthandler
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from langcache.ledger import backlog
from langcache.ledger.alerts import Alerts
from langcache.ledger.metrics import Metrics
from tests.ledger.records import new_ledger, record, warm


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def test_a_finaliser_may_add_a_record_at_any_line():
    reader, lock, seen = InMemoryMetricReader(), threading.Lock(), []

    def on_call(call):
        with lock:  # the user's own, and not reentrant
            seen.append(ledger.report().totals.calls)

    metrics = Metrics(MeterProvider([reader], shutdown_on_exit=False))
    ledger = new_ledger({"metrics": metrics, "alerts": Alerts(None), "on_call": on_call})
    added, countdown = 0, 0

    def finalise(frame, event, argument):
        nonlocal added, countdown
        countdown -= 1
        if not countdown:
            added += 1
            ledger.add(warm(added * 400, node=str(added % 3)))
        return finalise if countdown > 0 else None

    for work in lambda: ledger.add(warm()), ledger.report, reader.get_metrics_data:
        for line in range(1, 500):
            countdown, before = line, sys.gettrace()
            sys.settrace(finalise)
            work()
            sys.settrace(before)
            if countdown > 0:
                break
        added += line * (work.__name__ == "<lambda>")
    ledger.add(warm())
    assert len(seen) == seen[-1] == ledger.report().totals.calls == added + 1
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    (requests,) = (metric for metric in found if metric.name == "langcache.requests")
    assert sum(point.value for point in requests.data.data_points) == added + 1


def test_each_thread_finds_its_own_record_in_the_report():
    ledger = new_ledger()

    def work(number):
        ledger.add(warm(thread=str(number)))
        return ledger.report().where(thread=number).totals.calls

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(300))) == {1}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_thread_that_is_stuck_inside_holds_up_nobody(monkeypatch):
    monkeypatch.setattr(backlog, "READER_PATIENCE_S", 0.01)
    inside, leave = threading.Event(), threading.Event()

    class Stuck(str):
        def __hash__(self):
            inside.set(), leave.wait()
            return 0

    ledger = new_ledger()
    ledger.add(warm(node=Stuck()))
    thread = threading.Thread(target=ledger.report, daemon=True)
    thread.start(), inside.wait()
    ledger.add(warm())
    assert ledger.report().totals.calls == 0
    if not (pid := os.fork()):
        signal.alarm(20)
        ledger.add(warm())
        os._exit(ledger.report().totals.calls)
    leave.set(), thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2  # all but the stuck record
    assert ledger.report().totals.calls == 2


def test_unread_records_are_added_up_in_batches_and_a_bad_one_costs_no_other(caplog):
    seen = []
    waiting = backlog.Backlog(lambda call: seen.append(1 / call.read_tokens))
    for call in [record(), *[warm()] * backlog.BATCH]:
        waiting(call)
    assert len(seen) == backlog.BATCH - 1
    with waiting.settled():
        assert len(seen) == backlog.BATCH
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()
