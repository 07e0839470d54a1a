import pytest

from benchmarks import fallback as benchmark


@pytest.mark.parametrize("seed", range(3))
def test_random_faults_lose_no_turn_while_a_route_is_healthy(seed):
    storm = benchmark.Storm(seed)
    outcomes = storm.run(conversations=8)
    assert (outcomes["lost"], outcomes["garbled"]) == (0, 0)
    assert outcomes["whole"] > 30
    calls = storm.cache.report().calls
    assert len(calls) == len(storm.fake.requests) and any(call.error for call in calls)


def test_conversations_learn_from_each_other_that_the_primary_is_down():
    answered, failed = benchmark.primary_down("langcache", conversations=20, at_once=5, seed=1)
    assert answered == 60 and failed <= 10


def test_an_outage_costs_one_cold_write_and_a_blip_none():
    calm, blip, outage = (
        benchmark.long_conversation("langcache", 60_000, 16, outage_s, 1)
        for outage_s in (0, 3, 420)
    )
    assert blip == calm
    assert outage - calm == pytest.approx(60_000 * 1.2, rel=0.05)
