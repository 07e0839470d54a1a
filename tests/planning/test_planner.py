"""What the planner decides for a sequence of requests."""

import pytest

from langcache.planning.division import MAX_CUTS, MIN_GROWTH, can_divide
from tests.helpers import text
from tests.planning.worker import Worker, cuts, writes_all

HEAD = text(3000, "head")


def one_offs(worker, count=6, **context):
    return [worker.send(HEAD, text(2000, n), after=400, **context) for n in range(count)]


def test_planning_changes_nothing():
    worker = Worker()
    worker.send(HEAD, text(500))
    one, other = (worker.plan(HEAD, text(500), "Yes.", "Go on.") for _ in range(2))
    assert (one.markers, one.warm) == (other.markers, other.warm)
    assert one.warm and writes_all(one)


def test_one_offs_end_up_writing_only_their_head():
    plans = one_offs(Worker())
    assert writes_all(plans[0])
    assert list(plans[-1].markers) == [plans[-1].lookup.prompt.head_end]


def test_structured_output_starts_as_stock_and_teaches_other_calls_nothing():
    worker = Worker()
    first, *_, last = one_offs(worker, structured=True)
    assert writes_all(first) and not writes_all(last)
    assert writes_all(worker.send(HEAD, text(2000, "chat")))


def test_a_new_system_prompt_starts_from_its_call_sites_evidence():
    worker = Worker()
    one_offs(worker)
    assert not writes_all(worker.send(text(3000, "another task"), text(2000, "page"), after=60))


def test_a_small_turn_that_another_worker_wrote_is_noticed():
    worker, turns = Worker(), [text(200, n) for n in range(5)]
    worker.send(HEAD, "Hello")
    tokens = Worker().plan(HEAD, *turns[:3]).lookup.prompt.tokens
    assert not worker.send(HEAD, *turns, read=tokens).lookup.others_exist
    assert worker.result.stock.read == pytest.approx(tokens, abs=1)
    assert worker.plan(HEAD, "Hello again").lookup.others_exist


def test_a_head_gets_the_hour_at_its_first_lapse_and_its_conversations_do_not():
    worker = Worker()
    worker.send(HEAD, text(600, 0))
    for number in 1, 2:
        plan = worker.send(HEAD, text(600, number), after=900)
        assert list(plan.markers.values()) == [3600, 300]


@pytest.mark.parametrize("gap", [60, 5000])
def test_a_head_that_never_returns_between_the_two_ttls_keeps_the_short_one(gap):
    worker = Worker()
    plans = [worker.send(HEAD, text(600, n), after=gap) for n in range(10)]
    assert {ttl for plan in plans for ttl in plan.markers.values()} == {300}


def test_a_growing_string_reads_all_but_its_last_two_rounds():
    worker, rounds = Worker(), [text(2000)]
    for step in range(8):
        rounds.append(text(200, step + 1))
        worker.send(None, "\n".join([*rounds, "", "Reply to the above."]), structured=True)
    assert worker.usage.read >= len("\n".join(rounds[:-2])) // 4 - 1


def test_a_string_that_grows_for_ever_keeps_its_pieces_few():
    worker, transcript = Worker(), text(600)
    for step in range(MAX_CUTS + 10):
        transcript += "\n" + f"{step} " * MIN_GROWTH
        plan = worker.send(None, transcript, structured=True)
    assert len(cuts(plan)) == MAX_CUTS


@pytest.mark.parametrize("rest", [20, 900])
def test_calls_that_stand_alone_are_divided_from_the_second_on(rest):
    worker = Worker()
    plans = [worker.send(f"{HEAD}\n{text(rest, n)}", "Hello") for n in range(3)]
    assert [cuts(plan) for plan in plans] == [[], [len(HEAD) + 1], [len(HEAD) + 1]]


@pytest.mark.parametrize(
    ("offsets", "legal"), [([4], True), ([2], False), ([4, 6], False), ([0], False), ([11], False)]
)
def test_a_text_is_divided_at_line_ends_and_into_no_blank_piece(offsets, legal):
    assert can_divide("one\n \nthree", offsets) == legal


@pytest.mark.parametrize(("gap", "most"), [(3, 1), (0.5, 2)])
def test_a_document_changes_its_cache_key_only_to_leave_an_overloaded_one(gap, most):
    worker, shards = Worker(keyed=True), {}
    for step in range(120):
        plan = worker.send(HEAD, f"{text(1500, step % 12)}\nQuestion {step}", after=gap)
        shards.setdefault(step % 12, set()).add(plan.shard)
    assert max(map(len, shards.values())) == most
