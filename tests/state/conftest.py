import socket
import subprocess
import time

import pytest

from langcache.state.shared import SharedStore
from tests import needs

PASSWORD = "hunter2-secret"


class RedisServer:
    def __init__(self, folder):
        self._program, self._folder = needs.program("redis-server"), folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"

    def start(self, *more):
        import redis

        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD]
        command = [self._program, *options, *more, "--save", "", "--dir", self._folder]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self.client = redis.Redis.from_url(self.url)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except Exception:
            return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def settle(*caches):
    """Wait for what the caches send to their store in the background."""
    for cache in caches:
        wait_until(lambda store=cache._engine.store: not getattr(store, "_flusher", None))


@pytest.fixture
def server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()


@pytest.fixture
def patient(monkeypatch):
    """A loaded test machine must not pass for a slow store."""
    monkeypatch.setattr("langcache.state.shared.TIMEOUT_S", 10)
    monkeypatch.setattr("langcache.state.shared.COUNTERS_TIMEOUT_S", 10)


@pytest.fixture
def restless(monkeypatch):
    monkeypatch.setattr("langcache.state.shared.REST_S", 0.01)


@pytest.fixture
def file_url(tmp_path):
    return f"sqlite:///{tmp_path / 'state.db'}"


@pytest.fixture(params=["sqlite", "redis"])
def shared_url(request, patient, file_url):
    return request.getfixturevalue("server").url if request.param == "redis" else file_url


@pytest.fixture
def reads(monkeypatch):
    """Gains an entry for each load that a shared store has answered."""
    answered, read = [], SharedStore._read
    monkeypatch.setattr(SharedStore, "_read", lambda *a: answered.append(read(*a)) or answered[-1])
    return answered


def flushed(*stores):
    wait_until(lambda: not any(store._flusher for store in stores))
