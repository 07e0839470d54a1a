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
    assert benchmark.failed_requests(benchmark.agent, conversations=20, at_once=5, seed=1) <= 10


def test_an_outage_costs_one_cold_write_and_a_blip_none():
    calm, blip, outage = (
        benchmark.running_bill(benchmark.agent, 60_000, 16, outage_s, 1) for outage_s in (0, 3, 420)
    )
    assert blip == calm
    assert outage[-1] - calm[-1] == pytest.approx(calm[0] - (calm[2] - calm[1]), rel=0.05)
