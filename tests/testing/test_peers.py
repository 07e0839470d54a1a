"""The comparison with the peers bills them as it bills langcache, and checks what they send."""

import contextlib

import httpx2
import pytest

from benchmarks import apps, recordings
from benchmarks.peers.replays import Recording
from benchmarks.peers.settings import AUTOMATIC, MARKERS, Markers
from tests import needs
from tests.testing.bodies import words


class Relay:
    """Stands in for a peer's process, and sends each request with these fields replaced."""

    def __init__(self, **fields):
        self.fields = fields

    def ask(self, command, clock, url, calls):
        with httpx2.Client(trust_env=False) as client:
            for call in calls:
                client.post(f"{url}/v1/messages", json=call["body"] | self.fields)


def recording(*times):
    body = {
        "model": "claude-sonnet-5-5",
        "max_tokens": 99,
        "tools": [{"name": "look", "description": words(600), "input_schema": {"type": "object"}}],
        "system": words(2000),
        "messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")],
    }
    return Recording([{"t": t, "node": n, "body": body} for n, t in enumerate(times)])


def through(peer, calls):
    return calls.bills_through(peer, dict.fromkeys(calls.nodes, AUTOMATIC))


@pytest.mark.parametrize("name", ["data_enrichment", "rag_research"])
def test_stocks_markers_get_stocks_bill(name):
    path = needs.shared(f"data/apps/{name}.jsonl.xz")
    bills = Recording(recordings.load(path)).bills_with(Markers("5m", "5m", last="5m"))
    assert bills.total() == pytest.approx(apps.run(path, apps.CLAUDE, "stock").totals.usd)


def test_a_peers_calls_are_billed_at_their_recorded_times():
    calls = recording(0, 0, 5, 400)
    bills = through(Relay(cache_control={"type": "ephemeral"}), calls)
    assert bills[0] == bills[1] == bills[3] > 10 * bills[2]
    assert bills == calls.bills_with(Markers(last="5m"))


def test_every_placement_is_accepted_and_an_hour_costs_more_to_write():
    calls = recording(0, 5)
    bills = {markers: calls.bills_with(markers).total() for markers in MARKERS}
    assert len(bills) == 48
    assert bills[Markers(system="5m")] < bills[Markers(system="1h")] > bills[Markers()]


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        ({"system": [{"type": "text", "text": words(2000)}]}, True),
        ({"system": words(1999)}, False),
        ({"tools": []}, False),
    ],
)
def test_a_peer_that_sends_another_prompt_stops_the_run(fields, same):
    stop = pytest.raises(RuntimeError, match="changed the prompt of call 0")
    with contextlib.nullcontext() if same else stop:
        assert through(Relay(**fields), recording(0)).total() > 0
