"""Redis as it is deployed: as a cluster, under many threads, and misconfigured."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from langcache import LangCache
from tests.helpers import converse
from tests.state.conftest import PASSWORD, RedisServer, settle, wait_until
from tests.state.test_stores import CLAUDE, Workers


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


@pytest.fixture
def cluster(tmp_path):
    nodes, buses = [], []
    try:
        for name, slots in ("a", range(8192)), ("b", range(8192, 16384)):
            node, bus = RedisServer(tmp_path), free_port()
            options = "--cluster-enabled", "yes", "--cluster-port", bus
            node.start(*options, "--cluster-config-file", f"{name}.conf")
            nodes.append(node), buses.append(bus)
            node.client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        wait_until(lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in nodes))
        yield nodes
    finally:
        for node in nodes:
            node.kill()


def test_workers_share_through_a_cluster(cluster, fake, patient, warnings):
    workers = Workers(fake, f"{cluster[0].url}/0")
    converse(workers, 6)
    assert len({call.conversation for call in workers.calls()}) == 1
    assert all(node.client.dbsize() for node in cluster)
    for cache in workers.caches:
        cache.close()
    assert warnings() == []


def test_calls_go_on_while_one_node_is_frozen(cluster, fake, warnings, restless):
    with LangCache(store=cluster[0].url, clock=fake.clock) as cache:
        model = cache.wrap(fake.chat_model(CLAUDE))
        history = converse(model, 1)
        cluster[1].process.send_signal(signal.SIGSTOP)
        wait_until(lambda: converse(model, 1, history, tokens=5) and warnings())
    assert fake.requests[-1].read_tokens == fake.requests[-2].input_tokens
    assert ["Redis" in warning for warning in warnings()] == [True]


def test_more_threads_than_connections_take_turns(server, fake, patient, warnings, reads):
    with LangCache(store=f"{server.url}?max_connections=3", clock=fake.clock) as cache:
        model = cache.wrap(fake.chat_model(CLAUDE))
        model.invoke("Hello")
        server.client.client_pause(200)
        with ThreadPoolExecutor(40) as pool:
            list(pool.map(model.invoke, map(str, range(40))))
    assert len(reads) == 41
    assert not any("Redis" in warning for warning in warnings())


@pytest.mark.parametrize(
    "command, cause",
    [
        ("CONFIG SET requirepass another", "password"),
        ("CONFIG SET maxmemory 1", "out of memory"),
        ("ACL SETUSER default -set", "does not allow"),
        ("REPLICAOF 127.0.0.1 {port}", "read-only"),
        ("CLIENT PAUSE 5000", "timeout"),
    ],
)
def test_a_warning_names_the_cause(command, cause, server, fake, warnings, request):
    if cause != "timeout":
        request.getfixturevalue("patient")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server.client.execute_command(*command.format(port=silent.getsockname()[1]).split())
        with LangCache(store=server.url, clock=fake.clock) as cache:
            converse(cache.wrap(fake.chat_model(CLAUDE)), 2)
            settle(cache)
    [warning] = warnings()
    assert cause in warning and PASSWORD not in warning
